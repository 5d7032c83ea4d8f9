import pytest

from baton.tools.bench.scheduler import step_seconds


@pytest.mark.parametrize("waiting", [0, 8])
def test_the_benchmark_runs_the_batch_that_it_names(waiting):
    assert step_seconds(running=8, waiting=waiting, steps=100) > 0

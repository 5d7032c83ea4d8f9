import pytest

from baton.tools.bench import scheduler
from common.worker.engine import Engine


@pytest.mark.parametrize("waiting", [0, 8])
def test_the_benchmark_times_one_whole_decode_step_of_the_batch_that_it_names(monkeypatch, waiting):
    """On a clock that counts the tokens settled and the rows scheduled, a step takes 8 + 8."""
    ticks, settle, schedule = [], Engine.settle, Engine.schedule

    def counted_settle(engine, result, now):
        ticks.append(len(result.tokens))
        assert engine.scheduler.stats()["requests_waiting"] == waiting
        settle(engine, result, now)

    def counted_schedule(engine, now):
        step = schedule(engine, now)
        ticks.append(step.decodes if step else 0)
        return step

    monkeypatch.setattr(Engine, "settle", counted_settle)
    monkeypatch.setattr(Engine, "schedule", counted_schedule)
    monkeypatch.setattr(scheduler, "perf_counter", lambda: sum(ticks))
    assert scheduler.step_seconds(running=8, waiting=waiting, steps=100) == 16


def test_the_benchmark_gives_no_figure_for_a_batch_that_did_not_fit(monkeypatch):
    make = scheduler._engine
    monkeypatch.setattr(scheduler, "_engine", lambda running: make(running // 2))
    with pytest.raises(RuntimeError, match="4 requests ran, and 8 should have"):
        scheduler.step_seconds(running=8, waiting=0, steps=10)

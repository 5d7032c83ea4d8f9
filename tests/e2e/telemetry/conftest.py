from contextlib import closing

import pytest

from tests.e2e.router.conftest import rig  # noqa: F401
from tests.e2e.telemetry.collector import Collector


@pytest.fixture
def collector():
    with closing(Collector()) as collector:
        yield collector

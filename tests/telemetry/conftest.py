from contextlib import closing

import pytest

from tests.router.conftest import rig  # noqa: F401
from tests.telemetry.collector import Collector


@pytest.fixture
def collector():
    with closing(Collector()) as collector:
        yield collector

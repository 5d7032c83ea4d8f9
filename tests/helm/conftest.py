import os

import pytest

from tests.helm.helm import TOOLS_VARIABLE


@pytest.fixture(scope="session", autouse=True)
def chart_tools():
    if TOOLS_VARIABLE not in os.environ:
        pytest.skip("`make test-chart` runs these")

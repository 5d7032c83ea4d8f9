"""Runs the tests of `inside/` in a network namespace, where they may make up other machines."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.network import ENTER, permitted
from tests.support.cluster import environment


@pytest.mark.skipif(not permitted(), reason="this machine allows no network namespaces")
def test_ports_from_other_machines():
    command = [*ENTER, sys.executable, "-m", "pytest", "-q", Path(__file__).parent / "inside"]
    done = subprocess.run(command, env=environment(BATON_CHAOS_INSIDE="1"), timeout=900)
    assert done.returncode == 0

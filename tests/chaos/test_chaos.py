"""Short chaos runs, and proof that their judge can tell a wrong stream."""

import json
import subprocess
import sys

import pytest

from tests.chaos import network
from tests.chaos.judge import shortfall
from tests.chaos.streams import Request
from tests.support.cluster import environment
from tests.support.models import tiny_model
from tests.support.reference import TIE, Reference


def assert_survives(folder, *flags):
    log = folder / "log"
    command = [sys.executable, "-m", "tests.chaos", "--distinct=24", f"--log={log}", *flags]
    command.append("--seconds=60")  # On a slow machine, restarts leave streams little of the CPU.
    ended = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, timeout=280)
    print(log.read_text())
    figures = json.loads(ended.stdout)
    assert ended.returncode == 0, figures
    assert figures["faults"]
    assert figures["failovers"], "no fault touched a stream"


def test_streams_survive_killed_frozen_and_drained_workers(tmp_path):
    assert_survives(tmp_path, "--streams=200", "--interval=1")


@pytest.mark.skipif(not network.permitted(), reason="network namespaces are not permitted here")
def test_streams_survive_partitions_between_namespaces(tmp_path):
    assert_survives(tmp_path, "--streams=100", "--interval=1", "--partition")


def test_the_judge_tells_a_wrong_stream():
    reference = Reference(tiny_model())
    case = reference.case(30, 12)
    greedy, seeded = (Request(tuple(case.prompt), 12, seed) for seed in (None, 1))
    right = case.expected

    assert shortfall(reference, greedy, right) == 0
    assert shortfall(reference, greedy, right[:-1]) > TIE, "a token is missing"
    assert shortfall(reference, greedy, right[:5] + right[4:-1]) > TIE, "a token is doubled"
    assert shortfall(reference, seeded, right) > TIE, "the seed was ignored"

"""The command as a whole: what it checks where, what it prints, and how it ends."""

import json
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from baton.cli import app
from baton.tools.doctor.finding import Finding, bounded
from baton.tools.doctor.host import PINS, WHEELS, Host
from baton.up.process import reserve_port
from tests.e2e.doctor.machine import MODULES, assert_problems
from tests.support import ROOT
from tests.support.cluster import environment

GOOD = Finding("first", "ok", "fine")


@pytest.fixture
def doctor(machine, monkeypatch):
    monkeypatch.setattr(Host, "this", lambda timeout: machine.host)
    return lambda *flags: CliRunner().invoke(app, ["doctor", *flags])


def statuses(output):
    return {check["check"]: check["status"] for check in json.loads(output)["checks"]}


def test_a_healthy_gpu_host(doctor):
    result = doctor("--json")
    checks = ["install", "driver", "gpu 0", "torch", *MODULES, "nvcc", "ninja", "c++", "Python.h"]
    checks += ["mooncake wheel", "system libraries", "mooncake import", "mooncake ports"]
    checks += ["rdma mlx5_0", "gpudirect", "memlock", "/dev/shm"]
    assert statuses(result.stdout) == dict.fromkeys(checks, "ok")
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (0, True)


def test_only_a_failure_sets_the_exit_status(doctor, machine):
    result = doctor("--device", "cpu")
    assert result.exit_code == 0 and "Failures: 0. Warnings: 2." in result.stdout
    machine.memlock(65536, "unlimited")
    result = doctor("--device", "cpu")
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert "memlock fail 64 KiB, and rdma locks the whole KV pool" in rows
    assert "memlock: run `ulimit -l unlimited` before the worker" in rows


def test_the_checks_follow_what_is_installed(doctor, machine):
    for name in ("flashinfer-python", "sglang-kernel", WHEELS["cuda"]):
        machine.uninstall(name)
    found = statuses(doctor("--json").stdout)
    assert found["mooncake wheel"] == "fail" and "driver" not in found
    machine.uninstall("torch")
    result = doctor("--json")
    assert (result.exit_code, statuses(result.stdout)) == (0, {"install": "ok"})


def test_several_ranks_need_nccl_their_gpus_and_room_in_dev_shm(doctor, machine, monkeypatch):
    def found(*flags):
        checks = statuses(doctor("--json", "--tp-size=4", *flags).stdout)
        return [checks[name] for name in ("nccl", "ranks", "/dev/shm")]

    machine.torch(gpus=2)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1 << 30))
    assert found("--nnodes=2") == ["ok", "ok", "ok"]
    machine.torch(gpus=2, nccl=False)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=64 << 20))
    assert found() == ["fail", "fail", "warn"]
    assert "multiple of --nnodes" in doctor("--tp-size=3", "--nnodes=2").stderr


def test_a_bad_address_is_an_error(doctor):
    result = doctor("--peer", "no-port")
    assert result.exit_code == 1 and "write host:port" in result.stderr


def test_this_installation_passes_without_loading_native_code_into_the_command():
    script = "import sys; sys.modules.update(torch=None, mooncake=None); import baton.__main__"
    with reserve_port() as closed:
        peer = f"127.0.0.1:{closed.getsockname()[1]}"
        flags = ["--json", "--device=cpu", "--transport=tcp", "--tp-size=2", f"--peer={peer}"]
        command = [sys.executable, "-c", script, "doctor", *flags]
        result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    found = statuses(result.stdout)
    assert [check for check, status in found.items() if status == "fail"] == [f"{peer} http"]
    assert (found["mooncake import"], found["gloo"], result.returncode) == ("ok", "ok", 1)


def test_a_check_that_hangs_is_left_behind():
    release = threading.Event()

    def hang():
        release.wait()
        yield GOOD

    assert_problems(bounded("stuck", hang(), 0.05), {"stuck": "fail: .*no progress for 0.05 s"})
    release.set()


def test_a_check_that_raises_keeps_what_it_found():
    def crash():
        yield GOOD
        raise KeyError("state")

    first, *rest = bounded("broken", crash(), 60)
    assert first == GOOD
    assert_problems(rest, {"broken": "fail: .*KeyError"})


@pytest.mark.parametrize("extra", PINS)
def test_the_expected_versions_are_those_that_get_installed(extra):
    constraints = (ROOT / f"constraints/{extra}.txt").read_text().split()
    assert {f"{name}=={version}" for name, version in PINS[extra].items()} <= set(constraints)

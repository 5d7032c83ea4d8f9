import os
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest

from baton.up.process import Process, reserve_port
from baton.up.supervisor import ServiceSpec, Supervisor, Timing
from tests.support.cluster import assert_all_end, environment, running, wait_until

QUICK = Timing(poll=0.01, probe=0.5, sick=0.2, silent=2, first_pause=0.05, longest_pause=0.4)


@pytest.fixture
def service(tmp_path):
    with reserve_port() as reservation:
        port = reservation.getsockname()[1]
        script = Path(__file__).with_name("service.py")
        command = [sys.executable, str(script), str(port), str(tmp_path)]
        yield ServiceSpec("worker", command, os.environ, f"http://127.0.0.1:{port}")


@pytest.fixture
def supervisor(service, caplog):
    caplog.set_level("INFO", "baton.up")
    with Supervisor([service], print, QUICK) as supervisor:
        supervisor.wait_until_ready()
        caplog.clear()
        yield supervisor


def process_of(service):
    [found] = running(service.command[-1], psutil.Process().children())
    return found


def watch_until(supervisor, caplog, text, times=1):
    def logged():
        supervisor.restart_failed()
        return caplog.text.count(text) >= times

    wait_until(logged, f"{text!r} in the log")


def test_a_service_that_cannot_start_raises_its_own_error(service, tmp_path):
    (tmp_path / "broken").touch()

    with Supervisor([service], print, QUICK) as supervisor, pytest.raises(OSError) as error:
        supervisor.wait_until_ready()

    assert str(error.value) == "worker could not start: the disk is on fire"


def test_a_slow_start_is_waited_for(service, tmp_path):
    loading = tmp_path / "loading"
    loading.touch()
    threading.Timer(QUICK.silent + 0.5, loading.unlink).start()

    with Supervisor([service], print, QUICK) as supervisor:
        supervisor.wait_until_ready()

    assert not loading.exists()


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda process, folder: process.kill(), "it was ended by signal 9"),
        (lambda process, folder: process.suspend(), "it stopped answering"),
        (lambda process, folder: (folder / "sick").touch(), "its /health kept answering 503"),
    ],
    ids=["dead", "frozen", "sick"],
)
def test_a_failed_service_is_replaced(service, supervisor, tmp_path, caplog, harm, cause):
    old = process_of(service)

    harm(old, tmp_path)
    watch_until(supervisor, caplog, "worker is ready")

    assert cause in caplog.text
    assert process_of(service).pid != old.pid
    assert not old.is_running()


def test_restarts_back_off_up_to_a_limit(service, supervisor, tmp_path, caplog):
    (tmp_path / "broken").touch()

    process_of(service).kill()
    watch_until(supervisor, caplog, "Restarting", times=5)

    assert [record.args[1] for record in caplog.records] == [0.05, 0.1, 0.2, 0.4, 0.4]
    (tmp_path / "broken").unlink()
    watch_until(supervisor, caplog, "worker is ready")


def test_a_service_that_does_not_drain_is_killed(service, caplog):
    with Supervisor([service], print, QUICK) as supervisor:
        supervisor.wait_until_ready()
        process = process_of(service)
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "it to stop")
        supervisor.drain([service], 0.1)

    assert "worker has not exited" in caplog.text
    assert not process.is_running()


@pytest.mark.parametrize("frozen", [False, True])
def test_children_and_theirs_end_with_a_parent_that_is_killed(frozen):
    script = (
        "import os, time; from baton.up.process import Process\n"
        "child = Process(['sh', '-c', 'sleep 60 & echo started; wait'], os.environ, print)\n"
        "time.sleep(60)"
    )
    lines = []
    parent = Process([sys.executable, "-c", script], environment(), lines.append)
    wait_until(lambda: lines == ["started"], "the grandchild")
    descendants = psutil.Process(parent.pid).children(recursive=True)
    if frozen:
        descendants[-1].suspend()

    parent.kill()

    assert len(descendants) == 3
    assert_all_end(descendants)

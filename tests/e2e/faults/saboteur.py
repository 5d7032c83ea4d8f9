"""`baton`, with faults that a test switches on by making files: see `Switches`."""

import os
import signal
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

FOLDER_VARIABLE = "BATON_TEST_SWITCHES"
POISON = [31, 41, 59, 26, 53]
"""Computing a prompt that begins so kills the worker."""
MOONCAKE_PORTS = range(15000, 17001)


class Switches:
    """One worker's faults, as both it and the test see them.

    hold_step    a step waits if one of its rows starts at or beyond the position given
    hold_read    a read of KV pages waits before it begins
    slow_step    each step takes the seconds given longer
    fail_step    a step raises, as it does after a CUDA error
    nan          the logits are not numbers
    cut          the connections to other workers' Mooncake ports are shut, once
    """

    def __init__(self, folder):
        self.folder = Path(folder)

    def set(self, name, value=0):
        (self.folder / "draft").write_text(str(value))
        (self.folder / "draft").rename(self.folder / name)

    def get(self, name):
        with suppress(FileNotFoundError):
            return float((self.folder / name).read_text())

    def clear(self):
        """Holds go last, so that the marks of what they let go are kept."""
        for path in sorted(self.folder.iterdir(), key=lambda path: path.name.startswith("hold_")):
            path.unlink(missing_ok=True)

    def mark(self, name):
        (self.folder / name).touch()

    def marked(self, name):
        """`holding`: something waits at a hold. `reading`: a read began. `was_cut`."""
        return (self.folder / name).exists()

    def hold_while(self, condition):
        if condition():
            self.mark("holding")
            while condition():
                time.sleep(0.01)


def sabotage(switches):
    from common.models.decoder import Decoder
    from common.runner.cpu import CpuRunner
    from kvtransfer.mooncake import Mooncake

    launch, logits, begin_read = CpuRunner.launch, Decoder.logits, Mooncake.begin_read

    def faulty_launch(self, step, expect):
        def is_held():
            position = switches.get("hold_step")
            return position is not None and max(step.starts) >= position

        switches.hold_while(is_held)
        time.sleep(switches.get("slow_step") or 0)
        if switches.marked("fail_step"):
            raise RuntimeError("the device is gone")
        if any(step.tokens[at : at + len(POISON)] == POISON for at in range(len(step.tokens))):
            os.kill(os.getpid(), signal.SIGKILL)
        launch(self, step, expect)

    def faulty_logits(self, hidden):
        return logits(self, hidden) * (float("nan") if switches.marked("nan") else 1)

    def faulty_begin_read(self, *arguments):
        switches.hold_while(lambda: switches.marked("hold_read"))
        ticket = begin_read(self, *arguments)
        switches.mark("reading")
        return ticket

    CpuRunner.launch, Decoder.logits = faulty_launch, faulty_logits
    Mooncake.begin_read = faulty_begin_read
    threading.Thread(target=_cut_when_told, args=[switches], daemon=True).start()


def _cut_when_told(switches):
    while not switches.marked("cut"):
        time.sleep(0.05)
    for descriptor in os.listdir("/proc/self/fd"):
        with (
            suppress(OSError),
            socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as connection,
        ):
            is_ip = connection.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_INET
            if is_ip and connection.getpeername()[1] in MOONCAKE_PORTS:
                connection.shutdown(socket.SHUT_RDWR)
    switches.mark("was_cut")


if __name__ == "__main__":
    from baton.cli import app

    sabotage(Switches(os.environ[FOLDER_VARIABLE]))
    app()

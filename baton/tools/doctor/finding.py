"""What checks find, and how one is run so that it can neither hang nor crash the others."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Literal

Status = Literal["ok", "skip", "warn", "fail"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    remedy: str | None = None
    """For every warning and failure."""


Findings = Iterator[Finding]


def bounded(name: str, check: Findings, seconds: float) -> Findings:
    """The findings of `check`, which has `seconds` for each.

    Neither a name look-up nor a read from a stuck driver's sysfs can be interrupted, so the check
    runs on a thread that can be left behind.
    """
    found: SimpleQueue[Finding | None] = SimpleQueue()

    def work() -> None:
        try:
            for finding in check:
                found.put(finding)
        except Exception as error:
            remedy = "if the error names nothing that you can repair, report it as a bug"
            found.put(Finding(name, "fail", f"the check broke off: {error!r}", remedy))
        found.put(None)

    threading.Thread(target=work, daemon=True).start()
    try:
        while finding := found.get(timeout=seconds):
            yield finding
    except Empty:
        remedy = "look for a stuck driver or name server, or raise --timeout or --peer-timeout"
        yield Finding(name, "fail", f"the check made no progress for {seconds:g} s", remedy)

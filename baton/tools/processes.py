"""The child processes of a benchmark or a plan."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any


@contextmanager
def child(name: str, target: Callable[..., None], *arguments: Any) -> Iterator[BaseProcess]:
    """Runs `target` in a new interpreter, which outlives neither the block nor this process."""
    spawn = multiprocessing.get_context("spawn")  # Threads and CUDA do not survive a fork.
    process = spawn.Process(name=name, target=_as_child, args=(target, arguments), daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def follow_parent() -> None:
    """Makes a child of `multiprocessing` end when its parent does, however that dies."""

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=end_with_parent, daemon=True).start()


def _as_child(target: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    follow_parent()
    target(*arguments)

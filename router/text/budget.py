"""Limits on rendering and tokenizing one request's text."""

import itertools
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event

from router.errors import ClientLeft

_CALLS_BETWEEN_CHECKS = 512


class PromptTooLong(Exception):
    """The text is certain to exceed its budget."""

    def __init__(self, tokens: int | None = None) -> None:
        self.tokens = tokens
        """The text's token count, if all of it was tokenized."""


@dataclass(frozen=True, slots=True)
class Budget:
    tokens: int = sys.maxsize
    abandoned: Event | None = None
    """Set from another thread when the client leaves."""
    characters: int = sys.maxsize

    def check(self, tokens: int = 0) -> None:
        """Raise if the client has left, or if `tokens` is over the limit."""
        if self.abandoned and self.abandoned.is_set():
            raise ClientLeft
        if tokens > self.tokens:
            raise PromptTooLong

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Call `check` from within code that does not know of it, such as a template.

        This thread's trace function runs at each call of a Python function, and what it raises
        comes out of that call. The code runs at about half its speed.
        """
        calls = itertools.count(1)

        def on_call(*_: object) -> None:
            if next(calls) % _CALLS_BETWEEN_CHECKS == 0:
                self.check()
                time.sleep(0)  # Or the event loop waits 5 ms for the GIL after each system call.

        previous = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

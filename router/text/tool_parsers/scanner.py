"""Lets a parser be written as if it had the whole text.

Its methods are generators, which pause until enough text has come to decide. So no result can
depend on where the text was cut, and each character is looked at a bounded number of times.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from router.text.stops import start_of_prefix

_Result = TypeVar("_Result")
Step = Generator[None, None, _Result]
Sink = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")


class Scanner:
    """Text that is consumed goes to the given sink, or else is held until it is released."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._held: list[str] = []

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def hold(self, text: str) -> None:
        self._held.append(text)

    def release(self) -> str:
        text, self._held = "".join(self._held), []
        return text

    def release_all(self, sink: Sink) -> None:
        """What is held, and what has not been consumed yet."""
        self.advance(len(self._text))
        if text := self.release():
            sink(text)

    def advance(self, count: int, sink: Sink | None = None) -> None:
        if text := self._text[self._at : self._at + count]:
            self._at += len(text)
            (sink or self.hold)(text)

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Step[bool]:
        while True:
            ahead = self._text[self._at : self._at + len(literal)]
            if ahead == literal or self.ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def take(self, literal: str) -> Step[bool]:
        if found := (yield from self.sees(literal)):
            self.advance(len(literal))
        return found

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Step[None]:
        """Consume what a pattern of the form `[...]*` matches."""
        while True:
            if match := characters.match(self._text, self._at):
                self.advance(match.end() - self._at, sink)
            if self._at < len(self._text) or self.ended:
                return
            yield

    def space(self) -> Step[None]:
        return self.run(_SPACE)

    def until(self, marker: str, sink: Sink) -> Step[bool]:
        """Consume the text before the marker, then hold the marker. False if it never comes."""
        while (found := self._text.find(marker, self._at)) < 0:
            if self.ended:
                self.advance(len(self._text), sink)
                return False
            self.advance(start_of_prefix(self._text[self._at :], marker), sink)
            yield
        self.advance(found - self._at, sink)
        self.advance(len(marker))
        return True

    def rest(self, sink: Sink) -> Step[None]:
        while (yield from self.peek()):
            self.advance(len(self._text), sink)

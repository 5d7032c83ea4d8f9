"""Prompt lookup: what followed a sequence's last tokens before may follow them again."""

from itertools import cycle, islice

from common.scheduler.sequence import Sequence

MATCHES = 3, 6, 12
"""The n-gram lengths to look for. The longest match is used."""
WINDOW = 16_384
"""How far back to look, which bounds the time."""


class NgramProposer:
    """It keeps each token as a character, since `str.rfind` needs no index to be quick."""

    # A short memory, since a model starts and stops quoting its prompt abruptly.
    cost, memory = 0.0, 4

    def __init__(self) -> None:
        self._texts: dict[int, tuple[str, int]] = {}
        """By attempt: its last tokens, and how many it had in all."""

    def draft(self, sequence: Sequence, most: int) -> list[int]:
        text, follows = self._text(sequence), 0
        for size in MATCHES:
            if (at := text.rfind(text[-size:], 0, -1)) < 0:
                break
            follows = at + size
        return [*map(ord, islice(cycle(text[follows : follows + most]), most))] if follows else []

    def launched(self, sequences: list[Sequence]) -> None:
        """Prompt lookup does not depend on what the device has run."""

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence.attempt, None)

    def _text(self, sequence: Sequence) -> str:
        text, known = self._texts.get(sequence.attempt, ("", 0))
        new = sequence.tokens[max(known, len(sequence.tokens) - WINDOW) :]
        text = (text + "".join(map(chr, new)))[-WINDOW:]
        self._texts[sequence.attempt] = text, len(sequence.tokens)
        return text

"""Progress on standard error, tables on standard output, and JSON in a file."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table


class Progress:
    """Counts finished requests: in place on a terminal, and with a line now and then elsewhere.

    rich's progress bar has a thread, which would delay the measured requests at random moments.
    """

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._terminal = sys.stderr.isatty()
        self._started = self._shown = time.monotonic()
        if self._terminal:
            self._show()

    def advance(self) -> None:
        self._done += 1
        quiet = time.monotonic() - self._shown
        if self._done == self._total or quiet > (0.2 if self._terminal else 10):
            self._show()

    def _show(self) -> None:
        self._shown = time.monotonic()
        seconds = self._shown - self._started
        line = f"{self._label}: {self._done}/{self._total} requests, {seconds:.1f} s"
        end = "\r" if self._terminal and self._done < self._total else "\n"
        print(line, end=end, file=sys.stderr, flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(_cell, row))
    print(f"\n{title}")
    # Wide enough that no digit is ever cut off, whatever the terminal.
    Console(width=1000, markup=False).print(table)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.{1 if value >= 100 else 2}f}"
    return "-" if value is None else str(value)


def write_json(path: Path | None, report: object) -> None:
    if path:
        path.write_text(json.dumps(report, indent=1) + "\n")


def printable(text: str) -> str:
    """Text from a peer or a program, without the control characters that would drive a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)

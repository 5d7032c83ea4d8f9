"""Flags that several tools share, and the checks of their values."""

import os
from collections.abc import Container, Iterable
from importlib.util import find_spec
from math import inf, isinf, isnan
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Option

from baton.flags import flag_name
from baton.tools.traces import TimeUnit

Number = TypeVar("Number", int, float)

JsonFile = Annotated[
    Path | None, Option("--json", dir_okay=False, help="Also write the figures to this file.")
]
PlotFile = Annotated[
    Path | None, Option(dir_okay=False, help="Also plot the results: .png, .svg or .pdf.")
]
TraceTimeUnit = Annotated[
    TimeUnit | None, Option(help="The unit of the trace's times. Default: its format's.")
]
TraceBlockTokens = Annotated[
    int | None,
    Option(min=2, max=1 << 20, help="Tokens per hash id in the trace. Default: its format's."),
]
TRACE_UNITS = ("trace_time_unit", "trace_block_tokens")


def refuse_flags(settings: object, names: Iterable[str], when: str) -> None:
    """Raises if one of these fields was set, since it would be ignored."""
    for name in names:
        if getattr(settings, name) != getattr(type(settings), name):
            raise ValueError(f"{flag_name(name)} has no effect {when}")


def refuse_infinite(settings: object, unbounded: Container[str] = ()) -> None:
    """Typer's ranges let `inf` and `nan` pass. Only the `unbounded` fields may be `inf`."""
    for name, value in vars(settings).items():
        if isinstance(value, float) and (isnan(value) or (isinf(value) and name not in unbounded)):
            raise ValueError(f"{flag_name(name)} takes a finite number, not {value}")


def number_list(
    flag: str, text: str, kind: type[Number], within: range | None = None
) -> list[Number]:
    """The numbers of a comma list, which must be positive, or else `within` the given range."""
    what = "whole numbers" if kind is int else "numbers"
    what = f"{what} from {within[0]} to {within[-1]}," if within else f"positive {what}"
    problem = ValueError(f"{flag} takes {what} separated by commas, not {text!r}")
    try:
        numbers = [kind(part) for part in text.split(",")]
    except ValueError:
        raise problem from None
    if not all(number in within if within else 0 < number < inf for number in numbers):
        raise problem
    return numbers


def check_writable(path: Path | None, *inputs: Path | None) -> None:
    """Finds a bad path before the measurement, instead of losing its result or an input."""
    if not path:
        return
    if any(each and each.resolve() == path.resolve() for each in inputs):
        raise ValueError(f"{path} is an input, and would be overwritten: write to another file")
    if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ValueError(f"cannot write {path}: check that its folder exists and is writable")


def check_plot(path: Path | None) -> None:
    check_writable(path)
    if path and path.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError("--plot takes a file name that ends in .png, .svg or .pdf")
    if path and not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")

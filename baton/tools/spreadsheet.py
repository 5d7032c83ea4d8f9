"""Reads rows, numbers and dates from CSV or JSON lines, also as a spreadsheet saves them.

A cell such as 1.200 or 01/02/2024 has several readings. So a file is read in each notation, and is
refused if two notations fit all of it and disagree.
"""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar

import msgspec
from dateutil import parser  # type: ignore[import-untyped]

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
MAX_COUNT = 100_000_000
NUMBER_REMEDY = "format the column as plain numbers, without separators"
DATE_REMEDY = "open the original, format the column as yyyy-mm-dd hh:mm:ss.000, and save it again"

_FENCE = "```"
_THOUSANDS = re.compile(r"^\+?[1-9]\d{0,2}([,\s'\u2019]\d{3})+(?!\d)")
_SWAP_MARKS = str.maketrans(",.", ".,")
_NO_DATE = datetime(1904, 1, 1)

Value = TypeVar("Value")
Row = tuple[int, tuple[str, ...], Sequence[Any]]
"""A line's number, its column names and its cells."""


class Unreadable(Exception):
    def __init__(self, cause: str, line: int | None = None) -> None:
        self.cause, self.line = cause, line


@dataclass
class Column:
    name: str
    lines: Sequence[int]
    cells: Sequence[Any]
    """Text, or values from JSON, whose notation is never in doubt."""

    def parse(self, parse_cell: Callable[[Any], Value]) -> list[Value]:
        """`parse_cell` raises a ValueError whose text can follow the cell's."""
        values: list[Value] = []
        try:
            for cell in self.cells:
                values.append(parse_cell(cell))
        except ValueError as error:
            raise self.problem(len(values), str(error)) from None
        return values

    def problem(self, row: int, cause: str) -> Unreadable:
        text = as_text(self.cells[row])
        shown = text if len(text) <= 40 else text[:40] + "..."
        what = f"{shown!r} {cause}" if shown else "is empty: fill it in, or delete the line"
        return Unreadable(f"{self.name} {what}", self.lines[row])


def as_text(cell: Any) -> str:
    return str(cell) if isinstance(cell, str | Decimal) else json.dumps(cell, default=str)


def read_rows(text: str, is_header: Callable[[Sequence[str]], bool]) -> Iterable[Row] | None:
    """The rows from the first JSON object or CSV header on, or None without one.

    The lines above it are taken for a title.
    """
    if re.match(r"\s*\[\s*\{", text):
        raise Unreadable("it is one JSON array: write one object a line, as jq -c '.[]' does")
    lines = ["" if line.strip().startswith(_FENCE) else line for line in text.split("\n")]
    for above, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        # The second pattern is an object that has lost its beginning, which is no title.
        if re.match(r'\s*"?\{|.*":.*\}', line[:4096]):
            return _json_rows(lines, above)
        for separator in SEPARATORS:
            start = line[: csv.field_size_limit()]
            if is_header(next(csv.reader([start], delimiter=separator, skipinitialspace=True))):
                return _csv_rows(lines, above, separator)
    return None


def _json_rows(lines: list[str], above: int) -> Iterator[Row]:
    # Unlike msgspec, json reads the NaN that Python scripts write into other columns.
    decoder = json.JSONDecoder(parse_float=Decimal)
    for number, line in enumerate(map(str.strip, lines[above:]), above + 1):
        if not line.strip(SEPARATORS + '" '):
            continue
        try:
            # A spreadsheet that opens JSON lines splits them at commas, and saves quoted pieces.
            if quoted := re.match(rf'"\{{(?:[^"]|"")*"([{SEPARATORS}]?)', line):
                line = ",".join(next(csv.reader([line], delimiter=quoted[1] or ",")))
            record = decoder.decode(line.rstrip(","))
        except (ValueError, ArithmeticError, RecursionError, csv.Error) as error:
            cause = f"not a JSON object ({error})".replace("line 1 ", "")
            raise Unreadable(cause, number) from None
        if not isinstance(record, dict):
            raise Unreadable("not a JSON object", number)
        yield number, tuple(record), list(record.values())


def _csv_rows(lines: list[str], above: int, separator: str) -> Iterator[Row]:
    """The header comes first, as a row without cells."""
    # Without quotes, [1, 2, 3] would be three cells.
    joined = (re.sub(r"\[[-\d, ]+\]", lambda ids: ids[0].replace(",", " "), x) for x in lines)
    # The fence comes back as a row of its own, unless an open quote swallows it.
    reader = csv.reader([*joined, _FENCE][above:], delimiter=separator, skipinitialspace=True)
    number, names = above + 1, None
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if above + reader.line_num > len(lines):
                if cells != [_FENCE]:
                    raise Unreadable("a quotation mark is never closed", number)
            elif names is None:
                yield number, (names := tuple(cells)), ()
            elif any(cells[len(names) :]):
                remedy = f"put quotes around values that contain {separator!r}"
                cause = f"{len(cells)} values under {len(names)} column names: {remedy}"
                raise Unreadable(cause, number)
            elif any(cells):
                yield number, names, cells + [""] * (len(names) - len(cells))
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise Unreadable(f"not valid CSV ({error}): is a quotation mark missing?", number) from None


def _read_in_any(
    notations: Iterable[str],
    readers: list[tuple[Column, Callable[[str], list[Any]]]],
    doubt: Callable[..., str],
) -> list[list[Any]]:
    """Each column's values, on which all notations that fit every line must agree.

    If none fits, the error is that of the notation that got furthest.
    """
    readings, problems = [], []
    for notation in notations:
        try:
            readings.append([read(notation) for _, read in readers])
        except Unreadable as problem:
            problems.append(problem)
    if not readings:
        raise max(problems, key=lambda problem: problem.line or 0)
    for (column, _), *versions in zip(readers, *readings, strict=True):
        for row, values in enumerate(zip(*versions, strict=True)):
            if len(set(values)) > 1:
                raise column.problem(row, doubt(*values))
    return readings[0]


def read_numbers(columns: list[tuple[Column, int | None]]) -> list[list[Any]]:
    """Ints in a column that comes with its least count, and Decimals in one with None."""
    return _read_in_any(
        ".,",
        [(column, partial(_numbers, column, least)) for column, least in columns],
        lambda one, other: f"may mean {float(one):.15g} or {float(other):.15g}: {NUMBER_REMEDY}",
    )


def _numbers(column: Column, least: int | None, decimal_mark: str) -> list[Any]:
    def parse(cell: Any) -> Decimal:
        if isinstance(cell, str) and not cell.isdecimal():
            cell = cell.strip().translate(_SWAP_MARKS if decimal_mark == "," else {})
            cell = _THOUSANDS.sub(lambda digits: re.sub(r"\D", "", digits[0]), cell)
        try:
            if not 0 <= (number := msgspec.convert(cell, Decimal)) < 10**19:
                raise ValueError
        except (ValueError, ArithmeticError):
            raise ValueError(f"is not a {'' if least is None else 'whole '}number") from None
        if least is not None and not (least <= number <= MAX_COUNT and number == int(number)):
            raise ValueError(f"is not a whole number from {least} to {MAX_COUNT:,}")
        return number

    numbers = column.parse(parse)
    # A spreadsheet saves what it shows: 1700158546680 becomes 1.70016E+12.
    texts = ((row, cell) for row, cell in enumerate(column.cells) if isinstance(cell, str))
    scientific = [row for row, text in texts if "e" in text.lower()]
    digits = max((len(numbers[row].as_tuple().digits) for row in scientific), default=0)
    for row in scientific:
        if numbers[row].adjusted() >= digits:
            raise column.problem(row, f"may have been rounded: in the original, {NUMBER_REMEDY}")
    return numbers if least is None else list(map(int, numbers))


def read_dates(column: Column) -> list[float]:
    """Each cell's seconds after the first."""
    doubt = f"does not show which is the day and which the month: {DATE_REMEDY}"
    orders = "ymd", "mdy", "dmy"
    return _read_in_any(orders, [(column, partial(_seconds, column))], lambda *_: doubt)[0]


def _seconds(column: Column, order: str) -> list[float]:
    times = column.parse(lambda cell: _date(str(cell), order))
    for row, time in enumerate(times):
        undated, first = time.year == _NO_DATE.year, times[0]
        if (undated, not time.tzinfo) != (first.year == _NO_DATE.year, not first.tzinfo):
            cause = f"and line {column.lines[0]} differ in having a date or a time zone"
            raise column.problem(row, cause)
        if undated and row and time < times[row - 1]:
            cause = f"is earlier than the line before, and has no date: {DATE_REMEDY}"
            raise column.problem(row, cause)
    if len(set(times)) < len(times) and not any(t.second or t.microsecond for t in times):
        raise column.problem(0, f"and all other times have lost their seconds: {DATE_REMEDY}")
    return [(time - times[0]).total_seconds() for time in times]


def _date(text: str, order: str) -> datetime:
    # dateutil would complete these, and take 15:46.7 for hours and minutes.
    if re.search(r"\d:\d\d", text) and not re.search(r"\d:\d\d:\d\d", text):
        lack = "only minutes and seconds" if re.search(r":\d\d[.,]", text) else "no seconds"
        raise ValueError(f"has {lack}: {DATE_REMEDY}")
    try:
        if ":" not in text or len(text) > 100:
            raise ValueError("it has no time")
        if re.fullmatch(r"\d{4}-\d\d-\d\d[ T]\d\d:[\d:.,+Z-]+", text):
            return datetime.fromisoformat(text)  # The published form, a hundred times faster.
        first = {"dayfirst": order == "dmy", "yearfirst": order == "ymd"}
        time = parser.parse(text, default=_NO_DATE, tzinfos=_offset, **first)
        # To dateutil the order is only a hint, which it drops wherever another fits.
        numeric = re.search(r"(\d+)[-./] ?(\d+)[-./] ?(\d+)", text.partition(":")[0])
        if numeric and [int(numeric[order.index(x) + 1]) for x in "md"] != [time.month, time.day]:
            raise ValueError("it is not in the order of the lines above")
        return time
    except (ValueError, ArithmeticError) as error:
        example = "2023-11-16 18:15:46.680"
        raise ValueError(f"is not a date and time such as {example} ({str(error)[:80]})") from None


def _offset(zone: str | None, offset: int | None) -> int | None:
    if zone and offset is None:
        raise ValueError(f"write {zone} as an offset")
    return offset

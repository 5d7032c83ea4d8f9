"""Numbers and dates as spreadsheets write them. A file keeps to one notation for each."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime
from decimal import Decimal
from typing import Any, TypeVar, cast

from dateutil import parser  # type: ignore[import-untyped]

from baton.tools.traces.table import Column, Misread

NUMBER_REMEDY = "format the column as plain numbers, without separators"
DATE_REMEDY = "open the original, format the column as yyyy-mm-dd hh:mm:ss.000, and save it again"
MAX_TOKENS = 100_000_000

_NUMBERS = {
    mark: re.compile(
        rf"\+?(\d+(?:[{mark}]\d*)?(?:[eE][+-]?\d\d?)?"
        rf"|[1-9]\d{{0,2}}(?:[{groups}\s'\u2019]\d{{3}})+(?:[{mark}]\d*)?)"
    )
    for mark, groups in (".,", ",.")
}
_NO_DATE = datetime(1904, 1, 1)

Number = int | Decimal
Reading = TypeVar("Reading")


def _readings(read: Callable[[str], Reading], notations: Iterable[str]) -> list[Reading]:
    """In each notation that fits every line. If none does, the one that got furthest complains."""
    readings, problems = [], []
    for notation in notations:
        try:
            readings.append(read(notation))
        except Misread as problem:
            problems.append(problem)
    if not readings:
        raise max(problems, key=lambda problem: problem.line or 0)
    return readings


def read_numbers(counts: list[Column], times: list[Column], least: int) -> list[list[Number]]:
    """The values of `counts`, which are whole and at least `least`, and then those of `times`."""

    def read(mark: str) -> list[list[Number]]:
        return [_numbers(c, mark, least) for c in counts] + [_numbers(c, mark) for c in times]

    readings = _readings(read, _NUMBERS)
    for column, ones, others in zip(counts + times, readings[0], readings[-1], strict=True):
        # A spreadsheet saves what it shows: 1700158546680 becomes 1.70016E+12.
        texts = ((row, text) for row, text in enumerate(column.values) if isinstance(text, str))
        scientific = {row: Decimal(ones[row]) for row, text in texts if "e" in text.lower()}
        shown = max((len(value.as_tuple().digits) for value in scientific.values()), default=0)
        for row, (one, other) in enumerate(zip(ones, others, strict=True)):
            if one != other:
                cause = f"may mean {float(one):.15g} or {float(other):.15g}"
                raise column.problem(row, f"{cause}: {NUMBER_REMEDY}")
            if row in scientific and scientific[row].adjusted() >= shown:
                raise column.problem(
                    row, f"may have been rounded: in the original, {NUMBER_REMEDY}"
                )
    return readings[0]


def _numbers(column: Column, mark: str, least: int | None = None) -> list[Number]:
    numbers: list[Any] = list(column.values)
    for row, value in enumerate(numbers):
        if isinstance(value, str) and value.isdecimal() and len(value) < 20:
            value = int(value)
        elif isinstance(value, str) and _NUMBERS[mark].fullmatch(value.strip()):
            value = Decimal(re.sub(rf"[^\deE+\-{mark}]", "", value).replace(mark, "."))
        if type(value) not in (int, Decimal) or not 0 <= value < 10**19:
            raise column.problem(row, f"is not a {'' if least is None else 'whole '}number")
        if least is not None and (value % 1 or not least <= value <= MAX_TOKENS):
            raise column.problem(row, f"is not a whole number from {least} to {MAX_TOKENS:,}")
        numbers[row] = value
    return numbers


def read_dates(column: Column) -> list[float]:
    """Seconds after the first."""
    for row, text in enumerate(map(str, column.values)):
        # dateutil would complete these, and take 15:46.7 for hours and minutes.
        if re.search(r"\d:\d\d", text) and not re.search(r"\d:\d\d:\d\d", text):
            lack = (
                "has only minutes and seconds"
                if re.search(r":\d\d[.,]", text)
                else "has no seconds"
            )
            raise column.problem(row, f"{lack}: {DATE_REMEDY}")
    readings = _readings(lambda order: _seconds(column, order), ("ymd", "mdy", "dmy"))
    for row, candidates in enumerate(zip(*readings, strict=True)):
        if len(set(candidates)) > 1:
            cause = f"does not show which is the day and which the month: {DATE_REMEDY}"
            raise column.problem(row, cause)
    return readings[0]


def _seconds(column: Column, order: str) -> list[float]:
    times: list[datetime] = []
    for row, text in enumerate(map(str, column.values)):
        try:
            times.append(time := _date(text, order))
        except (ValueError, ArithmeticError) as error:
            cause = f"is not a date and time such as 2023-11-16 18:15:46.680 ({str(error)[:80]})"
            raise column.problem(row, cause) from None
        undated, first = time.year == _NO_DATE.year, times[0]
        if (undated, not time.tzinfo) != (first.year == _NO_DATE.year, not first.tzinfo):
            cause = f"and line {column.lines[0]} differ in having a date or a time zone"
            raise column.problem(row, cause)
        if undated and row and time < times[-2]:
            cause = f"is earlier than the line before, and has no date: {DATE_REMEDY}"
            raise column.problem(row, cause)
    if len(set(times)) < len(times) and not any(t.second or t.microsecond for t in times):
        raise column.problem(0, f"and all other times have lost their seconds: {DATE_REMEDY}")
    return [(time - times[0]).total_seconds() for time in times]


def _date(text: str, order: str) -> datetime:
    if ":" not in text or len(text) > 100:
        raise ValueError("it has no time")
    if re.fullmatch(r"\d{4}-\d\d-\d\d[ T]\d\d:[\d:.,+Z-]+", text):
        return datetime.fromisoformat(text)  # As published, and a hundred times quicker.
    first = {"dayfirst": order == "dmy", "yearfirst": order == "ymd"}
    time = parser.parse(text, default=_NO_DATE, tzinfos=_offset, **first)
    # To dateutil the order is only a hint, which it drops wherever another fits.
    numeric = re.search(r"(\d+)[-./] ?(\d+)[-./] ?(\d+)", text.partition(":")[0])
    if numeric and [int(numeric[order.index(x) + 1]) for x in "md"] != [time.month, time.day]:
        raise ValueError("it is not in the order of the lines above")
    return cast(datetime, time)


def _offset(zone: str | None, offset: int | None) -> int | None:
    if zone and offset is None:
        raise ValueError(f"write {zone} as an offset")
    return offset

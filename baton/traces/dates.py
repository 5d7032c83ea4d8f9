"""Dates and times as spreadsheets write them. Only the time between requests matters."""

import re
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from baton.traces.rows import Cell, Misread

DAY = 86_400
ORDERS = ("ymd", "mdy", "dmy")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
REMEDY = "open the original file, format the column as yyyy-mm-dd hh:mm:ss.000, and save it again"

_STAMP = re.compile(
    r"(?:(?P<date>[^:]*\d\.?),?(?:T|\s+))?"
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?(?:[.,](?P<fraction>\d+))?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?"
    r"\s*(?P<zone>Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hour>\d\d)(?::?(?P<zone_minute>\d\d))?)?",
    re.IGNORECASE,
)


class _Stamp(NamedTuple):
    date: str
    seconds: Decimal
    """From that date's midnight in UTC, or in no zone."""
    zoned: bool


def read_dates(cells: list[Cell]) -> list[Decimal]:
    """Seconds after the first cell."""
    stamps = [_stamp(cell) for cell in cells]
    for cell, stamp in zip(cells, stamps, strict=True):
        if (bool(stamp.date), stamp.zoned) != (bool(stamps[0].date), stamps[0].zoned):
            raise cell.problem(f"and line {cells[0].line} differ in having a date or a time zone")
    times = _with_dates(cells, stamps) if stamps[0].date else _within_a_day(cells, stamps)
    if len(set(times)) < len(times) and not any(stamp.seconds % 60 for stamp in stamps):
        raise cells[0].problem(f"and all other times have lost their seconds: {REMEDY}")
    return times


def _stamp(cell: Cell) -> _Stamp:
    match = _STAMP.fullmatch(cell.text) if len(cell.text) < 100 else None
    if match and not match["second"]:
        if match["fraction"]:
            raise cell.problem(f"has only minutes and seconds: {REMEDY}")
        raise cell.problem(f"has no seconds: {REMEDY}")
    if not match or int(match["hour"]) > (12 if match["half"] else 23):
        if re.fullmatch(r"[\d.,]+", cell.text):
            raise cell.problem(f"is not a date and time, as Azure's timestamps are: {REMEDY}")
        raise cell.problem("is not a date and time such as 2023-11-16 18:15:46.680")
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].lower() == "p")
    ahead = int(match["zone_hour"] or 0) * 60 + int(match["zone_minute"] or 0)
    minutes = hour * 60 + int(match["minute"]) + (ahead if match["sign"] == "-" else -ahead)
    seconds = minutes * 60 + Decimal(f"{match['second']}.{match['fraction'] or 0}")
    return _Stamp(match["date"] or "", seconds, bool(match["zone"]))


def _within_a_day(cells: list[Cell], stamps: list[_Stamp]) -> list[Decimal]:
    for cell, stamp, before in zip(cells[1:], stamps[1:], stamps, strict=False):
        if stamp.seconds < before.seconds:
            raise cell.problem(f"is earlier than the line before, and has no date: {REMEDY}")
    return [stamp.seconds - stamps[0].seconds for stamp in stamps]


def _with_dates(cells: list[Cell], stamps: list[_Stamp]) -> list[Decimal]:
    """Tries each order of day, month and year. Those that fit every line must agree."""
    readings, problems = [], []
    for order in ORDERS:
        try:
            times = [_time(cell, stamp, order) for cell, stamp in zip(cells, stamps, strict=True)]
        except Misread as problem:
            problems.append(problem)
        else:
            readings.append([time - times[0] for time in times])
    if not readings:
        raise max(problems, key=lambda problem: problem.line or 0)
    for cell, *candidates in zip(cells, *readings, strict=True):
        if len(set(candidates)) > 1:
            raise cell.problem(f"does not show which is the day and which the month: {REMEDY}")
    return readings[0]


def _time(cell: Cell, stamp: _Stamp, order: str) -> Decimal:
    if (day := _day(stamp.date, order)) is None:
        raise cell.problem(f"has no valid date, or not in the order of the lines above: {REMEDY}")
    return day * DAY + stamp.seconds


@lru_cache(maxsize=1024)
def _day(text: str, order: str) -> int | None:
    text = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*", "", text.lower())
    parts = re.findall(r"\d+|[^\W\d]+", text)
    if len(parts) != len(order):
        return None
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    if len(year) not in (2, 4):
        return None
    try:
        number = MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
        return date(int(year) + 2000 * (len(year) == 2), number, int(day)).toordinal()
    except (ValueError, OverflowError):
        return None

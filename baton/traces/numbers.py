"""Numbers as spreadsheets write them. One file has one decimal mark, which its cells reveal."""

import re
from decimal import Decimal

from baton.traces.rows import Cell, Misread

MAX_TOKENS = 100_000_000
MAX_MILLISECONDS = 10**14

_NOTATIONS = {
    mark: re.compile(
        rf"\+?(?P<whole>\d+|[1-9]\d{{0,2}}(?:[{groups}\s'\u2019]\d{{3}})+)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d{{1,2}})?"
    )
    for mark, groups in (".,", ",.")
}
REMEDY = "format the column as plain numbers, without separators"


def read_numbers(counts: list[list[Cell]], times: list[Cell]) -> list[list[Decimal]]:
    """The columns of token counts, and then that of milliseconds."""
    columns, readings, problems = [*counts, times], [], []
    for mark in _NOTATIONS:
        try:
            whole = [[_count(cell, mark) for cell in column] for column in counts]
            readings.append([*whole, [_milliseconds(cell, mark) for cell in times]])
        except Misread as problem:
            problems.append(problem)
    if not readings:
        # The mark that got further is likelier to be the file's.
        raise max(problems, key=lambda problem: problem.line or 0)
    for column, ones, others in zip(columns, readings[0], readings[-1], strict=True):
        for cell, one, other in zip(column, ones, others, strict=True):
            if one != other:
                raise cell.problem(
                    f"may mean {one.normalize():f} or {other.normalize():f}: {REMEDY}"
                )
        _refuse_rounded(column, ones)
    return readings[0]


def _count(cell: Cell, mark: str) -> Decimal:
    value = _number(cell, mark)
    if value is None or not 1 <= value <= MAX_TOKENS or value % 1:
        raise cell.problem(f"is not a whole number of tokens from 1 to {MAX_TOKENS:,}")
    return value


def _milliseconds(cell: Cell, mark: str) -> Decimal:
    value = _number(cell, mark)
    if value is None or value > MAX_MILLISECONDS:
        raise cell.problem("is not a number of milliseconds, as Mooncake's timestamps are")
    return value


def _number(cell: Cell, mark: str) -> Decimal | None:
    if cell.text.isdecimal():
        return Decimal(cell.text)
    if not (match := _NOTATIONS["." if cell.typed else mark].fullmatch(cell.text)):
        return None
    whole = re.sub(r"\D", "", match["whole"])
    if match["exponent"] and whole != match["whole"]:  # 3.000E+03 has no thousands.
        return None
    return Decimal(f"{whole}.{match['fraction'] or ''}{match['exponent'] or ''}")


def _refuse_rounded(column: list[Cell], values: list[Decimal]) -> None:
    """A spreadsheet saves what it shows: 1700158546680 becomes 1.70016E+12."""
    scientific = [
        (cell, value)
        for cell, value in zip(column, values, strict=True)
        if not cell.typed and "e" in cell.text.lower()
    ]
    shown = max((len(value.as_tuple().digits) for _, value in scientific), default=0)
    for cell, value in scientific:
        if value.adjusted() >= shown:
            raise cell.problem(f"may have been rounded: in the original file, {REMEDY}")

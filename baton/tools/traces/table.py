"""Finds a trace's columns in JSON lines or CSV, without interpreting them."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
SPELLINGS = (
    ("timestamp",),
    ("input_length", "ContextTokens", "Request tokens"),
    ("output_length", "GeneratedTokens", "Response tokens"),
)
"""Of the time, the prompt and the output. Case and punctuation do not count."""

_FENCE = "```"
_Row = tuple[int, tuple[str, ...], Sequence[Any]]
"""A line's number, its names and its values."""


class Misread(Exception):
    """What is wrong with a line, or with the whole file."""

    def __init__(self, line: int | None, cause: str) -> None:
        self.line, self.cause = line, cause


@dataclass
class Column:
    name: str
    lines: list[int]
    values: list[Any] = field(default_factory=list)
    """Text, or JSON's own values, which no locale has touched."""

    def problem(self, row: int, cause: str) -> Misread:
        text = _text(self.values[row])
        shown = text if len(text) <= 40 else text[:40] + "..."
        what = f"{shown!r} {cause}" if shown else "is empty: fill it in, or delete the line"
        return Misread(self.lines[row], f"{self.name} {what}")


def _text(value: Any) -> str:
    return str(value) if isinstance(value, str | Decimal) else json.dumps(value, default=str)


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def read_columns(text: str) -> tuple[set[str], list[Column]]:
    """The plain names of all columns, and the columns of times, prompts, outputs and hash ids."""
    if re.match(r"\s*\[\s*\{", text):
        raise Misread(None, "it is one JSON array: write one object a line, as jq -c '.[]' does")
    lines: list[int] = []
    columns: list[Column] = []
    header = None
    for line, names, values in _rows(text.split("\n")) if text.strip() else ():
        if names != header:
            header, (places, id_places) = names, _places(line, names)
        if not columns:
            columns = [Column(name, lines) for name in (*(names[p] for p in places), "hash_ids")]
        lines.append(line)
        for column, place in zip(columns, places, strict=False):
            column.values.append(values[place])
        columns[-1].values.append(" ".join([_text(values[place]) for place in id_places]).strip())
    if not header:
        raise Misread(None, "it has no requests")
    return set(map(plain, header)), columns


def _places(line: int, names: tuple[str, ...]) -> tuple[list[int], list[int]]:
    places = []
    for spellings in SPELLINGS:
        found = [at for at, name in enumerate(names) if plain(name) in map(plain, spellings)]
        if not found:
            raise Misread(line, f"there is no {' or '.join(spellings)}")
        if len(found) > 1:
            raise Misread(line, f"both {names[found[0]]} and {names[found[1]]}: delete one")
        places += found
    # Converters from JSON give a list one column for each item: hash_ids/0, hash_ids/1 and so on.
    ids = [at for at, name in enumerate(names) if plain(name).startswith("hashid")]
    return places, sorted(ids, key=lambda at: int("0" + re.sub(r"\D", "", names[at])))


def _rows(lines: list[str]) -> Iterable[_Row]:
    """The first object, or line of column names, decides. The lines above it are a title."""
    known = {plain(name) for spellings in SPELLINGS for name in spellings}
    for above, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        # The end of an object that lost its beginning is no title.
        if re.match(r'\s*"?\{|.*":.*\}', line[:4096]):
            return _json_rows(lines, above)
        for separator in SEPARATORS:
            reader = partial(csv.reader, delimiter=separator, skipinitialspace=True)
            (cells,) = reader([line[: csv.field_size_limit()]])
            if sum(plain(cell) in known for cell in cells) >= 2:
                _places(above + 1, names := tuple(map(str.strip, cells)))
                return _csv_rows(reader, lines, above + 1, names)
    raise Misread(
        None,
        f"none of its first {HEADER_WITHIN_LINES} lines is a JSON object or names the columns: "
        f"expected {'; '.join(' or '.join(spellings) for spellings in SPELLINGS)}",
    )


def _json_rows(lines: list[str], above: int) -> Iterator[_Row]:
    # Unlike msgspec, this reads the NaN that Python's scripts write into other columns.
    decoder = json.JSONDecoder(parse_float=Decimal)
    for number, line in enumerate(map(str.strip, lines[above:]), above + 1):
        if not line.strip(SEPARATORS + '" ') or line.startswith(_FENCE):
            continue
        try:
            # A spreadsheet that opens JSON lines splits them at commas, and saves quoted pieces.
            if quoted := re.match(rf'"\{{(?:[^"]|"")*"([{SEPARATORS}]?)', line):
                line = ",".join(next(csv.reader([line], delimiter=quoted[1] or ",")))
            record = decoder.decode(line.rstrip(","))
        except (ValueError, ArithmeticError, RecursionError, csv.Error) as error:
            raise Misread(number, f"not a JSON object ({error})".replace("line 1 ", "")) from None
        if not isinstance(record, dict):
            raise Misread(number, "not a JSON object")
        yield number, tuple(record), list(record.values())


def _csv_rows(read: Any, lines: list[str], above: int, names: tuple[str, ...]) -> Iterator[_Row]:
    # Without quotes, [1, 2, 3] would be three cells. The added fence shows an unclosed quote.
    joined = (re.sub(r"\[[-\d, ]+\]", lambda ids: ids[0].replace(",", " "), x) for x in lines)
    reader, number = read([*joined, _FENCE][above:]), above + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if above + reader.line_num > len(lines) and cells != [_FENCE]:
                raise Misread(number, "a quotation mark is never closed")
            if any(cells[len(names) :]):
                raise Misread(
                    number,
                    f"{len(cells)} values under {len(names)} column names: "
                    f"put quotes around values that contain {reader.dialect.delimiter!r}",
                )
            if any(cells) and not cells[0].startswith(_FENCE):
                yield number, names, cells + [""] * (len(names) - len(cells))
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise Misread(number, f"not valid CSV ({error}): is a quotation mark missing?") from None

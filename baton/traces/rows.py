"""Finds each request's cells in a file's text, without interpreting them."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
FIELDS = {
    "timestamp": "time",
    "inputlength": "prompt",
    "contexttokens": "prompt",
    "outputlength": "output",
    "generatedtokens": "output",
}
"""By column, in lower case and without punctuation."""
REQUIRED = {
    "time": "timestamp",
    "prompt": "input_length or ContextTokens",
    "output": "output_length or GeneratedTokens",
}


class Misread(Exception):
    """What is wrong with a line, or with the whole file."""

    def __init__(self, line: int | None, cause: str) -> None:
        self.line, self.cause = line, cause


class Cell(NamedTuple):
    line: int
    column: str
    text: str
    typed: bool = False
    """It was a JSON number, which no locale has touched."""

    def problem(self, cause: str) -> Misread:
        shown = self.text if len(self.text) <= 40 else self.text[:40] + "..."
        what = f"{shown!r} {cause}" if shown else "is empty: fill it in, or delete the line"
        return Misread(self.line, f"{self.column} {what}")


@dataclass(frozen=True, slots=True)
class Row:
    time: Cell
    prompt: Cell
    output: Cell
    blocks: Cell | None

    @property
    def dated(self) -> bool:
        """Azure's times are dates, and Mooncake's are milliseconds."""
        return _plain(self.prompt.column) == "contexttokens"


def read_rows(text: str) -> list[Row]:
    if re.match(r"\s*\[\s*\{", text):
        raise Misread(None, "it is one JSON array: write one object a line, as jq -c '.[]' does")
    lines = text.split("\n")
    read = _json_rows if _is_json(lines) else _table_rows
    rows = list(read(lines)) if text.strip() else []
    if not rows:
        raise Misread(None, "it has no requests")
    return rows


def _is_json(lines: list[str]) -> bool:
    """Under column names, a quoted object is only a table's first cell."""
    firsts = [line.lstrip() for line in lines[:HEADER_WITHIN_LINES]]
    if any(line.startswith("{") for line in firsts):
        return True
    quoted = next((at for at, line in enumerate(firsts) if line.startswith('"{""')), None)
    return quoted is not None and not _find_header(lines[:quoted])


@lru_cache(maxsize=1024)
def _plain(column: str) -> str:
    return re.sub(r"[\W_]", "", column.lower())


def _row(line: int, cells: list[Cell]) -> Row:
    found: dict[str, Cell] = {}
    for cell in cells:
        if field := FIELDS.get(_plain(cell.column)):
            if field in found:
                raise Misread(line, f"both {found[field].column} and {cell.column}: delete one")
            found[field] = cell
    for field, names in REQUIRED.items():
        if field not in found:
            raise Misread(line, f"there is no {names}")
    # Converters from JSON give a list one column for each item: hash_ids/0, hash_ids/1 and so on.
    ids = [cell for cell in cells if _plain(cell.column).startswith("hashid")]
    ids.sort(key=lambda cell: int("0" + re.sub(r"\D", "", cell.column)))
    blocks = Cell(line, "hash_ids", " ".join(cell.text for cell in ids).strip()) if ids else None
    return Row(found["time"], found["prompt"], found["output"], blocks)


def _json_rows(lines: list[str]) -> Iterator[Row]:
    begun = False
    for number, line in enumerate(map(str.strip, lines), 1):
        line = _unquoted(number, line)
        # The end of a record that lost its beginning is no title.
        title = not begun and not line.startswith("{") and "}" not in line
        if not line or title or line.startswith("```"):
            continue
        begun = True
        try:
            record = json.loads(line.removesuffix(","))
        except json.JSONDecodeError as error:
            cause = f"not a JSON object ({error.msg}: column {error.colno})"
            raise Misread(number, cause) from None
        except (ValueError, RecursionError) as error:
            raise Misread(number, f"not a JSON object ({error})") from None
        if not isinstance(record, dict):
            raise Misread(number, "not a JSON object")
        cells = [
            Cell(number, key, value.strip())
            if isinstance(value, str)
            else Cell(number, key, json.dumps(value), typed=True)
            for key, value in record.items()
        ]
        yield _row(number, cells)


def _unquoted(number: int, line: str) -> str:
    """A spreadsheet that opens JSONL as CSV splits it at its commas, and saves quoted pieces."""
    if not line.startswith('"{""'):
        return line if line.strip(SEPARATORS + '" ') else ""
    after = re.match(rf'"(?:[^"]|"")*"([{SEPARATORS}])', line)
    try:
        pieces = next(csv.reader([line], delimiter=after[1] if after else ","))
    except csv.Error as error:
        raise Misread(number, f"not valid CSV ({error})") from None
    for piece in pieces:
        if re.fullmatch(r"[-\d.,]+E\+\d+", piece.strip()):
            raise Misread(number, f"the id {piece.strip()} has been rounded: use the original file")
    return ",".join(pieces).rstrip(",")


def _table_rows(lines: list[str]) -> Iterator[Row]:
    if not (found := _find_header(lines)):
        raise Misread(
            None,
            f"none of its first {HEADER_WITHIN_LINES} lines is a JSON object or names the columns: "
            "expected Mooncake's timestamp, input_length, output_length and hash_ids, "
            "or Azure's TIMESTAMP, ContextTokens and GeneratedTokens",
        )
    above, separator, header = found
    _row(above, [Cell(above, column, "") for column in header])
    reader = csv.reader(lines[above:], delimiter=separator, skipinitialspace=True)
    number = above + 1
    try:
        for texts in reader:
            texts = _rejoin_list([text.strip() for text in texts])
            if texts and lines[number - 1].count('"') % 2 and above + reader.line_num >= len(lines):
                raise Misread(number, "a quotation mark is never closed")
            if any(texts[len(header) :]):
                raise Misread(
                    number,
                    f"{len(texts)} values under {len(header)} column names: "
                    f"put quotes around values that contain {separator!r}",
                )
            if any(texts) and not texts[0].startswith("```"):
                texts += [""] * (len(header) - len(texts))
                yield _row(number, [Cell(number, *p) for p in zip(header, texts, strict=False)])
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise Misread(number, f"not valid CSV ({error}): is a quotation mark missing?") from None


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """The line's number, its separator and its names."""
    for number, line in enumerate(lines[:HEADER_WITHIN_LINES], 1):
        for separator in SEPARATORS:
            cells = csv.reader(
                [line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True
            )
            names = [name.strip() for name in next(cells)]
            if sum(_plain(name) in FIELDS for name in names) >= 2:
                return number, separator, names
    return None


def _rejoin_list(texts: list[str]) -> list[str]:
    """Without quotes, `[1, 2, 3]` has been split into three cells."""
    for first, text in enumerate(texts):
        if re.fullmatch(r"\[\s*\d+", text):
            for last in range(first + 1, len(texts)):
                if texts[last].endswith("]"):
                    return [*texts[:first], ",".join(texts[first : last + 1]), *texts[last + 1 :]]
    return texts

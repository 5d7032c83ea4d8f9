"""Reads request traces in the public formats: Mooncake, Azure, Qwen Bailian and BurstGPT."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from baton.tools import spreadsheet
from baton.tools.spreadsheet import DATE_REMEDY, Column, Unreadable

log = logging.getLogger(__name__)

TimeUnit = Literal["s", "ms", "us", "ns"]
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MAX_PLAUSIBLE_RATE = 100
_SPELLINGS = (
    ("timestamp",),
    ("input_length", "ContextTokens", "Request tokens"),
    ("output_length", "GeneratedTokens", "Response tokens"),
)
"""The names of the time, prompt and output columns. Case and punctuation do not count."""


class TraceError(ValueError):
    """A trace cannot be read. The message names the file, the line and the cause."""


@dataclass(frozen=True, slots=True)
class TraceRequest:
    at: float
    """Seconds after the trace's first request."""
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """An id for each `block_tokens` of the prompt, the last of which may be short.

    Prompts share a prefix as far as their ids are equal. Empty if the trace does not say.
    """
    block_tokens: int = 512


class TraceFormat(NamedTuple):
    columns: set[str]
    """The columns that identify it, unless they also identify a format listed above it."""
    unit: TimeUnit
    block_tokens: int = 512


BURSTGPT = TraceFormat({"requesttokens", "responsetokens"}, "s")
BAILIAN = TraceFormat({"inputlength", "chatid", "turn"}, "s", block_tokens=16)
MOONCAKE = TraceFormat({"inputlength", "outputlength"}, "ms")
AZURE = TraceFormat(set(), "s")


def read_trace(
    path: Path | str, time_unit: TimeUnit | None = None, block_tokens: int | None = None
) -> list[TraceRequest]:
    """At least one request, in order of arrival, the first at 0. Raises `TraceError`."""
    try:
        return _requests(Path(path).read_text(encoding="utf-8-sig"), time_unit, block_tokens)
    except OSError as error:
        raise TraceError(f"cannot read the trace {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TraceError(
            f"{path}, line {line}: not UTF-8 text: unpack it, or save it as CSV UTF-8"
        ) from None
    except Unreadable as problem:
        where = f"{path}, line {problem.line}" if problem.line else path
        raise TraceError(f"{where}: {problem.cause}") from None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _is_header(cells: Sequence[str]) -> bool:
    known = {_plain(name) for spellings in _SPELLINGS for name in spellings}
    return sum(_plain(cell) in known for cell in cells) >= 2


def _read_columns(text: str) -> tuple[set[str], list[Column]]:
    """The plain names of all columns, and the columns of times, prompts, outputs and hash ids."""
    rows = spreadsheet.read_rows(text, _is_header) if text.strip() else ()
    if rows is None:
        raise Unreadable(
            f"none of its first {spreadsheet.HEADER_WITHIN_LINES} lines is a JSON object or names "
            f"the columns: expected {'; '.join(map(' or '.join, _SPELLINGS))}"
        )
    header, records = None, []
    for line, names, cells in rows:
        if names != header:
            header, (places, id_places) = names, _find_columns(names, line)
        if cells:
            ids = " ".join([spreadsheet.as_text(cells[at]) for at in id_places]).strip()
            records.append((line, *[cells[at] for at in places], ids))
    if not header or not records:
        raise Unreadable("it has no requests")
    lines, *columns = zip(*records, strict=True)
    titled = zip([*(header[at] for at in places), "hash_ids"], columns, strict=True)
    return set(map(_plain, header)), [Column(name, lines, cells) for name, cells in titled]


def _find_columns(names: Sequence[str], line: int) -> tuple[list[int], list[int]]:
    """The indices of the columns of `_SPELLINGS`, and those of the hash ids."""
    places = []
    for spellings in _SPELLINGS:
        found = [at for at, name in enumerate(names) if _plain(name) in map(_plain, spellings)]
        if not found:
            raise Unreadable(f"there is no {' or '.join(spellings)}", line)
        if len(found) > 1:
            raise Unreadable(f"both {names[found[0]]} and {names[found[1]]}: delete one", line)
        places += found
    # Converters from JSON give a list one column for each item: hash_ids/0, hash_ids/1 and so on.
    ids = [at for at, name in enumerate(names) if _plain(name).startswith("hashid")]
    return places, sorted(ids, key=lambda at: int("0" + re.sub(r"\D", "", names[at])))


def _requests(text: str, unit: TimeUnit | None, block_tokens: int | None) -> list[TraceRequest]:
    names, (time, *counts, ids) = _read_columns(text)
    format = next(each for each in (BURSTGPT, BAILIAN, MOONCAKE, AZURE) if each.columns <= names)
    dated, size = ":" in str(time.cells[0]), block_tokens or format.block_tokens
    if format == AZURE and not (dated or unit):
        remedy = f"{DATE_REMEDY}. If it counts seconds or their parts, give --trace-time-unit"
        raise time.problem(0, f"is not a date and time, as Azure's are: {remedy}")
    if unit and dated:
        raise Unreadable("--trace-time-unit has no effect, since its times are dates")
    if block_tokens and not any(ids.cells):
        raise Unreadable("--trace-block-tokens has no effect, since it has no hash_ids")
    # BurstGPT records a request that failed as one of 0 tokens.
    least = 0 if format == BURSTGPT else 1
    numeric: list[tuple[Column, int | None]] = [(column, least) for column in counts]
    if not dated:
        numeric.append((time, None))
    prompts, outputs, *numbers = spreadsheet.read_numbers(numeric)
    blocks = [_ids(ids, row, prompt, size) for row, prompt in enumerate(prompts)]
    times = spreadsheet.read_dates(time) if dated else numbers[0]
    if dated and len(times) > 1 and not any(at % 1 for at in times):
        log.warning(
            "warning: the trace's times are whole seconds, so its requests arrive in bursts. "
            "If a spreadsheet dropped the fractions, %s",
            DATE_REMEDY,
        )
    per_second = 1 if dated else _PER_SECOND[unit or _unit(format, names, size, numbers[0])]
    rows = [row for row in range(len(times)) if prompts[row] and outputs[row]]
    if not rows:
        raise Unreadable("it has no requests but failed ones, of 0 tokens")
    if failed := len(times) - len(rows):
        log.warning("warning: %d failed requests of the trace, of 0 tokens, are left out", failed)
    rows.sort(key=times.__getitem__)
    seconds = (float(times[row] - times[rows[0]]) / per_second for row in rows)
    return [
        TraceRequest(at, prompts[row], outputs[row], blocks[row], size)
        for row, at in zip(rows, seconds, strict=True)
    ]


def _unit(
    format: TraceFormat, names: set[str], block_tokens: int, times: list[Decimal]
) -> TimeUnit:
    """The format's unit, unless the file casts doubt on it: many borrow Mooncake's columns."""
    mooncake, start, span = format == MOONCAKE, min(times), max(times) - min(times)
    unix_time = 10**9 <= start / _PER_SECOND[format.unit] < 10**10
    doubts = {
        "its hash_ids are not of the size that its format has": block_tokens != format.block_tokens,
        "they look like Unix times in another unit": start >= 10**9 and not unix_time,
        "it has only some of Qwen Bailian's columns": mooncake and {"chatid", "turn"} & names,
        "Mooncake's milliseconds have no fractions": mooncake and any(t % 1 for t in times),
        f"as milliseconds they make over {_MAX_PLAUSIBLE_RATE} requests a second": (
            mooncake and 0 < span * _MAX_PLAUSIBLE_RATE < 1000 * (len(times) - 1)
        ),
    }
    if doubt := next((text for text, applies in doubts.items() if applies), None):
        remedy = f"give --trace-time-unit {', '.join(_PER_SECOND)}"
        raise Unreadable(f"the unit of its times is not certain, since {doubt}: {remedy}")
    return format.unit


def _ids(column: Column, row: int, prompt_tokens: int, block_tokens: int) -> tuple[int, ...]:
    text = column.cells[row]
    if text in ("", "[]", "null"):
        return ()
    if re.search(r"\d[eE]\+\d", text):
        raise column.problem(row, "has an id that has been rounded: use the original file")
    if text.count("[") != text.count("]"):
        raise column.problem(row, "is cut short: a bracket is missing")
    try:
        ids = msgspec.convert(re.findall(r"[^\s,;|\"'\[\]]+", text), tuple[int, ...], strict=False)
    except ValueError:
        raise column.problem(row, "is not a list of whole numbers, such as [0, 14, 15]") from None
    if len(ids) != (wanted := math.ceil(prompt_tokens / block_tokens)):
        raise column.problem(
            row,
            f"has {len(ids)} ids, but a prompt of {prompt_tokens} tokens needs {wanted}, one for "
            f"each {block_tokens}. If an id stands for another number, give --trace-block-tokens",
        )
    return ids

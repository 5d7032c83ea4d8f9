"""From a file to its requests: which format it has, and so which units."""

import logging
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from baton.tools.traces.table import Column, Misread, read_columns
from baton.tools.traces.values import DATE_REMEDY, Number, read_dates, read_numbers

log = logging.getLogger(__name__)

TimeUnit = Literal["s", "ms", "us", "ns"]
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MOST_LIKELY_RATE = 100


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
    """The plain names that tell it from the formats after it."""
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
    except Misread as problem:
        where = f"{path}, line {problem.line}" if problem.line else path
        raise TraceError(f"{where}: {problem.cause}") from None


def _requests(text: str, unit: TimeUnit | None, block_tokens: int | None) -> list[TraceRequest]:
    names, (time, *counts, ids) = read_columns(text)
    format = next(each for each in (BURSTGPT, BAILIAN, MOONCAKE, AZURE) if each.columns <= names)
    dated, size = ":" in str(time.values[0]), block_tokens or format.block_tokens
    if format == AZURE and not (dated or unit):
        remedy = f"{DATE_REMEDY}. If it counts seconds or their parts, give --trace-time-unit"
        raise time.problem(0, f"is not a date and time, as Azure's are: {remedy}")
    if unit and dated:
        raise Misread(None, "--trace-time-unit has no effect, since its times are dates")
    if block_tokens and not any(ids.values):
        raise Misread(None, "--trace-block-tokens has no effect, since it has no hash_ids")
    # BurstGPT records a request that failed as one of 0 tokens.
    least = 0 if format == BURSTGPT else 1
    prompts, outputs, *numbers = read_numbers(counts, [] if dated else [time], least)
    blocks = [_ids(ids, row, int(prompt), size) for row, prompt in enumerate(prompts)]
    times: list[Any] = read_dates(time) if dated else numbers[0]
    if dated and len(times) > 1 and not any(at % 1 for at in times):
        log.warning(
            "warning: the trace's times are whole seconds, so its requests arrive in bursts. "
            "If a spreadsheet dropped the fractions, %s",
            DATE_REMEDY,
        )
    per_second = 1 if dated else _PER_SECOND[unit or _unit(format, names, size, numbers[0])]
    rows = [row for row in range(len(times)) if prompts[row] and outputs[row]]
    if not rows:
        raise Misread(None, "it has no requests but failed ones, of 0 tokens")
    if failed := len(times) - len(rows):
        log.warning("warning: %d failed requests of the trace, of 0 tokens, are left out", failed)
    rows.sort(key=times.__getitem__)
    seconds = (float(times[row] - times[rows[0]]) / per_second for row in rows)
    return [
        TraceRequest(at, int(prompts[row]), int(outputs[row]), blocks[row], size)
        for row, at in zip(rows, seconds, strict=True)
    ]


def _unit(format: TraceFormat, names: set[str], block_tokens: int, times: list[Number]) -> TimeUnit:
    """The format's, unless the file departs from it. Many traces borrow Mooncake's names."""
    mooncake, start, span = format == MOONCAKE, min(times), max(times) - min(times)
    unix_time = 10**9 <= start / _PER_SECOND[format.unit] < 10**10
    doubts = {
        "its hash_ids are not of the size that its format has": block_tokens != format.block_tokens,
        "they look like Unix times in another unit": start >= 10**9 and not unix_time,
        "it has only some of Qwen Bailian's columns": mooncake and {"chatid", "turn"} & names,
        "Mooncake's milliseconds have no fractions": mooncake and any(t % 1 for t in times),
        f"as milliseconds they make over {_MOST_LIKELY_RATE} requests a second": (
            mooncake and 0 < span * _MOST_LIKELY_RATE < 1000 * (len(times) - 1)
        ),
    }
    if doubt := next((text for text, applies in doubts.items() if applies), None):
        remedy = f"give --trace-time-unit {', '.join(_PER_SECOND)}"
        raise Misread(None, f"the unit of its times is not certain, since {doubt}: {remedy}")
    return format.unit


def _ids(column: Column, row: int, prompt_tokens: int, block_tokens: int) -> tuple[int, ...]:
    text = column.values[row]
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

"""From a file to its requests."""

import logging
import math
import re
from pathlib import Path

from baton.traces.dates import REMEDY, read_dates
from baton.traces.numbers import read_numbers
from baton.traces.request import BLOCK_TOKENS, TraceError, TraceRequest
from baton.traces.rows import Cell, Misread, read_rows

log = logging.getLogger(__name__)


def read_trace(path: Path | str) -> list[TraceRequest]:
    """At least one request, in order of arrival, the first at 0. Raises `TraceError`."""
    try:
        return _requests(path, Path(path).read_text(encoding="utf-8-sig"))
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


def _requests(path: Path | str, text: str) -> list[TraceRequest]:
    rows = read_rows(text)
    dated, cells = rows[0].dated, [row.time for row in rows]
    counts = [[row.prompt for row in rows], [row.output for row in rows]]
    prompts, outputs, milliseconds = read_numbers(counts, [] if dated else cells)
    times = read_dates(cells) if dated else [each / 1000 for each in milliseconds]
    if dated and len(rows) > 1 and not any(time % 1 for time in times):
        log.warning(
            "warning: %s has times in whole seconds, so its requests arrive in bursts. "
            "If a spreadsheet dropped the fractions, %s",
            *(path, REMEDY),
        )
    start = min(times)
    requests = [
        TraceRequest(float(time - start), int(prompt), int(output), _ids(row.blocks, int(prompt)))
        for row, time, prompt, output in zip(rows, times, prompts, outputs, strict=True)
    ]
    return sorted(requests, key=lambda request: request.at)


def _ids(cell: Cell | None, prompt_tokens: int) -> tuple[int, ...]:
    if cell is None or cell.text in ("[]", "null"):
        return ()
    texts = re.findall(r"[^\s,;|\"'\[\]]+", cell.text)
    if not texts or not all(re.fullmatch(r"-?\d{1,40}(\.0+)?", text) for text in texts):
        raise cell.problem("is not a list of whole numbers, such as [0, 14, 15]")
    if cell.text.count("[") != cell.text.count("]"):
        raise cell.problem("is cut short: a bracket is missing")
    if len(texts) != (wanted := math.ceil(prompt_tokens / BLOCK_TOKENS)):
        raise cell.problem(
            f"has {len(texts)} ids, but a prompt of {prompt_tokens} tokens needs {wanted}, "
            f"one for each {BLOCK_TOKENS}"
        )
    return tuple(int(text.partition(".")[0]) for text in texts)

"""From a file to its requests."""

import csv
import json
from datetime import datetime
from pathlib import Path

from baton.traces.request import TraceError, TraceRequest


def read_trace(path: Path | str) -> list[TraceRequest]:
    """The requests in order of arrival, the first at 0. Raises `TraceError`."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
        if lines[0].startswith("{"):
            rows = [
                (r["timestamp"] / 1000, r["input_length"], r["output_length"], tuple(r["hash_ids"]))
                for r in map(json.loads, lines)
            ]
        else:
            rows = [
                (datetime.fromisoformat(at).timestamp(), int(prompt), int(output), ())
                for at, prompt, output in csv.reader(lines[1:])
            ]
    except (OSError, ValueError, LookupError) as error:
        raise TraceError(f"cannot read the trace {path}: {error}") from None
    rows.sort(key=lambda row: row[0])
    return [TraceRequest(at - rows[0][0], *rest) for at, *rest in rows]

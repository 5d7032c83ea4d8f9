"""The two log formats of every process. Prompts, outputs and keys are never logged."""

import json
import logging
from datetime import UTC, datetime
from typing import Literal

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]

_FIELDS = "baton_fields"


def configure_logging(process: str, level: LogLevel, form: LogFormat = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(process) if form == "json" else _Text(process))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(form == "json")
    for talkative in ("httpx", "httpx2", "httpcore", "urllib3", "uvicorn", "zmq.auth"):
        logging.getLogger(talkative).setLevel(logging.WARNING)


def about(request_id: str, trace_id: str = "", **more: object) -> dict[str, object]:
    """The `extra` of a line about a request."""
    ids = {"request_id": request_id} | ({"trace_id": trace_id} if trace_id else {})
    return {_FIELDS: ids | more}


def as_json_from(process: str, line: str) -> str:
    """A child's line under the name that its parent has for it. A library's line is wrapped."""
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        entry = None
    if not isinstance(entry, dict) or "message" not in entry:
        entry = _entry(datetime.now(UTC), "unknown", process, line)
    return json.dumps(entry | {"process": process})


def _entry(time: datetime, level: str, process: str, message: str) -> dict[str, object]:
    stamp = time.isoformat(timespec="milliseconds")
    return {"time": stamp, "level": level, "process": process, "message": message}


class _Text(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s {process} %(levelname)s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        # Quoted, so that a client's request id cannot pass for another field.
        fields = (f" {name}={value!r}" for name, value in getattr(record, _FIELDS, {}).items())
        return super().formatMessage(record) + "".join(fields)


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        entry = _entry(time, record.levelname.lower(), self._process, record.getMessage())
        entry |= getattr(record, _FIELDS, {})
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)

import json
import logging

import pytest

from baton.up.cluster import MOONCAKE_CHATTER, _show
from common.telemetry.logs import about, configure_logging

log = logging.getLogger(__name__)


@pytest.fixture(autouse=True)
def own_handlers(monkeypatch):
    level = logging.root.level
    monkeypatch.setattr(logging.root, "handlers", [])
    yield
    logging.captureWarnings(False)
    logging.root.setLevel(level)


def test_text_quotes_the_request_id(capsys):
    configure_logging("router", "info", "text")
    log.info("moved", extra=about("a cause=%s", cause="slow"))
    assert capsys.readouterr().err.endswith("INFO moved request_id='a cause=%s' cause='slow'\n")


def test_json_keeps_a_traceback_on_its_line(capsys):
    configure_logging("decode", "info", "json")
    log.error("two\nlines", exc_info=OSError("broken"), extra=about("7"))
    [line] = capsys.readouterr().err.splitlines()
    entry = json.loads(line)
    assert entry.pop("time").endswith("+00:00")
    assert entry == {
        "level": "error",
        "process": "decode",
        "message": "two\nlines",
        "request_id": "7",
        "exception": "OSError: broken",
    }


def test_baton_up_names_the_process_inside_json_and_wraps_other_lines(capsys):
    own = {"process": "decode", "message": "moved", "request_id": MOONCAKE_CHATTER[0]}
    for line in json.dumps(own), 'E0101 a native "line"', "[1]", MOONCAKE_CHATTER[0]:
        _show(MOONCAKE_CHATTER, "json", "decode-1", line)
    first, *others = map(json.loads, capsys.readouterr().err.splitlines())
    assert first == own | {"process": "decode-1"}
    assert [(entry["process"], entry["message"]) for entry in others] == [
        ("decode-1", 'E0101 a native "line"'),
        ("decode-1", "[1]"),
    ]

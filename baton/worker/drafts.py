"""Tells the operator when a model's own defaults leave --speculative with nothing to do."""

import logging
from pathlib import Path

from common.loader.checkpoint import read_json

log = logging.getLogger(__name__)


def warn_of_undrafted_defaults(folder: Path) -> None:
    """The router takes the defaults from the same files."""
    own = folder / "generation_config.json"
    defaults = read_json(own if own.is_file() else folder / "config.json")
    warning = "--speculative: requests that keep this model's default %s get no draft tokens. %s"
    if (defaults.get("repetition_penalty") or 1) != 1:
        log.warning(warning, "repetition_penalty", "Send `repetition_penalty: 1` for drafts")
    if defaults.get("suppress_tokens"):
        log.warning(warning, "suppress_tokens", "Remove them from its files for drafts")

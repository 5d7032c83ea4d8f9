"""Tells the operator when a model's own defaults leave --speculative with nothing to do."""

import json
import logging

from common.wire.info import ModelFiles, generation_config

log = logging.getLogger(__name__)


def warn_of_undrafted_defaults(files: ModelFiles) -> None:
    defaults = json.loads(generation_config(files))
    warning = "--speculative: requests that keep this model's default %s get no draft tokens. %s"
    if (defaults.get("repetition_penalty") or 1) != 1:
        log.warning(warning, "repetition_penalty", "Send `repetition_penalty: 1` for drafts")
    if defaults.get("suppress_tokens"):
        log.warning(warning, "suppress_tokens", "Remove them from its files for drafts")

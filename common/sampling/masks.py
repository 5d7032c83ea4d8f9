"""Which tokens each sample of a step may give, as a bit for each token."""

import time

import numpy as np
from numpy.typing import NDArray

from common.sampling.grammars import Grammars, describe_error
from common.sampling.state import LogitsState

SLOW_STEP_SECONDS = 0.025
"""If a step's masks take longer, its sequences get their next masks in the background."""
QUICK_MASKS_TO_RETURN = 16
"""After this many quick masks in a row, a sequence's masks are computed in its steps again."""

Masks = NDArray[np.uint8]


def allowed_tokens(
    states: dict[int, LogitsState], samples: int, vocab_size: int, failures: dict[int, str]
) -> Masks | None:
    """None if all tokens are allowed. A sample that has none is put in `failures` instead."""
    limited = {sample: s for sample, s in states.items() if s.matcher or not s.may_stop}
    if not limited:
        return None
    grammars = next((state.grammars for state in limited.values() if state.grammars), None)
    if grammars:
        _fill(grammars, limited, masks := grammars.full_masks(samples))
    else:
        masks = np.full((samples, -(-vocab_size // 32) * 4), 255, np.uint8)
    satisfied = _take_column(masks, grammars.end, limited) if grammars else {}
    whole, rest = divmod(vocab_size, 8)
    masks[:, whole : whole + 1] &= (1 << rest) - 1
    masks[:, whole + 1 :] = 0

    for sample, state in limited.items():
        row = masks[sample]
        stops = [t for t in state.sampling.stop_token_ids if t < vocab_size]
        if satisfied.get(sample):
            _allow(row, stops)
        if not state.may_stop:
            _forbid_unless_last(row, stops)
        if state.matcher and state.matcher.is_error():
            failures[sample] = describe_error(state.matcher)
    for sample in np.flatnonzero(~masks.view(np.uint32).any(axis=1)).tolist():
        failures.setdefault(sample, "the grammar allows no token that the model has")
        masks[sample] = 255
    return masks


def _fill(grammars: Grammars, states: dict[int, LogitsState], masks: Masks) -> None:
    wanted = []
    for sample, state in states.items():
        if state.mask[0] == state.length:
            masks[sample] = np.frombuffer(state.mask[1], np.uint8, masks.shape[1])
        elif state.matcher:
            wanted.append((state.matcher, sample))
    if not wanted:
        return
    began = time.monotonic()
    grammars.fill(wanted, masks)
    if time.monotonic() - began > SLOW_STEP_SECONDS:
        for _, sample in wanted:
            states[sample].background_until = states[sample].length + QUICK_MASKS_TO_RETURN


def _take_column(masks: Masks, token: int, states: dict[int, LogitsState]) -> dict[int, bool]:
    """Clear the token's bit in the rows with a grammar, and tell where it was set."""
    samples = [sample for sample, state in states.items() if state.matcher]
    bit = 1 << token % 8
    was_set = masks[samples, token // 8] & bit > 0
    masks[samples, token // 8] &= 255 - bit
    return dict(zip(samples, was_set.tolist(), strict=True))


def _allow(row: Masks, tokens: list[int]) -> None:
    for token in tokens:
        row[token // 8] |= 1 << token % 8


def _forbid_unless_last(row: Masks, tokens: list[int]) -> None:
    if allowed := [token for token in tokens if row[token // 8] >> token % 8 & 1]:
        for token in allowed:
            row[token // 8] &= 255 - (1 << token % 8)
        if not row.any():
            _allow(row, allowed)

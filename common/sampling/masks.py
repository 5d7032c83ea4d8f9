"""Which tokens each draw of a step may give, as a bit for each token."""

import time

import numpy as np
from numpy.typing import NDArray

from common.sampling.grammars import Grammars, describe_error
from common.sampling.slow_masks import QUICK_MASKS_TO_RETURN, SLOW_STEP_SECONDS
from common.sampling.state import LogitsState

Masks = NDArray[np.uint8]


def allowed_tokens(
    states: dict[int, LogitsState], samples: int, vocab_size: int, failures: dict[int, str]
) -> Masks | None:
    """None if all are. No row is empty: a draw that cannot go on is added to `failures`."""
    limited = {sample: g for sample, g in states.items() if g.matcher or not g.may_stop}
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
        row, stops = (
            masks[sample],
            [t for t in state.sampling.stop_token_ids if t < vocab_size],
        )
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
            states[sample].aside_until = states[sample].length + QUICK_MASKS_TO_RETURN


def _take_column(masks: Masks, token: int, states: dict[int, LogitsState]) -> dict[int, bool]:
    """Clear the token's bit in the rows with a grammar, and tell where it was set."""
    samples, bit = (
        [sample for sample, state in states.items() if state.matcher],
        1 << token % 8,
    )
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

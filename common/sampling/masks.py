"""Which tokens each draw of a step may give, as a bit for each token."""

import time

import numpy as np
from numpy.typing import NDArray

from common.sampling.grammars import Grammars, describe_error
from common.sampling.slow_masks import QUICK_MASKS_TO_RETURN, SLOW_STEP_SECONDS
from common.sampling.state import LogitsState

Masks = NDArray[np.uint8]


def allowed_tokens(
    logits_states: dict[int, LogitsState], samples: int, vocab_size: int, failures: dict[int, str]
) -> Masks | None:
    """None if all are. No row is empty: a draw that cannot go on is added to `failures`."""
    limited = {sample: g for sample, g in logits_states.items() if g.matcher or not g.may_stop}
    if not limited:
        return None
    grammars = next(
        (logits_state.grammars for logits_state in limited.values() if logits_state.grammars), None
    )
    if grammars:
        _fill(grammars, limited, masks := grammars.full_masks(samples))
    else:
        masks = np.full((samples, -(-vocab_size // 32) * 4), 255, np.uint8)
    satisfied = _take_column(masks, grammars.end, limited) if grammars else {}
    whole, rest = divmod(vocab_size, 8)
    masks[:, whole : whole + 1] &= (1 << rest) - 1
    masks[:, whole + 1 :] = 0

    for sample, logits_state in limited.items():
        row, stops = (
            masks[sample],
            [t for t in logits_state.sampling.stop_token_ids if t < vocab_size],
        )
        if satisfied.get(sample):
            _allow(row, stops)
        if not logits_state.may_stop:
            _forbid_unless_last(row, stops)
        if logits_state.matcher and logits_state.matcher.is_error():
            failures[sample] = describe_error(logits_state.matcher)
    for sample in np.flatnonzero(~masks.view(np.uint32).any(axis=1)).tolist():
        failures.setdefault(sample, "the grammar allows no token that the model has")
        masks[sample] = 255
    return masks


def _fill(grammars: Grammars, logits_states: dict[int, LogitsState], masks: Masks) -> None:
    wanted = []
    for sample, logits_state in logits_states.items():
        if logits_state.mask[0] == logits_state.length:
            masks[sample] = np.frombuffer(logits_state.mask[1], np.uint8, masks.shape[1])
        elif logits_state.matcher:
            wanted.append((logits_state.matcher, sample))
    if not wanted:
        return
    began = time.monotonic()
    grammars.fill(wanted, masks)
    if time.monotonic() - began > SLOW_STEP_SECONDS:
        for _, sample in wanted:
            logits_states[sample].aside_until = logits_states[sample].length + QUICK_MASKS_TO_RETURN


def _take_column(
    masks: Masks, token: int, logits_states: dict[int, LogitsState]
) -> dict[int, bool]:
    """Clear the token's bit in the rows with a grammar, and tell where it was set."""
    samples, bit = (
        [sample for sample, logits_state in logits_states.items() if logits_state.matcher],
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

"""Which tokens each draw of a step may give, as a bit for each token."""

import time

import numpy as np
from numpy.typing import NDArray

from common.sampling.grammars import Grammars, describe_error
from common.sampling.slow_masks import QUICK_MASKS_TO_RETURN, SLOW_STEP_SECONDS
from common.sampling.state import Guide

Masks = NDArray[np.uint8]


def allowed_tokens(
    guides: dict[int, Guide], draws: int, vocab_size: int, failures: dict[int, str]
) -> Masks | None:
    """None if all are. No row is empty: a draw that cannot go on is added to `failures`."""
    limited = {draw: g for draw, g in guides.items() if g.matcher or not g.may_stop}
    if not limited:
        return None
    grammars = next((guide.grammars for guide in limited.values() if guide.grammars), None)
    if grammars:
        _fill(grammars, limited, masks := grammars.full_masks(draws))
    else:
        masks = np.full((draws, -(-vocab_size // 32) * 4), 255, np.uint8)
    satisfied = _take_column(masks, grammars.end, limited) if grammars else {}
    whole, rest = divmod(vocab_size, 8)
    masks[:, whole : whole + 1] &= (1 << rest) - 1
    masks[:, whole + 1 :] = 0

    for draw, guide in limited.items():
        row, stops = masks[draw], [t for t in guide.sampling.stop_token_ids if t < vocab_size]
        if satisfied.get(draw):
            _allow(row, stops)
        if not guide.may_stop:
            _forbid_unless_last(row, stops)
        if guide.matcher and guide.matcher.is_error():
            failures[draw] = describe_error(guide.matcher)
    for draw in np.flatnonzero(~masks.view(np.uint32).any(axis=1)).tolist():
        failures.setdefault(draw, "the grammar allows no token that the model has")
        masks[draw] = 255
    return masks


def _fill(grammars: Grammars, guides: dict[int, Guide], masks: Masks) -> None:
    wanted = []
    for draw, guide in guides.items():
        if guide.mask[0] == guide.length:
            masks[draw] = np.frombuffer(guide.mask[1], np.uint8, masks.shape[1])
        elif guide.matcher:
            wanted.append((guide.matcher, draw))
    if not wanted:
        return
    began = time.monotonic()
    grammars.fill(wanted, masks)
    if time.monotonic() - began > SLOW_STEP_SECONDS:
        for _, draw in wanted:
            guides[draw].aside_until = guides[draw].length + QUICK_MASKS_TO_RETURN


def _take_column(masks: Masks, token: int, guides: dict[int, Guide]) -> dict[int, bool]:
    """Clear the token's bit in the rows with a grammar, and tell where it was set."""
    draws, bit = [draw for draw, guide in guides.items() if guide.matcher], 1 << token % 8
    was_set = masks[draws, token // 8] & bit > 0
    masks[draws, token // 8] &= 255 - bit
    return dict(zip(draws, was_set.tolist(), strict=True))


def _allow(row: Masks, tokens: list[int]) -> None:
    for token in tokens:
        row[token // 8] |= 1 << token % 8


def _forbid_unless_last(row: Masks, tokens: list[int]) -> None:
    if allowed := [token for token in tokens if row[token // 8] >> token % 8 & 1]:
        for token in allowed:
            row[token // 8] &= 255 - (1 << token % 8)
        if not row.any():
            _allow(row, allowed)

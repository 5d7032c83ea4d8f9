"""Applies a step's guides to its logits, on any device.

A guide needs the token of the step before. It is awaited only here, after this step's forward pass
has been launched, so the device keeps working while the masks are computed.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.sampling.masks import Masks, allowed_tokens
from common.sampling.processors import describe_failure
from common.sampling.state import Guide
from common.scheduler.batch import Step

EDITS_AT_ONCE = 1 << 20
"""Bounds the device memory that penalties take."""
LARGEST_LOGIT = 1e30
"""It must stay finite when divided by the lowest temperature."""


def steer(
    logits: Tensor, step: Step, drawn_before: Callable[[], list[int]]
) -> tuple[Tensor, dict[int, str]]:
    """The logits to draw from, and by draw why its sequence cannot go on. `logits` is kept."""
    failures: dict[int, str] = {}
    if not step.guides:
        return logits, failures
    _catch_up(step, drawn_before)
    scores = logits.to(torch.float32, copy=True)
    _penalize(scores, step.guides)
    masks = allowed_tokens(step.guides, len(scores), scores.shape[1], failures)
    forbidden = None if masks is None else _unpack(masks, scores)
    if forbidden is not None:
        scores.masked_fill_(forbidden, -torch.inf)
    for draw, guide in step.guides.items():
        if guide.processes and (failure := _process(scores, draw, guide, forbidden)):
            failures[draw] = failure
    return scores, failures


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the device."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = array  # torch's own copy would wake a thread on every core.
    return pinned.to(device, non_blocking=True)


def _catch_up(step: Step, drawn_before: Callable[[], list[int]]) -> None:
    """A guide lacks at most its row's last token."""
    ends, before = list(accumulate(step.counts)), None
    for draw, guide in step.guides.items():
        row = step.draws[draw]
        if guide.length < step.starts[row] + step.counts[row]:
            token = step.tokens[ends[row] - 1]
            if token < 0:
                before = before or drawn_before()
                token = max(0, before[~token])  # A bad draw is negative, and its step is discarded.
            guide.add_output(token)


def _penalize(scores: Tensor, guides: dict[int, Guide]) -> None:
    penalties = {draw: guide.penalties for draw, guide in guides.items() if guide.penalties}
    if not penalties:
        return
    flat, vocab_size = scores.view(-1), scores.shape[1]
    places = np.concatenate([each.tokens + draw * vocab_size for draw, each in penalties.items()])
    table = np.concatenate([each.table for each in penalties.values()])
    for at in range(0, len(places), EDITS_AT_ONCE):
        where = upload(places[at : at + EDITS_AT_ONCE], scores.device)
        bias, scale, offset = upload(table[at : at + EDITS_AT_ONCE], scores.device).unbind(1)
        values = flat.gather(0, where) + bias
        flat.scatter_(0, where, torch.where(values > 0, values / scale, values * scale) + offset)


def _unpack(masks: Masks, scores: Tensor) -> Tensor:
    """True for each token that is not allowed."""
    bits = upload(1 << np.arange(8, dtype=np.uint8), scores.device)
    return (upload(masks, scores.device)[:, :, None] & bits == 0).flatten(1)[:, : scores.shape[1]]


def _process(scores: Tensor, draw: int, guide: Guide, forbidden: Tensor | None) -> str | None:
    """Waits for the device, to tell a processor's bad logits from the model's own."""
    if not scores[draw].amax().isfinite():
        return None
    row = scores[draw].clone()
    for wanted, process in zip(guide.sampling.processors, guide.processes, strict=True):
        try:
            row.copy_(process(guide.prompt, guide.output, row).view_as(row))
            if forbidden is not None:
                row.masked_fill_(forbidden[draw], -torch.inf)
            if not -LARGEST_LOGIT < row.amax() < torch.inf:
                raise ValueError("it left no token to draw, or a logit that is NaN or infinite")
        except Exception as error:  # The operator's code may fail in any way.
            return describe_failure(wanted, error)
    scores[draw] = row.clamp(max=LARGEST_LOGIT)
    return None

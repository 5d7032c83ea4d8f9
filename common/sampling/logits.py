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
from common.sampling.state import LogitsState
from common.step import Step

EDITS_AT_ONCE = 1 << 20
"""Bounds the device memory that penalties take."""
LARGEST_LOGIT = 1e30
"""It must stay finite when divided by the lowest temperature."""


def process_logits(
    logits: Tensor, step: Step, sampled_before: Callable[[], list[int]]
) -> tuple[Tensor, dict[int, str]]:
    """The logits to draw from, and by draw why its sequence cannot go on. `logits` is kept."""
    failures: dict[int, str] = {}
    if not step.logits_states:
        return logits, failures
    _catch_up(step, sampled_before)
    scores = logits.to(torch.float32, copy=True)
    _penalize(scores, step.logits_states)
    masks = allowed_tokens(step.logits_states, len(scores), scores.shape[1], failures)
    forbidden = None if masks is None else _unpack(masks, scores)
    if forbidden is not None:
        scores.masked_fill_(forbidden, -torch.inf)
    for sample, logits_state in step.logits_states.items():
        if logits_state.processes and (
            failure := _process(scores, sample, logits_state, forbidden)
        ):
            failures[sample] = failure
    return scores, failures


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the device."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = array  # torch's own copy would wake a thread on every core.
    return pinned.to(device, non_blocking=True)


def _catch_up(step: Step, sampled_before: Callable[[], list[int]]) -> None:
    """A guide lacks at most its row's last token."""
    ends, before = list(accumulate(step.counts)), None
    for sample, logits_state in step.logits_states.items():
        row = step.samples[sample]
        if logits_state.length < step.starts[row] + step.counts[row]:
            token = step.tokens[ends[row] - 1]
            if token < 0:
                before = before or sampled_before()
                token = max(0, before[~token])  # A bad draw is negative, and its step is discarded.
            logits_state.add_output(token)


def _penalize(scores: Tensor, logits_states: dict[int, LogitsState]) -> None:
    penalties = {
        sample: logits_state.penalties
        for sample, logits_state in logits_states.items()
        if logits_state.penalties
    }
    if not penalties:
        return
    flat, vocab_size = scores.view(-1), scores.shape[1]
    places = np.concatenate(
        [each.tokens + sample * vocab_size for sample, each in penalties.items()]
    )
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


def _process(
    scores: Tensor, sample: int, logits_state: LogitsState, forbidden: Tensor | None
) -> str | None:
    """Waits for the device, to tell a processor's bad logits from the model's own."""
    if not scores[sample].amax().isfinite():
        return None
    row = scores[sample].clone()
    for wanted, process in zip(
        logits_state.sampling.processors, logits_state.processes, strict=True
    ):
        try:
            row.copy_(process(logits_state.prompt, logits_state.output, row).view_as(row))
            if forbidden is not None:
                row.masked_fill_(forbidden[sample], -torch.inf)
            if not -LARGEST_LOGIT < row.amax() < torch.inf:
                raise ValueError("it left no token to draw, or a logit that is NaN or infinite")
        except Exception as error:  # The operator's code may fail in any way.
            return describe_failure(wanted, error)
    scores[sample] = row.clamp(max=LARGEST_LOGIT)
    return None

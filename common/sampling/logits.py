"""Applies biases, penalties, grammars and logits processors to a step's logits, on any device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.sampling.masks import Masks, allowed_tokens
from common.sampling.processors import describe_failure
from common.sampling.state import LogitsState

EDITS_AT_ONCE = 1 << 20
"""Bounds the device memory that penalties take."""
LARGEST_LOGIT = 1e30
"""It must stay finite when divided by the lowest temperature."""


def process_logits(logits: Tensor, states: dict[int, LogitsState]) -> tuple[Tensor, dict[int, str]]:
    """A processed copy of `logits`, and by sample why its sequence cannot go on, if so."""
    failures: dict[int, str] = {}
    if not states:
        return logits, failures
    scores = logits.to(torch.float32, copy=True)
    _penalize(scores, states)
    masks = allowed_tokens(states, len(scores), scores.shape[1], failures)
    forbidden = None if masks is None else _unpack(masks, scores)
    if forbidden is not None:
        scores.masked_fill_(forbidden, -torch.inf)
    for sample, state in states.items():
        if state.processes and (failure := _process(scores, sample, state, forbidden)):
            failures[sample] = failure
    return scores, failures


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy to the device, without waiting for it."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = array  # torch's own copy would wake a thread on every core.
    return pinned.to(device, non_blocking=True)


def _penalize(scores: Tensor, states: dict[int, LogitsState]) -> None:
    penalties = {sample: state.penalties for sample, state in states.items() if state.penalties}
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
    scores: Tensor, sample: int, state: LogitsState, forbidden: Tensor | None
) -> str | None:
    """Run a sample's processors. It first waits for the model's logits, to blame no processor
    for NaNs that were there already."""
    if not scores[sample].amax().isfinite():
        return None
    row = scores[sample].clone()
    for wanted, process in zip(state.sampling.processors, state.processes, strict=True):
        try:
            row.copy_(process(state.prompt, state.output, row).view_as(row))
            if forbidden is not None:
                row.masked_fill_(forbidden[sample], -torch.inf)
            if not -LARGEST_LOGIT < row.amax() < torch.inf:
                raise ValueError("it left no token to sample, or a logit that is NaN or infinite")
        except Exception as error:  # The operator's code may fail in any way.
            return describe_failure(wanted, error)
    scores[sample] = row.clamp(max=LARGEST_LOGIT)
    return None

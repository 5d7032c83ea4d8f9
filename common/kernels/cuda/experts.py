"""A layer of experts. Its launches depend on the number of tokens alone, so graphs can hold it."""

import torch
from torch import Tensor

from common.kernels.cuda.expert_gemm import ExpertTile, add_shares, grouped_gemm
from common.kernels.cuda.expert_gemv import stream_down, stream_up
from common.kernels.cuda.gating import COUNT_STRIDE, Members, choose
from common.kernels.cuda.gemv import GemvTile
from common.kernels.interface import Experts, Gating

MOST_EXPERTS = 1024
"""On one rank."""


def new_counts(device: torch.device) -> Tensor:
    """What `add_grouped` counts in. It leaves them as it finds them."""
    return torch.zeros(MOST_EXPERTS * COUNT_STRIDE.value, dtype=torch.int32, device=device)


def add_streamed(
    x: Tensor,
    logits: Tensor,
    gating: Gating,
    experts: Experts,
    residual: Tensor,
    up: GemvTile,
    down: GemvTile,
) -> None:
    inner = x.new_empty(len(x) * gating.chosen, experts.down.shape[2])
    choices = choose(logits, gating, experts, None)
    stream_up(x, choices, experts, inner, up)
    stream_down(inner, choices, experts, residual, down)


def add_grouped(
    x: Tensor,
    logits: Tensor,
    gating: Gating,
    experts: Experts,
    residual: Tensor,
    up: ExpertTile,
    down: ExpertTile,
    counts: Tensor,
) -> None:
    pairs, (ours, hidden, size) = len(x) * gating.chosen, experts.down.shape
    if ours > MOST_EXPERTS:
        raise ValueError(f"a GPU takes {MOST_EXPERTS} experts a layer, not {ours}: use more ranks")
    # All memory first: running out of it later would leave the counts dirty.
    inner, outputs = x.new_empty(pairs, size), x.new_empty(pairs, hidden)
    members = Members(counts, counts.new_empty(ours, len(x)))
    choices = choose(logits, gating, experts, members)
    grouped_gemm(x, members, experts.gate_up, experts.gate_up_scale, inner, up)
    grouped_gemm(inner, members, experts.down, experts.down_scale, outputs, down)
    add_shares(outputs, choices, members, residual)

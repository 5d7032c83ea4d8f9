"""A layer of experts. Its launches depend on the number of tokens alone, so graphs can hold it."""

import torch
from torch import Tensor

from common.kernels.cuda.block_gemm import TILE_TOKENS, BlockTile, block_gemm
from common.kernels.cuda.gemv import GemvTile
from common.kernels.cuda.moe.gating import COUNT_STRIDE, ExpertTokens, choose
from common.kernels.cuda.moe.gemm import (
    ExpertTile,
    add_shares,
    grouped_gemm,
    new_sorted,
    sort_by_expert,
)
from common.kernels.cuda.moe.gemv import stream_down, stream_up
from common.kernels.cuda.quantize import input_of, new_activations, new_quantized, quantize
from common.kernels.interface import Experts, Gating
from common.kernels.scales import SCALE_GROUP

MOST_EXPERTS = 1024
"""On one rank."""


def new_counts(device: torch.device) -> Tensor:
    """What a layer counts its pairs in. It leaves them as it finds them."""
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
    choices = choose(logits, gating, experts, None)
    inner = x.new_empty(choices.experts.numel(), _inner_size(experts))
    stream_up(x, choices, experts.gate_up, inner, up)
    stream_down(inner, choices, experts.down, residual, down)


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
    """Each tile gathers its pairs' tokens itself."""
    members, outputs = _prepare(x, gating, experts, counts)
    whole_groups = experts.down.groups > 1 and up.rows == 2 * SCALE_GROUP
    inner = new_activations(x, len(outputs), _inner_size(experts), whole_groups)
    choices = choose(logits, gating, experts, members)
    grouped_gemm(input_of(experts.gate_up, x), members, experts.gate_up, inner, up)
    grouped_gemm(input_of(experts.down, inner), members, experts.down, outputs, down)
    add_shares(outputs, choices, members, residual)


def add_sorted(
    x: Tensor,
    logits: Tensor,
    gating: Gating,
    experts: Experts,
    residual: Tensor,
    up: BlockTile,
    down: BlockTile,
    counts: Tensor,
) -> None:
    """For `block_gemm`, whose copies need each expert's tokens side by side."""
    members, outputs = _prepare(x, gating, experts, counts)
    order = new_sorted(len(outputs), members, TILE_TOKENS.value)
    rows, inner = (
        new_quantized(x, len(order.pairs), linear.inputs)
        for linear in (experts.gate_up, experts.down)
    )
    choices = choose(logits, gating, experts, members)
    sort_by_expert(quantize(x), members, choices.experts.shape[1], order, rows)
    block_gemm(rows, experts.gate_up, inner, False, up, by_expert=order)
    block_gemm(inner, experts.down, outputs, False, down, by_expert=order)
    add_shares(outputs, choices, members, residual)


def _inner_size(experts: Experts) -> int:
    return len(experts.gate_up.weight) // experts.count // 2


def _prepare(
    x: Tensor, gating: Gating, experts: Experts, counts: Tensor
) -> tuple[ExpertTokens, Tensor]:
    """Room for the experts' members, and for each pair's outputs."""
    if experts.count > MOST_EXPERTS:
        raise ValueError(
            f"a GPU takes {MOST_EXPERTS} experts a layer, not {experts.count}: use more ranks"
        )
    outputs = x.new_empty(len(x) * (gating.top_k + gating.shared), x.shape[1])
    return ExpertTokens(counts, counts.new_empty(experts.count, len(x))), outputs

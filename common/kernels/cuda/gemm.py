"""A linear layer on a few tokens, where reading the weights is all the work.

The weights are the left operand, so that a few tokens do not waste a tensor core's 64 rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.packed import packed_products, scale_arguments
from common.kernels.cuda.pdl import (
    SUPPORTED,
    arrives_last,
    await_previous,
    prefetch,
    prefetch_line,
    start_next,
)
from common.kernels.cuda.pointwise import gate_by
from common.kernels.cuda.quantize import GROUP, scaled_products, to_fp8, unpack
from common.kernels.interface import Activation, Linear, Quantized


class GemmTile(NamedTuple):
    tokens: int
    rows: int
    width: int
    splits: int
    """Programs that share a tile's inputs, where there are too few tiles to fill the GPU."""
    warps: int
    stages: int
    ahead: int
    """Bytes of each row to fetch while the previous kernel ends."""


def gemm(
    x: Tensor | Quantized,
    linear: Linear,
    out: Tensor | Quantized,
    add: bool,
    tile: GemmTile,
    counters: Tensor,
    activation: Activation = "silu",
) -> None:
    """With half as many outputs as the weight has rows, the first half gates the second.

    `counters` are zeros, one for each tile, and are zeros again afterwards. `x` is quantized if
    the weights have groups of scales, and `out` may be if a tile has one group of outputs.
    """
    (rows, words), inputs = linear.weight.shape, linear.inputs
    grid = triton.cdiv(len(x), tile.tokens), triton.cdiv(rows, tile.rows), tile.splits
    partial = None
    if tile.splits > 1:
        partial = counters.new_empty(*grid, tile.rows, tile.tokens, dtype=torch.float32)
    outputs = unpack(out)[0].shape[1]
    _gemm[grid](
        *(*unpack(x), linear.weight, *scale_arguments(linear), linear.bias, *unpack(out)),
        *(partial, counters, len(x), outputs, inputs, words),
        *(tile.tokens, tile.rows, tile.width, tile.splits, tile.stages),
        min(tile.ahead, words // tile.splits * linear.weight.itemsize // 16 * 16),
        *(linear.block_rows, rows != outputs, add, activation),
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=SUPPORTED,
    )


@triton.jit(do_not_specialize=["count"])
def _gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    group_scales: tl.tensor,
    zeros: tl.tensor,
    CODES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    bias: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    out_stride: tl.tensor,
    partial: tl.tensor,
    counters: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WORDS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    tl.static_assert(SPLITS == 1 or INPUTS % (SPLITS * WIDTH) == 0)
    tl.static_assert(x_scales is None or WIDTH == GROUP)
    start_next()
    HERE: tl.constexpr = ROWS // 2 if GATED else ROWS
    SPAN: tl.constexpr = INPUTS // SPLITS
    first, lanes, begin = tl.program_id(1) * HERE, tl.arange(0, ROWS), tl.program_id(2) * SPAN
    rows = tl.minimum(first + lanes % HERE, OUTPUTS - 1) + lanes // HERE * OUTPUTS
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    columns = tl.arange(0, WIDTH)
    row_starts = weight + rows.to(tl.int64) * WORDS + tl.program_id(2) * (WORDS // SPLITS)
    weights = row_starts[:, None] + columns[None, :]
    # Padding is masked. Reading the last token in its place takes up to three times as long.
    values, wanted = x + tokens[None, :] * INPUTS + begin + columns[:, None], tokens < count
    if AHEAD > 0:
        prefetch(row_starts, AHEAD)
    if CODES is not None:
        prefetch_line(group_scales + rows * tl.cdiv(INPUTS, GROUP_SIZE) + begin // GROUP_SIZE)
    await_previous()

    if x_scales is not None:
        by_row = scale + rows // BLOCK_ROWS * (INPUTS // GROUP) + begin // GROUP
        by_token = x_scales + begin // GROUP * x_stride + tokens
        GROUPS: tl.constexpr = SPAN // GROUP
        total = scaled_products(weights, by_row, values, by_token, x_stride, wanted, GROUPS, STAGES)
    elif CODES is not None:
        total = packed_products(
            *(weight + rows.to(tl.int64) * WORDS, group_scales, zeros, rows, x + tokens * INPUTS),
            *(None, wanted, begin, SPAN, CODES, GROUP_SIZE, INPUTS, WIDTH, STAGES),
        )
    else:
        total = tl.zeros([ROWS, TOKENS], tl.float32)
        for at in range(0, SPAN, WIDTH):
            if SPAN % WIDTH == 0:
                left = tl.load(weights + at, eviction_policy="evict_first")
                right = tl.load(values + at, wanted[None, :], 0.0)
            else:
                left = tl.load(weights + at, columns[None, :] < SPAN - at, 0.0)
                right = tl.load(values + at, (columns[:, None] < SPAN - at) & wanted[None, :], 0.0)
            total = tl.dot(left.to(right.dtype), right, total)

    if SPLITS > 1:
        tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        parts = partial + (tile * SPLITS * ROWS + lanes[:, None]) * TOKENS + tl.arange(0, TOKENS)
        tl.store(parts + tl.program_id(2) * ROWS * TOKENS, total)
        if not arrives_last(counters + tile, SPLITS):
            return
        # Always in the same order, so that the result does not depend on who came last.
        total = tl.load(parts, cache_modifier=".cg")
        for split in tl.static_range(1, SPLITS):
            total += tl.load(parts + split * ROWS * TOKENS, cache_modifier=".cg")

    if scale is not None and x_scales is None:
        total *= tl.load(scale + rows)[:, None]
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)[:, None]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(total, [2, HERE, TOKENS]), [1, 2, 0]))
        result = gate_by(gate, up, ACTIVATION)
    else:
        result = total
    outputs = first + tl.arange(0, HERE)[:, None]
    places = out + tokens[None, :] * OUTPUTS + outputs
    inside = (outputs < OUTPUTS) & wanted[None, :]
    if ADD:
        result += tl.load(places, inside).to(tl.float32)
    if out_scales is not None:
        tl.static_assert(HERE == GROUP)
        result, scales = to_fp8(result, 0)
        tl.store(out_scales + tl.program_id(1) * out_stride + tokens, scales)
    tl.store(places, result, inside)

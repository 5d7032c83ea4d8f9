"""The experts of many tokens: one launch multiplies every expert with the pairs that chose it.

The launch has room for the worst spread of pairs, and a program finds its work from the counts.
As in `gemm`, the weights are the left operand.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.block_gemm import Sorted
from common.kernels.cuda.moe.gating import COUNT_STRIDE, ExpertTokens
from common.kernels.cuda.packed import packed_products, scale_arguments
from common.kernels.cuda.pdl import SUPPORTED, await_previous, prefetch_line, start_next
from common.kernels.cuda.pointwise import gate_by
from common.kernels.cuda.quantize import GROUP, scaled_products, to_fp8, unpack
from common.kernels.interface import Activation, Linear, Quantized, Routing

SUM_BLOCK = 1024
SORT_ROWS = 16


class ExpertTile(NamedTuple):
    pairs: int
    rows: int
    width: int
    warps: int
    stages: int
    halves: bool = False
    """Whether an expert's last tile has half as many pairs, if those hold all that are left."""


def grouped_gemm(
    x: Tensor | Quantized,
    members: ExpertTokens,
    linear: Linear,
    out: Tensor | Quantized,
    tile: ExpertTile,
    activation: Activation = "silu",
    shares: Tensor | None = None,
) -> None:
    """`out` has a row for each pair, and `x` for each token or for each pair.

    With half as many outputs as an expert has rows, the first half gates the second. What may be
    quantized is as in `gemm`. `shares` multiply the pairs' inputs.
    """
    experts, outputs = len(members.pairs), unpack(out)[0].shape[1]
    rows, words = len(linear.weight) // experts, linear.weight.shape[1]
    _grouped_gemm[(_most_tiles(len(out), experts, tile.pairs) * triton.cdiv(rows, tile.rows),)](
        *(*unpack(x), linear.weight, *scale_arguments(linear), *unpack(out), *members[:2]),
        *(members.pairs.shape[1], len(out) // len(x), experts, triton.next_power_of_2(experts)),
        *(outputs, linear.inputs, words, linear.packing and linear.packing.order),
        unpack(x)[0].shape[1],
        *(shares, linear.bias, activation),
        *(linear.block_rows, rows != outputs, tile.pairs, tile.rows, tile.width, tile.stages),
        tile.halves,
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=SUPPORTED,
    )


def new_sorted(pairs: int, members: ExpertTokens, tile_rows: int) -> Sorted:
    tiles, new = _most_tiles(pairs, len(members.pairs), tile_rows), members.counts.new_empty
    return Sorted(len(members.pairs), new(1 + tiles), new(tiles * tile_rows))


def sort_by_expert(
    x: Quantized, members: ExpertTokens, choices: int, order: Sorted, out: Quantized
) -> None:
    """Fill `order`, and copy each token to the rows that it gives its pairs."""
    tiles, groups = len(order.tiles) - 1, len(x.scales)
    _sort[(len(out) // SORT_ROWS,)](
        *(*unpack(x), *unpack(out), *members[:2], order.tiles, order.pairs, len(x), choices),
        *(order.experts, triton.next_power_of_2(order.experts), groups),
        *(triton.next_power_of_2(groups), len(out) // tiles, SORT_ROWS),
        launch_pdl=SUPPORTED,
    )


def _most_tiles(pairs: int, experts: int, size: int) -> int:
    return (pairs + min(experts, pairs) * (size - 1)) // size


def add_shares(
    outputs: Tensor,
    routing: Routing,
    members: ExpertTokens,
    residual: Tensor,
    weighted: bool = False,
) -> None:
    """Add each token's `outputs`, which are by pair, and set the counts back to zero.

    They are multiplied by their shares, unless they are `weighted` already.
    """
    (tokens, size), experts = residual.shape, len(members.pairs)
    _add_shares[(tokens * triton.cdiv(size, SUM_BLOCK),)](
        *(outputs, routing.experts, None if weighted else routing.shares, members.counts),
        *(residual, size, routing.experts.shape[1], members.first, experts),
        *(triton.next_power_of_2(experts), SUM_BLOCK),
        launch_pdl=SUPPORTED,
    )


@triton.jit(do_not_specialize=["tokens"])
def _grouped_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    group_scales: tl.tensor,
    zeros: tl.tensor,
    CODES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    out: tl.tensor,
    out_scales: tl.tensor,
    out_stride: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    PAIRS_A_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WORDS: tl.constexpr,
    order: tl.tensor,
    FEATURES: tl.constexpr,
    shares: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    HALVES: tl.constexpr,
) -> None:
    tl.static_assert(x_scales is None or WIDTH == GROUP)
    if GATED:
        # In this order, so that the second layer may read the lists before it waits.
        await_previous()
    start_next()
    HERE: tl.constexpr = ROWS // 2 if GATED else ROWS
    ACROSS: tl.constexpr = (OUTPUTS + HERE - 1) // HERE
    first = tl.program_id(0) % ACROSS * HERE
    expert, begin = _find_tile(counts, tl.program_id(0) // ACROSS, EXPERTS, EXPERTS_BLOCK, PAIRS)
    if expert >= EXPERTS:
        if tl.program_id(0) == 0:
            await_previous()
        return
    count = tl.load(counts + expert * COUNT_STRIDE, cache_modifier=".cg")
    for halved in tl.static_range(2 if HALVES else 1):
        if not HALVES or (count - begin <= PAIRS // 2) == halved:
            _multiply_tile(
                *(expert, begin, count, first, x, x_scales, x_stride, weight, scale, group_scales),
                *(zeros, CODES, GROUP_SIZE, out, out_scales, out_stride, members, tokens),
                *(PAIRS_A_ROW, OUTPUTS, INPUTS, WORDS, order, FEATURES, shares, bias, ACTIVATION),
                *(BLOCK_ROWS, GATED, PAIRS >> halved, ROWS, WIDTH, STAGES),
            )


@triton.jit
def _multiply_tile(
    expert: tl.tensor,
    begin: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    group_scales: tl.tensor,
    zeros: tl.tensor,
    CODES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    out: tl.tensor,
    out_scales: tl.tensor,
    out_stride: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    PAIRS_A_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WORDS: tl.constexpr,
    order: tl.tensor,
    FEATURES: tl.constexpr,
    shares: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The expert's outputs from the `first` on, for its `count` members from `begin` on."""
    HERE: tl.constexpr = ROWS // 2 if GATED else ROWS
    slots, lanes = begin + tl.arange(0, PAIRS), tl.arange(0, ROWS)
    present = slots < count
    pairs = tl.load(members + expert * tokens + slots, slots < tokens, 0, cache_modifier=".cg")
    pairs = tl.where(present, pairs, 0).to(tl.int64)
    if GATED:
        # A thread holds rows that are eight apart, so a gate meets its partner in registers.
        outputs = tl.minimum(first + lanes // 16 * 8 + lanes % 8, OUTPUTS - 1)
        rows = (expert * 2 + lanes // 8 % 2) * OUTPUTS + outputs
    else:
        rows = expert * OUTPUTS + tl.minimum(first + lanes, OUTPUTS - 1)
    if CODES is not None:
        SCALES: tl.constexpr = (INPUTS + GROUP_SIZE - 1) // GROUP_SIZE
        for line in tl.static_range(0, SCALES, 32):
            prefetch_line(group_scales + rows * SCALES + line)
    if not GATED:
        await_previous()
    columns = tl.arange(0, WIDTH)
    weights = weight + rows[:, None].to(tl.int64) * INPUTS + columns[None, :]
    values = x + (pairs // PAIRS_A_ROW)[None, :] * INPUTS + columns[:, None]

    if x_scales is not None:
        GROUPS: tl.constexpr = INPUTS // GROUP
        by_row, by_pair = scale + rows // BLOCK_ROWS * GROUPS, x_scales + pairs // PAIRS_A_ROW
        total = scaled_products(weights, by_row, values, by_pair, x_stride, present, GROUPS, STAGES)
    elif CODES is not None:
        words, inputs = weight + rows.to(tl.int64) * WORDS, x + pairs // PAIRS_A_ROW * FEATURES
        if order is not None:
            order += expert * INPUTS
        total = packed_products(
            *(words, group_scales, zeros, rows, inputs, order, present, 0, INPUTS),
            *(CODES, GROUP_SIZE, INPUTS, WIDTH, STAGES),
        )
    else:
        total = tl.zeros([ROWS, PAIRS], tl.float32)
        for at in range(0, INPUTS, WIDTH):
            if INPUTS % WIDTH == 0:
                left, right = tl.load(weights + at), tl.load(values + at, present[None, :], 0.0)
            else:
                left = tl.load(weights + at, columns[None, :] < INPUTS - at, 0.0)
                right = tl.load(values + at, present & (columns[:, None] < INPUTS - at), 0.0)
            total = tl.dot(left.to(right.dtype), right, total)
    if scale is not None and x_scales is None:
        total *= tl.load(scale + rows)[:, None]
    if shares is not None:
        total *= tl.load(shares + pairs)[None, :]
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)[:, None]

    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(total, [HERE // 8, 2, 8, PAIRS]), [0, 2, 3, 1]))
        result = tl.reshape(gate_by(gate, up, ACTIVATION), [HERE, PAIRS])
    else:
        result = total
    features = first + tl.arange(0, HERE)[:, None]
    places = out + pairs[None, :] * OUTPUTS + features
    if out_scales is not None:
        tl.static_assert(HERE == GROUP)
        result, scales = to_fp8(result, 0)
        tl.store(out_scales + first // GROUP * out_stride + pairs, scales, present)
    tl.store(places, result.to(out.dtype.element_ty), present[None, :] & (features < OUTPUTS))


@triton.jit(do_not_specialize=["tokens"])
def _sort(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    out_stride: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    tiles: tl.tensor,
    sorted_pairs: tl.tensor,
    tokens: tl.tensor,
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    start_next()
    rows, tile = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(0) * ROWS // TILE
    await_previous()
    if tl.program_id(0) == 0:
        tl.store(tiles, tl.sum(_tiles_by_expert(counts, EXPERTS, EXPERTS_BLOCK, TILE)))
    expert, begin = _find_tile(counts, tile, EXPERTS, EXPERTS_BLOCK, TILE)
    if expert >= EXPERTS:
        return
    tl.store(tiles + 1 + tile, expert)
    slots = begin + rows % TILE
    present = slots < tl.load(counts + expert * COUNT_STRIDE)
    pairs = tl.load(members + expert * tokens + slots, present, -1)
    tl.store(sorted_pairs + rows, pairs)

    sources, groups = (pairs // CHOICES)[:, None], tl.arange(0, GROUPS_BLOCK)[None, :]
    inside = present[:, None] & (groups < GROUPS)
    scales = tl.load(x_scales + groups * x_stride + sources, inside)
    tl.store(out_scales + groups * out_stride + rows[:, None], scales, inside)
    SIZE: tl.constexpr = GROUPS * GROUP
    for at in range(0, SIZE, 1024):
        columns = at + tl.arange(0, 1024)[None, :]
        copied = present[:, None] & (columns < SIZE)
        values = tl.load(x + sources.to(tl.int64) * SIZE + columns, copied)
        tl.store(out + rows[:, None].to(tl.int64) * SIZE + columns, values, copied)


@triton.jit
def _tiles_by_expert(
    counts: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tensor:
    experts = tl.arange(0, BLOCK)
    pairs = tl.load(counts + experts * COUNT_STRIDE, experts < EXPERTS, 0, cache_modifier=".cg")
    return (pairs + PAIRS - 1) // PAIRS


@triton.jit
def _find_tile(
    counts: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The expert, which is none if there are fewer tiles, and the first of its members to take."""
    tiles = _tiles_by_expert(counts, EXPERTS, BLOCK, PAIRS)
    passed = tl.cumsum(tiles, 0) <= tile
    return tl.sum(passed.to(tl.int32)), (tile - tl.sum(tl.where(passed, tiles, 0))) * PAIRS


@triton.jit
def _add_shares(
    outputs: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    residual: tl.tensor,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    FIRST: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start_next()
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    places, inside = residual + token * SIZE + columns, columns < SIZE
    await_previous()
    total = tl.load(places, inside).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        # Loaded whether or not it was written, so that no load waits for another.
        output = tl.load(outputs + pair * SIZE + columns, inside, 0.0).to(tl.float32)
        if shares is not None:
            output *= tl.load(shares + pair)
        expert = tl.load(chosen + pair) - FIRST
        total += tl.where((expert >= 0) & (expert < EXPERTS), output, 0.0)
    tl.store(places, total, inside)
    if tl.program_id(0) == 0:
        experts = tl.arange(0, EXPERTS_BLOCK)
        tl.store(counts + experts * COUNT_STRIDE, 0, experts < EXPERTS)

"""The experts of many tokens: one launch multiplies every expert with the pairs that chose it.

The launch has room for the worst spread of pairs, and a program finds its work from the counts.
As in `gemm`, the weights are the left operand.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.expert_gemv import scale_groups
from common.kernels.cuda.gating import COUNT_STRIDE, Choices, Members
from common.kernels.cuda.overlap import SUPPORTED, await_previous, start_next
from common.kernels.cuda.pointwise import activate

SUM_BLOCK = 1024


class ExpertTile(NamedTuple):
    pairs: int
    rows: int
    width: int
    warps: int
    stages: int


def grouped_gemm(
    x: Tensor, members: Members, weight: Tensor, scale: Tensor | None, out: Tensor, tile: ExpertTile
) -> None:
    """`out` has a row for each pair, and `x` for each token or for each pair.

    With half as many outputs as an expert has rows, the first half gates the second.
    """
    experts, rows, inputs = weight.shape
    tiles = (len(out) + min(experts, len(out)) * (tile.pairs - 1)) // tile.pairs
    _grouped_gemm[(tiles * triton.cdiv(rows, tile.rows),)](
        *(x, weight, scale, out, *members, members.pairs.shape[1], len(out) // len(x)),
        *(experts, triton.next_power_of_2(experts), out.shape[1], inputs, scale_groups(scale)),
        *(rows != out.shape[1], tile.pairs, tile.rows, tile.width),
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=SUPPORTED,
    )


def add_shares(outputs: Tensor, choices: Choices, members: Members, residual: Tensor) -> None:
    """Add each token's weighted `outputs`, which are by pair, and set the counts back to zero."""
    (tokens, size), experts = residual.shape, len(members.pairs)
    _add_shares[(tokens * triton.cdiv(size, SUM_BLOCK),)](
        *(outputs, *choices, members.counts, residual, size, choices.experts.shape[1]),
        *(experts, triton.next_power_of_2(experts), SUM_BLOCK),
        launch_pdl=SUPPORTED,
    )


@triton.jit(do_not_specialize=["tokens"])
def _grouped_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    PAIRS_A_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tl.static_assert(GROUPS <= 1 or INPUTS % (GROUPS * WIDTH) == 0)
    start_next()
    HERE: tl.constexpr = ROWS // 2 if GATED else ROWS
    ACROSS: tl.constexpr = (OUTPUTS + HERE - 1) // HERE
    first, lanes = tl.program_id(0) % ACROSS * HERE, tl.arange(0, ROWS)
    await_previous()
    expert, begin = _find_tile(counts, tl.program_id(0) // ACROSS, EXPERTS, EXPERTS_BLOCK, PAIRS)
    if expert >= EXPERTS:
        return

    slots = begin + tl.arange(0, PAIRS)
    present = slots < tl.load(counts + expert * COUNT_STRIDE)
    pairs = tl.load(members + expert * tokens + slots, present, 0).to(tl.int64)
    if GATED:
        # A thread holds rows that are eight apart, so a gate meets its partner in registers.
        outputs = tl.minimum(first + lanes // 16 * 8 + lanes % 8, OUTPUTS - 1)
        rows = (expert * 2 + lanes // 8 % 2) * OUTPUTS + outputs
    else:
        rows = expert * OUTPUTS + tl.minimum(first + lanes, OUTPUTS - 1)
    columns = tl.arange(0, WIDTH)
    weights = weight + rows[:, None].to(tl.int64) * INPUTS + columns[None, :]
    values = x + (pairs // PAIRS_A_ROW)[None, :] * INPUTS + columns[:, None]

    total = tl.zeros([ROWS, PAIRS], tl.float32)
    for at in range(0, INPUTS, WIDTH):
        if INPUTS % WIDTH == 0:
            left, right = tl.load(weights + at), tl.load(values + at, present[None, :], 0.0)
        else:
            left = tl.load(weights + at, columns[None, :] < INPUTS - at, 0.0)
            right = tl.load(values + at, present[None, :] & (columns[:, None] < INPUTS - at), 0.0)
        if GROUPS > 1:
            scales = tl.load(scale + rows * GROUPS + at // (INPUTS // GROUPS))
            total += tl.dot(left.to(right.dtype), right) * scales[:, None]
        else:
            total = tl.dot(left.to(right.dtype), right, total)

    if GROUPS == 1:
        total *= tl.load(scale + rows)[:, None]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(total, [HERE // 8, 2, 8, PAIRS]), [0, 2, 3, 1]))
        result = tl.reshape(activate(gate, "silu") * up, [HERE, PAIRS])
    else:
        result = total
    features = first + tl.arange(0, HERE)[:, None]
    places = out + pairs[None, :] * OUTPUTS + features
    tl.store(places, result.to(out.dtype.element_ty), present[None, :] & (features < OUTPUTS))


@triton.jit
def _find_tile(
    counts: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The expert, which is none if there are fewer tiles, and the first of its members to take."""
    experts = tl.arange(0, BLOCK)
    tiles = (tl.load(counts + experts * COUNT_STRIDE, experts < EXPERTS, 0) + PAIRS - 1) // PAIRS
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
    CHOSEN: tl.constexpr,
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
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        ours = tl.load(chosen + pair) >= 0
        output = tl.load(outputs + pair * SIZE + columns, inside & ours, 0.0).to(tl.float32)
        total += output * tl.load(shares + pair)
    tl.store(places, total, inside)
    if tl.program_id(0) == 0:
        experts = tl.arange(0, EXPERTS_BLOCK)
        tl.store(counts + experts * COUNT_STRIDE, 0, experts < EXPERTS)

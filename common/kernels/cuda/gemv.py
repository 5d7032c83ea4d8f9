"""A linear layer on one token, with the norm before it and the gate or the residual after it.

Weights go straight to registers, 16 bytes a thread at a time. This is Gluon, which lets a kernel
fix that layout: Triton would move FP8 weights through shared memory to meet 16-bit inputs.

Tensors here are [output, part, lane, neighbour]. The parts of an output are its gate and its
partner, or the experts that add to it. A thread holds a lane's neighbouring inputs.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from common.kernels.cuda.pdl import SUPPORTED, await_previous, start_next
from common.kernels.cuda.pointwise import activate
from common.kernels.cuda.quantize import GROUP
from common.kernels.interface import Activation, Linear, Norm


class GemvTile(NamedTuple):
    """The weights that a program holds in registers at a time."""

    rows: int
    width: int
    warps: int


def gemv(
    x: Tensor,
    norm: Norm | None,
    linear: Linear,
    out: Tensor,
    add: bool,
    tile: GemvTile,
    activation: Activation = "silu",
) -> None:
    """With half as many outputs as the weight has rows, the first half gates the second."""
    rows, inputs = linear.weight.shape
    gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    parts = rows // out.shape[1]
    _gemv[(triton.cdiv(rows, tile.rows),)](
        *(x, gain, eps, linear.weight, linear.scale, linear.bias, out, out.shape[1], inputs),
        *(linear.groups, linear.block_rows, tile.rows // parts, parts, tile.width, add, activation),
        num_warps=tile.warps,
        launch_pdl=SUPPORTED,
    )


@gluon.jit
def _gemv(
    x: gl.tensor,
    gain: gl.tensor,
    eps: gl.tensor,
    weight: gl.tensor,
    scale: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    OUTPUTS: gl.constexpr,
    INPUTS: gl.constexpr,
    GROUPS: gl.constexpr,
    BLOCK_ROWS: gl.constexpr,
    HERE: gl.constexpr,
    PARTS: gl.constexpr,
    WIDTH: gl.constexpr,
    ADD: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    start_next()
    outputs, parts, columns = indices(weight, HERE, PARTS, WIDTH)
    outputs += gl.program_id(0) * HERE
    rows = gl.minimum(outputs, OUTPUTS - 1)[:, None] + parts * OUTPUTS
    total = products(x, gain, eps, weight, scale, rows, columns, None, INPUTS, GROUPS, BLOCK_ROWS)
    if bias is not None:
        total += gl.load(bias + rows).to(gl.float32)
    result = gated(total, parts, ACTIVATION) if PARTS == 2 else gl.sum(total, 1)
    if ADD:
        result += gl.load(out + outputs, outputs < OUTPUTS).to(gl.float32)
    gl.store(out + outputs, result, outputs < OUTPUTS)


@gluon.jit
def products(
    x: gl.tensor,
    gain: gl.tensor,
    eps: gl.tensor,
    weight: gl.tensor,
    scale: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    wanted: gl.tensor,
    INPUTS: gl.constexpr,
    GROUPS: gl.constexpr,
    BLOCK_ROWS: gl.constexpr,
) -> gl.tensor:
    """Each of these rows of weights, [output, part], times the vector at `x`.

    `x` may be by part, with a mask of the `wanted` ones. With a `gain`, the vector is normed. This
    waits for the previous kernel once the first weights are on their way.
    """
    WIDTH: gl.constexpr = columns.shape[2] * columns.shape[3]
    weights = weight + rows[:, :, None, None].to(gl.int64) * INPUTS + columns
    inside = columns < INPUTS
    if wanted is not None:
        x, inside = x[:, :, None, None], inside & wanted[:, :, None, None]
    coming = gl.load(weights, inside, 0.0, eviction_policy="evict_first")
    if GROUPS > 1:
        by_row, lanes = scale + rows[:, :, None] // BLOCK_ROWS * GROUPS, gl.min(columns, 3)
        coming_scales = gl.load(by_row + gl.minimum(lanes // GROUP, GROUPS - 1))
    await_previous()
    # Each thread sums the neighbours that it holds, and threads meet only at the end.
    sums, squares = 0.0, 0.0
    for at in gl.static_range(0, INPUTS, WIDTH):
        values = gl.load(x + at + columns, inside, 0.0).to(gl.float32)
        if gain is not None:
            squares += gl.sum(values * values, 3)
            values *= gl.load(gain + at + columns, inside, 0.0).to(gl.float32)
        tile, scales = coming, coming_scales if GROUPS > 1 else 1.0
        if at + WIDTH < INPUTS:
            inside &= columns < INPUTS - at - WIDTH
            coming = gl.load(weights + at + WIDTH, inside, 0.0, eviction_policy="evict_first")
            if GROUPS > 1:
                groups = gl.minimum((at + WIDTH + lanes) // GROUP, GROUPS - 1)
                coming_scales = gl.load(by_row + groups)
        sums += gl.sum(tile.to(gl.float32) * values, 3) * scales
    total = gl.sum(sums, 2)
    if gain is not None:
        total *= gl.rsqrt(gl.sum(squares, 2) / INPUTS + eps)
    if GROUPS == 1:
        total *= gl.load(scale + rows)
    return total


@gluon.jit
def gated(total: gl.tensor, parts: gl.tensor, ACTIVATION: gl.constexpr) -> gl.tensor:
    gate = gl.sum(gl.where(parts == 0, total, 0.0), 1)
    return activate(gate, ACTIVATION) * gl.sum(gl.where(parts == 1, total, 0.0), 1)


@gluon.jit
def indices(
    weight: gl.tensor, HERE: gl.constexpr, PARTS: gl.constexpr, WIDTH: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A tile's outputs, parts and inputs, each counted from 0, with one, two and four axes."""
    HELD: gl.constexpr = 128 // weight.dtype.element_ty.primitive_bitwidth
    LAYOUT: gl.constexpr = _layout(PARTS, WIDTH // HELD, HELD, gl.num_warps())
    lanes = gl.arange(0, WIDTH // HELD, _only(2, LAYOUT))[None, None, :, None]
    columns = lanes * HELD + gl.arange(0, HELD, _only(3, LAYOUT))[None, None, None, :]
    parts = gl.arange(0, PARTS, _only(1, LAYOUT))[None, :]
    return gl.arange(0, HERE, _only(0, LAYOUT)), parts, columns


@gluon.constexpr_function
def _layout(parts: int, lanes: int, held: int, warps: int) -> gl.BlockedLayout:
    """Threads and then warps spread over the lanes, the rest over experts, then the outputs."""
    left, spreads = [lanes, parts], []
    for count in 32, warps:
        along = min(count, left[0])
        across = min(count // along, left[1]) if parts > 2 else 1
        spreads.append([count // along // across, across, along, 1])
        left = [left[0] // along, left[1] // across]
    return gl.BlockedLayout([1, 1, 1, held], *spreads, [3, 2, 1, 0])


@gluon.constexpr_function
def _only(axis: int, layout: gl.BlockedLayout) -> gl.SliceLayout:
    for other in 3, 2, 1, 0:
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout

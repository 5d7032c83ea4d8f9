"""A linear layer on one token, with the norm before it and the gate or the residual after it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.overlap import SUPPORTED, await_previous, start_next
from common.kernels.cuda.pointwise import activate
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
    _gemv[(triton.cdiv(rows, tile.rows),)](
        *(x, gain, eps, linear.weight, linear.scale, linear.bias, out),
        *(out.shape[1], inputs, tile.rows, tile.width, rows != out.shape[1], add, activation),
        num_warps=tile.warps,
        launch_pdl=SUPPORTED,
    )


@triton.jit
def _gemv(
    x: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    start_next()
    HERE: tl.constexpr = ROWS // 2 if GATED else ROWS
    first, lanes = tl.program_id(0) * HERE, tl.arange(0, ROWS)
    if GATED:
        rows = tl.minimum(first + lanes // 2, OUTPUTS - 1) + lanes % 2 * OUTPUTS
    else:
        rows = tl.minimum(first + lanes, OUTPUTS - 1)
    columns = tl.arange(0, WIDTH)[None, :]
    weights = weight + rows[:, None].to(tl.int64) * INPUTS + columns
    coming = tl.load(weights, columns < INPUTS, 0.0, eviction_policy="evict_first")
    await_previous()

    # Each thread sums the eight neighbours that it holds, and threads meet only at the end.
    LANES: tl.constexpr = WIDTH // 8
    sums, squares = tl.zeros([ROWS, LANES], tl.float32), tl.zeros([1, LANES], tl.float32)
    for at in tl.static_range(0, INPUTS, WIDTH):
        tile, left = coming, INPUTS - at
        if at + WIDTH < INPUTS:
            inside = columns < left - WIDTH
            coming = tl.load(weights + at + WIDTH, inside, 0.0, eviction_policy="evict_first")
        values = tl.load(x + at + columns, columns < left, 0.0).to(tl.float32)
        if gain is not None:
            squares += tl.sum(tl.reshape(values * values, [1, LANES, 8]), 2)
            values *= tl.load(gain + at + columns, columns < left, 0.0).to(tl.float32)
        sums += tl.sum(tl.reshape(tile.to(tl.float32) * values, [ROWS, LANES, 8]), 2)

    total = tl.sum(sums, 1)
    if gain is not None:
        total *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)
    if scale is not None:
        total *= tl.load(scale + rows)
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(total, [HERE, 2]))
        result = activate(gate, ACTIVATION) * up
    else:
        result = total
    outputs = first + tl.arange(0, HERE)
    if ADD:
        result += tl.load(out + outputs, outputs < OUTPUTS).to(tl.float32)
    tl.store(out + outputs, result, outputs < OUTPUTS)

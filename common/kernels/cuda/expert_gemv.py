"""The experts of a token or a few: each pair streams its expert's weights by itself."""

import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.gating import Choices
from common.kernels.cuda.gemv import GemvTile
from common.kernels.cuda.overlap import SUPPORTED, await_previous, start_next
from common.kernels.cuda.pointwise import activate
from common.kernels.interface import Experts


def stream_up(x: Tensor, choices: Choices, experts: Experts, inner: Tensor, tile: GemvTile) -> None:
    """Fill `inner`, [pairs, inner], with the gated first layer."""
    size, scale = inner.shape[1], experts.gate_up_scale
    _stream_up[(len(inner), triton.cdiv(2 * size, tile.rows))](
        *(x, choices.experts, experts.gate_up, scale, inner, size, x.shape[1]),
        *(scale_groups(scale), choices.experts.shape[1], tile.rows, tile.width),
        num_warps=tile.warps,
        launch_pdl=SUPPORTED,
    )


def stream_down(
    inner: Tensor, choices: Choices, experts: Experts, residual: Tensor, tile: GemvTile
) -> None:
    """Must directly follow `stream_up`. The tile's rows are shared among a token's choices."""
    (tokens, size), chosen, scale = residual.shape, choices.experts.shape[1], experts.down_scale
    block = triton.next_power_of_2(chosen)
    here = max(1, tile.rows // block)
    _stream_down[(tokens, triton.cdiv(size, here))](
        *(inner, *choices, experts.down, scale, residual, size, inner.shape[1]),
        *(scale_groups(scale), chosen, block, here, tile.width),
        num_warps=tile.warps,
        launch_pdl=SUPPORTED,
    )


def scale_groups(scale: Tensor | None) -> int:
    """The scales of one row of weights."""
    return 0 if scale is None else scale.shape[2]


@triton.jit
def _stream_up(
    x: tl.tensor,
    chosen: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    # In this order, so that the next kernel may read the choices before it waits.
    await_previous()
    start_next()
    pair, first, lanes = tl.program_id(0), tl.program_id(1) * (ROWS // 2), tl.arange(0, ROWS)
    expert = tl.load(chosen + pair)
    if expert < 0:
        return
    rows = (expert * 2 + lanes % 2) * OUTPUTS + tl.minimum(first + lanes // 2, OUTPUTS - 1)
    values, wanted = x + pair // CHOSEN * INPUTS, tl.full([1, 1], True, tl.int1)
    total = _products(values, weight, scale, rows, wanted, INPUTS, GROUPS, WIDTH, False)
    gate, up = tl.split(tl.reshape(total, [ROWS // 2, 2]))
    outputs = first + tl.arange(0, ROWS // 2)
    tl.store(out + pair * OUTPUTS + outputs, activate(gate, "silu") * up, outputs < OUTPUTS)


@triton.jit
def _stream_down(
    inner: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    HERE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    start_next()
    token, first, lanes = tl.program_id(0), tl.program_id(1) * HERE, tl.arange(0, HERE * BLOCK)
    pairs = token * CHOSEN + tl.minimum(lanes % BLOCK, CHOSEN - 1)
    experts = tl.load(chosen + pairs, cache_modifier=".cg")
    ours = (lanes % BLOCK < CHOSEN) & (experts >= 0)
    rows = tl.maximum(experts, 0) * OUTPUTS + tl.minimum(first + lanes // BLOCK, OUTPUTS - 1)
    values = inner + pairs[:, None] * INPUTS
    total = _products(values, weight, scale, rows, ours[:, None], INPUTS, GROUPS, WIDTH, True)
    total = tl.where(ours, total * tl.load(shares + pairs), 0.0)
    outputs = first + tl.arange(0, HERE)
    places, inside = residual + token * OUTPUTS + outputs, outputs < OUTPUTS
    before = tl.load(places, inside).to(tl.float32)
    tl.store(places, before + tl.sum(tl.reshape(total, [HERE, BLOCK]), 1), inside)


@triton.jit
def _products(
    values: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    AWAIT: tl.constexpr,
) -> tl.tensor:
    """Each row of weights times the vector at `values`, which is one for all or one for each."""
    ROWS: tl.constexpr = rows.shape[0]
    LANES: tl.constexpr = WIDTH // 8
    columns = tl.arange(0, WIDTH)[None, :]
    weights = weight + rows[:, None].to(tl.int64) * INPUTS + columns
    coming = tl.load(weights, wanted & (columns < INPUTS), 0.0, eviction_policy="evict_first")
    if AWAIT:
        await_previous()
    sums = tl.zeros([ROWS, LANES], tl.float32)
    for at in tl.static_range(0, INPUTS, WIDTH):
        tile = coming
        if at + WIDTH < INPUTS:
            inside = wanted & (columns < INPUTS - at - WIDTH)
            coming = tl.load(weights + at + WIDTH, inside, 0.0, eviction_policy="evict_first")
        vector = tl.load(values + at + columns, wanted & (columns < INPUTS - at), 0.0)
        part = tl.sum(tl.reshape(tile.to(tl.float32) * vector.to(tl.float32), [ROWS, LANES, 8]), 2)
        if GROUPS > 1:
            groups = (at + tl.arange(0, LANES)[None, :] * 8) // (INPUTS // GROUPS)
            part *= tl.load(scale + rows[:, None] * GROUPS + tl.minimum(groups, GROUPS - 1))
        sums += part
    total = tl.sum(sums, 1)
    if GROUPS == 1:
        total *= tl.load(scale + rows)
    return total

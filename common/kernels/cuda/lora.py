"""An adapter's second product. It takes each token's own slot, and ends with the layer's gate."""

import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.pdl import SUPPORTED, await_previous, start_next
from common.kernels.cuda.pointwise import gate_by
from common.kernels.interface import Activation, LowRank

FEW_TOKENS = 512
SHORT_TILE, LONG_TILE = (64, 64, 128), (64, 64, 32)
"""Tokens, outputs and ranks. The tokens of a prompt share a slot, and skip the others' ranks."""


def add_low_rank(change: LowRank, out: Tensor, activation: Activation | None) -> Tensor:
    blocks, slots, ranks, outputs = change.b.shape
    assert out.stride(1) == 1 and (blocks <= 2 or not activation)
    result = out.new_empty(len(out), out.shape[1] // 2) if activation else out
    # With a gate, a program takes the same columns of both halves.
    parts, width = (1, result.shape[1]) if activation else (blocks, outputs)
    tokens, columns, depth = SHORT_TILE if len(out) <= FEW_TOKENS else LONG_TILE
    depth //= 2 if activation else 1
    _add_low_rank[triton.cdiv(width, columns), triton.cdiv(len(out), tokens), parts](
        *(change.shrunk, change.b, change.slots, out, result, len(out), out.stride(0)),
        *(blocks, slots, ranks, outputs, width, tokens, columns, depth, activation),
        num_stages=2,
        launch_pdl=SUPPORTED,
    )
    return result


@triton.jit(do_not_specialize=["count"])
def _add_low_rank(
    shrunk: tl.tensor,
    b: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    SLOTS: tl.constexpr,
    RANKS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    start_next()
    ALL: tl.constexpr = SLOTS * RANKS
    block, columns = tl.program_id(2), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    own = tl.load(slots + tokens, tokens < count, -1)
    first = tl.min(tl.where(own < 0, SLOTS, own)) * RANKS // DEPTH
    end = tl.cdiv((tl.max(own) + 1) * RANKS, DEPTH)
    rows = tokens.to(tl.int64)[:, None]
    inside = (rows < count) & (columns < WIDTH)
    places = out + rows * STRIDE + block * OUTPUTS + columns
    lefts, rights = shrunk + (rows * BLOCKS + block) * ALL, b + block * ALL * OUTPUTS + columns
    await_previous()

    total = tl.load(places, inside).to(tl.float32)
    if ACTIVATION is not None:
        ups = tl.load(places + WIDTH, inside).to(tl.float32)
    for index in range(first, end):
        at = index * DEPTH + tl.arange(0, DEPTH)
        # Other slots' values are not even loaded, since they may be infinite.
        mine, held = at[None, :] // RANKS == own[:, None], (at[:, None] < ALL) & (columns < WIDTH)
        left, right = lefts + at[None, :], rights + at[:, None] * OUTPUTS
        total = tl.dot(tl.load(left, mine, 0.0), tl.load(right, held, 0.0), total)
        if ACTIVATION is not None:
            left += (BLOCKS - 1) * ALL
            right += ALL * OUTPUTS if BLOCKS == 2 else WIDTH
            ups = tl.dot(tl.load(left, mine, 0.0), tl.load(right, held, 0.0), ups)
    if ACTIVATION is not None:
        total, places = gate_by(total, ups, ACTIVATION), result + rows * WIDTH + columns
    tl.store(places, total, inside)

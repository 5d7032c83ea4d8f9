"""The operations between the linear layers, each on one token at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.overlap import SUPPORTED, await_previous, start_next
from common.kernels.interface import Norm

GATE_BLOCK = 2048


def embed(tokens: Tensor, drawn: Tensor, table: Tensor, out: Tensor) -> None:
    """A token `~i` stands for `drawn[i]`."""
    size = table.shape[1]
    _embed[(len(out),)](
        tokens, drawn, table, out, size, triton.next_power_of_2(size), launch_pdl=SUPPORTED
    )


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out, size = torch.empty_like(x), x.shape[1]
    block = triton.next_power_of_2(size)
    _rms_norm[(len(x),)](
        x, norm.weight, norm.eps, out, size, block, num_warps=8, launch_pdl=SUPPORTED
    )
    return out


def gate(x: Tensor) -> Tensor:
    """SiLU of the first half of each row, times the second half."""
    size = x.shape[1] // 2
    out = x.new_empty(len(x), size)
    _gate[(len(x) * triton.cdiv(size, GATE_BLOCK),)](x, out, size, GATE_BLOCK, launch_pdl=SUPPORTED)
    return out


@triton.jit
def _embed(
    tokens: tl.tensor,
    drawn: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The step's inputs are complete from here on, so later kernels may read them before waiting.
    await_previous()
    start_next()
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = tl.load(tokens + row)
    if token < 0:
        # A bad draw is negative, and its step is discarded.
        token = tl.maximum(tl.load(drawn + (-1 - token)), 0)
    values = tl.load(table + token.to(tl.int64) * SIZE + columns, columns < SIZE)
    tl.store(out + row * SIZE + columns, values, columns < SIZE)


@triton.jit
def _rms_norm(
    x: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start_next()
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    gains = tl.load(gain + columns, inside).to(tl.float32)
    await_previous()
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, values * tl.rsqrt(tl.sum(values * values) / SIZE + eps) * gains, inside)


@triton.jit
def _gate(x: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    start_next()
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    await_previous()
    gates = tl.load(x + row * 2 * SIZE + columns, columns < SIZE).to(tl.float32)
    ups = tl.load(x + (row * 2 + 1) * SIZE + columns, columns < SIZE).to(tl.float32)
    tl.store(out + row * SIZE + columns, gates * tl.sigmoid(gates) * ups, columns < SIZE)

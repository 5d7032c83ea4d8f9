"""Rounds activations to FP8, and multiplies them with weights that have groups of scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.pdl import SUPPORTED, await_previous, start_next
from common.kernels.interface import FP8, FP8_MAX, Linear, Quantized
from common.kernels.scales import SCALE_GROUP

GROUP = tl.constexpr(SCALE_GROUP)
SCALE_PADDING = 128
"""A group's scales have room for a multiple of so many tokens, so that a tile needs no mask."""
_FP8_MAX = tl.constexpr(FP8_MAX)
_GROUPS_A_PROGRAM = 16


def new_quantized(like: Tensor, tokens: int, features: int) -> Quantized:
    padded = -(-tokens // SCALE_PADDING) * SCALE_PADDING
    return Quantized(
        like.new_empty(tokens, features, dtype=FP8),
        like.new_empty(features // SCALE_GROUP, padded, dtype=torch.float32),
        like.dtype,
    )


def new_activations(like: Tensor, tokens: int, features: int, fp8: bool) -> Tensor | Quantized:
    return new_quantized(like, tokens, features) if fp8 else like.new_empty(tokens, features)


def input_of(linear: Linear, x: Tensor | Quantized) -> Tensor | Quantized:
    """`x` as a product with these weights takes it."""
    return quantize(x) if isinstance(x, Quantized) or linear.groups > 1 else x.contiguous()


def unpack(x: Tensor | Quantized) -> tuple[Tensor, Tensor | None, int]:
    """As kernels take it: the values, the scales if any, and the stride between groups of those."""
    return (x, None, 0) if isinstance(x, Tensor) else (x.values, x.scales, x.scales.shape[1])


def quantize(x: Tensor | Quantized) -> Quantized:
    """For activations that their producer could not quantize. `x` may be columns of a wider one."""
    if isinstance(x, Quantized):
        return x
    out = new_quantized(x, *x.shape)
    _quantize[(len(x) * triton.cdiv(len(out.scales), _GROUPS_A_PROGRAM),)](
        x, *unpack(out), x.shape[1], x.stride(0), _GROUPS_A_PROGRAM, launch_pdl=SUPPORTED
    )
    return out


@triton.jit
def to_fp8(x: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The values and the scales of a matrix with one group along `AXIS`. A NaN stays one."""
    scales = tl.maximum(tl.max(tl.abs(x), AXIS), 1e-10) * (1 / _FP8_MAX)
    return (x * tl.expand_dims(1 / scales, AXIS)).to(tl.float8e4nv), scales


@triton.jit
def scaled_products(
    weights: tl.tensor,
    weight_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    stride: tl.tensor,
    present: tl.tensor,
    GROUPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens], from pointers to the first group of each.

    Tensor cores sum FP8 products coarsely, so only a group's are left to them.
    """
    total = tl.zeros([weights.shape[0], values.shape[1]], tl.float32)
    # Naming the stages here has the scales fetched ahead too.
    for group in tl.range(GROUPS, num_stages=STAGES):
        left = tl.load(weights + group * GROUP)
        right = tl.load(values + group * GROUP, present[None, :], 0.0)
        by_row, by_token = tl.load(weight_scales + group), tl.load(value_scales + group * stride)
        total += tl.dot(left, right) * (by_row[:, None] * by_token[None, :])
    return total


@triton.jit
def _quantize(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    SIZE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    HERE: tl.constexpr,
) -> None:
    start_next()
    PROGRAMS: tl.constexpr = (SIZE // GROUP + HERE - 1) // HERE
    token = (tl.program_id(0) // PROGRAMS).to(tl.int64)
    groups = tl.program_id(0) % PROGRAMS * HERE + tl.arange(0, HERE)
    columns, inside = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], groups < SIZE // GROUP
    await_previous()
    values = tl.load(x + token * X_STRIDE + columns, inside[:, None], 0.0)
    rounded, scale = to_fp8(values.to(tl.float32), 1)
    tl.store(out + token * SIZE + columns, rounded, inside[:, None])
    tl.store(scales + groups * stride + token, scale, inside)

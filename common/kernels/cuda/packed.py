"""Products with weights of four or eight bits, which are unpacked in registers.

`common.kernels.packing` has the layout. Many tokens are bound by arithmetic, so for them the
weights are unpacked into memory and cuBLAS multiplies.
"""

from operator import itemgetter

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.kernels.interface import Linear
from common.kernels.packing import PLANE, ROW_MULTIPLE, CodeType

SLAB_VALUES = 128 << 20
"""The most weights that are unpacked into memory at a time."""
_UNPACK_ROWS = 32
_PLANE, _WIDTH = tl.constexpr(PLANE), tl.constexpr(ROW_MULTIPLE)


def scale_arguments(
    linear: Linear,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, CodeType | None, int]:
    """As the products take them: the FP8 or row scales, and how to unpack, if at all."""
    if not (packing := linear.packing):
        return linear.scale, None, None, None, 0
    return packing.row_scale, packing.scale, packing.zeros, packing.codes, packing.group


def unpacked_product(x: Tensor, linear: Linear) -> Tensor:
    assert linear.packing
    x, (outputs, words) = linear.in_order(x), linear.weight.shape
    out = x.new_empty(len(x), outputs)
    slab = x.new_empty(min(outputs, SLAB_VALUES // linear.inputs // 128 * 128), linear.inputs)
    for first in range(0, outputs, len(slab)):
        some = slice(first, first + len(slab))
        part = Linear(linear.weight[some], packing=linear.packing.select(itemgetter(some)))
        dense = slab[: len(part.weight)]
        grid = triton.cdiv(linear.inputs, ROW_MULTIPLE), triton.cdiv(len(dense), _UNPACK_ROWS)
        _unpack[grid](part.weight, *scale_arguments(part), dense, *dense.shape, words, _UNPACK_ROWS)
        torch.mm(x, dense.T, out=out[:, some])
    return out if linear.bias is None else out.add_(linear.bias)


@triton.jit
def _unpack(
    weight: tl.tensor,
    row_scale: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    at = tl.program_id(0) * _WIDTH
    rows = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), OUTPUTS - 1)
    words = weight + rows.to(tl.int64) * WORDS
    tile = _weights(words, scales, zeros, rows, at, out.dtype.element_ty, CODES, GROUP, INPUTS)
    tile = tile.to(tl.float32) * _shortfall(CODES, out.dtype.element_ty == tl.bfloat16)
    if row_scale is not None:
        tile *= tl.load(row_scale + rows)[:, None]
    columns = at + tl.arange(0, _WIDTH)[None, :]
    tl.store(out + rows[:, None] * INPUTS + columns, tile, columns < INPUTS)


@triton.jit
def packed_products(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    order: tl.tensor,
    present: tl.tensor,
    begin: tl.tensor,
    SPAN: tl.constexpr,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens] over SPAN inputs from `begin`. `words` and `values` point to rows' starts.

    With an `order`, the values are gathered one by one, which is slow.
    """
    columns = tl.arange(0, _WIDTH)[:, None]
    total = tl.zeros([rows.shape[0], values.shape[0]], tl.float32)
    for offset in tl.range(0, SPAN, WIDTH, num_stages=STAGES):
        for part in tl.static_range(0, WIDTH, _WIDTH):
            at = tl.multiple_of(begin + offset + part, _WIDTH)
            inside = present[None, :]
            if INPUTS % _WIDTH:
                inside &= at + columns < INPUTS
            features = at + columns
            if order is not None:
                features = tl.load(order + features, features < INPUTS, 0)
            right = tl.load(values[None, :] + features, inside, 0.0)
            left = _weights(words, scales, zeros, rows, at, right.dtype, CODES, GROUP, INPUTS)
            total = tl.dot(left, right, total)
    return total * _shortfall(CODES, values.dtype.element_ty == tl.bfloat16)


@triton.jit
def _weights(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    DTYPE: tl.constexpr,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """[rows, ROW_MULTIPLE] from the input `at` on, too small by their `_shortfall`."""
    lanes = tl.arange(0, _PLANE)[None, :]
    if CODES == "int8":
        run = words[:, None] + at // 2 + lanes
        low, high = tl.load(run), tl.load(run + _PLANE)
    else:
        low = tl.load(words[:, None] + at // 4 + lanes)
    planes = ()  # type: tuple[tl.tensor, ...]  # Triton takes an annotation for a constant.
    for plane in tl.static_range(4):
        if plane == 0 or (GROUP % _WIDTH and GROUP < INPUTS):
            scale = _by_group(scales, rows, at, plane, GROUP, INPUTS)
            if zeros is not None:
                zero = _by_group(zeros, rows, at, plane, GROUP, INPUTS).to(tl.float32)
            else:
                zero = tl.full([1, 1], 128.0 if CODES == "int8" else 8.0, tl.float32)
        if CODES == "int8":
            codes = (low if plane < 2 else high) >> plane % 2 * 8 & 255
            planes += (((codes.to(tl.float32) - zero) * scale.to(tl.float32)).to(DTYPE),)
        else:
            planes += (_four_bits(low, zero, scale.to(DTYPE), plane, CODES),)
    return _side_by_side(planes)


@triton.jit
def _side_by_side(planes: tl.tuple) -> tl.tensor:
    """Joins a run's four planes, which moves no register."""
    joined = tl.join(tl.join(planes[0], planes[1]), tl.join(planes[2], planes[3]))
    return tl.reshape(tl.permute(joined, [0, 3, 2, 1]), [planes[0].shape[0], _WIDTH])


@triton.jit
def _by_group(
    table: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    PLANE: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """The entries for a plane of the run that begins at `at`. Padding takes the last group's."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    TYPE: tl.constexpr = table.dtype.element_ty
    entries, first = table + rows.to(tl.int64) * GROUPS, at + PLANE * _PLANE
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    EACH: tl.constexpr = 32 // BITS
    if EACH > 1 and GROUPS % EACH == 0 and GROUP == _PLANE:
        # Several planes' at once, since Triton fetches nothing narrower than four bytes ahead.
        word = tl.minimum(at // (GROUP * EACH) + PLANE // EACH, GROUPS // EACH - 1)
        words = table.to(tl.pointer_type(tl.int32)) + rows * (GROUPS // EACH)
        bits = tl.load(words + word) >> PLANE % EACH * BITS
        found = bits.to(tl.int16 if BITS == 16 else TYPE).to(TYPE, bitcast=True)[:, None]
    else:
        found = tl.load(entries + tl.minimum(first // GROUP, GROUPS - 1))[:, None]
    if GROUP == 16:
        second = tl.load(entries + tl.minimum(first // GROUP + 1, GROUPS - 1))[:, None]
        found = tl.where(tl.arange(0, _PLANE)[None, :] < GROUP, found, second)
    return found


@triton.jit
def _four_bits(
    words: tl.tensor, zero: tl.tensor, scale: tl.tensor, PLANE: tl.constexpr, CODES: tl.constexpr
) -> tl.tensor:
    BFLOAT: tl.constexpr = scale.dtype == tl.bfloat16
    if CODES == "e2m1" and BFLOAT:
        scale = (scale.to(tl.float32) * (2.0**126 / _shortfall(CODES, True))).to(tl.bfloat16)
    offset = tl.zeros_like(zero) if CODES == "e2m1" else -(128.0 if BFLOAT else 1024.0) - zero
    return tl.inline_asm_elementwise(
        _four_bits_ptx(PLANE, CODES, BFLOAT),
        "=r,r,r,r",
        [words, offset.to(scale.dtype), scale],
        dtype=scale.dtype,
        is_pure=True,
        pack=2,
    )


@triton.constexpr_function
def _shortfall(codes: str, bfloat: bool) -> float:
    """Read as bfloat16, a four-bit float is 2**126 too small. The scale makes up for as much of
    that as it can without overflowing, which saves a product for each weight."""
    return 2.0**26 if codes == "e2m1" and bfloat else 1.0


@triton.constexpr_function
def _four_bits_ptx(plane: int, codes: str, bfloat: bool) -> str:
    """Makes two weights at once, with no conversion instruction, which would be the bottleneck.

    An integer goes into the mantissa of 128 (or of 1024 in float16), which the offset takes away
    again. A four-bit float goes into the lowest bits of the exponent, and is then multiplied by the
    difference of the exponents' biases.
    """
    fma = "fma.rn.bf16x2" if bfloat else "fma.rn.f16x2"
    if codes == "e2m1" and bfloat:
        # One product puts a copy of the code under the sign, and another into the exponent.
        shift = plane % 2 * 4
        return f"""{{ .reg .b32 v, k; shr.u32 v, $1, {4 * plane - shift};
            and.b32 v, v, {0x000F000F << shift}; mul.lo.u32 v, v, {0x1040 >> shift};
            and.b32 v, v, 0x81c081c0; mov.b32 k, 0x80008000; {fma} $0, v, $3, k; }}"""
    if codes == "e2m1":
        factor = "0x74007400"
        place = f"""shr.u32 v, $1, {4 * plane}; and.b32 k, v, 0x00080008; shl.b32 k, k, 12;
            and.b32 v, v, 0x00070007; shl.b32 v, v, 9; or.b32 v, v, k;"""
    else:
        factor, base = ("0x3f803f80", "0x43004300") if bfloat else ("0x3c003c00", "0x64006400")
        place = f"shr.u32 v, $1, {4 * plane}; lop3.b32 v, v, 0x000f000f, {base}, 0xea;"
    return f"""{{ .reg .b32 v, k; {place}
        mov.b32 k, {factor}; {fma} v, v, k, $2; mov.b32 k, 0x80008000; {fma} $0, v, $3, k; }}"""


@triton.jit
def int4_run(words: tl.tensor, zero: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """[rows, ROW_MULTIPLE] from [rows, PLANE] words, whose rows each have one zero and scale."""
    planes = ()  # type: tuple[tl.tensor, ...]
    for plane in tl.static_range(4):
        planes += (_four_bits(words, zero, scale, plane, "int4"),)
    return _side_by_side(planes)

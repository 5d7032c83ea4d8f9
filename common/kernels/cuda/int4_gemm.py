"""Tens or hundreds of tokens times INT4 weights on Hopper.

One warp copies runs of 128 inputs into a ring in shared memory. Two or three warpgroups each take
64 rows of weights, and while one unpacks its own into registers, another has the tensor cores.
In plain Triton they would all unpack at once, so this is Gluon.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from common.kernels.cuda.packed import int4_run
from common.kernels.cuda.pdl import arrives_last, await_previous, prefetch_line, start_next
from common.kernels.cuda.pointwise import gate_by
from common.kernels.cuda.splits import add_splits
from common.kernels.interface import Activation, Linear
from common.kernels.packing import PLANE, ROW_MULTIPLE

OWN_ROWS = gl.constexpr(64)
"""A warpgroup's. In a gated layer, the first half gates the second."""
_HALF = gl.constexpr(32)
_RUN, _WORDS = gl.constexpr(ROW_MULTIPLE), gl.constexpr(PLANE)
_STAGES = gl.constexpr(4)

_VALUES = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
_PACKED = gl.NVMMASharedLayout(swizzle_byte_width=64, element_bitwidth=16, rank=2)


class Int4Tile(NamedTuple):
    tokens: int
    warpgroups: int
    splits: int
    """Programs that share a tile's inputs, where there are too few tiles to fill the GPU."""


class _Form(NamedTuple):
    """What the kernel is compiled for."""

    outputs: int
    inputs: int
    group: int
    tokens: int
    warpgroups: int
    own_outputs: int
    """A warpgroup's: as many as its rows, or half if the layer is gated."""
    add: bool
    activation: Activation


def in_int4_runs(linear: Linear) -> bool:
    """Whether it is INT4 in whole runs, each of which has one scale."""
    packing = linear.packing
    if not packing or packing.codes != "int4" or packing.row_scale is not None:
        return False
    return linear.inputs % ROW_MULTIPLE == packing.group % ROW_MULTIPLE == 0


def int4_gemm(
    x: Tensor,
    linear: Linear,
    out: Tensor,
    add: bool,
    tile: Int4Tile,
    counters: Tensor,
    activation: Activation = "silu",
) -> None:
    """With half as many outputs as the weight has rows, the first half gates the second.

    `counters` are zeros, one for each warpgroup of each tile, and are zeros again afterwards.
    """
    packing = linear.packing
    assert packing
    rows, outputs, height = len(linear.weight), out.shape[1], tile.warpgroups * OWN_ROWS.value
    grid = triton.cdiv(len(x), tile.tokens), triton.cdiv(rows, height), tile.splits
    partial = None
    if tile.splits > 1:
        partial = x.new_empty(*grid, height, tile.tokens, dtype=torch.float32)
    sizes = outputs, linear.inputs, packing.group, tile.tokens, tile.warpgroups
    _int4_gemm[grid](
        TensorDescriptor.from_tensor(x, [tile.tokens, ROW_MULTIPLE], _VALUES),
        TensorDescriptor.from_tensor(linear.weight, [_HALF.value, PLANE], _PACKED),
        *(packing.scale, packing.zeros, linear.bias, out, partial, counters, len(x)),
        _Form(*sizes, OWN_ROWS.value * outputs // rows, add, activation),
        num_warps=4,
        launch_pdl=True,
    )


@gluon.jit(do_not_specialize=["count"])
def _int4_gemm(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    scales: gl.tensor,
    zeros: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    partial: gl.tensor,
    counters: gl.tensor,
    count: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    start_next()
    SLOTS: gl.constexpr = _STAGES * FORM.warpgroups
    values = gl.allocate_shared_memory(x.dtype, [_STAGES, FORM.tokens, _RUN], x.layout)
    packed = gl.allocate_shared_memory(weight.dtype, [SLOTS, OWN_ROWS, _WORDS], weight.layout)
    full = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=FORM.warpgroups)

    ring = values, packed, full, free
    layer, result = (scales, zeros, bias), (out, count, partial, counters)
    if FORM.warpgroups == 2:
        gl.warp_specialize(
            [
                (_multiply, (ring, layer, result, 0, FORM)),
                (_multiply, (ring, layer, result, 1, FORM)),
                (_fetch, (ring, x, weight, FORM)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, layer, result, 0, FORM)),
                (_multiply, (ring, layer, result, 1, FORM)),
                (_multiply, (ring, layer, result, 2, FORM)),
                (_fetch, (ring, x, weight, FORM)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _fetch(
    ring: gl.tuple, x: tma.tensor_descriptor, weight: tma.tensor_descriptor, FORM: gl.constexpr
) -> None:
    values, packed, full, free = ring
    WARPGROUPS: gl.constexpr = FORM.warpgroups
    APART: gl.constexpr = FORM.outputs if FORM.own_outputs == _HALF else _HALF
    begin, end = _runs(FORM)
    await_previous()
    for step in range(end - begin):
        stage, run = step % _STAGES, begin + step
        # A new barrier counts as having ended phase 1, so the first round does not wait.
        mbarrier.wait(free.index(stage), step // _STAGES & 1 ^ 1)
        landed, token = full.index(stage), gl.program_id(0) * FORM.tokens
        mbarrier.expect(landed, 2 * (FORM.tokens * _RUN + WARPGROUPS * OWN_ROWS * _WORDS))
        for member in gl.static_range(WARPGROUPS):
            for half in gl.static_range(2):
                row = _first_output(member, FORM) + half * APART
                into = packed.index(stage * WARPGROUPS + member).slice(half * _HALF, _HALF)
                tma.async_copy_global_to_shared(weight, [row, run * _WORDS], landed, into)
        tma.async_copy_global_to_shared(x, [token, run * _RUN], landed, values.index(stage))


@gluon.jit
def _multiply(
    ring: gl.tuple, layer: gl.tuple, result: gl.tuple, MEMBER: gl.constexpr, FORM: gl.constexpr
) -> None:
    """`layer` has the scales, zeros and bias, and `result` out, count, partial and counters."""
    values, packed, full, free = ring
    TOKENS: gl.constexpr = FORM.tokens
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    begin, end = _runs(FORM)
    groups = _rows(MEMBER, FORM, gl.SliceLayout(1, LEFT)) * gl.cdiv(FORM.inputs, FORM.group)
    prefetch_line(layer[0] + groups + begin * _RUN // FORM.group)
    await_previous()

    coming = _scale_and_zero(layer, groups + begin * _RUN // FORM.group)
    sums = gl.zeros([OWN_ROWS, TOKENS], gl.float32, SUMS)
    for step in range(end - begin):
        stage, following = step % _STAGES, gl.minimum(begin + step + 1, end - 1)
        scale, zero = coming[0].to(values.dtype)[:, None], coming[1].to(gl.float32)[:, None]
        coming = _scale_and_zero(layer, groups + following * _RUN // FORM.group)
        mbarrier.wait(full.index(stage), step // _STAGES & 1)
        words = packed.index(stage * FORM.warpgroups + MEMBER).load(LEFT)
        left = gl.convert_layout(int4_run(words, zero, scale), LEFT, assert_trivial=True)
        pending = warpgroup_mma(left, values.index(stage).permute((1, 0)), sums, is_async=True)
        sums = warpgroup_mma_wait(0, deps=[pending])
        gl.thread_barrier()  # One thread reports for all four warps.
        mbarrier.arrive(free.index(stage))

    last = True
    if result[2] is not None:
        tile = (gl.program_id(0) * gl.num_programs(1) + gl.program_id(1)) * FORM.warpgroups + MEMBER
        last, sums = _join(sums, result[2], result[3], tile)
    if last:
        if layer[2] is not None:
            bias = gl.load(layer[2] + _rows(MEMBER, FORM, gl.SliceLayout(1, SUMS)))
            sums += bias.to(gl.float32)[:, None]
        _store(sums, result[0], result[1], _first_output(MEMBER, FORM), FORM)


@gluon.jit
def _runs(FORM: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first of this program's, and the one after its last."""
    split, splits, RUNS = gl.program_id(2), gl.num_programs(2), FORM.inputs // _RUN
    return split * RUNS // splits, (split + 1) * RUNS // splits


@gluon.jit
def _first_output(MEMBER: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    return (gl.program_id(1) * FORM.warpgroups + MEMBER) * FORM.own_outputs


@gluon.jit
def _rows(MEMBER: gl.constexpr, FORM: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """A warpgroup's rows of weights. Those beyond the layer's end repeat its last."""
    lanes = gl.arange(0, OWN_ROWS, LAYOUT)
    outputs = gl.minimum(_first_output(MEMBER, FORM) + lanes % FORM.own_outputs, FORM.outputs - 1)
    return outputs + lanes // FORM.own_outputs * FORM.outputs


@gluon.jit
def _scale_and_zero(layer: gl.tuple, groups: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    zero = gl.full_like(groups, 8) if layer[1] is None else gl.load(layer[1] + groups)
    return gl.load(layer[0] + groups), zero


@gluon.jit
def _join(
    sums: gl.tensor, partial: gl.tensor, counters: gl.tensor, tile: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Whether this split is its tile's last to end, and then the sum of all of them."""
    SIZE: gl.constexpr = sums.numel
    splits = gl.num_programs(2)
    rows = gl.arange(0, OWN_ROWS, gl.SliceLayout(1, sums.type.layout))[:, None]
    columns = gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
    # In squares of eight, each of which one warp holds, so that its accesses are contiguous.
    squares = rows // 8 * (sums.shape[1] // 8) + columns // 8
    places = partial + tile * splits * SIZE + squares * 64 + rows % 8 * 8 + columns % 8
    gl.store(places + gl.program_id(2) * SIZE, sums)
    last = arrives_last(counters + tile, splits)
    if last:
        sums = add_splits(places, splits, None, SIZE)
    return last, sums


@gluon.jit
def _store(
    sums: gl.tensor, out: gl.tensor, count: gl.tensor, output: gl.tensor, FORM: gl.constexpr
) -> None:
    HERE: gl.constexpr = FORM.own_outputs
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // HERE, HERE // 8], [4, 1], [1, 0])
    # Rounded first, as a library's product would be, which halves the shared memory needed.
    sums = sums.to(out.dtype.element_ty)
    if HERE == _HALF:
        PAIRS: gl.constexpr = gl.BlockedLayout([1, 8, 2], [8, 4, 1], [4, 1, 1], [1, 0, 2])
        pairs = gl.convert_layout(sums.reshape(2, HERE, FORM.tokens).permute(2, 1, 0), PAIRS)
        gate, up = gl.split(pairs.to(gl.float32))
        ACTIVATION: gl.constexpr = FORM.activation
        stored = gl.convert_layout(gate_by(gate, up, ACTIVATION), LAYOUT, assert_trivial=True)
    else:
        stored = gl.convert_layout(sums.permute(1, 0), LAYOUT)
    tokens = gl.arange(0, FORM.tokens, gl.SliceLayout(1, LAYOUT))[:, None]
    tokens += gl.program_id(0) * FORM.tokens
    outputs = output + gl.arange(0, HERE, gl.SliceLayout(0, LAYOUT))[None, :]
    places = out + tokens * FORM.outputs + outputs
    inside = (tokens < count) & (outputs < FORM.outputs)
    if FORM.add:
        # An atomic add, although nobody else adds there: unlike a load, it is not waited for.
        gl.atomic_add(places, stored, inside, sem="relaxed")
    else:
        gl.store(places, stored, inside)

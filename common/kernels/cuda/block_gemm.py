"""Many tokens times block-scaled FP8 weights on Hopper, for linear layers and for experts.

Each program stays on its SM and takes tile after tile. One warp copies groups of 128 inputs into a
ring in shared memory. Two warpgroups multiply 64 tokens each, and while one applies a group's
scales, the other has the tensor cores. Plain Triton cannot express that, so this is Gluon.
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

from common.kernels.cuda.pdl import arrives_last, await_previous, start_next
from common.kernels.cuda.pointwise import activate
from common.kernels.cuda.quantize import GROUP, to_fp8, unpack
from common.kernels.cuda.splits import add_splits
from common.kernels.interface import Activation, Linear, Quantized

TILE_TOKENS = gl.constexpr(128)
_OWN = gl.constexpr(64)
"""A warpgroup's tokens."""
_BAND = gl.constexpr(16)
"""Tiles of tokens that pass over all the weights together, and so stay in the L2 cache."""

_SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)
_FLAT = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_STORED = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
_STORED_FP8 = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))


class BlockTile(NamedTuple):
    blocks: int
    """Of 128 weight rows: one, or two, as a gated layer needs."""
    programs: int
    splits: int = 1
    """Programs that share a tile's inputs, where there are too few tiles to fill the GPU."""


class Sorted(NamedTuple):
    """The tokens are sorted by expert, and each expert's begin a tile."""

    experts: int
    tiles: Tensor
    """The number of tiles in use, and then each one's expert."""
    pairs: Tensor
    """By row, or -1 for padding. Unquantized outputs are stored in these rows."""


def block_gemm(
    x: Quantized,
    linear: Linear,
    out: Tensor | Quantized,
    add: bool,
    tile: BlockTile,
    counters: Tensor | None = None,
    activation: Activation = "silu",
    by_expert: Sorted | None = None,
) -> None:
    """With half as many outputs as the weight has rows, the first half gates the second.

    Splits need `counters`: zeros, two for each tile, which are zeros again afterwards.
    """
    experts, tiles, pairs = by_expert or (1, None, None)
    (values, scales, stride), rows = unpack(out), len(linear.weight) // experts
    outputs, own, group = values.shape[1], _OWN.value, GROUP.value
    work = triton.cdiv(len(x), TILE_TOKENS.value) * triton.cdiv(rows, tile.blocks * group)
    partial = None
    if tile.splits > 1:
        partial = values.new_empty(work * tile.splits, 2 * own, group, dtype=torch.float32)
    _block_gemm[(min(work * tile.splits, tile.programs),)](
        TensorDescriptor.from_tensor(x.values, [own, group], _SWIZZLED),
        TensorDescriptor.from_tensor(x.scales.view(-1), [own], _FLAT),
        TensorDescriptor.from_tensor(linear.weight, [group, group], _SWIZZLED),
        *(linear.scale, linear.bias, values, scales, tiles, pairs, partial, counters, tile.splits),
        *(len(x), x.scales.shape[1], stride, outputs, linear.groups, tile.blocks),
        *(rows != outputs, add, activation),
        num_warps=4,
        launch_pdl=True,
    )


@gluon.jit(do_not_specialize=["splits", "count"])
def _block_gemm(
    x: tma.tensor_descriptor,
    x_scales: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    scale: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    out_scales: gl.tensor,
    tiles: gl.tensor,
    pairs: gl.tensor,
    partial: gl.tensor,
    counters: gl.tensor,
    splits: gl.tensor,
    count: gl.tensor,
    x_stride: gl.tensor,
    out_stride: gl.tensor,
    OUTPUTS: gl.constexpr,
    GROUPS: gl.constexpr,
    BLOCKS: gl.constexpr,
    GATED: gl.constexpr,
    ADD: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    gl.static_assert(partial is None if BLOCKS == 2 else not GATED)
    start_next()
    STAGES: gl.constexpr = 4 if BLOCKS == 2 else 6
    values = gl.allocate_shared_memory(x.dtype, [2 * STAGES, _OWN, GROUP], x.layout)
    weights = gl.allocate_shared_memory(x.dtype, [BLOCKS * STAGES, GROUP, GROUP], weight.layout)
    scales = gl.allocate_shared_memory(gl.float32, [2 * STAGES, _OWN], x_scales.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    await_previous()

    down = gl.load(tiles) if tiles is not None else gl.cdiv(count, TILE_TOKENS)
    ring = values, scales, weights, full, free
    work = down, tiles, splits if partial is not None else 1, partial, counters
    result = bias, out, out_scales, out_stride, pairs, count
    gl.warp_specialize(
        [
            (_multiply, (ring, work, scale, result, 0, OUTPUTS, GROUPS, GATED, ADD, ACTIVATION)),
            (_multiply, (ring, work, scale, result, 1, OUTPUTS, GROUPS, GATED, ADD, ACTIVATION)),
            (_fetch, (ring, work, x, x_scales, x_stride, weight, OUTPUTS, GROUPS, GATED)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _fetch(
    ring: gl.tuple,
    work: gl.tuple,
    x: tma.tensor_descriptor,
    x_scales: tma.tensor_descriptor,
    x_stride: gl.tensor,
    weight: tma.tensor_descriptor,
    OUTPUTS: gl.constexpr,
    GROUPS: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    values, scales, weights, full, free = ring
    STAGES: gl.constexpr = full.shape[0]
    BLOCKS: gl.constexpr = weights.shape[0] // STAGES
    WIDTH: gl.constexpr = GROUP if GATED else BLOCKS * GROUP
    step = 0
    for item in range(gl.program_id(0), _items(work, OUTPUTS, WIDTH), gl.num_programs(0)):
        token, _output, row = _locate(item // work[2], work, OUTPUTS, WIDTH, GATED)
        begin, end = _span(item, work[2], GROUPS)
        for group in range(begin, end):
            stage = step % STAGES
            # A new barrier counts as having ended phase 1, so the first round does not wait.
            mbarrier.wait(free.index(stage), step // STAGES & 1 ^ 1)
            landed, at = full.index(stage), group * GROUP
            mbarrier.expect(landed, TILE_TOKENS * (GROUP + 4) + BLOCKS * GROUP * GROUP)
            for block in gl.static_range(BLOCKS):
                first = row + block * (OUTPUTS if GATED else GROUP)
                into = weights.index(stage * BLOCKS + block)
                tma.async_copy_global_to_shared(weight, [first, at], landed, into)
            for half in gl.static_range(2):
                own, slot = token + half * _OWN, stage * 2 + half
                tma.async_copy_global_to_shared(x, [own, at], landed, values.index(slot))
                place = group * x_stride + own
                tma.async_copy_global_to_shared(x_scales, [place], landed, scales.index(slot))
            step += 1


@gluon.jit
def _multiply(
    ring: gl.tuple,
    work: gl.tuple,
    scale: gl.tensor,
    result: gl.tuple,
    HALF: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GROUPS: gl.constexpr,
    GATED: gl.constexpr,
    ADD: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    values, scales, weights, full, free = ring
    STAGES: gl.constexpr = full.shape[0]
    BLOCKS: gl.constexpr = weights.shape[0] // STAGES
    WIDTH: gl.constexpr = GROUP if GATED else BLOCKS * GROUP
    step = 0
    for item in range(gl.program_id(0), _items(work, OUTPUTS, WIDTH), gl.num_programs(0)):
        token, output, row = _locate(item // work[2], work, OUTPUTS, WIDTH, GATED)
        begin, end = _span(item, work[2], GROUPS)
        # The second block's scales are the first's again if the layer ends before it.
        apart = OUTPUTS // GROUP if GATED else (output + GROUP < OUTPUTS).to(gl.int32)
        of_first = scale + row // GROUP * GROUPS
        of_second = of_first + apart * GROUPS
        coming_first, coming_second = gl.load(of_first + begin), gl.load(of_second + begin)
        first = gl.zeros([_OWN, GROUP], gl.float32, _SUMS)
        second, part = first, first
        for group in range(begin, end):
            stage, following = step % STAGES, gl.minimum(group + 1, GROUPS - 1)
            first_scale, second_scale = coming_first, coming_second
            coming_first = gl.load(of_first + following)
            coming_second = gl.load(of_second + following)
            mbarrier.wait(full.index(stage), step // STAGES & 1)
            own = values.index(stage * 2 + HALF)
            by_token = scales.index(stage * 2 + HALF).load(gl.SliceLayout(1, _SUMS))
            part = _product(own, weights.index(stage * BLOCKS), part)
            if BLOCKS == 2:
                first = _add_scaled(first, part, by_token * first_scale)
                part = _product(own, weights.index(stage * 2 + 1), part)
            gl.thread_barrier()  # One thread reports for all four warps.
            mbarrier.arrive(free.index(stage))
            if BLOCKS == 2:
                second = _add_scaled(second, part, by_token * second_scale)
            else:
                first = _add_scaled(first, part, by_token * first_scale)
            step += 1

        token, last = token + HALF * _OWN, True
        if work[3] is not None:
            last, first = _join(first, work, item, result[5] - token, HALF)
        if last:
            first = _with_bias(first, result[0], output, 0, OUTPUTS)
            if GATED:
                second = _with_bias(second, result[0], output, OUTPUTS, OUTPUTS)
                first = activate(first, ACTIVATION, result[2] is not None) * second
            _store(first, result, token, output, OUTPUTS, ADD)
            if BLOCKS == 2 and not GATED:
                second = _with_bias(second, result[0], output + GROUP, 0, OUTPUTS)
                _store(second, result, token, output + GROUP, OUTPUTS, ADD)


@gluon.jit
def _items(work: gl.tuple, OUTPUTS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """An item is one split of one tile."""
    return work[0] * gl.cdiv(OUTPUTS, WIDTH) * work[2]


@gluon.jit
def _span(item: gl.tensor, splits: gl.tensor, GROUPS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """An item's groups of inputs."""
    return item % splits * GROUPS // splits, (item % splits + 1) * GROUPS // splits


@gluon.jit
def _join(
    sums: gl.tensor, work: gl.tuple, item: gl.tensor, tokens: gl.tensor, HALF: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Whether this split is its tile's last to end, and then the sum of all of them."""
    SIZE: gl.constexpr = TILE_TOKENS * GROUP
    splits = work[2]
    rows = gl.arange(0, _OWN, gl.SliceLayout(1, _SUMS))[:, None]
    columns = gl.arange(0, GROUP, gl.SliceLayout(0, _SUMS))[None, :]
    # In squares of eight, each of which one warp holds, so that its accesses are contiguous.
    squares = (HALF * _OWN + rows) // 8 * (GROUP // 8) + columns // 8
    places, present = work[3] + squares * 64 + rows % 8 * 8 + columns % 8, rows < tokens
    gl.store(places + item * SIZE, sums, present)
    last = arrives_last(work[4] + item // splits * 2 + HALF, splits)
    if last:
        sums = add_splits(places + item // splits * splits * SIZE, splits, present, SIZE)
    return last, sums


@gluon.jit
def _locate(
    tile: gl.tensor, work: gl.tuple, OUTPUTS: gl.constexpr, WIDTH: gl.constexpr, GATED: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A tile's first token, first output and first row of weights."""
    IN_BAND: gl.constexpr = _BAND * ((OUTPUTS + WIDTH - 1) // WIDTH)
    top, within = tile // IN_BAND * _BAND, tile % IN_BAND
    height = gl.minimum(work[0] - top, _BAND)
    index, output = top + within % height, within // height * WIDTH
    row = output
    if work[1] is not None:
        row += gl.load(work[1] + 1 + index) * (2 * OUTPUTS if GATED else OUTPUTS)
    return index * TILE_TOKENS, output, row


@gluon.jit
def _product(
    values: gl.shared_memory_descriptor, weights: gl.shared_memory_descriptor, spare: gl.tensor
) -> gl.tensor:
    """The result takes the registers of `spare`."""
    coming = warpgroup_mma(values, weights.permute((1, 0)), spare, use_acc=False, is_async=True)
    return warpgroup_mma_wait(0, deps=[coming])


@gluon.jit
def _add_scaled(sums: gl.tensor, part: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """Marked as a side effect. Otherwise the compiler delays it, and spills `part` to memory."""
    operands = [part, scales[:, None], sums]
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def _with_bias(
    sums: gl.tensor, bias: gl.tensor, output: gl.tensor, SKIP: gl.constexpr, OUTPUTS: gl.constexpr
) -> gl.tensor:
    if bias is not None:
        outputs = output + gl.arange(0, GROUP, gl.SliceLayout(0, _SUMS))
        sums += gl.load(bias + SKIP + outputs, outputs < OUTPUTS).to(gl.float32)[None, :]
    return sums


@gluon.jit
def _store(
    sums: gl.tensor,
    result: gl.tuple,
    token: gl.tensor,
    output: gl.tensor,
    OUTPUTS: gl.constexpr,
    ADD: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = _STORED if result[2] is None else _STORED_FP8
    rows = token + gl.arange(0, _OWN, gl.SliceLayout(1, LAYOUT))
    outputs = gl.multiple_of(output, GROUP) + gl.arange(0, GROUP, gl.SliceLayout(0, LAYOUT))
    present = rows < result[5]
    if result[2] is not None:
        sums, scales = to_fp8(sums, 1)
        tokens = token + gl.arange(0, _OWN, gl.SliceLayout(1, _SUMS))
        gl.store(result[2] + output // GROUP * result[3] + tokens, scales)
    elif result[4] is not None:
        rows = gl.load(result[4] + rows)
        present = rows >= 0
    places = result[1] + rows[:, None].to(gl.int64) * OUTPUTS + outputs[None, :]
    inside = present[:, None] & (outputs < OUTPUTS)[None, :]
    stored = gl.convert_layout(sums.to(result[1].dtype.element_ty), LAYOUT)
    if ADD:
        # An atomic add, although nobody else adds there: unlike a load, it is not waited for.
        gl.atomic_add(places, stored, inside, sem="relaxed")
    else:
        gl.store(places, stored, inside)

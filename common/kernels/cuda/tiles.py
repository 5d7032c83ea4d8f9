"""Which kernel, and in which tiles, for each size of work.

The rules come from `scripts/sweep_*.py` and from timing whole steps, on an H100 and an H200. They
are fixed rather than tuned at start-up, so that workers start quickly and all round alike.
"""

import functools
from itertools import product

import torch
import triton

from common.kernels.cuda.block_gemm import BlockTile
from common.kernels.cuda.delta.decode import DeltaDecodeTile
from common.kernels.cuda.delta.prefill import DeltaPrefillTile
from common.kernels.cuda.gemm import GemmTile
from common.kernels.cuda.gemv import GemvTile, streams
from common.kernels.cuda.int4_gemm import OWN_ROWS, Int4Tile, in_int4_runs
from common.kernels.cuda.paged import PagedTile
from common.kernels.interface import KVCache, Linear
from common.kernels.packing import ROW_MULTIPLE
from common.kernels.scales import SCALE_GROUP

LinearTile = GemvTile | GemmTile | BlockTile | Int4Tile

GEMM_TOKENS = (16, 32, 64, 128)
"""The sizes that `gemm` is compiled for. With more tokens the libraries are faster."""
ROOMY = (
    torch.cuda.is_available()
    and torch.cuda.get_device_properties().shared_memory_per_multiprocessor > 200 << 10
)
"""Whether a program has the shared memory to keep twice as many loads in flight."""
HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


def linear_tile(
    tokens: int, linear: Linear, num_sms: int, gated: bool = False
) -> LinearTile | None:
    """None leaves the product to cuBLAS, or to sgl-kernel for FP8 weights with one scale a row."""
    rows, inputs = linear.weight.shape
    if linear.packing:
        return _packed_tile(tokens, linear, num_sms)
    if tokens == 1:
        return (_fp8_gemv_tile if linear.groups else _gemv_tile)(rows, inputs, num_sms)
    if linear.groups > 1:
        return _fp8_tile(tokens, linear, num_sms, gated)
    tiles = triton.cdiv(rows, 64)
    plenty = tiles > 2 * num_sms
    if tokens > 64:
        worthwhile = tokens <= 128 and plenty and linear.scale is None
        return GemmTile(128, 64, 64, 1, 4, 3, 256) if worthwhile else None
    size = next(size for size in GEMM_TOKENS if size >= tokens)
    if plenty:
        return GemmTile(size, 64, 128, 1, 4, *((4, 0) if size == 64 else (3, 256)))
    splits = 1
    while tiles * splits * 2 <= num_sms and inputs % (splits * 2 * 512) == 0:
        splits *= 2
    if size < 64 and ROOMY:
        return GemmTile(size, 64, 256, splits, 4, 3, 1024)
    return GemmTile(size, 64, 128, splits, 4, 4, 1024)


def ends_groups(tile: LinearTile) -> bool:
    """Whether a gated layer's tile has a whole group of outputs, which it can then quantize."""
    return isinstance(tile, BlockTile) or (
        isinstance(tile, GemmTile) and tile.rows == 2 * SCALE_GROUP
    )


def suits_block_gemm(linear: Linear) -> bool:
    return HOPPER and linear.block_rows == SCALE_GROUP


def _fp8_tile(tokens: int, linear: Linear, num_sms: int, gated: bool) -> GemmTile | BlockTile:
    """For weights with groups of scales."""
    rows, inputs = linear.weight.shape
    if suits_block_gemm(linear) and tokens > (32 if gated else 64):
        return _block_tile(tokens, linear, num_sms, gated)
    size = min(64, max(16, triton.next_power_of_2(tokens)))
    if gated and ROOMY and size < 64 and rows % (2 * SCALE_GROUP) == 0 and rows >= 128 * num_sms:
        return GemmTile(size, 2 * SCALE_GROUP, 128, 1, 8, 5, 512)
    tiles, splits = triton.cdiv(rows, 64) * triton.cdiv(tokens, size), 1
    most = num_sms if size == 64 else 3 * num_sms
    while tiles * splits * 2 <= most and inputs % (splits * 2 * 512) == 0:
        splits *= 2
    deep = size == 16 or (size == 64 and ROOMY and tiles * splits <= num_sms)
    return GemmTile(size, 64, 128, splits, 4, 7 if deep else 5, 512)


def _packed_tile(tokens: int, linear: Linear, num_sms: int) -> LinearTile | None:
    (rows, words), inputs = linear.weight.shape, linear.inputs
    if tokens == 1 and streams(linear):
        if rows <= 32 * num_sms and words >= 512:
            return GemvTile(16, 512, 8)
        return GemvTile(8, min(1024, triton.next_power_of_2(words)), 4)
    if tokens > 512:
        return None
    if HOPPER and tokens > 32 and in_int4_runs(linear):
        return _int4_tile(triton.cdiv(tokens, 64) * 64, rows, inputs // ROW_MULTIPLE, num_sms)
    size = min(128 if ROOMY else 64, max(16, triton.next_power_of_2(tokens)))
    height = 128 if size == 128 else 64
    tiles, splits = triton.cdiv(rows, height) * triton.cdiv(tokens, size), 1
    most = num_sms * (4 if size < 64 else 2 if size == 64 else 1)
    while tiles * splits * 2 <= most and inputs % (splits * 2 * 512) == 0:
        splits *= 2
    if size == 128:
        return GemmTile(size, height, 128, splits, 8, 3, 512)
    if size < 64 and inputs % 256 == 0:
        return GemmTile(size, height, 256, splits, 4, 3, 512)
    return GemmTile(size, height, 128, splits, 4, 4, 512)


@functools.cache
def _int4_tile(tokens: int, rows: int, runs: int, num_sms: int) -> Int4Tile:
    def cost(tile: Int4Tile) -> float:
        """In the time that a warpgroup takes for one token of a run. A program takes 2,000 of
        those to start and end, 100 more for each run, and 2.5 to join a token of a split."""
        across = triton.cdiv(rows, tile.warpgroups * OWN_ROWS.value)
        programs = triton.cdiv(tokens, tile.tokens) * across * tile.splits
        run = tile.warpgroups * tile.tokens
        join = 2.5 * run * tile.splits if tile.splits > 1 else 0
        own = 2000 + triton.cdiv(runs, tile.splits) * (run + 100) + join
        return float(triton.cdiv(programs, num_sms) * own)

    # Splits take counters, and `CudaKernels` has only so many.
    most = runs if tokens * rows <= 128 * 128 * num_sms else 1
    splits = [each for each in (1, 2, 3, 4, 6, 8) if each <= most]
    return min((Int4Tile(*each) for each in product((64, 128), (2, 3), splits)), key=cost)


def _block_tile(tokens: int, linear: Linear, num_sms: int, gated: bool) -> BlockTile:
    down, blocks = triton.cdiv(tokens, 128), triton.cdiv(len(linear.weight), SCALE_GROUP)
    narrow, wide = (triton.cdiv(down * triton.cdiv(blocks, n), num_sms) for n in (1, 2))
    # A tile of two blocks takes 1.8 times as long as a tile of one.
    if gated or 1.8 * wide < narrow:
        return BlockTile(2, num_sms)
    splits = min(4, num_sms // (down * blocks)) if linear.groups >= 32 else 1
    return BlockTile(1, num_sms, max(1, splits))


def _gemv_tile(rows: int, inputs: int, num_sms: int) -> GemvTile:
    if inputs > 8192:
        return GemvTile(4, 4096, 8)
    width = min(2048, triton.next_power_of_2(inputs))
    # Four programs of eight rows fit an SM, and a second wave should not be half empty.
    waves = rows / (32 * num_sms)
    if waves >= 2 and inputs % 4096 == 0:
        return GemvTile(4, 4096, 8)
    return GemvTile(4, width, 4) if 1 < waves < 2 or width < 2048 else GemvTile(8, width, 8)


def _fp8_gemv_tile(rows: int, inputs: int, num_sms: int) -> GemvTile:
    """A small layer should be one wave of programs, so its tiles shrink as it grows."""
    waves, most = rows / (32 * num_sms), triton.next_power_of_2(inputs)
    if waves <= 0.5 and most >= 4096:
        return GemvTile(8, 4096, 8)
    if waves <= 1.5:
        return GemvTile(8, min(2048 if waves <= 1 else 1024, most), 4)
    return GemvTile(8, most, 4) if most <= 2048 else GemvTile(4, 4096 if most == 4096 else 2048, 4)


def decode_tile(cache: KVCache, tokens: int) -> PagedTile:
    """Five stages hide memory's latency where an SM has few programs, as when long spans end.

    Three would be up to an eighth faster on equally long rows, and as much slower on unequal ones.
    """
    queries = max(16, triton.next_power_of_2(cache.group))
    if cache.head_dim > 256:
        return PagedTile(queries, 32 if ROOMY else 16, 4, 3)
    if cache.head_dim > 128:
        return PagedTile(queries, 64 if ROOMY else 32, 4, 3)
    if cache.head_dim < 128 and tokens == 1:
        return PagedTile(queries, 64, 4, 5)
    return PagedTile(queries, 64, 2, 5 if tokens > 1 and ROOMY else 3)


def chunk_tile(cache: KVCache) -> PagedTile:
    least = triton.next_power_of_2(cache.group)
    if cache.head_dim > 256:
        return PagedTile(max(32, least), 32 if ROOMY else 16, 8, 3)
    if cache.head_dim > 128:
        return (
            PagedTile(max(128, least), 64, 8, 3) if ROOMY else PagedTile(max(64, least), 32, 4, 3)
        )
    return PagedTile(max(64, least), 64, 4, 5 if ROOMY else 3)


def item_tokens(cache: KVCache) -> int:
    """The most tokens in an item of a chunk."""
    return chunk_tile(cache).queries // cache.group


def spare_items(kv_heads: int, tokens: int, num_sms: int) -> int:
    """How many more items than rows a decode step may be split into. An SM holds three programs."""
    return max(1, (2 if tokens == 1 else 3) * num_sms // kv_heads)


DELTA_DECODE_TILE = DeltaDecodeTile(32, 4)
DELTA_PREFILL_TILE = DeltaPrefillTile(16, 64, 4, 3 if ROOMY else 1)

"""Which kernel, and in which tiles, for each size of work.

The rules come from `scripts/sweep_kernels.py` on an H100. They are fixed rather than tuned at
start-up, so that a worker starts quickly and all workers round alike.
"""

import triton

from common.kernels.cuda.gemm import GemmTile
from common.kernels.cuda.gemv import GemvTile
from common.kernels.cuda.paged import PagedTile
from common.kernels.interface import Linear

GEMM_TOKENS = (16, 32, 64)
"""The sizes that `gemm` is compiled for. With more tokens the libraries are faster."""


def linear_tile(tokens: int, linear: Linear, processors: int) -> GemvTile | GemmTile | None:
    """None leaves the product to cuBLAS, or to sgl-kernel for FP8 weights."""
    rows, inputs = linear.weight.shape
    if linear.scale is not None and linear.scale.shape[1] > 1:
        if tokens > GEMM_TOKENS[-1]:
            return GemmTile(128, 128, 128, 1, 8, 3, 0)
    elif tokens == 1:
        return GemvTile(4, min(2048, triton.next_power_of_2(inputs)), 4)
    elif tokens > GEMM_TOKENS[-1]:
        return None
    splits = 1
    while rows // 64 * splits < processors and inputs % (splits * 2 * 512) == 0:
        splits *= 2
    size = next(size for size in GEMM_TOKENS if size >= tokens)
    return GemmTile(size, 64, 128, splits, 4, 4, 512)


def decode_tile(group: int) -> PagedTile:
    return PagedTile(max(16, triton.next_power_of_2(group)), 64, 4, 3)


def chunk_tile(group: int) -> PagedTile:
    return PagedTile(max(64, triton.next_power_of_2(group)), 64, 4, 3)


def spare_items(kv_heads: int, processors: int) -> int:
    """How many more items than rows a decode step may be split into."""
    return max(1, 2 * processors // kv_heads)

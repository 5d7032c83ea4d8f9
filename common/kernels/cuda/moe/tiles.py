"""Which kernels, and in which tiles, for a layer of experts. See `scripts/sweep_quantized.py`."""

import triton

from common.kernels.cuda.block_gemm import BlockTile
from common.kernels.cuda.gemm import GemmTile
from common.kernels.cuda.gemv import GemvTile, streams
from common.kernels.cuda.moe.gemm import ExpertTile
from common.kernels.cuda.tiles import ROOMY, suits_block_gemm
from common.kernels.interface import Experts, Linear
from common.kernels.scales import SCALE_GROUP

ExpertTiles = (
    tuple[GemvTile, GemvTile] | tuple[ExpertTile, ExpertTile] | tuple[BlockTile, BlockTile]
)


ROUTER_TILE = GemmTile(64, 64, 128, 1, 4, 3, 0)
"""For many tokens. The router's weights are few, so small tiles spread them over the GPU."""


def expert_tiles(
    tokens: int, choices: int, spread: int, experts: Experts, num_sms: int, quantized: bool = False
) -> ExpertTiles:
    """For the first and the second layer. Their kind says how tokens get to their experts."""
    up, down, load = experts.gate_up, experts.down, tokens * choices / spread
    # Tokens that so seldom share an expert are not worth grouping.
    few = tokens == 1 or (tokens <= 4 and load <= 1 / 4)
    if few and streams(up) and streams(down) and not quantized:
        if up.packing:
            return _packed_stream_tiles(up, down)
        if up.groups:
            return _fp8_stream_tiles(up, choices)
        return _stream_tile(up, 2), _stream_tile(down, choices)
    plain = up.bias is None and experts.activation != "clamped_swiglu" and not experts.weighs_input
    if load > 20 and plain and suits_block_gemm(up) and suits_block_gemm(down):
        return BlockTile(2, num_sms), BlockTile(2, num_sms)
    if up.groups > 1 and down.groups > 1:
        pairs = 16 if load <= 10 else 32 if load <= 20 else 64
        second = ExpertTile(pairs, 128, 128, 4, 3)
        # So tall a tile ends with a whole group of outputs, and quantizes it.
        first = ExpertTile(pairs, 2 * SCALE_GROUP, 128, 4 if pairs == 16 else 8, 3)
        return first if ROOMY else second, second
    return _grouped_tile(load, up), _grouped_tile(load, down)


def _stream_tile(linear: Linear, least_rows: int) -> GemvTile:
    """As wide as divides the rows, and 32 weights a thread."""
    inputs = linear.weight.shape[1]
    width = min(max(256, inputs & -inputs), 2048, 8192 // triton.next_power_of_2(least_rows))
    if least_rows > 8 and inputs <= 1024:
        # With a shared expert, nearly half of a tile's rows are padding.
        return GemvTile(64, 256, 8)
    return GemvTile(min(32, 8192 // width), width, 8)


def _fp8_stream_tiles(up: Linear, choices: int) -> tuple[GemvTile, GemvTile]:
    first = GemvTile(8, 1024, 4) if up.weight.shape[1] % 2048 else GemvTile(4, 2048, 4)
    return first, GemvTile(64, 256, 4 if choices > 8 else 8)


def _packed_stream_tiles(up: Linear, down: Linear) -> tuple[GemvTile, GemvTile]:
    first = GemvTile(16, 256, 4) if up.weight.shape[1] % 512 else GemvTile(8, 512, 2)
    return first, GemvTile(16, 256, 4) if down.weight.shape[1] > 256 else GemvTile(64, 64, 4)


def _grouped_tile(load: float, linear: Linear) -> ExpertTile:
    """One tile should hold all of an expert's pairs, for as long as its weights are the work."""
    inputs = linear.weight.shape[1]
    if load <= 20:
        return ExpertTile(16 if load <= 6 else 32, 64, 128, 4, 4 if linear.packing else 3)
    if linear.packing and load > 80 and ROOMY:
        # The more pairs share a weight, the less its unpacking counts.
        if load > 200 and linear.packing.bits == 4:
            return ExpertTile(256, 128, 128, 8, 3, halves=True)
        return ExpertTile(128, 128, 128, 8, 3)
    if linear.groups > 1 or linear.packing:
        return ExpertTile(64, 128, 128, 4, 3)
    if load <= 48:
        return ExpertTile(64, 128, 64, 4, 4)
    if inputs > 2048 and ROOMY:
        return ExpertTile(128, 256, 64, 8, 4)
    # Two of these fit an SM, and one multiplies while the other begins or ends.
    return ExpertTile(128, 128, 64, 8 if inputs > 1024 else 4, 3)

"""Which kernels, and in which tiles, for a layer of experts. See `scripts/sweep_experts.py`."""

import triton
from torch import Tensor

from common.kernels.cuda.expert_gemm import ExpertTile
from common.kernels.cuda.expert_gemv import scale_groups
from common.kernels.cuda.gemm import GemmTile
from common.kernels.cuda.gemv import GemvTile
from common.kernels.cuda.tiles import ROOMY


def router_tile(tokens: int, hidden: int) -> GemvTile | GemmTile:
    """The router's weights are few, so small tiles spread them over the GPU."""
    if tokens == 1:
        return GemvTile(2, min(2048, triton.next_power_of_2(hidden)), 4)
    if tokens <= 256:
        return GemmTile(16, 64, 128, 4 if hidden % 512 == 0 else 1, 4, 4, 1024)
    return GemmTile(64, 64, 128, 1, 4, 3, 0)


def streams(tokens: int, chosen: int, experts: int) -> bool:
    """Whether tokens so seldom share an expert that grouping them would not pay."""
    return tokens == 1 or (tokens <= 4 and tokens * chosen * 4 <= experts)


def stream_tile(inputs: int, least_rows: int) -> GemvTile:
    """As wide as divides the rows, and 32 weights a thread."""
    width = min(max(256, inputs & -inputs), 2048, 8192 // triton.next_power_of_2(least_rows))
    return GemvTile(min(32, 8192 // width), width, 8)


def expert_tile(
    tokens: int, chosen: int, experts: int, inputs: int, scale: Tensor | None
) -> ExpertTile:
    """One tile should hold all of an expert's pairs, for as long as its weights are the work."""
    load = tokens * chosen / experts
    if load <= 20:
        return ExpertTile(16 if load <= 6 else 32, 64, 128, 4, 3)
    if scale_groups(scale) > 1:
        # Scaling each group's product takes a second set of sums.
        return ExpertTile(64, 128, 128, 8, 3)
    if load <= 48:
        return ExpertTile(64, 128, 64, 4, 4)
    if inputs > 2048 and ROOMY:
        return ExpertTile(128, 256, 64, 8, 4)
    # Two of these fit a processor, and one multiplies while the other begins or ends.
    return ExpertTile(128, 128, 64, 8 if inputs > 1024 else 4, 3)


def warm_up_tokens(chosen: int, experts: int, most: int) -> list[int]:
    """After steps of so many tokens, no step of up to `most` compiles a kernel for experts."""

    def kernels(tokens: int) -> object:
        load = tokens, chosen, experts
        return router_tile(tokens, 512), streams(*load), expert_tile(*load, 512, None)

    return sorted({kernels(tokens): tokens for tokens in range(most, 0, -1)}.values())

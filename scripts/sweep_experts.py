"""Times one layer of Qwen3-30B-A3B's experts in several tiles, beside the floor.

    python scripts/sweep_experts.py [TOKENS ...]

The rules in common/kernels/cuda/moe/tiles.py come from its output, in which a star marks their
choice. Each figure is microseconds, from a CUDA graph over layers that the L2 cache cannot hold.
"""

import multiprocessing
import os
import sys
from functools import cache, partial

import torch
from sweep_kernels import microseconds, noise
from triton.runtime.errors import OutOfResources

from common.kernels.cuda.gemv import GemvTile
from common.kernels.cuda.linear import CudaKernels
from common.kernels.cuda.moe.experts import new_counts
from common.kernels.cuda.moe.gating import ExpertTokens, choose
from common.kernels.cuda.moe.gemm import ExpertTile, add_shares, grouped_gemm
from common.kernels.cuda.moe.gemv import stream_down, stream_up
from common.kernels.cuda.moe.tiles import expert_tiles
from common.kernels.interface import Experts, Gating, Linear

HIDDEN, INNER, EXPERTS, TOP_K, LAYERS = 2048, 768, 128, 8, 6
BYTES_A_SECOND, OPERATIONS_A_SECOND = 3163e9, 728e12
"""An H100's, as `sweep_kernels.py ceilings` measures them."""
STREAMED = {
    "up": [(4, 2048, 4), (8, 2048, 8), (8, 1024, 4), (16, 1024, 8), (16, 512, 4)],
    "down": [(16, 256, 4), (16, 256, 8), (32, 256, 4), (64, 256, 8), (8, 1024, 4)],
}
FEW = [(16, 64, 128, 4, 3), (16, 64, 128, 4, 4), (16, 64, 256, 4, 3), (16, 128, 64, 4, 4)]
GROUPED = {
    8: FEW,
    64: [*FEW, (32, 64, 128, 4, 3)],
    256: [FEW[0], (32, 64, 128, 4, 4), (32, 128, 64, 4, 4), (32, 128, 128, 8, 3)],
    1024: [(64, 64, 128, 4, 3), (64, 128, 64, 4, 3), (64, 128, 64, 8, 4), (32, 128, 64, 4, 4)],
    sys.maxsize: [
        *((128, 256, 64, 8, 4), (128, 256, 64, 8, 3), (256, 128, 64, 8, 4)),
        *((128, 128, 64, 8, 3), (128, 128, 64, 4, 3), (128, 128, 32, 4, 5)),
    ],
}
"""By the most tokens."""


def candidates(tokens: int, part: str) -> list:
    """The rules' choice comes first."""
    ruled = expert_tiles(tokens, *random_weights(0), 132)[part == "down"]
    streamed = [GemvTile(*tile) for tile in STREAMED[part]]
    grouped = [*map(ExpertTile._make, next(t for most, t in GROUPED.items() if tokens <= most))]
    others = streamed + grouped[:1] if isinstance(ruled, GemvTile) else grouped
    return [*dict.fromkeys([ruled, *others])]


@cache
def random_weights(layer: int) -> tuple[Gating, Experts]:
    gate_up, down = noise(EXPERTS * 2 * INNER, HIDDEN), noise(EXPERTS * HIDDEN, INNER)
    experts = Experts(EXPERTS, Linear(gate_up.mul_(0.02)), Linear(down.mul_(0.02)))
    return Gating(noise(EXPERTS, HIDDEN) * 0.02, TOP_K), experts


class Layer:
    """With its tokens already routed, so that each kernel can run by itself."""

    def __init__(self, tokens: int, gating: Gating, experts: Experts) -> None:
        self.gating, self.experts = gating, experts
        self.kernels = CudaKernels(torch.device("cuda"), 132)
        self.x, self.residual = noise(tokens, HIDDEN), noise(tokens, HIDDEN)
        self.inner, self.outputs = noise(tokens * TOP_K, INNER), noise(tokens * TOP_K, HIDDEN)
        counts = new_counts(self.x.device)
        self.members = ExpertTokens(counts, counts.new_empty(EXPERTS, tokens))
        self.choices = choose(self.router(), gating, experts, self.members)
        self.unused = self.members._replace(counts=new_counts(self.x.device))

    def router(self) -> torch.Tensor:
        return self.kernels.router_logits(self.x, self.gating)

    def up(self, tile: GemvTile | ExpertTile) -> None:
        if isinstance(tile, GemvTile):
            stream_up(self.x, self.choices, self.experts.gate_up, self.inner, tile)
        else:
            grouped_gemm(self.x, self.members, self.experts.gate_up, self.inner, tile)

    def down(self, tile: GemvTile | ExpertTile) -> None:
        if isinstance(tile, GemvTile):
            stream_down(self.inner, self.choices, self.experts.down, self.residual, tile)
        else:
            grouped_gemm(self.inner, self.members, self.experts.down, self.outputs, tile)

    def sum(self) -> None:
        add_shares(self.outputs, self.choices, self.unused, self.residual)

    def whole(self) -> None:
        self.kernels.experts_add(self.x, self.gating, self.experts, self.residual)

    def floor(self) -> float:
        each = 3 * HIDDEN * INNER
        reading = 2 * each * len(self.choices.experts.unique()) / BYTES_A_SECOND
        return 1e6 * max(reading, 2 * each * len(self.inner) / OPERATIONS_A_SECOND)


def compile_tile(job: tuple) -> None:
    tokens, part, tile = job
    try:
        getattr(Layer(min(tokens, 512), *random_weights(0)), part)(*tile)
    except OutOfResources:
        return


def sweep(tokens: int) -> None:
    layers = [Layer(tokens, *random_weights(layer)) for layer in range(LAYERS)]

    def timed(part: str, *tile: object) -> float:
        return microseconds([partial(getattr(layer, part), *tile) for layer in layers])

    whole, floor = timed("whole"), sum(layer.floor() for layer in layers) / LAYERS
    shares, lines = {"router": timed("router")}, []
    for part in "up", "down":
        times = {tile: timed(part, tile) for tile in candidates(tokens, part)}
        ruled = next(iter(times))
        shares[part] = times[ruled]
        cells = (f"{'*' * (t == ruled)}{','.join(map(str, t))} {times[t]:.1f}" for t in times)
        lines.append(f"  {part:4} " + " | ".join(cells))
    if isinstance(ruled, ExpertTile):
        shares["sum"] = timed("sum")
    shares["choice and gaps"] = whole - sum(shares.values())
    parts = ", ".join(f"{name} {time:.1f}" for name, time in shares.items())
    print(f"x{tokens}: {whole:.1f}, floor {floor:.1f} ({parts})", *lines, sep="\n", flush=True)


if __name__ == "__main__":
    sizes = [*map(int, sys.argv[1:])] or [1, 8, 32, 128, 512, 8192]
    tiles = {(part, t): n for n in sizes for part in ("up", "down") for t in candidates(n, part)}
    jobs = [(n, "whole", ()) for n in sizes] + [(n, part, (t,)) for (part, t), n in tiles.items()]
    with multiprocessing.get_context("spawn").Pool(min(12, len(os.sched_getaffinity(0)))) as pool:
        pool.map(compile_tile, jobs, chunksize=1)
    torch.cuda.set_stream(torch.cuda.Stream())
    for size in sizes:
        sweep(size)

"""Times the kernels for quantized weights in many tiles, on Qwen3, DeepSeek-V3 and gpt-oss.

    python scripts/sweep_quantized.py [LAYER:TOKENS,TOKENS ...]

A layer's name after `int4-` is the same layer in INT4, in groups of 128.

The rules in common/kernels/cuda/tiles.py and moe/tiles.py come from its output, in which a star
marks their choice. Each figure is microseconds for a layer with its norm and its rounding to FP8,
from a CUDA graph over layers that the L2 cache cannot hold.
"""

import multiprocessing
import os
import sys
from functools import cache, partial
from itertools import product

import torch
import triton
from sweep_kernels import microseconds, noise
from triton.runtime.errors import OutOfResources

from common.kernels.cuda.block_gemm import BlockTile
from common.kernels.cuda.gemm import GemmTile
from common.kernels.cuda.gemv import GemvTile
from common.kernels.cuda.int4_gemm import Int4Tile
from common.kernels.cuda.linear import CudaKernels, library_product
from common.kernels.cuda.moe.gemm import ExpertTile
from common.kernels.cuda.moe.tiles import expert_tiles
from common.kernels.cuda.quantize import new_activations, quantize
from common.kernels.cuda.tiles import ends_groups, linear_tile
from common.kernels.interface import FP8, Experts, Gating, Linear, Norm
from common.kernels.packing import Packing

SMS = 132
LINEARS = {
    "qkv": (6144, 4096),
    "o": (4096, 4096),
    "gate_up": (24576, 4096),
    "down": (4096, 12288),
    "moe-qkv": (5120, 2048),
    "moe-o": (2048, 4096),
    "v3-q_a": (1536, 7168),
    "v3-q_b": (24576, 1536),
    "v3-o": (7168, 16384),
    "v3-gate_up": (36864, 7168),
    "v3-down": (7168, 18432),
}
EXPERTS = {"moe-experts": (2048, 768, 128, 0, 8), "v3-experts": (7168, 2048, 32, 1, 8)}
"""The hidden and the inner size, the routed and the shared experts, and how many are chosen."""

for table in LINEARS, EXPERTS:
    table.update({f"int4-{name}": shape for name, shape in table.items()})
EXPERTS["mxfp4-oss-experts"] = 2880, 2880, 32, 0, 4


def random_linear(name: str, rows: int, inputs: int) -> Linear:
    if "4-" in name:
        codes, group = ("int4", 128) if "int4" in name else ("e2m1", 32)
        size = rows, triton.cdiv(inputs, 128) * 32
        words = torch.randint(-30000, 30000, size, dtype=torch.int16, device="cuda")
        scale = noise(rows, inputs // group) * inputs**-0.5 / 8
        return Linear(words, packing=Packing(codes, inputs, group, scale))
    weight = noise(1024, inputs).to(FP8).view(torch.uint8).repeat(-(-rows // 1024), 1)[:rows]
    scale = torch.full((rows // 128, inputs // 128), inputs**-0.5, device="cuda")
    return Linear(weight.view(FP8), None, scale)


def random_layer(name: str) -> Linear | tuple[Gating, Experts]:
    linear = partial(random_linear, name)
    if name in LINEARS:
        return linear(*LINEARS[name])
    hidden, inner, routed, shared, top_k = EXPERTS[name]
    count, gating = routed + shared, Gating(noise(routed, hidden) * 0.02, top_k, shared=shared)
    stacks = linear(count * 2 * inner, hidden), linear(count * hidden, inner)
    return gating, Experts(count, *stacks)


def gemv_tiles(inputs: int, least_rows: int) -> list[GemvTile]:
    shapes = product((2, 4, 8, 16, 32, 64), (256, 1024, 2048, 4096, 8192), (4, 8))
    return [
        GemvTile(rows, width, warps)
        for rows, width, warps in shapes
        if rows >= least_rows and 64 <= rows * width // warps // 32 <= 128
        if inputs / 9 <= width <= triton.next_power_of_2(inputs)
    ]


def int4_gemv_tiles(inputs: int, least_rows: int) -> list[GemvTile]:
    shapes = product((4, 8, 16, 32, 64), (64, 256, 512, 1024), (2, 4, 8))
    return [
        GemvTile(rows, width, warps)
        for rows, width, warps in shapes
        if rows >= least_rows and 32 <= rows * width // warps // 32 <= 64
        if inputs / 25 <= width <= triton.next_power_of_2(inputs // 4)
    ]


def int4_candidates(name: str, tokens: int) -> list:
    """None unpacks the weights for cuBLAS."""
    rows, inputs = LINEARS[name]
    if tokens == 1:
        return [*int4_gemv_tiles(inputs, 2), *int4_candidates(name, 16)]
    shapes = [(64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 4, 4), (128, 128, 8, 3)]
    size = min(tokens, 128)
    tiles = [None] * (tokens >= 128) + [
        GemmTile(size, height, width, splits, warps, stages, 512)
        for (height, width, warps, stages), splits in product(shapes, (1, 2, 4, 8))
        if (programs := rows // height * splits * tokens // size) > 90
        if splits == 1 or programs < (800 if tokens < 64 else 270)
    ]
    return tiles + [
        Int4Tile(each, warpgroups, splits)
        for each, warpgroups, splits in product((64, 128), (2, 3), (1, 2, 3, 4, 6, 8))
        if each <= tokens and (splits == 1 or tokens * rows <= 128 * 128 * SMS)
    ]


def linear_candidates(name: str, tokens: int) -> list:
    if "int4" in name:
        return int4_candidates(name, tokens)
    (rows, inputs), gated = LINEARS[name], name.endswith("gate_up")
    if tokens == 1:
        return gemv_tiles(inputs, 2)
    blocks = [BlockTile(count, SMS) for count in ((2,) if gated else (1, 2))]
    most = 0 if gated else SMS // (rows // 128 * triton.cdiv(tokens, 128))
    blocks += [BlockTile(1, SMS, splits) for splits in range(2, most + 1)]
    if tokens > 256:
        return blocks
    size = min(tokens, 64)
    shapes = [(64, 4, 4), (64, 4, 7), (128, 8, 4), *[(256, 8, 3), (256, 8, 5)] * gated]
    return blocks + [
        GemmTile(size, height, 128, splits, warps, stages, 512)
        for (height, warps, stages), splits in product(shapes, (1, 2, 4, 8))
        if 90 < rows // height * splits * tokens // size < (800 if splits == 1 else 400)
        if inputs % (splits * 128) == 0
    ]


def expert_candidates(name: str, tokens: int, up: tuple, down: tuple) -> list:
    """One of the rules' two tiles is varied at a time."""
    hidden, inner, routed, shared, top_k = EXPERTS[name]
    if isinstance(up, GemvTile):
        streamed = int4_gemv_tiles if "4-" in name else gemv_tiles
        return [(each, down) for each in streamed(hidden, 2)] + [
            (up, each) for each in streamed(inner, top_k * (1 + shared))
        ]
    load, blocks = tokens * top_k / routed, (BlockTile(2, SMS), BlockTile(2, SMS))
    if load > 128 and "4-" in name:
        shapes = (128, 128, 8, 3), (128, 256, 8, 3), (256, 128, 8, 3), (256, 128, 8, 3, True)
        return [(ExpertTile(pairs, rows, 128, *rest),) * 2 for pairs, rows, *rest in shapes]
    if load > 128:
        return [(up, BlockTile(1, SMS))]
    pairs = min(64, max(16, triton.next_power_of_2(int(2 * load))))
    shapes = (64, 4, 3), (64, 4, 5), (128, 4, 3), (128, 8, 4), (256, 8, 3)
    tiles = [ExpertTile(pairs, rows, 128, warps, stages) for rows, warps, stages in shapes]
    if "4-" in name:
        shapes = product((pairs, 16), ((64, 128, 4, 4), (64, 128, 4, 5), (128, 128, 8, 4)))
        return [(ExpertTile(size, *shape),) * 2 for size, shape in shapes]
    return [blocks, *((up, each) for each in tiles), *((each, down) for each in tiles)]


def candidates(name: str, tokens: int, layer: object) -> list:
    """The rules' choice comes first."""
    if name in LINEARS:
        ruled = linear_tile(tokens, layer, SMS, name.endswith("gate_up"))
        return [*dict.fromkeys([ruled, *linear_candidates(name, tokens)])]
    gating, experts = layer
    ruled = expert_tiles(tokens, gating.top_k + gating.shared, experts.count, experts, SMS)
    return [*dict.fromkeys([ruled, *expert_candidates(name, tokens, *ruled)])]


def calls(name: str, tokens: int, tile: tuple, layers: list) -> list:
    kernels = CudaKernels(torch.device("cuda"), SMS)
    if name in EXPERTS:
        x, residual = (noise(tokens, EXPERTS[name][0]) for _ in range(2))
        norm = Norm(noise(x.shape[1]), 1e-6)

        def add(gating: Gating, experts: Experts) -> None:
            routed = kernels.norm_route(x, norm, gating, experts)
            kernels.experts_add(*routed, experts, residual, tile)

        return [partial(add, *layer) for layer in layers]
    (rows, inputs), gated = LINEARS[name], name.endswith("gate_up")
    x, norm = noise(tokens, inputs), Norm(noise(inputs), 1e-6)
    fp8 = tokens > 1 and "int4" not in name
    out = new_activations(x, tokens, rows // (1 + gated), fp8 and gated and ends_groups(tile))
    if name.endswith(("o", "down")):
        x, norm = quantize(x) if name.endswith("down") and fp8 else x, None

    def call(linear: Linear) -> None:
        if not tile:
            library_product(x, linear)
            return
        kernels.fused(x, norm, linear, out, tile)
        if gated and fp8:
            quantize(out)

    return [partial(call, linear) for linear in layers]


one_layer = cache(random_layer)


def compile_tile(name: str, tokens: int, tile: tuple) -> None:
    try:
        calls(name, tokens, tile, [one_layer(name)])[0]()
    except OutOfResources:
        return


def spelled(tile: tuple | None) -> str:
    if not tile:
        return "cuBLAS"
    return ",".join(map(str, tile)) if isinstance(tile[0], int) else "/".join(map(spelled, tile))


def sweep(name: str, sizes: list[int]) -> None:
    layers = [random_layer(name) for _ in range(4 if name in EXPERTS else 12)]
    for tokens in sizes:
        tiles = candidates(name, tokens, layers[0])
        some = layers if tokens <= 1024 else layers[:4]
        times = {tile: microseconds(calls(name, tokens, tile, some)) for tile in tiles}
        best = sorted(times, key=times.get)
        cells = (f"{'*' * (tile == tiles[0])}{spelled(tile)} {times[tile]:.1f}" for tile in best)
        print(f"{name} x{tokens}:", " | ".join(cells), flush=True)


if __name__ == "__main__":
    wanted = sys.argv[1:] or [f"{name}:1,16,128,512,8192" for name in (*LINEARS, *EXPERTS)]
    work = {
        name: [*map(int, sizes.split(","))] for name, sizes in (each.split(":") for each in wanted)
    }
    jobs = [
        (name, tokens, tile)
        for name, sizes in work.items()
        for tokens in sizes
        for tile in candidates(name, tokens, one_layer(name))
    ]
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0)) - 1) as pool:
        pool.starmap(compile_tile, jobs, chunksize=2)
    torch.cuda.set_stream(torch.cuda.Stream())
    for name, sizes in work.items():
        sweep(name, sizes)

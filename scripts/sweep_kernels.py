"""Times the GPU kernels in many tiles on Qwen3-8B's shapes, beside the libraries and the ceilings.

    python scripts/sweep_kernels.py [ceilings] [linear] [fp8] [attention] [chunks] [pointwise]

The rules in common/kernels/cuda/tiles.py come from its output. Each figure is microseconds for
one call, from a CUDA graph of calls on different memory, so that the L2 cache does not help.
"""

import multiprocessing
import os
import sys
from functools import partial
from itertools import product

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from common.kernels.cuda.gemm import GemmTile
from common.kernels.cuda.gemv import GemvTile
from common.kernels.cuda.items import chunk_items, decode_items, spare_chunk_items
from common.kernels.cuda.linear import CudaKernels, library_product
from common.kernels.cuda.paged import PagedTile, attend
from common.kernels.cuda.pointwise import gate, rms_norm
from common.kernels.interface import FP8, FULL, KVCache, Linear, Norm

LAYERS = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (24576, 4096), "down": (4096, 12288)}
COPIES = 12
PAGED_TILES = [PagedTile(16, *rest) for rest in product((32, 64), (2, 4), (3, 5, 7))]
DECODE_ROWS = [{256: 1}, {8192: 1}, {1150: 16}, {1150: 64}, {640: 128}]
DECODE_ROWS += [{600: 14, 4200: 5, 16500: 1}, {600: 63, 16500: 1}]
"""How many rows have each length."""


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def microseconds(calls: list) -> float:
    graph, times = torch.cuda.CUDAGraph(), []
    try:
        calls[0]()
    except OutOfResources:
        return float("inf")
    graph.capture_begin()
    for call in calls * 2:
        call()
    graph.capture_end()
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 500 / len(calls))
    return float(np.median(times))


def report(title: str, times: dict, baseline: str) -> None:
    best = sorted(times, key=times.__getitem__)
    print(title, baseline, *(f"| {','.join(map(str, t))} {times[t]:.1f}" for t in best[:5]))
    print(title, {tuple(t): round(times[t], 1) for t in best}, file=sys.stderr)


def candidates(name: str, tokens: int, fp8: bool) -> list:
    if tokens == 1:
        shapes = (2, 4096, 4), (2, 2048, 4), (4, 1024, 4), (4, 2048, 4), (4, 4096, 4), (4, 4096, 8)
        shapes += (8, 512, 4), (8, 1024, 4), (8, 2048, 4), (8, 2048, 8), (8, 4096, 8), (16, 1024, 8)
        return [GemvTile(*shape) for shape in shapes]
    shapes = [(64, 128, 4, 4), (64, 64, 4, 6), (128, 64, 4, 4), (128, 128, 8, 3)]
    shapes += [(64, 256, 4, 3), (32, 256, 4, 4)] if tokens <= 32 else [(256, 64, 8, 4)]
    most = {"qkv": (1, 2, 4), "gate_up": (1, 2)}.get(name, (1, 2, 4))
    return [
        GemmTile(tokens, rows, width, splits, warps, stages, ahead)
        for (rows, width, warps, stages), splits in product(shapes, most)
        for ahead in ((512,) if fp8 else (0, 1024))
        if 90 < LAYERS[name][0] // rows * splits < 800
    ]


def linear_calls(name: str, tokens: int, fp8: bool, tile: object, linears: list) -> list:
    rows, inputs = LAYERS[name]
    x, kernels = noise(tokens, inputs), CudaKernels(torch.device("cuda"), 132)
    norm = Norm(noise(inputs), 1e-6) if name in ("qkv", "gate_up") else None
    out = noise(tokens, rows // 2 if name == "gate_up" else rows)

    def library(linear: Linear) -> object:
        if norm:
            y = library_product(rms_norm(x, norm), linear)
            return gate(y) if name == "gate_up" else y
        return out.add_(library_product(x, linear)) if fp8 else out.addmm_(x, linear.weight.T)

    call = partial(kernels.fused, x, norm, out=out, tile=tile) if tile else library
    return [partial(call, linear) for linear in linears]


def random_linear(name: str, fp8: bool) -> Linear:
    weight = noise(*LAYERS[name])
    scale = torch.full((len(weight), 1), 0.02, device="cuda")
    return Linear(weight.to(FP8), None, scale) if fp8 else Linear(weight * 0.02)


def compile_linear(job: tuple) -> None:
    name, tokens, fp8, tile = job
    try:
        linear_calls(name, tokens, fp8, tile, [random_linear(name, fp8)])[0]()
    except OutOfResources:
        return


def sweep_linear(fp8: bool) -> None:
    sizes = (1, 16, 64) if fp8 else (1, 16, 64, 128)
    jobs = [(n, t, fp8, tile) for n, t in product(LAYERS, sizes) for tile in candidates(n, t, fp8)]
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0)) - 1) as pool:
        pool.map(compile_linear, jobs, chunksize=2)
    for name in LAYERS:
        linears = [random_linear(name, fp8) for _ in range(COPIES)]
        for tokens in sizes:
            times = {
                tile: microseconds(linear_calls(name, tokens, fp8, tile, linears))
                for tile in [None, *candidates(name, tokens, fp8)]
            }
            report(f"{name} fp8={fp8} x{tokens}", times, f"library {times.pop(None):.1f}")


def sweep_attention() -> None:
    import flashinfer

    cache = KVCache(noise(1400, COPIES, 2, 64, 8, 128), noise(1, 128), 32)
    counters = torch.zeros(8192, dtype=torch.int32, device="cuda")
    workspace = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
    for case in DECODE_ROWS:
        positions = np.repeat([*case], [*case.values()]).astype(np.int32) - 1
        rows, tables = len(positions), np.cumsum([0, *positions // 64 + 1], dtype=np.int32)
        qkv, out, times = noise(rows, 6144), noise(rows, 32, 128), {}
        pages = torch.randperm(int(tables[-1]), dtype=torch.int32, device="cuda")
        for tile, spare in product(PAGED_TILES, (16, 33, 49, 99)):
            items = decode_items(positions, tables[:-1], spare)
            padded = torch.from_numpy(np.pad(items, [(0, rows + spare - len(items)), (0, 0)]))
            arguments = qkv, padded.cuda(), pages, out, tile, counters
            calls = [partial(attend, cache, layer, *arguments) for layer in range(COPIES)]
            times[(*tile[1:], spare)] = microseconds(calls)
        peer = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")
        last = torch.from_numpy(positions % 64 + 1)
        tokens = torch.arange(rows + 1, dtype=torch.int32)
        peer.plan(
            tokens, torch.from_numpy(tables), pages, last, 32, 8, 128, 64, q_data_type=qkv.dtype
        )
        query = cache.split(qkv)[0]
        theirs = microseconds([partial(peer.run, query, cache.pool[:, i]) for i in range(COPIES)])
        report(f"attention {case}", times, f"FlashInfer {theirs:.1f}")


def sweep_chunks() -> None:
    cache = KVCache(noise(600, 4, 2, 64, 8, 128), noise(1, 128), 32)
    counters = torch.zeros(8192, dtype=torch.int32, device="cuda")
    pages = torch.randperm(600, dtype=torch.int32, device="cuda")
    tiles = (64, 64, 4, 3), (64, 64, 4, 5), (128, 64, 8, 3), (128, 64, 8, 5)
    for start, count in (0, 128), (0, 1024), (3072, 1024), (15360, 640), (32000, 64):
        qkv, out, times = noise(count, 6144), noise(count, 32, 128), {}
        for tile in (PagedTile(*each) for each in tiles):
            row = np.array([[0], [start], [count], [0]], np.int32)
            items = torch.from_numpy(chunk_items(*row, tile.queries // 4, spare_chunk_items(8)))
            arguments = qkv, items.cuda(), pages, out, tile, counters, FULL, True
            times[tile] = microseconds([partial(attend, cache, i, *arguments) for i in range(4)])
        operations = 4 * 4096 * count * (start + count / 2)
        report(
            f"chunk {start}+{count}", times, f"{operations / min(times.values()) / 1e6:.0f} TFLOP/s"
        )


def compare_pointwise() -> None:
    import sgl_kernel

    for tokens in 128, 8192:
        xs, norm = [noise(tokens, 24576) for _ in range(4)], Norm(noise(4096), 1e-6)
        ys = [noise(tokens, 4096) for _ in range(4)]
        calls = {
            "gate": [partial(gate, x) for x in xs],
            "sgl-kernel's": [partial(sgl_kernel.silu_and_mul, x) for x in xs],
            "norm": [partial(rms_norm, y, norm) for y in ys],
        }
        print(f"x{tokens}", {name: round(microseconds(each), 1) for name, each in calls.items()})


def measure_ceilings() -> None:
    weight, x, one = Linear(noise(151936 * 4, 4096)), noise(8192, 4096), noise(1, 4096)
    kernels = CudaKernels(torch.device("cuda"), 132)
    read = microseconds([partial(kernels.norm_linear, one, Norm(one[0], 1e-6), weight)])
    multiply = microseconds([partial(torch.mm, x, weight.weight[:24576].T)] * 60)
    print(
        torch.cuda.get_device_name(),
        f"reads {weight.weight.nbytes / read / 1e3:.0f} GB/s,",
        end=" ",
    )
    print(f"multiplies at {2 * 8192 * 4096 * 24576 / multiply / 1e6:.0f} TFLOP/s")


SWEEPS = {
    "ceilings": measure_ceilings,
    "linear": partial(sweep_linear, fp8=False),
    "fp8": partial(sweep_linear, fp8=True),
    "attention": sweep_attention,
    "chunks": sweep_chunks,
    "pointwise": compare_pointwise,
}

if __name__ == "__main__":
    torch.cuda.set_stream(torch.cuda.Stream())
    for sweep in sys.argv[1:] or SWEEPS:
        SWEEPS[sweep]()

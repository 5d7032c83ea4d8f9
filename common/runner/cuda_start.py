"""Brings a GPU runner up: the pool's size, the graphs, and a run of every kernel.

Afterwards no request waits for a compiler, and none can run out of memory: the pool gets only
what is left after the largest step has really been run.
"""

import logging
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from common.graph_sizes import sizes_up_to, step_memory_factor
from common.kernels.cuda.linear import CudaKernels
from common.kernels.interface import FP8
from common.loader.config import ModelSpec
from common.loader.loader import Loader
from common.lora.kernels import build_with_slots
from common.lora.slots import SlotSizes
from common.runner.cuda import CudaRunner
from common.runner.cuda_media import media_bytes
from common.runner.cuda_warm_up import run_largest, warm_up
from common.runner.runner import PoolPlan
from common.settings import check_gpu_page_size
from common.spec_decode.load import MakeHead, no_head
from common.step import BatchLimits

log = logging.getLogger(__name__)

GIB = 1 << 30
OUTSIDE_BYTES = 5 * GIB // 4
"""What torch does not count: CUDA's context, kernels and graphs, and Mooncake."""
REMEDY = (
    "lower --kv-tokens or --chunk-tokens, raise --memory-fraction, or use --kv-dtype fp8 or "
    "--quantization fp8. Over ipc, a dead prefill worker's memory is freed only when its decode "
    "workers have noticed, within seconds unless they are frozen"
)

_pool_memory: list[torch.cuda.MemPool] = []


def start_cuda_runner(
    spec: ModelSpec,
    loader: Loader,
    limits: BatchLimits,
    plan: PoolPlan,
    backend: str = "auto",
    make_head: MakeHead = no_head,
    slots: SlotSizes | None = None,
) -> CudaRunner:
    _check_supported(loader, plan)
    device = loader.device
    budget = _claim_memory(device, plan.memory_fraction)
    num_sms = torch.cuda.get_device_properties(device).multi_processor_count
    try:
        model = build_with_slots(spec, loader, CudaKernels(device, num_sms), slots)
        plan = replace(plan, head=make_head(model, loader))
        # Two pages, since a view of one would lose the stride that kernels are compiled for.
        cache = plan.allocate(model, limits, 2)
        runner = CudaRunner(model, cache, limits, num_sms, backend, plan.head)
        graphs = "in" if runner.takes_graphs else "without"
        log.info("attention by %s, %s CUDA graphs", runner.backend.name, graphs)
        runner.enter_thread()
        spare = budget - _measure_need(runner, limits, budget)
        pages = plan.pages(model, limits, spare, REMEDY)
        with own_allocation():
            runner.cache = plan.allocate(model, limits, pages)
        if runner.takes_graphs:
            capture_graphs(runner, limits)
        warm_up(runner, limits)
    except torch.OutOfMemoryError:
        raise ValueError(f"the model does not fit {budget / GIB:.1f} GiB: {REMEDY}") from None
    return runner


def own_allocation() -> AbstractContextManager[None]:
    """For the pool, since CUDA IPC shares whole allocations with the peer."""
    _pool_memory.append(torch.cuda.MemPool())
    return torch.cuda.use_mem_pool(_pool_memory[-1])


def end_own_allocation() -> None:
    """Once the pool is freed. torch keeps a `MemPool`'s memory for as long as that exists."""
    _pool_memory.clear()


def _check_supported(loader: Loader, plan: PoolPlan) -> None:
    if loader.dtype == torch.float32:
        raise ValueError("--dtype float32 is for the CPU: use bfloat16 or float16 on a GPU")
    check_gpu_page_size(plan.page_size)
    capability = torch.cuda.get_device_capability(loader.device)
    if capability < (8, 0):
        raise ValueError(f"the GPU has compute capability {capability}, and Baton needs 8.0")
    if capability < (8, 9) and (loader.rounding == "fp8" or plan.kv_dtype == FP8):
        raise ValueError(f"the GPU has compute capability {capability}, and FP8 needs 8.9")


def _claim_memory(device: torch.device, fraction: float) -> int:
    """The bytes that torch may take. It is held to them, so that a neighbour keeps its own."""
    free, total = torch.cuda.mem_get_info(device)
    share = int(total * fraction)
    if free < share - OUTSIDE_BYTES:
        log.warning("other processes leave only %.1f GiB of this GPU free", free / GIB)
    budget = max(0, min(share, free) - OUTSIDE_BYTES)
    torch.cuda.set_per_process_memory_fraction(budget / total, device)
    return budget


def _measure_need(runner: CudaRunner, limits: BatchLimits, budget: int) -> int:
    """The bytes for everything but the pool."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_reserved()
    run_largest(runner, limits)
    peak = torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    graph_tokens = runner.backend.graph_tokens if runner.takes_graphs else 0
    factor = step_memory_factor(graph_tokens, limits, runner.model.ranks.layout)
    runner.step_bytes = int((peak - resting) * factor) + GIB // 4
    spare = budget - resting - runner.step_bytes
    runner.step_bytes += media_bytes(runner.model, limits, peak - resting, spare)
    return resting + runner.step_bytes


def capture_graphs(runner: CudaRunner, limits: BatchLimits) -> None:
    """Largest first, so that the smaller ones fit into its memory."""
    rows, backend = limits.max_rows, runner.backend
    mixed = sizes_up_to(min(backend.graph_tokens, rows + limits.chunk_tokens), 16)
    # Data-parallel ranks would each have to send every other a graph's worth of padding.
    for tokens in () if runner.model.ranks.exchange else reversed(mixed):
        if tokens <= backend.whole_tokens:
            runner.capture(tokens, min(tokens, rows), "whole")
        if tokens > backend.pieces_above:
            runner.capture(tokens, min(tokens, rows), "pieces")
    for tokens in reversed(sizes_up_to(rows, 1)):
        runner.capture(tokens, tokens, "decodes")

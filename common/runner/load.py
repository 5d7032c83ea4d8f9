"""From a worker's settings to a warmed-up runner."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from common.distributed.ranks import ALONE, Ranks
from common.kernels.cpu import CpuKernels
from common.kernels.interface import FP8
from common.loader.checkpoint import fetch_head
from common.loader.config import ModelSpec
from common.loader.fingerprint import Checkpoint, Fingerprint
from common.loader.loader import Loader, Shard
from common.loader.weights import RandomWeights, StoredWeights
from common.lora.kernels import build_with_slots, choose_slots
from common.models.registry import read_served_spec
from common.runner.activations import check_routed_experts
from common.runner.cpu import CpuRunner
from common.runner.encoder import EncoderRunner
from common.runner.runner import PoolPlan, Runner
from common.settings import CPU_DEFAULTS, GPU_DEFAULTS, WorkerSettings
from common.spec_decode.load import choose_head
from common.step import STEPS_IN_FLIGHT, BatchLimits

log = logging.getLogger(__name__)

BEYOND_FLOAT16 = ("gemma3_text", "glm4")
"""Their activations overflow it, although quantized copies may name it in config.json."""


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    limits: BatchLimits
    dtype: torch.dtype
    stamps: list[str]
    """Of the files that it has read."""
    checkpoint: str = ""
    """The fingerprint of configuration and weights. Only a host's first rank finds it itself."""
    draft: str = ""
    """The same for an EAGLE head, which writes a layer of each KV page."""


def choose_device(settings: WorkerSettings) -> torch.device:
    gpus = torch.cuda.device_count() if settings.device != "cpu" else 0
    if settings.device != "cuda" and not gpus and not settings.gpu:
        return torch.device("cpu")
    if settings.gpu >= gpus:
        raise ValueError(f"GPU {settings.gpu} was asked for, and {gpus} can be used here")
    return torch.device("cuda", settings.gpu)


def load(
    settings: WorkerSettings, folder: Path, device: torch.device, ranks: Ranks = ALONE
) -> Loaded:
    """The runner is ready for both roles, so that a switch between them compiles nothing."""
    stored = settings.load_format != "dummy"
    checkpoints = [Checkpoint.find(folder, stored)]
    if settings.speculative == "eagle" and settings.draft_model:
        head = fetch_head(settings.draft_model, stored)
        checkpoints.append(Checkpoint.find(head, stored))
        settings = replace(settings, draft_model=str(head))
    with ExitStack() as stack:
        hashed = [] if ranks.layout.rank % settings.local_ranks else checkpoints
        hashing = [stack.enter_context(Fingerprint(each)) for each in hashed]
        runner, limits, dtype = _start_runner(settings, checkpoints[0], device, ranks)
        found = [each.result() + ("" if stored else f"-dummy-{device.type}") for each in hashing]
    for checkpoint in checkpoints:
        checkpoint.verify()
    return Loaded(runner, limits, dtype, [each.stamp for each in checkpoints], *found)


def _start_runner(
    settings: WorkerSettings, checkpoint: Checkpoint, device: torch.device, ranks: Ranks
) -> tuple[Runner, BatchLimits, torch.dtype]:
    files, on_gpu = checkpoint.weights, device.type == "cuda"
    spec = read_served_spec(checkpoint.folder, settings)
    if (backend := settings.attention_backend) not in ("auto", "torch") and not on_gpu:
        raise ValueError(f"--attention-backend {backend} needs a GPU: use auto")
    check_routed_experts(settings, spec)
    make_head = choose_head(settings, spec)
    limits, plan, dtype = choose_sizes(settings, spec, on_gpu)
    slots = choose_slots(settings, spec, limits.max_rows + limits.chunk_tokens)
    if ranks.exchange:
        ranks.exchange.most_rows = limits.max_rows + limits.chunk_tokens
    weights = StoredWeights(files) if files else RandomWeights(device, dtype)
    shard = Shard(ranks.rank, ranks.size)
    loader = Loader(weights, device, dtype, spec.quantization, settings.quantization, shard, ranks)
    log.info("loading %s as %s on %s", settings.model, dtype, device)
    runner: Runner
    if spec.pooling and spec.pooling.encoder:
        runner = EncoderRunner(spec, loader, limits, plan)
    elif on_gpu:
        # The kernels are chosen for the current device when they are imported.
        torch.cuda.set_device(device)
        from common.runner.cuda_start import start_cuda_runner

        runner = start_cuda_runner(spec, loader, limits, plan, backend, make_head, slots)
    else:
        log.info("attention by torch")
        model = build_with_slots(spec, loader, CpuKernels(), slots)
        runner = CpuRunner(model, limits, replace(plan, head=make_head(model, loader)))
    if ranks.pipeline:
        ranks.pipeline.joined = True
    return runner, limits, dtype


def choose_sizes(
    settings: WorkerSettings, spec: ModelSpec, on_gpu: bool
) -> tuple[BatchLimits, PoolPlan, torch.dtype]:
    """Fills in the defaults that depend on the model or the device."""
    dtype = _choose_dtype(settings, spec, on_gpu)
    pooling, usual = spec.pooling, GPU_DEFAULTS if on_gpu else CPU_DEFAULTS
    usual_len = min(spec.max_positions, (pooling and pooling.max_length) or spec.max_positions)
    if (max_model_len := settings.max_model_len or usual_len) > spec.max_positions:
        raise ValueError(
            f"--max-model-len {max_model_len} exceeds {spec.max_positions}, the model's context"
        )
    if (itl_target_ms := settings.itl_target_ms) is None:
        itl_target_ms = usual.itl_target_ms
    whole_prompts = bool(pooling and pooling.whole_prompts)
    least_chunk = max_model_len if whole_prompts else 1
    if (settings.chunk_tokens or least_chunk) < least_chunk:
        raise ValueError(
            f"this model computes an input in one step, so --chunk-tokens must be at least "
            f"{max_model_len}: raise it, or lower --max-model-len"
        )
    limits = BatchLimits(
        spec.vocab_size,
        max_model_len,
        settings.max_running_requests,
        settings.chunk_tokens or max(least_chunk, usual.chunk_tokens),
        itl_target_ms / 1000,
        STEPS_IN_FLIGHT + settings.pp_size - 1,
        max_adapters=settings.lora_slots,
        routed_experts=settings.enable_return_routed_experts,
        pooling=bool(pooling),
        whole_prompts=whole_prompts,
    )
    plan = PoolPlan(
        settings.page_size or usual.page_size,
        FP8 if settings.kv_dtype == "fp8" else dtype,
        settings.kv_tokens,
        settings.memory_fraction,
    )
    return limits, plan, dtype


def _choose_dtype(settings: WorkerSettings, spec: ModelSpec, on_gpu: bool) -> torch.dtype:
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    if not on_gpu:
        return torch.float32
    if spec.config.model_type in BEYOND_FLOAT16:
        return torch.bfloat16
    if spec.pooling and spec.pooling.encoder and spec.stored_dtype != torch.bfloat16:
        return torch.float16  # Its norms keep values small, so the finer type is safe.
    return torch.float16 if spec.stored_dtype == torch.float16 else torch.bfloat16

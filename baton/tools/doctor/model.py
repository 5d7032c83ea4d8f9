"""Whether Baton runs a model, and whether it fits. Only its configuration is downloaded."""

from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from baton.tools.doctor.cuda import smallest_gpu_bytes
from baton.tools.doctor.finding import Finding, Findings
from baton.tools.doctor.host import Host, ProbeFailed, install_command
from baton.tools.doctor.settings import Extra
from common.models.registry import fetch_served_model, read_served_spec
from common.settings import WorkerSettings

if TYPE_CHECKING:
    from common.runner.estimate import RankMemory

GIB = 1 << 30
_MAKE_ROOM = "raise --tp-size or --pp-size, lower --chunk-tokens, or use --quantization"


def check_model(
    host: Host, extra: Extra | None, worker: WorkerSettings, gpu_memory_gib: float | None
) -> Findings:
    """With `gpu_memory_gib` it is for such a GPU, whatever this machine has."""
    if not find_spec("torch"):
        yield Finding("model", "fail", "checking a model needs torch", install_command("cpu"))
        return
    from common.runner.estimate import estimate_memory
    from common.runner.memory_limit import memory_bytes

    on_gpu = extra == "cuda" or gpu_memory_gib is not None
    try:
        folder = fetch_served_model(replace(worker, load_format="dummy"))
        spec, stages = read_served_spec(folder, worker), estimate_memory(worker, folder, on_gpu)
    except ValueError as error:
        yield Finding("model", "fail", str(error), "choose another model, or other flags")
        return
    layers = "Baton's own" if spec.native else "transformers'"
    yield Finding("model", "ok", f"{spec.architecture} runs on {layers} layers")
    try:
        if gpu_memory_gib:
            memory = int(gpu_memory_gib * GIB)
        else:
            memory = smallest_gpu_bytes(host) if on_gpu else memory_bytes() // worker.local_ranks
    except ProbeFailed as why:
        yield Finding("memory", "fail", f"nvidia-smi {why}", "give --gpu-memory-gib")
        return
    is_encoder = bool(spec.pooling and spec.pooling.encoder)
    yield _judge_memory(stages, worker, int(memory * worker.memory_fraction), is_encoder)


def _judge_memory(
    stages: list["RankMemory"], worker: WorkerSettings, memory: int, is_encoder: bool
) -> Finding:
    """All ranks get pools of as many pages, so the stage with the least room decides."""
    rank = min(stages, key=lambda each: (each.pages_in(memory), -each.weights))
    pages, footprint, context = rank.pages_in(memory), rank.footprint, rank.limits.max_model_len
    detail = (
        f"of a rank's {memory / GIB:.1f} GiB, weights take {rank.weights / GIB:.1f} and the "
        f"process and its steps about {rank.working / GIB:.1f}"
    )
    if pictures := rank.for_pictures(memory):
        detail += f", with {pictures / GIB:.1f} more for pictures"
    if pages < footprint.pages_to_prefill(1):
        remedy = "lower --chunk-tokens and --max-model-len" if is_encoder else _MAKE_ROOM
        return Finding("memory", "fail", f"it does not fit: {detail}", remedy)
    if is_encoder:
        return Finding("memory", "ok", f"{detail}. An encoder has no KV cache")
    tokens = footprint.as_tokens(pages)
    detail += f". That leaves about {tokens:,} tokens of KV cache"
    if worker.kv_tokens and worker.kv_tokens > tokens:
        return Finding("memory", "fail", detail, f"lower --kv-tokens, or {_MAKE_ROOM}")
    if not worker.kv_tokens and pages < footprint.pages_to_prefill(context):
        detail += f", too few for one sequence of {context:,}"
        remedy = f"lower --max-model-len, use --kv-dtype fp8, or {_MAKE_ROOM}"
        return Finding("memory", "warn", detail, remedy)
    return Finding("memory", "ok", detail)

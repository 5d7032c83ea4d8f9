"""A rank's memory, from config.json alone.

The real loader builds the model on torch's meta device, where tensors have shapes and no bytes. So
the weights and pages are counted exactly. A worker on a GPU measures the rest as it starts, and
here that is estimated.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from common.distributed.communicator import Communicator
from common.distributed.layout import Layout, experts_buffer_bytes
from common.distributed.ranks import Ranks
from common.graph_sizes import most_graph_tokens, step_memory_factor
from common.kernels.cpu import CpuKernels
from common.loader.checkpoint import fetch_head
from common.loader.config import ModelSpec
from common.loader.loader import Loader, Shard
from common.loader.quant.base import Matrix, WeightFormat
from common.loader.quant.stored import Shape
from common.loader.weights import RandomWeights
from common.lora.kernels import choose_slots
from common.models.model import build_model
from common.models.registry import read_served_spec
from common.models.tower import working_bytes
from common.runner.cuda_media import MOST_OF_POOL, TOWER_MARGIN
from common.runner.load import choose_sizes
from common.runner.media import tower_of
from common.settings import WorkerSettings
from common.spec_decode.load import choose_head
from common.step import BatchLimits
from common.wire.footprint import Footprint

GIB = 1 << 30
PROCESS_BYTES = 3 * GIB
"""On a GPU: the driver, CUDA's context, kernels, attention's workspaces and the staging buffer."""
CPU_PROCESS_BYTES = GIB // 2
"""Python with torch."""
NCCL_BYTES = GIB
CPU_STEP_FACTOR = 1.4
"""Over the largest step's tensors, for fragmentation."""

_META = torch.device("meta")


@dataclass(frozen=True)
class RankMemory:
    """In bytes."""

    weights: int
    working: int
    """The process itself and its largest step. An estimate."""
    page_bytes: int
    footprint: Footprint
    limits: BatchLimits
    tower: int = 0
    """What the vision tower needs for the largest picture, beyond the memory of steps."""

    def for_pictures(self, memory: int) -> int:
        """What a GPU worker keeps free for the tower."""
        return min(self.tower, int(MOST_OF_POOL * self._spare(memory)))

    def pages_in(self, memory: int) -> int:
        return (self._spare(memory) - self.for_pictures(memory)) // self.page_bytes

    def _spare(self, memory: int) -> int:
        return max(0, memory - self.weights - self.working)


def estimate_memory(settings: WorkerSettings, folder: Path, on_gpu: bool) -> list[RankMemory]:
    """For the first rank of each pipeline stage. Raises ValueError where a worker would refuse."""
    settings = replace(settings, load_format="dummy")
    if settings.speculative == "eagle" and settings.draft_model:
        settings = replace(settings, draft_model=str(fetch_head(settings.draft_model, False)))
    spec, layout = read_served_spec(folder, settings), settings.layout
    spec.check_split(layout)
    firsts = range(0, layout.ranks, layout.tp_size)
    return [_of_rank(settings, spec, replace(layout, rank=rank), on_gpu) for rank in firsts]


def _of_rank(settings: WorkerSettings, spec: ModelSpec, layout: Layout, on_gpu: bool) -> RankMemory:
    def connect(members: range) -> Communicator:
        silent = Communicator()
        silent.rank, silent.size = members.index(layout.rank), len(members)
        return silent

    make_head, ranks = choose_head(settings, spec), Ranks(layout, connect, _META)
    limits, plan, dtype = choose_sizes(settings, spec, on_gpu)
    weights = _OneRow(torch.device("cpu"), scale_type=torch.bfloat16)
    shard = Shard(ranks.rank, ranks.size)
    loader = Loader(weights, _META, dtype, spec.quantization, settings.quantization, shard, ranks)
    before = _meta_storages()
    model = build_model(spec, loader, CpuKernels())
    slots = choose_slots(settings, spec, limits.max_rows + limits.chunk_tokens)
    for_adapters = slots.values(loader.linears) * dtype.itemsize // layout.pp_size if slots else 0
    plan = replace(plan, head=make_head(model, loader))
    loader.linears.clear()  # It has the other stages' layers too, which must not be counted.
    held = sum(storage.nbytes() for key, storage in _meta_storages().items() if key not in before)
    factor = _gpu_step_factor(settings, spec, limits) if on_gpu else CPU_STEP_FACTOR
    working = int(factor * _step_bytes(spec, layout, limits, dtype.itemsize))
    tower = 0
    if on_gpu and tower_of(model):
        peak = TOWER_MARGIN * working_bytes(spec, limits.max_model_len, dtype.itemsize)
        tower = max(0, int(peak) - working)
    working += PROCESS_BYTES + NCCL_BYTES * (layout.ranks > 1) if on_gpu else CPU_PROCESS_BYTES
    pages = plan.layout(model)
    footprint = pages.footprint(limits.tokens_in_flight)
    return RankMemory(held + for_adapters, working, pages.page_bytes, footprint, limits, tower)


def _gpu_step_factor(settings: WorkerSettings, spec: ModelSpec, limits: BatchLimits) -> float:
    layout, graph_tokens = settings.layout, 0
    if settings.attention_backend != "torch":
        weights = spec.chosen_expert_weights / layout.tp_size
        sparse = bool(spec.latent and spec.latent.index_dim)
        graph_tokens = most_graph_tokens(weights, bool(spec.latent), sparse)
    return step_memory_factor(graph_tokens, limits, layout)


class _OneRow(RandomWeights):
    """The loader reads a matrix's first row, to see its scales. It needs no other here."""

    def open(
        self, name: str, shape: Shape, format: WeightFormat
    ) -> Callable[[slice, slice], Matrix]:
        return super().open(name, (1, shape[-1]), format)


def _meta_storages() -> dict[int, torch.UntypedStorage]:
    """Those that are alive, each once however many views it has."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_meta]
    return {id(storage): storage for storage in storages}


def _step_bytes(spec: ModelSpec, layout: Layout, limits: BatchLimits, itemsize: int) -> int:
    """As if a layer's attention, its feed-forward part and the logits were all alive at once."""
    rows, chunk, ranks = limits.max_rows, limits.chunk_tokens, layout.attention_size
    each_head = 4 * spec.head_dim  # Its query, key, value and output.
    if mla := spec.latent:  # With its absorbed query and output.
        each_head = mla.unrotated + 2 * mla.rotated + mla.value + 2 * mla.rank
    values = 4 * spec.hidden_size + spec.query_heads * each_head // ranks
    feed_forward = (rows + chunk) * itemsize * 3 * spec.intermediate_size // ranks
    if spec.experts:
        sizes = spec.hidden_size, spec.expert_size, spec.top_k + spec.shared_experts
        feed_forward = max(feed_forward, experts_buffer_bytes(layout, rows, chunk, *sizes))
    logits = rows * spec.vocab_size * 16  # Four copies in float32, for penalties and logprobs.
    return (rows + chunk) * itemsize * values + feed_forward + logits

"""The ways to attend on a GPU, behind one interface, and the choice among them."""

import logging
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from common.graph_sizes import GRAPH_TOKENS, most_graph_tokens
from common.kernels.cpu import CpuAttention
from common.kernels.cuda.attention import CudaAttention
from common.kernels.cuda.flash import HEAD_DIMS, Flash, FlashBetweenPieces
from common.kernels.cuda.inputs import Inputs
from common.kernels.cuda.mla import MLAAttention, MLAPlanner, latent_obstacle
from common.kernels.cuda.mla_prefill import PLAIN, ExpansionPlanner
from common.kernels.cuda.sparse.attention import SparseAttention
from common.kernels.cuda.tiles import HOPPER
from common.kernels.interface import Attention, KVCache
from common.mla_forms import ABSORBED_TOKENS
from common.step import Step

log = logging.getLogger(__name__)

TRITON_HEAD_DIMS = (16, 32, 64, 128, 256, 512)
STATE_DIMS = (16, 32, 64, 128)


class SparseNeeds(NamedTuple):
    heads: int
    dim: int
    """Both of the indexer."""
    top_k: int


@dataclass(frozen=True)
class Needs:
    """What the cache does not tell about the model and the runner."""

    dtype: torch.dtype
    tokens: int
    """The most in a step."""
    plans_in_flight: int
    windows: bool = False
    """Whether any layer of the full group has a sliding window."""
    expert_weights: float = 0
    """As `most_graph_tokens` takes them."""
    latent_head: tuple[int, int] | None = None
    """With latent attention: the sizes of a key's unrotated part and of a value."""
    sparse: SparseNeeds | None = None


class Backend(Protocol):
    """`counters` are zeros, as `paged.attend` takes them."""

    name: str
    graph_tokens: int
    """The most tokens in a step with chunks that is worth a graph. 0 if none can be captured."""
    whole_tokens: int
    """The most in such a graph of one piece."""
    pieces_above: int
    """Steps of more have graphs that attend to chunks between their pieces. Those have no items
    for chunks, and take only steps that want none."""

    def prefers_pieces(self, step: Step) -> bool:
        """For a step that has both kinds of graph."""

    def wants_chunk_items(self, cache: KVCache, step: Step) -> bool:
        """Whether the inputs for `eager` need the full group's items for the step's chunks."""

    def eager(
        self, cache: KVCache, inputs: Inputs[Tensor], counters: Tensor, step: Step
    ) -> Attention: ...

    def for_capture(
        self, cache: KVCache, inputs: Inputs[Tensor], counters: Tensor, in_pieces: bool = False
    ) -> Attention:
        """Call it before the capture begins. The graph can at once be replayed on padding."""

    def before_replay(self, attend: Attention, step: Step) -> None:
        """Afterwards the captured attention also serves the step outside the graph."""


def make_backend(name: str, cache: KVCache, needs: Needs) -> Backend:
    """`name` is auto, flashinfer, triton or torch. Only the cache's layout counts, not its size."""
    if name == "auto":
        # FlashInfer takes minutes to compile for larger heads, which few layers of a model have.
        large = cache.head_dim > 128 and not cache.is_latent
        names = ["triton"] if needs.sparse or large else ["flashinfer", "triton"]
        name = next(n for n in (*names, "torch") if not _obstacle(n, cache, needs))
        if name == "torch":
            why = _obstacle(names[0], cache, needs)
            log.warning("attention will be slow, since %s cannot be used: %s", names[0], why)
    if why := _obstacle(name, cache, needs):
        raise ValueError(f"--attention-backend {name} cannot be used: {why}. Use auto")
    if name == "torch":
        return _Torch()
    if needs.sparse:
        return _Sparse(cache, needs, needs.sparse.top_k)
    if cache.is_latent:
        return _Latent(cache, needs)
    if name == "triton":
        return _Paged(name, needs, None)
    return _Paged(name, needs, Flash(cache.pool.device, needs.dtype, needs.plans_in_flight))


def _obstacle(name: str, cache: KVCache, needs: Needs) -> str | None:
    if name == "torch":
        return None
    if name not in ("flashinfer", "triton"):
        return "there are only flashinfer, triton and torch"
    if sparse := needs.sparse:
        if name == "flashinfer":
            return "it has no sparse attention"
        if sparse.heads.bit_count() != 1 or sparse.dim not in (64, 128):
            return (
                f"its indexer needs 2^n heads of size 64 or 128, not {sparse.heads} of {sparse.dim}"
            )
        return latent_obstacle(cache, needs.dtype, sparse.dim)
    if cache.is_latent and name == "triton":
        return "it has no latent attention"
    if cache.is_latent:
        return latent_obstacle(cache, needs.dtype)
    full = HEAD_DIMS if name == "flashinfer" else TRITON_HEAD_DIMS
    for group, sizes in (cache, full), (cache.window, TRITON_HEAD_DIMS):
        if group and group.head_dim not in sizes:
            return f"it takes the head sizes {sizes}, and the model's is {group.head_dim}"
    if state := cache.layout and cache.layout.spec.state:
        if not {state.key_dim, state.value_dim} <= {*STATE_DIMS}:
            dims = state.key_dim, state.value_dim
            return f"its linear attention takes the head sizes {STATE_DIMS}, not {dims}"
        if state.taps not in (2, 4, 8):
            return f"its linear attention takes convolutions of size 2, 4 or 8, not {state.taps}"
    return None


class _Paged:
    """The Triton kernel, and FlashInfer if given for the chunks of long steps."""

    def __init__(self, name: str, needs: Needs, flash: Flash | None) -> None:
        self.name, self._needs, self._flash = name, needs, flash
        self.graph_tokens = most_graph_tokens(needs.expert_weights)
        self.whole_tokens = GRAPH_TOKENS if flash and not needs.windows else self.graph_tokens
        self.pieces_above = self.whole_tokens

    def prefers_pieces(self, step: Step) -> bool:
        return False

    def wants_chunk_items(self, cache: KVCache, step: Step) -> bool:
        by_flash = self._flash and self._flash.takes(cache, step) and not self._needs.windows
        return step.decodes < len(step.starts) and not by_flash

    def eager(
        self, cache: KVCache, inputs: Inputs[Tensor], counters: Tensor, step: Step
    ) -> Attention:
        flash = self._flash.plan(cache, step) if self._flash else None
        return CudaAttention(cache, inputs, counters, flash, step.decodes)

    def for_capture(
        self, cache: KVCache, inputs: Inputs[Tensor], counters: Tensor, in_pieces: bool = False
    ) -> Attention:
        between = FlashBetweenPieces(self._flash, cache) if self._flash and in_pieces else None
        experts = self._needs.expert_weights > 0
        return CudaAttention(cache, inputs, counters, between, blanks_padding=experts)

    def before_replay(self, attend: Attention, step: Step) -> None:
        """In a graph of one piece, the items among the inputs are the whole plan."""
        if isinstance(attend, CudaAttention) and isinstance(attend.flash, FlashBetweenPieces):
            attend.flash.plan(step)


class _Latent:
    name, graph_tokens, whole_tokens = "flashinfer", GRAPH_TOKENS, GRAPH_TOKENS

    def __init__(self, cache: KVCache, needs: Needs) -> None:
        self._expansions, self.pieces_above = None, GRAPH_TOKENS
        if HOPPER and needs.latent_head == (PLAIN, PLAIN):
            self._expansions = ExpansionPlanner(cache, needs.tokens, needs.plans_in_flight)
            self.pieces_above = ABSORBED_TOKENS
            self.graph_tokens = most_graph_tokens(needs.expert_weights, latent=True)
        self._planner = MLAPlanner(cache, self._expansions)

    def prefers_pieces(self, step: Step) -> bool:
        return self._expansions is not None and self._expansions.choose(step).worth_pieces

    def wants_chunk_items(self, cache: KVCache, step: Step) -> bool:
        return False

    def eager(
        self, cache: KVCache, inputs: Inputs[Tensor], counters: Tensor, step: Step
    ) -> Attention:
        self._planner.plan(step, inputs.pages, graphed=False)
        return MLAAttention(cache, inputs, self._planner)

    def for_capture(
        self, cache: KVCache, inputs: Inputs[Tensor], counters: Tensor, in_pieces: bool = False
    ) -> Attention:
        attend = MLAAttention(cache, inputs, self._planner, graphed=not in_pieces)
        one_token = Step(tokens=[0], starts=[0], counts=[1], page_starts=[0])
        self.before_replay(attend, Step() if in_pieces else one_token)
        return attend

    def before_replay(self, attend: Attention, step: Step) -> None:
        assert isinstance(attend, MLAAttention)
        self._planner.plan(step, attend.inputs.pages, attend.graphed)


class _Sparse:
    name = "triton"

    def __init__(self, cache: KVCache, needs: Needs, top_k: int) -> None:
        self.graph_tokens = most_graph_tokens(needs.expert_weights, latent=True, sparse=True)
        self.whole_tokens = self.pieces_above = self.graph_tokens
        self._chosen = cache.pool.new_empty(needs.tokens, top_k, dtype=torch.int32)

    def prefers_pieces(self, step: Step) -> bool:
        return False

    def wants_chunk_items(self, cache: KVCache, step: Step) -> bool:
        return False

    def eager(
        self, cache: KVCache, inputs: Inputs[Tensor], counters: Tensor, step: Step
    ) -> Attention:
        chunks = step.decodes < len(step.starts)
        return SparseAttention(cache, inputs, self._chosen[: len(inputs.tokens)], chunks)

    def for_capture(
        self, cache: KVCache, inputs: Inputs[Tensor], counters: Tensor, in_pieces: bool = False
    ) -> Attention:
        chunks = len(inputs.groups[0].chunk_items) > 0
        return SparseAttention(cache, inputs, self._chosen[: len(inputs.tokens)], chunks)

    def before_replay(self, attend: Attention, step: Step) -> None:
        """The inputs are the whole plan."""


class _Torch:
    """Slow, and for any model."""

    name = "torch"
    graph_tokens = whole_tokens = pieces_above = 0

    def prefers_pieces(self, step: Step) -> bool:
        return False

    def wants_chunk_items(self, cache: KVCache, step: Step) -> bool:
        return False

    def eager(
        self, cache: KVCache, inputs: Inputs[Tensor], counters: Tensor, step: Step
    ) -> Attention:
        return CpuAttention(cache, step)

    def for_capture(
        self, cache: KVCache, inputs: Inputs[Tensor], counters: Tensor, in_pieces: bool = False
    ) -> Attention:
        raise ValueError("attention by torch cannot be captured in a graph")

    def before_replay(self, attend: Attention, step: Step) -> None:
        raise ValueError("attention by torch cannot be replayed from a graph")

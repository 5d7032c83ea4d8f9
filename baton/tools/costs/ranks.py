"""How a worker's ranks divide a model: what one of them computes, and what they exchange."""

from dataclasses import dataclass
from math import ceil

from baton.tools.costs.shape import Shape, Window
from common.distributed.layout import Layout, experts_buffer_bytes
from common.graph_sizes import data_parallel_share, most_graph_tokens
from common.mla_forms import MLAForms
from common.settings import GPU_DEFAULTS, WorkerSettings

ONE_GPU = Layout()
CHUNK_TOKENS = GPU_DEFAULTS.chunk_tokens
"""A worker's default on a GPU."""
NCCL_BYTES = 1 << 30
OPERATIONS_PER_BYTE = 150
"""What a GPU multiplies while it reads a byte: 685 TFLOP/s and 4,525 GB/s on an H200."""
HOP_SECONDS = 20e-6
"""Assumed: what a collective's latency grows by if it crosses hosts."""
HOST_WAIT_SECONDS = 200e-6
"""Assumed: what a layer of experts loses when a data-parallel pass runs outside a CUDA graph."""


@dataclass(frozen=True)
class RankLoad:
    """The sizes that a step's cost grows with, for one rank and over all pipeline stages."""

    shape: Shape
    ranks: Layout = ONE_GPU

    @property
    def common_weights(self) -> float:
        """The number of weights that every token is multiplied by."""
        shape, parts = self.shape, self.ranks.attention_size
        width, router = shape.layers * 3 * shape.intermediate_size, 0
        if experts := shape.experts:
            shared = experts.shared * experts.intermediate_size
            width += experts.layers * 3 * (shared - shape.intermediate_size)
            router = experts.layers * experts.routed
        mixing = shape.attention_layers * self._attention_weights
        if state := shape.state:
            keys, values = state.key_heads * state.key_dim, state.heads * state.value_dim
            projections = 2 * keys + 3 * values + 2 * state.heads
            convolution = state.taps * (2 * keys + values)
            mixing += state.layers * (shape.hidden_size * projections + convolution) / parts
        return mixing + shape.hidden_size * (width / parts + router)

    @property
    def expert_weights(self) -> float:
        """The number of weights in all its routed experts."""
        if not (experts := self.shape.experts):
            return 0
        each = 3 * self.shape.hidden_size * experts.intermediate_size
        return experts.layers * experts.routed * each / self.ranks.tp_size

    @property
    def routed_weights(self) -> float:
        """How many of those a mean token is multiplied by."""
        return self.expert_weights * self.shape.expert_share

    @property
    def layer_weights(self) -> float:
        return self.common_weights + self.routed_weights

    @property
    def skipped_share(self) -> float:
        """Of `layer_weights`, what a prompt's token skips outside a CUDA graph: all of the last
        layer that follows its attention. That counts in a fit of a few layers."""
        shape, experts = self.shape, self.shape.experts
        value_dim = shape.latent.value_dim if shape.latent else shape.head_dim
        width, routed = shape.intermediate_size, 0.0
        if experts and experts.layers:
            width = experts.shared * experts.intermediate_size
            routed = self.routed_weights / experts.layers
        common = self._heads * value_dim + 3 * width / self.ranks.attention_size
        return (shape.hidden_size * common + routed) / self.layer_weights

    @property
    def graph_tokens(self) -> int:
        """The most in a step that is replayed from CUDA graphs."""
        shape, width = self.shape, 0
        if experts := shape.experts:
            width = (experts.chosen + experts.shared) * experts.intermediate_size
        weights = 3 * shape.hidden_size * width / self.ranks.tp_size
        return most_graph_tokens(weights, bool(shape.latent), bool(shape.sparse))

    @property
    def head_bytes(self) -> int:
        """Every rank holds the whole head, and quantization leaves it in 16 bits."""
        return self.shape.vocab_size * self.shape.hidden_size * max(self.shape.weight_bytes, 2)

    @property
    def bytes_read(self) -> float:
        """What every step reads: the head, and the layers except their routed experts."""
        return self.common_weights * self.shape.weight_bytes + self.head_bytes

    @property
    def expert_bytes(self) -> float:
        """A step reads only the experts that its tokens go to."""
        return self.expert_weights * self.shape.weight_bytes

    @property
    def bytes_stored(self) -> float:
        """On one GPU, and so of one stage."""
        layers = (self.common_weights + self.expert_weights) * self.shape.weight_bytes
        stages = self.ranks.pp_size
        tables = 1 if self.shape.tied_embeddings or stages > 1 else 2
        return layers / stages + tables * self.head_bytes

    def bytes_taken(
        self, rows: int = WorkerSettings.max_running_requests, chunk_tokens: int = CHUNK_TOKENS
    ) -> float:
        """Its weights, and the buffers that differ much between models and layouts."""
        taken = self.bytes_stored + (NCCL_BYTES if self.ranks.ranks > 1 else 0)
        if not (experts := self.shape.experts):
            return taken
        sizes = self.shape.hidden_size, experts.intermediate_size, experts.chosen + experts.shared
        copies = 1 + self.ranks.dp_attention * data_parallel_share(rows, chunk_tokens, self.ranks)
        return taken + copies * experts_buffer_bytes(self.ranks, rows, chunk_tokens, *sizes)

    @property
    def kv_share(self) -> float:
        """Its share of a layer's KV cache. Ranks share a head if they must, and MLA has one."""
        return 1 / min(self.ranks.attention_size, 1 if self.shape.latent else self.shape.kv_heads)

    @property
    def kv_token_bytes(self) -> float:
        """On one GPU."""
        return self.shape.kv_token_bytes * self.kv_share / self.ranks.pp_size

    @property
    def context_bytes(self) -> float:
        """What a decode row reads for a token of context, or could read while it multiplies."""
        read = self.shape.kv_token_bytes * self.kv_share
        if not self.shape.latent:
            return read
        operations = 2 * self.shape.layers * self._heads * self._absorbed_width
        return max(read, operations / OPERATIONS_PER_BYTE)

    @property
    def state_tokens(self) -> float:
        """The tokens of context that take as long as reading and writing a recurrent state."""
        if not (state := self.shape.state):
            return 0.0
        cells = state.layers * state.heads / self.ranks.attention_size
        return 2 * cells * 4 * state.spec.cell_floats / self.context_bytes

    @property
    def attention_width(self) -> float:
        """The multiplications with which a prompt's token attends to another."""
        shape = self.shape
        if sparse := shape.sparse:
            return shape.layers * (self._heads * self._absorbed_width + sparse.heads * sparse.dim)
        value_dim = shape.latent.value_dim if shape.latent else shape.head_dim
        return shape.attention_layers * self._heads * (shape.head_dim + value_dim)

    @property
    def windows(self) -> tuple[Window | None, Window | None]:
        """For decode rows, and for prompts where that differs.

        Sparse attention costs what a window does: all but the indexer's share stops growing.
        """
        shape = self.shape
        if not (sparse := shape.sparse):
            return shape.window, None
        reading = shape.layers * sparse.dim * shape.kv_bytes / self.context_bytes
        scoring = shape.layers * sparse.heads * sparse.dim / self.attention_width
        return Window(sparse.top_k, 1 - reading), Window(sparse.top_k, 1 - scoring)

    @property
    def latent_forms(self) -> MLAForms | None:
        """Of a worker with the default limits."""
        shape = self.shape
        if not (latent := shape.latent) or shape.sparse:
            return None
        sizes = latent.kv_rank, latent.rope_dim, shape.head_dim + latent.value_dim
        most_tokens = WorkerSettings.max_running_requests + CHUNK_TOKENS
        return MLAForms(ceil(self._heads), *sizes, most_tokens)

    @property
    def _heads(self) -> float:
        return self.shape.query_heads / self.ranks.attention_size

    @property
    def _absorbed_width(self) -> int:
        assert self.shape.latent
        return 2 * self.shape.latent.kv_rank + self.shape.latent.rope_dim

    @property
    def _attention_weights(self) -> float:
        shape, heads = self.shape, self._heads
        hidden, width = shape.hidden_size, heads * shape.head_dim
        if not (latent := shape.latent):
            gated = 1 if shape.state else 0
            keys = shape.kv_heads * shape.head_dim * self.kv_share
            return hidden * ((2 + gated) * width + 2 * keys)
        queries = latent.query_rank * (hidden + width) or hidden * width
        down = hidden * (latent.kv_rank + latent.rope_dim)
        up = latent.kv_rank * heads * (shape.head_dim - latent.rope_dim + latent.value_dim)
        indexer = 0
        if sparse := shape.sparse:
            indexer = (latent.query_rank * sparse.dim + hidden) * sparse.heads + hidden * sparse.dim
        return queries + down + up + heads * latent.value_dim * hidden + indexer


@dataclass(frozen=True)
class Interconnect:
    """Assumed, since no worker of several GPUs has been timed. Rates are one GPU's, in GB/s."""

    nvlink_gb_per_s: float = 350.0
    link_gb_per_s: float = 40.0
    collective_us: float = 15.0
    gpus_per_host: int = 8

    def all_reduce(self, ranks: int) -> tuple[float, float]:
        """Its latency, and the seconds for each byte: a ring in each host, and one across them."""
        if ranks == 1:
            return 0.0, 0.0
        local = min(ranks, self.gpus_per_host)
        within = 2 * (1 - 1 / local) / self.nvlink_gb_per_s
        across = 2 * (1 - local / ranks) / local / self.link_gb_per_s
        return self._latency(ranks), (within + across) / 1e9

    def all_to_all(self, ranks: int) -> tuple[float, float]:
        """The same, for a byte that a rank sends to a random one."""
        local = min(ranks, self.gpus_per_host)
        within = (local - 1) / ranks / self.nvlink_gb_per_s
        across = (1 - local / ranks) / self.link_gb_per_s
        return self._latency(ranks), max(within, across) / 1e9

    def send(self, ranks: int) -> tuple[float, float]:
        """The same, from one stage to the next in a worker of so many ranks."""
        rate = self.link_gb_per_s if ranks > self.gpus_per_host else self.nvlink_gb_per_s
        return self._latency(ranks), 1e-9 / rate

    def _latency(self, ranks: int) -> float:
        return self.collective_us / 1e6 + (HOP_SECONDS if ranks > self.gpus_per_host else 0)


class Collectives:
    """The time that a step spends in them. None of it overlaps with computing."""

    def __init__(self, shape: Shape, ranks: Layout, links: Interconnect, rows: int) -> None:
        """`rows` is --max-running-requests."""
        self._rows, self._latency, self._per_token = rows, 0.0, 0.0
        self._to_all = self._to_chosen = self._host_waits = 0.0
        for count, (latency, per_byte) in (
            (2 * shape.layers, links.all_reduce(ranks.attention_size)),
            (ranks.pp_size - 1, links.send(ranks.ranks)),
        ):
            self._latency += count * latency
            self._per_token += count * per_byte * 2 * shape.hidden_size
        if (experts := shape.experts) and ranks.dp_attention:
            latency, per_byte = links.all_to_all(ranks.tp_size)
            there_and_back = shape.hidden_size * (min(shape.weight_bytes, 2) + 2)
            self._latency += experts.layers * 2 * latency
            self._to_all = experts.layers * there_and_back * ranks.dp_size * per_byte
            self._to_chosen = self._to_all * (1 - (1 - 1 / ranks.ep_size) ** experts.chosen)
            self._host_waits = experts.layers * HOST_WAIT_SECONDS

    def seconds(self, tokens: float, has_prompts: bool) -> float:
        """With data-parallel attention, `tokens` are those of the largest group."""
        large = tokens > self._rows
        per_token = self._per_token + (self._to_chosen if large else self._to_all)
        return self._latency + per_token * tokens + (self._host_waits if has_prompts else 0)


def check_division(shape: Shape, ranks: Layout) -> None:
    """Refuses what a worker would."""
    for flag, size in ("--ep-size", ranks.ep_size), ("--dp-size", ranks.dp_size):
        if size > 1 and not shape.experts:
            raise ValueError(f"{flag} is for models with experts, and this one has none")
        if ranks.tp_size % size:
            raise ValueError(f"--tp-size {ranks.tp_size} must be a multiple of {flag} {size}")
    if shape.experts and shape.experts.routed % ranks.ep_size:
        raise ValueError(
            f"--ep-size {ranks.ep_size} must divide the model's {shape.experts.routed} experts"
        )
    if ranks.pp_size > 1 and ranks.dp_attention:
        raise ValueError("--dp-size does not work with --pp-size: leave one out")
    if ranks.pp_size > shape.layers:
        raise ValueError(f"--pp-size {ranks.pp_size} exceeds the model's {shape.layers} layers")
    if shape.query_heads % ranks.attention_size:
        raise ValueError(
            f"{shape.query_heads} query heads cannot be split among {ranks.attention_size} ranks: "
            "choose another --tp-size"
        )


def describe(ranks: Layout) -> str:
    """Such as `tp8 ep8 dp8`."""
    sizes = {"tp": ranks.tp_size, "ep": ranks.ep_size, "dp": ranks.dp_size, "pp": ranks.pp_size}
    return " ".join(f"{name}{size}" for name, size in sizes.items() if size > 1) or "one GPU"

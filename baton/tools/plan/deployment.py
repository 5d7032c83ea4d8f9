"""What is simulated: a model on some hardware, and the ways to lay a fleet of it out."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

from baton.tools.costs.ranks import ONE_GPU, Collectives, RankLoad, describe
from baton.tools.costs.shape import Shape
from baton.tools.costs.step import GRAPH_ATTENTION, Costs
from baton.tools.plan.settings import PlanSettings
from common.distributed.layout import Layout
from common.graph_sizes import GRAPH_TOKENS, sizes_up_to
from common.settings import GPU_DEFAULTS
from common.step import SHORT_STEP_TOKENS, STEPS_IN_FLIGHT, Step
from common.wire.footprint import Footprint
from decode_node.chunking import TILE_TOKENS

Work = tuple[float, float, float, float]
"""The arguments of `StepCost.seconds`."""


@dataclass(frozen=True)
class FleetLayout:
    """So many workers of each role. Without prefill workers, the others are colocated."""

    prefill: int
    decode: int
    chunk_tokens: int
    itl_target_ms: float = 0.0
    """The workers' flag. With 0, chunks always have their full size."""
    prefill_ranks: Layout = ONE_GPU
    decode_ranks: Layout = ONE_GPU

    @property
    def colocated(self) -> bool:
        return not self.prefill

    @property
    def gpus(self) -> int:
        return self.prefill * self.prefill_ranks.ranks + self.decode * self.decode_ranks.ranks

    @property
    def order(self) -> tuple[float, ...]:
        """Colocated first, with short steps before long ones, and those before fixed chunks."""
        groups = self.prefill_ranks.dp_size, self.decode_ranks.dp_size
        return (
            not self.colocated,
            *groups,
            self.prefill,
            self.itl_target_ms or inf,
            self.chunk_tokens,
        )

    def __str__(self) -> str:
        prefill, decode = (
            f" ({describe(ranks)})" if ranks.ranks > 1 else ""
            for ranks in (self.prefill_ranks, self.decode_ranks)
        )
        if not self.colocated:
            return f"{self.prefill} prefill{prefill} : {self.decode} decode{decode}"
        if self.itl_target_ms:
            return f"{self.decode} colocated{decode}, steps of {self.itl_target_ms:g} ms"
        return f"{self.decode} colocated{decode}, chunks of {self.chunk_tokens}"


@dataclass(frozen=True)
class Deployment:
    """What all simulated fleets of a plan share."""

    settings: PlanSettings
    shape: Shape
    costs: Costs
    max_model_len: int

    def worker(self, ranks: Layout = ONE_GPU) -> "WorkerModel":
        return WorkerModel(self, ranks)


class WorkerModel:
    """The speed and the room of a worker whose `ranks` divide the model in one way."""

    def __init__(self, deployment: Deployment, ranks: Layout) -> None:
        flags, shape = deployment.settings, deployment.shape
        self.deployment, self.ranks, self.load = deployment, ranks, RankLoad(shape, ranks)
        self.step = deployment.costs.step_for(shape, ranks)
        self._collectives = Collectives(shape, ranks, flags.links, flags.max_running_requests)
        self._imbalance = flags.expert_imbalance if ranks.ep_size > 1 else 1

    @cached_property
    def _footprint(self) -> Footprint:
        flags = self.deployment.settings
        in_flight = self.steps_in_flight * flags.chunk_tokens
        return self.load.shape.cache_layout(flags.page_size).footprint(in_flight)

    @property
    def steps_in_flight(self) -> int:
        return STEPS_IN_FLIGHT + self.ranks.pp_size - 1

    @cached_property
    def room(self) -> int:
        """The KV tokens that memory allows each data-parallel group."""
        flags, costs = self.deployment.settings, self.deployment.costs
        limits = flags.max_running_requests, flags.chunk_tokens
        return costs.kv_tokens_for(self.load.shape, self.ranks, *limits)

    @cached_property
    def kv_tokens(self) -> int:
        flags = self.deployment.settings
        useful = flags.max_running_requests * self._footprint.as_tokens(
            self._footprint.pages_to_prefill(self.deployment.max_model_len)
        )
        return (flags.kv_tokens or min(self.room, useful)) // flags.page_size * flags.page_size

    @property
    def pages(self) -> int:
        """As many as a worker makes of --kv-tokens."""
        states = 2 if self.deployment.settings.kv_tokens else 0
        return self._footprint.pages(self.kv_tokens, self.kv_tokens, states)

    @cached_property
    def _graphs(self) -> list[int]:
        """Their sizes. The largest step has one of its own."""
        flags = self.deployment.settings
        largest = flags.max_running_requests + flags.chunk_tokens
        return sorted([*sizes_up_to(self.step.graph_tokens, 16), largest])

    @cached_property
    def rank_page_bytes(self) -> float:
        """One rank's part of a page."""
        whole = self.load.shape.cache_layout(self.deployment.settings.page_size).page_bytes
        return whole * self.load.kv_share / self.ranks.pp_size

    @property
    def host_pages(self) -> int:
        """The size of each group's host cache."""
        flags = self.deployment.settings
        gigabytes = flags.host_cache_gb / min(self.ranks.ranks, flags.gpus_per_host)
        gigabytes = gigabytes or (GPU_DEFAULTS.host_cache_gb if flags.kv_store_gb else 0)
        return int(gigabytes * 1e9 / self.rank_page_bytes)

    @property
    def longest(self) -> int:
        """The longest request that it takes."""
        return min(self.deployment.max_model_len, self._footprint.longest(self.pages))

    def rows_of(self, length: float) -> int:
        """How many requests of this length it can decode at once."""
        fitting = self.pages // self._footprint.pages_to_decode(round(length))
        return max(1, min(self.deployment.settings.max_running_requests, fitting))

    def work(self, step: Step) -> Work:
        cost, decodes, starts = self.step, step.decodes, step.starts
        if not (prompt_tokens := len(step.tokens) - decodes):
            return decodes, cost.decode_context(starts), 0, 0
        tokens = len(step.tokens)
        # As `CudaRunner` decides, but for a few long steps with experts that it cannot replay.
        reports = step.layer_groups and tokens > SHORT_STEP_TOKENS
        graphs = tokens <= cost.graph_tokens and not self.ranks.dp_attention
        whole = graphs and tokens <= GRAPH_TOKENS and not reports
        in_pieces = graphs and (tokens > GRAPH_TOKENS or cost.latent_forms)
        pairs = cost.chunks_context(starts[decodes:], step.counts[decodes:], tokens * whole)
        padding = -tokens % TILE_TOKENS if tokens > 2 * TILE_TOKENS else 0
        if in_pieces:
            padding = max(padding, self._graphs[bisect_left(self._graphs, tokens)] - tokens)
        multiplied: float = prompt_tokens + padding
        if not (whole or in_pieces):
            multiplied *= 1 - cost.skipped_share
        elif whole and not self.load.shape.latent:
            pairs *= GRAPH_ATTENTION
        return decodes, cost.decode_context(starts[:decodes]), multiplied, pairs

    def seconds(self, groups: Sequence[Work]) -> float:
        """For one pass through all stages. Data-parallel groups wait for the slowest of them."""
        if self.ranks.ranks == 1:
            return self.step.seconds(*groups[0])
        tokens = [work[0] + work[2] for work in groups]
        return (
            max(self.step.own_seconds(*work) for work in groups)
            + self.step.experts_seconds(sum(tokens) * self._imbalance)
            + self._collectives.seconds(max(tokens), any(work[2] for work in groups))
        )

    def loaded_seconds(self, work: Work) -> float:
        """The same, if every group has this work."""
        return self.seconds([work] * self.ranks.dp_size)

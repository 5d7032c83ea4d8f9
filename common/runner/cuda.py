"""Computes steps on a GPU. Launching a step never leaves the device waiting."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from common.distributed.pipeline import Pipeline
from common.kernels.cuda.backends import Needs, SparseNeeds, make_backend
from common.kernels.cuda.graphs import Graph
from common.kernels.cuda.inputs import (
    GroupShape,
    InputShape,
    aligned,
    carve,
    fill,
    length,
    most_pages,
)
from common.kernels.cuda.items import spare_chunk_items
from common.kernels.cuda.pointwise import embed
from common.kernels.cuda.sampling import SAMPLE_FIELDS, describe_samples, sample
from common.kernels.cuda.tiles import item_tokens, spare_items
from common.kernels.interface import Attention, KVCache
from common.lora.kernels import slots_of
from common.models.model import Model
from common.runner.activations import Gathered, Recorder, collect_activations
from common.runner.media import share_features, with_media, write_mrope
from common.runner.runner import Outcome, copy_pages, keys_of, pooled_result, share_tokens
from common.runner.scores import (
    Scores,
    collect_prompts,
    collect_samples,
    score_prompts,
    score_samples,
)
from common.sampling.logits import process_logits
from common.spec_decode.drafter import Drafter
from common.spec_decode.head import Head
from common.step import SHORT_STEP_TOKENS, BatchLimits, LayersDone, Step, StepResult

Value = TypeVar("Value")
Report = Callable[[int], None]
"""Takes the number of layers whose keys and values have been written."""
GraphKind = Literal["decodes", "whole", "pieces"]
"""The last two take chunks too."""


class _Graph(NamedTuple):
    shape: InputShape
    attend: Attention
    plain: Graph
    adapted: Graph | None = None
    """The same step with LoRA adapters."""


class CudaRunner:
    """`cache` may be replaced until the first graph is captured."""

    def __init__(
        self,
        model: Model,
        cache: KVCache,
        limits: BatchLimits,
        num_sms: int,
        backend: str = "auto",
        head: Head | None = None,
    ) -> None:
        self.cache, self.model, self._limits = cache, model, limits
        self._device, self._num_sms = model.embedding.device, num_sms
        # Not the default stream, on which Mooncake's copies would wait for whole steps.
        self._stream = torch.cuda.Stream(self._device)
        rows, tokens = limits.max_rows, limits.max_rows + limits.chunk_tokens
        self._needs = _needs(model, cache, tokens, limits.steps_in_flight)
        self.backend = make_backend(backend, cache, self._needs)
        self._embeds, self._samples = not model.ranks.layout.stage, model.ranks.layout.is_last_stage
        self.drafter = Drafter(head, model, limits) if head and self._samples else None
        self.lora = slots_of(model)

        largest = self._shape(tokens, rows, True)
        size = length(largest, most_pages(cache, limits)) + aligned(rows) * (1 + SAMPLE_FIELDS)
        self._inputs = torch.zeros(size, dtype=torch.int32, device=self._device)
        self._sampled = self._inputs.new_zeros(rows)
        self._sampled_before: Callable[[], list[int]] = list
        splits = [
            max(rows + group.spare, 2 * spare_chunk_items(view.kv_heads)) * view.kv_heads
            for group, view in zip(largest.groups, self._paged_groups, strict=True)
        ]
        self._counters = self._inputs.new_zeros(max(splits))
        self._hidden = model.embedding.new_zeros(tokens, model.spec.hidden_size)
        self._recorder = Recorder(model, limits)
        self.step_bytes = 0
        """What its graphs and its largest step take beside the weights and the pool."""
        self._graph_memory = torch.cuda.graph_pool_handle()
        self._graphs: dict[GraphKind, list[_Graph]] = defaultdict(list)
        """Smallest first."""
        self._draft_graphs: list[_Graph] = []
        self._last_event = torch.cuda.Event()
        self._spin = False
        """Whether to busy-wait for this step. Waking a thread takes up to 0.4 ms, which shows in
        the latency if the step is short and no other is in flight."""
        torch.cuda.synchronize(self._device)

    def enter_thread(self) -> None:
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(self._stream)

    @property
    def takes_graphs(self) -> bool:
        capturable = self.model.capturable and self.model.ranks.capturable
        return capturable and self.backend.graph_tokens > 0

    def capture(self, tokens: int, decodes: int, kind: GraphKind) -> None:
        """Record a graph for steps of up to so many tokens, so many of them in decode rows."""

        def forward(attend: Attention, report: Report) -> None:
            self._forward(shape, attend, None, report)

        chunks, in_pieces = kind != "decodes", kind == "pieces"
        shape = self._shape(tokens, decodes, chunks, in_pieces)
        self.model.ranks.begin_pass(0, tokens)
        self._record(self._graphs[kind], shape, forward, adapts=True, in_pieces=in_pieces)
        # Data-parallel ranks differ in their drafts, and NCCL wants all in one graph or none.
        if (drafter := self.drafter) and not chunks and not self.model.ranks.exchange:
            self._record(
                self._draft_graphs, shape, lambda attend, _: drafter.advance(tokens, attend)
            )

    @contextmanager
    def without_graphs(self) -> Iterator[None]:
        kept, self._graphs = self._graphs, defaultdict(list)
        try:
            yield
        finally:
            self._graphs = kept

    def drop_graphs(self) -> None:
        """Before the weights or the pool move. Steps then run without, until `capture`."""
        torch.cuda.synchronize(self._device)
        self._graphs, self._draft_graphs = defaultdict(list), []
        self._graph_memory = torch.cuda.graph_pool_handle()
        self.model.ranks.forget_graphs()
        self._hidden.zero_()  # A later pipeline stage captures on what is there.

    def launch(self, step: Step, expect: Callable[[Outcome], None]) -> None:
        def cached(layers: int) -> None:
            if layers in step.layer_groups:
                expect(self._when_done(lambda: LayersDone(layers)))

        graph = self._begin_pass(step)
        features = share_features(step, self.model) if step.media else None
        if step.mrope_rows:
            write_mrope(step, self.model, self.cache, self._limits)
        if self.drafter:
            replay = self._replay_draft if self._draft_graphs else None
            self.drafter.draft(step, lambda part: self._prepare_eager(part)[1], replay)
        if pipeline := self.model.ranks.pipeline:
            self._receive(step, pipeline, graph)
        copy_pages(step, self.cache)
        adapted = bool(self.lora and self.lora.begin(step))
        has_chunks = step.decodes < len(step.starts)
        if graph:
            shape, attend = graph.shape, graph.attend
            keep, samples = self._replay(graph, step, adapted, cached)
            self._spin = self._last_event.query()
            hidden = self._hidden[keep] if has_chunks else self._hidden[: step.decodes]
        else:
            self._spin = False
            shape, attend, keep, samples = self._prepare_eager(step)
            if features is not None:
                attend = with_media(attend, step, self.cache, features)
            whole = step.scored or step.recorded or self.drafter or adapted or self.model.pooler
            if whole or not self._samples:
                hidden = self._forward(shape, attend, None, cached)[keep]
            else:
                hidden = self._forward(shape, attend, keep, cached)
        if pipeline and not self._samples:
            pipeline.send(self._hidden[: len(step.tokens)])
            return expect(self._when_done(lambda: StepResult([], {})))
        read = self._finish(step, hidden, samples)
        if self.drafter:
            self.drafter.follow(step, self._hidden[: shape.tokens], self._sampled, attend)
            read = self._when_done(read)
        expect(read)

    def _begin_pass(self, step: Step) -> _Graph | None:
        """Returns the graph that is to compute the step, if any."""
        ranks, size = self.model.ranks, step.shared_size or step.size
        kind = self._graph_kind(step, size.tokens, size.has_chunks)
        graph = _fitting(self._graphs[kind], size.tokens) if kind and not step.media else None
        # Data-parallel ranks have graphs only for decoding. Short chunks use the sizes of those.
        like = _fitting(self._graphs["decodes"], size.tokens) if ranks.exchange else None
        ranks.begin_pass(step.real_tokens, like.shape.tokens if like else None)
        return graph

    def _graph_kind(self, step: Step, tokens: int, chunks: bool) -> GraphKind | None:
        backend, reports = self.backend, step.layer_groups and tokens > SHORT_STEP_TOKENS
        if not chunks:
            return None if reports else "decodes"
        if tokens <= backend.pieces_above:
            return None if reports else "whole"
        if tokens <= backend.whole_tokens and not reports and not backend.prefers_pieces(step):
            return "whole"
        return None if backend.wants_chunk_items(self.cache, step) else "pieces"

    def _receive(self, step: Step, pipeline: Pipeline, graph: _Graph | None) -> None:
        """Outside the graph, so that each stage can have graphs of its own."""
        share_tokens(step, pipeline, self._sampled)
        if graph and not self._embeds:  # Or padding would go through the layers again and again.
            self._hidden[len(step.tokens) : graph.shape.tokens].zero_()
        pipeline.receive(self._hidden[: len(step.tokens)])

    def _record(
        self,
        graphs: list[_Graph],
        shape: InputShape,
        compute: Callable[[Attention, Report], object],
        adapts: bool = False,
        in_pieces: bool = False,
    ) -> None:
        def record() -> Graph:
            compute(attend, _ignore)  # Compiles what the capture needs.
            graph = Graph(partial(compute, attend), self._graph_memory)
            graph.replay(_ignore)  # The first replay uploads the graph.
            return graph

        inputs, adapted = carve(self._inputs.zero_(), shape), None
        for group in inputs.groups:
            group.token_pages.fill_(-1)
        attend = self.backend.for_capture(self.cache, inputs, self._counters, in_pieces)
        if adapts and self.lora:
            with self.lora.forced():
                adapted = record()
        insort(graphs, _Graph(shape, attend, record(), adapted), key=_room)

    def _replay(
        self, graph: _Graph, step: Step, adapted: bool, report: Report
    ) -> tuple[Tensor, Tensor]:
        keep, samples = self._upload(step, graph.shape)
        self.backend.before_replay(graph.attend, step)
        recorded = graph.adapted if adapted else graph.plain
        assert recorded
        recorded.replay(report)
        return keep, samples

    def _replay_draft(self, part: Step) -> None:
        graph = _fitting(self._draft_graphs, len(part.tokens))
        assert graph, "there is one for the most rows that a step can have"
        self._replay(graph, part, False, _ignore)

    def _prepare_eager(self, step: Step) -> tuple[InputShape, Attention, Tensor, Tensor]:
        planned = not self.backend.wants_chunk_items(self.cache, step)
        shape = self._shape(
            len(step.tokens), step.decodes, step.decodes < len(step.starts), planned
        )
        keep, samples = self._upload(step, shape)
        attend = self.backend.eager(self.cache, carve(self._inputs, shape), self._counters, step)
        return shape, attend, keep, samples

    @property
    def _paged_groups(self) -> list[KVCache]:
        return [self.cache, self.cache.window] if self.cache.window else [self.cache]

    def _shape(self, tokens: int, decodes: int, chunks: bool, planned: bool = False) -> InputShape:
        """`planned` says that the back end has its own plan for the full group's chunks."""
        rows, cache, groups = min(tokens, self._limits.max_rows), self.cache, []
        for view in self._paged_groups:
            spare = spare_items(view.kv_heads, tokens, self._num_sms)
            items = tokens // item_tokens(view) + rows + spare_chunk_items(view.kv_heads)
            chunk_items = items if chunks and not (planned and view is cache) else 0
            tables = 1 if view is cache else cache.window_width
            groups.append(GroupShape(decodes + spare if decodes else 0, chunk_items, spare, tables))
        states = bool(cache.layout and cache.layout.spec.state)
        return InputShape(tokens, tuple(groups), states, bool(self._needs.sparse))

    def _upload(self, step: Step, shape: InputShape) -> tuple[Tensor, Tensor]:
        """Returns the indices of the tokens after which to sample, and each one's settings."""
        # torch hands pinned memory out again only when the copies from it have ended.
        staging = torch.empty(len(self._inputs), dtype=torch.int32, pin_memory=True)
        host, count = staging.numpy(), len(step.samples)
        keep_at = fill(host, shape, step, self.cache)
        samples_at = keep_at + aligned(count)
        end = samples_at + count * SAMPLE_FIELDS
        host[keep_at : keep_at + count] = np.array([*accumulate(step.counts)])[step.samples] - 1
        samples = describe_samples(step.samplings, keys_of(step), self._limits.vocab_size)
        host[samples_at:end] = samples.ravel()
        inputs = self._inputs[:end].copy_(staging[:end], non_blocking=True)
        return inputs[keep_at : keep_at + count], inputs[samples_at:].view(count, SAMPLE_FIELDS)

    def _forward(
        self,
        shape: InputShape,
        attend: Attention,
        keep: Tensor | None,
        report: Report,
    ) -> Tensor:
        def cached(layers: int) -> None:
            report(layers)
            if self.drafter:
                self.drafter.tap(hidden, layers - 1)

        hidden = self._hidden[: shape.tokens]
        if self._embeds:
            embed(carve(self._inputs, shape).tokens, self._sampled, self.model.embedding, hidden)
        return self.model.forward(hidden, attend, keep, cached)

    def _finish(self, step: Step, hidden: Tensor, samples: Tensor) -> Outcome:
        """All that follows the last layer. `hidden` has only the tokens that are sampled from."""
        if self.model.pooler and step.samples:
            (vectors,) = _download((self.model.pooler(step, self._hidden),))
            return self._when_done(partial(pooled_result, vectors))
        prompts = score_prompts(step, self._hidden, self.model.logits, self._limits.max_rows)
        gathered = _download(self._recorder.gather(step, self._hidden))
        read = self._sample(step, hidden, samples, _download(prompts))
        return partial(_with_activations, read, step, gathered) if gathered else read

    def _sample(self, step: Step, hidden: Tensor, samples: Tensor, prompts: Scores) -> Outcome:
        if not step.samples:
            return self._when_done(lambda: StepResult([], {}, collect_prompts(step, prompts)))
        logits, sampled = self.model.logits(hidden), self._sampled[: len(hidden)]
        states = step.current_logits_states(self._sampled_before)
        processed, failures = process_logits(logits, states)
        sample(processed, step.samplings, samples, sampled)
        del processed
        self.model.ranks.broadcast(sampled)
        tokens, scores = _download((sampled,))[0], _download(score_samples(step, logits, sampled))
        self._sampled_before = await_tokens = self._when_done(tokens.tolist)
        return lambda: StepResult(
            await_tokens(), collect_samples(step, scores), collect_prompts(step, prompts), failures
        )

    def _when_done(self, read: Callable[[], Value]) -> Callable[[], Value]:
        self._last_event = event = torch.cuda.Event(blocking=not self._spin)
        event.record()

        def wait() -> Value:
            event.synchronize()
            return read()

        return wait


def _needs(model: Model, cache: KVCache, tokens: int, in_flight: int) -> Needs:
    spec, latent, sparse = model.spec, model.spec.latent, None
    windows = not cache.window and any(map(spec.window, range(spec.layers)))
    latent_head = (latent.unrotated, latent.value) if latent else None
    if latent and latent.index_dim:
        sparse = SparseNeeds(latent.index_heads, latent.index_dim, latent.index_top_k)
    dtype, weights = model.embedding.dtype, spec.chosen_expert_weights / model.ranks.layout.tp_size
    return Needs(dtype, tokens, in_flight, windows, weights, latent_head, sparse)


def _with_activations(read: Outcome, step: Step, gathered: Gathered) -> StepResult:
    result = read()
    assert isinstance(result, StepResult)
    return result._replace(activations=collect_activations(step, gathered))


def _ignore(layers: int) -> None:
    pass


def _room(graph: _Graph) -> int:
    return graph.shape.tokens


def _fitting(graphs: list[_Graph], tokens: int) -> _Graph | None:
    at = bisect_left(graphs, tokens, key=_room)
    return graphs[at] if at < len(graphs) else None


def _download(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """They are valid once the device has got this far."""
    return tuple(tensor.to("cpu", non_blocking=True) for tensor in tensors)

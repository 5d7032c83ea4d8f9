"""Multi-head latent attention, by FlashInfer, with the keys' projection absorbed in the queries.

Long chunks of prompts go to `mla_prefill.py` instead.
"""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle

import flashinfer
import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.graphs import outside_graphs
from common.kernels.cuda.inputs import Inputs
from common.kernels.cuda.mla_prefill import RANK, ROTATED, ExpandedAttention, ExpansionPlanner
from common.kernels.cuda.pdl import SUPPORTED, await_previous, start_next
from common.kernels.interface import (
    FULL,
    DeltaWeights,
    IndexerWeights,
    KVCache,
    MLAWeights,
    Norm,
    View,
)
from common.step import Step

TILE_QUERIES = 64
"""FlashInfer's tile of tokens times heads. It takes two at once if the average row has more."""
MOST_TILES = 15_000
"""FlashInfer's plan has room for 16,384, with the pieces of split rows, and does not check."""
WORKSPACE_BYTES = 64 << 20
PLANS_IN_FLIGHT = 4


def latent_obstacle(cache: KVCache, dtype: torch.dtype, index_dim: int = 0) -> str | None:
    """Why the kernels cannot attend to this cache."""
    rotated, heads = cache.rope.shape[1], cache.query_heads
    if cache.pool.dtype != dtype:
        return "its latent attention takes no FP8 cache"
    if (sizes := (cache.head_dim - index_dim - rotated, rotated)) != (RANK, ROTATED):
        return f"its latent attention needs rank and rotated size {RANK, ROTATED}, not {sizes}"
    # FlashInfer's causal bound is rounded down for a token whose heads lie in two tiles.
    if 2 * TILE_QUERIES % heads:
        return f"its latent attention needs a power of two up to 128 heads a rank, not {heads}"
    return None


class MLAPlanner:
    """One plan at a time, which lies in device memory at a fixed place, where graphs read it."""

    def __init__(self, cache: KVCache, expansions: ExpansionPlanner | None) -> None:
        self._heads, self._page_size = cache.query_heads, cache.page_size
        self._dtype, self._expansions = cache.pool.dtype, expansions
        self.tokens = self.absorbed = 0
        """The step's, and how many at its start take the absorbed form."""
        self.expanded: ExpandedAttention | None = None
        workspace = cache.pool.new_empty(WORKSPACE_BYTES, dtype=torch.uint8)
        self.wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace)
        # A plan waits in pinned memory until the GPU gets to its step, and the wrapper has one.
        pinned = self.wrapper._pin_memory_int_workspace_buffer
        self._staging = cycle(
            [
                (torch.empty_like(pinned, pin_memory=True), torch.cuda.Event())
                for _ in range(PLANS_IN_FLIGHT)
            ]
        )

    def plan(self, step: Step, pages: Tensor, graphed: bool) -> None:
        """`pages` will hold `step.pages` on the device. A graph holds only the absorbed form."""
        self.expanded = self._expansions.plan(step) if self._expansions and not graphed else None
        rows = self.expanded.first if self.expanded else len(step.counts)
        self.tokens, self.absorbed = len(step.tokens), sum(step.counts[:rows])
        if rows:
            self._plan_absorbed(step, rows, pages, graphed)

    def _plan_absorbed(self, step: Step, rows: int, pages: Tensor, graphed: bool) -> None:
        counts, starts, tokens = step.counts[:rows], step.starts[:rows], self.absorbed
        queries = tokens * self._heads
        if queries // (2 * TILE_QUERIES) + 2 * rows > MOST_TILES:
            raise ValueError("the step is too large for latent attention: lower --chunk-tokens")
        # A graph fixes the launch, which follows the average row. Empty rows hold that down.
        narrow = graphed and self._heads <= TILE_QUERIES
        room = max(rows, triton.cdiv(queries, TILE_QUERIES)) if narrow else rows
        table = torch.zeros(3, room + 1, dtype=torch.int32, pin_memory=True)
        bounds, page_starts, lengths = table.numpy()
        bounds[1 : rows + 1], bounds[rows + 1 :] = [*accumulate(counts)], tokens
        page_starts[:rows], lengths[:rows] = step.page_starts[:rows], np.add(starts, counts)
        pinned, copied = next(self._staging)
        copied.synchronize()
        self.wrapper._pin_memory_int_workspace_buffer = pinned
        self.wrapper.plan(
            *(table[0], table[1], pages, table[2, :room]),
            *(self._heads, RANK, ROTATED, self._page_size),
            causal=True,
            sm_scale=1.0,
            q_data_type=self._dtype,
            kv_data_type=self._dtype,
        )
        copied.record()


class LatentOnly:
    """The part of `Attention` that a cache of latents does not have."""

    def __call__(
        self, layer: int, qkv: Tensor, qk_norms: tuple[Norm, Norm] | None, view: View = FULL
    ) -> Tensor:
        raise ValueError("this cache holds latents, not keys and values")

    def recurrent(self, layer: int, qkvz: Tensor, ba: Tensor, weights: DeltaWeights) -> Tensor:
        raise ValueError("this cache holds latents, not recurrent states")


@dataclass(frozen=True)
class MLAAttention(LatentOnly):
    """For the step that `planner` has planned last."""

    cache: KVCache
    inputs: Inputs[Tensor]
    planner: MLAPlanner
    graphed: bool = False
    """Whether a graph holds all of it. Otherwise it attends between a graph's pieces, if in any."""

    @property
    def positions(self) -> Tensor:
        return self.inputs.positions

    def select(
        self, layer: int, queries: Tensor, keys: Tensor, weights: Tensor, indexer: IndexerWeights
    ) -> None:
        raise ValueError("this cache holds no indexer's keys")

    def latent(self, layer: int, queries: Tensor, compressed: Tensor, latent: MLAWeights) -> Tensor:
        cache, tokens, (heads, plain, _) = self.cache, len(queries), latent.keys.shape
        by_head = queries.unflatten(1, (heads, -1))
        pool = cache.pool[:, cache.locate(layer).layer, 0, :, 0]
        out = queries.new_empty(tokens, heads, latent.values.shape[1])
        blank = queries.new_empty(tokens, heads, RANK) if self.graphed else out
        rotate_and_cache_latent(
            pool, cache.rope, self.inputs, queries, compressed, latent, by_head[:, :, plain:], blank
        )
        if self.graphed:
            self._absorb(pool, latent, by_head, blank, out)
        else:
            outside_graphs(partial(self._attend, pool, latent), by_head, out)
        return out.flatten(1)

    def _attend(self, pool: Tensor, latent: MLAWeights, queries: Tensor, out: Tensor) -> None:
        if count := self.planner.absorbed:
            mixed = queries.new_empty(count, queries.shape[1], RANK)
            self._absorb(pool, latent, queries[:count], mixed, out[:count])
            del mixed  # The warm-up has measured the memory of one form at a time.
        if expanded := self.planner.expanded:
            rest = slice(count, self.planner.tokens)
            expanded(pool, queries[rest], latent, out[rest])

    def _absorb(
        self, pool: Tensor, latent: MLAWeights, queries: Tensor, mixed: Tensor, out: Tensor
    ) -> None:
        heads, plain, _ = latent.keys.shape
        unrotated, rotated = queries.split([plain, ROTATED], dim=2)
        absorbed = queries.new_empty(heads, len(queries), RANK)
        absorbed.baddbmm_(unrotated.transpose(0, 1), latent.keys, beta=0, alpha=latent.scale)
        cached = pool.split([RANK, ROTATED], dim=2)
        self.planner.wrapper.run(absorbed.transpose(0, 1), rotated, *cached, out=mixed)
        torch.bmm(mixed.transpose(0, 1), latent.values.mT, out=out.transpose(0, 1))


def rotate_and_cache_latent(
    pool: Tensor,
    rope: Tensor,
    inputs: Inputs[Tensor],
    queries: Tensor,
    compressed: Tensor,
    latent: MLAWeights,
    rotated: Tensor,
    blank: Tensor | None = None,
) -> None:
    """`pool` is the layer's, and `rotated` takes the last part of the queries.

    Padding gets zeros in `blank`, which is contiguous and has a row for each token.
    """
    _rotate_and_cache_latent[(len(queries),)](
        *(queries, compressed, latent.norm.weight, latent.norm.eps, latent.scale, rope),
        *(inputs.positions, inputs.token_pages, pool, rotated, blank, queries.stride(0)),
        *(*rotated.stride()[:2], compressed.stride(0), *pool.stride()[:2], pool.shape[1]),
        *(*latent.keys.shape, ROTATED, 0 if blank is None else blank.stride(0)),
        launch_pdl=SUPPORTED,
    )


@triton.jit
def _rotate_and_cache_latent(
    queries: tl.tensor,
    compressed: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    pool: tl.tensor,
    rotated: tl.tensor,
    blank: tl.tensor,
    QUERIES_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    COMPRESSED_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    RANK: tl.constexpr,
    ROTATED: tl.constexpr,
    BLANK: tl.constexpr,
) -> None:
    """Caches a token's latent and rotated key, and rotates and scales its queries' last part."""
    start_next()
    HALF: tl.constexpr = ROTATED // 2
    token, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, RANK)
    position, page = tl.load(positions + token), tl.load(pages + token)
    half, heads = tl.arange(0, HALF)[None, :], tl.arange(0, HEADS)[:, None]
    angles = rope + position * ROTATED + half
    cos, sin, gains = tl.load(angles), tl.load(angles + HALF), tl.load(gain + ranks).to(tl.float32)
    await_previous()

    source = queries + token * QUERIES_STRIDE + heads * (PLAIN + ROTATED) + PLAIN + half
    target = rotated + token * TOKEN_STRIDE + heads * HEAD_STRIDE + half
    _rotate(source, target, cos * scale, sin * scale, HALF)
    if page >= 0:
        row = compressed + token * COMPRESSED_STRIDE
        cached = pool + page.to(tl.int64) * PAGE_STRIDE + position % PAGE * SLOT_STRIDE
        values = tl.load(row + ranks).to(tl.float32)
        tl.store(cached + ranks, values * tl.rsqrt(tl.sum(values * values) / RANK + eps) * gains)
        _rotate(row + RANK + half, cached + RANK + half, cos, sin, HALF)
    elif blank is not None:
        # Nothing attends for padding. Rows that are all alike choose the same few experts.
        for first in range(0, BLANK, RANK):
            tl.store(blank + token * BLANK + first + ranks, 0.0, first + ranks < BLANK)


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, cos: tl.tensor, sin: tl.tensor, HALF: tl.constexpr
) -> None:
    low, high = tl.load(source).to(tl.float32), tl.load(source + HALF).to(tl.float32)
    tl.store(target, low * cos - high * sin)
    tl.store(target + HALF, high * cos + low * sin)

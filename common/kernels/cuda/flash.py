"""Attention for long chunks of prompts, by FlashInfer: FlashAttention 3 on Hopper, else 2."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, cycle

import flashinfer
import torch
import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.graphs import outside_graphs
from common.kernels.cuda.paged import gates_at, weigh
from common.kernels.interface import KVCache, View
from common.step import Step

HEAD_DIMS = (64, 128, 256)
WORKSPACE_BYTES = 128 << 20
WEIGH_VALUES = 4096
"""The results that one program of `_weigh` takes."""

ChunkAttention = Callable[[int, Tensor, Tensor, View], None]
"""Takes the layer, the chunks' rotated QKV, where to put the result, and the layer's view."""


class Flash:
    def __init__(self, device: torch.device, dtype: torch.dtype, steps_in_flight: int) -> None:
        self._dtype = dtype
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        # A wrapper's plan waits in its pinned buffer until the GPU gets to that step.
        self._unpaged, self._paged = (
            cycle([wrapper(workspace) for _ in range(steps_in_flight)])
            for wrapper in (
                flashinfer.BatchPrefillWithRaggedKVCacheWrapper,
                flashinfer.BatchPrefillWithPagedKVCacheWrapper,
            )
        )

    def takes(self, cache: KVCache, step: Step) -> bool:
        """Whether the step has chunks, and FlashInfer a kernel for them."""
        readable = cache.pool.dtype == self._dtype or _needs_no_pages(step)
        return step.decodes < len(step.starts) and cache.head_dim in HEAD_DIMS and readable

    def plan(self, cache: KVCache, step: Step) -> ChunkAttention | None:
        """For the step's chunks. None if FlashInfer has no kernel for them."""
        starts, counts = step.starts[step.decodes :], step.counts[step.decodes :]
        if not self.takes(cache, step):
            return None
        bounds = _ints([0, *accumulate(counts)])
        heads = cache.query_heads, cache.kv_heads, cache.head_dim
        if _needs_no_pages(step):
            unpaged = next(self._unpaged)
            unpaged.plan(bounds, bounds, *heads, causal=True, q_data_type=self._dtype)
            return partial(_run, cache, unpaged.run, False)
        paged, size, first = next(self._paged), cache.page_size, step.page_starts[step.decodes]
        paged.plan(
            bounds,
            _ints([*step.page_starts[step.decodes :], len(step.pages)]) - first,
            _ints(step.pages[first:]),
            (_ints(starts) + _ints(counts) - 1) % size + 1,
            *(*heads, size),
            causal=True,
            q_data_type=self._dtype,
        )
        return partial(_run, cache, paged.run, True)


class FlashBetweenPieces:
    """A `ChunkAttention` for graphs. It is given all tokens, decode rows and padding too."""

    def __init__(self, flash: Flash, cache: KVCache) -> None:
        self._flash, self._cache = flash, cache
        self._planned: ChunkAttention | None = None
        self._chunks = slice(0)

    def plan(self, step: Step) -> None:
        self._planned = self._flash.plan(self._cache, step)
        self._chunks = slice(step.decodes, len(step.tokens))

    def __call__(self, layer: int, qkv: Tensor, out: Tensor, view: View) -> None:
        outside_graphs(partial(self._attend, layer, view), qkv, out)

    def _attend(self, layer: int, view: View, qkv: Tensor, out: Tensor) -> None:
        if self._planned:  # There is only padding before the first step.
            self._planned(layer, qkv[self._chunks], out[self._chunks], view)


def _needs_no_pages(step: Step) -> bool:
    """Whether the chunks can read the step's own QKV, which is faster."""
    return not any(step.starts[step.decodes :]) and not step.chunks_mix_adapters


def _run(
    cache: KVCache,
    run: Callable[..., tuple[Tensor, Tensor]],
    paged: bool,
    layer: int,
    qkv: Tensor,
    out: Tensor,
    view: View,
) -> None:
    """FlashInfer's kernels know neither sinks nor gates, so another kernel applies those."""
    q, k, v = cache.split(qkv)
    cached = (cache.pool[:, layer],) if paged else (k, v)
    results = run(q, *cached, out=out, return_lse=view.sinks is not None)
    if view.sinks is not None or view.gated:
        logs = None if view.sinks is None else results[1]
        queries, here = len(out) * cache.query_heads, WEIGH_VALUES // cache.head_dim
        _weigh[(triton.cdiv(queries, here),)](
            *(out, logs, view.sinks, qkv, queries, qkv.stride(0), cache.query_heads),
            *(cache.head_dim, gates_at(cache, view), here),
        )


@triton.jit(do_not_specialize=["count"])
def _weigh(
    out: tl.tensor,
    logs: tl.tensor,
    sinks: tl.tensor,
    qkv: tl.tensor,
    count: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GATES: tl.constexpr,
    HERE: tl.constexpr,
) -> None:
    queries = tl.program_id(0) * HERE + tl.arange(0, HERE)[:, None]
    places, present = out + queries.to(tl.int64) * DIM + tl.arange(0, DIM)[None, :], queries < count
    mixed = tl.load(places, present).to(tl.float32)
    sums = 0.0 if logs is None else tl.load(logs + queries, present)
    rows = qkv + (queries // HEADS).to(tl.int64) * QKV_STRIDE
    tl.store(places, weigh(mixed, sums, sinks, rows, queries % HEADS, present, GATES), present)


def _ints(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)

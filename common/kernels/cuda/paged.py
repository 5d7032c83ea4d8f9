"""Causal attention over the paged pool, driven by a list of items in device memory.

An item is a few consecutive tokens of one row, and a span of that row's cache. The launch does not
depend on the rows' lengths, so it can be replayed from a CUDA graph with no planning but the list.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from common.kernels.cuda.overlap import SUPPORTED, arrives_last, await_previous, start_next
from common.kernels.interface import KVCache

Ints = NDArray[np.int32]

ITEM_FIELDS = 8
"""First token, tokens, first position, start of the row's pages, the span's begin and end, and
for a row that is split into spans, its first item and their number. All zeros is padding."""
SHORTEST_SPAN = 128
SPAN_STEP = 64
LOG2_E = 1.4426950408889634


class PagedTile(NamedTuple):
    queries: int
    """Tokens times the heads that share a KV head."""
    keys: int
    warps: int
    stages: int


def decode_items(positions: Ints, page_starts: Ints, spare: int) -> Ints:
    """For rows of one token. Long ones are split to fill the GPU, by at most `spare` items."""
    lengths = positions + 1
    longest = max(SHORTEST_SPAN, -(-int(lengths.sum()) // spare))
    splits = -(-lengths // longest)
    spans = -(-lengths // (splits * SPAN_STEP)) * SPAN_STEP
    splits = -(-lengths // spans)
    row, index = _enumerate(splits)
    begins = index * spans[row]
    ends = np.minimum(begins + spans[row], lengths[row])
    first = np.arange(len(row)) - index
    fields = row, np.ones_like(row), positions[row], page_starts[row], begins, ends, first
    return np.stack([*fields, splits[row]], axis=1, dtype=np.int32)


def chunk_items(firsts: Ints, starts: Ints, counts: Ints, page_starts: Ints, tokens: int) -> Ints:
    """For rows of many tokens, at most `tokens` an item. The longest items come first."""
    row, index = (array[::-1] for array in _enumerate(-(-counts // tokens)))
    offsets, zeros = index * tokens, np.zeros_like(row)
    positions, sizes = starts[row] + offsets, np.minimum(tokens, counts[row] - offsets)
    fields = firsts[row] + offsets, sizes, positions, page_starts[row], zeros, positions + sizes
    return np.stack([*fields, zeros, zeros + 1], axis=1, dtype=np.int32)


def _enumerate(counts: Ints) -> tuple[Ints, Ints]:
    """For each of `counts[row]` items of each row: the row, and the item's index in it."""
    row = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return row, (np.arange(len(row)) - (np.cumsum(counts) - counts)[row]).astype(np.int32)


def attend(
    cache: KVCache,
    layer: int,
    qkv: Tensor,
    items: Tensor,
    pages: Tensor,
    out: Tensor,
    tile: PagedTile,
    counters: Tensor | None = None,
    window: int | None = None,
) -> None:
    """Split rows need `counters`: zeros, one for each item and KV head."""
    group, programs = cache.group, len(items) * cache.kv_heads
    group_block = triton.next_power_of_2(group)
    partial = sums = None
    if counters is not None:
        partial = qkv.new_empty(programs, group_block, cache.head_dim, dtype=torch.float32)
        sums = qkv.new_empty(programs, group_block, dtype=torch.float32)
    _attend[(programs,)](
        *(qkv, cache.pool, items, pages, out, partial, sums, counters, layer),
        *(cache.head_dim**-0.5 * LOG2_E, cache.pool.shape[1], cache.page_size, cache.kv_heads),
        *(group, group_block, cache.head_dim, tile.queries, min(tile.keys, cache.page_size)),
        *(ITEM_FIELDS, window),
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=SUPPORTED,
    )


@triton.jit(do_not_specialize=["layer"])
def _attend(
    qkv: tl.tensor,
    pool: tl.tensor,
    items: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    sums: tl.tensor,
    counters: tl.tensor,
    layer: tl.tensor,
    SCALE: tl.constexpr,
    LAYERS: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FIELDS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    start_next()
    program = tl.program_id(0)
    item, head = items + program // KV_HEADS * FIELDS, program % KV_HEADS
    token, count, position = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
    table, begin, end = pages + tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    first, splits = tl.load(item + 6) * KV_HEADS + head, tl.load(item + 7)
    # Padding leaves at once, to make room for the next kernel.
    if count > 0 or program == 0:
        await_previous()
    if count == 0:
        return

    lanes, dims, keys = tl.arange(0, QUERIES), tl.arange(0, DIM)[None, :], tl.arange(0, KEYS)
    offsets, heads = (lanes // GROUP)[:, None], (head * GROUP + lanes % GROUP)[:, None]
    present = offsets < count
    query_places = ((token + offsets) * (GROUP + 2) * KV_HEADS + heads) * DIM + dims
    queries = tl.load(qkv + query_places, present, 0.0)
    last_visible = position + tl.minimum(offsets, count - 1)
    block = pool + (keys[:, None] * KV_HEADS + head) * DIM + dims
    if WINDOW is not None:
        begin = tl.maximum(begin, tl.maximum(position - WINDOW + 1, 0) // KEYS * KEYS)
    # With a window, a query may see none of a block or of a span, and -inf less -inf is NaN.
    highest = tl.full([QUERIES], float("-inf") if WINDOW is None else -1e30, tl.float32)
    weight, mixed = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, DIM], tl.float32)
    for at in range(begin, end, KEYS):
        slot = (tl.load(table + at // PAGE).to(tl.int64) * LAYERS + layer) * 2 * PAGE + at % PAGE
        # Beyond a row's end lies anything, and a NaN would spread even with a weight of zero.
        cached, written = block + slot * (KV_HEADS * DIM), (at + keys < end)[:, None]
        k = tl.load(cached, written, 0.0).to(queries.dtype)
        v = tl.load(cached + PAGE * KV_HEADS * DIM, written, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(k)) * SCALE
        scores = tl.where(at + keys[None, :] <= last_visible, scores, float("-inf"))
        if WINDOW is not None:
            scores = tl.where(at + keys[None, :] > last_visible - WINDOW, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        shares, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        weight = weight * shrink + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(v.dtype), v, mixed * shrink[:, None])
        highest = higher
    if WINDOW is not None:
        weight = tl.where(weight == 0, 1.0, weight)
    mixed /= weight[:, None]

    if counters is not None:  # noqa: SIM102 (decided at compile time)
        if splits > 1:
            mine = program * GROUP_BLOCK + lanes
            tl.store(partial + mine[:, None] * DIM + dims, mixed, (lanes < GROUP_BLOCK)[:, None])
            tl.store(sums + mine, highest + tl.log2(weight), lanes < GROUP_BLOCK)
            if arrives_last(counters + first, splits):
                whole = _join_spans(partial, sums, first, splits, KV_HEADS, GROUP_BLOCK, DIM)
                members = tl.arange(0, GROUP_BLOCK)[:, None]
                places = out + ((token * KV_HEADS + head) * GROUP + members) * DIM + dims
                tl.store(places, whole, members < GROUP)
            return
    tl.store(out + ((token + offsets) * GROUP * KV_HEADS + heads) * DIM + dims, mixed, present)


@triton.jit
def _join_spans(
    partial: tl.tensor,
    sums: tl.tensor,
    first: tl.tensor,
    splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Average the spans' results, each weighted by its sum of exponentials."""
    AT_ONCE: tl.constexpr = 4
    highest = tl.full([GROUP_BLOCK], float("-inf"), tl.float32)
    weight, mixed = tl.zeros([GROUP_BLOCK], tl.float32), tl.zeros([GROUP_BLOCK, DIM], tl.float32)
    for at in range(0, splits, AT_ONCE):
        spans = at + tl.arange(0, AT_ONCE)[:, None]
        rows = (first + spans * KV_HEADS) * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)[None, :]
        logs = tl.load(sums + rows, spans < splits, float("-inf"), cache_modifier=".cg")
        places = partial + rows[:, :, None] * DIM + tl.arange(0, DIM)[None, None, :]
        parts = tl.load(places, (spans < splits)[:, :, None], 0.0, cache_modifier=".cg")
        higher = tl.maximum(highest, tl.max(logs, 0))
        shares, shrink = tl.exp2(logs - higher[None, :]), tl.exp2(highest - higher)
        weight = weight * shrink + tl.sum(shares, 0)
        mixed = mixed * shrink[:, None] + tl.sum(parts * shares[:, :, None], 0)
        highest = higher
    return mixed / weight[:, None]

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

from common.kernels.cuda.pdl import SUPPORTED, arrives_last, await_previous, start_next
from common.kernels.interface import KVCache

Ints = NDArray[np.int32]

ITEM_FIELDS = 8
"""First token, tokens, first position, start of the row's pages, the span's begin and end, and
for a row that is split into spans, its first item and their number. All zeros is padding."""
SHORTEST_SPAN = 128
SHORTEST_CHUNK_SPAN = 1024
SPAN_STEP = 64
CHUNK_PROGRAMS = 384
"""Chunks are split until they make about so many programs: three for each SM of a large GPU."""
LOG2_E = 1.4426950408889634


class PagedTile(NamedTuple):
    queries: int
    """Tokens times the heads that share a KV head."""
    keys: int
    warps: int
    stages: int


def decode_items(positions: Ints, page_starts: Ints, spare: int) -> Ints:
    """For rows of one token. Long ones are split to fill the GPU, by at most `spare` items."""
    rows = np.arange(len(positions), dtype=np.int32)
    return _split(rows, np.ones_like(rows), positions, page_starts, spare, SHORTEST_SPAN)


def chunk_items(
    firsts: Ints, starts: Ints, counts: Ints, page_starts: Ints, tokens: int, spare: int
) -> Ints:
    """For rows of many tokens, at most `tokens` an item. The longest items come first.

    A few tokens after a long context are split like decode rows. Those splits are therefore among
    the first `2 * spare` items.
    """
    row, index = _enumerate(-(-counts // tokens))
    order = np.argsort(-starts[row] - index * tokens, kind="stable")
    row, offsets = row[order], index[order] * tokens
    positions, sizes = starts[row] + offsets, np.minimum(tokens, counts[row] - offsets)
    fields = firsts[row] + offsets, sizes, positions, page_starts[row]
    return _split(*fields, spare, SHORTEST_CHUNK_SPAN)


def spare_chunk_items(kv_heads: int) -> int:
    return max(1, CHUNK_PROGRAMS // kv_heads)


def _split(
    firsts: Ints, sizes: Ints, positions: Ints, page_starts: Ints, spare: int, shortest: int
) -> Ints:
    """Each span begins within what the item's first token sees, and the last holds all others."""
    lengths = positions + 1
    longest = max(shortest, -(-int(lengths.sum()) // spare))
    splits = -(-lengths // longest)
    spans = -(-lengths // (splits * SPAN_STEP)) * SPAN_STEP
    splits = -(-lengths // spans)
    row, index = _enumerate(splits)
    begins, parts = index * spans[row], splits[row]
    ends = np.where(index + 1 < parts, begins + spans[row], (positions + sizes)[row])
    first = np.arange(len(row)) - index
    fields = firsts[row], sizes[row], positions[row], page_starts[row], begins, ends, first, parts
    return np.stack(fields, axis=1, dtype=np.int32)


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
    counters: Tensor,
    window: int | None = None,
    chunks: bool = False,
) -> None:
    """`counters` are zeros, one for each KV head of each item that may be a split."""
    group, programs = cache.group, len(items) * cache.kv_heads
    split, kept = programs, triton.next_power_of_2(group)
    if chunks:
        split, kept = (
            min(programs, 2 * spare_chunk_items(cache.kv_heads) * cache.kv_heads),
            tile.queries,
        )
    partial = qkv.new_empty(split, kept, cache.head_dim, dtype=torch.float32)
    sums = qkv.new_empty(split, kept, dtype=torch.float32)
    _attend[(programs,)](
        *(qkv, cache.pool, items, pages, out, partial, sums, counters, layer),
        *(cache.head_dim**-0.5 * LOG2_E, cache.pool.shape[1], cache.page_size, cache.kv_heads),
        *(group, kept, cache.head_dim, tile.queries, min(tile.keys, cache.page_size)),
        *(ITEM_FIELDS, window, chunks),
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
    KEPT: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FIELDS: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """A split keeps the results of its first `KEPT` queries, which are all that it can have."""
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
    for MASKED in tl.static_range(0 if CHUNKS and WINDOW is None else 1, 2):
        # The blocks that all of a chunk's queries see whole come first, and need no mask.
        until = end if MASKED else tl.maximum(begin, tl.minimum(end, position + 1) // KEYS * KEYS)
        for at in range(begin, until, KEYS):
            page = tl.load(table + at // PAGE).to(tl.int64)
            cached = block + ((page * LAYERS + layer) * 2 * PAGE + at % PAGE) * (KV_HEADS * DIM)
            # Beyond a row's end lies anything, and a NaN would spread even with a weight of zero.
            written = (at + keys < end)[:, None] if MASKED else tl.full([1, 1], True, tl.int1)
            k = tl.load(cached, written, 0.0).to(queries.dtype)
            v = tl.load(cached + PAGE * KV_HEADS * DIM, written, 0.0).to(queries.dtype)
            scores = tl.dot(queries, tl.trans(k))
            if MASKED:
                scores = tl.where(at + keys[None, :] <= last_visible, scores, float("-inf"))
            if WINDOW is not None:
                scores = tl.where(at + keys[None, :] > last_visible - WINDOW, scores, float("-inf"))
            higher = tl.maximum(highest, tl.max(scores, 1) * SCALE)
            shares, shrink = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(highest - higher)
            weight = weight * shrink + tl.sum(shares, 1)
            mixed = tl.dot(shares.to(v.dtype), v, mixed * shrink[:, None])
            highest = higher
        begin = until
    if WINDOW is not None:
        weight = tl.where(weight == 0, 1.0, weight)
    mixed /= weight[:, None]

    if splits > 1:
        mine = program * KEPT + lanes
        tl.store(partial + mine[:, None] * DIM + dims, mixed, (lanes < KEPT)[:, None])
        tl.store(sums + mine, highest + tl.log2(weight), lanes < KEPT)
        if arrives_last(counters + first, splits):
            whole = _join_spans(partial, sums, first, splits, KV_HEADS, KEPT, DIM)
            kept = tl.arange(0, KEPT)[:, None]
            row = ((token + kept // GROUP) * KV_HEADS + head) * GROUP + kept % GROUP
            tl.store(out + row * DIM + dims, whole, kept // GROUP < count)
        return
    tl.store(out + ((token + offsets) * GROUP * KV_HEADS + heads) * DIM + dims, mixed, present)


@triton.jit
def _join_spans(
    partial: tl.tensor,
    sums: tl.tensor,
    first: tl.tensor,
    splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    KEPT: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Average the spans' results, each weighted by its sum of exponentials."""
    AT_ONCE: tl.constexpr = 4 if KEPT <= 16 else 1
    highest = tl.full([KEPT], float("-inf"), tl.float32)
    weight, mixed = tl.zeros([KEPT], tl.float32), tl.zeros([KEPT, DIM], tl.float32)
    for at in range(0, splits, AT_ONCE):
        spans = at + tl.arange(0, AT_ONCE)[:, None]
        rows = (first + spans * KV_HEADS) * KEPT + tl.arange(0, KEPT)[None, :]
        logs = tl.load(sums + rows, spans < splits, float("-inf"), cache_modifier=".cg")
        places = partial + rows[:, :, None] * DIM + tl.arange(0, DIM)[None, None, :]
        parts = tl.load(places, (spans < splits)[:, :, None], 0.0, cache_modifier=".cg")
        higher = tl.maximum(highest, tl.max(logs, 0))
        shares, shrink = tl.exp2(logs - higher[None, :]), tl.exp2(highest - higher)
        weight = weight * shrink + tl.sum(shares, 0)
        mixed = mixed * shrink[:, None] + tl.sum(parts * shares[:, :, None], 0)
        highest = higher
    return mixed / weight[:, None]

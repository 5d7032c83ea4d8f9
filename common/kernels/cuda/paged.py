"""Causal attention over the paged pool, driven by a list of items in device memory.

The launch does not depend on the rows' lengths, so it can be replayed from a CUDA graph with no
planning but the list, which `items` makes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.items import ITEM_FIELDS, spare_chunk_items
from common.kernels.cuda.pdl import SUPPORTED, arrives_last, await_previous, start_next
from common.kernels.interface import FULL, KVCache, View

LOG2_E = 1.4426950408889634
_LOG2_E = tl.constexpr(LOG2_E)


class PagedTile(NamedTuple):
    queries: int
    """Tokens times the heads that share a KV head."""
    keys: int
    warps: int
    stages: int


def attend(
    cache: KVCache,
    layer: int,
    qkv: Tensor,
    items: Tensor,
    pages: Tensor,
    out: Tensor,
    tile: PagedTile,
    counters: Tensor,
    view: View = FULL,
    chunks: bool = False,
    table: tuple[int, int] = (0, 1),
) -> None:
    """`counters` are zeros, one for each KV head of each item that may be a split.

    `table` is which block table the layer has, and of how many that alternate in `pages`.
    """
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
        *(qkv, cache.pool, items, pages, out, partial, sums, counters, view.sinks, layer),
        *table,
        *(cache.head_dim**-0.5 * LOG2_E, qkv.stride(0), *cache.pool.stride()[:2], cache.page_size),
        *(cache.kv_heads, group, kept, cache.head_dim, tile.queries),
        *(min(tile.keys, cache.page_size), ITEM_FIELDS, view.window, view.chunked),
        *(gates_at(cache, view), chunks),
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=SUPPORTED,
    )


def gates_at(cache: KVCache, view: View) -> int:
    """How many columns after a query its gate lies, or 0 without gates."""
    return (cache.query_heads + 2 * cache.kv_heads) * cache.head_dim if view.gated else 0


@triton.jit(do_not_specialize=["layer", "table"])
def _attend(
    qkv: tl.tensor,
    pool: tl.tensor,
    items: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    sums: tl.tensor,
    counters: tl.tensor,
    sinks: tl.tensor,
    layer: tl.tensor,
    table: tl.tensor,
    TABLES: tl.constexpr,
    SCALE: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    LAYER_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEPT: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FIELDS: tl.constexpr,
    WINDOW: tl.constexpr,
    ALIGNED: tl.constexpr,
    GATES: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """A split keeps the results of its first `KEPT` queries, which are all that it can have.

    An ALIGNED window does not slide, but begins at the last multiple of its size.
    """
    start_next()
    program = tl.program_id(0)
    item, head = items + program // KV_HEADS * FIELDS, program % KV_HEADS
    token, count, position = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
    pages += tl.load(item + 3) * TABLES + table
    begin, end = tl.load(item + 4), tl.load(item + 5)
    first, splits = tl.load(item + 6) * KV_HEADS + head, tl.load(item + 7)
    # Padding leaves at once, to make room for the next kernel.
    if count > 0 or program == 0:
        await_previous()
    if count == 0:
        return

    lanes, dims, keys = tl.arange(0, QUERIES), tl.arange(0, DIM)[None, :], tl.arange(0, KEYS)
    offsets, heads = (lanes // GROUP)[:, None], (head * GROUP + lanes % GROUP)[:, None]
    present = offsets < count
    own = qkv + (token + offsets) * QKV_STRIDE
    queries = tl.load(own + heads * DIM + dims, present, 0.0)
    last_visible = position + tl.minimum(offsets, count - 1)
    block = pool + layer * LAYER_STRIDE + (keys[:, None] * KV_HEADS + head) * DIM + dims
    if WINDOW is not None:
        # Pages before the window may have been freed.
        begin = tl.maximum(begin, _first_visible(position, WINDOW, ALIGNED) // KEYS * KEYS)
        first_visible = _first_visible(last_visible, WINDOW, ALIGNED)
    # With a window, a query may see none of a block or of a span, and -inf less -inf is NaN.
    highest = tl.full([QUERIES], float("-inf") if WINDOW is None else -1e30, tl.float32)
    weight, mixed = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, DIM], tl.float32)
    for MASKED in tl.static_range(0 if CHUNKS and WINDOW is None else 1, 2):
        # The blocks that all of a chunk's queries see whole come first, and need no mask.
        until = end if MASKED else tl.maximum(begin, tl.minimum(end, position + 1) // KEYS * KEYS)
        for at in range(begin, until, KEYS):
            page = tl.load(pages + at // PAGE * TABLES).to(tl.int64)
            cached = block + (page * PAGE_STRIDE + at % PAGE * (KV_HEADS * DIM))
            # Beyond a row's end lies anything, and a NaN would spread even with a weight of zero.
            written = (at + keys < end)[:, None] if MASKED else tl.full([1, 1], True, tl.int1)
            k = tl.load(cached, written, 0.0).to(queries.dtype)
            v = tl.load(cached + PAGE * KV_HEADS * DIM, written, 0.0).to(queries.dtype)
            scores = tl.dot(queries, tl.trans(k))
            if MASKED:
                scores = tl.where(at + keys[None, :] <= last_visible, scores, float("-inf"))
            if WINDOW is not None:
                scores = tl.where(at + keys[None, :] >= first_visible, scores, float("-inf"))
            higher = tl.maximum(highest, tl.max(scores, 1) * SCALE)
            shares, shrink = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(highest - higher)
            weight = weight * shrink + tl.sum(shares, 1)
            mixed = tl.dot(shares.to(v.dtype), v, mixed * shrink[:, None])
            highest = higher
        begin = until
    if WINDOW is not None:
        weight = tl.where(weight == 0, 1.0, weight)
    mixed, logs = mixed / weight[:, None], highest + tl.log2(weight)

    if splits > 1:
        mine = program * KEPT + lanes
        tl.store(partial + mine[:, None] * DIM + dims, mixed, (lanes < KEPT)[:, None])
        tl.store(sums + mine, logs, lanes < KEPT)
        # The spans are the leaves of a tree, and the last child to end joins its siblings. One
        # program alone would take longer to join a long row's spans than all took to compute them.
        fan, stride, span = tl.where(splits <= 20, splits, 12), 1, (program - first) // KV_HEADS
        while stride < splits:
            span = span // (stride * fan) * (stride * fan)
            siblings, apart = tl.minimum(tl.cdiv(splits - span, stride), fan), stride * KV_HEADS
            eldest = first + span * KV_HEADS
            stride *= fan
            if siblings > 1:
                # Each node of the tree has another second child, whose counter it uses.
                last = arrives_last(counters + eldest + apart, siblings)
                # So many queries at a time as leave room in the registers.
                SOME: tl.constexpr = min(KEPT, 8192 // DIM)
                for done in range(0, tl.where(last, KEPT, 0), SOME):
                    kept = done + tl.arange(0, SOME)[:, None]
                    rows = eldest * KEPT + kept
                    whole, total = join_spans(partial, sums, rows, apart * KEPT, siblings, DIM)
                    if stride < splits:
                        tl.debug_barrier()
                        tl.store(partial + rows * DIM + dims, whole)
                        tl.store(sums + rows, total)
                    else:
                        tokens, members = token + kept // GROUP, head * GROUP + kept % GROUP
                        inputs, real = qkv + tokens * QKV_STRIDE, kept // GROUP < count
                        whole = weigh(whole, total, sinks, inputs, members, real, GATES)
                        places = (tokens * GROUP * KV_HEADS + members) * DIM + dims
                        tl.store(out + places, whole, real)
                stride = tl.where(last, stride, splits)
        return
    mixed = weigh(mixed, logs[:, None], sinks, own, heads, present, GATES)
    tl.store(out + ((token + offsets) * GROUP * KV_HEADS + heads) * DIM + dims, mixed, present)


@triton.jit
def _first_visible(position: tl.tensor, WINDOW: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    return position // WINDOW * WINDOW if ALIGNED else tl.maximum(position - WINDOW + 1, 0)


@triton.jit
def weigh(
    mixed: tl.tensor,
    logs: tl.tensor,
    sinks: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    present: tl.tensor,
    GATES: tl.constexpr,
) -> tl.tensor:
    """Applies sinks and gates to the results of some queries.

    `logs` are their log-sum-exps to the base 2, and
    `rows` point to their tokens' QKV. Both are columns.
    """
    if sinks is not None:
        mixed *= 1 / (1 + tl.exp2(tl.load(sinks + heads, present, 0.0) * _LOG2_E - logs))
    if GATES:
        gates = rows + GATES + heads * mixed.shape[1] + tl.arange(0, mixed.shape[1])[None, :]
        mixed *= tl.sigmoid(tl.load(gates, present, 0.0).to(tl.float32))
    return mixed


@triton.jit
def join_spans(
    partial: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    apart: tl.tensor,
    spans: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Average the spans' results, each weighted by its sum of exponentials.

    The first span's are in `rows`, a column, and each next one's so many rows `apart`. Also returns
    the logarithm of all the sums together.
    """
    AT_ONCE: tl.constexpr = 4 if rows.shape[0] * DIM <= 2048 else 1
    highest = tl.full(rows.shape, float("-inf"), tl.float32)
    weight, mixed = tl.zeros(rows.shape, tl.float32), tl.zeros([rows.shape[0], DIM], tl.float32)
    for at in range(0, spans, AT_ONCE):
        logs = ()  # type: tuple[tl.tensor, ...]
        parts = ()  # type: tuple[tl.tensor, ...]
        higher = highest
        for ahead in tl.static_range(AT_ONCE):
            these, exists = rows + (at + ahead) * apart, at + ahead < spans
            places = partial + these * DIM + tl.arange(0, DIM)[None, :]
            logs += (tl.load(sums + these, exists, float("-inf"), cache_modifier=".cg"),)
            parts += (tl.load(places, exists, 0.0, cache_modifier=".cg"),)
        for ahead in tl.static_range(AT_ONCE):
            higher = tl.maximum(higher, logs[ahead])
        shrink = tl.exp2(highest - higher)
        weight, mixed, highest = weight * shrink, mixed * shrink, higher
        for ahead in tl.static_range(AT_ONCE):
            share = tl.exp2(logs[ahead] - highest)
            weight, mixed = weight + share, mixed + parts[ahead] * share
    return mixed / weight, highest + tl.log2(weight)

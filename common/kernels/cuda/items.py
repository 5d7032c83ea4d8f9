"""Divides a step's attention into items, on the host, so that it fills the GPU evenly.

An item is a few consecutive tokens of one row, and a span of that row's cache.
"""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

ITEM_FIELDS = 8
"""First token, tokens, first position, start of the row's pages, the span's begin and end, and
for a row that is split into spans, its first item and their number. All zeros is padding."""
SHORTEST_SPAN = 128
SHORTEST_WINDOW_SPAN = 256
"""A window of 128 is read sooner than its parts would be joined."""
SHORTEST_LATE_SPAN = 256
SHORTEST_CHUNK_SPAN = 1024
SPAN_STEP = 64
CHUNK_PROGRAMS = 384
"""Chunks are split until they make about so many programs: three for each SM of a large GPU."""


def decode_items(positions: Ints, page_starts: Ints, spare: int, window: int | None = None) -> Ints:
    """For rows of one token, the longest first. Long ones are split, by at most `spare` items.

    A long span that began late would be left running alone, at a fraction of the memory's rate.
    """
    rows = np.argsort(-positions, kind="stable").astype(np.int32)
    positions, shortest = positions[rows], SHORTEST_WINDOW_SPAN if window else SHORTEST_SPAN
    lengths = _lengths(positions, window)
    divide = _nearest_splits if 2 * len(rows) <= spare else _even_splits
    splits = _fill_last_wave(divide(lengths, spare, shortest), lengths, spare)
    return _split(rows, np.ones_like(rows), positions, page_starts[rows], lengths, splits)


def chunk_items(
    firsts: Ints,
    starts: Ints,
    counts: Ints,
    page_starts: Ints,
    tokens: int,
    spare: int,
    window: int | None = None,
) -> Ints:
    """For rows of many tokens, at most `tokens` an item. The longest items come first.

    A few tokens after a long context are split like decode rows. Those splits are therefore among
    the first `2 * spare` items.
    """
    row, index = enumerate_items(-(-counts // tokens))
    order = np.argsort(-starts[row] - index * tokens, kind="stable")
    row, offsets = row[order], index[order] * tokens
    positions, sizes = starts[row] + offsets, np.minimum(tokens, counts[row] - offsets)
    lengths = _lengths(positions, window)
    splits = _even_splits(lengths, spare, SHORTEST_CHUNK_SPAN)
    return _split(firsts[row] + offsets, sizes, positions, page_starts[row], lengths, splits)


def spare_chunk_items(kv_heads: int) -> int:
    return max(1, CHUNK_PROGRAMS // kv_heads)


def _lengths(positions: Ints, window: int | None) -> Ints:
    """The tokens that are read up to each position."""
    lengths = positions + 1
    return lengths - np.maximum(lengths - window, 0) // SPAN_STEP * SPAN_STEP if window else lengths


def _even_splits(lengths: Ints, spare: int, shortest: int) -> Ints:
    """No span is longer than a `spare`-th of all the work."""
    return -(-lengths // max(shortest, -(-int(lengths.sum()) // spare)))


def _nearest_splits(lengths: Ints, spare: int, shortest: int) -> Ints:
    """About `spare` spans in all. For few rows, that is faster than rounding each one's up."""
    shares = (lengths * (spare / max(1, int(lengths.sum()))) + 0.5).astype(np.int32)
    return np.maximum(1, np.minimum(shares, -(-lengths // shortest)))


def _fill_last_wave(splits: Ints, lengths: Ints, spare: int) -> Ints:
    """The GPU runs `spare` items at a time. If few are left at the end, they are cut finer."""
    ends = np.cumsum(splits)
    if not len(ends) or (items := int(ends[-1])) <= spare or not items % spare:
        return splits
    first = int(ends.searchsorted(items - items % spare, "right"))
    late = splits[first:]
    count = int(late.sum())
    if (finer := min(spare, len(splits) + spare - items + count) // count) > 1:
        late[:] = np.maximum(late, np.minimum(late * finer, lengths[first:] // SHORTEST_LATE_SPAN))
    return splits


def _split(
    firsts: Ints, sizes: Ints, positions: Ints, page_starts: Ints, lengths: Ints, splits: Ints
) -> Ints:
    """Each span begins within what the item's first token sees, and the last holds all others."""
    skipped = positions + 1 - lengths
    if splits.max(initial=1) == 1:  # Nothing to split: a quicker way.
        items = np.empty((len(lengths), ITEM_FIELDS), np.int32)
        items.T[:6] = firsts, sizes, positions, page_starts, skipped, positions + sizes
        items[:, 6], items[:, 7] = np.arange(len(items)), 1
        return items
    spans = -(-lengths // (splits * SPAN_STEP)) * SPAN_STEP
    splits = -(-lengths // spans)
    row, index = enumerate_items(splits)
    begins, parts = skipped[row] + index * spans[row], splits[row]
    ends = np.where(index + 1 < parts, begins + spans[row], (positions + sizes)[row])
    first = np.arange(len(row)) - index
    fields = firsts[row], sizes[row], positions[row], page_starts[row], begins, ends, first, parts
    return np.stack(fields, axis=1, dtype=np.int32)


def enumerate_items(counts: Ints) -> tuple[Ints, Ints]:
    """For each of `counts[row]` items of each row: the row, and the item's index in it."""
    row = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return row, (np.arange(len(row)) - (np.cumsum(counts) - counts)[row]).astype(np.int32)

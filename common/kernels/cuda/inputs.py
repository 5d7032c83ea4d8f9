"""A step as one array of integers, so that a single copy takes it to the GPU."""

from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from common.kernels.cuda.delta.runs import HEADER_FIELDS, describe_runs, room_for_runs
from common.kernels.cuda.items import (
    ITEM_FIELDS,
    Ints,
    chunk_items,
    decode_items,
    spare_chunk_items,
)
from common.kernels.cuda.tiles import item_tokens
from common.kernels.interface import KVCache
from common.step import BatchLimits, Step

Array = TypeVar("Array", Tensor, Ints)


class GroupShape(NamedTuple):
    """Room for the full or the window group."""

    decode_items: int
    chunk_items: int
    spare: int
    """How many more items than rows the decode rows may be split into."""
    tables: int = 1


class InputShape(NamedTuple):
    """Room in each section. What a step leaves unused is padding, so steps can share a graph."""

    tokens: int
    groups: tuple[GroupShape, ...]
    """The full group, and the window group if there is one."""
    states: bool = False
    sparse: bool = False


class GroupInputs(NamedTuple, Generic[Array]):
    token_pages: Array
    """[table, at least tokens]: the page that takes each token's key and value; -1 for padding."""
    decode_items: Array
    chunk_items: Array
    """All tables of a group share its items. Their pages alternate in `Inputs.pages`."""


class Inputs(NamedTuple, Generic[Array]):
    tokens: Array
    positions: Array
    token_tables: Array
    """For sparse attention: by token, where its row's pages begin."""
    state_header: Array
    groups: tuple[GroupInputs[Array], ...]
    pages: Array
    """The rest of the array: `Step.pages`, the window's pages, and the states' pages and runs."""

    @property
    def token_pages(self) -> Array:
        """The full group's."""
        return self.groups[0].token_pages[0]


def carve(array: Array, shape: InputShape) -> Inputs[Array]:
    bounds, tokens = [0, *accumulate(_sizes(shape))], shape.tokens
    parts = [array[begin:end] for begin, end in pairwise(bounds)]
    groups = tuple(
        GroupInputs(
            parts[4 + 3 * at].reshape(group.tables, aligned(tokens)),
            parts[5 + 3 * at].reshape(group.decode_items, ITEM_FIELDS),
            parts[6 + 3 * at].reshape(group.chunk_items, ITEM_FIELDS),
        )
        for at, group in enumerate(shape.groups)
    )
    return Inputs(
        parts[0][:tokens], parts[1][:tokens], parts[2], parts[3], groups, array[bounds[-1] :]
    )


def length(shape: InputShape, pages: int) -> int:
    """Of an array with so many integers in `Inputs.pages`."""
    return sum(_sizes(shape)) + aligned(pages)


def most_pages(cache: KVCache, limits: BatchLimits) -> int:
    """The room that any step needs in `Inputs.pages`."""
    width, states = cache.window_width, cache.layout.width("state") if cache.layout else 0
    blocks = limits.max_rows * -(-limits.max_model_len // cache.page_size)
    return blocks + (blocks + 1) * width + (room_for_runs(limits, states) if states else 0)


def aligned(count: int) -> int:
    """Triton compiles a kernel anew for an address that is not a multiple of 16 bytes."""
    return -(-count // 4) * 4


def _sizes(shape: InputShape) -> list[int]:
    tokens = aligned(shape.tokens)
    sizes = [tokens, tokens, tokens * shape.sparse, HEADER_FIELDS * shape.states]
    for decodes, chunks, _, tables in shape.groups:
        sizes += tables * tokens, decodes * ITEM_FIELDS, chunks * ITEM_FIELDS
    return sizes


class _Rows(NamedTuple):
    """A step's rows as arrays."""

    decodes: int
    firsts: Ints
    starts: Ints
    counts: Ints
    blocks: Ints
    """By token, unlike the others: its position over the page size."""


def fill(array: Ints, shape: InputShape, step: Step, cache: KVCache) -> int:
    """Returns how much of `array` the step takes."""
    inputs, used = carve(array, shape), len(step.pages)
    starts, counts, tables = np.array([step.starts, step.counts, step.page_starts], np.int32)
    firsts = np.cumsum(counts, dtype=np.int32) - counts
    positions = np.arange(len(step.tokens), dtype=np.int32) + np.repeat(starts - firsts, counts)
    rows = _Rows(step.decodes, firsts, starts, counts, positions // cache.page_size)
    _pad(inputs.tokens, np.array(step.tokens, np.int32), 0)
    _pad(inputs.positions, positions, 0)
    if step.rope_starts:  # Kernels take only a RoPE row and a page's offset from these.
        inputs.positions[: len(positions)] += np.repeat(step.rope_starts - starts, counts)
    inputs.pages[:used] = step.pages
    _fill_group(inputs.groups[0], shape.groups[0], cache, rows, inputs.pages[:, None], tables)
    if cache.window:
        width = cache.window_width
        first = -(-used // width)
        used = (first + len(step.window_pages[0])) * width
        pages = inputs.pages[:used].reshape(-1, width)
        pages[first:] = np.array(step.window_pages, np.int32).T
        placed = np.array(step.window_starts, np.int32) + first
        assert cache.layout and cache.layout.spec.window
        window = cache.layout.spec.window.window
        _fill_group(inputs.groups[1], shape.groups[1], cache.window, rows, pages, placed, window)
    if shape.states:
        used = describe_runs(inputs.state_header, inputs.pages, used, step, positions)
    if shape.sparse:
        _pad(inputs.token_tables, np.repeat(tables, counts), 0)
    return len(array) - len(inputs.pages) + aligned(used)


def _fill_group(
    inputs: GroupInputs[Ints],
    shape: GroupShape,
    cache: KVCache,
    rows: _Rows,
    pages: Ints,
    tables: Ints,
    window: int | None = None,
) -> None:
    """`pages` is [block, table], and each row's position 0 would be in its block `tables[row]`.

    Chunks get items only if there is room for any: otherwise FlashInfer attends to them.
    """
    decodes, firsts, starts, counts, blocks = rows
    _pad(inputs.token_pages.T, pages[np.repeat(tables, counts) + blocks], -1)
    if cache.is_latent:  # Its kernels take no items.
        return
    if shape.decode_items:
        items = decode_items(starts[:decodes], tables[:decodes], shape.spare, window)
        _pad(inputs.decode_items, items, 0)
    if shape.chunk_items:
        chunks = firsts[decodes:], starts[decodes:], counts[decodes:], tables[decodes:]
        items = chunk_items(*chunks, item_tokens(cache), spare_chunk_items(cache.kv_heads), window)
        _pad(inputs.chunk_items, items, 0)


def _pad(section: Ints, values: Ints, padding: int) -> None:
    section[: len(values)] = values
    section[len(values) :] = padding

"""A step as one array of integers, so that a single copy takes it to the GPU."""

from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from common.kernels.cuda.paged import (
    ITEM_FIELDS,
    Ints,
    chunk_items,
    decode_items,
    spare_chunk_items,
)
from common.kernels.cuda.tiles import item_tokens
from common.kernels.interface import KVCache
from common.step import Step

Array = TypeVar("Array", Tensor, Ints)


class InputShape(NamedTuple):
    """Room in each section. What a step leaves unused is padding, so steps can share a graph."""

    tokens: int
    decode_items: int
    chunk_items: int


class Inputs(NamedTuple, Generic[Array]):
    tokens: Array
    positions: Array
    token_pages: Array
    """By token, the page that takes its key and value; -1 for padding."""
    decode_items: Array
    chunk_items: Array
    pages: Array
    """The rest of the array, beginning with `Step.pages`."""


def carve(array: Array, shape: InputShape) -> Inputs[Array]:
    tokens, decodes, chunks = shape
    starts = _starts(shape)
    return Inputs(
        array[starts[0] :][:tokens],
        array[starts[1] :][:tokens],
        array[starts[2] :][:tokens],
        array[starts[3] : starts[4]].reshape(decodes, ITEM_FIELDS),
        array[starts[4] : starts[5]].reshape(chunks, ITEM_FIELDS),
        array[starts[5] :],
    )


def length(shape: InputShape, pages: int) -> int:
    return _starts(shape)[-1] + aligned(pages)


def aligned(count: int) -> int:
    """Triton compiles a kernel anew for an address that is not a multiple of 16 bytes."""
    return -(-count // 4) * 4


def _starts(shape: InputShape) -> list[int]:
    items = shape.decode_items * ITEM_FIELDS, shape.chunk_items * ITEM_FIELDS
    return [0, *accumulate([aligned(shape.tokens)] * 3 + [*items])]


def fill(inputs: Inputs[Ints], step: Step, cache: KVCache, spare: int) -> None:
    """Chunks get items only if there is room for any: otherwise FlashInfer attends to them."""
    starts, counts, tables = np.array([step.starts, step.counts, step.page_starts], np.int32)
    decodes, firsts = step.decodes, np.cumsum(counts, dtype=np.int32) - counts
    positions = np.arange(len(step.tokens), dtype=np.int32) + np.repeat(starts - firsts, counts)
    inputs.pages[: len(step.pages)] = step.pages
    _pad(inputs.tokens, np.array(step.tokens, np.int32), 0)
    _pad(inputs.positions, positions, 0)
    _pad(
        inputs.token_pages,
        inputs.pages[np.repeat(tables, counts) + positions // cache.page_size],
        -1,
    )
    if len(inputs.decode_items):
        _pad(inputs.decode_items, decode_items(starts[:decodes], tables[:decodes], spare), 0)
    if len(inputs.chunk_items):
        chunks = firsts[decodes:], starts[decodes:], counts[decodes:], tables[decodes:]
        items = chunk_items(*chunks, item_tokens(cache), spare_chunk_items(cache.kv_heads))
        _pad(inputs.chunk_items, items, 0)


def _pad(section: Ints, values: Ints, padding: int) -> None:
    section[: len(values)] = values
    section[len(values) :] = padding

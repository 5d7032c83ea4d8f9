"""How a sequence finds pages in the prefix cache and adds its own, in either role."""

from collections.abc import Callable
from typing import NamedTuple

from common.kvcache.pages import PagePool
from common.scheduler.sequence import Sequence
from common.wire.prefix import Key, page_keys, reusable_pages, root_key


class Reuse(NamedTuple):
    """A sequence's cached prefix. It is valid until the pool next changes."""

    found: list[int | None]
    """Its pages, with None for each that is only in host memory."""
    held: int
    """How many of them other sequences use already, so that they cost no free page."""


def look_up(pool: PagePool, sequence: Sequence) -> Reuse:
    if not pool.cache or sequence.scores_prompt:
        return Reuse([], 0)
    pages = reusable_pages(len(sequence.tokens), pool.page_size)
    found = pool.cache.find(_keys(pool, sequence, pages))
    return Reuse(found, pool.held_among(found))


def place(
    pool: PagePool,
    sequence: Sequence,
    reuse: Reuse,
    ready: Callable[[], None],
    transferred: bool = False,
) -> None:
    """Give the sequence pages for all its tokens, and count the cached ones as computed.

    `ready` is called when they are in the pool: at once, or after a copy from the host. It is not
    called if the sequence has lost the pages by then.
    """
    found = reuse.found
    block_table = sequence.block_table = pool.take(
        pool.pages_for(len(sequence.tokens)), found, transferred
    )
    sequence.num_computed_tokens = len(found) * pool.page_size
    sequence.placed_length = len(sequence.tokens)
    # After an eviction or a retraction it finds its own pages, which must not count as hits.
    sequence.cached = min(sequence.cached, sequence.num_computed_tokens)
    keys = sequence.keys[: len(found)]

    def arrived() -> None:
        pool.publish(block_table, keys)
        if sequence.block_table is block_table:
            ready()
        block_table.release()

    block_table.retain()
    if absent := [index for index, page in enumerate(found) if page is None]:
        assert pool.cache and pool.cache.host
        pages = [block_table.pages[index] for index in absent]
        pool.cache.host.restore([keys[index] for index in absent], pages, arrived)
    else:
        arrived()


def publish(pool: PagePool, sequence: Sequence, length: int) -> None:
    """Cache the full pages of its first `length` tokens. No step may still be writing those."""
    if pool.cache and sequence.block_table:
        pool.publish(sequence.block_table, _keys(pool, sequence, length // pool.page_size))


def publish_output(pool: PagePool, sequence: Sequence) -> None:
    """Cache a sequence that is about to lose its pages, if it has generated a token from them.

    That token proves that the KV cache of all the tokens before it has been written.
    """
    if len(sequence.tokens) > sequence.placed_length:
        publish(pool, sequence, len(sequence.tokens) - 1)


def _keys(pool: PagePool, sequence: Sequence, pages: int) -> list[Key]:
    assert pool.cache
    keys, size = sequence.keys, pool.page_size
    if len(keys) < pages:
        before = keys[-1] if keys else root_key(pool.cache.weight_version, sequence.cache_salt)
        keys += page_keys(sequence.tokens[len(keys) * size : pages * size], size, before)
    return keys[:pages]

"""How a sequence finds pages in the prefix cache and adds its own, in either role."""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import NamedTuple

from common.kvcache.pages import BlockTable, PagePool
from common.kvcache.resume import (
    first_needed,
    longest_resumable,
    resume_keys,
    snapshot_keys,
    window_keys,
)
from common.scheduler.sequence import Sequence
from common.wire.prefix import Key, page_keys, reusable_pages, root_key


class Reuse(NamedTuple):
    """A sequence's cached prefix and the pages that it needs, until the pool next changes."""

    found: list[int | None]
    """Its pages of full attention, with None for each that is only in host memory."""
    held: int
    """How many of them other sequences use already, so that they cost no free page."""
    pages: int
    """How many pages it starts with in all groups, those found included."""
    window: range
    """The window blocks that it starts with."""
    matched: int
    """How many blocks it has in common with earlier prompts. It has `found` fewer if it is to be
    computed here, and the cache lacks the window or the snapshot to go on from there."""

    @property
    def needed(self) -> int:
        """So many pages must be free for it to start."""
        return self.pages - self.held


def look_up(pool: PagePool, sequence: Sequence, leased: bool = False) -> Reuse:
    """A prompt that will be `leased` must end up with all the window that decode pulls."""
    footprint, length = pool.footprint, len(sequence.tokens)
    keys: list[Key] = []
    if pool.cache and not sequence.scores_prompt:
        needed = min(length, sequence.first_unrecorded + 1)
        keys = _keys(pool, sequence, reusable_pages(needed, pool.page_size))
    found = pool.cache.find(keys) if pool.cache else []
    blocks, matched = pool.pages_for(length), len(found)
    window, states = range(footprint.first_kept(length), blocks), 1
    if footprint.hybrid and not sequence.source:  # A pull brings the window and the state along.
        kept_from = window.start if leased else blocks
        if pool.cache:
            del found[longest_resumable(pool.cache, footprint, keys[:matched], kept_from) :]
        end = min(blocks, len(found) + footprint.prefill_blocks)
        window = range(first_needed(footprint, len(found), kept_from), end)
        states += bool(found)  # The snapshot that it goes on from.
    pages = footprint.pages(length, len(window), states)
    return Reuse(found, pool.held_among(found), pages, window, matched)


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
    found, cache = reuse.found, pool.cache
    keys, side_keys = sequence.keys[: len(found)], list[Key]()
    if found and not sequence.source:
        side_keys += resume_keys(pool.footprint, keys, len(found), reuse.window.start)
    side_found = cache.find(side_keys) if cache else []
    pool.share(page for page in side_found if page is not None)  # Before anything is evicted.
    table = pool.take(pool.pages_for(len(sequence.tokens)), found, transferred)
    side_pages = [pool.take_for(table, 1)[0] if page is None else page for page in side_found]
    sequence.block_table = table
    sequence.num_computed_tokens = len(found) * pool.page_size
    sequence.placed_length = len(sequence.tokens)
    # After an eviction or a retraction it finds its own pages, which must not count as hits.
    sequence.cached = min(sequence.cached, sequence.num_computed_tokens)
    if pool.footprint.hybrid:
        _place_side_groups(pool, sequence, table, reuse, side_pages)
    wanted = zip(keys + side_keys, table.pages[: len(found)] + side_pages, strict=True)
    absent = dict(compress(wanted, (page is None for page in found + side_found)))

    def arrived() -> None:
        pool.publish(table, keys)
        _add_to_cache(pool, table, side_keys, side_pages)
        if sequence.block_table is table:
            ready()
        table.release()

    table.retain()
    if absent:
        assert cache and cache.host
        cache.host.restore([*absent], [*absent.values()], arrived)
    else:
        arrived()


def _place_side_groups(
    pool: PagePool, sequence: Sequence, table: BlockTable, reuse: Reuse, cached: list[int]
) -> None:
    """`cached` are the pages of the window and then the snapshot that it goes on from, if any."""
    footprint = pool.footprint
    snapshot_at = len(cached) - footprint.state_width if cached else 0
    table.window, table.window_from = cached[:snapshot_at], reuse.window.start
    lacking = len(reuse.window) * footprint.window_width - len(table.window)
    table.window += pool.take_for(table, lacking)
    table.state = pool.take_for(table, footprint.state_width)
    table.borrowed = cached[snapshot_at:]
    table.kept.append(table.borrowed)
    if not sequence.source:
        # Where this prompt parts from earlier ones, as after a system prompt, others will too.
        points = len(reuse.found), reuse.matched, footprint.resume_point(len(sequence.tokens))
        table.resume_points.update(filter(None, points))


def publish(pool: PagePool, sequence: Sequence, length: int) -> None:
    """Cache the full pages of its first `length` tokens. No step may still be writing those."""
    if pool.cache and sequence.block_table:
        pool.publish(sequence.block_table, _keys(pool, sequence, length // pool.page_size))


def publish_output(pool: PagePool, sequence: Sequence) -> None:
    """Cache a sequence that is about to lose its pages, if it has generated a token from them.

    That token proves that the KV cache of all the tokens before it has been written.
    """
    if sequence.block_table and len(sequence.tokens) > sequence.placed_length:
        sequence.block_table.sound = True
        publish_all(pool, sequence, len(sequence.tokens) - 1)


def publish_all(pool: PagePool, sequence: Sequence, length: int) -> None:
    """Like `publish`, and with the window that it has."""
    publish(pool, sequence, length)
    if pool.footprint.hybrid and sequence.block_table:
        publish_window(pool, sequence.block_table, length)


def publish_window(pool: PagePool, table: BlockTable, length: int) -> None:
    """After `publish`, at the end of a prompt or an output. Routers learn where it can go on."""
    footprint, blocks = pool.footprint, length // pool.page_size
    if not (cache := pool.caches(table)):
        return
    _cache_window(pool, table, blocks)
    if not footprint.state_width:
        table.resume_points.update(range(max(1, footprint.resume_point(length)), blocks + 1))
    for point in table.resume_points:
        others = [*resume_keys(footprint, table.keys, point)]
        cache.journal.announce_resumable(table.keys[point - 1], others)


def slide_window(pool: PagePool, table: BlockTable, computed: int) -> None:
    """Give up the window blocks that no later token sees. A prompt gets new ones in their place.

    Until then a prompt's own blocks are in no cache. So nobody shares them, they do come free, and
    a prompt that has begun never waits for pages.
    """
    width, first = pool.footprint.window_width, pool.footprint.first_kept(computed)
    if not width or first <= table.window_from:
        return
    _cache_window(pool, table, first)
    free, passed = pool.free, (first - table.window_from) * width
    pool.unshare(table.window[:passed])
    table.window, table.window_from = table.window[passed:], first
    lacking = len(table.pages) - first - len(table.window) // width
    table.window += pool.take_for(table, min(lacking, (pool.free - free) // width) * width)


def publish_snapshot(pool: PagePool, sequence: Sequence, blocks: int, pages: list[int]) -> None:
    """Cache its state after so many blocks. Of an output, only the newest snapshot is kept."""
    table, footprint = sequence.block_table, pool.footprint
    if not table or not (cache := pool.caches(table)):
        return
    publish(pool, sequence, blocks * pool.page_size)
    for older in [n for n in table.resume_points if n * pool.page_size > sequence.placed_length]:
        table.resume_points.remove(older)
        pool.blank.add(cache.discard(snapshot_keys(footprint, table.keys[older - 1])))
    _add_to_cache(pool, table, snapshot_keys(footprint, table.keys[blocks - 1]), pages)
    table.resume_points.add(blocks)


def _cache_window(pool: PagePool, table: BlockTable, end: int) -> None:
    """Its window blocks before `end`, as far as their full pages are published."""
    blocks = range(table.window_from, min(end, len(table.keys)))
    _add_to_cache(pool, table, window_keys(pool.footprint, table.keys, blocks), table.window)


def _add_to_cache(pool: PagePool, table: BlockTable, keys: Iterable[Key], pages: list[int]) -> None:
    if cache := pool.caches(table):
        for key, page in zip(keys, pages, strict=False):
            cache.add(key, page)


def _keys(pool: PagePool, sequence: Sequence, pages: int) -> list[Key]:
    assert pool.cache
    keys, size = sequence.keys, pool.page_size
    if len(keys) < pages:
        version, salt = pool.cache.weight_version, sequence.cache_salt
        before = keys[-1] if keys else root_key(version, salt, sequence.adapter)
        start, media = len(keys) * size, sequence.media.items if sequence.media else ()
        keys += page_keys(sequence.tokens[start : pages * size], size, before, media, start)
    return keys[:pages]

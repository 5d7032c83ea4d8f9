"""The KV pool's page numbers: which are free, and who uses the others."""

from collections.abc import Sequence
from functools import partial

from common.kvcache.prefix import PrefixCache
from common.kvcache.runs import Runs
from common.wire.prefix import Key

RUN_PAGES = 16
"""A prompt is scattered if its runs are shorter than this on average."""
CLEARED_SHARE = 1 / 16
"""Of the pool, the most that is evicted beyond what a scattered prompt needs. It costs hits."""
CLEARED_PAGES = 1024
"""The same for a large pool, since the next step waits for the eviction."""


class BlockTable:
    """One sequence's pages, in order. It ends when its last user lets go.

    The users are the sequence itself, each launched step that includes it, a lease, and each
    unfinished read or copy. They are counted for the hold and not for each page, so that a step
    costs the same however long its sequences are. A page counts its holds.
    """

    __slots__ = ("_pool", "flushes", "keys", "original", "pages", "users")

    def __init__(self, pool: "PagePool", pages: list[int]) -> None:
        self._pool, self.pages, self.users = pool, pages, 1
        self.keys: list[Key] = []
        """Of its first pages, which are full and never written again."""
        self.flushes = pool.cache.flushes if pool.cache else 0
        """What was begun before a flush is not cached after it."""
        self.original: int | None = None
        """Of a branch: the page that its first own page starts as a copy of. It holds that too."""

    def retain(self) -> None:
        self.users += 1

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self._pool.end(self)


def retain_all(tables: list[BlockTable]) -> None:
    for table in tables:
        table.users += 1


def release_all(tables: list[BlockTable]) -> None:
    for table in tables:
        if table.users > 1:
            table.users -= 1
        else:
            table.release()


class PagePool:
    """A page is held or free. A free one is blank, or keeps its content in the cache."""

    def __init__(self, total: int, page_size: int, cache: PrefixCache | None = None) -> None:
        self.total, self.page_size, self.cache = total, page_size, cache
        self.free = total
        self.blank = Runs(total)
        self.ref_counts = [0] * total
        """By page, how many there are."""
        self.returns = 0
        """How often pages have come back. While it stands still, what did not fit still won't."""
        self._hits = 0

    @property
    def tokens_total(self) -> int:
        return self.total * self.page_size

    @property
    def tokens_used(self) -> int:
        return (self.total - self.free) * self.page_size

    @property
    def saving(self) -> bool:
        """Whether pages will come back by themselves, once they are copied to the host."""
        return bool(self.cache and self.cache.host and self.cache.host.saves)

    def cache_stats(self) -> dict[str, float]:
        host = self.cache.host if self.cache else None
        pages = {
            "kv_tokens_cached": len(self.cache.idle) if self.cache else 0,
            "cache_hit_tokens": self._hits,
            "host_tokens_total": host.total if host else 0,
            "host_tokens_cached": len(host.slots) if host else 0,
            "host_hit_tokens": host.pages_restored if host else 0,
        }
        return {name: count * self.page_size for name, count in pages.items()}

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def held_among(self, found: Sequence[int | None]) -> int:
        """How many of these cached pages can be had without taking a free one."""
        return sum(page is not None and self.ref_counts[page] > 0 for page in found)

    def take(
        self, count: int, found: Sequence[int | None] = (), transferred: bool = False
    ) -> BlockTable:
        """`count` pages for a prompt. The first are those `found`, with a new one for each None.

        A transfer costs time for each run, so a prompt that will be `transferred` gets few of them.
        """
        table = self._take(count, found, transferred)
        self._hits += len(found)
        return table

    def branch(self, table: BlockTable, shared: int) -> BlockTable:
        """A hold that shares the first pages of another, and has a new one after them."""
        branch = self._take(shared + 1, table.pages[:shared])
        branch.original = table.pages[shared]
        self.ref_counts[branch.original] += 1
        return branch

    def grow(self, table: BlockTable) -> None:
        self._spend(1)
        self._make_blank(1)
        table.pages.append(page := self.blank.take_highest())
        self.ref_counts[page] = 1

    def publish(self, table: BlockTable, keys: list[Key]) -> None:
        """Let others find the hold's first pages, which are final."""
        if self.cache and table.flushes == self.cache.flushes:
            for index in range(len(table.keys), len(keys)):
                self.cache.add(keys[index], table.pages[index])
                table.keys.append(keys[index])

    def flush(self) -> None:
        if self.cache:
            self.blank.add(self.cache.flush())

    def end(self, table: BlockTable) -> None:
        host = self.cache.host if self.cache else None
        give_back = partial(self.give_back, table)
        if not host or not host.save(self._valid_keys(table), table.pages, give_back):
            give_back()

    def give_back(self, table: BlockTable) -> None:
        """Backwards, so that a prefix is evicted after what follows it."""
        cache, keys, blank = self.cache, self._valid_keys(table), []
        pages = table.pages if table.original is None else [*table.pages, table.original]
        for index, page in reversed(list(enumerate(pages))):
            if cache and index < len(keys):
                cache.add(keys[index], page)  # It may have had a twin that is gone by now.
                cache.touch(keys[index])
            self.ref_counts[page] -= 1
            if not self.ref_counts[page]:
                self.free += 1
                if cache and page in cache.keys:
                    cache.idle[page] = None
                else:
                    blank.append(page)
        self.blank.add(blank)
        self.returns += 1

    def _take(
        self, count: int, found: Sequence[int | None], transferred: bool = False
    ) -> BlockTable:
        self._spend(count - self.held_among(found))
        shared = [page for page in found if page is not None]
        for page in shared:
            if self.cache and not self.ref_counts[page]:
                del self.cache.idle[page]
        self._make_blank(wanted := count - len(shared))
        if transferred:
            self._join_runs(wanted)
        new = iter(self.blank.take(wanted))
        pages = [next(new) if page is None else page for page in found]
        pages += new
        for page in pages:
            self.ref_counts[page] += 1
        return BlockTable(self, pages)

    def _valid_keys(self, table: BlockTable) -> list[Key]:
        return table.keys if self.cache and table.flushes == self.cache.flushes else []

    def _spend(self, count: int) -> None:
        if count > self.free:
            raise RuntimeError(f"{count} pages were taken from a pool with {self.free} free")
        self.free -= count

    def _make_blank(self, count: int) -> None:
        if self.cache and count > self.blank.count:
            self.blank.add(self.cache.evict(count - self.blank.count))

    def _join_runs(self, count: int) -> None:
        """Evict more than `count` pages need, if they would be scattered.

        Evicting just enough would in time leave no two pages of a prompt side by side. Neighbours
        tend to be of one age, so evicting somewhat more joins them again. The newer half of what
        is free stays cached.
        """
        if self.cache and self.blank.pages_in(-(-count // RUN_PAGES)) < count:
            ahead = min(int(self.total * CLEARED_SHARE), CLEARED_PAGES, self.free // 2)
            self._make_blank(count + ahead)

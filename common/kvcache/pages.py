"""The KV pool's page numbers: which are free, and who uses the others."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial
from heapq import nlargest

from common.kvcache.prefix import PrefixCache
from common.kvcache.resume import resume_keys
from common.kvcache.store import StoreTier
from common.wire.footprint import Footprint
from common.wire.prefix import Key

RUN_PAGES = 16
"""A prompt is scattered if its runs are shorter than this on average."""
CLEARED_SHARE = 1 / 16
"""The most of the pool that is evicted early to give a prompt longer runs. It costs cache hits."""
CLEARED_PAGES = 1024
"""A further limit on that for large pools, since the next step waits for the eviction."""


class BlockTable:
    """One sequence's pages, in order. They are freed when its last user releases it.

    The users are the sequence itself, each launched step that includes it, a lease, and each
    unfinished read or copy. They are counted for the table and not for each page, so that a step
    costs the same however long its sequences are. Each page counts the tables that it is in.
    """

    def __init__(self, pool: "PagePool", pages: list[int]) -> None:
        self._pool, self.pages, self.users = pool, pages, 1
        """`pages` are those of full attention, one for each block."""
        self.keys: list[Key] = []
        """The cache keys of its first pages, which are full and never written again."""
        self.flushes = pool.cache.flushes if pool.cache else 0
        """The cache's flush count when it was made. After another flush, it is not cached."""
        self.sound = False
        """Whether a token was sampled from its pages, which shows that they hold numbers."""
        self.original: int | None = None
        """For a fork: the page that its first own page is copied from, which it keeps too."""
        self.window: list[int] = []
        self.window_from = 0
        """The window group's pages, block by block from this block on."""
        self.state: list[int] = []
        """The pages of its recurrent state."""
        self.kept: list[list[int]] = []
        """Any other pages that it keeps for a while, such as snapshots and draft tokens' states."""
        self.borrowed: list[int] = []
        """Those of `kept` that its first step begins from: a snapshot, or what a fork copies."""
        self.resume_points: set[int] = set()
        """After these numbers of blocks, a later request is likely to go on from the cache."""

    @property
    def size(self) -> int:
        """How many pages it has for good."""
        return len(self.pages) + len(self.window) + len(self.state)

    @property
    def side_pages(self) -> list[int]:
        """All those outside the group of full attention."""
        return [*self.window, *self.state, *(page for pages in self.kept for page in pages)]

    def retain(self) -> None:
        self.users += 1

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self._pool.end(self)


def release_all(tables: list[BlockTable]) -> None:
    for table in tables:
        if table.users > 1:
            table.users -= 1
        else:
            table.release()


class PagePool:
    """A page is in use or free. A free one is blank, or keeps its content for the prefix cache."""

    def __init__(
        self,
        total: int,
        footprint: Footprint,
        cache: PrefixCache | None = None,
        store: StoreTier | None = None,
    ) -> None:
        self.total, self.footprint, self.cache, self.store = total, footprint, cache, store
        self.page_size = footprint.page_size
        self.longest = footprint.longest(total)
        """The most tokens that one sequence can have."""
        self.free = total
        self.blank = BlankPages(total)
        self.ref_counts = [0] * total
        """By page, how many block tables have it."""
        self.returns = 0
        """How often pages have been freed. Until it changes, what did not fit still does not."""
        self._hits = 0

    @property
    def tokens_total(self) -> int:
        return self.footprint.as_tokens(self.total)

    @property
    def tokens_used(self) -> int:
        return self.footprint.as_tokens(self.total - self.free)

    @property
    def free_blocks(self) -> int:
        """How often `grow` can be called."""
        return self.free // self.footprint.block_pages

    @property
    def saving(self) -> bool:
        """Whether pages will come back by themselves, once they are copied to the host."""
        return bool(self.cache and self.cache.host and self.cache.host.saves)

    def cache_stats(self) -> dict[str, float]:
        host = self.cache.host if self.cache else None
        pages = {
            "kv_tokens_cached": len(self.cache.idle) if self.cache else 0,
            "host_tokens_total": host.total if host else 0,
            "host_tokens_cached": len(host.slots) if host else 0,
            "host_hit_tokens": host.pages_restored if host else 0,
        }
        tokens = {name: self.footprint.as_tokens(count) for name, count in pages.items()}
        stored = self.store.stats(self.footprint) if self.store else {}
        return {"cache_hit_tokens": self._hits * self.page_size, **tokens, **stored}

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def held_among(self, found: Sequence[int | None]) -> int:
        """How many of these cached pages can be had without taking a free one."""
        return sum(page is not None and self.ref_counts[page] > 0 for page in found)

    def take(
        self, count: int, found: Sequence[int | None] = (), transferred: bool = False
    ) -> BlockTable:
        """`count` pages for a prompt. The first are those `found`, with a new one for each None.

        Each run of adjacent pages is one transfer, so a `transferred` prompt gets few runs.
        """
        table = self._take(count, found, transferred)
        self._hits += len(found)
        return table

    def branch(self, table: BlockTable, shared: int) -> BlockTable:
        """A fork's block table: the first `shared` pages of `table`, and a new block after them."""
        branch = self._take(shared + 1, table.pages[:shared])
        branch.original = table.pages[shared]
        self.ref_counts[branch.original] += 1
        branch.window_from = shared
        branch.window = self.take_for(branch, self.footprint.window_width)
        branch.state = self.take_for(branch, self.footprint.state_width)
        return branch

    def complete_branch(self, branch: BlockTable, table: BlockTable) -> None:
        """Give a fork the window and state of `table`, once its prompt's last step is scheduled."""
        earlier = table.window[: len(table.window) - len(branch.window)]
        branch.borrowed = table.window[len(earlier) :] + table.state
        branch.window[:0], branch.window_from = earlier, table.window_from
        branch.kept.append(branch.borrowed)
        self.share(earlier + branch.borrowed)

    def branch_copies(self, branch: BlockTable) -> list[tuple[int, int]]:
        """The pages to copy before a fork's first step, and before its original's next."""
        if branch.original is None:
            return []
        own = branch.window[len(branch.window) - self.footprint.window_width :] + branch.state
        return [(branch.original, branch.pages[-1]), *zip(branch.borrowed, own, strict=True)]

    def grow(self, table: BlockTable) -> None:
        """Add a block."""
        page, *window = self.take_for(table, self.footprint.block_pages)
        table.pages.append(page)
        table.window += window

    def take_for(self, table: BlockTable, count: int) -> list[int]:
        """Blank pages from anywhere, which the caller puts into the table."""
        self._spend(count)
        self._make_blank(count)
        pages = [self.blank.take_highest() for _ in range(count)]
        for page in pages:
            self.ref_counts[page] = 1
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Count one more table for each of these pages, which are in use or cached."""
        for page in pages:
            if self.cache and not self.ref_counts[page]:
                del self.cache.idle[page]
                self.free -= 1
            self.ref_counts[page] += 1

    def unshare(self, pages: list[int]) -> None:
        """These pages have left a table."""
        self.blank.add([page for page in pages if self._leave(page)])
        self.returns += 1

    def caches(self, table: BlockTable) -> PrefixCache | None:
        """The cache that the table's pages may enter, if any."""
        return self.cache if self.cache and table.flushes == self.cache.flushes else None

    def publish(self, table: BlockTable, keys: list[Key]) -> None:
        """Put the table's first pages into the prefix cache. They must be final."""
        if cache := self.caches(table):
            for index in range(len(table.keys), len(keys)):
                cache.add(keys[index], table.pages[index])
                table.keys.append(keys[index])

    def flush(self) -> None:
        if self.cache:
            self.blank.add(self.cache.flush())

    def end(self, table: BlockTable) -> None:
        """Its last user has gone. Free its pages, after saving them to the host tier, if any."""
        host = self.cache.host if self.cache else None
        give_back = partial(self.give_back, table)
        keys, others = self._valid_keys(table), self._keep_resume_points(table)
        pages = [*table.pages[: len(keys)], *others.values()]
        if not host or not host.save([*keys, *others], pages, give_back, table.sound):
            give_back()

    def _keep_resume_points(self, table: BlockTable) -> dict[Key, int]:
        """Take the cached windows and snapshots that go with its pages into the table again.

        They are then saved with those pages, and count as used at the same time.
        """
        if not table.resume_points or not (cache := self.caches(table)):
            return {}
        found = {
            key: cache.pages[key]
            for blocks in sorted(table.resume_points)
            if blocks <= len(table.keys)
            for key in resume_keys(self.footprint, table.keys, blocks)
            if key in cache.pages
        }
        self.share(found.values())
        table.kept.append([*found.values()])
        return found

    def give_back(self, table: BlockTable) -> None:
        """Free the pages from last to first, so that a prefix is evicted after what follows it."""
        cache, keys, blank = self.cache, self._valid_keys(table), []
        original = [] if table.original is None else [table.original]
        for index, page in reversed(list(enumerate(table.pages + original + table.side_pages))):
            if cache and index < len(keys):
                # If another page had this key first, that one may have been evicted by now.
                cache.add(keys[index], page)
                cache.touch(keys[index])
            if self._leave(page):
                blank.append(page)
        self.blank.add(blank)
        self.returns += 1

    def _leave(self, page: int) -> bool:
        """Count one table less for the page. Returns whether that makes it blank."""
        self.ref_counts[page] -= 1
        if self.ref_counts[page]:
            return False
        self.free += 1
        if self.cache and page in self.cache.keys:
            self.cache.idle[page] = None
            return False
        return True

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
        return table.keys if self.caches(table) else []

    def _spend(self, count: int) -> None:
        if count > self.free:
            raise RuntimeError(f"{count} pages were taken from a pool with {self.free} free")
        self.free -= count

    def _make_blank(self, count: int) -> None:
        if self.cache and count > self.blank.count:
            self.blank.add(self.cache.evict(count - self.blank.count))

    def _join_runs(self, count: int) -> None:
        """Evict more than `count` pages need, if they would be scattered.

        Evicting just enough would in time leave no two pages of a prompt side by side. Adjacent
        pages tend to be equally old, so evicting somewhat more makes runs again. The newer half of
        the free pages stays cached.
        """
        if self.cache and self.blank.pages_in(-(-count // RUN_PAGES)) < count:
            ahead = min(int(self.total * CLEARED_SHARE), CLEARED_PAGES, self.free // 2)
            self._make_blank(count + ahead)


class BlankPages:
    """The blank pages, as runs of adjacent ones."""

    def __init__(self, total: int) -> None:
        self.count = total
        self.runs = [(0, total)]
        """Each is (first page, one past the last). In order, and never touching."""

    def take(self, count: int) -> list[int]:
        """The lowest run that is long enough, or else the longest runs."""
        self.count -= count
        pages: list[int] = []
        whole = next((run for run in self.runs if run[1] - run[0] >= count), None)
        for start, end in [whole] if whole else sorted(self.runs, key=lambda run: run[0] - run[1]):
            stop = min(end, start + count - len(pages))
            pages += range(start, stop)
            self._shrink(bisect_left(self.runs, (start, end)), stop, end)
            if len(pages) == count:
                break
        return pages

    def pages_in(self, runs: int) -> int:
        """The most that so many runs can give."""
        return sum(nlargest(runs, (end - start for start, end in self.runs)))

    def take_highest(self) -> int:
        """Single pages come from the top, so that they do not break up the low runs."""
        self.count -= 1
        start, end = self.runs[-1]
        self._shrink(len(self.runs) - 1, start, end - 1)
        return end - 1

    def add(self, pages: list[int]) -> None:
        self.count += len(pages)
        ordered, first = sorted(pages), 0
        for index, page in enumerate(ordered, 1):
            if index == len(ordered) or ordered[index] != page + 1:
                self._insert(ordered[first], page + 1)
                first = index

    def _shrink(self, index: int, start: int, end: int) -> None:
        self.runs[index : index + 1] = [(start, end)] if start < end else []

    def _insert(self, start: int, end: int) -> None:
        low = high = bisect_left(self.runs, (start, end))
        if low and self.runs[low - 1][1] == start:
            low -= 1
            start = self.runs[low][0]
        if high < len(self.runs) and self.runs[high][0] == end:
            end = self.runs[high][1]
            high += 1
        self.runs[low:high] = [(start, end)]

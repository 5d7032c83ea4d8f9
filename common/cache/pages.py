"""The KV pool's page numbers: which are free, and who uses the others."""

from bisect import bisect_left


class Hold:
    """One sequence's pages, in order. They return to the pool when their last user lets go.

    The users are the sequence itself, each launched step that includes it, a lease, and each
    unfinished read. They are counted for the hold and not for each page, so that a step costs
    the same however long its sequences are.

    The first `shared` pages belong to `base`, a hold of a prompt's pages whose users are holds.
    """

    __slots__ = ("_pool", "base", "pages", "shared", "users")

    def __init__(self, pool: "PagePool", pages: list[int]) -> None:
        self._pool, self.pages, self.users = pool, pages, 1
        self.base: Hold | None = None
        self.shared = 0

    def retain(self) -> None:
        self.users += 1

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            if own := self.pages[self.shared :]:
                self._pool.give_back(own)
            if self.base:
                self.base.release()


def retain_all(holds: list[Hold]) -> None:
    for hold in holds:
        hold.users += 1


def release_all(holds: list[Hold]) -> None:
    for hold in holds:
        if hold.users > 1:
            hold.users -= 1
        else:
            hold.release()


class PagePool:
    """Keeps free pages as runs, since a run of neighbouring pages is transferred as one block."""

    def __init__(self, total: int, page_size: int) -> None:
        self.total, self.page_size = total, page_size
        self.free = total
        self.runs = [(0, total)]
        """Each is (first page, one past the last). In order, and never touching."""
        self.returns = 0
        """How often pages have come back. While it stands still, what did not fit still won't."""

    @property
    def tokens_total(self) -> int:
        return self.total * self.page_size

    @property
    def tokens_used(self) -> int:
        return (self.total - self.free) * self.page_size

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self, count: int) -> Hold:
        """Pages for a prompt: the lowest run that is long enough, or else the longest runs."""
        self._spend(count)
        pages: list[int] = []
        whole = next((run for run in self.runs if run[1] - run[0] >= count), None)
        for start, end in [whole] if whole else sorted(self.runs, key=lambda run: run[0] - run[1]):
            stop = min(end, start + count - len(pages))
            pages += range(start, stop)
            self._shrink(bisect_left(self.runs, (start, end)), stop, end)
            if len(pages) == count:
                break
        return Hold(self, pages)

    def branch(self, hold: Hold, shared: int) -> Hold:
        """A hold that shares the first pages of a prompt's, and has a new one after them.

        The prompt's pages all stay until its last branch has gone, so that one can be copied.
        """
        if not hold.base:
            hold.base, hold.shared = Hold(self, list(hold.pages)), len(hold.pages)
        branch = Hold(self, hold.pages[:shared])
        branch.base, branch.shared = hold.base, shared
        hold.base.retain()
        self.grow(branch)
        return branch

    def grow(self, hold: Hold) -> None:
        """Add one page. It is the highest, so that single pages do not break up the low runs."""
        self._spend(1)
        start, end = self.runs[-1]
        hold.pages.append(end - 1)
        self._shrink(len(self.runs) - 1, start, end - 1)

    def give_back(self, pages: list[int]) -> None:
        self.free += len(pages)
        self.returns += 1
        ordered, first = sorted(pages), 0
        for index, page in enumerate(ordered, 1):
            if index == len(ordered) or ordered[index] != page + 1:
                self._insert(ordered[first], page + 1)
                first = index

    def _spend(self, count: int) -> None:
        if count > self.free:
            raise RuntimeError(f"{count} pages were taken from a pool with {self.free} free")
        self.free -= count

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

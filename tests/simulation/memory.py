"""A worker's KV pool, with a record of who holds each page and who may write to it."""

from collections import Counter

from common.kvcache.pages import PagePool
from tests.simulation.model import GARBAGE, LAYERS
from tests.simulation.timeline import Violation


class Memory(PagePool):
    """The real pool decides. This only watches it, and keeps the cells."""

    def __init__(self, total, page_size, cache=None):
        super().__init__(total, page_size, cache)
        self.page_cells = LAYERS * page_size
        self.cells = [GARBAGE] * (total * self.page_cells)
        self._writers = [None] * total
        """By page, the hold that got it blank, until it is blank again."""
        self._live = set()
        self._saved = set()
        """Those of the live holds that have no user, and wait for a copy to the host."""
        self._moved = False

    def take(self, count, found=(), transferred=False):
        return self._born(super().take(count, found, transferred), found)

    def branch(self, hold, shared):
        return self._born(super().branch(hold, shared), hold.pages[:shared])

    def grow(self, hold):
        super().grow(hold)
        self._own(hold.pages[-1], hold)

    def end(self, hold):
        self._saved.add(hold)
        super().end(hold)

    def give_back(self, hold):
        if hold not in self._saved:
            raise Violation(f"pages {hold.pages} were given back by someone who did not hold them")
        self._live.remove(hold)
        self._saved.remove(hold)
        self._moved = True
        super().give_back(hold)

    def writer_of(self, page):
        """None for a blank page."""
        return self._writers[page] if self.holds[page] or self._is_cached(page) else None

    def write(self, start, values, writer):
        """`writer` is the hold that the write was begun for."""
        size = self.page_cells
        for page in range(start // size, (start + len(values) - 1) // size + 1):
            if self.writer_of(page) not in (writer, None):
                raise Violation(f"page {page} was written while another request owned it")
        self.cells[start : start + len(values)] = values

    def audit(self, users):
        """`users` names a hold once for each sequence, step, lease, read and restore using it."""
        counted = 0
        for hold in self._live:
            counted += hold.users
            if hold.users != users.count(hold) or (not hold.users) != (hold in self._saved):
                raise Violation(
                    f"the counts do not add up: pages {hold.pages} count {hold.users} users "
                    f"and have {users.count(hold)}"
                )
        if counted != len(users):
            raise Violation("the counts do not add up: free pages are in use")
        if self._moved:
            self._moved = False
            self._audit_pages()

    def _audit_pages(self):
        held = Counter(page for hold in self._live for page in (*hold.pages, hold.original))
        blank = [page for start, end in self.blank.runs for page in range(start, end)]
        idle = list(self.cache.idle) if self.cache else []
        free = [page for page in range(self.total) if not held[page]]
        if (
            self.holds != [held[page] for page in range(self.total)]
            or sorted(blank + idle) != free
            or (self.free, self.blank.count) != (len(free), len(blank))
            or [page for page in free if self._is_cached(page)] != sorted(idle)
        ):
            raise Violation(f"the counts do not add up: {blank=}, {idle=}, and {free=}")

    def _is_cached(self, page):
        return self.cache is not None and page in self.cache.keys

    def _born(self, hold, found):
        self._live.add(hold)
        self._moved = True
        for page in hold.pages:
            if page not in found:
                self._own(page, hold)
        return hold

    def _own(self, page, hold):
        self._moved = True
        if self.holds[page] != 1 or self._is_cached(page):
            raise Violation(f"page {page} was given out twice")
        self._writers[page] = hold

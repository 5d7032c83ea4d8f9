"""A worker's KV pool, with a record of who owns each page."""

from common.cache.pages import PagePool
from tests.simulation.model import GARBAGE, LAYERS
from tests.simulation.timeline import Violation


class Memory(PagePool):
    """The real pool decides. This only watches it, and keeps the cells."""

    def __init__(self, total, page_size):
        super().__init__(total, page_size)
        self.page_cells = LAYERS * page_size
        self.cells = [GARBAGE] * (total * self.page_cells)
        self.owners = [None] * total
        self._holds = set()
        self._founders = {}
        self._moved = False

    def take(self, count):
        hold = super().take(count)
        self._holds.add(hold)
        self._own(hold.pages, hold)
        return hold

    def branch(self, hold, shared):
        branch = super().branch(hold, shared)
        self._holds |= {branch, hold.base}
        for page in hold.base.pages:
            self.owners[page] = hold.base
        self._founders[hold.base] = hold
        return branch

    def writer_of(self, page):
        """Of a prompt's shared pages, only the sequence that first had them may write any."""
        owner = self.owners[page]
        return self._founders.get(owner, owner)

    def grow(self, hold):
        super().grow(hold)
        self._own(hold.pages[-1:], hold)

    def give_back(self, pages):
        hold = self.owners[pages[0]]
        if hold is None or hold.pages[hold.shared :] != pages:
            raise Violation(f"pages {pages} were given back by someone who did not hold them")
        self._holds.remove(hold)
        self._founders.pop(hold, None)
        for page in pages:
            self.owners[page] = None
        self._moved = True
        super().give_back(pages)

    def write(self, start, values, writer):
        """`writer` is the hold that the write was begun for."""
        size = self.page_cells
        for page in range(start // size, (start + len(values) - 1) // size + 1):
            if self.writer_of(page) not in (writer, None):
                raise Violation(f"page {page} was written while another request owned it")
        self.cells[start : start + len(values)] = values

    def audit(self, users):
        """`users` names a hold once for each sequence, step, lease and read that uses it."""
        users = users + [hold.base for hold in set(users) if hold.base]
        # One whose pages are all shared gives none back.
        self._holds -= {h for h in self._holds if not h.users and h.shared == len(h.pages)}
        counted = 0
        for hold in self._holds:
            counted += hold.users
            if hold.users != users.count(hold):
                raise Violation(
                    f"the counts do not add up: pages {hold.pages} count {hold.users} users "
                    f"and have {users.count(hold)}"
                )
        if counted != len(users):
            raise Violation("the counts do not add up: free pages are in use")
        if self._moved:
            self._moved = False
            free = [page for start, end in self.runs for page in range(start, end)]
            unowned = [page for page, owner in enumerate(self.owners) if owner is None]
            if free != unowned or len(free) != self.free:
                raise Violation(f"the counts do not add up: {free} are free, {unowned} unowned")

    def _own(self, pages, hold):
        self._moved = True
        for page in pages:
            if self.owners[page] is not None:
                raise Violation(f"page {page} was given out twice")
            self.owners[page] = hold

"""The prefix cache: which page of the pool holds the KV cache that a key stands for.

A key covers all the tokens up to its page's end, so a hash table does the work of a radix tree.
"""

from collections import OrderedDict
from collections.abc import Callable

from common.kvcache.host import Copy, HostTier
from common.kvcache.journal import Journal
from common.wire.prefix import Key


class PrefixCache:
    def __init__(self, weight_version: str = "0") -> None:
        self.weight_version = weight_version
        self.journal = Journal()
        self.host: HostTier | None = None
        self.pages: dict[Key, int] = {}
        self.keys: dict[int, Key] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()
        """The cached pages that no sequence uses, least recently used first."""
        self.flushes = 0

    def add_host_tier(self, slots: int, start: Callable[[Copy], None]) -> None:
        self.host = HostTier(slots, self.journal, start)

    def find(self, keys: list[Key]) -> list[int | None]:
        """The pages of the longest prefix that is cached, and None for each on the host."""
        found: list[int | None] = []
        on_host = self.host.slots if self.host else {}
        for key in keys:
            page = self.pages.get(key)
            if page is None and key not in on_host:
                break
            found.append(page)
        return found

    def add(self, key: Key, page: int) -> None:
        """If another page has this key already, that one stays."""
        if key not in self.pages:
            self.pages[key], self.keys[page] = page, key
            self.journal.gained(key)

    def touch(self, key: Key) -> None:
        if (page := self.pages[key]) in self.idle:
            self.idle.move_to_end(page)

    def evict(self, count: int) -> list[int]:
        pages = [self.idle.popitem(last=False)[0] for _ in range(count)]
        for page in pages:
            key = self.keys.pop(page)
            del self.pages[key]
            self.journal.lost(key)
        return pages

    def flush(self) -> list[int]:
        """Forget everything, and return the pages that no sequence uses."""
        pages = list(self.idle)
        self.pages, self.keys, self.idle = {}, {}, OrderedDict()
        self.flushes += 1
        self.journal.clear()
        if self.host:
            self.host.flush()
        return pages

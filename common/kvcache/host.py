"""The cache's second tier: copies of pages in host memory, least recently used out first.

Pages are saved when their last user releases them, and not when they are evicted, so that an
allocation never waits for a copy.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from common.kvcache.journal import Journal
from common.wire.prefix import Key


class Copy(NamedTuple):
    """Between pages of the pool and slots of host memory, pair by pair."""

    pages: list[int]
    slots: list[int]
    to_host: bool
    done: Callable[[], None]
    """For the engine loop to call, once every byte has arrived."""


class HostTier:
    def __init__(self, total: int, journal: Journal, start: Callable[[Copy], None]) -> None:
        self.total, self._journal, self._start = total, journal, start
        self.slots: OrderedDict[Key, int] = OrderedDict()
        self.saves = 0
        """How many saves are under way."""
        self.pages_restored = 0
        self._blank = list(reversed(range(total)))
        self._readers: Counter[int] = Counter()
        """By slot, the restores that read it. Such a slot is not reused, even after a flush."""
        self._saving: set[Key] = set()

    def save(self, keys: list[Key], pages: list[int], done: Callable[[], None]) -> bool:
        """Copy those of a sequence's first pages that are missing here. False if none is copied."""
        self._touch(keys)
        saving = self._saving
        missing = [at for at, key in enumerate(keys) if key not in self.slots and key not in saving]
        slots = self._take(len(missing), spared=set(keys))
        if not slots:
            return False
        del missing[len(slots) :]
        saving.update(keys[at] for at in missing)

        def saved() -> None:
            self.saves -= 1
            if saving is self._saving:
                for at, slot in zip(missing, slots, strict=True):
                    saving.remove(keys[at])
                    self.slots[keys[at]] = slot
                    self._journal.gained(keys[at])
                self._touch(keys)
            else:  # The cache was flushed meanwhile.
                self._blank += slots
            done()

        self.saves += 1
        self._start(Copy([pages[at] for at in missing], slots, True, saved))
        return True

    def restore(self, keys: list[Key], pages: list[int], done: Callable[[], None]) -> None:
        slots = [self.slots[key] for key in keys]
        self._readers.update(slots)

        def restored() -> None:
            self._readers -= Counter(slots)
            for key, slot in zip(keys, slots, strict=True):
                if slot not in self._readers and self.slots.get(key) != slot:
                    self._blank.append(slot)
            self.pages_restored += len(slots)
            done()

        self._start(Copy(pages, slots, False, restored))

    def flush(self) -> None:
        self._blank += [slot for slot in self.slots.values() if slot not in self._readers]
        self.slots.clear()
        self._saving = set()

    def _touch(self, keys: list[Key]) -> None:
        """Mark them as used from last to first, so that a prefix outlives what follows it."""
        for key in reversed(keys):
            if key in self.slots:
                self.slots.move_to_end(key)

    def _take(self, count: int, spared: set[Key]) -> list[int]:
        """As many of `count` slots as can be had."""
        oldest = (k for k, s in self.slots.items() if s not in self._readers and k not in spared)
        for key in list(islice(oldest, max(0, count - len(self._blank)))):
            self._blank.append(self.slots.pop(key))
            self._journal.lost(key)
        return [self._blank.pop() for _ in range(min(count, len(self._blank)))]

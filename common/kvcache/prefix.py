"""The prefix cache: which page of the pool holds the KV cache that a key stands for.

A key covers all the tokens up to its page's end, so a hash table does the work of a radix tree.
The pages of windows and of recurrent states are cached like any others, under longer keys.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from common.wire.messages import CacheChanges
from common.wire.prefix import KEY_BYTES, Key, resume_key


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

    def add_host_tier(self, slots: int, start: Callable[["Copy"], None]) -> None:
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

    def has(self, key: Key) -> bool:
        """In either tier."""
        return key in self.pages or bool(self.host and key in self.host.slots)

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
        self._remove(pages)
        return pages

    def discard(self, keys: Iterable[Key]) -> list[int]:
        """Evict those of these keys that no sequence uses, and return their pages."""
        pages = [page for key in keys if (page := self.pages.get(key, -1)) in self.idle]
        for page in pages:
            del self.idle[page]
        self._remove(pages)
        return pages

    def _remove(self, pages: list[int]) -> None:
        for page in pages:
            key = self.keys.pop(page)
            del self.pages[key]
            self.journal.lost(key)

    def flush(self) -> list[int]:
        """Forget everything, and return the pages that no sequence uses."""
        pages = list(self.idle)
        self.pages, self.keys, self.idle = {}, {}, OrderedDict()
        self.flushes += 1
        self.journal.clear()
        if self.host:
            self.host.flush()
        return pages


class Journal:
    """Records the keys that the cache gains and loses, over both tiers, for routers' indexes."""

    def __init__(self) -> None:
        self.serial = 0
        self._tiers: dict[Key, int] = {}
        self._changed: dict[Key, bool] = {}
        """Since the last report: True for a key that was added, False for one removed."""
        self._cleared = False
        self._resumable: dict[Key, list[Key]] = {}
        """By resume key, the keys that it needs."""
        self._needed_by: dict[Key, set[Key]] = {}

    def gained(self, key: Key) -> None:
        tiers = self._tiers[key] = self._tiers.get(key, 0) + 1
        if tiers == 1 and len(key) == KEY_BYTES and self._changed.pop(key, None) is None:
            self._changed[key] = True

    def lost(self, key: Key) -> None:
        self._tiers[key] -= 1
        if not self._tiers[key]:
            del self._tiers[key]
            if len(key) == KEY_BYTES and self._changed.pop(key, None) is None:
                self._changed[key] = False
            while key in self._needed_by:
                self._withdraw(next(iter(self._needed_by[key])))

    def announce_resumable(self, key: Key, others: list[Key]) -> None:
        """Report the page's `resume_key` for as long as it and all these others are cached."""
        point, needs = resume_key(key), [key, *others]
        if point not in self._resumable and all(need in self._tiers for need in needs):
            self._resumable[point] = needs
            for need in needs:
                self._needed_by.setdefault(need, set()).add(point)
            self.gained(point)

    def _withdraw(self, point: Key) -> None:
        for need in self._resumable.pop(point):
            self._needed_by[need].remove(point)
            if not self._needed_by[need]:
                del self._needed_by[need]
        self.lost(point)

    def clear(self) -> None:
        self._tiers, self._changed, self._cleared = {}, {}, True
        self._resumable, self._needed_by = {}, {}

    def take_changes(self) -> CacheChanges | None:
        if not self._changed and not self._cleared:
            return None
        self.serial += 1
        changed, cleared = self._changed, self._cleared
        self._changed, self._cleared = {}, False
        if cleared:
            return self.listing()
        added = [key for key, held in changed.items() if held]
        return CacheChanges(self.serial, added, [key for key, held in changed.items() if not held])

    def listing(self) -> CacheChanges:
        """All the keys. Call `take_changes` first, so that the serial matches."""
        keys = [key for key in self._tiers if len(key) == KEY_BYTES]
        return CacheChanges(self.serial, keys, [], whole=True)


class Copy(NamedTuple):
    """Between pages of the pool and slots of host memory, pair by pair."""

    pages: list[int]
    slots: list[int]
    to_host: bool
    done: Callable[[], None]
    """For the engine loop to call, once every byte has arrived."""


class HostTier:
    """The cache's second tier: copies of pages in host memory, least recently used out first.

    Pages are saved when their last user releases them, and not when they are evicted, so that an
    allocation never waits for a copy.
    """

    def __init__(self, total: int, journal: Journal, start: Callable[[Copy], None]) -> None:
        self.total, self._journal, self._start = total, journal, start
        self.slots: OrderedDict[Key, int] = OrderedDict()
        self.saves = 0
        """How many saves are under way."""
        self.pages_restored = 0
        self._blank = list(reversed(range(total)))
        self._readers: Counter[int] = Counter()
        """By slot, the restores, uploads and waiting sequences that pin it.
        Such a slot is not reused, even after a flush."""
        self._saving: set[Key] = set()
        self.on_saved: Callable[[list[Key]], None] | None = None
        """Is told which pages of a sound table are here when it has ended, copied or not."""

    def save(
        self, keys: list[Key], pages: list[int], done: Callable[[], None], sound: bool = True
    ) -> bool:
        """Copy those of these pages that are missing here. False if none is copied."""
        self._touch(keys)
        saving = self._saving
        missing = [at for at, key in enumerate(keys) if key not in self.slots and key not in saving]
        slots = self._take(len(missing), spared=set(keys))
        if not slots:
            self._report(keys, sound)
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
                self._report(keys, sound)
            else:  # The cache was flushed meanwhile.
                self._blank += slots
            done()

        self.saves += 1
        self._start(Copy([pages[at] for at in missing], slots, True, saved))
        return True

    def restore(self, keys: list[Key], pages: list[int], done: Callable[[], None]) -> None:
        pinned = self.pin(keys)

        def restored() -> None:
            self.unpin(pinned)
            self.pages_restored += len(keys)
            done()

        self._start(Copy(pages, [pinned[key] for key in keys], False, restored))

    def pin(self, keys: list[Key]) -> dict[Key, int]:
        """The slots of those that are here. They keep their bytes until `unpin`."""
        pinned = {key: self.slots[key] for key in keys if key in self.slots}
        self._readers.update(pinned.values())
        return pinned

    def unpin(self, pinned: dict[Key, int]) -> None:
        self._readers -= Counter(pinned.values())
        for key, slot in pinned.items():
            if slot not in self._readers and self.slots.get(key) != slot:
                self._blank.append(slot)

    def fill(self, keys: list[Key]) -> tuple[list[int], Callable[[list[bool]], None]] | None:
        """A slot to load each of these pages into, and the call that says which have arrived."""
        slots, saving = self._take(len(keys), spared=set()), self._saving
        if len(slots) < len(keys):
            self._blank += slots
            return None

        def filled(arrived: list[bool]) -> None:
            for key, slot, whole in zip(keys, slots, arrived, strict=True):
                # The cache may have been flushed meanwhile, or the page saved from the pool.
                if whole and saving is self._saving and key not in self.slots and key not in saving:
                    self.slots[key] = slot
                    self._journal.gained(key)
                else:
                    self._blank.append(slot)

        return slots, filled

    def flush(self) -> None:
        self._blank += [slot for slot in self.slots.values() if slot not in self._readers]
        self.slots.clear()
        self._saving = set()

    def _report(self, keys: list[Key], sound: bool) -> None:
        if self.on_saved and sound:
            self.on_saved([key for key in keys if key in self.slots])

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

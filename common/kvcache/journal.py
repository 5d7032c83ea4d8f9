"""Records the keys that a worker's prefix cache gains and loses, for routers' indexes."""

from common.wire.messages import CacheChanges
from common.wire.prefix import Key


class Journal:
    """A key counts as cached while the pool or host memory has it."""

    def __init__(self) -> None:
        self.serial = 0
        self._tiers: dict[Key, int] = {}
        self._changed: dict[Key, bool] = {}
        """Since the last report: True for a key that was added, False for one removed."""
        self._cleared = False

    def gained(self, key: Key) -> None:
        tiers = self._tiers[key] = self._tiers.get(key, 0) + 1
        if tiers == 1 and self._changed.pop(key, None) is None:
            self._changed[key] = True

    def lost(self, key: Key) -> None:
        self._tiers[key] -= 1
        if not self._tiers[key]:
            del self._tiers[key]
            if self._changed.pop(key, None) is None:
                self._changed[key] = False

    def clear(self) -> None:
        self._tiers, self._changed, self._cleared = {}, {}, True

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
        return CacheChanges(self.serial, list(self._tiers), [], whole=True)

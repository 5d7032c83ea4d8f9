"""Names a worker's weights, so that workers which got the same updates have the same name."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import msgspec

Covers = Callable[[Collection[str]], bool]
"""Whether tensors of these names are all that the model has."""


@dataclass(frozen=True)
class Lineage:
    """A checkpoint, and the tensors that were sent since.

    Each tensor is identified by the serial of the update that last wrote it. So a worker that has
    fallen behind gets the fleet's fingerprint once it has been sent what it missed, in any parts.
    """

    base: str
    """The checkpoint's fingerprint, or empty once all its tensors have been overwritten."""
    serials: Mapping[str, int] = field(default_factory=dict)

    @property
    def checkpoint(self) -> str:
        if not self.serials:
            return self.base
        return _digest([self.base, sorted(self.serials.items())])

    @property
    def extent(self) -> str:
        """The same for two lineages that differ only in when their tensors were sent."""
        return _digest([self.base, sorted(self.serials)])

    def overwritten(self, names: Collection[str], serial: int, covers: Covers) -> "Lineage":
        serials = {**({} if covers(names) else self.serials), **dict.fromkeys(names, serial)}
        return Lineage("" if covers(serials) else self.base, serials)


def _digest(history: object) -> str:
    return hashlib.sha256(msgspec.json.encode(history)).hexdigest()[:16]

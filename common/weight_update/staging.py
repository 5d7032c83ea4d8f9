"""Brings new weights to every rank and checks them, while the old ones serve."""

import math
import time
from collections.abc import Callable, Collection

import msgspec

from common.loader.fingerprint import Checkpoint, fingerprint
from common.loader.parameters import Parameters
from common.models.registry import fetch_model
from common.weight_update.folder import compare
from common.weight_update.group import DTYPES
from common.weight_update.rank import PENDING
from common.wire.info import ModelFiles
from common.wire.updates import NOT_SAFETENSORS, FromDisk, FromGroup, JoinGroup, LeaveGroup

OnAllRanks = Callable[[str, bytes], None]
"""Runs the job of that name on every rank, between steps, and waits for all. Raises ValueError
if any rank's job did."""

POLL_SECONDS = 0.05


class WeightStaging:
    """Its methods block, and raise ValueError for what is refused."""

    def __init__(
        self, on_all_ranks: OnAllRanks, parameters: Parameters, files: ModelFiles, impl: str
    ) -> None:
        self._on_all_ranks, self._parameters = on_all_ranks, parameters
        self._files, self._impl = files, impl
        self.groups: set[str] = set()
        self._written, self._names = 0, list[str]()
        self._most_bytes = 9 * sum(map(math.prod, parameters.shapes.values())) + (16 << 20)
        """Every tensor in the widest type, with room for scales and a header."""

    def from_disk(self, order: FromDisk) -> tuple[str, list[str]]:
        """Returns the folder's fingerprint, and its text files that differ from those in use."""
        checkpoint = Checkpoint.find(folder := fetch_model(order.path, None, True, self._impl))
        unapplied, found = compare(folder, self._files), fingerprint(checkpoint)
        if order.checkpoint not in ("", found):
            raise ValueError(f"{order.path} has other weights by now (checkpoint {found})")
        self._run("open_folder", msgspec.json.encode([order.path, checkpoint.stamp, found]))
        return found, unapplied

    def write(self, part: bytes) -> None:
        """Take the next part of a safetensors file. The first must have the whole header."""
        if not self._written:
            self._names = _names_in(part)
            self._check_names(self._names)
        self._written += len(part)
        self._check_size(self._written)
        self._on_all_ranks("write", part)

    def from_written(self) -> list[str]:
        if not self._written:
            raise ValueError(NOT_SAFETENSORS)
        self._run("open_written")
        return self._names

    def from_group(self, tensors: FromGroup) -> list[str]:
        """Bad tensors are received too, or the trainer would be left waiting to send them."""
        if unknown := set(tensors.dtypes) - DTYPES.keys():
            raise ValueError(f"the dtype {min(unknown)[:50]} is none of {', '.join(DTYPES)}")
        self._check_size(8 * sum(map(math.prod, tensors.shapes)))
        self._in_group(tensors.group, "receive", tensors, "the broadcast failed")
        self._check_names(tensors.names)
        self._run("open_written")
        return tensors.names

    def join(self, order: JoinGroup) -> None:
        self._in_group(order.group, "join", order, f"cannot join {order.host}:{order.port}")
        self.groups.add(order.group)

    def leave(self, order: LeaveGroup) -> None:
        self.groups.discard(order.group)
        self._on_all_ranks("leave", order.group.encode())

    def back_up(self) -> None:
        """Save the tensors that the staged ones would overwrite."""
        self._run("back_up")

    def discard(self) -> None:
        self._written = 0
        self._on_all_ranks("discard", b"")

    def _in_group(self, group: str, job: str, order: object, failure: str) -> None:
        try:
            self._run(job, msgspec.json.encode(order))
        except ValueError as error:
            self.leave(LeaveGroup(group))
            raise ValueError(
                f"{failure} ({error}). All of world_size ranks must take part: make the group anew"
            ) from None

    def _run(self, job: str, payload: bytes = b"") -> None:
        self._on_all_ranks(job, payload)
        while True:
            try:
                return self._on_all_ranks("settle", b"")
            except ValueError as error:
                if PENDING not in str(error):
                    raise
            time.sleep(POLL_SECONDS)

    def _check_names(self, names: Collection[str]) -> None:
        if unknown := self._parameters.unknown(names):
            raise ValueError(
                f"the model has no tensor {min(unknown)[:200]}: use the names of its checkpoint, "
                "and send scales and zero points with their weight"
            )
        if not names:
            raise ValueError("no tensor was sent")

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise ValueError("the tensors are larger than the whole model")


def _names_in(start: bytes) -> list[str]:
    length = int.from_bytes(start[:8], "little")
    try:
        header = msgspec.json.decode(start[8 : 8 + length], type=dict[str, msgspec.Raw])
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise ValueError(NOT_SAFETENSORS) from None
    return [name for name in header if name != "__metadata__"]

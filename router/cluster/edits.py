"""The workers that an operator has added or removed, the same in all of a router's processes."""

from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Literal, cast

from common.wire.address import Address
from common.wire.info import Role

Edit = Role | Literal["removed"]


class Edits:
    """Processes that are given one `folder` see each other's edits after `refresh`."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.by_address: dict[Address, Edit] = {}

    def set(self, address: Address, edit: Edit) -> None:
        self.by_address[address] = edit
        if self._folder:
            with NamedTemporaryFile("w", dir=self._folder, delete=False) as draft:
                draft.write(edit)
            Path(draft.name).rename(self._folder / f"worker-{address}")

    def forget(self, address: Address) -> None:
        del self.by_address[address]
        if self._folder:
            (self._folder / f"worker-{address}").unlink(missing_ok=True)

    def refresh(self) -> None:
        if not self._folder:
            return
        self.by_address = {}
        for path in self._folder.glob("worker-*"):
            address = Address.parse(path.name.removeprefix("worker-"))
            try:
                self.by_address[address] = cast(Edit, path.read_text())
            except FileNotFoundError:
                continue  # Another process has just forgotten it.

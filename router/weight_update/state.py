"""Keeps each model's last update in `--state-dir`, for when no running process remembers it.

Each update gets a file of its own, so a process that hears late of an earlier update cannot
overwrite a later one.
"""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from common.wire.info import LastUpdate

log = logging.getLogger(__name__)


def read_updates(folder: Path) -> list[tuple[str, LastUpdate]]:
    """Each with its model's served name. Raises ValueError if a file cannot be read."""
    updates = []
    for path in folder.glob("update-*.json"):
        try:
            updates.append(msgspec.json.decode(path.read_bytes(), type=tuple[str, LastUpdate]))
        except FileNotFoundError:  # Another process has just replaced it, and the workers know.
            continue
        except (OSError, msgspec.DecodeError) as error:
            raise ValueError(
                f"cannot read the last weight update from {path} ({error}): remove the file, and "
                "repeat the update"
            ) from None
    return updates


def save_update(folder: Path, name: str, update: LastUpdate) -> None:
    prefix = f"update-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    path, partial = folder / f"{prefix}-{update.serial:020}.json", folder / f"{os.getpid()}.partial"
    try:
        with partial.open("wb") as file:
            file.write(msgspec.json.encode((name, update)))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # The workers have taken the update, so it holds all the same.
        return log.error("cannot save the last weight update in %s: %s", folder, error)
    for earlier in folder.glob(f"{prefix}-*.json"):
        if earlier.name < path.name:
            with suppress(OSError):
                earlier.unlink()

"""/dev/shm, through which NCCL's ranks on one host exchange data."""

import logging
import shutil
from pathlib import Path
from tempfile import TemporaryFile

NCCL_BYTES = 1 << 29
"""Half of the advised size, so that such a folder still passes while a worker is using it."""
NCCL_REMEDY = "give it 1 GiB or more: docker run --shm-size=1g, or the chart's shmSize"

log = logging.getLogger(__name__)


def writable_bytes(folder: Path) -> int:
    """The folder's free space. Raises OSError if nothing can be written there."""
    with TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"\0")
    return shutil.disk_usage(folder).free


def check_room_for_nccl() -> None:
    """NCCL's own error names neither cause nor remedy."""
    try:
        free = writable_bytes(Path("/dev/shm"))
    except OSError as error:
        problem = f"/dev/shm: cannot be written: {error.strerror}. NCCL needs it"
        raise ValueError(f"{problem}: {NCCL_REMEDY}") from None
    if free < NCCL_BYTES:
        log.warning("/dev/shm: %d MiB free, which NCCL may use up: %s", free >> 20, NCCL_REMEDY)

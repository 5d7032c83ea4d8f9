"""/dev/shm. Only NCCL keeps data there, so without it the folder only has to work."""

import shutil
from tempfile import TemporaryFile

from baton.tools.doctor.finding import Finding, Findings
from baton.tools.doctor.host import Host

NCCL_BYTES = 1 << 29
"""Half of the advice, so that a folder of that size passes while a worker uses it."""
_FOR_NCCL = "give it 1 GiB or more: docker run --shm-size=1g, or the chart's shmSize"


def check_shm(host: Host, nccl: bool = False) -> Findings:
    folder = host.root / "dev/shm"
    try:
        with TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
        free = shutil.disk_usage(folder).free
    except OSError as error:
        detail = f"cannot be written: {error.strerror}"
        if nccl:
            yield Finding("/dev/shm", "fail", f"{detail}. NCCL needs it", _FOR_NCCL)
            return
        remedy = "make room there, or mount a tmpfs. A container's default of 64 MB is enough"
        yield Finding("/dev/shm", "warn", f"{detail}. `baton plan` needs it, and CUDA may", remedy)
        return
    detail = f"{free >> 20} MiB free"
    if nccl and free < NCCL_BYTES:
        yield Finding("/dev/shm", "warn", f"{detail}, which NCCL may use up", _FOR_NCCL)
    else:
        yield Finding("/dev/shm", "ok", detail)

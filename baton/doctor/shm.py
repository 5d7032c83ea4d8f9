"""/dev/shm. Baton's processes share nothing through it, so it only has to work."""

import shutil
from tempfile import TemporaryFile

from baton.doctor.finding import Finding, Findings
from baton.doctor.host import Host


def check_shm(host: Host) -> Findings:
    folder = host.root / "dev/shm"
    try:
        with TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
        free = shutil.disk_usage(folder).free
    except OSError as error:
        detail = f"cannot be written: {error.strerror}. `baton plan` needs it, and CUDA may"
        remedy = "make room there, or mount a tmpfs. A container's default of 64 MB is enough"
        yield Finding("/dev/shm", "warn", detail, remedy)
    else:
        yield Finding("/dev/shm", "ok", f"{free >> 20} MiB free. Baton keeps no data there")

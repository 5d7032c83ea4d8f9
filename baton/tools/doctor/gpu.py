"""The driver and the GPUs, as nvidia-smi reports them."""

import csv
from typing import NamedTuple

from baton.tools.doctor.finding import Finding, Findings
from baton.tools.doctor.host import Host, ProbeFailed
from baton.tools.doctor.pins import CUDA_MAJOR, numbers
from baton.tools.doctor.settings import Extra

LEAST_DRIVER = 580
LEAST_CAPABILITY = (8, 0)
FP8_CAPABILITY = (8, 9)

_DRIVER_REMEDY = (
    f"install NVIDIA's driver {LEAST_DRIVER} or later and reboot. In a container, ask for a GPU: "
    "docker run --gpus all, or the resource nvidia.com/gpu"
)


class _Gpu(NamedTuple):
    """The fields are named as in nvidia-smi's queries."""

    name: str
    compute_cap: str
    compute_mode: str
    memory_free: str
    memory_total: str

    @property
    def usable(self) -> bool:
        return numbers(self.compute_cap) >= LEAST_CAPABILITY and self.compute_mode != "Prohibited"


def check_gpus(host: Host, extra: Extra) -> Findings:
    if extra == "cpu":
        yield _idle_gpu(host)
        return
    try:
        # Asked for alone, because an old driver refuses a query with fields that it lacks.
        driver = _query(host, "driver_version")[0][0]
        if numbers(driver) < (LEAST_DRIVER,):
            detail = f"{driver}, and CUDA {CUDA_MAJOR} needs {LEAST_DRIVER}"
            yield Finding("driver", "fail", detail, _DRIVER_REMEDY)
            return
        yield Finding("driver", "ok", driver)
        fields = (field.replace("memory_", "memory.") for field in _Gpu._fields)
        gpus = [_Gpu(*row) for row in _query(host, *fields)]
    except ProbeFailed as why:
        yield Finding("driver", "fail", f"nvidia-smi {why}", _DRIVER_REMEDY)
        return
    for index, gpu in enumerate(gpus):
        yield _judge(index, gpu, any(other.usable for other in gpus))


def _idle_gpu(host: Host) -> Finding:
    try:
        name = _query(host, "name")[0][0]
    except ProbeFailed:
        return Finding("gpu", "skip", "none found: workers will run on the CPU")
    remedy = "to use it, install the extra cuda in a new environment"
    return Finding("gpu", "warn", f"workers will run on the CPU, beside an idle {name}", remedy)


def _judge(index: int, gpu: _Gpu, any_usable: bool) -> Finding:
    check = f"gpu {index}"
    detail = f"{gpu.name}, compute capability {gpu.compute_cap}"
    if numbers(gpu.compute_cap) < LEAST_CAPABILITY:
        remedy = "Baton needs 8.0: choose another GPU with --gpu or CUDA_VISIBLE_DEVICES"
        return Finding(check, "warn" if any_usable else "fail", detail, remedy)
    if gpu.compute_mode in ("Prohibited", "Exclusive_Process"):
        detail += f", in the compute mode {gpu.compute_mode}"
        remedy = f"for workers to share it: sudo nvidia-smi -i {index} --compute-mode=DEFAULT"
        return Finding(check, "warn" if any_usable else "fail", detail, remedy)
    if numbers(gpu.compute_cap) < FP8_CAPABILITY:
        detail += " (no FP8)"
    if gpu.memory_free.isdigit():  # A GPU that is divided by MIG may not say.
        detail += f", {gpu.memory_free} of {gpu.memory_total} MiB free"
    return Finding(check, "ok", detail)


def _query(host: Host, *fields: str) -> list[list[str]]:
    """A row for each GPU, of which there is at least one. Raises `ProbeFailed`."""
    query = f"--query-gpu={','.join(fields)}"
    text = host.run("nvidia-smi", query, "--format=csv,noheader,nounits")
    lines = [line for line in text.splitlines() if line and not line.startswith("WARNING")]
    rows = list(csv.reader(lines, skipinitialspace=True))
    if not rows or any(len(row) != len(fields) for row in rows):
        raise ProbeFailed(f"lists no GPU: it printed {text[:200]!r}")
    return rows

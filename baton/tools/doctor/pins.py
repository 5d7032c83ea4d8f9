"""The versions that each extra installs. A test compares them with the constraints files."""

import re

from baton.tools.doctor.host import Host
from baton.tools.doctor.settings import Extra

MOONCAKE = "mooncake-transfer-engine"
WHEELS: dict[Extra, str] = {"cpu": f"{MOONCAKE}-non-cuda", "cuda": f"{MOONCAKE}-cuda13"}
PINS: dict[Extra, dict[str, str]] = {
    "cpu": {"torch": "2.13.0", WHEELS["cpu"]: "0.3.13.post1"},
    "cuda": {
        "torch": "2.11.0",
        "triton": "3.6.0",
        "flashinfer-python": "0.6.12",
        "apache-tvm-ffi": "0.1.11",
        "sglang-kernel": "0.4.4",
        WHEELS["cuda"]: "0.3.14",
    },
}
CUDA_MAJOR = 13


def installed_extra(host: Host) -> Extra | None:
    """A partly installed extra counts, so that a broken worker is not taken for a router."""
    if host.packages.keys() & {"flashinfer-python", "sglang-kernel", WHEELS["cuda"]}:
        return "cuda"
    return "cpu" if "torch" in host.packages or mooncake_wheels(host) else None


def mooncake_wheels(host: Host) -> list[str]:
    return sorted(name for name in host.packages if name.startswith(MOONCAKE))


def install_command(extra: Extra) -> str:
    return f"pip install --constraint constraints/{extra}.txt '.[{extra}]'"


def is_pinned(extra: Extra, package: str, version: str) -> bool:
    """Builds such as 2.11.0+cu130 count as their release."""
    return version.partition("+")[0] == PINS[extra].get(package)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))

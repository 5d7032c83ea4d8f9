"""The machine as the checks see it, and the versions that it should have.

The checks reach the machine only through `Host`, so that a test can put another in its place.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import Any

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
"""What each extra installs. A test compares this with the constraints files."""
CUDA_MAJOR = 13

_PROBES = Path(__file__).with_name("probes.py")
_LONGEST_REASON = 300


class ProbeFailed(Exception):
    """A program gave no answer. The text says why, worded to follow the program's name."""


@dataclass(frozen=True)
class Host:
    root: Path
    """Where dev, proc, sys and usr are."""
    environ: Mapping[str, str]
    packages: Mapping[str, str]
    """The installed versions, by normalized name."""
    python_headers: Path
    timeout: float

    @classmethod
    def this(cls, timeout: float) -> "Host":
        headers = Path(sysconfig.get_path("include"))
        return cls(Path("/"), os.environ, installed(sys.path), headers, timeout)

    def which(self, program: str) -> str | None:
        return shutil.which(program, path=self.environ.get("PATH", os.defpath))

    def run(self, *command: str) -> str:
        """The command's output. Raises `ProbeFailed`."""
        # A file, because a grandchild could keep a pipe open after the command has ended.
        with TemporaryFile("w+", errors="replace") as output:
            try:
                code = subprocess.run(
                    command,
                    env=self.environ,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=self.timeout,
                ).returncode
            except OSError as error:
                raise ProbeFailed(f"cannot be run: {error.strerror}") from None
            except subprocess.TimeoutExpired:
                raise ProbeFailed(f"did not end within --timeout {self.timeout:g}") from None
            output.seek(0)
            text = output.read().strip()
        if code < 0:
            raise ProbeFailed(f"crashed: {signal.strsignal(-code)}")
        if code:
            raise ProbeFailed(f"failed: {_reason(text) or f'exit status {code}'}")
        return text

    def probe(self, name: str, *arguments: str) -> Any:
        """The answer of one of `probes.py`'s functions. Raises `ProbeFailed`."""
        with NamedTemporaryFile() as answer:
            # Without -P, the script's neighbour mooncake.py would hide the real package.
            said = self.run(sys.executable, "-P", str(_PROBES), answer.name, name, *arguments)
            if not (text := answer.read()):
                raise ProbeFailed(f"ended the process: {_reason(said) or 'it gave no reason'}")
        return json.loads(text)


def installed(path: list[str]) -> dict[str, str]:
    """Versions by normalized name. A package installed twice counts where it comes first."""
    found = [package.metadata for package in distributions(path=path)]
    named = [about for about in reversed(found) if "Name" in about and "Version" in about]
    return {re.sub(r"[-_.]+", "-", about["Name"]).lower(): about["Version"] for about in named}


def _reason(output: str) -> str:
    """A failed program's output on one line, without a traceback's frames."""
    _, traceback, rest = output.rpartition("Traceback (most recent call last):\n")
    if traceback:
        output = re.sub(r"\A(  .*\n)+", "", rest)
    return " ".join(output.split())[:_LONGEST_REASON]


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

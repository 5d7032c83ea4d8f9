"""The machine as the checks see it, so that a test can put another in its place."""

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

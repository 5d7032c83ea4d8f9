"""Loads native code, as a script in a child process that is allowed to crash.

It imports nothing of Baton's, and writes its answer as JSON to the file of its first argument,
because libraries print what they like.
"""

import ctypes
import importlib
import json
import resource
import sys
import warnings
from collections.abc import Callable
from pathlib import Path


def _libraries(*names: str) -> object:
    """Those that cannot be loaded. Unlike ldconfig, this heeds LD_LIBRARY_PATH."""
    missing = []
    for name in names:
        try:
            ctypes.CDLL(name)
        except OSError:
            missing.append(name)
    return missing


def _modules(*names: str) -> object:
    for name in names:
        importlib.import_module(name)
    return None


def _torch(device: str) -> object:
    """Makes no CUDA context, which would take memory from a worker that is running."""
    torch = importlib.import_module("torch")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        gpus = torch.cuda.device_count() if device == "cuda" and torch.cuda.is_available() else 0
    warning = str(said[0].message) if said else None
    return {"cuda": torch.version.cuda, "gpus": gpus, "warning": warning}


def _collectives(backend: str) -> object:
    """Without making a group, which would open ports and take GPU memory."""
    torch = importlib.import_module("torch")
    distributed = importlib.import_module("torch.distributed")
    built = distributed.is_available() and getattr(distributed, f"is_{backend}_available")()
    return {"built": built, "gpus": torch.cuda.device_count() if backend == "nccl" else 0}


def _mooncake(*first: str) -> object:
    """Whether it has CUDA. No engine is started, since that opens ports."""
    _modules(*first)
    return bool(getattr(importlib.import_module("mooncake.engine"), "SUPPORT_CUDA", False))


_PROBES: dict[str, Callable[..., object]] = {
    "libraries": _libraries,
    "modules": _modules,
    "torch": _torch,
    "collectives": _collectives,
    "mooncake": _mooncake,
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answer, probe, *arguments = sys.argv[1:]
    Path(answer).write_text(json.dumps(_PROBES[probe](*arguments)))

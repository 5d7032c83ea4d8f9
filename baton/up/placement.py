"""Divides one machine's GPUs, cores and memory among workers."""

import ctypes
import importlib.util
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from common.wire.info import Role

YIELD_TO_PREFILL_MS = 200.0
"""For a decode worker that shares its GPU with all the prefill workers."""

_CUDA_STUB_LIBRARY, _CUDA_NO_DEVICE = 34, 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    gpus: int
    """Those that workers will use: 0 puts them on the CPU."""
    cores: int

    @classmethod
    def detect(cls, device: str) -> "Machine":
        """What this machine offers for `--device`."""
        gpus = 0 if device == "cpu" else _count_gpus()
        if device == "cuda" and not gpus:
            raise ValueError(
                "--device cuda was given, but the NVIDIA driver shows no GPU: "
                "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu"
            )
        if device == "auto" and gpus and not importlib.util.find_spec("flashinfer"):
            log.warning("Running on the CPU: install baton-serve[cuda] to use this machine's GPU")
            gpus = 0
        return cls(gpus, len(os.sched_getaffinity(0)))

    def threads_each(self, workers: int) -> int:
        return max(1, self.cores // workers)


def place(roles: Sequence[Role], gpus: int, given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each worker's flags: those that the user has `given`, and its share of the machine.

    Each gets both roles' flags, since it may be switched.
    """
    if not gpus:
        share = {"memory_fraction": 1 / len(roles)}
        return [{**share, **given, "device": "cpu"} for _ in roles]

    # Neighbours share a card, so that the two roles meet on as few cards as possible.
    used = min(gpus, len(roles))
    cards = [given.get("gpu", index * used // len(roles)) for index in range(len(roles))]
    placed = []
    for role, card in zip(roles, cards, strict=True):
        sharing = [other for other, its in zip(roles, cards, strict=True) if its == card]
        flags = {"gpu": card, "memory_fraction": 1 / len(sharing)}
        if role == "decode" and 0 < sharing.count("prefill") == roles.count("prefill"):
            flags["yield_to_prefill_ms"] = YIELD_TO_PREFILL_MS
        flags |= {**given, "device": "cuda"}
        if flags.get("transport", "auto") == "auto" and "ib_device" not in flags:
            flags["transport"] = "ipc"
        placed.append(flags)
    return placed


def _count_gpus() -> int:
    """Ask the driver, which applies CUDA_VISIBLE_DEVICES. Importing torch would take seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _CUDA_STUB_LIBRARY, _CUDA_NO_DEVICE):
        raise OSError(
            f"the NVIDIA driver failed to start (CUDA error {status}): "
            "check nvidia-smi, or use --device cpu"
        )
    return count.value

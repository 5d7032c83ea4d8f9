"""Mooncake Store's client, on an engine that is as closed as a worker's.

The store's memory is such a client too, which gives the master a segment.
"""

import ctypes
import importlib
import mmap
import os
import signal
from importlib.metadata import distributions
from typing import Any, Literal

import msgspec

from common.telemetry.logs import hiding_native_lines
from common.wire.address import Address
from kvtransfer.gate import Access, Gate
from kvtransfer.mooncake import SELECTORS, Mooncake

StoreTransport = Literal["rdma", "tcp"]

FULL_AT = 0.9
"""The share of its memory at which the master begins to evict."""
_PR_SET_PDEATHSIG = 1


class StoreInfo(msgspec.Struct, frozen=True):
    """The JSON body of the store's `GET /info`."""

    instance: int
    segment: str
    """That of its memory. The master has the same loopback address, and the same gate."""
    master_port: int
    transport: StoreTransport
    size: int
    """In bytes."""


class StoreEngine(Mooncake):
    """It changes the environment, so it needs a process of its own."""

    def __init__(self, transport: StoreTransport, access: Access, nics: str | None) -> None:
        os.environ.pop(SELECTORS["ipc"], None)  # Hand-offs may use another transport.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A context would take memory from a worker.
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")  # A full store warns of every put.
        os.environ.setdefault("MC_STORE_CLIENT_METRIC", "0")
        if not any(distributions(name="mooncake-transfer-engine-non-cuda")):
            importlib.import_module("torch")  # It loads the libraries that the CUDA wheel needs.
        # The client registers what it needs. This page is not from the heap, since RDMA leaves a
        # registered page out of a fork, and with it whatever else lies there.
        self._unused = ctypes.c_char.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
        super().__init__(transport, access, ctypes.addressof(self._unused), mmap.PAGESIZE, nics)

    @property
    def gate(self) -> Gate:
        return self._gate

    def open_to_peers(self, port: int) -> None:
        """Have the gate lead to this port of the engine's address too."""
        self._ports.add(port)

    def join(self, master: Address, size: int = 0) -> Any:
        """A client of this master, which gives the store `size` bytes."""
        client = importlib.import_module("mooncake.store").MooncakeDistributedStore()
        name, engine = str(self._gate.segment.name), self._engine.get_engine()
        transport, nics = self._transport, self._ib_device or ""
        with hiding_native_lines(["Logging before InitGoogleLogging()", "already installed"]):
            code = client.setup(name, "P2PHANDSHAKE", size, 0, transport, nics, str(master), engine)
        if code:
            raise ValueError(f"Mooncake Store failed to start over {transport} (code {code})")
        return client

    def _start_engine(self) -> tuple[Any, Address, set[int]]:
        engine, name, self._ports = super()._start_engine()
        return engine, name, self._ports


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

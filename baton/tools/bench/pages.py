"""A prompt's worth of made-up KV pages, and the process that holds them for another to pull."""

import random
import socket
from contextlib import suppress
from types import ModuleType
from typing import Any

import msgspec
import numpy

from baton.tools.bench import BenchError
from baton.tools.bench.settings import TransferSettings
from common.wire.proof import Proof, ProvenListener
from common.wire.secret import Secret, proof_key
from kvtransfer.gate import Access
from kvtransfer.mooncake import Mooncake, choose_transport
from kvtransfer.ranges import PageLayout


class PageSource(msgspec.Struct, frozen=True):
    """The first line that a source sends. It then answers each byte with all its pages."""

    shape: str
    """What both sides must agree on."""
    segment: str
    base: int
    seed: int


Array = Any
"""NumPy's in host memory and torch's on a GPU. Only what both can do is asked of it."""


class BenchPool:
    """Pages registered with Mooncake, and as much host memory for a plain socket."""

    def __init__(self, settings: TransferSettings, access: Access) -> None:
        self._torch = None if settings.device == "cpu" else _torch_with_gpu()
        self.on_gpu = self._torch is not None
        if settings.device == "cuda" and not self.on_gpu:
            raise BenchError("--device cuda needs a GPU and the cuda extra")
        self.transport = choose_transport(settings.transport, self.on_gpu, settings.ib_device)
        token_bytes = 2 * settings.kv_heads * settings.head_dim * settings.kv_bytes
        self.layout = PageLayout(settings.layers, settings.page_size * token_bytes)
        size = (-(-settings.tokens // settings.page_size), self.layout.page_bytes)
        self.shape = f"{size[0]} pages of {size[1]:,} bytes over {self.transport}"
        try:
            # Written to, so that no transfer pays for page faults.
            host_pages = numpy.ones(size, numpy.uint8)
            self.pages = self.on_device(host_pages)
        except (MemoryError, RuntimeError) as error:
            raise BenchError(f"no room for {self.shape} ({error}): lower --tokens") from None
        self.host_bytes = host_pages.data.cast("B")
        base = self.pages.data_ptr() if self.on_gpu else host_pages.ctypes.data
        self.mooncake = Mooncake(
            self.transport, access, base, host_pages.nbytes, settings.ib_device
        )

    def on_device(self, array: Array) -> Array:
        return self._torch.from_numpy(array).cuda() if self._torch else array

    def wait(self) -> None:
        if self._torch:
            self._torch.cuda.synchronize()


def _torch_with_gpu() -> ModuleType | None:
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def page_contents(seed: int, pool: BenchPool) -> list[Array]:
    """What a source's pages hold: random bytes, shifted by the page's number.

    Both sides can compute it, and a misplaced byte or page shows.
    """
    count, length = pool.pages.shape
    noise = bytearray(random.Random(seed).randbytes(length + count))
    array = pool.on_device(numpy.frombuffer(noise, numpy.uint8))
    return [array[number : number + length] for number in range(count)]


def bench_proof(secret: Secret | None) -> Proof:
    return Proof(proof_key(secret), "bench transfer")


def serve_pages(settings: TransferSettings, listener: socket.socket, secret: Secret | None) -> None:
    """Hold pages for one puller after another, for ever."""
    host = listener.getsockname()[0]
    pool, seed = BenchPool(settings, Access(host, host, secret)), random.getrandbits(63)
    for number, contents in enumerate(page_contents(seed, pool)):
        pool.pages[number] = contents
    pool.wait()
    source = PageSource(pool.shape, pool.mooncake.segment, pool.mooncake.base, seed)
    pullers = ProvenListener(listener, bench_proof(secret))
    while True:
        if not (connection := pullers.accept(timeout=60)):
            continue
        connection.settimeout(None)
        with connection, suppress(ConnectionError):  # A puller may leave at any time.
            connection.sendall(msgspec.json.encode(source) + b"\n")
            while connection.recv(1):
                connection.sendall(pool.host_bytes)

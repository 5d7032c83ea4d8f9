"""A prompt's worth of made-up KV pages, and the process that holds them for another to pull."""

import random
import socket
from contextlib import suppress

import msgspec
import torch

from baton.bench import BenchError
from baton.bench.settings import TransferSettings
from kvtransfer.mooncake import Mooncake, choose_transport
from kvtransfer.ranges import PageLayout


class Source(msgspec.Struct, frozen=True):
    """The first line that a source sends. It then answers each byte with all its pages."""

    shape: str
    """What both sides must agree on."""
    segment: str
    base: int
    seed: int


class Pool:
    """Pages registered with Mooncake, and the same amount of host memory for a plain socket."""

    def __init__(self, settings: TransferSettings, host: str) -> None:
        if settings.device == "cuda" and not torch.cuda.is_available():
            raise BenchError("--device cuda needs a GPU that torch can use")
        self.on_gpu = settings.device != "cpu" and torch.cuda.is_available()
        self.transport = choose_transport(settings.transport, self.on_gpu, settings.ib_device)
        token_bytes = 2 * settings.kv_heads * settings.head_dim * settings.kv_bytes
        self.layout = PageLayout(settings.layers, settings.page_size * token_bytes)
        size = (-(-settings.tokens // settings.page_size), self.layout.page_bytes)
        self.shape = f"{size[0]} pages of {size[1]:,} bytes over {self.transport}"
        torch.set_num_threads(1)  # Idle threads of torch's spin, on cores that the transfer needs.
        try:
            self.host_pages = torch.zeros(size, dtype=torch.uint8)
            self.pages = self.host_pages.cuda() if self.on_gpu else self.host_pages
        except RuntimeError as error:
            raise BenchError(f"no room for {self.shape} ({error}): lower --tokens") from None
        self.mooncake = Mooncake(
            self.transport, host, self.pages.data_ptr(), self.pages.nbytes, settings.ib_device
        )

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def host_bytes(self) -> memoryview:
        return self.host_pages.numpy().data.cast("B")


class Contents:
    """What a source's pages hold: random bytes, shifted by the page's number.

    Both sides can compute it, and a misplaced byte or page shows.
    """

    def __init__(self, seed: int, pool: Pool) -> None:
        self._length = pool.layout.page_bytes
        noise = bytearray(random.Random(seed).randbytes(self._length + len(pool.pages)))
        self._noise = torch.frombuffer(noise, dtype=torch.uint8).to(pool.pages.device)

    def page(self, number: int) -> torch.Tensor:
        return self._noise[number : number + self._length]


def serve_pages(settings: TransferSettings, listener: socket.socket) -> None:
    """Hold pages for one puller after another, for ever."""
    pool, seed = Pool(settings, listener.getsockname()[0]), random.getrandbits(63)
    contents = Contents(seed, pool)
    for number, page in enumerate(pool.pages):
        page.copy_(contents.page(number))
    pool.wait()
    source = Source(pool.shape, pool.mooncake.segment, pool.mooncake.base, seed)
    while True:
        connection, _ = listener.accept()
        with connection, suppress(ConnectionError):  # A puller may leave at any time.
            connection.sendall(msgspec.json.encode(source) + b"\n")
            while connection.recv(1):
                connection.sendall(pool.host_bytes())

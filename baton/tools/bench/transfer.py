"""`baton bench transfer`: a prompt's pages pulled as a decode worker pulls them, and by socket."""

import itertools
import socket
import statistics
import time
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from queue import Empty, SimpleQueue

import msgspec

from baton.tools.bench import BenchError
from baton.tools.bench.pages import BenchPool, PageSource, bench_proof, page_contents, serve_pages
from baton.tools.bench.settings import TransferSettings, positive_numbers
from baton.tools.output import check_writable, note, print_table, write_json
from baton.tools.processes import child
from common.wire.address import Address, family_of, resolve
from common.wire.proof import WrongKey
from common.wire.secret import SECRET_VARIABLE, Secret
from kvtransfer.gate import Access
from kvtransfer.ranges import page_blocks
from kvtransfer.reader import PageReader
from kvtransfer.receiver import Read

TIMEOUT_SECONDS = 120


class _Destination:
    """The pulling side. Its methods move all pages once, and return the seconds taken."""

    def __init__(
        self, settings: TransferSettings, connection: socket.socket, secret: Secret | None
    ) -> None:
        host = connection.getsockname()[0]
        self.pool = BenchPool(settings, Access(host, host, secret))
        self._connection = connection
        try:
            with connection.makefile("rb") as stream:
                self._source = msgspec.json.decode(stream.readline(4096), type=PageSource)
        except (msgspec.DecodeError, OSError):
            raise BenchError("the other side is no running `bench transfer --serve`") from None
        if self._source.shape != self.pool.shape:
            raise BenchError(
                f"the peer has {self._source.shape} and this side {self.pool.shape}: "
                "give both the same flags"
            )
        self._contents = page_contents(self._source.seed, self.pool)
        self._theirs = range(len(self.pool.pages))
        self._ours = self._theirs[::-1] if settings.scattered else self._theirs
        self._ended: SimpleQueue[bool] = SimpleQueue()
        self._reader = PageReader(
            self.pool.mooncake,
            lambda _, ok: self._ended.put(ok),
            enter=self.pool.wait,  # Gives the reader's thread its CUDA context.
            fence=self.pool.wait,
        )

    def by_socket(self) -> float:
        rest = self.pool.host_bytes
        started = time.perf_counter()
        self._connection.sendall(b"?")
        while rest:
            if not (received := self._connection.recv_into(rest)):
                raise BenchError("the peer closed the connection")
            rest = rest[received:]
        return time.perf_counter() - started

    def by_mooncake(self, bands: int) -> list[float]:
        """One time for each band of layers. The bytes are checked afterwards."""
        self.pool.pages[:] = 0
        self.pool.wait()
        edges = [self.pool.layout.layers * band // bands for band in range(bands + 1)]
        seconds = [self._pull(range(*band)) for band in itertools.pairwise(edges)]
        for theirs, ours in zip(self._theirs, self._ours, strict=True):
            if not (self.pool.pages[ours] == self._contents[theirs]).all():
                raise BenchError(f"page {theirs} arrived with wrong bytes: do not use this link")
        return seconds

    def _pull(self, layers: range) -> float:
        started = time.perf_counter()
        blocks = page_blocks(self.pool.layout, self._theirs, self._ours, layers)
        self._reader.start(Read(self._source.segment, self._source.base, blocks))
        with suppress(Empty):
            if self._ended.get(timeout=TIMEOUT_SECONDS):
                return time.perf_counter() - started
        raise BenchError(
            f"cannot read from {self._source.segment} over {self.pool.transport}: "
            "check that the ports 15000 to 17000 are open between the hosts"
        )


def run_transfer_bench(settings: TransferSettings) -> None:
    secret = Secret.load(settings.secret_file)
    if settings.serve:
        with _listen(Address.parse(settings.serve), secret) as listener:
            note(f"On the other host, run with the same flags and --peer {settings.serve}")
            return serve_pages(settings, listener, secret)
    band_counts = positive_numbers("--bands", settings.bands, int)
    if max(band_counts) > settings.layers:
        raise BenchError(
            f"{settings.layers} layers make no {max(band_counts)} bands: lower --bands"
        )
    check_writable(settings.json)
    with ExitStack() as stack:
        if settings.peer:
            peer = Address.parse(settings.peer)
        else:
            with _listen(Address("127.0.0.1", 0), secret) as listener:
                stack.enter_context(child("source", serve_pages, settings, listener, secret))
                peer = Address(*listener.getsockname())
        try:
            connection = stack.enter_context(bench_proof(secret).connect(peer, TIMEOUT_SECONDS))
        except WrongKey:
            raise BenchError(
                f"{peer} has another cluster secret, or is no `bench transfer --serve`: "
                f"give both sides the same ${SECRET_VARIABLE}"
            ) from None
        except OSError as error:
            raise BenchError(f"cannot reach {peer} ({error}): start --serve there") from None
        _compare(settings, _Destination(settings, connection, secret), band_counts)


def _listen(address: Address, secret: Secret | None) -> socket.socket:
    host = resolve(address.host)
    if ip_address(host).is_unspecified:
        raise BenchError("--serve needs the address at which the peer reaches this machine")
    if not secret and not ip_address(host).is_loopback:
        raise BenchError(
            f"--serve {address} lets other machines read and write this process's memory: give "
            f"both sides one secret, by --secret-file or ${SECRET_VARIABLE}"
        )
    return socket.create_server((host, address.port), family=family_of(host))


def _compare(settings: TransferSettings, side: _Destination, band_counts: list[int]) -> None:
    plain: list[float] = []
    pulls: dict[int, list[list[float]]] = {bands: [] for bands in band_counts}
    side.by_mooncake(1)  # First contact.
    for run in range(settings.runs):  # In turns, so that a busy moment slows them all.
        plain.append(side.by_socket())
        for bands, runs in pulls.items():
            runs.append(side.by_mooncake(bands))
        note(f"run {run + 1} of {settings.runs}")

    gigabytes, socket_seconds = side.pool.pages.nbytes / 1e9, statistics.median(plain)
    results = []
    for bands, runs in pulls.items():
        seconds = statistics.median(map(sum, runs))
        results.append(
            {
                "bands": bands,
                "gb_per_s": gigabytes / seconds,
                "of_socket": socket_seconds / seconds,
                "ms": seconds * 1000,
                "last_band_ms": statistics.median(run[-1] for run in runs) * 1000,
            }
        )
    device = "cuda" if side.pool.on_gpu else "cpu"
    baseline = {"gb_per_s": gigabytes / socket_seconds, "ms": socket_seconds * 1000}
    setup = {"transport": side.pool.transport, "device": device, "bytes": side.pool.pages.nbytes}
    write_json(settings.json, setup | {"socket": baseline, "results": results})
    print_table(
        f"{side.pool.shape} into {device} memory, bytes verified, median of {settings.runs}",
        ["bands of layers", "GB/s", "of the socket's", "all, ms", "last band, ms"],
        [
            *(list(result.values()) for result in results),
            ["plain socket, host memory", baseline["gb_per_s"], 1.0, baseline["ms"], None],
        ],
    )

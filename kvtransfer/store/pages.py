"""Finds, loads and saves pages through Mooncake Store's client.

Each page is stored with a *seal*, a checksum of its name and bytes. A write from a worker that has
died can land in memory that the master has since given to another page, and so can a read outlast
its page's eviction. A page with a wrong seal is a miss.
"""

import hashlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvtransfer.store.client import Request

MOST_PAGES = 256
"""In one load or save. Mooncake refuses a call of some thousand blocks."""
SEAL_BYTES = 32
SUMMED_BYTES = 4096
SEALING_THREADS = 4
EVICTION_SECONDS = 0.05, 0.2, 0.0
"""The pauses after each try to put pages into a full store. The master evicts in the background."""
_NO_SPACE = -200
_ABSENT = {-703, -704, -707}
"""The page is still being written, is not there, or its lease ran out during the read."""

log = logging.getLogger(__name__)


class StorePages:
    """Any failure raises ConnectionError. After one, `memory` may be written at any time."""

    def __init__(self, client: Any, memory: NDArray[np.uint8]) -> None:
        self._client, self._memory = client, memory
        self._seals = {k: np.zeros((MOST_PAGES, SEAL_BYTES), np.uint8) for k in ("load", "save")}
        self._threads = ThreadPoolExecutor(SEALING_THREADS)
        for region in memory, *self._seals.values():
            if code := client.register_buffer(region.ctypes.data, region.nbytes):
                raise ValueError(
                    f"Mooncake failed to register the host cache (code {code}). rdma needs "
                    "`ulimit -l unlimited`"
                )

    def run(self, request: Request) -> list[bool]:
        names = [request.prefix + key.hex() for key in request.keys]
        if request.kind == "find":
            # Without keys it still asks, to see whether the master answers.
            codes = _checked(self._client.batch_is_exist(names or ["probe"]))
            return [code == 1 for code in codes[: len(names)]]
        if request.kind == "remove":
            _checked(self._client.batch_remove(names, True), _ABSENT)
            return [False] * len(names)
        if request.kind == "clear":
            _checked([self._client.remove_all(True)])
            return []
        size = request.page_bytes
        pages = [self._memory[slot * size : (slot + 1) * size] for slot in request.slots]
        return self._load(names, pages) if request.kind == "load" else self._save(names, pages)

    def _load(self, names: list[str], pages: list[NDArray[np.uint8]]) -> list[bool]:
        seals = self._seals["load"]
        codes = self._client.batch_get_into_multi_buffers(names, *_blocks(pages, seals))
        read = [code > 0 for code in _checked(codes, _ABSENT)]
        made = enumerate(self._threads.map(seal, names, pages))
        whole = [read[at] and seals[at].tobytes() == expected for at, expected in made]
        if damaged := [name for at, name in enumerate(names) if read[at] and not whole[at]]:
            log.warning("removing %d damaged pages from the KV store", len(damaged))
            self._client.batch_remove(damaged, True)
        return whole

    def _save(self, names: list[str], pages: list[NDArray[np.uint8]]) -> list[bool]:
        seals = self._seals["save"]
        for at, made in enumerate(self._threads.map(seal, names, pages)):
            seals[at] = np.frombuffer(made, np.uint8)
        blocks, left = _blocks(pages, seals), list(range(len(names)))
        for pause in EVICTION_SECONDS:
            columns = ([column[at] for at in left] for column in (names, *blocks))
            codes = _checked(self._client.batch_put_from_multi_buffers(*columns), {_NO_SPACE})
            if not (left := [at for at, code in zip(left, codes, strict=True) if code]):
                break
            time.sleep(pause)
        return [at not in left for at in range(len(names))]


def seal(name: str, page: NDArray[np.uint8]) -> bytes:
    """A hash of the sums of the page's parts, since hashing every byte is slower than a NIC. It
    guards against accidents: whoever can write to the store is a member of the cluster."""
    summed = len(page) - len(page) % SUMMED_BYTES
    sums = page[:summed].view(np.uint64).reshape(-1, SUMMED_BYTES // 8).sum(axis=1)
    return hashlib.sha256(name.encode() + sums.tobytes() + page[summed:].tobytes()).digest()


def _blocks(
    pages: list[NDArray[np.uint8]], seals: NDArray[np.uint8]
) -> tuple[list[list[int]], list[list[int]]]:
    """The addresses and the sizes of each page and its seal."""
    addresses = [[page.ctypes.data, seals[at].ctypes.data] for at, page in enumerate(pages)]
    return addresses, [[len(page), SEAL_BYTES] for page in pages]


def _checked(codes: list[int], expected: set[int] | None = None) -> list[int]:
    if failures := {code for code in codes if code < 0} - (expected or set()):
        raise ConnectionError(f"Mooncake's error {max(failures)}")
    return codes

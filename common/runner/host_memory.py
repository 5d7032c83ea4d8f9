"""Copies pages between the pool and host memory, on a thread and a CUDA stream of its own."""

import logging
import mmap
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from common.kvcache.prefix import Copy
from common.runner.memory_limit import available_bytes

log = logging.getLogger(__name__)


class HostMemory:
    """No copy waits for a step: its source is final, and no step uses its destination."""

    def __init__(self, pool: Tensor, gigabytes: float, shared: mmap.mmap | None = None) -> None:
        """`pool` is uint8 [page, byte]. The slots lie at the start of `shared`, if it is given."""
        wanted, page_bytes, available = int(gigabytes * 1e9), pool[0].nbytes, available_bytes()
        if not page_bytes <= wanted <= available:
            raise ValueError(
                f"--host-cache-gb must be between one page ({page_bytes / 1e9:.3g}) and the "
                f"memory that is available ({available / 1e9:.3g})"
            )
        self._pool = pool
        size = wanted - wanted % page_bytes
        if shared is None:
            memory = torch.empty(size, dtype=torch.uint8)
        else:
            memory = torch.frombuffer(shared, dtype=torch.uint8, count=size)
        self.slots = memory.view(-1, page_bytes)
        self._thread = ThreadPoolExecutor(1)
        if pool.is_cuda:
            self._thread.submit(self._prepare_gpu).result()

    def start(self, copy: Copy, ended: Callable[[bool], None]) -> None:
        """`ended` is told whether the copy succeeded."""

        def report(done: Future[None]) -> None:
            if error := done.exception():
                log.error("a copy between the KV pool and host memory failed", exc_info=error)
            ended(not error)

        self._thread.submit(self._copy, copy).add_done_callback(report)

    def _prepare_gpu(self) -> None:
        torch.cuda.set_device(self._pool.device)
        torch.cuda.set_stream(torch.cuda.Stream())
        # `pin_memory` would round the size up to a power of two.
        register = torch.cuda.cudart().cudaHostRegister
        torch.cuda.check_error(register(self.slots.data_ptr(), self.slots.nbytes, 0))

    def _copy(self, copy: Copy) -> None:
        for page, slot in zip(copy.pages, copy.slots, strict=True):
            if copy.to_host:
                self.slots[slot].copy_(self._pool[page], non_blocking=True)
            else:
                self._pool[page].copy_(self.slots[slot], non_blocking=True)
        if self._pool.is_cuda:
            torch.cuda.current_stream().synchronize()

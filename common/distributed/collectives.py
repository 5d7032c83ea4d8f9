"""Collectives on torch.distributed: NCCL between GPUs, and gloo through host memory."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import psutil
import torch
from torch import Tensor

from common.distributed.group import RankGroup
from common.distributed.ranks import Ranks
from common.wire import ports
from common.wire.address import Address

dist: Any = torch.distributed
"""Its annotations lack the back ends and their options."""

PATIENCE = timedelta(days=1)
"""Ranks may load hours apart. Once they serve, heartbeats and --step-timeout notice a stall."""
MIRROR_SECONDS = 0.01
NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"
NCCL_LOOPBACK = "lo", "=lo"

log = logging.getLogger(__name__)


class Collectives(Ranks):
    """`gpu` is given if each rank has its own. NCCL and CUDA graphs need that."""

    def __init__(
        self,
        group: RankGroup,
        host: str,
        gpu: torch.device | None,
        expert_groups: int,
        dp_attention: bool,
    ) -> None:
        self.rank, self.size = group.rank, group.size
        self.expert_groups, self.dp_attention = expert_groups, dp_attention
        # With data-parallel attention, ranks exchange row counts on the host in every layer.
        self.capturable = gpu is not None and not dp_attention
        self._rows = slice(0)
        self._gloo = _open_gloo(group, host)
        with _shared_store(group) as store:
            self._nccl = gpu and _open_nccl(dist.PrefixStore("nccl", store), group, host, gpu)

    def all_reduce(self, x: Tensor) -> None:
        self._in_place("allreduce", dist.AllreduceOptions(), x)

    def broadcast(self, x: Tensor) -> None:
        if not self.dp_attention:
            self._in_place("broadcast", dist.BroadcastOptions(), x)

    def all_reduce_min(self, value: int) -> int:
        return min(self._from_each(value))

    def all_gather(self, x: Tensor) -> Tensor:
        """Done as an all-reduce, since an all-gather would pad every rank's rows to the longest."""
        if not self.dp_attention:
            return x
        counts = self._from_each(len(x))
        self._rows = slice(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))
        rows = x.new_zeros(sum(counts), *x.shape[1:])
        rows[self._rows] = x
        self.all_reduce(rows)
        return rows

    def reduce_scatter(self, x: Tensor) -> Tensor:
        if not self.dp_attention:
            return x
        self.all_reduce(x)
        return x[self._rows]

    def _from_each(self, value: int) -> list[int]:
        """Every rank's value. It goes over gloo, and so does not wait for the device."""
        values = torch.zeros(self.size, dtype=torch.int64)
        values[self.rank] = value
        self.all_reduce(values)
        return values.tolist()

    def _in_place(self, operation: str, options: Any, x: Tensor) -> None:
        if not x.numel():
            return
        if self._nccl and x.is_cuda:
            group, buffer = self._nccl, x.contiguous()
            # On the caller's stream, and so in order with its kernels and inside its graph.
            options.asyncOp = False
        else:
            group, buffer = self._gloo, x.cpu().contiguous()
        if work := getattr(group, operation)([buffer], options):
            work.wait()
        if buffer is not x:
            x.copy_(buffer)


@contextmanager
def _shared_store(group: RankGroup) -> Iterator[Any]:
    """A store that is mirrored to all ranks while the context lasts. It uses the group's links,
    since torch's TCPStore would open one more port that anybody could write to."""
    store, leaving, left = dist.HashStore(), threading.Event(), threading.Event()
    store.set_timeout(PATIENCE)

    def mirror() -> None:
        known: set[str] = set()
        while not left.is_set():
            time.sleep(MIRROR_SECONDS)
            done = leaving.is_set()
            fresh = {key: store.get(key) for key in store.list_keys() if key not in known}
            news = group.exchange((done, fresh), tuple[bool, dict[str, bytes]])
            for _, entries in news:
                known.update(entries)
                for key, value in entries.items():
                    store.set(key, value)
            if all(done for done, _ in news):
                left.set()

    group.run_in_thread(mirror)
    yield store
    leaving.set()
    left.wait()


def _open_gloo(group: RankGroup, host: str) -> Any:
    """Its port asks for no key, so it is closed as soon as the ranks have connected."""
    before = ports.listening()
    with _shared_store(group) as store:
        gloo = open_gloo(dist.PrefixStore("gloo", store), group.rank, group.size, host, PATIENCE)
    ranks_ends = group.exchange(ports.own_connections(), list[Address])
    if not ip_address(host).is_loopback:
        keep = [end for ends in ranks_ends for end in ends]
        ports.close_to_other_machines(ports.listening() - before, keep)
    return gloo


def open_gloo(store: Any, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    """Returns once it is connected to all the others."""
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    # By default it listens at whatever the machine's name resolves to.
    options._devices = [gloo.create_device(hostname=host, lazy_init=False)]
    options._timeout = timeout
    return gloo(store, rank, size, options)


def confine_nccl(host: str) -> None:
    """Keeps NCCL's ports on loopback if the worker's are. NCCL chooses once for the process."""
    if ip_address(host).is_loopback:
        if (given := os.environ.get(NCCL_INTERFACE, "lo")) not in NCCL_LOOPBACK:
            log.info("%s=%s takes effect only with a --host beyond loopback", NCCL_INTERFACE, given)
        os.environ[NCCL_INTERFACE] = "=lo"


def prefer_for_nccl(host: str) -> None:
    """The interface that has this address, unless the user has named one."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(a.address == host and a.family != socket.AF_PACKET for a in addresses):
            os.environ.setdefault(NCCL_INTERFACE, f"={name}")


def _open_nccl(store: Any, group: RankGroup, host: str, gpu: torch.device) -> Any:
    """It connects now, since that needs the store and cannot happen while a graph is recorded."""
    prefer_for_nccl(host)
    torch.cuda.set_device(gpu)
    nccl = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = PATIENCE
    ranks = nccl(store, group.rank, group.size, options)
    # Its buffers are allocated on first use too, which must be before the pool is sized.
    for size in 1, 1 << 24:
        ranks.allreduce([torch.zeros(size, device=gpu)]).wait()
    torch.cuda.synchronize(gpu)
    return ranks

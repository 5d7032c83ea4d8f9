"""The process in which a rank runs Mooncake Store's client. `client.py` starts it.

Its arguments are the descriptors of the shared memory and of each lane. It exits on any failure.
"""

import logging
import mmap
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from ipaddress import ip_address
from typing import NoReturn

import httpx
import numpy as np
from msgspec import json, msgpack

from common.telemetry.logs import configure_logging
from common.wire.address import Address, resolve
from common.wire.secret import http_headers
from kvtransfer.gate import Segment
from kvtransfer.nics import choose_transport
from kvtransfer.store.client import ClientSettings, Reply, Request, receive_frame, send_frame
from kvtransfer.store.engine import FULL_AT, StoreEngine, StoreInfo, die_with_parent
from kvtransfer.store.pages import StorePages
from kvtransfer.store.relay import Route, start_relay

POLL_SECONDS = 0.5
JOIN_SECONDS = 120
"""Registering a large host cache with a NIC takes long."""

log = logging.getLogger(__name__)


def main() -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A worker that drains still saves its pages.
    file, *others = map(int, sys.argv[1:])
    lanes = [socket.socket(fileno=each) for each in others]
    hung_up = select.poll()
    hung_up.register(lanes[0], select.POLLHUP)
    if hung_up.poll(0):  # The worker ended before the kernel was asked to watch it.
        return
    settings = msgpack.decode(receive_frame(lanes[0]), type=ClientSettings)
    configure_logging("kv-store-client", settings.log_level, settings.log_format)
    info = _wait_for_store(settings)
    signal.alarm(JOIN_SECONDS)
    if info.transport == "rdma":
        choose_transport("rdma", False, settings.nics)
    nics = settings.nics if info.transport == "rdma" else None
    engine = StoreEngine(info.transport, settings.access, nics)
    name, alias = Segment.parse(info.segment).name, engine.gate.route(info.segment)
    master = Address(name.host, info.master_port)
    if alias != str(name):  # It is on another machine. The relay lasts as long as `_relay` does.
        master, _relay = start_relay(
            Route(info.segment, info.master_port, alias, settings.access.secret)
        )
    pages = StorePages(engine.join(master), np.frombuffer(mmap.mmap(file, 0), np.uint8))
    signal.alarm(0)

    def serve(lane: socket.socket) -> None:
        while True:
            held = pages.run(msgpack.decode(receive_frame(lane), type=Request))
            engine.gate.keep(info.segment)
            send_frame(lane, msgpack.encode(Reply(held, int(info.size * FULL_AT), info.instance)))

    send_frame(lanes[0], b"")
    for lane in lanes[1:]:
        threading.Thread(target=_run, args=[serve, lane]).start()
    serve(lanes[0])


def _run(work: Callable[..., None], *arguments: object) -> NoReturn:
    """Exits at once afterwards, since Mooncake's teardown waits for the store."""
    try:
        work(*arguments)
    except (OSError, ValueError) as error:
        log.warning("cannot use the KV store: %s", error)
    except Exception:
        log.exception("the KV store's client failed")
    os._exit(1)


def _wait_for_store(settings: ClientSettings) -> StoreInfo:
    said, headers = "", http_headers(settings.access.secret)
    with httpx.Client(headers=headers, timeout=2, trust_env=False, verify=False) as http:
        while True:
            try:
                return _read_info(http.get(f"http://{settings.store}/info"), settings.store)
            except (httpx.HTTPError, ValueError) as error:
                if said != (said := str(error) or repr(error)):
                    log.warning("waiting for the KV store at %s: %s", settings.store, said)
            time.sleep(POLL_SECONDS)


def _read_info(response: httpx.Response, store: Address) -> StoreInfo:
    if response.status_code == 401:
        raise ValueError("it has another cluster secret")
    if response.status_code == 503:
        raise ValueError("it is starting, or its master does not answer")
    if response.status_code != 200 or b'"master_port"' not in response.content:
        raise ValueError(f"it answered {response.status_code}, and not as `baton kv-store` does")
    info = json.decode(response.content, type=StoreInfo)
    # Anybody could have sent this. Only a gate proves that another machine has the secret.
    segment, here = Segment.parse(info.segment), ip_address(resolve(store.host)).is_loopback
    if not ip_address(segment.name.host).is_loopback or not (segment.gate or here):
        raise ValueError("it has no gate: start it with a --host that is not loopback")
    return info


if __name__ == "__main__":
    _run(main)

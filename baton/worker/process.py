"""Runs a worker's process: it joins its ranks, loads its part, and then serves or follows."""

import gc
import logging
import math
import os
import signal
import sys
from dataclasses import fields
from functools import partial

from baton.flags import flag_name
from baton.up.process import allow_many_sockets
from baton.worker.ranks.rank import choose_own_device, load_rank
from baton.worker.ranks.start import Assignment, check_host, divide_group, form_group, make_key
from baton.worker.ranks.store import open_store, with_host_cache
from baton.worker.ranks.tensor_parallel import Follower, Probes
from baton.worker.server import Listeners, Server
from common.distributed.collectives import confine_nccl
from common.models.registry import fetch_served_model
from common.settings import DEFAULT_PORTS, ROLE_FLAGS, WorkerSettings, check_ranks
from common.telemetry.logs import configure_logging
from common.wire import ports
from common.wire.address import Address
from common.wire.info import Role
from common.wire.secret import Secret
from kvtransfer.gate import Access
from kvtransfer.nics import choose_transport
from router.environment import warn_of_unread_variables

log = logging.getLogger(__name__)


def run_worker(role: Role, settings: WorkerSettings) -> None:
    configure_logging(role, settings.log_level, settings.log_format)
    warn_of_unread_variables(os.environ)
    _check_flags(role, settings)
    secret, risk = Secret.load(settings.secret_file), "command this worker"
    access = Access.checked(settings.host, settings.advertise_host, secret, settings.insecure, risk)
    check_host(settings, access.advertised)
    if not settings.socket_dir or settings.layout.ranks > 1:
        ports.check_kernel()
    confine_nccl(access.host)
    allow_many_sockets()  # Each peer takes several connections.
    rank = settings.node_rank * settings.local_ranks
    run_rank(Assignment(role, settings, access.advertised, rank, make_key(settings)))


def run_rank(assignment: Assignment) -> None:
    """It opens its ports and makes the quick checks first, and only then waits for other ranks."""
    role, given, number = assignment.role, assignment.settings, assignment.rank
    if number:
        configure_logging(f"{role}-rank-{number}", given.log_level, given.log_format)
    probes = None
    if number and not assignment.parent:
        probes = Probes(Address(given.host, given.port or DEFAULT_PORTS[role]))
    listeners = Listeners(assignment) if assignment.has_engine else None
    device = choose_own_device(given, number)
    transport = None
    if not given.socket_dir:
        transport = choose_transport(given.transport, device.type == "cuda", given.ib_device)
    assignment = with_host_cache(assignment, device.type)
    store = open_store(assignment)
    with form_group(assignment) as group:
        groups = divide_group(assignment, group)
        folder = fetch_served_model(given)
        load = partial(load_rank, given, group, folder, device, transport, assignment.access)
        if listeners:
            server: Server | Follower = Server(assignment, listeners, groups, folder, load, store)
        else:
            server = Follower(assignment.own_settings, groups.engine, load(), store)
        _tune_interpreter()
        group.begin_serving()
        _drain_on_signals(server)
        if probes:
            probes.is_ready = True
        server.serve()


def _drain_on_signals(server: Server | Follower) -> None:
    """A second Ctrl-C ends the process at once."""

    def drain(number: int, frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        server.drain()

    for stop in signal.SIGTERM, signal.SIGINT:
        signal.signal(stop, drain)


def _check_flags(role: Role, settings: WorkerSettings) -> None:
    for field in fields(settings):
        owner = ROLE_FLAGS.get(field.name, role)
        if owner != role and getattr(settings, field.name) != field.default:
            flag = flag_name(field.name)
            log.info("%s takes effect only if this worker is switched to %s", flag, owner)
    check_ranks(settings)
    if not math.isfinite(settings.itl_target_ms or 0):
        raise ValueError("--itl-target-ms takes a finite number. 0 turns it off")
    if settings.host_cache_gb and not settings.prefix_cache:
        raise ValueError("--host-cache-gb extends the prefix cache: leave out --no-prefix-cache")
    if settings.kv_store and not settings.prefix_cache:
        raise ValueError("--kv-store extends the prefix cache: leave out --no-prefix-cache")
    if settings.kv_store_load == "always" and not settings.kv_store:
        raise ValueError("--kv-store-load needs a store: give --kv-store, or --kv-store-gb to up")
    if role == "decode" and settings.yield_always and not settings.yield_to_prefill_ms:
        log.warning("--yield-always has no effect while --yield-to-prefill-ms is 0")


def _tune_interpreter() -> None:
    # A full collection would walk all of torch's objects in the middle of a step.
    gc.collect()
    gc.freeze()
    # The engine loop must not wait 5 ms for a thread that is busy launching kernels.
    sys.setswitchinterval(0.0005)

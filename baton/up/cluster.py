"""Turns the settings of `baton up` into processes, and runs them until told to stop."""

import json
import logging
import os
import secrets
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from baton.flags import to_arguments
from baton.up.placement import Machine, count_ranks, place
from baton.up.process import baton_command, reserve_port, reserve_ports_from
from baton.up.settings import UpSettings
from baton.up.supervisor import ServiceSpec, Supervisor, Timing
from common.models.registry import fetch_served_model, fetch_served_pooling
from common.runner.memory_limit import available_bytes
from common.settings import WorkerSettings, check_ranks
from common.telemetry.logs import LogFormat, as_json_from, configure_logging
from common.telemetry.traces import check_tracing
from common.wire.address import Address
from common.wire.pooling import PoolingInfo
from common.wire.secret import SECRET_VARIABLE, Secret
from router.environment import API_KEY_VARIABLES, KEY_VARIABLES, is_for_other_servers
from router.settings import RouterSettings

EXIT_SECONDS = 5.0
"""How long a process may take to exit after its --drain-timeout."""

PORT_OFFSETS = {"prefill": 100, "decode": 200, "kv-store": 300}
"""How far each role's ports begin above the router's. By default that is 8100, 8200, 8300."""

MOONCAKE_CHATTER = "] SocketHandShakePlugin: connect()", " is now invalid"
"""Lines that Mooncake prints for a peer that it has lost, which the supervisor reports itself.
No log level of Mooncake's hides these and still shows its errors."""

log = logging.getLogger(__name__)


def run_cluster(settings: UpSettings) -> None:
    worker = WorkerSettings(**settings.worker)
    configure_logging("up", worker.log_level, worker.log_format)
    check_tracing(worker.otlp_endpoint)
    pooling = None
    with suppress(ValueError):  # Fetching the weights reports it, after the quicker checks.
        pooling = fetch_served_pooling(worker)
    if pooling:
        settings = replace(settings, shape=settings.shape.for_pooling())
    roles = settings.shape.roles()
    by_role = {role: WorkerSettings(**flags) for role, flags in settings.flags_by_role().items()}
    for each in by_role.values():
        check_ranks(each)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        router_port = settings.router.get("port", RouterSettings.port)
        ports = [_reserve_for(by_role[r], router_port + PORT_OFFSETS[r], stack) for r in roles]
        # The router's files outlast its restarts here, and are removed even if it is killed.
        scratch = stack.enter_context(TemporaryDirectory(prefix="baton-up-"))
        router_flags: dict[str, Any] = {"state_dir": scratch} | settings.router
        for role, port in zip(roles, ports, strict=True):
            router_flags.setdefault(role, []).append(f"127.0.0.1:{port}")
        router_settings = RouterSettings(**router_flags)
        _check_port(router_settings)
        env = _environment(worker)
        router = _router(router_flags, env | {"TMPDIR": scratch})
        stores = []
        if gigabytes := settings.shape.kv_store_gb:
            port = _reserve_for(WorkerSettings(""), router_port + PORT_OFFSETS["kv-store"], stack)
            stores.append(_store(gigabytes, port, worker, env))
            settings = replace(settings, worker=settings.worker | {"kv_store": f"127.0.0.1:{port}"})
        workers = _workers(settings, ports, env)

        hidden = () if worker.log_level == "debug" else MOONCAKE_CHATTER
        show = partial(_show, hidden, worker.log_format)
        supervisor = stack.enter_context(Supervisor([*stores, *workers, router], show, Timing()))
        supervisor.wait_until_ready()
        with suppress(KeyboardInterrupt):
            _announce(router_settings, worker, pooling)
            while True:
                supervisor.restart_failed()

        log.info("Finishing open requests. Press Ctrl-C again to stop at once")
        # The router goes first, because its open streams still need the workers.
        supervisor.drain([router], router_settings.drain_timeout + EXIT_SECONDS)
        supervisor.drain(workers, worker.drain_timeout + EXIT_SECONDS)


def _reserve_for(worker: WorkerSettings, lowest: int, stack: ExitStack) -> int:
    holders = reserve_ports_from(lowest, worker.layout.dp_size)
    for holder in holders:
        stack.enter_context(holder)
    return holders[0].getsockname()[1]


def _check_port(router: RouterSettings) -> None:
    """Fail before a long download, and before another server can answer our probes."""
    try:
        reserve_port(router.host, router.port).close()
    except OSError as error:
        raise OSError(
            f"cannot listen on {Address(router.host, router.port)} ({error.strerror}): "
            "choose another --port or --host"
        ) from None


def _environment(worker: WorkerSettings) -> dict[str, str]:
    """Without other servers' variables, which have become flags or been reported already."""
    env = {
        name: value for name, value in os.environ.items() if not is_for_other_servers(name, value)
    }
    if Secret.load(worker.secret_file):
        return env
    return env | {SECRET_VARIABLE: secrets.token_hex(32)}


def _router(flags: Mapping[str, Any], env: Mapping[str, str]) -> ServiceSpec:
    """Keys go in variables, or one from a --config file would show in process listings."""
    public, env = dict(flags), dict(env)
    for setting, variables in KEY_VARIABLES.items():
        # A key that is not valid stays a flag, so that the router's error names the flag.
        if (value := public.get(setting)) and value == value.strip():
            env = {name: its for name, its in env.items() if name not in variables}
            env[variables[0]] = public.pop(setting)
    command = baton_command("router", *to_arguments(public))
    return ServiceSpec("router", command, env, _url(RouterSettings(**flags)))


def _store(gb: float, port: int, worker: WorkerSettings, env: Mapping[str, str]) -> ServiceSpec:
    shared = "ib_device", "secret_file", "log_level", "log_format"
    flags = {name: getattr(worker, name) for name in shared} | {"gb": gb, "port": port}
    flags["transport"] = "tcp" if worker.transport == "ipc" else worker.transport
    log.info("Starting a KV store of %g GB, at 127.0.0.1:%d", gb, port)
    command = baton_command("kv-store", *to_arguments(flags))
    return ServiceSpec("kv-store", command, env, f"http://127.0.0.1:{port}")


def _workers(
    settings: UpSettings, ports: Sequence[int], env: Mapping[str, str]
) -> list[ServiceSpec]:
    roles, worker = settings.shape.roles(), WorkerSettings(**settings.worker)
    machine = Machine.detect(worker.device)
    share = settings.shape.total_memory_fraction or 1.0
    placed = place(
        roles, machine.gpus, settings.worker, settings.flags_by_role(), machine.apart, share
    )
    caches = [WorkerSettings(**flags).host_cache_on(machine.gpus > 0) for flags in placed]
    _check_memory(settings.shape.kv_store_gb or 0, sum(caches))
    log.info("Fetching %s", worker.model)
    # Given the folder, no worker asks the hub again, and a restarted one gets the same weights.
    model = {
        "model": fetch_served_model(worker),
        "revision": None,
        "served_model_name": worker.served_names,
    }
    ranks = sum(map(count_ranks, placed))
    env = {"OMP_NUM_THREADS": str(machine.threads_each(ranks)), **env}
    services = []
    for index, flags in enumerate(placed):
        role, port = roles[index], ports[index]
        name = f"{role}-{roles[:index].count(role)}"
        device = f"GPU {flags['gpu']}" if machine.gpus else "the CPU"
        if count_ranks(flags) > 1:
            spread = machine.gpus and not worker.ranks_share_gpu
            device += f"{' and up' if spread else ''}, with {count_ranks(flags)} ranks"
        log.info("Starting %s on %s, at 127.0.0.1:%d", name, device, port)
        command = baton_command(f"{role}-node", *to_arguments(flags | model | {"port": port}))
        services.append(ServiceSpec(name, command, env, f"http://127.0.0.1:{port}"))
    return services


def _check_memory(store_gb: float, caches_gb: float) -> None:
    """Each process checks only its own part, and may not touch that until the cache fills."""
    if store_gb + caches_gb > (available := available_bytes() / 1e9):
        store = f" and the KV store {store_gb:g}" if store_gb else ""
        raise ValueError(
            f"the workers' host caches take {caches_gb:g} GB{store}, which exceeds the memory that "
            f"is available ({available:.3g}): lower --host-cache-gb{store and ' or --kv-store-gb'}"
        )


def _url(router: RouterSettings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(router.host, router.host)
    return f"{'https' if router.tls_cert_file else 'http'}://{Address(host, router.port)}"


def _announce(router: RouterSettings, worker: WorkerSettings, pooling: PoolingInfo | None) -> None:
    model = worker.served_names[0]
    if worker.log_format == "json":
        log.info("Baton is serving %s at %s/v1", model, _url(router))
    else:
        print(_welcome(router, model, pooling), flush=True)


def _welcome(router: RouterSettings, model: str, pooling: PoolingInfo | None = None) -> str:
    url = _url(router)
    body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    route = "chat/completions"
    if pooling and len(pooling.labels) == 1:
        route, body = "rerank", {"model": model, "query": "Hello!", "documents": ["Hi.", "Bye."]}
    elif pooling:
        route = "classify" if pooling.labels else "embeddings"
        body = {"model": model, "input": "Hello!"}
    variable = next((name for name in API_KEY_VARIABLES if name in os.environ), None)
    shown = "<your --api-key>" if router.api_key else variable and f"${variable}"
    key = f' -H "Authorization: Bearer {shown}"' if shown else ""
    return (
        f"\nBaton is serving {model} at {url}/v1\n\n"
        f"  curl {url}/v1/{route} -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(json.dumps(body))}\n\n"
        "Press Ctrl-C to stop."
    )


def _show(hidden: Sequence[str], form: LogFormat, name: str, line: str) -> None:
    # Lines about requests are always shown, or a client could hide them with an id like chatter.
    if "request_id" in line or not any(text in line for text in hidden):
        shown = as_json_from(name, line) if form == "json" else f"{name} | {line}"
        # One write, so that lines from different processes do not mix.
        sys.stderr.write(f"{shown}\n")

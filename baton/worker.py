"""Puts a worker together from engine, policy and transfer, and runs it."""

import gc
import hashlib
import ipaddress
import logging
import os
import secrets
import signal
import socket
import sys
import time
from dataclasses import dataclass, fields
from functools import partial
from random import SystemRandom

import torch
from msgspec import msgpack
from msgspec.structs import replace

from baton.updates import attach_updates, rank_jobs
from common.cache.host import Copy
from common.cache.pages import PagePool
from common.cache.prefix import PrefixCache
from common.engine.core import Engine
from common.engine.policy import Policy
from common.engine.roster import Roster
from common.models.checkpoint import fetch, text_files
from common.models.spec import read_spec
from common.runners.host_memory import HostMemory
from common.runners.load import Loaded, choose_device, load
from common.steering.processors import Processors
from common.steering.workshop import Workshop
from common.telemetry.logs import configure_logging
from common.telemetry.traces import Tracer, open_tracer
from common.wire.address import Address
from common.wire.info import Compatibility, Role, WorkerInfo
from common.wire.messages import PROTOCOL_VERSION
from common.wire.secret import SECRET_VARIABLE, Secret
from common.worker.device import Device
from common.worker.http import Serving, WorkerHttp
from common.worker.loop import Loop
from common.worker.messenger import Messenger
from common.worker.metrics import WorkerMetrics
from common.worker.settings import DEFAULT_PORTS, ROLE_FLAGS, WorkerSettings
from common.worker.stages import StageTimer
from decode_node.learned import ESTIMATES
from decode_node.policy import DecodePolicy
from kvtransfer.lease import LeaseSetup
from kvtransfer.mooncake import Mooncake, Transport, choose_transport
from kvtransfer.pull import PullSetup, Read
from kvtransfer.ranges import PageLayout
from kvtransfer.reader import Reader
from prefill_node.policy import PrefillPolicy, band_ends

log = logging.getLogger(__name__)

FAREWELL_SECONDS = 0.3
"""For the last messages to leave."""


@dataclass(frozen=True)
class _Parts:
    settings: WorkerSettings
    loaded: Loaded
    transport: Transport
    mooncake: Mooncake
    messenger: Messenger
    loop: Loop
    pool: PagePool
    roster: Roster

    @property
    def layout(self) -> PageLayout:
        page = self.loaded.runner.cache.pool[0]
        return PageLayout(len(page), page[0].nbytes)

    @property
    def compatibility(self) -> Compatibility:
        return Compatibility(
            protocol=PROTOCOL_VERSION,
            transport=self.transport,
            checkpoint=self.loaded.checkpoint,
            weight_version=self.settings.weight_version,
            dtype=str(self.loaded.dtype).removeprefix("torch."),
            kv_dtype=self.settings.kv_dtype,
            quantization=self.settings.quantization,
            page_size=self.pool.page_size,
            page_bytes=self.layout.page_bytes,
        )


def run_worker(role: Role, settings: WorkerSettings) -> None:
    configure_logging(role, settings.log_level, settings.log_format)
    _note_other_roles_flags(role, settings)
    tracer = open_tracer(settings.otlp_endpoint, "baton-worker")
    secret = Secret.load(settings.secret_file)
    host = _advertised_host(settings, secret)
    address = Address(settings.host, settings.port or DEFAULT_PORTS[role])
    http = WorkerHttp(secret, settings.profile_dir)
    http.start(address)
    messenger = Messenger(Address(_resolve(settings.host), settings.message_port), secret)

    if settings.tp_size != 1:
        raise ValueError("tensor parallelism is not supported: --tp-size must be 1")
    if settings.host_cache_gb and not settings.prefix_cache:
        raise ValueError("--host-cache-gb extends the prefix cache: leave out --no-prefix-cache")
    processors = Processors(settings.logits_processor or [])
    device = choose_device(settings)
    transport = choose_transport(settings.transport, device.type == "cuda", settings.ib_device)
    weights = settings.load_format != "dummy"
    folder = fetch(settings.model, settings.revision, weights, settings.model_impl)
    files = text_files(folder)
    loop, vocab_size = Loop(messenger), read_spec(folder, settings.model_impl).vocab_size
    workshop = Workshop(folder / "tokenizer.json", vocab_size, processors, loop.post)
    loaded = load(settings, folder, device)
    memory = loaded.runner.cache.pool
    mooncake = Mooncake(transport, host, memory.data_ptr(), memory.nbytes, settings.ib_device)
    cache = PrefixCache(settings.weight_version) if settings.prefix_cache else None
    pool = PagePool(len(memory), loaded.runner.cache.page_size, cache)
    timer = StageTimer(tracer)
    roster = Roster(messenger.reply, timer)
    parts = _Parts(settings, loaded, transport, mooncake, messenger, loop, pool, roster)

    policies = _policies(parts, parts.compatibility)
    instance = secrets.randbits(63)
    engine = Engine(
        instance, loaded.limits, pool, roster, policies[role], settings.step_timeout, workshop.equip
    )
    if cache and settings.host_cache_gb:
        _add_host_tier(cache, parts, engine)
    threads = Device(loaded.runner, loop, engine)
    for stop in signal.SIGTERM, signal.SIGINT:
        signal.signal(
            stop, lambda *_: loop.post(lambda t: engine.drain(t + settings.drain_timeout))
        )
    info = _describe(role, host, engine, parts, processors, secret is not None)
    info = replace(info, text_digest=hashlib.sha256(msgpack.encode(files)).hexdigest()[:16])
    workshop.wait_until_ready()
    _tune_interpreter()
    metrics = WorkerMetrics(engine, loop, timer)
    http.serving = Serving(
        engine, loop, info, files, threads.profile, policies, settings.drain_timeout, metrics
    )
    jobs = rank_jobs(settings, loaded)

    def everywhere(name: str, payload: bytes) -> None:
        threads.between_steps(partial(jobs[name], payload))

    attach_updates(http, settings, everywhere, partial(_policies, parts))
    log.info("ready on %s with a KV pool of %d tokens", address, pool.tokens_total)
    _serve_and_exit(loop, engine, threads, tracer)


def _policies(parts: _Parts, compatibility: Compatibility) -> dict[Role, Policy]:
    digest = compatibility.digest()
    return {"prefill": _prefill_policy(parts, digest), "decode": _decode_policy(parts, digest)}


def _prefill_policy(parts: _Parts, digest: str) -> PrefillPolicy:
    mooncake, layers = parts.mooncake, parts.layout.layers
    bands = parts.settings.transfer_bands or (1 if parts.transport == "ipc" else 4)
    leases = LeaseSetup(
        mooncake.segment,
        mooncake.base,
        parts.pool.total,
        digest,
        parts.messenger.reply,
        SystemRandom(),
    )
    return PrefillPolicy(parts.pool, parts.roster, leases, band_ends(layers, bands))


def _decode_policy(parts: _Parts, digest: str) -> DecodePolicy:
    settings, runner = parts.settings, parts.loaded.runner

    def ended(read: Read, ok: bool) -> None:
        parts.loop.post(partial(policy.puller.read_ended, read, ok))

    def fence() -> None:
        # Over TCP the last bytes reach the GPU by a copy on the default stream.
        if parts.transport == "tcp" and runner.cache.pool.is_cuda:
            torch.cuda.default_stream(runner.cache.pool.device).synchronize()

    reader = Reader(parts.mooncake, ended, runner.enter_thread, fence)
    send = parts.messenger.send
    policy = DecodePolicy(
        parts.pool,
        parts.roster,
        parts.loaded.limits,
        ESTIMATES[settings.admission](
            settings.clip_max_new_tokens, settings.reserved_decode_tokens
        ),
        PullSetup(parts.layout, digest, settings.transfer_timeout, send, reader.start),
        settings.yield_to_prefill_ms / 1000,
    )
    return policy


def _add_host_tier(cache: PrefixCache, parts: _Parts, engine: Engine) -> None:
    def ended(copy: Copy, error: BaseException | None) -> None:
        if error:
            log.error("a copy between the KV pool and host memory failed", exc_info=error)
        fault = "a copy of KV pages failed"
        parts.loop.post(lambda now: engine.break_down(fault) if error else copy.done())

    memory = HostMemory(parts.loaded.runner.cache.pool, parts.settings.host_cache_gb, ended)
    cache.add_host_tier(len(memory.slots), memory.start)
    if len(memory.slots) <= parts.pool.total:
        pool = parts.pool.total * parts.layout.page_bytes / 1e9
        log.warning(
            "the host cache also holds what is in the KV pool of %.3g GB, so a --host-cache-gb "
            "below that keeps little but retracted requests",
            pool,
        )


def _describe(
    role: Role, host: str, engine: Engine, parts: _Parts, processors: Processors, has_secret: bool
) -> WorkerInfo:
    return WorkerInfo(
        role=role,
        instance=engine.instance,
        state=engine.state,
        advertise_host=host,
        message_port=parts.messenger.port,
        served_model_name=parts.settings.served_model_name or parts.settings.model,
        vocab_size=engine.limits.vocab_size,
        max_model_len=engine.limits.max_model_len,
        kv_tokens_total=parts.pool.tokens_total,
        max_running_requests=engine.limits.max_rows,
        compatibility=parts.compatibility,
        logits_processors=processors.names,
        has_secret=has_secret,
        prefix_cache=parts.settings.prefix_cache,
        mooncake_port=Address.parse(parts.mooncake.segment).port,
    )


def _note_other_roles_flags(role: Role, settings: WorkerSettings) -> None:
    for field in fields(settings):
        owner = ROLE_FLAGS.get(field.name, role)
        if owner != role and getattr(settings, field.name) != field.default:
            flag = field.name.replace("_", "-")
            log.info("--%s takes effect only if this worker is switched to %s", flag, owner)


def _resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(f"cannot resolve {host}: {error.strerror}") from None
    return str(found[0][4][0])


def _advertised_host(settings: WorkerSettings, secret: Secret | None) -> str:
    listening = ipaddress.ip_address(_resolve(settings.host))
    if not listening.is_loopback and not secret and not settings.insecure:
        raise ValueError(
            f"--host {settings.host} lets other machines command this worker: set a cluster "
            f"secret (--secret-file or ${SECRET_VARIABLE}), or pass --insecure"
        )
    if settings.advertise_host or not listening.is_unspecified:
        return _resolve(settings.advertise_host or settings.host)
    host = _resolve(socket.gethostname())
    log.info("telling other workers that this one is at %s; --advertise-host changes that", host)
    return host


def _tune_interpreter() -> None:
    # A full collection would walk all of torch's objects in the middle of a step.
    gc.collect()
    gc.freeze()
    # The engine loop must not wait 5 ms for a thread that is busy launching kernels.
    sys.setswitchinterval(0.0005)


def _serve_and_exit(loop: Loop, engine: Engine, threads: Device, tracer: Tracer | None) -> None:
    """Exits at once, since Mooncake's and CUDA's teardown can hang while a peer is reading."""
    try:
        loop.run(engine, threads.launch)
    except Exception:
        log.exception("the engine loop failed")
        os._exit(1)
    log.info("drained")
    if tracer:
        tracer.close()
    time.sleep(FAREWELL_SECONDS)
    os._exit(0)

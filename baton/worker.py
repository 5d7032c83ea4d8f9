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
from collections.abc import Callable
from dataclasses import fields
from functools import cache, partial
from pathlib import Path

from msgspec import msgpack

from baton.ranks.follow import Follower, Probes
from baton.ranks.lead import Lead
from baton.ranks.orders import Leave
from baton.ranks.rank import Rank, choose_own_device, load_rank
from baton.ranks.start import Assignment, check_host, form_team
from baton.roles import Parts, make_roles
from baton.updates import Everywhere, attach_updates, rank_jobs
from common.cache.host import Copy
from common.cache.pages import PagePool
from common.cache.prefix import PrefixCache
from common.engine.core import Engine
from common.engine.roster import Roster
from common.models.checkpoint import fetch, text_files
from common.models.spec import read_spec
from common.ranks.lockstep import Lockstep
from common.ranks.team import Team
from common.steering.processors import Processors
from common.steering.workshop import Workshop
from common.telemetry.logs import configure_logging
from common.telemetry.traces import Tracer, open_tracer
from common.wire.address import Address
from common.wire.info import ModelFiles, Role, WorkerInfo
from common.wire.messages import Pool
from common.wire.secret import SECRET_VARIABLE, Secret
from common.worker.device import Device
from common.worker.http import Serving, WorkerHttp
from common.worker.loop import Loop
from common.worker.messenger import Messenger
from common.worker.metrics import WorkerMetrics
from common.worker.settings import DEFAULT_PORTS, ROLE_FLAGS, WorkerSettings, check_ranks
from common.worker.stages import StageTimer
from kvtransfer.mooncake import choose_transport

log = logging.getLogger(__name__)

WEIGHT_VERSION = WorkerSettings.weight_version
"""Without --weight-version, and until an update."""
FAREWELL_SECONDS = 0.3
"""For the last messages to leave."""


def run_worker(role: Role, settings: WorkerSettings) -> None:
    configure_logging(role, settings.log_level, settings.log_format)
    _note_other_roles_flags(role, settings)
    check_ranks(settings)
    if settings.host_cache_gb and not settings.prefix_cache:
        raise ValueError("--host-cache-gb extends the prefix cache: leave out --no-prefix-cache")
    host = _advertised_host(settings, Secret.load(settings.secret_file))
    check_host(settings, host)
    run_rank(Assignment(role, settings, host, settings.node_rank * settings.local_ranks))


def run_rank(assignment: Assignment) -> None:
    """What can be refused quickly is, and probes are answered, before it waits for other ranks."""
    role, given, number = assignment.role, assignment.settings, assignment.rank
    if number:
        configure_logging(f"{role}-rank-{number}", given.log_level, given.log_format)
    probes = Probes(None, None)
    if number and not assignment.parent:
        probes.start(Address(given.host, given.port or DEFAULT_PORTS[role]))
    serve = _Server(assignment).serve if not number or given.dp_attention else None
    device = choose_own_device(given, number)
    transport = choose_transport(given.transport, device.type == "cuda", given.ib_device)
    team = form_team(assignment)
    try:
        folder = fetch(given.model, given.revision, given.load_format != "dummy", given.model_impl)
        load = partial(load_rank, given, team, folder, device, transport, assignment.host)
        if serve:
            serve(team, folder, load, probes.turn_ready)
        else:
            _follow(assignment.own_settings, team, load(), probes.turn_ready)
    except Exception as error:
        if team.size == 1:
            raise
        team.fail(error)


def _follow(settings: WorkerSettings, team: Team, rank: Rank, ready: Callable[[], None]) -> None:
    follower = Follower(team, rank, rank_jobs(settings, rank.loaded), settings.host_cache_gb)
    team.exchange(rank.pool, Pool)
    _tune_interpreter()
    team.begin_serving()
    _on_stop(lambda: team.run_beside(team.tell, Leave()))
    ready()
    follower.serve()


class _Server:
    """A rank that takes requests: the first, or with data-parallel attention each."""

    def __init__(self, assignment: Assignment) -> None:
        self._role, self._host = assignment.role, assignment.host
        self._settings = settings = assignment.own_settings
        self._tracer = open_tracer(settings.otlp_endpoint, "baton-worker")
        self._secret = secret = Secret.load(settings.secret_file)
        self._address = Address(settings.host, settings.port or DEFAULT_PORTS[self._role])
        self._http = WorkerHttp(secret, settings.profile_dir)
        self._http.start(self._address)
        self._messenger = Messenger(Address(_resolve(settings.host), settings.message_port), secret)
        self._processors = Processors(settings.logits_processor or [])

    def serve(
        self, team: Team, folder: Path, load: Callable[[], Rank], ready: Callable[[], None]
    ) -> None:
        settings, loop, timer = self._settings, Loop(self._messenger), StageTimer(self._tracer)
        files, vocab_size = text_files(folder), read_spec(folder, settings.model_impl).vocab_size
        workshop = Workshop(folder / "tokenizer.json", vocab_size, self._processors, loop.post)
        parts = self._parts(team, load(), loop, timer)
        loaded, pool, roles = parts.rank.loaded, parts.pool, make_roles(parts)
        policies = roles(parts.compatibility)
        first, timeout = policies[self._role], settings.step_timeout
        instance = secrets.randbits(63)
        engine = Engine(instance, loaded.limits, pool, parts.roster, first, timeout, workshop.equip)
        if pool.cache and settings.host_cache_gb:
            _add_host_tier(pool.cache, parts, engine)
        failed = team.fail if team.size > 1 else None
        threads = Device(loaded.runner, loop, engine, parts.lead.launch, failed)
        run: Callable[[], None] = partial(loop.run, engine, threads.launch)
        if settings.dp_attention:
            run = Lockstep(team, loop, engine, threads, loaded.runner, pool.total).run
        info = self._describe(team, engine, parts, files)
        drain = _drainer(team, parts, engine)
        workshop.wait_until_ready()
        _tune_interpreter()
        team.begin_serving()
        _on_stop(drain)
        metrics = WorkerMetrics(engine, loop, timer)
        self._http.serving = Serving(
            engine, loop, info, files, threads.profile, policies, settings.drain_timeout, metrics
        )
        attach_updates(self._http, settings, _everywhere(parts, threads), roles, loaded)
        ready()
        log.info("ready on %s with a KV pool of %d tokens", self._address, pool.tokens_total)
        _serve_and_exit(run, team, self._tracer)

    def _parts(self, team: Team, rank: Rank, loop: Loop, timer: StageTimer) -> Parts:
        settings, memory = self._settings, rank.loaded.runner.cache
        pages, followers = len(memory.pool), team
        if settings.dp_attention:  # Its pages are its own, and the last is for fillers.
            pages, followers = pages - 1, Team()
            if not pages:
                raise ValueError("--dp-attention keeps one page for itself: raise --kv-tokens")
        pools = tuple(followers.exchange(rank.pool, Pool)) if followers.size > 1 else ()
        prefixes = PrefixCache(settings.weight_version) if settings.prefix_cache else None
        pool = PagePool(pages, memory.page_size, prefixes)
        lead, roster = Lead(followers, rank), Roster(self._messenger.reply, timer)
        return Parts(settings, rank, lead, pools, self._messenger, loop, pool, roster)

    def _describe(self, team: Team, engine: Engine, parts: Parts, files: ModelFiles) -> WorkerInfo:
        settings, own = self._settings, str(Address(self._host, self._address.port))
        addresses = team.exchange(own, str) if settings.dp_attention else []
        return WorkerInfo(
            role=self._role,
            instance=engine.instance,
            state=engine.state,
            advertise_host=self._host,
            message_port=parts.messenger.port,
            served_model_name=settings.served_model_name or settings.model,
            vocab_size=engine.limits.vocab_size,
            max_model_len=engine.limits.max_model_len,
            kv_tokens_total=parts.pool.tokens_total,
            max_running_requests=engine.limits.max_rows,
            compatibility=parts.compatibility,
            logits_processors=self._processors.names,
            has_secret=self._secret is not None,
            prefix_cache=settings.prefix_cache,
            text_digest=hashlib.sha256(msgpack.encode(files)).hexdigest()[:16],
            mooncake_port=Address.parse(parts.rank.mooncake.segment).port,
            ranks=team.size,
            siblings=() if team.rank else tuple(addresses[1:]),
        )


def _everywhere(parts: Parts, threads: Device) -> Everywhere:
    jobs = rank_jobs(parts.settings, parts.rank.loaded)

    def everywhere(name: str, payload: bytes) -> None:
        if parts.settings.dp_attention:
            raise ValueError("weights cannot be updated with --dp-attention: restart the worker")
        threads.between_steps(partial(parts.lead.run_job, jobs, name, payload))

    return everywhere


def _add_host_tier(prefixes: PrefixCache, parts: Parts, engine: Engine) -> None:
    def ended(copy: Copy, ok: bool) -> None:
        fault = "a copy of KV pages failed"
        parts.loop.post(lambda now: copy.done() if ok else engine.break_down(fault))

    slots, start = parts.lead.host_tier(parts.settings.host_cache_gb, ended)
    prefixes.add_host_tier(slots, start)
    if slots <= parts.pool.total:
        pool = parts.rank.loaded.runner.cache.pool.nbytes * parts.settings.local_ranks / 1e9
        log.warning(
            "the host cache also holds what is in the KV pool of %.3g GB, so a --host-cache-gb "
            "below that keeps little but retracted requests",
            pool,
        )


def _drainer(team: Team, parts: Parts, engine: Engine) -> Callable[[], None]:
    """Returns how to drain this rank, and through it all."""

    @cache
    def tell_once() -> None:
        team.tell(Leave())

    def drain(now: float) -> None:
        engine.drain(now + parts.settings.drain_timeout)
        if parts.settings.dp_attention:
            tell_once()

    team.on(Leave, lambda rank, leave: parts.loop.post(drain))
    return partial(parts.loop.post, drain)


def _on_stop(call: Callable[[], None]) -> None:
    for stop in signal.SIGTERM, signal.SIGINT:
        signal.signal(stop, lambda *_: call())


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


def _serve_and_exit(run: Callable[[], None], team: Team, tracer: Tracer | None) -> None:
    """Exits at once, since Mooncake's and CUDA's teardown can hang while a peer is reading."""
    try:
        run()
    except Exception:
        log.exception("the engine loop failed")
        os._exit(1)
    log.info("drained")
    if tracer:
        tracer.close()
    time.sleep(FAREWELL_SECONDS)
    team.dismiss()
    os._exit(0)

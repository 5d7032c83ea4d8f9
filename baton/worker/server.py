"""Puts a rank that takes requests together, from engine, policies and transfer, and runs it.

That is a worker's first rank, or with data-parallel attention each.
"""

import hashlib
import logging
import os
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec import msgpack

from baton.worker.ranks.lead import Lead
from baton.worker.ranks.orders import Leave
from baton.worker.ranks.rank import Rank
from baton.worker.ranks.start import Assignment
from baton.worker.roles import Parts, make_roles
from baton.worker.updates import attach_updates, origins_of, rank_jobs
from common.distributed.group import RankGroup
from common.kvcache.host import Copy
from common.kvcache.pages import PagePool
from common.kvcache.prefix import PrefixCache
from common.loader.checkpoint import text_files
from common.models.registry import read_spec
from common.sampling.processors import Processors
from common.scheduler.requests import RequestTable
from common.scheduler.scheduler import Engine
from common.settings import DEFAULT_PORTS
from common.telemetry.traces import open_tracer
from common.wire.address import Address, resolve
from common.wire.info import ModelFiles, WorkerInfo
from common.wire.secret import Secret
from common.worker.device import Device
from common.worker.dp_attention import DpAttention
from common.worker.engine import Loop
from common.worker.grammar_worker import GrammarWorker
from common.worker.http import Serving, WorkerHttp
from common.worker.messenger import Messenger
from common.worker.metrics import WorkerMetrics
from common.worker.stages import StageTimer

log = logging.getLogger(__name__)

FAREWELL_SECONDS = 0.3
"""For the last messages to leave."""


class Listeners:
    """Its ports, and what else can be opened or refused before the model is loaded."""

    def __init__(self, assignment: Assignment) -> None:
        settings = assignment.own_settings
        self.tracer = open_tracer(settings.otlp_endpoint, "baton-worker")
        self.secret = secret = Secret.load(settings.secret_file)
        self.address = Address(settings.host, settings.port or DEFAULT_PORTS[assignment.role])
        self.http = WorkerHttp(secret, settings.profile_dir)
        self.http.start(self.address)
        self.messenger = Messenger(Address(resolve(settings.host), settings.message_port), secret)
        self.processors = Processors(settings.logits_processor or [])


class Server:
    """It calls `load` itself, so that the tokenizer is read meanwhile."""

    def __init__(
        self,
        assignment: Assignment,
        listeners: Listeners,
        group: RankGroup,
        folder: Path,
        load: Callable[[], Rank],
    ) -> None:
        settings, loop = assignment.own_settings, Loop(listeners.messenger)
        self._settings, self._listeners, self._group, self._leaving = (
            settings,
            listeners,
            group,
            False,
        )
        files, vocab_size = text_files(folder), read_spec(folder, settings.model_impl).vocab_size
        grammar_worker = GrammarWorker(
            folder / "tokenizer.json", vocab_size, listeners.processors, loop.post
        )
        timer = StageTimer(listeners.tracer)
        self._parts = parts = self._make_parts(load(), loop, timer)
        loaded, pool = parts.rank.loaded, parts.pool

        self._roles = make_roles(parts)
        policies = self._roles(parts.compatibility)
        first, timeout = policies[assignment.role], settings.step_timeout
        instance = secrets.randbits(63)
        engine = Engine(
            instance, loaded.limits, pool, parts.requests, first, timeout, grammar_worker.equip
        )
        if pool.cache and settings.host_cache_gb:
            _add_host_tier(pool.cache, parts, engine)

        failed = group.fail if group.size > 1 else None
        self._device = device = Device(loaded.runner, loop, engine, parts.lead.launch, failed)
        self._jobs = rank_jobs(settings, loaded)
        self._run: Callable[[], None] = partial(loop.run, engine, device.launch)
        if settings.dp_attention:
            self._run = DpAttention(group, loop, engine, device, loaded.runner, pool.total).run
        group.on(Leave, lambda rank, leave: self.drain())

        info = self._describe(assignment.host, engine, files)
        metrics = WorkerMetrics(engine, loop, timer)
        self._serving = Serving(
            engine, loop, info, files, device.profile, policies, settings.drain_timeout, metrics
        )
        grammar_worker.wait_until_ready()

    def serve(self) -> NoReturn:
        """Exits at once, since Mooncake's and CUDA's teardown can hang while a peer is reading."""
        listeners, parts = self._listeners, self._parts
        serving, loaded = self._serving, parts.rank.loaded
        attach_updates(
            listeners.http, serving, self._settings, self._everywhere, self._roles, loaded
        )
        listeners.http.serving = serving
        log.info(
            "ready on %s with a KV pool of %d tokens", listeners.address, parts.pool.tokens_total
        )
        try:
            self._run()
        except Exception:
            log.exception("the engine loop failed")
            os._exit(1)
        log.info("drained")
        if listeners.tracer:
            listeners.tracer.close()
        time.sleep(FAREWELL_SECONDS)
        self._group.dismiss()
        os._exit(0)

    def drain(self) -> None:
        """The whole worker. Safe on any thread, and in a signal handler."""
        self._parts.loop.post(self._drain)

    def _drain(self, now: float) -> None:
        engine, seconds = self._serving.engine, self._settings.drain_timeout
        if not engine.exiting:
            log.info("draining %d requests for up to %g s", len(engine.requests.sequences), seconds)
        engine.drain(now + seconds)
        if self._settings.dp_attention and not self._leaving:
            self._leaving = True
            self._group.tell(Leave())

    def _everywhere(self, job: str, payload: bytes) -> None:
        self._device.between_steps(partial(self._parts.lead.run_job, self._jobs, job, payload))

    def _make_parts(self, rank: Rank, loop: Loop, timer: StageTimer) -> Parts:
        settings, memory = self._settings, rank.loaded.runner.cache
        pages, followers, messenger = len(memory.pool), self._group, self._listeners.messenger
        if settings.dp_attention:  # Its pages are its own, and the last is for fillers.
            pages, followers = pages - 1, RankGroup()
            if not pages:
                raise ValueError("--dp-attention keeps one page for itself: raise --kv-tokens")
        prefixes = PrefixCache(settings.weight_version) if settings.prefix_cache else None
        pool, requests = (
            PagePool(pages, memory.page_size, prefixes),
            RequestTable(messenger.reply, timer),
        )
        return Parts(settings, rank, Lead(followers, rank), messenger, loop, pool, requests)

    def _describe(self, host: str, engine: Engine, files: ModelFiles) -> WorkerInfo:
        settings, listeners, group, parts = (
            self._settings,
            self._listeners,
            self._group,
            self._parts,
        )
        own = str(Address(host, listeners.address.port))
        addresses = group.exchange(own, str) if settings.dp_attention else []
        return WorkerInfo(
            role=engine.policy.role,
            instance=engine.instance,
            state=engine.state,
            advertise_host=host,
            message_port=parts.messenger.port,
            served_model_name=settings.served_model_name or settings.model,
            vocab_size=engine.limits.vocab_size,
            max_model_len=engine.limits.max_model_len,
            kv_tokens_total=parts.pool.tokens_total,
            max_running_requests=engine.limits.max_rows,
            compatibility=parts.compatibility,
            logits_processors=listeners.processors.names,
            has_secret=listeners.secret is not None,
            prefix_cache=settings.prefix_cache,
            text_digest=hashlib.sha256(msgpack.encode(files)).hexdigest()[:16],
            origins=origins_of(settings, parts.rank.loaded),
            mooncake_port=parts.rank.mooncake.port,
            ranks=group.size,
            siblings=() if group.rank else tuple(addresses[1:]),
        )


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

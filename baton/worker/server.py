"""Connects an engine to a worker's sockets, device and transfer, and runs it.

A worker's first rank does this. With data-parallel attention, the first of each group does.
"""

import dataclasses
import logging
import os
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec import json, msgpack
from msgspec.structs import replace

from baton.engine import build_engine
from baton.worker.drafts import warn_of_undrafted_defaults
from baton.worker.ranks.data_parallel import AllEngines
from baton.worker.ranks.memory import memory_jobs
from baton.worker.ranks.rank import Rank
from baton.worker.ranks.start import Assignment, RankGroups
from baton.worker.ranks.store import StoreLead
from baton.worker.ranks.tensor_parallel import COPY_FAILED, Lead, Leave
from common.kvcache.pages import PagePool
from common.kvcache.prefix import Copy, PrefixCache
from common.kvcache.spec import RankShare
from common.loader.checkpoint import text_files
from common.loader.overrides import canonical_overrides
from common.lora.kernels import slots_of
from common.models.registry import read_served_spec
from common.runner.host_memory import HostMemory
from common.runner.media import tower_of
from common.sampling.processors import Processors
from common.settings import DEFAULT_PORTS
from common.telemetry.traces import open_tracer
from common.weight_update.engine import EngineUpdate
from common.weight_update.rank import RankUpdate
from common.weight_update.updater import Updater, update_routes
from common.wire.address import Address, resolve
from common.wire.info import Compatibility, ModelFiles, WorkerInfo, short_digest
from common.wire.messages import PROTOCOL_VERSION
from common.wire.pooling import POOLING_FILE
from common.wire.secret import Secret
from common.wire.updates import weights_id
from common.worker.adapters import AdapterLoader
from common.worker.device import Device
from common.worker.dp_attention import DpAttention, filler_step
from common.worker.engine import Loop
from common.worker.grammar_worker import GrammarWorker
from common.worker.http import Serving, WorkerHttp
from common.worker.media_worker import MediaWorker
from common.worker.messenger import Messenger
from common.worker.metrics import StageTimer, WorkerMetrics
from kvtransfer.handoff import LAYER_GROUPS, Read, ReadEnded, Transfer, layer_group_ends
from kvtransfer.store.client import StoreClient

log = logging.getLogger(__name__)

FAREWELL_SECONDS = 0.3
"""How long a drained worker waits before it exits, so that its last messages are sent."""


class Listeners:
    """A worker's ports, and whatever else can be opened before the model loads, to fail early."""

    def __init__(self, assignment: Assignment) -> None:
        settings = assignment.own_settings
        self.tracer = open_tracer(settings.otlp_endpoint, "baton-worker")
        self.secret = secret = Secret.load(settings.secret_file)
        self.address = Address(settings.host, settings.port or DEFAULT_PORTS[assignment.role])
        self.http = WorkerHttp(secret, settings.profile_dir)
        self.http.start(self.address, settings.socket_dir)
        messages = Address(resolve(settings.host), settings.message_port)
        self.messenger = Messenger(messages, secret, settings.socket_dir)
        self.processors = Processors(settings.logits_processor or [])


class Server:
    """It calls `load` itself, so that the tokenizer is read while the model loads."""

    def __init__(
        self,
        assignment: Assignment,
        listeners: Listeners,
        groups: RankGroups,
        folder: Path,
        load: Callable[[], Rank],
        store: StoreClient | None,
    ) -> None:
        self._settings = settings = assignment.own_settings
        self._listeners, self._groups, self._leaving = listeners, groups, False
        self._loop = loop = Loop(listeners.messenger)
        files, spec = text_files(folder), read_served_spec(folder, settings)
        if settings.speculative != "off" and assignment.role == "decode":
            warn_of_undrafted_defaults(files)
        if spec.pooling:
            files[POOLING_FILE] = json.encode(spec.pooling.info)
            if spec.pooling.whole_prompts and store:
                raise ValueError("this model has no prefix cache to share: leave out the KV store")
            if spec.pooling.whole_prompts:
                self._settings = settings = dataclasses.replace(settings, prefix_cache=False)
        grammar_worker = GrammarWorker(
            files["tokenizer.json"], spec.vocab_size, listeners.processors, loop.post
        )
        self._rank = rank = load()
        self._lead = Lead(groups.engine, rank)
        timer, runner = StageTimer(listeners.tracer), rank.loaded.runner
        self._engine = engine = build_engine(
            assignment.role,
            settings,
            rank.loaded.limits,
            self._make_pool(store),
            listeners.messenger.reply,
            self._make_transfer() if rank.transport else None,
            instance=secrets.randbits(63),
            weights=weights_id(rank.loaded.checkpoint, settings.weight_version),
            observer=timer,
            make_logits_states=grammar_worker.make_logits_states,
        )
        failed = groups.worker.fail if groups.worker.size > 1 else None
        self._device = device = Device(
            runner, loop, engine, self._lead.launch, failed, self._lead.in_turn
        )
        self._accept_media()
        self._passes = self._share_passes() if settings.dp_attention else None
        for group in groups.worker, groups.engine:
            group.on(Leave, lambda rank, leave: self.drain())

        info = self._describe(assignment.host, files)
        metrics = WorkerMetrics(engine, loop, timer, runner.model.ranks.balancer)
        self._serving = Serving(
            engine, loop, info, files, device.profile, settings.drain_timeout, metrics
        )
        self._accept_updates()
        if not spec.pooling:
            grammar_worker.wait_until_ready()

    def serve(self) -> NoReturn:
        """Exits at once, since Mooncake's and CUDA's teardown can hang while a peer is reading."""
        listeners, engine = self._listeners, self._engine
        self._accept_adapters()
        listeners.http.serving = self._serving
        tokens = self._engine.scheduler.pool.tokens_total
        log.info("ready on %s with a KV pool of %d tokens", listeners.address, tokens)
        try:
            if self._passes:
                self._passes.run()
            else:
                self._loop.run(engine, self._device.launch, lambda: engine.lifecycle.drained)
        except Exception:
            log.exception("the engine loop failed")
            os._exit(1)
        log.info("drained")
        if listeners.tracer:
            listeners.tracer.close()
        time.sleep(FAREWELL_SECONDS)
        self._groups.worker.dismiss()
        os._exit(0)

    def drain(self) -> None:
        """Drain all ranks, and then exit. Safe on any thread, and in a signal handler."""
        self._loop.post(self._drain)

    def _drain(self, now: float) -> None:
        lifecycle, seconds = self._engine.lifecycle, self._settings.drain_timeout
        if not lifecycle.exiting:
            held = len(self._engine.scheduler.requests.sequences)
            log.info("draining %d requests for up to %g s", held, seconds)
        lifecycle.shut_down(now + seconds)
        if self._passes and not self._leaving:
            self._leaving = True
            self._passes.tell(Leave())

    def _share_passes(self) -> DpAttention:
        ranks, cache = self._settings.layout.engine_ranks, self._rank.loaded.runner.cache
        filler = filler_step(self._engine.scheduler.pool.total, cache.window_width)
        group = self._groups.worker
        return DpAttention(group, ranks, self._loop, self._engine, self._device, filler)

    def _accept_media(self) -> None:
        model, engine, post = self._rank.loaded.runner.model, self._engine, self._loop.post
        if tower := tower_of(model):
            cache_gb = self._settings.encoder_cache_gb
            engine.scheduler.requests.encoder = MediaWorker(
                tower, model.parameters, cache_gb, self._device, engine.lifecycle, post
            )

    def _accept_updates(self) -> None:
        """Routers ask only the first rank, which has every engine and every rank take part."""
        http, settings, loaded = self._listeners.http, self._settings, self._rank.loaded
        own_rank = RankUpdate(loaded, settings)
        memory = memory_jobs(self._rank, settings.local_ranks, self._pool_moved)
        own_job = partial(self._lead.run_job, {**own_rank.jobs, **memory})
        own_call, group = EngineUpdate(http, self._serving).call, self._groups.worker
        engines = self._passes and AllEngines(group, self._passes, own_job, own_call)

        def on_ranks(job: str, payload: bytes) -> None:
            run = engines.run_job if engines else own_job
            self._device.between_steps(partial(run, job, payload))

        def on_engines(call: str, payload: bytes) -> list[bytes]:
            return engines.call(call, payload) if engines else [own_call(call, payload)]

        if not group.rank:
            impl = settings.model_impl
            updater = Updater(http, self._serving, loaded, impl, on_ranks, on_engines, own_rank)
            http.add_routes(update_routes(updater))

    def _accept_adapters(self) -> None:
        """Only once the other ranks serve, since they are sent the adapters."""
        if not (slots := slots_of(self._rank.loaded.runner.model)):
            return

        def on_ranks(job: str, payload: bytes) -> None:
            self._device.between_steps(partial(self._lead.run_job, slots.jobs, job, payload))

        loader = AdapterLoader(slots, self._engine, self._loop, on_ranks)
        loader.start(self._settings.lora or [], self._settings.served_names)
        self._listeners.http.add_routes(loader.routes())

    def _pool_moved(self) -> None:
        assert self._rank.mooncake
        self._lead.pool_moved()
        self._serving.info = replace(self._serving.info, mooncake_port=self._rank.mooncake.port)

    def _make_pool(self, store: StoreClient | None) -> PagePool:
        settings, memory = self._settings, self._rank.loaded.runner.cache.memory
        pages = len(memory) - settings.dp_attention  # Filler steps write to the last page.
        if not pages:
            raise ValueError("--dp-attention keeps one page for itself: raise --kv-tokens")
        cache = PrefixCache(settings.weight_version) if settings.prefix_cache else None
        layouts = [self._rank.layout.of(RankShare.of(pool)) for pool in self._lead.pools]
        if cache and settings.host_cache_gb:
            host = HostMemory(memory, settings.host_cache_gb, store.memory if store else None)
            # Every rank has the same memory for them, and pipeline stages differ in their pages.
            slots = int(settings.host_cache_gb * 1e9) // max(each.page_bytes for each in layouts)
            cache.add_host_tier(slots, partial(self._start_copy, host))
            if slots <= pages and not store:
                log.warning(
                    "the host cache also holds what is in the KV pool of %.3g GB, so a "
                    "--host-cache-gb below that keeps little but retracted requests",
                    memory.nbytes * settings.local_ranks / 1e9,
                )
        footprint = self._rank.layout.footprint(self._rank.loaded.limits.tokens_in_flight)
        tier = None
        if store and cache and cache.host:
            lead = StoreLead(self._groups.engine, store, layouts, self._loop.post)
            always = settings.kv_store_load == "always"
            tier = lead.make_tier(cache.host, self._compatibility(), always)
        return PagePool(pages, footprint, cache, tier)

    def _start_copy(self, host: HostMemory, copy: Copy) -> None:
        def ended(ok: bool, now: float) -> None:
            if ok:
                copy.done()
            else:
                self._engine.lifecycle.break_down(COPY_FAILED)

        self._lead.copy(host, copy, lambda ok: self._loop.post(partial(ended, ok)))

    def _make_transfer(self) -> Transfer:
        def start_read(read: Read, ended: ReadEnded) -> None:
            self._lead.read(read, lambda ok: self._loop.post(partial(ended, ok)))

        settings, rank = self._settings, self._rank
        groups = settings.transfer_bands or (1 if rank.transport == "ipc" else LAYER_GROUPS)
        return Transfer(
            self._compatibility().digest(),
            rank.layout,
            self._lead.pools,
            self._listeners.messenger.send,
            start_read,
            settings.transfer_timeout,
            layer_group_ends(rank.layout.layers, groups),
        )

    def _compatibility(self) -> Compatibility:
        """It describes whole pages, so workers pair whatever their numbers of ranks."""
        settings, rank = self._settings, self._rank
        return Compatibility(
            protocol=PROTOCOL_VERSION,
            transport=rank.transport or "none",
            checkpoint=rank.loaded.checkpoint,
            weight_version=settings.weight_version,
            dtype=str(rank.loaded.dtype).removeprefix("torch."),
            kv_dtype=settings.kv_dtype,
            quantization=settings.quantization,
            page_size=rank.loaded.runner.cache.page_size,
            page_bytes=rank.layout.whole.page_bytes,
            draft=rank.loaded.draft,
            hf_overrides=canonical_overrides(settings.hf_overrides),
        )

    def _describe(self, host: str, files: ModelFiles) -> WorkerInfo:
        settings, listeners, group = self._settings, self._listeners, self._groups.worker
        scheduler, lifecycle = self._engine.scheduler, self._engine.lifecycle
        flags = settings.model, settings.revision, settings.load_format, settings.weight_version
        return WorkerInfo(
            role=scheduler.role.name,
            instance=lifecycle.instance,
            state=lifecycle.state,
            advertise_host=host,
            message_port=listeners.messenger.port,
            served_model_name=settings.served_names[0],
            aliases=tuple(settings.served_names[1:]),
            vocab_size=scheduler.limits.vocab_size,
            max_model_len=scheduler.limits.max_model_len,
            kv_tokens_total=scheduler.pool.tokens_total,
            max_sequence_tokens=scheduler.pool.longest,
            footprint=scheduler.pool.footprint,
            max_running_requests=scheduler.limits.max_rows,
            compatibility=self._compatibility(),
            logits_processors=listeners.processors.names,
            has_secret=listeners.secret is not None,
            prefix_cache=settings.prefix_cache,
            text_digest=short_digest(msgpack.encode(files)),
            origins=(self._rank.loaded.checkpoint, short_digest(repr(flags).encode())),
            mooncake_port=self._rank.mooncake.port if self._rank.mooncake else 0,
            device=self._rank.device_name,
            ranks=group.size,
            siblings=self._groups.other_engines,
            dp_rank=self._rank.loaded.runner.model.ranks.layout.dp_rank,
            pooling=scheduler.limits.pooling,
        )

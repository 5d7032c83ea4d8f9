"""`baton bench`: runs workloads against an OpenAI-compatible server."""

import gc
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import uvloop

from baton.tools.bench.client import Client
from baton.tools.bench.figures import Figures, Result, summarize
from baton.tools.bench.prompts import DEFAULT_MAX_TOKEN_ID, IdPrompts, TextPrompts, load_tokenizer
from baton.tools.bench.replay import Replay, Selection, plan_replays, select
from baton.tools.bench.report import as_json, plot_results, print_results
from baton.tools.bench.runs import Conversations, LoadTarget, UnrelatedPrompts, WorkloadRun
from baton.tools.bench.settings import LoadSettings, choose_workloads, flag_targets
from baton.tools.bench.workers import WorkerCounters, listed_workers, parse_workers
from baton.tools.output import Progress, note, write_json
from baton.tools.processes import allow_many_sockets
from baton.tools.traces import TraceRequest, read_trace
from baton.tools.workloads import Workload

BUSY_CLIENT = 0.9
"""The share of a core above which this client may be the limit."""


@dataclass(frozen=True)
class LoadGenerator:
    settings: LoadSettings
    target: LoadTarget
    trace: list[TraceRequest]
    workers: WorkerCounters | None

    async def measure(self, workload: Workload) -> Result:
        """The workload's runs, unless its warm-up fails."""
        label = f"{workload.name}, {workload.load}"
        warm_up, _ = await self.run(workload.warm_up(), f"{label}, warm-up")
        result = Result(workload, errors=warm_up.errors.copy())
        for index in range(0 if warm_up.errors else self.settings.runs):
            run, figures = await self.run(workload, f"{label}, run {index + 1}")
            result.runs.append(figures)
            result.errors.update(run.errors)
            result.unexpected_hits += sum(answer.was_cached for answer in run.unshared)
        for reason, count in result.errors.most_common(5):
            note(f"{label}: {count} failed: {reason}")
        return result

    async def run(self, workload: Workload, label: str) -> tuple[WorkloadRun, Figures]:
        run, requests = self._prepare(workload), workload.requests * workload.turns
        moved_before = self._kv_bytes()
        run.on_done = Progress(label, requests).advance
        started, cpu_before = time.perf_counter(), time.thread_time()
        await run.drive()
        seconds, cpu = time.perf_counter() - started, time.thread_time() - cpu_before
        moved = self._kv_bytes()

        own = run.finish()
        if run.miscounted:
            counted, meant = run.miscounted[0]
            note(
                f"warning: the server counted {counted} tokens in a prompt of {meant}: "
                "is --tokenizer the one that it serves?"
            )
        if seconds > 1 and cpu / seconds > BUSY_CLIENT:
            note("warning: this client used a whole core, so the server may be faster than shown")
        targets = workload.targets or flag_targets(self.settings)
        figures = summarize(run.answers, requests, seconds, targets) | own
        megabytes = None
        # A counter that fell belongs to a worker that restarted.
        if moved is not None and moved_before is not None and moved >= moved_before:
            megabytes = (moved - moved_before) / 1e6
        return run, figures | {"kv_megabytes": megabytes, "client_cpu": cpu / seconds}

    def _prepare(self, workload: Workload) -> WorkloadRun:
        if workload.speed:
            return Replay(self.target, workload, self.trace)
        return (Conversations if workload.turn_tokens else UnrelatedPrompts)(self.target, workload)

    def _kv_bytes(self) -> float | None:
        try:
            return self.workers.kv_bytes_received() if self.workers else None
        except ValueError as error:  # No reason to lose the run's other figures.
            note(f"warning: the KV bytes moved are unknown: {error}")
            return None


def run_load(settings: LoadSettings) -> None:
    workloads = choose_workloads(settings)
    units = settings.trace_time_unit, settings.trace_block_tokens
    trace = read_trace(settings.trace, *units)[: settings.requests] if settings.trace else []
    if trace and len(trace) < (settings.requests or 0):
        raise ValueError(f"{settings.trace} has only {len(trace):,} requests: lower --requests")
    allow_many_sockets()
    model, results, selection = uvloop.run(_measure_all(settings, workloads, trace))
    print_results(settings, model, results, selection)
    if settings.plot:
        plot_results(results, model, settings.plot)
    if failed := sum(result.errors.total() for result in results):
        refused = any(e.startswith(("HTTP 400", "HTTP 422")) for r in results for e in r.errors)
        hint = "; if the server takes no token ids, or not these, give --tokenizer"
        raise ValueError(
            f"{failed} of the requests failed, for the reasons above"
            + (hint if refused and not settings.tokenizer else "")
        )


def _read_schema(path: Path) -> object:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict)
    except (OSError, ValueError) as error:
        raise ValueError(f"--json-schema takes a file with a JSON object ({error})") from None


async def _measure_all(
    settings: LoadSettings, workloads: list[Workload], trace: list[TraceRequest]
) -> tuple[str, list[Result], Selection | None]:
    schema = _read_schema(settings.json_schema) if settings.json_schema else None
    tokenizer = load_tokenizer(settings.tokenizer) if settings.tokenizer else None
    max_token_id = settings.max_token_id or DEFAULT_MAX_TOKEN_ID
    prompts = TextPrompts(tokenizer) if tokenizer else IdPrompts(max_token_id)
    gc.freeze()  # A collection that walks every imported module would show as a pause.
    results, selection = [], None
    async with Client(
        settings.url, settings.api_key, settings.timeout, settings.keep_alive
    ) as client:
        model = settings.model or await client.first_model()
        if trace:
            context = settings.max_model_len or await client.context(model)
            selection = select(trace, context, settings.overlong)
            trace, workloads = selection.requests, plan_replays(selection.requests, settings)
        if conversations := [workload for workload in workloads if workload.turn_tokens]:
            _check_length(conversations[0], await client.context(model))
        workers = await _decode_workers(settings, client, wanted=bool(trace or conversations))
        target = LoadTarget(client, model, prompts, tokenizer, schema)
        generator = LoadGenerator(settings, target, trace, workers)
        for workload in workloads:
            results.append(await generator.measure(workload))
            # After each workload, so that an interrupted benchmark keeps what it has measured.
            write_json(settings.json, as_json(settings, model, results, selection))
    return model, results, selection


def _check_length(conversation: Workload, context: int | None) -> None:
    turn = conversation.turn_tokens + conversation.output_tokens
    length = conversation.input_tokens + conversation.turns * turn
    if context and length > context:
        raise ValueError(
            f"a conversation grows to {length:,} tokens, beyond the context of {context:,}: "
            "lower --input-tokens or --turns"
        )


async def _decode_workers(
    settings: LoadSettings, client: Client, wanted: bool
) -> WorkerCounters | None:
    if settings.decode is not None:
        workers = WorkerCounters(parse_workers(settings.decode))
        workers.kv_bytes_received()  # A wrong address shows now, and not after the run.
        return workers
    if wanted and (listed := await listed_workers(client, "decode")):
        return WorkerCounters(listed)
    if wanted:
        note("The KV bytes moved are not counted: that needs a Baton cluster and --decode")
    return None

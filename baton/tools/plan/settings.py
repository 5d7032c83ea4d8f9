"""The settings of `baton plan`. Each field is one flag."""

from dataclasses import dataclass, fields
from math import isfinite
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from baton.flags import flag_name
from baton.tools.options import (
    TRACE_UNITS,
    JsonFile,
    PlotFile,
    TraceBlockTokens,
    TraceTimeUnit,
    check_plot,
    check_writable,
    number_list,
    refuse_flags,
)
from baton.tools.workloads import ITL_TARGET_MS, TTFT_TARGET_MS
from common.settings import WorkerSettings
from router.core.dispatcher import DispatchSettings
from router.core.policy import Routing

MAX_GPUS = 1024
MAX_REQUESTS = 1_000_000
MIN_WINDOW = 100

_FOR_GOODPUT = ("ttft_ms", "gap_ms", "gap_percentile", "precision_percent", "parallel", "plot")
_FOR_WORKLOADS = ("workload", "input_tokens", "output_tokens")
_FOR_SPLITS = ("chunk_tokens", "link_gb_per_s", "local_prefill_tokens")


@dataclass(frozen=True)
class PlanSettings:
    model: Annotated[str, Option(help="A Hugging Face model name, or a folder with config.json.")]
    gpus: Annotated[int, Option(min=1, max=MAX_GPUS, help="The fleet's GPUs, one per worker.")]
    revision: Annotated[str | None, Option(help="The model's branch, tag or commit.")] = None
    costs: Annotated[
        Path | None, Option(help="Step costs from `baton bench fit`. Default: an H100's.")
    ] = None

    trace: Annotated[Path | None, Option(help="A Mooncake, Azure, Bailian or BurstGPT trace.")] = (
        None
    )
    trace_time_unit: TraceTimeUnit = None
    trace_block_tokens: TraceBlockTokens = None
    workload: Annotated[
        str | None, Option(help="Without --trace: single, handoff, prefill, batch or chat.")
    ] = None
    input_tokens: Annotated[int | None, Option(min=1, help="Tokens per prompt.")] = None
    output_tokens: Annotated[int | None, Option(min=1, help="Tokens per answer.")] = None
    max_tokens: Annotated[
        int | None, Option(min=1, help="The clients' max_tokens. Default: each answer's length.")
    ] = None
    requests: Annotated[
        int | None,
        Option(min=1, max=MAX_REQUESTS, help="Requests per run. Default: from fleet and targets."),
    ] = None

    ttft_ms: Annotated[float, Option("--ttft-ms", "--ttft-target-ms", help="The TTFT target.")] = (
        TTFT_TARGET_MS
    )
    gap_ms: Annotated[
        float, Option("--gap-ms", "--gap-target-ms", help="The target for an answer's mean ITL.")
    ] = ITL_TARGET_MS
    gap_percentile: Annotated[
        float | None,
        Option(min=1, max=100, help="This percentile of an answer's ITLs must meet --gap-ms too."),
    ] = None
    concurrency: Annotated[
        int | None,
        Option(min=1, help="Instead of goodput, predict throughput with so many requests at once."),
    ] = None

    prefill: Annotated[
        str | None,
        Option(help="Numbers of prefill workers, comma-separated; 0: colocated. Default: search."),
    ] = None
    colocated_chunks: Annotated[
        str | None, Option(help="Colocated --chunk-tokens, comma-separated. Default: search.")
    ] = None
    precision_percent: Annotated[
        float, Option(min=0.5, max=50, help="The distance between the rates that are tried.")
    ] = 3.0
    parallel: Annotated[
        bool, Option(help="Search colocated and split fleets in a process each.")
    ] = True

    link_gb_per_s: Annotated[
        float, Option(min=0.01, help="The KV transfer bandwidth of one worker, in GB/s.")
    ] = 40.0
    policy: Annotated[Routing, Option(help="The router's --policy.")] = DispatchSettings.routing
    local_prefill_tokens: Annotated[
        int, Option(min=0, help="Uncached tokens that decode computes itself.")
    ] = DispatchSettings.local_prefill_tokens
    kv_tokens: Annotated[
        int | None, Option(min=1, help="Each worker's KV pool. Default: what memory allows.")
    ] = None
    page_size: Annotated[int, Option(min=1, help="Tokens per KV page.")] = 64
    max_model_len: Annotated[
        int | None, Option(min=2, help="Longer requests are left out. Default: the model's.")
    ] = None
    max_running_requests: Annotated[int, Option(min=1, help="A worker's largest batch.")] = (
        WorkerSettings.max_running_requests
    )
    chunk_tokens: Annotated[int, Option(min=1, help="The prefill chunk in split fleets.")] = 8192
    prefix_cache: Annotated[bool, Option(help="Reuse cached prefixes.")] = (
        WorkerSettings.prefix_cache
    )
    admission: Annotated[Literal["clipped", "learned"], Option(help="The admission rule.")] = (
        WorkerSettings.admission
    )
    clip_max_new_tokens: Annotated[
        int, Option(min=1, help="Admission's cap on the expected output.")
    ] = WorkerSettings.clip_max_new_tokens
    reserved_decode_tokens: Annotated[
        int, Option(min=0, help="Admission's headroom per request.")
    ] = WorkerSettings.reserved_decode_tokens

    json: JsonFile = None
    plot: PlotFile = None

    @property
    def prefill_counts(self) -> list[int] | None:
        return _numbers("--prefill", self.prefill, range(self.gpus))

    @property
    def chunk_sizes(self) -> list[int] | None:
        return _numbers("--colocated-chunks", self.colocated_chunks, range(1, (1 << 20) + 1))

    def check(self) -> None:
        """Refuses what cannot work or would be ignored, before anything slow happens."""
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, float) and not (isfinite(value) and value > 0):
                raise ValueError(f"{flag_name(field.name)} takes a positive number, not {value:g}")
        if self.trace:
            refuse_flags(self, _FOR_WORKLOADS, "with --trace")
        elif not (self.workload or (self.input_tokens and self.output_tokens)):
            raise ValueError("give --trace, --workload, or both --input-tokens and --output-tokens")
        else:
            refuse_flags(self, TRACE_UNITS, "without --trace")
        if self.concurrency:
            if self.concurrency > MAX_REQUESTS:
                raise ValueError(f"--concurrency can be at most {MAX_REQUESTS:,}")
            refuse_flags(self, _FOR_GOODPUT, "with --concurrency")
            if self.requests and self.requests < self.concurrency:
                raise ValueError(
                    f"{self.requests} requests cannot be {self.concurrency} at once: "
                    "raise --requests"
                )
        elif self.requests and self.requests < MIN_WINDOW:
            raise ValueError(f"goodput needs --requests of at least {MIN_WINDOW}")
        counts = self.prefill_counts
        if self.gpus == 1 or counts == [0]:
            refuse_flags(self, _FOR_SPLITS, "when every worker is colocated")
        if self.chunk_sizes and counts and 0 not in counts:
            refuse_flags(self, ("colocated_chunks",), "unless --prefill includes 0")
        if not self.prefix_cache:
            refuse_flags(self, ("local_prefill_tokens",), "with --no-prefix-cache")
        check_writable(self.json, self.trace, self.costs)
        check_plot(self.plot)


def _numbers(flag: str, text: str | None, within: range) -> list[int] | None:
    return None if text is None else list(dict.fromkeys(number_list(flag, text, int, within)))

"""The settings of `baton plan`. Each field is one flag."""

from dataclasses import dataclass, fields
from math import isfinite
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from baton.flags import flag_name
from baton.tools.costs.ranks import CHUNK_TOKENS, Interconnect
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
from baton.tools.plan.shipped import GpuType
from baton.tools.workloads import ITL_TARGET_MS, TTFT_TARGET_MS
from common.settings import GPU_DEFAULTS, WorkerSettings
from common.wire.info import Role
from common.wire.messages import MAX_RANKS
from router.core.dispatcher import DispatchSettings
from router.core.policy import Routing
from router.settings import MAX_TTFT_TARGET_MS
from router.text.encoder import MAX_PARTS, MIN_PART_CHARACTERS

MAX_GPUS = 1024
MAX_REQUESTS = 1_000_000
MIN_REQUESTS = 100
MIN_RATE = 0.01
"""An idle fleet costs CPU time too, for its heartbeats."""

_FOR_SEARCHES = ("gap_percentile", "precision_percent", "parallel", "plot", "helm_values")
_FOR_WORKLOADS = ("workload", "input_tokens", "output_tokens")
_FOR_CACHES = ("local_prefill_tokens", "host_cache_gb", "kv_store_gb")
TOKEN_CHARACTERS = 4
_MAY_BE_ZERO = ("itl_target_ms", "collective_us", "host_cache_gb", "request_ms", "tokenize_us")
SIZES = ("tp_size", "ep_size", "dp_size", "pp_size")
_FOR_SPLITS = ("local_prefill_tokens", *(f"prefill_{size}" for size in SIZES))


def _size(help: str) -> Any:
    return Option(min=1, max=MAX_RANKS, help=help, rich_help_panel="Workers of several GPUs")


def _assumed(least: float, help: str) -> Any:
    return Option(min=least, help=help, rich_help_panel="Assumptions")


PrefillSize = Annotated[int | None, _size("The same for prefill workers alone.")]
DecodeSize = Annotated[int | None, _size("The same for decode and colocated workers alone.")]


@dataclass(frozen=True)
class PlanSettings:
    model: Annotated[str, Option(help="A Hugging Face model name, or a folder with config.json.")]
    gpus: Annotated[
        int | None, Option(min=1, max=MAX_GPUS, help="Find the best layout of so many GPUs.")
    ] = None
    rate: Annotated[
        float | None,
        Option(
            help="Find the fewest GPUs for so many requests/s. With --gpus, predict the latencies."
        ),
    ] = None
    revision: Annotated[str | None, Option(help="The model's branch, tag or commit.")] = None
    gpu_type: Annotated[GpuType, Option(help="Use the shipped step costs of this GPU.")] = "H100"
    costs: Annotated[Path | None, Option(help="Use step costs from `baton bench fit`.")] = None

    trace: Annotated[Path | None, Option(help="A Mooncake, Azure, Bailian or BurstGPT trace.")] = (
        None
    )
    trace_time_unit: TraceTimeUnit = None
    trace_block_tokens: TraceBlockTokens = None
    workload: Annotated[
        str | None, Option(help="Without --trace: one of `baton bench`, such as chat or mixed.")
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

    ttft_ms: Annotated[
        float | None,
        Option("--ttft-ms", "--ttft-target-ms", help="The TTFT target. Default: 1000."),
    ] = None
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
        str | None,
        Option(help="Colocated workers' fixed --chunk-tokens, comma-separated, to try instead."),
    ] = None
    itl_target_ms: Annotated[
        float | None,
        Option(min=0, help="The workers' --itl-target-ms. Default: chosen to suit --gap-ms."),
    ] = None
    precision_percent: Annotated[
        float, Option(min=0.5, max=50, help="The distance between the rates that are tried.")
    ] = 3.0
    parallel: Annotated[
        bool, Option(help="Search colocated and split fleets in a process each.")
    ] = True

    tp_size: Annotated[int | None, _size("Tensor parallelism. Default: chosen.")] = None
    prefill_tp_size: PrefillSize = None
    decode_tp_size: DecodeSize = None
    ep_size: Annotated[int | None, _size("Expert parallelism. Default: all of --tp-size.")] = None
    prefill_ep_size: PrefillSize = None
    decode_ep_size: DecodeSize = None
    dp_size: Annotated[
        int | None, _size("Groups of data-parallel attention; 1: without. Default: chosen.")
    ] = None
    prefill_dp_size: PrefillSize = None
    decode_dp_size: DecodeSize = None
    pp_size: Annotated[int | None, _size("Pipeline stages. Default: 1.")] = None
    prefill_pp_size: PrefillSize = None
    decode_pp_size: DecodeSize = None

    link_gb_per_s: Annotated[float, _assumed(0.01, "One GPU's network bandwidth, in GB/s.")] = (
        Interconnect.link_gb_per_s
    )
    nvlink_gb_per_s: Annotated[float, _assumed(0.01, "Its bandwidth within a host, in GB/s.")] = (
        Interconnect.nvlink_gb_per_s
    )
    collective_us: Annotated[float, _assumed(0, "A collective's latency within a host.")] = (
        Interconnect.collective_us
    )
    gpus_per_host: Annotated[int, _assumed(1, "The GPUs of one host.")] = Interconnect.gpus_per_host
    store_gb_per_s: Annotated[
        float, _assumed(0.01, "The KV store's bandwidth for all workers together, in GB/s.")
    ] = 100.0
    expert_imbalance: Annotated[
        float, _assumed(1, "With --ep-size: the busiest rank's tokens over the mean.")
    ] = 1.2
    request_ms: Annotated[float, _assumed(0, "The CPU time before a request's first step.")] = 3.0
    tokenize_us: Annotated[
        float, _assumed(0, "To tokenize one token on one core; 0 if clients send ids.")
    ] = 4.0

    quantization: Annotated[
        Literal["auto", "fp8"], Option(help="fp8 rounds 16-bit weights. auto: as stored.")
    ] = "auto"
    kv_dtype: Annotated[Literal["auto", "fp8"], Option(help="fp8 halves the KV cache.")] = "auto"
    policy: Annotated[Routing, Option(help="The router's --policy.")] = DispatchSettings.routing
    local_prefill_tokens: Annotated[
        int, Option(min=0, help="Uncached tokens that decode computes itself.")
    ] = DispatchSettings.local_prefill_tokens
    kv_tokens: Annotated[
        int | None, Option(min=1, help="Each worker's KV pool. Default: what memory allows.")
    ] = None
    page_size: Annotated[int, Option(min=1, help="Tokens per KV page.")] = GPU_DEFAULTS.page_size
    max_model_len: Annotated[
        int | None, Option(min=2, help="Longer requests are left out. Default: the model's.")
    ] = None
    max_running_requests: Annotated[int, Option(min=1, help="A worker's largest batch.")] = (
        WorkerSettings.max_running_requests
    )
    chunk_tokens: Annotated[int, Option(min=1, help="Most prompt tokens a step.")] = CHUNK_TOKENS
    prefix_cache: Annotated[bool, Option(help="Reuse cached prefixes.")] = (
        WorkerSettings.prefix_cache
    )
    host_cache_gb: Annotated[float, Option(min=0, help="A worker's --host-cache-gb.")] = 0.0
    kv_store_gb: Annotated[
        float | None, Option(min=0.02, help="A KV store of so much host memory, for all workers.")
    ] = None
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
    helm_values: Annotated[
        Path | None, Option(dir_okay=False, help="Also write the answer as values for the chart.")
    ] = None

    @property
    def predicts(self) -> bool:
        """Whether the fleet and its load are both given, so that there is nothing to search for."""
        return bool(self.concurrency or (self.gpus and self.rate))

    @property
    def judged_ttft_ms(self) -> float:
        return self.ttft_ms or TTFT_TARGET_MS

    @property
    def ttft_target_ms(self) -> int:
        """The router's flag. A prediction's router has it only if it was given."""
        if self.predicts and not self.ttft_ms:
            return 0
        return min(MAX_TTFT_TARGET_MS, round(self.judged_ttft_ms))

    @property
    def links(self) -> Interconnect:
        return Interconnect(*(getattr(self, field.name) for field in fields(Interconnect)))

    def intake_seconds(self, prompt_tokens: int) -> float:
        """From sending a request until the router can place it. A long text is tokenized in parts,
        side by side."""
        parts = min(MAX_PARTS, max(1, prompt_tokens * TOKEN_CHARACTERS // MIN_PART_CHARACTERS))
        return self.request_ms / 1e3 + self.tokenize_us / 1e6 * prompt_tokens / parts

    def sizes_of(self, role: Role) -> dict[str, int]:
        """Those of `SIZES` that were given, for this role or for both."""
        given = {name: getattr(self, f"{role}_{name}") or getattr(self, name) for name in SIZES}
        return {name: size for name, size in given.items() if size}

    @property
    def prefill_counts(self) -> list[int] | None:
        return _numbers("--prefill", self.prefill, range(self.gpus or 1))

    @property
    def chunk_sizes(self) -> list[int] | None:
        return _numbers("--colocated-chunks", self.colocated_chunks, range(1, (1 << 20) + 1))

    def check(self) -> None:
        """Refuses what cannot work or would be ignored, before anything slow happens."""
        for field in fields(self):
            value = getattr(self, field.name)
            off = value == 0 and field.name in _MAY_BE_ZERO
            if isinstance(value, float) and not (isfinite(value) and value > 0) and not off:
                raise ValueError(f"{flag_name(field.name)} takes a positive number, not {value:g}")
        if self.trace:
            refuse_flags(self, _FOR_WORKLOADS, "with --trace")
        elif not (self.workload or (self.input_tokens and self.output_tokens)):
            raise ValueError("give --trace, --workload, or both --input-tokens and --output-tokens")
        else:
            refuse_flags(self, TRACE_UNITS, "without --trace")
        self._check_question()
        counts = self.prefill_counts
        if self.gpus == 1 or counts == [0]:
            refuse_flags(self, _FOR_SPLITS, "when every worker is colocated")
            if self.chunk_sizes:
                refuse_flags(self, ("chunk_tokens",), "with --colocated-chunks and no prefill")
        if self.chunk_sizes and counts and 0 not in counts:
            refuse_flags(self, ("colocated_chunks",), "unless --prefill includes 0")
        if not self.prefix_cache:
            refuse_flags(self, _FOR_CACHES, "with --no-prefix-cache")
        if not self.kv_store_gb:
            refuse_flags(self, ("store_gb_per_s",), "without --kv-store-gb")
        if self.costs:
            refuse_flags(self, ("gpu_type",), "with --costs")
        for output in self.json, self.helm_values:
            check_writable(output, self.trace, self.costs)
        if self.json and self.helm_values and self.json.resolve() == self.helm_values.resolve():
            raise ValueError("--json and --helm-values name the same file: give each its own")
        check_plot(self.plot)

    def _check_question(self) -> None:
        if not self.gpus and (self.concurrency or not self.rate):
            raise ValueError("give --gpus, or --rate to learn how many GPUs a load needs")
        if self.rate and self.rate < MIN_RATE:
            raise ValueError(f"--rate must be at least {MIN_RATE}, or the idle time takes too long")
        if not self.gpus:
            refuse_flags(self, ("prefill", "precision_percent", "plot"), "without --gpus")
        if self.concurrency:
            if self.concurrency > MAX_REQUESTS:
                raise ValueError(f"--concurrency can be at most {MAX_REQUESTS:,}")
            refuse_flags(self, ("rate", "ttft_ms", "gap_ms", *_FOR_SEARCHES), "with --concurrency")
            if self.requests and self.requests < self.concurrency:
                raise ValueError(
                    f"{self.requests} requests cannot be {self.concurrency} at once: "
                    "raise --requests"
                )
        elif self.predicts:
            refuse_flags(self, _FOR_SEARCHES, "with both --gpus and --rate")
        elif self.requests and self.requests < MIN_REQUESTS:
            raise ValueError(f"goodput needs --requests of at least {MIN_REQUESTS}")


def _numbers(flag: str, text: str | None, within: range) -> list[int] | None:
    return None if text is None else list(dict.fromkeys(number_list(flag, text, int, within)))

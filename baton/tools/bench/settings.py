"""The settings of the benchmarks. Each field is one flag."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, fields
from math import isinf, isnan
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from typer import Option

from baton.flags import flag_name
from baton.tools.bench import BenchError
from baton.tools.output import check_plot, check_writable
from baton.tools.traces import TimeUnit

MAX_STREAMS = 20_000

Number = TypeVar("Number", int, float)

JsonFile = Annotated[
    Path | None, Option("--json", dir_okay=False, help="Also write the figures to this file.")
]
TraceTimeUnit = Annotated[
    TimeUnit | None, Option(help="The unit of the trace's times. Default: its format's.")
]
TraceBlockTokens = Annotated[
    int | None,
    Option(min=2, max=1 << 20, help="Tokens for each of its hash_ids. Default: its format's."),
]
TRACE_UNITS = ("trace_time_unit", "trace_block_tokens")


@dataclass(frozen=True)
class LoadSettings:
    url: Annotated[str, Option(help="An OpenAI-compatible server, with or without /v1.")] = (
        "http://127.0.0.1:8000"
    )
    model: Annotated[str | None, Option(help="Default: the first of /v1/models.")] = None
    api_key: Annotated[str | None, Option(help="Sent as a bearer token.")] = None
    tokenizer: Annotated[
        str | None,
        Option(help="The served model's name or folder: send text. Default: send token ids."),
    ] = None
    max_token_id: Annotated[
        int | None, Option(min=20, help="Without --tokenizer: the largest id. Default: 9999.")
    ] = None

    workload: Annotated[
        list[str] | None,
        Option(
            help="A comma list of single, handoff, prefill, batch, chat, long, mid, mixed and "
            "conversation. all: the first five."
        ),
    ] = None
    input_tokens: Annotated[
        int | None, Option(min=1, help="Tokens a prompt. Default: the workload's, or 256.")
    ] = None
    output_tokens: Annotated[
        int | None, Option(min=1, help="Tokens an answer. Default: the workload's, or 64.")
    ] = None
    concurrency: Annotated[
        str | None,
        Option(help="Requests at once; a comma list is a sweep. Default: the workload's, or 4."),
    ] = None
    rate: Annotated[
        str | None,
        Option(help="Poisson arrivals a second, instead of a closed loop; a list is a sweep."),
    ] = None
    requests: Annotated[
        int | None,
        Option(min=1, help="Requests or conversations a run. Default: the workload's, or 16."),
    ] = None
    turns: Annotated[int | None, Option(min=2, help="Turns a conversation. Default: 10.")] = None
    turn_tokens: Annotated[
        int | None, Option(min=1, help="New prompt tokens in each turn. Default: 128.")
    ] = None
    runs: Annotated[int, Option(min=1, help="Report each figure's median over so many runs.")] = 1
    json_schema: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="Bind every answer to this JSON schema."),
    ] = None

    trace: Annotated[
        Path | None,
        Option(
            exists=True,
            dir_okay=False,
            help="Replay this Mooncake, Azure, Bailian or BurstGPT trace, or its first --requests.",
        ),
    ] = None
    trace_time_unit: TraceTimeUnit = None
    trace_block_tokens: TraceBlockTokens = None
    speed: Annotated[
        str | None,
        Option(help="Replay so many times faster; a list is a sweep. Or give a mean --rate."),
    ] = None
    overlong: Annotated[
        Literal["skip", "clip"] | None,
        Option(help="For a trace's requests beyond the context. Default: refuse the trace."),
    ] = None
    max_model_len: Annotated[
        int | None, Option(min=2, help="That context, in tokens. Default: from /v1/models.")
    ] = None
    decode: Annotated[
        str | None,
        Option(
            help="Count the KV bytes that these decode workers pull: host:port, comma-separated. "
            "Default, for conversations and traces: those of the router's /workers."
        ),
    ] = None

    ttft_target_ms: Annotated[
        float, Option(min=0, help="Goodput: the longest acceptable time to the first token.")
    ] = 1000.0
    gap_target_ms: Annotated[
        float, Option(min=0, help="Goodput: the longest acceptable mean gap in an answer.")
    ] = 50.0
    timeout: Annotated[
        float, Option(min=0.1, help="Seconds of silence after which a request has failed.")
    ] = 120.0
    keep_alive: Annotated[
        bool, Option(help="Reuse connections, as API clients do, or open one for each request.")
    ] = True
    json: JsonFile = None
    plot: Annotated[
        Path | None, Option(dir_okay=False, help="Draw latency against load: .png, .svg or .pdf.")
    ] = None

    def check(self) -> None:
        """Refuses what cannot work or would be ignored, before anything is measured."""
        refuse_infinite(self, unbounded=("ttft_target_ms", "gap_target_ms"))
        if self.trace:
            shape = ["workload", "input_tokens", "output_tokens", "turns", "turn_tokens"]
            refuse_flags(self, [*shape, "concurrency"], "with --trace")
        else:
            refuse_flags(
                self, ["speed", "overlong", "max_model_len", *TRACE_UNITS], "without --trace"
            )
        if self.rate is not None and self.speed is not None:
            raise BenchError("give a trace --speed or --rate, not both")
        if self.rate is not None and self.concurrency is not None:
            raise BenchError(
                "give --concurrency for a closed loop or --rate for an open one, not both"
            )
        if self.tokenizer and self.max_token_id:
            raise BenchError("--max-token-id is for prompts of ids, and --tokenizer sends text")
        check_writable(self.json, self.trace, self.json_schema)
        check_plot(self.plot)


@dataclass(frozen=True)
class FitSettings:
    out: Annotated[Path, Option(dir_okay=False, help="The cost file to write.")] = Path(
        "costs.json"
    )
    device_name: Annotated[str, Option(help="What plans call the device, such as H100.")] = (
        "the measured device"
    )
    url: Annotated[str, Option(help="The router of one idle, colocated worker.")] = (
        "http://127.0.0.1:8000"
    )
    decode: Annotated[
        str | None, Option(help="That worker's host:port. Default: from the router's /workers.")
    ] = None
    api_key: Annotated[str | None, Option(help="The router's bearer token.")] = None
    secret_file: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="The cluster secret. Default: $BATON_SECRET."),
    ] = None
    prompt_tokens: Annotated[str, Option(help="The prompt lengths to time.")] = (
        "256,1024,2048,4096,8192,16384"
    )
    batch_sizes: Annotated[str, Option(help="The rows of the decode steps to time.")] = (
        "1,8,32,64,128,256"
    )
    contexts: Annotated[str, Option(help="Their prompt lengths.")] = "128,1024,4096,16384"
    steps: Annotated[int, Option(min=4, max=2048, help="Decode steps to time at each size.")] = 64


@dataclass(frozen=True)
class RouterBenchSettings:
    processes: Annotated[str, Option(help="Router processes; a comma list tries each.")] = "1,4"
    streams: Annotated[int, Option(min=1, max=MAX_STREAMS, help="Streams open at once.")] = 1000
    seconds: Annotated[float, Option(min=0.1, help="How long to count tokens.")] = 4.0
    step_ms: Annotated[
        float, Option(min=0, help="The workers' step time. 0: as fast as the router delivers.")
    ] = 0.0
    decode_workers: Annotated[int, Option(min=1, help="Simulated decode workers.")] = 2
    clients: Annotated[
        int | None, Option(min=1, help="Client processes. Default: one more than the router's.")
    ] = None
    long_prompt_tokens: Annotated[
        int, Option(min=1, max=1_000_000, help="The prompt that must not stall other streams.")
    ] = 100_000
    tokenizer: Annotated[
        str | None, Option(help="A model's name or folder. Default: a tiny generated tokenizer.")
    ] = None
    json: JsonFile = None


@dataclass(frozen=True)
class TransferSettings:
    tokens: Annotated[int, Option(min=1, help="The prompt's length.")] = 8192
    runs: Annotated[int, Option(min=1, help="Report the median of so many transfers.")] = 5
    json: JsonFile = None

    transport: Annotated[
        Literal["auto", "rdma", "ipc", "tcp"],
        Option(help="auto: rdma where there is a NIC, else tcp."),
    ] = "auto"
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Option(help="Where pages are. auto: a GPU if there is one.")
    ] = "auto"
    ib_device: Annotated[str | None, Option(help="RDMA devices, comma-separated.")] = None
    page_size: Annotated[int, Option(min=1, help="Tokens a page.")] = 64
    layers: Annotated[int, Option(min=1, help="The model's layers. Default: Qwen3-8B's.")] = 36
    kv_heads: Annotated[int, Option(min=1, help="Its key and value heads.")] = 8
    head_dim: Annotated[int, Option(min=1, help="The size of each.")] = 128
    kv_bytes: Annotated[int, Option(min=1, help="Bytes a value: 2 for bf16, 1 for fp8.")] = 2
    bands: Annotated[
        str, Option(help="Pull the pages in so many bands of layers; a comma list tries each.")
    ] = "1,4"
    scattered: Annotated[
        bool, Option("--scattered", help="No two pages merge into a run, as in a worn pool.")
    ] = False

    serve: Annotated[
        str | None, Option(help="Hold pages for a --peer, at this machine's host:port.")
    ] = None
    peer: Annotated[str | None, Option(help="Pull from the --serve at this host:port.")] = None

    url: Annotated[
        str | None, Option(help="Measure the hand-off's tail on the idle cluster of this router.")
    ] = None
    decode: Annotated[
        str | None, Option(help="With --url: its decode workers' host:port, comma-separated.")
    ] = None
    api_key: Annotated[str | None, Option(help="With --url: the router's bearer token.")] = None
    secret_file: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="The cluster secret. Default: $BATON_SECRET."),
    ] = None

    def check(self) -> None:
        """Refuses the flags that the chosen measurement would ignore."""
        pool = {"tokens", "transport", "device", "ib_device", "page_size", "layers"}
        pool |= {"kv_heads", "head_dim", "kv_bytes", "secret_file"}
        if self.url:
            mode = "with --url"
            used = {"url", "decode", "api_key", "secret_file", "tokens", "runs", "json"}
        elif self.serve:
            mode, used = "with --serve", pool | {"serve"}
        else:
            mode, used = "without --url", pool | {"peer", "bands", "scattered", "runs", "json"}
        refuse_flags(self, [field.name for field in fields(self) if field.name not in used], mode)


def refuse_flags(settings: object, names: Iterable[str], when: str) -> None:
    """These fields must have their defaults."""
    for name in names:
        if getattr(settings, name) != getattr(type(settings), name):
            raise BenchError(f"{flag_name(name)} has no effect {when}")


def refuse_infinite(settings: object, unbounded: Container[str] = ()) -> None:
    """Typer's ranges let `inf` and `nan` pass. Only the `unbounded` fields may be `inf`."""
    for name, value in vars(settings).items():
        if isinstance(value, float) and (isnan(value) or (isinf(value) and name not in unbounded)):
            raise BenchError(f"{flag_name(name)} takes a finite number, not {value}")


def positive_numbers(flag: str, text: str, kind: type[Number]) -> list[Number]:
    """The numbers of a comma list."""
    what = "whole numbers" if kind is int else "numbers"
    problem = BenchError(f"{flag} takes positive {what} separated by commas, not {text!r}")
    try:
        numbers = [kind(part) for part in text.split(",")]
    except ValueError:
        raise problem from None
    if not all(0 < number < float("inf") for number in numbers):
        raise problem
    return numbers

"""A worker's settings. Each field is one flag of `prefill-node` and `decode-node`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from typer import Option

from common.distributed.layout import Layout
from common.telemetry.logs import LogFormat, LogLevel
from common.wire.address import Address
from common.wire.messages import MAX_RANKS

DEFAULT_PORTS = {"prefill": 8100, "decode": 8200}
REBALANCE_STEPS = 1000
LORA_SLOTS = 8
ROLE_FLAGS = {
    "admission": "decode",
    "clip_max_new_tokens": "decode",
    "reserved_decode_tokens": "decode",
    "yield_to_prefill_ms": "decode",
    "yield_always": "decode",
    "draft_tokens": "decode",
    "transfer_timeout": "decode",
    "transfer_bands": "prefill",
}
"""The settings that matter to one role only."""
HOST_FLAGS = {
    *("model", "revision", "draft_model", "gpu", "memory_fraction", "ib_device", "node_rank"),
    *("host", "port", "message_port", "advertise_host", "dist_init_addr", "secret_file"),
    *("insecure", "profile_dir", "log_level", "log_format", "otlp_endpoint"),
}
"""The settings that may differ between a worker's hosts. The model's files are compared instead."""

SecretFile = Annotated[
    Path | None,
    Option(exists=True, dir_okay=False, help="The cluster secret. Default: $BATON_SECRET."),
]


class DeviceDefaults(NamedTuple):
    """For the flags whose default depends on the device."""

    page_size: int
    chunk_tokens: int
    itl_target_ms: float
    host_cache_gb: float
    """For each rank of a worker with a KV store."""


GPU_DEFAULTS = DeviceDefaults(page_size=64, chunk_tokens=8192, itl_target_ms=40, host_cache_gb=8)
CPU_DEFAULTS = DeviceDefaults(page_size=16, chunk_tokens=512, itl_target_ms=400, host_cache_gb=1)


@dataclass(frozen=True)
class WorkerSettings:
    model: Annotated[str, Option(help="A Hugging Face model name, or a folder.")]
    revision: Annotated[str | None, Option(help="The model's branch, tag or commit.")] = None
    served_model_name: Annotated[
        list[str] | None,
        Option(help="The names that clients may use. Answers have the first. Default: --model."),
    ] = None
    load_format: Annotated[
        Literal["auto", "dummy"], Option(help="dummy: seeded random weights, for benchmarks.")
    ] = "auto"
    hf_overrides: Annotated[
        str | None, Option(help="A JSON object whose entries replace those of config.json.")
    ] = None
    is_embedding: Annotated[
        bool,
        Option(
            "--is-embedding",
            help="Embed or score with a checkpoint that would otherwise generate.",
        ),
    ] = False
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Option(help="auto: a GPU if there is one.")
    ] = "auto"
    gpu: Annotated[int, Option(min=0, help="Which of the visible GPUs to use.")] = 0
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        Option(help="auto: float32 on the CPU, on a GPU a 16-bit type that suits the model."),
    ] = "auto"
    kv_dtype: Annotated[
        Literal["auto", "fp8"], Option(help="fp8 halves the KV cache. auto: same as --dtype.")
    ] = "auto"
    quantization: Annotated[
        Literal["auto", "fp8", "int4"],
        Option(help="fp8 and int4 round 16-bit weights on loading. auto: as stored."),
    ] = "auto"
    tp_size: Annotated[
        int, Option(min=1, max=MAX_RANKS, help="Ranks that divide the model, each on its own GPU.")
    ] = 1

    language_model_only: Annotated[
        bool, Option("--language-model-only", help="Leave the vision tower out, and serve text.")
    ] = False
    encoder_cache_gb: Annotated[
        float, Option(min=0, help="Host memory for the features of recent pictures and videos.")
    ] = 1.0

    kv_tokens: Annotated[
        int | None, Option(min=1, help="The KV pool's size. Default: what memory allows.")
    ] = None
    memory_fraction: Annotated[
        float, Option(min=0.01, max=1, help="The share of the device's memory this worker may use.")
    ] = 1.0
    page_size: Annotated[
        int | None, Option(min=1, help="Tokens a page. Default: 64 on a GPU, 16 on the CPU.")
    ] = None
    prefix_cache: Annotated[
        bool, Option(help="Keep finished requests' pages, for prompts that begin the same way.")
    ] = True
    host_cache_gb: Annotated[
        float, Option(min=0, help="Host memory for cached pages that the pool has no room for.")
    ] = 0.0
    kv_store: Annotated[
        str | None, Option(help="host:port of a `baton kv-store`, to share cached pages through.")
    ] = None
    kv_store_load: Annotated[
        Literal["faster", "always"],
        Option(help="Load the store's pages when that is faster than computing them, or always."),
    ] = "faster"
    max_model_len: Annotated[
        int | None, Option(min=2, help="Most tokens of prompt plus output. Default: the model's.")
    ] = None
    max_running_requests: Annotated[int, Option(min=1, help="Most requests in one step.")] = 256
    chunk_tokens: Annotated[
        int | None,
        Option(min=1, help="Most prompt tokens a step. Default: 8192 on a GPU, 512 on the CPU."),
    ] = None
    itl_target_ms: Annotated[
        float | None,
        Option(
            min=0,
            help="While streams run, cut prompts so that a step takes at most this long. "
            "0: never. Default: 40 on a GPU, 400 on the CPU.",
        ),
    ] = None
    admission: Annotated[
        Literal["clipped", "learned"],
        Option(help="Decode: expect outputs as long as the clip, or as long as recent ones."),
    ] = "clipped"
    clip_max_new_tokens: Annotated[
        int, Option(min=1, help="Decode: the most output that admission expects of a request.")
    ] = 4096
    reserved_decode_tokens: Annotated[
        int, Option(min=0, help="Decode: the KV tokens kept free for each request to grow.")
    ] = 512
    yield_to_prefill_ms: Annotated[
        float,
        Option(
            min=0,
            help="Decode, on a GPU shared with prefill: while a burst of prompts that found this "
            "worker idle is computed there, wait up to this long between steps.",
        ),
    ] = 0.0
    logits_processor: Annotated[
        list[str] | None,
        Option(help="name=module:factory, which requests may then choose by name. Repeats."),
    ] = None

    transport: Annotated[
        Literal["auto", "rdma", "ipc", "tcp"],
        Option(help="How KV pages move. auto: rdma where a NIC's port is up, else tcp."),
    ] = "auto"
    ib_device: Annotated[
        str | None, Option(help="RDMA devices, comma-separated. Default: the GPU's nearest.")
    ] = None
    transfer_bands: Annotated[
        int | None,
        Option(
            min=1,
            help="Prefill: offer a prompt's last chunk in this many groups of layers. "
            "Default: 1 over ipc, else 4.",
        ),
    ] = None

    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        int | None, Option(min=1, max=65535, help="HTTP port. Default: 8100 prefill, 8200 decode.")
    ] = None
    message_port: Annotated[
        int, Option(min=0, max=65535, help="The ZeroMQ port. Default: a free one.")
    ] = 0
    advertise_host: Annotated[
        str | None, Option(help="Where other workers reach this one. Default: from --host.")
    ] = None
    socket_dir: Annotated[
        Path | None,
        Option(hidden=True, help="For baton.Engine: no hand-offs, and Unix sockets here as ports."),
    ] = None
    secret_file: SecretFile = None
    insecure: Annotated[
        bool, Option("--insecure", help="Allow listening beyond loopback without a secret.")
    ] = False
    remote_trainer: Annotated[
        bool,
        Option(
            "--remote-trainer",
            help="Have the NCCL of one host's ranks listen on --host, so that a trainer on another "
            "machine can broadcast weights. Its ports ask for no key.",
        ),
    ] = False

    drain_timeout: Annotated[
        float, Option(min=0, help="Seconds to finish requests after SIGTERM.")
    ] = 25.0
    step_timeout: Annotated[
        float, Option(min=0.1, help="Seconds after which an unfinished step fails /health.")
    ] = 60.0
    transfer_timeout: Annotated[
        float, Option(min=0.1, help="Decode: seconds that a KV transfer may make no progress.")
    ] = 10.0
    profile_dir: Annotated[
        Path | None, Option(file_okay=False, help="Enables POST /profile, which writes here.")
    ] = None
    log_level: Annotated[LogLevel, Option(help="The least severe messages to log.")] = "info"
    log_format: Annotated[LogFormat, Option(help="json: one object a line.")] = "text"
    otlp_endpoint: Annotated[
        str | None, Option(help="Send traces to this OTLP/HTTP collector: http://host:4318.")
    ] = None

    ep_size: Annotated[
        int, Option(min=1, help="Divide the experts among this many groups of --tp-size ranks.")
    ] = 1
    pp_size: Annotated[
        int, Option(min=1, help="Pipeline stages that divide the layers, each of --tp-size ranks.")
    ] = 1
    dp_attention: Annotated[
        bool,
        Option(
            "--dp-attention",
            help="Each of --dp-size groups of ranks serves requests of its own, on --port plus "
            "its number. They share the experts.",
        ),
    ] = False
    dp_size: Annotated[
        int | None,
        Option(min=2, help="With --dp-attention: how many groups. Default: one for each rank."),
    ] = None
    redundant_experts: Annotated[
        int, Option(min=0, help="With --ep-size: room in each layer for copies of busy experts.")
    ] = 0
    rebalance_steps: Annotated[
        int | None,
        Option(
            min=1,
            help="With --ep-size: move experts every so many steps, to even out the ranks' load. "
            f"Default: {REBALANCE_STEPS} with --redundant-experts, else never.",
        ),
    ] = None
    fast_all_reduce: Annotated[
        bool,
        Option(help="Sum small tensors with sgl-kernel, where a trial at the start beats NCCL."),
    ] = True
    nnodes: Annotated[int, Option(min=1, help="Hosts that the worker's ranks span.")] = 1
    node_rank: Annotated[int, Option(min=0, help="Which of them this is. 0 takes requests.")] = 0
    dist_init_addr: Annotated[
        str | None, Option(help="With --nnodes: host:port at which the others meet host 0.")
    ] = None

    model_impl: Annotated[
        Literal["auto", "native", "transformers"],
        Option(help="Whose layers to run. auto: Baton's own if it has them, else transformers'."),
    ] = "auto"
    attention_backend: Annotated[
        Literal["auto", "flashinfer", "triton", "torch"],
        Option(help="auto: the fastest that suits the device and the model."),
    ] = "auto"
    weight_version: Annotated[
        str, Option(help="The name of these weights, until an update gives another.")
    ] = "0"
    enable_return_routed_experts: Annotated[
        bool,
        Option(
            "--enable-return-routed-experts",
            help="Note each token's experts in every step, so that requests may ask for them.",
        ),
    ] = False

    speculative: Annotated[
        Literal["off", "ngram", "eagle", "mtp"],
        Option(help="Speculative decoding: by prompt lookup, an EAGLE-3 head or the MTP layer."),
    ] = "off"
    draft_model: Annotated[
        str | None, Option(help="For eagle: the head's Hugging Face name, or its folder.")
    ] = None
    draft_tokens: Annotated[
        int | None,
        Option(min=1, max=15, help="Most draft tokens. Default: 7 ngram, 3 eagle, 1 mtp."),
    ] = None

    lora: Annotated[
        list[str] | None,
        Option(help="NAME=PATH of a PEFT adapter, which requests choose as their model. Repeats."),
    ] = None
    enable_lora: Annotated[
        bool, Option("--enable-lora", help="Take adapters at run time, even without a --lora.")
    ] = False
    max_loras: Annotated[
        int | None,
        Option(min=1, help=f"Most different adapters in one step. Default: {LORA_SLOTS}."),
    ] = None
    max_lora_rank: Annotated[
        int | None,
        Option(min=1, help="An adapter's highest rank. Default: that of --lora, and at least 16."),
    ] = None
    lora_target_modules: Annotated[
        list[str] | None,
        Option(help="Let adapters change only this layer, such as q_proj. Repeats. Default: all."),
    ] = None

    ranks_share_gpu: Annotated[
        bool,
        Option(
            "--ranks-share-gpu",
            help="Put all of a host's ranks on --gpu, over gloo and without graphs. It is slow, "
            "and for trying --tp-size on one card.",
        ),
    ] = False
    yield_always: Annotated[
        bool,
        Option(
            "--yield-always",
            help="Decode: apply --yield-to-prefill-ms to every prompt. It gives more tokens a "
            "second, and pauses running streams.",
        ),
    ] = False

    @property
    def layout(self) -> Layout:
        """As the first rank sees it."""
        return Layout(
            self.tp_size,
            self.ep_size,
            dp_size=(self.dp_size or self.tp_size) if self.dp_attention else 1,
            pp_size=self.pp_size,
            redundant_experts=self.redundant_experts,
            rebalance_steps=self.rebalance_steps or (self.redundant_experts and REBALANCE_STEPS),
        )

    @property
    def served_names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.served_model_name or ()))) or [self.model]

    @property
    def lora_slots(self) -> int:
        return (self.max_loras or LORA_SLOTS) if self.lora or self.enable_lora else 0

    @property
    def local_ranks(self) -> int:
        return self.layout.ranks // self.nnodes

    def host_cache_on(self, gpu: bool) -> float:
        """In GB, for this host's ranks. Pages pass through it to and from a KV store."""
        if self.host_cache_gb or not self.kv_store:
            return self.host_cache_gb
        return (GPU_DEFAULTS if gpu else CPU_DEFAULTS).host_cache_gb * self.local_ranks


def check_gpu_page_size(size: int) -> None:
    if size < 16 or size.bit_count() != 1:
        raise ValueError(f"on a GPU, --page-size must be a power of two from 16 up, not {size}")


def check_ranks(settings: WorkerSettings) -> None:
    """Refuse flags that do not go together."""
    size, hosts = settings.tp_size, settings.nnodes
    for flag, value in ("--ep-size", settings.ep_size), ("--dp-size", settings.dp_size):
        if value and size % value:
            raise ValueError(f"--tp-size {size} must be a multiple of {flag} {value}")
    ranks, stages = settings.layout.ranks, settings.pp_size
    named = f"--tp-size {size}" + (f" times --pp-size {stages}" if stages > 1 else "")
    if ranks % hosts:
        raise ValueError(f"{named} must be a multiple of --nnodes {hosts}")
    if ranks > MAX_RANKS:
        raise ValueError(f"{named} exceeds the {MAX_RANKS} ranks that a worker can have")
    if settings.node_rank >= hosts:
        raise ValueError(f"--node-rank {settings.node_rank} must be below --nnodes {hosts}")
    if (hosts > 1) != bool(settings.dist_init_addr):
        raise ValueError("--nnodes above 1 and --dist-init-addr go together: give both or neither")
    if settings.dist_init_addr:
        Address.parse(settings.dist_init_addr)
    if (size == 1 and settings.dp_attention) or (ranks == 1 and settings.ranks_share_gpu):
        flag = "--dp-attention" if settings.dp_attention else "--ranks-share-gpu"
        raise ValueError(f"{flag} needs a --tp-size above 1")
    if settings.ranks_share_gpu and settings.device == "cpu":
        raise ValueError("--ranks-share-gpu is for GPUs: leave it out on the CPU")
    if stages > 1 and (settings.dp_attention or settings.speculative == "eagle"):
        flag = "--dp-attention" if settings.dp_attention else "--speculative eagle"
        raise ValueError(f"{flag} does not work with --pp-size: leave one out")
    _check_experts(settings)
    _check_lora(settings)
    if settings.dp_attention:
        _check_dp_ports(settings)


def _check_experts(settings: WorkerSettings) -> None:
    groups, redundant = settings.ep_size, settings.redundant_experts
    if settings.dp_size and not settings.dp_attention:
        raise ValueError("--dp-size needs --dp-attention. For whole replicas, start more workers")
    if groups == 1 and settings.layout.rebalance_steps:
        flag = "--redundant-experts" if redundant else "--rebalance-steps"
        raise ValueError(f"{flag} needs an --ep-size above 1")
    if redundant % groups:
        raise ValueError(
            f"--redundant-experts {redundant} must be a multiple of --ep-size {groups}"
        )


def _check_lora(settings: WorkerSettings) -> None:
    if settings.lora_slots and settings.dp_attention:
        raise ValueError("LoRA adapters do not work with --dp-attention: leave one out")
    for name in "max_loras", "max_lora_rank", "lora_target_modules":
        if getattr(settings, name) and not settings.lora_slots:
            raise ValueError(f"--{name.replace('_', '-')} needs --lora or --enable-lora")


def _check_dp_ports(settings: WorkerSettings) -> None:
    size, port, message_port = settings.layout.dp_size, settings.port, settings.message_port
    overlap = port and message_port and abs(port - message_port) < size
    if overlap or max(port or 0, message_port) + size > 65536:
        raise ValueError(
            f"with --dp-attention, --port and --message-port each begin a range of {size} ports: "
            "keep the two apart, and below 65536"
        )

"""What a worker tells about itself over HTTP."""

import hashlib
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated, Literal

import msgspec

from common.wire.footprint import Footprint
from common.wire.messages import MAX_RANKS, Id, State

Role = Literal["prefill", "decode"]


def own_version() -> str:
    try:
        return version("baton-serve")
    except PackageNotFoundError:
        return "uninstalled"


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


class Compatibility(msgspec.Struct, frozen=True):
    """Two workers may exchange KV pages only if all of this is equal."""

    protocol: int
    transport: str
    checkpoint: str
    """A fingerprint of the model's configuration and weights."""
    weight_version: str
    dtype: str
    kv_dtype: str
    quantization: str
    page_size: int
    page_bytes: int
    draft: str = ""
    """A fingerprint of the EAGLE head, if there is one. It writes a layer of each page."""
    hf_overrides: str = ""

    def differences(self, other: "Compatibility") -> list[str]:
        """Each setting that differs, in words: `page_size is 16 and 64`."""
        mine, theirs = msgspec.structs.asdict(self), msgspec.structs.asdict(other)
        return [f"{k} is {mine[k]} and {theirs[k]}" for k in mine if mine[k] != theirs[k]]

    def digest(self) -> str:
        return short_digest(msgspec.json.encode(self))


class LastUpdate(msgspec.Struct, frozen=True):
    """The weights that a model's workers should have. New routers learn it from the workers."""

    serial: Id
    """A later update has a higher one."""
    checkpoint: str
    weight_version: str
    source: str = ""
    """The `model_path` at which these weights were found, unless they were sent."""
    extent: str = ""
    """See `Staged.extent`."""
    replaces: tuple[str, ...] = ()
    """The checkpoints and `WorkerInfo.origins` that the fleet had before it, oldest first."""


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The JSON body of a worker's `GET /info`."""

    role: Role
    instance: Id
    """Random, and new after a restart, a role switch or a weight update."""
    state: State
    advertise_host: str
    """Where other workers reach this one."""
    message_port: int
    served_model_name: str
    aliases: tuple[str, ...] = ()
    """Further names that clients may use for the same model."""
    vocab_size: int
    max_model_len: int
    kv_tokens_total: int
    max_sequence_tokens: int | None = None
    """The longest sequence that its pool can compute. None stands for `kv_tokens_total`."""
    footprint: Footprint | None = None
    max_running_requests: int
    compatibility: Compatibility
    logits_processors: tuple[str, ...] = ()
    has_secret: bool
    prefix_cache: bool = False
    text_digest: str
    """A digest of its `ModelFiles`. If two checkpoints share it, they tokenize a request alike."""
    started_as: Role | None = None
    """Its first role, if it has been switched to the other."""
    mooncake_port: int
    """Where Mooncake takes handshakes, for `baton doctor`. Workers learn it in each hand-off."""
    last_update: LastUpdate | None = None
    """The last update that it knows of. If its own weights differ, it has missed that update."""
    origins: tuple[str, ...] = ()
    """The checkpoint that it started with, and a digest of the flags that chose it. By these a
    router tells a restarted worker from a rollout of another model. The checkpoint alone would not
    do, since a trainer may have overwritten --model."""
    device: str = ""
    """Names its GPU, or its host and cores. Workers that share a device have the same name."""
    ranks: int = 1
    """Its --tp-size times its --pp-size."""
    siblings: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_RANKS)] = ()
    """On the first rank of data-parallel attention: the others' advertised HTTP addresses."""
    dp_rank: int = 0
    """Which of those engines it is. All take weight updates together, through the first."""
    pooling: bool = False
    """Whether its model embeds or scores. Such a fleet needs no decode worker."""

    @property
    def longest_sequence(self) -> int:
        return self.max_sequence_tokens or self.kv_tokens_total

    @property
    def answers(self) -> bool:
        """Whether it can end a request without a worker of the other role."""
        return self.role == "decode" or self.pooling

    @property
    def listed_as(self) -> Role:
        return self.started_as or self.role


class _ProtocolOnly(msgspec.Struct):
    protocol: int


class _InfoOfAnyProtocol(msgspec.Struct):
    compatibility: _ProtocolOnly


def protocol_of(info: bytes) -> int:
    """From a worker's `GET /info`. Every release has this field, however the rest has changed."""
    return msgspec.json.decode(info, type=_InfoOfAnyProtocol).compatibility.protocol


ModelFiles = dict[str, bytes]
"""The MessagePack body of a worker's `GET /model`: by file name, the model's configuration,
generation defaults, tokenizer and chat template."""


def generation_config(files: ModelFiles) -> bytes:
    """The JSON that holds the model's sampling defaults."""
    return files.get("generation_config.json") or files.get("config.json") or b"{}"

"""What the router tells clients about the models that it serves."""

import time
from typing import NamedTuple

from msgspec import Struct

from common.wire.info import WorkerInfo, own_version
from router.core.fleet import Fleet, ModelLimits
from router.errors import ApiError, Unavailable


class ModelCard(Struct, omit_defaults=True):
    id: str
    object: str
    created: int
    owned_by: str
    max_model_len: int
    parent: str | None = None
    """For a LoRA adapter, its model."""


class ModelList(Struct):
    object: str
    data: list[ModelCard]


class ModelInfo(Struct):
    """SGLang's description of a model."""

    model_path: str
    tokenizer_path: str
    is_generation: bool
    has_image_understanding: bool
    has_audio_understanding: bool
    weight_version: str


class ServerInfo(Struct):
    """Those of SGLang's settings that Baton has too."""

    model_path: str
    tokenizer_path: str
    served_model_name: str
    dtype: str
    kv_cache_dtype: str
    page_size: int
    context_length: int
    max_req_input_len: int
    max_total_num_tokens: int
    max_running_requests: int
    version: str


class _Entry(NamedTuple):
    limits: ModelLimits
    decoders: list[WorkerInfo]


class Catalog:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._created = int(time.time())
        self._version = own_version()
        self._entries: dict[str, _Entry] = {}

    def refresh(self) -> None:
        """While no worker serves, the last models stay listed: requests for them still wait."""
        if not self._fleet.not_ready() or self._fleet.paused_model(None):
            fleet = self._fleet.snapshot.with_paused
            self._entries = {
                key.name: _Entry(fleet.limits(key), [w.info for w in fleet.answering(key)])
                for key in sorted({worker.model for worker in fleet.answering()})
            }
            for entry in list(self._entries.values()):
                for alias in (alias for info in entry.decoders for alias in info.aliases):
                    self._entries.setdefault(alias, entry)

    def models(self) -> ModelList:
        known = self._known()
        cards = [self._card(*item) for item in known.items()]
        for model, entry in known.items():
            cards += [self._card(name, entry, model) for name in self._fleet.adapters.served(model)]
        return ModelList("list", cards)

    def model(self, name: str) -> ModelCard:
        if card := next((card for card in self.models().data if card.id == name), None):
            return card
        message = f"the model {name[:200]!r} is not served here"
        raise ApiError(404, message, "model", "model_not_found")

    def model_info(self) -> ModelInfo:
        name, (_, decoders) = next(iter(self._known().items()))
        generates, version = not decoders[0].pooling, decoders[0].compatibility.weight_version
        return ModelInfo(name, name, generates, False, False, version)

    def server_info(self) -> ServerInfo:
        name, (limits, decoders) = next(iter(self._known().items()))
        layout = decoders[0].compatibility
        return ServerInfo(
            model_path=name,
            tokenizer_path=name,
            served_model_name=name,
            dtype=layout.dtype,
            kv_cache_dtype=layout.kv_dtype,
            page_size=layout.page_size,
            context_length=limits.max_model_len,
            max_req_input_len=min(limits.max_model_len, limits.pool_tokens) - 1,
            max_total_num_tokens=sum(info.kv_tokens_total for info in decoders),
            max_running_requests=sum(info.max_running_requests for info in decoders),
            version=self._version,
        )

    def _known(self) -> dict[str, _Entry]:
        self.refresh()
        if not self._entries:
            raise Unavailable(self._fleet.not_ready() or "")
        return self._entries

    def _card(self, name: str, entry: _Entry, parent: str | None = None) -> ModelCard:
        return ModelCard(name, "model", self._created, "baton", entry.limits.max_model_len, parent)

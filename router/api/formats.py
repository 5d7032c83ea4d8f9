"""The JSON in which each route answers."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from common.wire.messages import Logprobs
from router.text.detokenizer import Pieces

LOWEST_LOGPROB = -9999.0
"""JSON has neither infinity nor NaN. As the first argument of `max`, this replaces both."""

Json = dict[str, Any]


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs
    offset: int
    """Where the token starts in the choice's text."""


class Format(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    continues_prompt: ClassVar[bool]
    """Whether the text is read as the prompt's continuation, and not as a text of its own."""

    def __init__(self, model: str, pieces: Pieces) -> None:
        self.pieces = pieces
        self._id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._model = model

    def envelope(self, choices: list[Json], streamed: bool) -> Json:
        return {
            "id": self._id,
            "object": self.chunk_object if streamed else self.whole_object,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    @abstractmethod
    def whole(self, text: str) -> Json:
        """The fields of a choice that carry its text."""

    @abstractmethod
    def delta(self, text: str, first: bool) -> Json:
        """The same, in a stream."""

    @abstractmethod
    def logprobs(self, scored: list[Scored]) -> Json: ...

    def _name(self, token: int) -> str:
        raw = self.pieces.raw(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    continues_prompt = False

    def whole(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def delta(self, text: str, first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}

    def logprobs(self, scored: list[Scored]) -> Json:
        content = [
            self._entry(token, logprobs.chosen)
            | {"top_logprobs": [self._entry(*pair) for pair in _top(logprobs)]}
            for token, logprobs, _ in scored
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._name(token),
            "logprob": max(LOWEST_LOGPROB, logprob),
            "bytes": list(self.pieces.raw(token)),
        }


class CompletionFormat(Format):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    continues_prompt = True

    def whole(self, text: str) -> Json:
        return {"text": text}

    def delta(self, text: str, first: bool) -> Json:
        return {"text": text}

    def logprobs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [self._name(entry.token) for entry in scored],
            "token_logprobs": [max(LOWEST_LOGPROB, entry.logprobs.chosen) for entry in scored],
            "top_logprobs": [self._alternatives(entry.logprobs) for entry in scored],
            "text_offset": [entry.offset for entry in scored],
        }

    def _alternatives(self, logprobs: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, value in _top(logprobs):
            named.setdefault(self._name(token), max(LOWEST_LOGPROB, value))
        return named


def _top(logprobs: Logprobs) -> list[tuple[int, float]]:
    return list(zip(logprobs.top_tokens, logprobs.top_values, strict=False))

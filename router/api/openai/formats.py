"""The JSON in which each route answers."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import msgspec

from common.wire.messages import Logprobs
from router.api.answers import Scored
from router.api.prompts import Prompt
from router.text.detokenizer import Detokenizer, Pieces
from router.text.tool_parsers.events import Arguments, CallBegun, Content, Event

LOWEST_LOGPROB = -9999.0
"""JSON has neither infinity nor NaN. As the first argument of `max`, this replaces both."""

Json = dict[str, Any]


class Format(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, pieces: Pieces) -> None:
        self.pieces = pieces
        self._id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._model = model
        self._names: dict[int, str] = {}

    def envelope(self, choices: list[Any], streamed: bool, metadata: Json | None = None) -> Json:
        return {
            "id": self._id,
            "object": self.chunk_object if streamed else self.whole_object,
            "created": self._created,
            "model": self._model,
            "metadata": metadata,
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

    def name(self, token: int) -> str:
        if token not in self._names:
            self._names[token] = _printable(self.pieces.raw(token))
        return self._names[token]


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def delta(self, text: str, first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}

    def logprobs(self, scored: list[Scored]) -> Json:
        return {"content": [self.encoded(entry) for entry in scored]}

    def encoded(self, scored: Scored) -> msgspec.Raw:
        """As dictionaries, a long answer's logprobs would take several times the memory."""
        alternatives = [self._entry(*pair) for pair in _top(scored.logprobs)]
        entry = self._entry(scored.token, scored.logprobs.chosen) | {"top_logprobs": alternatives}
        return msgspec.Raw(msgspec.json.encode(entry))

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self.name(token),
            "logprob": max(LOWEST_LOGPROB, logprob),
            "bytes": list(self.pieces.raw(token)),
        }


class CompletionFormat(Format):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def whole(self, text: str) -> Json:
        return {"text": text}

    def delta(self, text: str, first: bool) -> Json:
        return {"text": text}

    def logprobs(self, scored: list[Scored]) -> Json:
        tokens, offsets = [entry.token for entry in scored], [entry.offset for entry in scored]
        return self.columns(tokens, [entry.logprobs for entry in scored], offsets)

    def columns(self, tokens: list[int], scores: list[Logprobs | None], offsets: list[int]) -> Json:
        """The first token of a prompt has None for a score."""
        return {
            "tokens": [self.name(token) for token in tokens],
            "token_logprobs": [score and max(LOWEST_LOGPROB, score.chosen) for score in scores],
            "top_logprobs": [score and self._alternatives(score) for score in scores],
            "text_offset": offsets,
        }

    def _alternatives(self, logprobs: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, value in _top(logprobs):
            named.setdefault(self.name(token), max(LOWEST_LOGPROB, value))
        return named


class Echo(NamedTuple):
    text: str
    logprobs: Json | None

    @classmethod
    def of(cls, prompt: Prompt, format: CompletionFormat) -> "Echo":
        """Takes time in proportion to the prompt, so it runs on a thread."""
        if prompt.text is not None and prompt.scores is None:
            return cls(prompt.text, None)
        pieces = format.pieces
        if prompt.text is None and prompt.request.skip_special_tokens is False:
            pieces = pieces.showing(pieces.special_texts)
        detokenizer = Detokenizer(pieces, continues_prompt=False)
        texts, offsets, at = [], [], 0
        for token in prompt.tokens:
            text = detokenizer.push(token)
            if prompt.text and not pieces[token]:
                # A special token takes room if the client wrote it, not if the tokenizer added it.
                name = format.name(token)
                text = name if prompt.text.startswith(name, at) else ""
            texts.append(text)
            offsets.append(at)
            at += len(text)
        whole = "".join(texts) if prompt.text is None else prompt.text
        if prompt.scores is None:
            return cls(whole, None)
        offsets = [min(offset, len(whole)) for offset in offsets]
        return cls(whole, format.columns(prompt.tokens, [None, *prompt.scores], offsets))

    def before(self, logprobs: Json) -> Json:
        """The prompt's logprobs, followed by these of the output."""
        own = self.logprobs or {}
        logprobs["text_offset"] = [len(self.text) + at for at in logprobs["text_offset"]]
        return {name: own[name] + column for name, column in logprobs.items()}


def parsed_message(events: list[Event]) -> Json:
    """In place of `ChatFormat.whole`, for a text that has been parsed."""
    message: Json = {"role": "assistant", "content": ""} | _gather(events)
    if calls := message.get("tool_calls"):
        for call in calls:
            del call["index"]
        message["content"] = message["content"] or None
    return {"message": message}


def parsed_delta(events: list[Event], first: bool) -> Json:
    """In place of `ChatFormat.delta`."""
    return {"delta": {"role": "assistant", **_gather(events)} if first else _gather(events)}


def _gather(events: list[Event]) -> Json:
    texts: dict[str, list[str]] = {}
    calls: dict[int, Json] = {}
    arguments: dict[int, list[str]] = {}
    for event in events:
        if isinstance(event, CallBegun):
            function = {"name": event.name, "arguments": ""}
            calls[event.index] = {"id": event.id, "type": "function", "function": function}
        elif isinstance(event, Arguments):
            arguments.setdefault(event.index, []).append(event.text)
        else:
            name = "content" if isinstance(event, Content) else "reasoning_content"
            texts.setdefault(name, []).append(event.text)
    for index, parts in arguments.items():
        calls.setdefault(index, {"function": {}})["function"]["arguments"] = "".join(parts)
    fields: Json = {name: "".join(parts) for name, parts in texts.items()}
    if calls:
        fields["tool_calls"] = [{"index": index, **calls[index]} for index in sorted(calls)]
    return fields


def _printable(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _top(logprobs: Logprobs) -> list[tuple[int, float]]:
    return list(zip(logprobs.top_tokens, logprobs.top_values, strict=False))

"""Builds the JSON of chat and completion answers from text, parsed events and logprobs."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from common.wire.messages import Logprobs
from router.api.answers import ChatFinishReason, Scored, encoded
from router.api.openai import replies
from router.api.prompts import Prompt
from router.text.detokenizer import Detokenizer, Pieces
from router.text.tool_parsers.events import Arguments, CallBegun, Content, Event

LOWEST_LOGPROB = -9999.0
"""JSON has neither infinity nor NaN. As the first argument of `max`, this replaces both."""


@dataclass(slots=True)
class Portion:
    """A choice's whole output, or as much of it as one event of a stream has."""

    index: int
    events: Sequence[Event]
    scored: list[Scored] | None = None
    """None if the request wants no logprobs."""
    finish: ChatFinishReason | None = None


class Format(ABC):
    id_prefix: ClassVar[str]
    whole_type: ClassVar[tuple[type[replies.Envelope], str]]
    chunk_type: ClassVar[tuple[type[replies.Envelope], str]]
    """Each with its value for `object`."""

    def __init__(self, model: str, pieces: Pieces) -> None:
        self.pieces = pieces
        self._id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._model = model
        self._names: dict[int, str] = {}

    def envelope(
        self,
        choices: list[replies.AnyChoice],
        usage: replies.Usage | None,
        weight_version: str,
        streamed: bool,
    ) -> replies.Envelope:
        shape, kind = self.chunk_type if streamed else self.whole_type
        metadata = replies.Metadata(weight_version)
        return shape(self._id, kind, self._created, self._model, metadata, choices, usage)

    @abstractmethod
    def whole(self, portion: Portion) -> replies.AnyChoice: ...

    @abstractmethod
    def delta(self, portion: Portion, first: bool) -> replies.AnyChoice: ...

    def name(self, token: int) -> str:
        if token not in self._names:
            self._names[token] = _printable(self.pieces.raw(token))
        return self._names[token]


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_type = replies.ChatCompletion, "chat.completion"
    chunk_type = replies.ChatEnvelope, "chat.completion.chunk"

    def whole(self, portion: Portion) -> replies.ChatChoice:
        assert portion.finish
        said = _gather(portion.events)
        message = replies.AssistantMessage("assistant", said.content or "", said.reasoning_content)
        if said.tool_calls:
            message.content = said.content or None
            message.tool_calls = list(map(_whole_call, said.tool_calls))
        return replies.ChatChoice(portion.index, message, self._logprobs(portion), portion.finish)

    def delta(self, portion: Portion, first: bool) -> replies.ChatChunkChoice:
        delta = _gather(portion.events)
        delta.role = "assistant" if first else None
        return replies.ChatChunkChoice(
            portion.index, delta, self._logprobs(portion), portion.finish
        )

    def token_logprob(self, scored: Scored) -> replies.TokenLogprob:
        top = [replies.Alternative(*self._fields(*pair)) for pair in _top(scored.logprobs)]
        return encoded(
            replies.TokenLogprob(*self._fields(scored.token, scored.logprobs.chosen), top)
        )

    def _logprobs(self, portion: Portion) -> replies.ChatLogprobs | None:
        if portion.scored is None:
            return None
        return replies.ChatLogprobs(list(map(self.token_logprob, portion.scored)))

    def _fields(self, token: int, logprob: float) -> tuple[str, float, list[int]]:
        return self.name(token), max(LOWEST_LOGPROB, logprob), list(self.pieces.raw(token))


class CompletionFormat(Format):
    id_prefix = "cmpl"
    whole_type = replies.Completion, "text_completion"
    chunk_type = replies.Envelope, "text_completion"

    def whole(self, portion: Portion) -> replies.CompletionChoice:
        assert portion.finish != "tool_calls"
        text = "".join([event.text for event in portion.events if isinstance(event, Content)])
        choice = replies.CompletionChoice(portion.index, text, None, portion.finish)
        if (scored := portion.scored) is not None:
            tokens, offsets = [each.token for each in scored], [each.offset for each in scored]
            choice.logprobs = self.columns(tokens, [each.logprobs for each in scored], offsets)
        return choice

    def delta(self, portion: Portion, first: bool) -> replies.CompletionChoice:
        return self.whole(portion)

    def columns(
        self, tokens: list[int], scores: list[Logprobs | None], offsets: list[int]
    ) -> replies.CompletionLogprobs:
        """The first token of a prompt has None for a score."""
        return replies.CompletionLogprobs(
            [self.name(token) for token in tokens],
            [max(LOWEST_LOGPROB, score.chosen) if score else None for score in scores],
            [self._alternatives(score) if score else None for score in scores],
            offsets,
        )

    def _alternatives(self, logprobs: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, value in _top(logprobs):
            named.setdefault(self.name(token), max(LOWEST_LOGPROB, value))
        return named


class Echo(NamedTuple):
    """A prompt as the beginning of its own answer."""

    text: str
    logprobs: replies.CompletionLogprobs | None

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
                # The text has a special token only if the client wrote it, not the tokenizer.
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

    def put_before(self, choice: replies.CompletionChoice) -> None:
        choice.text = self.text + choice.text
        if (own := self.logprobs) and (output := choice.logprobs):
            output.tokens[:0] = own.tokens
            output.token_logprobs[:0] = own.token_logprobs
            output.top_logprobs[:0] = own.top_logprobs
            output.text_offset = own.text_offset + [
                len(self.text) + at for at in output.text_offset
            ]


def _gather(events: Sequence[Event]) -> replies.MessageDelta:
    content, reasoning = [], []
    begun: dict[int, CallBegun] = {}
    arguments: defaultdict[int, list[str]] = defaultdict(list)
    for event in events:
        if isinstance(event, Content):
            content.append(event.text)
        elif isinstance(event, CallBegun):
            begun[event.index] = event
        elif isinstance(event, Arguments):
            arguments[event.index].append(event.text)
        else:
            reasoning.append(event.text)
    calls = []
    for index in sorted({*begun, *arguments}):
        call = replies.ToolCallDelta(index, replies.FunctionDelta(None, "".join(arguments[index])))
        if start := begun.get(index):
            call.id, call.type, call.function.name = start.id, "function", start.name
        calls.append(call)
    return replies.MessageDelta(
        content="".join(content) if content else None,
        reasoning_content="".join(reasoning) if reasoning else None,
        tool_calls=calls or None,
    )


def _whole_call(call: replies.ToolCallDelta) -> replies.MadeToolCall:
    function = replies.MadeFunctionCall(call.function.name or "", call.function.arguments or "")
    return replies.MadeToolCall(call.id or "", "function", function)


def _printable(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _top(logprobs: Logprobs) -> list[tuple[int, float]]:
    return list(zip(logprobs.top_tokens, logprobs.top_values, strict=False))

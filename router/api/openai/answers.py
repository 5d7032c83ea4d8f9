"""The answers of the chat and completion routes, whole or as server-sent events."""

import asyncio
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from common.wire.messages import FinishReason
from router.api.answers import (
    Answer,
    Choice,
    Scored,
    SizeLimit,
    begin_stream,
    end_stream,
    event,
    json_response,
)
from router.api.generation import Call, Reader
from router.api.http.connection import Connection
from router.api.openai.formats import (
    ChatFormat,
    CompletionFormat,
    Echo,
    Format,
    Json,
    parsed_delta,
    parsed_message,
)
from router.api.prompts import Prompt, ServedModel
from router.api.request.schema import AnyRequest, ChatRequest, StreamOptions
from router.api.request.unsupported import Unsupported
from router.text.tool_parsers.events import Content, Event, Reasoning

INLINE_LOGPROBS = 64

_encode = msgspec.json.encode
_Piece = tuple[Choice, str, int | None, Scored | None, FinishReason | None]


def openai_reader(shape: type[AnyRequest]) -> Reader:
    unsupported: Unsupported[AnyRequest] = Unsupported(shape)

    def read(body: bytes) -> Call:
        request = unsupported.read(body)
        streamed = EchoingStream if request.echoes else StreamedAnswer
        return Call([request], streamed if request.stream else WholeAnswer)

    return read


class _OpenAiAnswer(Answer):
    def __init__(self, model: ServedModel, prompts: list[Prompt], client: Connection) -> None:
        super().__init__(model, prompts, client)
        self._request = request = prompts[0].request
        format = ChatFormat if isinstance(request, ChatRequest) else CompletionFormat
        self._format: Format = format(model.key.name, model.text.pieces)
        self._parsed = self.choices[0].parser is not None
        self._with_ids = bool(request.return_token_ids)
        self._with_logprobs = request.alternatives() is not None
        self._is_chat = isinstance(request, ChatRequest)
        self._owed_prompt_ids = set(range(1 if self._is_chat else len(self.choices)))
        """With `return_token_ids`, a chat has its prompt's ids once, and a completion in each
        choice."""

    def _entry(
        self, choice: Choice, text: Json, ids: list[int], logprobs: Json | None, finish: str | None
    ) -> Json:
        entry = {"index": choice.index, **text, "logprobs": logprobs, "finish_reason": finish}
        if not self._with_ids:
            return entry
        return entry | {"token_ids": ids} | ({} if self._is_chat else self._prompt_ids(choice))

    def _envelope(self, choices: list[Any], streamed: bool) -> Json:
        envelope = self._format.envelope(choices, streamed, self.metadata)
        if self._with_ids and self._is_chat:
            envelope |= self._prompt_ids(self.choices[0])
        return envelope

    def _prompt_ids(self, choice: Choice) -> Json:
        if choice.index not in self._owed_prompt_ids:
            return {}
        self._owed_prompt_ids.remove(choice.index)
        return {"prompt_token_ids": choice.prompt.tokens}

    def _logprobs(self, scored: list[Scored]) -> Json | None:
        return self._format.logprobs(scored) if self._with_logprobs else None

    def _echo(self, prompt: Prompt) -> Echo:
        assert isinstance(self._format, CompletionFormat)
        return Echo.of(prompt, self._format)

    def _usage(self, tokens: int) -> Json:
        usage: Json = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": self.prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
        if self._parsed:
            thought = sum(choice.reasoning_tokens for choice in self.choices)
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return usage


class WholeAnswer(_OpenAiAnswer):
    def __init__(self, model: ServedModel, prompts: list[Prompt], client: Connection) -> None:
        super().__init__(model, prompts, client)
        self._texts: list[list[str]] = [[] for _ in self.choices]
        self._events: list[list[Event]] = [[] for _ in self.choices]
        self._scored: list[list[Scored]] = [[] for _ in self.choices]

    async def begin(self, send: Send) -> None:
        """Nothing: the status is not known yet."""

    def add(
        self,
        choice: Choice,
        text: str,
        token: int | None,
        scored: Scored | None,
        finish: FinishReason | None,
    ) -> bool:
        if choice.parser:
            self._events[choice.index] += choice.parse(text, token, finish)
        else:
            self._texts[choice.index].append(text)
        if scored:
            self._scored[choice.index].append(scored)
        return True

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error := self.ended.result():
            return await error.response()(scope, receive, send)
        # Laying out thousands of logprobs would hold up every stream.
        slow = self._request.echoes or sum(map(len, self._scored)) > INLINE_LOGPROBS
        body = await asyncio.to_thread(self._body) if slow else self._body()
        await json_response(body)(scope, receive, send)

    def _body(self) -> bytes:
        echoes = {p: self._echo(p) for p in self.prompts} if self._request.echoes else {}
        # Encoding keeps the GIL, so it is done a choice at a time.
        choices = [msgspec.Raw(_encode(self._whole(c, echoes.get(c.prompt)))) for c in self.choices]
        envelope = self._envelope(choices, streamed=False)
        return _encode(envelope | {"usage": self._usage(self.tokens)})

    def _whole(self, choice: Choice, echo: Echo | None) -> Json:
        text = "".join(self._texts[choice.index])
        logprobs = self._logprobs(self._scored[choice.index])
        if echo:
            text, logprobs = echo.text + text, logprobs and echo.before(logprobs)
        events = self._events[choice.index]
        fields = parsed_message(events) if choice.parser else self._format.whole(text)
        return self._entry(choice, fields, choice.token_ids, logprobs, choice.finish_reason)


class StreamedAnswer(_OpenAiAnswer):
    keeps_output = False

    def __init__(self, model: ServedModel, prompts: list[Prompt], client: Connection) -> None:
        super().__init__(model, prompts, client)
        self._write = client.write_chunk
        options = self._request.stream_options or StreamOptions()
        self._running_usage = bool(options.continuous_usage_stats)
        self._with_usage = bool(options.include_usage) or self._running_usage
        self._plain = not (self._with_ids or self._with_logprobs or self._running_usage)
        self._begun = [False] * len(self.choices)
        self._answered = [False] * len(self.choices)
        """For each parsed choice, whether it has had content or a call."""
        self._frames: list[tuple[bytes, bytes] | None] = [None] * len(self.choices)
        """For each choice, what surrounds the text in events that differ in nothing else."""
        self._sent_tokens = 0

    async def begin(self, send: Send) -> None:
        await begin_stream(send)

    def add(
        self,
        choice: Choice,
        text: str,
        token: int | None,
        scored: Scored | None,
        finish: FinishReason | None,
    ) -> bool:
        if (frame := self._frames[choice.index]) and not finish:
            return self._write(frame[0] + _encode(text) + frame[1])
        first, self._begun[choice.index] = not self._begun[choice.index], True
        # A first event may have all of the prompt's ids.
        write = self.client.write_large_chunk if first and self._with_ids else self._write
        if first and self._with_logprobs and self._is_chat:
            # OpenAI's client counts the logprobs of a later choice's first chunk twice.
            write(self._event(self._entry(choice, parsed_delta([], first), [], None, None)))
            first = False
        ids = [] if token is None else [token]
        self._sent_tokens += len(ids)
        logprobs = self._logprobs([scored] if scored else [])
        if choice.parser:
            delta = parsed_delta(self._parse(choice, text, token, finish), first)
        else:
            delta = self._format.delta(text, first)
        entry = self._entry(choice, delta, ids, logprobs, finish and choice.finish_reason)
        wanted = write(self._event(entry))
        if first and self._plain and not (finish or choice.parser):
            self._frames[choice.index] = self._frame(choice)
        return wanted

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = self._envelope([], streamed=True) | {"usage": self._usage(self.tokens)}
        await end_stream(send, self.ended.result(), event(last) if self._with_usage else b"")

    def _parse(
        self, choice: Choice, text: str, token: int | None, finish: FinishReason | None
    ) -> list[Event]:
        events = choice.parse(text, token, finish)
        if not self._answered[choice.index]:
            if any(not isinstance(event, Reasoning) for event in events):
                self._answered[choice.index] = True
            elif finish:
                # Or the deltas would add up to null, where the whole message has "".
                return [*events, Content("")]
        return events

    def _frame(self, choice: Choice) -> tuple[bytes, bytes]:
        # The text comes after the other strings that could be the marker.
        sample = self._entry(choice, self._format.delta("\0", first=False), [], None, None)
        before, _, after = self._event(sample).rpartition(_encode("\0"))
        return before, after

    def _event(self, entry: Json) -> bytes:
        chunk = self._envelope([entry], streamed=True)
        if self._with_usage:
            chunk["usage"] = self._usage(self._sent_tokens) if self._running_usage else None
        return event(chunk)


class EchoingStream(StreamedAnswer):
    """Each choice begins with an event for the prompt. Its tokens wait until that is sent."""

    def __init__(self, model: ServedModel, prompts: list[Prompt], client: Connection) -> None:
        super().__init__(model, prompts, client)
        self._held: dict[Prompt, list[_Piece]] = {prompt: [] for prompt in prompts}
        self._openings: dict[Prompt, asyncio.Task[None]] = {}
        self._lengths: dict[Prompt, int] = {}
        self._room_to_wait = SizeLimit.of(prompts, keeps_output=True)
        self._waiting = 0

    def add(
        self,
        choice: Choice,
        text: str,
        token: int | None,
        scored: Scored | None,
        finish: FinishReason | None,
    ) -> bool:
        prompt = choice.prompt
        if prompt not in self._held:
            scored = scored and scored._replace(offset=self._lengths[prompt] + scored.offset)
            return super().add(choice, text, token, scored, finish)
        self._held[prompt].append((choice, text, token, scored, finish))
        self._waiting += 1
        if self._waiting > self._room_to_wait.tokens:
            self.end(self._room_to_wait.error())
            return False
        if prompt not in self._openings and (prompt.scores is not None or not self._with_logprobs):
            choices = [other for other in self.choices if other.prompt is prompt]
            self._openings[prompt] = asyncio.create_task(self._open(prompt, choices))
        return True

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        await asyncio.gather(*self._openings.values())
        await super().conclude(scope, receive, send)

    async def _open(self, prompt: Prompt, choices: list[Choice]) -> None:
        def lay_out() -> bytes:
            text, logprobs = self._echo(prompt)
            self._lengths[prompt] = len(text)
            delta = self._format.delta(text, first=True)
            return b"".join(self._event(self._entry(c, delta, [], logprobs, None)) for c in choices)

        self.client.write_large_chunk(await asyncio.to_thread(lay_out))
        for piece in self._held.pop(prompt):
            self._waiting -= 1
            self.add(*piece)

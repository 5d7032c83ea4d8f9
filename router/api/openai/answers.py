"""The answers of the chat and completion routes, whole or as server-sent events."""

import asyncio

import msgspec
from msgspec import UNSET
from starlette.types import Receive, Scope, Send

from router.api.answers import (
    Answer,
    Choice,
    NewToken,
    Scored,
    SizeLimit,
    encoded,
    end_stream,
    event,
)
from router.api.generation import Call, Reader
from router.api.http.connection import Connection
from router.api.openai import replies
from router.api.openai.formats import ChatFormat, CompletionFormat, Echo, Format, Portion
from router.api.prompts import Prompt, ServedModel
from router.api.request.schema import AnyRequest, ChatRequest, StreamOptions
from router.api.request.unsupported import Unsupported
from router.text.tool_parsers.events import Content, Event, Reasoning

_encode = msgspec.json.encode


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
        self._sent_prompt_ids: set[int] = set()

    def _with_token_ids(self, entry: replies.AnyChoice, ids: list[int]) -> replies.AnyChoice:
        if self._with_ids:
            entry.token_ids = ids
            if isinstance(entry, replies.CompletionChoice):
                entry.prompt_token_ids = self._take_prompt_ids(entry.index)
        return entry

    def _envelope(
        self, choices: list[replies.AnyChoice], usage: replies.Usage | None, streamed: bool
    ) -> replies.Envelope:
        envelope = self._format.envelope(choices, usage, self.weight_version, streamed)
        if self._with_ids and isinstance(envelope, replies.ChatEnvelope):
            envelope.prompt_token_ids = self._take_prompt_ids(0)
        return envelope

    def _take_prompt_ids(self, index: int) -> list[int] | None:
        """With `return_token_ids`, a chat sends them once, and a completion once a choice."""
        if index in self._sent_prompt_ids:
            return None
        self._sent_prompt_ids.add(index)
        return self.choices[index].prompt.tokens

    def _echo(self, prompt: Prompt) -> Echo:
        assert isinstance(self._format, CompletionFormat)
        return Echo.of(prompt, self._format)

    def _usage(self, tokens: int) -> replies.Usage:
        cached = replies.PromptTokens(self.cached_tokens)
        usage = replies.Usage(self.prompt_tokens, tokens, self.prompt_tokens + tokens, cached)
        if self._parsed:
            reasoning = sum(choice.reasoning_tokens for choice in self.choices)
            usage.completion_tokens_details = replies.CompletionTokens(reasoning)
        return usage


class WholeAnswer(_OpenAiAnswer):
    def __init__(self, model: ServedModel, prompts: list[Prompt], client: Connection) -> None:
        super().__init__(model, prompts, client)
        self._texts: list[list[str]] = [[] for _ in self.choices]
        self._events: list[list[Event]] = [[] for _ in self.choices]
        self._scored: list[list[Scored]] = [[] for _ in self.choices]

    def add(self, choice: Choice, new: NewToken) -> bool:
        if choice.parser:
            self._events[choice.index] += choice.parse(new)
        else:
            self._texts[choice.index].append(new.text)
        if new.scored:
            self._scored[choice.index].append(new.scored)
        return True

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.whole_response(self._reply)
        await response(scope, receive, send)

    def _reply(self) -> replies.Envelope:
        echoes = {p: self._echo(p) for p in self.prompts} if self._request.echoes else {}
        choices = [encoded(self._whole(c, echoes.get(c.prompt))) for c in self.choices]
        return self._envelope(choices, self._usage(self.tokens), streamed=False)

    def _whole(self, choice: Choice, echo: Echo | None) -> replies.AnyChoice:
        index = choice.index
        events = self._events[index] or [Content("".join(self._texts[index]))]
        scored = self._scored[index] if self._with_logprobs else None
        entry = self._format.whole(Portion(index, events, scored, choice.finish_reason))
        if echo and isinstance(entry, replies.CompletionChoice):
            echo.put_before(entry)
        return self._with_token_ids(entry, choice.token_ids)


class StreamedAnswer(_OpenAiAnswer):
    streams, keeps_output = True, False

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
        """For each choice, the bytes before and after the text in a plain event. With these, most
        tokens need only their text encoded."""
        self._sent_tokens = 0

    def add(self, choice: Choice, new: NewToken) -> bool:
        if (frame := self._frames[choice.index]) and not new.finish:
            return self._write(frame[0] + _encode(new.text) + frame[1])
        first, self._begun[choice.index] = not self._begun[choice.index], True
        # A first event may have all of the prompt's ids.
        write = self.client.write_large_chunk if first and self._with_ids else self._write
        if first and self._with_logprobs and self._is_chat:
            # An empty event first: OpenAI's client would count the logprobs in this one twice.
            write(self._event(self._format.delta(Portion(choice.index, []), first), []))
            first = False
        ids = [] if new.token is None else [new.token]
        self._sent_tokens += len(ids)
        events = self._parse(choice, new) if choice.parser else [Content(new.text)]
        scores = ([new.scored] if new.scored else []) if self._with_logprobs else None
        portion = Portion(
            choice.index, events, scores, choice.finish_reason if new.finish else None
        )
        wanted = write(self._event(self._format.delta(portion, first), ids))
        if first and self._plain and not (new.finish or choice.parser):
            self._frames[choice.index] = self._frame(choice)
        return wanted

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = self._envelope([], self._usage(self.tokens), streamed=True)
        await end_stream(send, self.ended.result(), event(last) if self._with_usage else b"")

    def _parse(self, choice: Choice, new: NewToken) -> list[Event]:
        events = choice.parse(new)
        if not self._answered[choice.index]:
            if any(not isinstance(event, Reasoning) for event in events):
                self._answered[choice.index] = True
            elif new.finish:
                # Without this, the deltas would add up to null where a whole answer has "".
                return [*events, Content("")]
        return events

    def _frame(self, choice: Choice) -> tuple[bytes, bytes]:
        marked = self._format.delta(Portion(choice.index, [Content("\0")]), first=False)
        # The last match is the text. An earlier one could be the weight version.
        before, _, after = self._event(marked, []).rpartition(_encode("\0"))
        return before, after

    def _event(self, entry: replies.AnyChoice, ids: list[int]) -> bytes:
        usage = self._usage(self._sent_tokens) if self._running_usage else None
        chunk = self._envelope([self._with_token_ids(entry, ids)], usage, streamed=True)
        if not self._with_usage:
            chunk.usage = UNSET
        return event(chunk)


class EchoingStream(StreamedAnswer):
    """Each choice begins with an event for the prompt. Its tokens wait until that is sent."""

    def __init__(self, model: ServedModel, prompts: list[Prompt], client: Connection) -> None:
        super().__init__(model, prompts, client)
        self._held: dict[Prompt, list[tuple[Choice, NewToken]]] = {prompt: [] for prompt in prompts}
        self._echoes: dict[Prompt, asyncio.Task[None]] = {}
        self._lengths: dict[Prompt, int] = {}
        self._most_held = SizeLimit.of(prompts, keeps_output=True)
        self._held_tokens = 0

    def add(self, choice: Choice, new: NewToken) -> bool:
        prompt = choice.prompt
        if prompt not in self._held:
            if new.scored:
                new.scored = new.scored._replace(offset=self._lengths[prompt] + new.scored.offset)
            return super().add(choice, new)
        self._held[prompt].append((choice, new))
        self._held_tokens += 1
        if self._held_tokens > self._most_held.tokens:
            self.end(self._most_held.error())
            return False
        if prompt not in self._echoes and (prompt.scores is not None or not self._with_logprobs):
            choices = [other for other in self.choices if other.prompt is prompt]
            self._echoes[prompt] = asyncio.create_task(self._send_echo(prompt, choices))
        return True

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        await asyncio.gather(*self._echoes.values())
        await super().conclude(scope, receive, send)

    async def _send_echo(self, prompt: Prompt, choices: list[Choice]) -> None:
        def lay_out() -> bytes:
            text, logprobs = self._echo(prompt)
            self._lengths[prompt] = len(text)
            entries = (replies.CompletionChoice(c.index, text, logprobs, None) for c in choices)
            return b"".join(self._event(entry, []) for entry in entries)

        self.client.write_large_chunk(await asyncio.to_thread(lay_out))
        for choice, new in self._held.pop(prompt):
            self._held_tokens -= 1
            self.add(choice, new)

"""The answers of the chat and completion routes, whole or as server-sent events."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import UNSET

from router.api.answers import (
    Answer,
    ChatFinishReason,
    Choice,
    NewToken,
    Scored,
    SizeLimit,
    encoded,
    event,
)
from router.api.generation import Call
from router.api.http.connection import Connection
from router.api.openai import activations, formats, replies
from router.api.openai.formats import Echo
from router.api.prompts import Prompt
from router.api.request.schema import ChatRequest, CompletionRequest, StreamOptions
from router.api.request.unsupported import CHAT_NEUTRAL_VALUES, NEUTRAL_VALUES, read_request
from router.core.sequence import ModelKey
from router.errors import ApiError, BadField
from router.text.tool_parsers.events import Content, Event, Reasoning

_encode = msgspec.json.encode


def read_chat(body: bytes) -> Call:
    request = read_request(body, ChatRequest, CHAT_NEUTRAL_VALUES)
    # A custom tool's format is enforced as the schema of its function's parameters.
    custom = [f"tools[{i}].custom" for i, tool in enumerate(request.tools or ()) if tool.custom]
    names = {f"{path}.parameters": f"{path}.format" for path in custom}
    return Call([request], StreamedAnswer if request.stream else WholeAnswer, names)


def read_completion(body: bytes) -> Call:
    request = read_request(body, CompletionRequest, NEUTRAL_VALUES)
    streamed = EchoingStream if request.echo else StreamedAnswer
    return Call([request], streamed if request.stream else WholeAnswer)


class _OpenAiAnswer(Answer):
    def __init__(self, prompts: list[Prompt], client: Connection) -> None:
        super().__init__(prompts, client)
        self._request = request = prompts[0].request
        self._is_chat = isinstance(request, ChatRequest)
        self._with_functions = isinstance(request, ChatRequest) and bool(request.functions)
        self._id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._parsed = self.choices[0].parser is not None
        self._with_ids = bool(request.return_token_ids)
        self._with_logprobs = request.alternatives() is not None
        self._sent_prompt_ids: set[int] = set()
        self._experts_from = None
        if request.return_routed_experts:
            self._experts_from = request.routed_experts_start_len or 0
            if len(self.choices) > 1:
                field = "return_routed_experts"
                raise BadField(field, f"{field} has room for only one choice here: use /generate")
        hidden_from = -1 if request.return_hidden_states else None
        self._records = activations.ask_for(self.choices, hidden_from, self._experts_from)

    def ids_of(self, choice: Choice) -> list[str]:
        rid = self._request.rid
        return [self._id, *([rid] if isinstance(rid, str) else rid or ())]

    def _entry(
        self,
        index: int,
        events: Sequence[Event],
        scored: list[Scored],
        finish: ChatFinishReason | None,
        first: bool = False,
    ) -> replies.AnyChoice:
        """A choice's whole output, or as much of it as one event of a stream has."""
        pieces = self.model.text.pieces
        if not self._is_chat:
            assert finish != "tool_calls"
            text = "".join([event.text for event in events if isinstance(event, Content)])
            columns = formats.completion_logprobs(pieces, scored) if self._with_logprobs else None
            return replies.CompletionChoice(index, text, columns, finish)
        logprobs = None
        if self._with_logprobs:
            logprobs = replies.ChatLogprobs([formats.token_logprob(pieces, s) for s in scored])
        entry: replies.ChatChoice | replies.ChatChunkChoice
        if self.streams:
            delta = formats.message_delta(events, first)
            entry = replies.ChatChunkChoice(index, delta, logprobs, finish)
        else:
            assert finish
            entry = replies.ChatChoice(index, formats.whole_message(events), logprobs, finish)
        if self._with_functions:
            formats.to_function_call(entry)
        return entry

    def _with_token_ids(self, entry: replies.AnyChoice, ids: list[int]) -> replies.AnyChoice:
        if self._with_ids:
            entry.token_ids = ids
            if isinstance(entry, replies.CompletionChoice):
                entry.prompt_token_ids = self._take_prompt_ids(entry.index)
        return entry

    def _envelope(self, choices: list[Any], usage: replies.Usage | None) -> replies.Envelope:
        fields = self._created, self.model.name, replies.Metadata(self.weight_version), choices
        if not self._is_chat:
            return replies.Envelope(self._id, "text_completion", *fields, usage)
        kind = "chat.completion.chunk" if self.streams else "chat.completion"
        prompt_ids = self._take_prompt_ids(0) if self._with_ids else None
        return replies.ChatEnvelope(self._id, kind, *fields, usage, prompt_token_ids=prompt_ids)

    def _take_prompt_ids(self, index: int) -> list[int] | None:
        """With `return_token_ids`, a chat sends them once, and a completion once a choice."""
        if index in self._sent_prompt_ids:
            return None
        self._sent_prompt_ids.add(index)
        return self.choices[index].prompt.tokens

    def _hidden_state(self, choice: Choice) -> list[float] | None:
        wanted = self._request.return_hidden_states and choice.sequence.output
        return activations.last_hidden_state(choice) if wanted else None

    def _experts(self) -> replies.SglExt | None:
        if self._experts_from is None or not self.choices[0].sequence.output:
            return None
        return replies.SglExt(activations.routed_experts(self.choices[0], self._experts_from))

    def _usage(self, tokens: int) -> replies.Usage:
        cached = replies.PromptTokens(self.cached_tokens)
        usage = replies.Usage(self.prompt_tokens, tokens, self.prompt_tokens + tokens, cached)
        if self._parsed:
            reasoning = sum(choice.reasoning_tokens for choice in self.choices)
            usage.completion_tokens_details = replies.CompletionTokens(reasoning)
        return usage


class WholeAnswer(_OpenAiAnswer):
    def __init__(self, prompts: list[Prompt], client: Connection) -> None:
        super().__init__(prompts, client)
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

    def reply(self) -> replies.Envelope:
        echoes = {p: Echo.of(p) for p in self.prompts} if self._request.echoes else {}
        choices = [encoded(self._whole(c, echoes.get(c.prompt))) for c in self.choices]
        envelope = self._envelope(choices, self._usage(self.tokens))
        envelope.sglext = self._experts()
        return envelope

    def _whole(self, choice: Choice, echo: Echo | None) -> replies.AnyChoice:
        index = choice.index
        events = self._events[index] or [Content("".join(self._texts[index]))]
        entry = self._entry(index, events, self._scored[index], choice.finish_reason)
        if echo and isinstance(entry, replies.CompletionChoice):
            echo.put_before(entry)
        assert not isinstance(entry, replies.ChatChunkChoice)
        entry.hidden_states = self._hidden_state(choice)
        return self._with_token_ids(entry, choice.token_ids)


@dataclass(slots=True)
class _Stream:
    """How far one choice's events have come."""

    begun: bool = False
    answered: bool = False
    """For a parsed choice, whether it has had content or a call."""
    template: bytes = b""
    """A plain event with `%b` for its text. With it, most tokens need only their text encoded."""
    kind: type[Content | Reasoning] = Content
    """What the template's text is."""
    weights: ModelKey | None = None
    """The weights that the template names, or None while there is no template."""


class StreamedAnswer(_OpenAiAnswer):
    streams, keeps_output = True, False

    def __init__(self, prompts: list[Prompt], client: Connection) -> None:
        super().__init__(prompts, client)
        options = self._request.stream_options or StreamOptions()
        self._running_usage = bool(options.continuous_usage_stats)
        self._with_usage = bool(options.include_usage) or self._running_usage
        self._plain = not (self._with_ids or self._with_logprobs or self._running_usage)
        self._streams = [_Stream() for _ in self.choices]
        self._sent_tokens = 0

    def add(self, choice: Choice, new: NewToken) -> bool:
        stream, client = self._streams[choice.index], self.client
        has_template = stream.weights is choice.sequence.model and not new.finish
        if has_template and not choice.parser:
            return client.write_chunk(stream.template % _encode(new.text))
        events: list[Event] = self._parse(choice, new) if choice.parser else [Content(new.text)]
        lone = events[0] if len(events) == 1 else None
        if has_template and isinstance(lone, stream.kind):
            return client.write_chunk(stream.template % _encode(lone.text))
        wanted = self._write_in_full(choice, new, events)
        if self._plain and not new.finish and isinstance(lone, (Content, Reasoning)):
            stream.kind, stream.weights = type(lone), choice.sequence.model
            stream.template = self._template(choice, stream.kind)
        return wanted

    def _write_in_full(self, choice: Choice, new: NewToken, events: list[Event]) -> bool:
        stream, client = self._streams[choice.index], self.client
        first, stream.begun = not stream.begun, True
        # A first event may have all of the prompt's ids.
        write = client.write_large_chunk if first and self._with_ids else client.write_chunk
        if first and self._with_logprobs and self._is_chat:
            # An empty event first: OpenAI's client would count the logprobs in this one twice.
            role = replies.MessageDelta("assistant")
            write(self._event(replies.ChatChunkChoice(choice.index, role, None, None), []))
            first = False
        ids = [] if new.token is None else [new.token]
        self._sent_tokens += len(ids)
        scored = [new.scored] if new.scored else []
        finish = choice.finish_reason if new.finish else None
        return write(self._event(self._entry(choice.index, events, scored, finish, first), ids))

    async def last_events(self, error: ApiError | None) -> bytes:
        end = await super().last_events(error)
        if self._with_usage and not error:
            end = event(self._envelope([], self._usage(self.tokens))) + end
        if self._records and not error:
            end = await asyncio.to_thread(self._activation_events) + end
        return end

    def _activation_events(self) -> bytes:
        """As in SGLang: one for each choice's hidden state, and then one for the experts."""
        chunks = []
        for choice in self.choices:
            if not (state := self._hidden_state(choice)):
                continue
            entry: replies.AnyChoice
            if self._is_chat:
                delta = replies.MessageDelta(hidden_states=state)
                entry = replies.ChatChunkChoice(choice.index, delta, None, None)
            else:
                entry = replies.CompletionChoice(choice.index, "", None, None, hidden_states=state)
            chunks.append(self._chunk([entry]))
        if experts := self._experts():
            chunks.append(self._chunk([]))
            chunks[-1].sglext = experts
        return b"".join(map(event, chunks))

    def _parse(self, choice: Choice, new: NewToken) -> list[Event]:
        events, stream = choice.parse(new), self._streams[choice.index]
        if not stream.answered:
            if any(not isinstance(event, Reasoning) for event in events):
                stream.answered = True
            elif new.finish:
                # Without this, the deltas would add up to null where a whole answer has "".
                return [*events, Content("")]
        return events

    def _template(self, choice: Choice, kind: type[Content | Reasoning]) -> bytes:
        marked = self._entry(choice.index, [kind("\0")], [], None)
        # The last match is the text. An earlier one could be the weight version.
        before, _, after = self._event(marked, []).replace(b"%", b"%%").rpartition(_encode("\0"))
        return before + b"%b" + after

    def _event(self, entry: replies.AnyChoice, ids: list[int]) -> bytes:
        return event(self._chunk([self._with_token_ids(entry, ids)]))

    def _chunk(self, entries: list[replies.AnyChoice]) -> replies.Envelope:
        usage = self._usage(self._sent_tokens) if self._running_usage else None
        chunk = self._envelope(entries, usage)
        if not self._with_usage:
            chunk.usage = UNSET
        return chunk


class EchoingStream(StreamedAnswer):
    """Each choice begins with an event for the prompt. Its tokens wait until that is sent."""

    def __init__(self, prompts: list[Prompt], client: Connection) -> None:
        super().__init__(prompts, client)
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

    async def last_events(self, error: ApiError | None) -> bytes:
        await asyncio.gather(*self._echoes.values())
        return await super().last_events(error)

    async def _send_echo(self, prompt: Prompt, choices: list[Choice]) -> None:
        def lay_out() -> bytes:
            text, logprobs = Echo.of(prompt)
            self._lengths[prompt] = len(text)
            entries = (replies.CompletionChoice(c.index, text, logprobs, None) for c in choices)
            return b"".join(self._event(entry, []) for entry in entries)

        self.client.write_large_chunk(await asyncio.to_thread(lay_out))
        for choice, new in self._held.pop(prompt):
            self._held_tokens -= 1
            self.add(choice, new)

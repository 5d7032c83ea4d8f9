"""A response, whole or as server-sent events."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

import msgspec
from starlette.types import Send

from router.api.answers import Answer, Choice, NewToken
from router.api.http.connection import Connection
from router.api.openai.formats import token_logprob
from router.api.openai.replies import CompletionTokens, TokenLogprob
from router.api.openai.responses.schema import (
    InputTokens,
    ResponseObject,
    ResponseRequest,
    ResponseUsage,
)
from router.api.prompts import Prompt
from router.api.request.schema import JsonObject
from router.errors import ApiError
from router.text.tool_parsers.events import Arguments, CallBegun, Content, Event

EmitEvent = Callable[[str, JsonObject], None]
"""Takes the type and the fields of a stream's event."""
Status = Literal["in_progress", "completed", "incomplete"]
Kind = Literal["message", "reasoning", "function_call"]

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_TEXT_EVENTS = {
    "message": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
}

_LARGE_BYTES = 16 << 10
_encode = msgspec.json.encode


class ResponseAnswer(Answer):
    def __init__(self, request: ResponseRequest, prompts: list[Prompt], client: Connection) -> None:
        super().__init__(prompts, client)
        self.streams = bool(request.stream)
        self._unsent: list[bytes] = []
        self._event_numbers = count()
        self._output = OutputItems(self._emit)
        self._response = _in_progress(request, prompts[0], self._output.items)
        self._logprobs: list[TokenLogprob] = []
        """The logprobs of tokens whose text is still held back."""

    async def begin(self, send: Send) -> None:
        await super().begin(send)
        for kind in ("response.created", "response.in_progress"):
            self._emit(kind, {"response": self._response})
        self._write_events()

    def add(self, choice: Choice, new: NewToken) -> bool:
        thoughts = choice.reasoning_tokens
        events = choice.parse(new)
        if new.scored and choice.reasoning_tokens == thoughts:
            self._logprobs.append(token_logprob(self.model.text.pieces, new.scored))
        for event in events:
            self._output.add(event, self._logprobs if isinstance(event, Content) else [])
            self._logprobs = []
        return self._write_events()

    def reply(self) -> ResponseObject:
        return self._finish(None)

    async def last_events(self, error: ApiError | None) -> bytes:
        response = self._finish(error)
        if error:
            # OpenAI documents these fields at the top level, but its client looks for `error`.
            fields = {"code": error.code, "message": str(error), "param": error.param}
            self._emit("error", {**fields, "error": error.problem})
        self._emit(f"response.{response.status}", {"response": response})
        return b"".join(self._unsent)

    def _emit(self, kind: str, fields: JsonObject) -> None:
        if self.streams:
            data = _encode({"type": kind, "sequence_number": next(self._event_numbers), **fields})
            self._unsent.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def _write_events(self) -> bool:
        data, self._unsent = b"".join(self._unsent), []
        # A large event repeats the request or a whole item, and must not count as unread backlog.
        if len(data) > _LARGE_BYTES:
            return self.client.write_large_chunk(data)
        return self.client.write_chunk(data) if data else True

    def _finish(self, error: ApiError | None) -> ResponseObject:
        response = self._response
        (choice,) = self.choices
        complete = not error and choice.finish_reason in ("stop", "tool_calls")
        cut_call = choice.parser and choice.parser.calls and not choice.parser.has_whole_calls
        self._output.finish("completed" if complete and not cut_call else "incomplete")
        if error:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            response.status, response.error = "failed", {"code": code, "message": str(error)}
        elif complete:
            response.status, response.completed_at = "completed", int(time.time())
        else:
            response.status = "incomplete"
            response.incomplete_details = {"reason": "max_output_tokens"}
        response.usage = ResponseUsage(
            self.prompt_tokens,
            InputTokens(self.cached_tokens),
            choice.tokens,
            CompletionTokens(choice.reasoning_tokens),
            self.prompt_tokens + choice.tokens,
        )
        response.metadata = response.metadata | {"weight_version": self.weight_version}
        return response


@dataclass
class _OutputItem:
    kind: Kind
    id: str
    fields: JsonObject
    """The item's fields that are known from its start."""
    place: JsonObject
    """The fields by which an event refers to its text."""
    texts: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    def part(self, text: str) -> JsonObject:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}

    def json(self, status: Status, text: str) -> JsonObject:
        item = {"type": self.kind, "id": self.id, "status": status, **self.fields}
        if self.kind == "function_call":
            return item | {"arguments": text}
        return item | {"content": [] if status == "in_progress" else [self.part(text)]}


class OutputItems:
    """Builds a response's output items from the parser's events, and emits the stream's events.

    One item is open at a time. An event is encoded before `emit` returns.
    """

    def __init__(self, emit: EmitEvent) -> None:
        self.items: list[JsonObject] = []
        """The finished items."""
        self._emit = emit
        self._open: _OutputItem | None = None

    def add(self, event: Event, logprobs: list[TokenLogprob]) -> None:
        """`logprobs` is used only for content."""
        if isinstance(event, CallBegun):
            self._begin("function_call", {"call_id": event.id, "name": event.name})
            return
        kind: Kind = "message" if isinstance(event, Content) else "reasoning"
        item = self._open
        if item is None or not (isinstance(event, Arguments) or item.kind == kind):
            item = self._begin(
                kind, {"role": "assistant"} if kind == "message" else {"summary": []}
            )
        item.texts.append(event.text)
        delta = {**item.place, "delta": event.text}
        if item.kind == "message":
            item.logprobs += logprobs
            delta["logprobs"] = logprobs
        self._emit(f"{_TEXT_EVENTS[item.kind]}.delta", delta)

    def finish(self, status: Status) -> None:
        """A complete response ends with a tool call or a message, even an empty one."""
        if status == "completed" and (self._open is None or self._open.kind == "reasoning"):
            self._begin("message", {"role": "assistant"})
        self._close(status)

    def _begin(self, kind: Kind, fields: JsonObject) -> _OutputItem:
        self._close("completed")
        index, item_id = len(self.items), f"{_ID_PREFIXES[kind]}_{secrets.token_hex(12)}"
        item = self._open = _OutputItem(
            kind, item_id, fields, {"item_id": item_id, "output_index": index}
        )
        added = {"output_index": index, "item": item.json("in_progress", "")}
        self._emit("response.output_item.added", added)
        if kind != "function_call":
            item.place["content_index"] = 0
            self._emit("response.content_part.added", {**item.place, "part": item.part("")})
        return item

    def _close(self, status: Status) -> None:
        item, self._open = self._open, None
        if item is None:
            return
        text, done = "".join(item.texts), f"{_TEXT_EVENTS[item.kind]}.done"
        if item.kind == "function_call":
            self._emit(done, {**item.place, "name": item.fields["name"], "arguments": text})
        else:
            logprobs = {"logprobs": item.logprobs} if item.kind == "message" else {}
            self._emit(done, {**item.place, "text": text, **logprobs})
            self._emit("response.content_part.done", {**item.place, "part": item.part(text)})
        whole = item.json(status, text)
        self._emit("response.output_item.done", {"output_index": len(self.items), "item": whole})
        self.items.append(whole)


def _in_progress(
    request: ResponseRequest, prompt: Prompt, output: list[JsonObject]
) -> ResponseObject:
    sampling, format = prompt.sequence.sampling, request.text and request.text.format
    return ResponseObject(
        id=f"resp_{secrets.token_hex(12)}",
        object="response",
        created_at=int(time.time()),
        model=prompt.model.key.name,
        status="in_progress",
        output=output,
        usage=None,
        metadata=request.metadata or {},
        instructions=request.instructions,
        max_output_tokens=request.max_output_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_logprobs=request.top_logprobs or 0,
        tools=request.tools or [],
        tool_choice=request.tool_choice or "auto",
        parallel_tool_calls=request.parallel_tool_calls is not False,
        text={"format": format or {"type": "text"}},
        reasoning={"effort": request.reasoning and request.reasoning.effort, "summary": None},
    )

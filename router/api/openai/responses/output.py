"""Builds a response's output items from the parser's events, and emits the stream's events."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from router.api.openai.replies import TokenLogprob
from router.api.request.schema import JsonObject
from router.text.tool_parsers.events import Arguments, CallBegun, Content, Event

Emit = Callable[[str, JsonObject], None]
"""Takes the type and the fields of a stream's event."""
Status = Literal["in_progress", "completed", "incomplete"]
Kind = Literal["message", "reasoning", "function_call"]

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_TEXT_EVENTS = {
    "message": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
}


@dataclass
class _Item:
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


class Output:
    """One item is open at a time. An event is encoded before `emit` returns."""

    def __init__(self, emit: Emit) -> None:
        self.items: list[JsonObject] = []
        """The finished items."""
        self._emit = emit
        self._open: _Item | None = None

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

    def _begin(self, kind: Kind, fields: JsonObject) -> _Item:
        self._close("completed")
        index, item_id = len(self.items), f"{_ID_PREFIXES[kind]}_{secrets.token_hex(12)}"
        item = self._open = _Item(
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

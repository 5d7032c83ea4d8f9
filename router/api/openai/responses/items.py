"""Turns a response's input into a chat's messages."""

from typing import TypeVar

from router.api.http.errors import ApiError
from router.api.openai.responses.schema import Item, ResponseRequest
from router.api.request.schema import CalledFunction, ChatMessage, ContentPart, ToolCall

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_ITEM_TYPES = "message, function_call, function_call_output or reasoning"

Value = TypeVar("Value")


class Conversation:
    """The Responses API has several items for one assistant turn, where a chat has one message."""

    def __init__(self, request: ResponseRequest) -> None:
        self.messages: list[ChatMessage] = []
        self.names: dict[str, str] = {}
        """For errors: by a field's path in `messages`, its path in the request."""
        self._call_names: dict[str, str] = {}
        self._texts: list[list[str]] = []
        if request.instructions:
            self._add(ChatMessage("system"), request.instructions)
        if isinstance(request.input, str):
            self._add(ChatMessage("user"), request.input)
        else:
            for index, item in enumerate(request.input):
                self._read(item, f"input[{index}]")
        for message, texts in zip(self.messages, self._texts, strict=True):
            message.content = "\n\n".join(texts)

    def _read(self, item: Item, path: str) -> None:
        match item.type:
            case "message" | None:
                self._read_message(item, path)
            case "function_call":
                self._read_call(item, path)
            case "function_call_output":
                self._read_result(item, path)
            case "reasoning":
                self._read_reasoning(item, path)
            case other:
                message = f"{path} has the type {other!r}: only {_ITEM_TYPES} is supported"
                raise ApiError(400, message, f"{path}.type", "unsupported_parameter")

    def _read_message(self, item: Item, path: str) -> None:
        role = required(item.role, f"{path}.role")
        role = "system" if role == "developer" else role
        text = _text(item.content, f"{path}.content")
        turn = self._turn()
        # Many templates take only one system message.
        opening = role == "system" and len(self.messages) == 1 and self.messages[0].role == role
        if opening or (role == "assistant" and turn and (turn.tool_calls or not self._texts[-1])):
            self._texts[-1].append(text)
        else:
            self._add(ChatMessage(role), text)

    def _read_call(self, item: Item, path: str) -> None:
        call_id = required(item.call_id, f"{path}.call_id")
        name = self._call_names[call_id] = required(item.name, f"{path}.name")
        arguments = required(item.arguments, f"{path}.arguments")
        turn = self._turn() or self._add(ChatMessage("assistant"))
        turn.tool_calls = calls = turn.tool_calls or []
        there = f"messages[{len(self.messages) - 1}].tool_calls"
        self.names.setdefault(there, path)
        self.names[f"{there}[{len(calls)}].function"] = path
        calls.append(ToolCall(CalledFunction(name, arguments), call_id))

    def _read_result(self, item: Item, path: str) -> None:
        call_id = required(item.call_id, f"{path}.call_id")
        if call_id not in self._call_names:
            message = f"{path} answers no earlier function_call: nothing is stored, so send it too"
            raise ApiError(400, message, f"{path}.call_id")
        if isinstance(item.output, dict):
            raise ApiError(400, f"{path}.output must be text", f"{path}.output")
        self.names[f"messages[{len(self.messages)}].role"] = path
        result = ChatMessage("tool", name=self._call_names[call_id], tool_call_id=call_id)
        self._add(result, _text(item.output, f"{path}.output"))

    def _read_reasoning(self, item: Item, path: str) -> None:
        field = "content" if item.content else "summary"
        text = _text(getattr(item, field) or "", f"{path}.{field}")
        if item.encrypted_content and not text:
            message = f"{path} is another server's encrypted reasoning: leave it out"
            raise ApiError(400, message, f"{path}.encrypted_content")
        if text:
            self._add(ChatMessage("assistant", reasoning_content=text))

    def _turn(self) -> ChatMessage | None:
        """The last message, if it is the assistant's."""
        last = self.messages[-1] if self.messages else None
        return last if last and last.role == "assistant" else None

    def _add(self, message: ChatMessage, *texts: str) -> ChatMessage:
        self.messages.append(message)
        self._texts.append(list(texts))
        return message


def required(value: Value | None, path: str) -> Value:
    if value is None:
        raise ApiError(400, f"{path} is required", path)
    return value


def _text(content: str | list[ContentPart] | None, path: str) -> str:
    content = required(content, path)
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        where = f"{path}[{index}]"
        if part.type == "refusal":
            texts.append(required(part.refusal, f"{where}.refusal"))
        elif part.type in _TEXT_PARTS:
            texts.append(required(part.text, f"{where}.text"))
        else:
            message = f"{where} is a {part.type!r} part: only text is supported"
            raise ApiError(400, message, where, "unsupported_parameter")
    return "\n".join(texts)

"""Reads the body of a response as that of a chat, or refuses it."""

from functools import partial
from typing import Any, TypeVar

from router.api.generation import Call
from router.api.openai.responses.answers import ResponseAnswer
from router.api.openai.responses.schema import Item, ResponseRequest, ResponseTool, ToolSelection
from router.api.request.schema import (
    CalledFunction,
    ChatMessage,
    ChatRequest,
    ChosenFunction,
    ContentPart,
    Function,
    NamedSchema,
    NamedToolChoice,
    OpenAiFields,
    ResponseFormat,
    ToolCall,
    ToolChoice,
    ToolDefinition,
)
from router.api.request.unsupported import NEUTRAL_VALUES, read_request, unsupported
from router.errors import ApiError, BadField

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_ITEM_TYPES = "message, function_call, function_call_output or reasoning"

Value = TypeVar("Value")

_NEEDS_STORAGE: dict[str, tuple[Any, ...]] = {
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "store": (False,),
    "background": (False,),
}
_CHAT_SPELLINGS = (
    *("messages", "max_tokens", "max_completion_tokens", "response_format", "logprobs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_NEUTRAL_VALUES = {
    **_NEEDS_STORAGE,
    **NEUTRAL_VALUES,
    **dict.fromkeys(_CHAT_SPELLINGS, ()),
    "truncation": ("disabled",),
    "context_management": ([],),
}

_LOGPROBS = "message.output_text.logprobs"
_INCLUDABLE = (_LOGPROBS, "reasoning.encrypted_content")
"""The second asks for reasoning that the client can send back, which our plain text allows."""
_NAMES = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "response_format.json_schema": "text.format",
}


def read_response(body: bytes) -> Call:
    request = _read(body)
    for index, extra in enumerate(request.include or ()):
        if extra not in _INCLUDABLE:
            raise unsupported(f"include[{index}]")
    conversation, tools = Conversation(request), _tools(request)
    if not conversation.messages:
        raise BadField("input", "input has nothing to respond to")
    chat = ChatRequest(
        messages=conversation.messages,
        max_completion_tokens=request.max_output_tokens,
        logprobs=bool(request.top_logprobs) or _LOGPROBS in (request.include or ()),
        parallel_tool_calls=request.parallel_tool_calls,
        chat_template_kwargs=request.chat_template_kwargs,
        tools=list(tools.values()),
        tool_choice=_tool_choice(request),
        response_format=_format(request),
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        **{name: getattr(request, name) for name in OpenAiFields.__struct_fields__},
    )
    tool_names = {f"tools[{index}].function": path for index, path in enumerate(tools)}
    return Call([chat], partial(ResponseAnswer, request), _NAMES | conversation.names | tool_names)


def _read(body: bytes) -> ResponseRequest:
    try:
        return read_request(body, ResponseRequest, _NEUTRAL_VALUES)
    except ApiError as error:
        if error.param not in _NEEDS_STORAGE:
            raise
        message = f"{error}. Nothing is stored here, so send the whole conversation as input"
        raise ApiError(400, message, error.param, error.code) from None


def _tools(request: ResponseRequest) -> dict[str, ToolDefinition]:
    """The tools that may be called, by their path in the request."""
    tools = {f"tools[{index}]": tool for index, tool in enumerate(request.tools or ())}
    functions = {path: _function(tool, path) for path, tool in tools.items()}
    allowed = names = {function.name for function in functions.values()}
    choice = request.tool_choice
    if isinstance(choice, ToolSelection) and choice.type == "allowed_tools":
        listed = enumerate(required(choice.tools, "tool_choice.tools"))
        allowed = {_function(tool, f"tool_choice.tools[{index}]").name for index, tool in listed}
        if unknown := sorted(allowed - names):
            message = f"tool_choice names {unknown[0][:128]!r}, which is not among the tools"
            raise BadField("tool_choice.tools", message)
    return {p: ToolDefinition("function", f) for p, f in functions.items() if f.name in allowed}


def _function(tool: ResponseTool, path: str) -> Function:
    if tool.type != "function":
        message = f"{path} has the type {tool.type!r}: only function is supported"
        raise BadField(f"{path}.type", message, "unsupported_parameter")
    name = required(tool.name, f"{path}.name")
    return Function(name, tool.description, tool.parameters, tool.strict)


def _tool_choice(request: ResponseRequest) -> ToolChoice | None:
    choice = request.tool_choice
    if not isinstance(choice, ToolSelection):
        return choice
    if choice.type == "allowed_tools":
        return choice.mode
    if choice.type != "function":
        raise unsupported("tool_choice.type")
    return NamedToolChoice("function", ChosenFunction(required(choice.name, "tool_choice.name")))


def _format(request: ResponseRequest) -> ResponseFormat | None:
    format = request.text.format if request.text else None
    if format is None:
        return None
    return ResponseFormat(format.type, NamedSchema(format.schema, format.strict))


class Conversation:
    """Turns a response's input items into a chat's messages. An assistant's turn is several items,
    but one message."""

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
                raise BadField(f"{path}.type", message, "unsupported_parameter")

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
            raise BadField(f"{path}.call_id", message)
        if isinstance(item.output, dict):
            raise BadField(f"{path}.output", f"{path}.output must be text")
        self.names[f"messages[{len(self.messages)}].role"] = path
        result = ChatMessage("tool", name=self._call_names[call_id], tool_call_id=call_id)
        self._add(result, _text(item.output, f"{path}.output"))

    def _read_reasoning(self, item: Item, path: str) -> None:
        field = "content" if item.content else "summary"
        text = _text(getattr(item, field) or "", f"{path}.{field}")
        if item.encrypted_content and not text:
            message = f"{path} is another server's encrypted reasoning: leave it out"
            raise BadField(f"{path}.encrypted_content", message)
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
        raise BadField(path, f"{path} is required")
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
            raise BadField(where, message, "unsupported_parameter")
    return "\n".join(texts)

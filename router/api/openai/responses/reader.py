"""Reads the body of a response as that of a chat, or refuses it."""

from functools import partial
from typing import Any, Literal

from router.api.generation import Call
from router.api.http.errors import ApiError
from router.api.openai.responses.answers import ResponseAnswer
from router.api.openai.responses.items import Conversation, required
from router.api.openai.responses.schema import ResponseRequest, ResponseTool, ToolSelection
from router.api.request.schema import (
    ChatRequest,
    ChosenFunction,
    Function,
    NamedSchema,
    NamedToolChoice,
    ResponseFormat,
    SamplingFields,
    ToolDefinition,
)
from router.api.request.unsupported import NEUTRAL_VALUES, Unsupported, unsupported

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
UNSUPPORTED = Unsupported(
    ResponseRequest,
    {
        **_NEEDS_STORAGE,
        **NEUTRAL_VALUES,
        **dict.fromkeys(_CHAT_SPELLINGS, ()),
        "truncation": ("disabled",),
        "context_management": ([],),
    },
)

_LOGPROBS = "message.output_text.logprobs"
_INCLUDABLE = (_LOGPROBS, "reasoning.encrypted_content")
"""The second asks for reasoning that the client can send back, which our plain text allows."""
_SAME_FIELDS = (
    *SamplingFields.__struct_fields__,
    *("model", "stream", "seed", "min_tokens", "top_logprobs", "parallel_tool_calls"),
    *("structured_outputs", "chat_template_kwargs", "cache_salt"),
)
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
        raise ApiError(400, "input has nothing to respond to", "input")
    chat = ChatRequest(
        messages=conversation.messages,
        max_completion_tokens=request.max_output_tokens,
        logprobs=bool(request.top_logprobs) or _LOGPROBS in (request.include or ()),
        tools=list(tools.values()),
        tool_choice=_tool_choice(request),
        response_format=_format(request),
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        **{name: getattr(request, name) for name in _SAME_FIELDS},
    )
    tool_names = {f"tools[{index}].function": path for index, path in enumerate(tools)}
    return Call([chat], partial(ResponseAnswer, request), _NAMES | conversation.names | tool_names)


def _read(body: bytes) -> ResponseRequest:
    try:
        return UNSUPPORTED.read(body)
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
            raise ApiError(400, message, "tool_choice.tools")
    return {p: ToolDefinition("function", f) for p, f in functions.items() if f.name in allowed}


def _function(tool: ResponseTool, path: str) -> Function:
    if tool.type != "function":
        message = f"{path} has the type {tool.type!r}: only function is supported"
        raise ApiError(400, message, f"{path}.type", "unsupported_parameter")
    name = required(tool.name, f"{path}.name")
    return Function(name, tool.description, tool.parameters, tool.strict)


def _tool_choice(
    request: ResponseRequest,
) -> Literal["none", "auto", "required"] | NamedToolChoice | None:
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

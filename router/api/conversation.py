"""From the body of a chat to what the model's template and parsers are given."""

from typing import Any

import msgspec

from router.api.body import check_structure
from router.api.constraints import constraint_of
from router.api.errors import ApiError
from router.api.schema import (
    CalledFunction,
    ChatMessage,
    ChatRequest,
    NamedToolChoice,
    ToolDefinition,
)
from router.api.unsupported import unsupported
from router.text.chat import Chat, Tool


def chat_of(request: ChatRequest) -> Chat:
    choice, continues = request.tool_choice or "auto", bool(request.continue_final_message)
    opens = request.add_generation_prompt
    messages = [_plain(message, f"messages[{i}]") for i, message in enumerate(request.messages)]
    # JSON inside strings has escaped the check of the body.
    arguments = [c["function"]["arguments"] for m in messages for c in m.get("tool_calls", ())]
    check_structure("".join(arguments).encode(), "the JSON in tool calls' arguments", "messages")
    return Chat(
        messages,
        tools=[_tool(tool, f"tools[{i}].function") for i, tool in enumerate(request.tools or ())],
        tool_choice="required" if isinstance(choice, NamedToolChoice) else choice,
        tool_name=choice.function.name if isinstance(choice, NamedToolChoice) else None,
        parallel_tool_calls=request.parallel_tool_calls is not False,
        constraint=constraint_of(request),
        template_kwargs=request.chat_template_kwargs or {},
        reasoning_effort=request.reasoning_effort,
        add_generation_prompt=not continues if opens is None else opens,
        continue_final_message=continues,
    )


def _tool(tool: ToolDefinition, path: str) -> Tool:
    function = tool.function
    strict = bool(function.strict)
    return Tool(function.name, function.description, function.parameters, strict, path)


def _plain(message: ChatMessage, path: str) -> dict[str, Any]:
    for name in ("function_call", "audio"):
        if getattr(message, name):
            raise unsupported(f"{path}.{name}")
    if message.tool_calls and message.role != "assistant":
        raise ApiError(400, f"{path}.tool_calls is for the assistant's role", f"{path}.tool_calls")
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [
            {"id": call.id or "", "type": "function", "function": _called(call.function)}
            for call in message.tool_calls or ()
        ],
    }
    role = "system" if message.role == "developer" else message.role
    present = {name: value for name, value in optional.items() if value}
    return {"role": role, "content": _text(message, f"{path}.content"), **present}


def _called(function: CalledFunction) -> dict[str, str]:
    arguments = function.arguments or "{}"
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return {"name": function.name, "arguments": text}


def _text(message: ChatMessage, path: str) -> str:
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(400, f"{path} is required", path)
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        text = {"text": part.text, "refusal": part.refusal}.get(part.type)
        if text is None:
            param = f"{path}[{index}]"
            raise ApiError(400, f"{param} is a {part.type!r} part without text", param)
        texts.append(text)
    return "\n".join(texts)

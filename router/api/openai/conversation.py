"""From the body of a chat to what the model's template and parsers are given."""

from typing import Any

import msgspec

from router.api.http.body import check_structure
from router.api.http.errors import ApiError
from router.api.openai.constraints import constraint_of
from router.api.openai.schema import (
    CalledFunction,
    ChatMessage,
    ChatRequest,
    ContentPart,
    NamedToolChoice,
    ToolDefinition,
)
from router.text.budget import Budget
from router.text.chat import Chat, Tool


def chat_of(request: ChatRequest, budget: Budget) -> Chat:
    # A message takes a token for its role, and another if it says anything.
    budget.check(sum(1 + bool(message.content) for message in request.messages))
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
    for name in ("tool_calls", "refusal", "reasoning_content", "reasoning"):
        if getattr(message, name) and message.role != "assistant":
            raise ApiError(400, f"{path}.{name} is for the assistant's role", f"{path}.{name}")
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
    # Templates know nothing of refusals, so one is shown as what the assistant said.
    said = filter(None, [_text(message, f"{path}.content"), message.refusal])
    return {"role": role, "content": "\n".join(said), **present}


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
    return "\n".join(_part_text(part, f"{path}[{index}]") for index, part in enumerate(content))


def _part_text(part: ContentPart, path: str) -> str:
    texts = {"text": part.text, "refusal": part.refusal}
    if part.type not in texts:
        message = f"{path} has the unsupported type {part.type!r}: use 'text' or 'refusal'"
        raise ApiError(400, message, path)
    if (text := texts[part.type]) is None:
        raise ApiError(400, f"{path} is a {part.type!r} part without {part.type}", path)
    return text

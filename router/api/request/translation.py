"""Translates a request's fields into what `router.text` takes: a chat, and a constraint."""

from typing import Any

import msgspec

from router.api.http.body import check_structure
from router.api.request.schema import (
    CalledFunction,
    ChatMessage,
    ChatRequest,
    ContentPart,
    GenerationRequest,
    NamedToolChoice,
    ResponseFormat,
    StructuredOutputs,
    ToolDefinition,
)
from router.errors import BadField
from router.text.budget import Budget
from router.text.chat import Chat, Constraint, Tool

_KINDS: dict[str, Any] = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "grammar",
}
_NESTED_KINDS: dict[str, Any] = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
}


def chat_of(request: ChatRequest, budget: Budget) -> Chat:
    # Refuse early what cannot fit: a message has at least a token for its role and one for text.
    budget.check(sum(1 + bool(message.content) for message in request.messages))
    choice, continues = request.tool_choice or "auto", bool(request.continue_final_message)
    opens = request.add_generation_prompt
    messages = [_plain(message, f"messages[{i}]") for i, message in enumerate(request.messages)]
    # The check of the body did not see JSON that is inside strings.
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
            raise BadField(f"{path}.{name}", f"{path}.{name} is for the assistant's role")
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
        raise BadField(path, f"{path} is required")
    if not isinstance(content, list):
        return content or ""
    return "\n".join(_part_text(part, f"{path}[{index}]") for index, part in enumerate(content))


def _part_text(part: ContentPart, path: str) -> str:
    texts = {"text": part.text, "refusal": part.refusal}
    if part.type not in texts:
        message = f"{path} has the unsupported type {part.type!r}: use 'text' or 'refusal'"
        raise BadField(path, message)
    if (text := texts[part.type]) is None:
        raise BadField(path, f"{path} is a {part.type!r} part without {part.type}")
    return text


def constraint_of(request: GenerationRequest) -> Constraint | None:
    """The constraint on the answer's form, in OpenAI's, vLLM's or SGLang's spelling."""
    found = _given(request, _KINDS, "")
    if request.response_format:
        found += _of_format(request.response_format)
    if request.structured_outputs:
        found += _of_structured_outputs(request.structured_outputs)
    if len(found) > 1:
        first, second = found[0].field, found[1].field
        raise BadField(second, f"{second} cannot be combined with {first}: give one of them")
    for constraint in found:
        # The check of the body did not see JSON that is inside a string.
        if constraint.kind == "json_schema" and isinstance(constraint.value, str):
            check_structure(constraint.value.encode(), constraint.field, constraint.field)
    return found[0] if found else None


def _given(fields: object, kinds: dict[str, Any], prefix: str) -> list[Constraint]:
    return [
        Constraint(kind, value, prefix + name)
        for name, kind in kinds.items()
        if (value := getattr(fields, name)) is not None
    ]


def _of_format(format: ResponseFormat) -> list[Constraint]:
    field = "response_format.json_schema.schema"
    schema = format.json_schema.schema if format.json_schema else None
    if schema is None and format.schema is not None:
        field, schema = "response_format.schema", format.schema
    if schema is not None:
        if format.type == "text":
            raise BadField("response_format.type", f"{field} needs the type json_schema")
        strict = bool(format.json_schema and format.json_schema.strict)
        return [Constraint("json_schema", schema, field, strict)]
    if format.type == "json_schema":
        raise BadField(field, f"{field} is required")
    return [Constraint.json_object("response_format")] if format.type == "json_object" else []


def _of_structured_outputs(outputs: StructuredOutputs) -> list[Constraint]:
    found = _given(outputs, _NESTED_KINDS, "structured_outputs.")
    if outputs.json_object:
        found.append(Constraint.json_object("structured_outputs.json_object"))
    if not found:
        message = f"structured_outputs needs one of {', '.join(_NESTED_KINDS)} and json_object"
        raise BadField("structured_outputs", message)
    return found

"""The body and the answer of /v1/responses. In the body, null means absent."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from router.api.openai.replies import CompletionTokens, PromptTokens
from router.api.request.schema import (
    ContentPart,
    JsonObject,
    Name,
    OpenAiFields,
    PromptCacheOptions,
    Refused,
)

_Word = Annotated[str, Meta(max_length=64)]


class Item(Struct):
    """The fields of all types of items, so that any other type is refused by its name."""

    type: _Word | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: Name | None = None
    name: Name | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | JsonObject | None = None
    encrypted_content: str | None = None
    namespace: Refused = None


class ResponseTool(Struct, omit_defaults=True):
    type: _Word
    name: Name | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    defer_loading: Refused = None
    output_schema: Refused = None
    asynchronous: Refused = field(default=None, name="async")
    allowed_callers: Annotated[list[Literal["direct"]], Meta(min_length=1)] | None = None


class ToolSelection(Struct, omit_defaults=True):
    type: _Word
    name: Name | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ResponseTool] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: Name | None = None
    description: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class TextSettings(Struct):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningSettings(Struct):
    effort: _Word | None = None
    summary: Literal["auto"] | None = None
    generate_summary: Literal["auto"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None
    experimental: Refused = None


class ResponseRequest(OpenAiFields, kw_only=True):
    input: str | Annotated[list[Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    tools: list[ResponseTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolSelection | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    include: list[_Word] | None = None
    metadata: dict[str, Any] | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    n: Literal[1] | None = None
    chat_template_kwargs: JsonObject | None = None


class InputTokens(PromptTokens):
    cache_write_tokens: int = 0


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    output_tokens_details: CompletionTokens
    total_tokens: int


class ResponseObject(Struct):
    """`metadata` is the request's, plus `weight_version`. The fields after it repeat the request.
    `usage` is null only in a stream's first events."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[JsonObject]
    usage: ResponseUsage | None
    metadata: JsonObject
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    tools: list[Any]
    tool_choice: Any
    parallel_tool_calls: bool
    text: JsonObject
    reasoning: JsonObject
    truncation: Literal["disabled"] = "disabled"
    previous_response_id: None = None
    background: bool = False
    store: bool = False
    completed_at: int | None = None
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None

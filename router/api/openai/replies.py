"""The shapes of answers, for the OpenAPI document. Tests hold the real ones to them.

The answers themselves are built as dictionaries, where a field can be left out as well as null.
"""

from typing import Any, Literal

from msgspec import Struct


class Problem(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Struct):
    error: Problem


class CompletionTokens(Struct):
    reasoning_tokens: int


class PromptTokens(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokens
    completion_tokens_details: CompletionTokens | None = None


class Metadata(Struct):
    weight_version: str


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"]
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class Completion(Struct):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage
    metadata: Metadata | None = None


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class MadeFunctionCall(Struct):
    name: str
    arguments: str


class MadeToolCall(Struct):
    id: str
    type: Literal["function"]
    function: MadeFunctionCall


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[MadeToolCall] | None = None


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_ids: list[int] | None = None


class ChatCompletion(Struct):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    metadata: Metadata | None = None
    prompt_token_ids: list[int] | None = None


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: PromptTokens
    output_tokens: int
    total_tokens: int


class Response(Struct):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    model: str
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]]
    usage: ResponseUsage
    metadata: Metadata | None = None


class Ending(Struct):
    type: Literal["stop", "length"]
    matched: int | str | None = None
    length: int | None = None


_Entries = list[tuple[float | None, int, str | None]]


class MetaInfo(Struct):
    id: str
    finish_reason: Ending
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    e2e_latency: float
    input_token_logprobs: _Entries | None = None
    output_token_logprobs: _Entries | None = None
    input_top_logprobs: list[_Entries | None] | None = None
    output_top_logprobs: list[_Entries] | None = None
    weight_version: str | None = None


class Generated(Struct):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo


class Tokenized(Struct):
    tokens: list[int | list[int]]
    count: int | list[int]
    max_model_len: int


class Detokenized(Struct):
    """`text` is SGLang's name and `prompt` vLLM's."""

    text: str | list[str]
    prompt: str | list[str]


class Status(Struct):
    status: str


class Flushed(Struct):
    """If any worker failed, the status is 503 and there is an `error` too."""

    flushed: list[str]
    failed: dict[str, str]


Workers = list[dict[str, Any]]

"""The routes that take a body. Both the application and its OpenAPI document are made of these."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from router.api.calls import Call, openai_reader
from router.api.generation import Query
from router.api.openai import replies
from router.api.openai.responses.reader import read_response
from router.api.openai.responses.schema import ResponseRequest
from router.api.openai.schema import ChatRequest, CompletionRequest
from router.api.openai.tokenizing import (
    DetokenizeRequest,
    TokenizeRequest,
    read_detokenize,
    read_tokenize,
)
from router.api.sglang.request import GenerateRequest, read_generate

Read = TypeVar("Read")


class Route(NamedTuple, Generic[Read]):
    summary: str
    read: Callable[[bytes], Read]
    request: type
    reply: Any


GENERATING: dict[str, Route[Call]] = {
    "/v1/chat/completions": Route(
        "A conversation's next message",
        openai_reader(ChatRequest),
        ChatRequest,
        replies.ChatCompletion,
    ),
    "/v1/completions": Route(
        "The continuation of texts or of token ids",
        openai_reader(CompletionRequest),
        CompletionRequest,
        replies.Completion,
    ),
    "/v1/responses": Route(
        "A conversation's next items, in the Responses API",
        read_response,
        ResponseRequest,
        replies.Response,
    ),
    "/generate": Route(
        "A completion in SGLang's form",
        read_generate,
        GenerateRequest,
        replies.Generated | list[replies.Generated],
    ),
}

_TOKENIZE: Route[Query] = Route(
    "The token ids of texts or of a chat", read_tokenize, TokenizeRequest, replies.Tokenized
)
_DETOKENIZE: Route[Query] = Route(
    "The text of token ids", read_detokenize, DetokenizeRequest, replies.Detokenized
)
QUERIES = {
    "/tokenize": _TOKENIZE,
    "/v1/tokenize": _TOKENIZE,
    "/detokenize": _DETOKENIZE,
    "/v1/detokenize": _DETOKENIZE,
}

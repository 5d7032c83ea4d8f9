"""What a generating route makes of a body. Everything else is the same for all such routes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from router.api.answers import Answer
from router.api.http.connection import Connection
from router.api.openai.answers import answer_for
from router.api.openai.schema import AnyRequest
from router.api.openai.unsupported import Unsupported
from router.api.prompts import Prompt, ServedModel


@dataclass(frozen=True, slots=True)
class Call:
    requests: list[AnyRequest]
    """The body, in the terms of the chat or completion route. All name the same model."""
    answer: Callable[[ServedModel, list[Prompt], Connection], Answer]
    names: Mapping[str, str] = field(default_factory=dict)
    """For errors: what the client calls a field of `requests`, where that differs."""


Reader = Callable[[bytes], Call]
"""Raises ApiError. The body's nesting has been checked."""


def openai_reader(shape: type[AnyRequest]) -> Reader:
    unsupported: Unsupported[AnyRequest] = Unsupported(shape)

    def read(body: bytes) -> Call:
        request = unsupported.read(body)
        return Call([request], answer_for(request))

    return read

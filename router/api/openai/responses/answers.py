"""A response, whole or as server-sent events."""

import secrets
import time

import msgspec
from starlette.types import Receive, Scope, Send

from common.wire.messages import FinishReason
from router.api.answers import Answer, Choice, Scored, begin_stream, json_response
from router.api.http.connection import Connection
from router.api.http.errors import ApiError
from router.api.openai.formats import ChatFormat, Json
from router.api.openai.responses.output import Emit, Output
from router.api.openai.responses.schema import ResponseRequest
from router.api.prompts import Prompt, ServedModel
from router.text.tool_parsers.events import Content

_LARGE_BYTES = 16 << 10
_encode = msgspec.json.encode


class _Response(Answer):
    def __init__(
        self,
        request: ResponseRequest,
        model: ServedModel,
        prompts: list[Prompt],
        client: Connection,
        emit: Emit = lambda kind, fields: None,
    ) -> None:
        super().__init__(model, prompts, client)
        self._settings = _settings(request, model, prompts[0])
        self._format = ChatFormat(model.key.name, model.text.pieces)
        self._output = Output(emit)
        self._logprobs: list[msgspec.Raw] = []
        """Of the tokens whose text is still held back."""

    def add(
        self,
        choice: Choice,
        text: str,
        token: int | None,
        scored: Scored | None,
        finish: FinishReason | None,
    ) -> bool:
        thoughts = choice.reasoning_tokens
        events = choice.parse(text, token, finish)
        if scored and choice.reasoning_tokens == thoughts:
            self._logprobs.append(self._format.encoded(scored))
        for event in events:
            self._output.add(event, self._logprobs if isinstance(event, Content) else [])
            self._logprobs = []
        return True

    def _snapshot(self) -> Json:
        return self._settings | {
            "status": "in_progress",
            "output": self._output.items,
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _finish(self, error: ApiError | None) -> Json:
        (choice,) = self.choices
        complete = not error and choice.finish_reason in ("stop", "tool_calls")
        cut_call = choice.parser and choice.parser.calls and not choice.parser.has_whole_calls
        self._output.finish("completed" if complete and not cut_call else "incomplete")
        ending: Json
        if error:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            ending = {"status": "failed", "error": {"code": code, "message": str(error)}}
        elif complete:
            ending = {"status": "completed", "completed_at": int(time.time())}
        else:
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": choice.tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": self.prompt_tokens + choice.tokens,
        }
        metadata = self._settings["metadata"] | self.metadata
        return self._snapshot() | ending | {"usage": usage, "metadata": metadata}


class WholeResponse(_Response):
    async def begin(self, send: Send) -> None:
        """Nothing: the status is not known yet."""

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self.ended.result()
        response = error.response() if error else json_response(_encode(self._finish(None)))
        await response(scope, receive, send)


class StreamedResponse(_Response):
    def __init__(
        self,
        request: ResponseRequest,
        model: ServedModel,
        prompts: list[Prompt],
        client: Connection,
    ) -> None:
        self._events = _Events()
        super().__init__(request, model, prompts, client, self._events.add)

    async def begin(self, send: Send) -> None:
        await begin_stream(send)
        for kind in ("response.created", "response.in_progress"):
            self._events.add(kind, {"response": self._snapshot()})
        self._write()

    def add(
        self,
        choice: Choice,
        text: str,
        token: int | None,
        scored: Scored | None,
        finish: FinishReason | None,
    ) -> bool:
        super().add(choice, text, token, scored, finish)
        return self._write()

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self.ended.result()
        response = self._finish(error)
        if error:
            # The documented event has the fields at its top, and clients raise on `error`.
            fields = {"code": error.code, "message": str(error), "param": error.param}
            self._events.add("error", fields | error.as_dict())
        self._events.add(f"response.{response['status']}", {"response": response})
        await send({"type": "http.response.body", "body": self._events.take()})

    def _write(self) -> bool:
        data = self._events.take()
        # Events that repeat the request or a whole item are no sign of a client that lags.
        if len(data) > _LARGE_BYTES:
            return self.client.write_large_chunk(data)
        return self.client.write_chunk(data) if data else True


class _Events:
    """Numbers and encodes a stream's events."""

    def __init__(self) -> None:
        self._count = 0
        self._unsent: list[bytes] = []

    def add(self, kind: str, fields: Json) -> None:
        data = _encode({"type": kind, "sequence_number": self._count, **fields})
        self._unsent.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))
        self._count += 1

    def take(self) -> bytes:
        data = b"".join(self._unsent)
        self._unsent.clear()
        return data


def _settings(request: ResponseRequest, model: ServedModel, prompt: Prompt) -> Json:
    """The part of a response that repeats its request."""
    sampling, format = prompt.sequence.sampling, request.text and request.text.format
    return {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model.key.name,
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_logprobs": request.top_logprobs or 0,
        "tools": request.tools or [],
        "tool_choice": request.tool_choice or "auto",
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "text": {"format": format or {"type": "text"}},
        "reasoning": {"effort": request.reasoning and request.reasoning.effort, "summary": None},
        "metadata": request.metadata or {},
        "truncation": "disabled",
        "previous_response_id": None,
        "background": False,
        "store": False,
    }

"""A response, whole or as server-sent events."""

import secrets
import time
from itertools import count

import msgspec
from starlette.types import Receive, Scope, Send

from router.api.answers import Answer, Choice, NewToken
from router.api.http.connection import Connection
from router.api.http.errors import ApiError
from router.api.openai.formats import ChatFormat
from router.api.openai.replies import CompletionTokens, TokenLogprob
from router.api.openai.responses.output import Output
from router.api.openai.responses.schema import (
    InputTokens,
    ResponseObject,
    ResponseRequest,
    ResponseUsage,
)
from router.api.prompts import Prompt, ServedModel
from router.api.request.schema import JsonObject
from router.text.tool_parsers.events import Content

_LARGE_BYTES = 16 << 10
_encode = msgspec.json.encode


class ResponseAnswer(Answer):
    def __init__(
        self,
        request: ResponseRequest,
        model: ServedModel,
        prompts: list[Prompt],
        client: Connection,
    ) -> None:
        super().__init__(model, prompts, client)
        self.streams = bool(request.stream)
        self._unsent: list[bytes] = []
        self._event_numbers = count()
        self._output = Output(self._emit)
        self._response = _in_progress(request, model, prompts[0], self._output.items)
        self._format = ChatFormat(model.key.name, model.text.pieces)
        self._logprobs: list[TokenLogprob] = []
        """The logprobs of tokens whose text is still held back."""

    async def begin(self, send: Send) -> None:
        await super().begin(send)
        for kind in ("response.created", "response.in_progress"):
            self._emit(kind, {"response": self._response})
        self._write_events()

    def add(self, choice: Choice, new: NewToken) -> bool:
        thoughts = choice.reasoning_tokens
        events = choice.parse(new)
        if new.scored and choice.reasoning_tokens == thoughts:
            self._logprobs.append(self._format.token_logprob(new.scored))
        for event in events:
            self._output.add(event, self._logprobs if isinstance(event, Content) else [])
            self._logprobs = []
        return self._write_events()

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.streams:
            whole = await self.whole_response(lambda: self._finish(None))
            return await whole(scope, receive, send)
        response = self._finish(error := self.ended.result())
        if error:
            # OpenAI documents these fields at the top level, but its client looks for `error`.
            fields = {"code": error.code, "message": str(error), "param": error.param}
            self._emit("error", {**fields, "error": error.problem})
        self._emit(f"response.{response.status}", {"response": response})
        await send({"type": "http.response.body", "body": b"".join(self._unsent)})

    def _emit(self, kind: str, fields: JsonObject) -> None:
        if self.streams:
            data = _encode({"type": kind, "sequence_number": next(self._event_numbers), **fields})
            self._unsent.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def _write_events(self) -> bool:
        data, self._unsent = b"".join(self._unsent), []
        # A large event repeats the request or a whole item, and must not count as unread backlog.
        if len(data) > _LARGE_BYTES:
            return self.client.write_large_chunk(data)
        return self.client.write_chunk(data) if data else True

    def _finish(self, error: ApiError | None) -> ResponseObject:
        response = self._response
        (choice,) = self.choices
        complete = not error and choice.finish_reason in ("stop", "tool_calls")
        cut_call = choice.parser and choice.parser.calls and not choice.parser.has_whole_calls
        self._output.finish("completed" if complete and not cut_call else "incomplete")
        if error:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            response.status, response.error = "failed", {"code": code, "message": str(error)}
        elif complete:
            response.status, response.completed_at = "completed", int(time.time())
        else:
            response.status = "incomplete"
            response.incomplete_details = {"reason": "max_output_tokens"}
        response.usage = ResponseUsage(
            self.prompt_tokens,
            InputTokens(self.cached_tokens),
            choice.tokens,
            CompletionTokens(choice.reasoning_tokens),
            self.prompt_tokens + choice.tokens,
        )
        response.metadata = response.metadata | {"weight_version": self.weight_version}
        return response


def _in_progress(
    request: ResponseRequest, model: ServedModel, prompt: Prompt, output: list[JsonObject]
) -> ResponseObject:
    sampling, format = prompt.sequence.sampling, request.text and request.text.format
    return ResponseObject(
        id=f"resp_{secrets.token_hex(12)}",
        object="response",
        created_at=int(time.time()),
        model=model.key.name,
        status="in_progress",
        output=output,
        usage=None,
        metadata=request.metadata or {},
        instructions=request.instructions,
        max_output_tokens=request.max_output_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_logprobs=request.top_logprobs or 0,
        tools=request.tools or [],
        tool_choice=request.tool_choice or "auto",
        parallel_tool_calls=request.parallel_tool_calls is not False,
        text={"format": format or {"type": "text"}},
        reasoning={"effort": request.reasoning and request.reasoning.effort, "summary": None},
    )

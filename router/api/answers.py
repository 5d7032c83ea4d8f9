"""Turns a sequence's tokens into the client's answer, whole or as server-sent events.

`on_token` runs once for every token that the cluster generates, and sets the router's speed.
"""

import asyncio
import time
from abc import ABC, abstractmethod

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from common.wire.messages import FinishReason, Logprobs
from router.api.connection import Connection
from router.api.errors import ApiError
from router.api.formats import Format, Json, Scored
from router.api.schema import GenerationRequest
from router.core.actions import AbortReason
from router.core.sequence import Sequence
from router.text.detokenizer import Detokenizer
from router.text.stops import StopMatcher

_encode = msgspec.json.encode
_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class Answer(ABC):
    def __init__(self, request: GenerationRequest, sequence: Sequence, format: Format) -> None:
        self.ended: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()
        self.tokens = 0
        self.first_token_at = 0.0
        self._sequence = sequence
        self._format = format
        self._with_ids = bool(request.return_token_ids)
        self._with_logprobs = sequence.sampling.logprobs is not None
        self._detokenizer = Detokenizer(format.pieces, format.continues_prompt)
        self._stops = StopMatcher(stops) if (stops := request.stop_strings) else None
        self._characters = 0

    def on_token(
        self, token: int | None, logprobs: Logprobs | None, finish: FinishReason | None
    ) -> bool:
        text, scored = "", None
        if token is not None:
            if not self.tokens:
                self.first_token_at = time.monotonic()
            self.tokens += 1
            if finish != "stop":
                text = self._detokenizer.push(token)
            if logprobs:
                scored = Scored(token, logprobs, self._characters)
                self._characters += len(text)
        if stops := self._stops:
            text = stops.push(text)
            if stops.stopped:
                finish = "stop"
            elif finish:
                text += stops.held
        wanted = self._add(text, token, scored, finish)
        if finish:
            self.end(None)
            return False
        return wanted

    def on_abort(self, reason: AbortReason, detail: str) -> None:
        self.end(ApiError.of_abort(reason, detail))

    def end(self, error: ApiError | None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)

    @abstractmethod
    async def begin(self, send: Send) -> None:
        """Send what goes ahead of the tokens."""

    @abstractmethod
    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send what is left, once `ended` is done."""

    @abstractmethod
    def _add(
        self, text: str, token: int | None, scored: Scored | None, finish: FinishReason | None
    ) -> bool:
        """Pass on one token's text. False if the client is gone."""

    def _choice(
        self, text: Json, tokens: list[int], scored: list[Scored], finish: FinishReason | None
    ) -> Json:
        logprobs = self._format.logprobs(scored) if self._with_logprobs else None
        ids = {"token_ids": tokens} if self._with_ids else {}
        return {"index": 0, **text, "logprobs": logprobs, "finish_reason": finish, **ids}

    def _usage(self) -> Json:
        prompt = len(self._sequence.prompt)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self.tokens,
            "total_tokens": prompt + self.tokens,
        }


class WholeAnswer(Answer):
    def __init__(self, request: GenerationRequest, sequence: Sequence, format: Format) -> None:
        super().__init__(request, sequence, format)
        self._texts: list[str] = []
        self._scored: list[Scored] = []
        self._finish: FinishReason | None = None

    async def begin(self, send: Send) -> None:
        """Nothing: the status is not known yet."""

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error := self.ended.result():
            return await error.response()(scope, receive, send)
        # Laying out thousands of logprobs would hold up every stream.
        body = await asyncio.to_thread(self._body) if len(self._scored) > 64 else self._body()
        await Response(body, media_type="application/json")(scope, receive, send)

    def _add(
        self, text: str, token: int | None, scored: Scored | None, finish: FinishReason | None
    ) -> bool:
        self._texts.append(text)
        if scored:
            self._scored.append(scored)
        self._finish = finish
        return True

    def _body(self) -> bytes:
        text = self._format.whole("".join(self._texts))
        tokens = self._sequence.output[: self.tokens]
        choice = self._choice(text, tokens, self._scored, self._finish)
        return _encode(self._format.envelope([choice], streamed=False) | {"usage": self._usage()})


class StreamedAnswer(Answer):
    def __init__(
        self, request: GenerationRequest, sequence: Sequence, format: Format, client: Connection
    ) -> None:
        super().__init__(request, sequence, format)
        self._write = client.write_chunk
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._plain = not (self._with_ids or self._with_logprobs)
        self._first = True
        # Most events differ only in their text, so the rest is encoded once. The text comes after
        # the model's name, the only other string that could look like the marker.
        sample = self._event([self._choice(format.delta("\0", first=False), [], [], None)])
        self._before, _, self._after = sample.rpartition(_encode("\0"))

    async def begin(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self.ended.result()
        body = b"data: %b\n\n%b" % (error.body(), _DONE) if error else b""
        await send({"type": "http.response.body", "body": body})

    def _add(
        self, text: str, token: int | None, scored: Scored | None, finish: FinishReason | None
    ) -> bool:
        if self._plain and not (self._first or finish):
            return self._write(self._before + _encode(text) + self._after)
        delta, self._first = self._format.delta(text, self._first), False
        tokens = [] if token is None else [token]
        events = self._event([self._choice(delta, tokens, [scored] if scored else [], finish)])
        if finish:
            events += (self._event([], self._usage()) if self._with_usage else b"") + _DONE
        return self._write(events)

    def _event(self, choices: list[Json], usage: Json | None = None) -> bytes:
        chunk = self._format.envelope(choices, streamed=True)
        if self._with_usage:
            chunk["usage"] = usage
        return b"data: %b\n\n" % _encode(chunk)

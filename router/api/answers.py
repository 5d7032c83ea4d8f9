"""What the answers of all generating routes share: their choices, from tokens to text.

`Choice.on_token` runs once for every token that the cluster generates, and sets the router's speed.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Literal, NamedTuple, TypeVar, cast

import msgspec
from starlette.types import Receive, Scope, Send

from common.telemetry.logs import about
from common.wire.messages import FinishReason, Logprobs
from router.api.http.connection import Connection
from router.api.prompts import Prompt
from router.api.request.tools import CustomCalls
from router.core.actions import AbortReason
from router.core.sequence import RoutedSequence
from router.errors import ApiError, Error, Unavailable, json_response
from router.store.base import Store
from router.text.grammar.compiler import CutOutput
from router.text.stops import StopMatcher
from router.text.tool_parsers.events import Content, Event

MAX_KEPT_TOKENS = 4_000_000
"""Over all choices of an answer that the router holds until its end."""
MAX_KEPT_LOGPROBS = 1_000_000
"""Each alternative counts as one, like the token's own."""
MAX_STREAMED_TOKENS = 16_000_000
"""A stream's token ids also stay in the router, for another worker to continue from."""
INLINE_TOKENS = 8192
INLINE_LOGPROBS = 64
"""A whole answer with more is written on a thread, or it would hold up every stream."""

DONE = b"data: [DONE]\n\n"
_LARGE_EVENT_BYTES = 16 << 10
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)

ChatFinishReason = Literal["stop", "length", "tool_calls"]
Reply = TypeVar("Reply")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class SizeLimit:
    """How long an answer may grow, so that one request cannot take the router's memory."""

    tokens: int
    """Over all choices."""
    described: str
    remedy: str

    @classmethod
    def of(cls, prompts: list[Prompt], keeps_output: bool) -> "SizeLimit":
        if not keeps_output:
            described = f"{MAX_STREAMED_TOKENS} tokens"
            return cls(MAX_STREAMED_TOKENS, described, "ask for fewer choices or tokens")
        remedy = "stream it as a chat or a completion, or ask for fewer choices"
        if (alternatives := prompts[0].request.alternatives()) is None:
            return cls(MAX_KEPT_TOKENS, f"{MAX_KEPT_TOKENS} tokens", f"{remedy} or tokens")
        described = f"{MAX_KEPT_LOGPROBS} logprobs, at {1 + alternatives} for each token"
        tokens = MAX_KEPT_LOGPROBS // (1 + alternatives)
        return cls(tokens, described, f"{remedy}, tokens or top logprobs")

    def error(self) -> ApiError:
        message = f"the answer would have more than {self.described}: {self.remedy}"
        return ApiError(400, message, code="answer_too_large")


def _least_tokens(prompt: Prompt, pool_tokens: int) -> int:
    """How long each choice is sure to be. Most end long before their token limit."""
    sequence = prompt.sequence
    if prompt.grammar:
        return 0
    may_stop = sequence.sampling.stop_token_ids or sequence.has_stop_strings
    least = sequence.sampling.min_tokens if may_stop else sequence.max_new_tokens
    return min(least, pool_tokens - len(prompt.tokens))  # It also ends when it fills a pool.


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs
    offset: int
    """Where the token starts in the generated text."""


class NewToken(msgspec.Struct, gc=False):
    """What one token adds to a choice. `token` is None if the choice ends without one."""

    text: str
    token: int | None
    scored: Scored | None
    finish: FinishReason | None


class Choice:
    """Turns one sequence's tokens into text for its answer, up to any stop string."""

    def __init__(
        self, answer: "Answer", index: int, prompt: Prompt, sequence: RoutedSequence
    ) -> None:
        self.index, self.prompt, self.sequence = index, prompt, sequence
        self.tokens = 0
        self.reasoning_tokens = 0
        self.finish: FinishReason | None = None
        self.is_cut = False
        """Whether a stop string or token ended it before its grammar was satisfied."""
        self.is_aborted = False
        self.parser = prompt.plan.parser() if prompt.plan else None
        """None if all of the text is content."""
        request = prompt.request
        self._custom = CustomCalls(names) if (names := request.custom_tool_names()) else None
        self.stops = StopMatcher(stops) if (stops := request.stop_strings) else None
        self._min_tokens = request.min_tokens or 0
        self._answer = answer
        self._detokenizer = prompt.detokenizer()
        self._characters = 0
        self._texts: list[str] | None = None
        """With a grammar, the text so far, to check at a stop whether it is complete."""
        if prompt.grammar:
            # A token that the grammar counts as text must reach the client, even a special one.
            special = answer.model.text.grammars.special_texts
            self._detokenizer.pieces = self._detokenizer.pieces.skipping_only(special)
            self._texts = []

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.output[: self.tokens]

    @property
    def finish_reason(self) -> ChatFinishReason | None:
        """As OpenAI names it, once the last text has been parsed."""
        called = self.finish == "stop" and self.parser and self.parser.has_whole_calls
        return "tool_calls" if called else "length" if self.is_cut else self.finish

    def parse(self, new: NewToken) -> list[Event]:
        """Split text into reasoning, content and tool calls. Call it once for each `Answer.add`."""
        if not (parser := self.parser):
            return [Content(new.text)] if new.text else []
        was_thinking = parser.thinking
        events = parser.push(new.text)
        self.reasoning_tokens += new.token is not None and (was_thinking or parser.thinking)
        if new.finish == "stop" and parser.thinking and self.prompt.grammar:
            self.is_cut = True  # A regex matched a spelled `<think>`, and no answer followed.
        events = events + parser.finish() if new.finish else events
        return list(map(self._custom.convert, events)) if self._custom else events

    def on_token(
        self, token: int | None, logprobs: Logprobs | None, finish: FinishReason | None
    ) -> bool:
        if not self.tokens:
            if not self._begin(logprobs):
                return False
            if self.prompt.request.token_limit == 0:
                token, finish = None, "length"
        answer, text, scored = self._answer, "", None
        if token is not None:
            if not answer.tokens_left:
                answer.end(answer.size_limit.error())
                return False
            answer.tokens_left -= 1
            self.tokens += 1
            if finish != "stop":
                text = self._detokenizer.push(token)
            if logprobs:
                scored = Scored(token, logprobs, self._characters)
                self._characters += len(text)
        if stops := self.stops:
            skipped = ""
            if token is not None and finish != "stop" and not text:
                skipped = self._detokenizer.pieces.skipped(token)
            text = stops.push(text, skipped, self.tokens > self._min_tokens)
            if stops.matched:
                finish = "stop"
            elif finish:
                text += stops.held
        new = NewToken(text, token, scored, finish)
        if self._texts is not None:
            self._texts.append(text)
            if finish == "stop" and token is not None and not self._is_ended_by_grammar(token):
                answer.queue_check(partial(self._finish_once_checked, new))
                return False
        return self._pass_on(new)

    def on_abort(self, reason: AbortReason, detail: str) -> None:
        if reason == "aborted":
            return self.end_early()
        # Clients retry a 5xx by themselves, and a poison request would then crash more workers.
        status = {"rejected": 400, "poison": 422}.get(reason, 503)
        self._answer.end(ApiError(status, detail, code=reason))

    def end_early(self) -> None:
        """For /abort_request, once no more tokens come: end as if this were the token limit."""
        if self.finish or self._answer.is_over:
            return
        if self.prompt.sequence.sampling.score_prompt and self.prompt.scores is None:
            message = "the request was aborted before its prompt was scored"
            return self._answer.end(ApiError(400, message, code="aborted"))
        self.is_aborted = True
        self._pass_on(NewToken(self.stops.held if self.stops else "", None, None, "length"))

    def _is_ended_by_grammar(self, token: int) -> bool:
        """Workers allow the model's special end tokens only where the grammar is satisfied."""
        text = self._answer.model.text
        if (self.stops and self.stops.matched) or token not in text.defaults.stop_token_ids:
            return False
        return text.pieces.skipped(token) in text.grammars.special_texts

    async def _finish_once_checked(self, new: NewToken) -> None:
        answer, grammar = self._answer, self.sequence.sampling.grammar
        output = CutOutput(grammar or "", self.token_ids, "".join(self._texts or ()))
        try:
            self.is_cut = not await answer.model.text.grammars.is_whole(output)
        except Unavailable as error:
            return answer.end(error)
        if not answer.is_over and not self.is_aborted:
            self._pass_on(new)

    def _pass_on(self, new: NewToken) -> bool:
        self.finish = new.finish
        try:
            wanted = self._answer.add(self, new)
        except Exception:  # Raising would lose the step's tokens for other streams too.
            origin = self.sequence.origin
            log.exception("cannot write an answer", extra=about(origin.request_id, origin.trace_id))
            self._answer.end(ApiError(500, "the router failed to write the answer: see its log"))
            return False
        if new.finish:
            self._answer.count_finish()
            return False
        return wanted

    def _begin(self, logprobs: Logprobs | None) -> bool:
        self._answer.first_token_at = self._answer.first_token_at or time.monotonic()
        if self.sequence.sampling.score_prompt:
            scores = (logprobs.prompt if logprobs else None) or []
            if len(scores) != len(self.prompt.tokens) - 1:
                self.on_abort("unavailable", "a worker did not score the prompt's tokens")
                return False
            self.prompt.scores = scores
        return True


class Answer(ABC):
    """The reply to one request, in one route's format. It ends when all its choices have, or with
    the first error."""

    streams = False
    keeps_output = True
    """Whether it holds all text and logprobs until its end, as any that is not streamed does."""

    def __init__(self, prompts: list[Prompt], client: Connection) -> None:
        self.size_limit = SizeLimit.of(prompts, self.keeps_output)
        pool_tokens = prompts[0].model.limits.pool_tokens
        least = sum(_least_tokens(each, pool_tokens) * each.choice_count for each in prompts)
        if least > self.size_limit.tokens:
            raise self.size_limit.error()
        self.tokens_left = self.size_limit.tokens
        self.model, self.prompts, self.client = prompts[0].model, prompts, client
        self.ended: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()
        self.first_token_at = 0.0
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        pairs = [(p, sequence) for p in prompts for sequence in p.sequence.choices(p.choice_count)]
        self.choices = [Choice(self, index, *pair) for index, pair in enumerate(pairs)]
        self._unfinished = len(self.choices)
        self._checks: set[asyncio.Task[None]] = set()
        self._checking = asyncio.Lock()

    @property
    def is_over(self) -> bool:
        return self.ended.done() or self.client.closed.done()

    @property
    def tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        return sum(prompt.cached_tokens for prompt in self.prompts)

    @property
    def weight_version(self) -> str:
        """The newest. Once the answer has a token, only an update in a pause changes it."""
        return self.prompts[0].sequence.model.version

    def ids_of(self, choice: Choice) -> list[str]:
        """What /abort_request may call a choice, besides its request's X-Request-Id."""
        return []

    def queue_check(self, check: Callable[[], Awaitable[None]]) -> None:
        """Queue a check against the grammar. They run one at a time, so that a request occupies at
        most one grammar compiler."""

        async def run() -> None:
            async with self._checking:
                if not self.is_over:
                    await check()

        self._checks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._checks.discard)

    def count_finish(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self.end(None)

    def end(self, error: ApiError | None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)

    async def begin(self, send: Send) -> None:
        """Send a stream's status. Its events then go through `Connection.write_chunk`."""
        if self.streams:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    @abstractmethod
    def add(self, choice: Choice, new: NewToken) -> bool:
        """Pass on one token's text, without blocking. False if the client is gone."""

    async def save(self, store: Store) -> ApiError | None:
        """Store a finished answer, if its route does. The client sees its end only afterwards."""
        return None

    async def conclude(
        self, error: ApiError | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Send what is left, once `ended` is done."""
        if self.streams:
            await send({"type": "http.response.body", "body": await self.last_events(error)})
        elif error:
            await error.response()(scope, receive, send)
        else:
            await json_response(await self._build(self.reply))(scope, receive, send)

    async def _build(self, whole: Callable[[], Reply]) -> Reply:
        """Run work that grows with the answer, on a thread if the answer is large."""
        request = self.prompts[0].request
        most = INLINE_TOKENS if request.alternatives() is None else INLINE_LOGPROBS
        large = request.echoes or self.tokens > most or self.prompts[0].sequence.recording
        return await asyncio.to_thread(whole) if large else whole()

    def reply(self) -> object:
        """The JSON of an answer that is not streamed. May run on any thread."""
        raise NotImplementedError

    async def last_events(self, error: ApiError | None) -> bytes:
        """The end of a stream."""
        return event(Error(error.problem)) + DONE if error else DONE


class TypedEvents:
    """Collects a stream's events in the form that responses and Anthropic's messages share."""

    def __init__(self, streams: bool, numbered: bool = False) -> None:
        self.unsent: list[bytes] = []
        self._streams = streams
        self._numbers = count() if numbered else None

    def emit(self, kind: str, fields: Mapping[str, object]) -> None:
        """The fields are encoded at once, so the caller may go on changing them."""
        if self._streams:
            number = {"sequence_number": next(self._numbers)} if self._numbers else {}
            data = msgspec.json.encode({"type": kind, **number, **fields})
            self.unsent.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def write(self, client: Connection) -> bool:
        """False if the client is gone."""
        data, self.unsent = b"".join(self.unsent), []
        # A large event repeats the request or a whole item, and must not count as unread backlog.
        if len(data) > _LARGE_EVENT_BYTES:
            return client.write_large_chunk(data)
        return client.write_chunk(data) if data else True


def event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def encoded(value: Reply) -> Reply:
    """The value as finished JSON, which msgspec copies into any reply that contains it.

    That takes less memory. It also lets a thread encode a large reply in parts, since msgspec keeps
    the GIL for a whole call.
    """
    return cast(Reply, msgspec.Raw(msgspec.json.encode(value)))

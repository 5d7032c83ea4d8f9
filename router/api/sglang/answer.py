"""The answer of /generate. Each event of its stream has the whole output so far."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from common.wire.messages import FinishReason, Logprobs
from router.api.answers import (
    Answer,
    Choice,
    Scored,
    begin_stream,
    end_stream,
    event,
    json_response,
)
from router.api.http.connection import Connection
from router.api.openai.formats import LOWEST_LOGPROB, CompletionFormat, Json
from router.api.prompts import Prompt, ServedModel

ENTRIES_PER_TOKEN = 256
"""Events are spaced so that they repeat at most so many ids and logprobs for each new token.
Otherwise a stream's cost would grow with the square of its length."""

_encode = msgspec.json.encode
_Entry = tuple[float | None, int, str | None]


@dataclass(frozen=True)
class Report:
    """What the client wants to be told."""

    stream: bool
    as_list: bool
    ids: list[str] | None
    scores_from: int
    with_text: bool
    interval: int = 1
    """The fewest tokens between two events, after the first."""


@dataclass(slots=True)
class _Output:
    id: str
    texts: list[str] = field(default_factory=list)
    logprobs: list[_Entry] = field(default_factory=list)
    top_logprobs: list[list[_Entry]] = field(default_factory=list)
    next_event: int = 1
    """The number of tokens from which another event is due."""
    ended_at: float = 0.0


class GenerateAnswer(Answer):
    def __init__(
        self, report: Report, model: ServedModel, prompts: list[Prompt], client: Connection
    ) -> None:
        super().__init__(model, prompts, client)
        self._report = report
        self._started = time.monotonic()
        self._name = CompletionFormat(model.key.name, model.text.pieces).name
        ids = report.ids or []
        given = dict(zip(prompts, ids * len(prompts) if len(ids) == 1 else ids, strict=False))
        self._outputs = [
            _Output(given.get(c.prompt) or secrets.token_hex(16)) for c in self.choices
        ]
        self._alternatives = prompts[0].request.alternatives()

    async def begin(self, send: Send) -> None:
        if self._report.stream:
            await begin_stream(send)

    def add(
        self,
        choice: Choice,
        text: str,
        token: int | None,
        scored: Scored | None,
        finish: FinishReason | None,
    ) -> bool:
        output = self._outputs[choice.index]
        output.texts.append(text)
        if scored:
            output.logprobs.append(self._entry(scored.logprobs.chosen, scored.token))
            output.top_logprobs.append(self._top(scored.logprobs))
        if finish:
            output.ended_at = time.monotonic()
        if not self._report.stream:
            return True
        if finish:
            # With logprobs it may be large, and is left for a thread.
            if self._alternatives is None:
                self.client.write_large_chunk(event(self._result(choice)))
        elif choice.tokens >= output.next_event and not self.client.is_behind:
            entries = choice.tokens * (1 if self._alternatives is None else 2 + self._alternatives)
            gap = max(1 + entries // ENTRIES_PER_TOKEN, self._report.interval)
            output.next_event = choice.tokens + gap
            return self.client.write_chunk(event(self._result(choice)))
        return True

    async def conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        error, scored = self.ended.result(), self._alternatives is not None
        if self._report.stream:
            results = await asyncio.to_thread(self._results) if scored and not error else []
            return await end_stream(send, error, b"".join(map(event, results)))
        if error:
            return await error.response()(scope, receive, send)
        results = await asyncio.to_thread(self._results) if scored else self._results()
        body = _encode(results if self._report.as_list else results[0])
        await json_response(body)(scope, receive, send)

    def _results(self) -> list[msgspec.Raw]:
        return [self._result(choice) for choice in self.choices]

    def _result(self, choice: Choice) -> msgspec.Raw:
        output = self._outputs[choice.index]
        output.texts = ["".join(output.texts)]
        meta: Json = {
            "id": output.id,
            "finish_reason": _finish_reason(choice),
            "prompt_tokens": len(choice.prompt.tokens),
            "completion_tokens": choice.tokens,
            "cached_tokens": choice.prompt.cached_tokens,
            **self.metadata,
        }
        if self._alternatives is not None:
            meta["output_token_logprobs"] = output.logprobs
            if self._alternatives:
                meta["output_top_logprobs"] = output.top_logprobs
            if choice.finish:
                meta |= self._prompt_scores(choice.prompt)
        if choice.finish:
            meta["e2e_latency"] = output.ended_at - self._started
        index = {"index": choice.index} if self._report.stream and self._report.as_list else {}
        result = {"text": output.texts[0], "output_ids": choice.token_ids, "meta_info": meta}
        # Encoding keeps the GIL, so it is done a choice at a time.
        return msgspec.Raw(_encode(result | index))

    def _prompt_scores(self, prompt: Prompt) -> Json:
        """As in SGLang, the first token reported has no score, wherever in the prompt it is."""
        start = len(prompt.tokens) - 1 if prompt.scores is None else self._report.scores_from
        tokens, scores = prompt.tokens[start:], (prompt.scores or [])[start:]
        entries = [self._entry(None, token) for token in tokens[:1]]
        entries += [self._entry(s.chosen, t) for s, t in zip(scores, tokens[1:], strict=True)]
        if not self._alternatives:
            return {"input_token_logprobs": entries}
        tops: list[Any] = [None, *map(self._top, scores)]
        return {"input_token_logprobs": entries, "input_top_logprobs": tops[: len(tokens)]}

    def _top(self, logprobs: Logprobs) -> list[_Entry]:
        return list(map(self._entry, logprobs.top_values, logprobs.top_tokens))

    def _entry(self, logprob: float | None, token: int) -> _Entry:
        text = self._name(token) if self._report.with_text else None
        return None if logprob is None else max(LOWEST_LOGPROB, logprob), token, text


def _finish_reason(choice: Choice) -> Json | None:
    if choice.finish_reason == "stop":
        by_string = choice.stops and choice.stops.matched
        return {"type": "stop", "matched": by_string or choice.token_ids[-1]}
    return {"type": "length", "length": choice.tokens} if choice.finish else None

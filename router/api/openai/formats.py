"""Builds the parts of an OpenAI answer: its message, its logprobs and its echoed prompt."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from common.wire.messages import Logprobs
from router.api.answers import Scored, encoded
from router.api.openai import replies
from router.api.prompts import Prompt
from router.text.detokenizer import Detokenizer, Pieces
from router.text.tool_parsers.events import Arguments, CallBegun, Content, Event

LOWEST_LOGPROB = -9999.0
"""JSON has neither infinity nor NaN. As the first argument of `max`, this replaces both."""


def token_logprob(pieces: Pieces, scored: Scored) -> replies.TokenLogprob:
    """One entry of a chat's or a response's logprobs."""

    def fields(token: int, logprob: float) -> tuple[str, float, list[int]]:
        return pieces.name(token), max(LOWEST_LOGPROB, logprob), list(pieces.raw(token))

    top = [replies.Alternative(*fields(*pair)) for pair in _top(scored.logprobs)]
    return encoded(replies.TokenLogprob(*fields(scored.token, scored.logprobs.chosen), top))


def completion_logprobs(
    pieces: Pieces, rows: Iterable[tuple[int, Logprobs | None, int]]
) -> replies.CompletionLogprobs:
    """Each row is like a `Scored`, but the first token of a prompt has no logprobs."""
    columns = replies.CompletionLogprobs([], [], [], [])
    for token, scores, offset in rows:
        columns.tokens.append(pieces.name(token))
        columns.token_logprobs.append(max(LOWEST_LOGPROB, scores.chosen) if scores else None)
        columns.top_logprobs.append(_alternatives(pieces, scores) if scores else None)
        columns.text_offset.append(offset)
    return columns


class Echo(NamedTuple):
    """A prompt as the beginning of its own answer."""

    text: str
    logprobs: replies.CompletionLogprobs | None

    @classmethod
    def of(cls, prompt: Prompt) -> "Echo":
        """Takes time in proportion to the prompt, so it runs on a thread."""
        if prompt.text is not None and prompt.scores is None:
            return cls(prompt.text, None)
        pieces = plain = prompt.model.text.pieces
        if prompt.text is None and prompt.request.skip_special_tokens is False:
            pieces = pieces.showing(pieces.special_texts)
        detokenizer = Detokenizer(pieces, continues_prompt=False)
        texts, offsets, at = [], [], 0
        for token in prompt.tokens:
            text = detokenizer.push(token)
            if prompt.text and not pieces[token]:
                # The text has a special token only if the client wrote it, not the tokenizer.
                name = plain.name(token)
                text = name if prompt.text.startswith(name, at) else ""
            texts.append(text)
            offsets.append(at)
            at += len(text)
        whole = "".join(texts) if prompt.text is None else prompt.text
        if prompt.scores is None:
            return cls(whole, None)
        offsets = [min(offset, len(whole)) for offset in offsets]
        rows = zip(prompt.tokens, [None, *prompt.scores], offsets, strict=True)
        return cls(whole, completion_logprobs(plain, rows))

    def put_before(self, choice: replies.CompletionChoice) -> None:
        choice.text = self.text + choice.text
        if (own := self.logprobs) and (output := choice.logprobs):
            output.tokens[:0] = own.tokens
            output.token_logprobs[:0] = own.token_logprobs
            output.top_logprobs[:0] = own.top_logprobs
            shifted = [len(self.text) + at for at in output.text_offset]
            output.text_offset = own.text_offset + shifted


def message_delta(events: Sequence[Event], first: bool = False) -> replies.MessageDelta:
    content, reasoning = [], []
    begun: dict[int, CallBegun] = {}
    arguments: defaultdict[int, list[str]] = defaultdict(list)
    for event in events:
        if isinstance(event, Content):
            content.append(event.text)
        elif isinstance(event, CallBegun):
            begun[event.index] = event
        elif isinstance(event, Arguments):
            arguments[event.index].append(event.text)
        else:
            reasoning.append(event.text)
    calls = []
    for index in sorted({*begun, *arguments}):
        call = replies.ToolCallDelta(index, replies.FunctionDelta(None, "".join(arguments[index])))
        if start := begun.get(index):
            call.id, call.type, call.function.name = start.id, "function", start.name
        calls.append(call)
    return replies.MessageDelta(
        role="assistant" if first else None,
        content="".join(content) if content else None,
        reasoning_content="".join(reasoning) if reasoning else None,
        tool_calls=calls or None,
    )


def whole_message(events: Sequence[Event]) -> replies.AssistantMessage:
    said = message_delta(events)
    message = replies.AssistantMessage("assistant", said.content or "", said.reasoning_content)
    if said.tool_calls:
        message.content = said.content or None
        message.tool_calls = list(map(_whole_call, said.tool_calls))
    return message


def _whole_call(call: replies.ToolCallDelta) -> replies.MadeToolCall:
    function = replies.MadeFunctionCall(call.function.name or "", call.function.arguments or "")
    return replies.MadeToolCall(call.id or "", "function", function)


def _alternatives(pieces: Pieces, logprobs: Logprobs) -> dict[str, float]:
    named: dict[str, float] = {}
    for token, value in _top(logprobs):
        named.setdefault(pieces.name(token), max(LOWEST_LOGPROB, value))
    return named


def _top(logprobs: Logprobs) -> list[tuple[int, float]]:
    return list(zip(logprobs.top_tokens, logprobs.top_values, strict=False))

"""Answers of the `openai` client, streamed or not, as a list of choices in one shape."""

from collections import defaultdict
from dataclasses import dataclass, field

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.client import MODEL_NAME

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass
class Completed:
    text: str = ""
    finish_reason: str | None = None
    ids: list[int] = field(default_factory=list)
    logprobs: dict[str, list] = field(default_factory=lambda: defaultdict(list))


def complete(router, stream, prompt, **fields):
    """The choices in the order of their indices, and the usage. Greedy unless told otherwise."""
    body = {"temperature": 0, "return_token_ids": True, **fields}
    answer = router.client.openai.completions.create(
        model=MODEL_NAME, prompt=prompt, extra_body=body, **(_STREAMED if stream else {})
    )
    choices = defaultdict(Completed)
    for chunk in answer if stream else [answer]:
        for part in chunk.choices:
            choice = choices[part.index]
            assert choice.finish_reason is None, "a chunk came after the finish reason"
            choice.text += part.text
            choice.ids += getattr(part, "token_ids", [])
            choice.finish_reason = part.finish_reason
            for name, column in part.logprobs or ():
                choice.logprobs[name] += column
    assert sorted(choices) == list(range(len(choices)))
    return [choices[index] for index in sorted(choices)], chunk.usage


def chat(router, stream, messages="Hello", **fields):
    """A stream is put together by the client's own code."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    answer = router.client.openai.chat.completions.create(
        model=MODEL_NAME,
        messages=messages,
        extra_body={"temperature": 0, **fields},
        **(_STREAMED if stream else {}),
    )
    if not stream:
        return answer
    state = ChatCompletionStreamState()
    for chunk in answer:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens

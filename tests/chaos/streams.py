"""Streamed requests, read with little enough work that the client does not set the pace."""

import json
import time
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from random import Random, choice
from uuid import uuid4

HANG_SECONDS = 120
"""A stream that is silent for this long has failed."""


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int
    seed: int | None
    """None is greedy. With a seed, the temperature is 1."""


@dataclass
class Answer:
    request: Request
    tokens: list[int] = field(default_factory=list)
    error: str | None = "the stream ended without [DONE]"
    longest_pause: float = 0.0
    """Before a token, the first included."""


def make_requests(reference, count, longest_prompt, longest_output, random: Random):
    """Every other one is greedy."""
    return [
        Request(
            tuple(reference.random_prompt(random.randint(1, longest_prompt), random.random())),
            random.randint(1, longest_output),
            random.getrandbits(32) if index % 2 else None,
        )
        for index in range(count)
    ]


def ask(address, request):
    answer = Answer(request)
    body = {
        "prompt": request.prompt,
        "max_tokens": request.max_tokens,
        "temperature": 0 if request.seed is None else 1,
        "seed": request.seed,
        "top_p": 1,
        "top_k": 0,
        "ignore_eos": True,
        "stream": True,
        # Requests repeat, so without new salts there would soon be no hand-offs to disturb.
        "cache_salt": choice(["shared", uuid4().hex]),
        "return_token_ids": True,
    }
    try:
        with closing(HTTPConnection(address, timeout=HANG_SECONDS)) as connection:
            began = time.monotonic()
            connection.request("POST", "/v1/completions", json.dumps(body))
            response = connection.getresponse()
            if response.status == 200:
                _read_events(response, answer, began)
            else:
                answer.error = f"status {response.status}: {response.read().decode()}"
    except (OSError, HTTPException) as error:
        answer.error = repr(error)
    return answer


def _read_events(response, answer, last_token_at):
    for line in response:
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            answer.error = None
        elif line.startswith(b"data:"):
            event = json.loads(data)
            if "error" in event:
                answer.error = event["error"]["message"]
                return
            if tokens := [t for choice in event["choices"] for t in choice.get("token_ids") or []]:
                now = time.monotonic()
                answer.tokens += tokens
                answer.longest_pause = max(answer.longest_pause, now - last_token_at)
                last_token_at = now

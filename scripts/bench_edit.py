"""A copy-and-edit task, which prompt lookup speeds up: `python scripts/bench_edit.py [URL]`.

The model is asked to rename a parameter in functions of Python's library, one request at a time.
The start of each answer is given, since a small model would otherwise copy without editing.
"""

import colorsys
import hashlib
import heapq
import inspect
import shlex
import statistics
import sys
import textwrap
import time
from collections.abc import Callable
from uuid import uuid4

import httpx

FUNCTIONS = (
    *(colorsys.rgb_to_hsv, colorsys.hls_to_rgb, colorsys.rgb_to_yiq),
    *(heapq.nsmallest, shlex.quote, textwrap.indent, textwrap.shorten, statistics.median),
)
RUNS = 3


def edit(client: httpx.Client, model: str, function: Callable[..., object]) -> tuple[str, int]:
    name = next(iter(inspect.signature(function).parameters))
    task = f"Repeat this code, with `{name}` renamed to `value`."
    request = {
        "model": model,
        "messages": [
            {"role": "user", "content": f"{task}\n\n```python\n{inspect.getsource(function)}```"},
            {"role": "assistant", "content": f"```python\ndef {function.__name__}(value"},
        ],
        "continue_final_message": True,
        "temperature": 0,
        "max_tokens": 400,
        "cache_salt": uuid4().hex,
    }
    answer = client.post("/v1/chat/completions", json=request).raise_for_status().json()
    return answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]


def main(url: str = "http://127.0.0.1:8000") -> None:
    client, rates = httpx.Client(base_url=url, timeout=600), []
    model = client.get("/v1/models").json()["data"][0]["id"]
    for _ in range(RUNS):
        began = time.perf_counter()
        texts, counts = zip(*(edit(client, model, each) for each in FUNCTIONS), strict=True)
        rates.append(sum(counts) / (time.perf_counter() - began))
    digests = " ".join(hashlib.sha256(text.encode()).hexdigest()[:4] for text in texts)
    print(f"{statistics.median(rates):,.0f} tokens/s over {sum(counts)} tokens; answers {digests}")


if __name__ == "__main__":
    main(*sys.argv[1:])

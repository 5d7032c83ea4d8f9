"""Sends completions and notes when each piece arrives. They are parsed after the measurement."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec
from tokenizers import Tokenizer

CHANCE_TOKENS = 4
"""The cached tokens that a new prompt may have by chance: a start token, and a word or two."""


@dataclass
class Exchange:
    """One request, and its answer as it came off the socket. Times are `perf_counter`'s."""

    body: bytes
    started: float = 0.0
    ended: float = 0.0
    times: list[float] = field(default_factory=list)
    reads: list[bytes] = field(default_factory=list)
    error: str | None = None


def completion_request(
    model: str,
    prompt: str | list[int],
    output_tokens: int,
    schema: object = None,
    with_ids: bool = False,
) -> bytes:
    format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return msgspec.json.encode(
        {
            "model": model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        | ({} if schema is None else {"response_format": format})
        | ({"return_token_ids": True} if with_ids else {})
    )


class Client:
    def __init__(
        self, url: str, api_key: str | None, timeout: float, keep_alive: bool = True
    ) -> None:
        url = url if "://" in url else f"http://{url}"
        self.url = url.rstrip("/").removesuffix("/v1")
        self._api = f"{self.url}/v1"
        self._timeout = timeout
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if keep_alive:
            # Drop idle connections before servers do, or a request may meet one that is closing.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        else:
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
            headers=headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        url = f"{self._api}/models"
        try:
            async with self._session.get(url) as response:
                status, text = response.status, await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ValueError(f"cannot reach {url} ({error}): check --url") from None
        try:
            return str(msgspec.json.decode(text)["data"][0]["id"])
        except (msgspec.DecodeError, LookupError, TypeError):
            remedy = "check --api-key" if status in (401, 403) else "check --url, or give --model"
            raise ValueError(f"{url} names no model ({status} {text[:200]}): {remedy}") from None

    async def get_json(self, route: str) -> Any:
        """None if the server has no such route, or keeps it closed."""
        try:
            async with self._session.get(self.url + route) as response:
                return msgspec.json.decode(await response.read()) if response.ok else None
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None

    async def context(self, model: str) -> int | None:
        """The most tokens of prompt plus output, if the server says."""
        try:
            listed = (await self.get_json("/v1/models"))["data"]
            return {each["id"]: int(each["max_model_len"]) for each in listed}[model]
        except (LookupError, TypeError, ValueError):
            return None

    @asynccontextmanager
    async def streaming(self, exchanges: list[Exchange]) -> AsyncIterator[None]:
        """Sends these in the background, and cancels those that are still open at the end."""
        streams = [asyncio.create_task(self.send(exchange)) for exchange in exchanges]
        try:
            yield
        finally:
            for stream in streams:
                stream.cancel()
            await asyncio.wait(streams)

    async def send(self, exchange: Exchange, due: float | None = None) -> None:
        # Counted from when it was due, or a client that falls behind would hide the delay.
        exchange.started = min(time.perf_counter(), due or float("inf"))
        try:
            async with self._session.post(f"{self._api}/completions", data=exchange.body) as answer:
                if answer.status != 200:
                    text = await answer.text(errors="replace")
                    exchange.error = f"HTTP {answer.status}: {text[:300]}"
                    return
                while data := await answer.content.readany():
                    exchange.times.append(time.perf_counter())
                    exchange.reads.append(data)
        except TimeoutError:
            exchange.error = f"no answer for {self._timeout:g} s (--timeout)"
        except aiohttp.ClientError as error:
            exchange.error = f"{type(error).__name__}: {error}"
        finally:
            exchange.ended = time.perf_counter()


class BadAnswer(Exception):
    """A request failed. The text is the reason, by which failures are counted."""


class _ChunkChoice(msgspec.Struct):
    text: str | None = None
    token_ids: list[int] | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _ChunkUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_ChunkChoice] | None = None
    usage: _ChunkUsage | None = None
    error: Any = None


@dataclass(frozen=True)
class TimedAnswer:
    prompt_tokens: int
    arrivals: list[float]
    """For each token, the seconds from the request until the client had it."""
    seconds: float
    cached_tokens: int | None = None
    """None if the server does not say."""
    text: str = ""
    token_ids: list[int] = field(default_factory=list)

    @property
    def was_cached(self) -> bool:
        return (self.cached_tokens or 0) > CHANCE_TOKENS

    def itls(self) -> list[float]:
        """The inter-token latencies. Tokens that arrive together share the wait before them."""
        bursts = [(at, len(list(tokens))) for at, tokens in itertools.groupby(self.arrivals)]
        return [
            (at - before) / tokens
            for (before, _), (at, tokens) in itertools.pairwise(bursts)
            for _ in range(tokens)
        ]

    def longest_pause(self) -> float:
        return max((at - before for before, at in itertools.pairwise(self.arrivals)), default=0.0)

    def mean_itl(self) -> float:
        return (self.arrivals[-1] - self.arrivals[0]) / max(len(self.arrivals) - 1, 1)


def read_answer(exchange: Exchange, output_tokens: int, tokenizer: Tokenizer | None) -> TimedAnswer:
    """Raises `BadAnswer` unless the exchange brought exactly `output_tokens` tokens."""
    if exchange.error:
        raise BadAnswer(exchange.error)
    pieces: list[tuple[float, str]] = []
    ids: list[int] = []
    usage = None
    for at, chunk in _chunks(exchange):
        if chunk.error:
            raise BadAnswer(f"the stream reported an error: {str(chunk.error)[:300]}")
        if chunk.choices:
            pieces.append((at - exchange.started, chunk.choices[0].text or ""))
            ids += chunk.choices[0].token_ids or ()
        usage = chunk.usage or usage
    if usage is None or not pieces:
        raise BadAnswer(f"the stream ended without {'usage' if pieces else 'any choice'}")
    if usage.completion_tokens != output_tokens:
        raise BadAnswer(
            f"{usage.completion_tokens} tokens came instead of {output_tokens}: "
            "does the server honour ignore_eos?"
        )
    # An empty chunk shows the user nothing; its token, if any, counts when text next arrives.
    times, texts = zip(*([piece for piece in pieces if piece[1]] or pieces), strict=True)
    counts = _tokens_in(list(texts), output_tokens, tokenizer)
    arrivals = [at for at, count in zip(times, counts, strict=True) for _ in range(count)]
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    seconds = exchange.ended - exchange.started
    return TimedAnswer(usage.prompt_tokens, arrivals, seconds, cached, "".join(texts), ids)


def expect_answer(exchange: Exchange, output_tokens: int) -> TimedAnswer:
    """For measurements that one failed request ends."""
    try:
        return read_answer(exchange, output_tokens, None)
    except BadAnswer as error:
        raise ValueError(f"a request failed: {error}") from None


def _chunks(exchange: Exchange) -> Iterator[tuple[float, _Chunk]]:
    """Each server-sent event, with the time of the read that completed it."""
    decoder = msgspec.json.Decoder(_Chunk)
    unfinished = b""
    for at, data in zip(exchange.times, exchange.reads, strict=True):
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                try:
                    yield at, decoder.decode(payload)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    raise BadAnswer(f"an event is no completion chunk: {error}") from None


def _tokens_in(texts: list[str], total: int, tokenizer: Tokenizer | None) -> list[int]:
    """How many of the `total` tokens each chunk carried, which the API does not say.

    Each chunk gets one. The rest are shared out by the chunks' lengths, in tokens if there is a
    tokenizer and else in characters.
    """
    spare = total - len(texts)
    if spare <= 0:
        return [1] * total + [0] * -spare
    if tokenizer:
        sizes = [float(len(e)) for e in tokenizer.encode_batch(texts, add_special_tokens=False)]
    else:
        characters = sum(map(len, texts)) or 1
        sizes = [len(text) * total / characters for text in texts]
    weights = [max(size - 1, 0) for size in sizes]
    running = list(itertools.accumulate(weights if any(weights) else [1.0] * len(texts)))
    given = [0, *(round(spare * weight / running[-1]) for weight in running)]
    return [1 + after - before for before, after in itertools.pairwise(given)]

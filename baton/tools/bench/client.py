"""Sends requests and notes when each piece of an answer arrives. Parsing waits until later."""

import time
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec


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

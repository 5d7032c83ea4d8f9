"""Makes a body's prompts ready for the fleet, without holding up the event loop."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any, TypeVar

from router.api.http.connection import Connection
from router.api.http.errors import ApiError, ClientLeft
from router.api.openai.constraints import constraint_of
from router.api.openai.schema import AnyRequest
from router.api.prompts import Prompt, ServedModel, make_prompts
from router.text.budget import Abandoned
from router.text.chat import BadField
from router.text.encoder import TokenizerLost
from router.text.grammar.checker import CompilerLost

INLINE_BYTES = 4096
"""Up to this size, tokenizing delays other streams less than a thread would delay this one."""
LANES = {16 << 10: 4, 64 << 10: 4, 256 << 10: 4, 1 << 20: 2, sys.maxsize: 2}
"""Threads for the bodies of up to each size. A body waits only for others of about its size."""
INLINE_OBJECTS = 10_000
MAX_GRAMMARS = 16

Result = TypeVar("Result")


class Preparer:
    def __init__(self) -> None:
        self._lanes = {
            size: ThreadPoolExecutor(count, "tokenizer") for size, count in LANES.items()
        }
        self._readers = ThreadPoolExecutor(1, "reader")

    async def read(
        self, read: Callable[[bytes], Result], body: bytes, client: Connection
    ) -> Result:
        """Reading a body of very many messages or items would hold up every stream."""
        # Uvicorn stops reading after a large body, and so would never see the client leave.
        client.flow.resume_reading()
        if body.count(b"{") <= INLINE_OBJECTS:
            return read(body)
        return await _run(self._readers, lambda _: read(body), client)

    async def prepare(
        self, requests: list[AnyRequest], body_bytes: int, model: ServedModel, client: Connection
    ) -> list[Prompt]:
        work = partial(make_prompts, requests, model)
        if len(requests) == 1 and requests[0].is_tokenized() and not constraint_of(requests[0]):
            return work(Event())
        prompts = await self.tokenize(work, body_bytes, client)
        await _compile_grammars(prompts, model, client)
        return prompts

    async def tokenize(
        self, work: Callable[[Event], Result], body_bytes: int, client: Connection
    ) -> Result:
        """`work` gets an event that is set when the client leaves."""
        try:
            if body_bytes <= INLINE_BYTES:
                return work(Event())
            lane = next(lane for size, lane in self._lanes.items() if body_bytes <= size)
            return await _run(lane, work, client)
        except BadField as error:
            raise ApiError(400, str(error), error.field) from None
        except Abandoned:
            raise ClientLeft from None
        except TokenizerLost:
            message = "the process that tokenized the text was killed: send less, or send it again"
            raise ApiError(503, message, code="unavailable") from None


async def _compile_grammars(prompts: list[Prompt], model: ServedModel, client: Connection) -> None:
    """One after another, so that a body occupies one compiler at most."""
    grammars = {prompt.grammar: "" for prompt in prompts if prompt.grammar}
    if len(grammars) > MAX_GRAMMARS:
        field = next(iter(grammars)).parts[0].field
        raise ApiError(400, f"{field} may differ in at most {MAX_GRAMMARS} ways in a body", field)
    for grammar in grammars:
        try:
            grammars[grammar] = await model.text.grammars.compile(grammar)
        except BadField as error:
            raise ApiError(400, str(error), error.field) from None
        except CompilerLost as error:
            raise ApiError(503, str(error), code="unavailable") from None
        if client.closed.done():
            raise ClientLeft
    for prompt in prompts:
        if prompt.grammar:
            prompt.constrain(grammars[prompt.grammar], model.text.defaults.stop_token_ids)


async def _run(
    pool: ThreadPoolExecutor, work: Callable[[Event], Result], client: Connection
) -> Result:
    """If the client leaves, work that waits for a thread is dropped, and running work is told."""
    abandoned = Event()
    queued = pool.submit(work, abandoned)
    done = asyncio.wrap_future(queued)
    endings: list[asyncio.Future[Any]] = [done, client.closed]
    try:
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    finally:
        abandoned.set()
    if queued.cancel():
        raise ClientLeft
    return await done  # Until its thread lets go of it, the body counts against the router's limit.

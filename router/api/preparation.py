"""Makes a body's prompts ready for the fleet, without holding up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from router.api.connection import Connection
from router.api.constraints import constraint_of
from router.api.errors import ApiError, ClientLeft
from router.api.prompts import Prompt, ServedModel, make_prompts
from router.api.schema import AnyRequest
from router.text.chat import BadField
from router.text.checker import CompilerLost

INLINE_BYTES = 4096
"""Up to this size, tokenizing delays other streams less than a thread would delay this one."""
TOKENIZER_THREADS = 4
MAX_GRAMMARS = 16

Result = TypeVar("Result")


class Preparer:
    def __init__(self) -> None:
        self._tokenizers = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenizer")

    async def prepare(
        self, requests: list[AnyRequest], body_bytes: int, model: ServedModel, client: Connection
    ) -> list[Prompt]:
        work = partial(make_prompts, requests, model)
        if len(requests) == 1 and requests[0].is_tokenized() and not constraint_of(requests[0]):
            return work()
        prompts = await self.tokenize(work, body_bytes, client)
        await _compile_grammars(prompts, model, client)
        return prompts

    async def tokenize(
        self, work: Callable[[], Result], body_bytes: int, client: Connection
    ) -> Result:
        try:
            if body_bytes <= INLINE_BYTES:
                return work()
            return await _run(self._tokenizers, work, client)
        except BadField as error:
            raise ApiError(400, str(error), error.field) from None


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


async def _run(pool: ThreadPoolExecutor, work: Callable[[], Result], client: Connection) -> Result:
    """Work that still waits for a thread is dropped if its client leaves."""
    queued = pool.submit(work)
    done = asyncio.wrap_future(queued)
    endings: list[asyncio.Future[Any]] = [done, client.closed]
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    if queued.cancel():
        raise ClientLeft
    return await done

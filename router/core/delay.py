"""Predicts what a request would wait for on a worker.

The unit is the time that a prompt token takes to compute. The weights are rough ratios for a dense
model on a fast network: they have to order workers, and not to give seconds.
"""

from typing import NamedTuple

from common.wire.prefix import Key
from router.core.index import Level
from router.core.worker import Worker

OWN_WORK = 2.0
"""A request's own work counts twice, since it also delays whatever comes after it."""
MOVE = 0.25
"""Moving a token's KV cache."""
HANDOFF = 400.0
"""A hand-off's messages, and the steps that each of them waits for."""
STREAM = 256.0
"""Sharing steps with one more stream, over a whole answer."""
CONTEXT = 1 / 32
"""Sharing them with one more token of context."""
SHORTFALL = 8.0
"""Waiting for a token's room, which comes only as other streams end."""
FULL = 0.9
"""The rest of a pool is taken to be kept for its streams to grow into."""


class Hit(NamedTuple):
    """What a worker has of a sequence, in tokens."""

    held: int = 0
    expected: int = 0
    """With the pages that requests sent before will leave there."""
    key: Key | None = None
    """That of the last expected page."""

    @classmethod
    def of(cls, worker: Worker, levels: list[Level]) -> "Hit":
        bits, held_bit, longest = worker.cache.bits, worker.cache.held_bit, None
        for level in levels:
            if level.bits & bits:
                longest = longest or level
                if level.bits & held_bit:
                    return cls(level.tokens, longest.tokens, longest.key)
        return cls(0, longest.tokens, longest.key) if longest else MISS


MISS = Hit()


def backlog(worker: Worker, typical_prompt: float) -> float:
    """What any request would meet there. Other routers' prompts are taken to be typical."""
    if worker.info.role == "prefill":
        return worker.queued + worker.foreign_requests * typical_prompt
    return worker.queued + STREAM * worker.requests + CONTEXT * worker.kv_tokens


def computing(tokens: int) -> float:
    return OWN_WORK * tokens


def moving(tokens: int) -> float:
    return HANDOFF + OWN_WORK * MOVE * tokens


def memory_needed(worker: Worker, length: int, hit: Hit) -> int:
    """Cached pages take room again unless a running stream uses them already."""
    return length - hit.expected if hit.key in worker.sharers else length


def waiting_for_memory(worker: Worker, length: int, hit: Hit) -> float:
    lacking = worker.kv_tokens + memory_needed(worker, length, hit)
    lacking -= int(FULL * worker.info.kv_tokens_total)
    return SHORTFALL * min(max(lacking, 0), worker.kv_tokens)


def shared_saving(worker: Worker, hit: Hit, saving: float) -> float:
    """Each stream that runs there on the same prefix halves what that prefix counts for.

    A popular prefix is worth copying to another worker, since that is paid once and used by many.
    """
    return saving * 0.5 ** worker.sharers.get(hit.key, 0)

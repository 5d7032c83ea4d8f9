"""Holds a sequence back until its pictures and videos have been encoded.

That begins only once it has its pages. So the pool bounds the features in memory, and nothing is
decoded whose KV cache is found in the prefix cache or pulled from a prefill worker.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, Protocol

from common.scheduler.batch import Batch
from common.scheduler.sequence import Sequence
from common.wire.media import Media
from common.wire.messages import Cause


class MediaEncoder(Protocol):
    def encode(
        self,
        items: dict[int, Media],
        salt: str,
        wanted: Callable[[], bool],
        done: Callable[[dict[int, Any] | str], None],
    ) -> None:
        """In the background. The engine loop then calls `done` with the features or an error.

        `wanted` is called on other threads. If it says no, `done` may never be called.
        """

    def counters(self) -> dict[str, float]: ...


def after_encoding(
    encoder: MediaEncoder | None,
    sequence: Sequence,
    ready: Callable[[], None],
    give_up: Callable[[Sequence, Cause, str], None],
) -> Callable[[], None]:
    """What to call in place of `ready`, once the sequence's cached pages are in the pool."""
    if not (media := sequence.media) or sequence.source:
        return ready

    def placed() -> None:
        table, needed = sequence.block_table, media.needed_from(sequence.num_computed_tokens)
        if not needed:
            return ready()

        def wanted() -> bool:
            return sequence.block_table is table

        def done(result: dict[int, Any] | str) -> None:
            if wanted() and isinstance(result, str):
                give_up(sequence, Cause.REJECTED, result)
            elif wanted() and isinstance(result, dict):
                media.features = result
                ready()

        assert encoder, "without one, the job was refused"
        encoder.encode({at: media.items[at] for at in needed}, sequence.cache_salt, wanted, done)

    return placed


def add_media(batch: Batch) -> None:
    """Complete a step with the features and the positions of its rows that have media."""
    firsts = accumulate(batch.step.counts, initial=0)
    for row, (sequence, first) in enumerate(zip(batch.sequences, firsts, strict=False)):
        if sequence.media:
            sequence.media.add_to(batch.step, row, first)

"""When a worker should do the other role's work. docs/scheduling.md gives the reasons.

A decode worker reads the weights in every step anyway, so prompts that fill its steps up to the ITL
target use time that would be lost. A prefill worker with a stream must keep its steps that short
too, and is then slower. So prompts move to decode workers readily, and streams to prefill workers
only when they have nowhere else to go.
"""

from common.wire.messages import Pace
from router.core import delay
from router.core.adapters import slot_delay
from router.core.forecast import LEAST_SLACK
from router.core.placement import Search
from router.core.worker import Worker

PATIENCE_SHARE = 0.05
USUAL_TTFT_TARGET = 1.0
"""In seconds, for a router that was given none."""
IDLE_BELOW = 0.5
"""Prefill workers take streams only while hand-offs use less than this share of their time."""
STREAMS_SHARE = 0.75
"""The most of its steps, rows and pages that they may take. The rest is kept for hand-offs."""
LOCKSTEP_SLACK = 0.5
"""A data-parallel group needs this much for a tail, which takes all groups out of their graphs."""


def patience(ttft_target: float) -> float:
    """A wait up to this long is no reason to give up a hand-off."""
    return PATIENCE_SHARE * (ttft_target or USUAL_TTFT_TARGET)


def ttft(worker: Worker, search: Search, usual: Pace) -> float:
    """The predicted seconds if the prompt runs there. As in `delay`, its own work counts more."""
    length, forecast = search.sequence.length, worker.forecast
    seconds = forecast.wait(usual)
    seconds += delay.OWN_WORK * forecast.computing(range(search.saved(worker), length), usual)
    tokens = slot_delay(worker, search.sequence)
    if forecast.slack < 1:  # Streams free their pages late.
        tokens += delay.waiting_for_memory(worker, length, search.hit(worker))
    return seconds + tokens * usual.token_seconds


def is_held_up(
    prefill: Worker, decoders: list[Worker], search: Search, usual: Pace, patience: float
) -> bool:
    """Whether a hand-off would wait for other prompts, or compute what a decode worker caches."""
    longest = max(search.hit(worker).held for worker in decoders)
    again = range(min(search.saved(prefill), longest), longest)
    return prefill.forecast.wait(usual) + prefill.forecast.computing(again, usual) > patience


def is_full(decode: Worker, search: Search) -> bool:
    """Whether one more stream would wait for a row or for pages, or miss the ITL target."""
    return decode.forecast.slack < LEAST_SLACK or not _has_room(decode, search, 1.0)


def takes_prompts(decode: Worker) -> bool:
    """Without an ITL target, nothing would keep a prompt from stalling its streams."""
    forecast = decode.forecast
    return forecast.pace is not None and forecast.slack >= LEAST_SLACK and not in_lockstep(decode)


def takes_tails(decode: Worker) -> bool:
    return decode.forecast.slack >= (LOCKSTEP_SLACK if in_lockstep(decode) else LEAST_SLACK)


def are_idle(prefillers: list[Worker]) -> bool:
    """Beside streams, prompts are present for longer than they use the device."""
    used = sum(worker.load * worker.forecast.slack for worker in prefillers)
    return used < IDLE_BELOW * len(prefillers)


def can_decode(prefill: Worker, search: Search, usual: Pace, patience: float) -> bool:
    """The whole answer must fit there, and on a decode worker that may have to continue it.

    A stream would keep its adapter's slot, which the prompts of a prefill worker must share. One
    that has lost an attempt may have been handed back by this very worker.
    """
    forecast, sequence = prefill.forecast, search.sequence
    longest = len(sequence.prompt) + sequence.max_new_tokens
    return (
        forecast.pace is not None
        and not forecast.pace.pipelined
        and not (sequence.adapter or sequence.forks or sequence.attempts)
        and not in_lockstep(prefill)
        and forecast.slack > 1 - STREAMS_SHARE
        and forecast.wait(usual) <= patience
        and _has_room(prefill, search, STREAMS_SHARE)
        and longest <= prefill.info.longest_sequence
        and any(longest <= w.info.longest_sequence for w in search.eligible.decoders.workers)
    )


def in_lockstep(worker: Worker) -> bool:
    """With data-parallel attention, one group's prompt makes all the other groups wait."""
    return bool(worker.info.dp_rank or worker.info.siblings)


def _has_room(worker: Worker, search: Search, share: float) -> bool:
    info = worker.info
    needed = delay.memory_needed(worker, search.sequence.length, search.hit(worker))
    return (
        worker.requests < share * info.max_running_requests
        and worker.kv_tokens + needed <= share * delay.FULL * info.kv_tokens_total
    )

"""The one place that assembles an engine, for workers, simulations, benchmarks and tests."""

from collections.abc import Callable

from common.kvcache.pages import PagePool
from common.scheduler.requests import Observer, RequestTable
from common.scheduler.role import RoleScheduler
from common.scheduler.scheduler import MakeLogitsStates, Scheduler
from common.settings import WorkerSettings
from common.step import BatchLimits
from common.wire.info import Role
from common.wire.messages import Message
from common.worker.engine import Engine
from common.worker.lifecycle import Lifecycle
from decode_node.admission import Estimates
from decode_node.learned import LearnedEstimates
from decode_node.scheduler import DecodeScheduler
from decode_node.speculation import Speculator, make_speculator
from decode_node.yielding import Yielding
from kvtransfer.handoff import Transfer
from prefill_node.decoding import DecodingPrefillScheduler


def build_engine(
    role: Role,
    settings: WorkerSettings,
    limits: BatchLimits,
    pool: PagePool,
    reply: Callable[[bytes, Message], None],
    transfer: Transfer | None = None,
    *,
    instance: int = 0,
    weights: str = "",
    observer: Observer | None = None,
    make_logits_states: MakeLogitsStates | None = None,
    estimates: Estimates | None = None,
    speculator: Speculator | None = None,
) -> Engine:
    """An engine that starts in `role`, and takes the orders that name these `weights`.

    `reply` sends to a peer that has sent the engine a message. Without a `transfer` it has only
    the decode role, and computes every prompt itself. `estimates` and `speculator` replace those
    that the settings choose.
    """
    if role == "prefill" and not transfer:
        raise ValueError("a prefill engine needs a transfer, to hand its KV cache off")
    requests = RequestTable(reply, observer or Observer())
    kind = LearnedEstimates if settings.admission == "learned" else Estimates
    estimates = estimates or kind(settings.clip_max_new_tokens, settings.reserved_decode_tokens)
    speculator = speculator or make_speculator(
        settings.speculative, settings.draft_tokens, pool, limits.max_rows
    )
    yielding = Yielding(settings.yield_to_prefill_ms / 1000, settings.yield_always)
    roles: dict[Role, RoleScheduler] = {
        "decode": DecodeScheduler(pool, requests, limits, transfer, estimates, yielding, speculator)
    }
    if transfer:
        decode = DecodeScheduler(pool, requests, limits, None, estimates, Yielding(0, False), None)
        roles["prefill"] = DecodingPrefillScheduler(pool, requests, transfer, decode)
    scheduler = Scheduler(limits, pool, requests, roles, role, make_logits_states)
    return Engine(scheduler, Lifecycle(scheduler, instance, weights, settings.step_timeout))

"""Which workers there are, which of them may be paired, and whether the fleet can serve."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

from common.wire.adapters import WorkerAdapters
from common.wire.info import Role, WorkerInfo
from common.wire.messages import SILENCE_SECONDS, State
from router.core.adapters import AdapterRegistry
from router.core.index import CacheIndex
from router.core.keys import KeySpace
from router.core.sequence import ModelKey, RoutedSequence
from router.core.store import StoreIndex
from router.core.versions import Versions
from router.core.worker import Worker

AVOID_PAIR_SECONDS = 15.0
SLOW_WORKER_SECONDS = 30.0
MAX_COMPARED = 32
"""In a larger fleet, a comparison of workers looks at only this many."""


Pair = tuple[int, int]
"""The instances of a prefill and a decode worker."""


class ModelLimits(NamedTuple):
    max_model_len: int
    pool_tokens: int
    """A prompt must be shorter than this."""
    vocab_size: int
    logits_processors: frozenset[str] = frozenset()
    """The names of those that every worker has registered."""


class Candidates:
    """Workers of one role and model to choose from."""

    def __init__(self, workers: list[Worker]) -> None:
        self.workers = workers
        self.ranked = all(worker.ready for worker in workers)
        """Whether `LoadRanking` has them all. It lacks those that only finish answers."""
        self.by_slot = {worker.cache.slot: worker for worker in workers}
        self.bits = sum(worker.cache.bits for worker in workers)
        self.key_spaces = sorted({KeySpace.of(w.info) for w in workers if w.info.prefix_cache})

    def __len__(self) -> int:
        return len(self.workers)


NOBODY = Candidates([])


class Fitting(NamedTuple):
    """The workers that are large enough for a sequence."""

    prefillers: Candidates
    decoders: Candidates
    paired: Candidates
    """The decode workers that can pull from one of those prefill workers."""


class FleetSnapshot:
    """Cached answers about the workers that serve, so that no request has to look at them all.

    The fleet drops its snapshot whenever the set of serving workers changes.
    """

    def __init__(
        self,
        workers: Collection[Worker],
        avoided: Collection[Pair],
        serves: Callable[[Worker], bool] = lambda worker: worker.ready,
    ) -> None:
        ready = list(filter(serves, workers))
        has_fast_worker = {(w.info.role, w.model) for w in ready if w.slow_until is None}
        self._serving: dict[tuple[Role, ModelKey | None], list[Worker]] = {}
        self._answering: dict[ModelKey | None, list[Worker]] = {}
        for worker in ready:
            role = worker.info.role
            if worker.slow_until is None or (role, worker.model) not in has_fast_worker:
                for model in (None, worker.model):
                    self._serving.setdefault((role, model), []).append(worker)
                    if worker.info.answers:
                        self._answering.setdefault(model, []).append(worker)
        self._workers, self._avoided = workers, avoided
        self._pool_sizes = sorted({worker.info.longest_sequence for worker in ready})
        self._model_lengths = sorted({worker.info.max_model_len for worker in ready})
        self._fitting: dict[tuple[ModelKey, str, int, int], Fitting] = {}
        self._limits: dict[ModelKey, ModelLimits] = {}

    def serving(self, role: Role, model: ModelKey | None = None) -> list[Worker]:
        return self._serving.get((role, model), [])

    def answering(self, model: ModelKey | None = None) -> list[Worker]:
        """The decode workers, and the prefill workers whose model only pools."""
        return self._answering.get(model, [])

    def can_pair(self, prefill: Worker, decode: Worker) -> bool:
        avoided = (prefill.info.instance, decode.info.instance) in self._avoided
        return prefill.matches(decode) and not avoided

    def fitting(self, sequence: RoutedSequence) -> Fitting:
        size_class = (
            sequence.model,
            sequence.adapter,
            bisect_right(self._pool_sizes, sequence.length),
            bisect_left(self._model_lengths, sequence.most_positions),
        )
        if size_class not in self._fitting:
            self._fitting[size_class] = self._find_fitting(sequence)
        return self._fitting[size_class]

    def limits(self, model: ModelKey) -> ModelLimits:
        if model not in self._limits:
            self._limits[model] = self._find_limits(model)
        return self._limits[model]

    @cached_property
    def finishing(self) -> "FleetSnapshot":
        """This snapshot plus the workers that only finish answers under replaced weights."""
        return FleetSnapshot(self._workers, self._avoided, lambda worker: worker.finishes)

    @cached_property
    def with_paused(self) -> "FleetSnapshot":
        """This snapshot plus the workers that wait out a pause, for describing their models."""
        return FleetSnapshot(self._workers, self._avoided, lambda w: w.ready or w.paused)

    @cached_property
    def has_pair(self) -> bool:
        """A prefill worker that only pools is a pair by itself."""
        return bool(_matching(self.answering(), self.serving("prefill")))

    @cached_property
    def roles_share_a_device(self) -> bool:
        devices = {worker.info.device for worker in self.serving("prefill")} - {""}
        return any(worker.info.device in devices for worker in self.serving("decode"))

    @cached_property
    def decoders_by_name(self) -> dict[str | None, list[Worker]]:
        """By served name (None: any), the decode workers whose weights a new request may get."""
        everyone, decoders_by_name = self.answering(), {}
        for name in (None, *{worker.model.name for worker in everyone}):
            decoders = [worker for worker in everyone if name in (None, worker.model.name)]
            if len({worker.model for worker in decoders}) > 1:
                decoders_by_name[name] = _matching(decoders, self.serving("prefill")) or decoders
            else:
                decoders_by_name[name] = decoders[:1]
        return decoders_by_name

    @cached_property
    def unpaired(self) -> dict[str, str]:
        """By address, why a worker matches none of the other role's, if there are any."""
        prefillers, decoders = self.serving("prefill"), self.answering()
        if not prefillers or not decoders:
            return {}
        matched = {*_matching(prefillers, decoders), *_matching(decoders, prefillers)}
        return {
            p.address: describe_mismatch(p, decoders[0]) for p in prefillers if p not in matched
        } | {d.address: describe_mismatch(prefillers[0], d) for d in decoders if d not in matched}

    def _find_fitting(self, sequence: RoutedSequence) -> Fitting:
        prefillers = [w for w in self.serving("prefill", sequence.model) if w.fits(sequence)]
        decoders = [w for w in self.serving("decode", sequence.model) if w.fits(sequence)]
        # A prefill worker that matches no decode worker may give other tokens, so it is not used.
        if decoders:
            prefillers = _matching(prefillers, decoders)
        paired = [
            decode
            for decode in _matching(decoders, prefillers)
            if not self._avoided or any(self.can_pair(p, decode) for p in prefillers)
        ]
        return Fitting(Candidates(prefillers), Candidates(decoders), Candidates(paired))

    def _find_limits(self, model: ModelKey) -> ModelLimits:
        decoders = self.answering(model)
        prefillers = _matching(self.serving("prefill", model), decoders)
        roles = [[w.info for w in workers] for workers in (decoders, prefillers) if workers]
        return ModelLimits(
            max_model_len=min(info.max_model_len for role in roles for info in role),
            pool_tokens=min(max(info.longest_sequence for info in role) for role in roles),
            vocab_size=decoders[0].info.vocab_size,
            logits_processors=frozenset(decoders[0].info.logits_processors).intersection(
                *(info.logits_processors for role in roles for info in role)
            ),
        )


class Fleet:
    def __init__(self, prefill_wait: float, index: CacheIndex) -> None:
        self.workers: dict[str, Worker] = {}
        self.index = index
        self.store = StoreIndex(index.max_pages)
        self.load_changed: dict[Worker, None] = {}
        """Workers whose load has changed since they were last ranked."""
        self._prefill_wait = prefill_wait
        self._decode_since: float | None = None
        self._waited = False
        """Whether --prefill-wait has passed since the first decode worker was ready."""
        self._paired_before = False
        self._pools = False
        """Whether the last worker to join has a model that only pools."""
        self._avoided: dict[Pair, float] = {}
        """Pairs whose transfer failed, and until when they are avoided. They are known by instance,
        so that a restarted worker gets a fresh chance."""
        self._snapshot: FleetSnapshot | None = None
        self._turn = 0
        self._text_digests: dict[ModelKey, set[str]] = {}
        self.versions = Versions()
        self.adapters = AdapterRegistry(self.workers.values())
        self.updating = False
        """Whether a weight update or a pause lasts. Requests then wait beyond --worker-wait."""
        self._updating_until = 0.0
        self.paused_at: dict[str, float] = {}
        """By served name, when a worker was last seen paused."""
        self.replaced_in_pause: set[ModelKey] = set()
        """Only answers that began under these weights may go on under others."""

    @property
    def snapshot(self) -> FleetSnapshot:
        if self._snapshot is None:
            self._snapshot = FleetSnapshot(self.workers.values(), self._avoided)
        return self._snapshot

    def add(self, address: str, info: WorkerInfo, now: float) -> Worker:
        assert address not in self.workers
        worker = Worker(address, info, now, self.index.add_worker(), self.load_changed)
        self.workers[address], self._pools = worker, info.pooling
        self._text_digests.setdefault(worker.model, set()).add(info.text_digest)
        self.versions.note(info)
        self._find_outdated()
        return worker

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.address]
        self.index.remove_worker(worker.cache)
        self.load_changed.pop(worker, None)
        self.versions.obstacles.pop(worker.address, None)
        self.adapters.note(worker.model.name, ())
        self._snapshot = None

    def set_state(self, worker: Worker, state: State) -> None:
        if worker.state != state:
            worker.state, self._snapshot = state, None

    def set_adapters(self, worker: Worker, adapters: WorkerAdapters) -> None:
        if adapters.serial > worker.adapters.serial:
            worker.adapters, self._snapshot = adapters, None
            self.adapters.note(worker.model.name, adapters.named)

    def retire(self, worker: Worker, retired: bool) -> None:
        """A retired worker gets nothing new, and is let go once its attempts have ended."""
        if worker.retired != retired:
            worker.retired, self._snapshot = retired, None

    def set_update(self, worker: Worker, update: int, closing: bool) -> None:
        worker.update, worker.closing, worker.let_go = update, closing, False
        self._snapshot = None

    def let_go(self, awaited_weights: Callable[[], set[ModelKey]]) -> list[Worker]:
        """Release for their weight update the closing workers that no request here still needs."""
        workers = self.workers.values()
        if not (idle := [w for w in workers if w.closing and not w.let_go and not w.attempts]):
            return []
        # Decode workers can compute prompts, so a prefill worker is never needed.
        needed = awaited_weights() | {
            w.model for w in workers if w.attempts and w.info.role == "prefill"
        }
        unneeded = [w for w in idle if w.info.role == "prefill" or w.model not in needed]
        for worker in unneeded:
            worker.let_go, self._snapshot = True, None
        return unneeded

    def update(self, now: float) -> None:
        """Take note of the time, and of any change in the workers' states."""
        for pair in [pair for pair, until in self._avoided.items() if until <= now]:
            del self._avoided[pair]
            self._snapshot = None
        self._hold_paused(now)
        for worker in self.workers.values():
            if worker.slow_until is not None and worker.slow_until <= now:
                worker.slow_until = self._snapshot = None
            if worker.closing and not worker.outdated:  # After its update it needs time to rejoin.
                self._updating_until = now + SILENCE_SECONDS
        self._find_outdated()
        self.versions.review(self.workers.values())
        self.updating = now < self._updating_until
        if self._decode_since is None and self.serving("decode"):
            self._decode_since = now
        if self._decode_since is not None:
            self._waited = now - self._decode_since >= self._prefill_wait
        self._paired_before = self._paired_before or self.snapshot.has_pair

    def serving(self, role: Role, model: ModelKey | None = None) -> list[Worker]:
        """The workers that take new attempts. A slow one does only when it has no peer left."""
        return self.snapshot.serving(role, model)

    def answering(self, model: ModelKey | None = None) -> list[Worker]:
        return self.snapshot.answering(model)

    def avoid(self, prefill: Worker, decode: Worker, now: float) -> None:
        self._avoided[prefill.info.instance, decode.info.instance] = now + AVOID_PAIR_SECONDS
        self._snapshot = None

    def peers(self, worker: Worker) -> list[Worker]:
        """Other serving workers of the same role and settings, to compare its speed with."""
        others = self._subset(self.serving(worker.info.role, worker.model))
        return [peer for peer in others if peer is not worker and peer.matches(worker)]

    def leave_out_as_slow(self, worker: Worker, now: float) -> None:
        worker.slow_until, self._snapshot = now + SLOW_WORKER_SECONDS, None

    def mismatch(self) -> str | None:
        """How the two roles' settings differ, if both have workers and no pair has ever matched.

        After a weight update there is no answer: they may differ only because some missed it.
        """
        if self._paired_before or self.versions.latest:
            return None
        prefillers, decoders = self.serving("prefill"), self.serving("decode")
        if not prefillers or not decoders:
            return None
        return describe_mismatch(prefillers[0], decoders[0])

    def concerns(self) -> set[str]:
        """What keeps workers from being paired, for the log."""
        if self.updating:  # The roles do not change at the same instant.
            return set()
        concerns = set(self.snapshot.unpaired.values())
        concerns.update(filter(None, map(self.why_outdated, self.workers.values())))
        decode_only = self.serving("decode") and not self.serving("prefill")
        if decode_only and self._prefill_wait and self._waited:
            concerns.add("no prefill worker is ready, so decode workers compute the prompts")
        return concerns

    def why_outdated(self, worker: Worker) -> str | None:
        if not worker.outdated:
            return None
        return f"{worker.info.role} worker {worker.address} {self.versions.explain(worker)}"

    def why_no_decoder(self, name: str | None = None) -> str:
        """Why no decode worker serves the named model, or any model."""
        for worker in self.workers.values():
            meant = worker.info.answers and name in (None, worker.model.name)
            if meant and (reason := self.why_outdated(worker)):
                return reason
        kind = "worker" if self._pools else "decode worker"
        return f"no {kind} {f'for {name} ' if name else ''}is ready"

    def is_ending(self, model: ModelKey) -> bool:
        """Whether an update replaces these weights, so that no worker will come back with them."""
        closing = (w.model == model for w in self.workers.values() if w.closing)
        return self.versions.is_replaced(model) or any(closing)

    def not_ready(self) -> str | None:
        """Why new requests cannot start, or None if they can."""
        if not self.answering():
            return self.why_no_decoder()
        if self._paired_before:
            return None
        return self.mismatch() or (None if self._waited else "no prefill worker is ready")

    def choose_model(self, name: str | None) -> ModelKey | None:
        """The weights for a new request. During a rolling upgrade, one name has two."""
        decoders = self._subset(self.snapshot.decoders_by_name.get(name, []))
        return min(decoders, key=lambda worker: worker.requests).model if decoders else None

    def paused_model(self, name: str | None) -> ModelKey | None:
        """The weights that will serve under this name when their pause ends."""
        decoders = self.snapshot.with_paused.decoders_by_name.get(name, [])
        return next((worker.model for worker in decoders if worker.paused), None)

    def successor(self, model: ModelKey) -> ModelKey | None:
        """The weights that now serve under the same name, if they have the same tokenizer and
        template."""
        present, digests = self.choose_model(model.name), self._text_digests
        return present if present and digests[present] & digests.get(model, set()) else None

    def limits(self, model: ModelKey) -> ModelLimits:
        """What a new request for a model from `choose_model` or `paused_model` must keep to."""
        snapshot = self.snapshot if self.answering(model) else self.snapshot.with_paused
        return snapshot.limits(model)

    def _hold_paused(self, now: float) -> None:
        """One paused worker holds all of its model, also those that have restarted since."""
        paused = {
            w.model.name
            for w in self.workers.values()
            if (w.info.state if w.state == "connecting" else w.state) == "paused"
        }
        for name in paused:
            self.paused_at[name], self._updating_until = now, now + SILENCE_SECONDS
        for worker in self.workers.values():
            if worker.held != (worker.model.name in paused):
                worker.held, self._snapshot = not worker.held, None
            if worker.held and worker.closing:
                self.replaced_in_pause.add(worker.model)
            elif self.replaced_in_pause and worker.ready:
                self.replaced_in_pause.discard(worker.model)

    def _find_outdated(self) -> None:
        for worker in self.workers.values():
            if outdated := self.versions.is_outdated(worker.info):
                # A worker that waits for its turn in the latest update keeps serving until then.
                latest = self.versions.latest[worker.model.name]
                outdated = worker.outdated or worker.update != latest.serial
            if worker.outdated != outdated:
                worker.outdated, self._snapshot = outdated, None

    def _subset(self, workers: list[Worker]) -> list[Worker]:
        if len(workers) <= MAX_COMPARED:
            return workers
        self._turn += 1
        stride = math.ceil(len(workers) / MAX_COMPARED)
        return workers[self._turn % stride :: stride]


def describe_mismatch(prefill: Worker, decode: Worker) -> str:
    differences = prefill.info.compatibility.differences(decode.info.compatibility)
    if prefill.model.name != decode.model.name:
        names = f"{prefill.model.name!r} and {decode.model.name!r}"
        differences.append(f"--served-model-name is {names}")
    return (
        f"prefill worker {prefill.address} and decode worker {decode.address} cannot be "
        f"paired: {', '.join(differences)}. Start both with the same model and settings"
    )


def _matching(workers: list[Worker], others: list[Worker]) -> list[Worker]:
    """The workers that can exchange KV pages with at least one of `others`."""
    kinds = {other.kind for other in others}
    return [worker for worker in workers if worker.kind in kinds]

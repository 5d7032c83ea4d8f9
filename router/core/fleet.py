"""Which workers there are, which of them may be paired, and whether the fleet can serve."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

from common.wire.info import Role, WorkerInfo
from common.wire.messages import SILENCE_SECONDS, State
from router.core.index import CacheIndex
from router.core.keys import KeySpace
from router.core.sequence import ModelKey, RoutedSequence
from router.core.versions import Versions
from router.core.worker import Worker

AVOID_PAIR_SECONDS = 15.0
SLOW_WORKER_SECONDS = 30.0
SAMPLE = 32
"""Where workers are compared, a larger fleet is judged by so many of them."""


Pair = tuple[int, int]
"""The instances of a prefill and a decode worker."""


class ModelLimits(NamedTuple):
    max_model_len: int
    pool_tokens: int
    """A prompt must be shorter than this."""
    vocab_size: int
    logits_processors: frozenset[str] = frozenset()
    """The names that every worker has."""


class Candidates:
    """Workers of one role and model to choose from."""

    def __init__(self, workers: list[Worker]) -> None:
        self.workers = workers
        self.ranked = all(worker.ready for worker in workers)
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
    def __init__(
        self, workers: Collection[Worker], avoided: Collection[Pair], begun: bool = False
    ) -> None:
        """With `begun`, it also has the workers that take no new answers."""
        ready = [worker for worker in workers if (worker.finishes if begun else worker.ready)]
        covered = {(w.info.role, w.model) for w in ready if w.slow_until is None}
        self._serving: dict[tuple[Role, ModelKey | None], list[Worker]] = {}
        for worker in ready:
            role = worker.info.role
            if worker.slow_until is None or (role, worker.model) not in covered:
                for model in (None, worker.model):
                    self._serving.setdefault((role, model), []).append(worker)
        self._avoided = avoided
        self._pool_sizes = sorted({worker.info.kv_tokens_total for worker in ready})
        self._model_lengths = sorted({worker.info.max_model_len for worker in ready})
        self._fitting: dict[tuple[ModelKey, int, int], Fitting] = {}
        self._limits: dict[ModelKey, ModelLimits] = {}

    def serving(self, role: Role, model: ModelKey | None = None) -> list[Worker]:
        return self._serving.get((role, model), [])

    def fitting(self, sequence: RoutedSequence) -> Fitting:
        size_class = (
            sequence.model,
            bisect_right(self._pool_sizes, sequence.length),
            bisect_left(self._model_lengths, len(sequence.prompt) + sequence.max_new_tokens),
        )
        if size_class not in self._fitting:
            self._fitting[size_class] = self._find_fitting(sequence)
        return self._fitting[size_class]

    def limits(self, model: ModelKey) -> ModelLimits:
        if model not in self._limits:
            self._limits[model] = self._find_limits(model)
        return self._limits[model]

    @cached_property
    def has_pair(self) -> bool:
        return bool(_matching(self.serving("decode"), self.serving("prefill")))

    @cached_property
    def offers(self) -> dict[str | None, list[Worker]]:
        """By a model's name or None, the decode workers that decide which checkpoint it means."""
        everyone, offers = self.serving("decode"), {}
        for name in (None, *{worker.model.name for worker in everyone}):
            decoders = [worker for worker in everyone if name in (None, worker.model.name)]
            if len({worker.model for worker in decoders}) > 1:
                offers[name] = _matching(decoders, self.serving("prefill")) or decoders
            else:
                offers[name] = decoders[:1]
        return offers

    @cached_property
    def unpaired(self) -> dict[str, str]:
        prefillers, decoders = self.serving("prefill"), self.serving("decode")
        if not prefillers or not decoders:
            return {}
        matched = {*_matching(prefillers, decoders), *_matching(decoders, prefillers)}
        return {
            p.address: describe_mismatch(p, decoders[0]) for p in prefillers if p not in matched
        } | {d.address: describe_mismatch(prefillers[0], d) for d in decoders if d not in matched}

    def _find_fitting(self, sequence: RoutedSequence) -> Fitting:
        prefillers = [w for w in self.serving("prefill", sequence.model) if w.fits(sequence)]
        decoders = [w for w in self.serving("decode", sequence.model) if w.fits(sequence)]
        if decoders:  # One that matches none may round differently, or be a mistake.
            prefillers = _matching(prefillers, decoders)
        paired = [
            decode
            for decode in _matching(decoders, prefillers)
            if not self._avoided or any(can_pair(p, decode, self._avoided) for p in prefillers)
        ]
        return Fitting(Candidates(prefillers), Candidates(decoders), Candidates(paired))

    def _find_limits(self, model: ModelKey) -> ModelLimits:
        decoders = self.serving("decode", model)
        prefillers = _matching(self.serving("prefill", model), decoders)
        roles = [[w.info for w in workers] for workers in (decoders, prefillers) if workers]
        return ModelLimits(
            max_model_len=min(info.max_model_len for role in roles for info in role),
            pool_tokens=min(max(info.kv_tokens_total for info in role) for role in roles),
            vocab_size=decoders[0].info.vocab_size,
            logits_processors=frozenset(decoders[0].info.logits_processors).intersection(
                *(info.logits_processors for role in roles for info in role)
            ),
        )


class Fleet:
    def __init__(self, prefill_wait: float, index: CacheIndex) -> None:
        self.workers: dict[str, Worker] = {}
        self.index = index
        self.reloaded: dict[Worker, None] = {}
        """Workers whose load has changed since they were last ranked."""
        self._prefill_wait = prefill_wait
        self._decode_since: float | None = None
        self._waited = False
        self._paired_before = False
        self._avoided: dict[Pair, float] = {}
        """By instance: a read also fails when its source dies, and a successor may be fine."""
        self._snapshot: FleetSnapshot | None = None
        self._finishing_snapshot: tuple[FleetSnapshot, FleetSnapshot] | None = None
        """After the lineup that they belong to."""
        self._turn = 0
        self._text_digests: dict[ModelKey, set[str]] = {}
        self.versions = Versions()
        self.updating = False
        """Whether the weights are changing hands, so that workers are worth waiting for."""
        self._updating_until = 0.0

    @property
    def snapshot(self) -> FleetSnapshot:
        if self._snapshot is None:
            self._snapshot = FleetSnapshot(self.workers.values(), self._avoided)
        return self._snapshot

    @property
    def finishing_snapshot(self) -> FleetSnapshot:
        """For answers that have begun under weights which are on their way out."""
        if not self._finishing_snapshot or self._finishing_snapshot[0] is not self.snapshot:
            self._finishing_snapshot = (
                self.snapshot,
                FleetSnapshot(self.workers.values(), self._avoided, begun=True),
            )
        return self._finishing_snapshot[1]

    def add(self, address: str, info: WorkerInfo, now: float) -> Worker:
        assert address not in self.workers
        worker = Worker(address, info, now, self.index.add_worker(), self.reloaded)
        self.workers[address] = worker
        self._text_digests.setdefault(worker.model, set()).add(info.text_digest)
        self.versions.note(info)
        self._find_outdated()
        return worker

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.address]
        self.index.remove_worker(worker.cache)
        self.reloaded.pop(worker, None)
        self.versions.obstacles.pop(worker.address, None)
        self._snapshot = None

    def set_state(self, worker: Worker, state: State) -> None:
        if worker.state != state:
            worker.state, self._snapshot = state, None

    def retire(self, worker: Worker, retired: bool) -> None:
        if worker.retired != retired:
            worker.retired, self._snapshot = retired, None

    def set_update(self, worker: Worker, update: int, closing: bool) -> None:
        worker.update, worker.closing, worker.let_go = update, closing, False
        self._snapshot = None

    def let_go(self, awaited: Callable[[], set[ModelKey]]) -> list[Worker]:
        """Give up the closing workers whose weights no answer here can still want."""
        workers = self.workers.values()
        if not (idle := [w for w in workers if w.closing and not w.let_go and not w.attempts]):
            return []
        # Decode workers can do without the others, but not the other way round.
        needed = awaited() | {w.model for w in workers if w.attempts and w.info.role == "prefill"}
        unneeded = [w for w in idle if w.info.role == "prefill" or w.model not in needed]
        for worker in unneeded:
            worker.let_go, self._snapshot = True, None
        return unneeded

    def update(self, now: float) -> None:
        """Take note of the time, and of any change in the workers' states."""
        for pair in [pair for pair, until in self._avoided.items() if until <= now]:
            del self._avoided[pair]
            self._snapshot = None
        for worker in self.workers.values():
            if worker.slow_until is not None and worker.slow_until <= now:
                worker.slow_until = self._snapshot = None
            if worker.closing and not worker.outdated:  # It then takes a moment to join again.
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

    def can_pair(self, prefill: Worker, decode: Worker) -> bool:
        return can_pair(prefill, decode, self._avoided)

    def avoid(self, prefill: Worker, decode: Worker, now: float) -> None:
        self._avoided[prefill.info.instance, decode.info.instance] = now + AVOID_PAIR_SECONDS
        self._snapshot = None

    def peers(self, worker: Worker) -> list[Worker]:
        """Other serving workers of the same role and settings, to compare its speed with."""
        others = self._sample(self.serving(worker.info.role, worker.model))
        return [peer for peer in others if peer is not worker and peer.matches(worker)]

    def leave_out_as_slow(self, worker: Worker, now: float) -> None:
        worker.slow_until, self._snapshot = now + SLOW_WORKER_SECONDS, None

    def mismatch(self) -> str | None:
        """How the roles differ, if there are both and no two have ever matched.

        After an update, they may differ only because some workers have missed it.
        """
        if self._paired_before or self.versions.latest:
            return None
        prefillers, decoders = self.serving("prefill"), self.serving("decode")
        if not prefillers or not decoders:
            return None
        return describe_mismatch(prefillers[0], decoders[0])

    def unpaired(self) -> dict[str, str]:
        """By address, why a worker matches none of the other role's, if there are any."""
        return self.snapshot.unpaired

    def concerns(self) -> set[str]:
        """What keeps workers from being paired, for the log."""
        if self.updating:  # The roles do not change at the same instant.
            return set()
        concerns = set(self.unpaired().values())
        concerns.update(filter(None, map(self.why_outdated, self.workers.values())))
        if (
            self._prefill_wait
            and self._waited
            and self.serving("decode")
            and not self.serving("prefill")
        ):
            concerns.add("no prefill worker is ready, so decode workers compute the prompts")
        return concerns

    def why_outdated(self, worker: Worker) -> str | None:
        if not worker.outdated:
            return None
        return f"{worker.info.role} worker {worker.address} {self.versions.explain(worker)}"

    def why_no_decoder(self, name: str | None = None) -> str:
        """For a model that none serves, or for the fleet."""
        for worker in self.workers.values():
            meant = worker.info.role == "decode" and name in (None, worker.model.name)
            if meant and (reason := self.why_outdated(worker)):
                return reason
        return f"no decode worker {f'for {name} ' if name else ''}is ready"

    def is_ending(self, model: ModelKey) -> bool:
        """Whether an update replaces these weights, so that no worker will come back with them."""
        closing = (w.model == model for w in self.workers.values() if w.closing)
        return self.versions.is_replaced(model) or any(closing)

    def not_ready(self) -> str | None:
        """Why new requests cannot start, or None if they can."""
        if not self.serving("decode"):
            return self.why_no_decoder()
        if self._paired_before:
            return None
        return self.mismatch() or (None if self._waited else "no prefill worker is ready")

    def choose_model(self, name: str | None) -> ModelKey | None:
        """The checkpoint for a new request. One name has two while a fleet is being rolled."""
        decoders = self._sample(self.snapshot.offers.get(name, []))
        return min(decoders, key=lambda worker: worker.requests).model if decoders else None

    def successor(self, model: ModelKey) -> ModelKey | None:
        """The checkpoint that now serves under its name, if that reads prompts the same way."""
        present, digests = self.choose_model(model.name), self._text_digests
        return present if present and digests[present] & digests.get(model, set()) else None

    def limits(self, model: ModelKey) -> ModelLimits:
        """What a new request for a model from `choose_model` must keep to."""
        return self.snapshot.limits(model)

    def _find_outdated(self) -> None:
        for worker in self.workers.values():
            if outdated := self.versions.is_outdated(worker.info):
                # One that serves while it waits for its turn in the last update goes on until then.
                latest = self.versions.latest[worker.model.name]
                outdated = worker.outdated or worker.update != latest.serial
            if worker.outdated != outdated:
                worker.outdated, self._snapshot = outdated, None

    def _sample(self, workers: list[Worker]) -> list[Worker]:
        if len(workers) <= SAMPLE:
            return workers
        self._turn += 1
        stride = -(-len(workers) // SAMPLE)
        return workers[self._turn % stride :: stride]


def can_pair(prefill: Worker, decode: Worker, avoided: Collection[Pair]) -> bool:
    return prefill.matches(decode) and (prefill.info.instance, decode.info.instance) not in avoided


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
    kinds = {other.kind for other in others}
    return [worker for worker in workers if worker.kind in kinds]

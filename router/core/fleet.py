"""Which workers there are, which of them may be paired, and whether the fleet can serve."""

from collections.abc import Callable

from common.wire.info import Role, WorkerInfo
from common.wire.messages import SILENCE_SECONDS, State
from router.core.index import CacheIndex
from router.core.lineup import Limits, Lineup, Pair, can_pair, describe_mismatch
from router.core.sequence import ModelKey
from router.core.versions import Versions
from router.core.worker import Worker

__all__ = ["AVOID_PAIR_SECONDS", "SLOW_WORKER_SECONDS", "Fleet", "Limits"]

AVOID_PAIR_SECONDS = 15.0
SLOW_WORKER_SECONDS = 30.0
SAMPLE = 32
"""Where workers are compared, a larger fleet is judged by so many of them."""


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
        self._lineup: Lineup | None = None
        self._finishers: tuple[Lineup, Lineup] | None = None
        """After the lineup that they belong to."""
        self._turn = 0
        self._text_digests: dict[ModelKey, set[str]] = {}
        self.versions = Versions()
        self.updating = False
        """Whether the weights are changing hands, so that workers are worth waiting for."""
        self._updating_until = 0.0

    @property
    def lineup(self) -> Lineup:
        if self._lineup is None:
            self._lineup = Lineup(self.workers.values(), self._avoided)
        return self._lineup

    @property
    def finishers(self) -> Lineup:
        """For answers that have begun under weights which are on their way out."""
        if not self._finishers or self._finishers[0] is not self.lineup:
            self._finishers = self.lineup, Lineup(self.workers.values(), self._avoided, begun=True)
        return self._finishers[1]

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
        self._lineup = None

    def set_state(self, worker: Worker, state: State) -> None:
        if worker.state != state:
            worker.state, self._lineup = state, None

    def retire(self, worker: Worker, retired: bool) -> None:
        if worker.retired != retired:
            worker.retired, self._lineup = retired, None

    def set_update(self, worker: Worker, update: int, closing: bool) -> None:
        worker.update, worker.closing, worker.let_go = update, closing, False
        self._lineup = None

    def let_go(self, awaited: Callable[[], set[ModelKey]]) -> list[Worker]:
        """Give up the closing workers whose weights no answer here can still want."""
        workers = self.workers.values()
        if not (idle := [w for w in workers if w.closing and not w.let_go and not w.attempts]):
            return []
        # Decode workers can do without the others, but not the other way round.
        needed = awaited() | {w.model for w in workers if w.attempts and w.info.role == "prefill"}
        unneeded = [w for w in idle if w.info.role == "prefill" or w.model not in needed]
        for worker in unneeded:
            worker.let_go, self._lineup = True, None
        return unneeded

    def update(self, now: float) -> None:
        """Take note of the time, and of any change in the workers' states."""
        for pair in [pair for pair, until in self._avoided.items() if until <= now]:
            del self._avoided[pair]
            self._lineup = None
        for worker in self.workers.values():
            if worker.slow_until is not None and worker.slow_until <= now:
                worker.slow_until = self._lineup = None
            if worker.closing and not worker.outdated:  # It then takes a moment to join again.
                self._updating_until = now + SILENCE_SECONDS
        self._find_outdated()
        self.versions.review(self.workers.values())
        self.updating = now < self._updating_until
        if self._decode_since is None and self.serving("decode"):
            self._decode_since = now
        if self._decode_since is not None:
            self._waited = now - self._decode_since >= self._prefill_wait
        self._paired_before = self._paired_before or self.lineup.has_pair

    def serving(self, role: Role, model: ModelKey | None = None) -> list[Worker]:
        """The workers that take new attempts. A slow one does only when it has no peer left."""
        return self.lineup.serving(role, model)

    def can_pair(self, prefill: Worker, decode: Worker) -> bool:
        return can_pair(prefill, decode, self._avoided)

    def avoid(self, prefill: Worker, decode: Worker, now: float) -> None:
        self._avoided[prefill.info.instance, decode.info.instance] = now + AVOID_PAIR_SECONDS
        self._lineup = None

    def take_out_if_slow(self, worker: Worker, now: float) -> bool:
        """Judge the worker's latest rates against its peers'."""
        peers = [
            peer.pace.rates
            for peer in self._sample(self.serving(worker.info.role, worker.model))
            if peer is not worker and peer.matches(worker) and peer.pace.rates
        ]
        if not worker.pace.stays_behind(peers) or worker.slow_until is not None:
            return False
        worker.slow_until, self._lineup = now + SLOW_WORKER_SECONDS, None
        return True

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
        return self.lineup.unpaired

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
        decoders = self._sample(self.lineup.offers.get(name, []))
        return min(decoders, key=lambda worker: worker.requests).model if decoders else None

    def successor(self, model: ModelKey) -> ModelKey | None:
        """The checkpoint that now serves under its name, if that reads prompts the same way."""
        present, digests = self.choose_model(model.name), self._text_digests
        return present if present and digests[present] & digests.get(model, set()) else None

    def limits(self, model: ModelKey) -> Limits:
        """What a new request for a model from `choose_model` must keep to."""
        return self.lineup.limits(model)

    def _find_outdated(self) -> None:
        for worker in self.workers.values():
            if outdated := self.versions.is_outdated(worker.info):
                # One that serves while it waits for its turn in the last update goes on until then.
                latest = self.versions.latest[worker.model.name]
                outdated = worker.outdated or worker.update != latest.serial
            if worker.outdated != outdated:
                worker.outdated, self._lineup = outdated, None

    def _sample(self, workers: list[Worker]) -> list[Worker]:
        if len(workers) <= SAMPLE:
            return workers
        self._turn += 1
        stride = -(-len(workers) // SAMPLE)
        return workers[self._turn % stride :: stride]

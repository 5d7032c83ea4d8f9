"""The queue of sequences that have no attempt, and the choice of workers for each."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

from router.core.blame import is_suspect
from router.core.fleet import Fleet
from router.core.sequence import Sequence
from router.core.worker import Worker

MAX_FAILED_HANDOFFS = 3
"""After so many in a row, the decode worker computes the prompt itself."""
MIN_WORKER_QUEUE = 32


class Plan(NamedTuple):
    prefill: Worker | None
    decode: Worker | None

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker in self if worker]


class Pairing:
    def __init__(self, fleet: Fleet, random: Random) -> None:
        self._fleet = fleet
        self._random = random
        self._suspects: OrderedDict[Sequence, None] = OrderedDict()
        self._ordinary: OrderedDict[Sequence, None] = OrderedDict()
        self._stranded: dict[Sequence, float] = {}
        """Sequences that no worker can serve, and since when."""

    def __len__(self) -> int:
        return len(self._suspects) + len(self._ordinary) + len(self._stranded)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. One that has lost an attempt goes first: its client has waited."""
        queue = self._suspects if is_suspect(sequence) else self._ordinary
        queue[sequence] = None
        if sequence.attempts:
            queue.move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence) -> None:
        for queue in (self._suspects, self._ordinary, self._stranded):
            queue.pop(sequence, None)

    def review_stranded(self, since: float) -> list[Sequence]:
        """Queue again what can be served now, and return what has been stranded `since`."""
        for sequence in [s for s in self._stranded if any(self._candidates(s))]:
            del self._stranded[sequence]
            self.add(sequence)
        return [sequence for sequence, at in self._stranded.items() if at <= since]

    def plans(self, now: float) -> Iterator[tuple[Sequence, Plan]]:
        """Take out each sequence that can start. Start each before asking for the next.

        A suspect starts only on workers that have computed a token for everything else that they
        hold, and they get nothing more until it has a token too. So if they die, it was the cause.
        """
        reserved: list[Worker] = []
        for sequence in self._servable(self._suspects, now):
            plan = self._choose(sequence, lambda w: not w.on_trial and w.busy_until <= now)
            if plan is None or any(worker.unproven for worker in plan.workers):
                reserved = plan.workers if plan else []
                break
            del self._suspects[sequence]
            yield sequence, plan
        for sequence in self._servable(self._ordinary, now):
            plan = self._choose(sequence, lambda w: _has_room(w) and w not in reserved)
            if plan is None:
                break
            del self._ordinary[sequence]
            yield sequence, plan

    def take_forks(self, sequence: Sequence) -> list[Sequence]:
        """Take out the choices that can share this one's prefill on its decode worker."""
        forks = self._forks(sequence)
        for fork in forks:
            del self._ordinary[fork]
        return forks

    def _forks(self, sequence: Sequence) -> list[Sequence]:
        if not sequence.siblings or sequence.output or is_suspect(sequence):
            return []
        queued = [s for s in sequence.siblings if s is not sequence and s in self._ordinary]
        return [s for s in queued if not s.output and not s.sampling.score_prompt]

    def _servable(self, queue: OrderedDict[Sequence, None], now: float) -> Iterator[Sequence]:
        """The head of the queue, again and again, after setting aside what nobody can serve."""
        while queue:
            sequence = next(iter(queue))
            if any(self._candidates(sequence)):
                yield sequence
            else:
                del queue[sequence]
                self._stranded[sequence] = now

    def _candidates(self, sequence: Sequence) -> tuple[list[Worker], list[Worker]]:
        """The prefill and the decode workers to choose from. An empty role is left out."""
        fleet = self._fleet
        prefillers = [w for w in fleet.serving("prefill", sequence.model) if w.fits(sequence)]
        decoders = [w for w in fleet.serving("decode", sequence.model) if w.fits(sequence)]
        if decoders:  # One that matches none may round differently, or be a mistake.
            prefillers = [p for p in prefillers if any(map(p.matches, decoders))]
        if sequence.failed_handoffs >= MAX_FAILED_HANDOFFS and decoders:
            return [], decoders
        last_token = len(sequence.output) + 1 == sequence.max_new_tokens
        if prefillers and last_token and not (decoders and self._forks(sequence)):
            return prefillers, []
        paired = [d for d in decoders if any(fleet.can_pair(p, d) for p in prefillers)]
        return (prefillers, paired) if paired else ([], decoders)

    def _choose(self, sequence: Sequence, free: Callable[[Worker], bool]) -> Plan | None:
        """The free workers with the least outstanding work, or None while they are all busy."""
        prefillers, decoders = self._candidates(sequence)
        decode = self._least(list(filter(free, decoders)), sequence)
        if decoders and not decode:
            return None
        partners = [p for p in prefillers if not decode or self._fleet.can_pair(p, decode)]
        prefill = self._least(list(filter(free, partners)), sequence)
        if prefillers and not prefill:
            return None
        return Plan(prefill, decode)

    def _least(self, workers: list[Worker], sequence: Sequence) -> Worker | None:
        if len(workers) < 2:
            return workers[0] if workers else None
        # Ties are broken at random, or routers that share a fleet would all pick the same worker.
        return min(workers, key=lambda worker: (_work(worker, sequence), self._random.random()))


def _work(worker: Worker, sequence: Sequence) -> tuple[int, int]:
    """Requests on a decode worker, tokens on a prefill worker. Suspects want a short queue most."""
    queue = len(worker.unproven) if is_suspect(sequence) else 0
    if worker.info.role == "decode":
        return queue, len(worker.attempts) + worker.foreign_requests
    # Other routers' prompts are taken to be as long as this one.
    return queue, sum(worker.unproven.values()) + worker.foreign_requests * sequence.length


def _has_room(worker: Worker) -> bool:
    """A decode worker's queue is kept to one batch. The rest can go to whoever is free first."""
    if worker.on_trial:
        return False
    queue_limit = max(worker.info.max_running_requests, MIN_WORKER_QUEUE)
    return worker.info.role == "prefill" or len(worker.unproven) < queue_limit

"""The router's queue: which waiting sequence starts next, and which workers are eligible for it."""

from collections import OrderedDict
from collections.abc import Iterator

from common.wire.request_class import PATIENCE_SECONDS, RECENT_SECONDS, RequestClass
from router.core.fleet import NOBODY, Fleet, FleetSnapshot
from router.core.keys import KeySpace
from router.core.placement import EligibleWorkers, Placement
from router.core.poison import is_suspect
from router.core.policy import RoutingPolicy
from router.core.sequence import ModelKey, RoutedSequence
from router.core.worker import Worker

MAX_FAILED_HANDOFFS = 3
"""After so many in a row, the decode worker computes the prompt itself."""


class RequestQueue:
    def __init__(self, fleet: Fleet, policy: RoutingPolicy) -> None:
        self._fleet = fleet
        self._policy = policy
        self._suspects: OrderedDict[RoutedSequence, None] = OrderedDict()
        self._ordinary: OrderedDict[RoutedSequence, None] = OrderedDict()
        self._classes: dict[RequestClass, OrderedDict[RoutedSequence, None]] = {}
        """The sequences of `_ordinary`, by request class. An empty class is removed."""
        self._passed_at = self._probed_at = 0.0
        self._stranded: dict[RoutedSequence, float] = {}
        """Sequences that no worker can serve, and since when."""

    def __len__(self) -> int:
        return len(self._suspects) + len(self._ordinary) + len(self._stranded)

    def add(self, sequence: RoutedSequence) -> None:
        """Queue a sequence. One that has lost an attempt goes first: its client has waited."""
        queues = [self._suspects]
        if not is_suspect(sequence):
            own = self._classes.setdefault(sequence.request_class, OrderedDict())
            queues = [self._ordinary, own]
        for queue in queues:
            queue[sequence] = None
            if sequence.attempts:
                queue.move_to_end(sequence, last=False)

    def remove(self, sequence: RoutedSequence) -> None:
        for queue in (self._suspects, self._ordinary, self._stranded):
            queue.pop(sequence, None)
        if own := self._classes.get(sequence.request_class):
            own.pop(sequence, None)
            if not own:
                del self._classes[sequence.request_class]

    def review_stranded(self, since: float) -> list[RoutedSequence]:
        """Queue again what can be served now, and return what was already stranded at `since`."""
        for sequence in [
            s for s in self._stranded if self._eligible(s) or self._move_to_new_weights(s)
        ]:
            del self._stranded[sequence]
            self.add(sequence)
        overdue = [sequence for sequence, at in self._stranded.items() if at <= since]
        return [sequence for sequence in overdue if sequence.begun or not self._fleet.updating]

    def orphans(self) -> list[RoutedSequence]:
        """The stranded sequences that have tokens from weights which an update has replaced."""
        ending = [sequence for sequence in self._stranded if self._fleet.is_ending(sequence.model)]
        # Without a token, a request can still move to the new weights.
        return [s for s in ending if any(each.output for each in s.all_choices)]

    def awaited_weights(self) -> set[ModelKey]:
        """The weights that queued sequences are bound to."""
        return {s.model for queue in (self._suspects, self._ordinary) for s in queue if s.begun}

    def take_startable(self, now: float) -> Iterator[tuple[RoutedSequence, Placement]]:
        """Take out each sequence that can start. Start each before asking for the next.

        A suspect (see `poison`) starts only on workers that have computed a token for all their
        other attempts, and they get nothing more until it has a token too. So if they die, it was
        the cause.
        """
        choose = self._policy.choose
        reserved: list[Worker] = []
        for sequence, eligible in self._servable(self._suspects, now):
            placement = choose(sequence, eligible, lambda w: not w.on_trial and w.busy_until <= now)
            if placement is None or any(worker.unproven for worker in placement.workers):
                reserved = placement.workers if placement else []
                break
            del self._suspects[sequence]
            yield sequence, placement
        for sequence, eligible in self._servable(self._ordinary, now):
            placement = choose(sequence, eligible, lambda w: w.has_room and w not in reserved)
            if placement is None:
                break
            self.remove(sequence)
            yield sequence, placement
        if self._ordinary and now > self._passed_at:  # Once a tick, since it looks at every worker.
            self._passed_at = now
            yield from self._take_beyond_limit(reserved, now)

    def key_spaces(self, sequence: RoutedSequence) -> list[KeySpace]:
        """The key spaces in which the sequence's prefix would be looked up, if it started now."""
        return self._policy.key_spaces(sequence, self._eligible(sequence))

    def take_forks(self, sequence: RoutedSequence) -> list[RoutedSequence]:
        """Take out the choices that can share this one's prefill on its decode worker."""
        forks = self._forks(sequence)
        for fork in forks:
            self.remove(fork)
        return forks

    def _take_beyond_limit(
        self, reserved: list[Worker], now: float
    ) -> Iterator[tuple[RoutedSequence, Placement]]:
        """Let a few of each request class past the workers' full queues, so that a flood of one
        class does not hold up the others. docs/scheduling.md explains classes and probes."""
        probing = now - self._probed_at >= PATIENCE_SECONDS / 2
        for each, queue in list(self._classes.items()):
            for sequence, eligible in self._servable(queue, now):
                if not (placement := self._place_beyond_limit(sequence, eligible, reserved, each)):
                    break
                yield sequence, placement
            probe = next(reversed(queue), None) if probing and each.is_probed else None
            if probe and now - probe.arrived_at <= RECENT_SECONDS:
                self._probed_at, eligible = now, self._eligible(probe)
                if eligible and (
                    placement := self._place_beyond_limit(probe, eligible, reserved, None)
                ):
                    for load in placement.loads.values():
                        load.probe = True
                    yield probe, placement

    def _place_beyond_limit(
        self,
        sequence: RoutedSequence,
        eligible: EligibleWorkers,
        reserved: list[Worker],
        room_for: RequestClass | None,
    ) -> Placement | None:
        def free(worker: Worker) -> bool:
            room = worker.has_room_for(room_for) if room_for else not worker.on_trial
            return room and worker not in reserved

        eligible.with_full = True
        if placement := self._policy.choose(sequence, eligible, free):
            self.remove(sequence)
        return placement

    def _forks(self, sequence: RoutedSequence) -> list[RoutedSequence]:
        if not sequence.forks or sequence.output or is_suspect(sequence):
            return []
        queued = [s for s in sequence.forks if s is not sequence and s in self._ordinary]
        return [s for s in queued if not s.output and not s.sampling.score_prompt]

    def _servable(
        self, queue: OrderedDict[RoutedSequence, None], now: float
    ) -> Iterator[tuple[RoutedSequence, EligibleWorkers]]:
        """Yield the queue's head until it is empty. A head that no worker can serve is stranded."""
        while queue:
            sequence = next(iter(queue))
            if eligible := self._eligible(sequence):
                yield sequence, eligible
            else:
                self.remove(sequence)
                self._stranded[sequence] = now

    def _move_to_new_weights(self, sequence: RoutedSequence) -> EligibleWorkers | None:
        """Move a request that has not begun to the weights that now serve under its name."""
        successor = self._fleet.successor(sequence.model)
        if not successor or successor == sequence.model or sequence.begun:
            return None
        for each in sequence.all_choices:
            each.model = successor
        return self._eligible(sequence)

    def _eligible(self, sequence: RoutedSequence) -> EligibleWorkers:
        eligible = self._eligible_in(self._fleet.snapshot, sequence)
        if not eligible and sequence.begun:
            return self._eligible_in(self._fleet.snapshot.finishing, sequence)
        return eligible

    def _eligible_in(self, snapshot: FleetSnapshot, sequence: RoutedSequence) -> EligibleWorkers:
        """Decides between a hand-off, a prefill worker alone and a decode worker alone."""
        prefillers, decoders, paired = snapshot.fitting(sequence)
        if sequence.failed_handoffs >= MAX_FAILED_HANDOFFS and decoders:
            return EligibleWorkers(NOBODY, decoders, NOBODY)
        tail_decoders = NOBODY if sequence.tail_refused else paired
        last_token = len(sequence.output) + 1 == sequence.max_new_tokens
        if prefillers and last_token and not (decoders and self._forks(sequence)):
            return EligibleWorkers(prefillers, NOBODY, tail_decoders)
        if paired:
            return EligibleWorkers(prefillers, paired, tail_decoders)
        return EligibleWorkers(NOBODY, decoders, NOBODY)

"""The queue of sequences that have no attempt, and the workers that each may be given to."""

from collections import OrderedDict
from collections.abc import Iterator

from common.wire.request_class import PATIENCE_SECONDS, RECENT_SECONDS, RequestClass
from router.core.fleet import NOBODY, Fleet, FleetSnapshot
from router.core.keys import KeySpace
from router.core.poison import is_suspect
from router.core.policy import Options, Placement, RoutingPolicy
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
        """The ordinary ones again. No class is empty."""
        self._passed_at = self._probed_at = 0.0
        self._stranded: dict[RoutedSequence, float] = {}
        """Sequences that no worker can serve, and since when."""

    def __len__(self) -> int:
        return len(self._suspects) + len(self._ordinary) + len(self._stranded)

    def add(self, sequence: RoutedSequence) -> None:
        """Queue a sequence. One that has lost an attempt goes first: its client has waited."""
        queues = [self._suspects]
        if not is_suspect(sequence):
            queues = [
                self._ordinary,
                self._classes.setdefault(sequence.request_class, OrderedDict()),
            ]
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
        """Queue again what can be served now, and return what has been stranded `since`."""
        for sequence in [s for s in self._stranded if self._options(s) or self._move(s)]:
            del self._stranded[sequence]
            self.add(sequence)
        overdue = [sequence for sequence, at in self._stranded.items() if at <= since]
        return [sequence for sequence in overdue if sequence.begun or not self._fleet.updating]

    def why_stranded(self, sequence: RoutedSequence) -> str:
        """A clause for its error, if its model has no decode worker at all."""
        name = sequence.model.name
        return (
            "" if self._fleet.snapshot.offers.get(name) else f": {self._fleet.why_no_decoder(name)}"
        )

    def orphans(self) -> list[RoutedSequence]:
        """The stranded answers whose weights an update has taken away."""
        ending = [sequence for sequence in self._stranded if self._fleet.is_ending(sequence.model)]
        # One without a token can still move, once its other choices have been handed back too.
        return [
            sequence for sequence in ending if any(each.output for each in sequence.all_choices)
        ]

    def awaited(self) -> set[ModelKey]:
        """The weights that queued sequences are bound to."""
        return {s.model for queue in (self._suspects, self._ordinary) for s in queue if s.begun}

    def plans(self, now: float) -> Iterator[tuple[RoutedSequence, Placement]]:
        """Take out each sequence that can start. Start each before asking for the next.

        A suspect starts only on workers that have computed a token for everything else that they
        hold, and they get nothing more until it has a token too. So if they die, it was the cause.
        """
        choose = self._policy.choose
        reserved: list[Worker] = []
        for sequence, options in self._servable(self._suspects, now):
            plan = choose(sequence, options, lambda w: not w.on_trial and w.busy_until <= now)
            if plan is None or any(worker.unproven for worker in plan.workers):
                reserved = plan.workers if plan else []
                break
            del self._suspects[sequence]
            yield sequence, plan
        for sequence, options in self._servable(self._ordinary, now):
            plan = choose(sequence, options, lambda w: w.has_room and w not in reserved)
            if plan is None:
                break
            self.remove(sequence)
            yield sequence, plan
        if self._ordinary and now > self._passed_at:  # Once a tick, since it looks at every worker.
            self._passed_at = now
            yield from self._passing(reserved, now)

    def key_spaces(self, sequence: RoutedSequence) -> list[KeySpace]:
        """Those in which the sequence would be looked up, if it were planned now."""
        return self._policy.key_spaces(sequence, self._options(sequence))

    def take_forks(self, sequence: RoutedSequence) -> list[RoutedSequence]:
        """Take out the choices that can share this one's prefill on its decode worker."""
        forks = self._forks(sequence)
        for fork in forks:
            self.remove(fork)
        return forks

    def _passing(
        self, reserved: list[Worker], now: float
    ) -> Iterator[tuple[RoutedSequence, Placement]]:
        """When the workers' queues are full, what must still reach them to get its share."""
        probing = now - self._probed_at >= PATIENCE_SECONDS / 2
        for each, queue in list(self._classes.items()):
            for sequence, options in self._servable(queue, now):
                if not (plan := self._plan_beyond_queue(sequence, options, reserved, each)):
                    break
                yield sequence, plan
            probe = next(reversed(queue), None) if probing and each.is_probed else None
            if probe and now - probe.arrived_at <= RECENT_SECONDS:
                self._probed_at, options = now, self._options(probe)
                if options and (plan := self._plan_beyond_queue(probe, options, reserved, None)):
                    for share in plan.shares.values():
                        share.probe = True
                    yield probe, plan

    def _plan_beyond_queue(
        self,
        sequence: RoutedSequence,
        options: Options,
        reserved: list[Worker],
        room_for: RequestClass | None,
    ) -> Placement | None:
        def free(worker: Worker) -> bool:
            room = worker.has_room_for(room_for) if room_for else not worker.on_trial
            return room and worker not in reserved

        options.with_full = True
        if plan := self._policy.choose(sequence, options, free):
            self.remove(sequence)
        return plan

    def _forks(self, sequence: RoutedSequence) -> list[RoutedSequence]:
        if not sequence.forks or sequence.output or is_suspect(sequence):
            return []
        queued = [s for s in sequence.forks if s is not sequence and s in self._ordinary]
        return [s for s in queued if not s.output and not s.sampling.score_prompt]

    def _servable(
        self, queue: OrderedDict[RoutedSequence, None], now: float
    ) -> Iterator[tuple[RoutedSequence, Options]]:
        """The head of the queue, again and again, after setting aside what nobody can serve."""
        while queue:
            sequence = next(iter(queue))
            if options := self._options(sequence):
                yield sequence, options
            else:
                self.remove(sequence)
                self._stranded[sequence] = now

    def _move(self, sequence: RoutedSequence) -> Options | None:
        """To the weights that now serve under its name. One answer never mixes two."""
        successor = self._fleet.successor(sequence.model)
        if not successor or successor == sequence.model or sequence.begun:
            return None
        for each in sequence.all_choices:
            each.model = successor
        return self._options(sequence)

    def _options(self, sequence: RoutedSequence) -> Options:
        options = self._options_in(self._fleet.snapshot, sequence)
        if not options and sequence.begun:
            return self._options_in(self._fleet.finishing_snapshot, sequence)
        return options

    def _options_in(self, snapshot: FleetSnapshot, sequence: RoutedSequence) -> Options:
        prefillers, decoders, paired = snapshot.fitting(sequence)
        if sequence.failed_handoffs >= MAX_FAILED_HANDOFFS and decoders:
            return Options(NOBODY, decoders, NOBODY)
        stand_ins = NOBODY if sequence.tail_refused else paired
        last_token = len(sequence.output) + 1 == sequence.max_new_tokens
        if prefillers and last_token and not (decoders and self._forks(sequence)):
            return Options(prefillers, NOBODY, stand_ins)
        if paired:
            return Options(prefillers, paired, stand_ins)
        return Options(NOBODY, decoders, NOBODY)

"""Chooses the workers for one sequence, by the router's policy."""

from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import islice
from random import Random
from typing import Literal, get_args

from common.wire.prefix import Key
from router.core import delay
from router.core.actions import Route
from router.core.delay import Hit
from router.core.fleet import Candidates, Fleet
from router.core.index import Level
from router.core.keys import KeySpace
from router.core.poison import is_suspect
from router.core.ranking import Ranking
from router.core.sequence import RoutedSequence
from router.core.worker import AttemptLoad, Worker

Routing = Literal["cache-aware", "least-load", "round-robin", "power-of-two"]
Free = Callable[[Worker], bool]

SHORTLIST = 8
"""Of a larger group, only so many of the least loaded are weighed, and so many with the prefix."""
TAILS_AT_ONCE = 4
"""A decode worker's outstanding tails add up to at most so many of the longest."""


@dataclass(slots=True)
class Placement:
    prefill: Worker | None
    decode: Worker | None
    tail: int | None = None
    """The most tokens that the decode worker may compute, if it is counted on for the rest."""
    shares: dict[Worker, AttemptLoad] = field(default_factory=dict)

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker in (self.prefill, self.decode) if worker]

    @property
    def route(self) -> Route:
        if self.prefill:
            return "handoff" if self.decode else "prefill_only"
        return "decode_only" if self.tail is None else "local_tail"


@dataclass(slots=True)
class Options:
    """The workers to choose from. A role that the sequence does not need has none."""

    prefillers: Candidates
    decoders: Candidates
    stand_ins: Candidates
    """Decode workers that may do without the prefill worker, if they cache enough."""
    with_full: bool = False
    """Whether workers with full queues count too, which the ranking leaves out."""

    def __bool__(self) -> bool:
        return bool(self.prefillers or self.decoders)


@dataclass(slots=True)
class _Search:
    sequence: RoutedSequence
    options: Options
    free: Free
    keys: dict[KeySpace, list[Key]]
    levels: list[Level]


class RoutingPolicy:
    def __init__(self, fleet: Fleet, routing: Routing, tail_tokens: int, random: Random) -> None:
        if routing not in get_args(Routing):
            raise ValueError(f"the policy is one of {', '.join(get_args(Routing))}: {routing!r}")
        self._fleet, self._random = fleet, random
        self._routing, self._tail_tokens = routing, tail_tokens
        self._aware = routing == "cache-aware"
        self._ranking = Ranking(fleet, self._load, random)
        self._turns = {"prefill": 0, "decode": 0}
        self._typical_prompt = delay.STREAM
        """A running mean of the tokens that prefill workers were given to compute."""

    def follows(self, worker: Worker) -> bool:
        """Whether any choice depends on what this worker caches."""
        wanted = self._aware or (self._tail_tokens > 0 and worker.info.role == "decode")
        return wanted and self._fleet.index.max_pages > 0

    def key_spaces(self, sequence: RoutedSequence, options: Options) -> list[KeySpace]:
        """Those in which the sequence's keys could change the choice."""
        index = self._fleet.index
        if sequence.sampling.score_prompt or not index.max_pages:
            return []
        groups = [g for g in (options.prefillers, options.decoders) if self._aware and len(g) > 1]
        spaces = {space for group in groups for space in group.key_spaces}
        if self._tail_tokens and (self._aware or options.decoders):
            # Only a local tail is at stake in these, and the first page can rule that out.
            for space in options.stand_ins.key_spaces:
                first = sequence.keys.first(space)
                if first is None or index.may_find(first):
                    spaces.add(space)
        return sorted(spaces)

    def choose(self, sequence: RoutedSequence, options: Options, free: Free) -> Placement | None:
        """None while the workers that it needs are all busy."""
        if is_suspect(sequence):
            return self._for_suspect(_Search(sequence, options, free, {}, []))
        first = options.decoders or options.prefillers
        lightest = self._lightest(first, free, options.with_full)
        if not lightest:
            return None
        search = self._look_up(sequence, options, free)
        if self._aware:
            return self._least_delay(search, lightest)
        decode = self._by_turn_or_load(first, search, free, lightest) if options.decoders else None
        if decode and self._takes_tail(decode, search, Hit.of(decode, search.levels)):
            return self._plan(search, None, decode, self._tail_tokens)
        prefill, partner = None, self._partner_of(decode, free)
        if partners := self._lightest(options.prefillers, partner):
            prefill = self._by_turn_or_load(options.prefillers, search, partner, partners)
        return self._plan(search, prefill, decode) if prefill or not options.prefillers else None

    # Shortlists

    def _look_up(self, sequence: RoutedSequence, options: Options, free: Free) -> _Search:
        search = _Search(sequence, options, free, {}, [])
        for space in self.key_spaces(sequence, options):
            keys = search.keys[space] = sequence.keys.reusable(space, sequence.output)
            search.levels += self._fleet.index.find(keys, space.page_size)
        search.levels.sort(reverse=True)
        return search

    def _lightest(self, group: Candidates, free: Free, with_full: bool = False) -> list[Worker]:
        if with_full:
            return nsmallest(SHORTLIST, filter(free, group.workers), key=self._load)
        if len(group) <= SHORTLIST or not group.ranked:
            return list(filter(free, group.workers))
        ranked = self._ranking.lightest(group.workers[0].info.role, group.workers[0].model)
        return list(
            islice((w for w in ranked if w.cache.slot in group.by_slot and free(w)), SHORTLIST)
        )

    def _holders(self, group: Candidates, levels: list[Level], free: Free) -> list[Worker]:
        """Those of a large group with the longest prefixes. Equals take turns at random."""
        slots: list[int] = []
        for level in levels if len(group) > SHORTLIST else ():
            bits = level.bits & group.bits
            start = self._random.randrange(bits.bit_length()) if bits else 0
            while bits and len(slots) < SHORTLIST:
                part = bits & ((2 << start) - 1) or bits
                slots.append((part.bit_length() - 1) // 2)
                bits &= ~(3 << 2 * slots[-1])
            if len(slots) == SHORTLIST:
                break
        return list(filter(free, (group.by_slot[slot] for slot in slots)))

    def _partner_of(self, decode: Worker | None, free: Free) -> Free:
        if decode is None:
            return free
        return lambda prefill: free(prefill) and self._fleet.can_pair(prefill, decode)

    def _load(self, worker: Worker) -> float:
        if self._aware or worker.info.role == "prefill":
            return delay.backlog(worker, self._typical_prompt)
        return worker.requests

    def _least(self, workers: list[Worker], cost: Callable[[Worker], float]) -> Worker:
        if len(workers) == 1:
            return workers[0]
        # Ties are broken at random, or routers that share a fleet would all pick the same worker.
        return min(workers, key=lambda worker: (cost(worker), self._random.random()))

    # The policies

    def _least_delay(self, search: _Search, lightest: list[Worker]) -> Placement | None:
        options, free = search.options, search.free
        prefill = self._best_prefill(search, free)
        if not options.decoders:
            assert prefill
            return self._for_last_token(search, prefill)
        length = search.sequence.length
        computed = self._prefill_delay(prefill, search) if prefill else delay.computing(length)
        decoders = lightest + self._holders(options.decoders, search.levels, free)
        decode = self._least(decoders, lambda worker: self._decode_delay(worker, search, computed))
        if self._takes_tail(decode, search, Hit.of(decode, search.levels)):
            return self._plan(search, None, decode, self._tail_tokens)
        if prefill and not self._fleet.can_pair(prefill, decode):
            prefill = self._best_prefill(search, self._partner_of(decode, free))
        return self._plan(search, prefill, decode) if prefill or not options.prefillers else None

    def _best_prefill(self, search: _Search, free: Free) -> Worker | None:
        group = search.options.prefillers
        workers = self._lightest(group, free) + self._holders(group, search.levels, free)
        return self._least(workers, lambda w: self._prefill_delay(w, search)) if workers else None

    def _prefill_delay(self, worker: Worker, search: _Search) -> float:
        lacking = search.sequence.length - Hit.of(worker, search.levels).expected
        return self._load(worker) + delay.computing(lacking)

    def _decode_delay(self, worker: Worker, search: _Search, computed: float) -> float:
        """Less what it would be on an idle worker that caches nothing."""
        length, hit = search.sequence.length, Hit.of(worker, search.levels)
        load = self._load(worker) + delay.waiting_for_memory(worker, length, hit)
        if not hit.expected:
            return load
        if not search.options.prefillers:
            return load - delay.shared_saving(worker, hit, delay.computing(hit.expected))
        warm = computed + delay.moving(length - hit.expected)
        if self._takes_tail(worker, search, hit):
            warm = min(warm, delay.computing(length - hit.held))
        return load - delay.shared_saving(worker, hit, computed + delay.moving(length) - warm)

    def _for_last_token(self, search: _Search, prefill: Worker) -> Placement:
        """No hand-off is saved here, so streams are disturbed only for a clear gain."""
        group, length = search.options.stand_ins, search.sequence.length
        workers = self._holders(group, search.levels, search.free)
        if len(group) <= SHORTLIST:
            workers = list(filter(search.free, group.workers))
        delays = {
            worker: worker.queued
            + delay.computing(length - hit.held)
            + delay.waiting_for_memory(worker, length, hit)
            for worker in workers
            if self._takes_tail(worker, search, hit := Hit.of(worker, search.levels))
        }
        if delays and min(delays.values()) + delay.HANDOFF < self._prefill_delay(prefill, search):
            decode = self._least(list(delays), delays.__getitem__)
            return self._plan(search, None, decode, self._tail_tokens)
        return self._plan(search, prefill, None)

    def _by_turn_or_load(
        self, group: Candidates, search: _Search, free: Free, lightest: list[Worker]
    ) -> Worker:
        workers = group.workers
        if self._routing == "round-robin":
            role = workers[0].info.role
            while True:  # It ends, since `lightest` are free.
                self._turns[role] += 1
                if free(worker := workers[self._turns[role] % len(workers)]):
                    return worker
        if self._routing == "power-of-two" and len(workers) > 2:
            lightest = list(filter(free, self._random.sample(workers, 2))) or lightest
        return self._least(lightest, lambda worker: _work(worker, search.sequence))

    def _for_suspect(self, search: _Search) -> Placement | None:
        """Under every policy it wants a short queue most, since it waits for that to empty."""

        def pick(group: Candidates, free: Free) -> Worker | None:
            workers = list(filter(free, group.workers))
            shortest = min((len(worker.unproven) for worker in workers), default=0)
            workers = [worker for worker in workers if len(worker.unproven) == shortest]
            return self._least(workers, lambda w: _work(w, search.sequence)) if workers else None

        options = search.options
        decode = pick(options.decoders, search.free)
        prefill = pick(options.prefillers, self._partner_of(decode, search.free))
        if (options.decoders and not decode) or (options.prefillers and not prefill):
            return None
        return self._plan(search, prefill, decode)

    # What a choice means for the workers

    def _takes_tail(self, decode: Worker, search: _Search, hit: Hit) -> bool:
        """Only pages that are there count, since the worker refuses an order that lacks more."""
        tail = search.sequence.length - hit.held
        return (
            hit.held > 0
            and bool(search.options.stand_ins)
            and tail <= self._tail_tokens
            and decode.tail_tokens + tail <= TAILS_AT_ONCE * self._tail_tokens
        )

    def _plan(
        self,
        search: _Search,
        prefill: Worker | None,
        decode: Worker | None,
        tail: int | None = None,
    ) -> Placement:
        plan, length = Placement(prefill, decode, tail), search.sequence.length
        for worker in plan.workers:
            hit = Hit.of(worker, search.levels)
            work = length - (hit.expected if tail is None else hit.held)
            if worker is prefill:
                self._typical_prompt += (work - self._typical_prompt) / 16
            share = AttemptLoad(
                work=int(delay.MOVE * work) if prefill and worker is decode else work,
                tail=0 if tail is None else work,
                memory=delay.memory_needed(worker, length, hit),
                prefix=hit.key,
            )
            if self._aware and worker.info.prefix_cache:
                space = KeySpace.of(worker.info)
                share.first_page = hit.expected // space.page_size
                share.coming = search.keys.get(space, [])[share.first_page :]
                if (
                    worker is decode
                    and hit.key
                    and decode.is_bringing(hit.key, share.first_page - 1)
                ):
                    share.memory = length - hit.expected
            plan.shares[worker] = share
        return plan


def _work(worker: Worker, sequence: RoutedSequence) -> int:
    """Requests on a decode worker, tokens on a prefill worker."""
    if worker.info.role == "decode":
        return worker.requests
    # Other routers' prompts are taken to be as long as this one.
    return worker.queued + worker.foreign_requests * sequence.length

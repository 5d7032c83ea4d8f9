"""The routing policies, which choose the prefill and the decode worker for one sequence.

To add one, subclass `LeastLoadPolicy` and write `_pick`, or subclass `RoutingPolicy` and write
`_place` to choose both workers together. Then name it in `Routing` and `POLICIES`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from heapq import nsmallest
from itertools import count, islice
from random import Random
from typing import ClassVar, Literal

from common.wire.messages import Pace
from router.core import delay, slack
from router.core.adapters import slot_delay, with_slot
from router.core.delay import Hit
from router.core.fleet import Candidates, Fleet
from router.core.index import Level
from router.core.keys import KeySpace
from router.core.placement import EligibleWorkers, IsFree, LoadRanking, Placement, Search
from router.core.poison import is_suspect
from router.core.sequence import RoutedSequence
from router.core.worker import AttemptLoad, Worker

Routing = Literal["adaptive", "cache-aware", "least-load", "round-robin", "power-of-two"]

SHORTLIST = 8
"""In a larger group, only this many of the least loaded workers are compared, and this many of
those that cache the prefix."""
TAILS_AT_ONCE = 4
"""A *tail* is the uncached end of a prompt, which a decode worker computes itself to save the
hand-off. The tails that wait on one worker add up to at most this many times the longest
allowed."""


class RoutingPolicy(ABC):
    """What all policies share: the shortlists, suspects, and the load that a placement adds."""

    cache_aware: ClassVar[bool] = False

    def __init__(self, fleet: Fleet, tail_tokens: int, random: Random, ttft_target: float) -> None:
        self._fleet, self._tail_tokens, self._random = fleet, tail_tokens, random
        self._patience = slack.patience(ttft_target)
        self._ranking = LoadRanking(fleet, self._load, random)
        self._typical_prompt = delay.STREAM
        """A running mean of the tokens that prefill workers were given to compute."""

    def follows(self, worker: Worker) -> bool:
        """Whether the cache index should track this worker's pages."""
        wanted = self.cache_aware or (self._tail_tokens > 0 and worker.info.role == "decode")
        return wanted and self._fleet.index.max_pages > 0

    def key_spaces(self, sequence: RoutedSequence, eligible: EligibleWorkers) -> list[KeySpace]:
        """The key spaces worth hashing for: those in which a hit could change the choice."""
        index = self._fleet.index
        if sequence.sampling.score_prompt or not index.max_pages:
            return []
        groups = [
            g for g in (eligible.prefillers, eligible.decoders) if self.cache_aware and len(g) > 1
        ]
        spaces = {space for group in groups for space in group.key_spaces}
        if self._tail_tokens and (self.cache_aware or eligible.decoders):
            # Here a hit matters only for a tail, and a miss on the first page rules that out.
            for space in eligible.tail_decoders.key_spaces:
                first = sequence.keys.first(space)
                if first is None or index.may_find(first):
                    spaces.add(space)
        return sorted(spaces)

    def choose(
        self, sequence: RoutedSequence, eligible: EligibleWorkers, free: IsFree
    ) -> Placement | None:
        """The sequence's workers, or None while all that could take it are busy."""
        search = Search(sequence, eligible, free, self._fleet.store)
        if is_suspect(sequence):
            return self._for_suspect(search)
        first = eligible.decoders or eligible.prefillers
        least_loaded = self._least_loaded(first, free, eligible.with_full)
        if not least_loaded and not self._idle_prefillers(search):
            return None
        search.look_up(self.key_spaces(sequence, eligible), self._fleet.index)
        return self._place(search, least_loaded)

    @abstractmethod
    def _place(self, search: Search, least_loaded: list[Worker]) -> Placement | None:
        """`least_loaded` is a shortlist of free decode workers, or of prefill workers if the
        sequence needs no decode worker. It is empty only if there are `_idle_prefillers`."""

    def _idle_prefillers(self, search: Search) -> list[Worker]:
        """The prefill workers that could generate the answer as well."""
        return []

    def _least_loaded(
        self, group: Candidates, free: IsFree, with_full: bool = False
    ) -> list[Worker]:
        if with_full:
            return nsmallest(SHORTLIST, filter(free, group.workers), key=self._load)
        if len(group) <= SHORTLIST or not group.ranked:
            return list(filter(free, group.workers))
        ranked = self._ranking.least_loaded(group.workers[0].info.role, group.workers[0].model)
        usable = (w for w in ranked if w.cache.slot in group.by_slot and free(w))
        return list(islice(usable, SHORTLIST))

    def _with_prefix(self, group: Candidates, levels: list[Level], free: IsFree) -> list[Worker]:
        """The workers of a large group that cache the longest prefixes. Ties go at random."""
        slots: list[int] = []
        for level in levels if len(group) > SHORTLIST else ():
            # Each worker has two bits. Take workers downwards from a random bit, and wrap around.
            bits = level.bits & group.bits
            start = self._random.randrange(bits.bit_length()) if bits else 0
            while bits and len(slots) < SHORTLIST:
                part = bits & ((2 << start) - 1) or bits
                slots.append((part.bit_length() - 1) // 2)
                bits &= ~(3 << 2 * slots[-1])
            if len(slots) == SHORTLIST:
                break
        return list(filter(free, (group.by_slot[slot] for slot in slots)))

    def _best_prepared(self, group: Candidates, search: Search, free: IsFree) -> list[Worker]:
        """The workers of a large group that have the sequence's prefix or its adapter."""
        workers = self._with_prefix(group, search.levels, free)
        if search.sequence.adapter and len(group) > SHORTLIST:
            loaded = filter(free, with_slot(group.workers, search.sequence))
            workers += nsmallest(SHORTLIST, loaded, key=self._load)
        return workers

    def _partner_of(self, decode: Worker | None, free: IsFree) -> IsFree:
        if decode is None:
            return free
        return lambda prefill: free(prefill) and self._fleet.snapshot.can_pair(prefill, decode)

    def _load(self, worker: Worker) -> float:
        if self.cache_aware or worker.info.role == "prefill":
            return delay.backlog(worker, self._typical_prompt)
        return worker.requests

    def _least(self, workers: list[Worker], cost: Callable[[Worker], float]) -> Worker:
        if len(workers) == 1:
            return workers[0]
        # Ties are broken at random, or routers that share a fleet would all pick the same worker.
        return min(workers, key=lambda worker: (cost(worker), self._random.random()))

    def _for_suspect(self, search: Search) -> Placement | None:
        """A suspect starts only on empty queues, so every policy takes the shortest ones."""

        def pick(group: Candidates, free: IsFree) -> Worker | None:
            workers = list(filter(free, group.workers))
            shortest = min((len(worker.unproven) for worker in workers), default=0)
            workers = [worker for worker in workers if len(worker.unproven) == shortest]
            return self._least(workers, lambda w: _work(w, search.sequence)) if workers else None

        eligible = search.eligible
        decode = pick(eligible.decoders, search.free)
        prefill = pick(eligible.prefillers, self._partner_of(decode, search.free))
        if (eligible.decoders and not decode) or (eligible.prefillers and not prefill):
            return None
        return self._placement(search, prefill, decode)

    def _takes_tail(self, decode: Worker, search: Search, hit: Hit) -> bool:
        """Whether the decode worker can do without a prefill worker. Pages that are only expected
        do not count, since it refuses an order whose tail turns out longer."""
        tail = search.sequence.length - hit.held
        return (
            hit.held > 0
            and bool(search.eligible.tail_decoders)
            and tail <= self._tail_tokens
            and decode.tail_tokens + tail <= TAILS_AT_ONCE * self._tail_tokens
        )

    def _placement(
        self,
        search: Search,
        prefill: Worker | None,
        decode: Worker | None,
        tail: int | None = None,
    ) -> Placement:
        placement, length = Placement(prefill, decode, tail), search.sequence.length
        for worker in placement.workers:
            hit = search.hit(worker)
            pulls = prefill is not None and worker is decode
            done = hit.expected if pulls else search.saved(worker) if tail is None else hit.held
            work = length - done
            if worker is prefill:
                self._typical_prompt += (work - self._typical_prompt) / 16
            load = AttemptLoad(
                work=int(delay.MOVE * work) if pulls else work,
                tail=0 if tail is None else work,
                memory=delay.memory_needed(worker, length, hit),
                prefix=hit.key,
                computes=range(0) if pulls else range(done, length),
            )
            if self.cache_aware and worker.info.prefix_cache:
                space = KeySpace.of(worker.info)
                load.first_page = hit.expected // space.page_size
                load.coming = search.keys.get(space, [])[load.first_page :]
                last_hit = load.first_page - 1
                if worker is decode and hit.key and decode.is_bringing(hit.key, last_hit):
                    load.memory = worker.memory_for(length, hit.expected)
            placement.loads[worker] = load
        return placement


class CacheAwarePolicy(RoutingPolicy):
    """The workers with the least predicted delay, given their loads and their prefix caches."""

    cache_aware = True

    def _place(self, search: Search, least_loaded: list[Worker]) -> Placement | None:
        eligible, free = search.eligible, search.free
        prefill = self._best_prefill(search, free)
        if not eligible.decoders:
            assert prefill
            return self._for_last_token(search, prefill)
        length = search.sequence.length
        computed = self._prefill_delay(prefill, search) if prefill else delay.computing(length)
        decoders = least_loaded + self._best_prepared(eligible.decoders, search, free)
        decode = self._least(decoders, lambda worker: self._decode_delay(worker, search, computed))
        if self._takes_tail(decode, search, search.hit(decode)):
            return self._placement(search, None, decode, self._tail_tokens)
        if prefill and not self._fleet.snapshot.can_pair(prefill, decode):
            prefill = self._best_prefill(search, self._partner_of(decode, free))
        if eligible.prefillers and not prefill:
            return None
        return self._placement(search, prefill, decode)

    def _best_prefill(self, search: Search, free: IsFree) -> Worker | None:
        workers = self._prefillers(search, free)
        return self._least(workers, lambda w: self._prefill_delay(w, search)) if workers else None

    def _prefillers(self, search: Search, free: IsFree) -> list[Worker]:
        group = search.eligible.prefillers
        return self._least_loaded(group, free) + self._best_prepared(group, search, free)

    def _prefill_delay(self, worker: Worker, search: Search) -> float:
        lacking = search.sequence.length - search.saved(worker)
        return self._load(worker) + delay.computing(lacking) + slot_delay(worker, search.sequence)

    def _decode_delay(self, worker: Worker, search: Search, computed: float) -> float:
        """The predicted delay, relative to that on an idle worker with an empty cache."""
        length, hit = search.sequence.length, search.hit(worker)
        load = self._load(worker) + delay.waiting_for_memory(worker, length, hit)
        load += slot_delay(worker, search.sequence)
        if not search.eligible.prefillers:
            # Every worker can load from the store, so its pages draw no crowd to one of them.
            loaded = min(hit.expected, search.stored(worker)) * (1 - worker.store_cost)
            own = delay.computing(hit.expected - loaded)
            shared = delay.computing(search.saved(worker)) - own
            return load - shared - delay.shared_saving(worker, hit, own)
        if not hit.expected:
            return load
        warm = computed + delay.moving(length - hit.expected)
        if self._takes_tail(worker, search, hit):
            warm = min(warm, delay.computing(length - hit.held))
        return load - delay.shared_saving(worker, hit, computed + delay.moving(length) - warm)

    def _for_last_token(self, search: Search, prefill: Worker) -> Placement:
        """For a sequence that needs one more token, which a prefill worker can give without a
        hand-off. A decode worker is chosen only if it is clearly faster, since that slows its
        streams."""
        group, length = search.eligible.tail_decoders, search.sequence.length
        workers = self._with_prefix(group, search.levels, search.free)
        if len(group) <= SHORTLIST:
            workers = list(filter(search.free, group.workers))
        delays = {
            worker: worker.queued
            + delay.computing(length - hit.held)
            + delay.waiting_for_memory(worker, length, hit)
            for worker in workers
            if self._takes_tail(worker, search, hit := search.hit(worker))
        }
        if delays and min(delays.values()) + delay.HANDOFF < self._prefill_delay(prefill, search):
            decode = self._least(list(delays), delays.__getitem__)
            return self._placement(search, None, decode, self._tail_tokens)
        return self._placement(search, prefill, None)


class AdaptivePolicy(CacheAwarePolicy):
    """Lets each role take over the other's work when it has time to spare. See `slack`."""

    def key_spaces(self, sequence: RoutedSequence, eligible: EligibleWorkers) -> list[KeySpace]:
        """Even one worker of each role is a choice."""
        spaces = super().key_spaces(sequence, eligible)
        hashes = self._fleet.index.max_pages and not sequence.sampling.score_prompt
        if hashes and self._usual_pace(sequence, eligible):
            return sorted({*spaces, *eligible.prefillers.key_spaces, *eligible.decoders.key_spaces})
        return spaces

    def _place(self, search: Search, least_loaded: list[Worker]) -> Placement | None:
        eligible, free = search.eligible, search.free
        usual = self._usual_pace(search.sequence, eligible)
        if not usual or not (prefillers := self._prefillers(search, free)):
            return super()._place(search, least_loaded)
        ttft = partial(slack.ttft, search=search, usual=usual)
        if not least_loaded:
            idle = self._idle_prefillers(search)
            return self._in_slack(search, self._least(idle, ttft)) if idle else None

        # A data-parallel group's measured costs are mostly the time that it waited for the others.
        by_tokens = any(map(slack.in_lockstep, prefillers))
        in_tokens = partial(self._prefill_delay, search=search)
        prefill = self._least(prefillers, in_tokens if by_tokens else ttft)
        computed = delay.computing(search.sequence.length - search.saved(prefill))
        decoders = least_loaded + self._best_prepared(eligible.decoders, search, free)
        # A stream outlasts the prompts that are queued on its worker, so these do not count.
        decode = self._least(decoders, lambda w: self._decode_delay(w, search, computed) - w.queued)
        if slack.is_full(decode, search) and (idle := self._idle_prefillers(search)):
            return self._in_slack(search, self._least(idle, ttft))
        in_time = decode.forecast.wait(usual) <= ttft(prefill) + self._patience / 2
        if in_time and (placement := self._if_short(search, decode)):
            return placement
        if slack.is_held_up(prefill, decoders, search, usual, self._patience):
            soonest = self._least([prefill, *filter(slack.takes_prompts, decoders)], ttft)
            if soonest is not prefill:
                return self._in_slack(search, soonest)
        if self._fleet.snapshot.can_pair(prefill, decode):
            return self._placement(search, prefill, decode)
        return super()._place(search, least_loaded)

    def _usual_pace(self, sequence: RoutedSequence, eligible: EligibleWorkers) -> Pace | None:
        """A prefill worker's measured costs. None if the roles are to be kept apart."""
        if not eligible.prefillers.workers or not eligible.decoders:
            return None
        # Encoding media cannot be cut into chunks, and would stall streams.
        if sequence.media or self._fleet.snapshot.roles_share_a_device:
            return None
        paces = (worker.forecast.pace for worker in eligible.prefillers.workers)
        return next((pace for pace in paces if pace and pace.token_seconds), None)

    def _if_short(self, search: Search, decode: Worker) -> Placement | None:
        if slack.takes_tails(decode) and self._takes_tail(decode, search, search.hit(decode)):
            return self._in_slack(search, decode, self._tail_tokens)
        if search.sequence.length <= self._tail_tokens and slack.takes_prompts(decode):
            return self._in_slack(search, decode)
        return None

    def _idle_prefillers(self, search: Search) -> list[Worker]:
        if not (usual := self._usual_pace(search.sequence, search.eligible)):
            return []
        workers = self._prefillers(search, search.free)
        if not slack.are_idle(workers):
            return []
        return [w for w in workers if slack.can_decode(w, search, usual, self._patience)]

    def _in_slack(self, search: Search, worker: Worker, tail: int | None = None) -> Placement:
        placement = self._placement(search, None, worker, tail)
        placement.in_slack = True
        return placement


class LeastLoadPolicy(RoutingPolicy):
    """Picks the decode worker and then its prefill worker, each by `_pick`."""

    def _place(self, search: Search, least_loaded: list[Worker]) -> Placement | None:
        prefillers, decoders = search.eligible.prefillers, search.eligible.decoders
        decode = self._pick(decoders, search, search.free, least_loaded) if decoders else None
        if decode and self._takes_tail(decode, search, search.hit(decode)):
            return self._placement(search, None, decode, self._tail_tokens)
        prefill, is_partner = None, self._partner_of(decode, search.free)
        if partners := self._least_loaded(prefillers, is_partner):
            prefill = self._pick(prefillers, search, is_partner, partners)
        return self._placement(search, prefill, decode) if prefill or not prefillers else None

    def _pick(
        self, group: Candidates, search: Search, free: IsFree, shortlist: list[Worker]
    ) -> Worker:
        """One free worker of `group`. The shortlist has its least loaded, and is never empty."""
        return self._least(shortlist, lambda worker: _work(worker, search.sequence))


class PowerOfTwoPolicy(LeastLoadPolicy):
    def _pick(
        self, group: Candidates, search: Search, free: IsFree, shortlist: list[Worker]
    ) -> Worker:
        if len(group) > 2:
            shortlist = list(filter(free, self._random.sample(group.workers, 2))) or shortlist
        return super()._pick(group, search, free, shortlist)


class RoundRobinPolicy(LeastLoadPolicy):
    def __init__(self, fleet: Fleet, tail_tokens: int, random: Random, ttft_target: float) -> None:
        super().__init__(fleet, tail_tokens, random, ttft_target)
        self._turns = {"prefill": count(1), "decode": count(1)}

    def _pick(
        self, group: Candidates, search: Search, free: IsFree, shortlist: list[Worker]
    ) -> Worker:
        turns = self._turns[shortlist[0].info.role]
        return next(filter(free, (group.workers[turn % len(group)] for turn in turns)))


POLICIES: dict[Routing, type[RoutingPolicy]] = {
    "adaptive": AdaptivePolicy,
    "cache-aware": CacheAwarePolicy,
    "least-load": LeastLoadPolicy,
    "round-robin": RoundRobinPolicy,
    "power-of-two": PowerOfTwoPolicy,
}


def make_policy(
    name: Routing, fleet: Fleet, tail_tokens: int, random: Random, ttft_target: float
) -> RoutingPolicy:
    if name not in POLICIES:
        raise ValueError(f"the policy is one of {', '.join(POLICIES)}: {name!r}")
    return POLICIES[name](fleet, tail_tokens, random, ttft_target)


def _work(worker: Worker, sequence: RoutedSequence) -> float:
    """Requests on a decode worker, tokens on a prefill worker."""
    for_adapter = slot_delay(worker, sequence)
    if worker.info.role == "decode":
        return worker.requests + for_adapter / delay.STREAM
    # Other routers' prompts are taken to be as long as this one.
    return worker.queued + worker.foreign_requests * sequence.length + for_adapter

"""The prefill side of a hand-off, without I/O: take claims, offer pages, confirm releases.

A lease may be revoked at any time. The decode worker then gets no confirmation, and so never
uses what it read.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple, Protocol

from common.wire.messages import (
    SILENCE_SECONDS,
    Cause,
    Claim,
    Confirm,
    Lease,
    Logprobs,
    Message,
    Offer,
    RankPool,
    Refuse,
    Release,
)
from kvtransfer.receiver import Pages


class FirstToken(NamedTuple):
    token: int
    logprobs: Logprobs | None


@dataclass(eq=False)
class Handoff:
    """One attempt's hand-off. The prefill policy updates it, then calls `KVSender.offer`."""

    attempt: int
    source: Pages | None = None
    ready_pages: int = 0
    ready_layers: int = 0
    first: FirstToken | None = None
    cached: int = 0
    computed_at: float = 0.0
    claimant: bytes | None = None
    heard_at: float = 0.0
    lease_id: int | None = None

    @property
    def whole(self) -> bool:
        return self.source is not None and self.ready_pages == len(self.source.pages)


class SenderEvents(Protocol):
    def claimed(self, attempt: int) -> None: ...

    def delivered(self, attempt: int) -> None: ...

    def abandoned(self, attempt: int) -> None: ...


@dataclass(frozen=True)
class SenderSetup:
    segment: str
    base: int
    pool_pages: int
    compatibility: str
    send: Callable[[bytes, Message], None]
    random: Random
    pools: tuple[RankPool, ...] = ()
    """By rank, if there are several."""


class KVSender:
    def __init__(self, setup: SenderSetup, outcomes: SenderEvents) -> None:
        self._setup, self._outcomes = setup, outcomes
        self.handoffs: dict[int, Handoff] = {}
        self._early_claims: dict[int, tuple[bytes, float]] = {}
        """Claims that overtook the router's order."""
        self._confirmed: dict[int, tuple[Confirm, float]] = {}
        """Kept for a while, since a confirmation may be lost and asked for again."""

    def expect(self, compatibility: str) -> None:
        """After a change of weights, with no hand-off open."""
        self._setup = replace(self._setup, compatibility=compatibility)
        self._early_claims.clear()

    def pages_leased(self) -> int:
        """Safe on any thread. Prompts may share pages."""
        leased = [h.source for h in list(self.handoffs.values()) if h.lease_id is not None]
        return len({page for source in leased if source for page in source.pages})

    def open(self, attempt: int) -> None:
        self.handoffs[attempt] = handoff = Handoff(attempt)
        if early := self._early_claims.pop(attempt, None):
            self._claim(handoff, *early)

    def close(self, attempt: int) -> None:
        """End the hand-off if it is open.

        Its claimant learns that from the router. If it were told directly, its report could reach
        the router before this worker's own, which has the real cause.
        """
        handoff = self.handoffs.pop(attempt, None)
        if handoff and handoff.source and handoff.lease_id is not None:
            handoff.source.release()

    def offer(self, handoff: Handoff) -> None:
        """Tell the claimant, if there is one, all that is ready."""
        setup, source, lease = self._setup, handoff.source, None
        if not handoff.claimant:
            return
        if source:
            if handoff.lease_id is None:
                handoff.lease_id = setup.random.getrandbits(63)
                source.retain()
            ready = handoff.ready_pages, handoff.ready_layers
            where = setup.segment, setup.base, 0 if setup.pools else setup.pool_pages
            lease = Lease(handoff.lease_id, *where, source.pages, *ready, setup.pools)
        setup.send(handoff.claimant, Offer(handoff.attempt, lease))

    def receive(self, peer: bytes, message: Claim | Release, now: float) -> None:
        if isinstance(message, Release):
            self._release(peer, message, now)
        elif message.compatibility != self._setup.compatibility:
            detail = "the two workers differ in model, dtype, page layout or transport"
            self._setup.send(peer, Refuse(message.attempt, Cause.TRANSFER, detail))
        elif handoff := self.handoffs.get(message.attempt):
            self._claim(handoff, peer, now)
        else:
            self._early_claims[message.attempt] = peer, now

    def tick(self, now: float) -> None:
        cutoff = now - SILENCE_SECONDS
        self._early_claims = {k: v for k, v in self._early_claims.items() if v[1] >= cutoff}
        self._confirmed = {k: v for k, v in self._confirmed.items() if v[1] >= cutoff}
        for handoff in [h for h in self.handoffs.values() if h.claimant and h.heard_at < cutoff]:
            self.close(handoff.attempt)
            self._outcomes.abandoned(handoff.attempt)

    def _claim(self, handoff: Handoff, peer: bytes, now: float) -> None:
        new = handoff.claimant is None
        handoff.claimant, handoff.heard_at = peer, now
        if new:
            self._outcomes.claimed(handoff.attempt)
        self.offer(handoff)

    def _release(self, peer: bytes, release: Release, now: float) -> None:
        attempt, handoff = release.attempt, self.handoffs.get(release.attempt)
        if handoff and handoff.lease_id == release.lease and handoff.first and handoff.whole:
            held = now - handoff.computed_at
            confirm = Confirm(attempt, release.lease, *handoff.first, held, handoff.cached)
            self._confirmed[attempt] = confirm, now
            self._setup.send(peer, confirm)  # First, since a stream waits for it.
            self.close(attempt)
            self._outcomes.delivered(attempt)
        elif (kept := self._confirmed.get(attempt)) and kept[0].lease == release.lease:
            self._setup.send(peer, kept[0])
        else:
            detail = "the lease had ended before its pages were read"
            self._setup.send(peer, Refuse(attempt, Cause.LOST, detail))

"""A worker's lifecycle: heartbeats, health, draining, role switches and weight updates.

It decides whether the scheduler may take orders and launch steps, and tells the routers. Like the
scheduler it does no I/O, and only the engine loop's thread may change it.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from common.kvcache.pages import BlockTable
from common.scheduler.role import Order
from common.scheduler.scheduler import Refusal, Scheduler
from common.wire.adapters import Adapter
from common.wire.info import Compatibility, Role
from common.wire.messages import SILENCE_SECONDS, CacheChanges, Cause, Ping, Pong, Prefill, State
from common.wire.updates import weights_id

log = logging.getLogger(__name__)


class Conflict(Exception):
    """The worker cannot do that in its present state."""


@dataclass(frozen=True)
class Drain:
    """No request is taken, and those that have not ended by `deadline` are handed back."""

    deadline: float
    exits: bool = False
    successor: tuple[Role, int] | None = None
    """The role to switch to afterwards, and the new instance id that tells routers so."""


@dataclass
class Update:
    """A weight update that the worker takes part in."""

    serial: int
    on_idle: Callable[[], None] | None = None
    """Set when it is this worker's turn. Called once nothing uses the weights or the pool."""
    deadline: float | None = None
    """With a deadline, the worker drains. Without one, it takes orders until every router has
    released it: it is the last worker with the old weights, so begun answers must end here."""
    released_by: set[bytes] = field(default_factory=set)
    assigning: bool = False
    """Whether `on_idle` has been called, so that the weights are being overwritten."""

    @property
    def refuses_orders(self) -> bool:
        return self.assigning or self.deadline is not None


@dataclass
class Pause:
    """No step is launched, so that new weights can be tried. Sequences keep their pages."""

    pages: int
    """How many free pages the trial needs. Steps go on until there are that many."""
    on_begun: Callable[[list[int]], None] | None
    """Called once with those pages, when the last step has ended."""
    block_table: BlockTable | None = None


class Lifecycle:
    def __init__(
        self, scheduler: Scheduler, instance: int, weights: str, step_timeout: float
    ) -> None:
        self._scheduler, self._pool, self._requests = scheduler, scheduler.pool, scheduler.requests
        self.instance, self.step_timeout = instance, step_timeout
        self._weights = weights
        """The `weights_id` that orders must name."""
        self.fault: str | None = None
        """Why the worker is sick, if it is."""
        self._broken = False
        """Whether it has stopped computing. Other faults can pass by themselves."""
        self.curable = False
        """Whether it has stopped for a fault that new weights may cure."""
        self._drain: Drain | None = None
        self.update: Update | None = None
        self.pause: Pause | None = None
        self._halted = self._aborts = False
        self._routers: dict[bytes, float] = {}
        """When each router last pinged, by the identity of its connection."""
        self._former_routers: set[bytes] = set()
        """The connections that routers had before the last weight update."""

    @property
    def state(self) -> State:
        if self._halted and not self.fault and not self._drain:
            return "paused"
        draining = self._drain or (self.update and self.update.refuses_orders)
        return "sick" if self.fault else "draining" if draining else "ready"

    @property
    def exiting(self) -> bool:
        return self._drain is not None and self._drain.exits

    @property
    def drained(self) -> bool:
        """Whether the process should exit now."""
        return self.exiting and not self._requests.sequences

    @property
    def routers_are_back(self) -> bool:
        """Whether all have reconnected since the last update, and can move streams here."""
        return len(self._routers) >= len(self._former_routers)

    # What the engine asks on every turn

    def refusal(self, order: Order, router: bytes) -> Refusal | None:
        """Why the worker cannot take this order now, if it cannot."""
        role = self._scheduler.role.name
        if self.state != "ready":
            return self._unavailable()
        hands_off = isinstance(order, Prefill) or order.source is not None
        if hands_off and isinstance(order, Prefill) != (role == "prefill"):
            # It was meant for the worker at this address before a role switch or a restart.
            return Cause.DRAINING, f"this is a {role} worker"
        if order.job.weights != self._weights:
            return Cause.DRAINING, "the weights have been updated"
        if order.job.adapter and order.job.adapter not in self._scheduler.adapters.state.held:
            return Cause.DRAINING, "the adapter has been unloaded"
        # If the worker dies, one request must be to blame. A router sends it one suspect at a
        # time, but does not know of other routers' suspects.
        held = self._requests.sequences.values()
        if order.job.suspect and any(s.suspect and s.router != router for s in held):
            return Cause.BUSY, "another suspect is being tried"
        return None

    def before_step(self) -> bool:
        """Carry out what was waiting for an idle worker. Returns whether a step may be launched."""
        self._share_cache_changes()
        if self.update:
            self._assign_if_idle(self.update)
        elif self._drain and self._drain.successor and self._scheduler.idle:
            self._switch_role(*self._drain.successor)
        return not (self.pause and self._pause_if_room(self.pause)) and not self._broken

    def tick(self, now: float) -> None:
        scheduler, cutoff = self._scheduler, now - SILENCE_SECONDS
        self._routers = {router: at for router, at in self._routers.items() if at >= cutoff}
        deadlines = [each.deadline for each in (self._drain, self.update) if each]
        if any(deadline is not None and now >= deadline for deadline in deadlines):
            self._hand_back_all()
        if self._broken:
            return
        if scheduler.in_flight and now - scheduler.step_began > self.step_timeout:
            self._set_fault("a step has outlasted --step-timeout")
        else:
            self._set_fault(scheduler.role.fault(now))

    # Heartbeats

    def pinged(self, router: bytes, ping: Ping, now: float) -> None:
        # A former connection only gets the Pong. Its new instance id makes the router reconnect.
        if router not in self._former_routers:
            self._routers[router] = now
            if self.update and ping.lets_go == self.update.serial:
                self.update.released_by.add(router)
            for attempt in ping.attempts:
                if sequence := self._requests.sequences.get(attempt):
                    # A router that has reconnected comes under a new identity.
                    sequence.router, sequence.listed_at = router, now
            self._scheduler.adapters.want(ping.adapters_in_use, now)
        self.pong(router, ping.adapters_serial)

    def pong(self, router: bytes, adapters_serial: int = 0) -> None:
        adapters = self._scheduler.adapters
        scheduler, held, cache = self._scheduler, self._requests.sequences, self._pool.cache
        pong = Pong(
            self.instance,
            self.state,
            [attempt for attempt, sequence in held.items() if sequence.router == router],
            requests_active=len(held),
            kv_tokens_used=self._pool.tokens_used,
            steps=scheduler.totals.steps,
            step_tokens=scheduler.totals.tokens,
            step_seconds=scheduler.totals.seconds,
            step_context=scheduler.totals.context,
            load=scheduler.role.load(bool(scheduler.in_flight)),
            pace=scheduler.role.pace(router),
            cache_serial=cache.journal.serial if cache else 0,
            update=self.update.serial if self.update else 0,
            closing=bool(self.update and self.update.on_idle),
            adapters=None if adapters.state.serial == adapters_serial else adapters.state,
            resident=adapters.resident(),
            aborts=self._aborts and self.state == "paused",
            store=self._pool.store.state(self._pool.page_size) if self._pool.store else None,
            has_store=self._pool.store is not None,
        )
        self._requests.send(router, pong)

    def list_cache(self, router: bytes) -> None:
        self._share_cache_changes()
        cache, nothing = self._pool.cache, CacheChanges(0, [], [], whole=True)
        self._requests.send(router, cache.journal.listing() if cache else nothing)

    def flush_cache(self) -> None:
        self._pool.flush()
        self._share_cache_changes()

    def name_adapters(self, adapters: list[Adapter], now: float) -> None:
        self._scheduler.adapters.name(adapters, now)
        self._announce()

    def _share_cache_changes(self) -> None:
        if self._pool.cache and (changes := self._pool.cache.journal.take_changes()):
            for router in self._routers:
                self._requests.send(router, changes)
        if self._pool.store and (stored := self._pool.store.take_changes(self._pool.page_size)):
            for router in self._routers:
                self._requests.send(router, stored)

    def _announce(self) -> None:
        for router in self._routers:
            self.pong(router)

    # Health

    def break_down(self, fault: str, curable: bool = False) -> None:
        """Stop computing. The process stays, so that its probes can say why."""
        if not self._broken or (self.curable and not curable):
            self._broken, self.curable = True, curable
            if self._pool.store:  # Nothing that it holds may be uploaded any more.
                self.flush_cache()
            self._set_fault(fault)

    def cure(self) -> None:
        """New weights have passed their trial."""
        if self.curable:
            self._broken = self.curable = False
            self._set_fault(None)

    def _set_fault(self, fault: str | None) -> None:
        if fault == self.fault:
            return
        self.fault = fault
        log.log(logging.ERROR if fault else logging.INFO, "%s", fault or "healthy again")
        self._announce()
        if fault:
            self._hand_back_all()

    # Draining and role switches

    def shut_down(self, deadline: float) -> None:
        """Drain, and then exit."""
        if not self.exiting:
            self.set_drain(Drain(deadline, exits=True))

    def switch_role(self, role: Role, instance: int, deadline: float) -> None:
        """Drain, and then take up `role`. Asking for the present role calls a switch off."""
        same = self._scheduler.role.name == role
        self.set_drain(None if same else Drain(deadline, successor=(role, instance)))

    def set_drain(self, drain: Drain | None) -> None:
        """With None, the worker takes requests again."""
        if self.exiting:
            raise Conflict("the worker is shutting down")
        self._drain = drain
        self._announce()
        if drain:
            self._hand_back_unstarted()

    def _switch_role(self, role: Role, instance: int) -> None:
        self._scheduler.switch_role(role)
        self.instance = instance  # Last, so that a thread that sees it also sees the new role.
        log.info("now a %s worker", role)
        self.set_drain(None)

    def _hand_back_unstarted(self) -> None:
        unstarted = self._scheduler.role.unstarted() + self._scheduler.adapters.waiting
        self._scheduler.hand_back(unstarted, *self._unavailable())

    def _hand_back_all(self) -> None:
        self._scheduler.hand_back(list(self._requests.sequences.values()), *self._unavailable())

    def _unavailable(self) -> Refusal:
        if self.state == "paused":
            return Cause.PAUSED, "the worker is paused"
        cause = Cause.SICK if self.fault else Cause.DRAINING
        return cause, self.fault or "the worker is draining"

    # Weight updates

    def set_halted(self, halted: bool, aborts: bool) -> None:
        """For a trainer. Routers keep the requests meanwhile, or with `aborts` end them."""
        self._halted, self._aborts = halted, aborts
        self._announce()
        if halted:
            self._hand_back_all()

    def set_update(self, update: Update | None) -> None:
        self.update = update
        self._announce()
        if update and update.refuses_orders:
            self._hand_back_unstarted()

    def set_pause(self, pause: Pause | None) -> None:
        if self.pause and self.pause.block_table:
            self.pause.block_table.release()
        self.pause = pause

    def renew(self, instance: int, weights: Compatibility) -> None:
        """The weights have changed. Routers take the worker for a new one, and reconnect."""
        self._pool.flush()
        if self._pool.cache:
            self._pool.cache.weight_version = weights.weight_version
        if self._pool.store:
            self._pool.store.set_weights(weights)
        for role in self._scheduler.roles.values():
            role.set_compatibility(weights.digest())
        self._weights = weights_id(weights.checkpoint, weights.weight_version)
        self.instance = instance
        self.set_update(None)
        self._former_routers, self._routers = set(self._routers), {}

    def _assign_if_idle(self, update: Update) -> None:
        if not update.on_idle or update.assigning or not self._scheduler.idle:
            return
        if update.refuses_orders or update.released_by.issuperset(self._routers):
            update.assigning = True
            self._announce()
            update.on_idle()

    def _pause_if_room(self, pause: Pause) -> bool:
        """Returns whether the pause has its pages, and so holds steps back."""
        if not pause.block_table and self._pool.free >= pause.pages:
            pause.block_table = self._pool.take(pause.pages)
        if pause.block_table and pause.on_begun and not self._scheduler.in_flight:
            on_begun, pause.on_begun = pause.on_begun, None
            on_begun(pause.block_table.pages)
        return pause.block_table is not None

"""A worker's way through an update: claimed, staged, committed and released."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import replace as amend

from msgspec.structs import replace

from common.engine.duty import Conflict, Update
from common.updates.lineage import Covers, Lineage
from common.updates.staging import Everywhere, Staging
from common.wire.info import Compatibility
from common.wire.messages import SILENCE_SECONDS
from common.wire.updates import (
    BEHIND,
    CLAIM_SECONDS,
    Claimed,
    Commit,
    FromDisk,
    FromGroup,
    Staged,
    weights_id,
)
from common.worker.http import WorkerHttp

POLL_SECONDS = 0.01

log = logging.getLogger(__name__)


class Failure(Exception):
    """The worker cannot take the weights, through no fault of theirs."""


class Updater:
    """Its methods block. All but `claim`, `renew` and `release` are called through `step`."""

    def __init__(
        self,
        http: WorkerHttp,
        staging: Staging,
        everywhere: Everywhere,
        lineage: Lineage,
        covers: Covers,
        ranks: int,
        adopt: Callable[[Compatibility], object],
    ) -> None:
        """`adopt` has the hand-offs take other weights for theirs."""
        self._http, self.staging, self._everywhere = http, staging, everywhere
        self._lineage, self._covers, self._ranks, self._adopt = lineage, covers, ranks, adopt
        self._engine = http.started().engine
        self._at_start = lineage
        self._serial = 0
        self._lapse: threading.Timer | None = None
        self._claiming, self._working = threading.Lock(), threading.Lock()
        self._next: Lineage | None = None
        """What is staged, unless only the name changes."""
        self._sent: set[str] = set()
        self._sent_while_behind: set[str] = set()

    def claim(self, serial: int) -> Claimed:
        with self._claiming:
            self._check_health()
            if self._engine.exiting:
                raise Failure("it is shutting down")
            if self._engine.serves_earlier_router:
                raise ValueError("a router of an earlier release uses it: upgrade that first")
            if self._serial:
                raise Conflict("another weight update is under way: retry when it has ended")
            self._serial = serial
        self.renew(serial)
        return Claimed(self._http.describe(), self._ranks, sorted(self.staging.groups))

    def renew(self, serial: int) -> None:
        with self._claiming:
            self._check(serial)
            if self._lapse:
                self._lapse.cancel()
            self._lapse = threading.Timer(CLAIM_SECONDS, self.release, [serial])
            self._lapse.daemon = True
            self._lapse.start()
        self._check_health()  # A step would wait for ever on a device that has failed.

    def release(self, serial: int) -> None:
        """A step that has begun is carried out first."""
        with self._working:
            if self._serial != serial:
                return
            try:
                self._http.on_loop(lambda now: self._engine.set_update(None))
                self.staging.discard()
            finally:
                self._serial, self._next, self._sent = 0, None, set()

    def step(self, serial: int, work: Callable[[], Staged | None]) -> Staged | None:
        with self._working:
            self._check(serial)
            if staged := work():
                self._http.on_loop(lambda now: self._engine.set_update(Update(serial)))
            return staged

    def from_disk(self, order: FromDisk) -> Staged:
        self._next, unapplied = self.staging.from_disk(order)
        new, first = self._next, self._at_start
        collides = new.base == first.base and new.files != first.files
        return Staged(new.checkpoint, True, new.files == self._lineage.files, unapplied, collides)

    def from_written(self) -> Staged:
        return self._overwrite(self.staging.from_written())

    def from_group(self, tensors: FromGroup) -> Staged:
        return self._overwrite(self.staging.from_group(tensors))

    def rename(self) -> Staged:
        return Staged(self._lineage.checkpoint, whole=False, unchanged=True)

    def commit(self, order: Commit) -> None:
        try:
            self._wait_until_idle(order)
            if self._next:
                self._assign()
        except Exception as error:
            self._http.on_loop(lambda now: self._engine.set_update(None))
            raise Failure(str(error)) from None
        if self._next:
            # The router tells two checkpoints apart that have one fingerprint.
            self._lineage = (
                amend(self._next, base=order.checkpoint) if self._next.files else self._next
            )
        behind = order.update == BEHIND
        self._sent_while_behind = self._sent_while_behind | self._sent if behind else set()
        self._http.on_loop(lambda now: self._renew_worker(order))
        log.info("now has weight version %r (%s)", order.weight_version, order.checkpoint)
        deadline = time.monotonic() + SILENCE_SECONDS
        while not self._engine.routers_are_back and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _check(self, serial: int) -> None:
        if self._serial != serial:
            raise Conflict("it has restarted, or heard nothing of this update for too long")

    def _check_health(self) -> None:
        if fault := self._engine.fault:
            raise Failure(f"it is sick: {fault}")

    def _overwrite(self, names: Collection[str]) -> Staged:
        self._sent = set(names)
        self._next = self._lineage.overwritten(self._sent, self._serial, self._covers)
        return Staged(self._next.checkpoint, self._covers(self._sent | self._sent_while_behind))

    def _wait_until_idle(self, order: Commit) -> None:
        idle = threading.Event()
        grace = {"hand_over": self._http.started().drain_timeout, "abort": 0.0}.get(order.turn)

        def close(now: float) -> None:
            deadline = None if grace is None else now + grace
            self._engine.set_update(Update(self._serial, idle.set, deadline))

        self._http.on_loop(close)
        while not idle.wait(0.1):
            self._check_health()

    def _assign(self) -> None:
        self._everywhere("verify", b"")
        try:
            self._everywhere("assign", b"")
        except Exception as error:
            log.exception("the update failed halfway")
            fault = f"a weight update failed halfway, so restart it ({str(error)[:200]})"
            self._http.on_loop(lambda now: self._engine.break_down(fault))
            raise Failure(fault) from None

    def _renew_worker(self, order: Commit) -> None:
        serving = self._http.started()
        checkpoint, version = order.checkpoint, order.weight_version
        weights = replace(serving.info.compatibility, checkpoint=checkpoint, weight_version=version)
        info = replace(serving.info, compatibility=weights, update=order.update)
        self._adopt(weights)
        self._http.serving = amend(serving, info=info)
        self._engine.renew(secrets.randbits(63), weights_id(checkpoint, version), version)

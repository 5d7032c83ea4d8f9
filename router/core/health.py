"""Judges workers by their heartbeats, and takes the work from those that are lost, sick or slow."""

from common.wire.messages import HEARTBEAT_SECONDS, SILENCE_SECONDS, Ping, Pong
from router.core import poison as blame
from router.core.actions import Action, Disconnect, Incident, IncidentKind, Send
from router.core.attempts import Attempts
from router.core.fleet import SLOW_WORKER_SECONDS, Fleet
from router.core.placement import Placement
from router.core.queue import Pairing
from router.core.worker import Worker


class Health:
    def __init__(
        self,
        fleet: Fleet,
        queue: Pairing,
        attempts: Attempts,
        placement: Placement,
        actions: list[Action],
    ) -> None:
        self._fleet, self._queue, self._attempts = fleet, queue, attempts
        self._placement, self._actions = placement, actions
        self._next_ping = 0.0

    def tick(self, now: float) -> None:
        for worker in list(self._fleet.workers.values()):
            if now - worker.heard_at >= SILENCE_SECONDS:
                self.lose(worker, "worker_silent", f"said nothing for {SILENCE_SECONDS:g} s")
            elif worker.retired and not worker.attempts:
                self._remove(worker)
        self._review_fleet(now)
        if now >= self._next_ping:
            self._next_ping = now + HEARTBEAT_SECONDS
            for worker in self._fleet.workers.values():
                self.ping(worker)
            self._placement.review_stranded(now)
        elif self._fleet.updating:
            self._placement.review_stranded(now)

    def ping(self, worker: Worker) -> None:
        ping = Ping(list(worker.attempts), worker.update if worker.let_go else 0)
        self._actions.append(Send(worker.address, ping))

    def on_pong(self, worker: Worker, pong: Pong, now: float) -> None:
        worker.note_load(pong)
        if worker.on_trial and worker.trial in pong.attempts:
            worker.trial_taken = True
        if (pong.update, pong.closing) != (worker.update, worker.closing):
            self._fleet.set_update(worker, pong.update, pong.closing)
            self._review_fleet(now)
        if pong.state == "sick":
            self.on_sick(worker, "reports that it is sick")
        elif pong.state != worker.state:
            self._fleet.set_state(worker, pong.state)
            self._fleet.update(now)
            self._placement.review_stranded(now)
        self._review_attempts(worker, worker.attempts.keys() & pong.attempts, now)
        if worker.pace.measure(pong, now) and self._fleet.take_out_if_slow(worker, now):
            detail = f"is far slower than its peers, and is left out for {SLOW_WORKER_SECONDS:g} s"
            self.report("worker_slow", worker, detail)
            self._placement.evacuate(worker, "slow")

    def on_sick(self, worker: Worker, detail: str) -> None:
        if worker.state != "sick":
            self._fleet.set_state(worker, "sick")
            self.report("worker_sick", worker, detail)
            blame.record_death(worker, self._attempts.held_by(worker), silent=False)
        self._placement.evacuate(worker, "sick")

    def lose(self, worker: Worker, kind: IncidentKind, detail: str) -> None:
        if worker.state != "draining":
            self.report(kind, worker, detail)
            held = self._attempts.held_by(worker)
            blame.record_death(worker, held, silent=kind == "worker_silent")
        self._placement.evacuate(worker, "worker_lost")
        self._remove(worker)

    def report(self, kind: IncidentKind, worker: Worker, detail: str) -> None:
        self._actions.append(Incident(kind, f"{worker.info.role} worker {worker.address} {detail}"))

    def _review_attempts(self, worker: Worker, listed: set[int], now: float) -> None:
        for attempt_id in listed:
            worker.attempts[attempt_id] = now
        for attempt in [a for a in self._attempts.held_by(worker) if a.id not in listed]:
            if attempt.transfer_failed:
                self._placement.replan(attempt, "transfer")
            elif not attempt.over and now - worker.attempts[attempt.id] >= SILENCE_SECONDS:
                self._placement.replan(attempt, "unlisted")

    def _review_fleet(self, now: float) -> None:
        self._fleet.update(now)
        while losses := self._fleet.versions.losses:
            self._actions.append(Incident("update_lost", losses.pop()))
        for worker in self._fleet.let_go(self._queue.awaited):
            self.ping(worker)

    def _remove(self, worker: Worker) -> None:
        self._fleet.remove(worker)
        self._actions.append(Disconnect(worker.address))

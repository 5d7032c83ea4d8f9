"""Leads weight updates and catch-ups by the real plans, as routers do over HTTP."""

from common.wire.updates import Staged
from common.worker.lifecycle import Pause
from router.weight_update.rollout import RolloutOptions, StagedWorker, plan_catch_up, plan_rollout
from tests.simulation.model import Violation
from tests.simulation.scenario import UpdateSpec

POLL_SECONDS = 0.02
CATCH_UP_SECONDS = 0.25
OPERATOR_SECONDS = 12.0
"""How often an operator looks whether an update has to be repeated."""
PATIENCE_SECONDS = 15.0
"""For a worker to join again, and for a claim to lapse."""
HIDING_FAULTS = {"crash_router", "freeze_router", "freeze", "cut", "storm"}
"""After these, a router may serve without having met a worker that knows of the update."""


class Updates:
    """Update N makes weight version "N". One from disk can be read again, one of tensors cannot."""

    def __init__(self, cluster):
        self._cluster, self._timeline = cluster, cluster.timeline
        self._serial, self._leading, self._catching_up = 0, False, set()
        self._open = len(cluster.scenario.updates)
        self._succeeded = []
        """Each such update's serial, and the clients that had begun by then."""
        for spec in cluster.scenario.updates:
            self._timeline.after(spec.at, self._advance, self._update(spec))
        if self._open:
            self._look_for_outdated()
            self._timeline.after(OPERATOR_SECONDS, self._repeat_if_lost)

    @property
    def ended(self):
        return not self._open

    def verify(self):
        if any(fault.kind in HIDING_FAULTS for fault in self._cluster.scenario.faults):
            return
        for serial, begun in self._succeeded:
            for client in self._cluster.clients:
                version = int(client.sequence.model.version)
                if client.tokens and client not in begun and version < serial:
                    raise Violation(f"request {client.number} got weights from before {serial}")

    def _advance(self, steps):
        if next(steps, False) is None:
            self._timeline.after(POLL_SECONDS, self._advance, steps)

    def _update(self, spec):
        workers = self._cluster.workers
        while self._leading:
            yield
        self._leading = True
        while self._catching_up or any(w.alive and w.lifecycle.update for w in workers.values()):
            yield
        yield from self._lead(spec, {name: w for name, w in workers.items() if w.claimable})
        self._leading, self._open = False, self._open - 1

    def _lead(self, spec, workers):
        cluster = self._cluster
        if not workers:
            return
        self._serial = serial = self._serial + 1
        router = cluster.random.choice(cluster.routers)
        versions, staged = router.core.fleet.versions, Staged(f"hash{serial}", whole=True)
        for worker in workers.values():
            versions.note(worker.info)
            worker.stage(serial)
        candidates = {name: StagedWorker(worker.info, staged) for name, worker in workers.items()}
        yield
        options = RolloutOptions(str(serial), spec.abort, cluster.random.choice(["", "folder"]))
        rollout = plan_rollout(candidates, versions, options, serial)
        for name in rollout.trials:
            yield from self._try(workers[name])
        for batch in rollout.commits:
            for name, commit in batch.items():
                workers[name].commit(commit, serial, spec.drain_seconds)
            changed = [workers[name] for name in batch]
            while any(worker.alive and worker.lifecycle.update for worker in changed):
                yield
            yield from self._at_most(lambda ws=changed: all(_has_joined(w, router) for w in ws))
            if not router.alive:
                cluster.note("updates that lost their router")
                break
        else:
            cluster.note("updates")
            if all(worker.alive for worker in workers.values()):
                self._succeeded.append((serial, {c for c in cluster.clients if c.sequence.begun}))
        for worker in workers.values():
            worker.release(serial)

    def _try(self, worker):
        """It has other weights for a while, which no step may meet."""
        pages, weights = [], worker.weights
        worker.post(0, worker.lifecycle.set_pause, Pause(1, pages.extend))
        yield from self._at_most(lambda: pages or not worker.alive)
        if pages:
            worker.weights = -1
            yield from self._at_most(lambda: False, self._cluster.random.choice([0.05, 2.0]))
            worker.weights = weights
            self._cluster.note("trials")
        worker.post(0, worker.lifecycle.set_pause, None)

    def _look_for_outdated(self):
        cluster = self._cluster
        self._timeline.after(CATCH_UP_SECONDS, self._look_for_outdated)
        for router in [] if self._leading else cluster.routers:
            for name in router.core.fleet.workers if not router.frozen else ():
                worker, versions = cluster.workers[name], router.core.fleet.versions
                if (
                    worker.claimable
                    and not worker.lifecycle.update
                    and name not in self._catching_up
                ):
                    versions.note(worker.info)
                    if remedy := versions.remedy(worker.info):
                        order = plan_catch_up(worker.info, remedy, versions.latest["hash"])
                        self._catching_up.add(name)
                        self._advance(self._catch_up(worker, order))
                        cluster.note(f"catch-ups: {remedy}", name)

    def _catch_up(self, worker, order):
        self._serial += 1
        worker.commit(order, self._serial, 0)
        while worker.alive and worker.info.last_update is not order.update:
            yield
        while worker.alive and worker.info.compatibility.checkpoint != order.checkpoint:
            yield
        self._catching_up.remove(worker.name)

    def _repeat_if_lost(self):
        self._timeline.after(OPERATOR_SECONDS, self._repeat_if_lost)
        reasons = {r.core.fleet.why_outdated(w) for r in self._cluster.routers for w in _seen_by(r)}
        if self.ended and any("cannot catch up" in reason for reason in reasons if reason):
            self._open += 1
            self._advance(self._update(UpdateSpec(0, False, 30)))

    def _at_most(self, done, seconds=PATIENCE_SECONDS):
        deadline = self._timeline.now + seconds
        while not done() and self._timeline.now < deadline:
            yield


def _seen_by(router):
    return router.core.fleet.workers.values()


def _has_joined(worker, router):
    seen = router.core.fleet.workers.get(worker.name)
    joined = seen and seen.info.instance == worker.lifecycle.instance and seen.state != "connecting"
    return (joined and worker.lifecycle.routers_are_back) or not worker.alive

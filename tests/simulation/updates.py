"""Leads a weight update through the workers by the real plan, as a router does over HTTP."""

from common.wire.updates import Staged
from router.core.waves import Candidate, plan_waves

POLL_SECONDS = 0.02
PATIENCE_SECONDS = 15.0
"""For a worker to join again, and for a claim to lapse."""


class Leader:
    def __init__(self, cluster, spec):
        self._cluster, self._spec = cluster, spec
        self.ended = False
        cluster.timeline.after(spec.at, self._advance, self._lead())

    def _advance(self, steps):
        if next(steps, False) is None:
            self._cluster.timeline.after(POLL_SECONDS, self._advance, steps)
        else:
            self.ended = True

    def _lead(self):
        cluster = self._cluster
        while cluster.leader and not cluster.leader.ended:
            yield
        cluster.leader = self
        while any(worker.alive and worker.engine.update for worker in cluster.workers.values()):
            yield
        cluster.serial += 1
        serial, router = cluster.serial, cluster.random.choice(cluster.routers)
        workers = {name: worker for name, worker in cluster.workers.items() if worker.claimable}
        if not workers:
            return
        versions, staged = router.core.fleet.versions, Staged(f"hash{serial}", whole=True)
        for worker in workers.values():
            versions.note(worker.info)
            worker.stage(serial)
        candidates = {name: Candidate(worker.info, staged) for name, worker in workers.items()}
        yield
        waves = plan_waves(candidates, versions, str(serial), serial, self._spec.abort)
        for wave in waves.commits:
            for name, commit in wave.items():
                workers[name].commit(commit, self._spec.drain_seconds)
            while any(workers[name].alive and workers[name].engine.update for name in wave):
                yield
            changed = [workers[name] for name in wave]
            yield from self._at_most(lambda ws=changed: all(_has_joined(w, router) for w in ws))
            if not router.alive:
                cluster.note("updates that lost their router")
                break
        else:
            cluster.note("updates")
        for worker in workers.values():
            worker.release(serial)

    def _at_most(self, done):
        deadline = self._cluster.timeline.now + PATIENCE_SECONDS
        while not done() and self._cluster.timeline.now < deadline:
            yield


def _has_joined(worker, router):
    seen = router.core.fleet.workers.get(worker.name)
    joined = seen and seen.info.instance == worker.engine.instance and seen.state != "connecting"
    return (joined and worker.engine.routers_are_back) or not worker.alive

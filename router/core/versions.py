"""Which weights an update has made the present ones, and which it has left behind.

Workers carry the serial of their update, so routers agree on this without talking to each other.
"""

from collections.abc import Collection

from common.wire.info import WorkerInfo
from common.wire.updates import BEHIND
from router.core.sequence import ModelKey
from router.core.worker import Worker

LAPSE_SECONDS = 10.0
"""How long outdated decode workers stand idle for an update that no decode worker has any more."""


class Versions:
    def __init__(self) -> None:
        self.latest: dict[str, WorkerInfo] = {}
        """By served name, a worker of the last update. It may have gone since."""
        self.lapsed: set[str] = set()
        """The names that are served by other weights, since that update's decode workers left."""
        self._lapses_at: dict[str, float] = {}
        self.losses: list[str] = []
        """What has lapsed, in words, for the log."""

    @property
    def lapsing(self) -> bool:
        return self._lapses_at.keys() != self.lapsed

    def note(self, info: WorkerInfo) -> None:
        name = info.served_model_name
        if info.update > (self.latest[name].update if name in self.latest else BEHIND):
            self.latest[name] = info
            self._hold(name)

    def review(self, workers: Collection[Worker], now: float) -> None:
        """An update holds while a decode worker serves it, and is forgotten once none has it."""
        for name, latest in list(self.latest.items()):
            key, peers = ModelKey.of(latest), [w for w in workers if w.model.name == name]
            decoders = {w.model for w in peers if w.info.role == "decode" and _could_serve(w)}
            if key in decoders or not decoders or any(w.update == latest.update for w in peers):
                self._hold(name)
            elif now >= self._lapses_at.setdefault(name, now + LAPSE_SECONDS):
                if name not in self.lapsed:
                    self.lapsed.add(name)
                    self.losses.append(
                        f"no decode worker has weight version {key.version!r} any more, so others "
                        "now serve theirs: repeat the update, unless that was meant"
                    )
                if not any(w.model == key for w in peers):
                    self._forget(name, peers)

    def present(self, infos: list[WorkerInfo]) -> ModelKey:
        """The weights that serve among one model's workers, or else those that should."""
        for info in infos:
            self.note(info)
        served = [info for info in infos if not self.is_outdated(info)]
        ranked = (
            (info.role == "decode", info.state == "ready", ModelKey.of(info))
            for info in served or [self.latest.get(infos[0].served_model_name, infos[0])]
        )
        return max(ranked)[-1]

    def lacks_update(self, info: WorkerInfo) -> bool:
        """Whether an update of some of the tensors would not be enough for this worker."""
        return info.update == BEHIND or self._differs(ModelKey.of(info))

    def is_outdated(self, info: WorkerInfo) -> bool:
        """One that is behind has a mix of weights, which no version stands for."""
        return info.update == BEHIND or (bool(self.latest) and self.is_replaced(ModelKey.of(info)))

    def is_replaced(self, model: ModelKey) -> bool:
        return self._differs(model) and model.name not in self.lapsed

    def explain(self, model: ModelKey) -> str:
        if model.name not in self.latest:
            return "has only a part of an update: repeat that update"
        latest = ModelKey.of(self.latest[model.name])
        return (
            f"has weight version {model.version!r} (checkpoint {model.checkpoint}), and the last "
            f"update made it {latest.version!r} ({latest.checkpoint}): repeat that update"
        )

    def _differs(self, model: ModelKey) -> bool:
        return model.name in self.latest and model != ModelKey.of(self.latest[model.name])

    def _hold(self, name: str) -> None:
        self.lapsed.discard(name)
        self._lapses_at.pop(name, None)

    def _forget(self, name: str, peers: list[Worker]) -> None:
        """It then knows what a router that starts now would."""
        del self.latest[name]
        self._hold(name)
        for worker in peers:
            self.note(worker.info)


def _could_serve(worker: Worker) -> bool:
    return worker.state == "ready" and not worker.retired and worker.info.update != BEHIND

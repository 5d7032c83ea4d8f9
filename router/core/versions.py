"""Which weights an update has made the present ones, and which it has left behind.

Workers carry the serial of their update, so routers agree on this without talking to each other.
"""

from collections.abc import Iterable

from common.wire.info import WorkerInfo
from router.core.sequence import ModelKey


class Versions:
    def __init__(self) -> None:
        self.latest: dict[str, WorkerInfo] = {}
        """By served name, a worker of the last update. It is remembered after that has gone."""
        self._seen: set[str] = set()
        self._deployed: set[str] = set()
        """Checkpoints that workers were first started on after the last update."""

    def note(self, info: WorkerInfo) -> None:
        latest, checkpoint = self.latest.get(info.served_model_name), info.compatibility.checkpoint
        if info.update > (latest.update if latest else 0):
            self.latest[info.served_model_name] = info
            self._deployed.clear()
        elif latest and not info.update and checkpoint not in self._seen:
            self._deployed.add(checkpoint)
        self._seen.add(checkpoint)

    def is_replaced(self, model: ModelKey) -> bool:
        return self._differs(model) and model.checkpoint not in self._deployed

    def outdated(self, infos: Iterable[WorkerInfo]) -> set[ModelKey]:
        """Of a fleet's weights. A checkpoint that is deployed anew takes over after the others."""
        models = {ModelKey.of(info) for info in infos}
        held = {m.name for m in models if not self._differs(m)}
        return {m for m in models if self.is_replaced(m) or (self._differs(m) and m.name in held)}

    def explain(self, model: ModelKey) -> str:
        latest = ModelKey.of(self.latest[model.name])
        return (
            f"has weight version {model.version!r} (checkpoint {model.checkpoint}), and the last "
            f"update made it {latest.version!r} ({latest.checkpoint}): repeat that update"
        )

    def _differs(self, model: ModelKey) -> bool:
        return model.name in self.latest and model != ModelKey.of(self.latest[model.name])

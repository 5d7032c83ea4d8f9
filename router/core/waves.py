"""Decides what each worker's weights are called after an update, and in which order they change."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from common.wire.info import WorkerInfo
from common.wire.updates import BEHIND, Commit, Staged, Turn
from router.core.sequence import ModelKey
from router.core.versions import Versions


class Candidate(NamedTuple):
    info: WorkerInfo
    staged: Staged

    @property
    def model(self) -> ModelKey:
        return ModelKey.of(self.info)


class Waves(NamedTuple):
    target: ModelKey
    commits: list[dict[str, Commit]]
    """By address. A wave begins when the one before serves again."""
    behind: list[str]
    """Outdated workers that this update is not enough for."""


def plan_waves(
    workers: Mapping[str, Candidate], versions: Versions, name: str | None, serial: int, abort: bool
) -> Waves:
    """For the workers of one model. Raises ValueError if they would not end up alike."""
    outdated = {worker.model for worker in workers.values() if versions.lacks_update(worker.info)}
    fingerprint, target = _choose_target(workers, outdated, versions, name, serial)
    behind = [address for address, w in workers.items() if w.staged.checkpoint != fingerprint]
    # Without a new serial, routers would go on taking these weights for outdated ones.
    settled = target.name in versions.latest and target not in outdated
    due = {
        address: worker
        for address, worker in workers.items()
        if not (
            worker.staged.unchanged and (address in behind or (settled and worker.model == target))
        )
    }
    if not due and len(behind) == len(workers):
        raise ValueError("no worker has the weights of the last update: repeat that one first")

    def commit(address: str, turn: Turn) -> Commit:
        if address in behind:
            return Commit(due[address].staged.checkpoint, due[address].model.version, BEHIND, turn)
        return Commit(target.checkpoint, target.version, serial, turn)

    turns: list[dict[str, Turn]] = [dict.fromkeys(due, "abort")] if abort else _turns(due, outdated)
    commits = [{address: commit(address, turn) for address, turn in w.items()} for w in turns if w]
    return Waves(target, commits, behind)


def _choose_target(
    workers: Mapping[str, Candidate],
    outdated: set[ModelKey],
    versions: Versions,
    name: str | None,
    serial: int,
) -> tuple[str, ModelKey]:
    """The fingerprint of the staged weights that the fleet is to have, and their key."""
    everyone = list(workers.values())
    current = [worker for worker in everyone if worker.model not in outdated]
    latest = versions.latest.get(everyone[0].model.name)
    present = ModelKey.of(current[0].info if current else latest or everyone[0].info)
    whole = [worker for worker in everyone if worker.staged.whole]
    deciding = whole if whole == everyone else current or whole
    # If no worker can get there, the fleet's weights stay what they were.
    unreached = present.checkpoint if latest else ""
    fingerprint, *others = {worker.staged.checkpoint for worker in deciding} or {unreached}
    if others:
        raise ValueError(
            "the workers would end up with different weights: they see different files at that "
            "path, or have different checkpoints now and were not sent every tensor"
        )
    checkpoint = next((w.model.checkpoint for w in current if w.staged.unchanged), fingerprint)
    target = ModelKey(present.name, checkpoint, name if name and deciding else present.version)
    # A fingerprint only samples the files, and these may differ where it does not look: from the
    # weights that a worker has now, or from those that a restart would give it.
    collides = checkpoint == fingerprint and any(worker.staged.collides for worker in everyone)
    if collides or any(w.model == target and not w.staged.unchanged for w in everyone):
        checkpoint = hashlib.sha256(f"{checkpoint}/{serial}".encode()).hexdigest()[:16]
    return fingerprint, target._replace(checkpoint=checkpoint)


def _turns(workers: Mapping[str, Candidate], outdated: set[ModelKey]) -> list[dict[str, Turn]]:
    """Half of each role goes first. The half with the larger pools takes over its streams."""
    first: dict[str, Turn] = {}
    peers = defaultdict(list)
    for address in sorted(workers, key=lambda address: workers[address].info.kv_tokens_total):
        info = workers[address].info
        if info.state == "ready" and workers[address].model not in outdated:
            peers[info.role, info.compatibility].append(address)
        else:
            first[address] = "finish"
    for addresses in peers.values():
        first |= dict.fromkeys(addresses[: len(addresses) // 2], "hand_over")
    return [first, {address: "finish" for address in workers if address not in first}]

"""Decides what each worker's weights are called after an update, which workers try them first,
and in which order they change."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from common.wire.info import LastUpdate, WorkerInfo
from common.wire.updates import Commit, Staged, Turn
from router.core.sequence import ModelKey
from router.core.versions import Remedy, Versions


class StagedWorker(NamedTuple):
    info: WorkerInfo
    staged: Staged

    @property
    def model(self) -> ModelKey:
        return ModelKey.of(self.info)

    @property
    def unchanged(self) -> bool:
        return self.staged.checkpoint == self.model.checkpoint


class RolloutOptions(NamedTuple):
    """What a client has asked for."""

    version: str | None = None
    abort: bool = False
    source: str = ""
    """The `model_path`, for an update from disk."""


class Rollout(NamedTuple):
    """The plan for one update."""

    target: ModelKey
    update: LastUpdate
    trials: list[str]
    """The workers that must have tried the weights before any commits."""
    commits: list[dict[str, Commit]]
    """The rounds of commits, each by address. A round begins when the one before serves again."""
    behind: list[str]
    """Workers that had missed an earlier update, and still lack weights after this one."""


def plan_rollout(
    workers: Mapping[str, StagedWorker], versions: Versions, options: RolloutOptions, serial: int
) -> Rollout:
    """For the workers of one model. Raises ValueError if they would not end up alike."""
    name = next(iter(workers.values())).model.name
    outdated = {address for address, w in workers.items() if versions.is_outdated(w.info)}
    update = _choose_update(workers, outdated, versions, options, serial)
    target = ModelKey(name, update.checkpoint, update.weight_version)
    reaching = {a: w for a, w in workers.items() if w.staged.checkpoint == target.checkpoint}
    behind = {a: w for a, w in workers.items() if a not in reaching}
    if not reaching and all(worker.unchanged for worker in behind.values()):
        raise ValueError("no worker has the weights of the last update: repeat that one first")
    commits = [
        {a: Commit(target.checkpoint, target.version, update, turn) for a, turn in turns.items()}
        for turns in _turns(reaching, outdated, target, options.abort)
    ]
    # Workers that stay behind commit last, or they could announce an update that nobody has taken.
    turn: Turn = "abort" if options.abort else "finish"
    changing = {address: worker for address, worker in behind.items() if not worker.unchanged}
    commits.append(
        {a: Commit(w.staged.checkpoint, w.model.version, update, turn) for a, w in changing.items()}
    )
    trials = _choose_trials(reaching, outdated)
    return Rollout(target, update, trials, [turns for turns in commits if turns], [*behind])


def plan_catch_up(info: WorkerInfo, remedy: Remedy, update: LastUpdate) -> Commit:
    if remedy != "tell":
        return Commit(update.checkpoint, update.weight_version, update, "finish")
    model = ModelKey.of(info)
    # "finish" makes an outdated worker rejoin every router, so that each sees that it is outdated.
    turn: Turn = "stay" if model.checkpoint == update.checkpoint else "finish"
    return Commit(model.checkpoint, model.version, update, turn)


def _choose_update(
    workers: Mapping[str, StagedWorker],
    outdated: set[str],
    versions: Versions,
    options: RolloutOptions,
    serial: int,
) -> LastUpdate:
    everyone = list(workers.values())
    name = everyone[0].model.name
    current = [worker for address, worker in workers.items() if address not in outdated]
    latest = versions.latest.get(name)
    deciding = everyone if all(worker.staged.whole for worker in everyone) else current
    if latest and not deciding:
        deciding = [worker for worker in everyone if _lacks_nothing(worker.staged, latest)]
        if not deciding:  # The fleet's weights stay what they were.
            return latest
    checkpoint, *others = {worker.staged.checkpoint for worker in deciding}
    if others:
        raise ValueError(
            "the workers would end up with different weights: they see different files at that "
            "path, or have different checkpoints now and were not sent every tensor"
        )
    version = latest.weight_version if latest and not current else current[0].model.version
    source = options.source or (latest.source if latest and latest.checkpoint == checkpoint else "")
    replaces = versions.replaced_by_next(name, {worker.model.checkpoint for worker in everyone})
    extent = deciding[0].staged.extent
    return LastUpdate(serial, checkpoint, options.version or version, source, extent, replaces)


def _lacks_nothing(staged: Staged, latest: LastUpdate) -> bool:
    """Whether an outdated worker has been sent anew every tensor that the last update had."""
    repeated = staged.fresh and staged.extent == latest.extent
    return staged.whole or repeated or staged.checkpoint == latest.checkpoint


def _choose_trials(workers: Mapping[str, StagedWorker], outdated: set[str]) -> list[str]:
    """One worker for each combination of dtypes and quantization: the one whose pause costs least.

    A sick one comes last, since it might fail with any weights.
    """

    def cost(address: str) -> tuple[bool, bool, bool]:
        info = workers[address].info
        return info.state == "sick", address not in outdated, info.role == "decode"

    chosen: dict[tuple[str, str, str], str] = {}
    for address in sorted(workers, key=cost):
        if not workers[address].unchanged:
            types = workers[address].info.compatibility
            chosen.setdefault((types.dtype, types.kv_dtype, types.quantization), address)
    return list(chosen.values())


def _turns(
    workers: Mapping[str, StagedWorker], outdated: set[str], target: ModelKey, abort: bool
) -> list[dict[str, Turn]]:
    """Two rounds. The half of each role with the smaller pools goes first, and the other half takes
    over its streams."""
    first: dict[str, Turn] = {}
    peers = defaultdict(list)
    for address in sorted(workers, key=lambda address: workers[address].info.kv_tokens_total):
        info = workers[address].info
        if workers[address].model == target and info.state != "sick":
            first[address] = "stay"
        elif abort or info.state == "sick":
            first[address] = "abort"
        elif info.state == "ready" and address not in outdated:
            peers[info.role, info.compatibility].append(address)
        else:
            first[address] = "finish"
    for addresses in peers.values():
        first |= dict.fromkeys(addresses[: len(addresses) // 2], "hand_over")
    return [first, {address: "finish" for address in workers if address not in first}]

"""Puts live weight updates together for a worker."""

from collections.abc import Callable, Mapping

from common.engine.policy import Policy
from common.runners.load import Loaded
from common.wire.info import Compatibility, Role
from common.worker.http import WorkerHttp
from common.worker.settings import WorkerSettings

Everywhere = Callable[[str, bytes], None]
"""Runs the job of that name on every rank, between steps, and waits for all. Raises ValueError
if any rank's job did."""


def rank_jobs(settings: WorkerSettings, loaded: Loaded) -> Mapping[str, Callable[[bytes], None]]:
    """What each rank can be asked to do, by name."""
    return {}


def attach_updates(
    http: WorkerHttp,
    settings: WorkerSettings,
    everywhere: Everywhere,
    make_policies: Callable[[Compatibility], dict[Role, Policy]],
    loaded: Loaded | None = None,
) -> None:
    """Called once `http.serving` is set, before the engine loop runs."""

"""Puts live weight updates together for a worker."""

from collections.abc import Callable, Mapping
from pathlib import Path

from common.engine.policy import Policy
from common.models.checkpoint import weight_files
from common.runners.load import Loaded
from common.updates.folder import signature
from common.updates.lineage import Lineage
from common.updates.rank import Rank
from common.updates.routes import update_routes
from common.updates.staging import Everywhere, Staging
from common.updates.updater import Updater
from common.wire.info import Compatibility, Role
from common.wire.updates import weights_id
from common.worker.http import WorkerHttp
from common.worker.settings import WorkerSettings

__all__ = ["Everywhere", "attach_updates", "rank_jobs"]


def rank_jobs(settings: WorkerSettings, loaded: Loaded) -> Mapping[str, Callable[[bytes], None]]:
    """What each rank can be asked to do, by name."""
    return Rank(loaded.runner.model, settings.model_impl).jobs


def attach_updates(
    http: WorkerHttp,
    settings: WorkerSettings,
    everywhere: Everywhere,
    make_policies: Callable[[Compatibility], dict[Role, Policy]],
    loaded: Loaded,
    folder: Path | None = None,
) -> None:
    """Called once `http.serving` is set, before the engine loop runs.

    `make_policies` gives the worker's policies the digest of other weights. `folder` is where a
    model from the hub was loaded from.
    """
    serving, model = http.started(), loaded.runner.model
    serving.engine.weights_id = weights_id(loaded.checkpoint, settings.weight_version)
    if settings.dp_attention:
        refusal = "a worker with --dp-attention takes no live update: restart it on the new weights"
        return http.add_routes(update_routes(refusal))
    folder = folder or Path(settings.model)
    stored = folder.is_dir() and settings.load_format != "dummy"
    lineage = Lineage(loaded.checkpoint, signature(weight_files(folder)) if stored else None)
    staging = Staging(everywhere, model.parameters, serving.files, settings.model_impl)
    covers, ranks = model.parameters.covered_by, model.ranks.size
    updater = Updater(http, staging, everywhere, lineage, covers, ranks, make_policies)
    http.add_routes(update_routes(updater))

"""Puts live weight updates together for a worker."""

import hashlib
from collections.abc import Callable, Mapping

from common.runner.load import Loaded
from common.scheduler.policy import RoleScheduler
from common.settings import WorkerSettings
from common.weight_update.lineage import Lineage
from common.weight_update.rank import RankUpdate
from common.weight_update.routes import update_routes
from common.weight_update.staging import Everywhere, WeightStaging
from common.weight_update.updater import Updater
from common.wire.info import Compatibility, Role
from common.wire.updates import weights_id
from common.worker.http import Serving, WorkerHttp


def rank_jobs(settings: WorkerSettings, loaded: Loaded) -> Mapping[str, Callable[[bytes], None]]:
    """What each rank can be asked to do, by name."""
    return RankUpdate(loaded, settings).jobs


def origins_of(settings: WorkerSettings, loaded: Loaded) -> tuple[str, str]:
    """By these, a router tells a worker that has restarted from one that rolls out another model.

    The fingerprint alone would not do, since a trainer may have overwritten --model since.
    """
    flags = settings.model, settings.revision, settings.load_format, settings.weight_version
    return loaded.checkpoint, hashlib.sha256(repr(flags).encode()).hexdigest()[:16]


def attach_updates(
    http: WorkerHttp,
    serving: Serving,
    settings: WorkerSettings,
    everywhere: Everywhere,
    make_policies: Callable[[Compatibility], dict[Role, RoleScheduler]],
    loaded: Loaded,
) -> None:
    """Called before `http` is given `serving`, so that a worker that is up takes updates.

    `make_policies` gives the worker's policies the digest of other weights.
    """
    engine, model = serving.engine, loaded.runner.model
    engine.weights_id = weights_id(loaded.checkpoint, settings.weight_version)
    if settings.dp_attention:
        refusal = "a worker with --dp-attention takes no live update: restart it on the new weights"
        return http.add_routes(update_routes(refusal))
    staging = WeightStaging(everywhere, model.parameters, serving.files, settings.model_impl)
    lineage, covers = Lineage(loaded.checkpoint), model.parameters.covered_by
    updater = Updater(http, engine, staging, everywhere, lineage, covers, make_policies)
    http.add_routes(update_routes(updater))

"""The route at which a worker takes the steps of an update from a router."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Path, Request, Response

from common.runner.load import Loaded
from common.settings import WorkerSettings
from common.weight_update.lineage import Lineage
from common.weight_update.staging import OnAllRanks, WeightStaging
from common.weight_update.updater import CatchingUp, Failure, Updater
from common.wire.updates import CATCHING_UP, Commit, FromDisk, FromGroup, JoinGroup, LeaveGroup
from common.worker.http import Serving, WorkerHttp
from common.worker.lifecycle import Conflict

Serial = Annotated[int, Path(gt=0, lt=2**63)]
NO_UPDATES = "a worker with --dp-attention takes no live update: restart it on the new weights"


def update_routes(
    http: WorkerHttp,
    serving: Serving,
    settings: WorkerSettings,
    loaded: Loaded,
    on_all_ranks: OnAllRanks,
) -> APIRouter:
    parameters = loaded.runner.model.parameters
    staging = WeightStaging(on_all_ranks, parameters, serving.files, settings.model_impl)
    lineage = Lineage(loaded.checkpoint)
    updater = Updater(http, serving.engine, staging, on_all_ranks, lineage, parameters.covered_by)
    routes = APIRouter()

    @routes.post("/update/{serial}/{step}")
    async def take_step(serial: Serial, step: str, request: Request) -> Response:
        if settings.dp_attention:
            raise HTTPException(400, NO_UPDATES)
        body = await request.body()
        try:
            answer = await asyncio.to_thread(_take, updater, serial, step, body)
        except CatchingUp as wait:
            raise HTTPException(CATCHING_UP, str(wait)) from None
        except Conflict as conflict:
            raise HTTPException(409, str(conflict)) from None
        except (ValueError, OSError, msgspec.DecodeError) as error:
            raise HTTPException(400, str(error)) from None
        except Failure as failure:
            raise HTTPException(500, str(failure)) from None
        return Response(msgspec.json.encode(answer), media_type="application/json")

    return routes


def _take(updater: Updater, serial: int, step: str, body: bytes) -> object:
    staging, read = updater.staging, msgspec.json.decode
    claims: dict[str, Callable[[int], object]] = {
        "claim": updater.claim,
        "claim_to_catch_up": partial(updater.claim, catch_up=True),
        "renew": updater.renew,
        "release": updater.release,
    }
    steps: dict[str, Callable[[], object]] = {
        "join": lambda: staging.join(read(body, type=JoinGroup)),
        "leave": lambda: staging.leave(read(body, type=LeaveGroup)),
        "write": lambda: staging.write(body),
        "from_disk": lambda: updater.from_disk(read(body, type=FromDisk)),
        "from_written": updater.from_written,
        "from_group": lambda: updater.from_group(read(body, type=FromGroup)),
        "rename": updater.rename,
        "try": updater.try_staged,
        "commit": lambda: updater.commit(read(body, type=Commit)),
    }
    if step in claims:
        return claims[step](serial)
    if step not in steps:
        raise ValueError(f"an update has no step {step[:50]!r}: run releases that match")
    return updater.step(serial, steps[step])

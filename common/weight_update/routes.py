"""The route at which a worker takes the steps of an update from a router."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Path, Request, Response

from common.weight_update.updater import CatchingUp, Failure, Updater
from common.wire.updates import CATCHING_UP, Commit, FromDisk, FromGroup, JoinGroup, LeaveGroup
from common.worker.lifecycle import Conflict

Serial = Annotated[int, Path(gt=0, lt=2**63)]


def update_routes(updater: Updater | str) -> APIRouter:
    """A string says why this worker takes no update."""
    routes = APIRouter()

    @routes.post("/update/{serial}/{step}")
    async def take_step(serial: Serial, step: str, request: Request) -> Response:
        if isinstance(updater, str):
            raise HTTPException(400, updater)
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

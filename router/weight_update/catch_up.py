"""Brings workers that have missed the last weight update up to it.

Every router does this. The one that gets a worker's claim goes ahead, and the others wait.
"""

import asyncio

import httpx
import msgspec

from common.wire.secret import Secret
from common.wire.updates import CATCHING_UP
from router.cluster.http import worker_client
from router.core.fleet import Fleet
from router.core.worker import Worker
from router.weight_update.leader import FleetUpdate, UpdateError

POLL_SECONDS = 0.2
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 60.0
"""A retry may hash a whole checkpoint, and a cause seldom goes away by itself."""


async def keep_up_to_date(fleet: Fleet, secret: Secret | None) -> None:
    started: dict[Worker, int] = {}
    """By worker, the serial of the last update for which a catch-up was started."""
    async with worker_client(secret) as http, asyncio.TaskGroup() as tasks:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            started = {w: serial for w, serial in started.items() if _is_present(fleet, w)}
            for worker in fleet.workers.values() if fleet.versions.latest else ():
                if worker.update or worker.state == "connecting":
                    continue
                if fleet.versions.remedy(worker.info):
                    serial = fleet.versions.latest[worker.model.name].serial
                    if started.get(worker) != serial:
                        started[worker] = serial
                        tasks.create_task(_catch_up_worker(http, fleet, worker, serial))


async def _catch_up_worker(
    http: httpx.AsyncClient, fleet: Fleet, worker: Worker, serial: int
) -> None:
    """Retries until it succeeds, the worker leaves or rejoins, or there is a later update."""
    versions, address, pause = fleet.versions, worker.address, FIRST_RETRY_SECONDS
    versions.obstacles.pop(address, None)
    while _is_present(fleet, worker) and versions.latest[worker.model.name].serial == serial:
        try:
            async with FleetUpdate(http, fleet, [address], None, catch_up=True) as update:
                return await update.catch_up()
        except (UpdateError, msgspec.DecodeError) as error:
            if isinstance(error, UpdateError) and error.status in (409, CATCHING_UP):
                await asyncio.sleep(POLL_SECONDS)
                continue
            if _is_present(fleet, worker):
                versions.obstacles[address] = str(error).removeprefix(f"worker {address}: ")
        await asyncio.sleep(pause)
        pause = min(2 * pause, LONGEST_RETRY_SECONDS)


def _is_present(fleet: Fleet, worker: Worker) -> bool:
    return fleet.workers.get(worker.address) is worker

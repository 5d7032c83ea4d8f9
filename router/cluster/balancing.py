"""Carries out what the balancer decides, under --auto-balance."""

import asyncio
import logging
import time

from common.wire.address import Address
from router.cluster.discovery import Discovery
from router.core.balance import Balancer
from router.core.fleet import Fleet

REVIEW_SECONDS = 0.5

log = logging.getLogger(__name__)


async def keep_balanced(fleet: Fleet, discovery: Discovery, period: float) -> None:
    balancer = Balancer(period)
    while True:
        await asyncio.sleep(REVIEW_SECONDS)
        ready = [worker for worker in fleet.workers.values() if worker.ready and not fleet.updating]
        if not (switch := balancer.review(ready, time.monotonic())):
            continue
        address, role = switch.worker.address, switch.role
        log.info("%s is the bottleneck, so worker %s is switched to it", role, address)
        # It has drained well before the next decision, which must count it in its new role.
        path = f"/role?to={role}&seconds={period / 3}"
        if problem := await discovery.command(Address.parse(address), path):
            log.error("cannot switch worker %s: %s", address, problem)

"""Empties the prefix cache of every worker."""

import asyncio

import msgspec
from starlette.responses import Response

from router.api.http.errors import ApiError
from router.cluster.discovery import Discovery

NAMED_FAILURES = 3


async def flush_fleet(discovery: Discovery) -> Response:
    """Workers tell every router of their empty caches, so it is enough that one process asks."""
    addresses = discovery.addresses
    problems = await asyncio.gather(*(discovery.command(a, "/flush_cache") for a in addresses))
    outcomes = dict(zip(map(str, addresses), problems, strict=True))
    failed = {address: problem for address, problem in outcomes.items() if problem}
    flushed = [address for address in outcomes if address not in failed]
    status, body = 200, {"flushed": flushed, "failed": failed}
    if failed or not flushed:
        named = [f"{address}: {problem}" for address, problem in failed.items()][:NAMED_FAILURES]
        message = f"{len(failed)} of {len(outcomes)} workers were not flushed ({'; '.join(named)})"
        error = ApiError(503, message if failed else "no worker is known", code="unavailable")
        status, body = error.status, error.as_dict() | body
    headers = {"cache-control": "no-store"}  # Or a proxy may answer the next GET itself.
    return Response(msgspec.json.encode(body), status, headers, "application/json")

"""What all calls to workers' HTTP routes share."""

from contextlib import suppress

import httpx

from common.wire.secret import Secret, http_headers

_LONGEST_REASON = 1000


def worker_client(secret: Secret | None) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        headers=http_headers(secret),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=False,  # A proxy from the environment is for the internet, not for workers.
    )


def explain(error: Exception) -> str:
    """Why a call failed, in the worker's own words if it gave any."""
    if isinstance(error, httpx.HTTPStatusError):
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            return str(error.response.json()["detail"])[:_LONGEST_REASON]
        return f"it answered with status {error.response.status_code}"
    if isinstance(error, httpx.HTTPError):
        return f"it cannot be reached ({type(error).__name__})"
    return str(error)

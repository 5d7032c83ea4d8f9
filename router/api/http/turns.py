"""Lets a burst of requests in a few at a time, so that running streams go on meanwhile.

The event loop looks at its sockets only when it has run all that is ready. A hundred requests that
came together would hold back every token until the last of them had been parsed and routed.
"""

import asyncio

REQUESTS_PER_TURN = 8


class Turns:
    def __init__(self) -> None:
        self._places = asyncio.Semaphore(REQUESTS_PER_TURN)

    async def wait(self) -> None:
        """Returns at once unless this turn of the loop has had its requests. The order is kept."""
        await self._places.acquire()
        asyncio.get_running_loop().call_soon(self._places.release)

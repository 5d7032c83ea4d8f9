"""A burst of requests must not keep the event loop from its sockets."""

import asyncio
import itertools
import socket

from router.api.http.turns import REQUESTS_PER_TURN, Turns


async def burst(count, cancelled=()):
    """The requests as they went on, with None wherever the loop served a socket."""
    turns, seen = Turns(), []

    async def request(number):
        await turns.wait()
        seen.append(number)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.send(b"a token")
        asyncio.get_running_loop().add_reader(ours, seen.append, None)
        tasks = [asyncio.create_task(request(number)) for number in range(count)]
        await asyncio.sleep(0)
        for number in cancelled:
            tasks[number].cancel()
        await asyncio.wait(tasks)
        asyncio.get_running_loop().remove_reader(ours)
    return seen


def test_sockets_are_served_between_a_few_requests_and_the_next():
    seen = asyncio.run(burst(100))
    runs = [[*run] for read, run in itertools.groupby(seen, lambda n: n is None) if not read]
    assert max(map(len, runs)) == REQUESTS_PER_TURN
    assert [*itertools.chain(*runs)] == [*range(100)]


def test_cancelled_requests_hold_up_no_other():
    seen = asyncio.run(burst(100, cancelled=range(10, 60)))
    assert [number for number in seen if number is not None] == [*range(10), *range(60, 100)]

"""When an engine lets its weights be changed, and what it refuses afterwards."""

from msgspec.structs import replace

from common.engine.duty import Update
from common.wire.messages import SILENCE_SECONDS, Cause, Failed, Generate, Ping
from tests.engine.rig import ROUTER, Rig, job

SERIAL = 7


def test_the_last_worker_takes_orders_until_every_router_lets_go_and_every_copy_has_ended():
    rig, pauses = Rig(host=16), []
    for router in ROUTER, b"other":
        rig.receive(Ping([]), router)
    rig.engine.set_update(Update(SERIAL, lambda: pauses.append(rig.engine.state)))
    rig.receive(Ping([], SERIAL))
    rig.receive(Ping([], SERIAL - 1), b"other")
    rig.run()
    rig.generate(1, 9, 3, router=b"other")
    rig.receive(Ping([1], SERIAL), b"other")
    rig.run()
    assert len(rig.output(1)) == 3 and rig.copies and not pauses

    rig.end_copies()
    rig.run()
    rig.run()
    assert pauses == ["draining"]
    rig.engine.renew(2, "new/1", "1")
    assert rig.engine.state == "ready" and not (rig.pool.cache.pages or rig.pool.cache.host.slots)
    for connection in ROUTER, b"new", b"another":
        assert not rig.engine.routers_are_back
        rig.receive(Ping([], 0), connection)
    assert rig.engine.routers_are_back


def test_a_router_that_knows_no_updates_is_noticed_until_it_has_gone():
    rig = Rig()
    for ping, peer in (Ping([], 0), ROUTER), (Ping([], 0), ROUTER), (Ping([]), b"earlier"):
        rig.engine.receive(peer, ping, 0)
    assert not rig.engine.serves_earlier_router
    rig.engine.receive(b"earlier", Ping([]), 0)
    assert rig.engine.serves_earlier_router
    rig.engine.tick(SILENCE_SECONDS + 1)
    assert not rig.engine.serves_earlier_router


def test_an_order_for_the_old_weights_that_arrives_late_is_handed_back():
    rig = Rig()
    rig.engine.renew(2, "new/1", "1")
    for attempt, weights in enumerate(["old/1", "new/0", "new/1"]):
        rig.receive(Generate(replace(job(attempt, 5, 2), weights=weights), None))
    rig.run()
    assert [(f.attempt, f.cause) for f in rig.seen(Failed)] == [(n, Cause.DRAINING) for n in (0, 1)]
    assert len(rig.output(2)) == 2

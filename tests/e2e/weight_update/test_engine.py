"""When an engine lets its weights be changed, and what it refuses afterwards."""

from msgspec.structs import replace

from common.step import BAD_TOKEN, StepResult
from common.wire.info import Compatibility
from common.wire.messages import Cause, Failed, Generate, Ping
from common.worker.lifecycle import Pause, Update
from tests.support.scheduler import ROUTER, Rig, job

SERIAL = 7
NEW = Compatibility(0, "tcp", "new", "1", "float32", "auto", "auto", 4, 200)


def test_the_last_worker_takes_orders_until_every_router_lets_go_and_every_copy_has_ended():
    rig, pauses = Rig(host=16), []
    for router in ROUTER, b"other":
        rig.receive(Ping([]), router)
    rig.lifecycle.set_update(Update(SERIAL, lambda: pauses.append(rig.lifecycle.state)))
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
    rig.lifecycle.renew(2, NEW)
    assert rig.lifecycle.state == "ready" and not (
        rig.pool.cache.pages or rig.pool.cache.host.slots
    )
    for connection in ROUTER, b"new", b"another":
        assert not rig.lifecycle.routers_are_back
        rig.receive(Ping([], 0), connection)
    assert rig.lifecycle.routers_are_back


def test_a_pause_takes_only_free_pages_and_streams_go_on_after_it():
    rig, begun = Rig(), []
    rig.generate(1, 9, 6)
    rig.lifecycle.set_pause(Pause(rig.pool.total + 1, begun.append))
    rig.run()
    assert len(rig.output(1)) == 6 and not begun

    rig.generate(2, 9, 6)
    step = rig.engine.schedule(0)
    rig.lifecycle.set_pause(Pause(2, begun.append))
    assert not rig.engine.schedule(0) and not begun
    rig.engine.settle(StepResult([7], {}), 0)
    rig.run()
    [pages] = begun
    assert len(pages) == 2 and not set(pages) & set(step.pages) and len(rig.output(2)) == 1
    rig.lifecycle.set_pause(None)
    rig.run()
    assert len(rig.output(2)) == 6 and not rig.pool.tokens_used


def test_new_weights_cure_only_logits_that_are_not_numbers():
    rig = Rig()
    for then_the_device_fails in False, True:
        rig.generate(int(then_the_device_fails), 9, 6)
        rig.engine.schedule(0)
        rig.engine.settle(StepResult([BAD_TOKEN], {}), 0)
        assert rig.lifecycle.state == "sick"
        if then_the_device_fails:
            rig.lifecycle.break_down("the device failed")
        rig.lifecycle.cure()
        assert rig.lifecycle.fault == ("the device failed" if then_the_device_fails else None)


def test_an_order_for_the_old_weights_that_arrives_late_is_handed_back():
    rig = Rig()
    rig.lifecycle.renew(2, NEW)
    for attempt, weights in enumerate(["old/1", "new/0", "", "new/1"]):
        rig.receive(Generate(replace(job(attempt, 5, 2), weights=weights), None))
    rig.run()
    assert [(f.attempt, f.cause) for f in rig.seen(Failed)] == [
        (n, Cause.DRAINING) for n in range(3)
    ]
    assert len(rig.output(3)) == 2

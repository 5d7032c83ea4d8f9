from random import Random

import msgspec
import pytest

from common.wire import messages as wire
from common.wire.address import Address
from tests.support.scheduler import DIGEST, PEER, POOLS, SOURCE, Rig, job

MALFORMED = msgspec.DecodeError, UnicodeDecodeError, RecursionError
"""What the processes that read frames are ready for."""

encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(wire.ToWorker | wire.ToRouter | wire.ToDecode).decode

SCORED = wire.Logprobs(-0.5, [1, 2], [-0.5, -1.5])
LEASE = wire.Lease(7, POOLS, [5, 6, 7], 3, 0)
TO_WORKERS = [
    wire.Prefill(job(1, 10, 3), True),
    wire.Generate(job(1, 10, 3), SOURCE),
    wire.Generate(job(2, 5, 9, output=[5], suspect=True), None),
    wire.Ping([1, 2]),
    wire.Claim(1, DIGEST),
    wire.Offer(1, LEASE),
    wire.Release(1, 7),
    wire.Confirm(1, 7, 10, SCORED, 0.25),
    wire.Refuse(1, wire.Cause.LOST, "gone"),
    wire.Cancel(2),
]
TO_ROUTERS = [
    wire.Pong(1, "draining", [1], 2, 3, 4, 5, 6.0),
    wire.Tokens([1, 2], [0, 4], [8, 9], {1: "stop"}, {0: SCORED}),
    wire.Failed(1, wire.Cause.BUSY, "later"),
]


@pytest.mark.parametrize("message", TO_WORKERS + TO_ROUTERS, ids=lambda m: type(m).__name__)
def test_a_message_survives_the_wire_and_no_part_of_it_decodes(message):
    frame = encode(message)
    assert decode(frame) == message
    for length in range(len(frame)):
        with pytest.raises(MALFORMED):
            decode(frame[:length])


def order(**fields):
    return wire.Generate(msgspec.structs.replace(job(1, 3, 3), **fields), None)


@pytest.mark.parametrize(
    "message",
    [
        {"type": "Reboot"},
        {"type": "Cancel"},
        {"type": "Cancel", "attempt": "1"},
        wire.Cancel(-1),
        wire.Cancel(2**63),
        order(prompt=[]),
        order(prompt=[-1]),
        order(output=[2**31]),
        order(sampling=wire.Sampling(temperature=float("nan"))),
        order(sampling=wire.Sampling(temperature=float("inf"))),
        order(sampling=wire.Sampling(top_p=0)),
        order(sampling=wire.Sampling(logprobs=21)),
        wire.Offer(1, msgspec.structs.replace(LEASE, pages=[5, -6, 7])),
        wire.Offer(1, msgspec.structs.replace(LEASE, pools=())),
        wire.Confirm(1, 7, 10, None, float("nan")),
        wire.Confirm(1, 7, 10, {"chosen": 0, "top_tokens": [1], "top_values": []}),
        wire.Tokens([1], [0], [5], {0: "bored"}),
        wire.Pong(1, "sleepy", []),
    ],
)
def test_a_value_out_of_range_does_not_decode(message):
    with pytest.raises(msgspec.ValidationError):
        decode(encode(message))


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_an_engine_survives_corrupted_messages_and_ends_up_clean(role):
    taken = 0
    for seed in range(300):
        random, rig = Random(seed), Rig(role, max_model_len=40)
        for message in TO_WORKERS * 2:
            frame = bytearray(encode(message))
            if random.random() < 0.7:
                frame[random.randrange(len(frame))] = random.choice(
                    [0, 1, 40, random.randrange(256)]
                )
            try:
                message = decode(frame)
            except MALFORMED:
                continue
            taken += 1
            rig.receive(message, PEER)
            rig.run()
            while rig.reads:
                rig.end_read(rig.reads.pop())
        rig.engine.tick(wire.SILENCE_SECONDS + 1)
        stats = rig.scheduler.stats()
        assert (rig.lifecycle.state, stats["requests_active"], stats["kv_tokens_used"]) == (
            "ready",
            0,
            0,
        )
    assert taken > 2000


@pytest.mark.parametrize(
    ("text", "plain"),
    [("a:1", "a:1"), (" http://A.b:80/ ", "a.b:80"), ("[::1]:8100", "[::1]:8100")],
)
def test_addresses_are_read_in_each_form(text, plain):
    assert str(Address.parse(text)) == plain


@pytest.mark.parametrize(
    "text", ["", "a", "a:0", "a:70000", "a:x", "::1:80", "https://a:1", "a:1/v1"]
)
def test_anything_else_is_no_address(text):
    with pytest.raises(ValueError, match="is not an address"):
        Address.parse(text)

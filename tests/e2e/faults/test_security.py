"""The cluster secret, malformed messages, and what stays out of the logs."""

import json
import shutil
from contextlib import contextmanager, suppress
from random import Random

import httpx
import msgspec
import openai
import pytest
import zmq

from common.loader.fingerprint import Checkpoint, fingerprint
from common.wire import sockets
from common.wire.address import Address
from common.wire.messages import (
    Cancel,
    Cause,
    Claim,
    Failed,
    Generate,
    Job,
    Lease,
    Offer,
    Ping,
    Pong,
    Prefill,
    RankPool,
    Release,
    Sampling,
    ToRouter,
    ToWorker,
)
from common.wire.secret import SECRET_VARIABLE, Secret
from common.wire.updates import weights_id
from tests.support.cluster import SECRET, START_SECONDS, Cluster, wait_until
from tests.support.fleet import Fleet
from tests.support.models import tiny_model
from tests.support.reference import Reference

OTHER_SECRET = Secret("the secret of another cluster")
encode = msgspec.msgpack.encode


@pytest.fixture(scope="module")
def fleet():
    with Fleet(log_level="debug").start(log_level="debug") as fleet:
        yield fleet


@contextmanager
def connect(worker, secret=SECRET, server_key=None):
    address = Address("127.0.0.1", worker.get("/info")["message_port"])
    with zmq.Context() as context, sockets.dealer(context, address, secret) as dealer:
        if server_key:
            dealer.curve_serverkey = server_key
        dealer.connect(f"tcp://{address}")
        yield dealer


def receive(socket, kind, union=ToRouter):
    """The next message of this kind, and all its frames."""
    while True:
        assert socket.poll(30_000), f"no {kind.__name__} came"
        frames = socket.recv_multipart()
        if isinstance(message := msgspec.msgpack.decode(frames[-1], type=union), kind):
            return message, frames


def job(attempt, prompt=(30, 40), output=(), max_new_tokens=4, **sampling):
    weights = weights_id(fingerprint(Checkpoint.find(tiny_model())), "0")
    wanted = list(prompt), list(output), max_new_tokens, Sampling(**sampling)
    return Job(attempt, *wanted, weights=weights)


def test_messages_need_the_secret(fleet):
    [decode], steps = fleet.decodes, fleet.total("decode", "steps")
    with (
        connect(decode, None) as plain,
        connect(decode, OTHER_SECRET) as foreign,
        # Knowing the workers' public key is not enough.
        connect(decode, OTHER_SECRET, SECRET.curve_keys("server")[0]) as half,
        connect(decode) as member,
    ):
        for stranger in plain, foreign, half:
            for message in Ping([]), Generate(job(1), None):
                with suppress(zmq.Again):  # It has been turned away already.
                    stranger.send(encode(message), zmq.NOBLOCK)
        member.send(encode(Ping([])))

        assert receive(member, Pong)[0].state == "ready"
        assert not any(stranger.poll(300) for stranger in (plain, foreign, half))
    assert fleet.total("decode", "steps") == steps


@pytest.mark.parametrize("token", [None, OTHER_SECRET.http_token, SECRET.text])
def test_routes_other_than_probes_and_metrics_need_its_token(fleet, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    for worker in fleet.workers:
        with httpx.Client(base_url=worker.url, headers=headers, trust_env=False) as http:
            assert {http.get(p).status_code for p in ("/health", "/ready", "/metrics")} == {200}
            assert {http.get(p).status_code for p in ("/info", "/model", "/stats")} == {401}
            assert http.post("/profile").status_code == 401


def test_a_router_with_another_secret_is_told_so(fleet, tmp_path):
    (tmp_path / "secret").write_text(OTHER_SECRET.text)
    router = fleet.add_router(secret_file=tmp_path / "secret").start()

    wait_until(lambda: any("another cluster secret" in x for x in router.log), "it", START_SECONDS)

    assert router.status("/ready") == 503
    router.kill()


def test_listening_beyond_loopback_without_a_secret_needs_a_flag():
    with Fleet() as fleet:
        # An address that is kept for documentation, so that nothing can listen on it.
        refused, allowed = (
            fleet.add_decode(host="192.0.2.1", **f) for f in ({}, {"insecure": True})
        )
        for worker in refused, allowed:
            del worker.env[SECRET_VARIABLE]
            worker.start()

        assert "--insecure" in refused.wait_for_error()
        assert "cannot listen on 192.0.2.1" in allowed.wait_for_error()


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    folder, proof = shutil.copytree(tiny_model(), tmp_path / "model"), tmp_path / "it-ran"
    (folder / "own.py").write_text(f"open({str(proof)!r}, 'w').close()")
    for name, classes in {
        "config.json": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "tokenizer_config.json": {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]},
    }.items():
        settings = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(settings | {"auto_map": classes}))

    with Cluster(folder).start() as cluster:
        cluster.client.assert_right(Reference(tiny_model()).cases([30], 4))

    assert not proof.exists()


def malformed_frames():
    random = Random(0)
    valid = [Ping([1]), Cancel(1), Claim(1, "x"), Release(1, 2), Prefill(job(2), True)]
    valid += [Generate(job(3, temperature=1.0, logprobs=2), None)]
    yield from (b"", b"\xc1", b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", encode({"type": "Other"}))
    yield from (encode(Generate(job(4, prompt=p), None)) for p in ([], [-1], [2**40]))
    yield encode(Generate(job(5, temperature=float("nan")), None))
    yield encode({"type": "Ping", "attempts": [], "more": msgspec.Raw(b"\x91" * 100_000 + b"\x01")})
    for frame in map(encode, valid):
        yield from (frame[:length] for length in range(0, len(frame), 3))
        for _ in range(100):
            at = random.randrange(len(frame))
            yield frame[:at] + random.randbytes(1) + frame[at + 1 :]


@pytest.mark.parametrize("role", ["prefills", "decodes"])
def test_malformed_messages_harm_no_worker(fleet, role):
    [worker] = getattr(fleet, role)
    with connect(worker) as dealer:
        for frame in malformed_frames():
            dealer.send(frame)
        dealer.send_multipart([b"too", b"many", b"frames"])
        dealer.send(encode(Ping([])))
        receive(dealer, Pong)

    fleet.client.assert_right(fleet.reference.cases([30], 4))
    assert worker.status("/ready") == 200
    assert sum("malformed" in line for line in worker.log) < 20, "they flood the log"
    fleet.assert_clean()


@pytest.mark.parametrize(
    "order",
    [
        Generate(job(10, prompt=[10**6]), None),
        Generate(job(11, output=[10**6]), None),
        Generate(job(12, max_new_tokens=0), None),
        Generate(job(13, prompt=[30] * 5000), None),
        Generate(job(14), "no address"),
    ],
    ids=lambda order: str(order.job.attempt),
)
def test_impossible_jobs_are_rejected(fleet, order):
    with connect(fleet.decodes[0]) as dealer:
        dealer.send(encode(order))

        failed, _ = receive(dealer, Failed)

    assert (failed.attempt, failed.cause) == (order.job.attempt, Cause.REJECTED)


def test_an_order_for_the_other_role_is_handed_back(fleet):
    """Its router may not have seen a switch or a restart yet, and can try elsewhere."""
    with connect(fleet.decodes[0]) as dealer:
        dealer.send(encode(Prefill(job(15), True)))

        failed, _ = receive(dealer, Failed)

    assert failed == Failed(15, Cause.DRAINING, "this is a decode worker")


@pytest.mark.parametrize(
    ("attempt", "pages"), [(20, [8]), (21, []), (22, [0, 1])], ids=["beyond", "none", "too many"]
)
def test_page_numbers_from_a_peer_are_checked(fleet, attempt, pages):
    [decode] = fleet.decodes
    decode.switches.clear()
    with zmq.Context() as context, connect(decode) as router, context.socket(zmq.ROUTER) as prefill:
        prefill.linger = 0
        prefill.curve_publickey, prefill.curve_secretkey = SECRET.curve_keys("server")
        prefill.curve_server = True
        port = prefill.bind_to_random_port("tcp://127.0.0.1")
        router.send(encode(Generate(job(attempt), f"127.0.0.1:{port}")))
        _, [peer, _] = receive(prefill, Claim, ToWorker)

        prefill.send_multipart([peer, b"\xc1"])
        lease = Lease(1, (RankPool(f"127.0.0.1:{port}", 0, 8),), pages, len(pages), 0)
        prefill.send_multipart([peer, encode(Offer(attempt, lease))])

        assert "impossible pages" in receive(router, Failed)[0].detail
    assert not decode.switches.marked("reading")
    fleet.wait_idle()


def test_prompts_outputs_and_the_secret_stay_out_of_the_logs(fleet):
    words = "my password is swordfish"
    output = fleet.client.complete(words, 24, stop="pelican")
    fleet.client.complete([487, 488, 489], 4)
    fleet.client.openai.chat.completions.create(
        model=fleet.client.model, messages=[{"role": "user", "content": words}], max_tokens=4
    )
    with pytest.raises(openai.BadRequestError):
        fleet.client.complete(words * 1000, 4)
    fleet.prefills[0].switches.set("fail_step")
    fleet.client.complete(words, 4)

    for node in fleet.nodes:
        node.kill()
    logs = "\n".join(line for node in fleet.nodes for line in node.log)
    assert "Traceback" in logs
    private = ["swordfish", "pelican", "487, 488", output.text, SECRET.text, SECRET.http_token]
    assert [text for text in private if text in logs] == []

"""Updating real workers. Seed N of the tiny model is served under versions that end in N."""

import base64
import json
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from uuid import uuid4

import openai
import pytest
import safetensors.torch
import torch

from baton.up.process import reserve_port
from tests.e2e.weight_update.trainer import (
    Trainer,
    copy_with,
    group_fields,
    post,
    tensors_of,
    upload,
)
from tests.support.client import MODEL_NAME, Output
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet
from tests.support.models import tiny_model
from tests.support.reference import Reference

DISK, TOKENS = "/update_weights_from_disk", 24
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def whole_fleet():
    with Fleet(kv_tokens=1024, host_cache_gb=0.02) as fleet:
        for worker in (
            fleet.add_prefill(),
            fleet.add_decode(),
            fleet.add_prefill(),
            fleet.add_decode(),
        ):
            worker.module = "tests.e2e.weight_update.saboteur"
        fleet.add_router(processes=2, worker_wait=1)
        fleet.add_router(worker_wait=1)
        for node in fleet.nodes:
            node.start()
        fleet.prompts = [fleet.reference.random_prompt(n, 1) for n in (20, 90, 150, 300)]
        references = [Reference(tiny_model(seed=seed)) for seed in range(3)]
        fleet.expected = [reference.greedy(fleet.prompts, TOKENS) for reference in references]
        yield fleet.wait_ready()


@pytest.fixture
def fleet(whole_fleet):
    """Whatever the last test left, an update brings every worker to seed 0."""
    for worker in [worker.start() for worker in whole_fleet.workers if not worker.alive]:
        worker.wait_ready()
    update(whole_fleet.routers[1], 0)
    whole_fleet.wait_ready()
    yield whole_fleet
    whole_fleet.let_go()
    for worker in whole_fleet.workers:
        worker.flags["model"] = tiny_model()


@pytest.fixture
def pair(fleet):
    """One worker of each role is left."""
    for worker in fleet.prefills[1], fleet.decodes[1]:
        worker.kill()

    def seen_by_all():
        return all(sum(w["ready"] for w in r.get("/workers")) == 2 for r in fleet.routers)

    wait_until(seen_by_all, "the routers to notice")
    return fleet


def update(router, seed, status=200, **fields):
    fields = {"model_path": str(tiny_model(seed=seed)), "weight_version": f"v{seed}"} | fields
    return post(router, DISK, status, **fields)


def ask(router, prompt, max_tokens=TOKENS, stream=False, **fields):
    extra = {"ignore_eos": True, "return_token_ids": True} | fields
    return router.client.openai.completions.create(
        model=MODEL_NAME,
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=0,
        stream=stream,
        extra_body=extra,
    )


def read(chunks):
    """The one version of these chunks, and their tokens."""
    output, versions = Output(), set()
    for chunk in chunks:
        output.add(chunk)
        versions.add(chunk.metadata["weight_version"])
    (version,) = versions
    return version, output.tokens


def assert_serves(fleet, version, seed=None):
    """The second router's answers come from the caches."""
    for router in fleet.routers:
        assert router.get("/get_weight_version") == {"weight_version": version}
        answer = ask(router, fleet.prompts)
        assert answer.metadata == {"weight_version": version}
        expected = fleet.expected[int(version[-1]) if seed is None else seed]
        assert [choice.token_ids for choice in answer.choices] == expected


def entry(router, worker):
    return next(each for each in router.get("/workers") if each["address"] == worker.address)


def wait_for_state(fleet, worker, state):
    wait_until(lambda: entry(fleet.routers[1], worker)["state"] == state, f"{worker.name} {state}")


@contextmanager
def under_load(fleet, first="v0"):
    """Every answer must equal transformers' under its version. Gives the versions so far."""
    over, versions = threading.Event(), []

    def keep_asking(router, at):
        while not over.is_set():
            if at == 0:  # One answer has one version, whatever its prompts and choices.
                answer = ask(router, fleet.prompts[:2], n=2)
                version = answer.metadata["weight_version"]
                first, second = fleet.expected[int(version[-1])][:2]
                assert [c.token_ids for c in answer.choices] == [first, first, second, second]
            else:
                version, tokens = read(ask(router, fleet.prompts[at], stream=True))
                assert tokens == fleet.expected[int(version[-1])][at]
            versions.append(version)

    def wait_for(version):
        def seen():
            return versions.count(version) >= 8 or any(client.done() for client in clients)

        wait_until(seen, f"answers of {version}", 120)

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(keep_asking, r, at) for r in fleet.routers for at in range(4)]
        try:
            wait_for(first)
            yield wait_for
        finally:
            over.set()
    for client in clients:
        client.result()
    assert first == "v0" or "v0" not in versions


def slow_stream(fleet):
    """One that lasts until `let_go`, and its first chunks."""
    fleet.hold(fleet.decodes, "slow_step", 0.1)
    chunks = ask(fleet.routers[1], fleet.prompts[1], stream=True)
    begun = [next(chunks), next(chunks)]
    fleet.hold(fleet.decodes, "slow_step", 0.5)
    return chunks, begun


def test_updates_roll_through_2p2d_under_load(fleet):
    before = {router: router.metric("baton_router_incidents_total") for router in fleet.routers}
    with under_load(fleet) as wait_for:
        assert update(fleet.routers[0], 1)["num_paused_requests"] == 0
        assert_serves(fleet, "v1")
        wait_for("v1")
        # So wide that the body is over the router's limit, and travels in parts.
        wide = {name: tensor.double() for name, tensor in tensors_of(tiny_model(seed=2)).items()}
        upload(fleet.routers[1], wide, weight_version="v2")
        assert_serves(fleet, "v2")
        wait_for("v2")
        post(fleet.routers[1], "/update_weight_version", new_version="briefly2")
        renamed = post(fleet.routers[0], "/update_weight_version", new_version="again2")
        assert renamed["new_version"] == "again2"
        wait_for("again2")
    assert_serves(fleet, "again2")
    # The load's prompts are cached by now, and only a new salt is sure to need a hand-off.
    handoffs = fleet.total("decode", "handoffs")
    anew = ask(fleet.routers[0], fleet.prompts[3], stream=True, cache_salt="anew")
    assert read(anew) == ("again2", fleet.expected[2][3])
    assert fleet.total("decode", "handoffs") > handoffs > 0
    assert before == {router: router.metric("baton_router_incidents_total") for router in before}
    fleet.assert_clean()


def test_other_weights_under_one_name_share_no_kv(fleet):
    def checkpoints():
        return {worker.get("/info")["compatibility"]["checkpoint"] for worker in fleet.workers}

    assert_serves(fleet, "v0")
    assert fleet.total("decode", "kv_tokens_cached")
    wait_until(lambda: fleet.total("decode", "host_tokens_cached"), "the copies to host memory")
    before = checkpoints()
    assert update(fleet.routers[0], 1, weight_version=None)["weight_version"] == "v0"
    assert len(checkpoints()) == 1 and checkpoints() != before
    for role in "prefill", "decode":
        assert not fleet.total(role, "host_tokens_cached") + fleet.total(role, "kv_tokens_cached")
    assert_serves(fleet, "v0", seed=1)


def test_bad_weights_are_refused_and_change_nothing(fleet, tmp_path):
    router, good = fleet.routers[1], tensors_of(tiny_model(seed=1))
    stranger = fleet.decodes[0].http.post("/update/2/claim", headers={"Authorization": "Bearer x"})
    assert stranger.status_code == 401
    instances = [worker.get("/info")["instance"] for worker in fleet.workers]

    def edited(name, change):
        folder = shutil.copytree(tiny_model(seed=1), tmp_path / str(len(list(tmp_path.iterdir()))))
        path = min(folder.glob(name))
        path.write_bytes(change(path.read_bytes()))
        return folder

    def with_tensors(change):
        def rewrite(data):
            return safetensors.torch.save(change(safetensors.torch.load(data)))

        return edited("*.safetensors", rewrite)

    folders = {
        "is no folder": tmp_path.parent / "nowhere",
        "another configuration": tiny_model("qwen3"),
        "rms_norm_eps": edited("config.json", lambda text: text.replace(b"1e-06", b"1e-02")),
        "another tokenizer": edited("tokenizer.json", lambda t: t.replace(b'"ee"', b'"zz"')),
        "lists no files": edited("*.index.json", lambda _: b'{"weight_map": []}'),
        "is not a tokenizer": edited("tokenizer.json", lambda _: b'{"model": null}'),
        "damaged or incomplete": edited("*.safetensors", lambda data: data[:-100]),
        "has no tensor": with_tensors(lambda tensors: dict(list(tensors.items())[1:])),
        "has shape": with_tensors(lambda ts: {name: t[1:].clone() for name, t in ts.items()}),
        "not finite": with_tensors(lambda ts: {name: t * torch.nan for name, t in ts.items()}),
        "has both model.safetensors and": (mixed := edited("config.json", bytes)),
    }
    safetensors.torch.save_file(good, mixed / "model.safetensors")
    for cause, folder in folders.items():
        assert cause in post(router, DISK, 400, model_path=str(folder))["message"]
    bodies = {
        "never pickled": pickle.dumps([(NORM, [1.0])]),
        "damaged or incomplete": safetensors.torch.save(good)[:-100],
        "has no tensor nobody": good | {"nobody": torch.ones(1)},
        "has shape": {NORM: torch.ones(3)},
        "not finite": good | {NORM: good[NORM] / 0},
    }
    for cause, body in bodies.items():
        assert cause in upload(router, body, 400)["message"]
    assert instances == [worker.get("/info")["instance"] for worker in fleet.workers]
    assert_serves(fleet, "v0")


def test_weights_that_overflow_are_refused_from_each_source_and_harm_no_stream(pair, tmp_path):
    router, good = pair.routers[1], tensors_of(tiny_model(seed=1))
    bad = {NORM: torch.full_like(good[NORM], 3e38)}
    folder = copy_with(tiny_model(seed=1), tmp_path / "model", bad)
    instances = [worker.get("/info")["instance"] for worker in pair.workers if worker.alive]
    trainer = Trainer(router, 2, "overflow")
    with under_load(pair):
        for answer in (
            post(router, DISK, 400, model_path=str(folder), abort_all_requests=True),
            upload(router, bad, 400),
            trainer.send(good | bad, 400),
        ):
            assert "not numbers. No weights were changed" in answer["message"]
    post(router, "/destroy_weights_update_group", group_name="overflow")
    trainer.close()
    assert instances == [worker.get("/info")["instance"] for worker in pair.workers if worker.alive]
    assert_serves(pair, "v0")
    pair.assert_clean()


def test_a_checkpoint_that_is_cut_short_during_its_check_kills_no_worker(fleet, tmp_path):
    folder = shutil.copytree(tiny_model(seed=1), tmp_path / "model")
    fleet.hold(fleet.workers, "hold_check")
    refused = fleet.background.submit(post, fleet.routers[1], DISK, 400, model_path=str(folder))
    for worker in fleet.workers:
        fleet.wait_holding([worker])
    for file in folder.glob("*.safetensors"):
        file.write_bytes(b"")
    fleet.let_go()
    assert "changed while they were read" in refused.result()["message"]
    assert all(worker.alive for worker in fleet.workers)
    assert_serves(fleet, "v0")


def test_a_sick_fleet_is_cured_by_an_update_unless_a_device_has_failed(fleet):
    router, failed = fleet.routers[1], fleet.decodes[0]

    def ask_until_sick(workers):
        def are_sick():
            for _ in fleet.decodes:
                with suppress(openai.APIError):
                    ask(router, fleet.prompts, 2, cache_salt=uuid4().hex)
            return all(worker.status("/health") == 503 for worker in workers)

        wait_until(are_sick, "the workers to fall sick")

    failed.switches.set("fail_step")
    ask_until_sick([failed])
    fleet.hold(fleet.workers, "overflow")
    ask_until_sick(fleet.workers)
    assert router.status("/ready") == 503
    assert "not numbers" in update(router, 1, 400)["message"]

    fleet.let_go()
    assert list(update(router, 1)["left_out"]) == [failed.address]
    assert [worker.status("/health") for worker in fleet.workers] == [200, 200, 503, 200]
    assert_serves(fleet, "v1")
    failed.kill()


def test_a_trainer_broadcasts_once_for_all_workers(fleet):
    router, init = fleet.routers[0], "/init_weights_update_group"
    with reserve_port() as nobody:
        small, absent = group_fields(3, nobody), group_fields(4, nobody)
        assert "at least 5" in post(router, init, 400, **small)["message"]
        assert "cannot join" in post(router, init, 400, **absent, timeout=0.2)["message"]
    tensors = list(tensors_of(tiny_model(seed=1)).items())
    trainer = Trainer(router, 4, "first")
    assert "has shape" in trainer.send({NORM: torch.ones(3)}, 400)["message"]
    trainer.send(dict(tensors[:7]), flush_cache=False)
    trainer.send(dict(tensors[7:]), weight_version="v1")
    assert_serves(fleet, "v1")
    post(router, "/destroy_weights_update_group", group_name="first")
    assert "not in the group" in trainer.announce(dict(tensors), 400)["message"]
    trainer.close()

    silent = Trainer(router, 4, "second", timeout=6)  # It is for joining too.
    waiting = fleet.background.submit(silent.announce, dict(tensors), 400)
    assert_serves(fleet, "v1")
    assert "the broadcast failed" in waiting.result()["message"]
    silent.close()


def test_restarted_workers_catch_up_from_disk_after_several_updates_and_a_rename(fleet):
    router, decode, prefill = fleet.routers[1], fleet.decodes[0], fleet.prefills[0]
    update(router, 2)
    update(router, 1, weight_version=None)
    post(fleet.routers[0], "/update_weight_version", new_version="renamed1")
    prefill.flags["model"] = tiny_model(seed=1)  # It lacks only the name.
    for worker in prefill, decode:
        worker.kill()
        worker.start()
    with under_load(fleet, "renamed1"):
        fleet.wait_ready()
    fleet.decodes[1].kill()
    assert_serves(fleet, "renamed1")

    instance = decode.get("/info")["instance"]
    update(router, 1, weight_version=None)
    assert decode.get("/info")["instance"] == instance


def test_a_worker_that_has_missed_tensors_serves_once_it_has_been_sent_them_all(fleet):
    router, decode = fleet.routers[1], fleet.decodes[0]
    upload(router, tensors_of(tiny_model(seed=1)), weight_version="v1")
    decode.restart()
    wait_for_state(fleet, decode, "outdated")
    renamed = post(router, "/update_weight_version", new_version="renamed1")
    assert list(renamed["left_out"]) == [decode.address]
    assert_serves(fleet, "renamed1")
    assert not decode.stats()["steps"]

    tensors = list(tensors_of(tiny_model(seed=2)).items())
    assert list(upload(router, dict(tensors[:7]))["left_out"]) == [decode.address]
    wait_for_state(fleet, decode, "outdated")
    assert "did not come from disk" in entry(router, decode)["problem"]
    text = base64.b64encode(safetensors.torch.save(dict(tensors[7:]))).decode()
    fields = {"serialized_named_tensors": [text, text], "weight_version": "v2"}
    assert not post(router, "/update_weights_from_tensor", **fields)["left_out"]
    fleet.decodes[1].kill()
    assert_serves(fleet, "v2")


def test_workers_that_are_loading_or_shutting_down_are_left_out(fleet):
    loading, (chunks, begun) = fleet.prefills[0], slow_stream(fleet)
    [leaving] = [worker for worker in fleet.decodes if worker.stats()["requests_active"]]
    leaving.switches.set("hold_step")
    leaving.drain()
    loading.kill()
    loading.switches.set("hold_load")
    loading.start()
    fleet.wait_holding([loading])
    wait_until(lambda: loading.status("/health") == 200, "the probes of a worker that loads")
    left_out = update(fleet.routers[1], 1)["left_out"]
    assert left_out == {loading.address: "starting", leaving.address: "it is shutting down"}
    fleet.let_go()
    assert read([*begun, *chunks]) == ("v0", fleet.expected[0][1])
    assert_serves(fleet, "v1")
    leaving.wait_for_exit()
    loading.wait_ready()


def test_a_failure_halfway_makes_only_that_worker_sick(fleet):
    decode = min(fleet.decodes, key=lambda worker: worker.address)
    decode.switches.set("fail_assign")
    assert "failed halfway" in update(fleet.routers[0], 1, 502)["message"]
    assert "failed halfway" in decode.http.get("/health").text
    assert_serves(fleet, "v1")
    decode.kill()


def test_with_one_worker_a_role_streams_finish_and_requests_wait(pair):
    first, second = pair.routers
    chunks, begun = slow_stream(pair)
    client = HTTPConnection(first.address)
    client.request("POST", DISK, json.dumps({"model_path": str(tiny_model(seed=1))}))
    wait_for_state(pair, pair.decodes[0], "updating")
    client.close()
    assert "under way" in update(second, 2, 409)["message"]

    waiting = pair.background.submit(ask, second, pair.prompts[0])
    begun += [next(chunks) for _ in range(4)]  # For longer than --worker-wait.
    assert not waiting.done() and second.status("/ready") == 200
    pair.let_go()
    assert read([*begun, *chunks]) == ("v0", pair.expected[0][1])
    assert waiting.result().choices[0].token_ids == pair.expected[1][0]
    assert_serves(pair, "v0", seed=1)

    chunks, _ = slow_stream(pair)
    wait_until(
        lambda: second.http.post(DISK, json={"model_path": "/"}).status_code == 400, "a turn"
    )
    update(first, 2, abort_all_requests=True)
    with pytest.raises(openai.APIError, match="began under weight version 'v0'"):
        list(chunks)
    pair.let_go()
    assert_serves(pair, "v2")

    chunks, _ = slow_stream(pair)
    rolling = pair.background.submit(update, first, 1, 502)
    wait_for_state(pair, pair.decodes[0], "updating")
    pair.decodes[0].kill()
    with pytest.raises(openai.APIError, match="began under weight version 'v2'"):
        list(chunks)
    assert pair.decodes[0].address in rolling.result()["message"]

    pair.let_go()
    pair.decodes[0].restart()
    pair.wait_ready()  # The prefill worker has taken the update, so it holds.
    assert_serves(pair, "v1")

"""What a trainer does between its updates: it pauses, takes the memory, and reads activations."""

import base64
import json
import pickle
from pathlib import Path

import psutil
import pytest
import torch

from tests.e2e.weight_update.rollouts import (
    BOTH,
    CONTINUE,
    PAUSE,
    RELEASE,
    RESUME,
    assert_activations,
    body_of,
    generate,
)
from tests.e2e.weight_update.trainer import Trainer, post, tensors_of, upload
from tests.support import oracle
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet
from tests.support.models import tiny_model
from tests.support.reference import Reference

MODEL = "qwen3-moe"
PROMPT, OUTPUT, POOL_TOKENS = 150, 24, 1 << 17


@pytest.fixture(scope="module")
def whole_fleet(tmp_path_factory):
    """Its prefill worker has two ranks, and its second decode worker drafts in a tight pool."""
    (drafts := tmp_path_factory.mktemp("oracle") / "drafts.json").write_text("{}")
    env = {oracle.VARIABLE: str(drafts)}
    with Fleet(tiny_model(MODEL), env, enable_return_routed_experts=True) as fleet:
        fleet.add_prefill(tp_size=2, kv_tokens=POOL_TOKENS)
        fleet.add_decode(kv_tokens=POOL_TOKENS, host_cache_gb=0.01)
        fleet.add_decode(kv_tokens=384, reserved_decode_tokens=0, speculative="ngram")
        fleet.decodes[1].module = oracle.__name__
        fleet.add_router(fleet.workers[:2], worker_wait=1, local_prefill_tokens=0, processes=2)
        fleet.add_router(worker_wait=1, local_prefill_tokens=0)
        fleet.add_router([fleet.prefills[0], fleet.decodes[1]])
        yield fleet.start()


@pytest.fixture
def fleet(whole_fleet):
    yield whole_fleet.wait_ready()
    whole_fleet.let_go()


def begin_halfway(fleet, router, case, **fields):
    """A request whose decode worker, also returned, is stopped in the middle of it."""
    fleet.hold(fleet.decodes, "hold_step", len(case.prompt) + OUTPUT // 2)
    answer = fleet.background.submit(generate, router, case.prompt, **fields)
    return answer, fleet.wait_holding(fleet.decodes)[0]


def halt_halfway(fleet, case, path, **fields):
    """The request goes through one router, and the call through another."""
    answer, worker = begin_halfway(fleet, fleet.routers[0], case)
    halt(fleet, worker, path, **fields)
    return answer


def halt(fleet, worker, path, **fields):
    call = fleet.background.submit(post, fleet.routers[1], path, **fields)
    wait_until(lambda: worker.get("/info")["state"] == "paused", "the worker to pause")
    assert not call.done()  # A step is still running.
    fleet.let_go()
    assert call.result()["status"] == "ok"


def events_of(router, path, body):
    text = router.http.post(path, json=body | {"stream": True}).raise_for_status().text
    return [json.loads(each) for each in text.split("data: ")[1:-1]]


def states(router):
    return {worker["state"] for worker in router.get("/workers")}


def test_activations_cover_the_prompt_and_the_answer_whatever_is_cached(fleet):
    router, reference = fleet.routers[0], fleet.reference
    case, before = reference.case(PROMPT, OUTPUT), fleet.total("decode", "handoffs")
    assert "hidden_states" not in generate(router, case.prompt)["meta_info"]
    answer = generate(router, case.prompt, **BOTH)
    assert answer["output_ids"] == case.expected and not answer["meta_info"]["cached_tokens"]
    assert len(answer["meta_info"]["hidden_states"]) == OUTPUT
    assert_activations(reference, case.prompt, answer)

    for start in 100, PROMPT:
        later = {"return_routed_experts": True, "routed_experts_start_len": start}
        answer = generate(router, case.prompt, **later)
        assert answer["meta_info"]["cached_tokens"] == start // 16 * 16
        assert_activations(reference, case.prompt, answer, start)
    assert fleet.total("decode", "handoffs") >= before + 4
    later["routed_experts_start_len"] += 1
    assert (
        "at most the prompt"
        in generate(router, case.prompt, status=400, **later)["error"]["message"]
    )

    assert_activations(reference, case.prompt, generate(router, case.prompt, 1, **BOTH))
    choices = generate(
        router, case.prompt, sampling={"n": 2, "temperature": 1, "sampling_seed": 0}, **BOTH
    )
    assert choices[0]["output_ids"] != choices[1]["output_ids"]
    for choice in choices:
        assert_activations(reference, case.prompt, choice)
    stream = router.http.post("/generate", json=body_of(case.prompt, stream=True, **BOTH)).text
    assert_activations(reference, case.prompt, json.loads(stream.split("data: ")[-2]))
    assert not fleet.failovers()


def test_a_chat_has_its_last_hidden_state_and_its_experts(fleet):
    router, path = fleet.routers[0], "/v1/chat/completions"
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, **BOTH}
    chat = router.http.post(path, json=body | {"temperature": 0, "return_token_ids": True}).json()
    prompt, [choice] = chat["prompt_token_ids"], chat["choices"]
    answer = generate(router, prompt, len(choice["token_ids"]), **BOTH)
    assert_activations(fleet.reference, prompt, answer)
    assert chat["sglext"]["routed_experts"] == answer["meta_info"]["routed_experts"]
    last = pytest.approx(answer["meta_info"]["hidden_states"][-1], abs=1e-4)
    assert choice["hidden_states"] == last

    body = {"prompt": prompt, "max_tokens": 5, "temperature": 0, "return_hidden_states": True}
    assert (
        router.http.post("/v1/completions", json=body).json()["choices"][0]["hidden_states"] == last
    )
    refused = body | {"n": 2, "return_routed_experts": True}
    assert "/generate" in router.http.post("/v1/completions", json=refused).text

    *_, states, experts = events_of(router, "/v1/completions", body | BOTH)
    assert states["choices"][0]["hidden_states"] == last and experts["sglext"] == chat["sglext"]
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "temperature": 0}
    body |= {"n": 2, "return_hidden_states": True, "stream_options": {"include_usage": True}}
    *_, first, second, usage = events_of(router, path, body)
    assert [each["choices"][0]["delta"]["hidden_states"] for each in (first, second)] == [last] * 2
    assert usage["usage"]["completion_tokens"] == 10


def test_activations_hold_through_retraction_and_rejected_drafts(fleet):
    router, worker = fleet.routers[2], fleet.decodes[1]
    cases = fleet.reference.cases([110] * 3, 48)
    drafts = {
        seed: [token * bool(at % 4) for at, token in enumerate(case.prompt + case.expected)]
        for seed, case in enumerate(cases)
    }
    Path(worker.env[oracle.VARIABLE]).write_text(json.dumps(drafts))
    fleet.hold([worker], "hold_step")
    answers = [
        fleet.background.submit(
            generate, router, case.prompt, 48, sampling={"sampling_seed": seed}, **BOTH
        )
        for seed, case in enumerate(cases)
    ]
    fleet.wait_active_on(worker, 3)
    fleet.let_go()
    for case, answer in zip(cases, answers, strict=True):
        assert answer.result()["output_ids"] == case.expected
        assert_activations(fleet.reference, case.prompt, answer.result())
    stats = worker.stats()
    assert stats["retractions"] and 0 < stats["accepted_draft_tokens"] < stats["draft_tokens"]


def test_activations_are_whole_after_a_decode_worker_is_killed(fleet):
    case = fleet.reference.case(PROMPT, OUTPUT, seed=1)
    answer, worker = begin_halfway(fleet, fleet.routers[1], case, **BOTH)
    worker.kill()
    fleet.let_go()
    assert answer.result()["output_ids"] == case.expected
    assert_activations(fleet.reference, case.prompt, answer.result())
    worker.restart()


def test_a_pause_aborts_through_every_router_and_later_requests_wait(fleet):
    case, router = fleet.reference.case(PROMPT, OUTPUT, seed=2), fleet.routers[0]
    cut = halt_halfway(fleet, case, PAUSE).result()
    assert cut["meta_info"]["finish_reason"] == {"type": "abort"}
    assert cut["output_ids"] == case.expected[: OUTPUT // 2 + 1]

    later = fleet.background.submit(generate, router, case.prompt)
    wait_until(lambda: router.metric("baton_router_requests_open") == 1, "the request")
    fleet.decodes[0].restart()
    wait_until(lambda: states(router) == {"paused"}, "the new worker to be held")
    paths = "/flush_cache", "/health_generate", "/tokenizer_info"
    assert {router.status(path) for path in paths} == {200}
    assert not later.done() and {node.status("/ready") for node in fleet.nodes} == {200}
    assert fleet.routers[1].http.post(CONTINUE).json()["status"] == "ok"
    assert later.result()["output_ids"] == case.expected


def test_routes_that_need_no_step_answer_in_a_pause_also_on_a_new_router(fleet):
    old, new = fleet.routers[1:]

    def answers(router):
        described = [router.get(path) for path in ("/tokenizer_info", "/get_model_info")]
        names = [card["id"] for card in router.get("/v1/models")["data"]]
        tokenized = router.http.post("/tokenize", json={"prompt": "a pause"}, timeout=20).json()
        text = router.http.post("/detokenize", json={"tokens": tokenized["tokens"]}, timeout=20)
        return described, names, router.get("/server_info"), tokenized, text.json()

    before = [answers(old), answers(new)]
    post(old, PAUSE)
    try:
        new.restart()
        wait_until(lambda: states(old) == states(new) == {"paused"}, "the routers to see it")
        assert [answers(old), answers(new)] == before
        post(old, "/update_weight_version", new_version="in a pause")
        wait_until(
            lambda: old.get("/get_model_info")["weight_version"] == "in a pause", "the new version"
        )
    finally:
        post(old, CONTINUE)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_paused_answer_goes_on(fleet, mode):
    case = fleet.reference.case(PROMPT, OUTPUT, seed=mode)
    answer = halt_halfway(fleet, case, PAUSE, mode=mode)
    assert not fleet.total("decode", "kv_tokens_used") and not answer.done()
    post(fleet.routers[1], CONTINUE)
    assert answer.result()["output_ids"] == case.expected


def test_a_stream_names_the_version_of_each_token(fleet):
    router, prompt = fleet.routers[1], fleet.reference.random_prompt(PROMPT, 6)
    old = router.get("/get_weight_version")["weight_version"]
    body = {"prompt": prompt, "max_tokens": OUTPUT, "ignore_eos": True}
    fleet.hold(fleet.decodes, "hold_step", PROMPT + OUTPUT // 2)
    stream = fleet.background.submit(events_of, router, "/v1/completions", body)
    halt(fleet, fleet.wait_holding(fleet.decodes)[0], PAUSE, mode="in_place")
    post(router, "/update_weight_version", new_version="renamed")
    post(router, CONTINUE)
    versions = [each["metadata"]["weight_version"] for each in stream.result()]
    assert versions == [old] * (OUTPUT // 2 + 1) + ["renamed"] * (OUTPUT // 2 - 1)


def test_an_update_that_aborts_ends_the_answers_that_wait(fleet):
    router, case = fleet.routers[1], fleet.reference.case(PROMPT, OUTPUT, seed=7)
    answer = halt_halfway(fleet, case, PAUSE, mode="retract")
    post(router, "/update_weight_version", new_version="0", abort_all_requests=True)
    post(router, CONTINUE)
    assert answer.result()["meta_info"]["finish_reason"] == {"type": "abort"}


def test_tensors_are_read_back_from_all_ranks(fleet):
    router, path = fleet.routers[1], "/get_weights_by_name"
    stored = tensors_of(fleet.model)
    for name in (name for name in stored if "layers.1" not in name and "layers.0" not in name):
        if "experts." not in name or "experts.1." in name:
            found = router.http.post(path, json={"name": name, "truncate_size": 300}).json()
            assert torch.equal(torch.tensor(found), stored[name][:300].float()), name
    assert len(router.http.post(path, json={"name": "model.norm.weight"}).json()) == 100
    assert "no tensor nothing" in post(router, path, 400, name="nothing")["message"]


def test_a_release_frees_the_pools_and_hand_offs_work_after_it(fleet):
    router, case = fleet.routers[1], fleet.reference.case(PROMPT, OUTPUT, seed=3)
    ranks = [psutil.Process(worker.process.pid) for worker in fleet.workers[:2]]
    ranks += ranks[0].children()
    layout = fleet.decodes[0].get("/info")["compatibility"]
    half_pool = POOL_TOKENS // layout["page_size"] * layout["page_bytes"] // 2

    def largest_mappings():
        return [max(m.size for m in rank.memory_maps(False) if m.perms[1] == "w") for rank in ranks]

    assert len(ranks) == 3 and min(largest_mappings()) >= half_pool
    answer = halt_halfway(fleet, case, RELEASE)
    assert max(largest_mappings()) < half_pool
    post(router, RELEASE, tags=["kv_cache"])
    post(router, CONTINUE)
    post(router, RESUME, tags=["kv_cache", "cuda_graph"])
    for refusal in (
        post(router, "/get_weights_by_name", 400, name="model.norm.weight"),
        upload(router, {"model.norm.weight": torch.ones(256)}, 400),
    ):
        assert "weights are released" in refusal["message"]
    assert "tags" in post(router, RESUME, 400, tags=["everything"])["message"]
    assert states(router) == {"paused"} and not answer.done()

    handoffs, failovers = fleet.total("decode", "handoffs"), fleet.failovers(cause="transfer")
    post(router, RESUME, tags=["weights"])
    assert answer.result()["output_ids"] == case.expected
    assert fleet.total("decode", "handoffs") == handoffs + 1
    assert fleet.failovers(cause="transfer") == failovers
    post(router, RESUME)


def test_no_pool_is_freed_while_a_read_is_under_way(fleet):
    case, decode = fleet.reference.case(PROMPT, OUTPUT, seed=5), fleet.decodes[0]
    fleet.hold([decode], "hold_read")
    answer = fleet.background.submit(generate, fleet.routers[0], case.prompt, **BOTH)
    fleet.wait_holding([decode])
    release = fleet.background.submit(post, fleet.routers[1], RELEASE, tags=["kv_cache"])
    wait_until(lambda: not fleet.total("prefill", "kv_tokens_used"), "prefill to be idle")
    wait_until(lambda: not decode.stats()["requests_active"], "decode to hand the request back")
    assert decode.stats()["kv_tokens_used"] and not release.done()
    fleet.let_go()
    release.result()
    post(fleet.routers[1], RESUME)
    assert answer.result()["output_ids"] == case.expected
    assert_activations(fleet.reference, case.prompt, answer.result())


def test_a_colocated_trainers_round_changes_the_weights_in_mid_answer(fleet):
    """In slime's order, where the update comes before the pool is back."""
    router, case = fleet.routers[1], fleet.reference.case(PROMPT, OUTPUT, seed=4)
    new, incidents = Reference(tiny_model(MODEL, seed=1)), fleet.incidents()
    trainer = Trainer(router, 4, "round")
    answer = halt_halfway(fleet, case, PAUSE, mode="retract")
    post(router, RELEASE)
    post(router, RESUME, tags=["weights"])
    tensors, bucket = tensors_of(new.folder), {"load_format": "flattened_bucket"}
    bad = {"model.norm.weight": torch.full((256,), 3e38)}
    assert "not numbers" in upload(router, bad, 400, **bucket)["message"]
    pickled = [base64.b64encode(pickle.dumps({"flattened_tensor": 0})).decode()]
    refusal = post(
        router, "/update_weights_from_tensor", 400, serialized_named_tensors=pickled, **bucket
    )
    assert "never pickled" in refusal["message"]
    trainer.send(tensors, weight_version="1", **bucket)
    trainer.close()
    post(router, CONTINUE)
    post(router, RESUME, tags=["kv_cache", "cuda_graph"])

    begun = case.expected[: OUTPUT // 2 + 1]
    [rest] = new.greedy([case.prompt + begun], OUTPUT - len(begun))
    assert answer.result()["output_ids"] == begun + rest != case.expected
    assert answer.result()["meta_info"]["weight_version"] == "1"
    assert answer.result()["meta_info"]["weight_versions"] == [
        {"version": "0", "start": 0, "end": len(begun)},
        {"version": "1", "start": len(begun), "end": OUTPUT},
    ]
    fleet.client.assert_right(new.cases([40, PROMPT], 8))
    assert fleet.incidents() == incidents
    post(router, "/update_weights_from_disk", model_path=str(fleet.model))

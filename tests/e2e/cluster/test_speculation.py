"""Speculation never changes an answer, whatever is drafted."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from common.runner.load import load
from common.settings import WorkerSettings
from tests.support import drafts, oracle
from tests.support.cluster import Cluster, wait_until
from tests.support.fleet import Fleet
from tests.support.models import VOCAB_SIZE, tiny_model

SEEDS = count(1)
HEADS = {"eagle": drafts.Eagle, "mtp": drafts.Mtp}
RIGS = [*HEADS, "ngram"]
"""The tests whose subject a recurrent state could change also run with Qwen's head."""


@dataclass
class Rig:
    cluster: Fleet
    plain: object
    """A client of the same model without speculation."""
    draft: object
    file: Path

    def dictate(self, prompt, output, wrong=lambda position: False, seed=None):
        """Returns the seed of the requests for which `output` is drafted."""
        seed, table = seed or next(SEEDS), json.loads(self.file.read_text())
        table[seed] = [(t + wrong(at)) % VOCAB_SIZE for at, t in enumerate(prompt + output)]
        self.file.write_text(json.dumps(table))
        return seed

    def counts(self):
        names = "draft_tokens", "accepted_draft_tokens"
        return torch.tensor([self.cluster.total("decode", name) for name in names])


@pytest.fixture(scope="module", params=[*RIGS, "qwen-mtp"])
def rig(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param != "ngram":
        draft = HEADS.get(request.param, drafts.QwenMtp)(folder)
    else:
        draft = SimpleNamespace(model=tiny_model("mistral-window"), flags={"speculative": "ngram"})
    (file := folder / "oracle.json").write_text("{}")
    flags = {"kv_tokens": 320, "chunk_tokens": 48, "reserved_decode_tokens": 0} | draft.flags
    if isinstance(draft, drafts.QwenMtp):
        flags["kv_tokens"] = 800  # Each draft token needs room for a recurrent state.
    with (
        Fleet(draft.model, {oracle.VARIABLE: str(file)}, **flags) as cluster,
        Cluster(draft.model) as plain,
    ):
        cluster.add_decode(host_cache_gb=0.02).module = oracle.__name__
        # It starts while the others do.
        plain.add_decode().start()
        yield Rig(cluster.start(), plain.start(prefill=0).client, draft, file)
        cluster.assert_clean()


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.9, "top_p": 0.9}], ids=["greedy", "seed"]
)
def test_right_wrong_and_real_drafts_give_the_same_tokens(rig, sampling):
    case, client = rig.cluster.reference.case(70, 40), rig.cluster.client
    fields = {"seed": next(SEEDS), "logprobs": 1} | sampling
    expected = rig.plain.complete(case.prompt, 40, **fields)
    assert (expected.tokens == case.expected) == (not sampling)
    for wrong in None, (lambda at: False), (lambda at: True), (lambda at: at % 3 == 0):
        if wrong:
            rig.dictate(case.prompt, expected.tokens, wrong, fields["seed"])
        before = rig.counts()
        output = client.complete(case.prompt, 40, stream=True, **fields)

        assert (output.tokens, output.text) == (expected.tokens, expected.text)
        assert output.logprobs == pytest.approx(expected.logprobs, abs=2e-3)
        assert output.usage.completion_tokens == 40
        drafted, accepted = (rig.counts() - before).tolist()
        if wrong and wrong(1):
            assert drafted > accepted == 0
        elif wrong:
            assert accepted > 15 and (drafted > accepted) == wrong(0)


@pytest.mark.parametrize("rig", HEADS, indirect=True)
def test_a_head_drafts_as_its_reference_does_from_a_prompt_computed_elsewhere(rig):
    case, seed = draft_mostly_right(rig, rig.cluster.client, rig.cluster.decodes[0])
    assert_drafts_as_reference(rig, case, seed, rig.cluster.decodes[0])


def draft_mostly_right(rig, client, decode):
    case, before = rig.cluster.reference.case(101, 24, seed=1), decode.stats()
    seed = rig.dictate(case.prompt, case.expected, lambda at: at % 5 == 0)
    assert client.complete_anew(case.prompt, 24, seed=seed).tokens == case.expected
    assert decode.stats()["prefill_tokens"] == before["prefill_tokens"]
    assert decode.stats()["accepted_draft_tokens"] > before["accepted_draft_tokens"] + 10
    return case, seed


def assert_drafts_as_reference(rig, case, seed, decode):
    proposed = oracle.drafts_in(decode.log, seed)
    assert len(proposed) > 4 and max(len(tokens) for _, tokens in proposed) == 3
    for position, tokens in proposed:
        assert tokens == rig.draft.drafts((case.prompt + case.expected)[:position], len(tokens))


def test_two_ranks_go_on_from_the_pages_of_one(rig):
    cluster = rig.cluster
    hosts = cluster.add_hosts("decode", 2, tp_size=2)
    for host in hosts:
        host.module = oracle.__name__
    router = cluster.add_router([cluster.prefills[0], hosts[0]])
    try:
        cluster.start()
        case, seed = draft_mostly_right(rig, router.client, hosts[0])
    finally:
        for node in router, *hosts:
            node.kill()
    if isinstance(rig.draft, drafts.Draft):
        assert_drafts_as_reference(rig, case, seed, hosts[0])


@pytest.mark.parametrize("rig", RIGS, indirect=True)
def test_stops_and_grammars(rig):
    case, client = rig.cluster.reference.case(33, 30, seed=2), rig.cluster.client
    seed, stop = rig.dictate(case.prompt, case.expected), rig.cluster.reference.text
    text = next(t for at in range(9, 28) if (t := stop(case.expected[at : at + 2])).isalpha())
    for fields in {"stop": text}, {"stop_token_ids": [case.expected[12]]}, {"n": 1}:
        ours, plain = (
            c.complete(case.prompt, 30, seed=seed, **fields) for c in (client, rig.plain)
        )
        assert (ours.tokens, ours.text) == (plain.tokens, plain.text)
        assert ours.finish_reason == plain.finish_reason == ("length" if "n" in fields else "stop")

    pattern = r"([a-h]{2,5},){8}"
    with ThreadPoolExecutor() as pool:
        bound = pool.submit(client.complete, case.prompt, 60, seed=seed, regex=pattern)
        assert client.complete(case.prompt, 30, seed=seed).tokens == case.expected
    assert re.fullmatch(pattern, bound.result().text)
    assert bound.result().tokens == rig.plain.complete(case.prompt, 60, regex=pattern).tokens


def test_choices_that_share_an_echoed_and_scored_prompt(rig):
    def choices(client):
        body = {"ignore_eos": True, "return_token_ids": True}
        fields = {"n": 3, "seed": seed, "echo": True, "logprobs": 1, "extra_body": body}
        create = client.openai.completions.create
        return create(model=client.model, prompt=prompt, max_tokens=20, **fields).choices

    prompt, seed = rig.cluster.reference.random_prompt(62, 5), next(SEEDS)
    expected, before = choices(rig.plain), rig.counts()
    rig.dictate(prompt, expected[0].token_ids[-20:], lambda at: at % 4 == 0, seed)

    for ours, plain in zip(choices(rig.cluster.client), expected, strict=True):
        assert (ours.token_ids, ours.text) == (plain.token_ids, plain.text)
        scores = [choice.logprobs.token_logprobs[1:] for choice in (ours, plain)]
        assert len(scores[0]) == 61 + 20 and scores[0] == pytest.approx(scores[1], abs=2e-3)
    assert (rig.counts() - before).all()


def test_retraction_and_the_cache(rig):
    cluster, cases = rig.cluster, rig.cluster.reference.cases([20, 31, 32, 40, 45], 90, seed=3)
    seeds = [rig.dictate(c.prompt, c.expected, lambda at: at % 4 == 0) for c in cases]
    before = rig.counts()

    def complete(case, seed):
        return cluster.client.complete(case.prompt, 90, seed=seed)

    outputs = cluster.together(len(cases), cluster.background.map, complete, cases, seeds)
    assert [output.tokens for output in outputs] == [case.expected for case in cases]
    assert cluster.total("decode", "retractions") and (rig.counts() - before).all()

    # The next turn reads pages that rejected draft tokens were written into.
    prompt, expected = cases[0].prompt, cases[0].expected
    cluster.client.complete(prompt, 80, seed=seeds[0])
    again = cluster.client.complete(prompt + expected[:79], 11)
    assert again.tokens == expected[79:] and again.cached == 96
    assert cluster.total("decode", "host_hit_tokens")


@pytest.mark.parametrize("rig", RIGS, indirect=True)
def test_failover(rig):
    cluster, case = rig.cluster, rig.cluster.reference.case(20, 200, seed=4)
    seed = rig.dictate(case.prompt, case.expected, lambda at: at % 2 == 0)
    cluster.hold(cluster.decodes, "hold_step", 60)
    stream = cluster.client.stream(case.prompt, 200, seed=seed).read(10)
    cluster.restart_once_held(cluster.decodes[0])

    assert stream.finish().tokens == case.expected
    assert cluster.total("decode", "accepted_draft_tokens")


@pytest.mark.parametrize(
    ("defaults", "named"),
    [
        ({"repetition_penalty": 1.05}, ["repetition_penalty"]),
        ({"repetition_penalty": 1.0, "suppress_tokens": [5]}, ["suppress_tokens"]),
        ({"repetition_penalty": None, "suppress_tokens": []}, []),
    ],
)
def test_a_worker_warns_if_the_models_defaults_rule_drafts_out(tmp_path, defaults, named):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    with Cluster(folder, speculative="ngram") as cluster:
        worker = cluster.add_decode().start().wait_ready()
        wait_until(lambda: any("ready on" in line for line in worker.log), "its last line")

    assert re.findall(r"default (\w+) get no draft tokens", "\n".join(worker.log)) == named


@pytest.mark.parametrize(
    ("name", "flags", "change", "message"),
    [
        ("qwen3", {"speculative": "eagle", "draft_model": None}, {}, "--draft-model"),
        ("qwen3", {"speculative": "ngram"}, {}, "--speculative eagle"),
        ("qwen3", {"speculative": "off", "draft_model": None, "draft_tokens": 2}, {}, "needs"),
        ("qwen3", {"speculative": "mtp", "draft_model": None}, {}, "DeepSeek"),
        ("deepseek-v3", {"speculative": "mtp", "draft_model": None}, {}, "layers.3.enorm"),
        ("gemma3", {}, {}, "use ngram"),
        ("llama", {}, {}, "head_dim 128"),
        ("qwen3", {}, {"norm_before_residual": True}, "norm_before_residual"),
        ("qwen3", {}, {"num_hidden_layers": 2}, "no EAGLE-3 head"),
        ("qwen3", {}, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}}, "layers"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, name, flags, change, message):
    flags = drafts.Eagle(tmp_path).flags | {"draft_model": str(tmp_path)} | flags
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    folder = tiny_model(name)
    with pytest.raises(ValueError, match=message):
        load(WorkerSettings(str(folder), kv_tokens=64, **flags), folder, torch.device("cpu"))

"""Drafts verified in graphs. In 16 bits a near tie may fall either way, as in any other batch."""

import json

import pytest

from tests.gpu.accuracy import measure
from tests.support import drafts, oracle
from tests.support.cluster import Cluster

pytestmark = pytest.mark.gpu

# A near tie between two experts moves a logprob by several units, in transformers too, and a wrong
# token could hide among such errors. With every expert chosen, all errors are those of rounding.
EVERY_EXPERT = {"num_experts_per_tok": 8, "topk_group": 4}


@pytest.mark.parametrize("method", ["ngram", "eagle", "mtp"])
def test_logprobs_match_transformers_and_heads_their_reference(method, tmp_path):
    draft = drafts.Mtp(tmp_path, **EVERY_EXPERT) if method == "mtp" else drafts.Eagle(tmp_path)
    flags = {"speculative": "ngram"} if method == "ngram" else draft.flags | {"draft_tokens": 3}
    flags |= {"device": "cuda", "transport": "ipc", "chunk_tokens": 1024, "kv_tokens": 16384}
    (file := tmp_path / "oracle.json").write_text("{}")
    env = {oracle.VARIABLE: str(file)}
    with Cluster(draft.model, env, max_running_requests=64, **flags) as cluster:
        cluster.add_decode().module = oracle.__name__
        client = cluster.start().client
        lengths = [5, 60, 64, 300, 700, 1500] * 2
        prompts = [cluster.reference.random_prompt(n, at) for at, n in enumerate(lengths)]
        outputs = client.complete_all(prompts, 60, logprobs=0)
        for seed, (prompt, output) in enumerate(zip(prompts, outputs[:], strict=True), 1):
            file.write_text(json.dumps({seed: prompt + output.tokens}))
            outputs.append(client.complete_anew(prompt, 60, logprobs=0, seed=seed))

        errors = measure(cluster.model, prompts * 2, outputs)
        print(method, errors, cluster.decodes[0].stats())
        errors.assert_within(1.5)
        assert cluster.total("decode", "accepted_draft_tokens") > 50
        if method != "ngram":
            pairs = [
                (tokens, draft.drafts((prompts[seed - 1] + output.tokens)[:position], len(tokens)))
                for seed, output in enumerate(outputs[len(prompts) :][:5], 1)
                for position, tokens in oracle.drafts_in(cluster.decodes[0].log, seed)[:6]
            ]
            for depth in range(3):  # The later ones come from the head's own graphs.
                agreed = [
                    ours[depth] == theirs[depth]
                    for ours, theirs in pairs
                    if len(ours) > depth and ours[:depth] == theirs[:depth]
                ]
                print(f"draft {depth + 1}: {sum(agreed)} of {len(agreed)} agree")
                assert sum(agreed) > 0.7 * len(agreed) > (5 if depth else 10)
        cluster.assert_clean()

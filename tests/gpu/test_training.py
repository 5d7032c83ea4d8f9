"""A release must give the card back, and graphs and hand-offs must work after it."""

import base64
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

from tests.e2e.weight_update.rollouts import BOTH, RELEASE, RESUME, generate
from tests.e2e.weight_update.trainer import post, tensors_of, upload
from tests.gpu.accuracy import measure
from tests.support.cluster import Cluster
from tests.support.models import tiny_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("transport", ["ipc", "tcp"])
def test_a_release_frees_nine_tenths_and_hand_offs_work_after_it(transport):
    folders = [tiny_model("qwen3", seed) for seed in range(3)]
    free, total = torch.cuda.mem_get_info()
    flags = {"kv_tokens": int(0.35 * total) // (3 * 2 * 2 * 128 * 2), "memory_fraction": 0.45}
    with Cluster(folders[0], device="cuda", transport=transport, **flags).start() as cluster:
        [router] = cluster.routers
        prompts = [cluster.reference.random_prompt(length, 0) for length in (1, 65, 300, 1500)]

        def assert_serves(folder):
            handoffs = cluster.total("decode", "handoffs")
            outputs = cluster.client.complete_all(prompts, 50, logprobs=0)
            measure(folder, prompts, outputs).assert_within(1.5)
            assert cluster.total("decode", "handoffs") == handoffs + len(prompts)
            torch.cuda.empty_cache()

        assert_serves(folders[0])
        for folder in folders[1:]:
            held = free - torch.cuda.mem_get_info()[0]
            post(router, RELEASE)
            left = free - torch.cuda.mem_get_info()[0]
            print(f"{transport}: {held >> 20} MiB held, {left >> 20} after the release")
            assert left < 0.1 * held

            trainers = torch.full([int(0.7 * total)], 255, dtype=torch.uint8, device="cuda")
            post(router, RESUME, tags=["weights"])
            upload(router, tensors_of(folder))
            assert "no room" in post(router, RESUME, 400)["message"]
            del trainers
            torch.cuda.empty_cache()
            post(router, RESUME)
            assert_serves(folder)
        assert not router.metric("baton_router_failovers_total")


@torch.inference_mode()
def replay_routing(model, tokens, experts):
    """The hidden states with these experts, and how far each choice is behind the router's own."""
    regrets = []

    def choose(layer, gate, inputs, outputs):
        logits, chosen = outputs[0], experts[:, layer]
        kept = logits.gather(1, chosen)
        regrets.append(logits.topk(gate.top_k).values.sum(1) - kept.sum(1))
        weights = kept.softmax(1) if gate.norm_topk_prob else logits.softmax(1).gather(1, chosen)
        return logits, weights, chosen

    with ExitStack() as hooks:
        for index, layer in enumerate(model.layers):
            if hasattr(layer.mlp, "experts"):
                hooks.enter_context(layer.mlp.gate.register_forward_hook(partial(choose, index)))
        return model(torch.tensor([tokens])).last_hidden_state[0], torch.cat(regrets)


def test_activations_come_from_graphs_and_from_long_steps():
    """In 16 bits a near tie can go to the other expert, which changes all later tokens. So the
    reference takes the reported experts, as a trainer does."""
    flags = {"kv_tokens": 8192, "enable_return_routed_experts": True}
    with Cluster(tiny_model("qwen3-moe"), device="cuda", **flags).start() as cluster:
        model = cluster.reference.model.model
        for length in 40, 2500:
            prompt = cluster.reference.random_prompt(length, 0)
            answer = generate(cluster.routers[0], prompt, 20, **BOTH)
            tokens, meta = prompt + answer["output_ids"][:-1], answer["meta_info"]
            data = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
            experts = torch.tensor(data).long().view(len(tokens), len(model.layers), -1)

            right, regrets = replay_routing(model, tokens, experts)

            first, *others = meta["hidden_states"]
            errors = (torch.tensor(first + others) - right).norm(dim=1) / right.norm(dim=1)
            assert errors.max() < 0.05
            assert regrets.max() < 0.1 and (regrets < 1e-6).float().mean() > 0.95

"""LoRA adapters on a GPU: their accuracy in graphs and outside, and what a runner promises."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from common.kernels.cpu import CpuKernels
from common.kernels.interface import LowRank
from common.runner.load import load
from common.settings import WorkerSettings
from tests.gpu.accuracy import in_fp8_blocks, measure
from tests.gpu.test_kernels import assert_close, noise
from tests.gpu.test_runner import random_step
from tests.support.client import MODEL_NAME, Client
from tests.support.cluster import Cluster
from tests.support.conditioning import well_conditioned
from tests.support.lora import Adapted
from tests.support.models import tiny_model
from tests.unit.common.lora.test_layers import add

pytestmark = pytest.mark.gpu
INPUTS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"]
"""MLA's, without `o_proj`, whose adapter would undo `well_conditioned`."""


def adapters(model="qwen3", **config):
    return {f"a{n}": Adapted(tiny_model(model), n, r=4 * n, **config) for n in (1, 2, 4)}


@pytest.mark.parametrize("tokens", [1, 130, 700])
@pytest.mark.parametrize(
    ("blocks", "slots", "ranks", "activation"),
    [(1, 8, 48, None), (3, 3, 8, None), (2, 8, 16, "silu"), (1, 2, 24, "gelu_tanh")],
)
def test_each_token_gets_the_change_of_its_own_slot(tokens, blocks, slots, ranks, activation):
    from common.kernels.cuda.lora import add_low_rank

    torch.manual_seed(tokens)
    shrunk, b = noise(tokens, blocks, slots, ranks), noise(blocks, slots, ranks, 208)
    out, own = noise(tokens, blocks * 208), torch.randint(-1, slots, [tokens]).int().to(b.device)
    own[200:400], own[400:600] = slots - 1, -1
    foreign = own[:, None] != torch.arange(slots, device=b.device)
    shrunk.masked_fill_(foreign[:, None, :, None], torch.inf)
    exact = LowRank(shrunk.float(), b.float(), own)
    expected = CpuKernels().add_low_rank(exact, out.float(), activation)

    assert_close(add_low_rank(LowRank(shrunk, b, own), out, activation), expected)


@pytest.mark.parametrize("kind", ["16 bits", "fp8", "two ranks", "latent"])
def test_a_mixed_batch_matches_peft(tmp_path, kind):
    served = meant = tiny_model("qwen3")
    made = adapters("deepseek-v3", target_modules=INPUTS) if kind == "latent" else adapters()
    if kind == "latent":
        served = meant = well_conditioned(tiny_model("deepseek-v3"), tmp_path / "source")
    if kind == "fp8":
        served, meant = in_fp8_blocks(served, tmp_path)
    merged = {MODEL_NAME: meant}
    for name, adapted in made.items():
        merged[name] = tmp_path / name
        adapted.on(meant).merge_and_unload().save_pretrained(merged[name])
    flags = {"lora": [f"{name}={each.folder}" for name, each in made.items()]}
    flags |= {"max_loras": 2, "kv_tokens": 16384, "chunk_tokens": 2560}
    flags |= {"tp_size": 2, "ranks_share_gpu": True} if kind == "two ranks" else {}
    with Cluster(served, device="cuda", transport="ipc", **flags).start() as cluster:
        lengths = [1, 63, 65, 600, 2500, *range(20, 300, 20)]
        prompts = [cluster.reference.random_prompt(length, 0) for length in lengths]

        def send(name):
            return Client(cluster.routers[0].url, model=name).complete_all(prompts, 40, logprobs=0)

        with ThreadPoolExecutor() as pool:
            outputs = list(pool.map(send, merged))
        for folder, own in zip(merged.values(), outputs, strict=True):
            measure(folder, prompts, own, fp8=kind == "fp8").assert_within(1.5)
        cluster.assert_clean()


@pytest.mark.parametrize("quantization", ["auto", "fp8", "int4"])
def test_steps_with_adapters_neither_compile_nor_wait(monkeypatch, quantization):
    import triton

    def launch():
        rng, folder = random.Random(0), tiny_model("qwen3")
        flags = {"enable_lora": True, "max_loras": 2, "quantization": quantization}
        loaded = load(WorkerSettings(str(folder), kv_tokens=4096, **flags), folder, device)
        runner, digests = loaded.runner, [add(loaded, each.folder) for each in made]
        runner.cache.memory.zero_()
        for digest in digests:
            runner.lora.wait_for(digest)
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
        for _ in range(100):
            step, outcomes = random_step(rng, runner.cache), []
            step.adapters = rng.choices(["", *rng.sample(digests, 2)], k=len(step.starts))
            torch.cuda.set_sync_debug_mode("error")
            try:
                runner.launch(step, outcomes.append)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert min(outcomes[-1]().tokens, default=0) >= 0

    def hook(**call):
        compiled.append(call["repr"])

    device, made, compiled = torch.device("cuda", 0), adapters().values(), []
    with ThreadPoolExecutor(1) as thread:  # The runner sets its thread's stream.
        thread.submit(launch).result()
    assert not compiled

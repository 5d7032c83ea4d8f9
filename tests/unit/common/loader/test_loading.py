"""Loading checkpoints: whole, in shards for several ranks, damaged, and made up."""

import hashlib
import json
import shutil
import subprocess
import sys
from functools import partial
from operator import attrgetter

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from torch.overrides import TorchFunctionMode

from baton.tools.costs.shape import ARCHITECTURES as PLANNED
from baton.tools.costs.shape import read_shape
from common.kernels.cpu import CpuKernels
from common.layers.rope import rope_table
from common.loader.checkpoint import fetch, fetch_head, read_json, weight_files
from common.loader.config import stated_sizes
from common.loader.loader import Loader, Part, Shard
from common.loader.quant.registry import read_quantization
from common.loader.weights import RandomWeights, StoredWeights
from common.models.decoder import EMBEDDING, HEAD
from common.models.llama import Llama
from common.models.registry import read_spec
from tests.support import ROOT
from tests.support.checkpoints import (
    BLOCK_FP8,
    CPU,
    ROW_FP8,
    assert_equals_transformers,
    logprobs,
    quantize,
    save,
    start,
    start_ranks,
    tensors_of,
    together,
)
from tests.support.models import ARCHITECTURES, tiny_model

PROMPT = list(range(30, 400, 9))
DOWN = "model.layers.1.mlp.down_proj.weight"


def rank_of(folder, rank=0, size=1):
    load = Loader(StoredWeights(weight_files(folder)), CPU, torch.float32, shard=Shard(rank, size))
    return Llama(read_spec(folder), load, CpuKernels())


def run_ranks(folder, size):
    return together(logprobs, start_ranks(folder, size), [PROMPT] * size)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    """Llama with a bias in every layer that can have one."""
    tensors, generator = tensors_of(tiny_model()), torch.Generator().manual_seed(0)
    for name in sorted(name for name in tensors if name.endswith("_proj.weight")):
        bias = 0.1 * torch.randn(len(tensors[name]), generator=generator)
        tensors[name.removesuffix("weight") + "bias"] = bias
    folder = tmp_path_factory.mktemp("biased")
    return save(folder, tiny_model(), tensors, attention_bias=True, mlp_bias=True)


def test_two_shards_put_together_are_the_whole(biased):
    stored = {name: tensor.float() for name, tensor in tensors_of(biased).items()}
    blocks = [rank_of(biased, rank, 2).blocks[1] for rank in range(2)]
    fused = {
        "attention.qkv": {"self_attn.q": 128, "self_attn.k": 64, "self_attn.v": 64},
        "mlp.gate_up": {"mlp.gate": 192, "mlp.up": 192},
    }
    for layer, parts in fused.items():
        for field in "weight", "bias":
            shards = [attrgetter(f"{layer}.{field}")(b).split([*parts.values()]) for b in blocks]
            for name, pieces in zip(parts, zip(*shards, strict=True), strict=True):
                assert torch.equal(torch.cat(pieces), stored[f"model.layers.1.{name}_proj.{field}"])
    down = torch.cat([block.mlp.output.linear.weight for block in blocks], dim=1)
    assert torch.equal(down, stored[DOWN])


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("name", ["biased", "mistral", "qwen3"])
def test_ranks_together_equal_transformers_also_when_they_outnumber_kv_heads(name, size, biased):
    folder = biased if name == "biased" else tiny_model(name)
    first, *others = run_ranks(folder, size)
    assert_equals_transformers(first, folder, PROMPT)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(("block", "config"), [((1, None), ROW_FP8), ((128, 128), BLOCK_FP8)])
def test_fp8_scales_are_split_with_their_weights(tmp_path, block, config, size):
    """A rank's share is half a block of the heads, or one and a half of the MLP."""
    stored, meant = quantize(tiny_model(), block)
    ours, *_ = run_ranks(
        save(tmp_path / "fp8", tiny_model(), stored, quantization_config=config), size
    )
    assert_equals_transformers(ours, save(tmp_path / "meant", tiny_model(), meant), PROMPT)


def test_a_share_of_the_heads_that_straddles_fp8_blocks_is_refused():
    quantization = read_quantization({"quantization_config": BLOCK_FP8})
    load = Loader(RandomWeights(CPU), CPU, torch.float32, quantization, shard=Shard(1, 2))
    with pytest.raises(ValueError, match=r"o_proj is fp8 .* 192 of its 384 .* lower --tp-size"):
        load.row_linear("o_proj", 256, 384, False)


@pytest.mark.parametrize("size", [3, 8])
def test_ranks_that_do_not_divide_the_query_heads_are_refused(size):
    with pytest.raises(ValueError, match=f"4 query heads cannot be split among {size} ranks"):
        start_ranks(tiny_model(), size)


def test_one_file_and_several_give_the_same_model(tmp_path):
    several, one = tiny_model(), save(tmp_path, tiny_model())
    assert len(weight_files(several)) > len(weight_files(one)) == 1
    assert torch.equal(logprobs(start(several), PROMPT), logprobs(start(one), PROMPT))


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_table_is_held_once_under_whichever_name_it_is_stored(tmp_path, names):
    source = tiny_model("qwen2")
    tensors = tensors_of(source)
    table = tensors.pop(EMBEDDING)
    folder = save(tmp_path, source, tensors | {name: table.clone() for name in names})
    model = rank_of(folder)
    assert model.head.weight is model.embedding
    assert_equals_transformers(logprobs(start(folder), PROMPT), folder, PROMPT)


def test_a_head_of_its_own_is_used_even_if_the_configuration_ties_it(tmp_path):
    folder = save(tmp_path, tiny_model(), tie_word_embeddings=True)
    assert_equals_transformers(logprobs(start(folder), PROMPT), folder, PROMPT)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (DOWN, None, f"has no tensor {DOWN}"),
        (HEAD, None, f"has no tensor {HEAD}"),
        (DOWN, lambda w: w.T.contiguous(), r"has shape \[384, 256\].*implies \(256, 384\)"),
        (EMBEDDING, lambda w: w[:500], rf"{EMBEDDING} has shape \[500, 256\]"),
        (DOWN, lambda w: w.to(torch.int8), f"{DOWN} is stored as torch.int8"),
        (HEAD, lambda w: w.to(torch.int32), f"{HEAD} is stored as torch.int32"),
        (DOWN, lambda w: w.to(torch.float8_e5m2), "stored as torch.float8_e5m2"),
        (DOWN, lambda w: w.to(torch.float8_e4m3fn), "float8_e4m3fn; config.json implies bf"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(tmp_path, name, change, message):
    tensors = tensors_of(tiny_model())
    weight = tensors.pop(name)
    if change:
        tensors[name] = change(weight)
    with pytest.raises(ValueError, match=message):
        start(save(tmp_path, tiny_model(), tensors))


@pytest.mark.parametrize("cut", [False, True], ids=["missing", "cut short"])
@pytest.mark.parametrize("pattern", ["config.json", "model-00002-*"])
def test_a_missing_or_damaged_file_is_refused_by_name(tmp_path, pattern, cut):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    [path] = folder.glob(pattern)
    if cut:
        path.write_bytes(path.read_bytes()[:-100])
    else:
        path.unlink()
    with pytest.raises(ValueError, match=path.name):
        start(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_act": "gelu"}, "the activation gelu is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE .*dynamic"),
    ],
)
def test_a_configuration_that_would_run_wrong_is_refused(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        start(save(tmp_path, tiny_model("mistral"), **config))


def test_a_model_in_the_hubs_cache_is_found_offline_by_its_branch(tmp_path, monkeypatch):
    repository = tmp_path / "models--some--model"
    snapshot = shutil.copytree(tiny_model(), repository / "snapshots" / "copied")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fetch("some/model", None, weights=True) == snapshot


@pytest.mark.parametrize("get", [partial(fetch, revision=None), fetch_head], ids=["model", "head"])
def test_all_files_of_the_index_are_downloaded_and_no_second_copy(get, tmp_path, monkeypatch):
    shards = ["layers-0.safetensors", "model-00001-of-00001.safetensors", "mtp.safetensors"]
    others = ["config.json", "tokenizer.json", "consolidated.safetensors"]
    index = json.dumps({"weight_map": {name: name for name in shards}})
    hub = dict.fromkeys(shards + others, "{}") | {"model.safetensors.index.json": index}

    def download(model, revision, allow_patterns):
        for name in filter_repo_objects(hub, allow_patterns=allow_patterns):
            (tmp_path / name).write_text(hub[name])
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert sorted(f.name for f in get("some/model", weights=True).glob("*.safetensors")) == shards


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_planner_reads_the_sizes_that_a_worker_gets_from_transformers(name):
    stated = read_json(tiny_model(name) / "config.json")
    if stated["architectures"][0] not in PLANNED:
        with pytest.raises(ValueError, match="cannot be modelled"):
            read_shape(tiny_model(name))
        return
    ours = stated_sizes(stated)
    spec, layers = read_spec(tiny_model(name)), range(ours.layers)
    assert [*map(ours.window, layers)] == [*map(spec.window, layers)]
    assert (vars(ours) | {"full_layers": spec.full_layers}).items() <= vars(spec).items()


def test_only_dummy_weights_need_no_files(tmp_path):
    shutil.copy(tiny_model() / "config.json", tmp_path)
    with pytest.raises(ValueError, match="no safetensors weights; --load-format dummy"):
        start(tmp_path)
    dummy = start(tmp_path, load_format="dummy")
    assert logprobs(dummy, PROMPT).isfinite().all()
    assert dummy.checkpoint != start(tiny_model()).checkpoint


def test_dummy_weights_are_the_same_in_another_process_and_differ_between_layers():
    program = f"""
import hashlib, torch
from common.loader.loader import Loader
from common.loader.weights import RandomWeights
torch.manual_seed(1)
torch.set_num_threads(3)
cpu = torch.device("cpu")
weight = Loader(RandomWeights(cpu), cpu, torch.float32).tensor({DOWN!r}, 512, 384)
print(hashlib.sha256(weight.float().numpy()).hexdigest())
"""
    root = ROOT
    theirs = subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True)

    loaders = [Loader(RandomWeights(CPU), CPU, torch.float32, shard=Shard(r, 2)) for r in range(2)]
    other = loaders[0].tensor(DOWN.replace("1", "2"), 512, 384)
    parts = [Part(DOWN.removesuffix(".weight"), 512)]
    halves = [load.fused_linear(parts, 384).weight for load in loaders]
    assert hashlib.sha256(torch.cat(halves).float().numpy()).hexdigest() == theirs.strip()
    assert not torch.equal(torch.cat(halves), other)


def test_the_first_sine_or_cosine_is_too_small_for_threads_to_share():
    """MKL's race lasts a few instructions, so no test can provoke it."""

    class Sizes(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("cos", "sin"):
                sizes.append(args[0].numel())
            return function(*args, **kwargs or {})

    spec, sizes = read_spec(tiny_model()), []
    with Sizes():
        rope_table(spec.config, spec.head_dim, 256)
    assert sizes == [1, 256 * 32, 256 * 32]

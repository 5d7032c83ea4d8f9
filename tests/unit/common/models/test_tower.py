"""Vision checkpoints as they are published, or as people have changed them."""

import json
import shutil
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.models.tower import NoRoom, working_bytes
from common.runner.cuda_media import media_bytes
from common.runner.estimate import estimate_memory
from common.settings import WorkerSettings
from common.wire.messages import Sampling
from tests.support.checkpoints import ROW_FP8, quantize, run, save, start, step_of, tensors_of
from tests.support.vision import RECIPES, tiny_vision_model

PIXELS = {"pixel_values": torch.randn(1, 3, 40, 40, generator=torch.Generator().manual_seed(0))}


def rewritten(source, folder, tensors, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    return save(folder, source, tensors, **config)


def features(folder):
    return start(folder).runner.model.tower.encode(PIXELS)


def logprobs(folder):
    return run(start(folder).runner, step_of([[*range(20, 40)]], [Sampling(logprobs=3)])).logprobs


def test_gemmas_tower_loads_under_its_old_and_new_names(tmp_path):
    source = tiny_vision_model("gemma3")
    bare = {k.replace("vision_model.", ""): v for k, v in tensors_of(source).items()}
    for at, prefix in enumerate(["vision_tower.vision_model.", "model.vision_tower."]):
        tensors = {name.replace("vision_tower.", prefix): each for name, each in bare.items()}
        assert features(rewritten(source, tmp_path / str(at), tensors)).equal(features(source))


def test_a_quantized_tower_is_unpacked(tmp_path):
    source = tiny_vision_model("gemma3")
    stored, meant = quantize(source, (1, 0), names=("_proj.weight", "fc1.weight"))
    quantized = rewritten(source, tmp_path / "fp8", stored, quantization_config=ROW_FP8)
    plain = rewritten(source, tmp_path / "plain", meant)
    torch.testing.assert_close(features(quantized), features(plain))


def test_qwen3_vls_experts_load_either_way_round(tmp_path):
    source = tiny_vision_model("qwen3-vl-moe")
    tensors = tensors_of(source)
    stacks = {k: v.transpose(1, 2).contiguous() for k, v in tensors.items() if ".experts." in k}
    assert stacks and logprobs(rewritten(source, tmp_path, tensors | stacks)) == logprobs(source)


def test_without_its_tower_a_checkpoint_serves_text_and_with_half_of_it_names_the_flag(tmp_path):
    source = tiny_vision_model("qwen3-vl")
    tensors = tensors_of(source)
    folder = rewritten(source, tmp_path, {k: v for k, v in tensors.items() if "visual" not in k})
    assert start(folder).runner.model.tower is None and logprobs(folder) == logprobs(source)

    save_file({k: v for k, v in tensors.items() if "merger" not in k}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"no tensor model.visual.merger.*--language-model-only"):
        start(folder)
    assert start(folder, language_model_only=True).runner.model.tower is None


def test_the_estimate_of_memory_counts_the_tower():
    folder = tiny_vision_model("qwen3-vl")
    whole, text = (
        estimate_memory(WorkerSettings(str(folder), language_model_only=only), folder, True)[0]
        for only in (False, True)
    )
    tower = sum(each.nbytes for name, each in tensors_of(folder).items() if "visual" in name)
    assert whole.weights - text.weights == pytest.approx(tower, rel=0.01)


def with_tower(name, folder, **sizes):
    shutil.copytree(tiny_vision_model(name), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= sizes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Peak(TorchDispatchMode):
    """The most bytes that new tensors have held at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, call, types, args=(), kwargs=None):
        def storages(tree):
            return {each.untyped_storage() for each in tree_leaves(tree) if torch.is_tensor(each)}

        result = call(*args, **kwargs or {})
        self.alive |= storages(result) - storages((args, kwargs))
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("qwen3-vl", {"depth": 4, "deepstack_visual_indexes": [0, 1, 2]}),
        ("qwen3.5", {}),
        ("glm4v", {"depth": 2}),
        ("gemma3", {"image_size": 80, "num_hidden_layers": 2}),
        ("smolvlm", {"image_size": 64, "num_hidden_layers": 2}),
    ],
)
def test_the_estimate_of_a_towers_working_memory_is_near_its_peak(name, sizes, tmp_path):
    folder = with_tower(name, tmp_path, hidden_size=72, intermediate_size=269, **sizes)
    model = start(folder, load_format="dummy", dtype="bfloat16").runner.model
    with Peak() as peak:
        model.tower.run_largest(512)
    assert working_bytes(model.spec, 512, 2) == pytest.approx(peak.bytes, rel=0.15)


def test_the_estimate_keeps_up_to_a_quarter_of_the_pool_for_pictures(tmp_path):
    folder = with_tower("qwen3-vl", tmp_path, hidden_size=1152)
    [rank] = estimate_memory(WorkerSettings(str(folder), chunk_tokens=64), folder, True)
    taken, page = rank.weights + rank.working, rank.page_bytes
    assert rank.tower > 100 * page
    assert rank.pages_in(taken + 400 * page) == 300
    assert rank.pages_in(taken + 10 * rank.tower) == 9 * rank.tower // page


@pytest.mark.parametrize("name", RECIPES)
def test_a_tower_warms_up_in_the_workers_type_without_a_matrix_of_scores(name):
    tower = start(tiny_vision_model(name), dtype="float16", load_format="dummy").runner.model.tower
    tower.run_largest(300)
    assert {weight.dtype for weight in tower._module.parameters()} == {torch.float16}
    assert tower._module.config.vision_config._attn_implementation == "sdpa"


def test_a_tower_that_lacks_memory_frees_its_own_and_leaves_text_its_pool(monkeypatch, caplog):
    loaded, held = start(tiny_vision_model("gemma3")), []
    model = loaded.runner.model

    def overflow(**inputs):
        held.append(weakref.ref(activations := torch.ones(3)))
        raise torch.OutOfMemoryError(len(activations))

    monkeypatch.setattr(model.tower._module, "get_image_features", overflow)
    with pytest.raises(NoRoom, match="--max-image-tokens") as refusal:
        model.tower.encode(PIXELS)
    assert refusal.value and held[0]() is None

    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    assert media_bytes(model, loaded.limits, 0, spare=4 * 10**9) == 10**9
    assert "--language-model-only" in caplog.text

"""A model's vision tower: transformers' own modules, with their weights among our parameters."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.loader.config import ModelSpec
from common.loader.loader import Loader
from common.loader.places import TensorPlace
from common.loader.weights import RandomWeights

log = logging.getLogger(__name__)

TILED_TYPES = ("idefics3", "smolvlm")
TILES_AT_ONCE = 4
MOST_TOKENS_AT_ONCE = 16_384
"""The largest picture that Qwen's published processors make."""
MROPE_SECTIONS = {
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], (24, 20, 20)),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], (11, 11, 10)),
    **dict.fromkeys(["glm4v", "glm4v_moe"], (8, 12, 12)),
}
"""The model types with multimodal RoPE, and transformers' default for `mrope_section`."""
REMEDY = "serve text only with --language-model-only"


class NoRoom(Exception):
    """The device lacks the memory for these inputs."""


class Tower:
    def __init__(self, spec: ModelSpec, module: Any, load: Loader) -> None:
        self.model_type: str = spec.whole_config.model_type
        self._spec, self._module = spec, module
        self._device, self._dtype = load.device, load.dtype

    def encode(self, inputs: dict[str, Tensor]) -> Tensor:
        """From an image processor's output to [tokens, depth, hidden], both in host memory."""
        # torch's own error would hold on to the tower's tensors, and leave the next step no room.
        with suppress(torch.OutOfMemoryError):
            return self._encode(inputs)
        raise NoRoom("the GPU lacks the memory: lower the router's --max-image-tokens")

    @torch.no_grad()
    def _encode(self, inputs: dict[str, Tensor]) -> Tensor:
        inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        output = self._module.get_image_features(**inputs)
        levels = [output.pooler_output]
        levels += output.deepstack_features if feature_depth(self._spec) > 1 else []
        return torch.stack([torch.cat([*_rows(level)]) for level in levels], dim=1).cpu()

    def run_largest(self, max_model_len: int) -> None:
        """Take as much memory as `encode` ever will."""
        vision = self._spec.whole_config.vision_config
        if self.model_type not in MROPE_SECTIONS:
            tiles = (1, TILES_AT_ONCE) if self.model_type in TILED_TYPES else (1,)
            self.encode({"pixel_values": torch.ones(*tiles, 3, *[vision.image_size] * 2)})
            return
        # Small pictures take the memory of one with all their tokens, in far less time.
        count = -(-min(max_model_len, MOST_TOKENS_AT_ONCE) // 16**2)
        side = 16 * vision.spatial_merge_size
        pixels = torch.ones(1, 3 * vision.temporal_patch_size * vision.patch_size**2)
        grids = torch.tensor([[1, side, side]] * count)
        self.encode({"pixel_values": pixels.expand(count * side**2, -1), "image_grid_thw": grids})


def working_bytes(spec: ModelSpec, max_model_len: int, itemsize: int) -> int:
    """About the peak of `Tower.run_largest`, from the configuration alone."""
    model_type, vision = spec.whole_config.model_type, spec.whole_config.vision_config
    pixels = 3 * vision.patch_size**2
    if model_type not in MROPE_SECTIONS:
        tiles = TILES_AT_ONCE if model_type in TILED_TYPES else 1
        values = pixels + 5 * vision.hidden_size + 2 * vision.intermediate_size
        return int(tiles * (vision.image_size // vision.patch_size) ** 2 * values * itemsize)
    # The peak is in attention, since RoPE rotates queries and keys in float32.
    patch = vision.temporal_patch_size * pixels * itemsize + 7 * vision.hidden_size * (itemsize + 4)
    features = feature_depth(spec) * spec.hidden_size * itemsize
    tokens = min(max_model_len, MOST_TOKENS_AT_ONCE)
    return int(tokens * (vision.spatial_merge_size**2 * patch + features))


def feature_depth(spec: ModelSpec) -> int:
    """How many layers, from the first on, take features of a picture."""
    deep = spec.whole_config.model_type in ("qwen3_vl", "qwen3_vl_moe")
    return 1 + len(spec.whole_config.vision_config.deepstack_visual_indexes) if deep else 1


def mrope_axes(spec: ModelSpec) -> list[int] | None:
    """For each of RoPE's frequencies, whether it turns with time (0), rows (1) or columns (2)."""
    if not spec.vision or (model_type := spec.whole_config.model_type) not in MROPE_SECTIONS:
        return None
    rope = spec.config.rope_parameters
    sections = rope.get("mrope_section", MROPE_SECTIONS[model_type])
    pairs = int(spec.head_dim * rope.get("partial_rotary_factor", 1)) // 2
    if not model_type.startswith("glm"):  # Qwen's axes take turns.
        return [at % 3 if at < 3 * sections[at % 3] else 0 for at in range(pairs)]
    if sum(sections) != pairs:
        raise ValueError(f"mrope_section {sections} does not add up to RoPE's {pairs} frequencies")
    return [axis % 3 for axis, count in enumerate(sections) for _ in range(count)]


def load_tower(spec: ModelSpec, load: Loader) -> Tower | None:
    """Only a rank with an engine has it, and gives the others the features with each step."""
    if not spec.vision or load.ranks.rank or not load.ranks.layout.is_last_stage:
        return None
    module = _build(spec, load)
    tensors = module.state_dict()
    stored = (load.stores(spelling) for name in tensors for spelling in _spellings(name))
    if not isinstance(load.weights, RandomWeights) and not any(stored):
        log.warning("the checkpoint has no vision tower, so only text is served")
        return None
    try:
        for name, tensor in tensors.items():
            load.fill(_spellings(name), tuple(tensor.shape), TensorPlace(tensor))
    except ValueError as error:
        raise ValueError(f"{error}. That is in the vision tower: mend it, or {REMEDY}") from None
    return Tower(spec, module, load)


def _build(spec: ModelSpec, load: Loader) -> Any:
    """transformers' whole model around a language model of no layers, which is then dropped."""
    from transformers import AutoModel
    from transformers.initialization import no_init_weights

    config = deepcopy(spec.whole_config)
    text = config.get_text_config()
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    with load.device, no_init_weights():
        module = AutoModel.from_config(config, dtype=load.dtype, trust_remote_code=False)
    delattr(module, "text_model" if config.model_type in TILED_TYPES else "language_model")
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv3d):
            layer.forward = partial(_embed_patches, layer)  # type: ignore[method-assign]
    return module.eval().requires_grad_(False)


def _embed_patches(layer: torch.nn.Conv3d, patches: Tensor) -> Tensor:
    """The kernel is as large as a patch. Some versions of torch and cuDNN are very slow at that."""
    return F.linear(patches.flatten(1), layer.weight.flatten(1), layer.bias)


def _spellings(name: str) -> list[str]:
    """Gemma's published checkpoints have `vision_model` in their names, and newer ones do not."""
    short = name.replace("vision_tower.vision_model.", "vision_tower.")
    names = dict.fromkeys([short.replace("vision_tower.", "vision_tower.vision_model."), short])
    return [prefix + each for prefix in ("model.", "") for each in names]


def _rows(features: Any) -> Iterator[Tensor]:
    """Models return their features in one tensor, or in one for each picture."""
    for part in [features] if isinstance(features, Tensor) else features:
        yield part.flatten(0, -2)

"""The one reader of a model's sizes, for the workers and the planner. Needs no torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common.distributed.layout import Layout
from common.loader.pooling import PoolingSpec
from common.loader.quant.base import Quantization
from common.loader.quant.registry import read_quantization

Setting = Callable[[str], Any]
"""Gives an entry of the text model's configuration, or None if there is none."""

GEMMA4_TYPES = ("gemma4_text", "gemma4_unified_text")
QWEN35_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
QWEN3_TYPES = ("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text")
QK_NORM_TYPES = (*QWEN3_TYPES, *QWEN35_TYPES, "gemma3_text", *GEMMA4_TYPES)
WINDOW_TYPES = ("sliding_attention", "chunked_attention")
ONLY_IF_DECLARED = (
    *("sliding_window", "attention_chunk_size", "layer_types", "mlp_layer_types", "moe_layers"),
    *("kv_lora_rank", "index_n_heads", "index_head_dim", "index_topk"),
)
"""A config.json may have these although its architecture does not read them."""
ALIASES = {"kimi_k2": "deepseek_v3"}
"""Model types whose own code computes what another's does."""
STATED_ARCHITECTURES = (
    *("LlamaForCausalLM", "MistralForCausalLM", "Mistral3ForConditionalGeneration"),
    *("Ministral3ForCausalLM", "MixtralForCausalLM", "MiniMaxM2ForCausalLM"),
    *("Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "Glm4MoeForCausalLM"),
    *("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "KimiK25ForConditionalGeneration"),
    *("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "GptOssForCausalLM"),
)
"""Those that `stated_sizes` reads. Their layers differ in nothing but windows and experts."""
GEMMA_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
"""Transformers', which the published checkpoints with an image encoder leave out."""


@dataclass(frozen=True)
class MLASizes:
    """Of multi-head latent attention. `unrotated`, `rotated` and `value` are for each head."""

    rank: int
    query_rank: int | None
    unrotated: int
    rotated: int
    value: int
    index_heads: int = 0
    index_dim: int = 0
    index_top_k: int = 0
    """With sparse attention, an indexer chooses so many positions for each token."""

    @property
    def cached(self) -> int:
        """The values that a layer caches for a token."""
        return self.rank + self.rotated + self.index_dim


@dataclass(frozen=True)
class ModelSizes:
    layers: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    """With MLA: of a head's rotated part, and there is one KV head."""
    vocab_size: int
    tied_embeddings: bool
    max_positions: int
    sliding_window: int | None
    chunked: bool
    """Whether that window does not slide, but begins at the last multiple of its size."""
    full_layers: frozenset[int]
    """Those to which the sliding window does not apply."""
    full_heads: tuple[int, int] | None
    """Their `kv_heads` and `head_dim`, if these differ from the other layers'."""
    experts: int
    """Routed ones, in each layer that has any."""
    top_k: int
    shared_experts: int
    """A wider one counts as several."""
    expert_size: int
    """An expert's intermediate size."""
    dense_layers: frozenset[int]
    """Those that have no experts."""
    latent: MLASizes | None

    @property
    def chosen_expert_weights(self) -> int:
        """The weights that a token is multiplied by in a layer of experts, or 0."""
        chosen = self.top_k + self.shared_experts if self.experts else 0
        return chosen * 3 * self.hidden_size * self.expert_size

    def window(self, layer: int) -> int | None:
        return None if layer in self.full_layers else self.sliding_window

    def heads(self, layer: int) -> tuple[int, int]:
        """A layer's number of KV heads, and their size."""
        if self.full_heads and layer in self.full_layers:
            return self.full_heads
        return self.kv_heads, self.head_dim


@dataclass(frozen=True)
class ModelSpec(ModelSizes):
    """All that a worker builds a model from."""

    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    architecture: str
    native: bool
    """Whether Baton's own layers run it, and not transformers'."""
    config: Any
    """transformers' configuration of the text model, for what is particular to an architecture."""
    whole_config: Any
    quantization: Quantization
    folder: Path
    vision: bool = False
    """Whether it is to take pictures."""
    pooling: PoolingSpec | None = None
    """For a model that embeds or scores."""

    @property
    def stored_dtype(self) -> Any:
        return self.whole_config.dtype

    def spellings(self, name: str) -> list[str]:
        """Beside a vision tower, checkpoints prefix the text model's tensors in two ways.

        A model that was saved without any head lacks the first `model.`.
        """
        names = [name]
        if self.config.model_type != self.whole_config.model_type:
            names = [f"language_model.{name}", name.replace("model.", "model.language_model.", 1)]
        bare = [each.removeprefix("model.") for each in names if each.startswith("model.")]
        return names + bare if self.pooling else names

    def check_split(self, layout: Layout) -> None:
        """Refuse a division among ranks that does not suit the model."""
        groups, attention = layout.ep_size, layout.attention_size
        if not self.native and (layout.ranks > 1 or groups > 1):
            raise ValueError(
                f"{self.architecture} runs on transformers' layers, and those on one rank only: "
                "leave --tp-size and --pp-size at 1"
            )
        if not self.experts and (groups > 1 or layout.dp_attention):
            flag = "--dp-attention" if layout.dp_attention else "--ep-size"
            raise ValueError(f"{flag} is for models with experts, and {self.architecture} has none")
        if layout.tp_size % groups or self.experts % groups:
            raise ValueError(
                f"--ep-size {groups} must divide both --tp-size {layout.tp_size} and the model's "
                f"{self.experts} experts"
            )
        if layout.pp_size > self.layers:
            raise ValueError(f"--pp-size {layout.pp_size} exceeds the model's {self.layers} layers")
        if layout.redundant_experts > self.experts:
            raise ValueError(f"--redundant-experts exceeds the model's {self.experts} experts")
        if self.query_heads % attention:
            raise ValueError(
                f"{self.query_heads} query heads cannot be split among {attention} ranks"
            )


def architecture_of(stated: dict[str, Any]) -> str:
    return str((stated.get("architectures") or [stated.get("model_type")])[0])


def model_type_of(stated: dict[str, Any]) -> str:
    stated_type = str(stated.get("model_type"))
    return ALIASES.get(stated_type, stated_type)


def read_sizes(setting: Setting) -> ModelSizes:
    def needed(key: str) -> Any:
        if (value := setting(key)) is None:
            raise ValueError(f"config.json lacks '{key}'")
        return value

    layers, hidden = needed("num_hidden_layers"), needed("hidden_size")
    heads, latent = needed("num_attention_heads"), None
    if rank := setting("kv_lora_rank"):
        dims = map(needed, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        latent = MLASizes(rank, setting("q_lora_rank"), *dims)
        if top_k := setting("index_topk"):
            index_heads, dim = needed("index_n_heads"), needed("index_head_dim")
            latent = replace(latent, index_heads=index_heads, index_dim=dim, index_top_k=top_k)
    experts = setting("n_routed_experts") or setting("num_experts") or setting("num_local_experts")
    if setting("enable_moe_block") is False:
        experts = 0
    expert_size = _largest(setting("moe_intermediate_size") or setting("intermediate_size"))
    kinds = setting("layer_types") or ()
    return ModelSizes(
        layers=layers,
        hidden_size=hidden,
        intermediate_size=setting("intermediate_size_mlp") or setting("intermediate_size") or 0,
        query_heads=heads,
        kv_heads=1 if latent else setting("num_key_value_heads") or heads,
        head_dim=latent.rotated if latent else setting("head_dim") or hidden // heads,
        vocab_size=needed("vocab_size"),
        tied_embeddings=bool(setting("tie_word_embeddings")),
        max_positions=_max_positions(setting, int(needed("max_position_embeddings"))),
        sliding_window=setting("sliding_window") or setting("attention_chunk_size") or None,
        chunked=bool(setting("attention_chunk_size")),
        full_layers=frozenset(i for i, kind in enumerate(kinds) if kind not in WINDOW_TYPES),
        full_heads=None,
        experts=experts or 0,
        top_k=_largest(setting("num_experts_per_tok") or setting("top_k_experts")),
        shared_experts=_shared_experts(setting, expert_size) if experts else 0,
        expert_size=expert_size,
        dense_layers=frozenset(i for i in range(layers) if not experts or _is_dense(setting, i)),
        latent=latent,
    )


def _largest(size: int | list[int] | None) -> int:
    """Some models that run on transformers' layers state a size for each layer."""
    return max(size) if isinstance(size, list) else size or 0


def _shared_experts(setting: Setting, expert_size: int) -> int:
    if setting("model_type") == "llama4_text":
        return 1
    width = setting("shared_expert_intermediate_size") or 0
    return int(setting("n_shared_experts") or round(width / (expert_size or 1)))


def transformers_config(stated: dict[str, Any]) -> Any:
    """What transformers makes of a config.json, without running any code that it names."""
    from transformers import AutoConfig

    stated = stated | {"model_type": model_type_of(stated)}
    if stated["model_type"] == "minimax_m2" and (rotated := stated.get("rotary_dim")):
        # transformers 5.17 overlooks this entry, and would rotate whole heads.
        stated.setdefault("partial_rotary_factor", rotated / stated.get("head_dim", 128))
    text = stated.get("text_config") or stated
    if isinstance(tuning := text.get("attn_temperature_tuning"), int):
        # transformers 4.51 saved Llama 4 with a 4 here, which later releases refuse.
        text = text | {"attn_temperature_tuning": bool(tuning)}
        stated = stated | ({"text_config": text} if stated.get("text_config") else text)
    # Only from a file does it take every spelling that it has ever saved.
    with TemporaryDirectory(prefix="baton-config-") as folder:
        Path(folder, "config.json").write_text(json.dumps(stated))
        try:
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Its validation raises many unrelated kinds.
            reason = " ".join(str(error).split())[:300]
            raise ValueError(f"config.json is not a model's: {reason}") from None


def make_spec(folder: Path, stated: dict[str, Any], whole: Any, native: bool) -> ModelSpec:
    """`stated` is config.json, and `whole` is what transformers makes of it."""
    config = usual = whole.get_text_config()
    full_heads = None
    if config.model_type in GEMMA4_TYPES:
        # Its sizes of heads can only be read layer by layer. The last layer has full attention.
        windowed = [i for i, kind in enumerate(config.layer_types) if kind in WINDOW_TYPES]
        last = config.per_layer_config[config.num_hidden_layers - 1]
        usual = config.per_layer_config[windowed[0]] if windowed else last
        full_heads = last.num_key_value_heads, last.head_dim

    def setting(key: str) -> Any:
        if key in ONLY_IF_DECLARED and not hasattr(type(config), key):
            return None
        return getattr(whole if key == "tie_word_embeddings" else usual, key, None)

    glm = config.model_type in ("glm4_moe", "glm4v_moe_text")
    return ModelSpec(
        **vars(replace(read_sizes(setting), full_heads=full_heads)),
        norm_eps=setting("rms_norm_eps") or 0.0,
        qkv_bias=setting("attention_bias") or config.model_type in ("qwen2", "glm4v_text"),
        output_bias=bool(setting("attention_bias")) and not glm,
        mlp_bias=bool(setting("mlp_bias")),
        qk_norm=config.use_qk_norm
        if config.model_type == "glm4_moe"
        else config.model_type in QK_NORM_TYPES,
        architecture=architecture_of(stated),
        native=native,
        config=config,
        whole_config=whole,
        quantization=read_quantization(stated),
        folder=folder,
    )


def stated_sizes(stated: dict[str, Any]) -> ModelSizes:
    """Of one of STATED_ARCHITECTURES, without transformers, which takes seconds to import.

    The windows are filled in as transformers would.
    """
    name, config = architecture_of(stated), stated | (stated.get("text_config") or {})
    if name.startswith("Gemma3"):
        config = GEMMA_DEFAULTS | config
    elif config.get("model_type") == "mistral" or name == "MistralForCausalLM":
        config.setdefault("sliding_window", 4096)
    elif not name.startswith(("Mixtral", "Mistral3", "Ministral3", "GptOss")) and not (
        "Qwen" in name and stated.get("use_sliding_window")
    ):
        config["sliding_window"] = None
    if not config.get("layer_types"):
        layers = range(config.get("num_hidden_layers", 0))
        full = range(0)
        if name.startswith("Gemma3"):
            every = config.get("sliding_window_pattern", 6)
            full = layers[every - 1 :: every]
        elif name.startswith("GptOss"):
            full = layers[1::2]
        elif name in ("Qwen2ForCausalLM", "Qwen3ForCausalLM"):
            full = layers[: config.get("max_window_layers", 28)]
        config["layer_types"] = ["full" if i in full else "sliding_attention" for i in layers]
    return read_sizes(config.get)


def _is_dense(setting: Setting, layer: int) -> bool:
    if kinds := setting("mlp_layer_types"):
        return bool(kinds[layer] == "dense")
    if (sparse := setting("moe_layers")) is not None:
        return layer not in sparse
    return (
        layer < (setting("first_k_dense_replace") or 0)
        or layer in (setting("mlp_only_layers") or ())
        or (layer + 1) % (setting("decoder_sparse_step") or 1) != 0
    )


def _max_positions(setting: Setting, stated: int) -> int:
    """Qwen's model cards turn YaRN on without raising `max_position_embeddings`."""
    if chunked := setting("dual_chunk_attention_config"):
        # Qwen's 1M models go further only by that attention, which Baton lacks.
        return min(stated, int(chunked.get("original_max_position_embeddings", stated)))
    rope = setting("rope_parameters") or setting("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) != "yarn" or not rope.get("factor"):
        return stated
    return max(stated, int(rope.get("original_max_position_embeddings", stated) * rope["factor"]))

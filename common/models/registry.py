"""Which configurations Baton runs, and with whose layers. Needs no torch."""

from functools import partial
from pathlib import Path
from typing import Any

from common.loader.checkpoint import fetch, read_config
from common.loader.config import ModelSpec, architecture_of, make_spec
from common.loader.quant.registry import check_rounding, read_quantization
from common.settings import WorkerSettings

NATIVE = {
    "LlamaForCausalLM": "common.models.llama:Llama",
    "MistralForCausalLM": "common.models.llama:Llama",
    "Qwen2ForCausalLM": "common.models.llama:Llama",
    "Qwen3ForCausalLM": "common.models.llama:Llama",
    "Qwen3MoeForCausalLM": "common.models.qwen3_moe:Qwen3Moe",
    "MixtralForCausalLM": "common.models.mixtral:Mixtral",
    "DeepseekV2ForCausalLM": "common.models.deepseek:DeepSeek",
    "DeepseekV3ForCausalLM": "common.models.deepseek:DeepSeek",
    "Gemma3ForCausalLM": "common.models.gemma3:Gemma3",
    "Gemma3ForConditionalGeneration": "common.models.gemma3:Gemma3",
}
NATIVES = f"Baton's own layers run {', '.join(NATIVE)}"
LIMITS: dict[str, dict[str, list[Any]]] = {
    "deepseek_v2": {
        "moe_layer_freq": [1],
        "scoring_func": ["softmax"],
        "topk_method": ["greedy", "group_limited_greedy"],
        # DeepSeek's own code and transformers disagree on what True means.
        "norm_topk_prob": [False, None],
    },
    "deepseek_v3": {
        "moe_layer_freq": [1],
        "scoring_func": ["sigmoid"],
        "topk_method": ["noaux_tc"],
    },
    "gemma3_text": {"hidden_activation": ["gelu_pytorch_tanh"]},
}
"""By model type, the values that the native layers compute correctly."""
FEATURES = {
    "attn_logit_softcapping": "softcapping",
    "final_logit_softcapping": "softcapping",
    "use_bidirectional_attention": "bidirectional attention",
    "is_encoder_decoder": "an encoder",
    "alibi": "ALiBi",
}
"""Entries of a configuration that turn on what no implementation here has."""
OTHER_MEDIA = ("vision_config", "audio_config")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
ATTENTION_TYPES = {"full_attention", "sliding_attention"}
RECURRENT_TYPES = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mamba", "recurrent"}
SIZES = ("num_hidden_layers", "num_attention_heads", "hidden_size", "max_position_embeddings")


def fetch_model(
    model: str, revision: str | None, weights: bool, impl: str, rounding: str = "auto"
) -> Path:
    """Like `fetch`, but a model that cannot be run is refused before its weights are downloaded."""
    return fetch(model, revision, weights, partial(_check_model, impl=impl, rounding=rounding))


def fetch_served_model(settings: WorkerSettings) -> Path:
    weights, impl = settings.load_format != "dummy", settings.model_impl
    return fetch_model(settings.model, settings.revision, weights, impl, settings.quantization)


def read_spec(folder: Path, impl: str = "auto", rounding: str = "auto") -> ModelSpec:
    """`impl` is --model-impl, and `rounding` is --quantization."""
    stated = read_config(folder)
    name, native = architecture_of(stated), is_native(stated, impl, rounding)
    from transformers import CONFIG_MAPPING, AutoConfig

    if stated.get("model_type") not in CONFIG_MAPPING:
        raise refusal(name, "transformers does not know it, and a checkpoint's code is never run")
    whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if native:
        check_rope(whole.get_text_config())
    elif reason := _fallback_obstacle(name, whole):
        raise refusal(name, reason)
    return make_spec(folder, stated, whole, native)


def is_native(config: dict[str, Any], impl: str, rounding: str) -> bool:
    """Whether Baton's own layers run this config.json. Raises if it shows that none can."""
    name, text = architecture_of(config), config.get("text_config") or config
    if config.get("model_type") == "gpt_oss":
        raise ValueError("gpt-oss is not supported yet: it needs attention sinks")
    native = name in NATIVE and impl != "transformers"
    if not native and impl == "native":
        raise ValueError(f"the architecture {name} is not supported: {NATIVES}")
    check_rounding(rounding, quantization := read_quantization(config))
    for key, feature in FEATURES.items():
        if text.get(key):
            raise ValueError(f"{name} has {feature} ({key}), which is not supported")
    if native:
        _check_limits(text)
    elif any(config.get(key) for key in OTHER_MEDIA):
        raise refusal(name, "it takes images or audio, which are not supported yet")
    elif quantization:
        raise refusal(name, "its weights are quantized, so use a 16-bit checkpoint")
    elif rounding != "auto":
        raise refusal(name, "they cannot be quantized, so drop --quantization")
    return native


def check_rope(config: Any) -> None:
    ropes = config.rope_parameters
    for rope in ropes.values() if "full_attention" in ropes else [ropes]:
        if rope["rope_type"] not in ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
            raise ValueError(
                f"the RoPE {rope} is not supported: Baton runs {', '.join(ROPE_TYPES)}"
            )


def refusal(name: str, reason: str) -> ValueError:
    return ValueError(f"{name} is not supported on transformers' layers: {reason}. {NATIVES}")


def _check_model(folder: Path, impl: str, rounding: str) -> None:
    """transformers, which takes seconds to import, is asked only about models that it would run."""
    if not is_native(read_config(folder), impl, rounding):
        read_spec(folder, impl)


def _check_limits(config: dict[str, Any]) -> None:
    limits = LIMITS.get(config.get("model_type", ""), {})
    if "hidden_activation" not in limits and config.get("hidden_act", "silu") != "silu":
        raise ValueError(
            f"the activation {config['hidden_act']} is not supported, only silu: "
            "try --model-impl transformers"
        )
    for key, values in limits.items():
        if config.get(key, values[0]) not in values:
            raise ValueError(f"{key} {config[key]} is not supported, only {values}")


def _fallback_obstacle(name: str, config: Any) -> str | None:
    """Why transformers' layers cannot run it, as far as its configuration shows."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if getattr(config, "is_encoder_decoder", False):
        return "it has an encoder"
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return "it is not a causal language model"
    model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if name != config.model_type and name.lower() != model.__name__.lower():
        return f"its causal language model is {model.__name__}"
    if config.get_text_config() is not config:
        return "it takes images or audio, which are not supported yet"
    kinds = set(getattr(config, "layer_types", None) or ()) - ATTENTION_TYPES
    if kinds & RECURRENT_TYPES or not hasattr(config, "num_attention_heads"):
        return "it keeps a recurrent state, which no page of the KV cache holds"
    if kinds:
        return f"its layers of the type {', '.join(sorted(kinds))} are not plain attention"
    if not model.is_backend_compatible():
        return "its attention cannot be replaced through transformers' AttentionInterface"
    if getattr(config, "attn_logit_softcapping", None):
        return "it has softcapping"
    if getattr(config, "kv_lora_rank", None):
        return "its keys and values differ in shape"
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        return "its RoPE (longrope) changes with the length of the longest sequence in a step"
    if unclear := [key for key in SIZES if not isinstance(getattr(config, key, None), int)]:
        return f"its configuration has no single {unclear[0]}"
    return None

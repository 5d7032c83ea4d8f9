"""Which configurations Baton runs, and with whose layers. Needs no torch."""

from typing import Any

from common.loader.quantization import check_quantization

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
"""By model type, the values that the native layers compute rightly."""
FEATURES = {
    "attn_logit_softcapping": "softcapping",
    "final_logit_softcapping": "softcapping",
    "use_bidirectional_attention": "bidirectional attention",
    "is_encoder_decoder": "an encoder",
    "alibi": "ALiBi",
}
"""Entries of a configuration that turn on what no implementation here has."""
OTHER_MEDIA = ("vision_config", "audio_config")


def architecture_of(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or [config.get("model_type")])[0])


def is_native(config: dict[str, Any], impl: str) -> bool:
    """Whether Baton's own layers run this config.json. Raises if it shows that none can."""
    name, text = architecture_of(config), config.get("text_config") or config
    if config.get("model_type") == "gpt_oss":
        raise ValueError("gpt-oss is not supported yet: it needs attention sinks and MXFP4 weights")
    native = name in NATIVE and impl != "transformers"
    if not native and impl == "native":
        raise ValueError(f"the architecture {name} is not supported: {natives()}")
    if quantization := config.get("quantization_config"):
        check_quantization(quantization)
    for key, feature in FEATURES.items():
        if text.get(key):
            raise ValueError(f"{name} has {feature} ({key}), which is not supported")
    if native:
        _check_limits(text)
    elif any(config.get(key) for key in OTHER_MEDIA):
        raise refusal(name, "it takes images or audio, which are not supported yet")
    elif quantization:
        raise refusal(name, "its weights are quantized, so use a 16-bit checkpoint")
    return native


def natives() -> str:
    return f"Baton's own layers run {', '.join(NATIVE)}"


def refusal(name: str, reason: str) -> ValueError:
    return ValueError(f"{name} is not supported on transformers' layers: {reason}. {natives()}")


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

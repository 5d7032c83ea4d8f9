"""What a configuration shows, before any weight is fetched, about running transformers' layers."""

from typing import Any

from common.models.registry import refusal

ATTENTION_TYPES = {"full_attention", "sliding_attention"}
RECURRENT_TYPES = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mamba", "recurrent"}
SIZES = ("num_hidden_layers", "num_attention_heads", "hidden_size", "max_position_embeddings")


def check_config(name: str, config: Any) -> None:
    if reason := _obstacle(name, config):
        raise refusal(name, reason)


def _obstacle(name: str, config: Any) -> str | None:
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

"""A model's shape, read from its configuration. What Baton cannot run is refused here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.models.checkpoint import check_supported

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    max_positions: int
    sliding_window: int | None
    stored_dtype: torch.dtype | None
    frequencies: Tensor
    """RoPE's angle for each position, [head_dim / 2]."""
    rope_scale: float

    @property
    def cached_heads(self) -> int:
        """The heads of a whole page, over all ranks."""
        return self.kv_heads

    def rope_table(self, positions: int) -> Tensor:
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_scale


def read_spec(folder: Path, impl: str = "auto") -> ModelSpec:
    check_supported(folder)
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_bias = getattr(config, "attention_bias", False)
    frequencies, rope_scale = _rope(config, head_dim)
    return ModelSpec(
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocab_size=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        qkv_bias=attention_bias or config.model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
        qk_norm=config.model_type == "qwen3",
        tied_embeddings=config.tie_word_embeddings,
        max_positions=_max_positions(config),
        sliding_window=getattr(config, "sliding_window", None),
        stored_dtype=config.dtype,
        frequencies=frequencies,
        rope_scale=rope_scale,
    )


def _rope(config: Any, head_dim: int) -> tuple[Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    kind = rope["rope_type"]
    if kind not in ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError(f"the RoPE {rope} is not supported: Baton runs {', '.join(ROPE_TYPES)}")
    if kind == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies, scale


def _max_positions(config: Any) -> int:
    """Qwen's model cards turn YaRN on without raising `max_position_embeddings`."""
    rope, stated = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] != "yarn" or not rope.get("factor"):
        return stated
    return max(stated, int(rope["original_max_position_embeddings"] * rope["factor"]))

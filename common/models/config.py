"""A model's shape, read from its configuration. What Baton cannot run is refused here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.loader.checkpoint import read_json
from common.models.fallback_config import check_config
from common.models.registry import architecture_of, is_native, refusal

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
QK_NORM_TYPES = ("qwen3", "qwen3_moe", "gemma3_text")


@dataclass(frozen=True)
class MLASizes:
    """Of multi-head latent attention. The last three are for each head."""

    rank: int
    query_rank: int | None
    unrotated: int
    rotated: int
    value: int

    @property
    def cached(self) -> int:
        """The values that a layer caches for a token."""
        return self.rank + self.rotated


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    """With latent attention: of a head's rotated part, and there is one KV head."""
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
    local_rope: tuple[Tensor, float] | None = None
    """The frequencies and scale of layers with a window, if theirs differ."""
    full_layers: frozenset[int] = frozenset()
    """Those to which the sliding window does not apply."""
    experts: int = 0
    """Routed ones, in each layer that has any."""
    latent: MLASizes | None = None
    architecture: str = "LlamaForCausalLM"
    native: bool = True
    """Whether Baton's own layers run it, and not transformers'."""
    config: Any = None
    """transformers' configuration of the text model, for what is particular to an architecture."""
    quantization: dict[str, Any] | None = None
    """config.json's `quantization_config`."""
    folder: Path | None = None

    @property
    def cached_heads(self) -> int:
        """The heads of a whole page, over all ranks."""
        return self.kv_heads

    def window(self, layer: int) -> int | None:
        return None if layer in self.full_layers else self.sliding_window

    def rope_table(self, positions: int) -> Tensor:
        return _rope_table(self.frequencies, self.rope_scale, positions)

    def local_rope_table(self, positions: int) -> Tensor | None:
        return _rope_table(*self.local_rope, positions) if self.local_rope else None

    def check_split(self, ranks: int, expert_groups: int = 1, dp_attention: bool = False) -> None:
        """Refuse a --tp-size, --ep-size and --dp-attention that do not suit the model."""
        if not self.native and (ranks > 1 or expert_groups > 1 or dp_attention):
            raise refusal(self.architecture, "they run on one rank only, so leave --tp-size at 1")
        if not self.experts and (expert_groups > 1 or dp_attention):
            flag = "--dp-attention" if dp_attention else "--ep-size"
            raise ValueError(f"{flag} is for models with experts, and {self.architecture} has none")
        if ranks % expert_groups or self.experts % expert_groups:
            raise ValueError(
                f"--ep-size {expert_groups} must divide both --tp-size {ranks} and the model's "
                f"{self.experts} experts"
            )
        if self.query_heads % ranks and not dp_attention:
            raise ValueError(f"{self.query_heads} query heads cannot be split among {ranks} ranks")


def read_spec(folder: Path, impl: str = "auto") -> ModelSpec:
    stated = read_json(folder / "config.json")
    name, native = architecture_of(stated), is_native(stated, impl)
    from transformers import CONFIG_MAPPING, AutoConfig

    if stated.get("model_type") not in CONFIG_MAPPING:
        raise refusal(name, "transformers does not know it, and a checkpoint's code is never run")
    whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if not native:
        check_config(name, whole)
    config: Any = whole.get_text_config()
    heads, latent = config.num_attention_heads, _latent(config)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    attention_bias = getattr(config, "attention_bias", False)
    # transformers' layers rotate queries and keys themselves.
    rope, local_rope = (
        _ropes(config, head_dim) if native else ((torch.zeros(head_dim // 2), 1), None)
    )
    kinds = _declared(config, "layer_types") or ()
    return ModelSpec(
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=getattr(config, "intermediate_size", 0),
        query_heads=heads,
        kv_heads=1 if latent else getattr(config, "num_key_value_heads", None) or heads,
        head_dim=head_dim,
        vocab_size=config.vocab_size,
        norm_eps=getattr(config, "rms_norm_eps", 0.0),
        qkv_bias=attention_bias or config.model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
        qk_norm=config.model_type in QK_NORM_TYPES,
        tied_embeddings=getattr(whole, "tie_word_embeddings", False),
        max_positions=_max_positions(config),
        sliding_window=_declared(config, "sliding_window") or None,
        stored_dtype=whole.dtype,
        frequencies=rope[0],
        rope_scale=rope[1],
        local_rope=local_rope,
        full_layers=frozenset(i for i, kind in enumerate(kinds) if kind != "sliding_attention"),
        experts=getattr(config, "num_experts", 0) or getattr(config, "num_local_experts", 0),
        latent=latent,
        architecture=name,
        native=native,
        config=config,
        quantization=stated.get("quantization_config"),
        folder=folder,
    )


def _declared(config: Any, key: str) -> Any:
    """A config.json may have entries that its architecture does not read."""
    return getattr(config, key) if hasattr(type(config), key) else None


def _latent(config: Any) -> MLASizes | None:
    if not _declared(config, "kv_lora_rank"):
        return None
    dims = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    return MLASizes(config.kv_lora_rank, config.q_lora_rank, *dims)


def _ropes(config: Any, head_dim: int) -> tuple[tuple[Tensor, float], tuple[Tensor, float] | None]:
    if "full_attention" not in config.rope_parameters:
        return read_rope(config, head_dim), None
    local = read_rope(config, head_dim, "sliding_attention")
    return read_rope(config, head_dim, "full_attention"), local


def read_rope(config: Any, head_dim: int, layer_type: str | None = None) -> tuple[Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = rope["rope_type"]
    if kind not in ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError(f"the RoPE {rope} is not supported: Baton runs {', '.join(ROPE_TYPES)}")
    if kind == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return frequencies, scale


def _rope_table(frequencies: Tensor, scale: float, positions: int) -> Tensor:
    # MKL 2024.2 detects the CPU in a process's first vector function. If several threads share that
    # call, one may get a coarse kernel, wrong by 1e-4 (pytorch/pytorch#188792). So one goes first.
    torch.zeros(1).cos()
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale


def _max_positions(config: Any) -> int:
    """Qwen's model cards turn YaRN on without raising `max_position_embeddings`."""
    rope = getattr(config, "rope_parameters", None) or {}
    stated = int(config.max_position_embeddings)
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return stated
    return max(stated, int(rope["original_max_position_embeddings"] * rope["factor"]))

"""The tables of rotary position embeddings."""

from typing import Any

import torch
from torch import Tensor


def rope_table(config: Any, head_dim: int, positions: int, layer_type: str | None = None) -> Tensor:
    """As `KVCache.rope`, from transformers' configuration."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := rope["rope_type"]) == "default":
        exponents = torch.arange(0, head_dim, 2) / head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    # MKL 2024.2 detects the CPU in a process's first vector function. If several threads share that
    # call, one may get a coarse kernel, wrong by 1e-4 (pytorch/pytorch#188792). So the first call
    # is too small to be shared.
    torch.zeros(1).cos()
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale


def has_local_rope(config: Any) -> bool:
    """Whether the layers with a sliding window have a table of their own."""
    return "full_attention" in config.rope_parameters

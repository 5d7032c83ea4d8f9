"""What a model asks of a device. Activations are `[tokens, features]` throughout."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None = None
    scale: Tensor | None = None
    """For FP8 weights: float32 [outputs, 1] or [outputs, inputs / SCALE_GROUP]."""

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.scale is None:
            return self.weight
        outputs, groups = self.scale.shape
        grouped = self.weight.view(outputs, groups, -1).float().mul_(self.scale[:, :, None])
        return grouped.flatten(1).to(dtype)


@dataclass(frozen=True)
class Norm:
    """RMS normalization."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class KVCache:
    pool: Tensor
    """[page, layer, K/V, token, head, dim]"""
    rope: Tensor
    """float32 [position, dim]: the cosines, then the sines."""
    query_heads: int

    @property
    def page_size(self) -> int:
        return self.pool.shape[3]

    @property
    def kv_heads(self) -> int:
        return self.pool.shape[4]

    @property
    def head_dim(self) -> int:
        return self.pool.shape[5]

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.query_heads // self.kv_heads

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Views of queries, keys and values, each [tokens, heads, dim]."""
        heads = [self.query_heads, self.kv_heads, self.kv_heads]
        return qkv.unflatten(1, (-1, self.head_dim)).split(heads, dim=1)


class Kernels(Protocol):
    """Each is one fused operation where the device has it."""

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor: ...

    def norm_gated_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        """SiLU of the first half of the outputs, times the second half."""

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        """Add the outputs to `residual`."""


class Attention(Protocol):
    """Attention for one step's rows."""

    def __call__(self, layer: int, qkv: Tensor, qk_norms: tuple[Norm, Norm] | None) -> Tensor:
        """Normalize and rotate queries and keys, cache keys and values, and attend causally."""

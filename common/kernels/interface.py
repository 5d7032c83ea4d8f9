"""What a model asks of a device. Activations are `[tokens, features]` throughout."""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

Activation = Literal["silu", "gelu_tanh"]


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
    """Of the activations' type, or float32."""
    eps: float


@dataclass(frozen=True)
class Gating:
    """How a token chooses its experts, and how much each counts."""

    weight: Tensor
    """[experts, hidden], of all ranks' experts."""
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """Whether the chosen experts' scores are made to sum to one."""
    scale: float = 1.0
    """Multiplies the scores at the end."""
    groups: int = 1
    chosen_groups: int = 1
    """Only experts of the best so many groups can be chosen. A group counts as its best expert,
    or with a `bias` as the sum of its best two."""
    bias: Tensor | None = None
    """float32 [experts]. Added to the scores for choosing, but not for weighting."""


@dataclass(frozen=True)
class Experts:
    """This rank's part of the experts from `first` on. Each is a layer gated by SiLU."""

    gate_up: Tensor
    """[experts, 2 * inner, hidden]"""
    down: Tensor
    """[experts, hidden, inner]"""
    gate_up_scale: Tensor | None = None
    down_scale: Tensor | None = None
    """As `Linear.scale`, for each expert."""
    first: int = 0


@dataclass(frozen=True)
class View:
    """How a layer's queries see the cache."""

    window: int | None = None
    """A token sees so many positions, its own included. None sees all before it."""
    scale: float | None = None
    """Of the scores. None is one over the root of the head size."""
    rope: Literal["global", "local", "none"] = "global"
    """Which of the cache's tables rotates queries and keys."""


FULL = View()


@dataclass(frozen=True)
class Latent:
    """A layer of multi-head latent attention, in which all heads share one short cached vector."""

    norm: Norm
    keys: Tensor
    """[heads, unrotated dim, rank]: from the latent to the unrotated part of each head's key."""
    values: Tensor
    """[heads, value dim, rank]"""
    scale: float


@dataclass(frozen=True)
class KVCache:
    pool: Tensor
    """[page, layer, K/V, token, head, dim], or for latent attention
    [page, layer, 1, token, 1, rank + rotated dim]."""
    rope: Tensor
    """float32 [position, rotated dim]: the cosines, then the sines."""
    query_heads: int
    local_rope: Tensor | None = None
    """For layers with a sliding window, if theirs differs."""

    @property
    def is_latent(self) -> bool:
        return self.pool.shape[2] == 1

    def rope_of(self, view: View) -> Tensor | None:
        return {"global": self.rope, "local": self.local_rope, "none": None}[view.rope]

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

    def norm_gated_linear(
        self, x: Tensor, norm: Norm, linear: Linear, activation: Activation = "silu"
    ) -> Tensor:
        """The activation of the first half of the outputs, times the second half."""

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        """Add the outputs to `residual`."""

    def linear(self, x: Tensor, linear: Linear) -> Tensor: ...

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def experts_add(self, x: Tensor, gating: Gating, experts: Experts, residual: Tensor) -> None:
        """Add the weighted outputs of those chosen experts that this rank has. `x` is normed."""


class Attention(Protocol):
    """Attention for one step's rows."""

    @property
    def positions(self) -> Tensor:
        """By token."""

    def __call__(
        self, layer: int, qkv: Tensor, qk_norms: tuple[Norm, Norm] | None, view: View = FULL
    ) -> Tensor:
        """Normalize and rotate queries and keys, cache keys and values, and attend causally."""

    def latent(self, layer: int, queries: Tensor, compressed: Tensor, latent: Latent) -> Tensor:
        """The same for latent attention. Returns [tokens, heads * value dim].

        `queries` is [tokens, heads * (unrotated dim + rotated dim)], and `compressed` is
        [tokens, rank + rotated dim], with its first part yet to be normed. The rotated parts pair
        each feature of their first half with one of the second, as in `__call__`.
        """

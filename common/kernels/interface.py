"""What a model asks of a device. Activations are `[tokens, features]` throughout."""

from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from torch import Tensor

from common.kernels.packing import Packing
from common.kernels.scales import SCALE_GROUP

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    """[outputs, inputs], or with `packing` [outputs, words]"""
    bias: Tensor | None = None
    scale: Tensor | None = None
    """For FP8 weights, in float32: [outputs, 1], [outputs, inputs / SCALE_GROUP], or with block
    scales one row of the latter for every SCALE_GROUP outputs."""
    packing: Packing | None = None

    @property
    def inputs(self) -> int:
        return self.packing.inputs if self.packing else self.weight.shape[1]

    def in_order(self, x: Tensor) -> Tensor:
        """The features as the weights have them."""
        order = self.packing.order if self.packing else None
        return x if order is None else x.index_select(1, order)

    @property
    def groups(self) -> int:
        """The scales that an output has: 0 without FP8."""
        return 0 if self.scale is None else self.scale.shape[1]

    @property
    def block_rows(self) -> int:
        """The outputs that share their scales."""
        return 1 if self.scale is None or len(self.scale) == len(self.weight) else SCALE_GROUP

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.packing:
            return self.packing.dense(self.weight, dtype)
        if self.scale is None:
            return self.weight
        scale = scales_by_row(self.scale, len(self.weight))
        grouped = self.weight.view(*scale.shape, -1).float().mul_(scale[:, :, None])
        return grouped.flatten(1).to(dtype)


def scales_by_row(scale: Tensor, outputs: int) -> Tensor:
    """Repeats block scales for each of the block's outputs."""
    return scale if len(scale) == outputs else scale.repeat_interleave(SCALE_GROUP, 0)[:outputs]


@dataclass(frozen=True)
class Quantized:
    """Activations in FP8, with a scale for each token's SCALE_GROUP features."""

    values: Tensor
    """[tokens, features]"""
    scales: Tensor
    """float32 [features / SCALE_GROUP, at least tokens]"""
    dtype: torch.dtype
    """The type that they stand for."""

    def __len__(self) -> int:
        return len(self.values)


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
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """Whether the chosen experts' scores are made to sum to one."""
    scale: float = 1.0
    """Multiplies the scores at the end."""
    groups: int = 1
    top_groups: int = 1
    """Only experts of the best so many groups can be chosen. A group counts as its best expert,
    or with a `bias` as the sum of its best two."""
    bias: Tensor | None = None
    """float32 [experts]. Added to the scores for choosing, but not for weighting."""
    shared: int = 0
    """Experts after those of `weight`, which every token takes with a weight of one."""


@dataclass(frozen=True)
class Experts:
    """This rank's part of the experts from `first` on. Each is a layer gated by SiLU."""

    count: int
    gate_up: Linear
    """[count * 2 * inner, hidden]: one expert below the other."""
    down: Linear
    """[count * hidden, inner]"""
    first: int = 0

    def layers(self, expert: int) -> list[Linear]:
        """One expert's `gate_up` and `down`."""

        def rows(stack: Tensor) -> Tensor:
            return stack.unflatten(0, (self.count, -1))[expert]

        def packing(whole: Packing) -> Packing:
            order = None if whole.order is None else whole.order[expert]
            return replace(whole.select(rows), order=order)

        return [
            Linear(
                rows(each.weight),
                scale=None if each.scale is None else rows(each.scale),
                packing=each.packing and packing(each.packing),
            )
            for each in (self.gate_up, self.down)
        ]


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
class MLAWeights:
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
        self,
        x: Tensor,
        norm: Norm,
        linear: Linear,
        activation: Activation = "silu",
        consumer: Linear | None = None,
    ) -> Tensor | Quantized:
        """The activation of the first half of the outputs, times the second half.

        The result may come quantized if that is how `consumer`, the next layer, would take it.
        """

    def linear_add(self, x: Tensor | Quantized, linear: Linear, residual: Tensor) -> None:
        """Add the outputs to `residual`."""

    def linear(self, x: Tensor | Quantized, linear: Linear) -> Tensor: ...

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

    def latent(self, layer: int, queries: Tensor, compressed: Tensor, latent: MLAWeights) -> Tensor:
        """The same for latent attention. Returns [tokens, heads * value dim].

        `queries` is [tokens, heads * (unrotated dim + rotated dim)], and `compressed` is
        [tokens, rank + rotated dim], with its first part yet to be normed. The rotated parts pair
        each feature of their first half with one of the second, as in `__call__`. It may change
        `queries`.
        """

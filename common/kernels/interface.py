"""What a model asks of a device. Activations are `[tokens, features]` throughout."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from common.kernels.packing import Packing
from common.kernels.scales import SCALE_GROUP
from common.kvcache.spec import CacheLayout, Group, KVSpec

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
"""What a gated layer makes of its gate and up. The first two are f(gate) * up. The last is
gpt-oss's: gate * sigmoid(SWIGLU_ALPHA * gate) * (up + 1), after the gate is clamped from above and
up from both sides at SWIGLU_LIMIT."""
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0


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
    """[experts, hidden], of all ranks' experts. With `gates_shared`, the shared ones follow."""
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
    """Experts after the routed ones, which every token takes with a weight of one."""
    gates_shared: bool = False
    """Whether a shared expert's weight is instead the sigmoid of a logit of its own."""
    logit_bias: Tensor | None = None
    """[experts], of the activations' type. Added to the logits, as a linear layer's bias."""
    expert_scales: Tensor | None = None
    """float32 [experts]. Multiplies each expert's score at the end."""

    @property
    def routed(self) -> int:
        """The number of experts that a token chooses among."""
        return len(self.weight) - (self.shared if self.gates_shared else 0)


@dataclass(frozen=True)
class Routing:
    """Each token's experts. A token names none twice."""

    experts: Tensor
    """int32 [tokens, choices]. Those that a rank does not have are skipped there, as is -1."""
    shares: Tensor
    """float32 [tokens, choices]: the weights of their outputs."""
    spread: int
    """The choices are expected to fall evenly on so many experts. Only speed depends on it."""
    members: Tensor | None = None
    """A GPU's list of each expert's tokens, if it was made along with the choices."""


@dataclass(frozen=True)
class Experts:
    """This rank's part of the experts from `first` on. Each is a gated layer."""

    count: int
    gate_up: Linear
    """[count * 2 * inner, hidden]: one expert below the other, and so in the bias."""
    down: Linear
    """[count * hidden, inner]. Where ranks split an expert, only one has a bias other than zero."""
    first: int = 0
    activation: Activation = "silu"
    weighs_input: bool = False
    """Whether an expert's weight multiplies its input, and not its output."""

    @property
    def tensors(self) -> list[Tensor]:
        """All that it holds. In each, one expert follows the other."""
        found: list[Tensor | None] = []
        for each in self.gate_up, self.down:
            found += each.weight, each.bias, each.scale
            if packing := each.packing:
                found += packing.scale, packing.zeros, packing.row_scale, packing.order
        return [tensor for tensor in found if tensor is not None]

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
                bias=None if each.bias is None else rows(each.bias),
                scale=None if each.scale is None else rows(each.scale),
                packing=each.packing and packing(each.packing),
            )
            for each in (self.gate_up, self.down)
        ]


class QueryScaling(NamedTuple):
    """Multiplies a query by 1 + strength * log(1 + (position + offset) // period)."""

    strength: float
    period: int
    offset: int = 0


@dataclass(frozen=True)
class View:
    """How a layer's queries see the cache."""

    window: int | None = None
    """A token sees so many positions, its own included. None sees all before it."""
    scale: float | None = None
    """Of the scores. None is one over the root of the head size."""
    rope: Literal["global", "local", "none"] = "global"
    """Which of the cache's tables rotates queries and keys."""
    chunked: bool = False
    """Whether the window does not slide, but begins at the last multiple of its size."""
    sinks: Tensor | None = None
    """float32 [query heads]: one more score in each softmax, unscaled, whose value is zero."""
    gated: bool = False
    """Whether `qkv` ends in a gate as wide as the queries, whose sigmoid multiplies the result."""
    norms_values: bool = False
    """Whether values are normalized as the keys are, but without a weight."""
    query_scaling: QueryScaling | None = None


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
class IndexerWeights:
    """Sparse attention's indexer, whose keys pass through a LayerNorm."""

    weight: Tensor
    bias: Tensor
    """Both [index dim]."""
    eps: float
    top_k: int


@dataclass(frozen=True)
class DeltaWeights:
    """This rank's heads of a gated delta rule layer. `StateSpec` has their sizes."""

    conv: Tensor
    """[taps, queries | keys | values]. The last tap takes the newest token."""
    a_log: Tensor
    dt_bias: Tensor
    """Both float32 [value heads]."""
    norm: Norm
    """Of each head's output."""


class LayerCache(NamedTuple):
    """An attention layer's keys and values are `cache.pool[:, layer]`, by `Step.table(table)`."""

    table: int
    cache: "KVCache"
    layer: int


@dataclass(frozen=True)
class KVCache:
    """The pool as the full group sees it. `locate` and `cells` give the other groups' views."""

    pool: Tensor
    """[page, layer, K/V, token, head, dim], or for latent attention
    [page, layer, 1, token, 1, rank + rotated dim + index dim], the last being an indexer's key.
    Pages may be padded, so use `stride(0)`. The other dimensions are contiguous."""
    rope: Tensor
    """float32 [position, rotated dim]: the cosines, then the sines. If a head is larger, only its
    first so many features are rotated, the first half of them paired with the second."""
    query_heads: int
    local_rope: Tensor | None = None
    """For layers with a sliding window, if theirs differs."""
    layout: CacheLayout | None = None
    """Without one, every layer is in `pool` under its own number."""

    @cached_property
    def memory(self) -> Tensor:
        """uint8 [page, byte]: whole pages, whichever group they hold."""
        page = self.layout.page_bytes // self.pool.itemsize if self.layout else self.pool.stride(0)
        return self.pool.as_strided((len(self.pool), page), (page, 1)).view(torch.uint8)

    @cached_property
    def window(self) -> "KVCache | None":
        """The same pages as the window group sees them."""
        if not self.layout or not self.layout.spec.window:
            return None
        pool = view_group(self.memory, self.pool.dtype, self.layout, "window")
        return replace(self, pool=pool, layout=None)

    @property
    def window_width(self) -> int:
        return self.layout.width("window") if self.layout else 0

    def locate(self, layer: int) -> LayerCache:
        if not self.layout:
            return LayerCache(0, self, layer)
        regions = self.layout.regions
        if self.window and layer in regions["window"].layers:
            page, index = divmod(regions["window"].layers.index(layer), self.window.pool.shape[1])
            return LayerCache(1 + page, self.window, index)
        return LayerCache(0, self, regions["full"].layers.index(layer))

    @cached_property
    def cells(self) -> Tensor:
        """float32 [page, cell, floats]: the same pages as the state group sees them."""
        assert self.layout
        return view_group(self.memory, torch.float32, self.layout, "state")

    def first_cell(self, layer: int) -> int:
        """The number of a recurrent layer's first value head among a state's cells.

        Cell c is number c % cells.shape[1] in the state's page c // cells.shape[1].
        """
        assert self.layout
        region = self.layout.regions["state"]
        return region.layers.index(layer) * len(region.heads)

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
        return qkv.unflatten(1, (-1, self.head_dim))[:, : sum(heads)].split(heads, dim=1)


def view_group(memory: Tensor, dtype: torch.dtype, layout: CacheLayout, group: Group) -> Tensor:
    """[page, unit, ...] from uint8 [page, byte]."""
    region, kind = layout.regions[group], getattr(layout.spec, group)
    paged = isinstance(kind, KVSpec)
    unit = kind.shape(layout.page_size, len(region.heads)) if paged else (kind.cell_floats,)
    used = memory.view(dtype)[:, : region.units_per_page * region.unit_bytes // dtype.itemsize]
    return used.unflatten(1, (region.units_per_page, *unit))


class LowRank(NamedTuple):
    """What LoRA adapters add to a linear layer, whose outputs are in blocks of one size."""

    shrunk: Tensor
    """[tokens, blocks, slots, ranks]: the inputs times every slot's A."""
    b: Tensor
    """[blocks, slots, ranks, outputs of a block]"""
    slots: Tensor
    """Each token's, or -1. What it got from the others does not count, and may be infinite."""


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

    def add_low_rank(self, change: LowRank, out: Tensor, activation: Activation | None) -> Tensor:
        """Add to a layer's outputs in place. With an activation, return the sums gated instead."""

    def as_input(self, x: Tensor, linear: Linear) -> Tensor | Quantized:
        """`x` in FP8 if that is how this layer multiplies many tokens, and otherwise as it is."""

    def route(self, x: Tensor, gating: Gating) -> Routing: ...

    def norm_route(
        self, x: Tensor, norm: Norm, gating: Gating, consumer: Experts
    ) -> tuple[Tensor | Quantized, Routing]:
        """The normed tokens and their routing, for the next `experts_add`, which must follow."""

    def experts_add(
        self, x: Tensor | Quantized, routing: Routing, experts: Experts, residual: Tensor
    ) -> None:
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

    def select(
        self, layer: int, queries: Tensor, keys: Tensor, weights: Tensor, indexer: IndexerWeights
    ) -> None:
        """Choose the `top_k` positions that each token sees in the calls of `latent` that follow.

        `queries` is [tokens, heads * index dim], `keys` [tokens, index dim] and `weights`
        [tokens, heads]. Keys are normed, rotated and cached, and queries are rotated. A position up
        to the token's own scores the sum over heads of weight * relu(query . key). Among equal
        scores the earlier position wins. It may change `queries`.
        """

    def latent(self, layer: int, queries: Tensor, compressed: Tensor, latent: MLAWeights) -> Tensor:
        """The same for latent attention. Returns [tokens, heads * value dim].

        `queries` is [tokens, heads * (unrotated dim + rotated dim)], and `compressed` is
        [tokens, rank + rotated dim], with its first part yet to be normed. The rotated parts pair
        each feature of their first half with one of the second, as in `__call__`. It may change
        `queries`. Here and in `select`, the arguments may be columns of wider tensors.
        """

    def recurrent(self, layer: int, qkvz: Tensor, ba: Tensor, weights: DeltaWeights) -> Tensor:
        """The gated delta rule over the step's `state_runs`: [tokens, value heads * value dim].

        `qkvz` is [tokens, queries | keys | values | output gates], and `ba` [tokens, b | a], by
        value head. They may be columns of wider tensors. The first three parts pass a causal
        convolution and SiLU. With queries and keys at length one, each token then does

            S *= exp(-exp(a_log) * softplus(a + dt_bias))
            S += sigmoid(b) * outer(v - S k, k)
            out = norm(S q / sqrt(key dim)) * silu(z)
        """

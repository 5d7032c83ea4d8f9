"""What decoder layers are made of. Each block adds its result to the residual `x`, in place."""

from dataclasses import dataclass

import torch
from torch import Tensor

from common.distributed.ranks import ALONE, Ranks
from common.kernels.interface import (
    Activation,
    Attention,
    Experts,
    Gating,
    Kernels,
    Linear,
    MLAWeights,
    Norm,
    Quantized,
    View,
)
from common.loader.config import ModelSpec
from common.loader.loader import Loader
from common.loader.places import Arrange, TensorPlace

LATENT_EPS = 1e-6
"""The epsilon of the norms inside MLA, which do not follow `rms_norm_eps`."""


@dataclass(frozen=True)
class BuildContext:
    """What blocks are built with."""

    spec: ModelSpec
    load: Loader
    kernels: Kernels
    norm_offset: float = 0

    def norm(self, name: str, size: int | None = None) -> Norm:
        size = size or self.spec.hidden_size
        return self.load.norm(name, size, self.spec.norm_eps, self.norm_offset)


class OutputProjection:
    """A block's last linear layer, of which each rank has some inputs. `after` norms its result."""

    def __init__(self, build: BuildContext, linear: Linear, after: Norm | None = None) -> None:
        self.linear, self._kernels, self._after = linear, build.kernels, after
        self._ranks = ALONE if build.load.ranks.dp_attention else build.load.ranks

    def __call__(self, inner: Tensor | Quantized, x: Tensor) -> None:
        if self._after:
            result = self._kernels.linear(inner, self.linear)
            self._ranks.all_reduce(result)
            x += self._kernels.norm(result, self._after)
        else:
            _count_once(x, self._ranks)
            self._kernels.linear_add(inner, self.linear, x)
            self._ranks.all_reduce(x)


class SelfAttention:
    """Grouped-query attention. `index` is its layer of the cache."""

    def __init__(
        self,
        build: BuildContext,
        name: str,
        index: int,
        norm: Norm,
        view: View | None = None,
        after: Norm | None = None,
        inputs: int | None = None,
    ) -> None:
        spec, dim = build.spec, build.spec.head_dim
        heads = {"q": spec.query_heads, "k": spec.kv_heads, "v": spec.kv_heads}
        qkv = {f"{name}.{part}_proj": count for part, count in heads.items()}
        self._kernels, self.index, self.norm = build.kernels, index, norm
        self.view = view or View(spec.window(index))
        self.qkv = build.load.column_linear(qkv, dim, inputs or spec.hidden_size, spec.qkv_bias)
        self.qk_norms = (
            (build.norm(f"{name}.q_norm", dim), build.norm(f"{name}.k_norm", dim))
            if spec.qk_norm
            else None
        )
        self.output = OutputProjection(build, _load_output(build, name, dim), after)

    def mix(self, x: Tensor, attend: Attention) -> Tensor:
        qkv = self._kernels.norm_linear(x, self.norm, self.qkv)
        return attend(self.index, qkv, self.qk_norms, self.view)


class MLA:
    """Multi-head latent attention. Ranks split the heads, and each computes the whole latent."""

    def __init__(
        self,
        build: BuildContext,
        name: str,
        index: int,
        norm: Norm,
        scale: float,
        interleaved: bool,
    ) -> None:
        spec, load, sizes = build.spec, build.load, build.spec.latent
        assert sizes
        hidden, heads, bias = spec.hidden_size, spec.query_heads, spec.qkv_bias
        self._kernels, self.index, self.norm = build.kernels, index, norm

        def pair_halves(unrotated: int) -> Arrange:
            """Checkpoints may pair neighbours for RoPE. The kernels pair i with i + half."""
            rotated = [*range(unrotated, unrotated + sizes.rotated)]
            order = [*range(unrotated), *(rotated[::2] + rotated[1::2] if interleaved else rotated)]
            return lambda rows: rows.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1)

        self.query_down: tuple[Linear, Norm] | None = None
        if sizes.query_rank:
            self.query_down = (
                load.linear(f"{name}.q_a_proj", sizes.query_rank, hidden, bias),
                load.norm(f"{name}.q_a_layernorm", sizes.query_rank, LATENT_EPS),
            )
        width = sizes.unrotated + sizes.rotated
        self.query = load.linear(
            f"{name}.q_b_proj" if sizes.query_rank else f"{name}.q_proj",
            heads * width,
            sizes.query_rank or hidden,
            rows=load.shard.part(heads, width),
            arrange=pair_halves(sizes.unrotated),
        )
        self.compress = load.linear(
            f"{name}.kv_a_proj_with_mqa",
            sizes.cached,
            hidden,
            bias,
            arrange=pair_halves(sizes.rank),
        )
        self.latent = _load_latent(build, name, scale)
        self.output = OutputProjection(build, _load_output(build, name, sizes.value))

    def mix(self, x: Tensor, attend: Attention) -> Tensor:
        kernels, source, norm = self._kernels, x, self.norm
        compressed = kernels.norm_linear(x, norm, self.compress)
        if self.query_down:
            source, norm = kernels.norm_linear(x, norm, self.query_down[0]), self.query_down[1]
        queries = kernels.norm_linear(source, norm, self.query)
        return attend.latent(self.index, queries, compressed, self.latent)


class GatedMlp:
    def __init__(
        self,
        build: BuildContext,
        name: str,
        norm: Norm,
        inner: int | None = None,
        activation: Activation = "silu",
        after: Norm | None = None,
    ) -> None:
        spec, inner = build.spec, inner or build.spec.intermediate_size
        self._kernels, self.norm, self._activation = build.kernels, norm, activation
        self.gate_up, down = build.load.gated_mlp(name, inner, spec.hidden_size, spec.mlp_bias)
        self.output = OutputProjection(build, down, after)

    def inner(self, x: Tensor) -> Tensor | Quantized:
        down = self.output.linear
        return self._kernels.norm_gated_linear(x, self.norm, self.gate_up, self._activation, down)

    def __call__(self, x: Tensor) -> None:
        if len(x):
            self.output(self.inner(x), x)


class MoE:
    """Routed experts, and perhaps a `shared` one that could not be fused with them."""

    def __init__(
        self,
        build: BuildContext,
        norm: Norm,
        gating: Gating,
        experts: Experts,
        shared: GatedMlp | None = None,
    ) -> None:
        self._kernels, self._ranks = build.kernels, build.load.ranks
        self.norm, self.gating, self.experts, self.shared = norm, gating, experts, shared

    def __call__(self, x: Tensor) -> None:
        if self._ranks.dp_attention:
            self._add_with_others_tokens(x)
        elif len(x):
            normed = self._kernels.norm(x, self.norm)
            inner = self.shared.inner(x) if self.shared else x
            _count_once(x, self._ranks)
            if self.shared:
                self._kernels.linear_add(inner, self.shared.output.linear, x)
            self._kernels.experts_add(normed, self.gating, self.experts, x)
            self._ranks.all_reduce(x)

    def _add_with_others_tokens(self, x: Tensor) -> None:
        """Runs even if this rank has no tokens, since the other ranks need its experts."""
        normed = self._ranks.all_gather(self._kernels.norm(x, self.norm) if len(x) else x)
        routed = torch.zeros_like(normed)
        if len(normed):
            self._kernels.experts_add(normed, self.gating, self.experts, routed)
        if self.shared:
            self.shared(x)
        x += self._ranks.reduce_scatter(routed)


@dataclass
class Layer:
    attention: SelfAttention | MLA
    mlp: GatedMlp | MoE

    def __call__(self, x: Tensor, attend: Attention) -> None:
        self.finish(self.attention.mix(x, attend), x)

    def finish(self, mixed: Tensor, x: Tensor) -> None:
        """The output projection and the MLP. It may be given only some tokens, or none."""
        if len(x):
            self.attention.output(mixed, x)
        self.mlp(x)


def _count_once(x: Tensor, ranks: Ranks) -> None:
    """Every rank holds the residual, so all but one clear it before an all-reduce adds them up."""
    if ranks.rank:
        x.zero_()


def _load_output(build: BuildContext, name: str, head_dim: int) -> Linear:
    spec, inputs = build.spec, build.spec.query_heads * head_dim
    return build.load.row_linear(f"{name}.o_proj", spec.hidden_size, inputs, spec.output_bias)


def _load_latent(build: BuildContext, name: str, scale: float) -> MLAWeights:
    """The attention kernels multiply by `kv_b_proj`, and take it only unquantized."""
    load, sizes, heads = build.load, build.spec.latent, build.spec.query_heads
    assert sizes
    width, mine = sizes.unrotated + sizes.value, load.shard.count(heads)
    keys, values = (load.empty(mine, dim, sizes.rank) for dim in (sizes.unrotated, sizes.value))

    def place(values: Tensor, of_head: slice) -> TensorPlace:
        rows = load.shard.part(heads, width)
        return TensorPlace(values, rows, arrange=lambda w: w.unflatten(0, (mine, -1))[:, of_head])

    places = place(keys, slice(sizes.unrotated)), place(values, slice(sizes.unrotated, None))
    load.fill([f"{name}.kv_b_proj.weight"], (heads * width, sizes.rank), *places)
    return MLAWeights(
        load.norm(f"{name}.kv_a_layernorm", sizes.rank, LATENT_EPS), keys, values, scale
    )

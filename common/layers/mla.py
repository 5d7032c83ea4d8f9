"""Multi-head latent attention (MLA), in which all heads share one short cached vector."""

from collections.abc import Container
from typing import NamedTuple

from torch import Tensor

from common.kernels.interface import Attention, IndexerWeights, Linear, MLAWeights, Norm
from common.layers.base import BuildContext, OutputProjection, load_output
from common.layers.rope import pair_halves
from common.loader.loader import Part
from common.loader.places import Arrange, TensorPlace

LATENT_EPS = 1e-6
"""The epsilon of the norms inside DeepSeek's MLA, which do not follow `rms_norm_eps`."""


class Indexer(NamedTuple):
    """Scores the positions for sparse attention. Every rank has all of it, so they choose alike."""

    keys: Part
    queries: Part
    head_weights: Linear
    weights: IndexerWeights


class Projections:
    """Layers with one input. They are fused unless their formats differ or some are `biased`."""

    def __init__(
        self, build: BuildContext, parts: list[Part], inputs: int, biased: Container[str] = ()
    ) -> None:
        self._kernels, load = build.kernels, build.load
        fused = not biased and load.can_fuse(parts, inputs)
        groups = [parts] if fused else [[part] for part in parts]
        self.linears = [load.fused_linear(g, inputs, g[0].name in biased) for g in groups]
        self._sizes = [[load.shard.count(p.units) * p.width for p in group] for group in groups]

    def __call__(self, x: Tensor, norm: Norm) -> list[Tensor]:
        return [
            outputs
            for linear, sizes in zip(self.linears, self._sizes, strict=True)
            for outputs in self._kernels.norm_linear(x, norm, linear).split(sizes, dim=1)
        ]


class MLA:
    """Ranks split the heads, and each computes the whole latent.

    `interleaved` says that the checkpoint's RoPE pairs neighbours. In a sparse model, a layer
    without an `indexer` attends to what the last one chose.
    """

    def __init__(
        self,
        build: BuildContext,
        name: str,
        index: int,
        norm: Norm,
        scale: float,
        interleaved: bool,
        indexer: Indexer | None = None,
    ) -> None:
        spec, sizes = build.spec, build.spec.latent
        assert sizes
        self._kernels, self.index, self.norm, self.indexer = build.kernels, index, norm, indexer

        def rotated_part(part: str, units: int, unrotated: int) -> Part:
            width = unrotated + sizes.rotated
            arrange = pair_halves(width, unrotated, sizes.rotated) if interleaved else None
            return Part(f"{name}.{part}", units, width, arrange=arrange)

        rank = sizes.query_rank
        queries = rotated_part("q_b_proj" if rank else "q_proj", spec.query_heads, sizes.unrotated)
        first = Part(f"{name}.q_a_proj", 1, rank) if rank else queries
        # The latent comes last, since it alone fills no whole number of FP8 blocks.
        latent = rotated_part("kv_a_proj_with_mqa", 1, sizes.rank)
        parts = [first, indexer.keys, latent] if indexer else [first, latent]
        biased = [latent.name, f"{name}.q_a_proj"] if spec.qkv_bias else []
        self.down = Projections(build, parts, spec.hidden_size, biased)
        self.up: tuple[Norm, Projections] | None = None
        if rank:
            self.up = (
                _load_norm(build, f"{name}.q_a_layernorm", rank),
                Projections(build, [indexer.queries, queries] if indexer else [queries], rank),
            )
        self.latent = _load_latent(build, name, scale)
        self.output = OutputProjection(build, load_output(build, name, sizes.value))

    def mix(self, x: Tensor, attend: Attention) -> Tensor:
        queries, *index_keys, compressed = self.down(x, self.norm)
        if self.up:
            norm, up = self.up
            *index_queries, queries = up(queries, norm)
            if indexer := self.indexer:
                weights = self._kernels.norm_linear(x, self.norm, indexer.head_weights)
                attend.select(self.index, index_queries[0], index_keys[0], weights, indexer.weights)
        return attend.latent(self.index, queries, compressed, self.latent)


def load_indexer(build: BuildContext, name: str, interleaved: bool) -> Indexer:
    """Its scores are left unscaled, which does not change their order."""
    load, sizes = build.load, build.spec.latent
    assert sizes
    heads, dim = sizes.index_heads, sizes.index_dim
    arrange: Arrange | None = pair_halves(dim, 0, sizes.rotated) if interleaved else None
    gain, bias = (
        load.tensor(f"{name}.k_norm.{part}", dim, arrange=arrange) for part in ("weight", "bias")
    )
    return Indexer(
        Part(f"{name}.wk", 1, dim, arrange=arrange),
        Part(f"{name}.wq_b", 1, heads * dim, arrange=arrange),
        Linear(load.tensor(f"{name}.weights_proj.weight", heads, build.spec.hidden_size)),
        IndexerWeights(gain, bias, LATENT_EPS, sizes.index_top_k),
    )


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
    return MLAWeights(_load_norm(build, f"{name}.kv_a_layernorm", sizes.rank), keys, values, scale)


def _load_norm(build: BuildContext, name: str, size: int) -> Norm:
    """GLM-5's latents follow `rms_norm_eps`, as in SGLang and vLLM but not in transformers."""
    glm = build.spec.config.model_type == "glm_moe_dsa"
    return build.load.norm(name, size, build.spec.norm_eps if glm else LATENT_EPS)

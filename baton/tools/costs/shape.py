"""The sizes of a model that decide its cost, as a costs file holds them."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from common.kvcache.spec import CacheLayout, CacheSpec, KVSpec, LayerSpec, RankShare, StateSpec
from common.loader.checkpoint import read_config
from common.loader.config import STATED_ARCHITECTURES, ModelSizes, architecture_of, stated_sizes
from common.loader.quant.registry import read_quantization

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
RECURRENT_ARCHITECTURES = (
    *("Qwen3NextForCausalLM", "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
    *("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
)
SPARSE_ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
ARCHITECTURES = (*STATED_ARCHITECTURES, *RECURRENT_ARCHITECTURES, *SPARSE_ARCHITECTURES)


class ExpertShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    layers: Count
    """The layers that have experts in place of a dense MLP."""
    routed: Size
    chosen: Size
    """The routed experts that each token goes to (top-k)."""
    shared: Count
    intermediate_size: Size


class MLAShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    query_rank: Count
    """0 if queries are not compressed."""
    kv_rank: Size
    rope_dim: Size
    value_dim: Size


class Window(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    tokens: Size
    share: Annotated[float, msgspec.Meta(gt=0, le=1)]
    """The share of layers with a sliding window."""


class StateShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Gated delta rule layers, which keep a recurrent state in place of keys and values."""

    layers: Size
    heads: Size
    key_heads: Size
    key_dim: Size
    value_dim: Size
    taps: Size

    @property
    def spec(self) -> StateSpec:
        return StateSpec(self.heads, self.key_heads, self.key_dim, self.value_dim, self.taps)


class SparseShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An indexer, which scores the whole context and chooses `top_k` tokens to attend to."""

    heads: Size
    dim: Size
    top_k: Size


class Shape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    layers: Size
    hidden_size: Size
    intermediate_size: Size
    query_heads: Size
    kv_heads: Size
    head_dim: Size
    vocab_size: Size
    tied_embeddings: bool = False
    weight_bytes: Size = 2
    """The size of a weight in the layers: 1 in FP8, 4 in float32."""
    kv_bytes: Size = 2
    """The size of a value in the KV cache."""
    experts: ExpertShape | None = None
    latent: MLAShape | None = None
    window: Window | None = None
    state: StateShape | None = None
    sparse: SparseShape | None = None

    def __post_init__(self) -> None:
        if (experts := self.experts) and experts.chosen > experts.routed:
            raise ValueError(f"a token cannot choose {experts.chosen} of {experts.routed} experts")
        if self.attention_layers < 1:
            raise ValueError("some layer must have attention")
        if self.sparse and not self.latent:
            raise ValueError("sparse attention needs latent attention")

    @property
    def attention_layers(self) -> int:
        return self.layers - (self.state.layers if self.state else 0)

    @property
    def expert_share(self) -> float:
        """The share of the routed experts that one token goes to."""
        return self.experts.chosen / self.experts.routed if self.experts else 0.0

    @property
    def kv_token_bytes(self) -> int:
        """In all layers. `cache_layout` knows that those with a window keep only their last."""
        latent = self.latent
        values = latent.kv_rank + latent.rope_dim if latent else 2 * self.kv_heads * self.head_dim
        values += self.sparse.dim if self.sparse else 0
        return self.attention_layers * values * self.kv_bytes

    def cache_layout(self, page_size: int) -> CacheLayout:
        full = KVSpec(1, self.kv_token_bytes // self.attention_layers, latent=True)
        layers: list[LayerSpec] = [full] * self.layers

        def spread(count: int, spec: LayerSpec) -> None:
            for layer in range(count):
                layers[layer * self.layers // count] = spec

        if window := self.window:
            spread(round(window.share * self.layers), replace(full, window=window.tokens))
        if self.state:
            spread(self.state.layers, self.state.spec)
        return CacheSpec.of(layers).layout(page_size, 1, RankShare())


def read_shape(folder: Path, weight_bytes: int | None = None, kv_bytes: int = 2) -> Shape:
    """`weight_bytes` defaults to the checkpoint's on a GPU: 1 if it is quantized, else 2."""
    sizes, stated = _read_sizes(folder), read_config(folder)
    quantization = read_quantization(stated)
    if packed := sorted(format.codes for format in quantization.formats if format.packed):
        raise unmodelled_weights(packed[0])
    same = "layers", "hidden_size", "intermediate_size", "query_heads", "kv_heads", "head_dim"
    shape = {key: getattr(sizes, key) for key in (*same, "vocab_size", "tied_embeddings")}
    shape |= {"weight_bytes": weight_bytes or (1 if quantization else 2), "kv_bytes": kv_bytes}
    if sizes.experts:
        shape["intermediate_size"] = sizes.intermediate_size or sizes.expert_size
        shape["experts"] = {
            "layers": sizes.layers - len(sizes.dense_layers),
            "routed": sizes.experts,
            "chosen": sizes.top_k,
            "shared": sizes.shared_experts,
            "intermediate_size": sizes.expert_size,
        }
    if latent := sizes.latent:
        shape |= {"kv_heads": sizes.query_heads, "head_dim": latent.unrotated + latent.rotated}
        shape["latent"] = {
            "query_rank": latent.query_rank or 0,
            "kv_rank": latent.rank,
            "rope_dim": latent.rotated,
            "value_dim": latent.value,
        }
        if top_k := latent.index_top_k:
            shape["sparse"] = {"heads": latent.index_heads, "dim": latent.index_dim, "top_k": top_k}
    if sliding := sum(bool(sizes.window(layer)) for layer in range(sizes.layers)):
        shape["window"] = {"tokens": sizes.sliding_window, "share": sliding / sizes.layers}
    try:
        if architecture_of(stated) in RECURRENT_ARCHITECTURES:
            _add_recurrent(shape, stated | (stated.get("text_config") or {}))
        return msgspec.convert(shape, Shape)
    except (msgspec.ValidationError, TypeError, ZeroDivisionError) as error:
        raise ValueError(f"{folder / 'config.json'} has an impossible size: {error}") from None


def _add_recurrent(shape: dict[str, Any], config: dict[str, Any]) -> None:
    """What Qwen3-Next and Qwen3.5 state in keys of their own."""
    layers = shape["layers"]
    if kinds := config.get("layer_types"):
        recurrent = list(kinds).count("linear_attention")
    else:
        recurrent = layers - layers // config.get("full_attention_interval", 4)
    if recurrent:
        shape["state"] = {
            "layers": recurrent,
            "heads": config.get("linear_num_value_heads"),
            "key_heads": config.get("linear_num_key_heads"),
            "key_dim": config.get("linear_key_head_dim"),
            "value_dim": config.get("linear_value_head_dim"),
            "taps": config.get("linear_conv_kernel_dim"),
        }


def unmodelled_weights(codes: str) -> ValueError:
    return ValueError(
        f"steps with {codes} weights cannot be modelled, only with FP8 or unquantized ones: "
        "measure them with `baton bench`"
    )


def read_context(folder: Path) -> int:
    """The most tokens that a worker allows a request, by default."""
    return _read_sizes(folder).max_positions


def _read_sizes(folder: Path) -> ModelSizes:
    """Workers also run architectures whose layers a `Shape` cannot describe."""
    stated = read_config(folder)
    if (name := architecture_of(stated)) not in ARCHITECTURES:
        raise ValueError(
            f"the steps of the architecture {name} cannot be modelled, only those of "
            f"{', '.join(ARCHITECTURES)}: measure it with `baton bench`"
        )
    try:
        return stated_sizes(stated)
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"{folder / 'config.json'} has an impossible size: {error}") from None

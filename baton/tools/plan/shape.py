"""The sizes of a model that decide its cost, read from its configuration without torch."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from common.loader.checkpoint import read_json
from common.loader.quantization import check_quantization

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Config = dict[str, Any]

DENSE = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma3")
MIXTURES = ("Mixtral", "Qwen3Moe")
LATENT = ("DeepseekV2", "DeepseekV3")
"""These are mixtures too."""
GEMMA_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
"""Transformers', which the published checkpoints with an image encoder leave out."""


class ExpertShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    layers: Count
    """Those that have experts in place of a dense MLP."""
    routed: Size
    chosen: Size
    """Of the routed ones, by each token."""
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
    """Of the layers, those that slide."""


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
    """Of one weight of a layer: 1 in FP8, 4 in float32."""
    kv_bytes: Size = 2
    """Of one value of the KV cache."""
    experts: ExpertShape | None = None
    latent: MLAShape | None = None
    window: Window | None = None

    def __post_init__(self) -> None:
        if (experts := self.experts) and experts.chosen > experts.routed:
            raise ValueError(f"a token cannot choose {experts.chosen} of {experts.routed} experts")

    @property
    def layer_weights(self) -> int:
        """In all layers, those that one token multiplies by."""
        return self._common_weights + round(self._routed_weights * self.expert_share)

    @property
    def expert_share(self) -> float:
        """Of the routed experts, those that one token chooses."""
        return self.experts.chosen / self.experts.routed if self.experts else 0.0

    @property
    def embedding_bytes(self) -> int:
        """Of one table. Quantization leaves it in 16 bits."""
        return self.vocab_size * self.hidden_size * max(self.weight_bytes, 2)

    @property
    def bytes_read(self) -> int:
        """By every step: the output head, and the layers without their routed experts."""
        return self._common_weights * self.weight_bytes + self.embedding_bytes

    @property
    def expert_bytes(self) -> int:
        """A step reads only those of them that its tokens chose."""
        return self._routed_weights * self.weight_bytes

    @property
    def bytes_stored(self) -> int:
        table = 0 if self.tied_embeddings else self.embedding_bytes
        return self.bytes_read + self.expert_bytes + table

    @property
    def kv_token_bytes(self) -> int:
        """A page holds every layer, so a window frees nothing."""
        latent = self.latent
        values = latent.kv_rank + latent.rope_dim if latent else 2 * self.kv_heads * self.head_dim
        return self.layers * values * self.kv_bytes

    @property
    def attention_width(self) -> int:
        """Attending from one token to another takes arithmetic in proportion to this."""
        return self.layers * self.query_heads * self.head_dim

    @property
    def _common_weights(self) -> int:
        """Those that every token uses."""
        width = self.layers * 3 * self.intermediate_size
        if experts := self.experts:
            sparse = 3 * experts.shared * experts.intermediate_size + experts.routed
            width += experts.layers * (sparse - 3 * self.intermediate_size)
        return self.layers * self._attention_weights + self.hidden_size * width

    @property
    def _routed_weights(self) -> int:
        if not (experts := self.experts):
            return 0
        return experts.layers * experts.routed * 3 * self.hidden_size * experts.intermediate_size

    @property
    def _attention_weights(self) -> int:
        hidden, heads = self.hidden_size, self.query_heads
        if not (latent := self.latent):
            return 2 * hidden * (heads + self.kv_heads) * self.head_dim
        width = heads * self.head_dim
        queries = latent.query_rank * (hidden + width) or hidden * width
        down = hidden * (latent.kv_rank + latent.rope_dim)
        up = latent.kv_rank * heads * (self.head_dim - latent.rope_dim + latent.value_dim)
        return queries + down + up + heads * latent.value_dim * hidden


def read_shape(folder: Path, weight_bytes: int | None = None, kv_bytes: int = 2) -> Shape:
    """`weight_bytes` defaults to the checkpoint's on a GPU: 1 if it is quantized, else 2."""
    path = folder / "config.json"
    config = _read(folder)
    family = _family(config)
    if quantization := config.get("quantization_config"):
        check_quantization(quantization)
    try:
        heads = config["num_attention_heads"]
        sizes = {
            "layers": config["num_hidden_layers"],
            "hidden_size": config["hidden_size"],
            "intermediate_size": config["intermediate_size"],
            "query_heads": heads,
            "kv_heads": config.get("num_key_value_heads") or heads,
            "head_dim": _head_dim(config, family),
            "vocab_size": config["vocab_size"],
            "tied_embeddings": bool(config.get("tie_word_embeddings")),
            "weight_bytes": weight_bytes or (1 if quantization else 2),
            "kv_bytes": kv_bytes,
            "experts": None if family in DENSE else _experts(config, family),
            "latent": _latent(config) if family in LATENT else None,
            "window": _window(config, family),
        }
        return msgspec.convert(sizes, Shape)
    except KeyError as name:
        raise ValueError(f"{path} lacks {name}") from None
    except (msgspec.ValidationError, TypeError, ZeroDivisionError) as error:
        raise ValueError(f"{path} has an impossible size: {error}") from None


def _read(folder: Path) -> Config:
    """Of Gemma 3, workers load only the text model."""
    config = read_json(folder / "config.json")
    if config.get("architectures") not in (
        ["Gemma3ForCausalLM"],
        ["Gemma3ForConditionalGeneration"],
    ):
        return config
    text = config.get("text_config") or {}
    return {**GEMMA_DEFAULTS, **config, **text, "architectures": ["Gemma3ForCausalLM"]}


def _family(config: Config) -> str:
    """Workers also run others, on transformers' modules, whose layers may be of any kind."""
    known, names = DENSE + MIXTURES + LATENT, config.get("architectures") or ["unnamed"]
    if (family := str(names[0]).removesuffix("ForCausalLM")) not in known:
        raise ValueError(
            f"the steps of the architecture {names[0]} cannot be modelled, only those of "
            f"{', '.join(known)}: measure it with `baton bench`"
        )
    return family


def _head_dim(config: Config, family: str) -> Any:
    if family in LATENT:
        return config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _experts(config: Config, family: str) -> Config:
    layers = range(config["num_hidden_layers"])
    if family in LATENT:
        routed, sparse = config["n_routed_experts"], len(layers[config["first_k_dense_replace"] :])
    else:
        routed = config.get("num_experts") or config["num_local_experts"]
        every, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
        sparse = sum((layer + 1) % every == 0 and layer not in dense for layer in layers)
    width = "intermediate_size" if family == "Mixtral" else "moe_intermediate_size"
    return {
        "layers": sparse,
        "routed": routed,
        "chosen": config["num_experts_per_tok"],
        "shared": config.get("n_shared_experts") or 0,
        "intermediate_size": config[width],
    }


def _latent(config: Config) -> Config:
    return {
        "query_rank": config["q_lora_rank"] or 0,
        "kv_rank": config["kv_lora_rank"],
        "rope_dim": config["qk_rope_head_dim"],
        "value_dim": config["v_head_dim"],
    }


def _window(config: Config, family: str) -> Config | None:
    layers = sliding = config["num_hidden_layers"]
    tokens = config.get("sliding_window", 4096 if family == "Mistral" else None)
    if family in ("Llama", *LATENT) or ("Qwen" in family and not config.get("use_sliding_window")):
        return None
    if kinds := config.get("layer_types"):
        sliding = sum(kind == "sliding_attention" for kind in kinds)
    elif family == "Gemma3":
        sliding -= layers // config.get("sliding_window_pattern", 6)
    elif family in ("Qwen2", "Qwen3"):
        sliding -= config["max_window_layers"]
    return {"tokens": tokens, "share": sliding / layers} if tokens and sliding > 0 else None


def read_context(folder: Path) -> int:
    """The most tokens that a worker allows a request, by default."""
    config = _read(folder)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    try:
        most = int(config["max_position_embeddings"])
        if rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor"):
            original = rope.get("original_max_position_embeddings", most)
            most = max(most, int(original * rope["factor"]))
        return most
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{folder / 'config.json'} states no context length: {error}") from None

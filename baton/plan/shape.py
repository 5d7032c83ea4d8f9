"""The sizes of a model that decide its cost, read from its configuration without torch."""

from pathlib import Path
from typing import Annotated

import msgspec

from common.models.checkpoint import check_supported, read_json

Size = Annotated[int, msgspec.Meta(gt=0)]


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

    @property
    def layer_weights(self) -> int:
        """In all layers. Each token multiplies by each of them."""
        attention = 2 * (self.query_heads + self.kv_heads) * self.head_dim
        return self.layers * self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def embedding_bytes(self) -> int:
        """Of one table. Quantization leaves it in 16 bits."""
        return self.vocab_size * self.hidden_size * max(self.weight_bytes, 2)

    @property
    def bytes_read(self) -> int:
        """By every step: the layers and the output head."""
        return self.layer_weights * self.weight_bytes + self.embedding_bytes

    @property
    def bytes_stored(self) -> int:
        return self.bytes_read + (0 if self.tied_embeddings else self.embedding_bytes)

    @property
    def kv_token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * self.kv_bytes

    @property
    def attention_width(self) -> int:
        """Attending from one token to another takes arithmetic in proportion to this."""
        return self.layers * self.query_heads * self.head_dim


def read_shape(folder: Path, weight_bytes: int | None = None, kv_bytes: int = 2) -> Shape:
    """`weight_bytes` defaults to the checkpoint's on a GPU: 1 if it is quantized, else 2."""
    check_supported(folder)
    config = read_json(folder / "config.json")
    try:
        heads = config["num_attention_heads"]
        sizes = {
            "layers": config["num_hidden_layers"],
            "hidden_size": config["hidden_size"],
            "intermediate_size": config["intermediate_size"],
            "query_heads": heads,
            "kv_heads": config.get("num_key_value_heads") or heads,
            "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
            "vocab_size": config["vocab_size"],
            "tied_embeddings": bool(config.get("tie_word_embeddings")),
            "weight_bytes": weight_bytes or (1 if config.get("quantization_config") else 2),
            "kv_bytes": kv_bytes,
        }
        return msgspec.convert(sizes, Shape)
    except KeyError as name:
        raise ValueError(f"{folder / 'config.json'} lacks {name}") from None
    except (msgspec.ValidationError, TypeError, ZeroDivisionError) as error:
        raise ValueError(f"{folder / 'config.json'} has an impossible size: {error}") from None


def read_context(folder: Path) -> int:
    """The most tokens that a worker allows a request, by default."""
    config = read_json(folder / "config.json")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    try:
        most = int(config["max_position_embeddings"])
        if rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor"):
            original = rope.get("original_max_position_embeddings", most)
            most = max(most, int(original * rope["factor"]))
        slides = config.get("use_sliding_window", config.get("model_type") == "mistral")
        return min(most, int(config.get("sliding_window") or most)) if slides else most
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{folder / 'config.json'} states no context length: {error}") from None

"""AutoGPTQ's and GPTQModel's layout: integers of four or eight bits, several inputs to a word."""

from dataclasses import dataclass

from common.loader.quant.base import (
    EVERY_LAYER,
    Config,
    Matrix,
    Quantization,
    WeightFormat,
    ignored_in,
    integer_codes,
    unsupported,
)
from common.loader.quant.stored import FLOATS, INT32, StoredLayer

ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
"""By `checkpoint_format`. The first version stores each zero point less one."""


@dataclass(frozen=True)
class Gptq(WeightFormat):
    zero_offset: int = 1

    tensors = "qweight", "qzeros", "scales", "g_idx"

    def read(self, layer: StoredLayer) -> Matrix:
        (outputs, inputs), groups, each = layer.shape, layer.groups(self.group), 32 // self.bits
        words = layer.tensor("qweight", INT32, (-(-inputs // each), outputs)).T
        scale = layer.tensor("scales", FLOATS, (groups, outputs)).T
        zero_words = layer.tensor("qzeros", INT32, (groups, -(-outputs // each))).T
        zeros, middle = layer.unpack_rows(zero_words, self.bits), 1 << self.bits - 1
        # Symmetric layers store the middle of the range, by either version's convention.
        if not self.zeros and not ((zeros == middle - 1).all() or (zeros == middle).all()):
            raise ValueError(f"{layer.name} has zero points, and config.json says sym")
        has_index = self.reordered or layer.get("g_idx") is not None
        group_of = layer.group_of("g_idx", self.group) if has_index else None
        if group_of is not None and not self.reordered:
            raise ValueError(f"{layer.name} has reordered groups, and config.json lacks desc_act")
        return Matrix(
            layer.unpack_columns(words, self.bits),
            layer.take(scale),
            zeros + self.zero_offset & 2 * middle - 1 if self.zeros else None,
            group_of=group_of,
        )


def read_config(config: Config) -> Quantization:
    """`dynamic` maps regular expressions to other settings, or after `-:` to no quantization."""
    if config.get("adapter"):
        raise unsupported("an adapter beside GPTQ's weights")
    if (words := config.get("pack_dtype") or "int32") != "int32":
        raise unsupported(f"GPTQ's words of {words}", "of int32")
    rules, ignored = {}, ignored_in(config) + ([] if config.get("lm_head") else ["lm_head"])
    for pattern, changes in (config.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            ignored.append(f"re:{pattern.removeprefix('-:')}")
        else:
            rules[f"re:{pattern.removeprefix('+:')}"] = _format(config | changes)
    return Quantization({**rules, EVERY_LAYER: _format(config)}, ignored)


def _format(config: Config) -> Gptq:
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if config.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ZERO_OFFSETS:
        raise unsupported(f"GPTQ's layout {layout}", " and ".join(ZERO_OFFSETS))
    group = max(config.get("group_size", 128), 0)
    return Gptq(
        integer_codes(config["bits"]),
        group,
        zeros=not config.get("sym"),
        reordered=bool(group and config.get("desc_act")),
        zero_offset=ZERO_OFFSETS[layout],
    )

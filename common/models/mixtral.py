"""Mistral with a mixture of experts in every layer."""

from common.kernels.interface import Gating
from common.layers.blocks import BuildContext, Layer, MoE, SelfAttention
from common.models.config import ModelSpec
from common.models.decoder import Decoder

MIXTURE = "block_sparse_moe"


class Mixtral(Decoder[Layer]):
    @staticmethod
    def layer(build: BuildContext, name: str, index: int) -> Layer:
        spec, load, mlp = build.spec, build.load, f"{name}.{MIXTURE}"
        before = build.norm(f"{name}.input_layernorm")
        attention = SelfAttention(build, f"{name}.self_attn", index, before)
        gate = load.tensor(f"{mlp}.gate.weight", spec.experts, spec.hidden_size)
        sizes = spec.experts, spec.intermediate_size, spec.hidden_size
        experts = load.experts(f"{mlp}.experts", *sizes, parts=("w1", "w3", "w2"))
        norm = build.norm(f"{name}.post_attention_layernorm")
        gating = Gating(gate, spec.config.num_experts_per_tok)
        return Layer(attention, MoE(build, norm, gating, experts))

    @staticmethod
    def spellings(spec: ModelSpec, name: str) -> list[str]:
        """As published, and as transformers holds it."""
        return [name, name.replace(MIXTURE, "mlp")] if MIXTURE in name else [name]

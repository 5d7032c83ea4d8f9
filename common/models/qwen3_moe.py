"""Qwen3 with a mixture of experts in some or all layers."""

from common.kernels.interface import Gating
from common.layers.blocks import BuildContext, GatedMlp, Layer, MoE, SelfAttention
from common.models.decoder import Decoder


class Qwen3Moe(Decoder[Layer]):
    @staticmethod
    def layer(build: BuildContext, name: str, index: int) -> Layer:
        config, count, hidden = build.spec.config, build.spec.experts, build.spec.hidden_size
        before = build.norm(f"{name}.input_layernorm")
        attention = SelfAttention(build, f"{name}.self_attn", index, before)
        mlp, norm = f"{name}.mlp", build.norm(f"{name}.post_attention_layernorm")
        if not count or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return Layer(attention, GatedMlp(build, mlp, norm))
        gate = build.load.tensor(f"{mlp}.gate.weight", count, hidden)
        gating = Gating(gate, config.num_experts_per_tok, renormalize=config.norm_topk_prob)
        experts = build.load.experts(f"{mlp}.experts", count, config.moe_intermediate_size, hidden)
        return Layer(attention, MoE(build, norm, gating, experts))

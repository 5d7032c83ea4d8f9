"""Qwen3 with a mixture of experts in some or all layers."""

from common.kernels.interface import Gating
from common.layers.blocks import GatedMlp, Kit, Layer, Mixture, SelfAttention
from common.models.decoder import Decoder


class Qwen3Moe(Decoder[Layer]):
    @staticmethod
    def layer(kit: Kit, name: str, index: int) -> Layer:
        config, count, hidden = kit.spec.config, kit.spec.experts, kit.spec.hidden_size
        before = kit.norm(f"{name}.input_layernorm")
        attention = SelfAttention(kit, f"{name}.self_attn", index, before)
        mlp, norm = f"{name}.mlp", kit.norm(f"{name}.post_attention_layernorm")
        if not count or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return Layer(attention, GatedMlp(kit, mlp, norm))
        gate = kit.load.tensor(f"{mlp}.gate.weight", count, hidden)
        gating = Gating(gate, config.num_experts_per_tok, renormalize=config.norm_topk_prob)
        experts = kit.load.experts(f"{mlp}.experts", count, config.moe_intermediate_size, hidden)
        return Layer(attention, Mixture(kit, norm, gating, experts))

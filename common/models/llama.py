"""Llama, Mistral, Qwen2 and Qwen3, which differ only in biases, windows and norms of Q and K."""

from common.kernels.cpu import CpuKernels
from common.kernels.interface import Kernels
from common.layers.blocks import BuildContext, GatedMlp, Layer, SelfAttention
from common.loader.loader import Loader
from common.models.config import ModelSpec
from common.models.decoder import EMBEDDING, HEAD, Decoder

__all__ = ["EMBEDDING", "HEAD", "Block", "Llama"]


class Block(Layer):
    """A layer, with each of its weights by name."""

    def __init__(
        self,
        spec: ModelSpec,
        load: Loader,
        name: str,
        kernels: Kernels | None = None,
        index: int = 0,
    ) -> None:
        build = BuildContext(spec, load, kernels or CpuKernels())
        self.attention_norm = build.norm(f"{name}.input_layernorm")
        self.mlp_norm = build.norm(f"{name}.post_attention_layernorm")
        attention = SelfAttention(build, f"{name}.self_attn", index, self.attention_norm)
        mlp = GatedMlp(build, f"{name}.mlp", self.mlp_norm)
        super().__init__(attention, mlp)
        self.qkv, self.qk_norms = attention.qkv, attention.qk_norms
        self.output, self.gate_up, self.down = (
            attention.output.linear,
            mlp.gate_up,
            mlp.output.linear,
        )


class Llama(Decoder[Block]):
    @staticmethod
    def layer(build: BuildContext, name: str, index: int) -> Block:
        return Block(build.spec, build.load, name, build.kernels, index)

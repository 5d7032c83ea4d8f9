"""Llama, Mistral, Qwen2 and Qwen3, which differ only in biases and the norms of Q and K."""

from collections.abc import Callable

import torch
from torch import Tensor

from common.kernels.interface import Attention, Kernels, KVCache, Linear
from common.models.layers import Loader
from common.models.spec import ModelSpec

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Block:
    def __init__(self, spec: ModelSpec, load: Loader, name: str) -> None:
        hidden, inner, dim = spec.hidden_size, spec.intermediate_size, spec.head_dim
        attention, mlp, eps = f"{name}.self_attn", f"{name}.mlp", spec.norm_eps
        heads = {"q": spec.query_heads, "k": spec.kv_heads, "v": spec.kv_heads}
        qkv = {f"{attention}.{part}_proj": count for part, count in heads.items()}
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        mixed = spec.query_heads * dim

        self.attention_norm = load.norm(f"{name}.input_layernorm", hidden, eps)
        self.qkv = load.column_linear(qkv, dim, hidden, spec.qkv_bias)
        self.qk_norms = (
            (load.norm(f"{attention}.q_norm", dim, eps), load.norm(f"{attention}.k_norm", dim, eps))
            if spec.qk_norm
            else None
        )
        self.output = load.row_linear(f"{attention}.o_proj", hidden, mixed, spec.output_bias)
        self.mlp_norm = load.norm(f"{name}.post_attention_layernorm", hidden, eps)
        self.gate_up = load.column_linear(gate_up, 1, hidden, spec.mlp_bias)
        self.down = load.row_linear(f"{mlp}.down_proj", hidden, inner, spec.mlp_bias)


class DenseModel:
    capturable = True

    def __init__(self, spec: ModelSpec, load: Loader, kernels: Kernels) -> None:
        if spec.query_heads % load.shard.size:
            raise ValueError(
                f"{spec.query_heads} query heads cannot be split among {load.shard.size} ranks"
            )
        self.spec, self.kernels, self.ranks = spec, kernels, load.ranks
        self.query_heads = load.shard.count(spec.query_heads)
        self.kv_heads = load.shard.count(spec.kv_heads)
        self.embedding, head = _load_tables(spec, load)
        self.head = Linear(head)
        self.blocks = [Block(spec, load, f"model.layers.{i}") for i in range(spec.layers)]
        self.norm = load.norm("model.norm", spec.hidden_size, spec.norm_eps)

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        return self.spec.layers, 2, page_size, self.kv_heads, self.spec.head_dim

    def cache_on(self, pool: Tensor, positions: int) -> KVCache:
        return KVCache(pool, self.spec.rope_table(positions).to(pool.device), self.query_heads)

    def forward(
        self,
        x: Tensor,
        attend: Attention,
        keep: Tensor | None = None,
        cached: Callable[[int], None] = lambda layers: None,
    ) -> Tensor:
        """From embedded tokens to the last hidden state of those at the indices `keep`.

        `cached` is told each time that one more layer's keys and values have been written.
        """
        kernels = self.kernels
        for layer, block in enumerate(self.blocks):
            qkv = kernels.norm_linear(x, block.attention_norm, block.qkv)
            mixed = attend(layer, qkv, block.qk_norms)
            cached(layer + 1)
            if keep is not None and block is self.blocks[-1]:
                # From here on, a token matters only if the one after it is to be drawn.
                x, mixed = x[keep], mixed[keep]
                if not len(keep):
                    break
            kernels.linear_add(mixed, block.output, x)
            inner = kernels.norm_gated_linear(x, block.mlp_norm, block.gate_up)
            kernels.linear_add(inner, block.down, x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.norm_linear(hidden, self.norm, self.head)


def _load_tables(spec: ModelSpec, load: Loader) -> tuple[Tensor, Tensor]:
    """The embedding and the head.

    As in transformers, a tied table may be stored under either name, and two that differ are
    kept apart whatever the configuration says.
    """
    names = [EMBEDDING, HEAD]
    if spec.tied_embeddings:
        names = [name for name in names if load.weights.stores(name)] or [EMBEDDING]
    tables = [load.table(name, spec.vocab_size, spec.hidden_size) for name in names]
    if spec.tied_embeddings and len(tables) == 2 and torch.equal(*tables):
        tables.pop()
    return tables[0], tables[-1]

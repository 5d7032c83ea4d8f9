"""Attention for one step: write the cache, then attend to decode rows and to chunks."""

from dataclasses import dataclass

from torch import Tensor

from common.kernels.cuda.flash import ChunkAttention
from common.kernels.cuda.inputs import Inputs
from common.kernels.cuda.kv_write import rotate_and_cache
from common.kernels.cuda.paged import attend
from common.kernels.cuda.tiles import chunk_tile, decode_tile
from common.kernels.interface import KVCache, Norm


@dataclass(frozen=True)
class CudaAttention:
    cache: KVCache
    inputs: Inputs[Tensor]
    counters: Tensor
    flash: ChunkAttention | None = None
    decodes: int = 0
    """The tokens that come before those of `flash`."""

    def __call__(self, layer: int, qkv: Tensor, qk_norms: tuple[Norm, Norm] | None) -> Tensor:
        cache, inputs = self.cache, self.inputs
        rotate_and_cache(cache, layer, qkv, qk_norms, inputs.positions, inputs.token_pages)
        out = qkv.new_empty(len(qkv), cache.query_heads, cache.head_dim)
        if len(items := inputs.decode_items):
            tile = decode_tile(cache, len(qkv))
            attend(cache, layer, qkv, items, inputs.pages, out, tile, self.counters)
        if len(items := inputs.chunk_items):
            attend(cache, layer, qkv, items, inputs.pages, out, chunk_tile(cache.group))
        if self.flash:
            self.flash(layer, qkv[self.decodes :], out[self.decodes :])
        return out.flatten(1)

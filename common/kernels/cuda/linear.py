"""The linear layers of the kernel interface, each by the kernel that suits its size."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from common.kernels.cuda.block_gemm import BlockTile, block_gemm
from common.kernels.cuda.gemm import gemm
from common.kernels.cuda.gemv import GemvTile, gemv
from common.kernels.cuda.int4_gemm import Int4Tile, int4_gemm
from common.kernels.cuda.lora import add_low_rank
from common.kernels.cuda.moe.experts import add_grouped, add_sorted, add_streamed
from common.kernels.cuda.moe.gating import (
    COUNT_STRIDE,
    FEW_TOKENS,
    ExpertTokens,
    Norming,
    choose,
    few_logits,
    list_members,
    new_members,
)
from common.kernels.cuda.moe.gemm import ExpertTile
from common.kernels.cuda.moe.tiles import ROUTER_TILE, ExpertTiles, expert_tiles
from common.kernels.cuda.packed import unpacked_product
from common.kernels.cuda.pointwise import gate, rms_norm, rms_norm_quantized
from common.kernels.cuda.quantize import input_of, new_activations, quantize
from common.kernels.cuda.tiles import LinearTile, ends_groups, linear_tile
from common.kernels.interface import (
    FP8,
    Activation,
    Experts,
    Gating,
    Linear,
    LowRank,
    Norm,
    Quantized,
    Routing,
)

Output = TypeVar("Output", bound=Tensor | Quantized)

MOST_EXPERTS = 1024
"""In a layer, on one rank."""


class CudaKernels:
    def __init__(self, device: torch.device, num_sms: int) -> None:
        self.num_sms = num_sms
        # Inputs are split only while there are fewer tiles than this.
        self._counters = torch.zeros(8 * num_sms, dtype=torch.int32, device=device)
        self._expert_counts = self._counters.new_zeros(MOST_EXPERTS * COUNT_STRIDE.value)
        # One of each shape of layer that has been run.
        self._linears: dict[object, tuple[Linear, bool]] = {}
        self._experts: dict[object, tuple[int, int, Experts]] = {}

    def warm_up_sizes(self, most: int) -> list[int]:
        """Steps of these sizes compile all that the layers run so far need for up to `most`."""
        smallest: dict[object, int] = {}
        for size in *range(1, min(most, 256)), *range(256, most, 16), most:
            for shape, (linear, gated) in self._linears.items():
                smallest.setdefault((shape, linear_tile(size, linear, self.num_sms, gated)), size)
            for shape, layer in self._experts.items():
                tiles = expert_tiles(size, *layer, self.num_sms)
                smallest.setdefault((shape, size > FEW_TOKENS, tiles), size)
        return sorted(set(smallest.values()))

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        if tile := self._tile(len(x), linear):
            return self.fused(x, norm, linear, x.new_empty(len(x), len(linear.weight)), tile)
        return library_product(rms_norm(x, norm), linear)

    def norm_gated_linear(
        self,
        x: Tensor,
        norm: Norm,
        linear: Linear,
        activation: Activation = "silu",
        consumer: Linear | None = None,
    ) -> Tensor | Quantized:
        if not (tile := self._tile(len(x), linear, gated=True)):
            return gate(library_product(rms_norm(x, norm), linear), activation)
        quantizes = consumer is not None and consumer.groups > 1 and ends_groups(tile)
        out = new_activations(x, len(x), len(linear.weight) // 2, quantizes)
        return self.fused(x, norm, linear, out, tile, activation)

    def linear_add(self, x: Tensor | Quantized, linear: Linear, residual: Tensor) -> None:
        if tile := self._tile(len(x), linear):
            self.fused(x, None, linear, residual, tile)
        elif isinstance(x, Tensor) and linear.weight.dtype == x.dtype and linear.bias is None:
            residual.addmm_(x, linear.weight.T)
        else:
            residual += library_product(x, linear)

    def linear(self, x: Tensor | Quantized, linear: Linear) -> Tensor:
        if tile := self._tile(len(x), linear):
            out = linear.weight.new_empty(len(x), len(linear.weight), dtype=x.dtype)
            return self.fused(x, None, linear, out, tile, add=False)
        return library_product(x, linear)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm)

    def add_low_rank(self, change: LowRank, out: Tensor, activation: Activation | None) -> Tensor:
        return add_low_rank(change, out, activation)

    def as_input(self, x: Tensor, linear: Linear) -> Tensor | Quantized:
        return input_of(linear, x)

    def route(self, x: Tensor, gating: Gating) -> Routing:
        return choose(self.router_logits(x.contiguous(), gating), gating, None)

    def norm_route(
        self, x: Tensor, norm: Norm, gating: Gating, consumer: Experts
    ) -> tuple[Tensor | Quantized, Routing]:
        choices, spread = gating.top_k + gating.shared, gating.routed + gating.shared
        tiles = expert_tiles(len(x), choices, spread, consumer, self.num_sms)
        streamed = isinstance(tiles[0], GemvTile)
        members = None if streamed else new_members(self._expert_counts, consumer, len(x))
        if len(x) > FEW_TOKENS:
            normed = rms_norm(x, norm)
            return normed, choose(self.router_logits(normed, gating), gating, members)
        x = x.contiguous()
        out = new_activations(x, len(x), x.shape[1], consumer.gate_up.groups > 1 and not streamed)
        logits, squares = few_logits(x, norm, gating.weight)
        return out, choose(logits, gating, members, Norming(x, norm, squares, out))

    def experts_add(
        self,
        x: Tensor | Quantized,
        routing: Routing,
        experts: Experts,
        residual: Tensor,
        tiles: ExpertTiles | None = None,
    ) -> None:
        sizes, quantized = (routing.experts.shape[1], routing.spread), isinstance(x, Quantized)
        self._experts[_kind(experts.gate_up), _kind(experts.down), sizes] = *sizes, experts
        layer = routing, experts, residual
        match tiles or expert_tiles(len(x), *sizes, experts, self.num_sms, quantized):
            case GemvTile() as up, GemvTile() as down:
                assert isinstance(x, Tensor), "these kernels take 16 bits"
                add_streamed(x, *layer, up, down)
            case ExpertTile() as up, ExpertTile() as down:
                add_grouped(x, *layer, self._members(routing, experts), up, down)
            case BlockTile() as up, BlockTile() as down:
                add_sorted(x, *layer, self._members(routing, experts), up, down)

    def router_logits(self, x: Tensor, gating: Gating) -> Tensor:
        if len(x) <= FEW_TOKENS:
            return few_logits(x, None, gating.weight)[0]
        out = x.new_empty(len(x), len(gating.weight), dtype=torch.float32)
        return self.fused(x, None, Linear(gating.weight), out, ROUTER_TILE, add=False)[:, None]

    def _members(self, routing: Routing, experts: Experts) -> ExpertTokens:
        if routing.members is not None:
            return ExpertTokens(self._expert_counts, routing.members, experts.first)
        members = new_members(self._expert_counts, experts, len(routing.experts))
        list_members(routing, members)
        return members

    def _tile(self, tokens: int, linear: Linear, gated: bool = False) -> LinearTile | None:
        self._linears[_kind(linear), gated] = linear, gated
        return linear_tile(tokens, linear, self.num_sms, gated)

    def fused(
        self,
        x: Tensor | Quantized,
        norm: Norm | None,
        linear: Linear,
        out: Output,
        tile: LinearTile,
        activation: Activation = "silu",
        add: bool = True,
    ) -> Output:
        """A layer without a norm adds to `out`, unless told not to."""
        add = add and not norm
        if isinstance(tile, GemvTile):
            assert isinstance(x, Tensor) and isinstance(out, Tensor), "one token stays in 16 bits"
            gemv(x.contiguous(), norm, linear, out, add, tile, activation)
            return out
        if norm:
            assert isinstance(x, Tensor)
            x = rms_norm_quantized(x, norm) if linear.groups > 1 else rms_norm(x, norm)
        if isinstance(tile, BlockTile):
            block_gemm(quantize(x), linear, out, add, tile, self._counters, activation)
        elif isinstance(tile, Int4Tile):
            assert isinstance(x, Tensor) and isinstance(out, Tensor), "only FP8 weights take FP8"
            x = linear.in_order(x).contiguous()
            int4_gemm(x, linear, out, add, tile, self._counters, activation)
        else:
            x = linear.in_order(x) if isinstance(x, Tensor) else x
            gemm(input_of(linear, x), linear, out, add, tile, self._counters, activation)
        return out


def _kind(linear: Linear) -> tuple[object, ...]:
    """Layers of one kind share their compiled kernels."""
    packed = linear.packing and (linear.packing.codes, linear.packing.group)
    return linear.weight.shape, linear.groups, linear.block_rows, packed


def library_product(x: Tensor | Quantized, linear: Linear) -> Tensor:
    assert isinstance(x, Tensor), "weights with groups of scales have kernels of their own"
    if linear.packing:
        return unpacked_product(x, linear)
    if linear.scale is None:
        return F.linear(x, linear.weight, linear.bias)
    import sgl_kernel

    # Many tokens are bound by arithmetic, which is twice as fast with FP8 on both sides.
    x = x.contiguous()
    quantized, scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)
    sgl_kernel.sgl_per_token_quant_fp8(x, quantized, scales)
    return sgl_kernel.fp8_scaled_mm(
        quantized, linear.weight.T, scales, linear.scale, x.dtype, linear.bias
    )

"""The linear layers of the kernel interface, each by the kernel that suits its size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from common.kernels.cuda.expert_tiles import expert_tile, router_tile, stream_tile, streams
from common.kernels.cuda.experts import add_grouped, add_streamed, new_counts
from common.kernels.cuda.gemm import GemmTile, gemm
from common.kernels.cuda.gemv import GemvTile, gemv
from common.kernels.cuda.pointwise import gate, rms_norm
from common.kernels.cuda.tiles import linear_tile
from common.kernels.interface import FP8, Activation, Experts, Gating, Linear, Norm


class CudaKernels:
    def __init__(self, device: torch.device, processors: int) -> None:
        self.processors = processors
        # Inputs are split only while there are fewer tiles than this.
        self._counters = torch.zeros(8 * processors, dtype=torch.int32, device=device)
        self._expert_counts = new_counts(device)

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        if tile := linear_tile(len(x), linear, self.processors):
            return self.fused(x, norm, linear, x.new_empty(len(x), len(linear.weight)), tile)
        return library_product(rms_norm(x, norm), linear)

    def norm_gated_linear(
        self, x: Tensor, norm: Norm, linear: Linear, activation: Activation = "silu"
    ) -> Tensor:
        if tile := linear_tile(len(x), linear, self.processors):
            out = x.new_empty(len(x), len(linear.weight) // 2)
            return self.fused(x, norm, linear, out, tile, activation)
        return gate(library_product(rms_norm(x, norm), linear), activation)

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        if tile := linear_tile(len(x), linear, self.processors):
            self.fused(x, None, linear, residual, tile)
        elif linear.scale is None and linear.bias is None:
            residual.addmm_(x, linear.weight.T)
        else:
            residual += library_product(x, linear)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if tile := linear_tile(len(x), linear, self.processors):
            out = x.new_empty(len(x), len(linear.weight))
            return self.fused(x, None, linear, out, tile, add=False)
        return library_product(x, linear)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm)

    def experts_add(self, x: Tensor, gating: Gating, experts: Experts, residual: Tensor) -> None:
        x, (_, hidden, inner) = x.contiguous(), experts.down.shape
        layer = x, self.router_logits(x, gating), gating, experts, residual
        if streams(*(load := (len(x), gating.chosen, len(gating.weight)))):
            add_streamed(*layer, stream_tile(hidden, 2), stream_tile(inner, gating.chosen))
        else:
            up = expert_tile(*load, hidden, experts.gate_up_scale)
            down = expert_tile(*load, inner, experts.down_scale)
            add_grouped(*layer, up, down, self._expert_counts)

    def router_logits(self, x: Tensor, gating: Gating) -> Tensor:
        """In float32, since rounding them would make ties."""
        out = x.new_empty(len(x), len(gating.weight), dtype=torch.float32)
        return self.fused(x, None, Linear(gating.weight), out, router_tile(*x.shape), add=False)

    def fused(
        self,
        x: Tensor,
        norm: Norm | None,
        linear: Linear,
        out: Tensor,
        tile: GemvTile | GemmTile,
        activation: Activation = "silu",
        add: bool = True,
    ) -> Tensor:
        """A layer without a norm adds to `out`, unless told not to."""
        add = add and not norm
        if isinstance(tile, GemvTile):
            gemv(x.contiguous(), norm, linear, out, add, tile, activation)
        else:
            x = rms_norm(x, norm) if norm else x.contiguous()
            gemm(x, linear, out, add, tile, self._counters, activation)
        return out


def library_product(x: Tensor, linear: Linear) -> Tensor:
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

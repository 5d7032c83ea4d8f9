"""The GPU's layers of experts against the plain torch ones in float32."""

from dataclasses import fields, is_dataclass, replace

import pytest
import torch

from common.kernels.cpu import CpuKernels
from common.kernels.interface import Experts, Gating, Linear, Norm, Routing
from tests.gpu.test_kernels import (
    DEVICE,
    DTYPE,
    PACKINGS,
    PROCESSORS,
    assert_close,
    quantized,
    random_packed,
    rounded,
)

pytestmark = pytest.mark.gpu

LAYERS = {
    "softmax": (1536, 384, 32, None, {"top_k": 4}),
    "grouped-fp8-blocks": (
        *(256, 384, 48, "fp8-blocks"),
        {"top_k": 6, "scoring": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5},
    ),
    "shared-fp8-blocks": (1152, 256, 16, "fp8-blocks", {"top_k": 4, "shared": 1, "scale": 2.5}),
    "shared-fp8-groups": (256, 256, 8, "fp8-groups", {"top_k": 2, "shared": 2}),
    "int4": (1152, 384, 16, "int4-zeros", {"top_k": 4, "shared": 1}),
    "reordered": (256, 192, 8, "int4-reordered", {"top_k": 2}),
    "nvfp4": (320, 192, 16, "nvfp4", {"top_k": 4}),
    "gated-shared": (512, 256, 32, "fp8-blocks", {"top_k": 4, "shared": 1, "gates_shared": True}),
    "biased": (320, 192, 16, "mxfp4", {"top_k": 4}),
    "biased-16": (256, 128, 8, None, {"top_k": 2}),
    "scaled-gelu": (256, 176, 16, None, {"top_k": 4}),
    "weighs-input": (
        *(256, 128, 8, None),
        {"top_k": 1, "shared": 1, "scoring": "sigmoid", "renormalize": False},
    ),
    "uneven-fp8": (
        *(1168, 80, 30, "fp8"),
        {"top_k": 3, "groups": 3, "top_groups": 2, "renormalize": False},
    ),
}
"""Hidden size, inner size, experts, the format, and the gating."""


@pytest.fixture
def kernels():
    from common.kernels.cuda.linear import CudaKernels

    torch.manual_seed(3)  # With it, no token's choice of experts is within rounding of a tie.
    return CudaKernels(DEVICE, PROCESSORS)


def noise(*shape, scale=1.0):
    """Drawn on the CPU, so that no GPU's generator brings a tie between experts."""
    return (torch.randn(shape) * scale).to(DTYPE)


def random_weights(experts, rows, inputs, kind):
    if kind in PACKINGS:
        linear = random_packed(experts * rows, inputs, kind, "cpu")
        if linear.packing.order is None:
            return linear
        order = torch.rand(experts, inputs).argsort().int()
        return replace(linear, packing=replace(linear.packing, order=order))
    weight = noise(experts * rows, inputs, scale=inputs**-0.5)
    return quantized(weight, kind) if kind else Linear(weight)


def random_layer(name):
    """The last layer is a rank's that has only some of the experts."""
    hidden, inner, count, kind, gating = LAYERS[name]
    first, ours = (10, 12) if name == "uneven-fp8" else (0, count + gating.get("shared", 0))
    bias = torch.randn(count) / 4 - 0.5 if gating.get("scoring") == "sigmoid" else None
    gate_up = random_weights(ours, 2 * inner, hidden, kind)
    down = random_weights(ours, hidden, inner, kind)
    weight = noise(count + gating.get("gates_shared", 0), hidden, scale=hidden**-0.5)
    gating, experts = Gating(weight, bias=bias, **gating), Experts(ours, gate_up, down, first)
    if name.startswith("biased"):
        gating = replace(gating, logit_bias=noise(count))
        experts = replace(
            experts,
            gate_up=replace(gate_up, bias=noise(len(gate_up.weight), scale=4)),
            down=replace(down, bias=noise(len(down.weight))),
            activation="clamped_swiglu",
        )
    if name == "scaled-gelu":
        gating = replace(gating, expert_scales=torch.rand(count) + 0.5)
        experts = replace(experts, activation="gelu_tanh")
    return gating, replace(experts, weighs_input=name == "weighs-input")


def converted(parts, convert):
    if not is_dataclass(parts):
        return convert(parts) if torch.is_tensor(parts) else parts
    return type(parts)(*(converted(getattr(parts, each.name), convert) for each in fields(parts)))


def on_device(parts):
    return converted(parts, lambda tensor: tensor.to(DEVICE))


def exact(parts):
    return converted(parts, lambda tensor: tensor.float() if tensor.dtype == DTYPE else tensor)


def streams(tokens, layer):
    from common.kernels.cuda.moe.tiles import GemvTile, expert_tiles

    gating, experts = layer
    sizes = gating.top_k + gating.shared, gating.routed + gating.shared
    return isinstance(expert_tiles(tokens, *sizes, experts, PROCESSORS)[0], GemvTile)


def add(kernels, x, gating, experts, residual):
    kernels.experts_add(x, kernels.route(x, gating), experts, residual)


class Rounding(CpuKernels):
    """Rounds the inputs of layers with groups of scales, as the GPU does for many tokens."""

    def linear(self, x, linear):
        return super().linear(rounded(x) if linear.groups > 1 else x, linear)


@pytest.mark.parametrize("tokens", [1, 2, 9, 100, 250, 700])
@pytest.mark.parametrize("name", LAYERS)
def test_experts(kernels, poisoned, name, tokens):
    layer = random_layer(name)
    x = noise(tokens, LAYERS[name][0])
    x[tokens // 2 :] += x[-1] * 2  # Some experts get several tiles, and others none.
    x[tokens // 2 :] /= 2
    expected = noise(*x.shape, scale=0.02).float()
    residual = expected.to(DEVICE, DTYPE)
    in_fp8 = expected.clone()
    add(CpuKernels(), x.float(), *map(exact, layer), expected)
    add(kernels, x.to(DEVICE), *map(on_device, layer), residual)
    if layer[1].down.groups <= 1 or streams(tokens, layer):
        return assert_close(residual, expected, 1e-2)
    # The slightest difference can round an inner value to the next FP8 one. So the error is held
    # to that of the same rounding in float32.
    add(Rounding(), x.float(), *map(exact, layer), in_fp8)
    ours, theirs = (
        (y - expected).norm(dim=1) / expected.norm(dim=1) for y in (residual.cpu(), in_fp8)
    )
    assert ours.mean() < 1.1 * theirs.mean()
    assert ours.max() < 1.3 * theirs.max()


@pytest.mark.parametrize("name", ["int4", "reordered", "nvfp4", "biased"])
def test_an_experts_last_tile_may_be_half_or_whole(kernels, poisoned, name):
    from common.kernels.cuda.moe.tiles import expert_tiles

    _, experts = random_layer(name)
    counts = torch.tensor([384, 385, 256, 257, 128, 129, 0, 1025])  # Four for each choice.
    chosen = torch.arange(8).repeat_interleave(counts).view(2, -1).T.int()
    routing = Routing(chosen[torch.randperm(len(chosen))].contiguous(), torch.rand(chosen.shape), 8)
    x = noise(len(chosen), LAYERS[name][0])
    tile, _ = expert_tiles(len(x), 2, routing.spread, experts, PROCESSORS)
    assert (tile.pairs, tile.halves) == (256, True)

    expected, got = torch.zeros(x.shape), torch.zeros_like(x, device=DEVICE)
    CpuKernels().experts_add(x.float(), routing, exact(experts), expected)
    kernels.experts_add(x.to(DEVICE), on_device(routing), on_device(experts), got)
    assert_close(got, expected, 1e-2)


@pytest.mark.parametrize("tokens", [1, 9, 100, 700])
@pytest.mark.parametrize("name", ["biased-16", "gated-shared", "uneven-fp8"])
def test_a_norm_along_with_the_routing(kernels, poisoned, name, tokens):
    gating, experts = map(on_device, random_layer(name))
    size = LAYERS[name][0]
    # With these tokens and gains the norm is exact, so both ways choose the same experts.
    x = noise(tokens, size).sign().to(DEVICE) * 2.0 ** torch.randint(-2, 6, (tokens, 1)).to(DEVICE)
    x, norm = x.to(DTYPE), Norm((1 + noise(size, scale=0.3)).to(DEVICE), 1e-12)
    expected, got = torch.zeros_like(x), torch.zeros_like(x)
    add(kernels, kernels.norm(x, norm), gating, experts, expected)
    kernels.experts_add(*kernels.norm_route(x, norm, gating, experts), experts, got)
    assert (got - expected).float().norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize("tokens", [2, 100, 700])
@pytest.mark.parametrize("name", ["softmax", "grouped-fp8-blocks"])
def test_rows_that_are_not_numbers_stay_so_and_harm_no_other(kernels, name, tokens):
    layer = [*map(on_device, random_layer(name))]
    x = noise(tokens, LAYERS[name][0]).to(DEVICE)
    clean, got = torch.zeros_like(x), torch.zeros_like(x)
    add(kernels, x, *layer, clean)
    x[1::4], x[3::4] = torch.nan, torch.inf
    add(kernels, x, *layer, got)
    assert torch.equal(got[::2], clean[::2])
    assert got[1::2].isnan().all()


@pytest.mark.parametrize("tokens", [1, 9, 700])
@pytest.mark.parametrize("name", ["softmax", "shared-fp8-blocks"])
def test_a_graph_of_overlapping_layers_gives_the_bits_of_one_layer_at_a_time(kernels, name, tokens):
    layers = [[*map(on_device, random_layer(name))] for _ in range(3)]
    hidden, graph = noise(tokens, LAYERS[name][0]).to(DEVICE), torch.cuda.CUDAGraph()
    norm = Norm(torch.ones_like(hidden[0]), 1e-6)

    def forward(x, between=lambda: None):
        for layer in layers:
            kernels.experts_add(*kernels.norm_route(x, norm, *layer), layer[1], x)
            between()

    forward(hidden)
    with torch.cuda.graph(graph):
        forward(hidden)
    for _ in range(5):
        expected = hidden.copy_(noise(*hidden.shape)).clone()
        forward(expected, torch.cuda.synchronize)
        graph.replay()
        assert torch.equal(hidden, expected)

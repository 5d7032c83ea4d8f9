"""The GPU's layers of experts against the plain torch ones in float32."""

from dataclasses import fields, replace

import pytest
import torch

from common.kernels.cpu import CpuKernels
from common.kernels.interface import FP8, FP8_MAX, Experts, Gating
from common.kernels.scales import SCALE_GROUP
from tests.gpu.test_kernels import DEVICE, DTYPE, PROCESSORS, assert_close

pytestmark = pytest.mark.gpu

LAYERS = {
    "softmax": (1536, 384, 32, None, {"chosen": 4}),
    "grouped-fp8-blocks": (
        *(256, 384, 48, SCALE_GROUP),
        {"chosen": 6, "scoring": "sigmoid", "groups": 4, "chosen_groups": 2, "scale": 2.5},
    ),
    "uneven-fp8": (
        *(1168, 80, 30, "rows"),
        {"chosen": 3, "groups": 3, "chosen_groups": 2, "renormalize": False},
    ),
}
"""Hidden size, inner size, experts, inputs to a scale, and the gating."""


@pytest.fixture
def kernels():
    from common.kernels.cuda.linear import CudaKernels

    torch.manual_seed(3)  # With it, no token's choice of experts is within rounding of a tie.
    return CudaKernels(DEVICE, PROCESSORS)


def noise(*shape, scale=1.0):
    """Drawn on the CPU, so that no GPU's generator brings a tie between experts."""
    return (torch.randn(shape) * scale).to(DTYPE)


def random_weights(experts, rows, inputs, group):
    weight = noise(experts, rows, inputs, scale=inputs**-0.5)
    if not group:
        return weight, None
    grouped = weight.view(experts, rows, -1, inputs if group == "rows" else group).float()
    scale = grouped.abs().amax(3) / FP8_MAX
    return (grouped / scale[..., None]).flatten(2).to(FP8), scale


def random_layer(name):
    """The last layer is a rank's that has only some of the experts."""
    hidden, inner, count, group, gating = LAYERS[name]
    first, ours = (10, 12) if name == "uneven-fp8" else (0, count)
    bias = torch.randn(count) / 4 - 0.5 if gating.get("scoring") == "sigmoid" else None
    gate_up, gate_up_scale = random_weights(ours, 2 * inner, hidden, group)
    down, down_scale = random_weights(ours, hidden, inner, group)
    return (
        Gating(noise(count, hidden, scale=hidden**-0.5), bias=bias, **gating),
        Experts(gate_up, down, gate_up_scale, down_scale, first),
    )


def converted(parts, convert):
    values = {field.name: getattr(parts, field.name) for field in fields(parts)}
    return replace(parts, **{k: convert(v) for k, v in values.items() if torch.is_tensor(v)})


def on_device(parts):
    return converted(parts, lambda tensor: tensor.to(DEVICE))


def exact(parts):
    return converted(parts, lambda tensor: tensor.float() if tensor.dtype == DTYPE else tensor)


@pytest.mark.parametrize("tokens", [1, 2, 9, 100, 250, 700])
@pytest.mark.parametrize("name", LAYERS)
def test_experts(kernels, poisoned, name, tokens):
    layer = random_layer(name)
    x = noise(tokens, LAYERS[name][0])
    x[tokens // 2 :] += x[-1] * 2  # Some experts get several tiles, and others none.
    x[tokens // 2 :] /= 2
    expected = noise(*x.shape, scale=0.02).float()
    residual = expected.to(DEVICE, DTYPE)
    CpuKernels().experts_add(x.float(), *map(exact, layer), expected)
    kernels.experts_add(x.to(DEVICE), *map(on_device, layer), residual)
    assert_close(residual, expected, 1e-2)


@pytest.mark.parametrize("tokens", [2, 100])
@pytest.mark.parametrize("name", ["softmax", "grouped-fp8-blocks"])
def test_rows_that_are_not_numbers_stay_so_and_harm_no_other(kernels, name, tokens):
    layer = [*map(on_device, random_layer(name))]
    x = noise(tokens, LAYERS[name][0]).to(DEVICE)
    clean, got = torch.zeros_like(x), torch.zeros_like(x)
    kernels.experts_add(x, *layer, clean)
    x[1::4], x[3::4] = torch.nan, torch.inf
    kernels.experts_add(x, *layer, got)
    assert torch.equal(got[::2], clean[::2])
    assert got[1::2].isnan().all()


@pytest.mark.parametrize("tokens", [1, 9, 700])
def test_a_graph_of_overlapping_layers_gives_the_bits_of_one_layer_at_a_time(kernels, tokens):
    layers = [[*map(on_device, random_layer("softmax"))] for _ in range(3)]
    hidden, graph = noise(tokens, LAYERS["softmax"][0]).to(DEVICE), torch.cuda.CUDAGraph()

    def forward(x, between=lambda: None):
        for layer in layers:
            kernels.experts_add(x, *layer, x)
            between()

    forward(hidden)
    with torch.cuda.graph(graph):
        forward(hidden)
    for _ in range(5):
        expected = hidden.copy_(noise(*hidden.shape)).clone()
        forward(expected, torch.cuda.synchronize)
        graph.replay()
        assert torch.equal(hidden, expected)

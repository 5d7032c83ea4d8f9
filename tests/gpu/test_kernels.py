"""Each GPU kernel against its plain torch counterpart in float32, on poisoned memory."""

import importlib
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from common.kernels import cpu
from common.kernels.interface import FP8, FP8_MAX, KVCache, Linear, Norm, scales_by_row
from common.kernels.noise import noise_keys
from common.kernels.packing import Packing, code_bits, pack
from common.kernels.scales import SCALE_GROUP
from common.step import BAD_TOKEN, Step
from common.wire.messages import Sampling

pytestmark = pytest.mark.gpu

DEVICE, DTYPE, PROCESSORS = "cuda", torch.bfloat16, 132


@pytest.fixture(scope="module")
def cuda():
    """The modules, which cannot be imported without Triton."""
    names = "attention", "flash", "inputs", "linear", "pointwise", "quantize", "sampling", "tiles"
    return SimpleNamespace(
        **{n: importlib.import_module(f"common.kernels.cuda.{n}") for n in names}
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(*shape):
    return torch.randn(shape, device=DEVICE).to(DTYPE)


def assert_close(got, expected, tolerance=8e-3):
    """Row by row, so that one wrong row cannot hide among many."""
    got, expected = got.float().cpu(), expected.float().cpu()
    assert got.shape == expected.shape
    error = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < tolerance


def quantized(weight, kind):
    """As FP8 with a scale for each row, group or block. The scales differ, so each matters."""
    outputs, inputs = weight.shape
    height = SCALE_GROUP if kind == "fp8-blocks" else 1
    width = inputs if kind == "fp8" else SCALE_GROUP
    largest = torch.max_pool2d(weight.float().abs()[None], (height, width), ceil_mode=True)[0]
    spread = scales_by_row(largest / FP8_MAX, outputs).repeat_interleave(width, 1)
    scale = largest / FP8_MAX * (0.5 + torch.rand_like(largest))
    return Linear((weight / spread).clamp(-FP8_MAX, FP8_MAX).to(FP8), None, scale)


PACKINGS = {
    "int4": ("int4", 128, torch.bfloat16),
    "int4-zeros": ("int4", 128, torch.float16),
    "int4-small-groups-zeros": ("int4", 32, torch.float32),
    "int4-reordered": ("int4", 64, torch.float16),
    "int8-zeros": ("int8", None, torch.bfloat16),
    "mxfp4": ("e2m1", 32, torch.bfloat16),
    "nvfp4": ("e2m1", 16, torch.bfloat16),
}
"""The codes, the group, which is a whole row if None, and the scales' type."""


def random_packed(rows, inputs, kind, device=DEVICE):
    codes, group, dtype = PACKINGS[kind]
    group, levels = group or inputs, 1 << code_bits(codes)
    shape = rows, -(-inputs // group)
    scale = (0.5 + torch.rand(shape, device=device)) * 3 / levels / inputs**0.5
    zeros = torch.randint(levels, shape, device=device).byte() if "zeros" in kind else None
    row_scale = 0.5 + torch.rand(rows, 1, device=device) if kind == "nvfp4" else None
    order = torch.randperm(inputs, device=device).int() if "reordered" in kind else None
    words = pack(torch.randint(levels, (rows, inputs), device=device).byte(), code_bits(codes))
    packing = Packing(codes, inputs, group, scale.to(dtype), zeros, row_scale, order)
    return Linear(words, packing=packing)


def random_linear(rows, inputs, kind):
    weight = noise(rows, inputs) / inputs**0.5
    linear = Linear(weight) if kind in ("plain", "bias") else quantized(weight, kind)
    return linear if kind == "plain" else replace(linear, bias=noise(rows))


def rounded(x):
    """To FP8 in groups, and back."""
    groups = x.float().unflatten(1, (-1, SCALE_GROUP))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-10) / FP8_MAX
    return ((groups / scales).to(FP8).float() * scales).flatten(1)


def unpacked(x):
    if torch.is_tensor(x):
        return x
    return x.values.float() * x.scales[:, : len(x)].T.repeat_interleave(SCALE_GROUP, 1)


def assert_rounds_to_nearest(got, exact):
    """A tie may go either way."""
    assert (
        (unpacked(got) - exact).abs() <= (rounded(exact) - exact).abs() + 1e-5 * exact.abs()
    ).all()


@pytest.mark.parametrize("tokens", [1, 3, 50, 128, 300])
@pytest.mark.parametrize(
    ("rows", "inputs", "kind"),
    [
        (1040, 576, "bias"),
        (1024, 6144, "plain"),
        (17424, 2048, "plain"),
        (512, 12288, "plain"),
        (1024, 2048, "fp8"),
    ],
)
def test_linear_layers(cuda, tokens, rows, inputs, kind):
    kernels, plain = cuda.linear.CudaKernels(DEVICE, PROCESSORS), cpu.CpuKernels()
    x, gain, linear = (
        noise(tokens, inputs),
        1 + noise(inputs) / 4,
        random_linear(rows, inputs, kind),
    )
    bias = None if linear.bias is None else linear.bias.float()
    exact = Linear(linear.dense(torch.float32).float(), bias)
    ours, theirs = (x, Norm(gain, 1e-5), linear), (x.float(), Norm(gain.float(), 1e-5), exact)
    quantizes_tokens = kind == "fp8" and not cuda.tiles.linear_tile(tokens, linear, PROCESSORS)
    tolerance = 6e-2 if quantizes_tokens else 1e-2

    assert_close(kernels.norm_linear(*ours), plain.norm_linear(*theirs), tolerance)
    assert_close(kernels.norm_gated_linear(*ours), plain.norm_gated_linear(*theirs), tolerance)
    residual = noise(tokens, rows)
    expected = residual.float()
    kernels.linear_add(x, linear, residual)
    plain.linear_add(x.float(), exact, expected)
    assert_close(residual, expected, tolerance)


@pytest.mark.parametrize("tokens", [1, 3, 50, 100, 300, 700])
@pytest.mark.parametrize(
    ("rows", "inputs", "kind", "dtype"),
    [
        (1040, 6144, "int4", torch.bfloat16),
        (1040, 1152, "int4-zeros", torch.float16),
        (18000, 256, "int4", torch.bfloat16),
        (512, 576, "int4-small-groups-zeros", torch.bfloat16),
        (512, 2048, "int4-reordered", torch.bfloat16),
        (512, 576, "int8-zeros", torch.bfloat16),
        (512, 2880, "mxfp4", torch.bfloat16),
        (512, 1024, "nvfp4", torch.float16),
    ],
)
def test_packed_layers(cuda, poisoned, monkeypatch, tokens, rows, inputs, kind, dtype):
    monkeypatch.setattr("common.kernels.cuda.packed.SLAB_VALUES", 384 * inputs)
    kernels, plain = cuda.linear.CudaKernels(DEVICE, PROCESSORS), cpu.CpuKernels()
    x, gain, bias = noise(tokens, inputs).to(dtype), 1 + noise(inputs).to(dtype) / 4, noise(rows)
    linear = replace(random_packed(rows, inputs, kind), bias=bias.to(dtype))
    exact = replace(linear, bias=bias.float())
    ours, theirs = (x, Norm(gain, 1e-5), linear), (x.float(), Norm(gain.float(), 1e-5), exact)

    assert_close(kernels.norm_gated_linear(*ours), plain.norm_gated_linear(*theirs), 1e-2)
    residual = noise(tokens, rows).to(dtype)
    expected = residual.float()
    kernels.linear_add(x, linear, residual)
    plain.linear_add(x.float(), exact, expected)
    assert_close(residual, expected, 1e-2)


@pytest.mark.parametrize("tokens", [1, 3, 50, 128, 300, 2500])
@pytest.mark.parametrize(
    ("rows", "inputs", "kind"),
    [
        (1024, 2048, "fp8-groups"),
        (3072, 1152, "fp8-blocks"),
        (1344, 6144, "fp8-blocks"),
        (24576, 256, "fp8-blocks"),
    ],
)
def test_layers_with_groups_of_scales(cuda, poisoned, tokens, rows, inputs, kind):
    """Against float32 on the same FP8 activations. A single token stays in 16 bits."""
    kernels, linear = cuda.linear.CudaKernels(DEVICE, PROCESSORS), random_linear(rows, inputs, kind)
    x, norm = noise(tokens, inputs) * noise(inputs).exp(), Norm(1 + noise(inputs) / 4, 1e-5)
    x[1:2, :SCALE_GROUP] = 0

    def exact(values, in_fp8):
        assert_rounds_to_nearest(in_fp8, values)
        inputs = unpacked(in_fp8) if tokens > 1 else values
        return inputs @ linear.dense(torch.float32).T + linear.bias

    residual = noise(tokens, rows)
    expected = residual + exact(x.float(), cuda.quantize.quantize(x))
    kernels.linear_add(x, linear, residual)
    assert_close(residual, expected, 1e-2)
    normed = cpu.rms_norm(x.float(), replace(norm, weight=norm.weight.float()))
    both = exact(normed, cuda.pointwise.rms_norm_quantized(x, norm))
    assert_close(kernels.norm_linear(x, norm, linear), both, 1e-2)
    if rows % (2 * SCALE_GROUP) == 0:
        inner = torch.nn.functional.silu(both[:, : rows // 2]) * both[:, rows // 2 :]
        assert_close(kernels.norm_gated_linear(x, norm, linear), inner, 1.5e-2)
        got = kernels.norm_gated_linear(x, norm, linear, consumer=linear)
        assert_close(unpacked(got), inner, 1.5e-2 if torch.is_tensor(got) else 4e-2)


def scattered_step(rows, decodes, page_size):
    """`rows` are (start, count). Their pages are in no order."""
    step = Step(decodes=decodes)
    for start, count in rows:
        step.tokens += [0] * count
        step.starts.append(start)
        step.counts.append(count)
        step.page_starts.append(len(step.pages))
        step.pages += range(len(step.pages), len(step.pages) - (-(start + count) // page_size))
    random.Random(0).shuffle(step.pages)
    return step


DECODES = [(0, 1), (63, 1), (64, 1), (200, 1), (1500, 1)]
STEPS = {
    "decode": (DECODES, []),
    "first-chunks": ([], [(0, 1), (0, 130), (0, 64)]),
    "mixed": (DECODES, [(0, 33), (100, 157), (64, 1)]),
    "tails": ([(5, 1)], [(1000, 70), (1790, 3)]),
}


@pytest.mark.parametrize("by_flashinfer", [False, True])
@pytest.mark.parametrize("rows", STEPS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size", "normed", "fp8"),
    [(8, 2, 128, 64, True, False), (9, 3, 64, 16, False, False), (8, 2, 128, 64, True, True)],
)
def test_attention(cuda, heads, kv_heads, dim, page_size, normed, fp8, rows, by_flashinfer):
    decodes, chunks = STEPS[rows]
    step, layer = scattered_step(decodes + chunks, len(decodes), page_size), 1
    pool = torch.full((len(step.pages), 2, 2, page_size, kv_heads, dim), torch.nan)
    for start, table in zip(step.starts, step.page_starts, strict=True):
        positions = torch.arange(start)
        pages = torch.tensor(step.pages)[table + positions // page_size]
        pool[pages, layer, :, positions % page_size] = torch.randn(start, 2, kv_heads, dim)
    pool = pool.to(FP8 if fp8 else DTYPE)
    angles = torch.rand(2048, dim // 2) * 7
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    count, padding = len(step.tokens), 0 if by_flashinfer else 3
    qkv = noise(count + padding, (heads + 2 * kv_heads) * dim)
    gains = [1 + noise(dim) / 4 for _ in range(2 if normed else 0)]

    exact = KVCache(pool.clone() if fp8 else pool.float(), rope, heads)
    norms = tuple(Norm(gain.float().cpu(), 1e-6) for gain in gains) or None
    expected = cpu.CpuAttention(exact, step)(layer, qkv[:count].float().cpu(), norms)

    cache = KVCache(pool.to(DEVICE), rope.to(DEVICE), heads)
    flash = cuda.flash.Flash(DEVICE, DTYPE, 1).plan(cache, step) if by_flashinfer else None
    items = cuda.inputs.GroupShape(len(decodes) + 40, 0 if flash else 60, 40)
    shape = cuda.inputs.InputShape(count + padding, (items,))
    array = torch.full((cuda.inputs.length(shape, len(step.pages)),), 10**9, dtype=torch.int32)
    cuda.inputs.fill(array.numpy(), shape, step, cache)
    counters = torch.zeros(60 * kv_heads, dtype=torch.int32, device=DEVICE)
    inputs = cuda.inputs.carve(array.to(DEVICE), shape)
    attend = cuda.attention.CudaAttention(cache, inputs, counters, flash, step.decodes)
    got = attend(layer, qkv, tuple(Norm(gain, 1e-6) for gain in gains) or None)

    assert_close(got[:count], expected, 6e-2 if fp8 else 1e-2)
    written, should = cache.pool.cpu().float(), exact.pool.float()
    assert torch.equal(written.isnan(), should.isnan())
    assert_close(written.nan_to_num(1), should.nan_to_num(1), 6e-2 if fp8 else 8e-3)
    assert not counters.any()


def sample(cuda, logits, samplings):
    keys = noise_keys([sampling.seed for sampling in samplings], [7] * len(samplings))
    described = cuda.sampling.describe_samples(samplings, keys, logits.shape[1])
    out = torch.full((len(samplings),), -7, dtype=torch.int32, device=DEVICE)
    cuda.sampling.sample(logits, samplings, torch.from_numpy(described).to(DEVICE), out)
    return out.tolist(), cpu.sample(logits.float().cpu(), samplings, keys)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.2}, {"top_k": 40, "top_p": 0.8}]
)
def test_the_gpu_samples_what_the_cpu_samples(cuda, filters, masked):
    logits = torch.randn(60, 9001, device=DEVICE) * 3
    if masked:  # As by a grammar, which leaves some rows fewer tokens than top-k keeps.
        for row in range(len(logits)):
            logits[row, 1 + row :] = -torch.inf
    samplings = [
        Sampling(temperature=[0, 0.7, 1.5][row % 3], seed=row, **(filters if row % 4 else {}))
        for row in range(len(logits))
    ]
    got, expected = sample(cuda, logits, samplings)
    assert got == expected


@pytest.mark.parametrize("filters", [{}, {"top_k": 40, "top_p": 0.8}])
def test_logits_that_are_not_numbers_give_the_bad_token(cuda, filters):
    logits = noise(8, 9001)
    logits[0:2, 5000], logits[2:4, 9000], logits[4:6] = torch.nan, torch.inf, torch.nan
    samplings = [Sampling(temperature=row % 2, **filters) for row in range(8)]
    got, _ = sample(cuda, logits, samplings)
    assert [token == BAD_TOKEN for token in got] == [True] * 6 + [False] * 2

"""Each attention back end, and the layers that only some models have, against plain torch."""

from dataclasses import replace

import pytest
import torch

from common.kernels.cpu import CpuAttention, CpuKernels
from common.kernels.interface import FP8, KVCache, Linear, MLAWeights, Norm, View
from tests.gpu.test_kernels import (
    DECODES,
    DEVICE,
    DTYPE,
    PROCESSORS,
    STEPS,
    assert_close,
    noise,
    scattered_step,
)

pytestmark = pytest.mark.gpu

PAGE, LAYER, SPARE = 64, 1, 40
RANK, ROTATED, PLAIN = 512, 64, 128


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def backend_for(name, cache, tokens=2048, **needs):
    from common.kernels.cuda.backends import Needs, make_backend

    return make_backend(name, cache, Needs(DTYPE, tokens, 2, **needs))


def step_of(decodes, chunks):
    return scattered_step(decodes + chunks, len(decodes), PAGE)


def rope_table(size):
    angles = torch.rand(2048, size // 2) * 7
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def caches(step, heads, parts, kv_heads, dim, rotated):
    """For the GPU, and in float32. Whatever the step's rows have not cached is NaN."""
    pool = torch.full((48, 2, parts, PAGE, kv_heads, dim), torch.nan, dtype=DTYPE)
    for start, table in zip(step.starts, step.page_starts, strict=True):
        positions = torch.arange(start)
        pages = torch.tensor(step.pages)[table + positions // PAGE]
        pool[pages, LAYER, :, positions % PAGE] = torch.randn(start, parts, kv_heads, dim).to(DTYPE)
    rope, local = rope_table(rotated), rope_table(rotated)
    ours = KVCache(pool.to(DEVICE), rope.to(DEVICE), heads, local.to(DEVICE))
    return ours, KVCache(pool.float(), rope, heads, local)


def upload(cache, step, tokens, chunk_items, array=None):
    """Returns the inputs and the counters."""
    from common.kernels.cuda.inputs import GroupShape, InputShape, carve, fill

    shape = InputShape(tokens, (GroupShape(len(DECODES) + SPARE, 60 * chunk_items, SPARE),))
    host = torch.zeros(4096, dtype=torch.int32)
    fill(host.numpy(), shape, step, cache)
    array = host.to(DEVICE) if array is None else array.copy_(host)
    return carve(array, shape), array.new_zeros(60 * cache.kv_heads)


def eager(backend, cache, step):
    inputs = upload(cache, step, len(step.tokens), backend.wants_chunk_items(cache, step))
    return backend.eager(cache, *inputs, step)


def assert_same_pool(cache, exact):
    written = cache.pool.cpu().float()
    assert torch.equal(written.isnan(), exact.pool.isnan())
    assert_close(written.nan_to_num(1), exact.pool.nan_to_num(1))


@pytest.mark.parametrize("view", [View(100, None, "local"), View(None, 0.05, "none")], ids=str)
@pytest.mark.parametrize(
    ("name", "dim", "rows"),
    [
        ("flashinfer", 128, "mixed"),
        ("flashinfer", 128, "first-chunks"),
        ("triton", 256, "mixed"),
        ("triton", 128, "tails"),
        ("torch", 96, "mixed"),
    ],
)
def test_views(poisoned, name, dim, rows, view):
    step = step_of(*STEPS[rows])
    cache, exact = caches(step, 4, 2, 2, dim, dim)
    qkv, gain = noise(len(step.tokens), 8 * dim), 1 + torch.randn(dim) / 4
    reference = CpuAttention(exact, step)
    expected = reference(LAYER, qkv.float().cpu(), (Norm(gain, 1e-6),) * 2, view)
    attend = eager(backend_for(name, cache, windows=view.window is not None), cache, step)
    got = attend(LAYER, qkv, (Norm(gain.to(DEVICE), 1e-6),) * 2, view)
    assert_close(got, expected, 1.5e-2)
    assert_same_pool(cache, exact)
    assert attend.positions.tolist() == reference.positions.tolist()


def test_padding_attends_to_zeros_in_a_model_with_experts(poisoned):
    step = step_of(DECODES, [])
    cache, exact = caches(step, 6, 2, 2, 64, 64)
    qkv, count = noise(8, 10 * 64), len(DECODES)
    expected = CpuAttention(exact, step)(LAYER, qkv[:count].float().cpu(), None)
    backend = backend_for("triton", cache, expert_weights=1)
    got = backend.for_capture(cache, *upload(cache, step, 8, False))(LAYER, qkv, None)
    assert_close(got[:count], expected, 1e-2)
    assert not got[count:].any()


def latent_layer(heads, tokens):
    """The queries and the compressed vectors as columns of one tensor, and the weights."""
    both = noise(tokens, heads * (PLAIN + ROTATED) + RANK + ROTATED)
    keys, values = (noise(heads, 2 * PLAIN, RANK) / RANK**0.5).chunk(2, dim=1)
    latent = MLAWeights(Norm(1 + noise(RANK) / 4, 1e-6), keys, values, 0.08)
    return *both.split([heads * (PLAIN + ROTATED), RANK + ROTATED], dim=1), latent


def expect_latent(exact, step, queries, compressed, latent):
    gain, keys, values = (t.float().cpu() for t in (latent.norm.weight, latent.keys, latent.values))
    tokens = (t[: len(step.tokens)].float().cpu() for t in (queries, compressed))
    weights = MLAWeights(Norm(gain, latent.norm.eps), keys, values, latent.scale)
    return CpuAttention(exact, step).latent(LAYER, *tokens, weights)


@pytest.mark.parametrize("rows", STEPS)
def test_latent_attention(poisoned, rows):
    step = step_of(*STEPS[rows])
    cache, exact = caches(step, 16, 1, 1, RANK + ROTATED, ROTATED)
    layer = latent_layer(16, len(step.tokens))
    expected = expect_latent(exact, step, *layer)
    got = eager(backend_for("flashinfer", cache), cache, step).latent(LAYER, *layer)
    assert_close(got, expected, 1.5e-2)
    assert_same_pool(cache, exact)


@pytest.mark.parametrize(
    ("decodes", "chunks", "scratch", "first_and_heads"),
    [
        ([], [(0, 1), (0, 130), (0, 64)], None, (0, 16)),
        (DECODES, [(0, 33), (200, 400), (64, 1)], None, (5, 16)),
        ([(70, 1)], [(1000, 700), (5, 90)], 0, (1, 16)),
        ([(70, 1)], [(1500, 20), (0, 400)], None, (2, 16)),
        ([], [(1200, 300)], 0, (0, 8)),
        ([], [(1500, 20)], None, None),
        ([], [(1500, 250)], None, None),  # With 16 heads, it would leave most of the GPU idle.
    ],
)
def test_latent_prompts_are_expanded_where_that_pays(
    poisoned, monkeypatch, decodes, chunks, scratch, first_and_heads
):
    if scratch is not None:
        monkeypatch.setattr("common.mla_forms.LEAST_SCRATCH", scratch)
        monkeypatch.setattr("common.mla_forms.FULL_LOAD", 1)
    step = step_of(decodes, chunks)
    cache, exact = caches(step, 16, 1, 1, RANK + ROTATED, ROTATED)
    layer = latent_layer(16, len(step.tokens))
    expected = expect_latent(exact, step, *layer)
    backend = backend_for("flashinfer", cache, len(step.tokens), latent_head=(PLAIN, PLAIN))
    attend = eager(backend, cache, step)
    expanded = attend.planner.expanded
    assert (expanded and (expanded.first, expanded.heads)) == first_and_heads
    assert_close(attend.latent(LAYER, *layer), expected, 1.5e-2)
    assert_same_pool(cache, exact)


@pytest.mark.parametrize("kind", ["flashinfer", "triton", "latent"])
def test_a_prompt_is_untouched_by_the_overflow_of_the_next_ones_adapter(kind):
    step = step_of([], [(0, 130), (0, 200)])
    step.adapters = ["", "huge"]
    if kind == "latent":
        cache, exact = caches(step, 16, 1, 1, RANK + ROTATED, ROTATED)
        layer = latent_layer(16, len(step.tokens))
        expected = expect_latent(exact, step, *layer)
        layer[1][130:] = torch.nan
        backend = backend_for("flashinfer", cache, latent_head=(PLAIN, PLAIN))
        got = eager(backend, cache, step).latent(LAYER, *layer)
    else:
        cache, exact = caches(step, 4, 2, 2, 128, 128)
        qkv = noise(len(step.tokens), 8 * 128)
        expected = CpuAttention(exact, step)(LAYER, qkv.float().cpu(), None)
        qkv[130:] = torch.nan
        got = eager(backend_for(kind, cache), cache, step)(LAYER, qkv, None)
    assert_close(got[:130], expected[:130], 1.5e-2)


@pytest.mark.parametrize(
    ("heads", "chunk", "pieces"),
    [
        (16, (0, 1500), False),
        (16, (1000, 1800), True),
        (128, (0, 300), False),
        (128, (0, 900), True),
    ],
)
def test_latent_attention_takes_pieces_only_if_it_saves_more_than_they_cost(heads, chunk, pieces):
    step = step_of(DECODES[:1], [chunk])
    cache, _ = caches(step, heads, 1, 1, RANK + ROTATED, ROTATED)
    backend = backend_for("flashinfer", cache, latent_head=(PLAIN, PLAIN))
    assert backend.prefers_pieces(step) == pieces


SHORT_STEPS = [(DECODES, []), ([(70, 1)], [(62, 37)]), ([], [(0, 48)])]
LONG_STEPS = [
    (DECODES, [(100, 440)]),
    ([(70, 1)], [(1500, 20), (0, 300)]),
    ([], [(0, 448)]),
    (DECODES, [(600, 9)]),
]


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_one_graph_of_latent_attention_takes_any_step_while_the_host_runs_ahead(heads, in_pieces):
    from common.kernels.cuda.backends import Needs, make_backend
    from common.kernels.cuda.graphs import Graph

    tokens, rows = (448, LONG_STEPS) if in_pieces else (48, SHORT_STEPS)
    steps = [step_of(*each) for each in rows]
    pairs = [caches(step, heads, 1, 1, RANK + ROTATED, ROTATED) for step in steps]
    first, layer = pairs[0][0], latent_layer(heads, tokens)
    cache = KVCache(first.pool.clone(), first.rope.clone(), heads)
    arrays = torch.zeros(1 + len(steps), 4096, dtype=torch.int32, device=DEVICE)
    for step, array in zip(steps, arrays[1:], strict=True):
        upload(cache, step, tokens, False, array)
    needs = Needs(DTYPE, tokens, len(steps), latent_head=(PLAIN, PLAIN))
    backend = make_backend("flashinfer", cache, needs)
    inputs = upload(cache, steps[0], tokens, False, arrays[0])
    attend, out = backend.for_capture(cache, *inputs, in_pieces), noise(tokens, heads * PLAIN)
    results, expanded = out.new_empty(len(steps), *out.shape), []

    def compute(report):
        out.copy_(attend.latent(LAYER, layer[0].clone(), *layer[1:]))

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        compute(None)
        graph = Graph(compute, torch.cuda.graph_pool_handle())
        torch.cuda._sleep(200_000_000)
        for step, (ours, _), array, result in zip(steps, pairs, arrays[1:], results, strict=True):
            cache.pool.copy_(ours.pool)
            cache.rope.copy_(ours.rope)
            arrays[0].copy_(array)
            backend.before_replay(attend, step)
            expanded.append(bool(attend.planner.expanded))
            graph.replay(None)
            result.copy_(out)
    torch.cuda.synchronize()
    assert expanded == [in_pieces] * 3 + [False] * in_pieces
    for step, (_, exact), result in zip(steps, pairs, results, strict=True):
        assert_close(result[: len(step.tokens)], expect_latent(exact, step, *layer), 1.5e-2)
        assert not result[len(step.tokens) :].any()


@pytest.mark.parametrize(
    ("name", "layout", "fp8", "cause", "instead"),
    [
        ("triton", (16, 1, 1, 576, 64), False, "no latent attention", "flashinfer"),
        ("flashinfer", (16, 1, 1, 576, 64), True, "FP8", "torch"),
        ("flashinfer", (16, 1, 1, 288, 32), False, "rank", "torch"),
        ("flashinfer", (20, 1, 1, 576, 64), False, "heads", "torch"),
        ("flashinfer", (4, 2, 2, 32, 32), False, "head sizes", "triton"),
        ("triton", (4, 2, 2, 96, 96), False, "head sizes", "torch"),
    ],
)
def test_a_back_end_refuses_what_it_cannot_do(name, layout, fp8, cause, instead):
    cache, _ = caches(step_of([], []), *layout)
    cache = replace(cache, pool=cache.pool.to(FP8)) if fp8 else cache
    with pytest.raises(ValueError, match=cause):
        backend_for(name, cache)
    assert backend_for("auto", cache).name == instead


@pytest.mark.parametrize("tokens", [1, 3, 300])
def test_gelu_and_plain_layers_on_some_columns_with_float32_gains(poisoned, tokens):
    from common.kernels.cuda.linear import CudaKernels

    kernels, plain = CudaKernels(DEVICE, PROCESSORS), CpuKernels()
    x, linear = noise(tokens, 1024)[:, 256:768], Linear(noise(640, 512) / 16)
    norm, exact = Norm(1 + noise(512).float() / 4, 1e-6), Linear(linear.weight.float())
    assert_close(kernels.norm(x, norm), plain.norm(x.float(), norm))
    assert_close(kernels.linear(x, linear), plain.linear(x.float(), exact))
    assert_close(
        kernels.norm_gated_linear(x, norm, linear, "gelu_tanh"),
        plain.norm_gated_linear(x.float(), norm, exact, "gelu_tanh"),
        1e-2,
    )

"""The kernels for windows, sinks, gates, recurrent states and sparse attention, against torch."""

import random
from dataclasses import replace

import pytest
import torch

from common.kernels.cpu import CpuAttention
from common.kernels.interface import (
    DeltaWeights,
    IndexerWeights,
    KVCache,
    MLAWeights,
    Norm,
    QueryScaling,
    View,
    view_group,
)
from common.kvcache.spec import CacheSpec, KVSpec, RankShare, StateSpec
from common.step import CHAINED, NO_STATE, StateRun
from tests.gpu.test_backends import backend_for, rope_table
from tests.gpu.test_kernels import DEVICE, DTYPE, assert_close, noise, scattered_step

pytestmark = pytest.mark.gpu

PAGE, PADDING = 64, 3
RANK, ROTATED = 512, 64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def new_cache(layers, pages, heads, rotated):
    """On the CPU, and full of NaN."""
    layout = CacheSpec.of(layers).layout(PAGE, DTYPE.itemsize, RankShare())
    memory = torch.full((pages, layout.page_bytes), 255, dtype=torch.uint8)
    pool = view_group(memory, DTYPE, layout, "full")
    return KVCache(pool, rope_table(rotated), heads, layout=layout)


def on_device(cache):
    pool = view_group(cache.memory.to(DEVICE, copy=True), DTYPE, cache.layout, "full")
    return replace(cache, pool=pool, rope=cache.rope.to(DEVICE))


def cache_prefixes(cache, step, layer):
    """Gives each row's earlier tokens random values, as far as the step lists their pages."""
    table, view, slot = cache.locate(layer)
    pages, starts = step.table(table)
    for row, (start, first) in enumerate(zip(step.starts, starts, strict=True)):
        listed = starts[row - 1] - (-(step.starts[row - 1] + step.counts[row - 1]) // PAGE)
        positions = torch.arange(((listed if row else 0) - first) * PAGE, start)
        places = torch.tensor(pages)[first + positions // PAGE], slot, slice(None), positions % PAGE
        view.pool[places] = torch.randn(view.pool[places].shape).to(DTYPE)


def add_window_pages(step, cache):
    """Without those that lie wholly before the window."""
    kind, width = cache.layout.spec.window, cache.window_width
    listed = 0
    for start, count in zip(step.starts, step.counts, strict=True):
        oldest = start - start % kind.window if kind.chunked else max(0, start - kind.window + 1)
        step.window_starts.append(listed - oldest // PAGE)
        listed = step.window_starts[-1] - (-(start + count) // PAGE)
    pages = random.Random(0).sample(range(len(step.pages), len(cache.pool)), listed * width)
    step.window_pages = [pages[table::width] for table in range(width)]


def attention_for(cache, step, name="triton", spare=40, padding=0, **needs):
    """With `padding`, as a graph holds it."""
    from common.kernels.cuda.inputs import GroupShape, InputShape, carve, fill

    backend = backend_for(name, cache, expert_weights=1, **needs)
    chunks = padding or backend.wants_chunk_items(cache, step)
    groups = [GroupShape(step.decodes + spare, 150 * bool(chunks), spare)]
    if cache.window:
        groups.append(GroupShape(step.decodes + spare, 150, spare, cache.window_width))
    states, sparse = bool(cache.layout.spec.state), "sparse" in needs
    shape = InputShape(len(step.tokens) + padding, tuple(groups), states, sparse)
    array = torch.full((1 << 14,), 10**9, dtype=torch.int32)
    used = fill(array.numpy(), shape, step, cache)
    inputs = carve(array[:used].to(DEVICE), shape)
    counters = torch.zeros(2048, dtype=torch.int32, device=DEVICE)
    if padding:
        return backend.for_capture(cache, inputs, counters)
    return backend.eager(cache, inputs, counters, step)


def assert_same_values(got, expected, tolerance=8e-3):
    got = got.cpu()
    assert torch.equal(got.isnan(), expected.isnan())
    assert_close(got.nan_to_num(1), expected.nan_to_num(1), tolerance)


GPT_OSS = [KVSpec(2, 64, window=128), KVSpec(2, 64)] * 2, 16, 64
QWEN = [KVSpec(1, 256)] * 2, 8, 64
LLAMA = [KVSpec(2, 128, window=192, chunked=True)] * 3 + [KVSpec(2, 128)], 10, 128
GEMMA = [KVSpec(4, 256, window=100)] * 3 + [KVSpec(1, 512)], 8, 512
ROWS = [(0, 1), (127, 1), (192, 1), (700, 1), (0, 21), (370, 30), (1100, 3)]
LAYERS = {
    "window with sinks": (GPT_OSS, 2, "triton", View(128, sinks=True)),
    "sinks": (GPT_OSS, 3, "triton", View(sinks=True)),
    "sinks and gates after FlashInfer": (GPT_OSS, 3, "flashinfer", View(sinks=True, gated=True)),
    "gates and partial RoPE": (QWEN, 1, "auto", View(gated=True)),
    "chunked": (
        LLAMA,
        2,
        "triton",
        View(192, chunked=True, query_scaling=QueryScaling(0.3, 64, 1)),
    ),
    "window of another shape": (GEMMA, 1, "auto", View(100, 0.05, "none", norms_values=True)),
    "heads of 512": (GEMMA, 3, "auto", View(None, 0.05, norms_values=True)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_attention_layers(poisoned, name):
    (layers, heads, rotated), layer, backend, view = LAYERS[name]
    step, exact = scattered_step(ROWS, 4, PAGE), new_cache(layers, 130, heads, rotated)
    if exact.window:
        add_window_pages(step, exact)
    cache_prefixes(exact, step, layer)
    cache, kind, tokens = on_device(exact), layers[layer], len(step.tokens)
    padding = 0 if backend == "flashinfer" else PADDING
    columns = (heads * (1 + view.gated) + 2 * kind.heads) * kind.head_dim
    qkv, gain = noise(tokens + padding, columns), 1 + torch.randn(kind.head_dim) / 4
    view = replace(view, sinks=view.sinks and 3 + 2 * torch.randn(heads))
    reference = Widened(exact, step)
    expected = reference(layer, qkv[:tokens].float().cpu(), (Norm(gain, 1e-6),) * 2, view)

    attend = attention_for(cache, step, backend, padding=padding)
    view = replace(view, sinks=None if view.sinks is None else view.sinks.to(DEVICE))
    got = attend(layer, qkv, (Norm(gain.to(DEVICE), 1e-6),) * 2, view)
    assert_close(got[:tokens], expected, 1.5e-2)
    assert not got[tokens:].any() and not attend.counters.any()
    assert_same_values(cache.locate(layer).cache.pool, exact.locate(layer).cache.pool)


class Widened(CpuAttention):
    """Computes in float32 over a pool of 16 bits."""

    def _write(self, pool, new, table=0):
        super()._write(pool, new.to(pool.dtype), table)


@pytest.mark.parametrize("spans", [13, 25, 157])
def test_the_spans_of_a_long_row_are_joined_in_a_tree(poisoned, spans):
    step = scattered_step([(128 * spans - 5, 1), (3, 1)], 2, PAGE)
    exact = new_cache([KVSpec(1, 64)], len(step.pages), 4, 64)
    cache_prefixes(exact, step, 0)
    cache, qkv, view = on_device(exact), noise(2, 6 * 64), View(rope="none")
    expected = Widened(exact, step)(0, qkv.float().cpu(), None, view)
    attend = attention_for(cache, step, spare=200)
    assert attend.inputs.groups[0].decode_items[0, 7] == spans
    assert_close(attend(0, qkv, None, view), expected, 1.5e-2)
    assert not attend.counters.any()


def step_with_states(width):
    """Draft tokens, a fork, snapshots, and states that are new, kept in place, moved or dropped."""
    decodes = [(9, 1), (70, 1), (0, 1), (2, 1), (10, 1), (11, 1)]
    step = scattered_step([*decodes, (0, 150), (64, 70), (5, 2), (0, 1)], len(decodes), PAGE)
    runs = [
        *[(0, 1, 0, 0), (4, 1, CHAINED, NO_STATE), (5, 1, CHAINED, 1)],
        *[(1, 1, 2, 3, True), (2, 1, NO_STATE, 4), (3, 1, 5, 5)],
        *[(6, 128, NO_STATE, 6), (134, 22, CHAINED, 7)],
        *[(156, 1, 8, 9), (157, 66, CHAINED, 10), (223, 3, CHAINED, 8)],
        *[(226, 2, 2, 11), (228, 1, NO_STATE, 12)],
    ]
    for first, count, *states in runs:
        source, target = (state * width if state >= 0 else state for state in states[:2])
        step.state_runs.append(StateRun(first, count, source, target, *states[2:]))
    step.state_pages = random.Random(0).sample(range(13 * width), 13 * width)
    return step, [state * width for state in (0, 2, 5, 8)]


@pytest.mark.parametrize(
    ("state", "alike"),
    [(StateSpec(4, 2, 128, 128, 4), 0), (StateSpec(3, 1, 32, 64, 4), 3)],
    ids=str,
)
def test_gated_delta_rule(poisoned, monkeypatch, state, alike):
    """Keys that are much alike and hardly decay make the triangular system hard."""
    monkeypatch.setattr("common.kernels.cuda.delta.prefill.ROWS_AT_ONCE", 3)
    exact = new_cache([state, state, KVSpec(6, 128)], 64, 6, 128)
    width, heads = exact.layout.width("state"), state.heads
    step, sources = step_with_states(width)
    for source in sources:
        cells = torch.randn(exact.cells.shape[1:])
        rings = cells[:, -state.taps * state.channels :].unflatten(1, (state.taps, -1))
        # Value heads that share a key head have the same inputs for it.
        rings[:, :, : 2 * state.key_dim] = rings[0, :, : 2 * state.key_dim].clone()
        exact.cells[step.state_pages[source : source + width]] = cells
    cache, tokens = on_device(exact), len(step.tokens)
    channels = 2 * state.key_heads * state.key_dim + heads * state.value_dim
    columns = [channels + heads * state.value_dim, 2 * heads, 16 - 2 * heads]
    qkvz, ba, _ = (noise(tokens + PADDING, sum(columns)) + alike * noise(sum(columns))).split(
        columns, 1
    )
    conv, gain = noise(state.taps, channels) / 2, 1 + noise(state.value_dim) / 4
    a_log, dt_bias = torch.linspace(-7, 2, heads), torch.randn(heads)
    weights = DeltaWeights(conv.float().cpu(), a_log, dt_bias, Norm(gain.float().cpu(), 1e-6))
    inputs = (each[:tokens].float().cpu() for each in (qkvz, ba))
    expected = CpuAttention(exact, step).recurrent(1, *inputs, weights)

    weights = DeltaWeights(conv, a_log.to(DEVICE), dt_bias.to(DEVICE), Norm(gain, 1e-6))
    got = attention_for(cache, step, padding=PADDING).recurrent(1, qkvz, ba, weights)
    assert_close(got[:tokens], expected, 3e-2)
    assert not got[tokens:].any()
    for part in slice(state.value_dim * state.key_dim), slice(-state.taps * state.channels, None):
        assert_same_values(cache.cells[:, :, part], exact.cells[:, :, part], 1.5e-2)


@pytest.mark.parametrize(
    ("heads", "index_heads", "top_k", "chunks"),
    [(16, 16, 32, [(20, 15), (300, 6)]), (16, 64, 128, []), (64, 32, 128, [(110, 40)])],
    ids=["mixed", "decode", "FlashMLA"],
)
def test_sparse_attention(poisoned, monkeypatch, heads, index_heads, top_k, chunks):
    from common.kernels.cuda.backends import SparseNeeds

    monkeypatch.setattr("common.kernels.cuda.sparse.indexer.SCORE_BYTES", 0)
    step = scattered_step([(0, 1), (top_k - 1, 1), (top_k, 1), (1500, 1), *chunks], 4, PAGE)
    exact = new_cache([KVSpec(1, RANK + ROTATED + 128, latent=True)] * 2, 48, heads, ROTATED)
    cache_prefixes(exact, step, 1)
    cache, tokens, padding = on_device(exact), len(step.tokens), PADDING if chunks else 0
    columns = [index_heads * 128, 128, index_heads, heads * (128 + ROTATED), RANK + ROTATED]
    inputs = noise(tokens + padding, sum(columns)).split(columns, 1)
    gain, bias, latent_gain = 1 + noise(128) / 4, noise(128) / 4, 1 + noise(RANK) / 4
    keys, values = (noise(heads, 256, RANK) / RANK**0.5).chunk(2, dim=1)

    def run(attend, convert, inputs):
        attend.select(1, *inputs[:3], IndexerWeights(convert(gain), convert(bias), 1e-6, top_k))
        weights = MLAWeights(Norm(convert(latent_gain), 1e-6), convert(keys), convert(values), 0.08)
        return lambda: attend.latent(1, *inputs[3:], weights)

    reference = Widened(exact, step)
    expect = run(reference, lambda x: x.float().cpu(), [x[:tokens].float().cpu() for x in inputs])
    needs = SparseNeeds(index_heads, 128, top_k)
    attend = attention_for(cache, step, "auto", padding=padding, sparse=needs)
    got = run(attend, lambda x: x, inputs)()

    # Rounding may swap the last few of those chosen, so torch then attends to the GPU's choice.
    blocks = torch.tensor(step.pages).argsort()
    tables = torch.tensor(step.page_starts).repeat_interleave(torch.tensor(step.counts))
    for token, slots in enumerate(attend.chosen[:tokens].cpu()):
        count = min(top_k, reference.positions[token] + 1)
        assert (slots[count:] == -1).all()
        chosen = (blocks[slots[:count] // (2 * PAGE)] - tables[token]) * PAGE + slots[:count] % PAGE
        assert len({*chosen.tolist()} & {*reference._selected[token].tolist()}) >= count - 3
        assert (chosen.diff() > 0).all() and chosen[-1] <= reference.positions[token]
        reference._selected[token] = chosen[torch.arange(top_k) % count]
    assert_close(got[:tokens], expect(), 1.5e-2)
    assert not got[tokens:].any()
    assert_same_values(cache.pool, exact.pool)


def test_the_indexer_picks_exactly_the_best_and_the_earliest_of_equals():
    from common.kernels.cuda.sparse.indexer import _pick_best

    length, top_k = 5000, 2048
    noisy = torch.randn(length)
    scores = torch.stack([noisy, noisy - 9, noisy.round(), 0 * noisy, 1 + noisy * 1e-6])
    count, ints = len(scores), {"dtype": torch.int32, "device": DEVICE}
    zeros, chosen = torch.zeros(count, **ints), torch.empty(count, top_k, **ints)
    places = zeros + length - 1, zeros, zeros, torch.arange(length, **ints)
    _pick_best[(count,)](scores.to(DEVICE), *places, chosen, 0, length, PAGE, PAGE, top_k, 1024)
    expected = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort().values
    assert chosen.tolist() == expected.tolist()

"""Workers of several GPUs: their sizes, their steps and their hand-offs."""

import json

import msgspec
import pytest

from baton.tools.costs.fitting import fit
from baton.tools.costs.ranks import Collectives, Interconnect, RankLoad
from baton.tools.costs.step import load, save
from baton.tools.plan.deployment import Deployment, FleetLayout
from baton.tools.plan.fleet import PlannedFleet
from baton.tools.plan.settings import PlanSettings
from baton.tools.plan.shipped import FITS, shipped_costs
from common.distributed.layout import Layout
from common.step import Step
from scripts.fit_planner import BATCHED_SECONDS, DEEPER, DEEPSEEK, HYBRID, MEASURED, compare
from scripts.study_disaggregation import DEEPSEEK_V3, QWEN3_235B
from tests.unit.baton.plan.conftest import QWEN3_8B
from tests.unit.baton.plan.test_costs import LABELS, observed
from tests.unit.baton.plan.test_trial import NO_INTAKE, one_by_one, steady

TP8, DP8 = Layout(8, 8), Layout(8, 8, dp_size=8)
SPARSE = load(FITS / "h200-deepseek-v32-fp8.json").shape
FORMAT_1 = FITS.parents[3] / "tests/unit/baton/plan/costs_format_1.json"


def deploy(shape, **flags):
    settings = PlanSettings("", 64, concurrency=1, **{"kv_tokens": 100_000} | NO_INTAKE | flags)
    return Deployment(settings, shape, shipped_costs(shape, "H200"), 100_000)


def together(deployment, layout, requests):
    """Each request's stream, when all are sent at once."""
    fleet = PlannedFleet(deployment, layout, lambda _: fleet.open or fleet.timeline.stop())
    streams = list(map(fleet.submit, requests))
    fleet.timeline.run()
    return streams


@pytest.mark.parametrize("measured", MEASURED, ids=lambda each: each.name)
def test_a_shipped_fit_gives_the_figures_that_it_was_fitted_to(measured):
    assert shipped_costs(measured.shape, measured.gpu) == load(FITS / f"{measured.name}.json")
    quick = {figure: value for figure, value in measured.fitted.items() if figure[0] != "batch"}
    for real, simulated in compare(measured, quick).values():
        assert simulated == pytest.approx(real, rel=0.02)


def held_out():
    for measured in MEASURED + DEEPER:
        for figure in measured.held_out:
            key = measured.name, measured.shape.layers, *figure
            yield pytest.param(measured, figure, id="-".join(map(str, key)))


@pytest.mark.parametrize(("measured", "figure"), list(held_out()))
def test_a_figure_that_was_not_fitted_is_within_15_percent(measured, figure):
    [(real, simulated)] = compare(measured, {figure: measured.held_out[figure]}).values()
    assert simulated == pytest.approx(real, rel=0.15)


@pytest.mark.parametrize(
    ("shape", "stored", "active"), [(DEEPSEEK_V3, 671e9, 37e9), (QWEN3_235B, 235e9, 22e9)]
)
def test_the_large_models_have_their_published_sizes(shape, stored, active):
    rank, tables = RankLoad(shape), 2 * shape.vocab_size * shape.hidden_size
    assert rank.common_weights + rank.expert_weights + tables == pytest.approx(stored, rel=0.002)
    assert rank.layer_weights + tables == pytest.approx(active, rel=0.02)


def test_ranks_divide_the_cache_only_as_far_as_it_has_heads():
    def copies(shape, ranks):
        return RankLoad(shape, ranks).kv_token_bytes * ranks.ranks / shape.kv_token_bytes

    assert [copies(QWEN3_235B, Layout(n)) for n in (2, 4, 8)] == [1, 1, 2]
    assert copies(QWEN3_235B, Layout(4, pp_size=2)) == 1
    assert copies(DEEPSEEK_V3, TP8) == 8
    costs = shipped_costs(DEEPSEEK_V3, "H200")
    assert 8 * costs.kv_tokens_for(DEEPSEEK_V3, DP8) > 4 * costs.kv_tokens_for(DEEPSEEK_V3, TP8) > 0
    assert not shipped_costs(DEEPSEEK_V3, "H100").kv_tokens_for(DEEPSEEK_V3, TP8)


def test_collectives_take_the_time_that_is_assumed():
    links = Interconnect(nvlink_gb_per_s=100, link_gb_per_s=10, collective_us=10)

    def seconds(ranks):
        return Collectives(QWEN3_8B, ranks, links, 256).seconds(1000, True)

    nbytes = 1000 * 4096 * 2
    assert seconds(Layout()) == 0
    assert seconds(Layout(4)) == pytest.approx(72 * (10e-6 + 1.5 * nbytes / 100e9))
    assert seconds(Layout(16)) == pytest.approx(72 * (30e-6 + nbytes * (1.75e-11 + 1 / 8 / 10e9)))
    assert seconds(Layout(pp_size=3)) == pytest.approx(2 * (10e-6 + nbytes / 100e9))


def test_more_ranks_shorten_a_step_by_less_than_their_number():
    deployment = deploy(QWEN3_8B)
    one, four = (deployment.worker(Layout(n)).seconds([(0, 0, 8192, 0)]) for n in (1, 4))
    assert one / 4 < four < one / 2


def test_a_step_with_a_prompt_costs_as_much_as_its_whole_tiles():
    def ttft(tokens):
        layout = FleetLayout(0, 1, 8192)
        (stream,), _ = one_by_one(deploy(QWEN3_8B), layout, steady(tokens, 1).window(1))
        return stream.first_at - stream.sent_at

    assert ttft(513) == pytest.approx(ttft(640), rel=0.01)
    assert ttft(513) > 1.15 * ttft(512)


def test_a_second_row_costs_more_than_a_third():
    one, two, three = (deploy(QWEN3_8B).worker().seconds([(n, 0, 0, 0)]) for n in (1, 2, 3))
    assert two - one == pytest.approx(36 * BATCHED_SECONDS + three - two, rel=0.01)


def chunk_at(start, tokens, **fields):
    return Step(tokens=[0] * tokens, starts=[start], counts=[tokens], **fields)


@pytest.mark.parametrize(("shape", "slower"), [(QWEN3_8B, 1.4), (DEEPSEEK, 1), (SPARSE, 1)])
def test_a_chunk_attends_more_slowly_inside_a_graph(shape, slower):
    worker = deploy(shape).worker()

    def over_its_pairs(tokens):
        return worker.work(chunk_at(9000, tokens))[3] / worker.step.prompt_context(9000, tokens)

    assert (over_its_pairs(2048), over_its_pairs(2049)) == pytest.approx((slower, 1))


def test_a_short_latent_step_is_expanded_only_where_that_is_worth_a_graph_in_pieces():
    def over_its_pairs(ranks, start, tokens, **step):
        work = deploy(DEEPSEEK_V3).worker(ranks).work(chunk_at(start, tokens, **step))
        return work[3] / (tokens * (start + (tokens + 1) / 2))

    assert over_its_pairs(TP8, 0, 1024) == pytest.approx(1.3 * 1088 / 320)
    assert over_its_pairs(TP8, 9000, 1024) == pytest.approx(1.49, abs=0.01)
    assert over_its_pairs(TP8, 0, 1024, layer_groups=[9]) == pytest.approx(1)
    assert over_its_pairs(DP8, 0, 1024) == pytest.approx(1)
    # With 16 heads, 512 tokens keep only half of the GPU busy.
    assert over_its_pairs(TP8, 20_000, 512) == pytest.approx(3.0, abs=0.01)
    assert over_its_pairs(TP8, 90_000, 512) == pytest.approx(1.3 * 1088 / 320)


def test_the_whole_step_decides_the_form_of_latent_attention():
    step = deploy(DEEPSEEK).worker().step
    assert step.chunks_context([0], [500], 500) == pytest.approx(4.42 * 500 * 501 / 2)
    assert step.chunks_context([0] * 4, [500] * 4, 2000) == pytest.approx(4 * 500 * 501 / 2)
    beside_streams, alone = (step.chunks_context([20_000], [250], n) for n in (314, 250))
    assert beside_streams < 0.75 * alone


def test_the_last_layer_is_mostly_skipped_outside_a_graph_and_that_is_not_scaled_up():
    """Of three layers, that is the output projection and nine experts: 514 million weights."""
    few, all_layers = deploy(DEEPSEEK).worker(), deploy(DEEPSEEK_V3).worker()
    assert few.work(chunk_at(0, 2048))[2] == 2048
    share = 1 - few.work(chunk_at(0, 8192))[2] / 8192
    assert share == pytest.approx(514e6 / few.load.layer_weights, rel=0.001)
    assert all_layers.work(chunk_at(0, 8192))[2] > 0.98 * 8192


def test_a_step_pays_for_the_padding_of_its_graph():
    experts, dense = deploy(QWEN3_235B).worker(TP8), deploy(QWEN3_8B).worker()
    paid = [experts.work(chunk_at(0, tokens))[2] for tokens in (1100, 2048, 2049, 8193)]
    assert paid == [1152, 2048, 2560, 8448]
    assert dense.work(chunk_at(0, 2049))[2] <= 2176


def test_each_experts_last_tile_is_half_empty_unless_tokens_are_few():
    """A token chooses 8 of 128 experts, so 1,024 tokens give each of them half a tile."""
    step = deploy(QWEN3_235B).worker().step
    assert [step.padded(tokens) for tokens in (16, 1024, 8192)] == [32, 2048, 9216]


def test_graphs_end_sooner_the_more_expert_weights_a_rank_has_for_a_token():
    sizes = [RankLoad(QWEN3_235B, Layout(ranks)).graph_tokens for ranks in (1, 2, 4)]
    assert sizes == [4608, 9216, 12288]
    assert RankLoad(QWEN3_8B).graph_tokens == RankLoad(SPARSE).graph_tokens == 2048


def test_a_pipeline_speeds_up_a_long_prompt_and_not_its_answer():
    def run(stages):
        layout = FleetLayout(1, 1, 1024, 0, *[Layout(pp_size=stages)] * 2)
        (stream,), _ = one_by_one(deploy(QWEN3_8B), layout, steady(8192, 9).window(1))
        return stream.first_at - stream.sent_at, stream.itls[-1]

    (ttft, itl), (piped_ttft, piped_itl) = run(1), run(4)
    assert piped_ttft / ttft == pytest.approx((8 + 3) / 4 / 8, rel=0.15)
    assert 1 < piped_itl / itl < 1.05


def test_a_prompt_on_one_data_parallel_group_delays_the_others():
    deployment = deploy(DEEPSEEK_V3)
    requests = [steady(64, 9).window(1)[0], steady(9000, 2).window(2)[1]]

    def longest_wait(layout):
        stream, _ = together(deployment, layout, requests)
        return max(stream.first_at - stream.sent_at, *stream.itls)

    worker = deployment.worker(DP8)
    chunk = worker.seconds([worker.work(chunk_at(0, 8192))])
    assert longest_wait(FleetLayout(0, 1, 8192, decode_ranks=DP8)) > chunk
    assert longest_wait(FleetLayout(0, 2, 8192, decode_ranks=TP8)) < chunk / 10


@pytest.mark.parametrize(
    ("shape", "prefill", "decode", "share"),
    [
        (QWEN3_8B, Layout(4), Layout(4), 1 / 4),
        (QWEN3_8B, Layout(2), Layout(4), 1),
        (QWEN3_8B, Layout(4), Layout(2), 1 / 2),
        (DEEPSEEK_V3, TP8, TP8, 1),
        (DEEPSEEK_V3, TP8, DP8, 1),
    ],
)
def test_a_hand_off_takes_as_long_as_its_busiest_link(shape, prefill, decode, share):
    slow = deploy(shape, link_gb_per_s=2048 * shape.kv_token_bytes / 100e9, policy="cache-aware")
    layout = FleetLayout(1, 1, 8192, 0, prefill, decode)
    (stream,), _ = one_by_one(slow, layout, steady(2048, 2).window(1))
    assert stream.last_at - stream.sent_at == pytest.approx(100 * share, rel=0.02)


def test_recurrent_states_take_room_and_move_with_the_prompt():
    deployment = deploy(HYBRID, policy="cache-aware")
    state = 15 * 32 * 4 * (128 * 128 + 4 * 384)
    _, totals = one_by_one(deployment, FleetLayout(1, 1, 8192), steady(2048, 2).window(1))
    assert totals["kv_bytes_received"] >= 2048 * HYBRID.kv_token_bytes + state
    fitting = 100_000 * HYBRID.kv_token_bytes / (state + 640 * HYBRID.kv_token_bytes)
    assert deployment.worker().rows_of(640) == pytest.approx(fitting, rel=0.1)


def test_sparse_attention_grows_by_its_indexer_alone():
    dense, sparse = (deploy(shape).worker().step for shape in (DEEPSEEK, SPARSE))

    def growth(step):
        return (step.decode_context([100_000]) - step.decode_context([50_000])) / 50_000

    assert (growth(dense), sparse.decode_context([999])) == (1, 1000)
    indexer, attention = 128 * 2, 2 * 128 * 1088 / 150  # In bytes, or as many operations.
    assert growth(sparse) == pytest.approx(indexer / attention)


def test_small_chunks_of_latent_attention_pay_for_the_cached_prefix():
    step = deploy(DEEPSEEK).worker().step
    per_token = {n: step.prompt_context(50_000, n) / n / 50_000 for n in (64, 512, 8192)}
    assert per_token == pytest.approx({64: 1.3 * 1088 / 320, 512: 2.04, 8192: 1.147}, rel=0.01)


@pytest.mark.parametrize(("shape", "tp_size"), [(HYBRID, 1), (SPARSE, 1), (QWEN3_235B, 4)])
def test_a_fresh_fit_follows_such_a_worker(shape, tp_size, tmp_path):
    ranks = Layout(tp_size)
    steps = observed(deploy(shape).worker(ranks).step)
    save(fit(steps, **LABELS | {"shape": shape, "tp_size": tp_size}), tmp_path / "costs.json")

    costs = load(tmp_path / "costs.json")

    assert costs.kv_tokens_for(shape, ranks) == pytest.approx(LABELS["kv_tokens"], abs=1)
    for seen in steps:
        assert costs.step_for(shape, ranks).predict(seen) == pytest.approx(seen.seconds, rel=0.02)


def test_a_file_of_format_1_pays_once_for_the_absorbed_form_that_it_measured():
    costs = load(FORMAT_1)
    step = costs.step_for(costs.shape)
    assert costs.shape.latent
    assert step.chunks_context([9000], [1024], 1024) == costs.step.prompt_context(9000, 1024)


def test_a_file_of_format_1_plans_several_ranks_too():
    assert json.loads(FORMAT_1.read_text())["format"] == 1
    costs = load(FORMAT_1)
    shape = msgspec.structs.replace(costs.shape, window=None)
    whole, part = (costs.step_for(shape, ranks) for ranks in (Layout(), Layout(4, 4, dp_size=4)))
    assert part.experts == pytest.approx(whole.experts / 4)
    assert part.per_token + 4 * part.per_routed_token == pytest.approx(whole.per_token)

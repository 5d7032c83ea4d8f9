"""The questions that a plan answers, and the commands that it ends with."""

import json
import shlex

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from baton.cli import app
from baton.tools.bench.prompts import IdPrompts
from baton.tools.bench.runs import LoadTarget, UnrelatedPrompts
from baton.tools.plan.deployment import FleetLayout
from baton.tools.plan.launch import helm_values, up_command
from baton.tools.plan.scenario import WORKLOADS
from baton.tools.plan.settings import PlanSettings
from baton.tools.plan.traffic import as_benched
from common.distributed.layout import Layout
from common.settings import WorkerSettings, check_ranks
from router.settings import RouterSettings
from tests.support import ROOT
from tests.unit.baton.plan.test_command import SMALL
from tests.unit.baton.plan.test_shapes import change

CHART = ROOT / "deploy" / "helm"
QUICK = "--input-tokens 4000 --output-tokens 3 --requests 100 --no-parallel"
FLAGS = {"kv_dtype": "fp8", "page_size": 128, "policy": "round-robin", "revision": "v2"}
FLAGS |= {"ttft_ms": 2500.0, "host_cache_gb": 9.0}
LAYOUTS = [
    FleetLayout(0, 2, 512, 0, decode_ranks=Layout(4, 4, dp_size=2)),
    FleetLayout(2, 1, 8192, 45, Layout(2, pp_size=2), Layout(16, 16, dp_size=16)),
    FleetLayout(1, 3, 8192, 18),
]


def ask(model, flags):
    arguments = ["plan", "--model", str(model), "--json", str(model / "p.json"), *flags.split()]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    return result.stdout, json.loads((model / "p.json").read_text())


def read_up(command, monkeypatch):
    """What `baton up` would start."""
    started = []
    monkeypatch.setattr("baton.up.cluster.run_cluster", started.append)
    result = CliRunner().invoke(app, shlex.split(command)[1:])
    assert result.exit_code == 0, result.output
    return started[0]


def merged(defaults, values):
    both = {k: merged(defaults[k], v) for k, v in values.items() if type(defaults.get(k)) is dict}
    return defaults | values | both


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_command_starts_the_layout(layout, monkeypatch):
    settings = PlanSettings("my models/m", 64, admission="learned", kv_store_gb=500, **FLAGS)

    up = read_up(up_command(settings, layout), monkeypatch)

    assert up.shape.roles() == ["prefill"] * layout.prefill + ["decode"] * layout.decode
    router = RouterSettings(**up.router)
    assert (router.policy, router.ttft_target_ms, up.shape.kv_store_gb) == (
        "round-robin",
        2500,
        500,
    )
    for role, flags in up.flags_by_role().items():
        check_ranks(worker := WorkerSettings(**flags))
        assert worker.layout == getattr(layout, f"{role}_ranks")
        assert (worker.model, worker.revision, worker.kv_dtype) == ("my models/m", "v2", "fp8")
        assert (worker.page_size, worker.admission, worker.host_cache_gb) == (128, "learned", 9)
        assert (worker.chunk_tokens or 8192) == layout.chunk_tokens
        assert worker.itl_target_ms == layout.itl_target_ms


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_values_suit_the_charts_schema(layout, monkeypatch):
    values = helm_values(PlanSettings("org/m", 64, **FLAGS), layout)
    whole = merged(yaml.safe_load((CHART / "values.yaml").read_text()), values)
    jsonschema.validate(whole, json.loads((CHART / "values.schema.json").read_text()))
    decode = whole["workers"] | whole["decode"]
    assert (whole["prefill"]["replicas"], decode["replicas"]) == (layout.prefill, layout.decode)
    assert decode["tensorParallelSize"] == layout.decode_ranks.tp_size <= 8 * decode["hosts"]
    extra = shlex.join([*decode["extraArgs"], *whole["router"]["extraArgs"]])
    assert read_up(f"baton up org/m {extra}", monkeypatch).worker["page_size"] == 128


def test_a_rate_gets_the_fewest_gpus_that_were_seen_to_suffice(model, monkeypatch):
    text, report = ask(model, f"--rate 30 {QUICK}")
    gpus, results = report["recommended"]["gpus"], report["results"]
    assert gpus == min(each["layout"]["gpus"] for each in results if each["figures"])
    assert gpus - 1 in {each["layout"]["gpus"] for each in results}
    assert 1 < gpus * 42_000 / (30 * 4000) < 2  # An H100 was measured at 42,000 tokens/s.
    assert text.splitlines()[-1] == report["command"]
    assert len(read_up(report["command"], monkeypatch).shape.roles()) == gpus


def test_a_rate_is_tried_on_every_chunk_size_that_was_given(model):
    flags = f"--rate 4 --gap-ms 100 --colocated-chunks 16,32,4096 {QUICK}"  # A whole prompt's step.
    best = ask(model, flags)[1]["recommended"]
    assert (best["gpus"], best["chunk_tokens"]) == (1, 4096)


def test_a_model_too_large_for_one_gpu_gets_several_and_ends_with_values(model):
    change(model, num_hidden_layers=360)
    flags = f"--gpus 16 --prefill 0 --itl-target-ms 0 --precision-percent 50 --ttft-ms 3000 {QUICK}"
    text, report = ask(model, f"{flags} --helm-values {model}/values.yaml")
    values = yaml.safe_load((model / "values.yaml").read_text())
    assert values == report["helm_values"] == yaml.safe_load(text[text.index("# Values") :])
    assert values["decode"]["replicas"] * values["decode"]["tensorParallelSize"] == 16
    assert "collectives' times are assumed" in text


def test_a_fleet_and_a_rate_give_the_latencies(model):
    def ttft(rate):
        flags = f"--gpus 1 --rate {rate} --input-tokens 4000 --output-tokens 3 --requests 30"
        return ask(model, flags)[1]["results"][0]["first_token_p50_ms"]

    computing, intake = 95, 3 + 4000 * 0.004 / 7  # Seven parts are tokenized at once.
    assert ttft(0.5) - intake == pytest.approx(computing, rel=0.1)
    assert ttft(30) > 1000


def test_a_prediction_gives_the_router_a_ttft_target_only_if_asked(model):
    def pause(target):
        flags = "--gpus 2 --prefill 1 --rate 1 --input-tokens 4000 --output-tokens 5 --requests 5"
        _, report = ask(model, f"{flags} --link-gb-per-s 4 --policy cache-aware {target}")
        assert report["settings"]["ttft_ms"] == 1000
        return report["results"][0]["longest_pause_ms"]

    assert pause("--ttft-target-ms 1000") < 20 < pause("")


def test_no_layout_has_larger_chunks_than_were_allowed(model):
    _, report = ask(model, f"--gpus 1 {QUICK} --chunk-tokens 300 --gap-ms 100")
    assert max(each["layout"]["chunk_tokens"] for each in report["results"]) == 300
    assert "--chunk-tokens=" in report["command"]


def test_mixed_is_simulated_with_the_lengths_and_times_that_the_benchmark_sends():
    mixed = WORKLOADS["mixed"]
    run = UnrelatedPrompts(LoadTarget(None, "m", IdPrompts(99), None, None), mixed)
    planned = as_benched(mixed)
    assert [each.at - planned[0].at for each in planned] == list(run.arrivals())
    assert [each.prompt_tokens for each in planned] == run._lengths


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("", "give --gpus, or --rate"),
        ("--rate 1e9", "at most 1,024 can be simulated"),
        ("--rate -1", "--rate takes a positive number"),
        ("--rate 0.001", "--rate must be at least 0.01"),
        ("--gpus 1 --rate 8 --workload mixed --ttft-ms 5", "--ttft-ms has no effect on mixed"),
        ("--gpus 2 --json p --helm-values p", "name the same file"),
        ("--gpus 2 --host-cache-gb 1e9", "lower --kv-tokens or --host-cache-gb"),
        ("--gpus 2 --host-cache-gb 0.001", "less than one page: raise --host-cache-gb"),
        ("--gpus 2 --expert-imbalance 2", "no effect on a model without experts"),
        ("--gpus 8 --dp-size 2", "--dp-size is for models with experts"),
        ("--rate 5 --prefill 1", "--prefill has no effect without --gpus"),
        ("--gpus 2 --rate 5 --concurrency 2", "--rate has no effect with --concurrency"),
        ("--gpus 2 --rate 5 --gap-percentile 99", "with both --gpus and --rate"),
        ("--gpus 2 --kv-store-gb 9 --no-prefix-cache", "--kv-store-gb has no effect"),
        ("--gpus 2 --tp-size 4", "more than the 2"),
        ("--gpus 8 --tp-size 3", "32 query heads cannot be split among 3"),
        ("--gpus 8 --tp-size 2 --ep-size 2", "--ep-size is for models with experts"),
        ("--gpus 8 --tp-size 4 --prefill 2", "no room for a decode worker"),
        ("--gpus 64 --pp-size 40", "exceeds the model's 36 layers"),
        ("--gpus 2 --gpu-type H200 --costs c.json", "--gpu-type has no effect with --costs"),
    ],
)
def test_a_question_without_an_answer_is_refused_in_one_line(model, flags, complaint):
    result = CliRunner().invoke(app, ["plan", "--model", str(model), *f"{SMALL} {flags}".split()])
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert complaint in result.stderr

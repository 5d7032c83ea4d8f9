"""`baton plan`, as a user runs it."""

import json
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from typer.testing import CliRunner

from baton.cli import app
from tests.support import ROOT

SMALL = "--input-tokens 256 --output-tokens 3"
ENDLESS_SEARCHES = """
import os, signal
from baton.cli import app
from baton.tools.plan.trial import Trial

Trial.run = lambda _: (os.write(1, b"%d\\n" % os.getpid()), signal.pause())
if __name__ == "__main__":
    app()
"""


def plan(model, flags):
    return CliRunner().invoke(app, ["plan", "--model", str(model), "--gpus", "2", *flags.split()])


def test_a_plan_needs_no_torch_and_gives_a_table_json_and_a_plot(model):
    script = (
        "import sys; sys.modules['torch'] = None; from baton.cli import app; app(prog_name='baton')"
    )
    flags = f"--gpus 2 {SMALL} --requests 100 --precision-percent 25"
    command = [sys.executable, "-c", script, "plan", "--model", str(model), *flags.split()]
    command += ["--json", str(model / "p.json"), "--plot", str(model / "p.svg")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    report = json.loads((model / "p.json").read_text())
    best = max(result["rate"] for result in report["results"])
    assert {result["layout"]["prefill"] for result in report["results"]} == {0, 1}
    assert report["recommended"] in [r["layout"] for r in report["results"] if r["rate"] == best]
    assert f"for {best:.4g} requests/s" in done.stdout
    assert done.stdout.lstrip().startswith("Simulated")
    assert "Goodput, requests/s" in (model / "p.svg").read_text()


def test_what_limits_a_prediction_is_said(model):
    config = json.loads((model / "config.json").read_text()) | {"num_hidden_layers": 18}
    (model / "config.json").write_text(json.dumps(config))
    rows = [
        {"timestamp": at * 1000, "input_length": length, "output_length": 2, "hash_ids": []}
        for at, length in enumerate([100, 50_000, 200])
    ]
    (model / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = plan(model, f"--trace {model / 't.jsonl'} --concurrency 2")
    assert result.exit_code == 0, result.output
    for caveat in "0.5 times the weights", "1 of the trace's 3 requests are left out", "repeat":
        assert caveat in result.stdout


def test_a_trace_of_unknown_units_is_planned_once_they_are_given(model):
    rows = [f"{at / 2},100,2,{at} 0" for at in range(4)]
    (model / "t.csv").write_text(
        "\n".join(["timestamp,input_length,output_length,hash_ids", *rows])
    )
    flags = f"--trace {model / 't.csv'} --concurrency 2"
    for flag in "--trace-block-tokens 64", "--trace-time-unit s":
        assert f"give {flag.split()[0]}" in plan(model, flags).output
        flags += f" {flag}"
    assert plan(model, flags).exit_code == 0


def test_a_plan_that_finds_nothing_says_why(model):
    rows = [f"{index // 20 * 1000},4000,2" for index in range(200)]
    (model / "t.csv").write_text("\n".join(["timestamp,input_length,output_length", *rows]))
    flags = "--ttft-ms 300 --requests 100 --prefill 1 --precision-percent 50"
    result = plan(model, f"--trace {model / 't.csv'} {flags}")
    assert "Most missed for their TTFT: raise --ttft-ms or --gpus" in result.stdout
    assert "Up to 20 of the trace's requests arrive at one moment" in result.stdout


def test_searches_end_with_the_command(model, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    flags = f"--gpus 2 {SMALL} --requests 100"
    script = model / "baton_with_endless_searches.py"
    script.write_text(ENDLESS_SEARCHES)
    command = [sys.executable, str(script), "plan", "--model", str(model), *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        searches = [psutil.Process(int(process.stdout.readline())) for _ in range(2)]
        process.kill()
        try:
            # The searches share the pipe, so that ends only when they all have.
            assert process.communicate(timeout=60)[0] == ""
        finally:
            for search in searches:
                with suppress(psutil.NoSuchProcess):
                    search.kill()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("", "give --trace, --workload"),
        ("--workload talk", "there is no workload 'talk'"),
        ("--trace missing.csv", "missing.csv"),
        ("--trace any.csv --input-tokens 5", "--input-tokens has no effect with --trace"),
        (f"{SMALL} --costs missing.json", "cannot read the step costs"),
        (f"{SMALL} --ttft-ms nan", "--ttft-ms takes a positive number"),
        (f"{SMALL} --gap-ms 0", "--gap-ms takes a positive number"),
        (f"{SMALL} --gap-ms 2", "no fleet can meet --gap-ms 2"),
        (f"{SMALL} --ttft-ms 5", "no fleet can meet --ttft-ms 5"),
        (f"{SMALL} --prefill 2", "from 0 to 1"),
        (f"{SMALL} --prefill 1 --colocated-chunks 512", "unless --prefill includes 0"),
        (f"{SMALL} --prefill 0 --prefill-tp-size 2", "when every worker is colocated"),
        (f"{SMALL} --concurrency 4 --gap-ms 9", "--gap-ms has no effect with --concurrency"),
        (f"{SMALL} --requests 10", "at least 100"),
        (f"{SMALL} --kv-tokens 128", "no request fits 128 tokens"),
        (f"{SMALL} --kv-tokens 1", "less than one page"),
        (f"{SMALL} --page-size 1000000", "lower --page-size"),
        (f"{SMALL} --page-size 7", "a power of two"),
        (f"{SMALL} --prefill 0 --colocated-chunks 64 --chunk-tokens 128", "--chunk-tokens has no"),
        (f"{SMALL} --concurrency 100000000", "at most 1,000,000"),
        ("--trace t.csv --json ./t.csv", "t.csv is an input"),
        (f"{SMALL} --costs c.json --json c.json", "c.json is an input"),
        (f"{SMALL} --plot plan.doc", "ends in .png"),
        (f"{SMALL} --json /no/such/folder/plan.json", "cannot write"),
        (f"{SMALL} --json {sys.executable}/plan.json", "cannot write"),
        (f"{SMALL} --kv-tokens {10**18}", "too many to simulate: lower --kv-tokens"),
    ],
)
def test_bad_input_is_refused_in_one_line(model, flags, complaint):
    result = plan(model, flags)
    assert result.exit_code == 1
    assert complaint in result.stderr
    assert result.stderr.count("\n") == 1

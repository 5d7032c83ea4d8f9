"""scripts/study_disaggregation.py, on fleets whose goodput is known."""

from dataclasses import replace

import pytest

from scripts import study_disaggregation as study
from tests.unit.baton.plan.test_search import MET


@pytest.fixture
def case(tmp_path):
    trace = tmp_path / "trace.jsonl"
    line = '{{"timestamp": {0}, "input_length": 500, "output_length": 9, "hash_ids": [{0}]}}\n'
    trace.write_text("".join(map(line.format, range(0, 60_000, 3000))))
    return study.Case(study.MODELS[0], "Azure", trace, True, 1, 1, tmp_path)


def run(case, monkeypatch, meets):
    """Its row of the table."""

    def trial(self, scenario, layout, rate):
        policy = scenario.deployment.settings.policy
        split = study.DEFAULT if policy == "adaptive" else study.PURE
        return MET if meets(study.COLOCATED if layout.colocated else split, layout, rate) else "gap"

    monkeypatch.setattr(study.Case, "trial", trial)
    study.run_case(case)
    return study.goodput_row(case, case.results())


@pytest.mark.parametrize(("default", "ratio"), [(100, "1.00"), (98, "0.98"), (96, "0.96")])
def test_a_loss_of_two_percent_is_told_from_one_of_four(case, monkeypatch, default, ratio):
    def meets(kind, layout, rate):
        split = default if kind == study.DEFAULT else 70
        return rate <= (100 if layout.colocated else split * (1 if layout.prefill == 1 else 0.9))

    row = run(case, monkeypatch, meets)

    assert (row[2], row[4], row[-1]) == ("98.9", "69.3 (1:3)", ratio)


def test_a_rival_that_missed_by_chance_is_tried_at_the_defaults_rate(case, monkeypatch):
    def meets(kind, layout, rate):
        known = case.results()
        if kind == study.COLOCATED:
            return rate <= (110 if study.DEFAULT in known else 100)
        return rate <= (110 if kind == study.DEFAULT else 50)

    assert run(case, monkeypatch, meets)[-2:] == ["1.00", "1.00"]


def test_a_kind_without_any_goodput_does_not_end_the_study(case, monkeypatch):
    row = run(case, monkeypatch, lambda kind, _, rate: kind == study.DEFAULT and rate <= 100)
    assert (row[2], row[4], row[5].split()[0], row[-1]) == ("0", "0", "98.9", "")


def test_a_restart_repeats_nothing_and_refuses_other_inputs(case, monkeypatch):
    row = run(case, monkeypatch, lambda *trial: trial[-1] <= 100)
    assert run(case, monkeypatch, lambda *_: pytest.fail("a trial ran again")) == row
    with pytest.raises(SystemExit, match="use a new folder"):
        replace(case, longer=2).results()


def test_the_tables_are_markdown(case, monkeypatch, capsys):
    monkeypatch.setattr(study, "hits", lambda *_: {"found": 0.25, "unlimited": 0.5})
    case = replace(case, trace="Mooncake", strict=False)
    run(case, monkeypatch, lambda *trial: trial[-1] <= 100)

    study.show([case])

    lines = capsys.readouterr().out.splitlines()
    assert "| Qwen3-8B | 25.0%, 50% | 25.0%, 50% |" in lines
    assert any(each.startswith("| Qwen3-8B | Mooncake, loose | 98.9 | 98.9 |") for each in lines)

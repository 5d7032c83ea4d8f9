import random
import string
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from baton.tools.bench.prompts import IdPrompts, TextPrompts, load_tokenizer
from baton.tools.bench.settings import LoadSettings, choose_workloads


def test_flags_override_a_named_workload_and_sweep_it():
    workloads = choose_workloads(
        LoadSettings(workload=["chat"], output_tokens=9, concurrency="8,256")
    )
    shapes = [(w.input_tokens, w.output_tokens, w.concurrency, w.requests) for w in workloads]
    assert shapes == [(1024, 9, 8, 192), (1024, 9, 256, 256)]


def test_mixed_keeps_its_proportions_and_is_an_open_loop_unless_told_otherwise():
    (mixed,) = choose_workloads(LoadSettings(workload=["mixed"], requests=20))
    assert (mixed.rate, mixed.concurrency) == (8, None)
    assert mixed.prompt_lengths() == [512] * 14 + [4096] * 5 + [16_384]
    (closed,) = choose_workloads(LoadSettings(workload=["mixed"], concurrency="4"))
    assert (closed.rate, closed.concurrency) == (None, 4)


def test_a_target_may_be_unbounded():
    assert choose_workloads(LoadSettings(ttft_target_ms=float("inf"))) == choose_workloads(
        LoadSettings()
    )


def test_all_is_the_workloads_without_shared_prefixes():
    *five, conversation = choose_workloads(
        LoadSettings(workload=["all,conversation"], turns=4, turn_tokens=9)
    )
    assert [w.name for w in five] == ["single", "handoff", "prefill", "batch", "chat"]
    assert {(w.turns, w.turn_tokens) for w in five} == {(1, 0)}
    assert (conversation.input_tokens, conversation.turns, conversation.turn_tokens) == (8000, 4, 9)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"workload": ["chta"]}, "choose from single, handoff"),
        ({"workload": ["all"], "turns": 3}, "are for --workload conversation"),
        ({"workload": ["mixed"], "input_tokens": 9}, "--input-tokens has no effect on mixed"),
        ({"workload": ["mixed"], "gap_target_ms": 9}, "--gap-target-ms has no effect on mixed"),
        ({"speed": "2"}, "--speed has no effect without --trace"),
        ({"trace": "t.csv", "concurrency": "2"}, "--concurrency has no effect with --trace"),
        ({"trace": "t.csv", "speed": "2", "rate": "2"}, "--speed or --rate, not both"),
        ({"rate": "1", "concurrency": "2"}, "not both"),
        ({"rate": "1,nan"}, "--rate takes positive numbers"),
        ({"concurrency": "0"}, "--concurrency takes positive whole numbers"),
        ({"concurrency": "8", "requests": 4}, "raise --requests"),
        ({"timeout": float("inf")}, "--timeout takes a finite number"),
        ({"gap_target_ms": float("nan")}, "--gap-target-ms takes a finite number"),
        ({"trace": Path("t.jsonl"), "json": Path("t.jsonl").absolute()}, "is an input"),
        ({"json": Path(__file__, "report.json")}, "cannot write"),
    ],
)
def test_impossible_flags_are_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        choose_workloads(LoadSettings(**flags))


def test_text_has_an_exact_length_under_bpe_with_a_start_token():
    letters = random.Random(0)
    words = ["".join(letters.choices(string.ascii_lowercase[:6], k=3)) for _ in range(3000)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<s>"])
    tokenizer.train_from_iterator([" ".join(words), *words], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    prompts = TextPrompts(tokenizer)
    for length in (2, 3, 100, 8192):
        assert len(tokenizer.encode(prompts.make(length))) == length


def test_prompts_differ_from_the_first_token_on_and_between_invocations():
    prompts = IdPrompts(999)
    made = [prompts.make(16) for _ in range(900)]
    assert len({prompt[0] for prompt in made}) == 900
    assert max(map(max, made)) <= 999
    assert IdPrompts(999).make(16) != made[0]


def test_a_folder_without_a_tokenizer_is_named(tmp_path):
    with pytest.raises(ValueError, match=f"cannot load the tokenizer {tmp_path}"):
        load_tokenizer(str(tmp_path))

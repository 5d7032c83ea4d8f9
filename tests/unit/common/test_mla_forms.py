"""Which chunks of a step expand their latents."""

import random

import pytest

from common.mla_forms import MLAForms


def forms(heads):
    return MLAForms(heads, rank=512, rotated=64, expanded=320, most_tokens=8448)


@pytest.mark.parametrize(
    ("heads", "start", "count", "expands"),
    [
        (128, 0, 128, True),
        (128, 16_384, 128, False),
        (128, 16_384, 512, True),
        (16, 16_384, 256, False),
        (16, 16_384, 512, True),
        (16, 32_768, 512, False),
        (16, 32_768, 1024, True),
    ],
)
def test_a_chunk_takes_the_form_that_was_faster_on_an_h200(heads, start, count, expands):
    assert bool(forms(heads).choose([start], [count]).saved) == expands


def test_the_end_of_a_long_prompt_stays_absorbed_before_a_new_one():
    assert forms(128).choose([16_000, 0], [20, 1500])[:2] == (1, 128)


def test_a_new_prompt_always_expands_so_that_a_warm_up_runs_that_form():
    assert all(forms(heads).choose([0], [n]).saved for heads in (1, 128) for n in (1, 100, 8192))


def test_the_chosen_heads_fit_the_scratch_and_divide_all_heads():
    rng, expansions = random.Random(0), 0
    for _ in range(500):
        sizes = forms(rng.choice([4, 16, 128]))
        starts = [rng.choice([0, rng.randrange(200_000)]) for _ in range(rng.randrange(4))]
        counts = [rng.randrange(1, 2700) for _ in starts]
        first, heads, saved = sizes.choose(starts, counts)
        if saved:
            expansions += 1
            assert sum(starts[first:] + counts[first:]) * (576 + 320 * heads) <= sizes.scratch
            assert sizes.heads % heads == 0
    assert expansions > 100

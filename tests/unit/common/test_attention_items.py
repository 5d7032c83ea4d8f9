"""How a step's attention is divided for the GPU, which needs no GPU."""

import numpy as np
import pytest

from common.kernels.cuda.items import SPAN_STEP, decode_items


def items_of(lengths, spare=49, window=None):
    positions = np.array(lengths, np.int32) - 1
    return decode_items(positions, 1000 * np.arange(len(lengths), dtype=np.int32), spare, window)


@pytest.mark.parametrize("window", [None, 128, 4096])
def test_the_spans_of_each_row_cover_what_it_sees_and_fit_the_room(window):
    random = np.random.default_rng(0)
    for _ in range(100):
        lengths = 1 + random.lognormal(6, 2, random.integers(40)).clip(max=10**5).astype(int)
        spare = random.integers(1, 200)
        items = items_of(lengths, spare, window)
        assert len(items) <= len(lengths) + spare
        for row, length in enumerate(lengths):
            (own,) = np.nonzero(items[:, 0] == row)
            _, tokens, positions, tables, begins, ends, firsts, parts = items[own].T
            assert {*zip(tokens, positions, tables, strict=True)} == {(1, length - 1, 1000 * row)}
            assert {*zip(firsts, parts, strict=True)} == {(own[-1] - len(own) + 1, len(own))}
            assert 0 <= max(0, length - (window or length)) - begins[0] < SPAN_STEP
            assert [*ends] == [*begins[1:], length]


def test_equal_rows_that_fill_the_gpu_are_not_split():
    assert len(items_of([1100, 1200] * 49)) == 98


def test_a_last_wave_of_few_rows_is_cut_until_it_fills_the_gpu():
    assert [*items_of([1150] * 64)[:, 7]] == [1] * 49 + [3] * 45


def test_a_few_rows_make_one_wave():
    assert len(items_of([4200] * 16)) == 48


def test_a_long_row_among_short_ones_is_cut_finer_and_comes_first():
    items = items_of([600] * 20 + [16_500])
    assert (items[:, 5] - items[:, 4]).max() < 1000
    assert items[0, 0] == 20

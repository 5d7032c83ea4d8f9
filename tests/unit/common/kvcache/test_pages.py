from itertools import pairwise
from random import Random

import pytest

from common.kvcache.pages import PagePool, release_all
from common.wire.footprint import Footprint


def pool_with_free(total, free):
    pool = PagePool(total, Footprint(4))
    tables = [pool.take(1) for _ in range(total)]
    for page in free:
        tables[page].release()
    return pool


def test_a_prompt_takes_the_lowest_run_that_is_long_enough():
    pool = pool_with_free(16, [0, 1, 4, 5, 6, 9, 10, 11, 12])
    assert pool.take(3).pages == [4, 5, 6]


def test_without_such_a_run_it_takes_the_longest():
    pool = pool_with_free(16, [0, 2, 3, 4, 6, 7, 9, 10, 11, 12])
    assert pool.take(8).pages == [9, 10, 11, 12, 2, 3, 4, 6]
    assert pool.blank.runs == [(0, 1), (7, 8)]


def test_growth_leaves_the_low_runs_whole():
    pool = PagePool(8, Footprint(4))
    table = pool.take(2)
    pool.grow(table)
    assert (table.pages, pool.blank.runs) == ([0, 1, 7], [(2, 7)])


def test_pages_return_when_their_last_user_lets_go():
    pool = PagePool(4, Footprint(4))
    table = pool.take(3)
    table.retain()
    table.retain()
    table.release()
    release_all([table])
    assert pool.tokens_used == 12
    release_all([table])
    assert (pool.tokens_used, pool.blank.runs) == (0, [(0, 4)])


def test_taking_more_than_is_free_raises_and_changes_nothing():
    pool = PagePool(4, Footprint(4))
    with pytest.raises(RuntimeError, match="5 pages"):
        pool.take(5)
    assert (pool.free, pool.blank.runs) == (4, [(0, 4)])


@pytest.mark.parametrize("seed", range(10))
def test_each_page_is_free_or_held_once_and_runs_are_merged(seed):
    random, pool, tables = Random(seed), PagePool(64, Footprint(4)), []
    for _ in range(500):
        move = random.random()
        if move < 0.4 and pool.free:
            count = random.randint(1, min(pool.free, 12))
            tables.append(pool.take(count))
            assert len(tables[-1].pages) == count
        elif move < 0.65 and pool.free and tables:
            pool.grow(random.choice(tables))
        elif tables:
            tables.pop(random.randrange(len(tables))).release()
        free = [page for start, end in pool.blank.runs for page in range(start, end)]
        assert len(free) == pool.free
        assert sorted(free + [page for table in tables for page in table.pages]) == list(range(64))
        assert all(start < end for start, end in pool.blank.runs)
        assert all(before[1] < after[0] for before, after in pairwise(pool.blank.runs))

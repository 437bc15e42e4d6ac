"""The order of the rows, and the ranks' shares of them."""

import tracemalloc

import numpy as np
import pytest

from gradpool._training.plan import BatchPlan, shuffled

LONG = (1 << 20) + 12_345  # too long to list, and no square


def test_an_order_that_is_computed_as_needed_has_every_row_once_and_is_well_mixed():
    order = shuffled(range(LONG), LONG, seed=7, epoch=0)
    assert np.array_equal(np.sort(order), np.arange(LONG))
    assert np.array_equal(shuffled(range(500, 600), LONG, 7, 0), order[500:600])
    others = np.arange(LONG), np.roll(order, 1), shuffled(range(LONG), LONG, 7, 1)
    assert all(abs(np.corrcoef(order, other)[0, 1]) < 0.005 for other in others)


def test_the_orders_stay_as_they_are_since_a_checkpoint_holds_only_its_steps():
    listed = np.random.RandomState([0, 3, 0, 2]).permutation(50)
    assert shuffled(range(50), 50, 3, 2).tolist() == listed.tolist()
    assert shuffled(range(3), 10**8, 3, 2).tolist() == [36408695, 48741412, 19965997]


def test_a_share_of_a_hundred_million_rows_takes_no_memory_to_speak_of():
    tracemalloc.start()
    rows = BatchPlan(10**8, 256, 3, 0).rows(1_000_000, 1, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(rows.tolist())) == 128 and 10**7 < rows.max() < 10**8 and peak < 100_000


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_a_loaders_share_is_never_empty_nor_one_row_of_several_and_each_row_counts_once(ranks):
    for length in range(1, 20):
        plan = BatchPlan(length, 32, 1, 0, shuffle=False, pads=True)
        shares = [plan.rows(0, rank, ranks).tolist() for rank in range(ranks)]
        weights = [plan.weight(0, rank, ranks) for rank in range(ranks)]
        assert min(map(len, shares)) >= min(length, 2)
        assert all(w in (0, len(share)) for share, w in zip(shares, weights, strict=True))
        counted = [row for share, w in zip(shares, weights, strict=True) if w for row in share]
        assert counted == list(range(length))

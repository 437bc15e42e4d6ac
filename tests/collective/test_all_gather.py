"""`Group.all_gather`, with ranks as threads."""

import ml_dtypes
import numpy as np
import pytest

import gradpool as gp
from support.ranks import run_threads

ARRAYS = {
    "first dimensions that differ": lambda rank: np.full((2 * rank, 3), rank),
    "many rounds": lambda rank: np.random.default_rng(rank).random(400_003 * rank + 1),
    "scalars": lambda rank: np.float32(rank),
    "bfloat16": lambda rank: np.arange(rank + 1).astype(ml_dtypes.bfloat16),
    "strided, and big-endian": lambda rank: (np.arange(12) + rank).astype(">i4").reshape(3, 4).T,
    "empty rows": lambda rank: np.ones((rank, 0), bool),
}


@pytest.mark.parametrize("hosts", ["a", "aaa", "aba"])
def test_every_rank_gets_every_array_in_rank_order(hosts):
    def gather(group):
        return {name: group.all_gather(make(group.rank)) for name, make in ARRAYS.items()}

    for result in run_threads(len(hosts), gather, hosts=hosts):
        for name, make in ARRAYS.items():
            assert len(result[name]) == len(hosts)
            for rank, array in enumerate(result[name]):
                expected = np.asarray(make(rank))
                assert (array.dtype.name, array.shape) == (expected.dtype.name, expected.shape)
                assert np.array_equal(array, expected) and array.flags.writeable


def test_an_array_may_be_larger_than_a_message():
    def gather(group):
        own = np.full((65 << 20) * group.rank, 7, np.uint8)
        return [(len(each), int(each.sum())) for each in group.all_gather(own)]

    assert run_threads(2, gather) == [[(0, 0), (65 << 20, 7 * 65 << 20)]] * 2


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (np.ones((2, 4)), r"rank 1 called all_gather of float64\[n, 4\], but rank 0 .*\[n, 3\]"),
        (np.ones((2, 3), "f"), "float32"),
        (np.float64(1), r"float64\[\]"),
        (np.array([None]), "has dtype 'object'"),
        ([1, 2], "must be an array, not list"),
    ],
)
def test_ranks_that_disagree_all_raise_and_go_on(odd, words):
    def gather(group):
        with pytest.raises((gp.TensorMismatchError, TypeError), match=words):
            group.all_gather(odd if group.rank == 1 else np.ones((2, 3)))
        return np.concatenate(group.all_gather(np.array([group.rank]))).tolist()

    assert run_threads(3, gather) == [[0, 1, 2]] * 3

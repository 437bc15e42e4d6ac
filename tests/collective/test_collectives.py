"""What the collectives compute, on every arrangement of hosts and transports."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

import gradpool as gp
from gradpool._collective.forming.mesh import Mesh
from support.ranks import run_ranks, run_threads

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
INTEGERS = [
    np.bool_,
    np.int8,
    np.uint8,
    np.int16,
    np.uint16,
    np.int32,
    np.uint32,
    np.int64,
    np.uint64,
]
# Host labels by rank. Ranks with one label share memory, and the others use TCP.
ARRANGEMENTS = ["a", "aa", "ab", "aaa", "abc", "aab", "abab", "baaba", "abcbca"]


def values(rank, shape, dtype):
    rng = np.random.default_rng([rank, np.prod(shape, dtype=int)])
    if dtype in FLOATS:
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    return np.asarray(rng.integers(0, 2 if dtype is np.bool_ else 2**62, shape)).astype(dtype)


def model(rank, length):
    tensors = {
        np.dtype(d).name: values(rank, length + i, d) for i, d in enumerate(FLOATS + INTEGERS)
    }
    return tensors | {"scalar": values(rank, (), np.float32), "empty": np.empty((0, 3))}


def reference(arrays, op):
    """In rank order, with half types in float32."""
    dtype = arrays[0].dtype
    if op == "min":
        return functools.reduce(np.minimum, arrays)
    if op == "max" or (op == "mean" and dtype not in FLOATS):
        return functools.reduce(np.maximum, arrays)
    wide = np.float32 if dtype in FLOATS[2:] else dtype
    total = functools.reduce(np.add, [array.astype(wide) for array in arrays])
    return np.asarray(total / len(arrays) if op == "mean" else total).astype(dtype)


@pytest.mark.parametrize("hosts", ARRANGEMENTS)
@pytest.mark.parametrize("op", ["mean", "sum", "max", "min"])
def test_flat_all_reduce_has_the_bits_of_a_sum_in_rank_order(hosts, op):
    lengths = [1, 20_011]

    def work(group):
        results = [model(group.rank, length) for length in lengths]
        for tensors in results:
            group.all_reduce(tensors, op)
        return results

    results = run_threads(len(hosts), work, hosts=hosts)
    for case, length in enumerate(lengths):
        inputs = [model(rank, length) for rank in range(len(hosts))]
        for name in inputs[0]:
            expected = reference([tensors[name] for tensors in inputs], op)
            assert all(result[case][name].tobytes() == expected.tobytes() for result in results), (
                name
            )


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("hosts", ["aa", "aab", "abab", "baaba", "abcbca"])
def test_hierarchical_agrees_with_flat_and_has_the_same_bits_everywhere(hosts, transport):
    cases = [("mean", 1), ("mean", 70_001), ("sum", 999), ("max", 5003), ("min", 33)]

    def work(group):
        results = [model(group.rank, length) for _, length in cases]
        for tensors, (op, _) in zip(results, cases, strict=True):
            group.all_reduce(tensors, op, hierarchical=True)
        return results

    results = run_threads(len(hosts), work, hosts=hosts, transport=transport)
    for case, (op, length) in enumerate(cases):
        inputs = [model(rank, length) for rank in range(len(hosts))]
        for name, found in results[0][case].items():
            assert all(result[case][name].tobytes() == found.tobytes() for result in results)
            expected = reference([tensors[name] for tensors in inputs], op)
            if found.dtype in FLOATS and op in ("mean", "sum"):
                eps = float(ml_dtypes.finfo(found.dtype).eps)
                atol = 16 * min(eps, np.finfo(np.float32).eps)
                np.testing.assert_allclose(found.astype(float), expected.astype(float), eps, atol)
            else:
                np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("hosts", ["aa", "ab", "aaaa", "abab"])
def test_processes_reduce_tensors_of_many_chunks(hosts):
    def work(rank):
        count = len(hosts)
        ramp = (np.arange(9_000_001) % 1021).astype(np.float32)
        with gp.Group(host=hosts[rank]) as group:
            for hierarchical in (False, True):
                array = ramp + rank
                group.all_reduce(array, "sum", hierarchical=hierarchical)
                assert np.array_equal(array, count * ramp + sum(range(count)))
            array = ramp + rank
            group.broadcast(array, root=1)
            assert np.array_equal(array, ramp + 1)

    run_ranks(len(hosts), work)


def test_fewer_elements_than_ranks_and_a_length_that_does_not_divide():
    def summed(make):
        def work(group):
            array = make(group.rank)
            group.all_reduce(array, "sum")
            return array.tolist()

        return work

    assert run_threads(4, summed(lambda r: np.array([r, r + 1.0]))) == [[6, 10]] * 4
    assert run_threads(3, summed(lambda r: 100.0 * r + np.arange(7))) == [[*range(300, 319, 3)]] * 3


@pytest.mark.parametrize("hosts", ARRANGEMENTS)
def test_broadcast_copies_the_bits_of_any_root_and_only_reads_them(hosts):
    def work(group):
        for root in {0, len(hosts) // 2, len(hosts) - 1}:
            for length in (2, 30_001):
                tensors = model(group.rank, length)
                for array in tensors.values():
                    array.flags.writeable = group.rank != root
                group.broadcast(tensors, root)
                for name, expected in model(root, length).items():
                    assert tensors[name].tobytes() == expected.tobytes()

    run_threads(len(hosts), work, hosts=hosts)


def test_any_strides_alignment_and_byte_order_are_reduced_by_index():
    grid = np.arange(24.0).reshape(4, 6)

    def work(group):
        backing = np.zeros((8, 6))
        unaligned = np.zeros(24 * 8 + 1, np.uint8)[1:].view(float).reshape(4, 6)
        forms = [backing[::-2], np.zeros((4, 6), order="F"), np.zeros((4, 6), ">f8"), unaligned]
        array = forms[group.rank]
        array[...] = grid * group.rank
        group.all_reduce(array, "sum")
        np.testing.assert_array_equal(array, 6 * grid)
        assert not backing[::2].any()
        array[...] = grid + group.rank
        group.broadcast([array], root=1)
        np.testing.assert_array_equal(array, grid + 1)

    run_threads(4, work)


def test_torch_tensors_are_written_in_place():
    torch = pytest.importorskip("torch")

    def work(group):
        tensors = [
            torch.full((3, 2), group.rank + 1.0, requires_grad=True),
            torch.full((5, 4), group.rank + 1.0, dtype=torch.bfloat16).T,
        ]
        group.all_reduce(tensors)
        group.all_reduce(tensors[0], "sum")
        return [tensor.unique().tolist() for tensor in tensors]

    assert run_threads(2, work) == [[[3.0], [1.5]]] * 2


def test_mappings_match_by_name_in_any_order():
    def work(group):
        tensors = {"a": np.ones(2), "b": np.full(2, 10.0)}
        group.all_reduce(dict(reversed(tensors.items())) if group.rank else tensors, "sum")
        return tensors["a"][0], tensors["b"][0]

    assert run_threads(2, work) == [(2, 20)] * 2


@pytest.mark.parametrize("length", [3, 400_000])
def test_tied_tensors_are_reduced_once(length):
    def work(group):
        tied = np.full(length, group.rank + 1.0)
        group.all_reduce({"embedding": tied, "head": tied, "row": tied[1:]}, "sum")
        return set(tied)

    assert run_threads(2, work) == [{3}] * 2


@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize("op", ["mean", "sum", "max", "min"])
def test_infinities_and_nans_pass_through(op, hierarchical):
    rows = np.array(
        [[np.nan, 1, np.inf, np.inf], [1, np.nan, 1, -np.inf], [1, 1, 1, 1]], np.float32
    )

    def work(group):
        array = rows[group.rank].copy()
        group.all_reduce(array, op, hierarchical=hierarchical)
        return array

    with np.errstate(invalid="ignore"):
        expected = reference(list(rows), op)
    for result in run_threads(3, work, hosts="aba"):
        np.testing.assert_array_equal(result, expected)


def test_a_mean_of_large_halves_does_not_overflow():
    def work(group):
        array = np.full(3, 60000, np.float16)
        group.all_reduce(array, hierarchical=True)
        return array.tolist()

    assert run_threads(3, work, hosts="aab") == [[60000] * 3] * 3


def test_layouts_that_change_between_calls_are_followed():
    def work(group):
        for shapes in [[(2, 3), 4], [(3, 2), 4], [(2, 3), 5], [(2, 3), 4], [], [1] * 1000]:
            for dtype in (np.float32, np.int32):
                tensors = [np.ones(shape, dtype) for shape in shapes]
                group.all_reduce(tensors, "sum")
                assert all((array == 2).all() for array in tensors)

    run_threads(2, work)


@pytest.mark.parametrize("hosts", ["a", "aa", "aab"])
def test_a_lone_array_like_an_earlier_one_gets_its_own_result(hosts):
    """Such a call takes a shorter path, which the ranks need not all take."""
    forms = [
        lambda array: array,
        lambda array: np.repeat(array, 2)[::2],
        lambda array: array.astype(array.dtype.newbyteorder()),
    ]

    def work(group):
        for turn, op, dtype, length in itertools.product(
            range(9), ["mean", "max"], [np.float32, np.int32], [5, 70_000]
        ):
            op = "sum" if (op, dtype) == ("mean", np.int32) else op
            inputs = [values(rank + 7 * turn, length, dtype) for rank in range(len(hosts))]
            array = forms[(turn // 3 if group.rank else turn) % 3](inputs[group.rank].copy())
            group.all_reduce(array, op)
            np.testing.assert_array_equal(array, reference(inputs, op))

    run_threads(len(hosts), work, hosts=hosts)


@pytest.mark.parametrize("hosts", ["a", "ab"])
def test_the_mean_of_only_integers_is_refused_and_the_group_goes_on(hosts):
    def work(group):
        count = np.array([10 + 80 * group.rank])
        for tensors in count, count, [count], {"n": count, "seen": np.array(True)}:
            with pytest.raises(ValueError, match="op='sum'"):
                group.all_reduce(tensors)
        assert count == 10 + 80 * group.rank
        group.all_reduce([])
        group.all_reduce(count, "sum")
        return count.item()

    assert set(run_threads(len(hosts), work, hosts=hosts)) == {10 if hosts == "a" else 100}


def test_nobody_passes_a_barrier_before_everyone_reaches_it():
    reached = []

    def work(group):
        for turn in range(1, 30):
            reached.append(turn)
            group.barrier()
            assert reached.count(turn) == 3

    run_threads(3, work, hosts="aab")


def test_no_rank_sends_more_than_its_share_and_hierarchy_spares_the_network():
    size = 4 << 20

    def work(group):
        array, counts = np.ones(size, np.uint8), [group.stats()]
        for hierarchical in (False, True):
            group.all_reduce(array, "max", hierarchical=hierarchical)
            counts.append(group.stats())
        group.broadcast(array)
        counts.append(group.stats())
        return np.diff([(c.bytes_sent, c.bytes_sent_between_hosts) for c in counts], axis=0) / size

    for flat, hierarchical, broadcast in run_threads(4, work, hosts="abab"):
        assert flat == pytest.approx([1.5, 1.0], rel=0.01)
        assert hierarchical == pytest.approx([1.5, 0.5], rel=0.01)
        assert broadcast[0] < 1.01


def test_one_pair_on_a_host_may_have_fallen_back_to_tcp(monkeypatch):
    dial, dialled = Mesh.dial, []

    def refuse_the_second(mesh, rank, deadline, shared_memory):
        if shared_memory:
            dialled.append(mesh.rank)
        return dial(mesh, rank, deadline, shared_memory=dialled.count(mesh.rank) != 2)

    def work(group):
        array = np.full(300_000, group.rank + 1, np.float32)
        group.all_reduce(array, "sum")
        return np.unique(array).tolist()

    monkeypatch.setattr(Mesh, "dial", refuse_the_second)
    assert run_threads(3, work) == [[6]] * 3
    assert sorted(dialled) == [1, 2, 2]

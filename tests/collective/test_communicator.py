"""The private collectives that training is built on."""

import threading
import time

import ml_dtypes
import numpy as np
import pytest

import gradpool as gp
from gradpool import _native
from gradpool._tensors.layout import Layout
from support.ranks import PATIENCE, run_threads

BUFFERS = ["statistic"]


def model(seed, length):
    rng = np.random.default_rng(seed)
    return {
        "weight": rng.standard_normal(length, np.float32),
        "half": rng.standard_normal(length + 1).astype(ml_dtypes.bfloat16),
        "unused": rng.standard_normal(5),
        "statistic": rng.standard_normal(length + 2),
        "count": rng.integers(-9, 9, 3),
    }


def reduce(group, held, length, **options):
    """Reduces what this rank holds into a model of its own, which is returned with the report."""
    target = model(99, length)
    layout, _ = Layout.of(target, BUFFERS)
    source = layout.read(held, "gradient {}", partial=True)
    output = layout.write(target, "tensor {}")
    return target, group._communicator.reduce(layout, source, output.tensors, **options)


def weighted_mean(contributions, weights, length):
    """In float64. What no weight stands behind keeps the target's value."""
    result = model(99, length)
    for name in result if sum(weights) else ():
        holders = [(c[name], w) for c, w in zip(contributions, weights, strict=True) if name in c]
        total = sum(w for _, w in holders) if name in BUFFERS else sum(weights)
        if holders and name == "count":
            result[name] = np.max([array for array, _ in holders], axis=0)
        elif holders and total:
            result[name] = sum(w * array.astype(float) for array, w in holders) / total
    return result


ALL = ["weight", "half", "unused", "statistic", "count"]
ROUNDS = [  # what each of four ranks holds, and its weight
    ([ALL] * 4, [1, 2, 3, 5]),
    ([ALL, [], ALL, []], [3, 0, 1e-3, 7]),
    ([["weight", "count"], ["half", "statistic"], ["weight", "statistic"], []], [2, 3, 4, 0]),
    ([["statistic", "count"], ["weight"], ["half"], ["half"]], [0, 0, 1e150, 3e150]),
    ([ALL] * 4, [0, 0, 0, 0]),
    ([[]] * 4, [1, 1, 1, 1]),
]


@pytest.mark.parametrize("length", [7, 150_001])
@pytest.mark.parametrize(
    ("hosts", "hierarchical"), [("aaab", False), ("abab", True), ("abbc", True)]
)
def test_weights_and_missing_tensors_follow_the_rule_of_a_round(hosts, hierarchical, length):
    models = [model(rank, length) for rank in range(4)]
    rounds = [
        ([{name: models[rank][name] for name in names[rank]} for rank in range(4)], weights)
        for names, weights in ROUNDS
    ]

    def work(group):
        rank = group.rank
        return [
            reduce(group, held[rank], length, weight=weights[rank], hierarchical=hierarchical)
            for held, weights in rounds
        ]

    results = run_threads(4, work, hosts=hosts)
    for (held, weights), outcomes in zip(rounds, zip(*results, strict=True), strict=True):
        first, report = outcomes[0]
        assert report.weights == weights
        untouched = model(99, length)
        changed = [i for i, name in enumerate(ALL) if (first[name] != untouched[name]).any()]
        assert report.indices == changed
        for name, expected in weighted_mean(held, weights, length).items():
            assert all(target[name].tobytes() == first[name].tobytes() for target, _ in outcomes)
            relative = 2**-7 if name == "half" else 0
            np.testing.assert_allclose(
                first[name].astype(float), expected.astype(float), relative, 2e-6
            )
        if not hierarchical:  # the very bits of the server's own pass
            layout, _ = Layout.of(untouched, BUFFERS)
            sources = [layout.read(each, "{}", partial=True) for each in held]
            terms = tuple((source, w, 1.0) for source, w in zip(sources, weights, strict=True))
            target = layout.write(untouched, "{}").tensors
            _native.apply(layout.native, terms, True, (target,), None, None, None)
            assert all(untouched[name].tobytes() == first[name].tobytes() for name in ALL)


@pytest.mark.parametrize("length", [7, 300_001])
@pytest.mark.parametrize(("hosts", "hierarchical"), [("a", False), ("aab", False), ("aab", True)])
def test_every_rank_learns_of_a_non_finite_value_wherever_it_lies(hosts, hierarchical, length):
    cases = [
        (rank, name, position, value)
        for rank in range(len(hosts))
        for name, position, value in [
            ("weight", 0, np.inf),
            ("half", length // 2, np.nan),
            ("statistic", -1, np.nan),
            ("statistic", -1, np.inf),
        ]
    ]

    def work(group):
        clean, found = model(group.rank, length), []
        for rank, name, position, value in cases:
            held = clean | {name: clean[name].copy()}
            if group.rank == rank:
                held[name][position] = value
            _, report = reduce(group, held, length, check=True, hierarchical=hierarchical)
            found.append(report.refused)
        return found

    expected = [
        None if name in BUFFERS and value == np.inf else (rank, ALL.index(name))
        for rank, name, _, value in cases
    ]
    assert run_threads(len(hosts), work, hosts=hosts) == [expected] * len(hosts)


def test_a_large_reduction_out_of_place_leaves_its_source_alone():
    def work(group):
        source, target = (
            np.full(9_000_003, group.rank + 1, np.float32),
            np.zeros(9_000_003, np.float32),
        )
        layout, tensors = Layout.of([source])
        group._communicator.reduce(layout, tensors, layout.write([target], "{}").tensors)
        assert (source == group.rank + 1).all() and (target == 1.5).all()

    run_threads(2, work)


def test_messages_of_any_length_are_gathered():
    sent = [b"", np.random.default_rng(0).bytes(2_500_001), b"short"]
    gathered = run_threads(3, lambda g: g._communicator.all_gather(sent[g.rank]), hosts="aab")
    assert gathered == [sent] * 3


def test_an_abort_is_seen_without_waiting_but_a_close_is_no_loss():
    steps = threading.Barrier(3)

    def work(group):
        communicator = group._communicator
        if group.rank == 1:
            group.close()
        steps.wait(PATIENCE)
        assert communicator.lost() is None
        steps.wait(PATIENCE)
        if group.rank == 2:
            communicator.abort(OSError("disk full"))
        if group.rank == 0:
            while (error := communicator.lost()) is None:
                time.sleep(0.005)
            assert isinstance(error, gp.WorkerLostError) and error.worker_ids == [2]
            assert "disk full" in str(error)

    run_threads(3, work, hosts="aab")

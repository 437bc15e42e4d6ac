"""compression= under the collective strategies, against the exact mean in float64."""

import threading

import ml_dtypes
import numpy as np
import pytest

import gradpool as gp
from support.elastic_jobs import arbiter
from support.ranks import run_threads, thread_outcomes

SGD = gp.optim.SGD(1.0)
SHAPES = {"w": (70, 301), "b": (3,), "scalar": (), "none": (0, 2)}
ERROR = {"bf16": 2**-8, "int8": 1 / 127, "int4": 1 / 7}  # at most, of a block's largest value


def zeros(dtype=np.float32):
    return {name: np.zeros(shape, dtype) for name, shape in SHAPES.items()}


def gradients(rank, step):
    rng = np.random.default_rng([rank, step])
    return {name: np.asarray(rng.uniform(-1, 1, shape), "f4") for name, shape in SHAPES.items()}


def weight(rank, step):
    return [1.0, 3.0, 0.0, 500.0, 2.0][(rank + step * step) % 5]


def exact(ranks_by_step):
    total = zeros(float)
    for step, ranks in enumerate(ranks_by_step):
        weights = [weight(rank, step) for rank in ranks]
        for name in total if any(weights) else ():
            own = [gradients(rank, step)[name] for rank in ranks]
            total[name] -= np.average(own, axis=0, weights=weights)
    return total


def train(opt, rank, steps):
    for step in steps:
        opt.step(gradients(rank, step), weight=weight(rank, step))


def distance(a, b):
    return max(np.abs(a[name] - b[name]).max(initial=0) for name in SHAPES)


def assert_same_bits(models):
    assert len({b"".join(array.tobytes() for array in each.values()) for each in models}) == 1


@pytest.mark.parametrize("kind", ERROR)
@pytest.mark.parametrize("hosts", ["ab", "abc", "abaab"])
def test_all_ranks_get_the_same_bits_and_what_is_dropped_is_repaid(hosts, kind):
    def work(group):
        model = zeros()
        with gp.DistributedOptimizer(model, SGD, "auto", group=group, compression=kind) as opt:
            train(opt, group.rank, range(12))
            lossy = {name: array.copy() for name, array in model.items()}
            for _ in range(60):
                opt.step(zeros())
        return lossy, model

    lossy, repaid = zip(*run_threads(len(hosts), work, hosts=hosts), strict=True)
    assert_same_bits(lossy)
    assert_same_bits(repaid)
    expected = exact([range(len(hosts))] * 12)
    assert 1e-4 < distance(lossy[0], expected) < 2 * ERROR[kind]
    assert distance(repaid[0], expected) < 2e-5


@pytest.mark.parametrize(("kind", "ratio"), [("bf16", 2), ("int8", 3.9), ("int4", 7.1)])
@pytest.mark.parametrize("hosts", ["ab", "aabb"])
def test_a_host_sends_one_compressed_copy(hosts, kind, ratio):
    def work(group):
        model = [np.zeros(1 << 18, np.float32)]
        with gp.DistributedOptimizer(model, SGD, group=group, compression=kind) as opt:
            before = group.stats().bytes_sent_between_hosts
            opt.step([np.ones_like(model[0])])
            return group.stats().bytes_sent_between_hosts - before

    sent = run_threads(len(hosts), work, hosts=hosts)
    assert sum(sent) / 2 == pytest.approx((1 << 20) / ratio, rel=0.03)


def test_on_one_host_nothing_is_lost():
    def work(group):
        with gp.DistributedOptimizer(model := zeros(), SGD, group=group, compression="int4") as opt:
            train(opt, group.rank, range(2))
        return model

    assert distance(run_threads(2, work)[0], exact([range(2)] * 2)) < 1e-6


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_buffers_stay_exact_and_a_missing_gradient_stays_missing(dtype):
    def work(group):
        model = {"w": np.zeros(300, dtype), "unused": np.ones(2, dtype), "n": np.zeros(1, int)}
        model["running_mean"] = np.zeros(2)
        own = {"w": np.full(300, group.rank + 1, dtype), "n": np.array([group.rank])}
        own["running_mean"] = np.array([1e-3, 100]) * group.rank
        decaying = gp.optim.SGD(1.0, weight_decay=0.5)
        with gp.DistributedOptimizer(model, decaying, group=group, compression="int4") as opt:
            opt.step(own)
        return {name: array.astype(float).tolist() for name, array in model.items()}

    for model in run_threads(2, work, hosts="ab"):
        assert model.pop("w") == pytest.approx([-1.5] * 300)
        assert model == {"unused": [1, 1], "n": [1], "running_mean": [5e-4, 50]}


@pytest.mark.parametrize("hosts", ["ab", "aab"])
def test_a_refused_step_leaves_no_trace_and_a_resume_is_exact(hosts):
    def work(group):
        def make(model):
            return gp.DistributedOptimizer(model, SGD, group=group, compression="int4")

        with make(unbroken := zeros()) as opt:
            train(opt, group.rank, range(6))
        with make(resumed := zeros()) as opt:
            train(opt, group.rank, range(3))
            spoilt = gradients(group.rank, 9)
            spoilt["b"][1] = np.inf if group.rank == 1 else 0
            with pytest.raises(gp.NonFiniteError, match="'b' from rank 1"):
                opt.step(spoilt)
        saved = opt.state_dict()
        with make(resumed) as opt:
            opt.load_state_dict(saved)
            train(opt, group.rank, range(3, 6))
        return unbroken, resumed

    assert_same_bits(
        [model for pair in run_threads(len(hosts), work, hosts=hosts) for model in pair]
    )


def test_rank_zeros_residuals_are_repaid_once_and_bad_ones_are_refused():
    shared = {}

    def work(group):
        with gp.DistributedOptimizer(zeros(), SGD, group=group, compression="int4") as opt:
            train(opt, group.rank, range(1))
            if group.rank == 0:
                shared.update(opt.state_dict())
            opt.join()
            opt.load_state_dict(shared)
            own = opt.state_dict()["residuals"]
            wrong = own | {"arrays": {"w": np.zeros(5, np.float32)}}
            with pytest.raises(ValueError, match="residual of 'w' does not fit"):
                opt.load_state_dict(shared | {"residuals": wrong})
        with gp.DistributedOptimizer(zeros(), SGD, group=group) as plain:
            plain.load_state_dict(shared)
        return len(own["arrays"])

    assert run_threads(2, work, hosts="ab") == [len(SHAPES), 0]


def test_a_rank_that_has_joined_still_serves_as_an_owner():
    def work(group):
        with gp.DistributedOptimizer(model := zeros(), SGD, group=group, compression="int8") as opt:
            train(opt, group.rank, range(2 if group.rank == 0 else 40))
        return model

    models = run_threads(3, work, hosts="abc")
    assert_same_bits(models)
    assert distance(models[0], exact([range(3)] * 2 + [(1, 2)] * 38)) < 2 * ERROR["int8"]


def test_under_clipping_a_spike_is_not_repaid():
    def work(group):
        model, options = [np.zeros(256, np.float32)], {"compression": "int4", "clip_grad_norm": 99}
        with gp.DistributedOptimizer(model, SGD, group=group, **options) as opt:
            opt.step([np.random.default_rng(group.rank).normal(0, 1e6, 256)])
            before = model[0].copy()
            opt.step([np.ones(256)])
        return before - model[0]

    assert run_threads(2, work, hosts="ab")[0] == pytest.approx(1, abs=1e-4)


def test_gradients_at_the_end_of_float32s_range_travel_exactly():
    huge = np.linspace(-1, 1, 600, dtype="f") * np.finfo("f").max

    def work(group):
        model, sgd = [np.zeros(600, "f")], gp.optim.SGD(2.0**-128)
        with gp.DistributedOptimizer(model, sgd, group=group, compression="int4") as opt:
            for step in range(3):
                opt.step([huge], weight=weight(group.rank, step))
        return model[0]

    assert run_threads(2, work, hosts="ab")[0] == pytest.approx(np.linspace(3, -3, 600), abs=1e-5)


def test_ranks_must_agree_on_it():
    def work(group):
        with pytest.raises(gp.TensorMismatchError, match=r"rank 1 has .*compression='int8'"):
            kind = ["int4", "int8"][group.rank]
            gp.DistributedOptimizer(zeros(), SGD, group=group, compression=kind)

    run_threads(2, work, hosts="ab")


def test_elastic_survivors_keep_their_residuals(monkeypatch):
    monkeypatch.setattr(gp._collective.group, "detect_host", lambda: str(threading.get_ident()))

    def work(rank, _):
        model, elastic = zeros(), gp.Elastic(address, timeout=60)
        with gp.DistributedOptimizer(model, SGD, elastic=elastic, compression="int4") as opt:
            train(opt, rank, range(3))
            owed = opt.state_dict()["residuals"]["arrays"]
            if rank == 2:
                return owed
            for _ in range(60):
                opt.step(zeros())
        return model

    with arbiter(founders=3) as (_, address):
        first, second, unpaid = thread_outcomes(3, work)
    assert_same_bits([first, second])
    expected = {n: a + unpaid[n].reshape(a.shape) for n, a in exact([range(3)] * 3).items()}
    assert distance(first, expected) < 2e-5


def test_an_elastic_job_that_goes_back_forgets_what_it_owed(monkeypatch):
    monkeypatch.setattr(gp._collective.group, "detect_host", lambda: str(threading.get_ident()))

    def work(rank, _):
        model, elastic = zeros(), gp.Elastic(address, timeout=60)
        with gp.DistributedOptimizer(model, SGD, elastic=elastic, compression="int4") as opt:
            saved = opt.state_dict()
            opt.step({name: 1e6 * array for name, array in gradients(rank, 0).items()})
            for array in model.values():
                array[...] = 0
            opt.load_state_dict(saved)
            opt.step(zeros())
        return model

    with arbiter(founders=2) as (_, address):
        assert_same_bits([*thread_outcomes(2, work), zeros()])

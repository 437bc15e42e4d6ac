"""DistributedOptimizer against torch.optim on the joined batch."""

import copy
import logging
import ssl
import threading

import ml_dtypes
import numpy as np
import pytest
import torch
import trustme

import gradpool as gp
from support.ranks import run_threads, thread_outcomes
from support.servers import assert_same_bits, f32
from support.training import SERVED, STRATEGIES, SYNCHRONOUS, two_hosts

# One loop serves every strategy here, and the asynchronous one has no use for its weights.
pytestmark = pytest.mark.filterwarnings("ignore:weight= has no effect")

FEATURES = 20_000  # past what a collective sends in one hop


def model(seed=0):
    rng = np.random.default_rng(seed)
    return {"w": rng.normal(0, 0.01, FEATURES).astype("f4"), "b": np.array(seed, "f8")}


def batch(rank, step):
    rng = np.random.default_rng([rank, step])
    return rng.normal(size=(2 + 3 * rank, FEATURES)).astype("f4"), rng.normal(size=2 + 3 * rank)


def gradients(parameters, x, y):
    residual = 2 * (x @ parameters["w"].astype("f8") + parameters["b"] - y) / len(y)
    return {"w": x.T @ residual, "b": residual.sum()}


def train(opt, parameters, rank, steps, schedule=lambda step: None):
    for step in steps:
        x, y = batch(rank, step)
        opt.step(gradients(parameters, x, y), weight=len(y), optimizer=schedule(step))


def sgd(step=0):
    return gp.optim.SGD(1e-4 / (1 + step), momentum=0.9, weight_decay=0.1)


def reference(ranks_by_step, *, clip=None, scheduled=False):
    tensors = {
        name: torch.tensor(a, dtype=torch.float64).requires_grad_() for name, a in model().items()
    }
    opt = torch.optim.SGD(tensors.values(), **vars(sgd()))
    for step, ranks in enumerate(ranks_by_step):
        x, y = (
            torch.tensor(np.concatenate(part))
            for part in zip(*(batch(r, step) for r in ranks), strict=True)
        )
        opt.zero_grad()
        ((x.double() @ tensors["w"] + tensors["b"] - y) ** 2).mean().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(tensors.values(), clip)
        opt.param_groups[0]["lr"] = sgd(step * scheduled).lr
        opt.step()
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


def assert_all_match(results, expected):
    for result in results:
        assert_same_bits(result, results[0])
    for name, array in expected.items():
        np.testing.assert_allclose(results[0][name], array, rtol=1e-4, atol=1e-7)


def flat(state):
    return {
        f"{name}.{key}": np.asarray(value)
        for name, entry in state["state"].items()
        for key, value in entry.items()
    }


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_matches_one_process_on_the_joined_batch(strategy, size):
    def work(group):
        parameters = model(seed=group.rank)
        with gp.DistributedOptimizer(
            parameters, sgd(), strategy, group=group, clip_grad_norm=90
        ) as opt:
            train(opt, parameters, group.rank, range(4), schedule=sgd)
        return parameters

    expected = reference([range(size)] * 4, clip=90, scheduled=True)
    assert_all_match(run_threads(size, work, hosts=two_hosts(size)), expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_with_uneven_data_join_and_step_again(strategy):
    def work(group):
        parameters = model()
        with gp.DistributedOptimizer(parameters, sgd(), strategy, group=group) as opt:
            train(opt, parameters, group.rank, range([0, 3, 1][group.rank]), schedule=sgd)
            opt.join()
            joined = copy.deepcopy(parameters) | flat(opt.state_dict())
            group.barrier()
            train(opt, parameters, group.rank, range(3, [5, 4, 4][group.rank]), schedule=sgd)
        return joined, parameters | flat(opt.state_dict())

    joined, closed = zip(*run_threads(3, work, hosts=two_hosts(3)), strict=True)
    ranks = [[1, 2], [1], [1], [0, 1, 2], [0]]
    if strategy == "asynchronous":
        assert_all_match(joined, {"w.step": 4})
        assert_all_match(closed, {"w.step": 8})
    else:
        assert_all_match(joined, reference(ranks[:3], scheduled=True))
        assert_all_match(closed, reference(ranks, scheduled=True))


@pytest.mark.parametrize("saved_under", STRATEGIES)
@pytest.mark.parametrize("loaded_under", SYNCHRONOUS)
def test_state_loads_under_another_strategy_and_world_size(saved_under, loaded_under):
    saved = model()
    with gp.DistributedOptimizer(saved, sgd(), saved_under) as opt:
        train(opt, saved, 0, range(2))
        state = opt.state_dict()

    def work(group):
        parameters = model(seed=7)
        with gp.DistributedOptimizer(parameters, sgd(), loaded_under, group=group) as opt:
            for name in parameters:
                parameters[name][...] = saved[name]
            opt.load_state_dict(state)
            train(opt, parameters, group.rank, range(2, 4))
        return parameters

    assert_all_match(run_threads(2, work), reference([[0], [0], [0, 1], [0, 1]]))


@pytest.mark.parametrize("strategy", SERVED)
@pytest.mark.parametrize("hosted", [True, False])
def test_going_back_to_a_state_works_or_on_a_given_server_is_refused(strategy, hosted):
    parameters, server = [f32(0)], None if hosted else gp.ParameterServer()
    sgd = gp.optim.SGD(1, momentum=0.5)
    with gp.DistributedOptimizer(parameters, sgd, strategy, server=server) as opt:
        fresh = opt.state_dict()
        opt.step([f32(1)])
        if hosted:
            parameters[0][0] = 9
            opt.load_state_dict(fresh)
        else:
            with pytest.raises(ValueError, match="already stepped"):
                opt.load_state_dict(fresh)
        opt.step([f32(1)])
    assert parameters[0] == (8 if hosted else -2.5)


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_buffers_missing_gradients_and_groups_follow_the_round_rules(strategy):
    def work(group):
        rank = group.rank
        parameters = {name: f32(1) for name in ("all", "some", "none", "mean")}
        parameters |= {"count": np.array(0), "half": np.ones((2, 3), ml_dtypes.bfloat16).T}
        groups = dict.fromkeys(["some", "none", "half"], gp.optim.SGD(1, weight_decay=0.5))
        groups["all"] = gp.optim.SGD(2)
        with gp.DistributedOptimizer(
            parameters, groups, strategy, group=group, buffers=["mean"]
        ) as opt:
            given = {"all": f32(4 * rank), "some": f32(4) if rank == 0 else None}
            given |= {"mean": f32(8 * rank), "count": np.array(5 - rank), "half": np.ones((3, 2))}
            opt.step(given, weight=[1, 3][rank])
            assert given["all"] == 4 * rank
            opt.step(given, weight=0)
            assert set(opt.state_dict()["state"]) == {"all", "some", "half"}
        return {name: np.unique(array).item() for name, array in parameters.items()}

    expected = {"all": -5, "some": -0.5, "none": 1, "mean": 6, "count": 5, "half": -0.5}
    assert run_threads(2, work) == [expected] * 2


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_the_lowest_rank_that_gave_an_optimizer_decides(strategy):
    def work(group):
        parameters, rank = [f32(0)], group.rank
        with gp.DistributedOptimizer(
            parameters, gp.optim.SGD(1 + rank), strategy, group=group
        ) as opt:
            opt.step([f32(1)])
            opt.step([f32(1)], optimizer=gp.optim.SGD(10 * rank) if rank else None)
        return parameters[0].item()

    assert run_threads(3, work) == [-11] * 3


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_edit_is_kept_or_once_a_server_has_stepped_is_refused(strategy):
    parameters = {"edited": f32(0), "replaced": f32(0)}
    with gp.DistributedOptimizer(parameters, gp.optim.SGD(1), strategy) as opt:
        for step in range(2):
            parameters["edited"] += 10
            parameters["replaced"] = parameters["replaced"] + 10
            if step and strategy in SERVED:
                with pytest.raises(ValueError, match="'edited', 'replaced' changed since"):
                    opt.step([f32(1), f32(1)])
            else:
                opt.step([f32(1), f32(1)])
    assert [array.item() for array in parameters.values()] == [19 if strategy in SERVED else 18] * 2


def test_edits_that_differ_among_the_ranks_are_refused_until_a_join():
    def work(group):
        parameters = {"small": f32(0), "large": np.zeros(5000, np.float32)}
        with gp.DistributedOptimizer(parameters, gp.optim.SGD(1), group=group) as opt:
            for name, position in ("small", 0), ("large", 4999):  # which some step's sample takes
                parameters[name][position] += 1 + group.rank
                with pytest.raises(gp.TensorMismatchError, match=f"values of '{name}' differ"):
                    for _ in range(25):
                        opt.step({})
                opt.join()
                opt.step({"small": f32(0.25)})
        return parameters["small"].item(), parameters["large"].sum()

    assert run_threads(2, work) == [(0.5, 1)] * 2


def test_a_median_takes_no_vote_from_an_empty_share():
    server = gp.ParameterServer(num_nodes=3, strategy=gp.AveragingStrategy.median())

    def work(group):
        parameters, sgd = [f32(0)], gp.optim.SGD(1)
        with gp.DistributedOptimizer(
            parameters, sgd, "parameter_server", group=group, server=server
        ) as opt:
            for _ in opt.batches(4, 3):  # whose last batch has one row
                opt.step([f32(1)])
            with opt.weighted(5 if group.rank == 2 else 0):
                opt.step([f32(group.rank)])
            return parameters[0].item()

    assert run_threads(3, work) == [-4] * 3


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_match_tensors_by_name_whatever_their_order(strategy):
    def work(group):
        names = ["ab", "ba"][group.rank]
        parameters = {name: f32(ord(name)) for name in names}
        with gp.DistributedOptimizer(parameters, gp.optim.SGD(1), strategy, group=group) as opt:
            opt.step([f32(name == "a") for name in names])
        return parameters["a"].item(), parameters["b"].item()

    assert run_threads(2, work) == [(95.5 if strategy == "asynchronous" else 96, 98)] * 2


@pytest.mark.parametrize("reach", ["object", "address", "shards", "client", "elastic"])
def test_an_outside_server_is_used_and_its_model_wins(reach):
    settings = {"expected_updates_per_round": "all"} if reach == "elastic" else {"num_nodes": 2}
    first, second = gp.ParameterServer(**settings), gp.ParameterServer(**settings)
    with gp.serve(first) as one, gp.serve(second) as two:
        server = {"object": first, "shards": [one.address, two.address]}.get(reach, one.address)
        with gp.ParameterServerClient(server) as observer:
            observer.initialize_parameters(dict(reversed(model().items())))

            def work(group):
                parameters = model(seed=5)
                given = (
                    gp.ParameterServerClient(server, group.rank) if reach == "client" else server
                )
                with gp.DistributedOptimizer(
                    parameters, sgd(), "auto", group=group, server=given
                ) as opt:
                    assert opt.strategy is gp.GradientSyncStrategy.PARAMETER_SERVER
                    train(opt, parameters, group.rank, range(2 + group.rank))
                return parameters

            results = run_threads(2, work)
            pulled = observer.pull_parameters()
            assert observer.get_server_stats().total_pushes == 5
    results.append({name: pulled[name] for name in results[0]})
    assert_all_match(results, reference([[0, 1], [0, 1], [1]]))


@pytest.mark.parametrize("strategy", SERVED)
def test_the_hosted_server_has_the_groups_token_and_tls(strategy):
    authority = trustme.CA()
    contexts = [ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)]
    authority.issue_cert("127.0.0.1").configure_cert(contexts[0])
    authority.configure_trust(contexts[1])

    def work(rank, address):
        parameters = [f32(0)]
        with (
            gp.Group(rank, 2, address, host=str(rank), token="secret", tls=contexts[rank]) as group,
            gp.DistributedOptimizer(parameters, gp.optim.SGD(1), strategy, group=group) as opt,
        ):
            if rank == 0:
                hosted = opt._loop.job.strategy._endpoint.address
                for partial in ({"token": "secret"}, {"tls": contexts[1]}):
                    with pytest.raises(gp.AuthenticationError):
                        gp.ParameterServerClient(hosted, **partial)
            else:
                opt.step([f32(1)])
        return parameters[0].item()

    assert thread_outcomes(2, work) == [-1, -1]


@pytest.mark.parametrize("strategy", SERVED)
def test_compression_shrinks_what_the_server_receives(strategy):
    server, parameters = gp.ParameterServer(), [np.zeros(100_000, "f4")]
    server.initialize(parameters)
    with gp.DistributedOptimizer(
        parameters, gp.optim.SGD(1), strategy, server=server, compression="fp16"
    ) as opt:
        opt.step([np.ones(100_000, "f4")])
    assert 200_000 <= server.stats().bytes_received < 210_000
    assert (parameters[0] == -1).all()


def test_asynchronous_ranks_do_not_wait_and_stale_steps_are_dropped():
    ahead = threading.Event()

    def work(group):
        parameters, staleness = [f32(0)], gp.Staleness(limit=2)
        with gp.DistributedOptimizer(
            parameters, gp.optim.SGD(1), "asynchronous", group=group, staleness=staleness
        ) as opt:
            if group.rank == 0:
                for _ in range(3):
                    opt.step([f32(1)])
                ahead.set()
            else:
                assert ahead.wait(60)
                opt.step([f32(100)])
                assert parameters[0] == -3
                opt.step([f32(10)])
        return parameters[0].item(), opt.dropped_steps

    assert run_threads(2, work) == [(-13, 0), (-13, 1)]


def test_hierarchical_sends_less_between_hosts():
    def sent(strategy):
        def work(group):
            parameters = [np.zeros(1 << 18, "f4")]
            with gp.DistributedOptimizer(parameters, sgd(), strategy, group=group) as opt:
                before = group.stats().bytes_sent_between_hosts
                opt.step([np.ones(1 << 18, "f4")])
                return group.stats().bytes_sent_between_hosts - before

        return sum(run_threads(4, work, hosts="abab"))

    assert sent("hierarchical") < 0.55 * sent("all_reduce")


@pytest.mark.parametrize(
    ("hosts", "chosen"), [("aaa", "ALL_REDUCE"), ("abc", "ALL_REDUCE"), ("aba", "HIERARCHICAL")]
)
def test_auto_chooses_by_the_hosts_and_logs_why(hosts, chosen, caplog):
    def work(group):
        with gp.DistributedOptimizer([f32(0)], sgd(), "auto", group=group) as opt:
            return opt.strategy.name

    with caplog.at_level(logging.INFO, "gradpool"):
        assert run_threads(3, work, hosts=hosts) == [chosen] * 3
    assert f"chose {chosen.lower()}, since" in caplog.text


@pytest.mark.parametrize("name", ["ParameterServer", "parameter-server", "PARAMETER_SERVER"])
def test_strategy_names_ignore_case_and_separators(name):
    with gp.DistributedOptimizer([f32(0)], sgd(), name) as opt:
        assert opt.strategy is gp.GradientSyncStrategy.PARAMETER_SERVER


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_a_declared_buffer_is_averaged_though_no_step_is_given_it(strategy):
    def work(group):
        arrays, sgd = {"w": f32(0), "mean": f32(0), "mask": f32(np.inf)}, gp.optim.SGD(1)
        with gp.DistributedOptimizer(
            arrays, sgd, strategy, group=group, buffers=["mean", "mask"]
        ) as opt:
            arrays["mean"] += 4 * group.rank
            opt.step({"w": f32(1)}, weight=1 + 2 * group.rank)
            return [array.item() for array in arrays.values()]

    assert run_threads(2, work) == [[-1, 3, np.inf]] * 2

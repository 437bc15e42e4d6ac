"""`batches`, `steps` and `stepped` in a group of fixed ranks, and the arguments of `Elastic`."""

import collections

import numpy as np
import pytest
import torch

import gradpool as gp
import gradpool.torch
from gradpool._tensors.trees import dumps, loads
from gradpool._training.elastic.carry import checked_carry, states_of, take_states
from support.elastic_jobs import COUNT, FEATURES, SIZE, global_batches, gradient, momentum_sgd
from support.ranks import run_threads
from support.samples import bits

SGD = gp.optim.SGD(0.05, momentum=0.9)


def test_each_epoch_holds_every_row_once_in_an_order_that_follows_from_the_arguments():
    batches = list(global_batches(2, seed=3))
    assert [len(rows) for rows in batches] == ([8] * 6 + [2]) * 2
    first, second = np.concatenate(batches[:7]), np.concatenate(batches[7:])
    assert first.dtype == np.int64 and sorted(first) == sorted(second) == list(range(COUNT))
    assert first.tolist() != second.tolist()
    assert bits(list(global_batches(2, seed=3))) == bits(batches) != bits(list(global_batches(2)))


@pytest.mark.parametrize("strategy", ["all_reduce", "hierarchical", "parameter_server"])
def test_shares_are_weighed_by_their_length_and_an_empty_one_is_ignored(strategy):
    def work(group):
        weights, lengths = np.ones(FEATURES), []
        with gp.DistributedOptimizer([weights], SGD, strategy, group=group) as opt:
            assert (opt.rank, opt.world_size, opt.steps) == (group.rank, 3, 0)
            for rows in opt.batches(COUNT, SIZE, epochs=2):
                opt.step([gradient(weights, rows) if len(rows) else np.full(FEATURES, np.nan)])
                assert opt.stepped
                lengths.append(len(rows))
        return weights, lengths, opt.steps

    results = run_threads(3, work, hosts="aab")
    for weights, _, steps in results:
        np.testing.assert_allclose(weights, momentum_sgd(np.ones(FEATURES), 2), rtol=1e-12)
        assert steps == 14
    assert [lengths[5:7] for _, lengths, _ in results] == [[3, 1], [3, 1], [2, 0]]


def test_a_step_that_is_not_finite_advances_and_a_bad_one_does_not():
    with gp.DistributedOptimizer([np.ones(1)], SGD) as opt:
        batches = opt.batches(4, 2)
        next(batches)
        with pytest.raises(gp.TensorMismatchError):
            opt.step([np.ones(2)])
        assert (opt.steps, opt.stepped) == (0, False)
        with pytest.raises(gp.NonFiniteError):
            opt.step([np.full(1, np.inf)])
        assert (opt.steps, opt.stepped) == (1, False)
        next(batches)
        with pytest.raises(RuntimeError, match="without a step"):
            next(batches)


def test_a_second_call_with_nothing_left_is_refused_but_one_that_goes_further_is_not():
    with gp.DistributedOptimizer([np.ones(1)], SGD) as opt:
        for epochs in (1, 2):
            for _ in opt.batches(4, 2, epochs=epochs):
                opt.step([None])
        with pytest.raises(ValueError, match="pass it epochs="):
            opt.batches(4, 2, seed=1)
        assert opt.steps == 4


def test_ranks_that_shuffle_differently_all_raise():
    def work(group):
        opt = gp.DistributedOptimizer([np.ones(1)], SGD, group=group)
        next(opt.batches(10, 5, seed=group.rank))
        with pytest.raises(gp.TensorMismatchError, match=r"rank 1 has batch 0 of .*seed=1"):
            opt.step([np.ones(1)])

    run_threads(2, work)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"elastic": None, "carry": [torch.nn.Linear(1, 1)]}, ValueError, "no effect without"),
        ({"elastic": True}, TypeError, "must be a gp.Elastic"),
        ({"strategy": "parameter_server"}, ValueError, "all_reduce and hierarchical"),
        ({"strategy": "auto", "server": "127.0.0.1:1"}, ValueError, "takes no server"),
        ({"group": gp.Group(0, 1)}, ValueError, "replaces group"),
        ({"carry": [3]}, TypeError, "lacks state_dict"),
        ({"carry": torch.nn.Linear(1, 1)}, TypeError, "must be a list"),
    ],
)
def test_arguments_that_cannot_go_with_elastic_are_refused_before_connecting(
    options, kind, message
):
    options, model = {"elastic": gp.Elastic("127.0.0.1:1")} | options, torch.nn.Linear(1, 1)
    with pytest.raises(kind, match=message):
        gp.DistributedOptimizer([np.ones(1)], SGD, **options)
    with pytest.raises(kind, match=message):
        gradpool.torch.DistributedOptimizer(model, torch.optim.SGD(model.parameters()), **options)


def test_elastic_needs_a_server_and_its_settings_are_fixed(monkeypatch):
    monkeypatch.delenv("GRADPOOL_SERVER", raising=False)
    with pytest.raises(ValueError, match="GRADPOOL_SERVER"):
        gp.Elastic()
    monkeypatch.setenv("GRADPOOL_SERVER", "127.0.0.1:1")
    elastic = gp.Elastic(token="hidden")
    assert elastic.server == "127.0.0.1:1" and "hidden" not in repr(elastic)
    with pytest.raises(AttributeError):
        elastic.min_size = 2
    with pytest.raises(ValueError, match="min_size"):
        gp.Elastic(min_size=0)
    model = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="LBFGS"):
        gradpool.torch.DistributedOptimizer(
            model, torch.optim.LBFGS(model.parameters()), elastic=elastic
        )


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_carried_states_keep_their_types_and_nothing_is_pickled():
    plain = {
        "generator": np.random.default_rng(0).bit_generator.state,
        (1, "key"): [None, True, -3, float("inf"), b"\0", (1, {2})],
        "milestones": collections.Counter([3, 3, 9]),
        "scalar": np.float32(0.1),
    }
    tensors = [torch.tensor(3), torch.ones(2, 3).T, torch.ones(0, 2), torch.ones(2).bfloat16()]
    taken = [Box(), Box(), Box()]
    given = [Box(plain), Box(tensors), Box(np.arange(6).reshape(2, 3).T)]
    take_states(taken, loads(dumps(states_of(given))))
    assert repr(taken[0].state) == repr(plain)
    torch.testing.assert_close(taken[1].state, tensors)
    assert taken[2].state.tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(TypeError, match="holds a function"):
        checked_carry([Box({"rule": lambda: 0})])

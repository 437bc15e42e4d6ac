"""What a job waits for over long links, counted in hops: half a round trip each."""

import contextlib

import numpy as np
import pytest

import gradpool as gp
from gradpool._client.remote_model import RemoteModel
from gradpool._collective import Communicator
from gradpool._collective.forming import rendezvous
from support.ranks import run_threads


@pytest.fixture(autouse=True)
def far(monkeypatch):
    monkeypatch.setattr(rendezvous, "measure_round_trip", lambda *_: 0.1)


def hops(group):
    return group._communicator._network.completed


def test_a_start_takes_few_hops():
    def work(group):
        with gp.DistributedOptimizer([np.zeros(2)], gp.optim.SGD(1), group=group):
            return hops(group)

    assert run_threads(2, work, hosts="ab") == [5, 5]


def test_a_server_step_is_two_roll_calls_and_one_request(monkeypatch):
    monkeypatch.delattr(RemoteModel, "push")

    def work(group):
        model = [np.zeros(2)]
        with gp.DistributedOptimizer(
            model, gp.optim.SGD(1), "parameter_server", group=group
        ) as opt:
            opt.step([np.full(2, 1.0 * group.rank)])
            before = hops(group)
            opt.step([np.full(2, 1.0 * group.rank)], weight=1 + 2 * group.rank)
            return hops(group) - before, model[0].tolist()

    assert run_threads(2, work, hosts="ab") == [(2, [-1.25] * 2)] * 2


@pytest.mark.parametrize("shards", [1, 2])
def test_a_refused_push_frees_the_ranks_that_wait_on_the_server(monkeypatch, shards):
    push_pull, refusals = RemoteModel.push_pull, {0: 1, 2: 1}

    def refusing(remote, *args, **options):
        if refusals.pop(remote.core.options.node, None):
            raise ValueError("refused")
        push_pull(remote, *args, **options)

    def work(group):
        model, sgd, seen = [np.zeros(2), np.zeros(2)], gp.optim.SGD(1), []
        own = [np.full(2, 2.0**group.rank)] * 2
        with gp.DistributedOptimizer(model, sgd, "parameter_server", group=group, server=at) as opt:
            with pytest.raises(ValueError, match="refused"):
                opt.step(own)
            for weight in None, 1, group.rank != 3:  # the last takes the way with more roll calls
                if weight is not None:
                    opt.step(own, weight=float(weight))
                seen.append(set(np.concatenate(model)))
        return [value for [value] in seen]

    monkeypatch.setattr(RemoteModel, "push_pull", refusing)
    with contextlib.ExitStack() as stack:
        servers = [gp.serve(gp.ParameterServer(num_nodes=4), "127.0.0.1:0") for _ in range(shards)]
        at = [stack.enter_context(each).address for each in servers]
        results = run_threads(4, work, hosts="abcd")
    assert results == [pytest.approx([-5, -8.75, -8.75 - 7 / 3])] * 4


@pytest.mark.parametrize(("tensors", "broadcasts"), [(1, 2), (900, 3)])
def test_a_short_description_of_the_state_needs_no_hop_of_its_own(tensors, broadcasts, monkeypatch):
    broadcast, ranks = Communicator.broadcast, []

    def counting(self, *args, **options):
        ranks.append(self.rank)
        broadcast(self, *args, **options)

    def work(group):
        model, sgd = [np.zeros(1) for _ in range(tensors)], gp.optim.SGD(1, momentum=0.5)
        with gp.DistributedOptimizer(model, sgd, group=group) as opt:
            opt.step([np.ones(1)] * tensors)
            opt.load_state_dict({"state": {}} if group.rank else opt.state_dict())
            return len(opt.state_dict()["state"])

    monkeypatch.setattr(Communicator, "broadcast", counting)
    assert run_threads(2, work, hosts="ab") == [tensors] * 2
    assert ranks.count(0) == broadcasts

"""Elastic jobs that meet a mishap at their very start or after their end, or an empty share."""

import signal

import numpy as np
import torch

import gradpool as gp
import gradpool.torch
from gradpool._collective import Communicator
from support.elastic_jobs import arbiter, die
from support.ranks import Ranks, run_ranks

SGD = gp.optim.SGD(1.0)


def test_a_rank_that_returns_after_the_end_does_not_train_on_alone():
    def work(rank):
        elastic = gp.Elastic(address, lost_after=1.0, timeout=60)
        with gp.DistributedOptimizer([np.zeros(1)], SGD, elastic=elastic) as opt:
            for _ in opt.batches(12, 2):
                if (rank, opt.steps, opt.world_size) == (1, 3, 2):
                    signal.raise_signal(signal.SIGSTOP)
                opt.step([np.ones(1)])
        return opt.steps

    with arbiter(founders=2) as (server, address), Ranks(2, work) as ranks:
        assert ranks.outcome(0) == 6
        ranks.signal(1, signal.SIGCONT)
        late = ranks.outcome(1)
        assert isinstance(late, gp.WorkerLostError) and "finished without" in str(late)
        assert server.stats().elastic.finished


def test_a_founder_keeps_its_own_weights_if_the_one_with_a_checkpoint_dies_while_giving_it():
    def work(rank):
        weights, broadcast = np.full(1, 5.0 * rank), Communicator.broadcast
        if rank:
            Communicator.broadcast = lambda *args: (broadcast(*args), die())
        elastic = gp.Elastic(address, steps=5 * rank, timeout=60)
        with gp.DistributedOptimizer([weights], SGD, elastic=elastic) as opt:
            return opt.steps, weights.item()

    with arbiter(founders=2) as (_, address), Ranks(2, work) as ranks:
        assert ranks.outcome(0) == (0, 0)


def test_a_gradscaler_survives_empty_shares_that_have_no_backward_pass():
    def work(_):
        model = torch.nn.ParameterList([torch.zeros(1)])
        sgd, scaler = torch.optim.SGD(model.parameters(), 1.0), torch.amp.GradScaler("cpu")
        elastic = gp.Elastic(address, timeout=60)
        with gradpool.torch.DistributedOptimizer(
            model, sgd, elastic=elastic, carry=[scaler]
        ) as opt:
            for rows in opt.batches(4, 1):  # so rank 1 never has a row
                opt.zero_grad()
                if len(rows):
                    scaler.scale(model[0] * rows.item()).backward()
                scaler.step(opt)
                scaler.update()
        return model[0].item()

    with arbiter(founders=2) as (_, address):
        assert run_ranks(2, work) == [-6, -6]

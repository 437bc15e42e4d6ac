"""A script with a loader and validation, while its ranks die, lose touch and join."""

import itertools
import os
import signal

import psutil
import pytest
import torch

import gradpool as gp
from gradpool._collective import Communicator
from support.elastic_jobs import arbiter, die
from support.loader_jobs import EPOCHS, HELD_OUT, PER_EPOCH, check, train
from support.ranks import CONTEXT, PATIENCE, Died, Ranks
from support.servers import eventually


def survivors(outcomes, count):
    runs = [each for each in outcomes if not isinstance(each, Died)]
    for each in runs:
        if isinstance(each, BaseException):
            raise each
    assert len(runs) == count
    return runs


def cut_after_roll_call(number):
    """That roll call from now, counted from 0, finishes on the other ranks only."""
    all_gather, calls = Communicator.all_gather, itertools.count()

    def gather(self, message, **options):
        result = all_gather(self, message, **options)
        if next(calls) != number:
            return result
        Communicator.all_gather = all_gather
        self.abort(error := gp.WorkerLostError("cut", []))
        raise error

    Communicator.all_gather = gather


def test_workers_prefetch_again_for_the_survivors_and_none_is_left_behind():
    def work(rank):
        def hook(where, opt):
            if (where, opt.steps, rank) == ("batch", 2, 0):
                die()
            children.append(len(psutil.Process().children()))

        children = []
        run = train(
            hook,
            loading={"num_workers": 2, "multiprocessing_context": "fork"},
            elastic=gp.Elastic(address),
        )
        assert max(children) == 2 and not psutil.Process().children()
        return run

    with arbiter(founders=3) as (_, address), Ranks(3, work) as ranks:
        check(survivors(ranks.outcomes(), 2))


def test_only_the_batches_of_a_rank_that_dies_in_evaluation_are_evaluated_again():
    def work(rank):
        def hook(where, opt):
            if (where, opt.steps, opt.rank, opt.world_size) == ("in evaluate", 15, 0, 3):
                die()

        return train(hook, elastic=gp.Elastic(address))

    with arbiter(founders=3) as (server, address), Ranks(3, work) as ranks:
        check(runs := survivors(ranks.outcomes(), 2))
        assert not server.stats().elastic.lost_rank_zero
    assert sum(run.evaluated for run in runs) == EPOCHS * len(HELD_OUT) - 2 * 8


@pytest.mark.parametrize("first", [0, 1])
def test_whichever_roll_call_finishes_on_one_rank_only_both_make_the_same_calls(first):
    """Rank 0 is cut off at a later roll call in each epoch, from its last step into the next's."""

    def work(_):
        def hook(where, opt):
            epoch, number = divmod(opt.steps, PER_EPOCH)
            if (where, number, opt.rank) == ("batch", PER_EPOCH - 1, 0) and epoch not in cut:
                cut.add(epoch)
                cut_after_roll_call(2 * epoch + first)
            if where == "step":
                opt.all_reduce(count := torch.ones(1), "sum")
                assert count == 2

        cut = set()
        return train(hook, epochs=9, elastic=gp.Elastic(address))

    with arbiter(founders=2) as (_, address), Ranks(2, work) as ranks:
        check(survivors(ranks.outcomes(), 2), 9 * PER_EPOCH)


@pytest.mark.parametrize("where", ["batch", "in evaluate"])
def test_a_newcomer_that_waits_during_a_loss_begins_at_a_batch(where):
    def work(rank, invited):
        def hook(now, opt):
            if (now, opt.steps) == (where, 5) and rank < 2:
                invited.set()
                if opt.world_size == 2 and not waited:
                    waited.append(eventually(lambda: opt._loop.job.team.newcomer_seen_here))
                    rank == 0 and die()
            if now == "step":
                opt.all_reduce(count := torch.ones(1), "sum")
                assert count == opt.world_size

        waited = []
        assert rank < 2 or invited.wait(PATIENCE)
        return train(hook, seed=rank // 2, elastic=gp.Elastic(address))

    with arbiter(founders=2) as (_, address), Ranks(3, work, invited := CONTEXT.Event()) as ranks:
        check(runs := survivors(ranks.outcomes(), 2))
    assert invited.is_set() and runs[1].began >= 5


def test_a_rank_that_was_left_behind_for_epochs_catches_up_and_its_early_stopping_is_ignored():
    def work(rank, overtaken):
        def hook(where, opt):
            if (where, opt.steps, rank) == ("batch", 2, 1):
                os.kill(os.getpid(), signal.SIGSTOP)
            if (where, opt.steps, opt.world_size) == ("batch", 11, 1):
                overtaken.set()
                eventually(lambda: opt._loop.job.team.newcomer_seen_here, PATIENCE)
            if where == "after evaluate":
                evaluations.append(opt.steps)
                if evaluations.count(opt.steps) > 1:  # no progress
                    opt.stop()

        evaluations = []
        return train(hook, elastic=gp.Elastic(address, lost_after=2)), evaluations

    with arbiter(founders=2) as (_, address), Ranks(2, work, overtaken := CONTEXT.Event()) as ranks:
        assert overtaken.wait(PATIENCE)
        ranks.signal(1, signal.SIGCONT)
        runs, evaluations = zip(*survivors(ranks.outcomes(), 2), strict=True)
    check(runs)
    assert evaluations == ([5, 10, 15], [12, 12, 15])


def test_a_newcomer_to_a_job_that_has_stopped_ends_with_it():
    def work(rank, invited):
        def hook(where, opt):
            if where == "after evaluate":
                opt.stop()
                invited.set()
                eventually(lambda: opt._loop.job.team.newcomer_seen_here)

        assert rank == 0 or invited.wait(PATIENCE)
        return train(hook, seed=rank, elastic=gp.Elastic(address))

    with arbiter() as (_, address), Ranks(2, work, invited := CONTEXT.Event()) as ranks:
        check(runs := survivors(ranks.outcomes(), 2), PER_EPOCH)
    assert invited.is_set() and runs[1].evaluated == 0

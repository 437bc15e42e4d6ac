"""A script with a loader and validation, while its ranks die, lose touch and join."""

import itertools
import os
import signal

import psutil
import pytest
import torch

import gradpool as gp
import gradpool.torch
from gradpool._collective import Communicator
from gradpool._training.plan import BatchPlan
from support.elastic_jobs import arbiter, die
from support.loader_jobs import (
    DATA,
    EPOCHS,
    HELD_OUT,
    PER_EPOCH,
    SIZE,
    build,
    check,
    errors,
    flat,
    one_process,
    train,
)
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


@pytest.mark.parametrize("last", [3, PER_EPOCH], ids=["in an epoch", "after an evaluation"])
def test_a_newcomer_ends_with_ranks_that_all_break(tmp_path, last):
    def work(rank, invited):
        assert rank < 2 or invited.wait(PATIENCE)
        model, adam, scheduler = build(rank // 2)
        elastic = gp.Elastic(address, checkpoint=tmp_path / "run.safetensors")
        with gradpool.torch.DistributedOptimizer(model, adam, elastic=elastic) as opt:
            loader = opt.loader(DATA, SIZE, epochs=EPOCHS)
            next(iter(loader), None)  # a look at the data, which takes no step
            for _ in range(loader.epoch, EPOCHS):
                for x, y in loader:
                    opt.zero_grad()
                    errors(model, x, y).mean().backward()
                    opt.step()
                    scheduler.step()
                    if opt.steps == last < PER_EPOCH:
                        break
                if last < PER_EPOCH or opt.evaluate(HELD_OUT, 4, len):
                    invited.set()
                    rank == 2 or eventually(lambda: opt._loop.job.team.newcomer_seen_here)
                    break
        return flat(model)

    with arbiter(founders=2) as (_, address), Ranks(3, work, _ := CONTEXT.Event()) as ranks:
        for weights in survivors(ranks.outcomes(), 3):
            torch.testing.assert_close(weights, one_process(last)[0])


def test_the_workers_of_a_killed_rank_end_although_nobody_reads_their_batches():
    def work(_, loading):
        with gradpool.torch.DistributedOptimizer(*build()[:2]) as opt:
            rows = [bytes(1 << 20)] * 20  # too long for a pipe
            for _ in opt.loader(rows, 2, num_workers=2, multiprocessing_context="fork"):
                loading.set()
                signal.pause()

    def alive():
        return [each for each in workers if each.is_running() and each.status() != "zombie"]

    with Ranks(1, work, loading := CONTEXT.Event()) as ranks:
        assert loading.wait(PATIENCE)
        workers = psutil.Process(ranks.processes[0].pid).children()
        assert len(workers) == 2
        ranks.signal(0)
        try:
            eventually(lambda: not alive(), 15)
        finally:
            for worker in alive():
                worker.kill()


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "int8"])
def test_a_scaler_goes_through_a_death_a_newcomer_and_a_resume(tmp_path, compression):
    def work(rank, invited, epochs):
        assert rank != 2 or invited.wait(PATIENCE)
        model, adam, scheduler = build(rank // 2)
        model.float()
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        elastic = gp.Elastic(address, checkpoint=tmp_path / "run.safetensors")
        options = {"elastic": elastic, "carry": [scaler], "compression": compression}
        with gradpool.torch.DistributedOptimizer(model, adam, **options) as opt:
            loader = opt.loader(DATA, SIZE, epochs=epochs)
            for _ in range(loader.epoch, epochs):
                for x, y in loader:
                    if epochs == 2 and (opt.steps, rank) == (2, 0):
                        die()
                    opt.zero_grad()
                    loss = errors(model, x.float(), y.float()).mean()
                    scaler.scale(loss * (torch.inf if opt.steps in (2, 9) else 1)).backward()
                    scaler.step(opt)
                    scaler.update()
                    if opt.stepped:
                        scheduler.step()
                if opt.steps == PER_EPOCH and epochs == 2:
                    invited.set()
                    eventually(lambda: opt._loop.job.team.newcomer_seen_here)
                opt.evaluate(HELD_OUT, 4, len)
        return flat(model), scaler.state_dict(), scheduler.last_epoch

    invited = CONTEXT.Event()
    for count, epochs in (3, 2), (2, EPOCHS):
        with arbiter(founders=2) as (_, address), Ranks(count, work, invited, epochs) as ranks:
            first, second = survivors(ranks.outcomes(), 2)
        torch.testing.assert_close(first, second, rtol=0, atol=0)

    model, adam, scheduler = build()
    model.float()
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    plan = BatchPlan(len(DATA), SIZE, EPOCHS, seed=0)
    for step in range(plan.end):
        adam.zero_grad()
        loss = errors(model, *(each.float() for each in DATA[plan.rows(step, 0, 1)])).mean()
        scaler.scale(loss * (torch.inf if step in (2, 9) else 1)).backward()
        scaler.step(adam)
        scaler.update()
        if step not in (2, 9):
            scheduler.step()
    assert first[1:] == (scaler.state_dict(), scheduler.last_epoch)
    torch.testing.assert_close(first[0], flat(model), rtol=0, atol=0.01 if compression else 1e-5)

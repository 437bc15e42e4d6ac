"""Generated training loops end with one process's weights, or are refused for a known reason.

$GRADPOOL_LOOPS sets how many are drawn for each strategy.
"""

import itertools
import os
import random
import re

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradpool as gp
import gradpool.torch as gpt
from gradpool._collective import Communicator
from support.elastic_jobs import arbiter, die
from support.loops import Program, draw, reasons_to_refuse
from support.modules import assert_equal
from support.ranks import CONTEXT, PATIENCE, Died, Ranks, run_ranks, run_threads
from support.servers import eventually
from support.training import SYNCHRONOUS, two_hosts

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")

COUNT = int(os.environ.get("GRADPOOL_LOOPS", 60))
CHUNK = 20  # loops that share one group


def assert_right(results, expected, loop):
    torch.testing.assert_close(
        results[0], expected, rtol=1e-8, atol=1e-10, msg=lambda m: f"{loop}\n{m}"
    )
    for result in results:
        assert_equal(result, results[0])


def wrapped_outcome(loop, strategy, group):
    """The loop's weights before the close makes them equal, or its refusal."""

    def wrap(model, inner, carry, **options):
        overlap = loop.overlap and strategy != "parameter_server"
        return gpt.DistributedOptimizer(
            model, inner, strategy, group=group, overlap=overlap, **options
        )

    program = Program(loop, wrap, group.rank, group.world_size, seed=group.rank)
    try:
        outcome = program.run()
    except ValueError as error:
        outcome = str(error)
    program.close()
    return outcome


def _slow_but_the_first(seeds):
    return [seeds[0], *(pytest.param(seed, marks=pytest.mark.slow) for seed in seeds[1:])]


@pytest.mark.parametrize("first", _slow_but_the_first(range(0, COUNT, CHUNK)))
@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_a_loop_gives_one_processs_weights_or_is_refused(strategy, first):
    loops = [draw(f"{strategy} {seed}") for seed in range(first, first + CHUNK)]
    if strategy == "parameter_server":  # which refuses most, so every other one is kept plain
        plain = {"clip": "argument", "second": "wrapped", "decay": None}
        loops[::2] = [draw(seed, **plain) for seed in range(first, first + CHUNK, 2)]
    by_rank = run_threads(
        3,
        lambda group: [wrapped_outcome(loop, strategy, group) for loop in loops],
        hosts=two_hosts(3),
        timeout=60,
    )
    trained = 0
    for loop, *outcomes in zip(loops, *by_rank, strict=True):
        if any(isinstance(each, str) for each in outcomes):
            for each in outcomes:
                reasons = reasons_to_refuse(loop, strategy)
                assert any(re.search(reason, str(each)) for reason in reasons), f"{loop}: {each}"
        else:
            assert_right(outcomes, Program(loop).run(), loop)
            trained += 1
    assert trained >= CHUNK // 4


@pytest.mark.slow
def test_the_loops_that_ddp_takes_give_its_weights(tmp_path):
    # DDP needs even shares and passes, and cannot find unused parameters in a reentrant pass.
    even = {"weights": "equal", "recompute": None, "evaluates": False, "resumes": False}
    loops = [draw(seed, passes=1 + seed % 2, **even) for seed in range(COUNT // 4)]

    def work(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        results = []
        with gp.Group() as group:
            for loop in loops:
                program = Program(loop, None, rank, 2)
                program.forward = DistributedDataParallel(
                    program.model, find_unused_parameters=True
                )
                results.append((wrapped_outcome(loop, "all_reduce", group), program.run()))
        dist.destroy_process_group()
        return results

    by_rank = run_ranks(2, work, env={"GLOO_SOCKET_IFNAME": "lo"})
    for loop, (ours, ddps), (others, _) in zip(loops, *by_rank, strict=True):
        assert_right([ours, others], ddps, loop)


def after_collective(matches, act):
    """Has `act` follow the next collective of this process whose arguments match."""
    run = Communicator._run

    def watched(self, *args):
        result = run(self, *args)
        if matches(args):
            Communicator._run = run
            act(self)
        return result

    Communicator._run = watched


def cut_off(communicator):
    communicator.abort(error := gp.WorkerLostError("cut", []))
    raise error


@pytest.mark.parametrize("seed", _slow_but_the_first(range(COUNT // 6)))
def test_a_loop_gives_one_processs_weights_across_a_killed_rank(seed):
    """One rank is killed, another misses the end of a step, and at times a newcomer comes."""
    fixed = {"weights": "batches", "resumes": False, "no_sync": True, "empty_backward": True}
    loop = draw(seed, **fixed)
    if loop.second == "wrapped":  # a job has one elastic optimizer
        loop = draw(seed, second="after", **fixed)
    rng = random.Random(f"faults {seed}")
    kill_at, split_at, collective = rng.randrange(5), rng.randrange(6), rng.randrange(3)
    victim, newcomer_at = rng.randrange(3), rng.choice([None, 1, 2, 3])

    def work(rank, invited, arrived):
        if rank == 3:
            assert invited.wait(PATIENCE)

        def wrap(model, inner, carry, **options):
            elastic = gp.Elastic(address, timeout=60)
            return gpt.DistributedOptimizer(
                model, inner, elastic=elastic, carry=carry, overlap=loop.overlap, **options
            )

        program, calls, done = Program(loop, wrap, seed=rank // 3), itertools.count(), set()

        if rank == 3:
            arrived.set()

        def each_batch():
            opt, program.rank = program.opt, program.opt.rank
            if opt.steps in done:
                return
            done.add(opt.steps)
            if opt.steps == newcomer_at:
                invited.set()
                eventually(lambda: opt._loop.job.team.newcomer_seen_here or arrived.is_set())
            if (rank, opt.steps) == (victim, kill_at):
                after_collective(lambda _: next(calls) == collective, lambda _: die())
            if (rank, opt.steps) == ((victim + 1) % 3, split_at):
                after_collective(lambda args: b"step()" in repr(args).encode(), cut_off)

        with program.opt:
            return program.run(each_batch)

    size, events = 3 + (newcomer_at is not None), (CONTEXT.Event(), CONTEXT.Event())
    with arbiter(founders=3) as (_, address), Ranks(size, work, *events) as ranks:
        outcomes = ranks.outcomes()
    assert isinstance(outcomes.pop(victim), Died), loop
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    assert_right(outcomes, Program(loop).run(), loop)

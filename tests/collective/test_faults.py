"""Ranks that disagree, die, leave, dawdle or are interrupted."""

import ctypes
import os
import pickle
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import gradpool as gp
from gradpool._base.checks import ClosedError
from support.ranks import CONTEXT, PATIENCE, Died, Ranks, run_ranks, run_threads, thread_outcomes

transports = pytest.mark.parametrize("transport", ["shm", "tcp"])


def ones(shape=3, dtype=np.float32):
    return np.ones(shape, dtype)


def assert_usable(group):
    array = ones(100_000)
    group.all_reduce(array, "sum")
    assert (array == group.world_size).all()


def await_collective(group):
    """Returns once another thread has entered the group's next collective."""
    while not group._communicator._lock.locked():
        time.sleep(0.005)


# What rank 2 does while the others reduce {"w": ones()}, and what every rank's error then says.
DISAGREEMENTS = [
    (
        lambda g: g.all_reduce({"w": ones(900_000)}),
        r"'w' is float32 of shape \(900000,\) in rank 2",
    ),
    (lambda g: g.all_reduce({"w": ones((1, 3))}), r"shape \(1, 3\) in rank 2 .* \(3,\) in rank 0"),
    (lambda g: g.all_reduce({"w": ones(3, np.int32)}), "int32 .* in rank 2 but float32"),
    (lambda g: g.all_reduce({"v": ones()}), "rank 2 has 'v'"),
    (lambda g: g.all_reduce({}), "rank 2 lacks 'w'"),
    (lambda g: g.all_reduce({"w": ones()}, "max"), "op='max'.*op='mean'"),
    (lambda g: g.all_reduce({"w": ones()}, hierarchical=True), "hierarchical=True"),
    (lambda g: g.broadcast({"w": ones()}), r"rank 2 called broadcast\(root=0\)"),
    (lambda g: g.barrier(), r"rank 2 called barrier\(\), but rank 0 called all_reduce"),
]


@pytest.mark.parametrize("hosts", ["aaa", "abc", "aba"])
def test_ranks_that_disagree_all_name_the_difference_and_go_on(hosts):
    def work(group):
        for other_call, message in DISAGREEMENTS:
            array = ones() * group.rank
            with pytest.raises(gp.TensorMismatchError, match=message):
                other_call(group) if group.rank == 2 else group.all_reduce({"w": array})
            assert (array == group.rank).all()
        with pytest.raises(gp.TensorMismatchError, match=r"root=1.*root=0"):
            group.broadcast(ones(500_000), root=group.rank)
        assert_usable(group)

    run_threads(3, work, hosts=hosts)


def test_ranks_that_repeat_different_earlier_calls_name_the_difference():
    def work(group):
        for length in (3, 4):
            group.all_reduce(ones(length))
        array = ones(3 + group.rank) * group.rank
        with pytest.raises(gp.TensorMismatchError, match=r"shape \(4,\) in rank 1"):
            group.all_reduce(array)
        assert (array == group.rank).all()
        assert_usable(group)
        group.close()
        with pytest.raises(Exception, match="the group is closed"):
            group.all_reduce(array)

    run_threads(2, work)


BAD_ARGUMENTS = [
    (lambda g: g.all_reduce(ones(), "median"), ValueError, "op must be"),
    (lambda g: g.all_reduce(ones(), hierarchical="yes"), TypeError, "hierarchical must be"),
    (lambda g: g.all_reduce(np.frombuffer(bytes(12), np.float32)), ValueError, "read-only"),
    (lambda g: g.all_reduce([1.0, 2.0]), TypeError, "must be an array"),
    (lambda g: g.all_reduce([None]), TypeError, "must be an array"),
    (lambda g: g.all_reduce(np.float32(1)), TypeError, "written in place"),
    (lambda g: g.all_reduce({"a": {"b": ones()}}), TypeError, "a model is flat"),
    (lambda g: g.all_reduce({1: ones()}), TypeError, "name must be a string"),
    (lambda g: g.all_reduce(ones(3, complex)), TypeError, "complex128"),
    (lambda g: g.broadcast(ones(), root=2), ValueError, "root must be from 0 to 1"),
]


@pytest.mark.parametrize("wrong", [{1}, {0, 1}])
def test_a_bad_argument_raises_there_and_leaves_nobody_waiting(wrong):
    def work(group):
        for bad_call, kind, message in BAD_ARGUMENTS:
            with pytest.raises(Exception, match=message) as raised:
                bad_call(group) if group.rank in wrong else group.all_reduce(ones())
            assert raised.type is (kind if group.rank in wrong else gp.TensorMismatchError)
        assert_usable(group)

    run_threads(2, work)


@pytest.mark.parametrize(("hosts", "victim"), [("aaaa", 0), ("abcd", 3), ("abab", 1)])
def test_a_rank_killed_in_mid_collective_is_named_by_every_other(hosts, victim):
    def work(rank, running):
        with gp.Group(host=hosts[rank]) as group:
            array = ones(2_000_000)
            with pytest.raises(gp.WorkerLostError, match=f"rank {victim} died") as first:
                while True:
                    group.all_reduce(array, hierarchical=True)
                    if rank != victim:  # which must not die holding the event's lock
                        running.set()
            noticed = time.monotonic()
            with pytest.raises(gp.WorkerLostError) as later:
                group.barrier()
            return first.value.worker_ids, later.value.worker_ids, noticed

    running = CONTEXT.Event()
    with Ranks(4, work, running) as ranks:
        assert running.wait(PATIENCE)
        ranks.signal(victim)
        killed = time.monotonic()
        outcomes = ranks.outcomes()
    assert isinstance(outcomes.pop(victim), Died)
    for first, later, noticed in outcomes:
        assert first == later == [victim]
        assert noticed - killed < 5


@transports
def test_a_dead_rank_is_named_though_its_child_lives_and_another_rank_is_slow(transport):
    def work(rank, named):
        group = gp.Group(transport=transport)
        if rank == 1:
            named.wait(PATIENCE)
        if rank == 2:
            if os.fork() == 0:
                named.wait(PATIENCE)
                os._exit(0)
            # It dies having done its part of the barrier, so that nobody is waiting for it.
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGKILL)).start()
        began = time.monotonic()
        with pytest.raises(gp.WorkerLostError) as raised:
            group.barrier()
            group.barrier()
        named.set()
        return raised.value.worker_ids, time.monotonic() - began < 5

    with Ranks(3, work, named := CONTEXT.Event()) as ranks:
        assert [ranks.outcome(0), ranks.outcome(1)] == [([2], True)] * 2
        assert named.is_set()


def test_a_rank_that_holds_the_gil_for_long_is_not_lost():
    def work(rank):
        with gp.Group(host="aab"[rank]) as group:
            if rank == 1:
                ctypes.PyDLL(None).sleep(3)
            assert_usable(group)

    run_ranks(3, work)


@transports
@pytest.mark.parametrize("error", [None, KeyError("\x1b[31m")])
def test_a_rank_that_leaves_early_is_named_with_its_reason(transport, error):
    def work(rank, address):
        with gp.Group(rank, 3, address, transport=transport) as group:
            group.barrier()
            if rank != 1:
                group.barrier()
            elif error:
                raise error

    first, _, last = thread_outcomes(3, work)
    for lost in (first, last):
        assert isinstance(lost, gp.WorkerLostError)
        assert lost.worker_ids == [1]
        assert ("left after KeyError" if error else "rank 1 has closed") in str(lost)
        assert str(lost).isprintable()


@pytest.mark.parametrize("hosts", ["aaa", "abc", "aba"])
def test_leaving_right_after_a_collective_does_not_fail_it_for_the_others(hosts):
    def work(rank):
        for _ in range(5):
            with gp.Group(host=hosts[rank]) as group:
                assert_usable(group)
        work.group = gp.Group(host=hosts[rank])  # the process then ends without a goodbye
        assert_usable(work.group)

    run_ranks(3, work)


@transports
def test_a_timeout_names_the_late_rank_on_every_waiting_one(transport):
    groups, together = {}, threading.Barrier(3)

    def work(rank, address):
        timeout = 0.5 if rank == 0 else PATIENCE
        with gp.Group(rank, 3, address, transport=transport, timeout=timeout) as group:
            groups[rank] = group
            together.wait(PATIENCE)
            if rank == 0:
                await_collective(groups[1])
            if rank != 2:
                with pytest.raises(gp.TimeoutError, match=r"barrier.* waiting for.* rank 2"):
                    group.barrier()
            together.wait(PATIENCE)
            with pytest.raises(gp.WorkerLostError if rank == 2 else gp.TimeoutError):
                group.barrier()
                group.barrier()

    assert thread_outcomes(3, work) == [None] * 3


@transports
def test_ctrl_c_interrupts_a_collective_and_tells_the_others(transport):
    def work(rank, interrupted):
        with gp.Group(transport=transport) as group:
            if rank == 1:
                interrupted.wait(PATIENCE)
                with pytest.raises(gp.WorkerLostError, match="KeyboardInterrupt"):
                    assert_usable(group)
                return
            sent = []

            def interrupt():
                await_collective(group)
                sent.append(time.monotonic())
                os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                assert_usable(group)
            assert time.monotonic() - sent[0] < 1
            interrupted.set()
            with pytest.raises(ClosedError, match="left the group after KeyboardInterrupt"):
                group.barrier()

    run_ranks(2, work, CONTEXT.Event())


@transports
def test_closing_from_another_thread_ends_a_wait(transport):
    ended = threading.Event()

    def work(group):
        if group.rank == 1:
            return ended.wait(PATIENCE)
        threading.Thread(target=lambda: (await_collective(group), group.close())).start()
        with pytest.raises(ClosedError, match="closed"):
            group.barrier()
        ended.set()

    run_threads(2, work, transport=transport)


def test_a_closed_group_refuses_collectives_and_keeps_its_stats():
    def work(group):
        assert_usable(group)
        before = group.stats()
        group.close()
        group.close()
        assert group.stats() == before and before.bytes_sent >= 400_000
        with pytest.raises(ClosedError, match="the group is closed"):
            group.barrier()

    run_threads(2, work)


def test_a_forked_child_cannot_use_the_group_and_does_not_disturb_it():
    def work(rank):
        with gp.Group(host="aab"[rank]) as group:
            if (child := os.fork()) == 0:
                try:
                    group.barrier()
                except RuntimeError as error:
                    group.close()
                    os._exit(0 if "Group was inherited through a fork" in str(error) else 1)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
            with pytest.raises(TypeError, match="create it in the process that uses it"):
                pickle.dumps(group)
            assert_usable(group)

    run_ranks(3, work)


def test_groups_leave_no_descriptor_thread_or_mapping_behind():
    def work(rank):
        def held():
            process = psutil.Process()
            mapped = [each.path for each in process.memory_maps() if "gradpool (" in each.path]
            return process.num_fds(), threading.active_count(), mapped

        before, closed = held(), []
        for _ in range(5):
            with gp.Group(host="aab"[rank]) as group:
                assert_usable(group)
            closed.append(group)
        assert held() == before

    run_ranks(3, work)

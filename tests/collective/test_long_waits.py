"""A rank that waits long for others logs which."""

import threading

import numpy as np
import pytest

import gradpool as gp
from gradpool._collective import Communicator
from support.ranks import run_threads, thread_outcomes
from support.servers import eventually
from support.store import Store


@pytest.fixture
def logged(monkeypatch, caplog):
    """A function that counts the warnings with these words, from a wait of 0.1 s on."""
    monkeypatch.setattr("gradpool._base.long_wait.FIRST_SECONDS", 0.1)

    def count(*words):
        lines = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
        return sum(all(word in line for word in words) for line in lines)

    return count


@pytest.mark.parametrize("hosts", ["aaa", "abc"])
def test_each_collective_names_the_late_rank_again_and_again(hosts, logged):
    def work(group):
        calls = {"barrier": group.barrier, "all_reduce": lambda: group.all_reduce(np.ones(3))}
        for name, call in calls.items():
            if group.rank == 2:
                for rank in "rank 0 has", "rank 1 has":
                    eventually(lambda words=(rank, f"s for rank 2 in {name}"): logged(*words) >= 2)
            call()

    run_threads(3, work, hosts=hosts)


def test_a_wait_shorter_than_the_first_mark_is_not_logged(caplog):
    gave_up = threading.Event()

    def work(group):
        if group.rank:
            return gave_up.wait(60)
        with pytest.raises(gp.TimeoutError):
            group.barrier()
        gave_up.set()

    run_threads(2, work, timeout=0.2)
    assert not caplog.records


@pytest.mark.parametrize("late", [0, 2])
def test_forming_a_group_names_the_late_rank(late, logged):
    def work(rank, address):
        if rank == late == 0:
            eventually(lambda: logged(f"reach rank 0 of a group at {address}") >= 4)
        elif rank == late:
            eventually(lambda: logged("rank 0 has", f"for rank 2 to join the group at {address}"))
            eventually(lambda: logged("rank 1 has", "for rank 2 to join"))
        gp.Group(rank, 3, address).close()

    assert thread_outcomes(3, work) == [None] * 3


@pytest.mark.parametrize("late", [0, 2])
def test_meeting_through_a_store_names_the_late_rank(late, logged):
    store = Store()

    def work(rank, _):
        if rank == late:
            for other in {0, 1, 2} - {late}:
                eventually(lambda r=other: logged(f"rank {r} has", f"s for rank {late} to join"))
        Communicator.from_store(store, rank, 3, 60).close()

    assert thread_outcomes(3, work) == [None] * 3

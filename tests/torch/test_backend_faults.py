"""The "gradpool" backend when ranks disagree, die, dawdle or start again."""

import contextlib
import datetime
import logging
import os
import pickle
import re
import signal
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradpool as gp
from gradpool._base import long_wait
from support import namespaces
from support.process_groups import SIZE, process_group
from support.ranks import CONTEXT, Died, Ranks, reserved_address, run_ranks

BRIEFLY = datetime.timedelta(seconds=0.3)


@pytest.fixture
def store(tmp_path):
    return f"file://{tmp_path}/store"


def total(rank, group=None):
    dist.all_reduce(tensor := torch.tensor(rank + 1), group=group)
    return int(tensor)


def barrier(group, timeout):
    """`dist.barrier(group, timeout=timeout)`, which the oldest torch lacks."""
    options = dist.BarrierOptions()
    options.timeout = timeout
    group.barrier(options).wait()


def test_ranks_that_disagree_all_raise_with_nothing_written_and_go_on(store):
    def main(rank):
        odd, own = rank == 1, torch.full((6,), float(rank))
        three = [own[:2], own[2:4], own[4:]]
        splits = [1, 2, 3] if odd else [2, 2, 2]
        cases = {
            r"rank 1 called all_reduce of float32\[5\]": lambda: dist.all_reduce(own[odd:]),
            r"float32\[3, 2\]": lambda: dist.all_reduce(own.view(2 + odd, -1)),
            "int32": lambda: dist.broadcast(own.view(torch.int32) if odd else own, 0),
            "op='max'": lambda: dist.all_reduce(
                own, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM
            ),
            "root=1": lambda: dist.broadcast(own, int(odd)),
            "rank 1 called barrier": lambda: dist.barrier() if odd else dist.all_reduce(own),
            r"all_gather of float32\[1\]": lambda: dist.all_gather(
                [each[odd:] for each in three], torch.ones(2 - odd)
            ),
            "rank 1 sends 1 elements to rank 0, which expects 2": lambda: dist.all_to_all_single(
                own, torch.ones(6), [2, 2, 2], splits
            ),
            r"float32\[2\], float32\[1\]": lambda: dist.all_reduce_coalesced(
                [three[0], three[1][odd:]]
            ),
        }
        with process_group(store, rank):
            for words, call in cases.items():
                with pytest.raises(gp.TensorMismatchError, match=words) as raised:
                    call()
                assert isinstance(raised.value, RuntimeError)
                assert own.tolist() == [rank] * 6 and total(rank) == 6

            work = dist.all_reduce(own[odd:], async_op=True)
            with pytest.raises(RuntimeError, match="rank 1 called"):
                work.get_future().wait()
            assert not work.is_success()

            for count in (6, 60_000):
                if rank < 2:
                    words = rf"rank 0 sent float32\[{count}\] with tag 4, but rank 1 expected"
                    with pytest.raises(gp.TensorMismatchError, match=words):
                        dist.recv(own[1:], 0, tag=4) if odd else dist.send(
                            torch.ones(count), 1, tag=4
                        )
            assert own.tolist() == [rank] * 6

    run_ranks(SIZE, main)


def test_one_ranks_bad_argument_is_raised_on_all(store):
    def main(rank):
        ones, ops = torch.ones(SIZE), dist.ReduceOp
        cases = {
            "float32 cannot be reduced by BAND": lambda: dist.all_reduce(ones, ops.BAND),
            "int64 cannot be reduced by AVG": lambda: dist.all_reduce(ones.long(), ops.AVG),
            "CPU tensors, but this one is on meta": lambda: dist.group.WORLD.allreduce(
                [ones.to("meta")]
            ),
            "expanded": lambda: dist.all_reduce(torch.ones(1).expand(3)),
            "only by SUM": lambda: dist.all_reduce(ones.to_sparse(), ops.MAX),
            "takes dense tensors": lambda: dist.broadcast(ones.to_sparse(), 0),
            "no rank 7 in a group of 3": lambda: dist.broadcast(ones, 7),
            "the list has 2 tensors": lambda: dist.all_gather([ones, ones], ones),
            "must have 3 times": lambda: dist.all_gather_into_tensor(ones, ones),
            "cannot be split": lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4)),
        }
        with process_group(store, rank):
            for words, call in cases.items():
                with pytest.raises(RuntimeError, match=words):
                    call() if rank == 2 else dist.barrier()
                assert total(rank) == 6

    run_ranks(SIZE, main)


def test_a_bad_argument_waits_for_the_groups_timeout_and_not_the_last_calls(store):
    def main(rank):
        with process_group(store, rank, size=2):
            dist.barrier()
            barrier(dist.group.WORLD, 3 * BRIEFLY)
            if rank == 0:
                time.sleep(5 * BRIEFLY.total_seconds())
            with pytest.raises(RuntimeError, match="no rank 7"):
                dist.broadcast(torch.ones(1), 7 * rank)
            return total(rank)

    assert run_ranks(2, main) == [3, 3]


def test_autocast_does_not_end_a_group_that_reduces_the_other_half_type(store):
    def main(rank):
        tensors = [torch.full((n,), rank + 1, dtype=torch.float16) for n in (1, 2)]
        with process_group(store, rank, size=2), torch.autocast("cpu", torch.bfloat16):
            dist.all_reduce_coalesced(tensors)
        return [each.tolist() for each in tensors]

    assert run_ranks(2, main) == [[[3], [3, 3]]] * 2


@pytest.mark.parametrize("during", ["all_reduce", "backward", "messages"])
def test_a_dead_rank_is_named(during, store):
    def main(rank, formed):
        with process_group(store, rank):
            model = DistributedDataParallel(torch.nn.Linear(2, 2))
            formed.wait()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            elif during == "all_reduce":
                total(rank)
            elif during == "backward":
                model(torch.ones(2)).sum().backward()
            elif rank == 0:
                works = [dist.isend(torch.ones(100_000), 1), dist.irecv(torch.ones(1), tag=1)]
                with pytest.raises(gp.WorkerLostError, match=r"from any rank .* rank 1 died"):
                    works[1].wait()
                dist.send(torch.ones(1), 2)  # the survivors can still talk
                works[0].wait()
            else:
                work = dist.irecv(torch.ones(1), 1)
                dist.recv(torch.ones(1), 0)
                work.wait()

    formed = CONTEXT.Barrier(SIZE)
    with Ranks(SIZE, main, formed) as ranks:
        first, dead, last = ranks.outcomes()
    assert isinstance(dead, Died)
    for error in (first, last):
        assert isinstance(error, RuntimeError) and "rank 1 died" in str(error), error
        assert during == "backward" or pickle.loads(pickle.dumps(error)).worker_ids == [1]


def test_timeouts_name_the_rank_that_was_awaited(store):
    def main(rank, raised):
        with process_group(store, rank):
            calls = [
                lambda group: (group.set_timeout(BRIEFLY), total(rank, group)),
                lambda group: barrier(group, BRIEFLY),
                lambda group: group.monitored_barrier(BRIEFLY),
                lambda group: (group.set_timeout(BRIEFLY), dist.recv(torch.ones(1), 2, group)),
            ]
            for call in calls:
                group = dist.new_group()
                if rank != 2:
                    with pytest.raises(gp.TimeoutError, match=r"rank 2") as error:
                        call(group)
                    assert isinstance(error.value, RuntimeError)
                raised.wait()
                with pytest.raises(RuntimeError, match="timed out"):
                    total(rank, group)
            pair = dist.new_group([1, 2])
            if rank == 1:
                with pytest.raises(gp.TimeoutError, match=r"rank 1 \(.* global ranks 1, 2\)"):
                    barrier(pair, BRIEFLY)
            assert total(rank) == 6

    run_ranks(SIZE, main, CONTEXT.Barrier(SIZE))


def test_a_long_wait_for_a_message_is_logged(store):
    def main(rank, logged):
        with process_group(store, rank, size=2):
            if rank == 1:
                assert logged.wait(60)
                return dist.send(torch.ones(1), 0, tag=4)
            long_wait.FIRST_SECONDS, lines = 0.5, []
            logger = logging.getLogger("gradpool.group")
            logger.addFilter(lambda record: lines.append(record.getMessage()) or logged.set())
            dist.recv(torch.ones(1), 1, tag=4)
            return lines[0]

    line, _ = run_ranks(2, main, CONTEXT.Event())
    assert re.fullmatch(r"rank 0 has waited \d+ s for the receive from rank 1 with tag 4", line)


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_comes_is_named(absent, tmp_path):
    def main(rank, started):
        import gradpool.torch  # noqa: F401

        store = dist.FileStore(str(tmp_path / "store"))
        started.wait()
        if rank != absent:
            with pytest.raises(gp.TimeoutError, match=f"^rank {absent} did not join"):
                dist.init_process_group("gradpool", None, 4 * BRIEFLY, SIZE, rank, store)
        started.wait()

    run_ranks(SIZE, main, CONTEXT.Barrier(SIZE))


def test_groups_come_and_go_by_any_init_method_and_leave_nothing_behind(store):
    def main(rank, address):
        host, port = address.split(":")
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=port, GRADPOOL_TOKEN="shared")
        kept = dist.TCPStore(host, int(port), SIZE, rank == 0, multi_tenant=True)  # as torchrun's
        counts = []
        for method in ("env://", "env://", f"tcp://{address}", store):
            with process_group(method, rank):
                sent = dist.isend(torch.ones(1), (rank + 1) % SIZE)
                dist.recv(torch.ones(1))
                sent.wait()
                sockets = psutil.Process().net_connections("tcp")
                ours = [s for s in sockets if s.status == "LISTEN" and s.laddr.port != int(port)]
                assert {each.laddr.ip for each in ours} == {"127.0.0.1"}
                dist.all_reduce(last := torch.tensor(rank + 1), async_op=True)
            assert last == 6, "destroying a group waits for its collectives"
            counts.append([t.name for t in threading.enumerate() if "gradpool" in t.name])
        del kept
        return counts

    with reserved_address() as address:
        assert run_ranks(SIZE, main, address) == [[[]] * 4] * SIZE


def test_no_method_of_a_group_or_a_work_crashes_or_hangs_the_process(store):
    """torch's C++ expects a backend object behind each, and a Python group has none."""

    def main(rank):
        one = torch.ones(1)
        arguments = [(), (one,), ([one],), (one, one), ([one], [one]), ([0],), (BRIEFLY,), (print,)]
        arguments += [(one.device,), (dist.HashStore(), 1)]
        with process_group(store, rank, size=1):
            with pytest.raises(NotImplementedError, match="new_group"):
                dist.group.WORLD.split_group([0])
            for kind, make in (
                (dist.Work, lambda: dist.all_reduce(one, async_op=True)),
                (dist.ProcessGroup, dist.new_group),
            ):
                for name in [name for name in vars(kind) if not name.startswith("_")]:
                    subject = make()
                    for each in arguments:
                        with contextlib.suppress(Exception):
                            getattr(subject, name)(*each)
            return total(rank), dist.Backend.default_device_backend_map["cpu"]

    assert run_ranks(1, main) == [(1, "gloo")]


def test_a_rank_with_another_token_is_refused(store):
    def main(rank):
        os.environ["GRADPOOL_TOKEN"] = f"token {rank}"
        with process_group(store, rank, size=2):
            pass

    with Ranks(2, main) as ranks:
        error = ranks.outcome(1)
    assert isinstance(error, gp.AuthenticationError) and isinstance(error, RuntimeError)


def test_a_torch_that_would_hang_is_refused_by_its_version(store):
    def main(rank):
        torch.__version__ = type(torch.__version__)("2.6.0+cpu")
        with process_group(store, rank, size=1):
            pass

    with pytest.raises(RuntimeError, match=r"needs torch 2\.7 or newer, and this is 2\.6\.0"):
        run_ranks(1, main)


def test_hosts_find_each_other_through_a_file_alone(store):
    def main(rank):
        with process_group(store, rank):
            pair = dist.new_group([1, 2])
            return total(rank), rank and total(rank, pair)

    with namespaces.cluster(3) as hosts:
        results = run_ranks(SIZE, main, hosts=hosts, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert results == [(6, 0), (6, 5), (6, 5)]

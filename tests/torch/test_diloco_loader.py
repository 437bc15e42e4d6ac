"""`DiLoCo.loader`: the workers share each pass over the data, across joins and restarts."""

import contextlib
import itertools
import multiprocessing

import pytest
import torch
import torch.distributed as dist

import gradpool as gp
import gradpool.torch
from support.processes import ServerProcess
from support.ranks import run_ranks


def worker(server, **options):
    model = torch.nn.Linear(1, 1)
    sgd = torch.optim.SGD(model.parameters())
    return gradpool.torch.DiLoCo(model, sgd, server, sync_every=1000, **options)


def read(loader, batches):
    return [row for batch in itertools.islice(loader, batches) for row in batch.tolist()]


@pytest.mark.parametrize("shards", [1, 2])
def test_workers_of_any_speed_and_a_joiner_share_each_pass(shards):
    servers = [gp.ParameterServer(num_nodes=3) for _ in range(shards)]
    with contextlib.ExitStack() as stack:

        def join():
            joined = worker(servers if shards > 1 else servers[0])
            stack.callback(joined.leave)
            return joined.loader(range(50), 4, seed=3)

        fast, slow = join(), join()
        rows = read(fast, 4) + read(slow, 1) + read(fast, 3)
        rows += read(join(), 10) + read(slow, 7)
    assert sorted(rows[:50]) == sorted(rows[50:]) == list(range(50))
    assert rows[:50] != rows[50:] != list(range(50))


def test_a_long_data_set_is_taken_in_stretches_and_prefetched():
    server = gp.ParameterServer()
    before = multiprocessing.active_children()
    with worker(server) as first:
        loader = first.loader(range(10**8), 8, num_workers=2, persistent_workers=True)
        rows = read(loader, 100)
    assert multiprocessing.active_children() == before
    with worker(server) as second:
        later = read(second.loader(range(10**8), 8, shuffle=False), 1)
    assert len(set(rows)) == 800 and max(rows) > 10**7
    assert later[0] == 8 * (1 + 2 + 4 + 8 + 16 + 32 + 64)


@pytest.mark.parametrize("kept_by", ["checkpoint", "workers"])
def test_a_resumed_job_reads_on(tmp_path, kept_by):
    server = gp.ParameterServer()
    workers = [worker(server), worker(server)]
    loaders = [each.loader(range(200), 4) for each in workers]
    rows = [row for _ in range(5) for loader in loaders for row in read(loader, 1)]
    state = workers[0].state_dict()
    for each in workers:
        each.leave()
    server.save(path := tmp_path / "job.safetensors")
    with worker(
        gp.ParameterServer.load(path) if kept_by == "checkpoint" else gp.ParameterServer()
    ) as resumed:
        loader = resumed.loader(range(200), 4)
        if kept_by == "workers":
            resumed.load_state_dict(state)
        rows += read(loader, 39)
    assert len(set(rows)) == 196


@pytest.mark.parametrize("journal", [True, False])
def test_no_row_comes_twice_across_a_killed_server(tmp_path, journal):
    arguments = (
        ["--checkpoint", str(tmp_path / "job.safetensors")] if journal else ["--no-checkpoint"]
    )
    with ServerProcess(*arguments) as server:
        workers = [worker(server.address), worker(server.address)]
        loaders = [each.loader(range(200), 4, shuffle=False) for each in workers]
        rows = [row for _ in range(3) for loader in loaders for row in read(loader, 1)]
        server.kill()
        server.restart()
        rows += [row for _ in range(3) for loader in loaders for row in read(loader, 1)]
        for each in workers:
            each.leave()
    assert len(set(rows)) == 48 and (rows == list(range(48)) or not journal)


def test_the_ranks_of_one_worker_get_different_rows(tmp_path):
    def work(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        with worker(address, process_group=dist.group.WORLD) as opt:
            return read(opt.loader(range(24), 3), 4)

    with gp.serve(gp.ParameterServer()) as endpoint:
        address = endpoint.address
        first, second = run_ranks(2, work, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert sorted(first + second) == list(range(24))


def test_bad_arguments_and_a_closed_worker_are_refused():
    with worker(gp.ParameterServer()) as opt:
        with pytest.raises(ValueError, match="empty"):
            opt.loader([], 2)
        with pytest.raises(ValueError, match="IterableDataset"):
            opt.loader(torch.utils.data.ChainDataset([]), 2)
        loader = opt.loader(range(9), 2)
    with pytest.raises(gp.GradpoolError, match="closed"):
        next(loader)


def test_a_loader_does_not_end_quietly_after_an_error():
    with gp.serve(gp.ParameterServer()) as endpoint:
        opt = worker(endpoint.address, connect_timeout=0.3)
        loader = opt.loader(range(9), 2)
    with pytest.raises(gp.ServerUnavailableError):
        next(loader)
    with pytest.raises(RuntimeError, match="call loader"):
        next(loader)
    with contextlib.suppress(gp.ServerUnavailableError):
        opt.leave()

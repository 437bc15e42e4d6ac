"""What a step costs, counted and not timed: it follows its rows, and its own push.

A pass over a table shows in the pages that the process touches, whichever language made it.
"""

import contextlib
import gc
import mmap
import pathlib
import re
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import gradpool as gp
import gradpool.torch as gpt
from support.ranks import run_threads
from support.servers import Rig

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="touched pages are counted in /proc"),
    pytest.mark.filterwarnings("ignore:Sparse invariant checks", "ignore:.*no effect on pull_rows"),
]

WIDTH, SMALL, LARGE = 16, 1000, 500_000
TABLE_BYTES = LARGE * WIDTH * 4
SGD = gp.optim.SGD(0.1)


@contextlib.contextmanager
def counting(traffic):
    """Yields a dict that ends with the bytes that were moved, allocated and touched meanwhile."""
    cost, before = {}, traffic()
    gc.disable()  # which would touch every object
    tracemalloc.start()
    try:
        pathlib.Path("/proc/self/clear_refs").write_text("1")
        yield cost
        cost["allocated"] = tracemalloc.get_traced_memory()[1]
        mappings = pathlib.Path("/proc/self/smaps").read_text()
    finally:
        tracemalloc.stop()
        gc.enable()
    # Only writable memory, since other processes touch the pages of libraries.
    touched = re.findall(r" rw-[ps] .*?Referenced: +(\d+)", mappings, re.DOTALL)
    cost["touched"] = 1024 * sum(map(int, touched))
    cost["moved"] = traffic() - before


def assert_follows_the_rows(cost_at):
    small, large = cost_at(SMALL), cost_at(LARGE)
    assert 0 < large["moved"] < 1.5 * small["moved"] < 1e6
    assert large["allocated"] < small["allocated"] + TABLE_BYTES / 100
    assert large["touched"] < small["touched"] + TABLE_BYTES / 2  # a page may have 2 MB


def on_servers(
    folder, height, transport="local", shards=1, first=None, client=None, push=None, **settings
):
    """The cost of two workers' steps on some rows and a dense tensor, with changing weights."""
    random, journal = np.random.default_rng(0), settings.pop("journal", False)
    (folder := folder / str(height)).mkdir()
    with Rig(transport) as rig:
        settings = {"num_nodes": 2, "optimizer": SGD} | settings
        servers = [rig.start(**settings) for _ in range(shards)]
        options = {"shards": servers if shards > 1 else None} | (client or {})
        clients = [rig.client(node, **options) for node in range(2)]
        model = {"table": np.zeros((height, WIDTH), "f"), "dense": np.zeros(300, "f")}
        clients[0].initialize_parameters(model)
        if journal:
            rig.enter_context(gp.serve(rig.server, checkpoint=folder / "model", journal=True))
        kept = first and first(clients, model)

        def steps(count):
            for _ in range(count):
                ids, dense = random.integers(SMALL, size=8), random.random(300, "f")
                pulled = [each.pull_rows({"table": ids})["table"] for each in clients]
                for each, rows in zip(clients, pulled, strict=True):
                    each.pull_parameters(["dense"])
                    weight = None if "strategy" in settings else random.integers(1, 99)
                    gradients = {"table": gp.Rows(ids, rows - 1), "dense": dense}
                    each.push_gradients(gradients, weight=weight, **push or {})

        def traffic():
            wire = sum(s.bytes_received + s.bytes_sent for s in (each.stats() for each in servers))
            return wire + sum(path.stat().st_size for path in folder.iterdir())

        steps(3)  # in which the server makes its spare copies
        with counting(traffic) as cost:
            steps(4)
    del kept
    return cost


def pull_all(clients, model):
    clients[0].pull_parameters()


def push_all(clients, model):
    for each in clients:
        each.push_gradients(model)


FEATURES = {
    "plain": {},
    "shared memory": {"transport": "shm"},
    "tcp": {"transport": "tcp"},
    "shards": {"shards": 3, "client": {"compression": "int8"}},
    "adam and clipping": {"optimizer": gp.optim.SparseAdam(), "clip_grad_norm": 1},
    "a brought optimizer": {"push": {"optimizer": gp.optim.Adagrad()}, "optimizer": None},
    "a running sum": {"deterministic": False},
    "a median": {"strategy": gp.AveragingStrategy.median()},
    "staleness": {"num_nodes": None, "staleness": gp.Staleness(9, 0.5)},
    "a held snapshot": {"first": lambda clients, model: clients[0].snapshot()},
    "top-k": {"client": {"compression": gp.TopK(0.1), "pull_compression": "bf16"}},
    "compression after a dense push": {"client": {"compression": "int4"}, "first": push_all},
    "quantised pulls": {"client": {"pull_compression": "int4"}, "first": pull_all},
    "a journal": {"journal": True, "deterministic": False},
    "a journal and quantised pulls": {
        "journal": True,
        "client": {"pull_compression": "int8"},
        "first": pull_all,
    },
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_step_on_a_server_costs_its_rows(tmp_path, feature):
    assert_follows_the_rows(lambda height: on_servers(tmp_path, height, **FEATURES[feature]))


def test_a_step_on_a_remote_table_costs_its_rows():
    def cost_at(height):
        with Rig("local") as rig:
            server = rig.start({"table": np.zeros((height, WIDTH), "f")}, optimizer=SGD)
            bag = gpt.RemoteEmbeddingBag(rig.client(0), "table", padding_idx=0)
            remote, scaler = gpt.RemoteOptimizer(bag), torch.amp.GradScaler("cpu")
            for _ in range(3):  # of which the last counts
                with counting(lambda: server.stats().bytes_received) as cost:
                    bag.zero_grad(set_to_none=False)
                    for ids in torch.arange(16).reshape(2, 2, 4):
                        scaler.scale(bag(ids).sum()).backward()
                    scaler.step(remote)
                    scaler.update()
            return cost

    assert_follows_the_rows(cost_at)


def in_small_pages(height):
    """A table of zeros. In huge pages, the few lines that a fingerprint reads count as all."""
    memory = mmap.mmap(-1, height * WIDTH * 4, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32).view(height, WIDTH).zero_()


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("options", [{}, {"overlap": True, "clip_grad_norm": 1}], ids=str)
def test_a_step_of_a_group_costs_its_rows(options, dense):
    def work(group, height):
        table = torch.nn.Embedding.from_pretrained(in_small_pages(height), False, sparse=True)
        model = torch.nn.Sequential(table, *[torch.nn.Linear(WIDTH, 1)] * dense)
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        with gpt.DistributedOptimizer(model, sgd, group=group, **options) as opt:

            def steps(count):
                for _ in range(count):
                    opt.zero_grad()
                    model(torch.tensor([group.rank, 5])).sum().backward()
                    opt.step()
                group.barrier()

            steps(2)
            watch = counting(lambda: group.stats().bytes_sent)
            with contextlib.nullcontext() if group.rank else watch as cost:
                steps(20)
            group.barrier()
        return cost

    assert_follows_the_rows(lambda height: run_threads(2, lambda group: work(group, height))[0])


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("brings", [False, True])
def test_a_push_costs_the_same_however_many_are_in_its_round(brings, rows):
    def lines_per_push(workers):
        lines = 0

        def count(frame, event, argument):
            nonlocal lines
            lines += 1
            return count

        with Rig("local") as rig:
            model = {name: np.zeros((4, 1), "f") for name in "abc"}
            rig.start(model, num_nodes=workers, optimizer=None if brings else SGD)
            push = {"a": model["a"]} | ({"b": gp.Rows([1], np.ones((1, 1)))} if rows else {})
            clients, tracer = [rig.client(node) for node in range(workers)], sys.gettrace()
            sys.settrace(count)
            try:
                for client in reversed(clients):  # so that each one's optimizer decides the round
                    client.push_gradients(push, optimizer=SGD if brings else None)
            finally:
                sys.settrace(tracer)
            assert rig.server.current_round() == 1
        return lines / workers

    assert lines_per_push(200) < 1.1 * lines_per_push(20)

"""A step on an embedding table: a worker pulls some rows and pushes their gradients, and a server
process takes an Adagrad step. Each step draws other rows, so that no cache holds them.

The torch RPC server steps with `torch.optim.Adagrad` on a sparse gradient.
"""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import psutil

import gradpool as gp

from ..harness.processes import Job, pause, rank, ranks, rendezvous, require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import LR, Array, Work, verify

_EPS = 1e-10  # Adagrad's
_TABLES = 26  # as many as the Criteo data has categorical features


@dataclasses.dataclass(frozen=True)
class _Lookups(Work):
    """`shapes` holds the table's, and that of a step's gradient."""

    @property
    def warm_up(self) -> int:
        return self.steps  # the first touches of the optimizer's state are page faults

    def scaled(self, scale: float) -> Self:
        work = super().scaled(scale)
        return dataclasses.replace(work, shapes=tuple((n, 64) for n, _ in work.shapes))

    def initial(self, ids: Array) -> Array:
        """Some rows of the first table."""
        return np.add.outer(ids % 7, np.arange(self.shapes[0][1]), dtype=np.float32) / 64

    def table(self) -> Array:
        """The first table, which repeats every seven rows, so that it is quick to make."""
        return np.resize(self.initial(np.arange(7)), self.shapes[0])

    @functools.cached_property
    def gradient(self) -> Array:
        return np.random.default_rng(1).random(self.shapes[1], np.float32)

    @functools.cached_property
    def ids(self) -> Array:
        size = self.all_steps, self.shapes[1][0]
        return np.random.default_rng(2).integers(self.shapes[0][0], size=size)

    def timed(self, pull: Callable[[Array], Array], push: Callable[[Array], object]) -> list[float]:
        """The seconds of each step. Every row that was touched is then checked."""
        batches = iter(self.ids)
        seconds = time_steps(lambda: (pull(ids := next(batches)), push(ids)), self)
        touched = np.unique(self.ids)
        expected = self.initial(touched).astype(np.float64)
        squares = np.zeros_like(expected)
        for ids in self.ids:
            rows, positions = np.unique(np.searchsorted(touched, ids), return_inverse=True)
            gradient = np.zeros((len(rows), expected.shape[1]))
            np.add.at(gradient, positions, self.gradient)
            squares[rows] += gradient**2
            expected[rows] -= LR * gradient / (np.sqrt(squares[rows]) + _EPS)
        verify([pull(touched)], (1, [expected]))
        return seconds


def _serve(work: _Lookups) -> None:
    server = gp.ParameterServer(optimizer=gp.optim.Adagrad(LR, eps=_EPS))
    server.initialize({"table": work.table()})
    with gp.serve(server) as endpoint:
        pause(endpoint.address)


def _steps(work: _Lookups) -> list[float]:
    with Job(_serve, work) as server:
        return run(_worker, work, server.receive(), "auto")


def _worker(work: _Lookups, address: str, transport: str) -> list[float]:
    with gp.ParameterServerClient(address, 0, transport=transport) as client:
        return work.timed(
            lambda ids: client.pull_rows("table", ids),
            lambda ids: client.push_gradients({"table": gp.Rows(ids, work.gradient)}),
        )


def _dense_worker(work: _Lookups, address: str, transport: str) -> None:
    gradient = np.ones(work.shapes[0], np.float32)
    with gp.ParameterServerClient(address, 0, transport=transport) as client:
        for _ in range(2):
            client.push_gradients({"table": gradient})
        ids, travel = work.ids[0], LR * (1 + 0.5**0.5)
        verify([client.pull_rows("table", ids)], (1, [work.initial(ids) - travel]))


def _memory(work: _Lookups, worker: Callable[..., Any]) -> list[float]:
    """The server's peak. Over TCP, it shares no page with the worker."""
    with Job(_serve, work) as server:
        address, processes, samples = server.receive(), server.processes(), []
        with Job(worker, work, address, "tcp") as job:
            job.receive(lambda: samples.append(_bytes(processes)))
        return [max([*samples, _bytes(processes)])]


def _bytes(processes: list[psutil.Process]) -> int:
    return sum(process.memory_full_info().pss for process in processes)


def _table_names() -> list[str]:
    return [f"table {number}" for number in range(_TABLES)]


def _serve_tables(work: _Lookups) -> None:
    server = gp.ParameterServer(optimizer=gp.optim.Adagrad(LR, eps=_EPS))
    server.initialize(dict.fromkeys(_table_names(), work.table()))
    with gp.serve(server) as endpoint:
        pause(endpoint.address)


def _torch_steps(work: _Lookups, together: bool) -> Any:
    require("torch")
    with Job(_serve_tables, work) as server:
        return run(_torch_worker, work, server.receive(), together)


def _torch_worker(work: _Lookups, address: str, together: bool) -> tuple[list[float], float]:
    """The seconds of each step on all the tables, and the requests in one, over TCP."""
    import torch

    import gradpool.torch

    names, gradient = _table_names(), torch.from_numpy(work.gradient)
    with gp.ParameterServerClient(address, 0, transport="tcp") as client:
        tables = gradpool.torch.RemoteEmbeddings(client, names)
        optimizer = gradpool.torch.RemoteOptimizer(tables)
        rows: list[torch.Tensor] = []

        def pull(ids: Array) -> Array:
            wanted = dict.fromkeys(names, torch.from_numpy(ids))
            rows[:] = tables(wanted).values() if together else (tables[n](wanted[n]) for n in names)
            return rows[-1].detach().numpy()

        def push(ids: Array) -> None:
            optimizer.zero_grad()
            torch.autograd.backward(rows, [gradient] * len(rows))
            if together:
                optimizer.step()
            else:
                for name in names:
                    tables[name].push()

        seconds = work.timed(pull, push)
        stats = client.get_server_stats()
    checking = 1 if together else _TABLES  # the pulls with which `timed` ends
    return seconds, (stats.total_pulls - checking + stats.total_pushes) / work.all_steps


def _torch_rpc(work: _Lookups) -> list[float]:
    """A server with torch.optim.Adagrad on a sparse gradient, and one call each way."""
    require("torch")
    return run(_rpc_rank, work, launcher=ranks(2))


_table: Any = None
_adagrad: Any = None


def _rpc_pull(ids: Any) -> Any:
    return _table.index_select(0, ids)


def _rpc_push(ids: Any, values: Any) -> None:
    import torch

    _table.grad = torch.sparse_coo_tensor(ids[None], values, _table.shape, check_invariants=False)
    _adagrad.step()


def _rpc_rank(work: _Lookups) -> list[float] | None:
    import torch
    from torch.distributed import rpc

    global _table, _adagrad
    if rank() == 1:
        _table = torch.from_numpy(work.table())
        _adagrad = torch.optim.Adagrad([_table], LR, eps=_EPS)
    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous(), num_worker_threads=2)
    name = ("worker", "server")[rank()]
    rpc.init_rpc(name, rank=rank(), world_size=2, rpc_backend_options=options)
    seconds = None
    if rank() == 0:
        gradient = torch.from_numpy(work.gradient)
        seconds = work.timed(
            lambda ids: rpc.rpc_sync("server", _rpc_pull, (torch.tensor(ids),)).numpy(),
            lambda ids: rpc.rpc_sync("server", _rpc_push, (torch.tensor(ids), gradient)),
        )
    rpc.shutdown()
    return seconds


_TABLE = _Lookups(((2_000_000, 64), (4096, 64)), steps=60)
_TEN_TIMES = _Lookups(((20_000_000, 64), (4096, 64)), steps=60)
_EACH_OF_MANY = _Lookups(((100_000, 64), (256, 64)), steps=40)
_TOGETHER = Contestant(GRADPOOL, _torch_steps, _EACH_OF_MANY, (True,))
_ONE_BY_ONE = Contestant("gradpool, table by table", _torch_steps, _EACH_OF_MANY, (False,))

ROWS = [
    Row(
        "sparse/step",
        "Adagrad on 4,096 of 2,000,000 rows of 64",
        Contestant(GRADPOOL, _steps, _TABLE),
        (Contestant("torch RPC", _torch_rpc, _TABLE),),
        4,
    ),
    Row(
        "sparse/ten-times",
        "The same rows of a table ten times as large",
        Contestant(GRADPOOL, _steps, _TEN_TIMES),
        (Contestant("gradpool, 2,000,000 rows", _steps, _TABLE),),
        1.6,
        "cost",
    ),
    Row(
        "sparse/round-trips",
        "Round trips in a torch step over 26 tables",
        _TOGETHER,
        target=2,
        kind="limit",
        unit="",
        figure=lambda measured: measured[1],
    ),
    Row(
        "sparse/tables",
        "That step, on 256 rows of each 100,000 x 64 table, over TCP",
        _TOGETHER,
        (_ONE_BY_ONE,),
        figure=lambda measured: statistics.median(measured[0]),
    ),
    Row(
        "sparse/memory",
        "Server memory under pushes of rows, 512 MB table, Adagrad",
        Contestant(GRADPOOL, _memory, _TABLE, (_worker,)),
        (Contestant("gradpool, dense pushes", _memory, _TABLE, (_dense_worker,)),),
        1,
        "cost",
        unit="B",
    ),
]

"""A server step as one would build it on Ray or torch RPC, and a bare socket for scale.

Both servers step with torch's fused SGD straight from the arrays that arrive, and reply with views
of their parameters. A step is one call that carries every tensor. The tensors stay the worker's
separate arrays, as they do for gradpool: nobody is handed a flattened model.
"""

import functools
import importlib
import socket
import statistics
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from ..harness.processes import (
    CORES,
    ROOT,
    Job,
    Unavailable,
    rank,
    ranks,
    rendezvous,
    report,
    require,
    run,
)
from ..harness.timing import Seconds, time_steps
from ..harness.work import LR, MOMENTUM, Array, Sweep, Work, verify, verify_sgd


class _TorchServer:
    """Half types get float32 master weights and state, as they do in gradpool."""

    def load(self, work: Work) -> None:
        import torch

        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # only read
        self._torch = torch
        self._half = work.dtype == "bfloat16"
        self._parameters = self._tensors(_portable(work.parameters()))
        self._masters = [parameter.float() for parameter in self._parameters]
        if self._half:
            for master in self._masters:
                master.grad = torch.empty_like(master)
        self._optimizer = torch.optim.SGD(self._masters, LR, MOMENTUM, fused=True)
        self._views = [(p.view(torch.int16) if self._half else p).numpy() for p in self._parameters]
        self._replies = [torch.from_numpy(view) for view in self._views]

    def step_arrays(self, gradients: list[Array], threads: int) -> list[Array]:
        _use_threads(threads)
        self._step(self._tensors(gradients))
        return self._views

    def step_tensors(self, gradients: list[Any], threads: int) -> list[Any]:
        _use_threads(threads)
        self._step([g.view(self._torch.bfloat16) for g in gradients] if self._half else gradients)
        return self._replies

    def _tensors(self, arrays: list[Array]) -> list[Any]:
        tensors = [self._torch.from_numpy(array) for array in arrays]
        return [t.view(self._torch.bfloat16) for t in tensors] if self._half else tensors

    def _step(self, gradients: list[Any]) -> None:
        if self._half:
            self._torch._foreach_copy_([master.grad for master in self._masters], gradients)
            self._optimizer.step()
            self._torch._foreach_copy_(self._parameters, self._masters)
        else:
            for master, gradient in zip(self._masters, gradients, strict=True):
                master.grad = gradient
            self._optimizer.step()
            self._optimizer.zero_grad()  # lets the transport have its buffers back


def _portable(arrays: list[Array]) -> list[Array]:
    """bfloat16 as int16, since neither Ray's zero-copy path nor `torch.from_numpy` takes it."""
    return [array.view(np.int16) if array.dtype == "bfloat16" else array for array in arrays]


def _use_threads(count: int) -> None:
    """Sets torch's threads, of which each calling thread has its own count."""
    import torch

    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def _time(work: Work, copies: bool, call: Callable[[int], list[Any]]) -> list[float]:
    """Steps on one torch thread and then on every core, and returns the faster of the two.

    `call(threads)` takes a step and returns the server's reply. With `copies`, that is copied into
    the worker's own arrays. Without, it is only held until the next one arrives.
    """
    import torch

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # only read
    parameters, held = work.parameters(), []
    arrays = _portable(parameters)
    tensors = [torch.from_numpy(array) for array in arrays]

    def copy(reply: list[Any], threads: int) -> None:
        if isinstance(reply[0], torch.Tensor):
            torch._foreach_copy_(tensors, reply)
        elif threads > 1:
            torch._foreach_copy_(tensors, [torch.from_numpy(array) for array in reply])
        else:
            for array, pulled in zip(arrays, reply, strict=True):
                np.copyto(array, pulled)

    def step(threads: int) -> None:
        if copies:
            copy(call(threads), threads)
        else:
            held[:] = call(threads)

    seconds = []
    for threads in sorted({1, CORES}):
        _use_threads(threads)
        seconds.append(time_steps(functools.partial(step, threads), work))
    if not copies:
        copy(held, 1)
    verify_sgd(parameters, work, len(seconds) * work.all_steps)
    return min(seconds, key=statistics.median)


def ray_actor(sweep: Sweep, copies: bool) -> Seconds:
    """An actor that is sent NumPy arrays, which both sides read in place from the object store."""
    require("ray", "torch", "pytest")
    import pytest

    try:
        with _isolated_ray().sandbox() as box:
            return run(
                _ray_worker, sweep, copies, launcher=box.command(sys.executable), env=box.env
            )
    except pytest.skip.Exception as reason:
        raise Unavailable(str(reason)) from None


def _isolated_ray() -> ModuleType:
    """The tests' sandbox, which keeps Ray from reaching anything beyond this machine."""
    if (tests := str(ROOT / "tests")) not in sys.path:
        sys.path.append(tests)
    return importlib.import_module("support.isolated_ray")


def _ray_worker(sweep: Sweep, copies: bool) -> Seconds:
    import ray

    _isolated_ray().init(num_cpus=1, log_to_driver=False)  # one, so that no spare worker starts
    actor = ray.remote(_TorchServer).remote()

    def measure(work: Work) -> list[float]:
        ray.get(actor.load.remote(work))
        gradients = _portable(work.gradients())
        return _time(work, copies, lambda n: ray.get(actor.step_arrays.remote(gradients, n)))

    return [measure(work) for work in sweep]


def torch_rpc(sweep: Sweep, copies: bool) -> Seconds:
    """TensorPipe, which picks its fastest channel and sends tensors beside the pickle."""
    require("torch")
    return run(_rpc_rank, sweep, copies, launcher=ranks(2))


_rpc_server = _TorchServer()


def _rpc_load(work: Work) -> None:
    _rpc_server.load(work)


def _rpc_step(gradients: list[Any], threads: int) -> list[Any]:
    return _rpc_server.step_tensors(gradients, threads)


def _rpc_rank(sweep: Sweep, copies: bool) -> Seconds:
    import torch
    from torch.distributed import rpc

    def measure(work: Work) -> list[float]:
        rpc.rpc_sync("server", _rpc_load, (work,))
        gradients = [torch.from_numpy(array) for array in _portable(work.gradients())]
        return _time(work, copies, lambda n: rpc.rpc_sync("server", _rpc_step, (gradients, n)))

    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous(), num_worker_threads=2)
    rpc.init_rpc(
        ("worker", "server")[rank()], rank=rank(), world_size=2, rpc_backend_options=options
    )
    seconds = [measure(work) for work in sweep] if rank() == 0 else []
    rpc.shutdown()
    return seconds


def socket_echo(work: Work) -> list[float]:
    """No protocol and no arithmetic: the server receives every byte, then sends them back."""
    with Job(_echo_server, work) as server:
        return run(_echo_worker, work, server.receive())


def _echo_server(work: Work) -> None:
    [array] = work.parameters()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        report(listener.getsockname()[1])
        with listener.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for _ in range(work.all_steps):
                _receive(connection, array)
                connection.sendall(array.data)


def _echo_worker(work: Work, port: int) -> list[float]:
    [sent], [received] = work.gradients(), work.parameters()
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def step() -> None:
            connection.sendall(sent.data)
            _receive(connection, received)

        seconds = time_steps(step, work)
    verify([received], (1, [sent]), tolerance=0)
    return seconds


def _receive(connection: socket.socket, array: Array) -> None:
    view = array.data.cast("B")
    while view:
        if not (count := connection.recv_into(view, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the other side closed the connection")
        view = view[count:]

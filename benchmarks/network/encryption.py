"""Encrypted transfers between two hosts whose link has no limit, beside one bare `ssl` socket."""

import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import gradpool as gp
from gradpool._transport import throwaway

from ..harness.links import PORT, network, start
from ..harness.processes import pause
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import MB, Work, verify


def _times(work: Work, serve: Callable[..., None], client: Callable[..., Any], push: bool) -> Any:
    with network(2, [None, None]) as (far, near), start(far, serve, work, far.ip, push) as server:
        with start(near, client, work, server.receive(), push) as job:
            seconds = job.result()
        server.resume()
        server.result()
    return seconds


def _serve(work: Work, ip: str, push: bool) -> None:
    server = gp.ParameterServer()
    server.initialize(work.parameters())
    with gp.serve(server, f"{ip}:{PORT}"):
        pause(ip)
    verify(list(server.snapshot().values()), (1, work.gradients() if push else work.parameters()))


def _client(work: Work, ip: str, push: bool) -> list[float]:
    """An upload replaces the model, and so includes the server's pass over it."""
    arrays = work.gradients()
    with gp.ParameterServerClient(f"{ip}:{PORT}", 0) as client:
        if push:
            return time_steps(lambda: client.submit_update(arrays), work)
        seconds = time_steps(lambda: client.pull_parameters(out=arrays), work)
    verify(arrays, (1, work.parameters()))
    return seconds


def _serve_bare(work: Work, ip: str, push: bool) -> None:
    [array], context = work.parameters(), throwaway.generate().context

    def answer() -> None:
        with context.wrap_socket(listener.accept()[0], server_side=True) as sock:
            for _ in range(work.all_steps):
                _transfer(sock, array, sends=not push)

    with socket.create_server((ip, PORT)) as listener, ThreadPoolExecutor(1) as thread:
        answering = thread.submit(answer)
        pause(ip)
        answering.result()
    verify([array], (1, work.gradients() if push else work.parameters()))


def _client_bare(work: Work, ip: str, push: bool) -> list[float]:
    [array] = work.gradients()
    with throwaway.client_context().wrap_socket(socket.create_connection((ip, PORT))) as sock:
        seconds = time_steps(lambda: _transfer(sock, array, sends=push), work)
    verify([array], (1, work.gradients() if push else work.parameters()))
    return seconds


def _transfer(sock: socket.socket, array: Any, *, sends: bool) -> None:
    """Moves the array one way, and one byte back once it has all come."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    view, done = array.view(np.uint8).data, 0
    if sends:
        sock.sendall(view)
        sock.recv(1)
        return
    while done < len(view):
        if not (count := sock.recv_into(view[done:])):
            raise EOFError
        done += count
    sock.sendall(b"!")


_WORK = Work.of(100 * MB, steps=7)

ROWS = [
    Row(
        f"links/encrypted-{name}",
        f"Encrypted {name} of 100 MB",
        Contestant(GRADPOOL, _times, _WORK, (_serve, _client, push)),
        (
            Contestant(
                "a bare ssl socket", _times, _WORK, (_serve_bare, _client_bare, push), is_bound=True
            ),
        ),
        target=0.85,
    )
    for name, push in (("download", False), ("upload", True))
]

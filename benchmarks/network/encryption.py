"""Encrypted transfers between two hosts, near and far apart, beside one bare `ssl` socket."""

import socket
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

import gradpool as gp
from gradpool._transport import throwaway

from ..harness.links import PORT, Host, network, run_on, start
from ..harness.processes import pause
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import KB, MB, Work, verify, verify_mean


class _Link(NamedTuple):
    rate: str | None = None
    rtt_ms: float = 0
    loss: float = 0
    congestion: str = "cubic"  # as most machines have
    buffers: int | None = None  # the most that a socket's may hold, if not Linux's default

    def hosts(self) -> AbstractContextManager[list[Host]]:
        delays = {"rtt_ms": [0, self.rtt_ms], "loss": [0, self.loss]}
        return network(2, [None, self.rate], congestion=self.congestion, **delays)


def _times(
    work: Work, link: _Link, serve: Callable[..., None], client: Callable[..., Any], push: bool
) -> Any:
    with link.hosts() as (far, near):
        for host in (far, near) if link.buffers else ():
            host.allow_socket_buffers(link.buffers)
        with start(far, serve, work, far.ip, push) as server:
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


def _connections(work: Work, ip: str, push: bool) -> list[float]:
    """Round trips until a new client has pulled a small model, less the pull's own."""
    clients, arrays = [], work.gradients()

    def connect() -> None:
        clients.append(gp.ParameterServerClient(f"{ip}:{PORT}"))
        clients[-1].pull_parameters(out=arrays)

    seconds = time_steps(connect, work)
    for client in clients:
        client.close()
    verify(arrays, (1, work.parameters()))
    return [each * 1000 / _FAR.rtt_ms - 1 for each in seconds]


def _group_times(work: Work, link: _Link) -> Any:
    with link.hosts() as hosts:
        return run_on(hosts, _rank, work, hosts[0].ip)[0]


def _rank(rank: int, work: Work, ip: str) -> list[float]:
    """Each of two ranks sends as many bytes as the array has, both at once."""
    arrays = work.gradients(rank)
    with gp.Group(rank, 2, f"{ip}:{PORT}") as group:
        seconds = time_steps(lambda: group.all_reduce(arrays), work)
    verify_mean(arrays, [work.gradients(each) for each in range(2)])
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


def _ours(work: Work, link: _Link, push: bool, name: str = GRADPOOL) -> Contestant:
    return Contestant(name, _times, work, (link, _serve, _client, push))


def _bare(work: Work, link: _Link, push: bool, name: str = "a bare ssl socket") -> Contestant:
    return Contestant(name, _times, work, (link, _serve_bare, _client_bare, push), is_bound=True)


_WORK, _SYNC = Work.of(100 * MB, steps=7), Work.of(12 * MB, steps=7)
_LOSSY, _FAR = _Link("200mbit", 100, 0.001), _Link(rtt_ms=200)
_BBR = "a bare ssl socket with BBR"
_WAYS = ("download", False), ("upload", True)
_CONGESTIONS = ("", "allowed", "cubic", 0.8), ("-cubic", "denied", "lock cubic", 0.5)

ROWS = [
    *(
        Row(
            f"links/encrypted-{way}",
            f"Encrypted {way} of 100 MB",
            _ours(_WORK, _Link(), push),
            (_bare(_WORK, _Link(), push),),
            target=0.85,
        )
        for way, push in _WAYS
    ),
    *(
        Row(
            f"links/lossy-{way}{suffix}",
            f"{way.title()} of 12 MB at 200 Mbit/s, 100 ms and 0.1% loss, BBR {bbr}",
            _ours(_SYNC, _LOSSY._replace(congestion=congestion), push),
            (_bare(_SYNC, _LOSSY._replace(congestion="bbr"), push, _BBR),),
            target=target,
        )
        for way, push in _WAYS
        for suffix, bbr, congestion, target in _CONGESTIONS
    ),
    *(
        Row(
            f"links/lossy-all-reduce{suffix}",
            f"All-reduce of 12 MB at 200 Mbit/s, 100 ms and 0.1% loss, BBR {bbr}",
            Contestant(GRADPOOL, _group_times, _SYNC, (_LOSSY._replace(congestion=congestion),)),
            (_bare(_SYNC, _LOSSY._replace(congestion="bbr"), True, _BBR),),
            target=target,
        )
        for suffix, bbr, congestion, target in _CONGESTIONS
    ),
    Row(
        "links/far-upload",
        "Upload of 100 MB at 200 ms, with no rate limit",
        _ours(_WORK, _FAR, True),
        (_ours(_WORK, _FAR._replace(buffers=32 << 20), True, f"{GRADPOOL}, 32 MiB buffers"),),
        target=0.7,
    ),
    Row(
        "links/connect",
        "Round trips to connect with TLS and learn the model",
        Contestant(GRADPOOL, _times, Work.of(KB, steps=2), (_FAR, _serve, _connections, False)),
        target=4,
        kind="limit",
        unit="",
        figure=lambda counts: round(statistics.median(counts)),
    ),
]

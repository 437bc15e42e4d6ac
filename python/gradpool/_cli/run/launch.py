"""Starts a command once for each rank, and stops all the processes if one fails."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

import click

from ... import _native
from ..._base import cgroups
from ..._training.elastic.membership import REPLACEMENT
from ..stopping import stop_signals
from .lines import WholeLines
from .replacements import Replacements

GRACE_SECONDS = 3.0  # between asking the ranks to stop and killing them
_REPORT_SECONDS = 0.5  # after a failure, for the other ranks to raise their own errors
# A shell script that leads the ranks' process group. It waits on a pipe from this process, and
# kills the group when that closes, so no rank outlives this process even if it gets SIGKILL.
_GUARD = "trap '' INT TERM HUP; echo; read _; kill -s KILL 0"


def launch(
    ranks: int,
    command: Sequence[str],
    *,
    name: str = "run",
    variables: dict[str, str] | None = None,
    lines: WholeLines | None = None,
    replacements: Replacements | None = None,
) -> int:
    """Runs `command` once for each rank and returns the job's exit status. Main thread only.

    `name` is the subcommand's, for messages. `variables` override the ranks' environment.
    Their stdout is this process's own, or goes through `lines`. `replacements` decides which
    ranks that fail are started again.
    """
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_caught_signals())
        environment = _environment(ranks, *(stack.enter_context(_port()) for _ in range(2)))
        environment |= (variables or {}) | (replacements.variables if replacements else {})
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(lambda: [process.wait() for process in processes])
        group = stack.enter_context(guarded_group())

        def start(rank: int, **more: str) -> subprocess.Popen[bytes]:
            # Reading a terminal from outside its foreground group would freeze the whole job.
            stdin = None if rank == 0 and not os.isatty(0) else subprocess.DEVNULL
            own = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank), **more}
            with lines.pipe() if lines else contextlib.nullcontext() as stdout:
                return subprocess.Popen(
                    command, env=own, stdin=stdin, stdout=stdout, process_group=group
                )

        processes.extend(map(start, range(ranks)))
        replaced: set[int] = set()
        while True:
            received = _next(signals)
            if received != signal.SIGCHLD:
                status = 128 + received
                break
            codes = [process.poll() for process in processes]
            for rank, code in enumerate(codes):
                if not code or replacements is None:
                    continue
                verdict = replacements.judge(processes[rank].pid, replacement=rank in replaced)
                if verdict == "replace":
                    click.echo(
                        f"gradpool {name}: rank {rank} {_fate(code)}; replacing it", err=True
                    )
                    processes[rank], codes[rank] = start(rank, **{REPLACEMENT: "1"}), None
                    replaced.add(rank)
                elif verdict == "ignore":
                    codes[rank] = 0
            if replacements is not None:
                replacements.expect(codes.count(None))
            # A rank that was killed is likelier the cause than one that then raised an error.
            if failures := sorted(
                (code > 0, rank, code) for rank, code in enumerate(codes) if code
            ):
                _, rank, code = failures[0]
                click.echo(
                    f"gradpool {name}: rank {rank} {_fate(code)}; stopping the rest", err=True
                )
                status, received = code if code > 0 else 128 - code, signal.SIGTERM
                _await_all(processes, signals, _REPORT_SECONDS)
                break
            if None not in codes:
                if replacements is None or not replacements.lost_rank_zero():
                    return 0
                click.echo(
                    f"gradpool {name}: the job's rank 0 died after the last step, so what it had "
                    "left to do, such as saving, may be undone; run the job again from its last "
                    "checkpoint",
                    err=True,
                )
                return 1
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, received)
        _await_all(processes, signals, GRACE_SECONDS)
        return status


def _environment(ranks: int, port: int, torch_port: int) -> dict[str, str]:
    """What all ranks get: torchrun's variables, the group's address and a share of the CPU."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = max(min([cores, *cgroups.cpu_quotas()]) // ranks, 1)
    return {
        "OMP_NUM_THREADS": str(threads),
        # No more than this process would use, which respects an $OMP_NUM_THREADS of the user's.
        "GRADPOOL_NUM_THREADS": str(min(threads, _native.num_threads())),
        **os.environ,
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(torch_port),
        "GRADPOOL_ADDRESS": f"127.0.0.1:{port}",
    }


@contextlib.contextmanager
def _port() -> Iterator[int]:
    """A free port.

    On Linux it stays bound here without listening. The kernel then gives it to nobody else, but
    rank 0 can still listen on it.
    """
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", 0))
        port = sock.getsockname()[1]
        if sys.platform != "linux":
            sock.close()
        yield port


@contextlib.contextmanager
def guarded_group() -> Iterator[int]:
    """The id of a new process group, which is killed when the block ends or this process dies."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD], stdin=pipe, stdout=pipe, process_group=0
    ) as sh:
        assert sh.stdout is not None
        sh.stdout.readline()  # its traps are set
        try:
            yield sh.pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(sh.pid, signal.SIGKILL)


@contextlib.contextmanager
def _caught_signals() -> Iterator[queue.SimpleQueue[int]]:
    """Queues each child's exit and each request to stop."""
    received: queue.SimpleQueue[int] = queue.SimpleQueue()
    previous = {
        number: signal.signal(number, lambda number, _: received.put(number))
        for number in (*stop_signals(), signal.SIGCHLD)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _next(signals: queue.SimpleQueue[int]) -> int:
    """The next signal, or SIGCHLD after a short while so that the caller looks at the ranks.

    It cannot wait for ever: a signal that lands on a library's thread would not wake this one.
    """
    try:
        return signals.get(timeout=0.1)
    except queue.Empty:
        return signal.SIGCHLD


def _await_all(
    processes: Sequence[subprocess.Popen[bytes]], signals: queue.SimpleQueue[int], seconds: float
) -> None:
    """Returns when all have exited, after `seconds`, or at a further request to stop."""
    end = time.monotonic() + seconds
    while None in [process.poll() for process in processes] and time.monotonic() < end:
        if _next(signals) != signal.SIGCHLD:
            return


def _fate(code: int) -> str:
    """How a process ended, in words, from its `returncode`."""
    if code > 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"

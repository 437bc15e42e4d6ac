"""Runs a function as the ranks of a job, on real processes or on threads.

    def work(rank):
        with gp.Group() as group: ...
        return something

    results = run_ranks(3, work)

The processes have a launcher's variables, so `gp.Group()` needs no arguments. They are forked from
a server that has imported gradpool, and torch if the tests have, so they start in milliseconds.
The function may be a closure. Pass events and barriers, made by `CONTEXT`, as further arguments.
"""

import concurrent.futures
import contextlib
import multiprocessing.connection
import os
import signal
import socket
import sys
import traceback

import cloudpickle

import gradpool as gp
from support import namespaces

CONTEXT = multiprocessing.get_context("forkserver")
PATIENCE = 90  # seconds, so that a hang is reported before the test's own timeout
_PRELOADED = (
    "cloudpickle",
    "gradpool",
    "numpy.random",
    "psutil",
    "pytest",
    "torch",
    "torch._dynamo",
    "transformers.trainer",
)


@contextlib.contextmanager
def reserved_address():
    """A loopback address that a listener can take, but that the kernel gives to nobody else."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{sock.getsockname()[1]}"


class Died(Exception):
    """A rank ended without returning or raising."""


class Ranks:
    """Calls `function(rank, *args)` in each of `count` processes. Leaving `with` kills them.

    `env` adds variables. `hosts` gives each rank a `namespaces.Host` to run in.
    """

    def __init__(self, count, function, *args, env=None, hosts=None):
        CONTEXT.set_forkserver_preload([name for name in _PRELOADED if name in sys.modules])
        self._stack = contextlib.ExitStack()
        self.address = self._stack.enter_context(reserved_address())
        shared = {
            **os.environ,
            "WORLD_SIZE": str(count),
            "GRADPOOL_ADDRESS": f"{hosts[0].ip}:5000" if hosts else self.address,
            "OMP_NUM_THREADS": "1",
            **(env or {}),
        }
        code = by_value(function)
        self.processes, self._pipes = [], []
        for rank in range(count):
            ours, theirs = CONTEXT.Pipe(duplex=False)
            own = {**shared, "RANK": str(rank)}
            host = hosts[rank].name if hosts else None
            process = CONTEXT.Process(target=_main, args=(theirs, own, host, code, rank, args))
            process.start()
            theirs.close()
            self._stack.enter_context(ours)
            self._stack.callback(process.join)
            self._stack.callback(process.kill)
            self.processes.append(process)
            self._pipes.append(ours)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def signal(self, rank, number=signal.SIGKILL):
        os.kill(self.processes[rank].pid, number)

    def outcome(self, rank):
        """What a rank returned, or the exception it raised, or `Died`. Once for each rank."""
        pipe, process = self._pipes[rank], self.processes[rank]
        multiprocessing.connection.wait([pipe, process.sentinel], PATIENCE)
        with contextlib.suppress(EOFError):
            if pipe.poll():
                return cloudpickle.loads(pipe.recv_bytes())
            assert not process.is_alive(), f"rank {rank} hangs"
        return Died(f"rank {rank}")

    def outcomes(self):
        return [self.outcome(rank) for rank in range(len(self.processes))]


def run_ranks(count, function, *args, env=None, hosts=None):
    """Every rank's result. If any rank raises or dies, so does this."""
    with Ranks(count, function, *args, env=env, hosts=hosts) as ranks:
        return _results(ranks.outcomes())


def thread_outcomes(count, function):
    """Calls `function(rank, address)` on `count` threads; what each returned or raised."""
    pool = concurrent.futures.ThreadPoolExecutor(count)
    with reserved_address() as address:
        futures = [pool.submit(function, rank, address) for rank in range(count)]
        pool.shutdown(wait=False)
        return [future.exception(PATIENCE) or future.result() for future in futures]


def run_threads(count, function, *, hosts=None, **options):
    """Calls `function(group)` on a thread for each rank. `hosts` gives each its label."""

    def main(rank, address):
        with gp.Group(rank, count, address, host=hosts and hosts[rank], **options) as group:
            return function(group)

    return _results(thread_outcomes(count, main))


def _results(outcomes):
    failures = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if failures:  # the first cause, rather than another rank's report of it
        raise min(failures, key=lambda error: isinstance(error, gp.WorkerLostError))
    return outcomes


def by_value(function):
    """Pickles a function with its code, since test modules cannot be imported by name."""
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2].startswith("test_") or name == function.__module__:
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(function)


def _main(pipe, env, host, code, rank, args):
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    try:
        if host is not None:
            namespaces.enter(host)
        outcome = cloudpickle.dumps(cloudpickle.loads(code)(rank, *args))
    except BaseException as error:
        # pytest's own failures do not survive pickling.
        sent = (
            error
            if isinstance(error, Exception | KeyboardInterrupt)
            else AssertionError(error.args)
        )
        sent.add_note(f"on rank {rank}:\n{traceback.format_exc()}")
        outcome = cloudpickle.dumps(sent)
    pipe.send_bytes(outcome)

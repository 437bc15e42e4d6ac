"""Runs a function in fresh processes, and leaves none of them behind.

A job reports to the harness in lines of JSON: one at each `report` or `pause`, then its result.
Of a job with several ranks, only rank 0 is heard.
"""

import base64
import contextlib
import importlib.util
import json
import os
import pickle
import select
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from gradpool._native import num_threads

ROOT = Path(__file__).parents[2]
CORES = len(os.sched_getaffinity(0))
_PATIENCE = 300  # seconds for one report
_ENVIRONMENT = {
    # One torch and BLAS thread a process, as torchrun sets: more would fight the other processes.
    "OMP_NUM_THREADS": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
}
_reports = sys.stdout


class Unavailable(Exception):
    """This machine cannot run a contestant."""


class JobFailed(Exception):
    """A job raised, died or hung."""


def require(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise Unavailable(f"{package} is not installed")


def ranks(count: int) -> list[str]:
    """A launcher that sets the variables of both gradpool and torch."""
    return [*_python(processes=count), "-m", "gradpool", "run", "-n", str(count)]


def _python(processes: int) -> list[str]:
    """Python, with gradpool's default share of the cores: $OMP_NUM_THREADS is meant for torch."""
    threads = min(max(CORES // processes, 1), num_threads())
    return ["env", f"GRADPOOL_NUM_THREADS={threads}", sys.executable]


def mpi_ranks(count: int) -> list[str]:
    """A launcher for Open MPI over shared memory. Its ranks spin, unless they outnumber cores."""
    require("mpi4py")
    if shutil.which("mpirun") is None:
        raise Unavailable("mpirun is not installed")
    if b"Open MPI" not in subprocess.run(["mpirun", "--version"], capture_output=True).stdout:
        raise Unavailable("mpirun is not Open MPI's")
    options = "--allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader"
    options += f" --mca oob_tcp_if_include lo --mca mpi_yield_when_idle {int(count > CORES)}"
    return ["mpirun", "-n", str(count), *options.split(), sys.executable]


class Job:
    """Calls `function(*args)` in new processes. Leaving `with` ends them and all they started.

    `launcher` is a command that takes `-m MODULE` as Python does. Without one, the job is one
    plain process.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *args: Any,
        launcher: Sequence[str] = (),
        env: Mapping[str, str] = os.environ,
    ) -> None:
        self._name = function.__name__
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._scratch = tempfile.TemporaryDirectory(prefix="bench")
        call = base64.b64encode(pickle.dumps((function, args))).decode()
        self._process = subprocess.Popen(
            [*(launcher or _python(processes=1)), "-m", f"{__package__}.child", call],
            cwd=ROOT,
            env={**env, **_ENVIRONMENT, "TMPDIR": self._scratch.name},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        while members := self.processes():
            for process in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.01)
        with self._process, self._log, self._scratch:
            pass

    def processes(self) -> list[psutil.Process]:
        """The live ones. They are found by their session, which orphans keep."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == self._process.pid:
                    process = psutil.Process(pid)
                    if process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
        return found

    def receive(self, meanwhile: Callable[[], object] | None = None) -> Any:
        """The next report. While it waits, it calls `meanwhile` every 10 ms, or else sleeps."""
        deadline = time.monotonic() + _PATIENCE
        while not select.select([self._output], [], [], 0.01 if meanwhile else _PATIENCE)[0]:
            if time.monotonic() >= deadline:
                raise self._failure(f"did not report in {_PATIENCE} s")
            if meanwhile:
                meanwhile()
        if line := self._output.readline():
            return json.loads(line)
        raise self._failure("failed")

    def resume(self) -> None:
        """Lets the job go on from its `pause`."""
        os.write(self._input.fileno(), b"\n")

    def result(self) -> Any:
        """The last report, once every rank has ended well."""
        value = self.receive()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_PATIENCE)
        if self._process.returncode != 0:
            raise self._failure("failed")
        return value

    def _failure(self, what: str) -> JobFailed:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)  # for its last words
        self._log.seek(0)
        output = self._log.read().decode(errors="replace")[-4000:]
        return JobFailed(f"{self._name} {what}:\n{output}")


def run(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """What a job that never pauses returns."""
    with Job(function, *args, **options) as job:
        return job.result()


# Inside a job


def rank() -> int:
    return int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("RANK", 0))


def rendezvous() -> str:
    """Where torch's ranks meet: a file, since its TCP store listens on every interface."""
    return Path(tempfile.gettempdir(), "rendezvous").as_uri()


def pause(value: object = None) -> None:
    """Reports `value`, and sleeps until the harness resumes the job. Other ranks go on."""
    report(value)
    if rank() == 0 and not sys.stdin.readline():
        sys.exit("the harness is gone")


def main() -> None:
    global _reports
    _reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that what a library prints goes to the log
    function, args = pickle.loads(base64.b64decode(sys.argv[1]))
    try:
        report(function(*args))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # at once: MPI's and torch's exit handlers would wait for the other ranks


def report(value: object) -> None:
    """Hands `value` to the harness's `receive`."""
    if rank() == 0:
        print(json.dumps(value), file=_reports, flush=True)

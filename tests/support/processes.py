"""The `gradpool` command as real processes.

with ServerProcess("--workers", 2, "--optimizer", "sgd", "--checkpoint", path) as server:
    gp.ParameterServerClient(server.address, 0)
    server.kill()
    server.restart()            # at the same address
    assert server.stop() == 0   # SIGTERM
    server.log
"""

import os
import select
import signal
import subprocess
import sys
import tempfile
import textwrap

GRADPOOL = [sys.executable, "-m", "gradpool"]
PATIENCE = 60  # seconds


def gradpool(*args, env=None):
    """Runs the command to its end."""
    return subprocess.run(
        [*GRADPOOL, *map(str, args)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


class Process:
    """A running `gradpool` command. Leaving `with` kills it.

    `env` adds variables, `host` is a `namespaces.Host`, and other options go to `Popen`.
    """

    program = GRADPOOL

    def __init__(self, *args, env=None, host=None, **options):
        self._args = [*self.program, *map(str, args)]
        if host is not None:
            self._args = host.command(*self._args)
        self._options = {"env": os.environ | (env or {}), **options}
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._launch()

    def _launch(self, *args):
        self.process = subprocess.Popen(
            [*self._args, *map(str, args)],
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            **self._options,
        )

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        """Its stderr so far."""
        fd = self._log.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode()

    def read_line(self):
        """The next line of its stdout, or "" at the end."""
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], f"silent: {self.log}"
        return self.process.stdout.readline().decode()

    def stop(self, number=signal.SIGTERM):
        """Sends a signal and returns the exit status."""
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)

    def kill(self):
        self.stop(signal.SIGKILL)
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self._log.close()


class Script(Process):
    """Python source, run with `sys`, `os`, `time`, `np` and `gp` imported."""

    program = (sys.executable, "-u", "-c")

    def __init__(self, source, *args, **options):
        prelude = "import os, sys, time; import numpy as np; import gradpool as gp\n"
        super().__init__(prelude + textwrap.dedent(source), *args, **options)

    def expect(self, line):
        assert self.read_line().strip() == line, self.log

    def succeeds(self):
        """Waits for it to end well, and with nothing on stderr."""
        assert (self.process.wait(PATIENCE), self.log) == (0, "")


class ServerProcess(Process):
    """`gradpool serve` with these flags, listening at `address` once constructed."""

    def __init__(self, *flags, **options):
        super().__init__("serve", *flags, **options)
        self._await_address()

    def restart(self, *flags):
        """Kills it if it runs, and starts it at the same address, with any further flags."""
        self.kill()
        self._launch("--bind", self.address, *flags)
        self._await_address()

    def _await_address(self):
        try:
            line = self.read_line()
            assert line.startswith("listening on "), f"no server: {line}{self.log}"
        except BaseException:
            self.kill()
            raise
        self.address = line.split()[-1]

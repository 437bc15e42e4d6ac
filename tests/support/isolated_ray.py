"""The only way that tests and benchmarks start Ray.

Ray contacts cloud metadata addresses at start, even with usage statistics off, unless it finds
~/ray_bootstrap_config.yaml. So it gets a home that has one, and a network that leads nowhere:

    with sandbox() as box:
        subprocess.run(box.command(sys.executable, "driver.py"), env=box.env)

The driver then calls `init()`. Without the privilege to make a namespace, `sandbox` skips the test.
"""

import contextlib
import dataclasses
import os
import pathlib
import signal
import subprocess
import tempfile

from support import namespaces

_CONFIG = "ray_bootstrap_config.yaml"
_VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclasses.dataclass(frozen=True)
class Sandbox(namespaces.Host):
    env: dict[str, str]


@contextlib.contextmanager
def sandbox():
    """A loopback-only host and its environment. Leaving kills what still runs there."""
    with (
        # Ray puts Unix sockets here, whose paths must be short.
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home,
        namespaces.loopback_only() as name,
    ):
        pathlib.Path(home, _CONFIG).write_text("max_workers: 0\n")
        tests = str(pathlib.Path(__file__).parents[1])
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), tests]))
        env = os.environ | _VARIABLES | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": path}
        env.pop("RAY_ADDRESS", None)
        try:
            yield Sandbox(name, "127.0.0.1", env)
        finally:
            # Ray's daemons outlive a driver that was killed. All in here descend from the caller.
            listing = subprocess.run(["ip", "netns", "pids", name], capture_output=True, timeout=30)
            for pid in {*map(int, listing.stdout.split())} - {os.getpid()}:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def check():
    """Raises unless this process is in a sandbox."""
    routes = pathlib.Path("/proc/thread-self/net/route").read_text()
    if not (
        (pathlib.Path.home() / _CONFIG).exists()
        and _VARIABLES.items() <= os.environ.items()
        and len(routes.splitlines()) <= 1  # the heading alone
    ):
        raise RuntimeError("start Ray only in a process of isolated_ray.sandbox()")


def init(**options):
    """`ray.init`, for a process in a sandbox."""
    check()
    import ray

    return ray.init(include_dashboard=False, **options)

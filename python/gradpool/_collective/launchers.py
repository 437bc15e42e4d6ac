"""Where a rank stands in its job: what was given, completed from the launcher's variables."""

import contextlib
import os
import re
import socket
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .._base import checks, limits
from .._base.wording import quoted
from .._transport import Address

# Below the ephemeral ports and torch's defaults (29400, 29500), and above Ray's.
_PORTS = range(20000, 29400)


class Placement(NamedTuple):
    rank: int
    world_size: int
    address: Address | None  # None for a group of one
    job: str = ""  # for a derived address, which another job could derive too


class _Launcher(NamedTuple):
    """A launcher's variables. Of several names for one thing, the first that is set counts."""

    rank: str
    size: tuple[str, ...]
    local_size: tuple[str, ...]
    job: tuple[str, ...]  # together, the same on every rank and different between jobs
    others: tuple[str, ...] = ()  # that also show the launcher is there


_TORCHRUN = _Launcher(  # and `gradpool run`
    "RANK", ("WORLD_SIZE",), ("LOCAL_WORLD_SIZE",), ("MASTER_PORT",), ("LOCAL_RANK",)
)
_OPEN_MPI = _Launcher(
    "OMPI_COMM_WORLD_RANK",
    ("OMPI_COMM_WORLD_SIZE",),
    ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
)
_HYDRA = _Launcher("PMI_RANK", ("PMI_SIZE",), ("MPI_LOCALNRANKS",), ())  # MPICH and Intel MPI
_SLURM = _Launcher(
    "SLURM_PROCID",
    ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"),
    (),
    ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_STEP_ID"),
)
# Innermost first: torchrun and mpirun are often started by Slurm, whose variables they pass on.
_LAUNCHERS = (_TORCHRUN, _OPEN_MPI, _HYDRA, _SLURM)
_SLURM_NODES = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")


def locate(rank: int | None, world_size: int | None, address: str | None) -> Placement:
    env = {name: value.strip() for name, value in os.environ.items() if value.strip()}
    launcher = _detect(env)
    if rank is None and world_size == 1:
        rank = 0
    if launcher is not None:
        if rank is None:
            rank = _number(launcher, env, (launcher.rank,))
        if world_size is None:
            world_size = _number(launcher, env, launcher.size)
    elif rank is None and world_size is None:
        rank, world_size = 0, 1
    elif rank is None or world_size is None:
        missing = "rank" if rank is None else "world_size"
        raise ValueError(f"{missing} is not given, and no launcher has set it; pass {missing}=")
    world_size = checks.integer("world_size", world_size, at_least=1, at_most=limits.RANKS)
    rank = checks.integer(f"rank, in a group of {world_size},", rank, at_most=world_size - 1)

    given = None if address is None else Address.parse(address)
    if world_size == 1:
        return Placement(0, 1, None)
    if given is None and "GRADPOOL_ADDRESS" in env:
        try:
            given = Address.parse(env["GRADPOOL_ADDRESS"])
        except ValueError as error:
            raise ValueError(f"$GRADPOOL_ADDRESS holds a {error}") from None
    if given is None:
        return Placement(rank, world_size, *_derive(launcher or _TORCHRUN, env))
    if given.port == 0:
        raise ValueError(f"a group's address needs a port that every rank knows, not {given}")
    return Placement(rank, world_size, given)


def detect_host() -> str:
    """A label that processes have in common if they can share memory, and otherwise do not."""
    label = socket.gethostname()
    with contextlib.suppress(OSError):
        label += "/" + Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        label += f"/{os.stat('/proc/thread-self/ns/net').st_ino}"
    return label


def _first(env: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in env), None)


def _detect(env: Mapping[str, str]) -> _Launcher | None:
    found = [launcher for launcher in _LAUNCHERS if _evidence(launcher, env)]
    if len(found) > 1 and found[0] is _TORCHRUN and "RANK" not in env:
        # Job scripts often export WORLD_SIZE for torch, and leave the rank to Slurm or mpirun.
        size = _first(env, found[1].size)
        if size and env[size] == env.get("WORLD_SIZE"):
            return found[1]
    return found[0] if found else None


def _evidence(launcher: _Launcher, env: Mapping[str, str]) -> str | None:
    if launcher is _HYDRA and "SLURM_PROCID" in env and "MPI_LOCALNRANKS" not in env:
        return None  # srun --mpi=pmi2 sets Hydra's variables too
    return _first(env, (launcher.rank, *launcher.size, *launcher.others))


def _number(launcher: _Launcher, env: Mapping[str, str], names: tuple[str, ...]) -> int:
    name = _first(env, names)
    if name is None:
        raise ValueError(
            f"${_evidence(launcher, env)} is set but {' or '.join('$' + n for n in names)} is not; "
            "set it, or pass rank= and world_size="
        )
    if not re.fullmatch(r"[0-9]{1,9}", env[name]):
        raise ValueError(f"${name} must be a whole number, not {quoted(env[name])}")
    return int(env[name])


def _derive(launcher: _Launcher, env: Mapping[str, str]) -> tuple[Address, str]:
    """Rank 0's address, with a port that follows from the job's identity, and that identity."""
    host = _first_host(launcher, env)
    job = " ".join(f"{name}={env[name]}" for name in (*launcher.job, "MASTER_PORT") if name in env)
    if host is None or not job:
        wanted = [] if host else ["$MASTER_ADDR"]
        wanted += [] if job else ["$MASTER_PORT"]
        raise ValueError(
            "the group has no address: set $GRADPOOL_ADDRESS to a host:port on rank 0's machine, "
            f"pass address=, or set {' and '.join(wanted)}"
        )
    index = zlib.crc32(job.encode(errors="replace"))
    if str(_PORTS[index % len(_PORTS)]) == env.get("MASTER_PORT"):
        index += 1
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return Address.parse(f"{host}:{_PORTS[index % len(_PORTS)]}"), job


def _first_host(launcher: _Launcher, env: Mapping[str, str]) -> str | None:
    """Loopback if the whole job is on this machine, where it then needs no token."""
    size, local_size = _first(env, launcher.size), _first(env, launcher.local_size)
    if size and local_size and env[size] == env[local_size]:
        return "127.0.0.1"
    nodes = _first(env, _SLURM_NODES) if launcher is not _TORCHRUN else None
    count = _first(env, ("SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES"))
    if launcher is _SLURM and count and env[count] == "1":
        return "127.0.0.1"
    if "MASTER_ADDR" in env or nodes is None:
        return env.get("MASTER_ADDR")
    # "gpu[03-05,09],cpu1" begins with gpu03.
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env[nodes]).split(",")[0]
    return "127.0.0.1" if launcher is _SLURM and not count and first == env[nodes] else first

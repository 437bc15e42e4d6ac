"""Finds a process's rank, its world size and rank 0's address.

What the user did not pass comes from the variables of the launcher: torchrun, mpirun or srun.
"""

import contextlib
import itertools
import os
import re
import socket
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..._base import checks, limits
from ..._base.wording import printable, quoted
from ..._transport import Address

# The ports that can be derived: below the ephemeral ones and torch's (29400, 29500), above Ray's.
_PORTS = range(20000, 29400)
_MOST_NODES = 1 << 14  # of a Slurm allocation, that are searched for rank 0
# Slurm's own steps, such as a batch script's and salloc's shell, have the ids from this one up.
_FIRST_RESERVED_STEP = 0xFFFFFFF0


class Placement(NamedTuple):
    """A process's place in its group."""

    rank: int
    world_size: int
    address: Address | None  # where rank 0 most likely listens; None for a group of one
    # What identifies the job, if the address was derived: another job could derive the same one.
    job: str = ""
    alternatives: tuple[Address, ...] = ()  # the job's other nodes, where rank 0 may be instead
    # Rank 0 calls it once it listens, with the port that it got. So `address` may have port 0.
    announce: Callable[[int], None] | None = None

    @property
    def addresses(self) -> list[Address]:
        """Everywhere that rank 0 may be, the likeliest first."""
        return [self.address, *self.alternatives] if self.address else []


class _Launcher(NamedTuple):
    """The names of a launcher's variables. Of several names for one thing, the first set counts."""

    rank: str
    size: tuple[str, ...]
    local_size: tuple[str, ...]  # the ranks on this machine
    job: tuple[str, ...]  # together, the same on every rank and different between jobs
    others: tuple[str, ...] = ()  # that also show the launcher is there
    nodes: tuple[str, ...] = ()  # Slurm's list of the machines that the ranks may be on


# mpirun starts its daemons with an srun of its own, whose step leaves out mpirun's machine. So only
# srun's own ranks may read the step's list.
_JOB_NODES = ("SLURM_JOB_NODELIST", "SLURM_NODELIST")

_TORCHRUN = _Launcher(  # and `gradpool run`
    "RANK", ("WORLD_SIZE",), ("LOCAL_WORLD_SIZE",), ("MASTER_PORT",), ("LOCAL_RANK",)
)
_OPEN_MPI = _Launcher(
    "OMPI_COMM_WORLD_RANK",
    ("OMPI_COMM_WORLD_SIZE",),
    ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    nodes=_JOB_NODES,
)
_HYDRA = _Launcher(  # the mpirun of MPICH and Intel MPI
    "PMI_RANK", ("PMI_SIZE",), ("MPI_LOCALNRANKS",), (), nodes=_JOB_NODES
)
_SLURM = _Launcher(
    "SLURM_PROCID",
    ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"),
    (),
    ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_STEP_ID"),
    nodes=("SLURM_STEP_NODELIST", *_JOB_NODES),
)
# Innermost first: torchrun and mpirun are often started by Slurm, whose variables they pass on.
_LAUNCHERS = (_TORCHRUN, _OPEN_MPI, _HYDRA, _SLURM)


def locate(rank: int | None, world_size: int | None, address: str | None) -> Placement:
    """Completes `Group`'s first three arguments from the environment, and checks them."""
    env = {name: value.strip() for name, value in os.environ.items() if value.strip()}
    launcher = _detect(env)
    given = None if address is None else Address.parse(address)
    if rank is None and world_size == 1:
        rank = 0
    if launcher is not None:
        if rank is None:
            rank = _number(launcher, env, (launcher.rank,))
        if world_size is None:
            world_size = _number(launcher, env, launcher.size)
    elif rank is None and world_size is None:
        rank, world_size = 0, 1
        if env.get("SLURM_NTASKS", "1") != "1":
            warnings.warn(
                f"the Slurm job has {quoted(env['SLURM_NTASKS'])} tasks, but this process is a "
                "group of one, since srun did not start it; use srun, or pass world_size=1",
                stacklevel=3,
            )
        elif given is not None:
            warnings.warn(
                "address= has no effect: no launcher has set a rank, so this process is a group "
                "of one; pass rank= and world_size=, or start it with a launcher",
                stacklevel=3,
            )
    elif rank is None or world_size is None:
        missing = "rank" if rank is None else "world_size"
        raise ValueError(f"{missing} is not given, and no launcher has set it; pass {missing}=")
    world_size = checks.integer("world_size", world_size, at_least=1, at_most=limits.RANKS)
    rank = checks.integer(f"rank, in a group of {world_size},", rank, at_most=world_size - 1)

    if world_size == 1:
        return Placement(0, 1, None)
    if given is None and "GRADPOOL_ADDRESS" in env:
        try:
            given = Address.parse(env["GRADPOOL_ADDRESS"])
        except ValueError as error:
            raise ValueError(f"$GRADPOOL_ADDRESS holds a {error}") from None
    if given is None:
        (first, *others), job = _derive(launcher or _TORCHRUN, env, rank)
        return Placement(rank, world_size, first, job, tuple(others))
    if given.port == 0:
        raise ValueError(f"a group's address needs a port that every rank knows, not {given}")
    return Placement(rank, world_size, given)


def detect_host() -> str:
    """A label that processes have in common if they can share memory, and otherwise do not."""
    label = socket.gethostname()
    with contextlib.suppress(OSError):
        label += "/" + Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        label += f"/{os.stat('/proc/thread-self/ns/net').st_ino}"
    return printable(label)


def _first(env: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    """The first of these variables that is set."""
    return next((name for name in names if name in env), None)


def _detect(env: Mapping[str, str]) -> _Launcher | None:
    """The launcher that started this process, if any did."""
    found = [launcher for launcher in _LAUNCHERS if _evidence(launcher, env)]
    if len(found) > 1 and found[0] is _TORCHRUN and "RANK" not in env:
        # Job scripts often export WORLD_SIZE for torch, and leave the rank to Slurm or mpirun.
        size = _first(env, found[1].size)
        if size and env[size] == env.get("WORLD_SIZE"):
            return found[1]
    return found[0] if found else None


def _evidence(launcher: _Launcher, env: Mapping[str, str]) -> str | None:
    """The name of a variable that shows this launcher is there."""
    if launcher is _HYDRA and "SLURM_PROCID" in env and "MPI_LOCALNRANKS" not in env:
        return None  # srun --mpi=pmi2 sets Hydra's variables too
    if launcher is _SLURM and _is_slurm_job_without_srun(env):
        return None
    return _first(env, (launcher.rank, *launcher.size, *launcher.others))


def _is_slurm_job_without_srun(env: Mapping[str, str]) -> bool:
    """sbatch and salloc set most of srun's variables for the one process that they start."""
    if not _first(env, ("SLURM_JOB_ID", "SLURM_JOBID")) or env.get("SLURM_PROCID", "0") != "0":
        return False
    if name := _first(env, ("SLURM_STEP_ID", "SLURM_STEPID")):
        return not env[name].isdecimal() or int(env[name]) >= _FIRST_RESERVED_STEP
    return not _first(env, ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"))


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


def _derive(launcher: _Launcher, env: Mapping[str, str], rank: int) -> tuple[list[Address], str]:
    """Where rank 0 may be, with a port that follows from the job's identity, and that identity."""
    hosts = _hosts(launcher, env, rank)
    job = " ".join(f"{name}={env[name]}" for name in (*launcher.job, "MASTER_PORT") if name in env)
    if not hosts or not job:
        wanted = [] if hosts else ["$MASTER_ADDR"]
        wanted += [] if job else ["$MASTER_PORT"]
        raise ValueError(
            "the group has no address: set $GRADPOOL_ADDRESS to a host:port on rank 0's machine, "
            f"pass address=, or set {' and '.join(wanted)}"
        )
    index = zlib.crc32(job.encode(errors="replace"))
    if str(_PORTS[index % len(_PORTS)]) == env.get("MASTER_PORT"):
        index += 1
    port = _PORTS[index % len(_PORTS)]
    return [Address.parse(str(Address(host.strip("[]"), port))) for host in hosts], job


def _hosts(launcher: _Launcher, env: Mapping[str, str], rank: int) -> list[str]:
    """The machines that rank 0 may be on, the likeliest first.

    A job that fits this machine gets loopback, and so needs no token. Otherwise any Slurm node may
    hold rank 0: the list is sorted, while a host file or a rank file places ranks freely.
    """
    size, local_size = _first(env, launcher.size), _first(env, launcher.local_size)
    if size and local_size and env[size] == env[local_size]:
        return ["127.0.0.1"]
    master = [env["MASTER_ADDR"]] if "MASTER_ADDR" in env else []
    listed = _first(env, launcher.nodes)
    nodes = list(itertools.islice(_expand(env[listed]), _MOST_NODES)) if listed else []
    if launcher is _SLURM:
        count = _first(env, ("SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES"))
        if env[count] == "1" if count else len(nodes) == 1 and not master:
            return ["127.0.0.1"]
    if rank == 0:  # which tries its own name first, to save looking up all the others
        own = env.get("SLURMD_NODENAME", socket.gethostname())
        nodes.sort(key=lambda node: node != own)
    return list(dict.fromkeys(master + nodes))


def _expand(node_list: str) -> Iterator[str]:
    """The names in a Slurm node list: "gpu[03-04,09],cpu1" has gpu03, gpu04, gpu09 and cpu1."""
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", node_list):
        # Literal text at the even places, and what stood in brackets at the odd ones.
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> list[str]:
    """The numbers in ranges such as "08-10,12", with their leading zeros."""
    return [
        f"{number:0{len(low)}}"
        for low, high in re.findall(r"(\d+)(?:-(\d+))?", ranges)
        for number in range(int(low), int(high or low) + 1)[:_MOST_NODES]
    ]

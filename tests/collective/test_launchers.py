"""One script under each launcher, and what the launchers' variables mean."""

import os
import shutil
import subprocess
import sys

import pytest

import gradpool as gp
from gradpool._collective.forming.launchers import locate
from support import namespaces
from support.ranks import PATIENCE, run_ranks

PREFIXES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_",
    "MASTER_",
    "OMPI_",
    "PMI",
    "MPI_",
    "SLURM_",
    "GRADPOOL_ADD",
)

SCRIPT = """
import os, sys, numpy as np, gradpool as gp

for _ in range(2):
    with gp.Group() as group:
        array = np.array([group.rank + 1.0])
        group.all_reduce(array, "sum")
if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
    with gp.Group() as group:
        os._exit(1) if group.rank else group.barrier()
if "torch" in sys.argv:
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    with gp.Group() as group:
        dist.all_reduce(torch.from_numpy(array))
        group.all_reduce(array)
    dist.destroy_process_group()
sys.stdout.write(f"{group.rank} of {group.world_size}: {array[0]:g}\\n")
"""


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Clears every launcher's variables, and sets those that it is called with."""
    for name in [name for name in os.environ if name.startswith(PREFIXES)]:
        monkeypatch.delenv(name)

    def set_variables(text):
        for pair in text.split():
            monkeypatch.setenv(*pair.split("="))

    return set_variables


@pytest.fixture
def launch(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)

    def run(*launcher, args=()):
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(
            [*launcher, script, *args], env=env, capture_output=True, text=True, timeout=PATIENCE
        )
        assert done.returncode == 0, done.stderr
        return sorted(done.stdout.splitlines())

    return run


def test_plain_python_is_a_group_of_one(launch):
    assert launch(sys.executable) == ["0 of 1: 1"]


@pytest.mark.slow
def test_gradpool_run_serves_torch_distributed_too(launch):
    pytest.importorskip("torch")
    lines = launch(sys.executable, "-m", "gradpool", "run", "-n", "2", args=["torch"])
    assert lines == ["0 of 2: 6", "1 of 2: 6"]


def test_torchrun_restarts_a_failed_job_on_the_same_address(launch):
    pytest.importorskip("torch")
    options = "--nproc-per-node=2 --max-restarts=1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    assert launch(*torchrun, *options.split()) == ["0 of 2: 3", "1 of 2: 3"]


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_mpirun(launch):
    options = "-n 3 --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo"
    lines = launch("mpirun", *options.split(), sys.executable)
    assert lines == ["0 of 3: 6", "1 of 3: 6", "2 of 3: 6"]


def test_slurm_across_two_hosts():
    def work(rank):
        for name in ("RANK", "WORLD_SIZE", "GRADPOOL_ADDRESS"):
            del os.environ[name]
        os.environ["SLURM_PROCID"] = str(rank)
        with gp.Group() as group:
            group.barrier()
            return group.rank, len(set(group._communicator.hosts))

    variables = {
        "SLURM_STEP_NUM_TASKS": "3",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NODELIST": "10.77.0.[1-2]",
        "SLURM_JOB_ID": "812",
        "GRADPOOL_TOKEN": "secret",
    }
    with namespaces.cluster(2) as (a, b):
        assert run_ranks(3, work, env=variables, hosts=[a, a, b]) == [(0, 2), (1, 2), (2, 2)]


SLURM = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_JOB_ID=7 SLURM_STEP_ID=0 "
SBATCH = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-2] "
TORCHRUN = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500 "
MPIRUN = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=77 "
HYDRA = "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=2 MASTER_PORT=9 "


@pytest.mark.parametrize(
    ("variables", "rank", "world_size", "host"),
    [
        (TORCHRUN, 1, 4, "head"),
        (TORCHRUN + "MASTER_ADDR=fd00::1", 1, 4, "fd00::1"),
        (TORCHRUN + "LOCAL_WORLD_SIZE=4", 1, 4, "127.0.0.1"),
        (TORCHRUN + "GRADPOOL_ADDRESS=chosen:99", 1, 4, "chosen"),
        (TORCHRUN + SLURM + MPIRUN, 1, 4, "head"),
        (MPIRUN + "OMPI_COMM_WORLD_LOCAL_SIZE=3", 2, 3, "127.0.0.1"),
        (MPIRUN + SLURM + "SLURM_JOB_NODELIST=n[1-2]", 2, 3, "n1"),
        (MPIRUN + SLURM + "SLURM_JOB_NODELIST=n[1-3] SLURM_STEP_NODELIST=n[2-3]", 2, 3, "n1"),
        (HYDRA + SLURM + "SLURM_JOB_NODELIST=n[1-3] SLURM_STEP_NODELIST=n[2-3]", 1, 4, "n1"),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2 MASTER_PORT=9", 1, 2, "127.0.0.1"),
        (SLURM + "SLURM_JOB_NODELIST=gpu[03-05,09],cpu1", 5, 8, "gpu03"),
        (SLURM + "SLURM_JOB_NODELIST=a,b[1-2] PMI_RANK=5 PMI_SIZE=8", 5, 8, "a"),
        (SLURM + "SLURM_JOB_NODELIST=a,b SLURM_STEP_NODELIST=r[2-3]n[07,09]", 5, 8, "r2n07"),
        (SLURM + "SLURM_JOB_NODELIST=only SLURM_STEP_NUM_TASKS=6", 5, 6, "127.0.0.1"),
        (SLURM + "WORLD_SIZE=8 MASTER_ADDR=head", 5, 8, "head"),
        (SBATCH + "SLURM_STEP_ID=0", 0, 8, "n1"),
        (SBATCH + MPIRUN, 2, 3, "n1"),
        (SBATCH + TORCHRUN, 1, 4, "head"),
    ],
)
def test_the_innermost_launcher_places_the_rank(launched, variables, rank, world_size, host):
    launched(variables)
    place = locate(None, None, None)
    assert (place.rank, place.world_size, place.address.host) == (rank, world_size, host)


@pytest.mark.parametrize(
    ("variables", "warns"),
    [
        pytest.param("SLURM_PROCID=0", False, id="sbatch"),
        pytest.param("SLURM_NTASKS=1 SLURM_NPROCS=1", False, id="salloc -n 1"),
        pytest.param(SBATCH, True, id="sbatch -n 8"),
        pytest.param(SBATCH + "SLURM_STEP_ID=4294967290", True, id="salloc's interactive step"),
    ],
)
def test_a_slurm_job_without_srun_is_a_group_of_one(launched, recwarn, variables, warns):
    launched(f"SLURM_JOB_ID=7 {variables}")
    assert locate(None, None, None)[:3] == locate(None, 1, None)[:3] == (0, 1, None)
    assert ["srun did not start it" in str(each.message) for each in recwarn] == [True] * warns


def test_rank_zero_is_sought_on_every_node_and_tries_its_own_first(launched):
    launched(SLURM + "SLURM_STEP_NODELIST=g[08-10,12],r[1-2]n[3,5],cpu SLURMD_NODENAME=r2n3")
    nodes = ["g08", "g09", "g10", "g12", "r1n3", "r1n5", "r2n3", "r2n5", "cpu"]
    assert [address.host for address in locate(None, None, None).addresses] == nodes
    launched("MASTER_ADDR=g09")
    own = locate(0, None, None).addresses
    assert [address.host for address in own[:3]] == ["g09", "r2n3", "g08"]
    assert len(own) == len(nodes) and len({address.port for address in own}) == 1


def test_a_derived_port_differs_between_jobs_and_is_never_one_of_torchs(launched):
    launched(TORCHRUN)
    ports = set()
    for master in range(19_000, 30_000, 7):
        launched(f"MASTER_PORT={master}")
        ports.add(port := locate(None, None, None).address.port)
        assert port not in (master, 29400, 29500)
    assert len(ports) > 1000


def test_arguments_win_over_a_half_set_environment(launched):
    launched("RANK=3")
    assert locate(1, 2, "here:80")[:3] == (1, 2, ("here", 80))
    assert gp.Group(world_size=1).rank == 0


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=0", r"\$WORLD_SIZE is not"),
        ("WORLD_SIZE=2", r"\$RANK is not"),
        ("LOCAL_RANK=0", r"\$RANK is not"),
        ("WORLD_SIZE=4 SLURM_PROCID=0 SLURM_NTASKS=1", r"\$RANK is not"),
        ("OMPI_COMM_WORLD_SIZE=2", r"\$OMPI_COMM_WORLD_RANK is not"),
        ("SLURM_PROCID=0", r"\$SLURM_NTASKS"),
        ("SLURM_NTASKS=2", r"\$SLURM_PROCID is not"),
        ("RANK=one WORLD_SIZE=2", r"\$RANK must be a whole number"),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", r"\$GRADPOOL_ADDRESS.*\$MASTER_ADDR$"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head", r"\$GRADPOOL_ADDRESS.*\$MASTER_PORT$"),
        (MPIRUN + "OMPI_COMM_WORLD_LOCAL_SIZE=2", r"set \$GRADPOOL_ADDRESS"),
        (TORCHRUN + "GRADPOOL_ADDRESS=portless", r"\$GRADPOOL_ADDRESS holds a malformed"),
    ],
)
def test_a_half_set_environment_names_what_is_missing(launched, variables, message):
    launched(variables)
    with pytest.raises(ValueError, match=message):
        locate(None, None, None)


def test_a_rank_without_a_world_size_is_no_group_of_one():
    with pytest.raises(ValueError, match="pass world_size="):
        gp.Group(0)

"""Runs the scripts of examples/deploy and docs/machines.md as they stand, on network namespaces."""

import os
import pathlib
import re
import secrets
import shutil
import subprocess
import sys

import pytest

import gradpool as gp
from support import namespaces
from support.processes import gradpool
from support.ranks import PATIENCE

ROOT = pathlib.Path(__file__).parents[2]
DEPLOY = ROOT / "examples" / "deploy"


@pytest.fixture
def run_recipe(tmp_path):
    """Runs a script on a host, in a new home with these files, and returns its output."""

    def run(script, host, files, **variables):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
        done = subprocess.run(
            host.command("bash", "-c", script.replace("10.0.0.", "10.77.0.")),
            env={"PATH": path, "HOME": str(tmp_path), **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_mpirun_passes_on_what_the_other_hosts_need(run_recipe):
    train = """
import sys, numpy as np, gradpool as gp
with gp.Group(connect_timeout=30) as group:
    group.all_reduce(total := np.ones(1), "sum")
    sys.stdout.write(f"{total[0]:g} {group.stats().bytes_sent_between_hosts > 0}\\n")
"""
    variables = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    variables["GRADPOOL_TOKEN"] = secrets.token_hex()
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "machines.md").read_text(), re.DOTALL)
    [script] = [block for block in blocks if "mpirun" in block]
    with namespaces.cluster(2) as (first, second):
        # Stands in for ssh, which passes on no variable.
        shell = " ".join(second.command("env", "-i", '"PATH=$PATH"', '"HOME=$HOME"', "sh", "-c"))
        files = {"train.py": train, "remote": f'#!/bin/sh\nshift\nexec {shell} "$*"\n'}
        printed = run_recipe(script, first, files, OMPI_MCA_plm_rsh_agent="remote", **variables)
    assert printed.splitlines() == ["4 True"] * 4


@pytest.mark.slow
def test_the_slurm_script_saves_in_a_new_home_and_resumes_when_requeued(run_recipe, tmp_path):
    train = """
import sys, numpy as np, gradpool as gp
with gp.ParameterServerClient(sys.argv[2], 0) as client:
    client.initialize_parameters([np.zeros(1)])
    client.push_gradients([np.ones(1)], optimizer=gp.optim.SGD(1.0))
"""
    files = {
        "train.py": train,
        "srun": '#!/bin/sh\nshift\nexec "$@"\n',
        "hostname": "#!/bin/sh\necho localhost\n",
    }
    script = (DEPLOY / "server.sbatch").read_text()
    with namespaces.loopback_only() as name:
        for runs in (1, 2):
            run_recipe(script, namespaces.Host(name, "127.0.0.1"), files, SLURM_NTASKS="1")
            saved = gp.ParameterServer.load(tmp_path / "run" / "model.safetensors")
            assert saved.snapshot()["0"] == -runs


def test_the_check_says_that_each_rank_has_reached_all():
    printed = gradpool("run", "-n", 2, DEPLOY / "check_ranks.py").stdout
    assert sorted(printed.splitlines()) == [f"rank {rank} has reached all 2" for rank in (0, 1)]

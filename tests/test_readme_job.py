"""The README's job on two machines, word for word, on two network namespaces."""

import os
import pathlib
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from support import namespaces
from support.processes import GRADPOOL, ServerProcess, gradpool

README = pathlib.Path(__file__).parents[1] / "README.md"
SECTION = README.read_text().partition("## A job on two machines")[2].partition("\n## ")[0]


def arguments(command):
    return shlex.split(re.search(rf"gradpool {command} ([^`\n]*)", SECTION)[1])


@pytest.mark.timeout(240)
def test_the_job_trains_and_its_model_outlives_a_killed_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADPOOL_TOKEN", gradpool("token").stdout.strip())
    with namespaces.cluster(2) as (first, second):
        source = re.search(r"```python\n(.*?)```", SECTION, re.DOTALL)[1]
        pathlib.Path("worker.py").write_text(source.replace("10.0.0.1", first.ip))
        with ServerProcess(*arguments("serve"), host=first):
            env = os.environ | {"OMP_NUM_THREADS": "1"}
            subprocess.run(second.command(sys.executable, "worker.py"), env=env, check=True)
            status = second.command(*GRADPOOL, "status", f"{first.ip}:5000")
            assert "2000" in subprocess.check_output(status, text=True).replace(",", "")
    assert gradpool("export", *arguments("export")).returncode == 0
    weight = safetensors.numpy.load_file("model.safetensors")["weight"]
    np.testing.assert_allclose(weight, 1, atol=0.1)

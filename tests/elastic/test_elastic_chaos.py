"""The short form of the elastic part of `make chaos`."""

import os
import pathlib
import subprocess
import sys

import pytest

from support import elastic_chaos


@pytest.mark.slow
def test_a_job_that_meets_each_fault_once_ends_at_one_processs_weights():
    assert elastic_chaos.run(elastic_chaos.FAULTS, seed=0) > 300


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_script_with_a_loader_survives_deaths_in_evaluating_in_saving_and_of_every_rank():
    """In a process of its own, whose ranks can be forked with torch."""
    program = "from support import elastic_chaos as e, loader_chaos as l\n"
    program += "e.run(l.LoaderChaosJob.faults[-4:], 0, l.LoaderChaosJob)"
    tests = {"PYTHONPATH": str(pathlib.Path(__file__).parents[1])}
    subprocess.run([sys.executable, "-c", program], env=os.environ | tests, check=True, timeout=280)

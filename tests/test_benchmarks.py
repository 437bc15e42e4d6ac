"""The benchmark harness, at a tiny scale. Nothing here depends on a timing."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]

# Loaded by every process of the run: the first element of each average is a little off.
WRONG_AVERAGE = """
import gradpool

def average(*args, right=gradpool.average, **options):
    result = right(*args, **options)
    result[0][0] += 0.001
    return result

gradpool.average = average
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the harness needs Linux")
def test_the_harness_reports_its_rows_and_fails_one_whose_result_is_wrong(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_AVERAGE)
    rows = ["--only", "kernels/average-out", "--only", "server/100mb-tcp"]
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--scale", "0.0001", "--out", tmp_path, *rows],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert process.returncode == 1, process.stderr
    assert "these rows FAILED: kernels/average-out\n" in process.stderr
    wrong, right = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (wrong["verdict"], wrong["ratio"]) == ("FAILED", None)
    assert "element 0 of tensor 0 is" in wrong["gradpool"]["error"]
    assert wrong["peers"][0]["error"] is None
    assert right["verdict"] in ("met", "missed")
    assert right["ratio"] == right["gradpool"]["value"] / right["peers"][0]["value"]
    assert "| Server step, 100 MB over TCP |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")

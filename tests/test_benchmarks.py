"""The benchmark harness, at a tiny scale. Nothing here depends on a timing."""

import json
import os
import pathlib
import subprocess
import sys

import pytest
from benchmarks import __main__ as command
from benchmarks.harness import report, tables
from benchmarks.harness.measuring import run_rows
from benchmarks.harness.results import Runs, judge
from benchmarks.harness.rows import Contestant, Row
from benchmarks.harness.work import Sweep
from click.testing import CliRunner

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
@pytest.mark.slow
@pytest.mark.timeout(300)  # it starts many processes, slowly on a busy machine
def test_the_harness_reports_its_rows_and_fails_one_whose_result_is_wrong(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_AVERAGE)
    rows = ["--only", "kernels/average-out", "--only", "server/100mb-tcp", "--repeats", "1"]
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
    assert wrong["floor"]["value"] > 0
    assert right["verdict"] in ("met", "missed")
    assert right["ratio"] == right["gradpool"]["value"] / right["peers"][0]["value"]
    assert "| Server step, about 100 MB over TCP |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


SWEEP = Sweep.alternating(100, 200, 400, steps=1)
OURS, PEER = Contestant("gradpool", None, SWEEP), Contestant("peer", None, SWEEP)


def runs(*repeats):
    """Each repeat gives the seconds of one step at each of SWEEP's sizes."""
    return Runs([[[seconds] for seconds in repeat] for repeat in repeats])


def test_a_sweep_is_judged_at_its_median_size_and_names_its_worst():
    row = Row("a/b", "title", OURS, (PEER,), target=2.5)
    result = judge(row, [runs([1, 1, 1], [1, 2, 1], [1, 1, 1]), runs(*[[9, 2, 0.5]] * 3)])

    assert (result.ratio, result.spread, result.verdict) == (2, (1, 2), "missed")
    assert (result.sizes[0].label, result.sizes[0].ratio) == ("400 floats from NumPy", 0.5)


@pytest.mark.parametrize(("floor", "verdict"), [(9.5, "at the limit"), (9, "missed")])
def test_a_floor_is_no_peer_but_a_row_near_it_has_met_its_target(floor, verdict):
    bare = Contestant("a bare loop", None, SWEEP, is_bound=True)
    row = Row("server/100mb", "title", OURS, (PEER,), target=3, floor=bare)
    result = judge(row, [runs([10] * 3), runs([20] * 3), runs([floor] * 3)])

    assert (result.ratio, result.verdict) == (2, verdict)
    assert f"| peer: 20 s | 2x | 2x | {floor * 10:.0f}% |" in tables.selection([result])


def test_evenness_compares_bytes_a_second():
    row = Row("a/b", "title", OURS, target=0.75, kind="evenness", unit="B/s")
    result = judge(row, [runs([1, 4, 4])])

    assert (result.ratio, result.verdict) == (0.5, "missed")


def test_a_target_is_not_met_while_a_peer_is_absent():
    row = Row("a/b", "title", OURS, (PEER, Contestant("other", None, SWEEP)), target=2)
    result = judge(row, [runs([1, 1, 1]), runs([3, 3, 3]), Runs(absent="not installed")])

    assert (result.ratio, result.verdict) == (3, "not measured")


@pytest.mark.parametrize(("level", "seconds"), [("avx2", None), ("avx512", 1)])
def test_a_row_on_avx512_has_a_time_only_where_there_is_avx512(level, seconds, monkeypatch):
    def measure(work):
        return [[1 if os.environ["GRADPOOL_SIMD"] == "avx512" else 2]] * 3

    monkeypatch.setattr("gradpool.simd_level", lambda: level)
    row = Row("a/b", "title", Contestant("gradpool", measure, SWEEP)).beside_avx2()
    (result,) = run_rows([row], scale=1, peers=True, repeats=1)

    assert (result.gradpool.value, result.ratio) == (seconds, seconds and 2)


def test_a_run_that_is_cut_short_keeps_its_finished_rows(tmp_path, monkeypatch):
    def interrupted(work):
        raise KeyboardInterrupt

    done = Row("a/done", "title", Contestant("gradpool", lambda work: [[2]] * 3, SWEEP))
    cut = Row("a/cut", "title", Contestant("gradpool", interrupted, SWEEP))
    monkeypatch.setattr(command, "ROWS", [done, cut])
    assert CliRunner().invoke(command.main, ["--out", str(tmp_path)]).exit_code == 1

    assert [(r.name, r.gradpool.value) for r in report.load(tmp_path).results] == [("a/done", 2)]


def test_the_readme_shows_a_loss_that_is_no_headline(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "SELECTION", ["a/ahead"])
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/performance.md"):
        (tmp_path / page).write_text(f"above\n{report.BEGIN}\nstale\n{report.END}\nbelow\n")
    results = [
        judge(Row(f"a/{title}", title, OURS, (PEER,)), [runs([2, 2, 2]), runs([theirs] * 3)])
        for title, theirs in (("ahead", 4), ("behind", 1))
    ]
    report.publish(report.describe(results, repeats=1, scale=1), tmp_path)

    readme = (tmp_path / "README.md").read_text()
    assert "| behind | 2 s | peer: 1 s | 0.5x, **a loss** |" in readme
    assert "ahead" not in readme
    assert "stale" not in readme
    assert readme.startswith("above\n")
    assert readme.endswith("below\n")
    assert "| ahead |" in (tmp_path / "docs/performance.md").read_text()


def test_the_manual_has_costs_but_no_losses_against_a_bound_and_no_targets():
    bound = Contestant("the link", None, SWEEP, is_bound=True)
    row = Row(tables.SELECTION[0], "title", OURS, (bound,), target=0.8)
    text = tables.selection([judge(row, [runs([2] * 3, [3] * 3, [4] * 3), runs(*[[2] * 3] * 3)])])

    assert "| title | 3 s | the link: 2 s | 1.5x (1-2) | 1.5x |" in text
    assert "loss" not in text
    assert "0.8" not in text


def test_the_manual_selects_rows_that_exist():
    assert set(tables.SELECTION) <= {row.name for row in command.ROWS}


def test_a_row_has_changed_between_runs_only_beyond_its_repeats(tmp_path):
    def save(folder, **rows):
        results = [
            judge(Row(name, "title", OURS), [runs(*([seconds] * 3 for seconds in repeats))])
            for name, repeats in rows.items()
        ]
        report.save_figures(report.describe(results, repeats=2, scale=1), tmp_path / folder)
        return str(tmp_path / folder)

    old, new = save("old", a=(1, 3), b=(1, 3)), save("new", a=(2, 4), b=(4, 4), c=(1, 1))
    output = CliRunner().invoke(command.main, ["--reuse", "--out", new, "--against", old]).output

    assert "| a | 2 s | 3 s | +50% |  |  |\n| b | 2 s | 4 s | +100% |  | **worse** |\n" in output

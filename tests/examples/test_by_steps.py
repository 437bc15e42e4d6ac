"""The comparison of DiLoCo's kinds of compression, with a tiny model."""

import re
import runpy
import sys

import pytest

from support.modules import tiny_gpt2


@pytest.mark.slow
@pytest.mark.timeout(300)  # the imports alone are slow on a busy machine
def test_each_method_learns_and_is_plotted(tmp_path, monkeypatch, capsys):
    text, plot = tiny_gpt2(tmp_path), tmp_path / "plot.png"
    options = ["--steps", "40", "--length", "8", "--lr", "0.01", "--model", tmp_path]
    monkeypatch.setattr(sys, "argv", ["", *map(str, [*options, "--text", text, "--plot", plot])])
    runpy.run_module("examples.spot_instances.by_steps", run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    curves = [[float(loss) for loss in re.findall(r"([\d.]+) at \d+", line)] for line in lines]
    assert len(curves) == 3 and all(curve[-1] < curve[0] for curve in curves)
    assert plot.read_bytes().startswith(b"\x89PNG")

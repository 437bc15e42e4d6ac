"""A run as JSON, as a Markdown table and as a chart."""

import dataclasses
import datetime
import importlib.metadata
import math
import platform
import re
import shutil
import subprocess
from pathlib import Path

import msgspec
import psutil

import gradpool as gp

from .processes import CORES
from .rows import GRADPOOL, Measurement, Result

BEGIN, END = "<!-- benchmarks: begin -->", "<!-- benchmarks: end -->"
METHOD = (
    "gradpool, at its defaults, and its peers run in turn on the same work, each in fresh "
    "processes that have ended before the next starts. A time is the median of steps taken back to "
    "back after a warm-up. Every element of every result is checked against one reference for the "
    "row. torch has one thread a process, as gradpool has in the rows of averaging, Adam and "
    "server rules. Where a row has two peers, the ratio is against the faster. Memory counts "
    "shared pages once. 1 MB is 10^6 bytes."
)
_PACKAGES = ("gradpool", "numpy", "torch", "torchft", "ray", "flwr", "mpi4py")
_PREFIXES = {-2: "µ", -1: "m", 0: "", 1: "K", 2: "M", 3: "G"}
_COLOURS = {"met": "#1b7f5c", "missed": "#d9822b", "no target": "#5b7fa6", "not measured": "#999"}


@dataclasses.dataclass(frozen=True)
class Run:
    """Every row's result, with where and how they were measured."""

    date: str
    hardware: dict[str, str]
    versions: dict[str, str]
    method: str
    scale: float
    results: list[Result]


def describe(results: list[Result], scale: float) -> Run:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = {
        "processor": processor[1] if processor else platform.machine(),
        "cores": f"{CORES} cores",
        "simd": gp.simd_level(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.release()}",
    }
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        if found := next(iter(importlib.metadata.distributions(name=package)), None):
            versions[package] = found.version
    if shutil.which("mpirun"):
        banner = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
        if version := re.search(r"Open MPI\) (\S+)", banner):
            versions["Open MPI"] = version[1]
    return Run(datetime.date.today().isoformat(), hardware, versions, METHOD, scale, results)


def save(run: Run, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_bytes(msgspec.json.encode(run))
    (folder / "results.md").write_text(markdown(run), "utf-8")
    chart(run, folder / "results.png")


def load(folder: Path) -> Run:
    return msgspec.json.decode((folder / "results.json").read_bytes(), type=Run)


def publish(run: Run, page: Path) -> None:
    """Replaces what is between the page's markers, or appends them. The chart goes beside it."""
    picture = page.with_suffix(".png")
    text = page.read_text("utf-8") if page.exists() else "# Performance\n"
    if BEGIN not in text and END not in text:
        text += f"\n{BEGIN}\n{END}\n"
    before, _, rest = text.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} must have {BEGIN} and then {END}, or neither")
    page.parent.mkdir(parents=True, exist_ok=True)
    chart(run, picture)
    image = f"![gradpool's speed relative to its peers]({picture.name})"
    page.write_text(f"{before}{BEGIN}\n{image}\n\n{markdown(run)}{END}{after}", "utf-8")


def markdown(run: Run) -> str:
    header = ["row", "gradpool", "peer", "ratio", "target", "result"]
    table = [header, ["---"] * len(header), *map(cells, run.results)]
    lines = [f"| {' | '.join(row)} |" for row in table]
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    lines += ["", f"Measured on {run.date}: {', '.join(run.hardware.values())}. {versions}."]
    lines += ["", run.method]
    if run.scale != 1:
        lines += ["", f"**Sizes and steps were scaled by {run.scale}: no figure is its row's.**"]
    return "\n".join(lines) + "\n"


def cells(result: Result) -> list[str]:
    peers = "; ".join(f"{peer.name}: {_measurement(peer, result.unit)}" for peer in result.peers)
    ratio = target = ""
    if result.ratio is not None:
        loss = result.kind == "gain" and result.ratio < 1
        ratio = _times(result.ratio) + " as much" * (result.kind != "gain")
        ratio += " (**a loss**)" * loss
    if result.target is not None:
        target = {
            "gain": f"at least {result.target:g}x",
            "cost": f"at most {result.target:g}x",
            "limit": f"at most {_quantity(result.target, result.unit)}",
        }[result.kind]
    verdict = f"**{result.verdict}**" if result.verdict in ("missed", "FAILED") else result.verdict
    return [result.title, _measurement(result.gradpool, result.unit), peers, ratio, target, verdict]


def _measurement(measurement: Measurement, unit: str) -> str:
    if measurement.value is not None:
        return _quantity(measurement.value, unit)
    return "FAILED" if measurement.error else f"not measured ({measurement.absent})"


def _quantity(value: float, unit: str) -> str:
    power = 0
    if unit in ("s", "B", "B/s") and value:
        power = max(-2 * (unit == "s"), min(3, math.floor(math.log10(abs(_round(value))) / 3)))
    return f"{_round(value / 1000**power):,g} {_PREFIXES[power]}{unit}".strip()


def _round(value: float) -> float:
    return float(f"{value:.3g}")


def _times(ratio: float) -> str:
    return f"{_round(ratio):g}x"


def chart(run: Run, path: Path) -> None:
    """Draws a bar for each row whose peer is not gradpool. Bars start at 1x; a loss points left."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    results = [r for r in run.results if r.peers and not r.peers[0].name.startswith(GRADPOOL)]
    figure = Figure(figsize=(10, 1.8 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    labels, extent = [], [0.5, 2.0]
    for y, result in enumerate(results):
        peer = min(result.peers, key=lambda each: each.value or math.inf)
        labels.append(f"{result.title.replace('`', '')}  ·  {peer.name}")
        speed, target = (
            1 / ratio if ratio and result.kind != "gain" else ratio
            for ratio in (result.ratio, result.target)
        )
        if target and result.kind != "limit":  # a limit is not a ratio
            axes.plot(target, y, "k|", markersize=14, markeredgewidth=2)
        if speed:
            axes.barh(y, speed - 1, 0.62, left=1, color=_COLOURS[result.verdict])
        note = _times(speed) if speed else result.verdict.replace("no target", "not measured")
        axes.text(1.01, y, note, transform=axes.get_yaxis_transform(), va="center")
        extent += [speed or 1, target or 1]

    axes.set_xscale("log")
    ticks = [step * 10**power for power in range(-2, 4) for step in (1, 2, 5)]
    axes.set_xticks(ticks, map(_times, ticks))
    axes.minorticks_off()
    axes.set_xlim(min(extent) / 1.2, max(extent) * 1.1)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.set_xlabel("the peer's time ÷ gradpool's (left of 1x, gradpool is slower)")
    figure.suptitle(
        f"gradpool beside its peers: {run.hardware['processor']}, {run.hardware['cores']}"
    )
    verdicts = {result.verdict for result in results if result.ratio}
    legend = [Patch(color=colour, label=v) for v, colour in _COLOURS.items() if v in verdicts]
    mark = Line2D([], [], color="k", marker="|", ms=12, mew=2, linestyle="", label="target")
    figure.legend(handles=[*legend, mark], loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=120)

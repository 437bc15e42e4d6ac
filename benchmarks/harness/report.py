"""A run with its machine and method, and the files that it is written to."""

import dataclasses
import datetime
import importlib.metadata
import platform
import re
import shutil
import subprocess
from pathlib import Path

import msgspec
import psutil

import gradpool as gp

from . import chart, tables
from .processes import CORES
from .results import Result

BEGIN, END = "<!-- benchmarks: begin -->", "<!-- benchmarks: end -->"
_PACKAGES = ("gradpool", "numpy", "torch", "torchft", "ray", "flwr", "mpi4py")


@dataclasses.dataclass(frozen=True)
class Run:
    """Every row's result, with where and how they were measured."""

    date: str
    hardware: dict[str, str]
    versions: dict[str, str]
    repeats: int
    scale: float
    results: list[Result]

    @property
    def machine(self) -> str:
        return ", ".join(self.hardware[key] for key in ("processor", "cores", "simd"))


def describe(results: list[Result], repeats: int, scale: float) -> Run:
    hardware = {
        "processor": _processor(),
        "cores": f"{CORES} cores",
        "simd": gp.simd_level(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.release().partition('-')[0]}",
    }
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        if found := next(iter(importlib.metadata.distributions(name=package)), None):
            versions[package] = found.version
    if shutil.which("mpirun"):
        banner = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
        if version := re.search(r"Open MPI\) (\S+)", banner):
            versions["Open MPI"] = version[1]
    return Run(datetime.date.today().isoformat(), hardware, versions, repeats, scale, results)


def _processor() -> str:
    """Its name, with its family and model, since a virtual machine's name may span generations."""
    text = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def save_figures(run: Run, folder: Path) -> None:
    """Writes only what `load` reads."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_bytes(msgspec.json.encode(run))


def save(run: Run, folder: Path) -> None:
    save_figures(run, folder)
    (folder / "results.md").write_text(markdown(run), "utf-8")
    chart.draw(run.results, run.machine, folder / "results.png")


def load(folder: Path) -> Run:
    return msgspec.json.decode((folder / "results.json").read_bytes(), type=Run)


def conditions(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    return (
        f"Measured on {run.date}, with {run.repeats} repeats: "
        f"{', '.join(run.hardware.values())}. {versions}.\n"
    )


def markdown(run: Run) -> str:
    text = f"{tables.every_row(run.results)}\n{conditions(run)}"
    if run.scale != 1:
        text += f"\n**Sizes and steps were scaled by {run.scale}: no figure is its row's.**\n"
    return text


def publish(run: Run, root: Path) -> None:
    """Writes the chart and a selection to docs/performance.md, and the headlines to the README."""
    picture = root / "docs" / "performance.png"
    chart.draw(run.results, run.machine, picture)
    image = f"![gradpool's speed relative to its peers]({picture.name})"
    text = f"{image}\n\n{tables.selection(run.results)}\n{conditions(run)}"
    _replace_between_markers(picture.with_suffix(".md"), text)
    headlines = f"{tables.headlines(run.results)}\nMeasured on {run.machine}.\n"
    _replace_between_markers(root / "README.md", headlines)


def _replace_between_markers(page: Path, text: str) -> None:
    before, _, rest = page.read_text("utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} must have {BEGIN} and then {END}")
    page.write_text(f"{before}{BEGIN}\n{text}{END}{after}", "utf-8")

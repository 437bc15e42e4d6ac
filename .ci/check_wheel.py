"""Builds the sdist and its wheel, then installs and runs them as a user would.

Usage: check_wheel.py DIRECTORY, which is emptied and receives the sdist and the manylinux wheel.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SDIST_ENTRIES = {"CMakeLists.txt", "PKG-INFO", "README.md", "cpp", "pyproject.toml", "python"}
# The modules that need an extra of the same name, and the package that it must bring.
EXTRAS = {
    "flower": "flwr",
    "huggingface": "transformers",
    "lightning": "lightning",
    "ray": "ray",
    "torch": "torch",
}
WITHOUT_EXTRA = """
import importlib, importlib.metadata, sys
print(*importlib.metadata.requires("gradpool"), sep="\\n")
try:
    importlib.import_module(f"gradpool.{sys.argv[1]}")
except ImportError as error:
    print(error)
"""
AVERAGE = """
import numpy as np, gradpool as gp
models = [[np.full(100, value, np.float16)] for value in (1, 3)]
print(gp.simd_level(), gp.average(models)[0].mean())
"""


def run(*command: object, **options) -> str:
    print("+", *(str(part).partition("\n")[0] for part in command), flush=True)
    return subprocess.run(
        list(map(str, command)),
        check=True,
        stdout=subprocess.PIPE,
        text=True,
        timeout=900,
        **options,
    ).stdout


def require(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(f"check_wheel: {failure}")


def build(directory: Path, scratch: Path) -> tuple[Path, Path]:
    shutil.rmtree(directory, ignore_errors=True)
    run(sys.executable, "-m", "build", "--outdir", scratch, ROOT)  # the wheel comes from the sdist
    (plain,) = scratch.glob("*.whl")
    run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", directory, plain)
    (wheel,) = directory.glob("*manylinux*.whl")
    (sdist,) = scratch.glob("*.tar.gz")
    return Path(shutil.copy(sdist, directory)), wheel


def check_contents(sdist: Path, wheel: Path) -> None:
    with tarfile.open(sdist) as archive:
        paths = [Path(member.name) for member in archive if member.isfile()]
    entries = {path.parts[1] for path in paths} - {"LICENSE"}
    require(entries == SDIST_ENTRIES, f"the sdist holds {sorted(entries)}")
    built = [path for path in paths if path.suffix in (".so", ".pyc")]
    require(not built, f"the sdist holds {built}")

    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    names = {name for name in names if ".dist-info/" not in name}
    stubs = {name.partition(".")[0] + ".pyi" for name in names if name.endswith(".so")}
    missing = {"gradpool/py.typed", "gradpool/_cli/watch/page/index.html", *stubs} - names
    require(not missing, f"the wheel lacks {sorted(missing)}")
    wanted = (".py", ".pyi", ".so", "/py.typed", ".html", ".css", ".js")
    stray = [name for name in names if not (name.startswith("gradpool/") and name.endswith(wanted))]
    require(not stray, f"the wheel holds {sorted(stray)}")


class Installation:
    """A clean environment, used from outside the checkout with nothing else on PATH."""

    def __init__(self, directory: Path) -> None:
        venv.create(directory, with_pip=True, symlinks=True)
        self.python = directory / "bin" / "python"
        self._options = {"cwd": directory, "env": {"PATH": str(self.python.parent)}}

    def install(self, requirement: str, *, compiler: bool) -> None:
        variables = os.environ if compiler else os.environ | self._options["env"]
        run(self.python, "-m", "pip", "install", "--quiet", requirement, env=variables)

    def run(self, *command: object) -> str:
        return run(*command, **self._options)

    def check_demo(self, strategy: str) -> None:
        found = self.run("python", "-c", "import importlib.util as u; print(u.find_spec('torch'))")
        require(found.strip() == "None", "PyTorch was installed")
        line = self.run("gradpool", "demo", "--strategy", strategy, "--json").splitlines()[-1]
        print(line)
        require(json.loads(line)["test_accuracy"] >= 0.95, f"{strategy} did not reach 95%")

    def check_extras(self) -> None:
        for extra, package in EXTRAS.items():
            printed = self.run("python", "-c", WITHOUT_EXTRA, extra)
            declared = re.search(rf"^{package}\b.*extra == .{extra}.$", printed, re.MULTILINE)
            require(declared, f"the extra {extra} does not bring {package}")
            command = f'pip install "gradpool[{extra}]"'
            require(command in printed, f"gradpool.{extra} does not name its extra")

    def check_without_avx(self) -> None:
        qemu = shutil.which("qemu-x86_64")
        require(qemu, "qemu-x86_64 is not installed")
        # The oldest processor that NumPy's wheels support.
        printed = self.run(qemu, "-cpu", "Nehalem", self.python, "-c", AVERAGE)
        require(printed.split() == ["baseline", "2.0"], f"without AVX, it printed {printed!r}")


def main(directory: Path) -> None:
    # Both builds unpack the source into a temporary folder. Compiling two folders below it, as the
    # checkout's builds do, gives ccache the same relative paths.
    os.environ.update(CCACHE_BASEDIR=tempfile.gettempdir(), SKBUILD_BUILD_DIR="build/wheel")
    with tempfile.TemporaryDirectory(prefix="gradpool-wheel-") as name:
        scratch = Path(name)
        sdist, wheel = build(directory, scratch)
        check_contents(sdist, wheel)

        from_wheel = Installation(scratch / "from-wheel")
        from_wheel.install(f"{wheel}[demo]", compiler=False)
        if platform.machine() == "x86_64":
            from_wheel.check_without_avx()
        from_wheel.check_extras()
        from_wheel.check_demo("parameter_server")

        from_git = Installation(scratch / "from-git")
        url = ROOT.as_uri().replace("file://", "file://localhost")  # older pips need a host
        from_git.install(f"gradpool[demo] @ git+{url}", compiler=True)
        from_git.check_demo("all_reduce")
    print(f"{wheel.name} passed")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

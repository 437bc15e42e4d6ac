"""The project's own checks fail when they should."""

import os
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
OWNER = """
_LIMIT = 1
class Store:
    def __init__(self):
        self._planes = []
def planes_of(store: Store):
    return store._planes
"""


def python(*args, **options):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def check_structure(folder, files):
    for name, text in ({"_a/store.py": OWNER} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return python(ROOT / ".ci" / "check_structure.py", folder)


def test_a_package_may_use_its_own_private_members_and_those_that_it_inherits(tmp_path):
    own = "from .store import _LIMIT\ndef count(store): return len(store._planes)"
    heir = "from .._a.store import Store\nclass Big(Store):\n  def count(self): return self._planes"
    done = check_structure(tmp_path, {"_a/count.py": own, "_b/big.py": heir, "__main__.py": ""})
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("_b/use.py", "store._planes", "use.py:1: _planes is private to _a"),
        ("public.py", "getattr(store, '_planes')", "_planes is private to _a"),
        ("_b/use.py", "def __init__(self, s): self._planes = s._planes", "private to _a"),
        ("_b/use.py", "from .._a.store import _LIMIT", "store._LIMIT is private to _a"),
        ("_b/use.py", "import gradpool._a._inner", "_inner is private to _a"),
        ("_b/use.py", "torch.zeros(3, dtype=torch.int64)", "use.py:1: torch.zeros needs device="),
        ("_loose.py", "", "belongs in a package"),
        ("_b/twins.py", "".join(f"class {n}: 0\nclass _{n}: 0\n" for n in "ABCD"), "class D is"),
    ],
)
def test_the_structure_check_names_each_breach(tmp_path, name, text, problem):
    done = check_structure(tmp_path, {name: text})
    assert done.returncode == 1 and problem in done.stdout


@pytest.mark.parametrize(("ci", "summary"), [("true", "2 errors"), ("", "3 skipped")])
def test_under_ci_a_skip_is_a_failure(tmp_path, ci, summary):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "@pytest.mark.skipif(True, reason='needs a tool')\n"
        "def test_marked(): pass\n"
        "def test_called(): pytest.skip('needs root')\n"
    )
    env = os.environ | {"CI": ci, "PYTHONPATH": str(ROOT / "tests")}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    flags = "-p", "support.no_skips", "--continue-on-collection-errors"
    done = python("-m", "pytest", *flags, cwd=tmp_path, env=env)
    assert summary in done.stdout and ("1 failed" in done.stdout) == bool(ci) == bool(
        done.returncode
    )

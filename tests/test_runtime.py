import os
import subprocess
import sys

import numpy as np
import pytest

import gradpool as gp
from gradpool import _native
from gradpool._base import cgroups, runtime

# Large enough for the pool, and prints a digest of the bits.
AVERAGE = """
import hashlib, numpy as np, gradpool as gp
def digest():
    models = [[row] for row in np.random.default_rng(0).random((3, 1_000_001), np.float32)]
    return hashlib.sha256(gp.average(models, [1, 2, 4])[0]).hexdigest()
"""


def python(code, **variables):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("GRADPOOL_")}
    return subprocess.run(
        [sys.executable, "-c", code],
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=100,
    )


def test_the_environment_chooses_the_kernels_without_changing_a_bit():
    code = AVERAGE + "print(gp.simd_level(), gp._native.num_threads(), digest())"
    level, _, digest = python(code, GRADPOOL_SIMD="", GRADPOOL_NUM_THREADS="1").stdout.split()
    assert level in ("baseline", "avx2", "avx512", "neon")
    chosen = python(code, GRADPOOL_SIMD="Baseline", GRADPOOL_NUM_THREADS="3")
    assert chosen.stdout.split() == ["baseline", "3", digest]


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("GRADPOOL_SIMD", "mmx", "this processor runs baseline"),
        ("GRADPOOL_NUM_THREADS", "0", "from 1 to 1024"),
        ("GRADPOOL_NUM_THREADS", "many", "must be an integer"),
    ],
)
def test_a_bad_variable_is_named_at_import(variable, value, advice):
    message = python("import gradpool", **{variable: value}).stderr.splitlines()[-1]
    assert message.startswith(f"ValueError: ${variable} is {value!r}")
    assert advice in message


def test_importing_loads_no_optional_dependency():
    extras = "{'torch', 'ray', 'sklearn', 'matplotlib', 'prometheus_client'}"
    assert python(f"import sys, gradpool; print({extras} & set(sys.modules))").stdout == "set()\n"


def test_threads_survive_a_fork():
    code = """
import os
before = digest()
if (child := os.fork()) == 0:
    os._exit(digest() != before)
print(os.waitpid(child, 0)[1])
"""
    assert python(AVERAGE + code, GRADPOOL_NUM_THREADS="2").stdout == "0\n"


def test_the_interpreter_exits_cleanly_while_a_daemon_thread_is_in_a_kernel():
    code = """
import threading, numpy as np, gradpool as gp
models, started = [[np.ones(2_000_000)]] * 3, threading.Event()
def work():
    while gp.average(models):
        started.set()
threading.Thread(target=work, daemon=True).start()
started.wait()
"""
    result = python(code)
    assert (result.returncode, result.stderr) == (0, "")


def test_set_num_threads_takes_only_positive_integers():
    before = _native.num_threads()
    try:
        gp.set_num_threads(np.int64(3))
        for bad, error in (
            (0, ValueError),
            (2**70, ValueError),
            (1.5, TypeError),
            ("2", TypeError),
        ):
            with pytest.raises(error, match="number of threads"):
                gp.set_num_threads(bad)
        assert _native.num_threads() == 3
    finally:
        gp.set_num_threads(before)


@pytest.mark.parametrize(
    ("variables", "quotas", "expected"),
    [
        ({}, [], 8),
        ({"OMP_NUM_THREADS": "3"}, [], 3),
        ({"OMP_NUM_THREADS": " 4,2"}, [], 4),
        ({"OMP_NUM_THREADS": "64"}, [], 8),
        ({"OMP_NUM_THREADS": "0"}, [], 8),
        ({"OMP_NUM_THREADS": "many"}, [], 8),
        ({"OMP_NUM_THREADS": "3"}, [5, 2], 2),
        ({"OMP_NUM_THREADS": "1", "GRADPOOL_NUM_THREADS": "6"}, [2], 6),
    ],
)
def test_threads_keep_within_openmps_limit_and_the_quota(monkeypatch, variables, quotas, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(cgroups, "cpu_quotas", lambda: quotas)
    before = _native.num_threads()
    try:
        gp.set_num_threads(8)
        runtime.read_environment()
        assert _native.num_threads() == expected
    finally:
        gp.set_num_threads(before)


def test_openmps_limit_is_read_at_import():
    code = "import gradpool; print(gradpool._native.num_threads())"
    assert python(code, OMP_NUM_THREADS="1").stdout == "1\n"


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw,nsdelegate"


def lay_out_cgroups(process, membership, root, filesystem, files):
    (process / "cgroup").write_text(f"{membership}\n")
    (process / "mountinfo").write_text(
        "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"30 21 0:26 {root} {process}/the\\040mount rw shared:9 - {filesystem}\n"
    )
    for name, text in files.items():
        file = process / "the mount" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def v1_files(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "50000\n"}


@pytest.mark.parametrize(
    ("membership", "root", "filesystem", "files", "expected"),
    [
        ("0::/", "/", V2, {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/", "/", V2, {"cpu.max": "max 100000\n"}, []),
        ("0::/a/b/c", "/", V2, {"a/b/cpu.max": "max 10", "a/cpu.max": "1 10"}, [1]),
        ("0::/a/b", "/", V2, {"a/b/cpu.max": "40 10", "cpu.max": "30 10"}, [4, 3]),
        ("0::/../other", "/", V2, {"cpu.max": "30 10"}, []),
        ("4:cpu,cpuacct:/job\n3:cpuset:/\n0::/", "/", V1, v1_files("job", 150000), [3]),
        ("4:cpu,cpuacct:/docker/id", "/docker/id", V1, v1_files(".", 100000), [2]),
        ("4:cpu,cpuacct:/", "/", V1, v1_files(".", -1), []),
        ("4:cpu,cpuacct:/", "/", "cgroup cgroup rw,cpuset", v1_files(".", 100000), []),
        ("", "/", V2, {"cpu.max": "30 10"}, []),
    ],
)
def test_quotas_of_both_cgroup_versions(tmp_path, membership, root, filesystem, files, expected):
    lay_out_cgroups(tmp_path, membership, root, filesystem, files)
    assert list(cgroups.cpu_quotas(tmp_path)) == expected


def test_spare_memory_under_an_outer_limit_of_version_2(tmp_path):
    files = {
        "job/step/memory.max": "max\n",
        "job/memory.max": "5000\n",
        "job/memory.current": "4500\n",
        "job/memory.stat": "anon 4000\nactive_file 200\ninactive_file 300\n",
    }
    lay_out_cgroups(tmp_path, "0::/job/step", "/", V2, files)
    assert list(cgroups.spare_memory(tmp_path)) == [800]


def test_spare_memory_in_a_container_of_version_1(tmp_path):
    files = {
        "memory.limit_in_bytes": "7000\n",
        "memory.usage_in_bytes": "6000\n",
        "memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
    }
    membership = "5:cpu,cpuacct:/other\n4:memory:/docker/abc"
    lay_out_cgroups(tmp_path, membership, "/docker/abc", "cgroup cgroup rw,memory", files)
    assert list(cgroups.spare_memory(tmp_path)) == [1050]


def test_there_is_no_quota_without_proc(tmp_path):
    assert list(cgroups.cpu_quotas(tmp_path / "absent")) == []

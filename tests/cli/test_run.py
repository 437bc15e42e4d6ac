"""`gradpool run`: what it passes on, what it returns, and that it leaves nothing behind."""

import contextlib
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.ranks import PATIENCE

RUN = [sys.executable, "-m", "gradpool", "run"]

# Each rank starts a child and says so. Rank 0 then does what its input says.
WITH_CHILDREN = """
import os, signal, subprocess, sys
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "300"])
sys.stdout.write("started\\n")
exec(input()) if os.environ["RANK"] == "0" else signal.pause()
"""


@contextlib.contextmanager
def job(tmp_path, *args):
    """A running job of two ranks. On leaving, all its processes must end by themselves."""
    (script := tmp_path / "job.py").write_text(WITH_CHILDREN)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*RUN, "-n", "2", script, *args], text=True, **pipes) as launcher:
        try:
            for _ in range(2):
                assert launcher.stdout.readline()
            family = psutil.Process(launcher.pid).children(recursive=True)
            yield launcher
        finally:
            launcher.kill()
        deadline = time.monotonic() + 30
        while left := [process for process in family if running(process)]:
            assert time.monotonic() < deadline, left
            time.sleep(0.01)


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_arguments_reach_the_script_even_if_they_look_like_options(tmp_path):
    (script := tmp_path / "echo.py").write_text(
        "import os, sys; sys.stdout.write(f\"{os.environ['RANK']} {sys.argv[1:]}\\n\")"
    )
    for target in ([script], ["-m", "echo"]):
        command = [*RUN, "-n", "2", *target, "-n", "--help", "a b"]
        lines = subprocess.check_output(command, text=True, cwd=tmp_path).splitlines()
        assert sorted(lines) == [f"{rank} ['-n', '--help', 'a b']" for rank in range(2)]


def test_lines_from_different_ranks_do_not_mix(tmp_path):
    (script := tmp_path / "talk.py").write_text(
        "import os, gradpool\n"
        "rank = os.environ['RANK']\n"
        "with gradpool.Group() as group:\n"
        "    group.barrier()\n"
        "for line in range(2000):\n"
        "    print(rank, line, rank * (100_000 if line % 500 == 0 else 5))\n"
    )
    lines = subprocess.check_output([*RUN, "-n", "3", script], text=True).splitlines()
    assert len(lines) == 6000
    for rank in "012":
        assert [line for line in lines if line.startswith(rank)] == [
            f"{rank} {line} {rank * (100_000 if line % 500 == 0 else 5)}" for line in range(2000)
        ]


def test_an_unfinished_line_is_not_held_back(tmp_path):
    with job(tmp_path) as launcher:
        launcher.stdin.write("input('ready? '); print('last', end=''); os._exit(3)\n")
        launcher.stdin.flush()
        assert launcher.stdout.read(7) == "ready? "
        assert launcher.communicate("yes\n", timeout=PATIENCE)[0] == "last"


def test_a_rank_learns_that_nobody_reads_its_output(tmp_path):
    with job(tmp_path) as launcher:
        launcher.stdout.close()
        _, errors = launcher.communicate("while True: print('more')\n", timeout=PATIENCE)
        assert launcher.returncode and "BrokenPipeError" in errors


def test_sigterm_ends_a_job_whose_output_is_not_being_read(tmp_path):
    with job(tmp_path) as launcher:
        launcher.stdin.write("while True: print('x' * 100_000)\n")
        launcher.stdin.flush()
        assert launcher.stdout.read(1) == "x"
        launcher.terminate()
        assert launcher.wait(PATIENCE) == 128 + signal.SIGTERM


@pytest.mark.parametrize(("args", "message"), [("2 absent.py", "absent.py"), ("0 a.py", "--ranks")])
def test_bad_usage_is_explained(args, message):
    done = subprocess.run([*RUN, "-n", *args.split()], capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("args", "action", "status", "message"),
    [
        (["stubborn"], "sys.exit(7)", 7, "rank 0 exited with status 7"),
        ([], "os.kill(os.getpid(), 9)", 137, "rank 0 was killed by signal 9"),
    ],
)
def test_a_failing_rank_stops_the_rest(tmp_path, args, action, status, message):
    with job(tmp_path, *args) as launcher:
        _, errors = launcher.communicate(action + "\n", timeout=PATIENCE)
        assert launcher.returncode == status and message in errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_launcher_ends_every_process(tmp_path, number):
    with job(tmp_path) as launcher:
        launcher.send_signal(number)
        assert launcher.wait(PATIENCE) == (-number if number == signal.SIGKILL else 128 + number)


@pytest.mark.parametrize(
    ("quota", "variables", "shares"),
    [
        ([], {}, ("4", "4")),
        ([6], {}, ("3", "3")),
        ([1], {}, ("1", "1")),
        ([], {"OMP_NUM_THREADS": "2"}, ("2", "2")),
        ([], {"OMP_NUM_THREADS": "16"}, ("16", "4")),
        ([2], {"GRADPOOL_NUM_THREADS": "5"}, ("1", "5")),
    ],
)
def test_two_ranks_share_eight_cores_or_a_quota(tmp_path, quota, variables, shares):
    launcher = f"""
import os
for name in ("OMP_NUM_THREADS", "GRADPOOL_NUM_THREADS"):
    os.environ.pop(name, None)
import gradpool as gp
from gradpool._base import cgroups, runtime
from gradpool._cli import main
os.sched_getaffinity, cgroups.cpu_quotas = lambda _: range(8), lambda: {quota}
os.environ.update({variables})
gp.set_num_threads(8)
runtime.read_environment()
main()
"""
    rank = "import os; print(os.environ['OMP_NUM_THREADS'], os.environ['GRADPOOL_NUM_THREADS'])"
    (script := tmp_path / "rank.py").write_text(rank)
    command = [sys.executable, "-c", launcher, "run", "-n", "2", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout.splitlines() == [" ".join(shares)] * 2, done.stderr

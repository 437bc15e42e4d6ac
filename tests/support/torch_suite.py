"""Runs the tests that torch ships for its distributed backends, on the "gradpool" backend.

    PYTHONPATH=tests python -m support.torch_suite [TEST...]

torch chooses the tests as it would for Gloo, and those that want GPUs are given the CPU. A test
that fails is tried on Gloo, and counts against gradpool only if it passes there. This module
changes torch as it is imported, so it needs a process of its own.
"""

import collections
import contextlib
import datetime
import functools
import multiprocessing.connection
import os
import pathlib
import sys
import tempfile
import time
import traceback
import unittest
import warnings

import torch
import torch._dynamo  # here, or each rank's first optimizer would import it
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradpool.torch  # noqa: F401

SIZE = 3
SECONDS = 120  # for one test
SKIPPED = 77  # a rank's exit status
LEFT_OUT = {
    "test_ddp_uneven_inputs",  # takes many minutes on any backend
    # These compare the text of Gloo's errors. Ours name the late ranks in other words.
    "test_monitored_barrier_failure_order",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_subgroup",
    "test_monitored_barrier_wait_all_ranks",
}

warnings.simplefilter("ignore")
os.environ.update(
    BACKEND="gloo", WORLD_SIZE=str(SIZE), INIT_METHOD="file://", GLOO_SOCKET_IFNAME="lo"
)


def import_suite():
    from torch.testing._internal import common_distributed as conditions

    conditions.skip_if_no_gpu = conditions.skip_if_small_worldsize = lambda test: test
    conditions.skip_if_lt_x_gpu = lambda *args, **kwargs: conditions.skip_if_no_gpu
    from torch.testing._internal.distributed import distributed_test

    distributed_test.PROFILING_SUPPORTED_BACKENDS.append("gradpool")
    distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("gradpool")
    distributed_test.init_multigpu_helper = lambda size, _: {rank: [rank] for rank in range(size)}
    return distributed_test


suite = import_suite()


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def _barrier(self, wait_for=None, timeout=None):
        """torch's own polls ten times a second, which would be most of the run."""
        self.barriers += 1
        key = f"barrier {self.barriers}"
        if self.store.add(key, 1) == (wait_for or dist.get_world_size()):
            self.store.set(f"{key} is open", "")
        self.store.wait([f"{key} is open"])


class CpuForGpu(torch.overrides.TorchFunctionMode):
    """Answers each request for a GPU with the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].clone()
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        if function in (torch.Tensor.to, torch._C._nn._parse_to):
            args = ["cpu" if type(each) in (int, str, torch.device) else each for each in args]
        return function(*args, **kwargs)

    def __enter__(self):
        torch.cuda.set_device = lambda device: None
        torch.cuda.synchronize = lambda device=None: None
        torch.cuda.current_device = lambda: 0
        construct = DistributedDataParallel.__init__

        def on_the_cpu(self, module, device_ids=None, output_device=None, **options):
            construct(self, module, **options)

        DistributedDataParallel.__init__ = on_the_cpu
        return super().__enter__()


def rank_main(name, backend, rank, folder):
    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ["TEMP_DIR"] = tempfile.tempdir = str(folder)
    suite.INIT_METHOD = f"file://{folder}/again"
    if "accumulate_gradients" not in name:  # which build their model only for names they know
        suite.BACKEND = backend
    test = Tests(name)
    test.rank, test.file_name, test.barriers = rank, str(folder / "group"), 0
    test.store = dist.FileStore(str(folder / "barriers"))
    timeout = datetime.timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, SECONDS / 2))
    try:
        dist.init_process_group(backend, test.init_method, timeout, SIZE, rank)
        test._barrier()
        torch.manual_seed(0)
        with CpuForGpu():
            getattr(test, name)()
        test.barriers = -2  # the same on every rank, whatever groups the test had
        test._barrier(SIZE)
        dist.destroy_process_group()
    except (unittest.SkipTest, SystemExit):
        os._exit(SKIPPED)
    except Exception:
        print(f"rank {rank}: {traceback.format_exc()}", flush=True)
        os._exit(1)


def run(name, backend):
    """Whether a test "passed", "failed" or was "skipped", and what its ranks printed."""
    if getattr(getattr(Tests, name), "__unittest_skip__", False):
        return "skipped", ""
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "output").touch()
        (folder / "test_dir").mkdir()
        running, status = {}, 0
        for rank in range(SIZE):
            arguments = name, backend, rank, folder
            process = multiprocessing.get_context("fork").Process(target=rank_main, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            running[process.sentinel] = process
        while running and status == 0:
            if ended := multiprocessing.connection.wait(running, SECONDS):
                (process := running.pop(ended[0])).join()
            status = process.exitcode if ended else "a hang"
        outcome = {0: "passed", SKIPPED: "skipped"}.get(status, "failed")
        return outcome, f"{(folder / 'output').read_text(errors='replace')}ended with {status}"


def main(names):
    torch.set_num_threads(1)
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # no C++ to compile
    every = [name for name in dir(Tests) if name.startswith("test_") and name not in LEFT_OUT]
    counts = collections.Counter()
    for name in names or every:
        start = time.monotonic()
        outcome, printed = run(name, "gradpool")
        if outcome == "failed" and run(name, "gloo")[0] != "passed":
            outcome = "failed on Gloo too"
        counts[outcome] += 1
        print(f"{name}: {outcome} in {time.monotonic() - start:.1f} s", flush=True)
        if outcome == "failed" or (names and outcome != "passed"):
            print(printed, flush=True)
    print(f"torch {torch.__version__}:", ", ".join(f"{n} {each}" for each, n in counts.items()))
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""`gradpool demo`: worker processes train a classifier. This process is their server."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import click
import msgspec

from .._base.runtime import simd_level
from .._demo import digits, elastic
from .._demo.training import EPOCHS, STEPS_PER_EPOCH
from .._demo.workspace import Workspace
from .._server.net.endpoint import serve
from .._server.parameter_server import ParameterServer
from .._training.strategies.choice import SERVER_STRATEGIES, GradientSyncStrategy, choose
from .failures import TerseCommand
from .run.launch import guarded_group, launch
from .run.replacements import Replacements

_MOST_WORKERS = 64  # each needs an image for every batch of an epoch
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


@click.command(cls=TerseCommand)
@click.option(
    "--strategy",
    show_default="parameter_server, or all_reduce with --kill",
    help="all_reduce, parameter_server, hierarchical, asynchronous or auto.",
)
@click.option(
    "--workers",
    type=click.IntRange(1, _MOST_WORKERS),
    default=4,
    show_default=True,
    help="How many worker processes.",
)
@click.option(
    "--kill",
    is_flag=True,
    help="Kill a worker halfway with SIGKILL, carry on, and check that every batch counted once.",
)
@click.option(
    "--watch", is_flag=True, help="As --kill, but slowly, and with the URL of a live page first."
)
@click.option("--json", "as_json", is_flag=True, help="End with the result as one line of JSON.")
@click.option(
    "--plot",
    "plot_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Draw the learning curves into this file.",
)
def demo(
    strategy: str | None,
    workers: int,
    kill: bool,
    watch: bool,
    as_json: bool,
    plot_path: Path | None,
) -> None:
    """Train a classifier of handwritten digits in several processes."""
    began, kill = time.monotonic(), kill or watch
    chosen = _strategy(strategy, workers, kill)
    if watch:
        from .watch import web  # noqa: F401 (names a missing extra before any training)
    if plot_path is not None:
        from .._demo import plot

        plot.check_path(plot_path)
    train, test = digits.load()
    title = f"{chosen.value}, {workers} worker{'s' if workers > 1 else ''}"
    click.echo(f"Training on {len(train.labels):,} handwritten digits: {title}", err=True)

    with tempfile.TemporaryDirectory(prefix="gradpool-demo-") as folder:
        workspace = Workspace(folder)
        workspace.prepare(train, test)
        if status := _run_workers(folder, chosen, workers, kill, watch):
            sys.exit(status)
        reports = workspace.reports()
        audit = elastic.audit(workspace.ledgers(), train) if kill else None

    accuracy, seconds = reports[-1].test_accuracy, round(time.monotonic() - began, 2)
    if plot_path is not None:
        killed_at = elastic.KILL_STEP / STEPS_PER_EPOCH if kill else None
        plot.draw(reports, f"Handwritten digits: {title}, {accuracy:.1%}", plot_path, killed_at)
    if as_json:
        result = {"strategy": chosen.value, "workers": workers, "test_accuracy": accuracy}
        if audit is not None:
            result["kill"] = msgspec.to_builtins(audit) | {"exact": audit.exact}
        click.echo(json.dumps(result | {"simd": simd_level(), "seconds": seconds}))
    else:
        if audit is not None:
            click.echo(_account(audit))
        click.echo(
            f"Accuracy on {len(test.labels)} held-out images: {accuracy:.1%}, "
            f"in {seconds:.1f} s with {simd_level()} kernels"
        )
    if audit is not None and not audit.exact:
        raise click.ClickException("the check failed: not every batch counted exactly once")
    if watch and sys.stdout.isatty():
        click.echo("The page stays open until Ctrl-C.", err=True)
        with contextlib.suppress(KeyboardInterrupt):
            signal.pause()


def _strategy(name: str | None, workers: int, kill: bool) -> GradientSyncStrategy:
    """The strategy that the flags ask for. Raises if they do not go together."""
    if name is None:
        name = "all_reduce" if kill else "parameter_server"
    try:
        chosen = choose(name, ["this host"] * workers, has_server=False)
    except ValueError as error:
        raise click.UsageError(f"--{error}") from None
    if kill and chosen in SERVER_STRATEGIES:
        raise click.UsageError(
            f"--strategy {chosen.value} does not go with --kill, whose job is elastic; "
            "choose all_reduce, hierarchical or auto"
        )
    if kill and workers < 2:
        raise click.UsageError("--kill needs --workers 2 or more, so that one is left to carry on")
    return chosen


def _run_workers(
    folder: str, strategy: GradientSyncStrategy, workers: int, kill: bool, watch: bool = False
) -> int:
    """Returns the job's exit status."""
    workspace = Workspace(folder)
    command = [sys.executable, "-P", "-m", "gradpool._demo", folder, strategy.value]
    with contextlib.ExitStack() as servers:
        addresses = servers.enter_context(_server(strategy, workers))
        loss = servers.enter_context(_PlannedLoss(workers, workspace)) if kill else None
        if watch and loss is not None:
            servers.enter_context(_watcher(loss.address))
            click.get_current_context().with_resource(servers.pop_all())  # to outlast the job
        servers.enter_context(_progress(workspace))
        command += ["--watch"] if watch else ["--kill"] if kill else addresses
        return launch(workers, command, name="demo", variables=_ONE_THREAD, replacements=loss)


class _PlannedLoss(Replacements):
    """Serves the elastic job, and replaces nobody. Any failure but the planned kill ends it."""

    def __init__(self, ranks: int, workspace: Workspace) -> None:
        super().__init__(ranks)
        self._workspace = workspace

    def judge(self, pid: int, *, replacement: bool) -> Literal["ignore", "stop"]:
        return "ignore" if pid == self._workspace.killed_pid() else "stop"


def _account(audit: elastic.Audit) -> str:
    """The kill, the pause and the checks, in words."""
    return (
        f"Rank 0 (pid {audit.killed_pid}) was killed with SIGKILL after {elastic.KILL_STEP} steps, "
        "holding its share of a batch\n"
        f"The remaining {audit.survivors} carried on after {audit.pause_seconds * 1e3:.0f} ms; "
        f"an ordinary step takes {audit.step_seconds * 1e3:.1f} ms\n"
        f"{'Every batch counted once' if audit.exact else 'NOT every batch counted once'}:\n"
        f"  batches applied                              {audit.batches} of {elastic.STEPS}\n"
        f"  images lost or repeated in an epoch          {audit.miscounted_images}\n"
        f"  weights' distance from a run in one process  {audit.weight_gap:.0e} "
        f"(limit {elastic.TOLERANCE:.0e})"
    )


@contextlib.contextmanager
def _server(strategy: GradientSyncStrategy, workers: int) -> Iterator[list[str]]:
    """The address of a server, in a list that is empty if the strategy has no use for one."""
    quorums = {GradientSyncStrategy.PARAMETER_SERVER: workers, GradientSyncStrategy.ASYNCHRONOUS: 1}
    if strategy not in quorums:
        yield []
        return
    server = ParameterServer(num_nodes=workers, expected_updates_per_round=quorums[strategy])
    with serve(server) as endpoint:
        yield [endpoint.address]


@contextlib.contextmanager
def _watcher(address: str) -> Iterator[None]:
    """Runs `gradpool watch`, and passes its URL on."""
    command = [sys.executable, "-P", "-m", "gradpool", "watch", address]
    with guarded_group() as group:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=group)
        with process:
            try:
                assert process.stdout is not None
                if not (url := process.stdout.readline().strip()):
                    sys.exit(1)  # it has said why
                click.echo(url)
                yield
            finally:
                process.kill()


@contextlib.contextmanager
def _progress(workspace: Workspace) -> Iterator[None]:
    """A bar on stderr that follows the workers' reports."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    columns = "epoch", MofNCompleteColumn(), BarColumn(), "{task.description}"
    bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False)
    task, done = bar.add_task("starting the workers", total=EPOCHS), threading.Event()

    def follow() -> None:
        finished = False
        while not finished:
            finished = done.wait(0.1)
            for latest in workspace.reports()[-1:]:
                text = f"loss {latest.train_loss:.3f}, held out {latest.test_accuracy:.1%}"
                bar.update(task, completed=latest.epoch, description=text, refresh=True)

    with bar:
        follower = threading.Thread(target=follow, name="gradpool-progress", daemon=True)
        follower.start()
        try:
            yield
        finally:
            done.set()
            follower.join()

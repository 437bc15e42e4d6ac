"""`gradpool demo`: worker processes train a classifier. This process is their server."""

import contextlib
import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import click

from .._base.runtime import simd_level
from .._demo import digits
from .._demo.training import EPOCHS
from .._demo.workspace import Workspace
from .._server.endpoint import serve
from .._server.parameter_server import ParameterServer
from .._training.strategies.choice import GradientSyncStrategy, choose
from .failures import TerseCommand
from .run import launch

_MOST_WORKERS = 64  # each needs an image for every batch of an epoch
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


@click.command(cls=TerseCommand)
@click.option(
    "--strategy",
    default="parameter_server",
    show_default=True,
    help="all_reduce, parameter_server, hierarchical, asynchronous or auto.",
)
@click.option(
    "--workers",
    type=click.IntRange(1, _MOST_WORKERS),
    default=4,
    show_default=True,
    help="How many worker processes.",
)
@click.option("--json", "as_json", is_flag=True, help="End with the result as one line of JSON.")
@click.option(
    "--plot",
    "plot_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Draw the learning curves into this file.",
)
def demo(strategy: str, workers: int, as_json: bool, plot_path: Path | None) -> None:
    """Train a classifier of handwritten digits in several processes."""
    began = time.monotonic()
    try:
        chosen = choose(strategy, ["this host"] * workers, has_server=False)
    except ValueError as error:
        raise click.UsageError(f"--{error}") from None
    if plot_path is not None:
        from .._demo import plot

        plot.check_path(plot_path)
    train, test = digits.load()
    title = f"{chosen.value}, {workers} worker{'s' if workers > 1 else ''}"
    click.echo(f"Training on {len(train.labels):,} handwritten digits: {title}", err=True)

    with tempfile.TemporaryDirectory(prefix="gradpool-demo-") as folder:
        workspace = Workspace(folder)
        workspace.prepare(train, test)
        with _server(chosen, workers) as addresses, _progress(workspace):
            worker = [sys.executable, "-P", "-m", "gradpool._demo", folder, chosen.value]
            status = launch(workers, [*worker, *addresses], name="demo", variables=_ONE_THREAD)
        if status:
            sys.exit(status)
        reports = workspace.reports()

    accuracy, seconds = reports[-1].test_accuracy, round(time.monotonic() - began, 2)
    if plot_path is not None:
        plot.draw(reports, f"Handwritten digits: {title}, {accuracy:.1%}", plot_path)
    if as_json:
        result = {"strategy": chosen.value, "workers": workers, "test_accuracy": accuracy}
        click.echo(json.dumps(result | {"simd": simd_level(), "seconds": seconds}))
    else:
        click.echo(
            f"Accuracy on {len(test.labels)} held-out images: {accuracy:.1%}, "
            f"in {seconds:.1f} s with {simd_level()} kernels"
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

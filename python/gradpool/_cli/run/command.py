"""`gradpool run`: its flags, and what they ask of `launch`."""

import contextlib
import os
import re
import sys

import click

from ..failures import TerseCommand
from ..stopping import stop_signals
from .launch import GRACE_SECONDS, launch
from .lines import WholeLines
from .replacements import Replacements

_USAGE = "gradpool run -n 2 train.py [ARGS]"
_REMEDIES = {
    r"Missing option|'-n' / '--ranks'|option\W+--(np|num|workers)": (
        f"give the number of ranks with -n, before the script, as in `{_USAGE}`"
    ),
    r"Missing argument": f"name the script, as in `{_USAGE}`",
}


def _check_script(context: click.Context, _: click.Parameter, script: str) -> str:
    if not context.params.get("module"):
        if re.fullmatch(r"python[\d.]*|torchrun", os.path.basename(script)):
            raise click.UsageError(
                f"gradpool run starts Python itself, so leave out {script!r}, as in `{_USAGE}`"
            )
        if not os.path.exists(script):
            raise click.BadParameter(f"{script!r} does not exist", param_hint="SCRIPT")
    return script


@click.command(
    cls=TerseCommand, remedies=_REMEDIES, context_settings={"allow_interspersed_args": False}
)
@click.option("-n", "--ranks", type=click.IntRange(min=1), required=True, help="How many ranks.")
@click.option("-m", "--module", is_flag=True, help="Run SCRIPT as a module, like python -m.")
@click.option("--elastic", is_flag=True, help="Run a gp.Elastic() job, replacing ranks that die.")
@click.option(
    "--server",
    metavar="HOST:PORT",
    help="With --elastic, the server whose job to join. By default $GRADPOOL_SERVER, or a new one.",
)
@click.argument("script", callback=_check_script)
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    ranks: int, module: bool, elastic: bool, server: str | None, script: str, args: tuple[str, ...]
) -> None:
    """Run a Python script as N ranks on this machine.

    \b
      gradpool run -n 4 train.py --epochs 3

    The ranks get free ports and torchrun's variables, so torch.distributed works too. Unless they
    are set, $OMP_NUM_THREADS and $GRADPOOL_NUM_THREADS divide the cores, or the cgroup's quota,
    among them. They share stdout a whole line at a time. Piped input goes to rank 0, and no rank
    can read the terminal.

    When a rank fails, the rest get SIGTERM, then SIGKILL after 3 s, and its exit status is
    returned. Ctrl-C and SIGTERM are passed on in the same way. The ranks and their children end
    with this command, even if it gets SIGKILL.

    With --elastic a rank that fails is replaced instead, for as long as the job gets further, and
    the status is 0 only if the job's rank 0 finished its program.
    """
    command = [sys.executable, "-m" if module else "--", script, *args]
    if server is not None and not elastic:
        raise click.UsageError("--server needs --elastic")
    server = server or os.environ.get("GRADPOOL_SERVER") or None
    with Replacements(ranks, server) if elastic else contextlib.nullcontext() as replacements:
        if replacements is not None and server is None:
            click.echo(f"gradpool run: the job's server is at {replacements.address}", err=True)
        if os.isatty(1):  # Python writes to a terminal a line at a time anyway
            sys.exit(launch(ranks, command, replacements=replacements))
        lines, unbuffered = WholeLines(), [command[0], "-u", *command[1:]]
        status = launch(ranks, unbuffered, lines=lines, replacements=replacements)
    lines.finish(GRACE_SECONDS / ranks if status - 128 in stop_signals() else None)
    sys.exit(status)

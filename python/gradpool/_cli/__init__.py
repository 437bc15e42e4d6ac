"""The `gradpool` command. Each subcommand imports what is heavy only when it runs."""

import click

from .._base.wording import printable
from . import demo
from .export.command import export as export_command
from .failures import Misuse
from .monitor.status import status
from .run.command import run as run_command
from .serve.command import serve as serve_command
from .token import token
from .watch.command import watch


class _Commands(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name.endswith(".py") and not ctx.resilient_parsing:
            raise Misuse(f"to start a script, use `gradpool run -n 2 {printable(cmd_name)}`")
        return super().get_command(ctx, cmd_name)


@click.group(
    cls=_Commands,
    commands=[demo.demo, export_command, run_command, serve_command, status, token, watch],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="gradpool")
def main() -> None:
    """A parameter server and gradient synchronisation library."""

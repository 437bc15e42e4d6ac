"""The `gradpool` command. Each subcommand imports what is heavy only when it runs."""

import click

from . import access, demo
from .export.command import export as export_command
from .monitor.status import status
from .run.command import run as run_command
from .serve.command import serve as serve_command


@click.group(
    commands=[access.token, demo.demo, export_command, run_command, serve_command, status],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="gradpool")
def main() -> None:
    """A parameter server and gradient synchronisation library."""

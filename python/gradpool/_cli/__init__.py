"""The `gradpool` command. Each subcommand imports what is heavy only when it runs."""

import click

from .access import token
from .demo import demo
from .export.command import export
from .monitor.status import status
from .run.command import run
from .serve.command import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gradpool")
def main() -> None:
    """A parameter server and gradient synchronisation library."""


main.add_command(demo)
main.add_command(export)
main.add_command(run)
main.add_command(serve)
main.add_command(status)
main.add_command(token)

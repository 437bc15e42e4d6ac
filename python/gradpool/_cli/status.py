"""`gradpool status`: what a server is doing."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator

import click

from .._base import checks
from .._base.wording import printable
from .._client.client import ParameterServerClient
from .._protocol.stats import ParameterServerStats
from ..errors import ServerRestartedError, ServerUnavailableError, TimeoutError
from . import access
from .failures import TerseCommand


@click.command(cls=TerseCommand, wording={"token=": "--token-file", "tls=": "--tls"})
@click.argument("address")
@click.option("--watch", is_flag=True, help="Refresh until Ctrl-C, through restarts too.")
@click.option("--json", "as_json", is_flag=True, help="Print the stats as one line of JSON.")
@click.option(
    "--interval", default=1.0, show_default=True, help="Seconds between refreshes of --watch."
)
@click.option("--timeout", default=3.0, show_default=True, help="Seconds to wait for the server.")
@access.token_file
@click.option("--tls", is_flag=True, help="Connect with TLS, trusting the system's authorities.")
@click.option("--tls-ca", type=access.FILE, help="Connect with TLS, trusting this authority.")
@click.option("--tls-cert", type=access.FILE, help="A PEM certificate, for mutual TLS.")
@access.tls_key
def status(
    address: str,
    watch: bool,
    as_json: bool,
    interval: float,
    timeout: float,
    token_file: str | None,
    tls: bool,
    tls_ca: str | None,
    tls_cert: str | None,
    tls_key: str | None,
) -> None:
    """Show the version, the open round, the traffic and the workers of the server at ADDRESS.

    For shards, give one address for that shard alone, or all of them in order, joined by commas.
    """
    checks.number("--interval", interval, above=0, at_most=86400)
    with ParameterServerClient(
        [each.strip() for each in address.split(",")],
        token=access.read_token(token_file),
        tls=access.client_tls(tls, tls_ca, tls_cert, tls_key),
        transport="tcp",
        timeout=checks.number("--timeout", timeout, above=0),
        connect_timeout=timeout,
    ) as client:
        readings = _watch(client, interval) if watch else iter([client.get_server_stats()])
        with contextlib.suppress(KeyboardInterrupt):  # how a watch ends
            if as_json:
                _print_json(readings)
            else:
                from .status_table import show

                show(address, readings, live=watch)


def _watch(client: ParameterServerClient, interval: float) -> Iterator[ParameterServerStats | str]:
    """The stats at each interval, or why there are none."""
    while True:
        try:
            yield client.get_server_stats()
        except ServerRestartedError:
            continue
        except (ServerUnavailableError, TimeoutError) as error:
            yield printable(str(error))
        time.sleep(interval)


def _print_json(readings: Iterator[ParameterServerStats | str]) -> None:
    for reading in readings:
        if isinstance(reading, str):
            click.echo(reading, err=True)
        else:
            click.echo(json.dumps(dataclasses.asdict(reading)))

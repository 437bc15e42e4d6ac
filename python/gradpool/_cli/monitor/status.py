"""`gradpool status`: what a server is doing, or what it had done when it saved a checkpoint."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from ..._base import checks
from ..._base.wording import printable, quoted
from ..._client.client import Visitor
from ..._protocol.stats import ParameterServerStats
from ..._server.parameter_server import load_to_read
from ..._server.report import stats_of
from ..._server.storage.bucket.store import is_url
from ..._server.storage.checkpoint import read_manifest
from ..._transport.address import suggested_address
from ...errors import ServerRestartedError, ServerUnavailableError, TimeoutError
from .. import access
from ..failures import TerseCommand


@click.command(cls=TerseCommand, wording=access.CLIENT_WORDING, remedies=access.CLIENT_REMEDIES)
@click.argument("address")
@click.option("--watch", is_flag=True, help="Refresh until Ctrl-C, through outages and restarts.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print gp.ParameterServerStats as a line of JSON."
)
@click.option(
    "--interval", default=1.0, show_default=True, help="Seconds between refreshes of --watch."
)
@click.option("--timeout", default=3.0, show_default=True, help="Seconds to wait for an answer.")
@access.client_options
def status(
    address: str, watch: bool, as_json: bool, interval: float, timeout: float, **flags: Any
) -> None:
    """Show what the server at ADDRESS is doing.

    That is its version, open round, traffic and workers, with the reason for each one's latest
    refusal. If not all the workers fit, the lost and the awaited ones are shown.

    For shards, give one address for that shard alone, or all of them in order, joined by commas,
    for the lowest version and the sums of bytes and memory. For a checkpoint or its URL, it
    shows what a server would resume with, the journal included.
    """
    checks.number("--interval", interval, above=0, at_most=86400)
    if os.path.isfile(address) or ":" not in address or is_url(address):
        _show(address, lambda: _saved_stats(address), watch, interval, as_json)
        return
    with Visitor(
        [each.strip() for each in address.split(",")],
        transport="tcp",
        timeout=checks.number("--timeout", timeout, above=0),
        connect_timeout=timeout,
        **access.client_credentials(**flags),
    ) as client:
        _show(address, client.get_server_stats, watch, interval, as_json)


def _show(
    title: str,
    read: Callable[[], ParameterServerStats],
    watch: bool,
    interval: float,
    as_json: bool,
) -> None:
    readings = _watch(read, interval) if watch else iter([read()])
    with contextlib.suppress(KeyboardInterrupt):  # how a watch ends
        if as_json:
            _print_json(readings)
        else:
            from .status_table import show

            show(title, readings, live=watch)


def _saved_stats(path: str) -> ParameterServerStats:
    """The stats of a server that had just loaded this checkpoint."""
    if is_url(path):
        return load_to_read(path).stats()
    if not os.path.lexists(path):
        raise ValueError(
            f"malformed address {quoted(path)}: it is neither host:port nor a file"
            + suggested_address(path)
        )
    manifest = read_manifest(path, verify=True)
    if manifest.journal is not None and manifest.journal.required:  # so the manifest may be behind
        return load_to_read(path).stats()
    return stats_of(manifest.capture())


def _watch(
    read: Callable[[], ParameterServerStats], interval: float
) -> Iterator[ParameterServerStats | str]:
    """The stats at each interval, or why there are none."""
    while True:
        try:
            yield read()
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

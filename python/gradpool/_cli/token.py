"""`gradpool token`: a new root token, or one derived from it."""

import datetime
import os
import re
import secrets

import click

from .._transport import Credentials
from .._transport.tokens import derive_token
from . import access
from .failures import TerseCommand

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _duration(text: str) -> datetime.timedelta:
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)([smhdw])", text)
    if match is None or not float(match[1]):
        raise ValueError(f"{text!r} is not a length of time such as 90s, 15m, 12h, 30d or 2w")
    return datetime.timedelta(**{_UNITS[match[2]]: float(match[1])})


@click.command(
    cls=TerseCommand,
    wording={"max_weight": "--max-weight", "worker_id": "--worker"},
    remedies=access.TOKEN_REMEDY,
)
@click.option("--worker", type=int, metavar="ID", help="May pull, and contribute under this id.")
@click.option(
    "--observer", is_flag=True, help="May see the status and the dashboard, but no tensor."
)
@click.option("--max-weight", type=float, help="The most that the worker's contribution may weigh.")
@click.option(
    "--expires", type=_duration, metavar="TIME", help="How long it lasts, as in 12h or 30d."
)
@access.token_file
def token(
    worker: int | None,
    observer: bool,
    max_weight: float | None,
    expires: datetime.timedelta | None,
    token_file: str | None,
) -> None:
    """Print a new token of 256 random bits, or derive one that may do less.

    Give a new token to the server and to every process that you trust, as $GRADPOOL_TOKEN or in a
    --token-file. It decides who gets in, and encrypts the traffic. Whitespace around it and a
    byte-order mark are ignored.

    With --worker or --observer, the token is derived from that one, and is used in its place. The
    server need not be told.
    """
    if worker is None and not observer:
        if (max_weight, expires, token_file) != (None, None, None):
            raise click.UsageError("say whose token to derive, with --worker ID or --observer")
        return click.echo(secrets.token_hex(32))
    if worker is not None and observer:
        raise click.UsageError("--observer contradicts --worker")
    root = os.fsdecode(Credentials.of(access.read_token(token_file), None).token)
    if not root:
        raise click.UsageError("give the server's token, in $GRADPOOL_TOKEN or a --token-file")
    click.echo(derive_token(root, worker_id=worker, max_weight=max_weight, expires=expires))

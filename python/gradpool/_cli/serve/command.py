"""`gradpool serve`: a server as a process of its own."""

import contextlib
import functools
import json
import logging
import os
import resource
import secrets
import shlex
import time
from collections.abc import Iterator, Mapping
from typing import Any

import click

from ..._server import keeping
from ..._server.net.endpoint import Endpoint
from ..._server.parameter_server import ParameterServer, coordinator_of, resume
from ..._server.storage.checkpoint import resolve
from ..._server.storage.destination import is_reserved
from ..._transport import Address, Credentials
from ...errors import CheckpointError
from .. import access
from ..stopping import StopRequest
from . import guidance, initial, round_log, settings

_log = logging.getLogger("gradpool.server")

_POLL_SECONDS = 0.2


@click.command(cls=guidance.SectionedCommand, wording=guidance.WORDING, remedies=guidance.REMEDIES)
@click.option(
    "--bind",
    type=Address.parse,
    default="127.0.0.1:0",
    show_default=True,
    metavar="HOST:PORT",
    help="Where to listen. Port 0 takes a free one. For other machines, give 0.0.0.0:PORT and a "
    "token.",
)
@click.option(
    "--checkpoint",
    type=click.Path(dir_okay=False),
    metavar="FILE|URL",
    help="Keep the job in this file, or under an s3://, gs://, az:// or file:// prefix, and resume "
    "from it if it exists. A cloud's URL needs the cloud extra. Without it, a model that "
    "has stepped is saved once a minute to a new private file in $XDG_STATE_HOME/gradpool or "
    "~/.local/state/gradpool, which the log names.",
)
@click.option("--no-checkpoint", is_flag=True, help="Save nothing.")
@click.option(
    "--checkpoint-every",
    type=click.IntRange(min=1),
    metavar="N",
    help="Also save it at each multiple of N versions.",
)
@click.option(
    "--journal/--no-journal",
    default=None,
    help="Sync every change beside --checkpoint before any client sees it, so that a kill loses "
    "nothing (default), or only save once a minute.",
)
@click.option(
    "--standby",
    is_flag=True,
    help="If another server holds the URL, follow its journal, and take over when it stops. Give "
    "clients both addresses, as 'a:5000|b:5000'.",
)
@click.option(
    "--takeover-after",
    type=float,
    metavar="SECONDS",
    help="Replace the URL's holder once it has been silent this long.  [default: 10]",
)
@click.option(
    "--init",
    multiple=True,
    metavar="FILE",
    help="An .npz (in its own order), a .safetensors (sorted by dtype and name), a Hugging Face "
    "folder or index, or a checkpoint's parameters. Never a pickle. Repeatable, if no name is in "
    "two files. On resuming it is only compared. Without it, a worker gives the model.",
)
@click.option(
    "--skip",
    "skipped",
    multiple=True,
    metavar="PATTERN",
    help="Tensors in --init to leave out, such as 'cls.*'. Repeatable.",
)
@click.option(
    "--buffer",
    "buffers",
    multiple=True,
    metavar="PATTERN",
    help="Float tensors in --init that no optimizer touches, in place of those whose names end in "
    "running_mean or running_var. Repeatable.",
)
@settings.options
@access.token_file
@click.option(
    "--deny-worker",
    "denied",
    type=click.IntRange(min=0),
    multiple=True,
    metavar="ID",
    help="Refuse this worker's tokens, and let rounds go on without it. Repeatable.",
)
@click.option("--insecure", is_flag=True, help="Without a token, admit any user and any host.")
@click.option("--tls-cert", type=access.FILE, help="Serve TLS with this PEM certificate chain.")
@access.tls_key
@access.no_tls
@click.option(
    "--tls-client-ca",
    type=access.FILE,
    help="Admit only clients with a certificate from this authority.",
)
@click.option(
    "--metrics",
    type=Address.parse,
    metavar="HOST:PORT",
    help="Serve Prometheus metrics here, with neither token nor TLS, and print their URL. Each "
    "explains itself there. Needs the metrics extra.",
)
@click.option(
    "--round-log",
    "round_log_path",
    type=click.Path(dir_okay=False),
    help="Append a line of JSON to this file for each round, as watch_rounds() gives them. "
    "It is not synced, so a kill can cost its last lines.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
    help="For the log on stderr. warning adds lost workers and refused connections; info, workers' "
    "comings and goings, refused pushes and saves; debug, stale pushes and why connections ended.",
)
def serve(
    bind: Address,
    checkpoint: str | None,
    no_checkpoint: bool,
    checkpoint_every: int | None,
    journal: bool | None,
    standby: bool,
    takeover_after: float | None,
    init: tuple[str, ...],
    skipped: tuple[str, ...],
    buffers: tuple[str, ...],
    token_file: str | None,
    denied: tuple[int, ...],
    insecure: bool,
    tls_cert: str | None,
    tls_key: str | None,
    no_tls: bool,
    tls_client_ca: str | None,
    metrics: Address | None,
    round_log_path: str | None,
    log_level: str,
    **flags: Any,
) -> None:
    """Run a parameter server.

    This one takes an AdamW step whenever four workers have pushed. After a stop or a kill, the same
    command resumes with nothing lost:

    \b
      gradpool serve --bind 127.0.0.1:5000 --checkpoint job.safetensors \\
          --workers 4 --optimizer adamw --lr 3e-4

    It prints "listening on HOST:PORT" when ready. SIGTERM, SIGHUP or Ctrl-C saves and exits with 0,
    and further signals cannot cut the save short. A mistake or a failed save exits with 1 or 2.

    On resuming, each flag overrides that one saved setting, and "none" clears it. The log gives the
    settings in effect.
    """
    stop = StopRequest()
    if checkpoint_every is not None and checkpoint is None:
        raise click.UsageError("--checkpoint-every needs --checkpoint")
    if journal and checkpoint is None:
        raise click.UsageError("--journal needs --checkpoint")
    if no_checkpoint and checkpoint is not None:
        raise click.UsageError("--no-checkpoint contradicts --checkpoint")
    keeping.check_options(checkpoint, journal, standby, takeover_after)
    if round_log_path is not None:
        _check_round_log(
            round_log_path, checkpoint, [*init, token_file, tls_cert, tls_key, tls_client_ca]
        )
    if (buffers or skipped) and not init:
        raise click.UsageError(f"{'--buffer' if buffers else '--skip'} needs --init")
    _raise_descriptor_limit()
    token = access.read_token(token_file)
    if (claims := Credentials.of(token, None).claims) is not None:
        raise ValueError(
            f"this is {claims.holder}'s token, with which a server would refuse all others; give "
            "it the root token, in $GRADPOOL_TOKEN or a --token-file"
        )
    tls = access.tls_argument(access.server_tls(tls_cert, tls_key, tls_client_ca), no_tls)

    flags = settings.given(flags)
    saved = checkpoint if checkpoint is not None and keeping.is_saved(checkpoint) else None
    if saved is not None:
        server = _resume(saved, flags)
    else:
        defaults = coordinator_of(ParameterServer()).settings
        server = ParameterServer(**vars(settings.override(defaults, flags)))
    if init and coordinator_of(server).state.model is None:
        initial.initialize(server, init, buffers, skipped)
    elif init and saved is not None:
        initial.check_same(server, saved, init, skipped)

    with contextlib.ExitStack() as stack:
        if metrics is not None:
            from ..monitor.metrics import exported

            metrics = stack.enter_context(exported(server.stats, metrics))
        if round_log_path is not None:
            stack.enter_context(round_log.appended(server, round_log_path))
        # Only now, so that the line about a mistake stands alone.
        logging.basicConfig(level=log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")
        stop.defer()
        unasked = checkpoint is None and not no_checkpoint
        with _other_places_offered() if unasked else contextlib.nullcontext():
            path, schedule = _new_state_file() if unasked else checkpoint, None
            if path is not None:
                schedule = keeping.keeper_for(
                    server,
                    path,
                    checkpoint_every,
                    False if unasked else journal,
                    standby=standby,
                    takeover_after=takeover_after,
                    adjust=functools.partial(settings.override, flags=flags),
                    unasked=unasked,
                )
            credentials = Credentials.of(token, tls)
            endpoint = Endpoint(server, bind, credentials, insecure, schedule, denied)
        stack.enter_context(endpoint)
        if unasked:
            bound = str(Address(bind.host, Address.parse(endpoint.address).port))
            flags_to_resume = shlex.join(["--bind", bound, "--checkpoint", str(path)])
            _log.info("will save to %r; to resume, add %s", path, flags_to_resume)
        elif saved is not None and not standby:
            _log.info("resumed from %r at version %d", saved, server.current_round())
        if not bind.port:
            _log.info(guidance.about_a_free_port(Address.parse(endpoint.address)))
        _log.info("settings: %s", json.dumps(coordinator_of(server).settings.summary()))
        click.echo(f"listening on {endpoint.address}")
        if metrics is not None:
            click.echo(f"metrics on http://{metrics}/metrics")
        while stop.received is None:
            if endpoint.wait(_POLL_SECONDS):
                return  # its journal has failed, or it was replaced, which closing it raises
        _log.info("stopping on %s", stop.received.name)


def _check_round_log(path: str, checkpoint: str | None, inputs: list[str | None]) -> None:
    path = resolve(path)
    is_input = path in (resolve(each) for each in inputs if each)
    if is_input or (checkpoint is not None and is_reserved(resolve(checkpoint), path)):
        raise click.UsageError(
            "--round-log needs a file of its own, not an input, the checkpoint or its journal"
        )


def _new_state_file() -> str:
    """A new checkpoint's path in the user's state folder. Makes all later files private."""
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    if not os.path.isabs(state):
        raise CheckpointError("there is no home folder to save in")
    folder = os.path.join(state, "gradpool")
    os.umask(0o077)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"cannot make {folder!r} to save in: {error.strerror}") from error
    return os.path.join(
        folder, f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.safetensors"
    )


@contextlib.contextmanager
def _other_places_offered() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{error}; give --checkpoint FILE, or --no-checkpoint") from error


def _resume(path: str, flags: Mapping[str, Any]) -> ParameterServer:
    server = resume(ParameterServer(), path, functools.partial(settings.override, flags=flags))
    model = coordinator_of(server).state.model
    if model is not None and flags.keys() & {"optimizer", "strategy"}:
        try:
            model.check_own_optimizer()
        except ValueError as error:
            raise ValueError(
                f"cannot resume from {path!r}: {error}; to start afresh from its parameters, "
                "give it as --init with another --checkpoint"
            ) from None
    return server


def _raise_descriptor_limit() -> None:
    """Each worker takes a few, and the usual soft limit is only 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses an unlimited one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

"""`gradpool serve`: a server as a process of its own."""

import contextlib
import functools
import json
import logging
import os
import resource
import secrets
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import click

from ..._server.net.endpoint import Endpoint
from ..._server.parameter_server import ParameterServer, checkpointer_of, coordinator_of, resume
from ..._server.storage.checkpoint import resolve
from ..._server.storage.destination import is_reserved
from ..._server.storage.schedule import Schedule
from ..._transport import Address, Credentials
from ...errors import CheckpointError
from .. import access
from ..failures import TerseCommand
from . import initial, round_log, settings

_log = logging.getLogger("gradpool.server")

_POLL_SECONDS = 0.2
_WORDING = {
    "num_nodes": "--workers",
    "expected_updates_per_round": "--quorum",
    "min_updates_per_round": "--min-updates",
    "round_timeout": "--round-timeout",
    "lost_after": "--lost-after",
    "deterministic=True": "--deterministic",
    "repeats": "--repeats",
    "clip_grad_norm": "--clip-grad-norm",
    "optimizer=": "--optimizer",
    "pass journal=False": "pass --no-journal",
    "token=": "--token-file",
    "insecure=True": "--insecure",
}


@click.command(cls=TerseCommand, wording=_WORDING)
@click.option(
    "--bind",
    type=Address.parse,
    default="127.0.0.1:0",
    show_default=True,
    metavar="ADDRESS",
    help="Where to listen. Port 0 takes a free one.",
)
@click.option(
    "--checkpoint",
    type=click.Path(dir_okay=False),
    help="Keep the job in this file, and resume from it if it exists. Without it, the model is "
    "saved once a minute to a new file in ~/.local/state/gradpool.",
)
@click.option("--no-checkpoint", is_flag=True, help="Save nothing.")
@click.option(
    "--checkpoint-every",
    type=click.IntRange(min=1),
    metavar="N",
    help="Also save it every N versions.",
)
@click.option(
    "--journal/--no-journal",
    default=None,
    help="Sync every change beside --checkpoint before any client sees it, so that a kill loses "
    "nothing (default), or only save once a minute.",
)
@click.option(
    "--init",
    multiple=True,
    metavar="FILE",
    help="The first model: .safetensors, .npz, or a Hugging Face folder or index. Repeatable. "
    "Without it, a worker gives one.",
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
    help="Float tensors in --init that no optimizer touches, such as '*.running_*'. Repeatable.",
)
@settings.options
@access.token_file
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
    metavar="ADDRESS",
    help="Serve Prometheus metrics here, without authentication.",
)
@click.option(
    "--round-log",
    "round_log_path",
    type=click.Path(dir_okay=False),
    help="Append a line of JSON to this file for each round: its contributions, refused ones too.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
    help="For the log on stderr.",
)
def serve(
    bind: Address,
    checkpoint: str | None,
    no_checkpoint: bool,
    checkpoint_every: int | None,
    journal: bool | None,
    init: tuple[str, ...],
    skipped: tuple[str, ...],
    buffers: tuple[str, ...],
    token_file: str | None,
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
    """Run a parameter server until SIGTERM or Ctrl-C, then save its checkpoint.

    It prints "listening on HOST:PORT" when ready. On resuming, each flag overrides that one saved
    setting, and "none" clears it.
    """
    stop = _Stop()
    if checkpoint_every is not None and checkpoint is None:
        raise click.UsageError("--checkpoint-every needs --checkpoint")
    if journal and checkpoint is None:
        raise click.UsageError("--journal needs --checkpoint")
    if no_checkpoint and checkpoint is not None:
        raise click.UsageError("--no-checkpoint contradicts --checkpoint")
    if round_log_path is not None:
        _check_round_log(
            round_log_path, checkpoint, [*init, token_file, tls_cert, tls_key, tls_client_ca]
        )
    if (buffers or skipped) and not init:
        raise click.UsageError(f"{'--buffer' if buffers else '--skip'} needs --init")
    _raise_descriptor_limit()
    token = access.read_token(token_file)
    tls = access.tls_argument(access.server_tls(tls_cert, tls_key, tls_client_ca), no_tls)

    flags = settings.given(flags)
    saved = checkpoint if checkpoint is not None and os.path.exists(checkpoint) else None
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
                schedule = Schedule(
                    coordinator_of(server),
                    checkpointer_of(server),
                    resolve(path),
                    checkpoint_every,
                    journal=False if unasked else journal,
                    unasked=unasked,
                )
            endpoint = Endpoint(server, bind, Credentials.of(token, tls), insecure, schedule)
        stack.enter_context(endpoint)
        if unasked:
            bound = str(Address(bind.host, Address.parse(endpoint.address).port))
            flags_to_resume = shlex.join(["--bind", bound, "--checkpoint", str(path)])
            _log.info("will save to %r; to resume, add %s", path, flags_to_resume)
        elif saved is not None:
            _log.info("resumed from %r at version %d", saved, server.current_round())
        _log.info("settings: %s", json.dumps(coordinator_of(server).settings.summary()))
        click.echo(f"listening on {endpoint.address}")
        if metrics is not None:
            click.echo(f"metrics on http://{metrics}/metrics")
        while stop.received is None:
            if endpoint.wait(_POLL_SECONDS):
                return  # its journal has failed, which closing it raises
        _log.info("stopping on %s", stop.received.name)


class _Stop:
    """A request to stop. It exits at once during start-up, while there is nothing to lose.

    Further requests are ignored, so that an impatient second Ctrl-C cannot cost the last save.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._deferred = False
        self._numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            self._numbers.append(signal.SIGHUP)
        for number in self._numbers:
            signal.signal(number, self._handle)

    def defer(self) -> None:
        """From now on, a request only sets `received`."""
        self._deferred = True

    def _handle(self, number: int, _: object) -> None:
        for each in self._numbers:
            signal.signal(each, signal.SIG_IGN)
        self.received = signal.Signals(number)
        if not self._deferred:
            sys.exit(0)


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

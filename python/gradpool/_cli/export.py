"""`gradpool export`: a server's model as a plain safetensors file."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import click
import safetensors
import safetensors.numpy

from .._base import checks
from .._base.wording import printable, quoted
from .._client.client import ParameterServerClient
from .._server.parameter_server import ParameterServer, coordinator_of
from .._server.storage import checkpoint_file
from .._tensors.arrays import Array
from .._training.names import name_in_adapter_file
from . import access
from .failures import TerseCommand
from .saved import saved_server

_ADAPTER_FILE = "adapter_model.safetensors"  # where PEFT and transformers look for an adapter


@click.command(cls=TerseCommand, wording=access.CLIENT_WORDING)
@click.argument("source")
@click.argument("file", type=click.Path(dir_okay=False))
@click.option("--timeout", default=3.0, show_default=True, help="Seconds to wait for a connection.")
@access.client_options
def export(source: str, file: str, timeout: float, **flags: Any) -> None:
    """Write the model of SOURCE to FILE as safetensors, with no optimizer state or settings.

    SOURCE is a checkpoint or a server's address. For shards, give all of theirs, joined by commas.
    """
    _check_target(file)
    parts = [source] if os.path.lexists(source) else [part.strip() for part in source.split(",")]
    files = [part for part in parts if os.path.lexists(part) or ":" not in part]
    if not files:
        timeout = checks.number("--timeout", timeout, above=0)
        credentials = access.client_credentials(**flags)
        client = ParameterServerClient(parts, connect_timeout=timeout, **credentials)
    elif files == parts:
        client = ParameterServerClient(_saved_servers(files))
    else:
        raise ValueError(f"{quoted(source)} mixes checkpoints and addresses; give one kind")
    with client:
        model = client.snapshot()
        _write(_as_adapter(model) if os.path.basename(file) == _ADAPTER_FILE else model, file)
        click.echo(f"wrote {len(model)} tensors of version {model.version} to {printable(file)}")


def _check_target(path: str) -> None:
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise ValueError(f"{path!r} is not a regular file")
    with (
        contextlib.suppress(safetensors.SafetensorError),
        safetensors.safe_open(path, "numpy") as file,
    ):
        if checkpoint_file.FORMAT_KEY in (file.metadata() or ()):
            raise ValueError(f"{path!r} is a checkpoint, which export would destroy; name another")


def _saved_servers(paths: list[str]) -> list[ParameterServer]:
    """The servers that checkpoints hold: a whole one, or all of one model's shards, in order."""
    servers = [saved_server(path) for path in paths]
    shards = [coordinator_of(server).initialized().shard for server in servers]
    if shards == [None]:
        return servers
    first, by_index = shards[0], {}
    for path, server, shard in zip(paths, servers, shards, strict=True):
        if shard is None or first is None:
            raise ValueError(f"{path!r} holds a whole model, not a shard of one; export it alone")
        if shard.model != first.model:
            raise ValueError(f"{paths[0]!r} and {path!r} hold shards of different models")
        if shard.count != len(paths) or shard.index in by_index:
            raise ValueError(
                f"{path!r} holds shard {shard.index} of {shard.count}; "
                "give every shard's checkpoint once, joined by commas"
            )
        by_index[shard.index] = server
    if len({server.current_round() for server in servers}) > 1:
        versions = (f"{p!r} at {s.current_round()}" for p, s in zip(paths, servers, strict=True))
        click.echo(
            f"Warning: the shards were saved at different versions: {', '.join(versions)}", err=True
        )
    return [by_index[index] for index in range(len(paths))]


def _as_adapter(model: Mapping[str, Array]) -> dict[str, Array]:
    """The tensors under PEFT's names for a file. transformers would load none under a module's."""
    names: dict[str, str] = {}
    for name in model:
        if (first := names.setdefault(name_in_adapter_file(name), name)) != name:
            raise ValueError(
                f"{quoted(first)} and {quoted(name)} belong to two adapters, "
                f"but {_ADAPTER_FILE} holds one; export to a file of another name"
            )
    return {saved: model[name] for saved, name in names.items()}


def _write(model: Mapping[str, Array], path: str) -> None:
    """Replaces the file atomically. The metadata is what transformers expects of its own files."""
    if "__metadata__" in model:
        raise ValueError("safetensors cannot hold a tensor named '__metadata__'")
    try:
        with checkpoint_file.scratch_beside(os.path.abspath(path)) as scratch:
            draft = os.path.join(scratch, "draft")
            with open(draft, "xb"):  # the mode that the user's umask gives a new file
                mode = os.stat(path if os.path.exists(path) else draft).st_mode
            safetensors.numpy.save_file(dict(model), draft, {"format": "pt"})
            with open(draft, "rb") as file:
                os.fchmod(file.fileno(), mode)
                os.fsync(file.fileno())
            os.replace(draft, path)
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot write {path!r}: {reason}") from None

"""`gradpool export`: a server's or an elastic job's model as a plain safetensors file."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np
import safetensors
import safetensors.numpy

from ..._base import checks
from ..._base.progress_bar import progress_bar
from ..._base.wording import listed, printable, quoted
from ..._client.client import Visitor
from ..._server.parameter_server import ParameterServer, coordinator_of
from ..._server.storage import checkpoint_file, files
from ..._server.storage.bucket.store import is_url
from ..._tensors.arrays import Array
from ..._training.adapters import FILE_PREFIX
from ..._training.elastic.checkpoint import saved_model
from ..._transport.address import suggested_address
from .. import access
from ..failures import TerseCommand
from ..model_files import foreign_kind, read_model, saved_server
from . import adapter_file


@click.command(cls=TerseCommand, wording=access.CLIENT_WORDING, remedies=access.CLIENT_REMEDIES)
@click.argument("source")
@click.argument("file", type=click.Path())
@click.option(
    "--keep", is_flag=True, help="Keep the tensors that only FILE has, such as a frozen embedding."
)
@click.option("--force", is_flag=True, help="Lose those, and accept shards of different versions.")
@click.option(
    "--adapter",
    metavar="NAME",
    help="Which of several adapters to write, unless FILE's folder has its name.",
)
@click.option(
    "--submodule",
    metavar="PATH",
    help="The adapted model within the trained module, or '' for all of it. Needed if there are "
    "two, or if there is neither a PeftModel nor a FILE yet.",
)
@click.option("--timeout", default=3.0, show_default=True, help="Seconds to wait for a connection.")
@access.client_options
def export(
    source: str,
    file: str,
    keep: bool,
    force: bool,
    adapter: str | None,
    submodule: str | None,
    timeout: float,
    **flags: Any,
) -> None:
    """Write the model of SOURCE to FILE as safetensors.

    SOURCE is a server's checkpoint, its URL or its address, or an elastic job's checkpoint file.
    For shards, give all of theirs, joined by commas, and addresses in order. FILE gets only the
    model's tensors. It is replaced atomically, and never if it is a checkpoint.

    A FILE called adapter_model.safetensors gets the names that PEFT loads, for LoRA, DoRA, IA3,
    LoHa and LoKr, and any base weights that the server has. For other methods, or under
    ensure_weight_tying, use gradpool.torch.load_parameters and let the module save.
    """
    for_peft = os.path.basename(file) == adapter_file.NAME
    if not for_peft and (adapter, submodule) != (None, None):
        raise ValueError(f"--adapter and --submodule are for a file called {adapter_file.NAME}")
    present = _shapes_in(file, force)
    model, moment = _model_of(source, force, timeout, flags)
    tensors = dict(model)
    if for_peft:
        tensors = adapter_file.as_adapter(model, Path(file), present, adapter, submodule)
    # PEFT also saves without the prefix, for an adapter that was injected.
    prefix = FILE_PREFIX if for_peft else ""
    renamed = {name: prefix + name.removeprefix(prefix) for name in present}
    if for_peft and not force:
        _check_shapes(tensors, {renamed[name]: present[name] for name in present}, file)
    if lacking := [name for name in present if renamed[name] not in tensors]:
        if keep:
            [old] = read_model(file, lambda name: True)
            tensors |= _kept({renamed[n]: each for n, each in old.tensors.items()}, tensors)
        elif not force:
            raise ValueError(
                f"{file!r} holds {listed(lacking)}, which the export lacks; keep them with "
                "--keep, as an adapter needs a resized embedding, or lose them with --force"
            )
    _write(tensors, file)
    click.echo(f"wrote {len(tensors)} tensors of {moment} to {printable(file)}")


def _model_of(
    source: str, force: bool, timeout: float, flags: Mapping[str, Any]
) -> tuple[Mapping[str, Array], str]:
    """The tensors, and their version or step in words."""
    is_one = os.path.isfile(source) or (is_url(source) and "," not in source)
    if is_one and (saved := saved_model(source)):
        return saved[0], f"step {saved[1]}"
    parts = [source] if os.path.lexists(source) else [part.strip() for part in source.split(",")]
    paths = [part for part in parts if os.path.lexists(part) or ":" not in part or is_url(part)]
    if not os.path.lexists(source) and (meant := suggested_address(source)):
        raise ValueError(f"{quoted(source)} is neither host:port nor a file{meant}")
    if not paths:
        timeout = checks.number("--timeout", timeout, above=0)
        credentials = access.client_credentials(**flags)
        client = Visitor(parts, connect_timeout=timeout, **credentials)
    elif paths == parts:
        client = Visitor(_saved_servers(paths, force))
    else:
        raise ValueError(f"{quoted(source)} mixes checkpoints and addresses; give one kind")
    with client:
        model = client.snapshot()
        return model, f"version {model.version}"


def _shapes_in(path: str, force: bool) -> dict[str, tuple[int, ...]]:
    """The tensors of the file that is to be replaced. Raises if it must not be."""
    if not os.path.exists(path):
        return {}
    if os.path.isdir(path):
        raise ValueError(
            f"{path!r} is a directory; name the file in it, such as model.safetensors or "
            f"{adapter_file.NAME}"
        )
    if not os.path.isfile(path):
        raise ValueError(f"{path!r} is not a regular file")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if checkpoint_file.FORMAT_KEY in (file.metadata() or ()):
                raise ValueError(
                    f"{path!r} is a checkpoint, which export would destroy; name another"
                )
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    except safetensors.SafetensorError:
        if not force and (foreign_kind(path) or zipfile.is_zipfile(path)):
            raise ValueError(
                f"{path!r} is of another format, and may hold tensors that the export lacks; name "
                "another file, or replace it with --force"
            ) from None
        return {}


def _check_shapes(
    tensors: Mapping[str, Array], present: Mapping[str, tuple[int, ...]], path: str
) -> None:
    """An adapter of another rank would not fit the configuration beside the file."""
    for name, array in tensors.items():
        if present.get(name, array.shape) != array.shape:
            raise ValueError(
                f"{path!r} is another adapter's: its {quoted(name)} has shape {present[name]}, and "
                f"the model's {array.shape}; name another file, or replace it with --force"
            )


def _kept(old: Mapping[str, Array], new: Mapping[str, Array]) -> dict[str, Array]:
    """The old tensors that are not replaced. A stale copy of a tied one would undo its training."""
    kept = {name: array for name, array in old.items() if name not in new}
    changed = [name for name in old if name in new and not np.array_equal(old[name], new[name])]
    for name, array in kept.items():
        for other in changed:
            if array.ndim > 1 and np.array_equal(array, old[other]) and array.any():
                raise ValueError(
                    f"the file's {quoted(name)} equals its {quoted(other)}, which has changed, so "
                    f"they may be tied; {adapter_file.THROUGH_PEFT}"
                )
    return kept


def _saved_servers(paths: list[str], force: bool) -> list[ParameterServer]:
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
    if not force and len({server.current_round() for server in servers}) > 1:
        versions = (f"{p!r} at {s.current_round()}" for p, s in zip(paths, servers, strict=True))
        raise ValueError(
            f"the shards were saved at different versions: {', '.join(versions)}; join them all "
            "the same with --force"
        )
    return [by_index[index] for index in range(len(paths))]


def _write(model: Mapping[str, Array], path: str) -> None:
    """Replaces the file atomically. The metadata is what transformers expects of its own files."""
    if "__metadata__" in model:
        raise ValueError("safetensors cannot hold a tensor named '__metadata__'")
    task, total = f"Writing {os.path.basename(path)}", sum(each.nbytes for each in model.values())
    try:
        with (
            files.drafted(os.path.abspath(path)) as (draft, publish),
            progress_bar(task, total, lambda: _bytes_in(os.path.dirname(draft))),
        ):
            safetensors.numpy.save_file(dict(model), draft, {"format": "pt"})
            publish()
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot write {path!r}: {reason}") from None


def _bytes_in(folder: str) -> int:
    """What has been written there so far, under whatever name safetensors gives it meanwhile."""
    try:
        return sum(512 * entry.stat().st_blocks for entry in os.scandir(folder))
    except FileNotFoundError:  # it was renamed just now
        return 0

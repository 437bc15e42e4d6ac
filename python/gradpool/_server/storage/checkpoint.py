"""What a checkpoint holds, and when a served one is written."""

import dataclasses
import logging
import os
import threading
from collections.abc import Callable

import msgspec

from ..._base import checks
from ..._protocol.messages import Count, Shard
from ..._protocol.settings import PlainSettings, Settings
from ..._tensors.arrays import Array
from ..._tensors.layout import Layout, Spec
from ..._update.state import StateRecord, join_state, split_state, state_layout
from ...errors import CheckpointError
from ..coordinator import Coordinator
from ..image import Counters, ServerImage, WorkerImage
from ..state import ServerState
from . import checkpoint_file

_log = logging.getLogger("gradpool.checkpoint")

_RESERVED_NAME = "__metadata__"  # safetensors cannot store a tensor under it


class _Node(msgspec.Struct, array_like=True):
    id: Count
    weight: float
    updates: Count


class _Manifest(msgspec.Struct):
    """Format 1. Files outlive releases: a change to this or to its parts needs a new format."""

    version: Count
    settings: PlainSettings
    tensors: list[Spec]
    state: list[StateRecord]
    prefix: str  # of the arrays that are not parameters; no parameter's name starts with it
    nodes: list[_Node]
    shard: Shard | None

    def keys(self) -> list[str]:
        """The names in the file of the parameters, then of the state's arrays."""
        names = [self.prefix + s.name if s.name == _RESERVED_NAME else s.name for s in self.tensors]
        return names + [f"{self.prefix}{key}/{r.tensor}" for r in self.state for key in r.arrays]


@dataclasses.dataclass
class _Capture:
    """A server between two rounds, apart from what it does next."""

    order: int
    manifest: _Manifest
    arrays: list[Array]


class Checkpointer:
    """The checkpoints that one server has loaded or written. Thread-safe."""

    def __init__(self) -> None:
        self._writing = threading.Lock()
        self._captures = 0
        self._newest: dict[str, int] = {}  # by path, the order of the capture that it holds

    def owns(self, path: str) -> bool:
        return path in self._newest

    def capture(self, image: ServerImage) -> _Capture:
        """Call while the coordinator is paused. Copies the optimizer state."""
        records, arrays = split_state(image.state)
        arrays = [array.copy() for array in arrays]
        prefix = "__gradpool__/"
        while any(name.startswith(prefix) for name in image.layout.names):
            prefix = "_" + prefix
        nodes = [_Node(each.id, each.weight, each.updates) for each in image.workers]
        settings, specs = image.settings.plain(), list(image.layout.specs)
        manifest = _Manifest(image.version, settings, specs, records, prefix, nodes, image.shard)
        self._captures += 1
        return _Capture(self._captures, manifest, image.parameters + arrays)

    def write(self, capture: _Capture, path: str) -> None:
        manifest = capture.manifest
        with self._writing:
            if self._newest.get(path, 0) > capture.order:
                return  # a later capture overtook this one
            arrays = dict(zip(manifest.keys(), capture.arrays, strict=True))
            checkpoint_file.write(path, arrays, msgspec.json.encode(manifest).decode())
            self._newest[path] = capture.order
        _log.info("saved version %d to %r", manifest.version, path)

    def save(self, coordinator: Coordinator, path: str | os.PathLike[str]) -> None:
        resolved = resolve(path)
        self.write(coordinator.paused(self.capture), resolved)

    def load(
        self, path: str | os.PathLike[str], adjust: Callable[[Settings], Settings]
    ) -> Coordinator:
        """`adjust` turns the saved settings into those to resume with."""
        path = resolve(path)
        stored, text, _ = checkpoint_file.read(path)
        try:
            manifest = msgspec.json.decode(text, type=_Manifest)
            saved = Settings.from_plain(manifest.settings)
            layout = Layout(manifest.tensors)
            keys = manifest.keys()
            everything = state_layout(layout, manifest.state, after_model=True)
            arrays = everything.read([stored[key] for key in keys], "array {}").arrays()
            weights = [checks.number("a node's weight", node.weight) for node in manifest.nodes]
        except (msgspec.DecodeError, ValueError, TypeError, KeyError, RecursionError) as error:
            raise checkpoint_file.unreadable(path, f"its manifest is damaged: {error}") from error

        settings = adjust(saved)
        workers = [
            WorkerImage(n.id, w, n.updates) for n, w in zip(manifest.nodes, weights, strict=True)
        ]
        image = ServerImage(
            settings,
            layout,
            manifest.shard,
            manifest.version,
            arrays[: len(layout)],
            join_state(manifest.state, arrays[len(layout) :]),
            workers,
            Counters(sum(each.updates for each in workers)),
        )
        try:
            coordinator = Coordinator(ServerState.from_image(image))
        except ValueError as error:
            if settings.optimizer != saved.optimizer:
                raise
            raise checkpoint_file.unreadable(path, error) from error
        self._newest[path] = 0
        _log.info("loaded version %d from %r", manifest.version, path)
        return coordinator


class Schedule:
    """Saves every so many versions, on the thread that closed the round and before its reply."""

    def __init__(
        self,
        coordinator: Coordinator,
        files: Checkpointer,
        path: str,
        every: int | None,
        *,
        first: int = 1,
    ) -> None:
        """With `first=0` the initial model is saved too, so that no restart finds nothing."""
        if os.path.lexists(path) and not files.owns(path):
            raise CheckpointError(
                f"checkpoint {path!r} exists, and serving would overwrite it; resume from it with "
                "ParameterServer.load(), or choose another path"
            )
        try:
            with checkpoint_file.scratch_beside(path):
                pass  # better to fail now than after hours of training
        except OSError as error:
            raise CheckpointError(f"cannot write checkpoint {path!r}: {error.strerror}") from error
        self._coordinator = coordinator
        self._files = files
        self._path = path
        self._every = every
        self._first = first
        self._due = threading.local()

    def capture(self, version: int) -> None:
        if self._every is not None and version >= self._first and version % self._every == 0:
            try:
                self._due.capture = self._coordinator.paused(self._files.capture)
            except MemoryError:
                _log.error("no memory to save version %d to %r", version, self._path)

    def flush(self) -> None:
        capture = vars(self._due).pop("capture", None)
        if capture is not None:
            try:
                self._files.write(capture, self._path)
            except (CheckpointError, MemoryError) as error:
                _log.error("%s; training goes on", str(error) or "no memory for a checkpoint")

    def save_now(self) -> None:
        if self._coordinator.state.model is not None:
            self._files.save(self._coordinator, self._path)


def resolve(path: str | os.PathLike[str]) -> str:
    """One spelling for each file, which a later change of directory does not move."""
    return os.path.realpath(os.fsdecode(path))

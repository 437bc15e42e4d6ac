"""An elastic job's own checkpoint. docs/formats.md describes the file.

It shares its container with a server's: a checksummed safetensors file that is replaced atomically.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ..._base.wording import quoted
from ..._server.storage import anywhere, checkpoint_file, loading
from ..._server.storage.bucket.store import ObjectStore, is_url
from ..._server.storage.checkpoint_file import unreadable, unwritable
from ..._tensors.arrays import Array
from ..._tensors.layout import Layout
from ..._tensors.trees import bytes_of, flatten, unflatten, write_back
from ...errors import CheckpointError, TensorMismatchError
from ..replica import Replica
from .carry import Stateful, states_of, take_states

_log = logging.getLogger("gradpool.elastic")

VERSION = 1
_STATE = "__gradpool__.state"  # the structure of the state, whose leaves add ".0", ".1" and so on

Order = tuple[int, int, int, bool, bool]  # see `BatchPlan.order`


class _Heading(msgspec.Struct):
    """What every version's manifest has."""

    kind: Literal["elastic job"]
    version: int


class JobManifest(_Heading):
    steps: Annotated[int, msgspec.Meta(ge=0)]
    job: str
    optimizer: str  # its class
    carry: list[str]  # their classes
    order: Order | None  # of the batches, if some were left


class _Unpublished(Exception):
    """Leaves the file as it was."""


class JobCheckpoint:
    """Construction raises unless the place can be written, and holds nothing but this job's file.

    Args:
        place: A path or a URL.
        model: A replica of no job, whose tensors have their own shapes, whatever their strides.

    Attributes:
        found_steps: Those in the file at construction, or 0 if there was none.
    """

    def __init__(self, place: str, job: str, model: Replica, carried: Sequence[Stateful]) -> None:
        self._place, self._job, self._model, self._carried = place, job, model, carried
        self._optimizer = model.construction()[0].partition("(")[0]
        self._in_bucket = is_url(place) and not place.startswith("file:")
        self.found_steps = self._steps()
        if self._in_bucket:
            prefix, _, name = place.rpartition("/")
            (bucket := ObjectStore(prefix)).put(f"{name}.trial", b"")
            bucket.delete([f"{name}.trial"])
        else:
            with self._replacing():
                raise _Unpublished

    def save(self, replica: Replica, steps: int, order: Order | None) -> None:
        """`replica` is the job's, and has the optimizer's state."""
        structure, leaves = self.flat_state(replica)
        arrays = self._model.layout.by_name(self._model.bind().tensors.arrays())
        arrays[_STATE] = np.frombuffer(structure, np.uint8)
        arrays |= {f"{_STATE}.{number}": bytes_of(leaf) for number, leaf in enumerate(leaves)}
        carry = [type(each).__name__ for each in self._carried]
        manifest = JobManifest(
            "elastic job", VERSION, steps, self._job, self._optimizer, carry, order
        )
        with self._replacing() as draft:
            checkpoint_file.write(draft, arrays, msgspec.json.encode(manifest).decode())
            # This rank may have been suspended meanwhile, and its successor have saved. In a
            # bucket, looking would cost a download.
            if not self._in_bucket and self._steps() > steps:
                raise _Unpublished
        _log.info("saved step %d to %s", steps, self._place)

    def flat_state(self, replica: Replica) -> tuple[bytes, list[Any]]:
        """Raises TypeError for a state that only pickle could save."""
        return flatten([replica.state_dict(), states_of(self._carried)], subclasses=True)

    def load(self, replica: Replica, beyond: int) -> JobManifest | None:
        """Gives the model, the optimizer and the `carry` the values of a file with more steps."""
        with anywhere.reading(self._place) as path:
            if path is None or self._manifest(checkpoint_file.peek(path).manifest).steps <= beyond:
                return None
            arrays, text, _ = checkpoint_file.read(path)
        manifest = self._manifest(text)
        carry = [type(each).__name__ for each in self._carried]
        if (manifest.optimizer, len(manifest.carry)) != (self._optimizer, len(carry)):
            raise self._misfit(
                f"it has {manifest.optimizer} and carries {manifest.carry}, but this job has "
                f"{self._optimizer} and carries {carry}"
            )
        optimizer, states = self._take_state(arrays)
        try:
            self._model.layout.check_same(Layout.of(arrays)[0], "its model", "this job's")
            replica.load_state_dict(optimizer)
        except (TensorMismatchError, ValueError) as error:
            raise self._misfit(error) from None
        take_states(self._carried, states)
        output = self._model.bind()
        for name, array in self._model.layout.by_name(output.tensors.arrays()).items():
            np.copyto(array, arrays[name])
        output.finish()
        _log.warning("the elastic job resumes at step %d, from %s", manifest.steps, self._place)
        return manifest

    def _steps(self) -> int:
        with anywhere.reading(self._place) as path:
            return 0 if path is None else self._manifest(checkpoint_file.peek(path).manifest).steps

    @contextlib.contextmanager
    def _replacing(self) -> Iterator[str]:
        try:
            with contextlib.suppress(_Unpublished), anywhere.replacing(self._place) as draft:
                yield draft
        except OSError as error:
            raise unwritable(self._place, error) from error

    def _take_state(self, arrays: dict[str, Array]) -> tuple[Any, list[Any]]:
        """Leaves only the model in `arrays`."""
        try:
            (optimizer, states), leaves = unflatten(arrays.pop(_STATE).tobytes())
            for number, leaf in enumerate(leaves):
                raw = bytes_of(leaf)
                raw[:] = arrays.pop(f"{_STATE}.{number}").reshape(raw.shape)
                write_back(leaf, raw)
        except Exception as error:  # of any kind, since the file chooses the types and shapes
            raise unreadable(self._place, f"its state is malformed: {error!r}") from error
        return optimizer, states

    def _manifest(self, text: str) -> JobManifest:
        try:
            manifest = _decoded(self._place, text)
        except msgspec.DecodeError:
            raise self._misfit("it is not an elastic job's, but perhaps a server's") from None
        if manifest.job and self._job and manifest.job != self._job:
            raise self._misfit(f"it is of the job {quoted(manifest.job)}, not {quoted(self._job)}")
        return manifest

    def _misfit(self, reason: object) -> CheckpointError:
        return unreadable(self._place, f"{reason}; give each job a checkpoint= of its own")


def saved_model(path: str) -> tuple[dict[str, Array], int] | None:
    """The model and the steps in the file at `path`, or None if that is no elastic job's."""
    if not loading.is_elastic_jobs(path, checkpoint_file.peek(path).manifest):
        return None
    arrays, text, _ = checkpoint_file.read(path)
    with loading.damage_refused(path):
        steps = _decoded(path, text).steps
    return {name: each for name, each in arrays.items() if not name.startswith(_STATE)}, steps


def _decoded(place: str, text: str) -> JobManifest:
    if (version := msgspec.json.decode(text, type=_Heading).version) > VERSION:
        raise unreadable(
            place,
            f"its version is {version}, and this gradpool reads up to {VERSION}; upgrade "
            "gradpool to open it",
        )
    return msgspec.json.decode(text, type=JobManifest)

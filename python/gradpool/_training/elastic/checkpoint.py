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
from ..._server.storage import checkpoint_file, loading
from ..._server.storage.checkpoint_file import unreadable, unwritable
from ..._tensors.arrays import Array
from ..._tensors.layout import Layout
from ..._tensors.trees import bytes_of, flatten, unflatten, write_back
from ...errors import CheckpointError, TensorMismatchError
from ..replica import Replica
from .carry import Stateful, states_of, take_states
from .shelf import shelf_at

_log = logging.getLogger("gradpool.elastic")

VERSION = 1
_STATE = "__gradpool__.state"  # the structure of the state, whose leaves add ".0", ".1" and so on

Order = tuple[int, int, int, bool, bool]  # see `BatchPlan.order`


class _Heading(msgspec.Struct):
    """What every version's manifest has."""

    kind: Literal["elastic job"]
    version: int


class Course(msgspec.Struct, frozen=True):
    """What a job's steps have been taken on, and whether any are to follow."""

    orders: tuple[Order, ...] = ()  # of its calls of `batches()` or `loader()`; usually one
    stopped: int | None = None  # the `epochs` of the call that `stop()` has ended for good


class JobManifest(_Heading):
    steps: Annotated[int, msgspec.Meta(ge=0)]
    job: str
    optimizer: str  # its class
    carry: list[str]  # their classes
    course: Course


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
        self._shelf = shelf_at(place, self._steps_in)
        self.found_steps = self._shelf.steps()
        if job:  # a bucket tells its steps without a download, but not whose they are
            with self._shelf.reading() as path:
                self.found_steps = self._steps_in(path) if path else 0
        with self._writing():
            self._shelf.check_writable()

    def save(self, replica: Replica, steps: int, course: Course) -> None:
        """`replica` is the job's, and has the optimizer's state."""
        structure, leaves = self.flat_state(replica)
        arrays = self._model.layout.by_name(self._model.bind().tensors.arrays())
        arrays[_STATE] = np.frombuffer(structure, np.uint8)
        arrays |= {f"{_STATE}.{number}": bytes_of(leaf) for number, leaf in enumerate(leaves)}
        carry = [type(each).__name__ for each in self._carried]
        manifest = JobManifest(
            "elastic job", VERSION, steps, self._job, self._optimizer, carry, course
        )
        text = msgspec.json.encode(manifest).decode()
        with self._writing():
            self._shelf.put(steps, lambda draft: checkpoint_file.write(draft, arrays, text))
        _log.info("saved step %d to %s", steps, self._place)

    def flat_state(self, replica: Replica) -> tuple[bytes, list[Any]]:
        """Raises TypeError for a state that only pickle could save."""
        return flatten([replica.state_dict(), states_of(self._carried)], subclasses=True)

    def load(self, replica: Replica, beyond: int) -> JobManifest | None:
        """Gives the model, the optimizer and the `carry` the values of a file with more steps."""
        with self._shelf.reading() as path:
            if path is None or self._steps_in(path) <= beyond:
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

    def _steps_in(self, path: str) -> int:
        return self._manifest(checkpoint_file.peek(path).manifest).steps

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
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


def saved_model(place: str) -> tuple[dict[str, Array], int] | None:
    """The model and the steps at a path or a URL, or None if no elastic job has saved there."""
    with shelf_at(place, lambda path: 0).reading() as path:
        if path is None or not loading.is_elastic_jobs(place, checkpoint_file.peek(path).manifest):
            return None
        arrays, text, _ = checkpoint_file.read(path)
    with loading.damage_refused(place):
        steps = _decoded(place, text).steps
    return {name: each for name, each in arrays.items() if not name.startswith(_STATE)}, steps


def _decoded(place: str, text: str) -> JobManifest:
    if (version := msgspec.json.decode(text, type=_Heading).version) > VERSION:
        raise unreadable(
            place,
            f"its version is {version}, and this gradpool reads up to {VERSION}; upgrade "
            "gradpool to open it",
        )
    return msgspec.json.decode(text, type=JobManifest)

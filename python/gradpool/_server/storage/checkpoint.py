"""Saving a server and loading one, and the rules on which file a save may replace."""

import contextlib
import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from ..._base.wording import listed
from ..._protocol.settings import Settings
from ..._tensors.arrays import FLOATS, Array, dtype_name
from ...errors import CheckpointError
from ..coordinator import Coordinator
from ..image import ServerImage
from ..state import ServerState
from . import checkpoint_file, claim, memory
from .manifest import Manifest

_log = logging.getLogger("gradpool.checkpoint")

_SCAN_ELEMENTS = 1 << 18  # at a time, so that the scan for NaNs needs little memory
_SMALL_STATE_BYTES = 1 << 20  # copied without asking how much memory there is


class OverflowedError(CheckpointError):
    """A save was refused, since it would have replaced finite values with NaNs or infinities."""


class MissingRuleError(CheckpointError, ValueError):
    """A checkpoint of a server with a custom rule was loaded without one."""


@dataclasses.dataclass
class Capture:
    """What one save will write: a pinned version, and the optimizer state as views or a copy."""

    order: int  # counts a server's captures
    manifest: Manifest
    arrays: list[Array]  # in the order of `manifest.array_names()`

    def detach(self) -> bool:
        """Copies the optimizer state, so that training can go on. False if memory is too short."""
        count = len(self.manifest.tensors)
        parameters, state = self.arrays[:count], self.arrays[count:]
        size = sum(array.nbytes for array in state)
        # Training needs room too: a spare version while this one is pinned, and a push.
        needed = size + 2 * sum(array.nbytes for array in parameters)
        if size > _SMALL_STATE_BYTES and needed > memory.spare_bytes():
            return False
        try:
            self.arrays = parameters + [array.copy() for array in state]
        except MemoryError:
            return False
        return True


class _KnownFile(NamedTuple):
    """A checkpoint as this server last loaded or wrote it."""

    checksum: str
    manifest_hash: int  # unlike the checksum, equal for any two saves of one state
    order: int  # of the capture that it holds
    non_finite: set[str]


class Checkpointer:
    """Writes one server's checkpoints, one at a time, and remembers its files. Thread-safe."""

    def __init__(self) -> None:
        # Saves queue here before they capture, so that none waits with a copy.
        self.turn = threading.RLock()
        # Guards the files and the tables below. Its holder never waits for the coordinator.
        self._writing = threading.RLock()
        self._captures = 0
        self._known: dict[str, _KnownFile] = {}
        self._claims: dict[str, tuple[claim.Claim, int]] = {}  # with how many endpoints share it

    def load(
        self, path: str | os.PathLike[str], adjust: Callable[[Settings], Settings]
    ) -> Coordinator:
        """`adjust` turns the saved settings into those to resume with."""
        path = resolve(path)
        contents = checkpoint_file.read(path)
        with _damage_refused(path):
            manifest = msgspec.json.decode(contents.manifest, type=Manifest)
            image = manifest.build(contents.arrays)
        settings = adjust(image.settings)
        if settings.averaging.kind == "custom" and settings.averaging.rule is None:
            raise MissingRuleError(
                f"cannot load checkpoint {path!r}: its server had a custom rule, which is not "
                "saved; give it again, as strategy=gp.AveragingStrategy.custom(rule), or choose "
                "another strategy"
            )
        # If the caller has changed the settings, they are the likelier cause of a misfit.
        with _damage_refused(path) if settings == image.settings else contextlib.nullcontext():
            state = ServerState.from_image(dataclasses.replace(image, settings=settings))
        non_finite = _non_finite(manifest, contents.arrays)
        self._known[path] = _KnownFile(contents.checksum, hash(contents.manifest), 0, non_finite)
        _log.info("loaded version %d from %r", image.version, path)
        return Coordinator(state)

    def save(
        self, coordinator: Coordinator, path: str | os.PathLike[str], *, detach: bool = True
    ) -> None:
        """Saves the current version, unless the path is another server's.

        Training pauses while the optimizer state is copied: in memory if `detach` is set and there
        is room, and otherwise to the file.
        """

        def begin(image: ServerImage) -> Callable[[], None]:
            capture = self.capture(image)
            if detach and capture.detach():
                return lambda: self.write(capture, resolved)
            return unfinished.enter_context(self._drafted(capture, resolved))

        resolved = resolve(path)
        with contextlib.ExitStack() as unfinished:
            # The save whose turn it is may be waiting for the very call that a signal interrupted.
            if not coordinator.is_interrupted():
                unfinished.enter_context(self.turn)
            finish = coordinator.paused(begin)
            finish()

    def capture(self, image: ServerImage) -> Capture:
        """Call with the coordinator's lock, and keep that until the capture is detached."""
        self._captures += 1
        state = [array for each in image.state.values() for array in each.arrays.values()]
        return Capture(self._captures, Manifest.of(image), image.parameters + state)

    def write(self, capture: Capture, path: str) -> None:
        with self._drafted(capture, path) as finish:
            finish()

    @contextlib.contextmanager
    def _drafted(self, capture: Capture, path: str) -> Iterator[Callable[[], None]]:
        """Copies a capture to a draft, and gives the function that puts the draft in place."""

        def finish() -> None:
            with self._writing:
                if path in self._known and self._known[path].order > capture.order:
                    return  # a later capture overtook this one
                if path in self._claims:
                    self._spare_a_newer_file(path, manifest.version)
                else:
                    claim.check_unclaimed(path)
                self._known[path] = _KnownFile(publish(), hash(text), capture.order, non_finite)
            _log.info("saved version %d to %r", manifest.version, path)

        manifest = capture.manifest
        arrays = dict(zip(manifest.array_names(), capture.arrays, strict=True))
        if non_finite := _non_finite(manifest, arrays):
            self._spare_a_good_file(path, manifest.version, non_finite)
        text = msgspec.json.encode(manifest).decode()
        with checkpoint_file.drafted(path, arrays, text, manifest.requires()) as publish:
            yield finish

    @contextlib.contextmanager
    def claiming(self, path: str) -> Iterator[None]:
        """Keeps other servers off `path`. Raises if this one cannot, or should not, write there."""
        with self._writing:
            try:
                held, users = self._claims.get(path) or (claim.Claim(path), 0)
            except OSError as error:
                raise checkpoint_file.unwritable(path, error.strerror) from error
            self._claims[path] = held, users + 1
        try:
            with self._writing:
                self._check_replaceable(path)
            yield
        finally:
            with self._writing:
                held, users = self._claims.pop(path)
                if users > 1:
                    self._claims[path] = held, users - 1
                else:
                    held.release()

    def _check_replaceable(self, path: str) -> None:
        if os.path.lexists(path) and path not in self._known:
            raise CheckpointError(
                f"checkpoint {path!r} exists, and serving would overwrite it; resume from it with "
                "ParameterServer.load(), or choose another path"
            )
        if self._foreign_version(path) is not None:
            raise claim.InUseError(
                f"another server has written checkpoint {path!r} since this one used it, and "
                "serving would overwrite that; load it again, or choose another path"
            )
        try:
            with checkpoint_file.scratch_beside(path):
                pass  # better to fail now than after hours of training
        except OSError as error:
            raise checkpoint_file.unwritable(path, error.strerror) from error

    def _foreign_version(self, path: str) -> int | None:
        """The version of the checkpoint at `path`, unless there is none or it is this server's."""
        with contextlib.suppress(CheckpointError):
            contents = checkpoint_file.peek(path)
            known = self._known.get(path)
            if known is None or known.manifest_hash != hash(contents.manifest):
                return _decoded(path, contents.manifest).version
        return None

    def _spare_a_newer_file(self, path: str, version: int) -> None:
        """A claim does not bind `cp`, an earlier release, or a file system without locks."""
        theirs = self._foreign_version(path)
        if theirs is not None and theirs >= version:
            raise CheckpointError(
                f"did not save version {version}: something else has put version {theirs} at "
                f"{path!r}, and that file is kept"
            )

    def _spare_a_good_file(self, path: str, version: int, non_finite: set[str]) -> None:
        """Raises unless the file at `path`, if any, lacks finite values in the same arrays.

        So a model that has always had infinities, such as a mask, can still be saved.
        """
        try:
            known = self._known.get(path)
            if known is not None and known.checksum == checkpoint_file.peek(path).checksum:
                before = known.non_finite
            else:
                contents = checkpoint_file.read(path)
                before = _non_finite(_decoded(path, contents.manifest), contents.arrays)
        except CheckpointError:
            names = listed(sorted(non_finite))
            _log.error(
                "version %d, saved to %r, has NaNs or infinities in %s", version, path, names
            )
            return
        if spoiled := sorted(non_finite - before):
            raise OverflowedError(
                f"did not save version {version}, which has overflowed: it has NaNs or infinities "
                f"in {listed(spoiled)}. The last good checkpoint is kept at {path!r}; resume from "
                "it with a lower rate or with clip_grad_norm"
            )


def resolve(path: str | os.PathLike[str]) -> str:
    """One spelling for each file, which a later change of directory does not move."""
    return os.path.realpath(os.fsdecode(path))


def read_manifest(path: str | os.PathLike[str], *, verify: bool = False) -> Manifest:
    """What a checkpoint says of itself, without its arrays. `verify` checks its checksum."""
    path = resolve(path)
    manifest = _decoded(path, checkpoint_file.peek(path, verify=verify).manifest)
    with _damage_refused(path):
        manifest.settings.build()
    return manifest


def _decoded(path: str, text: str) -> Manifest:
    with _damage_refused(path):
        return msgspec.json.decode(text, type=Manifest)


@contextlib.contextmanager
def _damage_refused(path: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, ValueError, TypeError, KeyError, RecursionError) as error:
        reason = f"its manifest is damaged, or needs a newer gradpool: {error}"
        raise checkpoint_file.unreadable(path, reason) from error


def _non_finite(manifest: Manifest, arrays: dict[str, Array]) -> set[str]:
    """The names of the arrays that hold a NaN, or an infinity unless they are buffers."""
    names = manifest.array_names()
    buffers = {name for name, tensor in zip(names, manifest.tensors, strict=False) if tensor.buffer}
    found = set()
    for name, array in arrays.items():
        if dtype_name(array) in FLOATS:
            flat = array.reshape(-1)
            for start in range(0, flat.size, _SCAN_ELEMENTS):
                chunk = flat[start : start + _SCAN_ELEMENTS]
                if np.isnan(chunk).any() if name in buffers else not np.isfinite(chunk).all():
                    found.add(name)
                    break
    return found

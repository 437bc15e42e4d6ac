"""A path that a server saves to, and the rules on which file there a save may replace."""

import contextlib
import logging
import os
import re
import threading
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

import msgspec

from ..._base.wording import listed
from ...errors import CheckpointError
from . import checkpoint_file, loading, replay
from .claim import Claim, InUseError, check_unclaimed, lock_path
from .journal import Journal, JournalEnd, delete_segments, segments_of
from .manifest import Manifest

_log = logging.getLogger("gradpool.checkpoint")


class OverflowedError(CheckpointError):
    """A save was refused, since it would have replaced finite values with NaNs or infinities."""


def is_reserved(checkpoint: str, path: str) -> bool:
    """Whether a server with this checkpoint may write or delete `path`. Both are resolved."""
    own = re.fullmatch(rf"{re.escape(checkpoint)}(\.(journal|good)\.\d+(\.partial)?)?", path)
    return own is not None or path == lock_path(checkpoint)


class _OwnFile(NamedTuple):
    """A checkpoint that this server loaded or wrote."""

    checksum: str
    manifest_hash: int  # unlike the checksum, equal for any two saves of one state
    order: int  # of the capture that it holds
    non_finite: set[str]


class Destination:
    """What one server knows of one path. Thread-safe, and never waits for the coordinator.

    Attributes:
        segments: The journal's files and their sizes, as this server last left or found them.
        journal_end: Where the next journal at this path goes on from, if there was one before.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.saved: tuple[int, float] | None = None  # the last version, and when
        self.segments: dict[int, int] = {}
        self.journal_end: JournalEnd | None = None
        self._lock = threading.RLock()
        self._own: _OwnFile | None = None
        self._claim: Claim | None = None
        self._claimants = 0  # one server can have several endpoints

    def note_load(self, loaded: loading.Loaded) -> None:
        arrays, text, checksum = loaded.contents
        self._own = _OwnFile(checksum, hash(text), 0, loaded.manifest.non_finite(arrays))
        self.segments, self.journal_end = loaded.segments, loaded.journal_end

    def claim(self) -> None:
        """Keeps other servers off until `release`. Raises if this one should not write here."""
        with self._lock, contextlib.ExitStack() as on_failure:
            self._claimants += 1
            on_failure.callback(self.release)
            try:
                if self._claim is None:
                    self._claim = Claim(self.path)
                    self._check_replaceable()
            except OSError as error:
                raise checkpoint_file.unwritable(self.path, error.strerror) from error
            on_failure.pop_all()

    def release(self) -> None:
        with self._lock:
            self._claimants -= 1
            if self._claim is not None and not self._claimants:
                self._claim.release()
                self._claim = None

    def _check_replaceable(self) -> None:
        path = self.path
        if not os.path.lexists(path):
            self.journal_end = None  # its checkpoint has been deleted
            if replay.holds_work(path):
                raise CheckpointError(
                    f"checkpoint {path!r} is missing, but its journal is there; put the checkpoint "
                    f"back, or to start afresh, delete {path + '.journal.*'!r}"
                )
        elif self._own is None:
            raise CheckpointError(
                f"checkpoint {path!r} exists, and serving would overwrite it; resume from it with "
                "ParameterServer.load(), or choose another path"
            )
        elif self._foreign_version() is not None or segments_of(path) != self.segments:
            raise InUseError(
                f"another server has written checkpoint {path!r} since this one used it, and "
                "serving would overwrite that; load it again, or choose another path"
            )

    def check_overflow(self, version: int, non_finite: set[str], journal: Journal | None) -> None:
        """Raises if the file here has finite values in any of these arrays.

        So a model that has always had infinities, such as a mask, can still be saved. A `journal`
        cannot wait for ever for a checkpoint, so once it is long, the file is copied aside instead.
        """
        path, own = self.path, self._own
        try:
            if own is not None and own.checksum == checkpoint_file.peek(path).checksum:
                before = own.non_finite
            else:
                before = loading.non_finite_in(path)
        except CheckpointError:
            names = listed(sorted(non_finite))
            _log.error(
                "version %d, saved to %r, has NaNs or infinities in %s", version, path, names
            )
            return
        if not (spoiled := sorted(non_finite - before)):
            return
        fault = f"overflowed: it has NaNs or infinities in {listed(spoiled)}"
        if journal is not None and sum(segments_of(path).values()) > journal.checkpoint_bytes:
            kept = self._copy_aside()
            _log.error("version %d has %s. The last good checkpoint is %r", version, fault, kept)
            return
        how = (
            ""
            if journal is None
            else " after ParameterServer.load(path, journal=False).save(path),"
        )
        raise OverflowedError(
            f"did not save version {version}, which has {fault}. The last good checkpoint is kept "
            f"at {path!r}; resume from it{how} with a lower rate or with clip_grad_norm"
        )

    def _copy_aside(self) -> str:
        """Copies the file here to one that needs no journal, and returns that one's path."""
        arrays, text, _ = checkpoint_file.read(self.path)
        manifest = msgspec.structs.replace(loading.decoded(self.path, text), journal=None)
        aside, text = f"{self.path}.good.{manifest.version}", msgspec.json.encode(manifest).decode()
        with checkpoint_file.drafted(
            aside, arrays, text, manifest.requires(), like=self.path
        ) as publish:
            publish()
        return aside

    def replace(
        self,
        publish: Callable[[], str],
        order: int,
        manifest: Manifest,
        text: str,
        non_finite: set[str],
    ) -> bool:
        """Has `publish` put a draft in place. Returns False if a later capture has overtaken it."""
        with self._lock:
            if self._own is not None and self._own.order > order:
                return False
            if self._claim is None:
                check_unclaimed(self.path)
            # A claim does not bind `cp`, or a file system without locks.
            elif (theirs := self._foreign_version()) is not None and theirs >= manifest.version:
                raise CheckpointError(
                    f"did not save version {manifest.version}: something else has put version "
                    f"{theirs} at {self.path!r}, and that file is kept"
                )
            self._own = _OwnFile(publish(), hash(text), order, non_finite)
            self.saved = manifest.version, monotonic()
            delete_segments(self.path, manifest.journal)
            self.segments, self.journal_end = segments_of(self.path), None
        return True

    def _foreign_version(self) -> int | None:
        """The version of the checkpoint here, unless there is none or it is this server's."""
        with contextlib.suppress(CheckpointError):
            text = checkpoint_file.peek(self.path).manifest
            if self._own is None or self._own.manifest_hash != hash(text):
                return loading.decoded(self.path, text).version
        return None

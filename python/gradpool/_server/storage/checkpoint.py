"""Saving a server and loading one, and the rules on which file a save may replace."""

import contextlib
import dataclasses
import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from ..._base.wording import listed
from ..._protocol.settings import Settings
from ..._tensors.arrays import Array
from ...errors import CheckpointError
from ..coordinator import Coordinator
from ..image import ServerImage
from ..state import ServerState
from . import checkpoint_file, claim, memory, replay
from .journal import Journal, JournalEnd, delete_segments, model_identity, segments_of
from .manifest import Manifest

_log = logging.getLogger("gradpool.checkpoint")

_LOAD_ATTEMPTS = 20  # while a running server replaces the files under the reader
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
    segments: dict[int, int]  # of its journal, and their sizes, unless this server is writing them
    journal_end: JournalEnd | None = None


class Checkpointer:
    """Writes one server's checkpoints, one at a time, and remembers its files. Thread-safe."""

    def __init__(self) -> None:
        # Saves queue here before they capture, so that none waits with a copy.
        self.turn = threading.RLock()
        # Guards the files and the tables below. Its holder never waits for the coordinator.
        self._writing = threading.RLock()
        self._captures = 0
        self._journal: Journal | None = None
        self._known: dict[str, _KnownFile] = {}
        self._claims: dict[str, tuple[claim.Claim, int]] = {}  # with how many endpoints share it

    def load(
        self,
        path: str | os.PathLike[str],
        adjust: Callable[[Settings], Settings],
        use_journal: bool = True,
    ) -> Coordinator:
        """`adjust` turns the saved settings into those to resume with."""
        path = resolve(path)
        for _ in range(_LOAD_ATTEMPTS - 1):
            contents = checkpoint_file.read(path)
            try:
                return self._resume(path, contents, adjust, use_journal)
            except CheckpointError:
                if checkpoint_file.peek(path).checksum == contents.checksum:
                    raise
        return self._resume(path, checkpoint_file.read(path), adjust, use_journal)

    def _resume(
        self,
        path: str,
        contents: checkpoint_file.Contents,
        adjust: Callable[[Settings], Settings],
        use_journal: bool,
    ) -> Coordinator:
        manifest, segments = _decoded(path, contents.manifest), segments_of(path)
        with _damage_refused(path):
            image = manifest.build(contents.arrays)
        link, end = manifest.journal, None
        if use_journal and link is not None and (link.required or link.segment in segments):
            state, end = replay.replayed(path, image, link, segments)
            if (settings := _adjusted(path, state.settings, adjust)) != state.settings:
                state = replay.with_settings(state, settings)
                end = end._replace(model=model_identity(state))
        else:
            settings = _adjusted(path, image.settings, adjust)
            # If the caller has changed the settings, they are the likelier cause of a misfit.
            with _damage_refused(path) if settings == image.settings else contextlib.nullcontext():
                state = ServerState.from_image(dataclasses.replace(image, settings=settings))
        non_finite = manifest.non_finite(contents.arrays)
        self._known[path] = _KnownFile(
            contents.checksum, hash(contents.manifest), 0, non_finite, segments, end
        )
        source = "" if end is None else " and its journal"
        _log.info("loaded version %d from %r%s", state.rounds.version, path, source)
        coordinator = Coordinator(state)
        coordinator.members.end_outage()
        return coordinator

    def save(
        self,
        coordinator: Coordinator,
        path: str | os.PathLike[str],
        *,
        detach: bool = True,
        end_journal: bool = False,
    ) -> None:
        """Saves the current version, unless the path is another server's.

        Training pauses while the optimizer state is copied: in memory if `detach` is set and there
        is room, and otherwise to the file.
        """

        def begin(image: ServerImage) -> Callable[[], None]:
            capture = self.capture(image, resolved, end_journal)
            if detach and capture.detach():
                return lambda: self.write(capture, resolved)
            return unfinished.enter_context(self._drafted(capture, resolved))

        resolved = resolve(path)
        with contextlib.ExitStack() as unfinished:
            # The save whose turn it is may be waiting for the very call that a signal interrupted.
            if not coordinator.is_interrupted():
                unfinished.enter_context(self.turn)
            elif journal := self._journal_of(resolved):
                return journal.sync()  # it may be in the middle of an entry, and has all the rest
            finish = coordinator.paused(begin)
            finish()

    def capture(self, image: ServerImage, path: str, end_journal: bool = False) -> Capture:
        """Call with the coordinator's lock, and keep that until the capture is detached."""
        journal = self._journal_of(path)
        link = None if journal is None else journal.begin_segment(last=end_journal)
        if end_journal:
            self._journal = None
        self._captures += 1
        state = [array for each in image.state.values() for array in each.arrays.values()]
        return Capture(self._captures, Manifest.of(image, link), image.parameters + state)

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
                checksum = publish()
                delete_segments(path, manifest.journal)
                self._known[path] = _KnownFile(checksum, hash(text), capture.order, non_finite, {})
            # A journal's checkpoints can come many times a second.
            level = logging.DEBUG if self._journal_of(path) else logging.INFO
            _log.log(level, "saved version %d to %r", manifest.version, path)

        manifest = capture.manifest
        arrays = dict(zip(manifest.array_names(), capture.arrays, strict=True))
        if non_finite := manifest.non_finite(arrays):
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

    @contextlib.contextmanager
    def journalling(self, coordinator: Coordinator, path: str) -> Iterator[Journal]:
        """Keeps a journal beside a claimed path, as the run that last kept one there, if any."""
        with self.turn:
            if self._journal is not None:
                raise CheckpointError(
                    f"this server already has a journal, beside {self._journal.path!r}"
                )
            end = self._known[path].journal_end if path in self._known else None
            run = coordinator.run if end is None else end.run
            journal = self._journal = Journal(path, coordinator.state, run, end)
        try:
            if journal.continues:
                coordinator.read(journal.begin_segment)
                journal.checkpoint_due = 0  # but clients need not wait for that
            else:
                self.save(coordinator, path)
            coordinator.run = run
            coordinator.members.end_outage()
            yield journal
        finally:
            with self.turn:
                end = coordinator.read(journal.close)
                self._journal = None
                # Clients must not take a later, unjournalled run for the one that the files resume.
                coordinator.run = secrets.token_bytes(len(run))
                if end is not None and path in self._known:
                    known = self._known[path]
                    self._known[path] = known._replace(segments=segments_of(path), journal_end=end)

    def _journal_of(self, path: str) -> Journal | None:
        journal = self._journal
        return journal if journal is not None and journal.path == path else None

    def _check_replaceable(self, path: str) -> None:
        if os.path.lexists(path) and path not in self._known:
            raise CheckpointError(
                f"checkpoint {path!r} exists, and serving would overwrite it; resume from it with "
                "ParameterServer.load(), or choose another path"
            )
        journal_moved = (
            os.path.exists(path)
            and self._journal_of(path) is None
            and segments_of(path) != self._known[path].segments
        )
        if journal_moved or self._foreign_version(path) is not None:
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
                before = _decoded(path, contents.manifest).non_finite(contents.arrays)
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


def _adjusted(path: str, saved: Settings, adjust: Callable[[Settings], Settings]) -> Settings:
    settings = adjust(saved)
    if settings.averaging.kind == "custom" and settings.averaging.rule is None:
        raise MissingRuleError(
            f"cannot load checkpoint {path!r}: its server had a custom rule, which is not saved; "
            "give it again, as strategy=gp.AveragingStrategy.custom(rule), or choose another "
            "strategy"
        )
    return settings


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

"""Saves one server while it trains, and ties its checkpoints to its journal."""

import contextlib
import dataclasses
import functools
import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from ..._native import Region
from ..._protocol.settings import Settings
from ..._tensors.arrays import Array
from ...errors import CheckpointError
from ..coordinator import Coordinator
from ..runner import JournalFailedError
from . import checkpoint_file, loading, memory
from .destination import Destination, OverflowedError
from .journal import Journal, JournalEnd, delete_segments, segments_of
from .manifest import Manifest

_log = logging.getLogger("gradpool.checkpoint")

_SMALL_STATE_BYTES = 1 << 20  # copied without asking how much memory there is


@dataclasses.dataclass
class PendingSave:
    """What one save will write: a pinned version, and the optimizer state as views or a copy."""

    order: int  # counts a server's captures
    manifest: Manifest
    arrays: list[Array]  # in the order of `manifest.array_names()`
    journal: Journal | None  # the one beside it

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
            self.arrays = parameters + _copies(state)
        except MemoryError:
            return False
        return True


def _copies(arrays: list[Array]) -> list[Array]:
    """Copies in a mapping of their own. malloc would keep a freed copy for each saving thread."""
    sizes = [array.nbytes + -array.nbytes % 8 for array in arrays]
    block, start, copies = np.asarray(Region.allocate(sum(sizes))), 0, []
    for array, size in zip(arrays, sizes, strict=True):
        copies.append(copy := np.ndarray(array.shape, array.dtype, block, start))
        copy[...], start = array, start + size
    return copies


class KnownPrefix(NamedTuple):
    """How a server last left a URL's prefix, or found it."""

    token: bytes | None  # of the journal's last batch
    run: bytes
    revision: tuple[int, int]  # the version, and how many contributions were pending


class Checkpointer:
    """Writes one server's checkpoints, one at a time, and remembers its files. Thread-safe."""

    def __init__(self) -> None:
        # Saves queue here before they capture, so that none waits with a copy.
        self.turn = threading.RLock()
        self.prefixes: dict[str, KnownPrefix] = {}
        self._captures = 0
        self._saving = 0  # drafts in progress
        self._journal: Journal | None = None
        self._journal_users = 0  # one server can have several endpoints
        self._destinations: dict[str, Destination] = {}

    def destination(self, path: str) -> Destination:
        return self._destinations.setdefault(path, Destination(path))

    def is_saving(self) -> bool:
        return self._saving > 0

    def load(
        self,
        path: str | os.PathLike[str],
        adjust: Callable[[Settings], Settings],
        use_journal: bool = True,
    ) -> Coordinator:
        """`adjust` turns the saved settings into those to resume with."""
        path = resolve(path)
        loaded = loading.load(path, adjust, use_journal)
        self.destination(path).note_load(loaded)
        source = "" if loaded.journal_end is None else " and its journal"
        _log.info("loaded version %d from %r%s", loaded.state.rounds.version, path, source)
        coordinator = Coordinator(loaded.state)
        coordinator.end_outage(restarted=True)
        return coordinator

    def save(
        self,
        coordinator: Coordinator,
        path: str | os.PathLike[str],
        *,
        detach: bool = True,
        end_journal: bool = False,
        trial: bool = False,
    ) -> None:
        """Saves the current version, unless the path is another server's.

        Training pauses while the optimizer state is copied: in memory if `detach` is set and there
        is room, and otherwise to the file. With `end_journal`, this is a journal's last checkpoint.
        A `trial` goes through every step, but leaves no file.
        """

        def begin() -> Callable[[], None]:
            capture = self.capture(coordinator, resolved, end_journal)
            if detach and not trial and capture.detach():
                return lambda: self.write(capture, resolved)
            return unfinished.enter_context(self._drafted(capture, resolved, trial))

        resolved = resolve(path)
        with contextlib.ExitStack() as unfinished:
            # The save whose turn it is may be waiting for the very call that a signal interrupted.
            if not coordinator.runner.is_interrupted():
                unfinished.enter_context(self.turn)
            elif journal := self._journal_of(resolved):
                return journal.sync()  # it may be in the middle of an entry, and has all the rest
            finish = coordinator.read(begin)
            finish()

    def capture(
        self, coordinator: Coordinator, path: str, end_journal: bool = False
    ) -> PendingSave:
        """Call with the coordinator's lock, and keep that until the capture is detached."""
        journal = self._journal_of(path)
        link = None if journal is None else journal.begin_segment(last=end_journal)
        if end_journal:
            self._journal = None
        self._captures += 1
        saved, arrays = coordinator.capture(closed_rounds_only=True)
        return PendingSave(self._captures, Manifest.of(saved, link), arrays, journal)

    def write(self, capture: PendingSave, path: str) -> None:
        with self._drafted(capture, path) as finish:
            finish()

    @contextlib.contextmanager
    def _drafted(
        self, capture: PendingSave, path: str, trial: bool = False
    ) -> Iterator[Callable[[], None]]:
        """Copies a capture to a draft, and gives the function that puts the draft in place."""

        def finish() -> None:
            if trial:
                publish()
            elif destination.replace(publish, capture.order, manifest, text, non_finite):
                # A journal's checkpoints can come many times a second.
                level = logging.DEBUG if self._journal_of(path) else logging.INFO
                _log.log(level, "saved version %d to %r", manifest.version, path)

        manifest, destination = capture.manifest, self.destination(path)
        arrays = dict(zip(manifest.array_names(), capture.arrays, strict=True))
        non_finite = set() if trial else manifest.non_finite(arrays)
        if non_finite:
            destination.check_overflow(manifest.version, non_finite, capture.journal)
        text = msgspec.json.encode(manifest).decode()
        try:
            self._saving += 1
            with checkpoint_file.drafted(
                path, arrays, text, manifest.requires(), trial=trial
            ) as publish:
                yield finish
        finally:
            self._saving -= 1

    # An endpoint's first and last saves. Each start saves for real, since it is better to fail now
    # than after hours of training.

    def start_unjournalled(self, coordinator: Coordinator, path: str) -> None:
        """Saves over the file at `path`, or if there is none yet, makes a trial save."""
        end = self.destination(path).journal_end
        with overflow_logged():
            self.save(coordinator, path, detach=False, trial=not os.path.exists(path))
            # Told of a restart, clients would take their pushes in the open round for lost. This
            # comes after the save, from which no later start can take the same run again.
            if end is not None and coordinator.state.rounds.pending and not coordinator.runner.log:
                coordinator.run = end.run

    def end_unjournalled(self, coordinator: Coordinator, path: str) -> None:
        """Saves for the last time. An open round goes into a journal of one segment."""
        if (pending := coordinator.state.rounds.pending) and coordinator.runner.log is None:
            if coordinator.settings.deterministic and not coordinator.runner.is_interrupted():
                with self.turn:
                    return self._save_open_round(coordinator, path)
            _log.warning("not saving the open round's %d contributions", len(pending))
        self.save(coordinator, path, detach=False)

    def _save_open_round(self, coordinator: Coordinator, path: str) -> None:
        try:
            with self._new_journal(coordinator, path, coordinator.run, None) as journal:
                self.save(coordinator, path, detach=False, end_journal=True)
        except CheckpointError:
            self.save(coordinator, path, detach=False)  # there may be room for the closed rounds
            raise
        self.stop_journal(coordinator, journal)

    def has_journal_elsewhere(self, coordinator: Coordinator, path: str) -> bool:
        return coordinator.runner.log is not None and self._journal_of(path) is None

    def start_journal(self, coordinator: Coordinator, path: str) -> Journal:
        """Keeps a journal beside a claimed path, as the run that last kept one there, if any."""
        with self.turn:
            if (journal := self._journal) is not None:
                if journal.path != path:
                    raise CheckpointError(
                        f"this server already has a journal, beside {journal.path!r}"
                    )
                self._journal_users += 1
                return journal
            if coordinator.runner.log is not None:
                raise CheckpointError("this server already has a journal, and can keep only one")
            end = self.destination(path).journal_end
            run = coordinator.run if end is None else end.run
            with (
                self._new_journal(coordinator, path, run, end) as journal,
                overflow_logged() if journal.continues else contextlib.nullcontext(),
            ):
                self.save(coordinator, path, detach=False)
        coordinator.run = run
        coordinator.end_outage()
        return journal

    def end_journalled(self, coordinator: Coordinator, path: str) -> None:
        """Saves for the last time, which ends the journal unless another endpoint has it too."""
        self.save(coordinator, path, detach=False, end_journal=self._journal_users == 1)

    @contextlib.contextmanager
    def _new_journal(
        self, coordinator: Coordinator, path: str, run: bytes, end: JournalEnd | None
    ) -> Iterator[Journal]:
        """A journal for the block to begin by a save. If the block raises, it is given up."""
        if not os.path.lexists(path):
            delete_segments(path, None)  # of a first start that was killed before its save
        save = functools.partial(self.save, coordinator, path)
        journal = Journal(path, coordinator, run, end, self.turn, save)
        self._journal, self._journal_users = journal, 1
        try:
            yield journal
        except BaseException:
            if not os.path.lexists(path):
                delete_segments(path, None)
            self.stop_journal(coordinator, journal)
            self.destination(path).journal_end = None  # no checkpoint may lead to what was begun
            raise

    def stop_journal(self, coordinator: Coordinator, journal: Journal) -> None:
        with self.turn:
            self._journal_users -= 1
            if self._journal_users:
                return
            end = coordinator.read(journal.close)
            self._journal = None
            # Clients must not take a later, unjournalled run for the one that the files resume.
            coordinator.run = secrets.token_bytes(len(journal.run))
            if journal.failure is None:
                destination = self.destination(journal.path)
                destination.segments, destination.journal_end = segments_of(journal.path), end

    def _journal_of(self, path: str) -> Journal | None:
        journal = self._journal
        return journal if journal is not None and journal.path == path else None


@contextlib.contextmanager
def failure_logged() -> Iterator[None]:
    """For a save in the background, whose failure must not stop the training."""
    try:
        yield
    except JournalFailedError:
        pass  # the endpoint reports it, and stops
    except (CheckpointError, MemoryError, OSError, ValueError) as error:
        _log.error("%s; training goes on", str(error) or "no memory for a checkpoint")


@contextlib.contextmanager
def overflow_logged() -> Iterator[None]:
    """For a save that need not replace the last good checkpoint."""
    try:
        yield
    except OverflowedError as error:
        _log.error("%s", error)


def resolve(path: str | os.PathLike[str]) -> str:
    """One spelling for each file, which a later change of directory does not move."""
    return os.path.realpath(os.fsdecode(path))


def read_manifest(path: str | os.PathLike[str], *, verify: bool = False) -> Manifest:
    """What a checkpoint says of itself, without its arrays. `verify` checks its checksum."""
    path = resolve(path)
    manifest = loading.decoded(path, checkpoint_file.peek(path, verify=verify).manifest)
    with loading.damage_refused(path):
        Settings.from_plain(manifest.settings)
    return manifest

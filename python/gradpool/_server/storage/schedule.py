"""When a served checkpoint is saved: by versions or the clock, as a journal grows, at close."""

import collections
import contextlib
import logging
import os
import threading
from collections.abc import Callable
from time import monotonic

from ..._protocol.stats import StorageStats
from ..._transport import Address
from ...errors import CheckpointError
from ..coordinator import Coordinator
from .checkpoint import Checkpointer, PendingSave, failure_logged, overflow_logged
from .files import free_bytes
from .journal import Journal, segments_of, tensor_bytes

_log = logging.getLogger("gradpool.checkpoint")

_SAVE_SECONDS = 60.0  # between the timed saves of a server without a journal
_SAVING_SHARE = 0.05  # the most of its time that those may take


class Schedule:
    """Saves on the thread that closed the round, before its reply, while other threads go on.

    A save that falls due while another is being written waits without a copy, and then takes the
    newest version. Timed saves, and the checkpoints that keep a journal short, have a thread of
    their own, since no reply needs them.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        checkpointer: Checkpointer,
        path: str,
        every: int | None,
        *,
        first: int = 1,
        journal: bool | None = None,
        unasked: bool = False,
    ) -> None:
        """With `first=0` the initial model is saved too, so that no restart finds nothing.

        By default it keeps a journal, unless the server has one beside another path. An `unasked`
        path is new and nobody else's, and gets no file until the server has stepped.
        """
        self._coordinator = coordinator
        self._checkpointer = checkpointer
        self._path = path
        self._every = every
        self._first = first
        self._wants_journal = journal
        self._unasked = unasked
        self._journal: Journal | None = None
        self._stopping = threading.Event()
        self._timer = threading.Thread(
            target=self._save_by_clock, name="gradpool-timer", daemon=True
        )
        self._saved: tuple[int, int] | None = None  # the `_revision` of the last timed save
        self._starting = threading.RLock()  # guards the next
        # The thread that shortens the journal, and the journal's `settled_bytes` when it began.
        self._shortener: tuple[threading.Thread, int] | None = None
        self._held = contextlib.ExitStack()
        self._thread = threading.local()  # has `due` if it owes a save
        # The next save. None stands for one that was not captured in advance.
        self._waiting: collections.deque[PendingSave | None] = collections.deque(maxlen=1)

    @property
    def failure(self) -> CheckpointError | None:
        """Why the server cannot go on, if its journal has failed."""
        return None if self._journal is None else self._journal.failure

    def claim(self) -> None:
        """Keeps other servers off the path, and changes no file yet. Raises CheckpointError."""
        if not self._unasked:
            destination = self._checkpointer.destination(self._path)
            destination.claim()
            self._held.callback(destination.release)

    def start(self, address: Address, on_serving: Callable[[], None]) -> None:
        """Proves by a save that it can save, and begins to follow the server."""
        checkpointer, coordinator, path = self._checkpointer, self._coordinator, self._path
        wanted = self._wants_journal
        journalled = (
            not checkpointer.has_journal_elsewhere(coordinator, path) if wanted is None else wanted
        )
        self._check_room(journalled)
        if journalled:
            self._journal = checkpointer.start_journal(coordinator, path)
            self._held.callback(checkpointer.stop_journal, coordinator, self._journal)
        else:
            self._saved = self._revision() if os.path.exists(path) else None
            checkpointer.start_unjournalled(coordinator, path)
            self._timer.start()
        self._held.callback(self._stop_threads)
        self._coordinator.runner.set_recorder(self, True)
        self._held.callback(self._coordinator.runner.set_recorder, self, False)
        if coordinator.storage is None:
            coordinator.storage = self
            self._held.callback(setattr, coordinator, "storage", None)
        on_serving()

    def stats(self) -> StorageStats:
        saved = self._checkpointer.destination(self._path).saved
        return StorageStats(
            journal=self._journal is not None,
            saved_version=None if saved is None else saved[0],
            seconds_since_save=None if saved is None else max(0.0, monotonic() - saved[1]),
        )

    def _check_room(self, journalled: bool) -> None:
        """The first save proves too little: later ones need room beside its file, and a journal."""
        state, path = self._coordinator.state, self._path
        push = state.model.layout.nbytes if journalled and state.model else 0
        needed = tensor_bytes(state) * (1 if os.path.exists(path) else 2) + push
        room = free_bytes(path) + sum(segments_of(path).values())
        remedy = "make room" + ", or pass journal=False" * journalled
        if room < needed:
            raise CheckpointError(
                f"cannot keep checkpoint {path!r}: that needs {needed:,} more bytes, and its disk "
                f"has {room:,}; {remedy}"
            )
        if room < needed + push * ((state.settings.quorum or 1) - 1):
            _log.warning(
                "the disk of %r is too small for a round of whole pushes; %s", path, remedy
            )

    def abort(self) -> None:
        """Undoes `claim` and `start`, without saving."""
        self._held.close()

    def close(self) -> None:
        """Saves for the last time, and gives up the path."""
        with self._held, overflow_logged():
            journalled, pending = self._journal is not None, self._coordinator.state.rounds.pending
            self._stop_threads()
            if journalled:
                self._checkpointer.end_journalled(self._coordinator, self._path)
            elif self._is_worth_saving():
                self._checkpointer.end_unjournalled(self._coordinator, self._path)
            elif pending:
                _log.warning("not saving the first round's %d contributions", len(pending))

    def _is_worth_saving(self) -> bool:
        state = self._coordinator.state
        return state.rounds.version > 0 if self._unasked else state.model is not None

    def _revision(self) -> tuple[int, int]:
        return self._coordinator.state.rounds.version, self._coordinator.state.edits

    def _save_by_clock(self) -> None:
        took = 0.0
        while not self._stopping.wait(max(_SAVE_SECONDS, took / _SAVING_SHARE) - took):
            began, revision = monotonic(), self._revision()
            if revision != self._saved and self._is_worth_saving():
                with failure_logged():
                    self._checkpointer.save(self._coordinator, self._path)
                    self._saved = revision
            took = monotonic() - began

    def capture(self, version: int) -> None:
        if self._every is not None and version >= self._first and version % self._every == 0:
            self._waiting.append(None)  # which frees an older copy before the next is made
            self._thread.due = True
            if not self._checkpointer.is_saving():
                with contextlib.suppress(MemoryError, CheckpointError):  # `flush` tries again
                    self._keep()

    def _keep(self) -> None:
        capture = self._checkpointer.capture(self._coordinator, self._path)
        if capture.detach():
            self._waiting.append(capture)

    def flush(self) -> None:
        if hasattr(self._thread, "due") and not self._coordinator.runner.is_interrupted():
            del self._thread.due
            with failure_logged(), self._checkpointer.turn:
                if not self._waiting:
                    pass  # another thread has written this version, or a later one
                elif capture := self._waiting.pop():
                    self._checkpointer.write(capture, self._path)
                else:
                    self._checkpointer.save(self._coordinator, self._path)
        journal = self._journal
        if journal and (self._shortener or journal.settled_bytes >= journal.checkpoint_due):
            self._keep_short(journal)

    def _keep_short(self, journal: Journal) -> None:
        """Starts a checkpoint, and waits for it if the journal has grown far beyond it already."""
        with self._starting:
            if self._shortener is not None and not self._shortener[0].is_alive():
                self._shortener = None
            if self._shortener is None:
                due = journal.settled_bytes >= journal.checkpoint_due
                if not due or self._journal is None or journal.failure:
                    return
                # A checkpoint sets this anew. If none can begin, the next try must wait a while.
                journal.checkpoint_due = journal.settled_bytes + journal.checkpoint_bytes // 2
                thread = threading.Thread(target=self._shorten, name="gradpool-save", daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    return _log.error("cannot save a checkpoint: %s; training goes on", error)
                self._shortener = thread, journal.settled_bytes
            thread, began_at = self._shortener
        behind = journal.settled_bytes - began_at > journal.checkpoint_bytes // 2
        if behind and not self._coordinator.runner.is_interrupted():
            thread.join()

    def _shorten(self) -> None:
        with failure_logged():
            self._checkpointer.save(self._coordinator, self._path)

    def _stop_threads(self) -> None:
        self._stopping.set()
        with self._starting:
            self._journal = None
            thread = self._timer if self._shortener is None else self._shortener[0]
            if thread.is_alive() and not self._coordinator.runner.is_interrupted():
                thread.join()

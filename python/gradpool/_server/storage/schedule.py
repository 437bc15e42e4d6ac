"""When a served checkpoint is saved: every so many versions, as a journal grows, and on close."""

import collections
import contextlib
import logging
import threading
from collections.abc import Iterator

from ..._protocol.settings import Settings
from ...errors import CheckpointError
from ..coordinator import Coordinator
from ..image import ServerImage
from ..state import JournalFailedError
from .checkpoint import Capture, Checkpointer
from .destination import OverflowedError
from .journal import Journal

_log = logging.getLogger("gradpool.checkpoint")


class Schedule:
    """Saves on the thread that closed the round, before its reply, while other threads go on.

    While one save is being written, only the newest of those that fall due waits with a copy.
    The checkpoints that keep a journal short have a thread of their own, since no reply needs them.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        checkpointer: Checkpointer,
        path: str,
        every: int | None,
        *,
        first: int = 1,
        journal: bool = False,
    ) -> None:
        """With `first=0` the initial model is saved too, so that no restart finds nothing."""
        if journal:
            check_journallable(coordinator.settings)
        self._coordinator = coordinator
        self._checkpointer = checkpointer
        self._path = path
        self._every = every
        self._first = first
        self._wants_journal = journal
        self._journal: Journal | None = None
        self._starting = threading.RLock()  # guards the next
        # The thread that shortens the journal, and the journal's `settled_bytes` when it began.
        self._shortener: tuple[threading.Thread, int] | None = None
        self._held = contextlib.ExitStack()
        self._thread = threading.local()  # has `due` if it owes a save
        # The next save. None stands for one that there was no memory to capture in advance.
        self._waiting: collections.deque[Capture | None] = collections.deque(maxlen=1)

    @property
    def journalled(self) -> bool:
        return self._journal is not None

    @property
    def failure(self) -> CheckpointError | None:
        """Why the server cannot go on, if its journal has failed."""
        return None if self._journal is None else self._journal.failure

    def claim(self) -> None:
        """Keeps other servers off the path, and changes no file yet. Raises CheckpointError."""
        destination = self._checkpointer.destination(self._path)
        destination.claim()
        self._held.callback(destination.release)

    def start(self) -> None:
        """Begins to follow the server."""
        if self._wants_journal:
            self._journal = self._checkpointer.start_journal(self._coordinator, self._path)
            self._held.callback(self._checkpointer.stop_journal, self._coordinator, self._journal)
            self._held.callback(self._stop_shortening)
        self._coordinator.closer.set_recorder(self, True)
        self._held.callback(self._coordinator.closer.set_recorder, self, False)

    def abort(self) -> None:
        """Undoes `claim` and `start`, without saving."""
        self._held.close()

    def close(self) -> None:
        """Saves for the last time, and gives up the path."""
        with self._held:
            journalled = self.journalled
            self._stop_shortening()
            if journalled or self._coordinator.state.model is not None:
                try:
                    self._checkpointer.save(
                        self._coordinator, self._path, detach=False, end_journal=journalled
                    )
                except OverflowedError as error:  # the file is in the best state that it can be
                    _log.error("%s", error)

    def capture(self, version: int) -> None:
        if self._every is not None and version >= self._first and version % self._every == 0:
            self._waiting.append(None)  # which frees an older copy before the next is made
            self._thread.due = True
            with contextlib.suppress(MemoryError, CheckpointError):  # `flush` tries again
                self._coordinator.paused(self._keep)

    def _keep(self, image: ServerImage) -> None:
        capture = self._checkpointer.capture(image, self._path)
        if capture.detach():
            self._waiting.append(capture)

    def flush(self) -> None:
        if hasattr(self._thread, "due") and not self._coordinator.is_interrupted():
            del self._thread.due
            with _failure_logged(), self._checkpointer.turn:
                if not self._waiting:
                    pass  # another thread has written this version, or a later one
                elif capture := self._waiting.pop():
                    self._checkpointer.write(capture, self._path)
                else:
                    self._checkpointer.save(self._coordinator, self._path, detach=False)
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
        if behind and not self._coordinator.is_interrupted():
            thread.join()

    def _shorten(self) -> None:
        with _failure_logged():
            self._checkpointer.save(self._coordinator, self._path)

    def _stop_shortening(self) -> None:
        with self._starting:
            self._journal = None
            if self._shortener is not None and not self._coordinator.is_interrupted():
                self._shortener[0].join()


def check_journallable(settings: Settings) -> None:
    if settings.averaging.kind == "custom":
        raise ValueError(
            "journal=True cannot go with a custom rule, which a restart could not replay; use "
            "checkpoint_every, or a strategy of gradpool's own"
        )


@contextlib.contextmanager
def _failure_logged() -> Iterator[None]:
    try:
        yield
    except JournalFailedError:
        pass  # the endpoint reports it, and stops
    except (CheckpointError, MemoryError) as error:
        _log.error("%s; training goes on", str(error) or "no memory for a checkpoint")

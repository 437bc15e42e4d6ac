"""When a served checkpoint is written: every so many versions, and when serving ends."""

import collections
import contextlib
import logging
import threading

from ...errors import CheckpointError
from ..coordinator import Coordinator
from ..image import ServerImage
from .checkpoint import Capture, Checkpointer, OverflowedError

_log = logging.getLogger("gradpool.checkpoint")


class Schedule:
    """Saves on the thread that closed the round, before its reply, while other threads go on.

    While one save is being written, only the newest of those that fall due waits with a copy.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        checkpointer: Checkpointer,
        path: str,
        every: int | None,
        *,
        first: int = 1,
    ) -> None:
        """With `first=0` the initial model is saved too, so that no restart finds nothing."""
        self._coordinator = coordinator
        self._checkpointer = checkpointer
        self._path = path
        self._every = every
        self._first = first
        self._held = contextlib.ExitStack()
        self._thread = threading.local()  # has `due` if it owes a save
        # The next save. None stands for one that there was no memory to capture in advance.
        self._waiting: collections.deque[Capture | None] = collections.deque(maxlen=1)

    def start(self) -> None:
        """Claims the path and begins to follow the server. Raises CheckpointError."""
        self._held.enter_context(self._checkpointer.claiming(self._path))
        self._coordinator.closer.set_recorder(self, True)
        self._held.callback(self._coordinator.closer.set_recorder, self, False)

    def abort(self) -> None:
        """Undoes `start`, without saving."""
        self._held.close()

    def close(self) -> None:
        """Saves for the last time, and gives up the path."""
        with self._held:
            if self._coordinator.state.model is not None:
                try:
                    self._checkpointer.save(self._coordinator, self._path, detach=False)
                except OverflowedError as error:  # the file is in the best state that it can be
                    _log.error("%s", error)

    def capture(self, version: int) -> None:
        if self._every is not None and version >= self._first and version % self._every == 0:
            self._waiting.append(None)  # which frees an older copy before the next is made
            self._thread.due = True
            with contextlib.suppress(MemoryError):
                self._coordinator.paused(self._keep)

    def _keep(self, image: ServerImage) -> None:
        capture = self._checkpointer.capture(image)
        if capture.detach():
            self._waiting.append(capture)

    def flush(self) -> None:
        if not hasattr(self._thread, "due") or self._coordinator.is_interrupted():
            return
        del self._thread.due
        try:
            with self._checkpointer.turn:
                if not self._waiting:
                    return  # another thread has written this version, or a later one
                if capture := self._waiting.pop():
                    self._checkpointer.write(capture, self._path)
                else:
                    self._checkpointer.save(self._coordinator, self._path, detach=False)
        except (CheckpointError, MemoryError) as error:
            _log.error("%s; training goes on", str(error) or "no memory for a checkpoint")

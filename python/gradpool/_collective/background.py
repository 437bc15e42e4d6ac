"""A second set of links among a group's ranks, for collectives that run while they compute."""

import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Self, TypeVar

from .. import errors
from .collective_thread import CollectiveThread
from .communicator import Communicator

_log = logging.getLogger("gradpool.training")

_T = TypeVar("_T")


class Background:
    """A communicator of its own, and the thread that uses it.

    On the group's own communicator, a collective in the background would reach different ranks in
    a different order with those that the program makes meanwhile. This one has no timeout, since a
    rank may start long before the others; `result` applies the group's. It ends with the group.
    """

    def __init__(self, parent: Communicator, communicator: Communicator) -> None:
        self.communicator = communicator
        self._parent = weakref.proxy(parent)
        self._thread = CollectiveThread()
        self.close = weakref.finalize(self, _close, communicator, self._thread)
        parent.attach(communicator, self.close)

    @classmethod
    def open(cls, parent: Communicator, *, required: bool = False) -> Self | None:
        """A collective. If the links cannot be made, every rank logs why and returns None.

        If they are `required`, every rank raises instead.
        """
        parent.all_gather(b"", call="the start of overlap")
        communicator, problem = None, "another rank could not make its links"
        try:
            communicator = parent.twin()
        except (errors.GradpoolError, OSError, ValueError) as error:
            problem = str(error)
        try:
            if all(parent.all_gather(b"1" if communicator else b"", call="the start of overlap")):
                assert communicator is not None
                opened, communicator = cls(parent, communicator), None
                return opened
        finally:
            if communicator is not None:
                communicator.close()
        if required:
            raise errors.GradpoolError(f"overlap needs a second set of links, but: {problem}")
        _log.warning("gradients will not travel during backward(): %s", problem)
        return None

    def submit(self, function: Callable[[], _T]) -> Future[_T]:
        """Queues a function that uses `communicator`. Every rank must queue the same ones."""
        return self._thread.submit(function)

    def result(self, future: Future[_T]) -> _T:
        """Waits for a function that every rank has queued by now.

        As after any collective, an error other than a mismatch takes this rank out of the group.
        """
        seconds = self._parent.settings.timeout
        try:
            if not wait([future], min(seconds, 1e9)).done:
                raise errors.TimeoutError(
                    f"the averaging of gradients timed out after {seconds:g} s, waiting for "
                    "another rank"
                )
            return future.result()
        except errors.TensorMismatchError:
            raise
        except BaseException as error:
            self._parent.abort(error)
            raise


def _close(communicator: Communicator, thread: CollectiveThread) -> None:
    communicator.close()  # which ends the collective that the thread may be waiting in
    thread.stop()

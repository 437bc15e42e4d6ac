"""Makes a worker leave its job when its program ends well without having closed it."""

import atexit
import logging
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable

from ...errors import GradpoolError

_log = logging.getLogger("gradpool.training")


def is_success(error: BaseException | None) -> bool:
    """Whether a program that ends with this exception has the exit status 0."""
    return error is None or (isinstance(error, SystemExit) and error.code in (0, None))


class Farewell:
    """Calls `leave` when the process exits, or sooner if `wrapper` is collected, unless cancelled.

    A wrapper that is local to `main()` is collected before the exit. The collector may run under
    any lock, so `leave` then gets a thread of its own, which the exit waits for.
    """

    def __init__(self, wrapper: object, leave: Callable[[], None]) -> None:
        self._leave, self._pid = leave, os.getpid()
        self._thread = threading.Thread(
            target=self._try_leaving, name="gradpool-leave", daemon=True
        )
        self._collected = weakref.finalize(wrapper, self._after_collection)
        self._collected.atexit = False
        atexit.register(self._at_exit)
        # A child of multiprocessing ends without running the functions of atexit.
        self._in_child = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def cancel(self) -> None:
        self._collected.detach()
        atexit.unregister(self._at_exit)
        self._in_child.cancel()

    def wait(self) -> None:
        """Returns once a wrapper that has been collected has left."""
        if self._thread.ident is not None:
            self._thread.join()

    def _after_collection(self) -> None:
        if os.getpid() == self._pid:
            self._thread.start()

    def _at_exit(self) -> None:
        if (
            os.getpid() == self._pid
            and not hasattr(sys, "last_value")
            and is_success(sys.exception())
        ):
            self.wait()
            self._try_leaving()

    def _try_leaving(self) -> None:
        try:
            self._leave()
        except (GradpoolError, ValueError) as error:
            _log.warning("a DiLoCo worker that was never closed could not leave its job: %s", error)

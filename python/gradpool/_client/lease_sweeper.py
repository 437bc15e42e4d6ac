"""Gives back the snapshots that an idle client's user has dropped."""

import threading
import weakref

from .call_lock import CallLock
from .server_proxy import ServerProxy

_SWEEP_SECONDS = 0.5


class LeaseSweeper:
    """A thread that runs while a client holds snapshots in shared memory.

    The server keeps such a version until it is told to let go. A client tells it with its next
    request, but an evaluator may make none for an hour. The thread polls, since waking it at each
    drop would slow a busy reader down.
    """

    def __init__(self, lock: CallLock) -> None:
        self.running = False  # changed under the client's lock
        self._lock = lock
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, proxy: ServerProxy) -> None:
        # A weak reference, so that a forgotten client is still collected and disconnects.
        thread = threading.Thread(
            target=self._sweep, args=(weakref.ref(proxy),), name="gradpool-leases", daemon=True
        )
        thread.start()
        self._thread, self.running = thread, True

    def stop(self) -> None:
        """Returns once the thread has ended."""
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()

    def _sweep(self, reference: "weakref.ref[ServerProxy]") -> None:
        lock = self._lock.lock
        while not self._stopped.wait(_SWEEP_SECONDS):
            if lock.acquire(blocking=False):  # or else a call is in progress
                try:
                    proxy = reference()
                    self.running = proxy is not None and proxy.release_dropped()
                    del proxy
                    if not self.running:
                        return
                finally:
                    lock.release()

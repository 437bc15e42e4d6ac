"""Threads that wait for a change in the server."""

import threading


class Waiters:
    """Unlike with a `Condition`, the woken do not queue for the lock that their waker still holds.

    Call `enlist` and `wake_all` with that lock, and `sleep` without it.
    """

    def __init__(self) -> None:
        self._gates: set[threading.Lock] = set()

    def enlist(self) -> threading.Lock:
        gate = threading.Lock()
        gate.acquire()
        self._gates.add(gate)
        return gate

    def sleep(self, gate: threading.Lock, seconds: float) -> None:
        """Returns at the first `wake_all` since `enlist`, or after `seconds`."""
        try:
            gate.acquire(timeout=max(seconds, 0))
        finally:
            self._gates.discard(gate)

    def wake_all(self) -> None:
        if self._gates:
            gates, self._gates = self._gates, set()
            for gate in list(gates):
                gate.release()

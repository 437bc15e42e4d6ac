"""Merges several processes' output into this one's stdout, without mixing their lines."""

import contextlib
import os
import select
import threading
from collections.abc import Iterator

_STDOUT = 1
_PAUSE_MILLISECONDS = 500  # after which an unfinished line, such as a prompt, goes out as it is
_MOST_BYTES = 1 << 20  # all that a pipe can hold, and the longest line that is kept whole


class WholeLines:
    """Gives each process a pipe, and a thread that copies from it a whole line at a time."""

    def __init__(self) -> None:
        self._writing = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._ended = False

    @contextlib.contextmanager
    def pipe(self) -> Iterator[int]:
        """A descriptor to give one process as its stdout."""
        source, sink = os.pipe()
        try:
            thread = threading.Thread(target=self._forward, args=(source,), daemon=True)
            thread.start()
            self._threads.append(thread)
            yield sink
        finally:
            os.close(sink)

    def finish(self, seconds: float | None) -> None:
        """Call once the processes have ended. Waits that long for each one's output to go out."""
        self._ended = True  # a process that left the job may hold its pipe open for ever
        for thread in self._threads:
            thread.join(seconds)

    def _forward(self, source: int) -> None:
        """Copies one pipe to stdout.

        If stdout's reader goes away, this closes the pipe, so that the process finds out too.
        """
        poller, held, last = select.poll(), b"", False
        poller.register(source, select.POLLIN)
        with open(source, "rb", buffering=0) as pipe, contextlib.suppress(OSError):
            while not last:
                last, more = self._ended, b""
                if poller.poll(0 if last else _PAUSE_MILLISECONDS):
                    more = pipe.read(_MOST_BYTES)
                    last = last or not more
                held += more
                waits = more and not last and len(held) < _MOST_BYTES
                end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1 if waits else len(held)
                self._write(held[:end])
                held = held[end:]

    def _write(self, data: bytes) -> None:
        with self._writing:
            while data:
                select.select([], [_STDOUT], [])  # it may have been given to us non-blocking
                data = data[os.write(_STDOUT, data) :]

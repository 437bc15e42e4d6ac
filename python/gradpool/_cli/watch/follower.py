"""Copies one server's history, through its restarts and takeovers."""

import threading
import time
from collections.abc import Callable

import msgspec

from ..._base.wording import printable
from ..._client.core import ClientCore
from ..._protocol.history import History, JobSample, decode_sample
from ..._protocol.messages import GetHistory, RecentHistory
from ...errors import GradpoolError, ServerRestartedError

_PAUSE_SECONDS = 0.5
_SLACK_SECONDS = 2.0  # for a reply's journey


class ServerFollower:
    """Outlives the server, and so keeps what a restarted one has forgotten. Connects `core`.

    Attributes:
        history: By this machine's clock.
        problem: Why the server does not answer now, or None if it does.
        tell: Is given each new sample once.
    """

    def __init__(self, address: str, core: ClientCore) -> None:
        self.address, self.history = address, History()
        self.problem: str | None = None
        self.tell: Callable[[list[JobSample]], None] = lambda samples: None
        self._core = core
        self._closed = threading.Event()
        self._offset = 0.0  # from the server's clock to this one
        self._end = 0.0  # of the last sample
        core.connect()

    def follow(self) -> None:
        """Polls until another thread closes it."""
        while not self._closed.wait(_PAUSE_SECONDS):
            try:
                self.poll()
                self.problem = None
            except ServerRestartedError:
                pass
            except (GradpoolError, msgspec.DecodeError) as error:
                self.problem = printable(str(error))

    def close(self) -> None:
        self._closed.set()
        self._core.close()

    def poll(self) -> None:
        """Adds the server's new samples to the history."""
        seconds = max(time.time() - self._end, 0.0) + 2 * _SLACK_SECONDS
        reply = self._core.ask(GetHistory(seconds), RecentHistory)
        # It is kept while it is about right, so that each sample begins where the last one ends.
        if abs((offset := time.time() - reply.now) - self._offset) > _SLACK_SECONDS:
            self._offset = offset
        new = []
        for sample in map(decode_sample, reply.samples):
            sample.shift(self._offset)
            if self._end <= sample.start < sample.end:
                self.history.add(sample)
                self._end = sample.end
                new.append(sample)
        self.tell(new)

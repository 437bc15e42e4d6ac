"""The signals that ask a command to stop."""

import signal
import sys


def stop_signals() -> list[signal.Signals]:
    """SIGINT, SIGTERM, and SIGHUP unless it is ignored, as under nohup."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


class StopRequest:
    """A request to stop. It exits at once during start-up, while there is nothing to lose.

    Further requests are ignored, so that an impatient second Ctrl-C cannot cost the last save.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._deferred = False
        self._numbers = stop_signals()
        for number in self._numbers:
            signal.signal(number, self._handle)

    def defer(self) -> None:
        """From now on, a request only sets `received`."""
        self._deferred = True

    def _handle(self, number: int, _: object) -> None:
        for each in self._numbers:
            signal.signal(each, signal.SIG_IGN)
        self.received = signal.Signals(number)
        if not self._deferred:
            sys.exit(0)

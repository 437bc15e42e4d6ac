"""`gradpool run --elastic`: the job's server, and the rule on replacing a rank that has failed."""

import contextlib
import socket
import time
from collections.abc import Callable
from typing import Literal, TypeVar

from ..._base.closing import Closing
from ..._client.core import ClientCore
from ..._protocol.messages import Done, ExpectRanks
from ..._protocol.stats import ElasticStats
from ..._server.net.endpoint import serve
from ..._server.parameter_server import ParameterServer, coordinator_of
from ..._training.elastic.membership import REPLACEMENT
from ..._transport import Deadline
from ...errors import GradpoolError, ServerRestartedError

_FRUITLESS_FAILURES = 3  # for each rank; then the script is likelier at fault than the machine
_ASKING_SECONDS = 3.0  # after which the launcher does without an answer from the server

_Result = TypeVar("_Result")


class Replacements(Closing):
    """A client of the server at `address`, or of one that it runs in this process.

    Attributes:
        address: The server's.
        variables: What every rank's environment gains.
    """

    def __init__(self, ranks: int, address: str | None = None) -> None:
        with contextlib.ExitStack() as held:
            own = None
            if address is None:
                own = ParameterServer()
                coordinator_of(own).arbiter.grace = 0.0
                address = held.enter_context(serve(own)).address
            self._client = ClientCore(own or address)
            self._client.connect()
            held.callback(self._client.close)
            # Or the first rank could finish a short job before the last has started.
            self._client.ask(ExpectRanks(ranks, first=True), Done)
            self._held = held.pop_all()
        self.address = address
        self.variables = {"GRADPOOL_SERVER": address, REPLACEMENT: ""}
        self._ranks = self._expected = ranks
        self._began = time.monotonic()
        self._furthest = 0  # the most steps that the job had at any failure
        self._fruitless = 0  # the failures since it last got further

    def judge(self, pid: int, *, replacement: bool) -> Literal["replace", "ignore", "stop"]:
        """What to do about a process that has failed, which may itself be a `replacement`."""
        stats, process = self._stats(), (socket.gethostname(), pid)
        if stats is not None and stats.finished:
            # The failure of a rank that the job finished without does not spoil the result.
            own = [event.what for event in stats.events if (event.host, event.pid) == process]
            done_without = own[-1] == "lost" if own else replacement
            return "ignore" if done_without else "stop"
        if stats is not None and stats.steps > self._furthest:
            self._furthest, self._fruitless = stats.steps, 0
        self._fruitless += 1
        return "replace" if self._fruitless <= _FRUITLESS_FAILURES * self._ranks else "stop"

    def expect(self, ranks: int) -> None:
        """Lowers how many ranks a job that has not begun waits for, since some have exited."""
        if ranks < self._expected:
            self._expected = ranks
            self._ask(lambda scope: self._client.ask(ExpectRanks(ranks, first=False), Done, scope))

    def lost_rank_zero(self) -> bool:
        """Whether rank 0 died after the last step, so that nobody did what it had left to do."""
        stats = self._stats()
        return stats is not None and stats.lost_rank_zero

    def close(self) -> None:
        self._held.close()

    def _stats(self) -> ElasticStats | None:
        stats = self._ask(self._client.stats)
        if stats is None or (job := stats.elastic) is None:
            return None
        age = time.monotonic() - self._began
        is_an_earlier_one = job.finished and all(each.seconds_ago > age for each in job.events)
        return None if is_an_earlier_one else job

    def _ask(self, call: Callable[[Deadline], _Result]) -> _Result | None:
        """None if the server is down, which the ranks outlast."""
        scope = Deadline(_ASKING_SECONDS)
        with contextlib.suppress(GradpoolError):
            with contextlib.suppress(ServerRestartedError):
                return call(scope)
            return call(scope)
        return None

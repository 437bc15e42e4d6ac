"""`gradpool run --elastic`: the job's server, and the rule on replacing a rank that has failed."""

from typing import Literal

from .._base.closing import Closing
from .._server.endpoint import serve
from .._server.parameter_server import ParameterServer, coordinator_of
from .._training.elastic.membership import REPLACEMENT

_FRUITLESS_FAILURES = 3  # for each rank; then the script is likelier at fault than the machine


class Replacements(Closing):
    """Runs the server in this process.

    Attributes:
        variables: What every rank's environment gains.
    """

    def __init__(self, ranks: int) -> None:
        server = ParameterServer()
        self._arbiter = coordinator_of(server).arbiter
        # Without waiting for all, the first rank could finish a short job before the last starts.
        self._arbiter.founders, self._arbiter.grace = ranks, 0.0
        self._endpoint = serve(server)
        self.variables = {"GRADPOOL_SERVER": self._endpoint.address, REPLACEMENT: ""}
        self._ranks = ranks
        self._furthest = 0  # the most steps that the job had at any failure
        self._fruitless = 0  # the failures since it last got further

    def judge(self, pid: int, *, replacement: bool) -> Literal["replace", "ignore", "stop"]:
        """What to do about a process that has failed, which may itself be a `replacement`."""
        stats = self._arbiter.stats()
        if stats is not None and stats.finished:
            # The failure of a rank that the job finished without does not spoil the result.
            own = [event.what for event in stats.events if event.pid == pid]
            done_without = own[-1] == "lost" if own else replacement
            return "ignore" if done_without else "stop"
        if stats is not None and stats.steps > self._furthest:
            self._furthest, self._fruitless = stats.steps, 0
        self._fruitless += 1
        return "replace" if self._fruitless <= _FRUITLESS_FAILURES * self._ranks else "stop"

    def expect(self, ranks: int) -> None:
        """Sets how many ranks a job that has not begun waits for, since some may have exited."""
        self._arbiter.founders = ranks

    def close(self) -> None:
        self._endpoint.close()

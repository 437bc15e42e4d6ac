"""One rank's place in an elastic job: applying for each generation, and forming its group."""

import contextlib
import logging
import os
import secrets
import socket
import threading
from time import monotonic
from typing import Literal

from ... import errors
from ..._base.forks import ProcessBound
from ..._base.long_wait import LongWait
from ..._base.stopwatch import WAIT
from ..._base.wording import printable
from ..._client.channels.failover import ServerAddresses
from ..._collective import Group, communicator_of, keyed_group
from ..._protocol.elastic import Application, Generation, JobView, RankAddress, RankReport, Standing
from ..._protocol.pulse import Meter
from ..._transport import Address, Credentials, Deadline, Expired
from ..roll_call import Team
from .reachability import OwnPort, Probes
from .reporter import Reporter
from .settings import Elastic

_log = logging.getLogger("gradpool.elastic")

REPLACEMENT = "GRADPOOL_REPLACEMENT"  # set by `gradpool run --elastic` for a rank that it restarts
_LEAST_FORMING_SECONDS = 5.0


class RankMembership(ProcessBound):
    """Keeps the server informed, and acts on its answers.

    The rank's own thread calls the methods. The reporter's thread reads the attributes, and ends a
    generation that the server says is broken.

    Attributes:
        standing, steps: What this rank's model is worth, and how far it has come.
        generation: The last that it was given a place in.
        team: The job that trains in that generation, once it has started.
        busy_since: When the rank's present call began, by `monotonic`; None between calls.
        saved: The steps of the last checkpoint that this rank wrote, and when.
    """

    def __init__(self, settings: Elastic, meter: Meter) -> None:
        super().__init__()
        self.meter = meter
        self.saved: tuple[int, float] | None = None
        self._sent = 0  # bytes, in the groups of earlier generations
        self.standing: Standing = "new"
        self.steps = settings.steps
        self.generation: Generation | None = None
        self.team: Team | None = None
        self.busy_since: float | None = None
        self._settings = settings
        self._server = ServerAddresses.parse(settings.server)
        self._credentials = Credentials.of(settings.token, settings.tls, settings.insecure)
        self._id, self._host = secrets.token_hex(8), socket.gethostname()
        self._replacement = bool(os.environ.get(REPLACEMENT))
        self._changed = threading.Condition()
        self._application: Application | None = None
        self._view = JobView()  # the latest answer to that application
        self._farewell: Literal["left", "finished"] | None = None
        self._known_as_member = False  # whether the server has heard that this rank has the model
        self._closed = False
        self._forming = Deadline()  # cancelled to end the forming of `generation`
        self._group: Group | None = None
        self._advertised = Address.parse(settings.advertise or "0.0.0.0:0")
        self._port: OwnPort | None = None
        self._probes = Probes()
        with self._changed:  # so that its thread waits for the attribute
            self._reporter = Reporter(
                self._server, self._credentials, settings.lost_after, self._compose, self._receive
            )

    def apply(
        self, deadline: Deadline, *, edited: bool, closing: bool, admits: bool
    ) -> Generation | None:
        """Gives up the present generation, and waits for a place in another.

        Returns None for a `closing` rank that the job has gone on without.
        """
        self.abandon()
        port = OwnPort(self._advertised.port)
        with self.meter.held_up(WAIT), self._changed:
            self._port, self._application = port, Application(edited, closing, admits)
            self._view = JobView()
            self._reporter.hurry()
            began, long_wait = monotonic(), LongWait()
            while self._application is not None:
                if closing and self._view.excluded:
                    return None
                self._raise_if_refused()
                if long_wait.is_due(waited := monotonic() - began):
                    _log.warning(
                        "the elastic job has waited %.0f s for %s", waited, self._awaited()
                    )
                try:
                    self._changed.wait(deadline.slice())
                except Expired:
                    raise errors.TimeoutError(
                        f"the elastic job waited {self._settings.timeout:g} s for {self._awaited()}"
                    ) from None
            return self.generation

    def form(self) -> Group:
        """The group of the generation that `apply` returned."""
        generation, settings = self.generation, self._settings
        assert generation is not None
        rank = generation.members.index(self._id)
        everywhere = "::" if ":" in self._reporter.host else "0.0.0.0"
        host = generation.ip or (self._reporter.host if rank else everywhere)
        advertised = None
        with self._changed:
            assert self._port is not None
            self._port.lend()
            if settings.advertise is not None:
                advertised = Address(self._advertised.host, self._port.number)
                host = host if rank else everywhere
        self._group = keyed_group(
            rank,
            len(generation.members),
            Address(host, generation.port),
            key=generation.key.encode(),
            credentials=self._credentials,
            transport=settings.transport,
            timeout=settings.timeout,
            connect_timeout=max(settings.lost_after, _LEAST_FORMING_SECONDS),
            lost_after=settings.lost_after,
            scope=self._forming,
            advertise=advertised,
        )
        return self._group

    def started(self, team: Team, steps: int) -> None:
        """Notes that this rank now has the job's model.

        Rank 0, which every step needs, first waits for the server to know, unless that is down. If
        the job's first ranks all died before it did, a newcomer would silently begin again.
        """
        with self._changed:
            self.team, self.steps, self.standing = team, steps, "member"
            if self._port is not None:
                self._port.lent = False
            self._reporter.hurry()
            if team.rank == 0:
                self._changed.wait_for(lambda: self._known_as_member, self._settings.lost_after / 2)
                self._known_as_member = True

    def abandon(self) -> None:
        """Leaves the present generation's group, so that the others give it up too."""
        with self._changed:
            self._sent = self._bytes_sent()
            group, port = self._group, self._port
            self._group = self._port = self.team = None
        if group is not None:
            group.close()
        if port is not None:
            port.close()

    def close(self, farewell: Literal["left", "finished"] | None = None) -> None:
        """Without a `farewell`, the server takes this rank for dead."""
        if self._inherited or self._closed:
            return
        self.abandon()
        with self._changed:
            self._farewell, self._closed, self._application = farewell, True, None
        self._reporter.close(farewell=farewell is not None)

    def _raise_if_refused(self) -> None:
        """Raises if waiting cannot help."""
        if self._view.misfit:
            raise ValueError(printable(self._view.refusal))
        if self._view.refusal:
            raise errors.WorkerLostError(printable(self._view.refusal), [])
        problem = self._reporter.problem
        # A member waits even so, since its server may yet be restarted with the right settings.
        wrong = errors.AuthenticationError | errors.ProtocolError | ValueError
        if self.generation is None and isinstance(problem, wrong):
            raise problem

    def _awaited(self) -> str:
        if (problem := self._reporter.problem) is not None:
            return f"its server ({problem})"
        return printable(self._view.waiting_for) or f"its server at {self._server}"

    def _compose(self, ip: str) -> RankReport | None:
        with self._changed:
            if self._closed and self._farewell is None:
                return None
            port, named = self._port, self._advertised.host not in ("0.0.0.0", "::")
            return RankReport(
                self._id,
                self._host,
                os.getpid(),
                self._settings.min_size,
                self._settings.lost_after,
                self._replacement,
                self.standing,
                self.steps,
                self.generation,
                self._application,
                self._farewell,
                self._settings.job or "",
                self.meter.pulse(),
                self._bytes_sent(),
                (saved := self.saved) and (saved[0], monotonic() - saved[1]),
                address=RankAddress(
                    self._advertised.host if named else ip, port.number if port else 0
                ),
                answers=port is not None and not port.lent,
                probed=self._probes.results(),
            )

    def _bytes_sent(self) -> int:
        group = self._group
        return self._sent + (0 if group is None else sum(communicator_of(group).bytes_sent()))

    def _receive(self, report: RankReport, view: JobView) -> None:
        with self._changed:
            self._probes.follow(view.probes, self._reporter.host, self._reporter.hurry)
            if self._port is not None:
                self._port.answer(view.probed)
            if report.standing == "member" and not self._known_as_member:
                self._known_as_member = True
                self._changed.notify_all()
            if self._application is not None:
                if report.application is not None and report.generation == self.generation:
                    self._take_answer(view)
                return
            if report.generation != self.generation:
                return  # the answer is about a generation that is over
            if self.team is not None:
                self.team.newcomer_seen_here = view.newcomers
            # A member that has only lost the server may be training well. So a broken generation
            # is ended here only while it forms, or once a call has been held up.
            since = self.busy_since
            held_up = since is not None and monotonic() - since > self._settings.lost_after / 2
            if not (view.excluded or (view.broken and (self.team is None or held_up))):
                return
            self._forming.cancelled, group = True, self._group
        if group is not None:
            reason = (
                "the job has gone on without this rank" if view.excluded else "a rank is silent"
            )
            with contextlib.suppress(OSError):
                communicator_of(group).abort(errors.WorkerLostError(reason, []))

    def _take_answer(self, view: JobView) -> None:
        self._view, given, last = view, view.generation, self.generation
        if given is not None and given != last and self._id in given.members:
            follows = last is not None and (given.job, given.number) == (last.job, last.number + 1)
            if self.standing == "member" and not follows:
                self.standing = "returning"
            self.generation, self._application, self._forming = given, None, Deadline()
        self._changed.notify_all()

"""One worker's part in a job: its turns, its unsent steps, and what it does after a failure."""

import functools
import logging
import math
import threading
from collections.abc import Callable
from time import monotonic

from ..._base import checks
from ..._base.job_thread import JobThread
from ..._base.stopwatch import Spent
from ..._client.remote_model import RemoteModel
from ..._protocol.messages import SyncNote, Turn
from ..._protocol.pulse import Meter
from ..._tensors.error_feedback import Residuals
from ..._transport import Deadline
from ..._update.optimizers import OptimizerMap
from ...errors import NonFiniteError, ServerRestartedError, StaleUpdateError
from .._model.module import ModuleTensors
from .anchors import Anchors
from .enrolment import Enrolment, job_status
from .farewell import Farewell
from .flight import Flight, Route
from .fragments import Fragments
from .joining import warn_of_no_averaging
from .position import Position
from .ranks import Outcome
from .schedule import SyncSchedule
from .server_view import ServerView
from .siblings import Sibling
from .trained import Trained

_log = logging.getLogger("gradpool.training")


class Syncer:
    """Keeps a module in step with a server. At most one fragment is in flight at a time.

    `leave` may be called from another thread or a signal handler, at any moment of the other
    methods. Those then raise `ClosedError`, or some error of their client's closing.

    Attributes:
        behind: The model and the anchors cannot be trusted until `catch_up`, after a failure.
        written, dropped: The tensors that it has written and how many syncs it has dropped, since
            the last `outcome`.
        while_waiting: Called now and then during a wait for a round. It may `leave`.
    """

    def __init__(
        self,
        replica: ModuleTensors,
        trained: Trained,
        remote: RemoteModel,
        enrolment: Enrolment,
        fragments: Fragments,
        schedule: SyncSchedule,
        outer: OptimizerMap | None,
        meter: Meter,
    ) -> None:
        self.remote, self.fragments, self.schedule = remote, fragments, schedule
        self.replica, self.anchors, self.enrolment = replica, Anchors(replica), enrolment
        borrows = not (schedule.by_clock or schedule.delay or schedule.mix)
        self.route = Route(remote, self.anchors, outer, sorted(replica.unaveraged), borrows)
        self.position = Position(schedule.fragments)
        self.view = ServerView(remote, self.anchors, fragments, self.position, enrolment, meter)
        self.trained = trained
        self.while_waiting: Callable[[], None] = lambda: None
        self.flight: Flight | None = None
        self.behind = self.ended = False
        self.written: set[int] = set()
        self.dropped = 0
        self.final_residuals: list[Residuals] = []  # compression's, once the client is closed
        self._pushed_at = monotonic()
        self._async_workers, self._warned = 0, False
        self._meter = remote.core.meters.told = meter
        self._calls_at_launch: Spent = 0.0, 0.0, 0.0
        self._lock = threading.RLock()  # between `leave` and the bookkeeping; never held in a wait
        self._thread = JobThread("gradpool-diloco")
        self._sibling = Sibling(remote, replica)
        self._farewell: Farewell | None = None
        self._goodbye_seconds = math.inf  # for telling the server that this worker has left

    def join(self, owns_client: bool) -> None:
        """Initialises the server if need be, and gives the model the server's values."""
        try:
            self._join(owns_client)
        except BaseException:
            self.end(clean=False)
            raise

    def leave_after(self, wrapper: object) -> None:
        """Arranges to leave at the exit, or when `wrapper` is collected."""
        self._farewell = Farewell(wrapper, self._leave_unasked)
        self._sibling.await_farewell = self._farewell.wait

    def outcome(self) -> Outcome:
        """Where the worker is now, and what has happened since the last call."""
        written, dropped, self.written, self.dropped = self.written, self.dropped, set(), 0
        return Outcome(
            self.remote.worker_id,
            self.position.steps,
            dropped,
            self._quiet_steps(),
            self.behind,
            self.ended,
            self.position.weighted,
            sorted(written),
        )

    def _join(self, owns_client: bool) -> None:
        remote, anchors, layout = self.remote, self.anchors, self.replica.layout
        local = sorted(set(range(len(layout))).difference(self.view.shared))
        for indices in (*self.fragments.members, local):
            anchors.copy_model(anchors.of(indices))
        arrival = self.enrolment.arrival
        found = arrival or remote.retrying(lambda: job_status(remote.core))
        self.view.check_fragments(found)
        # Rounds should not wait for a newcomer's download, so it stops being a member meanwhile.
        # But a ready client was perhaps connected early, so that the first round would wait for it.
        aside = found.may_step_aside and (owns_client or found.version > 0)
        if aside and arrival is None:
            remote.retrying(lambda: remote.core.set_member(False))
        with self.view.held_up():
            created = remote.attach(layout, anchors.tensors)
        if created:
            remote.retrying(lambda: self.enrolment.declare_start(remote.core))

        def download() -> None:
            remote.pull(anchors.bound(anchors.of(list(range(len(layout))))))
            if aside:
                self.view.pull_changes(remote.versions)

        self.view.refresh(download, rejoin=aside, known=None if aside else arrival)
        anchors.reset_model(local)
        self.written.update(local)
        self.adopt_server_model()
        self._thread.post(lambda: None)  # starts it now, which a signal handler could not do
        if remote.core.settings.quorum == 1:
            self._async_workers = self.view.status.workers
        self._warn_once()

    # The schedule

    def _quiet_steps(self) -> int:
        """How many of the coming steps will neither push nor take in an answer."""
        if self.schedule.by_clock or self.behind:
            return 0
        due = self.schedule.turn_steps - (0 if self.flight else self.schedule.delay)
        return max(due - self.position.into_turn - 1, 0)

    def advance(self) -> None:
        """Does what is due after a step."""
        schedule, position = self.schedule, self.position
        if schedule.by_clock:
            if self.flight is not None and self.flight.done:
                self._land(0.0)
            if self.flight is None and monotonic() >= self._pushed_at + schedule.turn_seconds:
                self._launch()
        else:
            if self.flight is None and position.into_turn + schedule.delay >= schedule.turn_steps:
                self._launch(early=max(schedule.turn_steps - position.into_turn, 0))
            if position.into_turn >= schedule.turn_steps:
                self._land(schedule.mix)
        self._warn_once()

    def sync(self, last: bool = False) -> None:
        """Sends every unsent step, and gives the model the server's values."""
        if self.behind:
            self.catch_up()
        elif self.flight is not None:
            self._land(self.schedule.mix)
        if any(self.position.covered):
            for _ in self.fragments.members:
                self._launch(last)
                if not self._land(0.0, keep_progress=False):
                    break
        elif not last:
            self.refresh_anchors()
            self.adopt_server_model(keep_steps=True)
        elif self.schedule.mix:
            self._reset_model()
        self.position.into_turn, self._pushed_at = 0, monotonic()
        self._warn_once()

    def _launch(self, last: bool = False, *, early: int = 0) -> None:
        with self._lock:
            self._check_open()
            flight = self._prepare(early)
            if last and (others := self._sibling.others()):  # a last sync may be early
                flight.before_pull = functools.partial(
                    self._sibling.await_round, others=others, scope=flight.scope
                )
            self._check_open()
            try:
                self.flight = flight
                self.position.covered[flight.fragment] = 0
                self.position.weights[flight.fragment] = 0.0
                self._pushed_at = monotonic()
                self._calls_at_launch = self.remote.core.meters.calls.read()
                self._thread.post(flight.run)
            except BaseException:
                self.behind = True
                raise

    def _prepare(self, early: int = 0) -> Flight:
        """The push of the fragment that is due, `early` steps before the end of its turn.

        Nothing else changes. The note gives the position at that end, since a worker that takes
        its `steps` from this round begins the next turn.
        """
        anchors, position, schedule = self.anchors, self.position, self.schedule
        fragment, plan = position.turn, self.fragments.plan
        members = self.fragments.members[fragment]
        travelling = anchors.travelling(members)
        drift = (
            {i: self.view.scratch[i] for i in travelling} if not plan else anchors.blank(travelling)
        )
        finite = anchors.write_drift(drift)
        pushed = {}
        if schedule.by_clock:
            pushed = anchors.blank([i for i in travelling if i not in self.replica.layout.buffers])
            anchors.copy_model(pushed)
        covered, weight = position.covered[fragment], position.weights[fragment]
        note = SyncNote(
            position.steps + early,
            weight if position.weighted else schedule.share(covered),
            bool(position.weighted),
            Turn(plan, schedule.fragments, fragment, self.view.version) if plan else None,
            self._meter.host,
            {name: float(value) for name, value in position.report.items()},
        )
        self.remote.rewind(self.view.pulled_at[fragment])
        frozen = sorted(set(members).difference(travelling))
        flight = Flight(self.route, fragment, note, covered, weight, drift, pushed, frozen)
        flight.last_version, flight.finite = self.view.version, finite
        return flight

    def _land(self, mix: float, keep_progress: bool = True) -> bool:
        """Waits for the flight, and takes in its answer. Returns False if it was dropped."""
        flight = self.flight
        assert flight is not None
        try:
            if not self.ended:
                with self.view.held_up(self._calls_at_launch):
                    flight.await_answer(self.while_waiting)
            with self._lock:
                self._check_open()
                self._async_workers = flight.async_workers
                if flight.error is not None:
                    raise flight.error
                if flight.refusal is not None:
                    self._count_drop(flight.refusal)
                    self.position.begin_cycle(0)
                    mix, keep_progress = 0.0, False
                self.written.update(flight.arrays)
                self.anchors.take_in(flight.arrays, mix, flight.pushed if keep_progress else {})
                self.trained.note()
                self.position.steps = max(self.position.steps, flight.jobs_steps)
                self.view.pulled_at[flight.fragment] = self.remote.versions
                if flight.version:
                    self.view.version = flight.version
                    self.view.synced_steps = max(flight.note.steps, flight.jobs_steps)
                self.position.turn = (flight.fragment + 1) % self.schedule.fragments
                self.position.into_turn, self.flight = 0, None
            if flight.is_lent:
                flight.arrays = {}
                self.remote.core.release_dropped()
            return flight.refusal is None
        except BaseException as error:
            self.behind, flight.scope.cancelled = True, True
            if not isinstance(error, StaleUpdateError | ServerRestartedError | NonFiniteError):
                raise
            if not isinstance(error, ServerRestartedError):
                self.refresh_anchors()
            elif self._outlives_restart(flight):
                if self.schedule.by_clock and keep_progress:  # the next push has them
                    return False
                self._launch()
                return self._land(mix, keep_progress)
            self.adopt_server_model(keep_steps=True)
            if isinstance(error, NonFiniteError):  # which every later drift would have held too
                raise
            self._count_drop(error)
            return False

    def _outlives_restart(self, flight: Flight) -> bool:
        """Whether a restarted server has, or has been handed, the anchors of this flight's drift.

        If so, its steps count as unsent again, and can be pushed anew.
        """
        before = self.anchors.digest(self.view.shared)
        self.refresh_anchors()
        if self.anchors.digest(self.view.shared) != before or self.view.due != flight.fragment:
            return False
        self.position.covered[flight.fragment] += flight.covered
        self.position.weights[flight.fragment] += flight.weight
        self.behind = False
        return True

    def _count_drop(self, reason: Exception | str) -> None:
        _log.warning("worker %d drops its unsynced steps: %s", self.remote.worker_id, reason)
        self.dropped += 1

    def _warn_once(self) -> None:
        if self._async_workers > 1 and not self._warned:
            self._warned = True
            warn_of_no_averaging(self._async_workers)

    # Taking the server's model

    def catch_up(self) -> None:
        """Gives up the unsent steps and any flight, so that nothing counts twice."""
        self.behind = True
        self.refresh_anchors()
        self.adopt_server_model(keep_steps=True)

    def _abandon_flight(self) -> bool:
        """Cancels the flight, if any. Returns whether it had met a restart of the server."""
        if (flight := self.flight) is None:
            return False
        flight.scope.cancelled = True
        self._thread.post(flight.run)  # in case Ctrl-C came before it was submitted
        self._check_open()
        flight.cancel()
        self.flight = None
        return isinstance(flight.error, ServerRestartedError)

    def refresh_anchors(self) -> None:
        """Makes the anchors the server's values now. The model is `behind` until it is settled."""
        if self.behind or self.flight is not None:
            self.behind = True
            out = self.anchors.bound(self.anchors.of(self.view.shared))
            self.view.refresh(
                lambda: self.remote.pull(out, self.view.lifetime), self._abandon_flight()
            )
        else:
            self.behind = True
            # A worker that resumes can replace version 0, which no round would show.
            doubtful = [] if self.view.version else self.anchors.travelling(self.view.shared)
            self.view.refresh(lambda: self.view.pull_changes(*self.view.pulled_at, also=doubtful))

    def adopt_server_model(self, keep_steps: bool = False) -> None:
        """Gives the model the values of the anchors, and takes up the server's turn and steps."""
        self._reset_model()
        position = self.position
        position.steps = max(position.steps if keep_steps else 0, self.view.status.steps)
        position.begin_cycle(self.view.due)
        self.behind, self._pushed_at = False, monotonic()

    def _reset_model(self) -> None:
        self.written.update(self.view.shared)
        for members in self.fragments.members:
            self.anchors.reset_model(members)
        self.trained.note()

    # The end

    def close(self) -> None:
        """Syncs the unsent steps, and leaves."""
        self._sibling.ending = True
        if not self.behind:
            with self.trained.restored() as restored:
                if not restored:
                    self._drop_swapped()
                self.sync(last=True)
        self.end(clean=True)

    def leave(self) -> None:
        """Has one more push accepted, if it has any to give, and ends without waiting for peers."""
        with self._lock:
            if self.ended:
                return
            self.ended = True
        clean, self._sibling.ending = False, True
        try:
            self._last_push()
            clean = True
        finally:
            self._disconnect(clean)

    def _leave_unasked(self) -> None:
        """For a worker that was never closed. If its server is gone, only a push waits long."""
        self._goodbye_seconds = 2.0
        self.leave()

    def _last_push(self) -> None:
        flight = self.flight
        try:
            if self.behind:
                return
            if flight is not None:
                self._thread.post(flight.run)  # a signal may have come before it was submitted
                flight.await_push()
                if flight.version is None and (error := flight.refusal or flight.error):
                    raise error
            elif self.position.covered[self.position.turn]:
                with self.trained.restored() as restored:
                    if not restored:
                        return self._drop_swapped()
                    flight = self._prepare()
                flight.push()
                self.position.covered[self.position.turn] = 0
                self.position.weights[self.position.turn] = 0.0
        except (StaleUpdateError, ServerRestartedError) as error:
            self._count_drop(error)

    def _drop_swapped(self) -> None:
        if any(self.position.covered):
            self._count_drop(
                "other weights have replaced the trained ones; call sync() before that"
            )
            self.position.begin_cycle(self.position.turn)

    def end(self, clean: bool) -> None:
        """Leaves the job, or unless `clean`, lets the server take this worker for dead."""
        with self._lock:
            if self.ended:
                return
            self.ended = True
        self._disconnect(clean)

    def _disconnect(self, clean: bool) -> None:
        remote, left, self._sibling.ending = self.remote, False, True
        try:
            self.view.lifetime.cancelled = True
            if self.flight is not None:
                self.flight.scope.cancelled = True
            self._thread.stop()
            self.final_residuals = remote.core.residuals()
            if clean:
                remote.retrying(self._depart)
                left = True
        finally:
            self._sibling.close()
            self.trained.release()
            self.replica.release()
            remote.close(dropped=not left)
            if self._farewell is not None:
                self._farewell.cancel()

    def _depart(self) -> None:
        if self.remote.outlived_server:  # and this worker may be the model's last holder
            self.remote.hand_back(self.anchors.tensors, self.view.anchors_position)
        self.remote.core.set_member(False, Deadline(self._goodbye_seconds))

    def _check_open(self) -> None:
        if self.ended:
            raise checks.ClosedError("this optimizer is closed")

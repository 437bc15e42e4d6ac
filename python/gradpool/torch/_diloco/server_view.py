"""What a worker last learnt from its server, and the pulls that bring that up to date."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from ..._base.stopwatch import TRANSFER, WAIT, Spent
from ..._client.base_versions import VersionVector
from ..._client.remote_model import RemoteModel
from ..._protocol.messages import JobPosition, JobStatus, Membership
from ..._protocol.pulse import Meter
from ..._transport import Deadline
from .anchors import Anchors
from .enrolment import Enrolment, job_status
from .fragments import Fragments
from .position import Position


class ServerView:
    """The versions that the anchors are of, and where the job was then.

    Attributes:
        shared: The tensors that are in some fragment.
    """

    status: JobStatus  # as last asked for

    def __init__(
        self,
        remote: RemoteModel,
        anchors: Anchors,
        fragments: Fragments,
        position: Position,
        enrolment: Enrolment,
        meter: Meter,
    ) -> None:
        self._remote, self._anchors, self._fragments = remote, anchors, fragments
        self._position, self._enrolment, self._meter = position, enrolment, meter
        self.shared = sorted(index for members in fragments.members for index in members)
        self.pulled_at: list[VersionVector] = []  # by fragment, its anchors' versions
        self.version = 0  # the last round that this worker knows of
        self.synced_steps = 0  # the job's at that round, or fewer
        self.lifetime = Deadline()  # cancelled at the end, to stop a pull that waits for a round

    @property
    def due(self) -> int:
        """The fragment that the server had due when the anchors were refreshed."""
        return self.status.due if self.status.plan == self._fragments.plan else 0

    def refresh(
        self,
        pull: Callable[[], None],
        restarted: bool = False,
        *,
        rejoin: bool = False,
        known: JobStatus | None = None,
    ) -> None:
        """Calls `pull`, which writes the anchors, and learns where the job is.

        A member's `known` status will do for that, if it is of the version that is pulled.
        """
        remote = self._remote

        def attempt() -> None:
            nonlocal restarted, known
            if restarted:
                known = None
                out = self._anchors.bound(self._anchors.of(self.shared))
                remote.recover(self._anchors.tensors, out, self.lifetime, self.anchors_position)
            else:
                restarted = True  # if this is tried again
                remote.enrol()
                pull()
            if known is not None and [known.version] == list(remote.versions.values()):
                self.status = known
            elif rejoin or self._fragments.plan:  # or a round could pass and change the turn
                self.status = remote.core.ask(Membership(True, asks_status=True), JobStatus)
            else:
                self.status = job_status(remote.core)
            if not self._fragments.plan:  # a whole model's push is cheapest from this memory
                self.scratch = remote.gradient_tensors().arrays()

        with self.held_up():
            remote.retrying(attempt)
        self.check_fragments(self.status)
        self.pulled_at = [remote.versions] * len(self._fragments.members)
        self.version, self.synced_steps = self.status.version, self.status.steps

    def anchors_position(self, version: int) -> JobPosition:
        plan, turn = self._fragments.plan, self._position.turn
        return JobPosition(version, self.synced_steps, plan, turn, self._enrolment.began)

    def pull_changes(self, *pulls: VersionVector, also: Sequence[int] = ()) -> None:
        """Pulls the anchors that rounds have changed since the oldest pull, and `also` others."""
        remote, oldest = self._remote, min(pulls, key=lambda each: sum(each.values()))

        def changed() -> list[int]:
            indices = remote.changed_since(oldest)
            return self.shared if indices is None else sorted({*indices, *also} & {*self.shared})

        if indices := changed():
            remote.pull(self._anchors.bound(self._anchors.of(indices)), self.lifetime)
            if changed() != indices:  # a round came in between, so some anchors are still old
                remote.rewind(oldest)

    def check_fragments(self, found: JobStatus) -> None:
        if found.plan_in_use and found.plan != self._fragments.plan:
            raise ValueError(
                "this worker's fragments differ from those of the job's other workers; give all "
                "the same fragments=, and with a count, the same frozen parameters"
            )

    @contextlib.contextmanager
    def held_up(self, since: Spent | None = None) -> Iterator[None]:
        """Counts a block's time as transfer and wait, in the same shares as the client's calls.

        Those are the calls in the block, or for a flight the ones `since` its launch.
        """
        calls, began = self._remote.core.meters.calls, monotonic()
        before = since or calls.read()
        with self._meter.held_up(TRANSFER):
            yield
            passed, after = monotonic() - began, calls.read()
        if (wait := after[WAIT] - before[WAIT]) > 0:
            waited = passed * wait / (wait + after[TRANSFER] - before[TRANSFER])
            self._meter.seconds[TRANSFER] -= waited
            self._meter.seconds[WAIT] += waited

"""One fragment's trip to the server and back, which runs beside the training steps."""

import contextlib
import dataclasses
import queue
from collections.abc import Callable

from ..._client.remote_model import RemoteModel
from ..._native import Tensors
from ..._protocol.messages import SyncNote
from ..._transport import Deadline
from ..._transport.deadline import SLICE
from ..._update.optimizers import OptimizerMap
from ...errors import StaleUpdateError
from ...optim import SGD
from .anchors import Anchors, Arrays
from .enrolment import job_status

_OUTER_RATE = 0.7
_DEFAULT_OUTER = OptimizerMap([SGD(_OUTER_RATE, momentum=0.9, nesterov=True)])
_SPARSE_RATE = 2.0  # the best of those tried, or near it; see docs/diloco.md
_SPARSE_OUTER = OptimizerMap([SGD(_SPARSE_RATE)])  # SparseLoCo's residual is its momentum


@dataclasses.dataclass(frozen=True)
class Route:
    """What all of one worker's flights share."""

    remote: RemoteModel
    anchors: Anchors
    outer: OptimizerMap | None  # the user's outer optimizer
    first_buffers: list[int]  # the buffers that only the worker with the lowest id sends
    borrows: bool  # whether an answer is only copied, and at once, so may stay in shared memory


@dataclasses.dataclass(eq=False)
class Flight:
    """A push, and the pull of its round. It touches neither the model nor the anchors.

    One thread calls `run`. Any other may wait, and may read the results once `done` is set.
    """

    route: Route
    fragment: int
    note: SyncNote
    covered: int  # the steps in the push
    weight: float  # the sum of their weights
    arrays: Arrays  # the drift, and then the server's values
    pushed: Arrays  # by the clock, the parameters' values at the push
    frozen: list[int]  # the fragment's frozen parameters, pulled only if others have changed them
    last_version: int = 0  # the last round that the worker knew of
    finite: bool = False  # whether the drift is known to be, which spares the server a pass
    # Called between the push and the pull, with the version that will hold the push.
    before_pull: Callable[[int], None] | None = None

    scope: Deadline = dataclasses.field(default_factory=Deadline)
    version: int | None = None  # that holds the push, once it is accepted
    jobs_steps: int = 0  # asked for only if rounds have passed without this worker
    done: bool = False
    is_lent: bool = False  # whether `arrays` are the server's own memory
    error: BaseException | None = None
    refusal: StaleUpdateError | None = None  # if the whole model was pulled in spite of one
    async_workers: int = 0  # if each push is a round of its own, how many workers were connected
    # Not an Event, whose lock a signal handler could find held by the thread that it interrupts.
    _news: queue.SimpleQueue[None] = dataclasses.field(default_factory=queue.SimpleQueue)

    def run(self) -> None:
        """Never raises, and does nothing the second time."""
        if self.done:
            return
        try:
            self._push_and_pull()
        except BaseException as error:
            self.error = error
        self.done = True
        self._news.put(None)

    def push(self, then_pull: bool = False) -> None:
        """The push alone. `then_pull` lets the answer begin to come, into memory of its own."""
        remote, groups = self.route.remote, self._outer_optimizer()
        drift = self._drift(self._withheld())
        accepted = remote.push(
            drift,
            self.scope,
            groups=groups,
            checked=self.finite,
            sync=self.note,
            then_pull=then_pull,
        )
        self._accepted(accepted.holding)

    def await_push(self) -> None:
        """Returns once the push is accepted, or has failed."""
        while not (self.done or self.scope.cancelled or self.version is not None):
            self._await_news()

    def await_answer(self, meanwhile: Callable[[], None]) -> None:
        """Returns once the flight is done, or cancelled."""
        while not (self.done or self.scope.cancelled):
            self._await_news()
            if not self.done:
                meanwhile()

    def cancel(self) -> None:
        """Returns once `run` has ended, which must have been submitted."""
        self.scope.cancelled = True
        while not self.done:
            self._await_news()

    def _await_news(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._news.get(timeout=SLICE)

    def _push_and_pull(self) -> None:
        remote, anchors = self.route.remote, self.route.anchors
        self.scope.check_cancelled()
        base = remote.versions
        try:
            self._exchange()
        except StaleUpdateError as error:
            if self.note.turn is not None:
                raise
            self.refusal = error
            remote.pull(anchors.bound(self.arrays), self.scope)
        if self.version is None or self.version > self.last_version + 1:
            self.jobs_steps = job_status(remote.core, self.scope).steps
        if self.frozen:
            changed = remote.changed_since(base, self.scope, synced=True)
            if indices := sorted(
                set(self.frozen).intersection(self.frozen if changed is None else changed)
            ):
                followed = anchors.blank(indices)
                remote.peek(anchors.bound(followed), self.scope)
                self.arrays = dict(sorted((self.arrays | followed).items()))

    def _exchange(self) -> None:
        """The push and the pull: one round trip, unless something must come between them."""
        remote, answer = self.route.remote, self.route.anchors.bound(self.arrays)
        preview = not self.pushed  # by the clock, it would be a third copy of the fragment
        if self.before_pull is not None:
            self.push(preview)
            assert self.version is not None
            self.before_pull(self.version)
            return remote.pull(answer, self.scope)
        withheld = self._withheld()
        remote.push_pull(
            self._drift(withheld) if withheld else answer.tensors,
            answer,
            self.scope,
            groups=self._outer_optimizer(),
            checked=self.finite,
            sync=self.note,
            then_pull=preview and not withheld,
            on_accepted=self._accepted,
            on_lent=self._lent if self.route.borrows else None,
        )

    def _drift(self, withheld: set[int]) -> Tensors:
        drift = {index: array for index, array in self.arrays.items() if index not in withheld}
        return self.route.anchors.bound(drift).tensors

    def _accepted(self, version: int) -> None:
        self.version = version
        self._news.put(None)

    def _lent(self, answer: Tensors) -> None:
        self.arrays, self.is_lent = dict(zip(self.arrays, answer.arrays(), strict=True)), True

    def _outer_optimizer(self) -> OptimizerMap | None:
        """What to push with. None leaves it to the server."""
        core = self.route.remote.core
        if core.settings.quorum == 1 and core.settings.num_nodes != 1:
            self.async_workers = job_status(core, self.scope).workers
        if self.route.outer is not None or core.settings.optimizer is not None:
            return self.route.outer
        encoding = core.options.push_encoding
        sparse = encoding is not None and encoding.kind == "sparseloco"
        if self.async_workers > 1:  # each push would be a whole step with momentum, which diverges
            return OptimizerMap(
                [SGD((_SPARSE_RATE if sparse else _OUTER_RATE) / self.async_workers)]
            )
        return _SPARSE_OUTER if sparse else _DEFAULT_OUTER

    def _withheld(self) -> set[int]:
        """The buffers that are not averaged, if a worker with a lower id is in the job."""
        remote, buffers = self.route.remote, self.arrays.keys() & self.route.first_buffers
        if not buffers or remote.worker_id == 0:
            return set()
        if self.route.anchors.hold({index: self.arrays[index] for index in buffers}):
            return buffers  # constants, such as masks, which are not worth asking about
        lowest = job_status(remote.core, self.scope).lowest_worker
        return buffers if lowest is not None and lowest < remote.worker_id else set()

"""What an elastic job needs of the wrapper whose model it trains."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ..._collective import Group
from ..job import Job

_Job = TypeVar("_Job", bound=Job[Any, Any])


class Trainee(Protocol[_Job]):
    """A wrapper's model and optimizer.

    Attributes:
        construction: What the optimizer was made with, in words. First the
            settings that nothing changes, then those that a loaded checkpoint may have.
    """

    construction: tuple[str, str]

    def start_job(self, group: Group, prepare: Callable[[_Job], None], last: _Job | None) -> _Job:
        """A job on this group that goes on from the `last`, and calls `prepare` first."""

    def keep_state(self) -> Callable[[], object]:
        """Returns a function that undoes a job's replacement of the optimizer's state."""

    def follow(self, job: _Job, last: _Job) -> None:
        """Has a job go on from a step that the `last` has taken since it was started."""

    def drop_step(self) -> None:
        """Forgets the means of a step that will not be taken."""

    def hyperparameters(self) -> bytes:
        """The optimizer's settings that change as it trains, such as its learning rate."""

    def take_hyperparameters(self, encoded: bytes) -> None: ...

"""Undoes what the program's loop did for a batch that was lost, since it will do it again."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from ..._tensors.layout import Indices
from ..._tensors.trees import dumps, loads
from ..edits import changed
from ..replica import Replica, snapshot
from .carry import Stateful, states_of, take_states


class Rewind:
    """Covers the model, the hyperparameters and the `carry`.

    What follows a step that changed nothing is easy to undo, since the loss is known by then. What
    precedes a step has to be saved at every batch. So only the first batch saves everything, and
    the later ones what some earlier batch has changed before its step, which is usually nothing but
    running statistics.
    """

    def __init__(self, carried: Sequence[Stateful]) -> None:
        self._carried = carried
        self._changing: set[str] | None = None  # the tensors that change before a step, by name
        self._carry_changes = True
        self._before: dict[int, object] = {}  # the model's fingerprints as the batch began
        self._states: bytes | None = None  # likewise the carry's, if it may change
        self._undo_before_step: Callable[[], None] | None = None
        self._undo_after_step: Callable[[], None] | None = None
        self._back_to_pause: Callable[[], None] | None = None

    def begin_batch(self, replica: Replica) -> None:
        index = replica.layout.index
        changing = (
            None if self._changing is None else sorted(index[name] for name in self._changing)
        )
        self._before = replica.fingerprints(None)
        self._states = dumps(states_of(self._carried)) if self._carry_changes else None
        self._undo_before_step = self._keep(replica, changing, self._states)

    def before_step(self, replica: Replica) -> None:
        """Learns what the program has changed since `begin_batch`."""
        edited = changed(self._before, replica.fingerprints(None))
        if self._changing is None:
            self._changing = set()
            self._carry_changes = dumps(states_of(self._carried)) != self._states
        self._changing.update(replica.layout.names[index] for index in edited)
        # A second optimizer that steps first changes its state along with its parameters.
        self._carry_changes |= not replica.layout.buffers.issuperset(edited)

    def undo_before_step(self) -> None:
        """For a batch that is lost: goes back to its beginning."""
        undo, self._undo_before_step = self._undo_before_step, None
        if undo is not None:
            undo()

    def end_step(self) -> None:
        self._undo_before_step = self._states = None

    def mark_lost_step(self, replica: Replica) -> None:
        """Follows a lost batch's step, or a jump. `undo_after_step` comes back here."""
        self._undo_after_step = self._keep(replica, None, dumps(states_of(self._carried)))

    def undo_after_step(self) -> None:
        undo, self._undo_after_step = self._undo_after_step, None
        if undo is not None:
            undo()

    def forget(self) -> None:
        """For a state that the program has loaded, and so means to keep."""
        self._undo_after_step = None

    @property
    def paused(self) -> bool:
        return self._back_to_pause is not None

    def mark_pause(self, replica: Replica) -> None:
        """The program will now end epochs that are unfinished, and step their schedulers."""
        if not self.paused:
            self._back_to_pause = self._keep(replica, [], dumps(states_of(self._carried)))

    @contextlib.contextmanager
    def as_at_pause(self, replica: Replica) -> Iterator[None]:
        """A `with` block that has the hyperparameters and the `carry` of the pause, if any."""
        with contextlib.ExitStack() as stack:
            if self._back_to_pause is not None:
                stack.callback(self._keep(replica, [], dumps(states_of(self._carried))))
                self._back_to_pause()
            yield

    def _keep(self, replica: Replica, indices: Indices, states: bytes | None) -> Callable[[], None]:
        tensors, carried = snapshot(replica, indices), self._carried
        hyperparameters = replica.hyperparameters()

        def put_back() -> None:
            tensors()
            if states is not None:
                take_states(carried, loads(states))
            replica.take_hyperparameters(hyperparameters)

        return put_back

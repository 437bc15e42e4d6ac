"""Undoes what the program's loop did for a batch that was lost, since it will do it again."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._tensors.layout import Indices
from ..edits import changed
from ..replica import Replica, keep_tensors
from .carry import Stateful, encode_states, load_states
from .trainee import Trainee


class Rewind:
    """Covers the model, the hyperparameters and the `carry`.

    What follows a step that changed nothing is easy to undo, since the loss is known by then. What
    precedes a step has to be saved at every batch. So only the first batch saves everything, and
    the later ones what some earlier batch has changed before its step, which is usually nothing but
    running statistics.
    """

    def __init__(self, trainee: Trainee[Any], carried: Sequence[Stateful]) -> None:
        self._trainee = trainee
        self._carried = carried
        self._early: set[str] | None = None  # the tensors that change before a step, by name
        self._carry_is_early = True
        self._before: dict[int, object] = {}  # the model's fingerprints as the batch began
        self._states: bytes | None = None  # likewise the carry's, if it may change
        self._undo_early: Callable[[], None] | None = None
        self._undo_late: Callable[[], None] | None = None

    def begin_batch(self, replica: Replica) -> None:
        index = replica.layout.index
        early = None if self._early is None else sorted(index[name] for name in self._early)
        self._before = replica.fingerprints(None)
        self._states = encode_states(self._carried) if self._carry_is_early else None
        self._undo_early = self._keep(replica, early, self._states)

    def before_step(self, replica: Replica) -> None:
        """Learns what the program has changed since `begin_batch`."""
        edited = changed(self._before, replica.fingerprints(None))
        if self._early is None:
            self._early, self._carry_is_early = set(), encode_states(self._carried) != self._states
        self._early.update(replica.layout.names[index] for index in edited)
        # A second optimizer that steps first changes its state along with its parameters.
        self._carry_is_early |= not replica.layout.buffers.issuperset(edited)

    def undo_early(self) -> None:
        """For a batch that is lost: goes back to its beginning."""
        if self._undo_early is not None:
            self._undo_early()

    def end_step(self) -> None:
        self._undo_early = self._states = None

    def hold(self, replica: Replica) -> None:
        """For the same batch, after the regrouping: has `undo_late` come back to this."""
        self._undo_late = self._keep(replica, None, encode_states(self._carried))

    def undo_late(self) -> None:
        undo, self._undo_late = self._undo_late, None
        if undo is not None:
            undo()

    def forget(self) -> None:
        """For a state that the program has loaded, and so means to keep."""
        self._undo_late = None

    def _keep(self, replica: Replica, indices: Indices, states: bytes | None) -> Callable[[], None]:
        tensors, trainee, carried = keep_tensors(replica, indices), self._trainee, self._carried
        hyperparameters = trainee.hyperparameters()

        def put_back() -> None:
            tensors()
            if states is not None:
                load_states(carried, states)
            trainee.take_hyperparameters(hyperparameters)

        return put_back

"""Rounds whose members another framework has chosen, and whose updates all come at once."""

from collections.abc import Sequence
from typing import NamedTuple

from .._native import Tensors
from .._update.optimizers import OptimizerMap
from .coordinator import Coordinator
from .machine import decide, records
from .machine.payloads import PushedTensors


class Update(NamedTuple):
    """One node's parameters, checked already. They must never change, since nothing copies them."""

    tensors: Tensors
    weight: float


def close_round(
    coordinator: Coordinator, updates: Sequence[Update], optimizers: OptimizerMap | None
) -> None:
    """Makes one version of exactly these, as nodes 0 and up, whatever the quorum.

    `optimizers` stand in for the server's own.
    """
    state, runner = coordinator.state, coordinator.runner
    if len(updates) > (state.settings.num_nodes or len(updates)):
        raise ValueError(
            f"a round of {len(updates)} is more than the server's num_nodes of "
            f"{state.settings.num_nodes}; raise that, or use expected_updates_per_round='all'"
        )

    def step() -> None:
        runner.make_room(sum(each.tensors.nbytes for each in updates))
        _check_no_open_round(coordinator)
        version, now = state.rounds.version, runner.now()
        for node, (tensors, weight) in enumerate(updates):
            new = records.Contribution(
                node, kind="parameter", weight=weight, optimizers=optimizers, base=version
            )
            new = decide.weighed(state, new, state.members.by_id.get(node))
            state.initialized().check(new)
            if node < len(updates) - 1:
                runner.apply(records.Contributed(new, now, None), PushedTensors(tensors))
            else:
                closing = records.RoundClosed(version + 1, new, 0, now, None)
                runner.apply(closing, PushedTensors(tensors))

    runner.change(step, of_round=True)


def replace_model(coordinator: Coordinator, values: Tensors) -> None:
    """Publishes other parameters as the next version, and keeps the optimizer state."""
    state = coordinator.state

    def step() -> None:
        _check_no_open_round(coordinator)
        record = records.HandedBack(state.rounds.version + 1, True, state.job, None)
        coordinator.runner.apply(record, values)

    coordinator.runner.change(step, of_round=True)


def steps_taken(coordinator: Coordinator) -> int:
    """By the optimizer. After `replace_model` they are fewer than the versions."""
    if (model := coordinator.state.model) is None:
        return 0
    states = coordinator.read(lambda: model.stepper.export(copy=False))
    return max((each.steps for each in states.values()), default=0)


def _check_no_open_round(coordinator: Coordinator) -> None:
    if pending := len(coordinator.state.rounds.pending):
        raise ValueError(
            f"the server's open round has {pending} contributions from elsewhere; close it with "
            "force_aggregation(), or use a server of its own"
        )

"""Compares and copies the settings in a torch optimizer's parameter groups."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from ..._training.roll_call import RollCall, Team
from ...errors import TensorMismatchError

_Changes = list[tuple[dict[str, Any], str, Any]]  # each a group, a key and a value

_SCALARS = (type(None), bool, int, float, str)
_SCHEDULED = ("lr", "momentum", "betas")  # by torch's schedulers, which also set "initial_lr"
_NO_ARITHMETIC = {"foreach", "fused", "capturable", "differentiable"}


def encode(optimizer: torch.optim.Optimizer) -> bytes:
    """Each group's settings that are numbers, strings or sequences of them."""
    return msgspec.msgpack.encode([_settings(group) for group in optimizer.param_groups])


def construction(optimizer: torch.optim.Optimizer) -> tuple[str, str]:
    """Its defaults and its groups' own settings, as they were before any scheduler."""

    def described(group: dict[str, Any]) -> str:
        settings = _settings(group | {"lr": group.get("initial_lr", group.get("lr"))})
        chosen = sorted(settings.keys() & optimizer.defaults.keys() - _NO_ARITHMETIC)
        return ", ".join(f"{key}={_as_float(settings[key])!r}" for key in chosen)

    groups = "; ".join(map(described, optimizer.param_groups))
    return f"{type(optimizer).__name__}({described(optimizer.defaults)})", f"the groups {groups}"


def lowest_ranks(team: Team, optimizer: torch.optim.Optimizer) -> _Changes:
    """The lowest stepping rank's hyperparameters, where they differ from this rank's."""
    with RollCall(team, "the comparison of hyperparameters") as roll:
        roll.note = encode(optimizer)
    return _differences(optimizer, roll.notes)


@contextlib.contextmanager
def overridden(changes: _Changes) -> Iterator[None]:
    """Makes changes to the hyperparameters for one step."""
    own = [group[key] for group, key, _ in changes]
    for group, key, value in changes:
        group[key] = value
    try:
        yield
    finally:
        for (group, key, lent), value in zip(changes, own, strict=True):
            if group[key] is lent:  # unless the optimizer changed it, as it would a counter
                group[key] = value


def share(team: Team, optimizer: torch.optim.Optimizer, root: int) -> None:
    """Gives every rank the root's hyperparameters, except those that a scheduler sets.

    A scheduler that lags behind the root's would otherwise apply the root's decays again.
    """
    with RollCall(team, "the copying of hyperparameters", everyone=True) as roll:
        roll.note = encode(optimizer)
    for group, key, value in _differences(optimizer, {root: roll.notes[root], **roll.notes}):
        if not (key in _SCHEDULED and "initial_lr" in group):
            group[key] = value


def take(optimizer: torch.optim.Optimizer, encoded: bytes) -> None:
    """Takes all that another rank has encoded."""
    for group, key, value in _differences(optimizer, {0: encoded}):
        group[key] = value


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Those of a parameter group's settings that can be sent."""
    settings = {}
    for key, value in group.items():
        if key not in ("params", "param_names"):
            with contextlib.suppress(TypeError):
                settings[key] = _plain(value)
    return settings


def _plain(value: Any) -> Any:
    """A value as Python scalars and tuples of them. Raises TypeError for anything else."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.number | np.bool_) or (torch.is_tensor(value) and value.numel() == 1):
        return value.item()
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    raise TypeError(type(value))


def _as_float(value: Any) -> Any:
    """So that 0 reads as 0.0 does."""
    return float(value) if type(value) is int else value


def _differences(optimizer: torch.optim.Optimizer, notes: Mapping[int, bytes]) -> _Changes:
    """The settings in which the first note differs from ours."""
    decoded = {rank: msgspec.msgpack.decode(note) for rank, note in notes.items()}
    if len({len(groups) for groups in decoded.values()}) > 1:
        counts = ", ".join(f"{len(groups)} on rank {rank}" for rank, groups in decoded.items())
        raise TensorMismatchError(f"the ranks' optimizers differ in parameter groups: {counts}")
    changes = []
    for group, theirs in zip(optimizer.param_groups, next(iter(decoded.values())), strict=True):
        for key, own in _settings(group).items():
            if key in theirs and (value := _plain(theirs[key])) != own:
                kept = group[key]
                changes.append(
                    (group, key, torch.full_like(kept, value) if torch.is_tensor(kept) else value)
                )
    return changes

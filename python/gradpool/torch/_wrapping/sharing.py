"""Sends a torch optimizer's state and hyperparameters between ranks, as plain data and bytes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from ..._tensors.layout import Layout
from ..._training.team import RollCall, Team
from ...errors import TensorMismatchError
from .._model.arrays import on_host

_Changes = list[tuple[dict[str, Any], str, Any]]  # each a group, a key and a value

_SCALARS = (type(None), bool, int, float, str)
_SCHEDULED = ("lr", "momentum", "betas")  # by torch's schedulers, which also set "initial_lr"
_NO_ARITHMETIC = {"foreach", "fused", "capturable", "differentiable"}
_CONTAINERS: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}


def hyperparameters(optimizer: torch.optim.Optimizer) -> bytes:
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


def decided_hyperparameters(team: Team, optimizer: torch.optim.Optimizer) -> _Changes:
    """The lowest stepping rank's hyperparameters, where they differ from this rank's."""
    with RollCall(team, "the comparison of hyperparameters") as roll:
        roll.note = hyperparameters(optimizer)
    return _differences(optimizer, roll.notes)


@contextlib.contextmanager
def lending(changes: _Changes) -> Iterator[None]:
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


def share_hyperparameters(team: Team, optimizer: torch.optim.Optimizer, root: int) -> None:
    """Gives every rank the root's hyperparameters, except those that a scheduler sets.

    A scheduler that lags behind the root's would otherwise apply the root's decays again.
    """
    with RollCall(team, "the copying of hyperparameters", everyone=True) as roll:
        roll.note = hyperparameters(optimizer)
    for group, key, value in _differences(optimizer, {root: roll.notes[root], **roll.notes}):
        if not (key in _SCHEDULED and "initial_lr" in group):
            group[key] = value


def take_hyperparameters(optimizer: torch.optim.Optimizer, encoded: bytes) -> None:
    """Takes all of another rank's `hyperparameters`."""
    for group, key, value in _differences(optimizer, {0: encoded}):
        group[key] = value


def share_state(
    team: Team,
    optimizer: torch.optim.Optimizer,
    parameters: list[torch.Tensor],
    root: int,
) -> None:
    """Gives every rank a copy of the root's state. `parameters` are matched by position."""
    if team.size == 1 or team.already_equal:
        return
    tensors: list[torch.Tensor] = []
    with RollCall(team, "the description of the state", everyone=True) as described:
        if team.rank == root:
            states = [_describe(optimizer.state.get(p, {}), tensors) for p in parameters]
            described.note = msgspec.msgpack.encode(states)
    with RollCall(team, "the copying of the state", everyone=True):
        if team.rank != root:
            states = msgspec.msgpack.decode(described.notes[root])
            if len(states) != len(parameters):
                raise TensorMismatchError(
                    f"the optimizer has {len(parameters)} parameters, "
                    f"but rank {root}'s has {len(states)}"
                )
            built = {p: _build(s, p, tensors) for p, s in zip(parameters, states, strict=True)}

    for tensor in tensors:  # one at a time, which bounds what is staged
        host = on_host(tensor.detach().resolve_conj().resolve_neg())
        layout, raw = Layout.of([host.reshape(-1).view(torch.uint8)])
        team.communicator.broadcast(layout, layout.write(raw.arrays(), "state {}").tensors, root)
        if team.rank != root and host.data_ptr() != tensor.data_ptr():
            tensor.copy_(host)
    if team.rank != root and not team.keeps_own:
        for parameter, state in built.items():
            optimizer.state.pop(parameter, None)
            if state:
                optimizer.state[parameter] = state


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
    raise TypeError(f"an optimizer's {type(value).__name__} cannot be sent to other ranks")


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


def _describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    """A nested value without its tensors' contents. The tensors are appended to `tensors`."""
    if torch.is_tensor(value) and value.is_sparse:  # as SGD's momentum of a sparse gradient is
        parts = _describe([value._indices(), value._values()], tensors)
        return "sparse", parts, list(value.shape), value.is_coalesced()
    if torch.is_tensor(value):
        tensors.append(value)
        strides = torch.empty_like(value, device="meta").stride()  # dense, in the same order
        return (
            "tensor",
            str(value.dtype).removeprefix("torch."),
            list(value.shape),
            strides,
            value.is_cpu,
        )
    if isinstance(value, dict):
        return "dict", *(_describe(item, tensors) for item in value.items())
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return kind, *(_describe(item, tensors) for item in value)
    return _plain(value)


def _build(described: Any, parameter: torch.Tensor, tensors: list[torch.Tensor]) -> Any:
    """The inverse of `_describe`, with tensors yet to be filled."""
    if not isinstance(described, list):
        return described
    kind, *items = described
    if kind == "sparse":  # over the memory of its parts, which is filled later
        indices, values = _build(items[0], parameter, tensors)
        return torch.sparse_coo_tensor(
            indices,
            values,
            items[1],
            device=values.device,
            is_coalesced=items[2],
            check_invariants=False,
        )
    if kind == "tensor":
        dtype, shape, strides, is_cpu = items
        device = "cpu" if is_cpu else parameter.device
        tensors.append(
            torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)
        )
        return tensors[-1]
    return _CONTAINERS[kind](_build(item, parameter, tensors) for item in items)

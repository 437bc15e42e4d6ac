"""A rank's copy of the model, and the ways to make the ranks' copies equal."""

import hashlib
from collections.abc import Callable
from typing import Protocol

import msgspec
import numpy as np

from .._base.wording import listed
from .._tensors.layout import Indices, Layout, Output, Spec
from ..errors import TensorMismatchError
from .team import RollCall, Team


class Replica(Protocol):
    """A rank's copy of the model: the caller's arrays, or a torch module.

    Attributes:
        layout: Its tensors' names, shapes and dtypes, in the order that the ranks agreed on.
        shared: The tensors that `join()` and `load_state_dict()` make equal.
        unaveraged: The buffers that take the first rank's values, and not the ranks' mean.
    """

    layout: Layout
    shared: Indices
    unaveraged: frozenset[int]

    def agree(self, team: Team) -> None:
        """Settles on the same `layout` as the other ranks, or raises on all."""

    def bind(self, indices: Indices = None) -> Output:
        """Some or all tensors as they are now, for reading and then writing in place."""

    def bind_target(self, indices: Indices, *, while_pushing: bool = False) -> Output:
        """`bind` for a caller that overwrites every tensor, and so needs none of their values."""

    def fingerprints(self, indices: Indices) -> dict[int, object]:
        """For each tensor, something that an edit would change. See edits.py."""

    def mark_unedited(self, indices: Indices) -> None:
        """Notes that these tensors now equal the server's."""

    def edited(self, indices: Indices) -> list[int]:
        """Those of the parameters that are known to have changed since `mark_unedited`."""


def agreed_layout(team: Team, own: Layout) -> Layout:
    """The ranks' common layout, in rank 0's order. Raises on all if any differs in more."""
    with RollCall(team, "the description of the model", everyone=True) as roll:
        roll.note = msgspec.msgpack.encode(own.specs) if team.rank == 0 else b""
    specs = msgspec.msgpack.decode(roll.notes[0], type=tuple[Spec, ...])
    with RollCall(team, "the comparison of models", everyone=True):
        layout = own if specs == own.specs else Layout(specs)
        layout.check_same(own, f"rank {team.rank}'s model", "rank 0's", buffers=True)
    return layout


def differing(team: Team, replica: Replica, indices: Indices, *, everyone: bool) -> list[int]:
    """Those of the tensors that are not the same on all ranks. Only their digests travel."""
    if team.size == 1 or indices == []:
        return []
    with RollCall(team, "the comparison of parameters", everyone=everyone) as roll:
        arrays = replica.bind(indices).tensors.arrays()
        roll.note = msgspec.msgpack.encode(
            [hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest() for array in arrays]
        )
    by_tensor = zip(*map(msgspec.msgpack.decode, roll.notes.values()), strict=True)
    compared = range(len(arrays)) if indices is None else indices
    return [i for i, digests in zip(compared, by_tensor, strict=True) if len(set(digests)) > 1]


def edited_differently(layout: Layout, indices: list[int]) -> TensorMismatchError:
    return TensorMismatchError(
        f"the ranks' values of {listed([layout.names[index] for index in indices])} differ, since "
        "the program or the module has edited them differently on each rank; make the same edits "
        "on all, or call join() on every rank to make them equal"
    )


def copy_from(team: Team, replica: Replica, indices: Indices, root: int) -> None:
    """Overwrites some or all tensors on every rank with the root's."""
    if team.size == 1 or indices == [] or team.already_equal:
        return
    with RollCall(team, "the copying of parameters", everyone=True):
        output, layout = replica.bind(indices), replica.layout
        tensors = output.tensors
        if indices is not None:  # a broadcast moves the whole of a layout
            layout = Layout(layout.specs[index] for index in indices)
            tensors = layout.write(tensors.arrays(), "parameter {}").tensors
    if team.keeps_own:
        return team.communicator.broadcast(layout, layout.native.empty(None), root)
    team.communicator.broadcast(layout, tensors, root)
    if team.rank != root:
        output.finish()


def make_equal(team: Team, replica: Replica, indices: Indices, root: int) -> None:
    """`copy_from` for just those tensors that differ, which spares a large frozen model."""
    copy_from(team, replica, differing(team, replica, indices, everyone=True), root)


def keep_tensors(replica: Replica, indices: Indices) -> Callable[[], None]:
    """Returns a function that puts some or all of a model's tensors back as they are now."""
    if indices == []:
        return lambda: None
    copies = [array.copy() for array in replica.bind(indices).tensors.arrays()]

    def put_back() -> None:
        output = replica.bind(indices)
        for array, copy in zip(output.tensors.arrays(), copies, strict=True):
            np.copyto(array, copy)
        output.finish()

    return put_back

"""A rank's copy of the model with its optimizer, and the ways to make the ranks' copies equal."""

import abc
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from .._base.stopwatch import TRANSFER
from .._base.wording import listed
from .._tensors.arrays import Array
from .._tensors.layout import Indices, Layout, Output, Spec
from .._tensors.trees import Leaf, bytes_of, flatten, unflatten, write_back
from .._update.optimizers import Optimizers
from .._update.state import State
from ..errors import TensorMismatchError
from .edits import changed
from .elastic.carry import Stateful
from .gradients import RankGradients, Subset
from .roll_call import RollCall, Team

# Of the leaves in one broadcast. That bounds what is staged from a GPU, unless one leaf is larger.
_MOST_BYTES, _MOST_LEAVES = 32 << 20, 1024
_NOTE_BYTES = 16 << 10  # a structure this short travels in the roll call, which saves a hop


# ruff: noqa: B027 (the methods that do nothing are optional)
class Replica(abc.ABC):
    """All that a job and its strategy know of the program's model and optimizer.

    It is a view: the values stay in the caller's arrays, or in a torch module and its optimizer.
    Each job makes its own, and tensors are addressed by their index in its `layout`.

    Attributes:
        layout: The tensors' names, shapes and dtypes, in the order that the ranks agreed on.
        shared: The tensors that `join()` and `load_state_dict()` make equal.
        unaveraged: The buffers that take the first rank's values, and not the ranks' mean.
        live_buffers: The buffers that change between steps, as in a module's forward pass.
    """

    layout: Layout
    shared: Indices = None
    unaveraged: frozenset[int] = frozenset()
    live_buffers: Sequence[int] = ()

    def __init__(self) -> None:
        self._unedited: dict[int, object] = {}

    @abc.abstractmethod
    def agree(self, team: Team) -> None:
        """Settles on the same `layout` as the other ranks, or raises on all."""

    def release(self) -> None:
        """Frees what it has allocated. The model and the optimizer's state stay readable."""

    # The tensors

    @abc.abstractmethod
    def bind(self, indices: Indices = None) -> Output:
        """Some or all tensors as they are now, for reading and then writing in place."""

    def bind_target(self, indices: Indices, *, while_pushing: bool = False) -> Output:
        """`bind` for a caller that overwrites every tensor, and so needs none of their values."""
        return self.bind(indices)

    @abc.abstractmethod
    def fingerprints(self, indices: Indices) -> dict[int, object]:
        """For each tensor, something that an edit would change. See edits.py."""

    def mark_unedited(self, indices: Indices) -> None:
        """Notes that these tensors now equal the server's."""
        parameters = self._without_buffers(indices) if self.layout.buffers else indices
        self._unedited |= self.fingerprints(parameters)

    def edited(self, indices: Indices) -> list[int]:
        """Those of the parameters that are known to have changed since `mark_unedited`."""
        parameters = self._without_buffers(indices) if self.layout.buffers else indices
        return changed(self._unedited, self.fingerprints(parameters))

    def _without_buffers(self, indices: Indices) -> Indices:
        chosen = range(len(self.layout)) if indices is None else indices
        return [index for index in chosen if index not in self.layout.buffers]

    # A step. `call` holds the arguments of the wrapper's step(), and each replica has its own kind.

    def contribute(self, call: Any, weight: float | None) -> RankGradients:
        """This rank's part in a step that a `gp.optim` optimizer takes, here or on a server."""
        raise NotImplementedError

    def end_step(self) -> None:
        """Forgets the gradients of a step that has been taken, or will not be."""

    # The optimizer, where it steps on this rank

    @abc.abstractmethod
    def state_dict(self, served: State | None = None) -> dict[str, Any]:
        """What the wrapper's returns: its own state, or else the one that a server keeps."""

    @abc.abstractmethod
    def load_state_dict(self, saved: Any) -> None:
        """Takes up a `state_dict()` on this rank alone."""

    @abc.abstractmethod
    def snapshot_state(self) -> Callable[[], None]:
        """Returns a function that undoes a coming `load_state_dict` or `share_state`."""

    @abc.abstractmethod
    def share_state(self, team: Team, root: int) -> None:
        """Gives every rank a copy of the root's optimizer state."""

    def share_hyperparameters(self, team: Team, root: int) -> None:
        """Likewise for settings that change as the optimizer trains. A `gp.optim` one has none."""

    # The optimizer, where a server steps in its place

    def server_optimizer(self) -> Optimizers | None:
        """What the pushes will ask for, if that is known before the first."""
        return None

    def trained(self) -> Subset:
        """The tensors that the first step will sync."""
        return Subset.of(len(self.layout), range(len(self.layout)))

    def initial_server_state(self) -> State:
        """The state that the optimizer had before it was wrapped."""
        return {}

    def load_server_state(self, saved: Any) -> State:
        """Takes up the settings in a `state_dict()`, and returns its state for the server."""
        raise NotImplementedError

    def mirror_server_state(self, fetch: Callable[[], State]) -> None:
        """Brings up to date whatever copy of the server's state the program can see."""

    def delegate_step(
        self, step: Callable[[Any, float | None], None], call: Any, weight: float | None
    ) -> None:
        """Runs a server strategy's `step`, with whatever the optimizer's own would run too."""
        step(call, weight)

    # In an elastic job

    @abc.abstractmethod
    def construction(self) -> tuple[str, str]:
        """What the optimizer was made with, in words, for comparison with a newcomer's.

        First the settings that nothing changes, then those that a loaded checkpoint may have.
        """

    def implicit_carry(self, listed: Sequence[Stateful]) -> list[Stateful]:
        """What a newcomer must take, besides the objects that the program has listed."""
        return []

    def inherit(self, last: Self) -> None:
        """Goes on from the replica of the last generation."""

    def hyperparameters(self) -> bytes:
        return b""

    def take_hyperparameters(self, encoded: bytes) -> None:
        pass


def agreed_layout(team: Team, own: Layout, note: bytes = b"") -> tuple[Layout, list[bytes]]:
    """The ranks' common layout, in rank 0's order, and their notes. Raises if any differs more."""
    with RollCall(team, "the description of the model", everyone=True) as roll:
        encoded = msgspec.msgpack.encode(own.specs)
        digest = hashlib.sha256(encoded).digest()
        roll.note = msgspec.msgpack.encode((digest, encoded * (team.rank == 0), note))
    digests, models, notes = zip(*map(msgspec.msgpack.decode, roll.notes.values()), strict=True)
    if len(set(digests)) == 1:
        return own, list(notes)
    specs = msgspec.msgpack.decode(models[0], type=tuple[Spec, ...])
    with RollCall(team, "the comparison of models", everyone=True):
        layout = own if specs == own.specs else Layout(specs)
        layout.check_same(own, f"rank {team.rank}'s model", "rank 0's", buffers=True)
    return layout, list(notes)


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
    with team.stopwatch.held_up(TRANSFER):
        if team.keeps_own_state:
            return team.communicator.broadcast(layout, layout.native.empty(None), root)
        team.communicator.broadcast(layout, tensors, root)
    if team.rank != root:
        output.finish()


def make_equal(team: Team, replica: Replica, indices: Indices, root: int) -> None:
    """`copy_from` for just those tensors that differ, which spares a large frozen model."""
    copy_from(team, replica, differing(team, replica, indices, everyone=True), root)


def broadcast_tree(
    team: Team,
    root: int,
    read: Callable[[], Any],
    *,
    devices: Sequence[Any] = (),
    subclasses: bool = False,
    having: str = "",
) -> Any:
    """Gives every rank what `read` returns on the root. If that raises there, this does on all.

    So it does if the ranks differ in `having`, a line that completes "rank 1 has ...".
    """
    is_root = team.rank == root
    with RollCall(team, "the description of the state", everyone=True) as roll:
        roll.note = f"{having}\n".encode()
        if is_root:
            structure, leaves = flatten(tree := read(), subclasses=subclasses)
            # The structure holds all the plain values, so it may be too long for a note.
            roll.note += bytes([bool(leaves)]) + len(structure).to_bytes(8)
            roll.note += structure * (len(structure) <= _NOTE_BYTES)
    roll.check_unanimous()
    told = roll.notes[root].partition(b"\n")[2]
    length, encoded = int.from_bytes(told[1:9]), bytearray(told[9:])
    if len(encoded) < length:
        encoded = bytearray(structure if is_root else length)
        _broadcast(team, [np.frombuffer(encoded, np.uint8)], root)
    if not told[0]:  # so there is no memory to find for leaves, which might fail on one rank
        return tree if is_root else unflatten(bytes(encoded))[0]
    with RollCall(team, "the copying of the state", everyone=True):
        if not is_root:
            tree, leaves = unflatten(bytes(encoded), devices)
    for some in _in_groups(leaves):
        raws = list(map(bytes_of, some))
        _broadcast(team, raws, root)
        for leaf, raw in () if is_root else zip(some, raws, strict=True):
            write_back(leaf, raw)
    return tree


def _in_groups(leaves: list[Leaf]) -> Iterator[list[Leaf]]:
    group: list[Leaf] = []
    size = 0
    for leaf in leaves:
        if group and (size + leaf.nbytes > _MOST_BYTES or len(group) == _MOST_LEAVES):
            yield group
            group, size = [], 0
        group.append(leaf)
        size += leaf.nbytes
    if group:
        yield group


def _broadcast(team: Team, raws: list[Array], root: int) -> None:
    layout, tensors = Layout.of(raws)
    if team.rank != root:
        tensors = layout.write(raws, "state {}").tensors
    with team.stopwatch.held_up(TRANSFER):
        team.communicator.broadcast(layout, tensors, root)


def snapshot(replica: Replica, indices: Indices) -> Callable[[], None]:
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

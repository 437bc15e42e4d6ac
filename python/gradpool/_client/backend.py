"""What a client needs of its servers, whether there is one or several."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import msgspec

from .._native import Tensors
from .._protocol.messages import Accepted, HandBack, Kind, Message, Request, SyncNote
from .._protocol.settings import Settings, Staleness
from .._tensors.arrays import Array
from .._tensors.layout import Indices, Layout
from .._tensors.rows import TableRows
from .._transport import Deadline
from .._update.optimizers import OptimizerMap
from .._update.state import State
from .base_versions import BaseVersions, Pulled, VersionVector

if TYPE_CHECKING:
    from .server_proxy import ServerProxy

Answer = TypeVar("Answer", bound=Message)  # the kind of reply that a request expects

# A server stops waiting for a round this long before the client's deadline, so that its reply,
# which names the missing workers, arrives in time.
GRACE_SECONDS = 0.25

ACCEPTED_NOTE = "The push was accepted. Do not repeat it; resume with a pull."


class WaitExpired(Exception):
    """The server waited for a version in vain. The text says what the round lacks."""


class Push(msgspec.Struct):
    """A contribution that has passed the client's checks."""

    tensors: Tensors
    kind: Kind
    weight: float | None  # None is the node's own
    base: int | BaseVersions  # the version it was computed on, or where to look that up
    groups: OptimizerMap | None = None
    staleness: Staleness | None = None
    checked: bool = False  # whether the tensors are known to be finite
    then_pull: bool = False  # whether a pull of the same tensors will follow, as in a sync
    sync: SyncNote | None = None  # from a DiLoCo worker
    rows: Sequence[TableRows] = ()  # gradients of other tensors than `tensors`
    # In a sync, called with the version that will hold it, before the wait for that version.
    on_accepted: Callable[[int], None] | None = None
    # In a sync on the server's host, may be lent the server's own tensors, which then are not
    # copied to the target. Drop them soon, and call `ClientCore.release_dropped`.
    on_lent: Callable[[Tensors], None] | None = None

    @property
    def indices(self) -> Indices:
        """The tensors that it holds, whole or in rows."""
        whole = self.tensors.indices
        return sorted([*(whole or ()), *(r.tensor for r in self.rows)]) if self.rows else whole


class Backend(Protocol):
    """One server (`ServerProxy`) or several (`Shards`), beneath a `ClientCore`.

    Used by one thread at a time. Tensors are of the layout that `describe` last gave.
    """

    @property
    def proxies(self) -> "Sequence[ServerProxy]":
        """One for each server."""

    @property
    def settings(self) -> Settings: ...

    @property
    def restarts(self) -> int:
        """How many restarts of its servers it has met."""

    def connect(self, deadline: Deadline) -> None: ...

    def ask(self, request: Request, expected: type[Answer], deadline: Deadline) -> Answer:
        """Makes any request in which no tensors travel."""

    def describe(self, deadline: Deadline, wait: bool = False) -> Layout | None:
        """The model's layout, or None before initialisation. Asks only until it knows."""

    def initialize(self, layout: Layout, values: Tensors, deadline: Deadline) -> bool:
        """Returns whether this call set the model."""

    def contribute(self, push: Push, deadline: Deadline) -> Accepted: ...

    def push_pull(self, push: Push, target: Tensors, deadline: Deadline) -> Pulled: ...

    def pull(self, target: Tensors, min_version: int | None, deadline: Deadline) -> Pulled: ...

    def pull_rows(
        self, tables: Sequence[TableRows], min_version: int | None, deadline: Deadline
    ) -> Pulled:
        """Fills in the values of these tables' rows. The tables are in the layout's order."""

    def snapshot(self, min_version: int | None, deadline: Deadline) -> tuple[list[Array], Pulled]:
        """Every tensor of one version, in arrays that nothing else will write."""

    def changed_since(self, versions: VersionVector, deadline: Deadline, synced: bool) -> Indices:
        """The tensors that rounds may have written after these versions.

        `synced` says that they are the base of the sync just made, whose reply may have told.
        """

    def get_state(self, deadline: Deadline) -> State: ...

    def set_state(self, values: Tensors, state: State, deadline: Deadline) -> bool:
        """Returns False, with nothing changed, if the server has begun to step."""

    def hand_back(self, request: HandBack, values: Tensors, deadline: Deadline) -> bool:
        """Replaces the model of a server that has not come as far. Returns whether it did."""

    def close(self, dropped: bool) -> None: ...

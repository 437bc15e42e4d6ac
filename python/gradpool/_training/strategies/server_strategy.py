"""What the strategies with a server share: reaching it, and the model and state that it keeps.

The server stores the whole model, but only the tensors that it steps stay current there. The ranks'
own values are the truth for the others, such as frozen weights, a moving-average teacher or a
second optimizer's parameters, so those are never pulled after construction.
"""

import abc
import contextlib
from collections.abc import Callable, Collection, Iterator
from time import monotonic
from typing import Any

import msgspec

from ..._base.wording import listed
from ..._client.remote_model import RemoteModel, ServerOrClient
from ..._collective import Communicator
from ..._protocol.messages import GetStats, Stats
from ..._protocol.settings import Settings, Staleness
from ..._server.net.endpoint import Endpoint
from ..._server.parameter_server import ParameterServer
from ..._tensors.layout import Indices, Output
from ..._transport import Address, Cancelled, Deadline
from ..._transport.deadline import SLICE
from ..._update.state import State
from ..._update.stepper import Stepper
from ...errors import ServerRestartedError, StaleUpdateError
from ..gradients import RankGradients, Subset, non_finite
from ..options import Options
from ..replica import Replica, make_equal, snapshot
from ..roll_call import RollCall, Team
from .strategy import Strategy

_ALREADY_STEPPED = (
    "the server has already stepped, so it cannot take the loaded parameters and optimizer state; "
    "to go on from the server's, do not load, and to go back, start a new server"
)


class ServerStrategy(Strategy[Replica]):
    """A strategy whose steps are taken by a server, which rank 0 hosts unless one was given."""

    _remote: RemoteModel

    def __init__(self, team: Team, replica: Replica, options: Options) -> None:
        super().__init__(team, replica, options)
        self._endpoint: Endpoint | None = None
        self._connected = False
        self._hosted_elsewhere = options.server is None and team.rank != 0
        self._watching = _UntilLoss(team.communicator, [0] if self._hosted_elsewhere else [])
        self._final_state: State | None = None

        self._synced = replica.trained()  # in the last step
        self._served: set[int] = set()  # in any step so far
        self._trained_elsewhere: frozenset[int] = frozenset()  # only by other ranks' optimizers
        self._just_loaded = True  # or just started, so that an edit may still reach the server

    @abc.abstractmethod
    def quorum(self) -> int:
        """The contributions that close a round."""

    @abc.abstractmethod
    def check_rounds(self, settings: Settings) -> None:
        """Raises ValueError if a server's quorum or node count contradicts the strategy."""

    @abc.abstractmethod
    def _step(self, call: Any, weight: float | None) -> None: ...

    def start(self) -> None:
        self._reach_server()
        own = self._synced
        with RollCall(self.team, "the choice of tensors", everyone=True) as roll:
            state = self.replica.initial_server_state()
            roll.note = bytes([bool(state)]) + own.mask
        self._synced = Subset.union(len(self.replica.layout), (n[1:] for n in roll.notes.values()))
        self._served = set(self._synced.members)
        self._trained_elsewhere = self._synced.members - own.members
        if roll.notes[0][0]:
            self._upload_state(lambda: state)  # in vain if the server has stepped, and is further

    def step(self, call: Any, weight: float | None) -> None:
        self.replica.delegate_step(self._step, call, weight)

    def join(self, *, closing: bool = False) -> None:
        self.replica.end_step()
        if self._just_loaded:
            with self._watching as scope:
                self._upload_late_edits(scope)
        ahead = self.team.join(self._steps)
        self._make_equal(ahead or 0)
        self._steps = 0
        if ahead is not None:
            self.replica.share_hyperparameters(self.team, ahead)
        with self._together("close()" if closing else "the reading of the state"):
            if closing:
                self._final_state = self._state()
            self.replica.mirror_server_state(self._state)

    def state_dict(self) -> dict[str, Any]:
        return self.replica.state_dict(self._state())

    def load_state_dict(self, saved: Any) -> None:
        # Asked first, since loading changes the optimizer's settings on this rank too.
        with self._together("load_state_dict()") as (roll, scope):
            roll.note = bytes([self._has_stepped(scope)])
        refused = self.options.server is not None and any(map(any, roll.notes.values()))
        if refused or not self._upload_state(lambda: self.replica.load_server_state(saved)):
            raise ValueError(_ALREADY_STEPPED)

    def release(self, failed: bool) -> None:
        if self._connected:
            self._remote.close(dropped=failed)
        if self._endpoint is not None:
            self._endpoint.close()

    # The optimizer's state

    def _state(self) -> State:
        if self._final_state is not None:
            return self._final_state
        # A survivor must be able to save, so a loss counts only if it may end the server.
        with self._watching if self._hosted_elsewhere else contextlib.nullcontext() as scope:
            try:
                return self._remote.get_state(scope)
            except ServerRestartedError:
                self._recover(self._synced.indices, scope)
                return self._remote.get_state(scope)

    def _upload_state(self, read_state: Callable[[], State]) -> bool:
        """Gives the server rank 0's state and model. Returns False if a given one has stepped."""
        replica = self.replica
        with self._together("load_state_dict()") as (roll, scope):
            state = read_state()
            Stepper(replica.layout).restore(state)  # so that a bad one raises on every rank
            roll.note = bytes([self._has_stepped(scope)])
        if self.options.server is None and any(map(any, roll.notes.values())):
            self._replace_server()
        with self._together("the upload of the state") as (roll, scope):
            if self.team.rank == 0:
                roll.note = bytes([self._remote.set_state(replica.bind().tensors, state, scope)])
        if not any(roll.notes[0]):
            return False
        with self._together("the pull of the loaded parameters") as (_, scope):
            self._pull(replica.shared, scope)
        self._just_loaded = True
        return True

    # Edits to the model

    def _check_edits(self, edited: list[int], scope: Deadline) -> None:
        """Raises unless these parameters still have the server's values."""
        names, before = self.replica.layout.names, self._synced.members
        if lost := self._unlike_server([i for i in edited if i not in before], scope):
            raise ValueError(
                f"{listed([names[i] for i in lost])} changed while frozen or outside the "
                "optimizer, so the server would step an older copy; close this "
                "DistributedOptimizer and create a new one, or use the all_reduce strategy"
            )
        if lost := self._real_edits([i for i in edited if i in before], scope):
            raise ValueError(
                f"{listed([names[i] for i in lost])} changed since the last step, but under a "
                "server strategy the server steps its own copy; edit parameters before "
                "wrapping or after close(), or use the all_reduce strategy"
            )

    def _real_edits(self, edited: list[int], scope: Deadline) -> list[int]:
        """Leaves out tensors that were written with the values that they had.

        Another wrapper's start or `join()` does that. It can be told only while the server still
        has what this rank last pulled.
        """
        if not edited:
            return []
        try:
            # Asked before the comparison, to meet a restart, and after it, to see a late round.
            unlike = self._unlike_server(self._unchanged_on_server(edited, scope), scope)
            current = self._unchanged_on_server(edited, scope)
        except ServerRestartedError:
            self._recover(self._synced.indices, scope)
            return []
        return [i for i in edited if (i in unlike if i in current else self._steps)]

    def _has_stepped(self, scope: Deadline) -> bool:
        return self._remote.ask(GetStats(), Stats, scope).stats.current_version > 0

    def _unchanged_on_server(self, indices: list[int], scope: Deadline) -> list[int]:
        """Those of the tensors that no round has written since this rank's last pull."""
        if not indices:
            return []
        changed = self._remote.changed_since(None, scope)
        return [] if changed is None else sorted(set(indices).difference(changed))

    def _unlike_server(self, indices: list[int], scope: Deadline) -> list[int]:
        """Those of the tensors whose values on the server are not this rank's."""
        if not indices:
            return []
        served = Output(self.replica.layout.native.empty(indices))
        self._remote.retrying(lambda: self._remote.peek(served, scope))
        own = self.replica.bind(indices).tensors.arrays()
        pairs = zip(indices, own, served.arrays(), strict=True)
        return [index for index, ours, theirs in pairs if (ours != theirs).any()]

    def _upload_late_edits(self, scope: Deadline) -> None:
        """Gives the server a model that was loaded after the optimizer's state, not before it.

        That is the order in which torch.distributed.checkpoint resumes.
        """
        if self._uploads_late_edits() and self.replica.edited(None):
            state = self._remote.retrying(lambda: self._remote.get_state(scope))
            if self._remote.set_state(self.replica.bind().tensors, state, scope):
                self.replica.mark_unedited(None)
        self._just_loaded = False

    def _uploads_late_edits(self) -> bool:
        return self.team.rank == 0

    def _make_equal(self, root: int) -> None:
        """Gives every rank the server's values of what it has stepped, and the root's of the rest.

        No rank may push again, or take the server away, before all have pulled.
        """
        replica, count = self.replica, len(self.replica.layout)
        with self._together("the end of join()") as (roll, scope):
            try:  # every rank must have offered its model to a new server before any pulls
                self._remote.changed_since(None, scope)
            except ServerRestartedError:
                self._recover(self._synced.indices, scope)
            own_values, newer = self._no_longer_served(), []
            if self.team.rank == root:
                newer = self._newer_buffers(scope)
                # These are kept, so that a close leaves the weights that the program has loaded.
                # Where ranks step apart, another wrapper's join() may have brought older values.
                if self.quorum() == self.team.size or self._steps:
                    newer += self._real_edits(replica.edited(self._synced.indices), scope)
            roll.note = msgspec.msgpack.encode((sorted(self._served), sorted(own_values), newer))
        notes = [msgspec.msgpack.decode(note) for note in roll.notes.values()]
        self._served = set().union(*(served for served, *_ in notes)) - set(notes[root][1])
        pulled = self._served.difference(notes[root][2])
        with self._together("the last pull") as (_, scope):
            self._pull(Subset.of(count, pulled).indices, scope)
        shared = range(count) if replica.shared is None else replica.shared
        make_equal(self.team, replica, [i for i in shared if i not in pulled], root)

    def _newer_buffers(self, scope: Deadline) -> list[int]:
        """The buffers that are at least as recent here as on the server, if all are finite."""
        buffers = sorted(self.replica.live_buffers)
        if not buffers or self.replica.bind(buffers).tensors.first_refused() is not None:
            return []
        try:
            return self._unchanged_on_server(buffers, scope)
        except ServerRestartedError:
            self._recover(self._synced.indices, scope)
            return []

    def _no_longer_served(self) -> set[int]:
        """The tensors that steps no longer sync, and whose values here outrank the server's."""
        return set(self.replica.edited(None)) - self._synced.members

    # For the steps of subclasses

    def _contribute(
        self, call: Any, weight: float | None, scope: Deadline, *, check_finite: bool
    ) -> RankGradients:
        """This rank's part in a step. Raises if the step would overwrite the program's edits."""
        own, layout = self.replica.contribute(call, weight), self.replica.layout
        if self._trained_elsewhere:
            own.synced = Subset.of(len(layout), own.synced.members | self._trained_elsewhere)
        if check_finite and (index := own.tensors.first_refused()) is not None:
            raise non_finite(layout, self.team.rank, index)
        if self._just_loaded:
            self._upload_late_edits(scope)
        if edited := self.replica.edited(own.synced.indices):
            self._check_edits(edited, scope)
        return own

    def _push_pull(
        self, own: RankGradients, staleness: Staleness | None, scope: Deadline, *, checked: bool
    ) -> None:
        """A whole step in one round trip, for a push that waits for no other rank's."""
        indices = own.synced.indices
        out = self.replica.bind_target(indices, while_pushing=True)
        try:
            self._remote.push_pull(
                own.tensors,
                out,
                scope,
                weight=own.weight,
                groups=own.optimizers,
                staleness=staleness,
                checked=checked,
            )
            self.replica.mark_unedited(indices)
        except StaleUpdateError:
            self.dropped_steps += 1
            self._pull(indices, scope)
        except ServerRestartedError:
            self._recover(indices, scope)

    def _begin_step(self, synced: Subset) -> None:
        self._steps += 1
        if synced is not self._synced:
            self._synced = synced
            self._served |= synced.members

    def _pull(self, indices: Indices, scope: Deadline) -> None:
        """Overwrites some or all tensors with the server's."""
        try:
            self._remote.pull(self.replica.bind_target(indices), scope)
            self.replica.mark_unedited(indices)
        except ServerRestartedError:
            self._recover(indices, scope)

    def _recover(self, indices: Indices, scope: Deadline | None) -> None:
        self._remote.recover(self.replica.bind().tensors, self.replica.bind(indices), scope)
        self.replica.mark_unedited(indices)

    @contextlib.contextmanager
    def _together(self, topic: str) -> Iterator[tuple[RollCall, Deadline]]:
        """A roll call of every rank, after calls to the server that take the given scope."""
        with RollCall(self.team, topic, everyone=True) as roll, self._watching as scope:
            yield roll, scope

    # Reaching the server

    def _reach_server(self) -> None:
        team, server = self.team, self.options.server
        with self._together("the start of the server") as (started, scope):
            if team.rank == 0:
                self._connect(self._host() if server is None else server, scope)
                if self._endpoint is not None:
                    started.note = self._endpoint.address.encode()
        with self._together("the first pull") as (reached, scope):
            if team.rank != 0:
                if server is None:
                    server = _address_of(started.notes[0].decode(), team.communicator)
                self._connect(server, scope)
            reached.note = self._remote.core.run
        if strays := [rank for rank, run in reached.notes.items() if run != reached.notes[0]]:
            raise ValueError(f"rank {strays[0]} and rank 0 were given different servers")

    def _host(self) -> ParameterServer:
        server = ParameterServer(
            num_nodes=self.team.size,
            expected_updates_per_round=self.quorum(),
            clip_grad_norm=self.options.clip_grad_norm,
        )
        communicator = self.team.communicator
        if communicator.address is not None and self.team.size > 1:
            # On a free port, with the group's interface and credentials.
            address, settings = Address(communicator.address.host, 0), communicator.settings
            self._endpoint = Endpoint(
                server, address, settings.credentials, settings.insecure, None
            )
        return server

    def _replace_server(self) -> None:
        """Has rank 0 host a new one, since a server that has stepped takes no other model."""
        shared = self.replica.shared
        local = [] if shared is None else sorted(set(range(len(self.replica.layout))) - set(shared))
        put_back = snapshot(self.replica, local)
        self.release(failed=False)
        self._connected, self._endpoint = False, None
        self._reach_server()
        put_back()

    def _connect(self, server: ServerOrClient, scope: Deadline) -> None:
        """Connects, has rank 0 initialise an empty server, and takes the server's whole model."""
        communicator, replica, first = self.team.communicator, self.replica, self.team.rank == 0
        options = _client_options(communicator) if self._hosted_elsewhere else {}
        self._remote = remote = RemoteModel.connect(
            server,
            communicator.rank,
            check=self._check_settings,
            compression=self.options.compression,
            scope=scope,
            timeout=communicator.settings.timeout,
            connect_timeout=communicator.settings.connect_timeout,
            **options,
        )
        self._connected = True
        remote.check_own(
            replica.server_optimizer(), self.options.staleness, "DistributedOptimizer's own"
        )
        remote.core.meters.calls = remote.core.meters.told = self.options.meter
        remote.attach(replica.layout, replica.bind().tensors if first else None, scope)
        remote.retrying(lambda: remote.core.set_member(True, scope))  # a ready client may have left
        if first:  # a job that died between its pushes left a round that every pull would wait for
            remote.retrying(lambda: remote.core.force(scope))
        self._pull(None, scope)

    def _check_settings(self, settings: Settings) -> None:
        self.check_rounds(settings)
        wanted = self.options.clip_grad_norm
        if wanted is not None and wanted != settings.clip_grad_norm:
            raise ValueError(
                f"clip_grad_norm is {wanted:g}, but the server, which does the clipping, has "
                f"clip_grad_norm={settings.clip_grad_norm}"
            )


def _address_of(announced: str, communicator: Communicator) -> str:
    """Rank 0's announced port, at the name by which this rank knows it, which TLS will verify."""
    assert communicator.address is not None
    return str(Address(communicator.address.host, Address.parse(announced).port))


def _client_options(communicator: Communicator) -> dict[str, Any]:
    """The credentials and the transport with which another rank reaches rank 0's server."""
    settings = communicator.settings
    near = communicator.hosts[communicator.rank] == communicator.hosts[0]
    return {
        "token": settings.credentials.token,
        "tls": settings.credentials.tls,
        "insecure": settings.insecure,
        "transport": settings.transport if near else "tcp",
    }


def check_ranks(communicator: Communicator, needed: Collection[int] = ()) -> None:
    """Leaves the group and raises if a rank has died, or one of those `needed` has closed."""
    if loss := communicator.lost(needed):
        communicator.abort(loss)
        raise loss from None


class _UntilLoss(Deadline):
    """A scope for calls to the server, which cancels them once the group has lost a rank.

    That rank may have been the server's host. Short calls never look. As a `with` block, it turns
    the cancellation into the `WorkerLostError`.
    """

    def __init__(self, communicator: Communicator, needed: Collection[int]) -> None:
        super().__init__()
        self._communicator = communicator
        self._needed = needed
        self._next_look = 0.0

    def check_cancelled(self) -> None:
        if monotonic() >= self._next_look:
            if self._communicator.lost(self._needed):
                raise Cancelled
            self._next_look = monotonic() + SLICE / 2

    def __enter__(self) -> Deadline:
        self._next_look = monotonic() + SLICE
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is Cancelled:
            check_ranks(self._communicator, self._needed)

"""What the strategies with a server share: hosting or reaching it, and the state that it keeps."""

import abc
import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator
from time import monotonic
from typing import Any

from ..._client.call_lock import cancel_scope
from ..._collective import Communicator
from ..._protocol.settings import Settings
from ..._server.endpoint import Endpoint
from ..._server.parameter_server import ParameterServer
from ..._tensors.arrays import Array
from ..._tensors.layout import Output
from ..._transport import Address, Cancelled, Deadline
from ..._transport.deadline import SLICE
from ..._update.optimizers import OptimizerMap
from ..._update.state import State
from ..._update.stepper import Stepper
from ...errors import ServerRestartedError
from ..roll_call import RollCall, wait_for_all
from ..server_access import ServerAccess, ServerOrClient
from .strategy import RankGradients, Replica, Strategy, StrategyOptions


class ServerStrategy(Strategy):
    uses_server = True

    _access: ServerAccess

    def __init__(
        self, communicator: Communicator, replica: Replica, options: StrategyOptions
    ) -> None:
        super().__init__(communicator, replica, options)
        self._endpoint: Endpoint | None = None
        self._connected = False
        # The other rank whose process holds the server, if there is one.
        self._host_ranks = [0] if options.server is None and communicator.rank != 0 else []
        self._final_state: State | None = None

    @abc.abstractmethod
    def quorum(self) -> int:
        """The contributions that close a round."""

    @abc.abstractmethod
    def check_rounds(self, settings: Settings) -> None:
        """Raises ValueError if a server's quorum or node count contradicts the strategy."""

    def start(self) -> None:
        communicator, server = self.communicator, self.options.server
        with self._together("the start of the server") as roll:
            if communicator.rank == 0:
                self._connect(self._host() if server is None else server)
                if self._endpoint is not None:
                    roll.note = self._endpoint.address.encode()
        with self._together("the first pull") as reached:
            if communicator.rank != 0:
                self._connect(self._hosted_at(roll.notes[0]) if server is None else server)
            reached.note = self._access.client._run
        if strays := [rank for rank, run in reached.notes.items() if run != reached.notes[0]]:
            raise ValueError(f"rank {strays[0]} and rank 0 were given different servers")

    def join(self) -> int | None:
        ahead = wait_for_all(self.communicator, self._steps)
        # No rank may push again, or take the server away, before all have pulled.
        with self._together("the end of join()"):
            self._pull()
        self._steps = 0
        return ahead

    def state(self) -> State:
        if self._final_state is not None:
            return self._final_state
        # A survivor must be able to save, so a loss counts only if it may end the server.
        with self._watching() if self._host_ranks else contextlib.nullcontext():
            try:
                return self._access.client._get_state()
            except ServerRestartedError:
                self._recover()
                return self._access.client._get_state()

    def load(self, read_state: Callable[[], State]) -> None:
        with self._together("load_state_dict()"):
            state = read_state()
            Stepper(self.layout).restore(state)  # so that a bad one raises on every rank
        with self._together("the upload of the state") as roll:
            if self.communicator.rank == 0:
                values, client = self._by_name(self.replica.bind()), self._access.client
                roll.note = bytes([self._access.repeat(lambda: client._set_state(values, state))])
        with self._together("the pull of the loaded parameters"):
            self._pull()
        if not any(roll.notes[0]):
            warnings.warn(
                "the server has already stepped, so it keeps its own parameters and optimizer "
                "state, and those given here are ignored",
                stacklevel=3,
            )

    def finish(self) -> None:
        with self._together("close()"):
            self._final_state = self.state()

    def release(self, failed: bool) -> None:
        if self._connected:
            self._access.close(dropped=failed)
        if self._endpoint is not None:
            self._endpoint.close()

    # For the steps of subclasses

    def _push_arguments(self, own: RankGradients, groups: OptimizerMap | None) -> dict[str, Any]:
        # By name, since a server that was already initialised may have another order.
        return {
            "gradients": self.layout.by_name(own.tensors.arrays(), own.tensors.indices),
            "weight": own.weight,
            "optimizer": None if groups is None else groups.argument(self.layout),
            "staleness": self.options.staleness,
        }

    def _pull(self) -> None:
        parameters = self.replica.bind()
        try:
            self._access.client.pull_parameters(out=self._by_name(parameters))
            parameters.finish()
        except ServerRestartedError:
            self._recover()

    def _recover(self) -> None:
        parameters = self.replica.bind()
        self._access.recover(self._by_name(parameters), out=self._by_name(parameters))
        parameters.finish()

    def _by_name(self, parameters: Output) -> dict[str, Array]:
        return self.layout.by_name(parameters.tensors.arrays())

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Ends the client's waits once a rank is lost, which may have been the server's host."""
        outer = cancel_scope.current
        cancel_scope.current = _UntilLoss(self.communicator, self._host_ranks)
        try:
            yield
        except Cancelled:
            self._check_ranks(self._host_ranks)
            raise
        finally:
            cancel_scope.current = outer

    def _check_ranks(self, needed: Collection[int] = ()) -> None:
        if loss := self.communicator.lost(needed):
            self.communicator.abort(loss)
            raise loss from None

    @contextlib.contextmanager
    def _together(self, topic: str, *, everyone: bool = True) -> Iterator[RollCall]:
        """A roll call after calls to the server."""
        with RollCall(self.communicator, topic, everyone=everyone) as roll, self._watching():
            yield roll

    # Reaching the server

    def _host(self) -> ParameterServer:
        communicator, settings = self.communicator, self.communicator.settings
        server = ParameterServer(
            num_nodes=communicator.world_size,
            expected_updates_per_round=self.quorum(),
            clip_grad_norm=self.options.clip_grad_norm,
        )
        if communicator.address is not None and communicator.world_size > 1:
            address = Address(communicator.address.host, 0)
            self._endpoint = Endpoint(
                server, address, settings.credentials, settings.insecure, None
            )
        return server

    def _hosted_at(self, announced: bytes) -> str:
        """Rank 0's port, at the name by which this rank knows it, which TLS will verify."""
        assert self.communicator.address is not None
        return str(Address(self.communicator.address.host, Address.parse(announced.decode()).port))

    def _connect(self, server: ServerOrClient) -> None:
        communicator, settings = self.communicator, self.communicator.settings
        options: dict[str, Any] = {
            "timeout": settings.timeout,
            "connect_timeout": settings.connect_timeout,
        }
        if self._host_ranks:
            near = communicator.hosts[communicator.rank] == communicator.hosts[0]
            options |= {
                "token": settings.credentials.token,
                "tls": settings.credentials.tls,
                "transport": settings.transport if near else "tcp",
            }
        self._access = ServerAccess(
            server,
            communicator.rank,
            check=self._check_settings,
            staleness=self.options.staleness,
            compression=self.options.compression,
            **options,
        )
        self._connected = True
        access, parameters, first = self._access, self.replica.bind(), communicator.rank == 0
        access.offer(self.layout, parameters, initialize=first)
        access.repeat(lambda: access.client._set_member(True))  # a ready client may have left
        if first:  # a job that died between its pushes left a round that every pull would wait for
            access.repeat(access.client.force_aggregation)
        access.adopt(self.layout, parameters)

    def _check_settings(self, settings: Settings) -> None:
        self.check_rounds(settings)
        wanted = self.options.clip_grad_norm
        if wanted is not None and wanted != settings.clip_grad_norm:
            raise ValueError(
                f"clip_grad_norm is {wanted:g}, but the server, which does the clipping, has "
                f"clip_grad_norm={settings.clip_grad_norm}"
            )


class _UntilLoss(Deadline):
    """Counts as cancelled once the group has lost a rank. Short calls never look."""

    def __init__(self, communicator: Communicator, needed: Collection[int]) -> None:
        super().__init__()
        self._communicator = communicator
        self._needed = needed
        self._next_look = monotonic() + SLICE

    def check_cancelled(self) -> None:
        if monotonic() >= self._next_look:
            if self._communicator.lost(self._needed):
                raise Cancelled
            self._next_look = monotonic() + SLICE / 2

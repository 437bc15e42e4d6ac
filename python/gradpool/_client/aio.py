"""The client for asyncio: the blocking client's calls, made on a thread of its own."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

from .._base import checks
from .._base.fixed_settings import fixed_settings
from .._base.forks import ProcessBound
from .._base.job_thread import JobThread
from .._tensors.arrays import Array
from .._tensors.compression import Compression, PullCompression
from .._transport import Cancelled, Deadline, Tls
from ..errors import ServerRestartedError
from .base_versions import BaseVersions, ProvisionalVersions
from .call_lock import QueuedCall
from .calls import ClientCalls
from .client import id_in_token
from .core import ClientCore, Server

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _awaitable(
    method: Callable[Concatenate[ClientCalls, _Arguments], _Result],
) -> Callable[Concatenate["AsyncParameterServerClient", _Arguments], Coroutine[Any, Any, _Result]]:
    """One of the blocking client's methods as a coroutine, with its signature and docstring."""

    @functools.wraps(method)
    async def call(
        self: "AsyncParameterServerClient", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        return await self._call(lambda calls: method(calls, *args, **kwargs))

    call.__qualname__ = f"AsyncParameterServerClient.{method.__name__}"  # for asyncio's warnings
    return call


@fixed_settings()
class AsyncParameterServerClient(ProcessBound):
    """`ParameterServerClient`, with the same arguments and awaitable methods.

    It connects on `async with`, within `connect_timeout`, or else as part of its first call. Calls
    run in order on one thread, which `close()` ends, and `timeout` includes the wait behind earlier
    ones. A cancelled call lets go of the caller's arrays before it raises, and leaves the client
    usable; a contribution that the server had accepted stays, so resume with a pull.
    """

    _remedy = ClientCalls._remedy

    def __init__(
        self,
        server: Server,
        worker_id: int | None = None,
        *,
        token: str | None = None,
        tls: Tls = None,
        insecure: bool = False,
        transport: str = "auto",
        timeout: float = 1800.0,
        connect_timeout: float = 30.0,
        compression: Compression = None,
        pull_compression: PullCompression = None,
    ) -> None:
        super().__init__()
        self._core = ClientCore(
            server,
            id_in_token(server, token) if worker_id is None else worker_id,
            token=token,
            tls=tls,
            insecure=insecure,
            transport=transport,
            timeout=timeout,
            connect_timeout=connect_timeout,
            compression=compression,
            pull_compression=pull_compression,
        )
        self._base = BaseVersions()  # changed on the loop, as each result is handed over
        self._thread = JobThread("gradpool-asyncio")
        self._scopes: set[Deadline] = set()  # of the calls that are running or queued
        self._closing: Future[None] | None = None
        self._connected = False  # set by the thread
        self._unreported: ServerRestartedError | None = None

    @property
    def transport(self) -> str | None:
        """The one in use: "local", "shm" or "tcp". None until the client has connected."""
        return self._core.transport if self._connected else None

    initialize_parameters = _awaitable(ClientCalls.initialize_parameters)
    push_gradients = _awaitable(ClientCalls.push_gradients)
    push_pull = _awaitable(ClientCalls.push_pull)
    submit_update = _awaitable(ClientCalls.submit_update)
    pull_parameters = _awaitable(ClientCalls.pull_parameters)
    snapshot = _awaitable(ClientCalls.snapshot)
    gradient_arrays = _awaitable(ClientCalls.gradient_arrays)
    force_aggregation = _awaitable(ClientCalls.force_aggregation)
    get_server_stats = _awaitable(ClientCalls.get_server_stats)
    leave = _awaitable(ClientCalls.leave)

    @overload
    async def pull_rows(
        self, name: str, indices: Any, *, out: Any = None, min_version: int | None = None
    ) -> Array: ...

    @overload
    async def pull_rows(
        self, name: Mapping[str, Any], *, out: Any = None, min_version: int | None = None
    ) -> dict[str, Array]: ...

    async def pull_rows(
        self,
        name: str | Mapping[str, Any],
        indices: Any = None,
        *,
        out: Any = None,
        min_version: int | None = None,
    ) -> Any:
        """Some rows of one tensor, or of each in a mapping to indices, from a single version."""
        either: Any = name
        return await self._call(
            lambda c: c.pull_rows(either, indices, out=out, min_version=min_version)
        )

    def get_local_version(self) -> int:
        """The server's version in the last reply to an initialise, a contribution or a pull."""
        self._check_process()
        return self._core.version

    async def close(self) -> None:
        """Ends the calls in progress and disconnects. Rounds still wait for this node."""
        await self._close(dropped=False)

    async def __aenter__(self) -> Self:
        try:
            await self._call(lambda c: None, timed=False)  # as the blocking constructor
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._close(dropped=kind is not None)

    async def _call(
        self, function: Callable[[ClientCalls], _Result], timed: bool = True
    ) -> _Result:
        """Makes a call on the thread. What it pulls becomes the base only if the caller gets it."""
        self._check_process()
        if self._closing is not None:
            raise checks.ClosedError("this client is closed")
        scope = QueuedCall(self._core.lock) if timed else Deadline()
        base = ProvisionalVersions(self._base)

        def run() -> _Result:
            self._prepare(scope)
            return function(ClientCalls(self._core, base, scope))

        job = self._thread.submit(run)
        self._scopes.add(scope)
        try:
            result = await asyncio.wrap_future(job)
        except Cancelled:
            raise checks.ClosedError("this client was closed during the call") from None
        except asyncio.CancelledError:
            scope.cancelled = True
            if not job.cancel():  # it has begun, and holds the caller's arrays
                await _outlast(job)
                if isinstance(error := job.exception(), ServerRestartedError):
                    self._unreported = error  # it is raised only once, so someone must see it
            raise
        finally:
            scope.cancelled = True
            self._scopes.discard(scope)
        base.confirm()
        return result

    def _prepare(self, scope: Deadline) -> None:
        """What precedes each call on the thread: connecting, and a restart that nobody has seen."""
        scope.check_cancelled()
        core = self._core
        if not self._connected:
            with core.call(scope) if isinstance(scope, QueuedCall) else contextlib.nullcontext():
                core.connect(scope)
            self._connected = True
        if (error := self._unreported) is not None:
            self._unreported = None
            raise error

    async def _close(self, dropped: bool) -> None:
        if self._inherited:
            return
        if self._closing is None:
            for scope in self._scopes:
                scope.cancelled = True
            self._closing = self._thread.submit(lambda: self._core.close(dropped))
        interruption = await _outlast(self._closing)
        self._thread.stop()
        if interruption is not None:
            raise interruption
        self._closing.result()


def connected_core(client: AsyncParameterServerClient) -> ClientCore:
    """A client's inner interface, for a caller that blocks. It waits for the client to connect."""
    client._check_process()
    if client._closing is None and not client._connected:
        client._thread.submit(lambda: client._prepare(Deadline())).result()
    return client._core


async def _outlast(job: Future[Any]) -> asyncio.CancelledError | None:
    """Waits until a job is done, whatever its outcome. Returns any cancellation it put off."""
    waiter, interruption = asyncio.wrap_future(job), None
    while not waiter.done():
        try:
            await asyncio.wait([waiter])  # which, when cancelled, leaves the waiter alone
        except asyncio.CancelledError as error:
            interruption = error
    waiter.exception()  # or asyncio would log it as never retrieved
    return interruption

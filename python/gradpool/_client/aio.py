"""The client for asyncio: the blocking client, on a thread of its own."""

import asyncio
import functools
import queue
import ssl
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Self, TypeAlias, TypeVar

from .._base import checks
from .._base.forks import ProcessBound
from .._protocol.settings import Staleness
from .._protocol.stats import ParameterServerStats
from .._tensors.arrays import Array, ModelLike
from .._tensors.compression import Compression, PullCompression
from .._tensors.snapshot import Snapshot
from .._transport import Cancelled, Deadline
from .._update.optimizers import Optimizers
from ..errors import ServerRestartedError
from .backend import GRACE_SECONDS
from .call_lock import cancel_scope
from .client import ParameterServerClient, Server

_Result = TypeVar("_Result")
_Job: TypeAlias = tuple[Callable[[], Any], Future[Any]]


class AsyncParameterServerClient(ProcessBound):
    """`ParameterServerClient`, with the same arguments and awaitable methods.

    It connects on `async with` or at its first call. Calls run one at a time, in order, and never
    block the loop. A cancelled call lets go of the caller's arrays before it raises, and leaves the
    client usable; a contribution that the server had accepted stays, so resume with a pull.
    """

    _remedy = ParameterServerClient._remedy

    def __init__(
        self,
        server: Server,
        worker_id: int | None = None,
        *,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
        transport: str = "auto",
        timeout: float = 1800.0,
        connect_timeout: float = 30.0,
        compression: Compression = None,
        pull_compression: PullCompression = None,
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {
            "token": token,
            "tls": tls,
            "transport": transport,
            "timeout": timeout,
            "connect_timeout": connect_timeout,
            "compression": compression,
            "pull_compression": pull_compression,
        }
        _ArgumentCheck(server, worker_id, **options)
        self._connect = functools.partial(ParameterServerClient, server, worker_id, **options)
        self._timeout = checks.seconds("timeout", timeout)
        self._thread = _Thread()
        self._calls: set[Deadline] = set()  # running or queued
        self._closing: Future[None] | None = None
        self._client: ParameterServerClient | None = None  # set by the thread
        self._unreported: ServerRestartedError | None = None

    @property
    def transport(self) -> str | None:
        """The one in use: "local", "shm" or "tcp". None until the client has connected."""
        return None if self._client is None else self._client.transport

    async def initialize_parameters(
        self, parameters: ModelLike, *, buffers: Iterable[str] = ()
    ) -> bool:
        """Sets the model unless the server has one, and returns whether it did."""
        return await self._call(lambda c: c.initialize_parameters(parameters, buffers=buffers))

    async def push_gradients(
        self,
        gradients: ModelLike,
        *,
        weight: float | None = None,
        optimizer: Optimizers | None = None,
        staleness: Staleness | None = None,
        base_version: int | None = None,
    ) -> int:
        """Contributes gradients, and returns the version that holds or will hold them."""
        return await self._call(
            lambda c: c.push_gradients(
                gradients,
                weight=weight,
                optimizer=optimizer,
                staleness=staleness,
                base_version=base_version,
            )
        )

    async def push_pull(
        self,
        gradients: ModelLike,
        *,
        out: ModelLike | None = None,
        weight: float | None = None,
        optimizer: Optimizers | None = None,
        staleness: Staleness | None = None,
        base_version: int | None = None,
    ) -> dict[str, Array]:
        """`push_gradients`, then `pull_parameters`, in one round trip."""
        return await self._call(
            lambda c: c.push_pull(
                gradients,
                out=out,
                weight=weight,
                optimizer=optimizer,
                staleness=staleness,
                base_version=base_version,
            )
        )

    async def submit_update(
        self, parameters: ModelLike, *, weight: float | None = None, base_version: int | None = None
    ) -> bool:
        """Contributes parameters. Returns whether that closed the round."""
        return await self._call(
            lambda c: c.submit_update(parameters, weight=weight, base_version=base_version)
        )

    async def pull_parameters(
        self,
        names: Iterable[str] | None = None,
        *,
        out: ModelLike | None = None,
        min_version: int | None = None,
    ) -> dict[str, Array]:
        """Writable copies of some or all tensors, from a single version."""
        return await self._call(
            lambda c: c.pull_parameters(names, out=out, min_version=min_version)
        )

    async def snapshot(self, *, min_version: int | None = None) -> Snapshot:
        """A pull of read-only arrays, which copies nothing locally or over shared memory."""
        return await self._call(lambda c: c.snapshot(min_version=min_version))

    async def gradient_arrays(self) -> dict[str, Array]:
        """Writable arrays, the same at each call, that shared memory can push without a copy."""
        return await self._call(ParameterServerClient.gradient_arrays)

    async def force_aggregation(self) -> None:
        """Closes the round with what it has. With nothing pending, nothing happens."""
        await self._call(ParameterServerClient.force_aggregation)

    async def get_server_stats(self) -> ParameterServerStats:
        return await self._call(ParameterServerClient.get_server_stats)

    def get_local_version(self) -> int:
        """The server's version in the last reply to an initialise, a contribution or a pull."""
        self._check_process()
        return 0 if self._client is None else self._client.get_local_version()

    async def leave(self) -> None:
        """Ends this node's membership, so that rounds stop waiting for it until it contributes."""
        await self._call(ParameterServerClient.leave)

    async def close(self) -> None:
        """Ends the calls in progress and disconnects. Rounds still wait for this node."""
        await self._close(dropped=False)

    async def __aenter__(self) -> Self:
        try:
            await self._call(lambda _: None)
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

    async def _call(self, call: Callable[[ParameterServerClient], _Result]) -> _Result:
        self._check_process()
        if self._closing is not None:
            raise checks.ClosedError("this client is closed")
        scope = Deadline(self._timeout + GRACE_SECONDS)  # the wait for its turn counts too
        job = self._thread.submit(lambda: self._run(call, scope))
        self._calls.add(scope)
        try:
            return await asyncio.wrap_future(job)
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
            self._calls.discard(scope)

    def _run(self, call: Callable[[ParameterServerClient], _Result], scope: Deadline) -> _Result:
        """A call's part on the thread."""
        scope.check_cancelled()
        cancel_scope.current = scope
        try:
            if self._client is None:
                self._client = self._connect()
            if (error := self._unreported) is not None:
                self._unreported = None
                raise error
            return call(self._client)
        finally:
            cancel_scope.current = None

    async def _close(self, dropped: bool) -> None:
        if self._inherited:
            return
        if self._closing is None:
            for scope in self._calls:
                scope.cancelled = True
            self._closing = self._thread.submit(lambda: self._disconnect(dropped))
        interruption = await _outlast(self._closing)
        self._thread.stop()
        if interruption is not None:
            raise interruption
        self._closing.result()

    def _disconnect(self, dropped: bool) -> None:
        if self._client is not None:
            self._client._close(dropped)


class _ArgumentCheck(ParameterServerClient):
    """Raises for bad arguments as the client does, without any I/O."""

    def _connect(self) -> None:
        pass


class _Thread:
    """Runs jobs in order. A daemon, unlike an executor's, so a forgotten call cannot hold up exit.

    It starts with the first job, and ends at `stop` or when this object is collected.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=_work, args=(self._jobs,), name="gradpool-asyncio", daemon=True
        )
        self._end = weakref.finalize(self, self._jobs.put, None)

    def submit(self, function: Callable[[], _Result]) -> Future[_Result]:
        if self._thread.ident is None:
            self._thread.start()
        future: Future[_Result] = Future()
        self._jobs.put((function, future))
        return future

    def stop(self) -> None:
        """Call it once the last job is done, so that the wait is only for the thread to return."""
        self._end()
        self._thread.join()


def _work(jobs: queue.SimpleQueue[_Job | None]) -> None:
    while (job := jobs.get()) is not None:
        function, future = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
        del job, function, future  # an idle thread must keep neither arrays nor its client alive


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

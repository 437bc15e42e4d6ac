"""A server on the network."""

import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Collection

from ..._base import checks
from ..._base.closing import Closing
from ..._base.forks import ProcessBound
from ..._protocol import messages
from ..._transport import Address, Connection, Credentials, Deadline, Expired, Listener, Tls
from ...errors import CheckpointError
from ..keeping import Keeper, check_options, keeper_for
from ..parameter_server import ParameterServer, coordinator_of
from ..report import report
from .roles import Gate
from .socket_session import SocketSession

_log = logging.getLogger("gradpool.server")

_TICK_SECONDS = 0.5  # callers apply deadlines themselves; this is for when there are none
_JOIN_SECONDS = 10.0


class Endpoint(ProcessBound, Closing):
    """What `gp.serve` returns. Closing it ends the connections and leaves the server usable."""

    _remedy = "pass its address instead"

    def __init__(
        self,
        server: ParameterServer,
        address: Address,
        credentials: Credentials,
        insecure: bool,
        schedule: Keeper | None,
        denied: Collection[int] = (),
    ) -> None:
        super().__init__()
        self._coordinator = coordinator = coordinator_of(server)
        self._schedule = schedule
        self._lock = threading.Lock()
        self._connections: set[Connection] = set()
        self._closing = threading.Event()
        self._closed = threading.Event()
        self._closer = threading.RLock()
        self._keeper = threading.Thread(target=self._keep_house, name="gradpool-tick", daemon=True)
        with contextlib.ExitStack() as on_failure:
            if schedule is not None:
                on_failure.callback(schedule.abort)
                schedule.claim()
            if denied and not credentials.token:
                raise ValueError("deny_workers needs a token, since ids are otherwise not proved")
            self._gate = gate = Gate(coordinator, denied)
            self._listener = Listener(
                address,
                messages.SERVICE,
                credentials,
                self._serve,
                insecure=insecure,
                check_claims=gate.check_claims,
            )
            on_failure.callback(self._listener.close)
            on_failure.callback(self._closing.set)
            if sys.platform == "linux":
                coordinator.share()
            if schedule is None:
                gate.dismiss_denied()
            else:
                schedule.start(self._listener.address, gate.dismiss_denied)
            self._sample()
            self._keeper.start()
            self._listener.start()
            on_failure.pop_all()
        if schedule is not None:
            atexit.register(self._close_at_exit)
        _log.info("listening on %s", self.address)

    @property
    def address(self) -> str:
        """Where it listens, with the port that was chosen."""
        return str(self._listener.address)

    def wait(self, timeout: float | None = None) -> bool:
        """Blocks until the endpoint is closed, or for `timeout` seconds. Returns whether it is.

        An endpoint stops by itself if its journal cannot be synced, or another server has taken
        over. `close` then raises the cause.
        """
        self._check_process()
        deadline = Deadline() if timeout is None else Deadline(checks.number("timeout", timeout))
        try:
            while not self._closed.wait(deadline.slice()):
                pass
        except Expired:
            pass
        return self._closed.is_set()

    def close(self) -> None:
        """Stops serving, then saves the checkpoint if there is one, as exiting Python does too."""
        if self._inherited:
            return
        with self._closer:
            if self._closing.is_set():
                return
            self._closing.set()
            try:
                self._stop()
                if self._schedule is not None:
                    self._schedule.close()
            finally:
                self._closed.set()
                atexit.unregister(self._close_at_exit)

    def _close_at_exit(self) -> None:
        try:
            self.close()
        except CheckpointError as error:
            _log.error("%s", error)

    def __repr__(self) -> str:
        return f"<Endpoint at {self.address}{', closed' if self._closing.is_set() else ''}>"

    def _stop(self) -> None:
        if self._schedule is not None:
            self._coordinator.begin_outage()  # the workers stay members, for the run that resumes
        self._cut_connections()
        # Nothing is accepted once the handlers have returned, so the last save misses no round.
        self._listener.join(_JOIN_SECONDS)
        self._keeper.join()
        self._coordinator.transfers.sweep(everything=True)
        if self._schedule is not None:
            self._coordinator.end_outage()

    def _cut_connections(self) -> None:
        self._listener.close()
        with self._lock:
            for connection in self._connections:
                connection.interrupt()
        self._coordinator.runner.wake()

    def _serve(self, connection: Connection) -> None:
        with self._lock:
            if self._closing.is_set():
                return connection.close()
            self._connections.add(connection)
        try:
            with self._gate.place_for(connection.principal.claims) as has_room:
                if not has_room:
                    return connection.close()
                SocketSession(connection, self._coordinator).serve()
        finally:
            with self._lock:
                self._connections.remove(connection)

    def _sample(self) -> None:
        self._coordinator.sampler.tick(lambda: report(self._coordinator))

    def _keep_house(self) -> None:
        while not self._closing.wait(_TICK_SECONDS):
            try:
                self._coordinator.runner.tick()
                if self._schedule is not None:
                    self._schedule.flush()
                self._coordinator.runner.trim()
                self._coordinator.transfers.sweep()
                self._sample()
            except MemoryError:
                _log.error("out of memory")
            if self._schedule is not None and (failure := self._schedule.failure):
                _log.error("%s", failure)
                self._cut_connections()
                return self._closed.set()


def serve(
    server: ParameterServer,
    address: str = "127.0.0.1:0",
    *,
    token: str | None = None,
    tls: Tls = None,
    insecure: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    journal: bool | None = None,
    standby: bool = False,
    takeover_after: float | None = None,
    deny_workers: Collection[int] = (),
) -> Endpoint:
    """Puts a server on the network, and returns at once.

    Args:
        server: The server, initialised or not.
        address: Where to listen. Port 0 takes any free port.
        token: The secret that clients must prove they know; $GRADPOOL_TOKEN by default. It encrypts
            connections that leave loopback. Without one, only this user's clients are admitted.
        tls: False for no encryption, as on the clients, or a server-side context with a
            certificate of your own.
        insecure: Without a token, admit any user, and allow an address beyond loopback.
        checkpoint: The file that keeps the server's work, or an s3://, gs://, az:// or file:// URL
            of a prefix. If it exists, `server` must have loaded or written it, unless it is a
            `standby`. No other server may use it meanwhile.
        checkpoint_every: Also save it at each multiple of this many versions.
        journal: With a checkpoint, each change is synced to a journal beside it before any client
            sees it, so that a killed server resumes with nothing lost. That costs a write of each
            push, uncompressed; pushes that overlap share the sync. False saves on close, and in
            each minute with a change, or less often if that would take over 5% of the time.
        standby: If another server holds the URL, follow its journal, and take over when it stops or
            falls silent. The job's state then replaces this server's, whose settings stay. Until
            then its clients wait, and its own methods raise `CheckpointError`, but for `stats()`.
        takeover_after: The seconds of silence after which the URL's holder is replaced, by default
            10. Without `standby`, a server waits that long for a sign of a holder that was killed.
        deny_workers: Ids whose tokens from `derive_token` are refused. No round waits for them.

    The journal's files are `CHECKPOINT.journal.N`; move them with the checkpoint, while the server
    is stopped. A checkpoint is taken in the background each time the journal gains four times its
    size. With room for ten checkpoints and three rounds of pushes that never holds a push up, and
    it needs room for two of each. On a full disk, a call that would change the model or the round
    raises `CheckpointError`, while connecting and pulling go on. If a sync fails, the server stops
    without answering: `wait()` returns, and `close()` raises.

    After a restart each member has 15 s, and twice its usual time between contributions, to
    reconnect before its `lost_after` begins. `round_timeout` starts again.

    A journal keeps an overflow like any other step, but no checkpoint with new NaNs or infinities
    replaces a good one. Once the journal is long, the good one is copied to
    `CHECKPOINT.good.VERSION`, and saves go on.

    Under a URL, nothing is acknowledged before the store has it, and no reply is sent before the
    store has confirmed that this server still holds the prefix. A store that is slow or failing
    makes calls wait, and the workers' deadlines stand still meanwhile. Checkpoints pass through a
    temporary file, for which $TMPDIR needs room.

    Raises:
        CheckpointError: If a first save fails or leaves no room for a second, if a journal lies
            beside a missing checkpoint, or if another server has the file or has written it since.
    """
    if not isinstance(server, ParameterServer):
        raise TypeError(f"server must be a gp.ParameterServer, not {type(server).__name__}")
    parsed, credentials = Address.parse(address), Credentials.of(token, tls)
    if checkpoint_every is not None:
        checkpoint_every = checks.integer("checkpoint_every", checkpoint_every, at_least=1)
        if checkpoint is None:
            raise ValueError("checkpoint_every needs checkpoint=, the file to save")
    if journal is not None and checks.flag("journal", journal) and checkpoint is None:
        raise ValueError("journal=True needs checkpoint=, the file beside which to keep it")
    check_options(checkpoint, journal, checks.flag("standby", standby), takeover_after)
    schedule = None
    if checkpoint is not None:
        schedule = keeper_for(
            server,
            checkpoint,
            checkpoint_every,
            journal,
            standby=standby,
            takeover_after=takeover_after,
        )
    insecure = checks.flag("insecure", insecure)
    return Endpoint(server, parsed, credentials, insecure, schedule, deny_workers)

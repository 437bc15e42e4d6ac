"""Keeps a server's work under a prefix: as its holder, or as a standby until it is."""

import contextlib
import dataclasses
import logging
import math
import secrets
import socket
import threading
from collections.abc import Callable
from time import monotonic
from typing import NoReturn

from ...._base.wording import printable
from ...._protocol.settings import Settings
from ...._protocol.stats import StorageStats
from ...._transport import Address
from ....errors import CheckpointError
from ...coordinator import Coordinator
from ...machine import records
from ...machine.capture import Capture
from ...machine.state import Payload, ServerState
from .. import entries, loading, replay
from ..checkpoint import Checkpointer, KnownPrefix
from ..claim import InUseError
from . import layout, saves
from .follower import JournalReader
from .log import ObjectLog
from .store import ObjectStore

_log = logging.getLogger("gradpool.checkpoint")

TAKEOVER_SECONDS = 10.0
_HEARTBEAT_SECONDS = (
    1.0  # less only with little patience, since GCS allows an object a write a second
)
_STANDBY_SECONDS = 2.0  # at most, between its notes to the holder

Adjust = Callable[[Settings], Settings]


class BucketKeeper:
    """What `Schedule` is to a checkpoint file."""

    def __init__(
        self,
        coordinator: Coordinator,
        checkpointer: Checkpointer,
        url: str,
        every: int | None,
        *,
        standby: bool = False,
        takeover_after: float = TAKEOVER_SECONDS,
        adjust: Adjust | None = None,
    ) -> None:
        """`adjust` turns the settings that a standby has followed into its own."""
        self._store = ObjectStore(url)
        self.url = self._store.url
        self._coordinator, self._runner = coordinator, coordinator.runner
        self._known = checkpointer.prefixes
        self._every, self._may_stand_by, self._patience = every, standby, takeover_after
        self._adjust = adjust or _in_place_of(coordinator.settings)
        self._origin = coordinator.state.origin
        self._follower = JournalReader(self._store)
        self._held: tuple[ObjectLog, saves.Saves] | None = None
        self._failure: CheckpointError | None = None
        self._standby: tuple[bytes, float] | None = None  # its last note, and when that was new
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    @property
    def failure(self) -> CheckpointError | None:
        """Why the server cannot go on, if that is so."""
        return self._failure or (self._held[0].failure if self._held else None)

    def stats(self) -> StorageStats:
        saved, note = self._held[1].saved if self._held else None, self._standby
        heard = note is not None and monotonic() < note[1] + 3 * _STANDBY_SECONDS
        standby = note[0].split()[-1].decode(errors="replace") if note and heard else None
        return StorageStats(
            journal=True,
            saved_version=None if saved is None else saved[0],
            seconds_since_save=None if saved is None else monotonic() - saved[1],
            standby=standby and printable(standby[:300]),
            standing_by=self._held is None,
        )

    def claim(self) -> None:
        """Raises if this server should not write here. It changes nothing there yet."""
        if self._runner.log is not None:
            raise CheckpointError("this server already has a journal, and can keep only one")
        self._store.probe()
        follower, known, state = self._follower, self._known.get(self.url), self._coordinator.state
        follower.load() if self._may_stand_by else follower.skip_to_end()
        if follower.token is None:
            return
        if self._may_stand_by:
            if _revision(state) != (known.revision if known else (0, 0)):
                raise CheckpointError(
                    f"{self.url!r} holds a job, and a standby would give up this server's own "
                    "steps for it; use a new server, or choose another prefix"
                )
            return self._check_followed()
        if known is None:
            raise CheckpointError(
                f"{self.url!r} holds a job, and serving would overwrite it; resume from it with "
                "ParameterServer.load(), pass standby=True, or choose another prefix"
            )
        self._runner.stop_clock()
        try:
            if follower.token == known.token:
                _await_silence(follower, self.url, self._patience)
        finally:
            self._runner.start_clock()
        if follower.token != known.token:
            _refuse_in_use(self.url)

    def start(self, address: Address, on_serving: Callable[[], None]) -> None:
        """Becomes the holder, or if it may and another server is, that one's standby."""
        coordinator = self._coordinator
        free = self._follower.holder == "none" or not self._may_stand_by
        if free and self._take():
            on_serving()
        elif not self._may_stand_by:
            _refuse_in_use(self.url)
        else:
            _log.info("standing by for the server that holds %r", self.url)
            if self._known.pop(self.url, None):  # what it has loaded would only take up memory
                self._drop_model()
            self._runner.log = _StandingBy(self.url)
            coordinator.stand_by(self)
            self._spawn(lambda: self._stand_by(on_serving))
        self._coordinator.storage = self
        self._store.persist(True)
        host = socket.gethostname() if address.host in ("0.0.0.0", "::") else address.host
        self._spawn(lambda: self._pass_notes(str(Address(host, address.port))))

    def flush(self) -> None:
        """The runner's own flushes are enough."""

    def save(self) -> None:
        """Takes a checkpoint now."""
        if self._held is None:
            _StandingBy(self.url).sync()
        elif self._runner.is_interrupted():
            self._runner.sync()  # the journal has it all
        else:
            self._runner.read(self._held[1].prepare)()

    def abort(self) -> None:
        with contextlib.suppress(CheckpointError):
            self.close()

    def close(self) -> None:
        """Releases the prefix, so that a standby takes over at once, and then saves."""
        self._stopping.set()
        self._store.persist(False)
        if self._held is None:
            self._store.close()
        for thread in self._threads:
            thread.join()
        if self._coordinator.storage is self:
            self._coordinator.storage = None
        if self._held is not None:
            self._release(*self._held)
        elif self._coordinator.following is not None:
            self._drop_model()  # or it would pass for the job's, and could be saved over that
            self._runner.log = None
            self._coordinator.stand_down()
        if self.failure is not None:
            raise self.failure

    # A standby

    def followed(self) -> tuple[bytes, Capture | None]:
        return self._follower.run or self._coordinator.run, self._follower.capture()

    def awaits_store(self) -> bool:
        return self._store.is_stalled()

    def _stand_by(self, on_serving: Callable[[], None]) -> None:
        try:
            while self._follower.await_turn(self._patience, self._stopping, self._check_origin):
                if self._take():
                    version = self._coordinator.state.rounds.version
                    _log.warning("took %r over, at version %d", self.url, version)
                    on_serving()
                    return self._coordinator.stand_down()
                self._runner.log = _StandingBy(self.url)
        except Exception as error:
            if not self._stopping.is_set():
                self._failure = CheckpointError(
                    f"the standby has stopped: {str(error) or repr(error)}"
                )

    def _drop_model(self) -> None:
        coordinator = self._coordinator
        self._runner.read(coordinator.adopt, ServerState(coordinator.settings), coordinator.run)

    def _check_followed(self) -> None:
        """It is better to fail now than at the takeover."""
        if (state := self._follower.state) is not None:
            loading.adjusted(self.url, state.settings, self._adjust)
        self._check_origin()

    def _check_origin(self) -> None:
        theirs = self._follower.state.origin if self._follower.state else None
        if None not in (self._origin, theirs) and theirs != self._origin:
            raise CheckpointError(
                f"this server's model is not the one that {self.url!r} began from; leave it "
                "uninitialised, or choose another prefix for a new job"
            )

    # The holder

    def _take(self) -> bool:
        """Tries to become the holder, with the state that it has followed or else with its own."""
        coordinator, follower = self._coordinator, self._follower
        self._check_origin()
        if not follower.fence():
            return False
        followed, known = follower.state, self._known.get(self.url)
        if followed is not None and followed.model is None and coordinator.state.model is not None:
            followed = None
        log = ObjectLog(
            self._store, coordinator, follower.number, follower.token if followed else None
        )
        checkpoints = saves.Saves(self._store, coordinator, log, self._every)
        if followed is None:
            resumes = known is not None and known.token == follower.token
            if not self._begin_history(log, checkpoints, known.run if known and resumes else None):
                return False
        else:
            settings = loading.adjusted(self.url, followed.settings, self._adjust)
            same = settings.plain() == followed.settings.plain()
            state = followed if same else replay.with_settings(followed, settings)
            if not log.claim():
                if not same:  # since the two states share parts
                    follower.load()
                return False
            state.settings = settings  # which may have a custom rule
            self._runner.read(self._adopt, state, log, same)
            self._follower = JournalReader(self._store)
        self._held, coordinator.term = (log, checkpoints), log.term
        log.start(min(_HEARTBEAT_SECONDS, self._patience / 4))
        self._runner.set_recorder(checkpoints, True)
        coordinator.end_outage(restarted=followed is not None)
        if followed is None:
            saves.delete_replaced(self._store, log.term, keep_previous=True)
        return True

    def _adopt(self, state: ServerState, log: ObjectLog, same_settings: bool) -> None:
        self._coordinator.adopt(state, self._follower.run)
        self._runner.log = log
        if not same_settings:
            log.begin_segment()

    def _begin_history(self, log: ObjectLog, checkpoints: saves.Saves, run: bytes | None) -> bool:
        def attach() -> Callable[[], int]:
            coordinator.run = run or coordinator.run
            send = checkpoints.prepare(first=True)
            self._runner.log = log
            return send

        coordinator, own_run, claimed = self._coordinator, self._coordinator.run, False
        try:
            self._runner.read(attach)()
            claimed = log.claim()
        finally:
            if not claimed:
                log.fail(f"this server could not take {self.url!r}")
                self._runner.log, coordinator.run = None, own_run
        return claimed

    def _release(self, log: ObjectLog, checkpoints: saves.Saves) -> None:
        def end() -> Callable[[], int]:
            """Keeps the lock until the store has every change, or a call might return before."""
            try:
                return checkpoints.prepare()
            finally:
                log.release()
                if log.failure is None:  # or else it goes on refusing calls
                    known = KnownPrefix(log.token, coordinator.run, _revision(coordinator.state))
                    self._known[self.url], self._runner.log = known, None

        coordinator = self._coordinator
        self._runner.set_recorder(checkpoints, False)
        try:
            if log.failure is None:
                number = self._runner.read(end)()
                log.join()
                checkpoints.join()
                if self.stats().standby is None:  # which may still be reading, and will do this
                    saves.delete_replaced(self._store, number, keep_previous=False)
        finally:
            self._store.close()
            log.join()
            checkpoints.join()
            if log.failure is None:
                self._runner.log = None
            # Clients must not take a later run for the one that the prefix resumes.
            coordinator.run, coordinator.term = secrets.token_bytes(16), 0

    def _pass_notes(self, address: str) -> None:
        """A standby says that it is there, and the holder listens, for `status`.

        So a standby also learns when the store refuses writes alone, heartbeats among them.
        """
        note = None
        with contextlib.suppress(CheckpointError):  # the store gives up only once it is closing
            while self.failure is None:
                if self._held is None:
                    self._store.put(layout.STANDBY, f"{secrets.token_hex(4)} {address}".encode())
                else:
                    before, note = note, bytes(self._store.get(layout.STANDBY) or b"").strip()
                    if note and before not in (None, note):
                        self._standby = note, monotonic()
                if self._stopping.wait(min(_STANDBY_SECONDS, max(self._patience / 4, 0.1))):
                    return

    def _spawn(self, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name="gradpool-bucket", daemon=True))
        self._threads[-1].start()


class _StandingBy:
    """A standby's `Log`. Its own state is not the job's, so it lets nobody change or see that."""

    def __init__(self, url: str) -> None:
        self._url = url

    def lacks_room(self, size: int) -> bool:
        return False

    def make_room(self, size: int) -> None:
        pass

    def propose(self, record: records.Record, payload: Payload) -> None:
        if not isinstance(record, records.Observation):
            self.sync()

    def resolve(self, applied: bool) -> None:
        pass

    def sync(self, since: float = math.inf, meanwhile: object = None) -> None:
        raise CheckpointError(
            f"this server is a standby for {self._url!r}; call the one that serves, through a "
            "client with both addresses, joined by |"
        )


def _revision(state: ServerState) -> tuple[int, int]:
    return state.rounds.version, len(state.rounds.pending)


def _in_place_of(own: Settings) -> Adjust:
    """A standby's own settings, but for a quorum that a DiLoCo job has given its server."""

    def adjust(saved: Settings) -> Settings:
        set_by_job = own.has_no_quorum and saved.expected_updates_per_round == "all"
        return dataclasses.replace(own, expected_updates_per_round="all") if set_by_job else own

    return adjust


def _await_silence(follower: JournalReader, url: str, patience: float) -> None:
    if follower.holder != "none":
        _log.info("waiting up to %g s for a sign that a server holds %r", patience, url)
        follower.await_turn(patience, threading.Event(), lambda: _refuse_in_use(url))


def _refuse_in_use(url: str) -> NoReturn:
    raise InUseError(
        f"{url!r} is in use by another server, or one has written it since this one loaded it; "
        "stop that one, pass standby=True, or choose another prefix"
    )


# Without an endpoint


def load(checkpointer: Checkpointer, url: str, adjust: Adjust, use_journal: bool) -> Coordinator:
    """A server with what a prefix holds. It only reads, so another may be serving there."""
    follower = JournalReader(store := ObjectStore(url))
    if use_journal:
        follower.load()
    else:
        follower.skip_to_end()
        follower.load_checkpoint_alone()
    if (state := follower.state) is None:
        raise CheckpointError(f"cannot load {store.url!r}: no server has saved there")
    if (settings := loading.adjusted(store.url, state.settings, adjust)) != state.settings:
        state = replay.with_settings(state, settings)
    checkpointer.prefixes[store.url] = KnownPrefix(follower.token, follower.run, _revision(state))
    _log.info("loaded version %d from %r", state.rounds.version, store.url)
    coordinator = Coordinator(state)
    coordinator.end_outage(restarted=True)
    return coordinator


def save(coordinator: Coordinator, checkpointer: Checkpointer, url: str) -> None:
    """Replaces what a prefix holds with the closed rounds, unless another server is using it."""
    follower = JournalReader(store := ObjectStore(url))
    if isinstance(keeper := coordinator.storage, BucketKeeper) and keeper.url == store.url:
        return keeper.save()
    coordinator.runner.sync()  # which a server that was replaced refuses
    store.probe()
    follower.skip_to_end()
    _await_silence(follower, store.url, TAKEOVER_SECONDS)
    known = checkpointer.prefixes.get(store.url)
    if known and follower.token not in (None, known.token):
        raise InUseError(
            f"another server has written {store.url!r} since this one used it, and saving would "
            "overwrite that; load it again, or choose another prefix"
        )
    upload, token = coordinator.read(saves.CheckpointUpload, coordinator), secrets.token_bytes(16)
    if not follower.fence():
        _refuse_in_use(store.url)
    upload.send(store, follower.number, token)
    head = entries.Head(token, None, secrets.token_bytes(16), upload.capture, 0)
    described = [(entries.encode_message(head), 0)]
    batch = layout.Batch(follower.number, token, None, described, head=True, released=True)
    stored = layout.pack(store, follower.number, batch, [])
    taken = store.create(layout.batch_name(follower.number), stored) == "taken"
    if taken or follower.is_overtaken():
        _refuse_in_use(store.url)
    saves.delete_replaced(store, follower.number, keep_previous=False)
    checkpointer.prefixes[store.url] = KnownPrefix(token, b"", (upload.capture.version, 0))
    _log.info("saved version %d to %r", upload.capture.version, store.url)

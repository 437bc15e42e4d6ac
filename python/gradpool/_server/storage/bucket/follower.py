"""Reads a prefix that another server may hold, and waits for the turn to write it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Literal

from ...._base.wording import printable
from ...._protocol.settings import Settings
from ...._tensors.arrays import Array
from ....errors import CheckpointError
from ...machine.capture import Capture, capture, restore
from ...machine.state import ServerState
from .. import checkpoint_file, entries, loading
from ..replay import DAMAGE, Replay
from . import layout
from .layout import Batch, Named
from .store import ObjectStore

_ATTEMPTS = 50  # while the holder deletes objects faster than they can be read
_AHEAD, _AHEAD_BYTES = 16, 64 << 20  # the objects that are asked for at once
_POLL_SECONDS = 0.25
_DOUBT_SECONDS = 1.0  # of silence, after which it looks whether it has only fallen behind
_MISSED_BEATS = 2  # at least, whatever this server's own patience


class _Overtaken(Exception):
    """The next object does not continue what has been read, so a checkpoint must be loaded."""


class JournalReader:
    """A position in a prefix's journal, and after `load` the state there. For one thread.

    Attributes:
        number: That of the next object.
        token: That of the last batch, or None if there has been none.
        holder: "none" if the last holder has released the prefix, or there has been none.
    """

    def __init__(self, store: ObjectStore) -> None:
        self.number, self.term = 1, 0
        self.token: bytes | None = None
        self.holder: Literal["none", "holding", "fenced"] = "none"
        self.run = b""
        self._store = store
        self._largest = 0  # of the journal's objects
        self._replays = False
        self._replay: Replay | None = None
        self._replaying = threading.Lock()

    @property
    def state(self) -> ServerState | None:
        return None if self._replay is None else self._replay.state

    def capture(self) -> Capture | None:
        """The closed rounds so far. Any thread may ask."""
        with self._replaying:
            return capture(self.state, closed_rounds_only=True)[0] if self.state else None

    # Reading

    def skip_to_end(self) -> None:
        """Finds the end of the journal, and replays nothing."""
        self._replays = False
        checkpoints = layout.listing(self._store, layout.CHECKPOINTS)
        journal = layout.listing(self._store, layout.JOURNAL)
        last = max((each.number for each in journal if each.size), default=1)
        self.number, self.token, self.holder = last, None, "none"
        while journal and self.number <= journal[-1].number:
            self.holder = "holding"  # unless the object says otherwise
            try:
                if not self._read_next():
                    self.number += 1
            except CheckpointError as error:
                if not isinstance(error.__cause__, DAMAGE):
                    raise
                self.number, self.token = self.number + 1, b"damaged"
        if checkpoints and checkpoints[-1].number > self.number:  # someone has deleted the journal
            self.number, self.token = checkpoints[-1].number, b"damaged"

    def load(self) -> None:
        """Reads the newest checkpoint, and the journal as far as it goes at this moment."""
        self._replays, seen = True, []
        for _ in range(_ATTEMPTS):
            seen.append(checkpoints := layout.listing(self._store, layout.CHECKPOINTS))
            journal = layout.listing(self._store, layout.JOURNAL)
            if not layout.holds_a_job(journal, checkpoints):
                self._replay, self.token, self.holder = None, None, "none"
                self.number = journal[-1].number + 1 if journal else 1
                return
            began, self._largest = False, max((each.size for each in journal), default=0)
            with contextlib.suppress(_Overtaken):
                if began := any(map(self._begin_at, reversed(checkpoints))):
                    while journal and self.number <= journal[-1].number:
                        if not self._read_next(journal[-1].number + 1):
                            raise _Overtaken
                    return
            if seen[-3:] == [checkpoints] * 3:  # so no holder's deleting explains it
                missing = layout.batch_name(self.number) if began else "its checkpoint"
                raise _damaged(self._store, f"{missing} is missing, or belongs to another history")
        raise CheckpointError(f"cannot load {self._store.url!r}: its server is too far ahead")

    def load_checkpoint_alone(self) -> None:
        """Reads the newest checkpoint, and leaves the position at the end of the journal."""
        for each in reversed(layout.listing(self._store, layout.CHECKPOINTS)):
            if (model := self._download(each.name)) is not None:
                with loading.damage_refused(self._store.url):
                    state = restore(*model, Settings.from_plain(model[0].settings))
                self._replay = Replay(state, self._store.url)
                return

    def _begin_at(self, checkpoint: Named) -> bool:
        """Loads a checkpoint and its head, unless it is one that the journal does not name."""
        self.number = checkpoint.number
        if not (stored := self._store.get(layout.batch_name(self.number))):
            return False
        with self._damage_refused():
            batch = layout.describe(stored)
        if batch.token != checkpoint.token or not batch.head:
            return False
        if (model := self._download(checkpoint.name)) is None:
            raise _Overtaken
        self._apply(batch, stored, model)
        return True

    def _download(self, name: str) -> tuple[Capture, list[Array]] | None:
        with self._store.downloaded(name) as path:
            if path is None:
                return None
            arrays, text, _ = checkpoint_file.read(path)
            manifest = loading.decoded(path, text)
            with loading.damage_refused(path):
                return manifest.capture(), manifest.in_order(arrays)

    def _read_next(self, end: int = 0) -> bool:
        """Takes in the next object, and returns whether there was one.

        Those before `end` are known to have been written, and it asks for several at once. One at
        a time, a standby could be slower than its holder, and fall ever further behind.
        """
        first = self.number
        count = min(end - first, _AHEAD, _AHEAD_BYTES // (self._largest + 1))
        if count < 2:
            return self._take_in(self._store.get(layout.batch_name(first)))
        with ThreadPoolExecutor(count, "gradpool-load") as threads:
            names = map(layout.batch_name, range(first, first + count))
            all(map(self._take_in, threads.map(self._store.get, names)))
        return self.number > first

    def _take_in(self, stored: memoryview | None) -> bool:
        if stored is None:
            return False
        self._largest = max(self._largest, len(stored))
        if not stored:
            self.number, self.holder = self.number + 1, "fenced"
            return True
        with self._damage_refused():
            batch = layout.describe(stored)
        if self._replays and (batch.previous is None or batch.previous != self.token):
            raise _Overtaken
        self._apply(batch, stored)
        return True

    def _apply(
        self, batch: Batch, stored: memoryview, model: tuple[Capture, list[Array]] | None = None
    ) -> None:
        if self._replays:
            with self._damage_refused():
                payloads = layout.payloads_of(self._store, self.number, batch, stored)
                if payloads is None:
                    raise _Overtaken
                with self._replaying:
                    self._replay_batch(batch, payloads, model)
        self.number, self.token, self.term = self.number + 1, batch.token, batch.term
        self.holder = "none" if batch.released else "holding"

    def _replay_batch(
        self, batch: Batch, payloads: list[Array], model: tuple[Capture, list[Array]] | None
    ) -> None:
        if batch.head:
            if model is None:
                assert self.state is not None
                model = capture(self.state)
            head = entries.decode_head(batch.entries[0][0])
            self._replay, self.run = Replay.after(*model, head, self._store.url), head.run
        assert self._replay is not None
        for index in range(batch.head, len(payloads)):
            record = entries.decode_record(batch.entries[index][0])
            read_back = functools.partial(layout.read_payload, self._store, self.number, index)
            self._replay.apply(record, payloads[index], read_back)

    @contextlib.contextmanager
    def _damage_refused(self) -> Iterator[None]:
        try:
            yield
        except DAMAGE as error:
            reason = f"{layout.batch_name(self.number)}: {printable(str(error))}"
            raise _damaged(self._store, reason) from error

    # Taking over

    def await_turn(
        self, patience: float, stop: threading.Event, on_life: Callable[[], None]
    ) -> bool:
        """Follows until nobody holds the prefix, or its holder has been silent for `patience`.

        Returns False if `stop` is set first. `on_life` is called whenever the holder stirs.
        """
        store, poll = self._store, min(_POLL_SECONDS, patience / 8)
        beat, beat_read = layout.read_heartbeat(store), monotonic()
        silent = idle = 0.0  # the seconds without a sign of life, and of those with nothing to read
        checked = False  # whether this silence is known not to come from lagging behind
        outages = store.outages
        while not stop.is_set():
            began, term, before = monotonic(), self.term, beat
            if began >= beat_read + poll:
                beat, beat_read = layout.read_heartbeat(store), began
            beats = beat != before and beat is not None and beat.term >= self.term
            doubts = not checked and silent > min(_DOUBT_SECONDS, patience / 2)
            try:
                found = self._read_next(beat.next if beat else 0)
                lags = doubts or (beat is not None and beat.next > self.number)
                if not found and lags and self.is_overtaken():
                    raise _Overtaken
                checked |= doubts and not found
            except _Overtaken:
                self._reread()
                found, idle = True, 0.0
            took = monotonic() - began
            if beats or self.term != term or (found and idle and self.holder == "holding"):
                silent, idle, checked = 0.0, 0.0, False
                if self.holder != "none":
                    on_life()
            elif store.outages != outages:  # the holder may have been just as unable to use it
                silent, idle, outages = 0.0, 0.0, store.outages
            elif found:
                silent += took
            if not found:
                least = _MISSED_BEATS * beat.seconds if beat and beat.seconds < 60 else 0.0
                if self.holder == "none" or (silent >= patience and idle >= least):
                    return True
                stop.wait(poll)
                # A slow store slows the heartbeats too, so its time hardly counts.
                silent, idle = silent + poll + min(took, poll), idle + poll + min(took, poll)
        return False

    def fence(self) -> bool:
        """Makes sure that the holder can write no more. False if it has written again."""
        if self.is_overtaken():
            self._reread()
            return False
        if self.holder == "holding":
            if self._store.create(layout.batch_name(self.number), b"") == "taken":
                return False
            self.number, self.holder = self.number + 1, "fenced"
        return True

    def is_overtaken(self) -> bool:
        return layout.has_checkpoint_after(self._store, self.number)

    def _reread(self) -> None:
        (self.load if self._replays else self.skip_to_end)()


def _damaged(store: ObjectStore, reason: str) -> CheckpointError:
    return CheckpointError(
        f"cannot load {store.url!r} with its journal: {reason}. To give up what the journal holds, "
        "call ParameterServer.load(url, journal=False).save(url)"
    )

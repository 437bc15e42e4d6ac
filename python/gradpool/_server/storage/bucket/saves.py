"""Checkpoints in an object store, and deleting what they make useless."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Set
from pathlib import Path
from time import monotonic

import msgspec

from ...._base.wording import listed
from ....errors import CheckpointError
from ...coordinator import Coordinator
from .. import checkpoint_file, files, loading
from ..checkpoint import PendingSave, failure_logged
from ..journal import tensor_bytes
from ..manifest import Manifest
from . import layout
from .log import ObjectLog
from .store import ObjectStore

_log = logging.getLogger("gradpool.checkpoint")

# How much is journalled between checkpoints. A checkpoint is copied, written and hashed before it
# is sent, so each of its bytes costs a few times what a push's does.
_CHECKPOINT_SIZES = 12
_LEAST_BYTES = 4 << 20
# However small an object is, reading it takes about as long as reading this much. So it counts as
# that towards the next checkpoint, or as less if checkpoints would come too few objects apart.
_BATCH_BYTES = 1 << 20
_LEAST_BATCHES = 256


class CheckpointUpload:
    """A checkpoint of the closed rounds, on its way through a temporary file."""

    def __init__(self, coordinator: Coordinator) -> None:
        """Call it with the runner's lock."""
        self.capture, arrays = coordinator.capture(closed_rounds_only=True)
        self.non_finite: set[str] = set()
        self._until_sent = contextlib.ExitStack()
        pending = PendingSave(0, Manifest.of(self.capture, None), arrays, None)
        self._pending: PendingSave | None = pending
        if not pending.detach():
            self._write()

    def send(
        self, store: ObjectStore, number: int, token: bytes, known: Set[str] = frozenset()
    ) -> None:
        """`known` are arrays that were not finite in the checkpoint before."""
        with self._until_sent:
            self._write()
            if self.non_finite - known:
                self._keep_last_good(store, number)
            store.put(layout.checkpoint_name(number, token), Path(self._path))

    def _keep_last_good(self, store: ObjectStore, number: int) -> None:
        """Copies the checkpoint before aside, if that is finite where this one is not."""
        if (last := _checkpoint_before(store, number)) is None:
            return
        aside, spoiled = last.name.replace(layout.CHECKPOINTS, layout.GOOD, 1), []
        with store.downloaded(last.name) as path:
            with contextlib.suppress(CheckpointError):  # a damaged one is not worth keeping
                spoiled = sorted(self.non_finite - loading.non_finite_in(path)) if path else []
            if path and spoiled:
                store.put(aside, Path(path))
        if spoiled:
            _log.error(
                "version %d has overflowed: it has NaNs or infinities in %s. The last good "
                "checkpoint is %r",
                self.capture.version,
                listed(spoiled),
                f"{store.url}/{aside}",
            )

    def _write(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            self._path = self._until_sent.enter_context(files.temporary())
            manifest = pending.manifest
            arrays = dict(zip(manifest.array_names(), pending.arrays, strict=True))
            self.non_finite = manifest.non_finite(arrays)
            text = msgspec.json.encode(manifest).decode()
            checkpoint_file.write_temporary(self._path, arrays, text, manifest.requires())


class Saves:
    """One holder's checkpoints, each sent by a thread of its own. It is a `Recorder`.

    They begin as a round closes, when there is no open one to carry over. The checkpoint before
    the last stays, with its journal, for whoever is still reading that.

    Attributes:
        saved: The version of the last checkpoint, and when it was in place.
    """

    def __init__(
        self, store: ObjectStore, coordinator: Coordinator, log: ObjectLog, every: int | None
    ) -> None:
        self.saved: tuple[int, float] | None = None
        self._store, self._coordinator, self._log, self._every = store, coordinator, log, every
        self._non_finite: set[str] = set()  # in the last checkpoint
        self._wanted = True  # the journal of an earlier holder may be long
        self._began_at = 0, 0  # the log's bytes and batches at the last checkpoint
        self._round_began_at = 0  # its batches at the last version
        self._thread: threading.Thread | None = None

    def capture(self, version: int) -> None:
        log, interval = self._log, self._interval()
        batches = (log.batches - self._began_at[1]) * min(_BATCH_BYTES, interval // _LEAST_BATCHES)
        self._wanted |= log.bytes - self._began_at[0] + batches >= interval
        self._wanted |= self._every is not None and version % self._every == 0
        self._round_began_at = log.batches
        if self._wanted:
            self.begin()

    def flush(self) -> None:
        """Joins and refusals can make a journal long too, in a round that never closes."""
        pending = len(self._coordinator.state.rounds.pending)
        if self._log.batches - self._round_began_at > 4 * (_LEAST_BATCHES + pending):
            self._round_began_at = self._log.batches
            self._coordinator.runner.change_soon(self.begin)

    def begin(self) -> None:
        """Starts a checkpoint in the background, unless one is on its way. Needs the lock."""
        log = self._log
        if log.failure is None and not (self._thread and self._thread.is_alive()):
            with failure_logged():
                send = self.prepare()
                log.limit(log.bytes + self._interval() // 2)  # so the bucket stays bounded
                self._thread = threading.Thread(
                    target=failure_logged()(send), name="gradpool-save", daemon=True
                )
                try:
                    self._thread.start()
                except RuntimeError as error:
                    log.limit(math.inf)
                    raise CheckpointError(f"cannot save a checkpoint: {error}") from error

    def prepare(self, *, first: bool = False) -> Callable[[], int]:
        """Captures a checkpoint, with the lock. The result sends it without, and gives its number.

        The `first` goes up before its head, since there is no other for a reader to begin from.
        """

        def send() -> int:
            try:
                number, version = log.term if first else log.number_of(head), upload.capture.version
                upload.send(self._store, number, head.token, self._non_finite)
                self.saved, self._non_finite = (version, monotonic()), upload.non_finite
                _log.debug("saved version %d to %r", version, self._store.url)
                if not first:  # which does not count yet
                    delete_replaced(self._store, number, keep_previous=True)
                return number
            finally:
                log.limit(math.inf)

        log = self._log
        self._wanted, self._began_at = False, (log.bytes, log.batches)
        upload, head = CheckpointUpload(self._coordinator), log.begin_segment()
        return send

    def join(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()

    def _interval(self) -> int:
        return max(_CHECKPOINT_SIZES * tensor_bytes(self._coordinator.state), _LEAST_BYTES)


def delete_replaced(store: ObjectStore, number: int, *, keep_previous: bool) -> None:
    """Deletes all that a checkpoint replaces, but the fences, which a server may yet run into."""
    if keep_previous:
        number = previous.number if (previous := _checkpoint_before(store, number)) else 0
    folders = layout.CHECKPOINTS, layout.JOURNAL, layout.LARGE
    found = (each for folder in folders for each in layout.listing(store, folder))
    store.delete([each.name for each in found if each.number < number and each.size])


def _checkpoint_before(store: ObjectStore, number: int) -> layout.Named | None:
    checkpoints = layout.listing(store, layout.CHECKPOINTS)
    return max((each for each in checkpoints if each.number < number), default=None)

"""One file of a journal: checksummed entries, appended one by one and synced several at once.

An entry is a message and a payload, both plain bytes here. docs/formats.md describes the layout.
"""

import contextlib
import os
import secrets
import struct
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from ..._tensors.arrays import Array
from ..crc import crc32
from .files import sync_directory, sync_file

FORMAT = 2  # format1.py has the difference
DRAFT = ".partial"  # ends the name of a segment until it is published

_MAGIC = b"GPOLJRNL"
# The magic, the format, and a random marker that begins each entry of this file. No payload can
# imitate the marker, so the entries after a damaged one can be found.
_PREAMBLE = struct.Struct("<8sI8s")
# The marker, the sizes of the message and the payload, and how much of the file had been synced.
_HEADER = struct.Struct("<8sQQQ")
_CRC_BYTES = 4
_HEADER_BYTES = _HEADER.size + _CRC_BYTES
_CHUNK = 1 << 20
_PATIENCE_SECONDS = 1.0  # until a waiter looks again, in case a Ctrl-C cost it its waking
_SECTOR = 512  # the unit in which a power cut loses data


class SegmentEntry(NamedTuple):
    message: bytes
    payload: Array  # of bytes
    start: int  # in the file
    end: int


class SegmentWriter:
    """A new segment. Any thread may `sync`; the other methods need one lock among their callers.

    They raise OSError. After a failed sync nobody knows what the disk holds, even if a later one
    succeeds, so `failure` is set and every later call raises it.

    The holder of that lock never waits for a thread in `sync`, which a signal handler may have
    interrupted to wait for the lock. That is also why the file stays open while this object lives.
    """

    def __init__(self, path: str, *, like: str) -> None:
        """It gets the permissions of the file `like`, if there is one."""
        self.path = path
        self.end = 0  # of the last whole entry
        self.failure: OSError | None = None
        self._synced = 0
        self._covered = 0  # what `_synced` will be after the sync in progress
        self._syncer: int | None = None  # the thread that is in that sync
        self._lock = threading.RLock()  # entered directly: a Condition's `with` is not Ctrl-C safe
        self._sync_ended = threading.Condition(self._lock)
        self._marker = secrets.token_bytes(8)
        # Private until it has its mode, or a stranger could open it now and read it later.
        self._fd = self._open(os.O_CREAT | os.O_TRUNC, 0o600 if os.path.exists(like) else 0o666)
        # Linux reports a failed write once to each open file, so syncs that overlap need one each.
        self._shared_fd = self._open(0)
        with contextlib.suppress(OSError):
            os.fchmod(self._fd, os.stat(like).st_mode)

    def _open(self, flags: int, mode: int = 0) -> int:
        fd = os.open(self.path + DRAFT, os.O_WRONLY | flags, mode)
        weakref.finalize(self, os.close, fd).atexit = False
        return fd

    def append(self, message: bytes, payload: Sequence[memoryview] = ()) -> None:
        """Writes an entry, or raises and leaves the file as it was."""
        if self.failure is not None:
            raise self.failure
        start, size = self.end, sum(map(len, payload))
        header = _sealed(_HEADER.pack(self._marker, len(message), size, self._synced))
        if not start:
            header = _sealed(_PREAMBLE.pack(_MAGIC, FORMAT, self._marker)) + header
        try:
            if size <= _CHUNK:
                self.end = self._write(header + _sealed(b"".join((message, *payload))), start)
            else:
                self.end = self._stream(header, message, payload, start)
        except BaseException:
            self.take_back(start)
            raise

    def take_back(self, end: int) -> None:
        """Removes for good whatever follows `end`, so that a refused call stays refused."""
        self.end = end  # no calls among these lines, so no other thread runs either
        self._covered = end if self._covered > end else self._covered
        self._synced = end if self._synced > end else self._synced
        try:
            os.ftruncate(self._fd, end)
            sync_file(self._fd)
        except OSError as error:
            self.failure = self.failure or error

    def sync_alone(self) -> None:
        """`sync`, for the holder of the lock."""
        if self.failure is None and self._synced < self.end:
            try:
                sync_file(self._fd)
                self._synced = self.end
            except OSError as error:
                self.failure = error
        if self.failure is not None:
            raise self.failure

    def sync(self) -> None:
        """Returns once all that was appended is on the disk. Callers that overlap share a sync."""
        wanted = self.end
        while self.failure is None and self._synced < wanted and self._synced < self.end:
            self._lead_or_follow(wanted)
        if self.failure is not None:
            raise self.failure

    def _lead_or_follow(self, wanted: int) -> None:
        """Syncs for everyone, or waits for the thread that is doing so."""
        this_thread = threading.get_ident()
        try:
            with self._lock:
                # A signal handler cannot wait for the sync that it has interrupted.
                if self._syncer not in (None, this_thread):
                    self._sync_ended.wait(_PATIENCE_SECONDS)
                    return
                if self._synced >= wanted:
                    return
                self._syncer, self._covered = this_thread, self.end
            sync_file(self._shared_fd)
            if self._covered > self._synced and self._syncer == this_thread:
                self._synced = self._covered
        except OSError as error:
            self.failure = error
        finally:
            if self._syncer == this_thread:
                self._syncer = None
                with self._lock:
                    self._sync_ended.notify_all()

    def publish(self) -> None:
        """Gives the synced file its name, so that no segment exists without its first entries."""
        try:
            os.replace(self.path + DRAFT, self.path)
            sync_directory(self.path)
        except OSError as error:
            self.failure = error
        except BaseException:
            self.failure = OSError("a new segment was interrupted")
            raise

    def discard(self) -> None:
        """Removes a segment that was never published."""
        with contextlib.suppress(OSError):
            os.unlink(self.path + DRAFT)

    def drop_unsynced(self) -> None:
        """After a failed sync, Linux still shows the data, which a restart would then trust."""
        with contextlib.suppress(OSError):
            os.ftruncate(self._fd, self._synced)

    def _write(self, data: bytes | memoryview, position: int) -> int:
        while (written := os.pwrite(self._fd, data, position)) < len(data):
            data, position = data[written:], position + written
        return position + written

    def _stream(
        self, header: bytes, message: bytes, payload: Sequence[memoryview], start: int
    ) -> int:
        """Writes a large entry in chunks, each sent to the disk while the next is checksummed."""
        position, crc = self._write(header + message, start), crc32(message)
        for piece in payload:
            for offset in range(0, len(piece), _CHUNK):
                chunk = piece[offset : offset + _CHUNK]
                position, crc = self._write(chunk, position), crc32(chunk, crc)
                boundary = position - position % _CHUNK
                if boundary > start and hasattr(os, "posix_fadvise"):
                    # Linux takes this advice by starting to write, and does not wait.
                    length = boundary - start
                    os.posix_fadvise(self._fd, start, length, os.POSIX_FADV_DONTNEED)
                    start = boundary
        return self._write(crc.to_bytes(_CRC_BYTES, "little"), position)


class SegmentReader:
    """Reads a segment as it was at construction. Damage is a ValueError."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file  # or it could be collected, and its descriptor closed
        self._fd = file.fileno()
        self.size = os.fstat(self._fd).st_size
        preamble = os.pread(self._fd, _PREAMBLE.size + _CRC_BYTES, 0)
        if not preamble.startswith(_MAGIC) or not _holds(preamble, _PREAMBLE.size):
            raise ValueError("it is not a gradpool journal, or its first bytes are damaged")
        _, self.format, self._marker = _PREAMBLE.unpack_from(preamble)
        if not 1 <= self.format <= FORMAT:
            raise ValueError(
                f"its format version is {self.format}, and this gradpool reads up to {FORMAT}; "
                "upgrade gradpool to open a newer format"
            )

    def entries(self, start: int = 0, end: int | None = None) -> Iterator[SegmentEntry]:
        """The entries from `start` to `end`. With no `end`, all but a tail that a crash tore."""
        start = max(start, _PREAMBLE.size + _CRC_BYTES)
        while start < (self.size if end is None else end):
            entry = self._entry(start)
            if entry is None:
                if end is None and self._is_torn(start):
                    return
                raise ValueError(f"the entry at byte {start} is truncated or altered")
            yield entry
            start = entry.end

    def _header(self, start: int) -> tuple[int, int, int] | None:
        header = os.pread(self._fd, _HEADER_BYTES, start)
        if header.startswith(self._marker) and _holds(header, _HEADER.size):
            return _HEADER.unpack_from(header)[1:]
        return None

    def _entry(self, start: int) -> SegmentEntry | None:
        if (header := self._header(start)) is None:
            return None
        message_bytes, payload_bytes, _ = header
        body = start + _HEADER_BYTES
        end = body + message_bytes + payload_bytes + _CRC_BYTES
        if end > self.size:
            return None
        message = self._read(body, message_bytes).tobytes()
        payload = self._read(body + message_bytes, payload_bytes)
        crc = crc32(payload.data, crc32(message)).to_bytes(_CRC_BYTES, "little")
        if crc != os.pread(self._fd, _CRC_BYTES, end - _CRC_BYTES):
            return None
        return SegmentEntry(message, payload, start, end)

    def _read(self, position: int, size: int) -> Array:
        data, done = np.zeros(size, np.uint8), 0
        while done < size and (count := os.preadv(self._fd, [data[done:].data], position + done)):
            done += count
        return data

    def _is_torn(self, start: int) -> bool:
        """Whether a crash explains the bad entry at `start`.

        A kill tears only the last entry. A power cut can also leave holes of zeros among the
        entries of the sync that it interrupted, but none in what an earlier sync had covered.
        """
        later = dict(self._headers_after(start))
        if not later:
            return True
        if max(later.values()) > start:
            return False
        bad = self._read(start, min(later) - start)
        sectors = [0, *range(_SECTOR - start % _SECTOR, len(bad), _SECTOR)]
        return not np.maximum.reduceat(bad, sectors).all()

    def _headers_after(self, start: int) -> Iterator[tuple[int, int]]:
        """Where each later entry starts, and how much of the file had been synced by then."""
        for position in range(start + 1, self.size, _CHUNK):
            chunk = os.pread(self._fd, _CHUNK + len(self._marker) - 1, position)
            found = -1
            while (found := chunk.find(self._marker, found + 1)) >= 0:
                if position + found < self.size and (header := self._header(position + found)):
                    yield position + found, header[2]


def read_payload(path: str, start: int) -> Array:
    """The payload of the entry that starts there."""
    with open(path, "rb") as file:
        return next(SegmentReader(file).entries(start, start + 1)).payload


def _sealed(data: bytes) -> bytes:
    return data + crc32(data).to_bytes(_CRC_BYTES, "little")


def _holds(sealed: bytes, size: int) -> bool:
    """Whether `sealed` is `size` bytes and their checksum."""
    return len(sealed) == size + _CRC_BYTES and _sealed(sealed[:size]) == sealed

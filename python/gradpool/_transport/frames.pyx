# cython: language_level=3, boundscheck=False, wraparound=False
"""The frame codec. It does no I/O.

A frame is a header, a message and a payload. The header is 20 bytes, little-endian:

    "GPOL" | protocol version: u32 | message bytes: u32 | payload bytes: u64

The decoder owns a small fixed buffer, which its caller fills from the stream. Payload bytes that
arrive with a header are taken out of it; the caller reads the rest straight to where they belong.
"""

from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy, memmove

from gradpool.errors import ProtocolError

cdef enum:
    _VERSION = 2
    _HEADER = 20
    _CAPACITY = 16384

cdef const char* _MAGIC = b"GPOL"


cdef inline void _put(unsigned char* to, uint64_t value, int size) noexcept:
    cdef int i
    for i in range(size):
        to[i] = (value >> (8 * i)) & 0xFF


cdef inline uint64_t _get(const unsigned char* source, int size) noexcept:
    cdef uint64_t value = 0
    cdef int i
    for i in range(size):
        value |= <uint64_t>source[i] << (8 * i)
    return value


def encode(bytes message not None, uint64_t payload_bytes):
    cdef Py_ssize_t size = len(message)
    if size > <Py_ssize_t>0xFFFFFFFF:
        raise ValueError("a message is at most 4 GiB")
    cdef bytes frame = PyBytes_FromStringAndSize(NULL, _HEADER + size)
    cdef unsigned char* to = <unsigned char*>PyBytes_AS_STRING(frame)
    memcpy(to, _MAGIC, 4)
    _put(to + 4, _VERSION, 4)
    _put(to + 8, size, 4)
    _put(to + 12, payload_bytes, 8)
    memcpy(to + _HEADER, PyBytes_AS_STRING(message), size)
    return frame


def whole(bytes message not None, payload):
    cdef uint64_t size = 0
    for segment in payload:
        size += len(segment)
    if _HEADER + len(message) + size > _CAPACITY:
        return None
    head = encode(message, size)
    return b"".join([head, *payload]) if size else head


cdef class Decoder:
    cdef public uint64_t message_limit, payload_limit
    cdef readonly uint64_t payload_left
    cdef bytearray _storage
    cdef object _view
    cdef unsigned char* _data
    cdef uint64_t _start, _end
    # A message that is longer than what has come so far: it grows only as its bytes arrive.
    cdef bytearray _partial
    cdef uint64_t _message_bytes, _payload_bytes

    def __cinit__(self, uint64_t message_limit, uint64_t payload_limit):
        self.message_limit = message_limit
        self.payload_limit = payload_limit
        self._storage = bytearray(_CAPACITY)
        self._view = memoryview(self._storage)
        self._data = <unsigned char*><char*>self._storage

    @property
    def idle(self):
        return self._start == self._end and self._partial is None and self.payload_left == 0

    def space(self):
        if self._start:
            memmove(self._data, self._data + self._start, self._end - self._start)
            self._end -= self._start
            self._start = 0
        return self._view[self._end:]

    def filled(self, uint64_t count):
        if count > _CAPACITY - self._end:
            raise ValueError("more bytes than there was space for")
        self._end += count

    def next_message(self):
        if self.payload_left:
            raise ProtocolError(f"a frame carried {self.payload_left} bytes that it should not")
        if self._partial is None and not self._read_header():
            return None
        cdef uint64_t have = 0 if self._partial is None else len(self._partial)
        cdef uint64_t count = min(self._message_bytes - have, self._end - self._start)
        message = PyBytes_FromStringAndSize(<char*>self._data + self._start, count)
        self._start += count
        if count < self._message_bytes:
            if self._partial is None:
                self._partial = bytearray()
            self._partial += message
            if have + count < self._message_bytes:
                return None
            message = bytes(self._partial)
        self._partial = None
        self.payload_left = self._payload_bytes
        return message

    cdef bint _read_header(self) except -1:
        cdef uint64_t have = self._end - self._start
        cdef const unsigned char* header = self._data + self._start
        if memcmp(header, _MAGIC, min(have, <uint64_t>4)):
            found = PyBytes_FromStringAndSize(<const char*>header, min(have, <uint64_t>16))
            raise ProtocolError(f"expected a gradpool frame, but the peer sent {found!r}")
        if have < _HEADER:
            return False
        if _get(header + 4, 4) != _VERSION:
            raise ProtocolError(
                f"the peer speaks protocol version {_get(header + 4, 4)} and this side "
                f"{_VERSION}; install the same gradpool on both"
            )
        self._message_bytes = _get(header + 8, 4)
        self._payload_bytes = _get(header + 12, 8)
        if self._message_bytes > self.message_limit:
            raise ProtocolError(
                f"a message of {self._message_bytes} bytes is past the limit of "
                f"{self.message_limit}"
            )
        if self._payload_bytes > self.payload_limit:
            raise ProtocolError(
                f"a payload of {self._payload_bytes} bytes is past the limit of "
                f"{self.payload_limit}"
            )
        self._start += _HEADER
        return True

    def take_payload(self, target):
        cdef Py_buffer view
        PyObject_GetBuffer(target, &view, PyBUF_WRITABLE)
        cdef uint64_t size = view.len
        cdef uint64_t count = min(size, self._end - self._start)
        if size <= self.payload_left and count:
            memcpy(view.buf, self._data + self._start, count)
        PyBuffer_Release(&view)
        if size > self.payload_left:
            raise ProtocolError("a frame's payload is shorter than its message says")
        self._start += count
        self.payload_left -= size
        return count

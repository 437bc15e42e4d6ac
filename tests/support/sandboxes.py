"""Denies a process some system calls for good, through seccomp, as a container's profile would."""

import ctypes
import errno
import platform
import socket
import struct

_NUMBERS = {
    "x86_64": {"socket": 41, "socketpair": 53, "memfd_create": 319},
    "aarch64": {"socket": 198, "socketpair": 199, "memfd_create": 279},
}
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06  # classic BPF
_CALL_NUMBER, _FIRST_ARGUMENT = 0, 16  # offsets in struct seccomp_data
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER = 22, 38, 2


def deny_unix_sockets(code=errno.EAFNOSUPPORT):
    """The default is the error that systemd's RestrictAddressFamilies= gives."""
    for call in ("socket", "socketpair"):
        _deny(call, code, first_argument=socket.AF_UNIX)


def deny_shared_memory():
    _deny("memfd_create", errno.EPERM)


def _deny(call, code, first_argument=None):
    """Applies to the calling thread, and to those it starts later."""
    tests = [(_CALL_NUMBER, _NUMBERS[platform.machine()][call])]
    if first_argument is not None:
        tests.append((_FIRST_ARGUMENT, first_argument))
    program = []
    for index, (offset, value) in enumerate(tests):
        to_allow = 2 * (len(tests) - index) - 1
        program += [(_LOAD, 0, 0, offset), (_IF_EQUAL, 0, to_allow, value)]
    program += [(_RETURN, 0, 0, _FAIL_WITH | code), (_RETURN, 0, 0, _ALLOW)]
    packed = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(packed))
    prctl, word = ctypes.CDLL(None, use_errno=True).prctl, ctypes.c_ulong
    if prctl(_PR_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0)) or prctl(
        _PR_SET_SECCOMP, word(_FILTER), header
    ):
        raise OSError(ctypes.get_errno(), "seccomp refused the filter")

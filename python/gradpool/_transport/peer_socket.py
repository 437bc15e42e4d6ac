"""What Linux knows about the other end of a connection within this host: whose socket it is."""

import errno
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from .connection import is_shortage

_UCRED = struct.Struct("iII")  # pid, uid, gid

# See sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_REQUEST = struct.Struct("=IHH8xBB2xI36sIq")  # nlmsghdr, then inet_diag_req_v2
_ENDS = struct.Struct("!HH16s16s")  # the start of inet_diag_sockid
_REPLY = struct.Struct("=20x2x2s56xII")  # idiag_dport, idiag_uid and idiag_inode of inet_diag_msg
_ERROR = struct.Struct("=4xH10xi")  # nlmsg_type, and if that is NLMSG_ERROR, the negated errno
_ANY_STATE, _ANY_COOKIE = 0xFFFFFFFF, -1
_LOOPBACK_INDEX = 1  # of the interface, without which a socket that is bound to it is not found


class PeerSocket(NamedTuple):
    uid: int
    inode: int  # 0 if no process holds the socket, and `uid` then means nothing


class _End(NamedTuple):
    ip: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def of(cls, host: str | bytes, port: int, *_: int) -> "_End":
        ip = ipaddress.ip_address(host)
        return cls(getattr(ip, "ipv4_mapped", None) or ip, port)


def is_loopback(sock: socket.socket) -> bool:
    """Whether a TCP socket is connected to a loopback address."""
    return _End.of(*sock.getpeername()).ip.is_loopback


def unix_peer_uid(sock: socket.socket) -> int:
    _, uid, _ = _UCRED.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
    return int(uid)


def tcp_peer(sock: socket.socket) -> PeerSocket | None:
    """The socket at the other end, or None if the kernel has no such one or will not say."""
    far, near = _End.of(*sock.getpeername()), _End.of(*sock.getsockname())
    try:
        return _ask_netlink(far, near)
    except OSError as error:
        if is_shortage(error):
            raise
    # Sandboxes deny netlink, and some kernels lack its TCP module. The files list every socket of
    # the host, which takes milliseconds.
    return _search_proc(far, near)


def _ask_netlink(own: _End, other: _End) -> PeerSocket:
    """The socket whose own address is `own`. Raises OSError if there is none."""
    family = socket.AF_INET if own.ip.version == 4 else socket.AF_INET6
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    ends = _ENDS.pack(own.port, other.port, own.ip.packed, other.ip.packed)
    query = family, socket.IPPROTO_TCP, _ANY_STATE, ends, _LOOPBACK_INDEX, _ANY_COOKIE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_REQUEST.pack(*header, *query))
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)  # the kernel has answered within the send
    kind, code = _ERROR.unpack_from(reply)
    if kind != _SOCK_DIAG_BY_FAMILY:
        raise OSError(-code, os.strerror(-code))
    port, uid, inode = _REPLY.unpack_from(reply)
    if int.from_bytes(port) != other.port:  # it has offered a socket that listens there instead
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    return PeerSocket(uid, inode)


def _search_proc(own: _End, other: _End) -> PeerSocket | None:
    port = f":{own.port:04X} "
    for path in Path("/proc/net").glob("tcp*"):
        for fields in (line.split() for line in path.read_text().splitlines() if port in line):
            if (_parsed(fields[1]), _parsed(fields[2])) == (own, other):
                return PeerSocket(int(fields[7]), int(fields[9]))
    return None


def _parsed(text: str) -> _End:
    """An address in /proc/net/tcp, where each four bytes are printed as a native integer."""
    host, port = text.split(":")
    words = (int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
    return _End.of(b"".join(words), int(port, 16))

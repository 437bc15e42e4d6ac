"""How a connection begins: TLS if wanted, then a token proved both ways without being sent.

    client: Greeting(nonce)    server: Challenge(nonce)
    client: Proof              server: Admitted(proof, where its Unix socket is), or Denied

A proof is an HMAC of both nonces and the prover's role. The client proves first, so a stranger who
connects gets nothing to guess the token against.
"""

import contextlib
import dataclasses
import hmac
import os
import secrets
import select
import socket
import ssl
import warnings
from typing import TypeVar

import msgspec

from .._base import limits
from .._base.wording import printable
from ..errors import AuthenticationError, ProtocolError
from .connection import Broken, Connection
from .deadline import Deadline, Expired

_TLS_RECORD = b"\x16"  # the first byte of a TLS handshake
_HMAC_BLOCK_BYTES = 64  # of SHA-256


@dataclasses.dataclass(frozen=True)
class Credentials:
    """What one side of a connection proves itself with, and expects of the other."""

    token: bytes = dataclasses.field(default=b"", repr=False)  # empty for none
    tls: ssl.SSLContext | None = None
    # Whether the proofs also cover the TLS session's identity. TLS without certificates needs that,
    # or a relay in the middle could pass the proofs on and read the traffic.
    bind_session: bool = False
    # $GRADPOOL_TOKEN as it was set, if trimming changed it. A listener accepts that too, since
    # released clients do not trim it.
    untrimmed: bytes = dataclasses.field(default=b"", repr=False)

    @classmethod
    def of(cls, token: object, tls: object) -> "Credentials":
        """Checks a user's `token` and `tls` arguments. The default token is $GRADPOOL_TOKEN."""
        if not isinstance(token, str | bytes | None):
            raise TypeError(f"token must be a string, not {type(token).__name__}")
        if tls is not None and not isinstance(tls, ssl.SSLContext):
            raise TypeError(f"tls must be an ssl.SSLContext, not {type(tls).__name__}")
        if token is not None:
            return cls(os.fsencode(token), tls)
        variable = os.environb.get(b"GRADPOOL_TOKEN", b"")
        trimmed = trimmed_token(variable) or variable  # blanks alone must not turn the token off
        return cls(trimmed, tls, untrimmed=variable if variable != trimmed else b"")

    def warn_if_unverified(self, stacklevel: int = 2) -> None:
        """Warns of a TLS context that would connect to any certificate at all.

        Whoever connects calls this once, at construction. `stacklevel` counts from that caller.
        """
        tls = self.tls
        if tls and tls.protocol != ssl.PROTOCOL_TLS_SERVER and tls.verify_mode == ssl.CERT_NONE:
            warnings.warn(
                "the tls= context verifies nobody (its verify_mode is ssl.CERT_NONE), so anyone on "
                "the path can read and change the tensors, even with a token; connect with "
                "ssl.create_default_context(cafile=...), or set verify_mode = ssl.CERT_REQUIRED",
                stacklevel=stacklevel + 1,
            )


def trimmed_token(text: bytes) -> bytes:
    """The token in a file's or a variable's text, whichever editor or shell it came through.

    A byte-order mark, the whitespace around it and Windows' line ends are no part of it.
    """
    token = text.decode("utf-8-sig", "surrogateescape").strip().replace("\r\n", "\n")
    return token.encode(errors="surrogateescape")


class LocalOffer(msgspec.Struct, frozen=True):
    """A listener's invitation to reconnect through its Unix socket, and so share memory.

    The socket is abstract, so only its own host and network namespace can reach it. Its handshake
    needs the `ticket`, which only a full handshake over TCP gives, so it is no way around TLS.
    """

    name: bytes
    ticket: bytes

    def credentials(self, outer: Credentials) -> Credentials:
        """For the Unix socket, given those of the TCP connection."""
        untrimmed = outer.untrimmed and self.ticket + outer.untrimmed
        return Credentials(self.ticket + outer.token, untrimmed=untrimmed)


class _HandshakeMessage(msgspec.Struct, tag=True, array_like=True):
    """A subclass's name is its tag on the wire, which released peers rely on."""


class Greeting(_HandshakeMessage):
    service: str  # "server" or "group"
    nonce: bytes


class Challenge(_HandshakeMessage):
    nonce: bytes
    has_token: bool


class Proof(_HandshakeMessage):
    digest: bytes


class Admitted(_HandshakeMessage):
    digest: bytes
    local: LocalOffer | None


class Denied(_HandshakeMessage):
    reason: str
    authentication: bool  # True for an AuthenticationError, False for a ProtocolError


_M = TypeVar("_M", bound=_HandshakeMessage)
_decoder = msgspec.msgpack.Decoder(Greeting | Challenge | Proof | Admitted | Denied)


def introduce(
    connection: Connection, service: str, credentials: Credentials, host: str, deadline: Deadline
) -> LocalOffer | None:
    """Shakes hands as the connecting side, and returns the listener's offer of a Unix socket.

    `host` is the name that TLS verifies.
    """
    peer = connection.peer
    nonce = secrets.token_bytes(32)
    try:
        if credentials.tls is not None:
            connection.start_tls(credentials.tls, host, deadline)
        _send(connection, Greeting(service, nonce), deadline)
        challenge = _expect(connection, Challenge, deadline)
    except Broken as broken:
        cause = broken.__cause__
        refused = isinstance(cause, ssl.SSLError) and cause.errno == ssl.SSL_ERROR_SSL
        if refused and "EOF" not in str(cause):  # a cut link is worth another try
            raise AuthenticationError(f"TLS with {peer} failed: {cause}") from None
        raise
    if challenge.has_token and not credentials.token:
        raise AuthenticationError(f"{peer} needs a token; pass token= or set $GRADPOOL_TOKEN")
    if credentials.token and not challenge.has_token:
        raise AuthenticationError(f"{peer} has no token, so it cannot prove the one given here")
    nonces = nonce + challenge.nonce + _session(connection, credentials)
    _send(connection, Proof(_digest(credentials, b"client", nonces)), deadline)
    admitted = _expect(connection, Admitted, deadline)
    if not hmac.compare_digest(admitted.digest, _digest(credentials, b"server", nonces)):
        raise AuthenticationError(f"{peer} could not prove that it knows the token")
    connection.trust()
    return admitted.local


def admit(
    connection: Connection, service: str, credentials: Credentials, local: LocalOffer | None
) -> None:
    """Shakes hands as the listening side. To refuse a peer, it tells the peer why and raises."""
    deadline = Deadline(limits.HANDSHAKE_SECONDS)
    try:
        if credentials.tls is not None:
            if _first_byte(connection, deadline) != _TLS_RECORD:
                raise AuthenticationError("TLS is required; pass tls=")
            connection.start_tls(credentials.tls, None, deadline)
        greeting = _expect(connection, Greeting, deadline)
        if greeting.service != service:
            raise ProtocolError(f"this is the address of a gradpool {service}")
        nonce = secrets.token_bytes(32)
        _send(connection, Challenge(nonce, bool(credentials.token)), deadline)
        nonces = greeting.nonce + nonce + _session(connection, credentials)
        proof = _expect(connection, Proof, deadline)
        credentials = _proved(credentials, proof, nonces)
        _send(connection, Admitted(_digest(credentials, b"server", nonces), local), deadline)
    except (AuthenticationError, ProtocolError, Broken) as error:
        with contextlib.suppress(Broken, Expired, OSError):
            if not isinstance(error, Broken):
                denial = Denied(str(error), isinstance(error, AuthenticationError))
                _send(connection, denial, deadline)
            _linger(connection, deadline.within(1.0))
        raise
    connection.trust()


def _proved(credentials: Credentials, proof: Proof, nonces: bytes) -> Credentials:
    """The credentials with that spelling of the token which the client has proved."""
    if hmac.compare_digest(proof.digest, _digest(credentials, b"client", nonces)):
        return credentials
    if credentials.untrimmed:
        return _proved(Credentials(credentials.untrimmed), proof, nonces)
    raise AuthenticationError("the token is wrong")


def _session(connection: Connection, credentials: Credentials) -> bytes:
    """The TLS session's identity if the proofs must cover it, and otherwise nothing."""
    if not credentials.bind_session:
        return b""
    sock = connection.socket
    if isinstance(sock, ssl.SSLSocket) and (binding := sock.get_channel_binding("tls-unique")):
        return binding
    raise AuthenticationError("the TLS session has no identity to bind the token to")


def _digest(credentials: Credentials, role: bytes, nonces: bytes) -> bytes:
    """The proof that the side in `role` knows the token."""
    # OpenSSL in FIPS mode refuses a key under 112 bits. HMAC pads a key with zeros to a whole block
    # anyway, so padding it here changes no proof.
    key = credentials.token.ljust(_HMAC_BLOCK_BYTES, b"\0")
    return hmac.digest(key, b"gradpool " + role + nonces, "sha256")


def _send(connection: Connection, message: _HandshakeMessage, deadline: Deadline) -> None:
    connection.send(msgspec.msgpack.encode(message), deadline)


def _expect(connection: Connection, kind: type[_M], deadline: Deadline) -> _M:
    """The next message, which must be of this kind. A `Denied` is raised as its error."""
    try:
        message = _decoder.decode(connection.receive(deadline))
    except (ProtocolError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ProtocolError(
            f"no handshake with {connection.peer}: {printable(str(error))}"
        ) from None
    if isinstance(message, kind):
        return message
    if isinstance(message, Denied):
        refusal = AuthenticationError if message.authentication else ProtocolError
        raise refusal(f"{connection.peer} refused the connection: {printable(message.reason)}")
    raise ProtocolError(f"{connection.peer} sent {type(message).__name__}, not {kind.__name__}")


def _first_byte(connection: Connection, deadline: Deadline) -> bytes:
    """Peeks at the peer's first byte, which stays in the stream."""
    connection.wait(select.POLLIN, deadline)
    try:
        if first := connection.socket.recv(1, socket.MSG_PEEK):
            return first
    except OSError as error:
        raise Broken(str(error)) from error
    raise Broken("the connection was closed")


def _linger(connection: Connection, deadline: Deadline) -> None:
    """Waits for the peer to hang up first.

    Closing a socket that has unread bytes resets it, and the peer could lose the `Denied`.
    """
    socket.socket.shutdown(connection.socket, socket.SHUT_WR)
    for _ in range(4):
        connection.wait(select.POLLIN, deadline)
        if not socket.socket.recv(connection.socket, limits.HANDSHAKE_BYTES):
            return

"""How a connection begins: each side proves the token without sending it.

Where the token encrypts, TLS 1.3 with the listener's throwaway certificate comes first, and then:

    client: Greeting(nonce, proof)    server: Admitted(proof, where its Unix socket is), or Denied

Each proof is an HMAC of the nonce, the prover's role and the certificate's hash. A relay in the
middle must show a certificate of its own, so the proof that it gets is of no use at the server.

Otherwise, in plain text or under the user's own TLS, a second nonce takes the place of that hash:

    client: Greeting(nonce)           server: Challenge(nonce)
    client: Proof                     server: Admitted, or Denied

Each side's own `Credentials` choose between the two, so no message can talk it down to plain text.
The client proves first, so a stranger who connects gets nothing to guess the token against.

A client with a derived token (see tokens.py) greets with its claims. The listener derives that
token from its own, and both proofs are of the derived one.

The client's proof comes with a `Purpose`, which can save a round trip or ask for lanes.
"""

import contextlib
import dataclasses
import hashlib
import hmac
import os
import secrets
import select
import socket
import ssl
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

import msgspec

from .._base import limits
from .._base.wording import printable
from ..errors import AuthenticationError, ProtocolError
from . import peer_socket, throwaway
from .connection import Broken, Connection
from .credentials import Credentials, Principal
from .deadline import Deadline, Expired
from .lanes import Lanes, Tickets
from .tokens import Claims, sign

_TLS_RECORD = b"\x16"  # the first byte of a TLS handshake
_NOT_A_TLS_RECORD = "wrong version number", "record layer failure"  # by the release of OpenSSL
_BOTH_OR_NEITHER = "set tls=False (or GRADPOOL_TLS=0) on both sides or on neither"


class NoTls(Exception):
    """The listener answered TLS in plain text. `ask_why_no_tls` finds out what it said."""


class Unanswered(Exception):
    """The connection broke after the opening message had gone, so it may have taken effect."""


class Purpose(msgspec.Struct, frozen=True, array_like=True):
    """What a client wants once it is admitted."""

    opening: bytes = b""  # its first message, which goes before the listener has proved itself
    wants_lanes: bool = False  # see lanes.py
    joins: bytes | None = None  # the ticket of the stream whose lane this connection is to be


_NO_PURPOSE = Purpose()


class LocalOffer(msgspec.Struct, frozen=True):
    """A listener's invitation to reconnect through its Unix socket, and so share memory.

    The socket is abstract, so only its own host and network namespace can reach it. Its handshake
    needs the `ticket`, which only a full handshake over TCP gives, so it is no way around TLS.
    """

    name: bytes
    ticket: bytes

    def credentials(self, outer: Credentials) -> Credentials:
        """For the Unix socket, given those of the TCP connection."""
        return Credentials(outer.token, False, not outer.own_user_only, self.ticket)


class _HandshakeMessage(msgspec.Struct, tag=True, array_like=True):
    """A subclass's name is its tag on the wire."""


class Greeting(_HandshakeMessage):
    service: str  # "server" or "group"
    nonce: bytes
    has_token: bool
    proof: bytes | None = None  # where the token encrypts
    # The port and inode of the client's socket, if it has dialled loopback and can do without TLS
    # there. An address alone does not show that: either end of a tunnel sees loopback too.
    origin: tuple[int, int] | None = None
    claims: bytes | None = None  # of a derived token
    purpose: Purpose = _NO_PURPOSE  # if there is a `proof`


class Challenge(_HandshakeMessage):
    nonce: bytes


class Proof(_HandshakeMessage):
    digest: bytes
    purpose: Purpose = _NO_PURPOSE


class Admitted(_HandshakeMessage):
    digest: bytes
    local: LocalOffer | None
    direct: bool = False  # the server's socket is connected to `origin` itself, so TLS ends here
    ticket: bytes | None = None  # by which lanes join; with one, all that follows is in ranges


class Denied(_HandshakeMessage):
    reason: str
    authentication: bool  # True for an AuthenticationError, False for a ProtocolError


_M = TypeVar("_M", bound=_HandshakeMessage)
_decoder = msgspec.msgpack.Decoder(Greeting | Challenge | Proof | Admitted | Denied)


# The connecting side


def introduce(
    connection: Connection,
    service: str,
    credentials: Credentials,
    host: str,
    deadline: Deadline,
    purpose: Purpose = _NO_PURPOSE,
) -> Admitted:
    """Shakes hands as the connecting side. `host` is the name that a user's TLS verifies."""
    greeting = Greeting(service, secrets.token_bytes(32), bool(credentials.token))
    if (claims := credentials.claims) is not None:
        greeting.claims = claims.encode()
    with _failures_explained(connection):
        if credentials.token_encrypts:
            certificate = connection.start_tls(throwaway.client_context(), host, deadline)
            binding = _certificate_binding(certificate)
            greeting.proof = _digest(credentials, "client", greeting, binding)
            if credentials.tls is None and peer_socket.is_loopback(sock := connection.socket):
                greeting.origin = sock.getsockname()[1], os.fstat(sock.fileno()).st_ino
            greeting.purpose = purpose
            proof: Greeting | Proof = greeting
        else:
            if credentials.context is not None:
                connection.start_tls(credentials.context, host, deadline)
            _send(connection, greeting, deadline)
            binding = b"challenge " + _expect(connection, Challenge, deadline).nonce
            if credentials.own_user_only:
                _check_listeners_user(connection)
            proof = Proof(_digest(credentials, "client", greeting, binding), purpose)
    try:
        with _failures_explained(connection):
            _send(connection, proof, deadline)
            # What follows is not for this connection's decoder if it comes in ranges.
            exactly = purpose.wants_lanes or purpose.joins is not None
            admitted = _expect(connection, Admitted, deadline, exactly)
    except (Broken, Expired) as error:
        if purpose.opening:
            raise Unanswered(str(error) or "no answer") from error
        raise
    if not hmac.compare_digest(admitted.digest, _digest(credentials, "server", greeting, binding)):
        raise AuthenticationError(f"{connection.peer} could not prove that it knows the token")
    if admitted.direct and greeting.origin is not None:
        connection.stop_tls()
    connection.trust()
    return admitted


def ask_why_no_tls(
    connection: Connection, service: str, credentials: Credentials, deadline: Deadline
) -> NoReturn:
    """After `NoTls`, raises the listener's reason. It greets in plain text, and proves nothing."""
    _send(connection, Greeting(service, b"", bool(credentials.token)), deadline)
    _expect(connection, Challenge, deadline)
    remedy = "leave out tls=, or give it a certificate" if credentials.context else _BOTH_OR_NEITHER
    raise AuthenticationError(f"{connection.peer} does not use TLS, and this side does; {remedy}")


@contextlib.contextmanager
def _failures_explained(connection: Connection) -> Iterator[None]:
    """Tells a refusal by TLS from a cut link, which is `Broken` and worth another try."""
    try:
        yield
    except Broken as broken:
        cause = broken.__cause__
        if not isinstance(cause, ssl.SSLError) or cause.errno != ssl.SSL_ERROR_SSL:
            raise
        if "EOF" in str(cause):
            raise
        if any(words in str(cause) for words in _NOT_A_TLS_RECORD):
            raise NoTls from None
        raise AuthenticationError(f"TLS with {connection.peer} failed: {cause}") from None
    except OSError as error:
        raise Broken(str(error)) from error


def _check_listeners_user(connection: Connection) -> None:
    """Refuses a listener on loopback that another user runs.

    Root may: a container's published port is root's, and nothing can be kept from root anyway. So
    may a port with no socket behind it, which only root can have forwarded.
    """
    sock = connection.socket
    if sys.platform != "linux" or connection.is_local or not peer_socket.is_loopback(sock):
        return  # on a Unix socket, the ticket shows that the listener is the one checked before
    if (peer := peer_socket.tcp_peer(sock)) is None:
        return
    if not peer.inode:
        raise Broken("the connection was closed")
    if peer.uid not in (os.geteuid(), 0):
        raise AuthenticationError(
            f"{connection.peer} belongs to another user (uid {peer.uid}); set the same "
            "$GRADPOOL_TOKEN on both sides, or pass insecure=True on this side too"
        )


# The listening side


def admit(
    connection: Connection,
    service: str,
    credentials: Credentials,
    local: LocalOffer | None,
    identity: throwaway.Throwaway | None = None,
    check_claims: Callable[[Claims], None] | None = None,
    tickets: Tickets | None = None,
) -> Principal | None:
    """Shakes hands as the listening side, and returns who the client has proved to be.

    It returns None for a lane, whose socket has gone to its stream. Only `tickets` allows those.

    To refuse a client, it says why and raises. `identity` is needed where the token encrypts.
    `check_claims` may refuse a derived token that has been proved. Without it, all are refused.
    """
    deadline = Deadline(limits.HANDSHAKE_SECONDS)
    try:
        context, certificate = identity.context if identity else credentials.context, b""
        if encrypted := _first_byte(connection, deadline) == _TLS_RECORD:
            if context is None:
                raise AuthenticationError("the client uses TLS, and this listener does not")
            certificate = connection.start_tls(context, None, deadline)
        greeting = _expect(connection, Greeting, deadline)
        if greeting.service != service:
            raise ProtocolError(f"this is the address of a gradpool {service}")
        _check_agreement(credentials, greeting, encrypted)
        uid = _check_clients_user(connection) if credentials.own_user_only else None
        if (claims := _claims_to_prove(greeting, credentials)) is not None:
            credentials = dataclasses.replace(credentials, token=claims.token(credentials.token))
        if credentials.token_encrypts:
            assert identity is not None and greeting.proof is not None
            binding, proof = _certificate_binding(identity.certificate), greeting.proof
            purpose = greeting.purpose
        else:
            _send(connection, challenge := Challenge(secrets.token_bytes(32)), deadline)
            binding = b"challenge " + challenge.nonce
            answer = _expect(connection, Proof, deadline)
            proof, purpose = answer.digest, answer.purpose
        if not hmac.compare_digest(proof, _digest(credentials, "client", greeting, binding)):
            relayed = ", or a relay decrypts the connection" if identity else ""
            raise AuthenticationError(f"the token is wrong{relayed}")
        if claims is not None:
            if check_claims is None:
                raise AuthenticationError(f"a {service} does not admit {claims.holder}'s token")
            check_claims(claims)
            local = None  # the server believes what a client says about memory that they share
        principal = Principal(bool(credentials.token), uid, certificate, claims)
        joined, ticket = None, None
        if purpose.joins is not None:
            joined = (tickets or Tickets()).redeem(purpose.joins, principal)
        elif purpose.wants_lanes and tickets is not None:
            ticket = secrets.token_bytes(32)
        if purpose.opening:
            connection.put_back(purpose.opening)
        direct = (
            identity is not None and credentials.tls is None and _is_direct(connection, greeting)
        )
        digest = _digest(credentials, "server", greeting, binding)
        _send(connection, Admitted(digest, local, direct, ticket), deadline)
        if direct:
            connection.stop_tls()
        connection.trust()
        if tickets is not None and ticket is not None:
            connection.lanes = Lanes(connection.socket)
            tickets.register(ticket, connection.lanes, principal)
    except OSError as error:
        raise Broken(str(error)) from error
    except (AuthenticationError, ProtocolError, Broken) as error:
        with contextlib.suppress(Broken, Expired, OSError):
            if not isinstance(error, Broken):
                denial = Denied(str(error), isinstance(error, AuthenticationError))
                _send(connection, denial, deadline)
            _linger(connection, deadline.within(1.0))
        raise
    if joined is None:
        return principal
    joined.add(connection.socket)
    return None


def _claims_to_prove(greeting: Greeting, credentials: Credentials) -> Claims | None:
    """None if the client is to prove the listener's own token.

    That may be a derived one: the ranks of one worker share theirs, and are equals to each other.
    """
    claims = None if greeting.claims is None else Claims.decode(greeting.claims)
    if claims == credentials.claims:
        return None
    if credentials.claims is not None:
        raise AuthenticationError(
            "the listener's token is a worker's or an observer's, so it cannot serve any other; "
            "start it with the root token"
        )
    if not credentials.token:
        raise AuthenticationError("the listener has no token to derive the client's from")
    return claims


def _check_agreement(credentials: Credentials, greeting: Greeting, encrypted: bool) -> None:
    """Refuses a client whose token or TLS is of another kind than the listener's."""
    if credentials.context and (not encrypted or greeting.proof is not None):
        raise AuthenticationError("TLS is required, with the listener's certificate; pass tls=")
    if credentials.token and not greeting.has_token:
        raise AuthenticationError("the listener needs a token; pass token= or set $GRADPOOL_TOKEN")
    if greeting.has_token and not credentials.token:
        raise AuthenticationError("the listener has no token, so it cannot prove the client's")
    if credentials.token_encrypts and not encrypted:
        raise AuthenticationError(f"the listener encrypts, the client does not; {_BOTH_OR_NEITHER}")
    if credentials.token_encrypts and greeting.proof is None:
        raise AuthenticationError("the listener has no certificate to verify; leave out tls=")


def _check_clients_user(connection: Connection) -> int | None:
    """Refuses a client that another user runs. Returns its uid, which only Linux tells."""
    if sys.platform != "linux":
        return None
    if connection.is_local:
        uid = peer_socket.unix_peer_uid(connection.socket)
    else:
        peer = peer_socket.tcp_peer(connection.socket)
        uid = peer.uid if peer and peer.inode else -1
        if uid < 0 and connection.readable():  # it has hung up, as on finding its server elsewhere
            raise Broken("the connection was closed")
    if uid != os.geteuid():
        whose = f"uid {uid}" if uid >= 0 else "unknown to the kernel"
        raise AuthenticationError(
            f"without a token the listener admits only its own user, and the client's is {whose}; "
            "set the same $GRADPOOL_TOKEN on both sides, or listen with insecure=True"
        )
    return uid


def _is_direct(connection: Connection, greeting: Greeting) -> bool:
    """Whether the client's own socket is at the other end, on loopback, with no relay between."""
    sock = connection.socket
    if greeting.origin is None or sys.platform != "linux" or not peer_socket.is_loopback(sock):
        return False
    peer = peer_socket.tcp_peer(sock)
    return peer is not None and (sock.getpeername()[1], peer.inode) == greeting.origin


# Both sides


def _certificate_binding(certificate: bytes) -> bytes:
    return b"certificate " + hashlib.sha256(certificate).digest()


def _digest(credentials: Credentials, role: str, greeting: Greeting, binding: bytes) -> bytes:
    """The proof that the side in `role` knows the token. `binding` ties it to one listener."""
    covered = msgspec.msgpack.encode(["gradpool", role, greeting.service, greeting.nonce, binding])
    return sign(credentials.ticket + credentials.token, covered)


def _send(connection: Connection, message: _HandshakeMessage, deadline: Deadline) -> None:
    connection.send(msgspec.msgpack.encode(message), deadline)


def _expect(
    connection: Connection, kind: type[_M], deadline: Deadline, exactly: bool = False
) -> _M:
    """The next message, which must be of this kind. A `Denied` is raised as its error."""
    receive = connection.receive_exactly if exactly else connection.receive
    try:
        message = _decoder.decode(receive(deadline))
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
    if first := connection.socket.recv(1, socket.MSG_PEEK):
        return first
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

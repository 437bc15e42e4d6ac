import contextlib
import os
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from gradpool import AuthenticationError, ProtocolError
from gradpool._transport import (
    Address,
    Connection,
    Credentials,
    Deadline,
    Listener,
    Principal,
    dial,
)
from gradpool._transport.handshake import Admitted, Challenge, Denied, admit, introduce

SECRET = Credentials(b"secret", tls=False)


@contextlib.contextmanager
def answered_by(server):
    """A connection whose other end is run by `server`."""
    near, far = socket.socketpair()
    with ThreadPoolExecutor(1) as threads, far, near:
        threads.submit(server, Connection(far, "the client"))
        yield Connection(near, "the server")


def greet(connection, service="server"):
    return introduce(connection, service, SECRET, "", Deadline(30))


def test_limits_are_lifted_only_after_the_handshake():
    def server(connection):
        admit(connection, "server", SECRET, None)
        connection.send(connection.receive(None), None)

    with answered_by(server) as connection:
        greet(connection)
        connection.send(bytes(100_000), None)
        assert connection.receive(Deadline(30)) == bytes(100_000)


def test_a_server_cannot_prove_the_token_by_echoing_the_clients_proof():
    def impostor(connection):
        connection.receive(None)
        connection.send(msgspec.msgpack.encode(Challenge(bytes(32))), None)
        _, digest, _ = msgspec.msgpack.decode(connection.receive(None))
        connection.send(msgspec.msgpack.encode(Admitted(digest, None)), None)

    with answered_by(impostor) as connection, pytest.raises(AuthenticationError, match="prove"):
        greet(connection)


def test_the_wrong_kind_of_service_is_named():
    with (
        answered_by(lambda connection: admit(connection, "group", SECRET, None)) as connection,
        pytest.raises(ProtocolError, match="address of a gradpool group"),
    ):
        greet(connection)


def test_a_peers_reason_stays_text():
    denial = msgspec.msgpack.encode(Denied("\x1b[2J\n", True))
    with (
        answered_by(lambda connection: connection.send(denial, None)) as connection,
        pytest.raises(AuthenticationError) as caught,
    ):
        greet(connection)
    assert str(caught.value).isprintable()


def test_the_unix_socket_is_no_way_around_the_handshake_on_tcp():
    listener = Listener(Address("127.0.0.1", 0), "server", SECRET, Connection.close)
    listener.start()
    with contextlib.closing(listener), socket.socket(socket.AF_UNIX) as direct:
        proper = dial(listener.address, "server", SECRET, "shm", Deadline(30))
        with contextlib.closing(proper):
            direct.connect(proper.socket.getpeername())
        with pytest.raises(AuthenticationError, match="token is wrong"):
            greet(Connection(direct, "the server"))


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize(
    ("credentials", "principal"),
    [
        (Credentials(b"secret"), Principal(knows_token=True)),
        (Credentials(), Principal(uid=os.geteuid())),
        (Credentials(insecure=True), Principal()),
    ],
)
def test_a_handler_learns_what_its_client_has_proved(credentials, principal, transport):
    admitted = queue.SimpleQueue()
    listener = Listener(Address("127.0.0.1", 0), "server", credentials, admitted.put)
    listener.start()
    with contextlib.closing(listener):
        dial(listener.address, "server", credentials, transport, Deadline(30)).close()
        for _ in range(2 if transport == "shm" else 1):  # shared memory is reached through TCP
            with contextlib.closing(admitted.get(timeout=30)) as connection:
                assert connection.principal == principal

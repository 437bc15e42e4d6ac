"""Without a token, each side accepts only its own user. Other users are processes that setuid."""

import contextlib
import errno
import os
import socket

import pytest
import trustme

import gradpool as gp
from gradpool._transport import Address, Connection, Credentials, Deadline, peer_socket
from gradpool._transport.handshake import LocalOffer, admit, introduce
from support import sandboxes
from support.ranks import CONTEXT, PATIENCE, Ranks, run_ranks, thread_outcomes
from support.tls import contexts

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")

ROOT, FIRST, SECOND = 0, 65001, 65002


def deny_netlink():
    sandboxes._deny("socket", errno.EAFNOSUPPORT, first_argument=socket.AF_NETLINK)


def become(uid):
    """First loads what gradpool imports late, since that user may be unable to read it."""
    with gp.serve(gp.ParameterServer(), token="t") as own:
        gp.ParameterServerClient(own.address, token="t").close()
    os.setuid(uid)


def refusal(users, host="127.0.0.1", serve=None, connect=None, prepare=None):
    """Why a client is not connected to a server, or "" if it is."""

    def work(rank, addresses, done):
        options = (serve, connect)[rank] or {}
        options = options() if callable(options) else options
        become(users[rank])
        if prepare is not None:
            prepare()
        if rank == 0:
            with gp.serve(gp.ParameterServer(), f"{host}:0", **options) as endpoint:
                addresses.put(endpoint.address)
                return done.wait(PATIENCE)
        try:
            with gp.ParameterServerClient(addresses.get(), **options) as client:
                assert client.transport == "shm"  # so the Unix socket has admitted it too
            return ""
        except gp.AuthenticationError as error:
            return str(error)
        finally:
            done.set()

    return run_ranks(2, work, CONTEXT.SimpleQueue(), CONTEXT.Event())[1]


@pytest.mark.parametrize("prepare", [None, deny_netlink], ids=["netlink", "proc"])
@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_a_server_admits_only_its_own_user(host, prepare):
    assert refusal((FIRST, FIRST), host, prepare=prepare) == ""
    for users in (FIRST, SECOND), (ROOT, SECOND), (FIRST, ROOT):
        reason = refusal(users, host, prepare=prepare)
        assert f"only its own user, and the client's is uid {users[1]}" in reason


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_a_client_refuses_another_users_server_unless_that_is_root(host):
    assert f"another user (uid {FIRST})" in refusal((FIRST, SECOND), host, {"insecure": True})
    assert refusal((ROOT, SECOND), host, {"insecure": True}) == ""


def test_a_token_admits_another_user():
    assert refusal((FIRST, SECOND), serve={"token": "t"}, connect={"token": "t"}) == ""


@pytest.mark.parametrize("mutual", [False, True])
def test_only_a_certificate_of_the_clients_own_admits_another_user(mutual):
    authority = trustme.CA()
    pems = authority.cert_pem.bytes(), authority.private_key_pem.bytes()

    def side(index):
        return lambda: {"tls": contexts(trustme.CA.from_pem(*pems), mutual=mutual)[index]}

    reason = refusal((FIRST, SECOND), serve=side(0), connect=side(1))
    assert reason == "" if mutual else "only its own user" in reason


@pytest.mark.parametrize(
    ("insecure", "reason"), [([], "only its own user"), ([0], "another user"), ([0, 1], None)]
)
def test_ranks_of_two_users_form_a_group_only_if_both_are_insecure(insecure, reason):
    def work(rank):
        become((FIRST, SECOND)[rank])
        with gp.Group(insecure=rank in insecure) as group:
            group.barrier()

    with Ranks(2, work) as ranks:
        error = ranks.outcome(1)
    if reason is None:
        assert error is None
    else:
        assert isinstance(error, gp.AuthenticationError) and reason in str(error)


def test_the_unix_socket_refuses_another_user_who_has_its_ticket(monkeypatch):
    """As one would who came through a port that the server's user forwards."""
    credentials = LocalOffer(b"", b"ticket").credentials(Credentials())
    near, far = socket.socketpair()  # root's
    monkeypatch.setattr(os, "geteuid", lambda: FIRST)

    def work(side, _):
        with contextlib.closing(Connection((near, far)[side], "the peer")) as connection:
            if side == 0:
                return admit(connection, "server", credentials, None)
            return introduce(connection, "server", credentials, "", Deadline(30))

    assert all("only its own user" in str(error) for error in thread_outcomes(2, work))


@pytest.fixture(params=["netlink", "proc"])
def source(request, monkeypatch):
    """Leaves only one way to ask the kernel."""

    def denied(*ends):
        raise OSError(errno.EPERM, "denied")

    if request.param == "proc":
        monkeypatch.setattr(peer_socket, "_ask_netlink", denied)
    else:
        monkeypatch.setattr(peer_socket, "_search_proc", lambda *ends: None)


@pytest.mark.parametrize(
    ("listening", "dialled"),
    [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")],
)
def test_the_kernel_names_the_socket_at_the_other_end_while_it_is_open(source, listening, dialled):
    family, target = Address(listening, 0).resolve()[0]
    with socket.create_server(target, family=family) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        near = socket.create_connection((dialled, listener.getsockname()[1]))
        with near, listener.accept()[0] as far:
            for own, other in (near, far), (far, near):
                assert peer_socket.is_loopback(own)
                assert peer_socket.tcp_peer(own) == (ROOT, os.fstat(other.fileno()).st_ino)
            near.close()  # what is left of it has uid 0, whoever made it
            assert peer_socket.tcp_peer(far).inode == 0

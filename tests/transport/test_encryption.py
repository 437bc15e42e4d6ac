"""A token encrypts: across hosts, through tunnels, and against a relay in the middle."""

import contextlib
import hashlib
import re
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest
import trustme

import gradpool as gp
from gradpool._collective import Communicator, communicator_of, keyed_group
from gradpool._transport import (
    Address,
    Broken,
    Connection,
    Credentials,
    Deadline,
    Listener,
    dial,
    frames,
    throwaway,
)
from gradpool._transport.handshake import Admitted, Challenge, Denied, Greeting, Proof
from support import namespaces
from support.proxy import DOWN, UP, Proxy
from support.ranks import run_ranks, run_threads, thread_outcomes
from support.store import Store
from support.tls import contexts

TOKEN = "secret"
WORD = b"IN CLEAR"
SECRET = np.frombuffer(WORD * 8, np.float32)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def served(stack, address="127.0.0.1:0", token=TOKEN, **options):
    server = gp.ParameterServer()
    server.initialize({"w": SECRET})
    return stack.enter_context(gp.serve(server, address, token=token, **options)).address


def pulls(address, token=TOKEN, **options):
    with gp.ParameterServerClient(address, 0, token=token, transport="tcp", **options) as client:
        return client.pull_parameters()["w"].tobytes() == SECRET.tobytes()


def tls_version(connection):
    return connection.socket.version() if isinstance(connection.socket, ssl.SSLSocket) else None


def tcp_links(communicator):
    """The TLS version of each TCP connection, by the rank that it leads to."""
    peers = communicator._network._peers.items()
    return {r: set(map(tls_version, p.connections)) for r, p in peers if p.streams}


# What is encrypted


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1"])
@pytest.mark.parametrize(
    ("listener_tls", "client_tls", "version"),
    [(None, None, None), (True, None, "TLSv1.3"), (None, True, "TLSv1.3")],
)
def test_a_direct_link_on_loopback_is_plain_unless_a_side_insists(
    stack, host, listener_tls, client_tls, version
):
    def echo(connection):
        with contextlib.closing(connection):
            connection.send(connection.receive(None), None)

    listener = Listener(Address(host, 0), "server", Credentials(b"t", listener_tls), echo)
    stack.callback(listener.close)
    listener.start()
    connection = dial(
        listener.address, "server", Credentials(b"t", client_tls), "tcp", Deadline(30)
    )
    stack.callback(connection.close)
    connection.send(WORD, None)
    assert connection.receive(Deadline(30)) == WORD and tls_version(connection) == version


@pytest.mark.parametrize("turned_off", [None, "argument", "variable"])
def test_a_tunnel_whose_ends_both_see_loopback_carries_only_ciphertext(
    stack, turned_off, monkeypatch
):
    monkeypatch.setenv("GRADPOOL_TLS", "0" if turned_off == "variable" else "1")
    tls = False if turned_off == "argument" else None
    tunnel = stack.enter_context(Proxy(served(stack, tls=tls), record=True))
    assert pulls(tunnel.address, tls=tls)
    assert (WORD in tunnel.recorded[DOWN]) == (b"GPOL" in tunnel.recorded[UP]) == bool(turned_off)
    with pytest.raises(gp.AuthenticationError, match="token is wrong"):
        pulls(tunnel.address, "wrong", tls=tls)


@pytest.fixture(scope="module")
def hosts():
    with namespaces.cluster(2) as hosts:
        yield hosts


@pytest.mark.parametrize("on_loopback", ["client", "server"])
def test_a_forwarded_port_is_encrypted_whichever_end_sees_loopback(hosts, on_loopback):
    def work(rank):
        near, far = ("127.0.0.1", hosts[0].ip)[:: 1 if on_loopback == "client" else -1]
        with contextlib.ExitStack() as stack:
            forward = stack.enter_context(Proxy(served(stack, f"{far}:0"), record=True, host=near))
            return pulls(forward.address), WORD in forward.recorded[DOWN]

    assert run_ranks(1, work, hosts=hosts) == [(True, False)]


@pytest.mark.parametrize(("variable", "version"), [("", "TLSv1.3"), ("0", None)])
def test_every_link_of_a_group_between_hosts_is_encrypted(hosts, variable, version):
    def work(rank):
        with gp.Group(host=str(rank)) as group:
            group.all_reduce(array := np.full(3_000_000, float(rank)))
            return tcp_links(communicator_of(group)), set(array)

    variables = {"GRADPOOL_TOKEN": TOKEN, "GRADPOOL_TLS": variable}
    results = run_ranks(3, work, env=variables, hosts=[hosts[0], hosts[1], hosts[0]])
    for rank, (links, values) in enumerate(results):
        assert links == {other: {version} for other in {0, 1, 2} - {rank}} and values == {1}


@pytest.mark.parametrize(
    ("token", "tls", "version"),
    [(TOKEN, None, "TLSv1.3"), (TOKEN, False, None), ("", "context", "TLSv1.3"), ("", None, None)],
)
def test_elastic_ranks_encrypt_if_the_link_to_their_server_does(hosts, token, tls, version):
    def work(rank):
        given = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if tls == "context" else tls
        with keyed_group(
            rank,
            3,
            Address(hosts[0].ip, 5000),
            key=b"from the server",
            credentials=Credentials.of(token, given),
            transport="tcp",
            timeout=60,
            connect_timeout=60,
            lost_after=60,
            scope=Deadline(),
        ) as group:
            group.barrier()
            return set().union(*tcp_links(communicator_of(group)).values())

    assert run_ranks(3, work, hosts=[hosts[0], hosts[1], hosts[1]]) == [{version}] * 3


def test_the_variables_token_keeps_out_one_who_can_only_read_the_store(monkeypatch):
    monkeypatch.setenv("GRADPOOL_TOKEN", TOKEN)
    store = Store()

    def work(rank, _):
        with contextlib.closing(Communicator.from_store(store, rank, 2, 60)) as communicator:
            return communicator.settings.credentials.token

    first, second = thread_outcomes(2, work)
    assert first == second and TOKEN.encode() in first
    assert not any(TOKEN.encode() in value for value in store.values())


@pytest.mark.parametrize("hierarchical", [False, True])
def test_collectives_of_every_size_pass_through_tls(hierarchical):
    def work(group):
        for length in 1, 4096, 4097, 1_000_003:
            arrays = [np.arange(length, dtype="f") * (group.rank + 1), np.ones(7)]
            group.all_reduce(arrays, "sum", hierarchical=hierarchical)
            assert (arrays[0] == np.arange(length) * 6).all() and (arrays[1] == 3).all()
            assert [len(each) for each in group.all_gather(arrays[0])] == [length] * 3
        return set().union(*tcp_links(communicator_of(group)).values())

    assert run_threads(3, work, hosts="aab", token=TOKEN, tls=True) == [{"TLSv1.3"}] * 3


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_cut_anywhere_in_the_handshake_is_retried(stack, direction):
    proxy = stack.enter_context(Proxy(served(stack), record=True))
    assert pulls(proxy.address)
    for at in range(0, len(proxy.recorded[direction]), 37):
        proxy.cut(direction, at)
        assert pulls(proxy.address)
        proxy.disarm()


# Sides that disagree


@pytest.mark.parametrize(
    ("server", "client", "reason"),
    [
        ({}, {"tls": False}, "on both sides or on neither"),
        ({"tls": False}, {}, "on both sides or on neither"),
        ({"token": ""}, {}, "has no token"),
        ({}, {"token": ""}, "needs a token"),
        ({"tls": 0}, {}, "pass tls="),
        ({}, {"tls": 1}, "certificate verify failed"),
        ({"tls": False}, {"tls": 1}, "leave out tls="),
    ],
)
def test_a_mismatch_is_refused_with_its_cause(stack, server, client, reason):
    pair = contexts(trustme.CA())  # a number stands for one of these
    server, client = (
        {name: pair[value] if type(value) is int else value for name, value in each.items()}
        for each in (server, client)
    )
    with pytest.raises(gp.AuthenticationError, match=reason):
        pulls(served(stack, **server), **client)


def test_bad_settings_are_refused(stack, monkeypatch):
    with pytest.raises(ValueError, match="tls=True needs a token"):
        served(stack, token="", tls=True)
    with pytest.raises(TypeError, match="SSLContext or a bool"):
        served(stack, tls=0)
    monkeypatch.setenv("GRADPOOL_TLS", "off")
    with pytest.raises(ValueError, match="GRADPOOL_TLS must be 0 or 1"):
        served(stack)


@pytest.mark.parametrize("token", ["", TOKEN])
def test_a_listener_of_another_version_is_named_though_it_knows_no_tls(token):
    def old(connection):
        frame = frames.encode(msgspec.msgpack.encode(Denied("what?", False)), 0)
        connection.socket.sendall(b"GPOL\1\0\0\0" + frame[8:])
        with contextlib.suppress(gp.ProtocolError):
            connection.receive(None)

    with relay(old) as address, pytest.raises(gp.ProtocolError, match="protocol version 1 and"):
        pulls(address, token)


# A relay in the middle, which does not know the token


@contextlib.contextmanager
def relay(handle):
    """An address at which `handle` is given each connection, until its own peer hangs up."""

    def accept():
        while True:
            try:
                connection = Connection(listener.accept()[0], "the client")
            except OSError:
                return
            with contextlib.closing(connection), contextlib.suppress(Broken):
                handle(connection)
                connection.socket.setblocking(True)
                with contextlib.suppress(OSError):
                    while connection.socket.recv(4096):
                        pass

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        accepting = thread.submit(accept)
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
        accepting.result()


def onward(stack, address, *, tls):
    """A connection to the real server, and its certificate."""
    connection = Connection(socket.create_connection(Address.parse(address)), "the server")
    stack.callback(connection.close)
    context = throwaway.client_context()
    return connection, tls and connection.start_tls(context, "server", Deadline(30))


def send(connection, message):
    connection.send(msgspec.msgpack.encode(message), Deadline(30))


def receive(connection):
    kinds = Greeting | Challenge | Proof | Admitted | Denied
    return msgspec.msgpack.decode(connection.receive(Deadline(30)), type=kinds)


@pytest.mark.parametrize(
    ("tls", "reason"), [(True, "a relay decrypts"), (False, "the listener encrypts")]
)
def test_a_relay_that_decrypts_is_refused_however_it_passes_the_proof_on(stack, tls, reason):
    target = served(stack)

    def pass_on(client):
        client.start_tls(throwaway.generate().context, None, Deadline(30))
        server, _ = onward(stack, target, tls=tls)
        send(server, receive(client))
        send(client, receive(server))

    with relay(pass_on) as address, pytest.raises(gp.AuthenticationError, match=reason):
        pulls(address)


def test_a_relay_cannot_answer_in_the_servers_place(stack):
    def impostor(client):
        client.start_tls(throwaway.generate().context, None, Deadline(30))
        send(client, Admitted(receive(client).proof, None, direct=True))

    with relay(impostor) as address, pytest.raises(gp.AuthenticationError, match="could not prove"):
        pulls(address)


def test_a_client_that_is_answered_in_plain_text_proves_nothing():
    heard = []

    def talk_down(client):
        send(client, Challenge(bytes(32)))
        with contextlib.suppress(gp.ProtocolError):  # at the first attempt, which is TLS
            while True:
                heard.append(receive(client))

    with relay(talk_down) as address, pytest.raises(gp.AuthenticationError, match="not use TLS"):
        pulls(address)
    assert heard == [Greeting("server", b"", True)]


def test_the_proof_of_a_client_without_tls_opens_no_server_that_encrypts(stack):
    target = served(stack)

    def upgrade(client):
        server, certificate = onward(stack, target, tls=True)
        greeting = receive(client)
        send(client, Challenge(hashlib.sha256(certificate).digest()))
        greeting.proof = receive(client).digest
        send(server, greeting)
        send(client, receive(server))

    with relay(upgrade) as address, pytest.raises(gp.AuthenticationError, match="token is wrong"):
        pulls(address, tls=False)


def test_an_older_tls_is_refused(stack):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    sock = stack.enter_context(socket.create_connection(Address.parse(served(stack)), 30))
    with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
        context.wrap_socket(sock)


def test_the_manuals_own_certificate_passes_strict_checks(tmp_path, monkeypatch, capsys):
    def strict(*args, create=ssl.create_default_context, **options):
        context = create(*args, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT  # the default from Python 3.13 on
        return context

    page = (Path(__file__).parents[2] / "docs" / "machines.md").read_text()
    section = page.partition("# Your own certificates")[2]
    command, program = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ssl, "create_default_context", strict)
    subprocess.run(command, shell=True, check=True, capture_output=True, timeout=60)
    exec(program, {})
    assert capsys.readouterr().out == "0\n"

"""Tokens, TLS and limits."""

import asyncio
import contextlib
import logging
import socket
import ssl
import warnings

import numpy as np
import pytest
import trustme

import gradpool as gp
from gradpool._base import limits
from gradpool._protocol import messages as protocol
from gradpool._tensors.layout import Spec
from gradpool._transport import Address, Broken, Credentials, Deadline, dial, frames
from support.proxy import DOWN, UP, Proxy
from support.servers import eventually, f32
from support.tls import contexts
from support.warned import warns

TOKEN = "correct horse battery staple"
MODEL = {"a_recognisable_name": f32(1, 2)}


def serve(rig, **options):
    server = rig.start(MODEL, optimizer=gp.optim.SGD(1.0))
    return rig.enter_context(gp.serve(server, **options)).address


def trains(rig, address, **options):
    client = rig.client_at(address, 0, **options)
    assert client.transport == rig.transport
    before = client.pull_parameters()["a_recognisable_name"]
    return (client.push_pull(MODEL)["a_recognisable_name"] == before - [1, 2]).all()


def stranger(rig, address):
    return rig.enter_context(socket.create_connection(Address.parse(address), timeout=30))


def read_to_the_end(sock):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while more := sock.recv(4096):
            data += more
    return data


@pytest.mark.parametrize(
    ("needed", "given"), [(TOKEN, None), (TOKEN, "wrong"), (TOKEN, TOKEN + " "), (None, TOKEN)]
)
def test_both_sides_must_have_the_same_token(wired, needed, given):
    address = serve(wired, token=needed)
    with pytest.raises(gp.AuthenticationError):
        wired.client_at(address, 0, token=given, connect_timeout=100)
    assert wired.server.stats().workers == []
    assert trains(wired, address, token=needed)


def test_the_token_defaults_to_the_environment(wired, monkeypatch):
    monkeypatch.setenv("GRADPOOL_TOKEN", TOKEN)
    address = serve(wired)
    assert trains(wired, address)
    monkeypatch.delenv("GRADPOOL_TOKEN")
    with pytest.raises(gp.AuthenticationError, match="GRADPOOL_TOKEN"):
        wired.client_at(address)


def test_the_token_is_never_sent_logged_or_shown(wired, caplog):
    caplog.set_level(logging.DEBUG, "gradpool")
    proxy = wired.enter_context(Proxy(serve(wired, token=TOKEN, tls=False), record=True))
    assert trains(wired, proxy.address, token=TOKEN, tls=False)
    with pytest.raises(gp.AuthenticationError) as caught:
        wired.client_at(proxy.address, token=TOKEN + "!", tls=False)
    eventually(lambda: "refused" in caplog.text)
    assert b"a_recognisable_name" in proxy.recorded[DOWN]
    assert TOKEN.encode() not in proxy.recorded[UP] + proxy.recorded[DOWN]
    assert TOKEN not in caplog.text + str(caught.value) + repr(Credentials.of(TOKEN, None))


@pytest.mark.parametrize("wired", ["tcp"], indirect=True)
def test_a_recorded_session_cannot_be_replayed(wired):
    address = serve(wired, token=TOKEN, tls=False)
    proxy = wired.enter_context(Proxy(address, record=True))
    assert trains(wired, proxy.address, token=TOKEN, tls=False)
    again = stranger(wired, address)
    again.sendall(proxy.recorded[UP])
    assert b"the token is wrong" in read_to_the_end(again)
    assert wired.server.current_round() == 1


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_binding_beyond_loopback_needs_a_token(address):
    with pytest.raises(ValueError, match="insecure=True"):
        gp.serve(gp.ParameterServer(), address)


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_admits_only_those_it_should(wired, mutual):
    authority = trustme.CA()
    server_tls, client_tls = contexts(authority, mutual=mutual)
    address = serve(wired, tls=server_tls, token=TOKEN)
    refused = [None, contexts(trustme.CA(), mutual=mutual)[1]]
    if mutual:
        refused += [contexts(authority)[1], contexts(authority)[1]]
        trustme.CA().issue_cert("forged.test").configure_cert(refused[-1])
    for tls in refused:
        with pytest.raises(gp.AuthenticationError, match="TLS"):
            wired.client_at(address, 0, tls=tls, token=TOKEN, connect_timeout=100)
    with pytest.raises(gp.AuthenticationError, match="token"):
        wired.client_at(address, 0, tls=client_tls, token="wrong")
    assert wired.server.stats().workers == []
    assert trains(wired, address, tls=client_tls, token=TOKEN)


@pytest.mark.parametrize("kind", [gp.ParameterServerClient, gp.AsyncParameterServerClient])
def test_a_client_warns_of_a_context_that_verifies_nobody(wired, kind):
    server_tls, client_tls = contexts(trustme.CA())
    with warnings.catch_warnings(action="error"):
        address = serve(wired, tls=server_tls)
        assert trains(wired, address, tls=client_tls)

    async def connect_asynchronously():
        async with kind(address, tls=client_tls):
            pass

    client_tls.check_hostname, client_tls.verify_mode = False, ssl.CERT_NONE
    with warns("tls= context verifies nobody") as caught:
        if kind is gp.ParameterServerClient:
            kind(address, tls=client_tls).close()
        else:
            asyncio.run(connect_asynchronously())
    assert len(caught) == 1


def test_a_client_that_wants_tls_never_goes_without(wired):
    with pytest.raises(gp.AuthenticationError, match="TLS"):
        wired.client_at(serve(wired), tls=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


@pytest.mark.parametrize("wired", ["tcp"], indirect=True)
def test_tls_hides_the_model_and_survives_cuts(wired):
    server_tls, client_tls = contexts(trustme.CA())
    ones = {"a_recognisable_name": np.ones(200_000, np.float32)}
    server = wired.start(ones, optimizer=gp.optim.SGD(1.0))
    endpoint = wired.enter_context(gp.serve(server, tls=server_tls))
    proxy = wired.enter_context(Proxy(endpoint.address, record=True))
    cuts = [(direction, at) for direction in (UP, DOWN) for at in (0, 3, 40, 600, 2000, 400_000)]
    for step, cut in enumerate(cuts):
        proxy.cut(*cut)
        with wired.client_at(proxy.address, 0, tls=client_tls) as client:
            assert (client.push_pull(ones)["a_recognisable_name"] == -step).all()
            assert proxy.disarm()
    assert b"a_recognisable_name" not in proxy.recorded[DOWN]
    assert f32(1, 1, 1, 1).tobytes() not in proxy.recorded[UP]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", b"expected a gradpool frame"),
        (frames.encode(bytes(limits.HANDSHAKE_BYTES + 1), 0)[:20], b"past the limit"),
        (frames.encode(b"", 1), b"past the limit"),
        (frames.encode(protocol.encode(protocol.GetStats()), 0), b"no handshake"),
    ],
    ids=["http", "long message", "payload", "request"],
)
def test_a_stranger_is_refused_from_its_first_bytes(wired, data, reason):
    address = serve(wired)
    sock = stranger(wired, address)
    sock.sendall(data)
    assert reason in read_to_the_end(sock)
    assert trains(wired, address)


def test_a_slow_stranger_is_dropped_however_it_trickles(wired, monkeypatch):
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 0.3)
    sock = stranger(wired, serve(wired))
    sock.settimeout(0.05)
    with pytest.raises(ConnectionError):
        for byte in frames.encode(bytes(400), 0)[:-1]:
            sock.send(bytes([byte]))
            with contextlib.suppress(TimeoutError):
                sock.recv(1)


def test_a_crowd_of_silent_strangers_keeps_no_worker_out(wired, monkeypatch):
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 100)
    monkeypatch.setattr(limits, "UNAUTHENTICATED", 4)
    address = serve(wired, token=TOKEN)
    crowd = [stranger(wired, address) for _ in range(20)]
    assert trains(wired, address, token=TOKEN)
    assert [read_to_the_end(sock) for sock in crowd[:16]] == [b""] * 16


def test_connections_past_the_limit_are_refused_until_there_is_room(wired, monkeypatch):
    address = serve(wired)
    clients = [wired.client_at(address) for _ in range(3)]
    monkeypatch.setattr(limits, "CONNECTIONS", 3)
    with pytest.raises(gp.ServerUnavailableError):
        wired.client_at(address, connect_timeout=0.2)
    clients[0].close()
    clients[1].close()
    assert trains(wired, address)


def initialize(*specs, shard=None):
    return protocol.encode(protocol.Initialize(1, list(specs), shard))


OVERSIZED = {
    "message": (b"GPOL\2\0\0\0" + b"\xff" * 4 + bytes(8), "past the limit"),
    "payload": (frames.encode(b"", 2**63), "past the limit"),
    "unasked payload": (frames.encode(protocol.encode(protocol.GetStats()), 2**40), "came with"),
    "model": (frames.encode(initialize(Spec("w", "float64", (2**38,))), 0), "past the limit"),
    "rank": (frames.encode(initialize(Spec("w", "float32", (1,) * 33)), 0), "past the limit"),
    "name": (frames.encode(initialize(Spec("w" * 4097, "float32", ())), 0), "than the limit"),
    "no tensors": (frames.encode(initialize(), 0), "at least one"),
    "shard": (
        frames.encode(initialize(shard=protocol.Shard(0, 2, "", [Spec("w", "text", ())])), 0),
        "dtype",
    ),
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_an_admitted_peer_is_refused_past_a_limit_before_it_sends_the_bytes(wired, case):
    server, deadline, (data, reason) = wired.start(), Deadline(30), OVERSIZED[case]
    address = Address.parse(wired.target())
    connection = dial(address, protocol.SERVICE, Credentials(), wired.transport, deadline)
    wired.callback(connection.close)
    connection.send(protocol.encode(protocol.Hello(b"raw", None)), deadline)
    connection.receive(deadline)
    connection.socket.sendall(data)
    assert reason in protocol.decode_reply(connection.receive(deadline)).message
    assert server.stats().memory_usage_mb == 0
    assert wired.client().initialize_parameters(MODEL)


def test_an_admitted_peer_that_never_says_hello_is_dropped(wired, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.1)
    address, deadline = Address.parse(serve(wired)), Deadline(30)
    connection = dial(address, protocol.SERVICE, Credentials(), wired.transport, deadline)
    wired.callback(connection.close)
    with pytest.raises(Broken):
        connection.receive(deadline)

"""Connections between hosts that are far apart."""

import contextlib
import queue
import socket
import threading

import numpy as np
import pytest

import gradpool as gp
from gradpool._transport import Address, Credentials, Deadline, Listener, dial
from support import namespaces
from support.proxy import Proxy
from support.servers import eventually

CREDENTIALS = Credentials(b"secret", None)


@contextlib.contextmanager
def connected(near, far, ip):
    """Both ends of a connection from `far` to a listener on `near`."""
    accepted = queue.SimpleQueue()
    listener = near.call(Listener, Address(ip, 0), "server", CREDENTIALS, accepted.put)
    with contextlib.closing(listener):
        near.call(listener.start)
        client = far.call(dial, listener.address, "server", CREDENTIALS, "tcp", Deadline(30))
        with contextlib.closing(client), contextlib.closing(accepted.get(timeout=30)) as server:
            yield client, server


def congestion_control(connection):
    name = connection.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
    return name.rstrip(b"\0").decode()


@pytest.mark.parametrize(
    ("rtt_ms", "hosts", "expected"),
    [(5, "cubic", "bbr"), (5, "lock cubic", "cubic"), (0, "cubic", "cubic")],
)
def test_both_ends_of_a_long_link_use_bbr_unless_it_is_denied(rtt_ms, hosts, expected):
    with (
        namespaces.cluster(2, rtt_ms=rtt_ms, congestion=hosts) as (a, b),
        connected(a, b, a.ip) as ends,
    ):
        assert [congestion_control(end) for end in ends] == [expected] * 2


def test_a_lossy_link_loses_packets_and_the_bytes_still_arrive():
    sent = np.random.default_rng(0).bytes(2 << 20)
    received = bytearray(len(sent))
    with (
        namespaces.cluster(2, rtt_ms=[0, 10], loss=[0, 0.02]) as (a, b),
        connected(a, b, a.ip) as (client, server),
    ):
        sender = threading.Thread(target=client.send, args=(b"", Deadline(30), [memoryview(sent)]))
        sender.start()
        server.receive(Deadline(30))
        server.receive_into([memoryview(received)], Deadline(30))
        sender.join()
        info = np.frombuffer(
            client.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 152), "I"
        )
    retransmitted, least_rtt_us = info[25], info[37]
    assert received == sent
    assert retransmitted >= 5  # of about 1,450 packets, 29 are lost
    assert least_rtt_us >= 10_000


@pytest.mark.parametrize(("rtt_ms", "many"), [(0, False), (20, True)], ids=["LAN", "far"])
def test_lanes_are_opened_for_a_long_lossy_link_and_never_on_a_lan(rtt_ms, many):
    model = {"w": np.arange(500_000, dtype="f")}
    server = gp.ParameterServer(optimizer=gp.optim.SGD(0.5))
    server.initialize(model)
    links = {"rtt_ms": [0, rtt_ms], "loss": [0, 0.01 * many], "congestion": "lock cubic"}
    with (
        namespaces.cluster(2, **links) as (a, b),
        a.call(gp.serve, server, f"{a.ip}:0", token="secret") as endpoint,
        b.call(gp.ParameterServerClient, endpoint.address, 0, token="secret") as client,
    ):

        def step():
            pulled = b.call(client.push_pull, model)["w"]
            assert (pulled == model["w"] * (1 - server.current_round() / 2)).all()
            return b.connections() > 1

        assert eventually(step) if many else not any(step() for _ in range(5))


@pytest.mark.parametrize("tls", [None, False])
def test_hello_goes_with_the_proof(tls):
    """TCP's own round trip is not counted. The first is TLS's, or else the challenge's."""
    with (
        gp.serve(gp.ParameterServer(), token="secret", tls=tls) as endpoint,
        Proxy(endpoint.address) as proxy,
        gp.ParameterServerClient(proxy.address, token="secret", tls=tls, transport="tcp"),
    ):
        assert proxy.round_trips == 2

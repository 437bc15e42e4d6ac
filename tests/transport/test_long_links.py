"""Connections between hosts that are far apart."""

import contextlib
import queue
import socket
import threading

import numpy as np
import pytest

from gradpool._transport import Address, Credentials, Deadline, Listener, dial
from support import namespaces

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


@pytest.mark.parametrize("hosts, expected", [("cubic", "bbr"), ("lock cubic", "cubic")])
def test_both_ends_use_bbr_unless_it_is_denied(hosts, expected):
    with namespaces.cluster(2, congestion=hosts) as (a, b), connected(a, b, a.ip) as ends:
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

"""Several sockets that carry one stream: order, cuts, who may join, and the bounds."""

import contextlib
import queue
import random
import select
import socket
import sys

import numpy as np
import pytest

import gradpool as gp
from gradpool._base import limits
from gradpool._transport import Address, Broken, Credentials, Deadline, Listener, dial, lanes
from gradpool._transport.lanes import HEADER, Lanes
from support.proxy import DOWN, UP, Proxy
from support.servers import assert_same_bits, eventually

ROOT = "0123456789abcdef" * 4
dialling = sys.modules["gradpool._transport.dial"]


@pytest.fixture
def far(monkeypatch):
    """Has both sides take loopback for a long link, on which four lanes always help."""
    monkeypatch.setattr(dialling, "peer_is_far", lambda sock: True)
    monkeypatch.setattr(lanes, "_STARVED_ROUND_TRIPS", 0)
    monkeypatch.setattr(limits, "LANES", 4)


@contextlib.contextmanager
def receiving(count):
    """A stream, and the other end of each of its lanes."""
    ours, theirs = zip(*(socket.socketpair() for _ in range(count)), strict=True)
    with contextlib.ExitStack() as stack:
        for sock in ours + theirs:
            stack.enter_context(sock).setblocking(False)
        stream = stack.enter_context(contextlib.closing(Lanes(ours[0])))
        for sock in ours[1:]:
            stream.add(sock)
        yield stream, theirs


def framed(offset, data):
    return HEADER.pack(offset, len(data), 1, 1) + data


@pytest.mark.parametrize("room", [1, 2 << 20])
def test_ranges_come_out_in_order_however_they_arrive(room, monkeypatch):
    monkeypatch.setattr(lanes, "_REORDER_BYTES", room)
    for rng in map(random.Random, range(30)):
        sent, wires, received = rng.randbytes(3000), [bytearray() for _ in range(3)], b""
        cuts = [0, *sorted(rng.sample(range(1, len(sent)), 20))]
        for start, stop in zip(cuts, [*cuts[1:], len(sent)], strict=True):
            rng.choice(wires).extend(framed(start, sent[start:stop]))
        with receiving(3) as (stream, senders):
            while len(received) < len(sent):
                lane, count = rng.randrange(3), rng.randrange(1, 40)
                if wires[lane]:
                    del wires[lane][: senders[lane].send(wires[lane][:count])]
                if stream.poll(select.POLLIN, 0):
                    target = memoryview(bytearray(rng.randrange(1, 500)))
                    received += target[: stream.recv_into(target)]
        assert received == sent


@pytest.mark.parametrize("piece", [1, 10_000])
def test_a_peer_that_leaves_a_gap_is_not_read_for_ever(piece, monkeypatch):
    monkeypatch.setattr(lanes, "_REORDER_BYTES", 50_000)
    with receiving(1) as (stream, [sender]), pytest.raises(BlockingIOError):
        for offset in range(1, 2000 * piece, piece):
            sender.send(framed(offset, bytes(piece)))
            assert not stream.poll(select.POLLIN, 0)


@pytest.mark.parametrize("ending", [framed(2, b"again"), framed(5, b""), framed(9, b"cut")[:-1]])
def test_what_came_in_order_is_delivered_before_a_lane_breaks_the_stream(ending):
    with receiving(2) as (stream, senders):
        senders[0].send(framed(0, b"first") + ending)
        senders[0].close()
        target = memoryview(bytearray(9))
        assert stream.poll(select.POLLIN, 30)
        assert target[: stream.recv_into(target)] == b"first"
        assert stream.poll(select.POLLIN, 30)
        with pytest.raises(ConnectionError):
            stream.recv_into(target)


@pytest.mark.parametrize("last", [b"", framed(9, b"past a gap")])
def test_a_lane_that_closes_ends_the_others_once_their_bytes_have_come(last, monkeypatch):
    monkeypatch.setattr(lanes, "_REORDER_BYTES", 0)
    with receiving(2) as (stream, [early, late]):
        early.close()
        assert not stream.poll(select.POLLIN, 0)
        assert late.recv(1) == b""
        late.send(framed(0, b"first") + last)
        if not last:
            late.close()
        target = memoryview(bytearray(9))
        assert stream.poll(select.POLLIN, 30)
        assert target[: stream.recv_into(target)] == b"first"
        assert stream.poll(select.POLLIN, 30)
        with pytest.raises(ConnectionError):
            stream.recv_into(target)


@pytest.mark.usefixtures("far")
@pytest.mark.parametrize("tls", [None, False])
@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_call_over_lanes_resumes_when_one_is_cut(direction, tls):
    marker = b"a tensor's bytes"
    model = {"w": np.frombuffer(marker * 1_500_000, "f")}
    server, options = gp.ParameterServer(), {"token": ROOT, "tls": tls}
    server.initialize({"w": np.zeros_like(model["w"])} if direction == UP else model)
    with (
        gp.serve(server, **options) as endpoint,
        Proxy(endpoint.address, record=True) as proxy,
        gp.ParameterServerClient(proxy.address, 0, **options) as client,
    ):
        call = client.pull_parameters if direction == DOWN else lambda: client.submit_update(model)
        eventually(lambda: (call(), proxy.connections == 4)[1])
        before = len(proxy.recorded[direction])
        proxy.cut(direction, 18_000_000)
        result = call()
        assert proxy.fired.is_set()
        assert len(proxy.recorded[direction]) - before < 18_000_000 + 24_000_000
        assert (marker in proxy.recorded[direction]) == (tls is False)
    assert_same_bits(result if direction == DOWN else server.snapshot(), model)


@contextlib.contextmanager
def listening(token=ROOT):
    """Gives `connect`, which returns a ticket and the listener's end, and `join`."""
    accepted, credentials = queue.SimpleQueue(), Credentials.of(token, None)
    here = Address("127.0.0.1", 0)
    listener = Listener(here, "server", credentials, accepted.put, check_claims=lambda _: None)
    listener.start()
    with contextlib.closing(listener), contextlib.ExitStack() as stack:

        def connect(token):
            credentials = Credentials.of(token, None)
            client = dial(listener.address, "server", credentials, "tcp", Deadline(30), b"hi", True)
            stack.callback(client.close)
            server = stack.enter_context(contextlib.closing(accepted.get(timeout=30)))
            assert server.receive(Deadline(30)) == b"hi"
            return client.lanes._dial.args[-1], server

        def join(ticket, token):
            caller = dialling._Caller("server", Credentials.of(token, None), "tcp", None, None)
            [place] = listener.address.resolve()
            stack.enter_context(caller._join(listener.address, place, ticket, Deadline(30)))

        yield connect, join
        assert accepted.empty()  # a lane never reaches the handler


@pytest.mark.usefixtures("far")
def test_a_lane_needs_both_its_streams_ticket_and_its_token():
    first, second = (gp.derive_token(ROOT, worker_id=each) for each in (1, 2))
    with listening() as (connect, join):
        ticket, server = connect(first)
        for wrong in (ticket, second), (ticket, ROOT), (bytes(32), first):
            with pytest.raises(ConnectionError, match="ticket is not"):
                join(*wrong)
        with pytest.raises(ConnectionError, match="token is wrong"):
            join(ticket, "a guess")
        join(ticket, first)
        eventually(lambda: len(server.lanes) == 2)
        server.interrupt()
        with pytest.raises(Broken):
            server.receive(Deadline(30))
        with pytest.raises(ConnectionError, match="ticket is not"):
            join(ticket, first)


@pytest.mark.usefixtures("far")
def test_lanes_are_bounded_for_a_stream_for_a_token_and_in_all(monkeypatch):
    monkeypatch.setattr(limits, "ALL_LANES", 12)
    worker = gp.derive_token(ROOT, worker_id=1)
    with listening() as (connect, join):

        def granted(token):
            ticket, _ = connect(token)
            for count in range(10):
                try:
                    join(ticket, token)
                except ConnectionError as error:
                    assert "no more streams" in str(error)
                    return count

        tokens = [worker] * 4 + [ROOT] * 3
        assert [granted(token) for token in tokens] == [3, 3, 2, 0, 3, 1, 0]

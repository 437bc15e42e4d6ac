"""Released peers take the padded messages that come before a large payload."""

import numpy as np

import gradpool as gp
from gradpool._transport import Connection, frames
from gradpool._transport.segments import LARGE_BYTES


def new_server():
    server = gp.ParameterServer(optimizer=gp.optim.SGD(1.0))
    server.initialize([np.zeros(LARGE_BYTES, "f")])
    return server


def steps(address):
    """Whether a push and its reply both arrived whole."""
    gradient = np.arange(LARGE_BYTES, dtype="f")
    with gp.ParameterServerClient(address, 0, transport="tcp") as client:
        return np.array_equal(client.push_pull([gradient])["0"], -gradient)


def test_a_released_client_takes_a_large_reply(released):
    with gp.serve(new_server()) as endpoint:
        assert released.call(steps, endpoint.address)


def test_a_released_server_takes_a_large_push(released):
    with released.serving(new_server) as address:
        assert steps(address)


def test_a_large_payload_starts_well_past_where_an_array_does_in_its_page(monkeypatch):
    send, offsets = Connection.send, []

    def recorded(self, message, deadline, payload=(), *args):
        if sum(map(len, payload)) >= LARGE_BYTES:
            offsets.append(len(frames.encode(message, 0)))
        send(self, message, deadline, payload, *args)

    monkeypatch.setattr(Connection, "send", recorded)
    with gp.serve(new_server()) as endpoint:
        assert steps(endpoint.address)
    assert len(offsets) == 2 and all(128 + 31 < offset < 4096 - 31 for offset in offsets)

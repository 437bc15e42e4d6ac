"""A message past the limit is refused to whoever caused it, by name, and is never sent."""

import socket

import numpy as np
import pytest

import gradpool as gp
from gradpool._base import limits
from gradpool._collective import communicator_of
from gradpool._transport import Connection, Deadline
from support.ranks import run_threads
from support.servers import Rig, f32

LIMIT = 1 << 20
PAST_THE_LIMIT = r"past the limit of 1,048,576 \(1 MiB\)"
WORDY = {f"{index:4000}": f32(index) for index in range(300)}  # 1.2 MB of names


@pytest.fixture(autouse=True)
def _a_limit_that_is_quick_to_reach(monkeypatch):
    monkeypatch.setattr(limits, "MESSAGE_BYTES", LIMIT)


def test_the_sender_and_the_receiver_draw_the_line_at_the_same_byte():
    near, far = socket.socketpair()
    with near, far, Rig("local") as rig:
        sender, receiver = Connection(near, "far"), Connection(far, "near")
        receiver.trust()
        with pytest.raises(ValueError, match=PAST_THE_LIMIT):
            sender.send(bytes(LIMIT + 1), Deadline(30))
        assert not receiver.readable()
        received = rig.background(receiver.receive, Deadline(30))
        sender.send(bytes(LIMIT), Deadline(30))
        assert received.result(30) == bytes(LIMIT)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_long_request_is_refused_and_the_client_goes_on(transport):
    with Rig(transport) as rig:
        rig.start(optimizer=gp.optim.SGD(1.0))
        client = rig.client(0)
        with pytest.raises(ValueError, match=PAST_THE_LIMIT):
            client.initialize_parameters(WORDY)
        assert client.initialize_parameters({"w": f32(3)})
        assert client.push_pull({"w": f32(1)})["w"] == 2


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_long_reply_is_refused_and_the_client_goes_on(transport):
    with Rig(transport) as rig:
        rig.start(WORDY)
        client = rig.client(0)
        for _ in range(2):
            with pytest.raises(ValueError, match=PAST_THE_LIMIT):
                client.pull_parameters()
        assert client.get_server_stats().current_version == 0


def test_a_ranks_long_message_is_refused_on_all_and_the_group_goes_on():
    def work(group):
        communicator = communicator_of(group)
        with pytest.raises(ValueError, match=PAST_THE_LIMIT):
            communicator.all_gather(bytes(LIMIT + group.rank))
        with pytest.raises(gp.TensorMismatchError, match="rank 1 called all_reduce"):
            group.all_reduce({name: f32(1) for name in WORDY} if group.rank else np.ones(1))
        return communicator.all_gather(bytes([group.rank]))

    assert run_threads(2, work) == [[b"\0", b"\1"]] * 2

"""A call whose connection is cut has the effect of the same call on a twin that is never cut."""

import itertools

import numpy as np
import pytest

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._client.remote_model import RemoteModel
from gradpool._tensors.layout import Layout
from gradpool._update.state import TensorState
from support.proxy import DOWN, UP, Proxy
from support.servers import assert_same_bits, eventually, f32, impatient

MODEL = {"w": f32(1, 2, 3, 4)}
SGD = gp.optim.SGD(1.0)
MOMENTUM = gp.optim.SGD(0.125, momentum=0.5)  # remembers every step, and their order


def every_cut(proxy):
    """Arms a cut at each byte in turn, for as long as the loop's body gets that far."""
    for direction in UP, DOWN:
        for offset in itertools.count():
            proxy.cut(direction, offset)
            yield {"w": np.random.default_rng(offset).normal(size=4).astype(np.float32)}
            if not proxy.disarm():
                assert offset > 20, "the call was not carried by the proxy"
                break


def counts(server):
    stats = server.stats()
    return stats.current_version, stats.total_pushes, stats.pending_updates, stats.rejected_updates


def push_pull_in_place(client, values):
    arrays = client.gradient_arrays()
    arrays["w"][:] = values["w"]
    return client.push_pull(arrays, out=arrays)["w"].tobytes()


CALLS = {
    "push": lambda client, values: client.push_gradients(values),
    "push_pull": push_pull_in_place,
    "submit": lambda client, values: client.submit_update(values),
}


@pytest.mark.parametrize(
    ("call", "compression"),
    [*((call, None) for call in CALLS), ("push", "int8"), ("push_pull", gp.TopK(0.25))],
    ids=str,
)
def test_a_contribution_cut_at_any_byte_counts_once(wired, call, compression):
    twin = wired.start(MODEL, optimizer=MOMENTUM)
    server = wired.start(MODEL, optimizer=MOMENTUM)
    proxy = wired.proxy()
    cut = wired.client_at(proxy.address, 0, compression=compression)
    whole = wired.enter_context(gp.ParameterServerClient(twin, 0, compression=compression))
    cut.pull_parameters()
    for values in every_cut(proxy):
        assert CALLS[call](cut, values) == CALLS[call](whole, values)
        assert_same_bits(server.snapshot(), twin.snapshot())
        assert counts(server) == counts(twin)
    assert cut.transport == wired.transport


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_pending_push_cut_at_any_byte_is_no_duplicate(wired, deterministic):
    server = wired.start(MODEL, num_nodes=2, optimizer=SGD, deterministic=deterministic)
    proxy = wired.proxy()
    cut, other = wired.client_at(proxy.address, 0), wired.client(1)
    cut.pull_parameters()
    for version, _ in enumerate(every_cut(proxy), start=1):
        assert cut.push_gradients({"w": f32(4, 4, 4, 4)}) == version
        np.testing.assert_array_equal(other.push_pull({})["w"], MODEL["w"] - 2 * version)
        assert counts(server) == (version, 2 * version, 0, 0)


def test_a_refusal_cut_at_any_byte_is_raised_and_counted_once(wired):
    server = wired.start(MODEL, optimizer=SGD)
    proxy = wired.proxy()
    client = wired.client_at(proxy.address, 0)
    client.pull_parameters()
    for refusals, _ in enumerate(every_cut(proxy), start=1):
        with pytest.raises(gp.NonFiniteError):
            client.push_gradients({"w": f32(0, 0, 0, np.nan)})
        assert counts(server) == (0, 0, 0, refusals)


def test_a_resent_force_does_not_close_the_next_round(wired):
    server = wired.start(MODEL, num_nodes=2)
    proxy = wired.proxy()
    client = wired.client_at(proxy.address)
    for version, values in enumerate(every_cut(proxy), start=1):
        server.submit_update(0, values)
        client.force_aggregation()
        assert counts(server) == (version, version, 0, 0)

    server.submit_update(0, MODEL)
    proxy.stall(DOWN, 0)
    forcing = wired.background(client.force_aggregation)
    assert proxy.fired.wait(30)
    server.submit_update(0, MODEL)
    proxy.drop()
    forcing.result()
    assert counts(server) == (version + 1, version + 2, 1, 0)


def test_a_leave_cut_at_any_byte_holds(wired):
    server = wired.start(MODEL, num_nodes=2)
    proxy = wired.proxy()
    client = wired.client_at(proxy.address, 0)
    for _ in every_cut(proxy):
        client.leave()
        assert server.stats().waiting_for == [1]
        proxy.disarm()
        core_of(client).set_member(True)
        assert server.stats().waiting_for == [0, 1]


def test_a_close_cut_at_any_byte_is_no_loss(wired, monkeypatch):
    monkeypatch.setattr("gradpool._client.requester._RETURN_SECONDS", 60)  # for a loaded machine
    monkeypatch.setattr("gradpool._client.requester._GOODBYE_SECONDS", 60)
    server = wired.start(MODEL, num_nodes=2, lost_after=0)
    proxy = wired.proxy()
    client = wired.client_at(proxy.address, 0)
    for _ in every_cut(proxy):
        client.close()
        assert server.stats().workers[0].state == "disconnected"
        proxy.disarm()
        client = wired.client_at(proxy.address, 0)


@pytest.mark.parametrize("call", ["initialize", "set_state"])
def test_setting_the_model_cut_at_any_byte_reports_success(wired, call):
    proxy = wired.enter_context(Proxy(None))
    state = {"w": TensorState("SGD", 1, {"momentum_buffer": f32(8, 8, 8, 8)})}
    for direction in UP, DOWN:
        for offset in itertools.count():
            server = gp.ParameterServer(optimizer=MOMENTUM)
            if call == "set_state":
                server.initialize({"w": f32(0, 0, 0, 0)})
            with gp.serve(server) as endpoint:
                proxy.target = endpoint.address
                with wired.client_at(proxy.address, 0) as client:
                    proxy.cut(direction, offset)
                    if call == "initialize":
                        assert client.initialize_parameters(MODEL)
                    else:
                        layout, values = Layout.of(MODEL)
                        assert RemoteModel(core_of(client), layout).set_state(values, state)
                    fired = proxy.disarm()
                    stepped = client.push_pull({"w": f32(0, 0, 0, 0)})["w"]
            np.testing.assert_array_equal(stepped, MODEL["w"] - 0.5 * (call == "set_state"))
            if not fired:
                assert offset > 20
                break


def test_a_cut_at_any_byte_of_the_handshake_is_retried(wired):
    server = wired.start(MODEL)
    proxy = wired.proxy()
    for direction in UP, DOWN:
        for offset in itertools.count(0, 7):
            proxy.cut(direction, offset)
            with wired.client_at(proxy.address, 0) as client:
                fired = proxy.disarm()
                assert client.transport == wired.transport
                assert server.stats().active_workers == 1
            if not fired:
                break


def test_a_large_push_pull_survives_cuts_in_its_payloads(wired):
    ones = {"w": np.ones(600_000, np.float32)}
    server = wired.start(ones, optimizer=SGD)
    proxy = wired.proxy()
    client = wired.client_at(proxy.address, 0)
    client.pull_parameters()
    offsets = [10, 25] if wired.transport == "shm" else [100, 16384, 1_200_000, 2_399_999]
    for step, (direction, offset) in enumerate(itertools.product([UP, DOWN], offsets)):
        proxy.cut(direction, offset)
        assert (client.push_pull(ones)["w"] == -step).all()
        assert proxy.disarm()
    assert counts(server) == (step + 1, step + 1, 0, 0)


def test_a_request_that_arrives_after_its_resend_is_ignored(wired):
    server = wired.start(MODEL, optimizer=SGD)
    late = wired.proxy()
    client = wired.client_at(late.address, 0)
    client.pull_parameters()
    late.stall(UP, 0)
    with impatient(client, timeout=0.3), pytest.raises(gp.TimeoutError):
        client.push_gradients({"w": f32(100, 100, 100, 100)})
    client.push_gradients({"w": f32(1, 1, 1, 1)})
    received = server.stats().bytes_received
    assert late.fired.is_set()
    late.resume()
    eventually(lambda: server.stats().bytes_received > received)
    np.testing.assert_array_equal(client.pull_parameters()["w"], MODEL["w"] - 1)
    assert counts(server) == (1, 1, 0, 0)


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_the_residual_follows_a_push_whose_outcome_was_unknown(wired, direction):
    server = wired.start({"w": f32(0, 0)}, optimizer=SGD)
    proxy = wired.proxy()
    client = wired.client_at(proxy.address, 0, compression=gp.TopK(0.5))
    client.pull_parameters()
    proxy.refusing = True
    proxy.cut(direction, 5)
    with impatient(client, connect_timeout=0.1), pytest.raises(gp.ServerUnavailableError):
        client.push_gradients({"w": f32(8, 1)})
    proxy.refusing = False
    client.push_gradients({"w": f32(0, 0)})
    assert server.snapshot()["w"].tolist() == ([0, 0] if direction == UP else [-8, -1])


def test_an_error_after_acceptance_says_not_to_repeat_the_push(rig):
    rig.start(MODEL, num_nodes=2, optimizer=SGD, round_timeout=0.01)
    client = rig.client(0)
    with pytest.raises(gp.TimeoutError, match="push was accepted"):
        client.push_pull(MODEL)

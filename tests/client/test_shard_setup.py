"""A first initialisation of shards that is slow, dies halfway, or races with others."""

import threading
from unittest import mock

import numpy as np
import pytest

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._client.shards import setup
from support.servers import eventually


def model(value):
    return {"a": np.full(50, value, "f"), "b": np.full(70, value, "f")}


def held(client):
    return set(np.concatenate(list(client.pull_parameters().values())))


def servers():
    return [gp.ParameterServer(optimizer=gp.optim.SGD(1)) for _ in range(3)]


def fail_halfway(client, value, missed):
    proxy = core_of(client).backend.proxies[missed]
    with mock.patch.object(proxy, "offer", side_effect=KeyError), pytest.raises(KeyError):
        client.initialize_parameters(model(value))


def hold_up(rig, client, value, missed):
    """Starts an initialisation whose upload to one shard waits for the returned event."""
    proxy, reached, go = (
        core_of(client).backend.proxies[missed],
        threading.Event(),
        threading.Event(),
    )
    offer = proxy.offer

    def slow(*arguments):
        reached.set()
        assert go.wait(60)
        return offer(*arguments)

    proxy.offer = slow
    rig.callback(go.set)
    call = rig.background(client.initialize_parameters, model(value))
    assert reached.wait(60)
    return call, go


def test_a_slow_initialiser_is_waited_for_past_connect_timeout(rig):
    shards = servers()
    first, go = hold_up(rig, rig.client(0, shards=shards), 1, missed=2)
    second = rig.client(1, shards=shards, connect_timeout=1, timeout=1.5)
    with pytest.raises(gp.TimeoutError, match="still initialising"):
        second.initialize_parameters(model(2))
    third = rig.background(rig.client(2, shards=shards).initialize_parameters, model(3))
    go.set()
    assert (first.result(), third.result(), held(second)) == (True, False, {1})


@pytest.mark.parametrize("restarted", [False, True])
def test_abandoned_initialisations_are_replaced_whole(rig, restarted, tmp_path):
    shards = servers()
    fail_halfway(rig.client(0, shards=shards), 1, missed=2)
    fail_halfway(rig.client(0, shards=shards), 2, missed=1)
    if restarted:
        for index, shard in enumerate(shards):
            shard.save(tmp_path / str(index))
        shards = [gp.ParameterServer.load(tmp_path / name) for name in "012"]
    reader, client = rig.client(shards=shards), rig.client(0, shards=shards)
    with pytest.raises(gp.NotInitializedError):
        reader.pull_parameters()
    with pytest.raises(gp.TensorMismatchError, match="'b'"):
        client.initialize_parameters({"a": np.zeros(50, "f")})
    waiting = rig.background(reader.pull_parameters, min_version=0)
    assert client.initialize_parameters(dict(reversed(model(3).items()))) is True
    assert set(waiting.result()["b"]) == held(client) == {3}


def test_a_replacement_reaches_the_checkpoint(tmp_path):
    first, *rest = servers()
    with gp.ParameterServerClient([first, *rest]) as client:
        fail_halfway(client, 1, missed=2)
        first.save(tmp_path / "first")
        assert client.initialize_parameters(model(2))
    first.save(tmp_path / "first")
    with gp.ParameterServerClient([gp.ParameterServer.load(tmp_path / "first"), *rest]) as client:
        assert held(client) == {2}


@pytest.mark.parametrize("winner", ["original", "replacement"])
def test_an_initialiser_wrongly_taken_for_dead_never_mixes_with_its_replacement(rig, winner):
    shards, survey = servers(), setup.survey
    original, replacement = (rig.client(node, shards=shards) for node in range(2))
    first, first_go = hold_up(rig, original, 1, missed=2)
    eventually(lambda: shards[1].stats().num_parameters)
    with mock.patch.object(setup, "survey", lambda *given: survey(*given)._replace(underway=False)):
        second, second_go = hold_up(rig, replacement, 2, missed=2)
    order = [(first, first_go), (second, second_go)][:: 1 if winner == "original" else -1]
    for (call, go), wins in zip(order, (True, False), strict=True):
        go.set()
        assert call.result() is wins
    assert held(original) == held(replacement) == {1 if winner == "original" else 2}


def test_one_of_many_racing_replacements_wins(rig):
    shards = servers()
    fail_halfway(rig.client(0, shards=shards), -1, missed=1)
    clients = [rig.client(node, shards=shards) for node in range(6)]
    calls = [rig.background(c.initialize_parameters, model(n)) for n, c in enumerate(clients)]
    (winner,) = [node for node, call in enumerate(calls) if call.result()]
    assert [held(client) for client in clients] == [{winner}] * 6


def test_a_finished_model_is_not_replaced_through_a_wrong_list(rig):
    shards = servers()
    rig.client(shards=shards).initialize_parameters(model(1))
    with pytest.raises(ValueError, match="given as shard 2, is empty"):
        rig.client(shards=[*shards[:2], servers()[0]]).initialize_parameters(model(2))
    assert held(rig.client(shards=shards)) == {1}

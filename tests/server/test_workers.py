"""What a server remembers and shows of its workers."""

import numpy as np
import pytest

import gradpool as gp
from gradpool._server.machine import members
from support.servers import eventually, f32

MODES = [{}, {"expected_updates_per_round": "all"}, {"num_nodes": 2, "min_updates_per_round": 1}]


def states(server):
    return {worker.worker_id: worker.state for worker in server.stats().workers}


@pytest.mark.parametrize("settings", MODES, ids=["asynchronous", "elastic", "fixed"])
def test_a_worker_is_shown_as_lost_until_it_returns_and_as_left_once_it_leaves(rig, settings):
    server = rig.start([f32(0)], lost_after=0, **settings)
    survivor = rig.client(0)
    with pytest.raises(KeyError), rig.client(1):
        raise KeyError
    eventually(lambda: states(server)[1] == "lost")
    for _ in range(2):
        assert survivor.submit_update([f32(1)])
    assert states(server) == {0: "connected", 1: "lost"}
    with rig.client(1) as returned:
        assert states(server)[1] == "connected"
        returned.leave()
    survivor.close()
    assert states(server) == {0: "disconnected", 1: "left"}


def test_refusals_are_counted_for_each_worker_with_the_latest_reason(rig):
    server = rig.start([f32(0)])
    client = rig.client(4)
    for bad in f32(1, 2), f32(np.nan):
        with pytest.raises(ValueError):
            client.submit_update([bad])
    [worker] = client.get_server_stats().workers
    assert (worker.updates, worker.refused) == (0, 2) and "NaN" in worker.last_refusal
    client.submit_update([f32(1)])
    [worker] = server.stats().workers
    assert (worker.updates, worker.refused, worker.last_refusal) == (1, 2, None)


def test_ids_that_are_long_gone_are_forgotten_but_not_the_totals(monkeypatch, tmp_path):
    monkeypatch.setitem(members.KEPT, False, 5)
    monkeypatch.setitem(members.KEPT, True, 20)
    server = gp.ParameterServer(expected_updates_per_round=1)
    server.initialize([f32(0)])
    server.set_node_weight(1, 3)
    with gp.ParameterServerClient(server, 0) as faithful:
        faithful.submit_update([f32(1)])
        for node in range(2, 402):
            with gp.ParameterServerClient(server, node) as client:
                if node % 2:
                    client.submit_update([f32(1)])
        faithful.submit_update([f32(1)])
    assert {0, 1, 400, 401} <= states(server).keys() and len(states(server)) < 40
    server.save(tmp_path / "saved")
    resumed = gp.ParameterServer.load(tmp_path / "saved")
    assert (resumed.stats().total_pushes, resumed.get_update_count(0)) == (202, 2)
    assert 400 not in states(resumed)  # it never contributed

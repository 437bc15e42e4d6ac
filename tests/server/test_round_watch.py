"""The record of every round."""

import threading
import time

import numpy as np
import pytest

import gradpool as gp
from support.servers import f32


def rows(record):
    return [(c.node_id, c.weight, c.staleness, bool(c.refused)) for c in record.contributions]


def test_each_round_lists_what_it_accepted_and_refused(rig):
    server = rig.start([f32(0)], num_nodes=2, staleness=gp.Staleness(limit=1))
    a, b = rig.client(0), rig.client(1)
    records, began = [], time.time()
    with server.watch_rounds(records.append):
        b.submit_update([f32(1)], weight=3, base_version=0)
        a.submit_update([f32(1)], base_version=0)
        a.submit_update([f32(1)], base_version=0)
        server.force_aggregation()
        with pytest.raises(gp.StaleUpdateError):
            b.submit_update([f32(1)], weight=5, base_version=0)
        b.submit_update([f32(1)], base_version=2)
        a.submit_update([f32(1)], base_version=1)
        with pytest.raises(gp.NonFiniteError):
            server.submit_update(0, [f32(np.nan)], base_version=3)
    a.submit_update([f32(1)], base_version=3)
    server.force_aggregation()
    assert [(record.version, rows(record)) for record in records] == [
        (1, [(0, 1, 0, False), (1, 3, 0, False)]),
        (2, [(0, 1, 1, False)]),
        (3, [(0, 1, 1, False), (1, 1, 0, False), (1, 5, 2, True)]),
        (None, [(0, None, 0, True)]),
    ]
    assert "staleness limit" in records[2].contributions[2].refused
    assert began <= records[0].time <= records[-1].time <= time.time()


def test_a_callback_that_hangs_stalls_nothing_and_learns_what_it_missed(monkeypatch):
    monkeypatch.setattr("gradpool._server.round_watch._MOST_QUEUED", 10)
    server, go, records = gp.ParameterServer(), threading.Event(), []
    server.initialize([f32(0)])
    with server.watch_rounds(lambda record: (go.wait(60), records.append(record))):
        for _ in range(100):
            server.submit_update(0, [f32(1)])
        assert (server.current_round(), records) == (100, [])
        go.set()
    assert len(records) < 15
    assert sum(len(record.contributions) + record.missed for record in records) == 100


def test_a_callback_that_raises_is_logged_and_called_again(caplog):
    server = gp.ParameterServer()
    server.initialize([f32(0)])
    with server.watch_rounds(lambda record: 1 / 0):
        for _ in range(2):
            server.submit_update(0, [f32(1)])
    assert [each.exc_info[0] for each in caplog.records if each.exc_info] == [ZeroDivisionError] * 2

"""Pulls of changes give the same bits whether or not a journalled server restarts between them."""

import errno
import os
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import gradpool as gp
from support.journalled import Journalled, failing, set_state
from support.servers import assert_same_bits

ADAM = gp.optim.Adam(0.1)


def model(seed):
    rng = np.random.default_rng(seed)
    return {
        "a": rng.normal(size=1001).astype("f"),
        "count": np.int64(seed),
        "empty": np.zeros((0, 2), "f"),
        "b": rng.normal(size=(7, 99)).astype(ml_dtypes.bfloat16),
    }


@pytest.fixture
def run(tmp_path):
    with Journalled(tmp_path / "run", model(0), optimizer=ADAM) as run:
        yield run


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("stop", ["power cut", "checkpoint first", "clean", "new flags"])
def test_pulls_of_changes_go_on_as_if_the_server_had_never_stopped(run, kind, stop):
    steady = gp.ParameterServer(optimizer=ADAM)
    steady.initialize(model(0))
    ours = run.client(0, pull_compression=kind)
    theirs = run.enter_context(gp.ParameterServerClient(steady, 0, pull_compression=kind))
    for step, names in enumerate([["a"], ["a"], ["b"], None, ["b"], ["a"], None, None], 1):
        gradients = {name: model(step)[name] for name in names or model(0)}
        for client in ours, theirs:
            client.push_gradients(gradients)
        expected = theirs.pull_parameters(names)
        assert_same_bits(ours.pull_parameters(names), expected)
        if stop == "checkpoint first":
            run.server.save(run.path)
        run.restart(stop == "clean", **{"lost_after": step} if stop == "new flags" else {})
        assert_same_bits(run.client(pull_compression=kind).pull_parameters(names), expected)
    assert (expected["a"] != steady.snapshot()["a"]).any()


def test_rounds_that_nobody_pulled_and_a_replaced_model_are_replayed_alike(run):
    client = run.client(0, pull_compression="int4")
    client.pull_parameters()
    assert set_state(client, model(9), {})
    assert_same_bits(client.pull_parameters(), model(9))
    for step in range(1, 4):
        client.push_gradients(model(step))
    before = client.pull_parameters()
    run.restart()
    assert_same_bits(client.pull_parameters(), before)


def test_a_first_pull_of_changes_is_served_on_a_full_disk(run):
    client = run.client(0, pull_compression="int8")
    with mock.patch.object(os, "pwrite", failing(errno.ENOSPC)):
        assert_same_bits(client.pull_parameters(), model(0))
    before = client.push_pull(model(1))
    run.restart()
    assert_same_bits(client.pull_parameters(), before)

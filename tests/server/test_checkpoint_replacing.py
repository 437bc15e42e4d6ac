"""Which file a save may replace: never a good one with an overflow, nor another server's."""

import errno
import fcntl
import os
import shutil
import signal

import ml_dtypes
import numpy as np
import pytest

import gradpool as gp
from support.processes import Script
from support.servers import f32


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def at_version(version):
    server = gp.ParameterServer()
    server.initialize([f32(0)])
    for _ in range(version):
        server.submit_update(0, [f32(1)])
    return server


def version_in(path):
    return gp.ParameterServer.load(path).current_round()


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    ("dtype", "optimizer", "spike", "culprit"),
    [
        (np.float32, gp.optim.Adam(), 1e21, "exp_avg_sq/w"),
        (np.float64, gp.optim.SGD(10.0), 1e308, "'w'"),
        (np.float16, gp.optim.SGD(2.0), 6e4, "'w'"),
        (ml_dtypes.bfloat16, gp.optim.SGD(2.0), 3e38, "'w'"),
    ],
)
def test_an_overflow_never_replaces_the_last_good_file(
    dtype, optimizer, spike, culprit, path, caplog
):
    server = gp.ParameterServer(optimizer=optimizer)
    ones = np.ones(300_000, dtype)
    server.initialize({"w": ones})
    with (
        gp.serve(server, checkpoint=path, checkpoint_every=2, journal=False),
        gp.ParameterServerClient(server, 0) as client,
    ):
        for last in 1, 1, spike, 1:
            client.push_gradients([np.append(ones[1:], dtype(last))])
    assert version_in(path) == 2
    assert [culprit in text and "overflowed" in text for text in errors(caplog)] == [True, True]
    with pytest.raises(gp.CheckpointError, match="overflowed"):
        server.save(path)

    at_version(1).save(other := path.with_name("other"))
    with pytest.raises(gp.CheckpointError, match="overflowed"):
        server.save(other)
    server.save(post_mortem := path.with_name("post-mortem"))
    assert (version_in(other), version_in(post_mortem)) == (1, 4)
    assert "has NaNs or infinities" in errors(caplog)[-1]


def test_a_buffer_may_become_infinite_but_not_nan(path, caplog):
    server = gp.ParameterServer(check_finite=False)
    server.initialize({"low": f32(0)}, buffers=["low"])
    with gp.serve(server, checkpoint=path, checkpoint_every=1, journal=False):
        for value in 1, -np.inf:
            server.submit_update(0, [f32(value)])
        assert (version_in(path), errors(caplog)) == (2, [])
        server.submit_update(0, [f32(np.nan)])
    assert version_in(path) == 2


def test_a_parameter_that_was_always_infinite_does_not_stop_saves(path):
    for version in 1, 2:  # the second server has never seen the first one's file
        server = gp.ParameterServer(optimizer=gp.optim.SGD())
        server.initialize({"mask": f32(-np.inf), "w": f32(0)})
        with gp.ParameterServerClient(server, 0) as client:
            for _ in range(version):
                client.push_gradients({"w": f32(1)})
                server.save(path)
        assert version_in(path) == version


@pytest.mark.parametrize("journal", [None, False])
def test_a_second_server_can_neither_serve_nor_save_until_the_first_has_closed(path, journal):
    first, second = at_version(3), at_version(0)
    with gp.serve(first, checkpoint=path, journal=journal):
        with gp.serve(first, checkpoint=path, journal=journal):  # at a second address
            first.save(path)
        for other in second, gp.ParameterServer.load(path):
            with pytest.raises(gp.CheckpointError, match="in use by another server"):
                gp.serve(other, checkpoint=path)
            with pytest.raises(gp.CheckpointError, match="in use by another server"):
                other.save(path)
    gp.serve(gp.ParameterServer.load(path), checkpoint=path, journal=False).close()
    assert (version_in(path), os.listdir(path.parent)) == (3, ["model"])


def test_a_server_that_fails_to_listen_gives_the_path_up(path):
    with pytest.raises(ValueError, match="beyond loopback"):
        gp.serve(at_version(0), "0.0.0.0:0", checkpoint=path)
    assert os.listdir(path.parent) == []


def test_another_process_holds_the_path_until_it_dies_though_its_child_lives(path):
    source = """
        endpoint = gp.serve(gp.ParameterServer(), checkpoint=sys.argv[1], journal=False)
        if not os.fork():
            print(os.getpid())
        time.sleep(100)
    """
    with Script(source, path) as script:
        child = int(script.read_line())
        try:
            with pytest.raises(gp.CheckpointError, match="in use by another server"):
                gp.serve(at_version(0), checkpoint=path)
            script.kill()
            gp.serve(at_version(1), checkpoint=path, journal=False).close()
        finally:
            os.kill(child, signal.SIGKILL)
    assert os.listdir(path.parent) == ["model"]


def test_a_server_that_loaded_an_older_file_cannot_serve_with_it(path):
    at_version(1).save(path)
    idle = gp.ParameterServer.load(path)
    at_version(5).save(path)
    with pytest.raises(gp.CheckpointError, match="another server has written"):
        gp.serve(idle, checkpoint=path)
    assert version_in(path) == 5


def test_a_newer_file_that_was_copied_into_place_is_kept(path):
    at_version(5).save(path.with_name("newer"))
    endpoint = gp.serve(at_version(1), checkpoint=path)
    shutil.copy(path.with_name("newer"), path)
    with pytest.raises(gp.CheckpointError, match="version 5"):
        endpoint.close()
    assert version_in(path) == 5


@pytest.mark.parametrize("idle_one_first", [False, True])
def test_without_locks_the_server_that_has_come_further_wins(
    idle_one_first, path, monkeypatch, caplog
):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    idle, busy = (
        gp.serve(at_version(version), checkpoint=path, journal=False) for version in (0, 5)
    )
    assert "would not be refused" in caplog.text
    if idle_one_first:
        idle.close()
        busy.close()
    else:
        busy.close()
        with pytest.raises(gp.CheckpointError, match="is kept"):
            idle.close()
    assert version_in(path) == 5

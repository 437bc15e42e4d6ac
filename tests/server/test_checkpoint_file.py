"""Damage to a checkpoint, and disasters during a save."""

import errno
import os
import signal

import numpy as np
import pytest
import safetensors.numpy

import gradpool as gp
from gradpool._server.storage import checkpoint_file
from support.processes import Script
from support.servers import f32


@pytest.fixture
def path(tmp_path):
    """A small checkpoint at version 1, with optimizer state."""
    server = gp.ParameterServer(gp.AveragingStrategy.momentum(0.5))
    server.initialize({"w": f32(0)})
    server.submit_update(0, {"w": f32(1)})
    server.save(tmp_path / "model")
    return tmp_path / "model"


def assert_refused(path, reason="cannot load"):
    with pytest.raises(gp.CheckpointError, match=reason):
        gp.ParameterServer.load(path)


def test_every_truncation_and_any_addition_is_refused(path):
    with path.open("r+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        for length in [size + 1, *reversed(range(size))]:
            file.truncate(length)
            assert_refused(path)


@pytest.mark.parametrize("flipped", [0x01, 0x20, 0x80])
def test_every_altered_byte_is_refused(path, flipped):
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(file.read()):
            os.pwrite(file.fileno(), bytes([byte ^ flipped]), position)
            assert_refused(path)
            os.pwrite(file.fileno(), bytes([byte]), position)
    assert gp.ParameterServer.load(path).current_round() == 1


def test_a_newer_format_asks_for_an_upgrade(path, monkeypatch):
    arrays, manifest, _ = checkpoint_file.read(str(path))
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_file, "FORMAT", 3)
        checkpoint_file.write(str(path), arrays, manifest, ["median"])
    assert_refused(path, "format version is 3.*upgrade")


def test_a_feature_that_the_reader_lacks_is_named(path):
    arrays, manifest, _ = checkpoint_file.read(str(path))
    checkpoint_file.write(str(path), arrays, manifest, ["median", "teleport"])
    assert_refused(path, "needs 'teleport', which this gradpool lacks; upgrade")


def test_other_files_are_named_for_what_they_are(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / "plain")
    assert_refused(tmp_path / "plain", "not a gradpool checkpoint")
    assert_refused(tmp_path / "missing", "No such file")
    assert_refused(tmp_path, "directory")


@pytest.mark.parametrize(
    ("old", "new"),
    [('"SGD",1', '"SGD",-1'), ('"SGD",1', '"Adam",1'), ("[1]", "[2]"), ('"version"', '"other"')],
)
def test_a_wrong_manifest_under_a_right_checksum_is_refused(path, old, new):
    arrays, manifest, _ = checkpoint_file.read(str(path))
    assert old in manifest
    checkpoint_file.write(str(path), arrays, manifest.replace(old, new))
    assert_refused(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"version"', '"position":3,"version"'),
        ('"num_nodes"', '"dropout":0.5,"num_nodes"'),
        ("[1],false]", '[1],false,"sparse"]'),
        ("[0,1.0,1]", "[0,1.0,1,1]"),
        ('"momentum"', '"krum"'),
    ],
)
def test_a_manifest_with_something_unknown_is_refused(path, old, new):
    arrays, manifest, _ = checkpoint_file.read(str(path))
    assert old in manifest
    checkpoint_file.write(str(path), arrays, manifest.replace(old, new))
    assert_refused(path, "needs a newer gradpool")


def test_an_unknown_array_is_refused_but_an_unknown_counter_is_not(path):
    arrays, manifest, _ = checkpoint_file.read(str(path))
    checkpoint_file.write(str(path), arrays | {"extra": f32(0)}, manifest)
    assert_refused(path, "does not list")
    checkpoint_file.write(str(path), arrays, manifest.replace('"pulls"', '"sighs":3,"pulls"'))
    assert gp.ParameterServer.load(path).current_round() == 1


def test_the_file_is_synced_before_it_replaces_the_last_and_the_directory_after(path, monkeypatch):
    server, previous, synced = gp.ParameterServer.load(path), path.stat().st_ino, []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.stat())))
    server.save(path)
    current = path.stat().st_ino
    inodes = [(target.st_ino, visible.st_ino) for target, visible in synced]
    assert inodes == [(current, previous), (path.parent.stat().st_ino, current)]


@pytest.mark.parametrize("moment", ["mid-write", "before the rename"])
def test_a_kill_during_a_save_leaves_the_previous_file_and_the_next_save_tidies_up(path, moment):
    source = """
        import resource, signal
        server = gp.ParameterServer()
        server.initialize([np.ones(100_000)])
        if sys.argv[2] == "mid-write":  # the kernel kills it at this size
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        server.save(sys.argv[1])
    """
    before = path.read_bytes()
    with Script(source, path, moment) as script:
        killed_by = signal.SIGXFSZ if moment == "mid-write" else signal.SIGKILL
        assert script.process.wait(60) == -killed_by, script.log
    assert path.read_bytes() == before
    assert len(os.listdir(path.parent)) == 2
    gp.ParameterServer.load(path).save(path)
    assert os.listdir(path.parent) == ["model"]


def test_a_write_that_runs_out_of_room_raises_and_leaves_the_previous_file(path):
    source = """
        import resource
        server = gp.ParameterServer()
        server.initialize([np.ones(100_000)])
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
        try:
            server.save(sys.argv[1])
        except gp.CheckpointError:
            print("refused")
    """
    before = path.read_bytes()
    with Script(source, path) as script:
        script.expect("refused")
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == ["model"]


def test_a_full_disk_is_logged_while_training_goes_on_and_raised_on_close(
    path, monkeypatch, caplog
):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    server = gp.ParameterServer.load(path)
    endpoint = gp.serve(server, checkpoint=path, checkpoint_every=1, journal=False)
    monkeypatch.setattr(os, "fsync", full)
    with gp.ParameterServerClient(endpoint.address, 0) as client:
        assert client.submit_update({"w": f32(5)})
    assert "No space left" in caplog.text
    with pytest.raises(gp.CheckpointError, match="No space left"):
        endpoint.close()
    assert (server.current_round(), gp.ParameterServer.load(path).current_round()) == (2, 1)
    assert os.listdir(path.parent) == ["model"]

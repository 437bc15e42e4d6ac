"""A journal's files: their size, their damage, and what goes with which checkpoint."""

import os
import pathlib
import shutil
import zlib
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import gradpool as gp
from gradpool._server.crc import crc32
from gradpool._server.fingerprint import fingerprint
from gradpool._server.machine.records import JobState
from gradpool._server.parameter_server import coordinator_of
from gradpool._server.storage import entries, journal, segment
from gradpool._server.storage.segment import SegmentReader, SegmentWriter
from support.disk import contents, features_of, restore
from support.processes import Script
from support.servers import assert_same_bits, f32

FIXTURE = pathlib.Path(__file__).with_name("journal1")
ZERO = [f32(0)]


def started(model=ZERO, **settings):
    server = gp.ParameterServer(**settings)
    server.initialize(model)
    return server


def test_the_checksum_is_zlibs_at_any_length_alignment_and_start():
    data = memoryview(np.random.default_rng(0).bytes(1 << 20))
    for size in 0, 1, *range(2040, 2200), len(data):
        for start in 0, 0xFFFFFFFF, 0x9E3779B9:
            piece = data[size % 17 :][:size]
            assert crc32(piece, start) == zlib.crc32(piece, start)


def left_by_a_kill(server, folder, values):
    """The checkpoint of a server that took these models, and the journal's size after each."""
    path, sizes = restore({}, folder) / "model", []
    with gp.serve(server, checkpoint=path, journal=True):
        for value in values:
            server.submit_update(0, [f32(value)])
            sizes.append(os.path.getsize(f"{path}.journal.1"))
        files = contents(folder)
    restore(files, folder)
    return path, sizes


@pytest.fixture
def killed(tmp_path):
    return left_by_a_kill(started(), tmp_path / "run", [1, 2, 3])


def version_in(path, **options):
    return gp.ParameterServer.load(path, **options).current_round()


def assert_refused(path, reason="cannot load"):
    with pytest.raises(gp.CheckpointError, match=reason):
        gp.ParameterServer.load(path)


def test_a_torn_last_entry_is_dropped_at_any_length_and_so_are_zeros_after_it(killed):
    path, sizes = killed
    os.truncate(f"{path}.journal.1", sizes[2] + 5000)
    assert version_in(path) == 3
    for length in reversed(range(sizes[1], sizes[2])):
        os.truncate(f"{path}.journal.1", length)
        assert version_in(path) == 2


def test_a_flipped_bit_anywhere_before_the_last_entry_is_refused(killed):
    path, sizes = killed
    with open(f"{path}.journal.1", "r+b", buffering=0) as file:
        for position, byte in enumerate(file.read()):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << position % 8]), position)
            if position < sizes[1]:
                assert_refused(path, "with its journal 'model.journal.1'")
            else:
                assert version_in(path) == 2
            os.pwrite(file.fileno(), bytes([byte]), position)
    assert version_in(path) == 3


@pytest.mark.parametrize("size", [3000, 3 << 20], ids=["small", "streamed"])
@pytest.mark.parametrize(
    ("harm", "synced_since", "kept"),
    [("hole", False, 1), ("hole", True, None), ("flip", False, None), (None, False, 4)],
)
def test_a_hole_among_the_entries_of_one_unfinished_sync_is_a_torn_tail(
    size, harm, synced_since, kept, tmp_path
):
    path, payload = str(tmp_path / "segment"), np.random.default_rng(0).bytes(size)
    writer = SegmentWriter(path, like=path)
    writer.append(b"synced")
    writer.sync()
    writer.publish()
    sector = (writer.end // 512 + 2) * 512
    for number in range(3):
        writer.append(b"later", [memoryview(payload)[:100], memoryview(payload)[100:]])
        if synced_since and number == 1:
            writer.sync()

    with open(path, "r+b", buffering=0) as file:
        flipped = bytes([os.pread(file.fileno(), 1, sector)[0] ^ 4])
        os.pwrite(file.fileno(), {"hole": bytes(512), "flip": flipped, None: b""}[harm], sector)
        if kept is None:
            with pytest.raises(ValueError, match="truncated or altered"):
                list(SegmentReader(file).entries())
        else:
            read = [entry.payload.tobytes() for entry in SegmentReader(file).entries()]
            assert read == [b"", payload, payload, payload][:kept]


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    with mock.patch.object(segment, "FORMAT", 3):
        path, _ = left_by_a_kill(started(), tmp_path, [1])
    assert_refused(path, "format version is 3.*upgrade")


def test_a_checkpoint_is_not_resumed_without_its_journal_unless_that_is_asked_for(killed, tmp_path):
    path, _ = killed
    assert "journal" in features_of(path)
    copy = shutil.copy(path, tmp_path)
    assert_refused(copy, "No such file.*journal=False")
    other, _ = left_by_a_kill(started(), tmp_path / "other", [7])
    shutil.copy(f"{other}.journal.1", tmp_path)
    assert_refused(copy, "belongs to another checkpoint")

    gp.ParameterServer.load(path, journal=False).save(path)
    assert (version_in(path), features_of(path)) == (0, {"origin"})
    assert not os.path.exists(f"{path}.journal.1")


@pytest.mark.parametrize("journal", [True, False])
@pytest.mark.parametrize("pending", [0, 1])
def test_a_clean_stop_leaves_a_plain_checkpoint_unless_a_round_is_open(pending, journal, tmp_path):
    server, path = started(num_nodes=2), restore({}, tmp_path / "run") / "model"
    with gp.serve(server, checkpoint=path, journal=journal):
        for node in [0, 1, 0][: 2 + pending]:
            server.submit_update(node, [f32(5)])
        server.save(tmp_path / "elsewhere")
    assert safetensors.numpy.load_file(path)["0"] == 5
    assert ("journal" in features_of(path)) == pending
    assert "journal" not in features_of(tmp_path / "elsewhere")
    assert gp.ParameterServer.load(path).pending_updates_count() == pending
    if not pending:
        assert version_in(shutil.copy(path, tmp_path)) == 1


def test_an_overflow_leaves_the_last_good_checkpoint_and_a_chain_that_must_be_whole(
    tmp_path, caplog
):
    server, path = started(check_finite=False), tmp_path / "model"
    with gp.serve(server, checkpoint=path, checkpoint_every=1, journal=True):
        for value in 1, np.inf, np.inf, np.inf:
            server.submit_update(0, [f32(value)])
    gp.serve(gp.ParameterServer.load(path), checkpoint=path, journal=True).close()
    assert "overflowed" in caplog.text
    assert (version_in(path), version_in(path, journal=False)) == (4, 1)

    middle = f"{path}.journal.3"
    os.truncate(middle, os.path.getsize(middle) - 1)
    assert_refused(path, "truncated")
    os.remove(middle)
    assert_refused(path, "missing")


@pytest.mark.parametrize("num_nodes", [1, 3])
def test_the_journal_stays_within_a_few_checkpoints_and_can_be_read_meanwhile(num_nodes, tmp_path):
    model, path, largest = [np.ones(70_000, np.float32)], tmp_path / "model", 0
    server = started(model, num_nodes=num_nodes)
    with gp.serve(server, checkpoint=path, journal=True):
        for push in range(90):
            server.submit_update(push % num_nodes, model)
            largest = max(largest, sum(journal.segments_of(str(path)).values()))
            if push % 10 == 0:
                assert gp.ParameterServer.load(path).stats().total_pushes == push + 1
    assert 4 <= largest / model[0].nbytes <= 7 + 3 * (num_nodes - 1) + 0.5


def test_a_file_size_limit_refuses_the_push_and_the_journal_stays_sound(tmp_path):
    source = """
        import resource
        server, ones = gp.ParameterServer(), [np.ones(1_000_000, np.float32)]
        server.initialize(ones)
        gp.serve(server, checkpoint=sys.argv[1], journal=True)
        server.submit_update(0, ones)
        resource.setrlimit(resource.RLIMIT_FSIZE, (6_000_000, -1))
        try:
            server.submit_update(0, [7 * ones[0]])
        except gp.CheckpointError:
            print("refused at", server.current_round())
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        server.submit_update(0, [3 * ones[0]])
        print("went on")
        time.sleep(100)
    """
    with Script(source, tmp_path / "model") as script:
        script.expect("refused at 1")
        script.expect("went on")
    snapshot = gp.ParameterServer.load(tmp_path / "model").snapshot()
    assert snapshot.version == 2 and (snapshot["0"] == 3).all()


def test_a_replay_that_computes_other_bits_says_so(killed, caplog):
    assert (version_in(killed[0]), caplog.text) == (3, "")
    with mock.patch.object(entries, "sample_of", lambda model: zlib.crc32(b"other")):
        assert version_in(killed[0]) == 3
    assert "did not give the bits of the first run" in caplog.text


def test_the_journal_is_as_private_as_its_checkpoint(tmp_path):
    server, path = started(), tmp_path / "model"
    server.save(path)
    path.chmod(0o600)
    gp.serve(server, checkpoint=path, journal=True).close()
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


# A journal of format 1, which every release must open. Never regenerate it.


def test_a_format_1_journal_keeps_its_rounds_its_open_round_and_its_members():
    """It has every kind of entry, in two segments after a checkpoint with no model.

    Under SGD(1, momentum=0.5), "w" was restored to [8, 16] with a momentum of [2, 2]. Workers 0 and
    1, who weighs 3, closed a round on [4, 4] and [8, 8]; then 1 pushed [2, 2], and 2 left.
    """
    server = gp.ParameterServer.load(FIXTURE / "model.safetensors")
    assert_same_bits(server.snapshot(), {"w": f32(0, 8), "count": np.array([5])})
    stats = server.stats()
    assert (stats.current_version, stats.total_pushes, stats.rejected_updates) == (1, 3, 1)
    assert (stats.waiting_for, stats.workers[2].state) == ([0], "left")
    with gp.ParameterServerClient(server, 0) as client:
        assert (client.push_pull({"w": f32(6, 6)})["w"] == f32(0, 8) - (0.5 * 8 + 3)).all()


# And one of format 2.


def test_a_format_2_journal_keeps_its_job_a_rules_result_and_a_join_on_a_full_disk():
    """A worker named the job, which made the quorum "all", and handed back a=8, b=4 as version 5.

    Under SGD(1), the rule took the largest of the gradients 1 and 3 for "a". Then worker 2 joined
    on a full disk, which began a second segment, and worker 0 pushed 2. "job" is a save of that.
    """
    rule = gp.AveragingStrategy.custom(lambda each: {"a": sum(c.tensors["a"] for c in each)})
    for name in "job", "model":
        path = FIXTURE.with_name("journal2") / f"{name}.safetensors"
        server = gp.ParameterServer.load(path, strategy=rule)
        state = coordinator_of(server).state
        assert state.origin == fingerprint({"b": f32(2), "a": f32(1)})
        assert state.job == JobState(50, name="frozen", began={"base": 7}, replaced_at=5)
        assert (server.current_round(), server.snapshot()["a"]) == (6, 8 - 3)
    assert server.stats().waiting_for == [1, 2]
    for node in 1, 2:
        with gp.ParameterServerClient(server, node) as client:
            client.push_gradients({"a": f32(1)}, base_version=6)
    assert_same_bits(server.snapshot(), {"a": f32(5 - (2 + 1 + 1)), "b": f32(4)})
    with gp.ParameterServerClient(server, 0) as client:
        client.push_gradients({"b": f32(1)}, base_version=5)  # which no round has written since
    assert server.stats().workers[0].last_staleness == 0

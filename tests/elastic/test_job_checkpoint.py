"""`Elastic(checkpoint=)`: a job saves whoever dies, and resumes when all have."""

import contextlib
import errno
import json
import os
import pathlib
import shutil
import tempfile
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from click.testing import CliRunner

import gradpool as gp
import gradpool.torch
from gradpool._cli.export.command import export
from gradpool._server.parameter_server import coordinator_of
from gradpool._server.storage import checkpoint_file, files
from gradpool._server.storage.bucket.store import ObjectStore
from gradpool._training.elastic.shelf import shelf_at
from support import s3
from support.elastic_jobs import COUNT, FEATURES, SIZE, arbiter, die, gradient, momentum_sgd
from support.loader_jobs import build, check, one_process, train
from support.ranks import Died, Ranks

STORED = pathlib.Path(__file__).parents[1] / "stored" / "elastic-1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def saved_steps(path):
    return json.loads(checkpoint_file.peek(str(path)).manifest)["steps"]


def alone(checkpoint, hook=lambda where, opt: None, settings=None, **options):
    """A job of one rank, with a server of its own."""
    with arbiter() as (_, address):
        elastic = gp.Elastic(address, checkpoint=checkpoint, **settings or {})
        return train(hook, elastic=elastic, **options)


def stop_at(step, final=False):
    return lambda where, opt: (where, opt.steps) == ("step", step) and opt.stop(final=final)


@pytest.mark.parametrize(("dies_at", "resumes_at"), [(7, 5), (13, 10)])
def test_when_every_rank_has_died_the_same_script_resumes(path, dies_at, resumes_at):
    def work(rank, life):
        elastic = gp.Elastic(address, checkpoint=path, checkpoint_every=5, min_size=2)
        doomed = lambda _, opt: (life, opt.steps) == (0, dies_at) and die()  # noqa: E731
        return train(doomed, seed=life, elastic=elastic)

    with arbiter() as (server, address):
        with Ranks(2, work, 0) as ranks:
            assert all(isinstance(each, Died) for each in ranks.outcomes())
        coordinator_of(server).arbiter.founders = 3  # or two might finish before the third came
        with Ranks(3, work, 1) as ranks:
            check(runs := ranks.outcomes())
    assert {run.began for run in runs} == {resumes_at} and saved_steps(path) == 15
    tensors = safetensors.torch.load_file(path)
    assert torch.cat([tensors["weight"][0], tensors["bias"]]).tolist() == runs[0].weights.tolist()


@pytest.mark.parametrize("step", [8, 15], ids=["in mid-job", "at the end"])
def test_if_rank_zero_dies_while_saving_its_successor_saves_that_step(path, step):
    def work(_):
        def write(draft, arrays, manifest):
            original(draft, arrays, manifest)
            if (steps := json.loads(manifest)["steps"]) == step and sizes[-1] == 2 and not ranks[0]:
                die()
            saves.append(steps)

        def hook(where, opt):
            ranks.append(opt.rank)
            sizes.append(opt.world_size)

        original, checkpoint_file.write = checkpoint_file.write, write
        saves, ranks, sizes = [], [], []
        return train(hook, elastic=gp.Elastic(address, checkpoint=path, checkpoint_every=4)), saves

    with arbiter(founders=2) as (server, address), Ranks(2, work) as job:
        ((run, saves),) = (each for each in job.outcomes() if not isinstance(each, Died))
        assert not server.stats().elastic.lost_rank_zero
    check([run])
    assert saves == ([8, 12, 15] if step == 8 else [15]) and saved_steps(path) == 15


def test_ranks_that_share_no_disk_resume_from_the_newest_of_their_files(tmp_path):
    for rank, step in enumerate([3, 9]):
        alone(tmp_path / str(rank), stop_at(step))

    def work(rank):
        return train(seed=5, elastic=gp.Elastic(address, checkpoint=tmp_path / str(rank)))

    with arbiter(founders=3) as (_, address), Ranks(3, work) as ranks:
        check(runs := ranks.outcomes())
    assert [run.began for run in runs] == [9] * 3


def resumes_from(url):
    assert alone(url, stop_at(7)).steps == 7
    check([run := alone(url, seed=1)])
    assert run.began == 7 and alone(url).began == 15
    with tempfile.TemporaryDirectory() as folder:
        result = CliRunner().invoke(export, [url, file := f"{folder}/model.safetensors"])
        assert "tensors of step 15" in result.output
        assert safetensors.numpy.load_file(file)["bias"] == run.weights[-1]


def keeps_the_later_steps(place, owner, method):
    """The first saver is suspended just before it calls that method, while its successor saves."""
    shelf = shelf_at(place, lambda path: int(pathlib.Path(path).read_text()))
    original, suspended = getattr(owner, method), []

    def save(steps):
        shelf.put(steps, lambda draft: pathlib.Path(draft).write_text(str(steps)))

    def suspend(*arguments):
        if not suspended:
            suspended.append(True)
            save(20)
        return original(*arguments)

    save(5)
    with mock.patch.object(owner, method, suspend):
        save(10)
    save(15)
    with shelf.reading() as path:
        assert suspended and pathlib.Path(path).read_text() == "20" and shelf.steps() == 20


def resumes_from_a_bucket():
    with s3.server():
        resumes_from(f"s3://{s3.BUCKET}/job/run.safetensors")
        ObjectStore(f"s3://{s3.BUCKET}").put("copied", STORED)
        assert alone(f"s3://{s3.BUCKET}/copied").began == 7
        keeps_the_later_steps(url := f"s3://{s3.BUCKET}/other", ObjectStore, "put")
        assert len(ObjectStore(url).sizes("steps")) == 1


def test_a_checkpoint_may_be_a_file_url(tmp_path):
    resumes_from((path := tmp_path / "a b" / "run.safetensors").as_uri())
    assert saved_steps(path) == 15
    resumes_from(tmp_path.as_uri())


def test_a_rank_zero_that_was_suspended_in_a_save_does_not_replace_a_later_one(path):
    keeps_the_later_steps(str(path), os, "replace")
    assert list(path.parent.iterdir()) == [path]
    keeps_the_later_steps(path.parent.as_uri(), ObjectStore, "put")


def test_a_save_is_made_again_if_an_earlier_one_has_landed_on_it(path, monkeypatch):
    def overwrite(_):
        monkeypatch.undo()
        path.write_text("10")

    monkeypatch.setattr(files, "sync_directory", overwrite)
    shelf = shelf_at(str(path), lambda path: int(pathlib.Path(path).read_text()))
    shelf.put(20, lambda draft: pathlib.Path(draft).write_text("20"))
    assert path.read_text() == "20"


def test_a_job_that_one_rank_has_stopped_stays_so_until_it_is_given_other_epochs(path, caplog):
    def work(rank):
        def hook(where, opt):
            if (where, opt.steps, opt.rank) == ("after evaluate", 10, 1):
                opt.stop(final=True)

        return train(hook, elastic=gp.Elastic(address, checkpoint=path))

    with arbiter(founders=2) as (_, address), Ranks(2, work) as ranks:
        check(ranks.outcomes(), 10)
    for _ in range(2):
        check([run := alone(path, seed=1)], 10)
    assert not run.evaluated and "final=True) has ended the job" in caplog.text
    check([alone(path, seed=1, epochs=4)], 20)


@pytest.mark.parametrize("pause_at", [2, 3], ids=["after an epoch", "within one"])
def test_the_epochs_that_a_pause_leaves_empty_do_not_reach_the_checkpoint(path, pause_at):
    def life():
        model, adam, scheduler = build()
        elastic = gp.Elastic(address, checkpoint=path)
        with gradpool.torch.DistributedOptimizer(model, adam, elastic=elastic) as opt:
            loader = opt.loader(range(4), 2, epochs=4)
            for epoch in range(loader.epoch, 4):
                for _ in loader:
                    rates.append(adam.param_groups[0]["lr"])
                    if opt.steps + 1 == pause_at:
                        opt.stop()
                    opt.step()
                scheduler.step()
                if epoch == 3 and opt.steps == pause_at:  # early stopping, for want of progress
                    opt.stop(final=True)
        return opt.steps

    rates = []
    with arbiter() as (_, address):
        assert (life(), life()) == (pause_at, 8)
    assert rates == pytest.approx([0.05 * 0.95 ** (step // 2) for step in range(8)])


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("exits", [False, True], ids=["never closed", "sys.exit"])
def test_the_end_is_saved_however_a_script_ends_well(path, exits, stops):
    with arbiter() as (_, address), contextlib.suppress(SystemExit):
        elastic = gp.Elastic(address, checkpoint=path)
        opt = gp.DistributedOptimizer([np.zeros(1)], gp.optim.SGD(1), elastic=elastic)
        with opt if exits else contextlib.nullcontext():
            for _ in opt.batches(7, 1):
                opt.step([np.ones(1)])
                if stops and opt.steps == 3:
                    opt.stop(final=True)
            if exits:
                raise SystemExit(0)
        opt._loop.close(MemoryError())  # which saves nothing
    assert saved_steps(path) == (3 if stops else 7)


@pytest.mark.parametrize("breaks", [False, True])
def test_early_stopping_is_saved_by_a_script_that_never_closes(path, breaks):
    def life():
        model, elastic = torch.nn.Linear(1, 1), gp.Elastic(address, checkpoint=path)
        sgd = torch.optim.SGD(model.parameters(), 1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5)
        opt = gradpool.torch.DistributedOptimizer(model, sgd, elastic=elastic)
        loader, found = opt.loader(torch.ones(3, 1), 1, epochs=3), sgd.param_groups[0]["lr"]
        for epoch in range(loader.epoch, 3):
            for x in loader:
                model(x).sum().backward()
                opt.step()
            if epoch == 1:
                opt.stop(final=True)
                if breaks:
                    break
            scheduler.step()
        opt._loop.close(MemoryError())  # which saves nothing
        return found, opt.steps, model.bias.item()

    with arbiter() as (_, address):
        first = life()
    with arbiter() as (_, address):
        assert life() == (0.5 if breaks else 0.25, 6, first[2])


@pytest.mark.parametrize("epochs", [1, 9])
def test_a_finished_job_refuses_other_batches_whether_or_not_any_are_left(path, epochs):
    alone(path)
    with pytest.raises(gp.CheckpointError, match="15 steps into 35 rows in batches of 8"):
        alone(path, epochs=epochs, loading={"drop_last": True})


def test_a_job_of_two_phases_resumes_in_either_and_a_mere_load_forgets_neither(path):
    def life(phases, pause_at=None):
        weights, elastic = np.zeros(1), gp.Elastic(address, checkpoint=path)
        with gp.DistributedOptimizer([weights], gp.optim.SGD(1), elastic=elastic) as opt:
            for count in phases:
                for rows in opt.batches(count, 1):
                    opt.step([rows.astype(float)])
                    if opt.steps == pause_at:
                        return None
        return weights

    with arbiter() as (_, address):
        life([3, 8], 3), life([3, 8], 5), life([])
        with pytest.raises(gp.CheckpointError, match="5 steps into 8 rows"):
            life([3, 9])
        resumed = life([3, 8])
        path.unlink()
        assert resumed == life([3, 8])


def test_set_epoch_is_accepted_but_not_from_a_loop_that_begins_before_the_job(path):
    def life(epochs, begins=None):
        model, adam, _ = build()
        elastic = gp.Elastic(address, checkpoint=path)
        with gradpool.torch.DistributedOptimizer(model, adam, elastic=elastic) as opt:
            loader = opt.loader(range(4), 2, epochs=epochs)
            loader.sampler.set_epoch(loader.epoch if begins is None else begins)
            for _ in loader:
                opt.step()
        return opt.steps

    with arbiter() as (_, address):
        assert (life(1), life(2)) == (2, 4)
        with pytest.raises(ValueError, match=r"range\(loader.epoch"):
            life(3, begins=0)


@pytest.mark.slow
def test_a_checkpoint_may_be_in_a_bucket():
    s3.isolated(resumes_from_a_bucket)


def test_the_file_of_version_one_resumes(path):
    """It was written by `alone(path, stop_at(7, final=True))`."""
    shutil.copy(STORED, path)
    check([alone(path, seed=1)], 7)
    check([run := alone(path, seed=1, epochs=4)], 20)
    assert run.began == 7


def test_the_numpy_wrapper_resumes_in_a_loop_without_batches(path):
    sgd = gp.optim.SGD(0.05, momentum=0.9)
    with gp.DistributedOptimizer([np.zeros(1)], sgd) as order:
        batches = [(rows, order.step([None]))[0] for rows in order.batches(COUNT, SIZE)]

    def life(weights, crash_at):
        elastic = gp.Elastic(address, checkpoint=path, checkpoint_every=2)
        with gp.DistributedOptimizer([weights], sgd, elastic=elastic) as opt:
            for rows in batches[opt.steps :]:
                opt.step([gradient(weights, rows)])
                if opt.steps == crash_at:
                    raise MemoryError
        return weights

    with arbiter() as (_, address):
        with pytest.raises(MemoryError):
            life(np.ones(FEATURES), 5)
        assert saved_steps(path) == 4
        weights = life(np.zeros(FEATURES), None)
    np.testing.assert_allclose(weights, momentum_sgd(np.ones(FEATURES), 1))


def test_buffers_strides_and_half_types_come_back_as_they_were(path):
    def life():
        layers = torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3)
        model = torch.nn.Sequential(*layers).to(torch.bfloat16, memory_format=torch.channels_last)
        adam = torch.optim.Adam(model.parameters())
        steps = torch.optim.lr_scheduler.MultiStepLR(adam, [1])
        elastic = gp.Elastic(address, checkpoint=path)
        with gradpool.torch.DistributedOptimizer(model, adam, elastic=elastic) as opt:
            for _ in opt.batches(4, 2):
                model(torch.randn(2, 2, 3, 3).bfloat16()).square().sum().backward()
                opt.step()
                steps.step()
        return model.state_dict(), adam.state_dict()["state"], repr(steps.state_dict())

    with arbiter() as (_, address):
        first, second = life(), life()
    torch.testing.assert_close(first[:2], second[:2], rtol=0, atol=0)
    assert first[2] == second[2] and "Counter" in second[2]
    assert torch.equal(safetensors.torch.load_file(path)["0.weight"], first[0]["0.weight"])


def test_a_save_that_fails_is_logged_but_the_last_one_raises(path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def hook(where, opt):
        if opt.steps == 6:
            monkeypatch.setattr(safetensors.numpy, "save_file", full)

    with pytest.raises(gp.CheckpointError, match="No space left"):
        alone(path, hook, {"checkpoint_every": 5})
    assert "the job goes on" in caplog.text and saved_steps(path) == 5
    assert list(path.parent.iterdir()) == [path]


def test_one_rank_does_not_clear_away_the_draft_that_another_is_beginning(path, monkeypatch):
    make = tempfile.mkdtemp

    def make_and_be_interrupted(*arguments):
        monkeypatch.undo()
        made = make(*arguments)
        with files.drafted(str(path)):
            return made

    monkeypatch.setattr(tempfile, "mkdtemp", make_and_be_interrupted)
    with files.drafted(str(path)) as (_, publish):
        publish()
    assert list(path.parent.iterdir()) == [path]


def test_a_file_that_does_not_fit_is_refused_and_kept(path):
    alone(path, stop_at(7), {"job": "first"})
    original = path.read_bytes()

    def refused(message, call):
        before = path.read_bytes()
        with pytest.raises(gp.CheckpointError, match=message):
            call()
        assert path.read_bytes() == before

    def wrap(model, optimizer, carry):
        with arbiter() as (_, address):
            elastic = gp.Elastic(address, checkpoint=path)
            gradpool.torch.DistributedOptimizer(model, optimizer, elastic=elastic, carry=carry)

    refused("of the job 'first'", lambda: alone(path, settings={"job": "second"}))
    refused("batches of 8, with seed=0", lambda: alone(path, loading={"seed": 1}))
    model, other = build()[0], torch.nn.Linear(4, 1)
    sgd, adam = torch.optim.SGD(model.parameters()), torch.optim.AdamW(other.parameters())
    refused("has AdamW and carries", lambda: wrap(model, sgd, []))
    decay = torch.optim.lr_scheduler.ExponentialLR(adam, 0.9)
    refused("is float64 of shape", lambda: wrap(other, adam, [decay]))

    path.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    refused("checksum does not match", lambda: alone(path))
    checkpoint_file.write(str(path), {}, '{"kind": "elastic job", "version": 2}')
    refused("upgrade gradpool", lambda: alone(path))
    (server := gp.ParameterServer()).initialize([np.ones(1)])
    server.save(path)
    refused("perhaps a server's", lambda: alone(path))
    safetensors.numpy.save_file({"weight": np.ones(1)}, path)
    refused("not a gradpool checkpoint", lambda: alone(path))
    with pytest.raises(gp.CheckpointError, match="cannot write"):
        alone(path.parent / "missing" / "run.safetensors")
    for url in "ftp://host/file", "file://relative", "s3:///x":
        with pytest.raises(ValueError, match=url):
            alone(url)
    with pytest.raises(ValueError, match="no effect without checkpoint="):
        gp.Elastic("127.0.0.1:1", checkpoint_every=5)


def test_a_job_that_has_stopped_saves_what_one_process_has_by_then(path):
    alone(path, stop_at(7))
    tensors = safetensors.numpy.load_file(path)
    np.testing.assert_allclose([*tensors["weight"][0], *tensors["bias"]], one_process(7)[0])


def test_export_writes_what_the_module_loads_and_a_server_names_that_remedy(path):
    run, model, file = alone(path), build()[0], path.with_name("model.safetensors")
    for source in str(path), path.as_uri():
        result = CliRunner().invoke(export, [source, str(file)])
        assert result.exit_code == 0 and "tensors of step 15" in result.output
    model.load_state_dict(safetensors.torch.load_file(file))
    assert torch.cat([model.weight[0], model.bias]).tolist() == run.weights.tolist()
    with pytest.raises(gp.CheckpointError, match=r"an elastic job's.*gradpool export"):
        gp.ParameterServer.load(path)

    original = path.read_bytes()
    path.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    assert "checksum does not match" in CliRunner().invoke(export, [str(path), str(file)]).output

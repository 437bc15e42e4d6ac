"""A DiLoCo job needs no flag on its server, and a newcomer that does not fit is refused alone."""

import shutil

import pytest
import torch
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from gradpool.torch._diloco.enrolment import Enrolment
from support.diloco import PLAIN, counters, run, served, together, values
from support.disk import finish_checkpoints
from support.ranks import reserved_address
from support.servers import eventually, f32


def tuned(server, base, worker_id=None, **options):
    """A frozen number and a trained one, which each inner step lowers by 1."""
    model = nn.ParameterList([torch.tensor([base]), torch.zeros(1)])
    model[0].requires_grad_(False)
    model[1].grad = torch.ones(1)
    inner = optim.SGD([model[1]], 1)
    options = {"sync_every": 1, "outer_optimizer": PLAIN} | options
    return model, gpt.DiLoCo(model, inner, server, worker_id, **options)


def after_a_kill(server, folder, journal, work):
    """The server that resumes from the files which `work(address)` leaves."""
    (live := folder / "live").mkdir()
    with gp.serve(server, checkpoint=live / "job", journal=journal) as endpoint:
        work(endpoint.address)
        if not journal:
            server.save(live / "job")
        finish_checkpoints()
        shutil.copytree(live, folder / "copy")
    return gp.ParameterServer.load(folder / "copy" / "job")


@pytest.mark.parametrize("ready_clients", [False, True])
def test_the_first_worker_makes_a_missing_quorum_all(rig, ready_clients):
    rig.start()
    targets = [rig.client(n) if ready_clients else rig.target() for n in range(2)]
    (first, a), (second, b) = counters(targets[0]), counters(targets[1], slope=3.0)
    together(rig, lambda: a.step(weight=900), lambda: b.step(weight=100))
    assert values(first) == values(second) == pytest.approx([-1.2])


def test_a_quorum_of_one_that_was_given_stays():
    server = gp.ParameterServer(expected_updates_per_round=1)
    counters(server)[1].close()
    assert server.stats().settings["expected_updates_per_round"] == 1


def test_a_worker_does_not_change_the_quorum_under_other_clients(rig):
    rig.start({"0": f32(0)}, optimizer=PLAIN)
    client = rig.client(0)
    client.push_gradients({"0": f32(1)})
    with pytest.raises(ValueError, match="each push of worker 0 as a step"):
        counters(rig.target())
    assert client.push_pull({"0": f32(1)})["0"] == -2


def test_shards_without_a_number_of_workers_are_refused():
    with pytest.raises(ValueError, match="--workers N"):
        counters([gp.ParameterServer(), gp.ParameterServer()], size=2)


@pytest.mark.parametrize("journal", [False, True])
def test_a_restart_keeps_the_quorum_the_name_and_what_the_job_began_with(tmp_path, journal):
    def work(address):
        with tuned(address, 1.0, job="first")[1] as opt:
            opt.step()

    resumed = after_a_kill(gp.ParameterServer(), tmp_path, journal, work)
    assert resumed.stats().settings["expected_updates_per_round"] == "all"
    with pytest.raises(ValueError, match="job 'first', not 'second'"):
        tuned(resumed, 1.0, job="second")
    with pytest.raises(ValueError, match="frozen '0' is not what the server's job began with"):
        tuned(resumed, 2.0)
    assert values(tuned(resumed, 1.0)[0]) == [1, -1]


def test_the_name_comes_from_the_environment_and_is_checked(monkeypatch):
    server = gp.ParameterServer()
    monkeypatch.setenv("GRADPOOL_JOB", "first")
    counters(server)[1].close()
    monkeypatch.setenv("GRADPOOL_JOB", "second")
    with pytest.raises(ValueError, match="job 'first', not 'second'"):
        counters(server)
    with pytest.raises(ValueError, match="printable"):
        counters(server, job="\x1b[2J")
    counters(server, job="first")[1].close()


@pytest.mark.parametrize("why", ["not stepped", "same name", "given its model"])
def test_other_frozen_weights_give_way_where_the_job_is_known_to_be_the_same(why):
    server, job = gp.ParameterServer(), "named" if why == "same name" else None
    if why == "given its model":
        server.initialize({"0": f32(1), "1": f32(0)})
    with tuned(server, 1.0, job=job)[1] as opt:
        run(opt, why != "not stepped")
    assert values(tuned(server, 2.0, job=job)[0])[0] == 1


def test_a_worker_that_came_beside_the_first_hands_back_what_the_job_began_with(monkeypatch):
    apply = Enrolment.apply

    def overtaken(self, core):
        monkeypatch.undo()
        apply(self, core)
        tuned(address, 1.0)[1].close()

    with reserved_address() as address:
        with gp.serve(gp.ParameterServer(), address):
            monkeypatch.setattr(Enrolment, "apply", overtaken)
            _, survivor = tuned(address, 1.0)
            survivor.step()
        with gp.serve(gp.ParameterServer(), address):
            survivor.close()
            with pytest.raises(ValueError, match="began with"):
                tuned(address, 2.0)


def test_a_newcomer_cannot_vouch_for_itself_by_naming_the_job():
    server = gp.ParameterServer()
    with tuned(server, 1.0)[1] as opt:
        opt.step()
    with pytest.raises(ValueError, match="began with"):
        tuned(server, 2.0, job="second")
    tuned(server, 1.0, job="first")[1].close()


def test_another_base_is_refused_even_by_a_named_job_that_has_not_stepped():
    server = gp.ParameterServer()
    server.initialize({"1": f32(0)})
    tuned(server, 1.0, share_frozen=False, job="job")[1].close()
    with pytest.raises(ValueError, match="base model differs from the job's in '0'"):
        tuned(server, 2.0, share_frozen=False, job="job")
    tuned(server, 1.0, share_frozen=False)[1].close()


@pytest.mark.parametrize("stranger", ["name", "frozen", "shape"])
def test_a_stranger_takes_no_workers_id_and_leaves_its_own_model_alone(rig, stranger):
    rig.start()
    model, opt = tuned(rig.target(), 1.0, 0, job="ours")
    opt.step()
    with pytest.raises(ValueError):
        if stranger == "shape":
            counters(rig.target(), 0, size=3)
        else:
            tuned(rig.target(), 2.0, 0, job="theirs" if stranger == "name" else None)
    opt.step()
    assert values(model) == [1, -2]


@pytest.mark.parametrize("weights", [(100, None), (None, 100)])
def test_a_newcomer_that_weighs_otherwise_is_refused_even_if_it_pushes_first(rig, weights):
    server = rig.start()
    members = [counters(rig.target())[1] for _ in range(2)]
    steps = [lambda opt=opt: opt.step(weight=weights[0]) for opt in members]
    together(rig, *steps)
    with (
        pytest.raises(ValueError, match="all workers or on none"),
        counters(rig.target())[1] as newcomer,
    ):
        try:
            newcomer.step(weight=weights[1])
        finally:
            newcomer.leave()
    together(rig, *steps)
    assert served(server) == [-2]


def test_a_sync_that_waits_long_logs_for_whom(rig, monkeypatch, caplog):
    monkeypatch.setattr("gradpool._base.long_wait.FIRST_SECONDS", 0.05)
    rig.start()
    (_, waiting), (_, slow) = counters(rig.target(), 0), counters(rig.target(), 7)
    stepping = rig.background(waiting.step)
    loggers = {"gradpool.server"} | ({"gradpool.client"} if rig.transport != "local" else set())

    def heard():
        said = [r for r in caplog.records if "waits for worker 7" in r.getMessage()]
        return {r.name for r in said if r.levelname == "WARNING"} == loggers

    eventually(heard)
    slow.step()
    stepping.result(60)

"""An elastic job and its server: names, a job whose ranks have all died, and `gradpool run`."""

import signal

import numpy as np
import pytest

import gradpool as gp
from gradpool._protocol.elastic import Application, RankReport
from gradpool._server.net.arbiter import Arbiter
from support.elastic_jobs import arbiter
from support.processes import gradpool as command

SGD = gp.optim.SGD(1.0)


def train(address, steps, **settings):
    weights, elastic = np.zeros(1), gp.Elastic(address, timeout=60, **settings)
    with gp.DistributedOptimizer([weights], SGD, elastic=elastic) as opt:
        for _ in opt.batches(10, 1):
            if opt.steps == steps:
                raise KeyError
            opt.step([np.ones(1)])
    return weights.item()


@pytest.mark.parametrize("died_at", [0, 4])
def test_a_job_whose_ranks_have_all_died_begins_again_from_nothing(died_at, caplog):
    with arbiter() as (_, address):
        with pytest.raises(KeyError):
            train(address, died_at)
        assert train(address, None) == -10
    assert "it begins again from step 0" in caplog.text


class Rank:
    """Reports to an arbiter by hand."""

    def __init__(self, judge, id, name=""):
        self._judge = judge
        self.report = RankReport(id, "host", 1, 1, 10.0, False, "new", 0, name=name)

    def apply(self):
        self.report.application = Application()
        view = self.speak()
        if view.generation not in (None, self.report.generation):
            self.report.generation, self.report.application = view.generation, None
        return view

    def speak(self, **changes):
        for field, value in changes.items():
            setattr(self.report, field, value)
        return self._judge.hear(self.report, self)


@pytest.fixture
def judge():
    made = Arbiter()
    made.grace = 0
    return made


def test_a_member_that_was_only_cut_off_wins_over_the_job_that_began_again(judge):
    old, new = Rank(judge, "old"), Rank(judge, "new")
    old.apply()
    old.speak(standing="member", steps=1000)
    judge.hung_up(old)
    assert new.apply().generation.members == ["new"]
    new.speak(standing="member", steps=5)
    assert not old.speak().excluded
    assert new.speak().excluded
    assert judge.stats().steps == 1000


def test_of_two_jobs_that_come_together_one_is_refused(judge):
    judge.founders = 2
    first, stranger, second = Rank(judge, "1", "a"), Rank(judge, "2", "b"), Rank(judge, "3", "a")
    assert first.apply().generation is stranger.apply().generation is None
    assert second.apply().generation.members == ["1", "3"]
    assert stranger.apply().misfit


def test_after_a_restart_the_name_is_the_members_whoever_reports_first(judge):
    member = Rank(judge, "member", "ours")
    member.apply()
    restarted = member._judge = Arbiter()
    stranger = Rank(restarted, "stranger", "theirs")
    assert not stranger.apply().refusal
    assert not member.speak(standing="member").refusal
    assert "job 'ours', not 'theirs'" in stranger.apply().refusal


def test_a_member_that_reports_late_takes_the_name_back_from_a_stranger(judge):
    member = Rank(judge, "member", "ours")
    member.apply()
    restarted = member._judge = Arbiter()
    restarted.grace = 0
    stranger = Rank(restarted, "stranger", "theirs")
    assert stranger.apply().generation
    assert member.speak(standing="member", steps=5000).generation
    assert stranger.apply().misfit


def test_newcomers_wait_for_their_min_size_without_halting_the_job(judge):
    member, first, second = (Rank(judge, id) for id in ("member", "first", "second"))
    member.apply()
    first.report.min_size = second.report.min_size = 3
    first.apply()
    assert not member.speak(standing="member").newcomers
    assert member.apply().generation.members == ["member"]
    second.apply()
    assert member.speak().newcomers
    assert len(member.apply().generation.members) == 3


def test_a_server_keeps_the_first_name(monkeypatch):
    with arbiter() as (_, address):
        monkeypatch.setenv("GRADPOOL_JOB", "first")
        assert train(address, None) == -10
        with pytest.raises(ValueError, match="job 'first', not 'second'"):
            train(address, None, job="second")
        assert train(address, None) == -10


SCRIPT = """
import os, sys, numpy as np, gradpool as gp
with gp.DistributedOptimizer([np.zeros(1)], gp.optim.SGD(1.0), elastic=gp.Elastic()) as opt:
    size = opt.world_size
    for rows in opt.batches(12, 2):
        opt.step([np.ones(1)])
        if (opt.steps, opt.rank) == (int(sys.argv[1]), 0) and not os.path.exists(sys.argv[2]):
            open(sys.argv[2], "w").close()
            os.kill(os.getpid(), 9)
print(size, os.environ["GRADPOOL_SERVER"])
"""


@pytest.fixture
def launch(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)

    def launch(*flags, die_at=-1):
        return command("run", "--elastic", *flags, "-n", 2, script, die_at, tmp_path / "died")

    return launch


@pytest.mark.parametrize("by", ["flag", "variable"])
@pytest.mark.slow
def test_gradpool_run_joins_the_server_that_is_named(launch, monkeypatch, by):
    with arbiter() as (server, address):
        train(address, None)  # an earlier job
        if by == "variable":
            monkeypatch.setenv("GRADPOOL_SERVER", address)
        done = launch("--server", address) if by == "flag" else launch()
        assert (done.returncode, done.stdout.splitlines()) == (0, [f"2 {address}"] * 2)
        assert server.stats().elastic.steps == 6


def test_gradpool_run_prints_its_own_servers_address_and_outlasts_rank_zero(launch):
    done = launch(die_at=5)
    assert done.returncode == 0, done.stderr
    assert f"server is at {done.stdout.split()[1]}" in done.stderr
    assert signal.strsignal(signal.SIGKILL) in done.stderr


def test_gradpool_run_fails_if_rank_zero_dies_after_the_last_step(launch):
    done = launch(die_at=6)
    assert done.returncode == 1 and "rank 0 died after the last step" in done.stderr


def test_an_earlier_jobs_end_does_not_keep_a_rank_from_being_replaced(tmp_path):
    (script := tmp_path / "train.py").write_text("raise SystemExit(7)")
    with arbiter() as (_, address):
        train(address, None)
        done = command("run", "--elastic", "--server", address, "-n", 1, script)
    assert (done.returncode, done.stderr.count("replacing it")) == (7, 3)


def test_a_server_needs_elastic():
    done = command("run", "--server", "127.0.0.1:1", "-n", 1, __file__)
    assert (done.returncode, done.stderr) == (2, "Error: --server needs --elastic\n")

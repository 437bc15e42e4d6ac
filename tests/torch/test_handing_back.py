"""A wrapper never gives up its model for the older one of a server that was replaced."""

import contextlib
import datetime
import shutil

import numpy as np
import pytest

import gradpool as gp
from support import diloco
from support.diloco import PLAIN, run, served, values
from support.disk import finish_checkpoints
from support.ranks import reserved_address, run_threads
from support.servers import Rig, eventually, f32

REPLACEMENTS = ["empty", "initialised", "old file", "old journal"]


@pytest.fixture
def counters():
    """Abandons its workers in the end, or each would wait at the exit for a server that is gone."""
    made = []

    def make(*arguments, **options):
        made.append(diloco.counters(*arguments, **options))
        return made[-1]

    yield make
    for _, opt in made:
        opt.__exit__(RuntimeError, RuntimeError("the test has ended"), None)


class Host(contextlib.ExitStack):
    """One address, whose server can be replaced."""

    def __init__(self, folder, **settings):
        super().__init__()
        self.address = self.enter_context(reserved_address())
        self._live, self._backup, self._settings = folder / "live", folder / "backup", settings
        self._live.mkdir(parents=True)
        self._start(gp.ParameterServer(**settings), self._live / "job")

    def back_up(self):
        finish_checkpoints()
        shutil.copytree(self._live, self._backup)
        self.server.save(self._backup / "plain")

    def replace(self, kind):
        self._endpoint.close()
        if kind == "old journal":
            return self._start(gp.ParameterServer.load(self._backup / "job"), self._backup / "job")
        if kind == "old file":
            return self._start(gp.ParameterServer.load(self._backup / "plain"), None)
        server = gp.ParameterServer(**self._settings)
        if kind == "initialised":
            server.initialize({n: a * 0 + 99 for n, a in self.server.snapshot().items()})
        self._start(server, self._live / "second")

    def resumed(self):
        """What a kill of the replacement would leave."""
        finish_checkpoints()
        shutil.copytree(self._live, self._backup, dirs_exist_ok=True)
        return gp.ParameterServer.load(self._backup / "second")

    def _start(self, server, checkpoint):
        self.server = server
        self._endpoint = self.enter_context(gp.serve(server, self.address, checkpoint=checkpoint))


@pytest.mark.parametrize("fragments", [1, 2])
@pytest.mark.parametrize("kind", REPLACEMENTS)
def test_diloco_goes_on_as_if_nothing_had_happened(counters, tmp_path, kind, fragments):
    options = {"size": 2, "sync_every": 4, "fragments": fragments}
    unbroken, reference = counters(gp.ParameterServer(), **options)
    run(reference, 22)
    with Host(tmp_path) as host:
        model, opt = counters(host.address, **options)
        run(opt, 4)
        host.back_up()
        run(opt, 11)
        host.replace(kind)
        run(opt, 7)
        assert (values(model), opt.dropped_syncs) == (values(unbroken), 0)
        opt.leave()
        assert counters(host.address, **options)[1].steps == 22


def test_by_the_clock_no_step_is_lost(counters, tmp_path):
    with Host(tmp_path) as host:
        model, opt = counters(host.address, sync_every=datetime.timedelta(microseconds=1))
        with opt:
            run(opt, 5)
            opt.sync()
            host.replace("initialised")
            run(opt, 5)
        assert values(model) == served(host.server) == [-10]


@pytest.mark.parametrize("fresh_steps", [0, 2])
@pytest.mark.parametrize("fragments", [1, 2])
def test_a_fresh_worker_that_comes_first_gives_way(counters, tmp_path, fresh_steps, fragments):
    options = {"size": 2, "sync_every": 2, "fragments": fragments}
    with Host(tmp_path) as host:
        _, survivor = counters(host.address, 0, **options)
        run(survivor, 20)
        survivor.sync()
        host.replace("empty")
        fresh_model, fresh = counters(host.address, 1, slope=-50.0, **options)
        run(fresh, fresh_steps)
        survivor.close()
        assert served(host.server) == served(host.resumed()) == [-20, -20]
        run(fresh, 2 // fragments)  # whose drift is from another model
        assert (values(fresh_model), fresh.dropped_syncs) == ([-20, -20], 1)
        assert served(host.server) == [-20, -20]


def test_a_round_that_is_open_on_the_older_model_is_void(counters, tmp_path):
    with Host(tmp_path, num_nodes=2) as host, Rig("tcp") as rig:
        _, survivor = counters(host.address, 0)
        counters(host.address, 1)[1].close()
        run(survivor, 5)
        host.replace("empty")
        fresh_model, fresh = counters(host.address, 1, slope=-50.0)
        stepping = rig.background(fresh.step)
        eventually(host.server.pending_updates_count)
        survivor.sync()
        stepping.result(60)
        assert values(fresh_model) == served(host.server) == served(host.resumed()) == [-5]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_furthest_wins_whoever_comes_first(tmp_path, order):
    with Host(tmp_path, expected_updates_per_round=1) as host:
        host.server.initialize([f32(0)])
        config = gp.AsyncSGDConfig(1.0, momentum=0)
        workers = [gp.AsyncSGD(config, node, host.address) for node in range(2)]
        workers[0].step([f32(1)])
        for _ in range(3):
            workers[1].step([f32(1)])
        furthest = workers[1].get_parameters()
        host.replace("initialised")
        for node in order:
            workers[node].step([f32(1)])
        assert served(host.server) == furthest == workers[1].get_parameters()
        assert host.server.current_round() == 4


def test_the_momentum_of_an_old_file_is_not_applied_to_the_newer_model(tmp_path):
    with Host(tmp_path) as host:
        host.server.initialize([f32(0)])
        worker = gp.AsyncSGD(gp.AsyncSGDConfig(1.0, momentum=0.5), 0, host.address)
        worker.step([f32(1)])
        host.back_up()
        for _ in range(60):
            worker.step([f32(0)])
        host.replace("old file")
        for _ in range(3):
            worker.step([f32(0)])
        assert served(host.server) == [-2]


def test_a_server_that_is_further_keeps_its_model(tmp_path):
    with Host(tmp_path, expected_updates_per_round=1) as host:
        host.server.initialize([f32(0)])
        config = gp.AsyncSGDConfig(1.0, momentum=0)
        behind, ahead = (gp.AsyncSGD(config, node, host.address) for node in range(2))
        for _ in range(3):
            ahead.step([f32(1)])
        host.back_up()
        host.replace("old file")
        behind.step([f32(1)])
        assert behind.get_parameters() == served(host.server) == [-3]


def test_a_restart_that_another_call_of_the_client_met_is_not_overlooked(counters, tmp_path):
    with Host(tmp_path) as host, gp.ParameterServerClient(host.address, 0) as client:
        model, opt = counters(client)
        run(opt, 3)
        host.replace("initialised")
        with pytest.raises(gp.ServerRestartedError):
            client.get_server_stats()
        opt.step()
        assert values(model) == served(host.server) == [-4]


def test_a_survivor_keeps_its_model_from_a_server_that_another_job_has_taken(counters, tmp_path):
    with Host(tmp_path) as host:
        model, survivor = counters(host.address, job="ours")
        run(survivor, 3)
        host.replace("empty")
        counters(host.address, job="theirs")[1].close()
        with pytest.raises(ValueError, match="'theirs', not 'ours'"):
            survivor.step()
        assert (values(model), served(host.server)) == ([-4], [0])


@pytest.mark.parametrize("steps", [1, 9], ids=["behind", "ahead"])
def test_a_leftover_worker_and_another_jobs_checkpoint_leave_each_other_alone(
    counters, tmp_path, steps
):
    with Host(tmp_path) as host:
        with counters(host.address, slope=2.0)[1] as finished:
            run(finished, 5)
        host.back_up()
        host.replace("empty")
        model, leftover = counters(host.address)
        run(leftover, steps)
        host.replace("old journal")
        with pytest.raises(ValueError, match="another job's checkpoint"):
            leftover.step()
        assert (values(model), served(host.server)) == ([-steps - 1], [-10])


def test_a_worker_that_joined_a_replacement_belongs_to_the_job_that_was_handed_back(
    counters, tmp_path
):
    with Host(tmp_path) as host:
        _, survivor = counters(host.address, 0)
        run(survivor, 5)
        host.replace("empty")
        model, fresh = counters(host.address, 1)
        survivor.close()
        fresh.sync()
        host.back_up()
        host.replace("old file")
        fresh.step()
        assert values(model) == served(host.server) == [-6]


@pytest.mark.parametrize("kind", REPLACEMENTS)
@pytest.mark.parametrize("strategy", ["parameter_server", "asynchronous"])
def test_the_ranks_lose_only_the_step_that_met_the_restart(tmp_path, kind, strategy):
    size = 2 if strategy == "parameter_server" else 1

    def rank(group):
        weights = {"w": np.zeros(1)}
        with (
            gp.ParameterServerClient(host.address, group.rank) as client,
            gp.DistributedOptimizer(weights, PLAIN, strategy, group=group, server=client) as opt,
        ):
            for step in range(8):
                group.barrier()
                if group.rank == 0 and step in (2, 5):
                    host.back_up() if step == 2 else host.replace(kind)
                group.barrier()
                # An old journal goes on with the same run. So a rank that came only after the other
                # had handed the model back would see no restart, and its step would rightly count.
                if step == 5 and kind == "old journal" and size > 1:
                    with pytest.raises(gp.ServerRestartedError):
                        client.get_server_stats()
                    group.barrier()
                opt.step({"w": np.ones(1)})
        return weights["w"].item()

    with Host(tmp_path, num_nodes=size) as host:
        assert run_threads(size, rank) == [-7] * size


@pytest.mark.parametrize("kinds", [("empty", None), ("old file", "empty"), ("empty", "empty")])
def test_shards_get_their_parts_back(counters, tmp_path, kinds):
    with Host(tmp_path / "0", num_nodes=1) as a, Host(tmp_path / "1", num_nodes=1) as b:
        model, opt = counters([a.address, b.address], size=4, sync_every=1)
        opt.step()
        a.back_up()
        run(opt, 3)
        for host, kind in zip((a, b), kinds, strict=True):
            if kind:
                host.replace(kind)
        run(opt, 2)
        assert values(model) == served(a.server) + served(b.server) == [-6] * 4

"""Bad input, dying ranks and restarting servers under DistributedOptimizer."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

import gradpool as gp
from gradpool._collective import communicator_of
from gradpool._update.stepper import Stepper
from support.ranks import CONTEXT, Ranks, reserved_address, run_ranks, run_threads, thread_outcomes
from support.servers import eventually, f32
from support.training import SERVED, STRATEGIES, SYNCHRONOUS, two_hosts

SGD = gp.optim.SGD(1, momentum=0.5)

BAD_STEPS = [
    ({"gradients": {"w": f32(np.nan)}}, gp.NonFiniteError, "'w' from (rank|worker) 1"),
    ({"gradients": {"w": np.array([1e300])}}, gp.NonFiniteError, "'w' from (rank|worker) 1"),
    ({"gradients": {"w": f32(1, 2)}}, gp.TensorMismatchError, "'w' from rank 1 has shape"),
    ({"gradients": {"v": f32(1)}}, gp.TensorMismatchError, "'v' from rank 1"),
    ({"gradients": f32(1)}, TypeError, "must be a mapping"),
    ({"weight": -1}, ValueError, "weight"),
    ({"optimizer": "adam"}, TypeError, "optimizer"),
    ({"optimizer": gp.optim.Adam()}, ValueError, "first step with SGD"),
]


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_one_ranks_bad_step_raises_on_all_and_changes_nothing(strategy):
    def work(group):
        parameters, good = {"w": f32(0)}, {"gradients": {"w": f32(1)}}
        with gp.DistributedOptimizer(parameters, SGD, strategy, group=group) as opt:
            if group.rank != 0:  # which waits in join(), undisturbed
                opt.step(**good)
                for bad, kind, message in BAD_STEPS:
                    with pytest.raises(kind, match=message):
                        opt.step(**good | (bad if group.rank == 1 else {}))
                    assert parameters["w"] == -1
                opt.step(**good)
        return parameters["w"].item(), opt.state_dict()["state"]["w"]["step"]

    assert run_threads(3, work, hosts=two_hosts(3)) == [(-2.5, 2)] * 3


def test_a_bad_asynchronous_step_raises_on_its_own_rank_alone():
    def work(group):
        parameters, good = {"w": f32(0)}, {"gradients": {"w": f32(1)}}
        with gp.DistributedOptimizer(
            parameters, gp.optim.SGD(1), "asynchronous", group=group
        ) as opt:
            opt.step(**good)
            for bad, kind, message in BAD_STEPS * group.rank:
                with pytest.raises(kind, match=message):
                    opt.step(**good | bad)
        return parameters["w"].item()

    assert run_threads(2, work) == [-1.5, -1.5]  # the later step is damped by half


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_ranks_bad_construction_or_state_raises_on_all_and_spares_the_group(strategy):
    frozen, tied = np.broadcast_to(f32(0), (1,)), f32(0)
    cases = [
        (
            {"parameters": {"w": f32(0, 0)}},
            gp.TensorMismatchError,
            r"'w' is float32 of shape \(2,\)",
        ),
        ({"parameters": {"w": frozen}}, ValueError, "read-only"),
        ({"parameters": {"w": tied, "v": tied}}, ValueError, "share memory"),
        ({"buffers": ["w"]}, gp.TensorMismatchError, "'w' is a buffer in rank 1"),
        ({"clip_grad_norm": 1}, gp.TensorMismatchError, "clip_grad_norm=1.0"),
        ({"strategy": "ring"}, ValueError, "'all_reduce', .* not 'ring'"),
        ({"compression": "zip"}, ValueError, "zip"),
        ({"optimizer": {}}, gp.TensorMismatchError, "no entry for 'w'"),
    ]

    def work(group):
        good = {"parameters": {"w": f32(0)}, "optimizer": SGD, "strategy": strategy, "group": group}
        for bad, kind, message in cases:
            with pytest.raises(kind, match=message):
                gp.DistributedOptimizer(**good | (bad if group.rank else {}))
        with gp.DistributedOptimizer(**good) as opt:
            wide = {"optimizer": "SGD", "step": 1, "momentum_buffer": f32(1, 2)}
            for state in (
                None,
                {"state": {"w": {}}},
                {"state": {"w": wide}},
                {"state": {"v": wide}},
            ):
                with pytest.raises(ValueError, match=r"state|shape"):
                    opt.load_state_dict(state if group.rank else {"state": {}})
            if group.rank == 0:
                with pytest.raises(gp.TensorMismatchError, match=r"rank 1 is in join\(\)"):
                    opt.load_state_dict({"state": {}})
            else:
                with pytest.raises(gp.TensorMismatchError, match="rank 0 is in load_state_dict"):
                    opt.join()

    run_threads(2, work)


@pytest.mark.parametrize("strategy", ["all_reduce", "hierarchical"])
@pytest.mark.parametrize(
    "option", [{"server": "127.0.0.1:1"}, {"compression": "fp16"}, {"staleness": gp.Staleness(1)}]
)
def test_server_options_are_refused_by_the_collective_strategies(strategy, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}= does not apply"):
        gp.DistributedOptimizer([f32(0)], SGD, strategy, **option)


@pytest.mark.parametrize(
    ("strategy", "settings", "message"),
    [
        ("parameter_server", {"num_nodes": 3}, "num_nodes=3"),
        ("parameter_server", {"num_nodes": 2, "expected_updates_per_round": 1}, "quorum of 1"),
        ("parameter_server", {"num_nodes": 2}, "clip_grad_norm=None"),
        ("asynchronous", {"num_nodes": 2}, "quorum of 2"),
        ("asynchronous", {"num_nodes": 1}, "num_nodes=1"),
        ("asynchronous", {"clip_grad_norm": 2}, "clip_grad_norm=2"),
    ],
)
def test_a_server_that_contradicts_the_strategy_is_refused_untouched(strategy, settings, message):
    server = gp.ParameterServer(**settings)

    def work(group):
        with pytest.raises(ValueError, match=message):
            gp.DistributedOptimizer(
                [f32(0)], SGD, strategy, group=group, server=server, clip_grad_norm=1
            )

    run_threads(2, work)
    assert server.stats().num_parameters == 0


@pytest.mark.parametrize("strategy", SERVED)
def test_a_staleness_limit_over_shards_is_refused_before_they_are_initialised(strategy):
    shards = [gp.ParameterServer(), gp.ParameterServer()]
    with pytest.raises(ValueError, match=r"Staleness\(limit=None\)"):
        gp.DistributedOptimizer(
            [f32(0, 0)], SGD, strategy, server=shards, staleness=gp.Staleness(1)
        )
    assert [shard.stats().num_parameters for shard in shards] == [0, 0]


def test_ranks_with_different_servers_or_buffers_are_refused():
    def work(group):
        server = gp.ParameterServer(num_nodes=2)
        server.initialize([f32(0)])
        for buffers, message in (([], "different servers"), (["0"], "'0' is a buffer")):
            with pytest.raises(ValueError, match=message):
                gp.DistributedOptimizer(
                    [f32(0)], SGD, "parameter_server", group=group, server=server, buffers=buffers
                )

    run_threads(2, work)


@pytest.mark.parametrize("pending", [0, 1])
@pytest.mark.parametrize("settings", [{"num_nodes": 2}, {"expected_updates_per_round": "all"}])
def test_a_job_goes_on_from_one_that_died_between_its_pushes(settings, pending):
    server = gp.ParameterServer(**settings)
    server.initialize([f32(0)])
    size = settings.get("num_nodes", 3)  # an elastic server still counts a third rank as a member
    earlier = [gp.ParameterServerClient(server, rank) for rank in range(size)]
    earlier[pending].push_gradients([f32(8)], optimizer=gp.optim.SGD(1))
    for client in earlier:
        client.close()

    def work(group):
        parameters = [f32(5)]
        with gp.DistributedOptimizer(
            parameters, gp.optim.SGD(1), "parameter_server", group=group, server=server
        ) as opt:
            opt.step([f32(2 * group.rank)])
        return parameters[0].item()

    assert run_threads(2, work) == [-9, -9]


def test_a_server_that_goes_for_good_is_reported_on_every_rank():
    def work(rank, address):
        with (
            gp.Group(rank, 2, address, connect_timeout=3) as group,
            gp.DistributedOptimizer(
                [f32(0)], SGD, "parameter_server", group=group, server=endpoint.address
            ) as opt,
        ):
            endpoint.close()
            opt.step([f32(1)])

    with reserved_address() as own, gp.serve(gp.ParameterServer(num_nodes=2), own) as endpoint:
        assert [type(error) for error in thread_outcomes(2, work)] == [
            gp.ServerUnavailableError
        ] * 2


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_leaving_by_an_exception_names_the_rank_to_the_others(strategy, culprit):
    def work(rank, address):
        with gp.Group(rank, 3, address) as group:
            try:
                with gp.DistributedOptimizer([f32(0)], SGD, strategy, group=group) as opt:
                    opt.step([f32(1)])
                    if rank == culprit:
                        raise KeyError("no more data")
                    while rank != 2:  # which goes on to join
                        opt.step([f32(0)])
            except KeyError:
                return None

    outcomes = thread_outcomes(3, work)
    assert outcomes.pop(culprit) is None
    for error in outcomes:
        assert isinstance(error, gp.WorkerLostError) and error.worker_ids == [culprit]
        assert "no more data" in str(error)


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_killed_rank_is_named_within_five_seconds(strategy, victim):
    def work(rank, stepping):
        with gp.DistributedOptimizer([np.zeros(100_000, "f4")], SGD, strategy) as opt:
            with pytest.raises(gp.WorkerLostError) as caught:
                while True:
                    opt.step([np.zeros(100_000, "f4")])
                    stepping[rank] = True
            return caught.value.worker_ids, time.monotonic()

    stepping = CONTEXT.RawArray("b", 3)  # not a barrier, whose lock the victim could die holding
    with Ranks(3, work, stepping) as ranks:
        eventually(lambda: all(stepping), 60)
        ranks.signal(victim)
        killed = time.monotonic()
        for rank in {0, 1, 2} - {victim}:
            named, when = ranks.outcome(rank)
            assert named == [victim] and when - killed < 5


@pytest.mark.parametrize("strategy", SERVED)
@pytest.mark.parametrize("checkpointed", [True, False])
def test_training_goes_on_after_the_server_restarts(strategy, checkpointed, tmp_path, caplog):
    settings = {"num_nodes": 2, "expected_updates_per_round": 1 + (strategy != "asynchronous")}
    path = tmp_path / "model.safetensors"

    def work(group):
        parameters = [f32(0)]
        undamped = {"staleness": gp.Staleness()} if strategy == "asynchronous" else {}
        with gp.DistributedOptimizer(
            parameters, gp.optim.SGD(1), strategy, group=group, server=address, **undamped
        ) as opt:
            opt.step([f32(1)])
            opt.join()
            before = parameters[0].item()
            if group.rank == 0:
                endpoints[0].close()
                server = (
                    gp.ParameterServer.load(path)
                    if checkpointed
                    else gp.ParameterServer(**settings)
                )
                endpoints.append(gp.serve(server, address))
            group.barrier()
            opt.step([f32(100)])
            opt.step([f32(1)])
        return parameters[0].item() / before

    with reserved_address() as address:
        endpoints = [gp.serve(gp.ParameterServer(**settings), address, checkpoint=path)]
        try:
            assert run_threads(2, work) == [2, 2]
        finally:
            endpoints[-1].close()
    assert "restarted" in caplog.text


@pytest.mark.parametrize("strategy", SERVED)
@pytest.mark.slow
def test_the_hosted_server_outlives_the_others_in_a_script_that_never_closes(strategy, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"""
import os, time, numpy as np, gradpool as gp
parameters = [np.zeros(1 << 20)]
opt = gp.DistributedOptimizer(parameters, gp.optim.SGD(1), {strategy!r})
for _ in range(3):
    time.sleep(0.2 * int(os.environ["RANK"]))
    opt.step([np.ones(1 << 20)])
assert parameters[0][-1] <= -3
""")
    command = [sys.executable, "-m", "gradpool", "run", "-n", "2", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_forked_child_cannot_step_and_its_close_does_no_harm(strategy):
    def work(rank):
        parameters = [f32(0)]
        with gp.DistributedOptimizer(parameters, gp.optim.SGD(1), strategy) as opt:
            if (child := os.fork()) == 0:
                try:
                    opt.step([f32(1)])
                except RuntimeError:
                    opt.close()
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0
            opt.step([f32(rank)])
        opt.close()
        with pytest.raises(RuntimeError, match="closed"):
            opt.step([f32(1)])
        return parameters[0].item()

    late_or_not = [-0.5, -1] if strategy == "asynchronous" else [-0.5]
    assert run_ranks(2, work) in [[each] * 2 for each in late_or_not]


@pytest.mark.parametrize("strategy", SERVED)
def test_a_survivor_can_read_the_state_however_long_that_takes(strategy, monkeypatch):
    export = Stepper.export
    monkeypatch.setattr(Stepper, "export", lambda self: time.sleep(0.4) or export(self))  # if large
    server = gp.ParameterServer(expected_updates_per_round=1 + (strategy != "asynchronous"))

    def work(group):
        with gp.DistributedOptimizer(
            [f32(0)], SGD, strategy, group=group, server=endpoint.address
        ) as opt:
            opt.step([f32(1)])
            opt.join()
            if group.rank == 1:
                return communicator_of(group).abort(KeyError())
            with pytest.raises(gp.WorkerLostError):
                opt.join()
            return opt.state_dict()["state"]["0"]["step"]

    with gp.serve(server) as endpoint:
        assert run_threads(2, work)[0] == 1 + (strategy == "asynchronous")


@pytest.mark.slow
def test_a_host_that_exits_without_closing_is_named_to_asynchronous_ranks(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import os, numpy as np, gradpool as gp
opt = gp.DistributedOptimizer([np.zeros(1)], gp.optim.SGD(1), "asynchronous")
assert os.environ["RANK"] != "0"
try:
    while True:
        opt.step([np.ones(1)])
except gp.WorkerLostError as error:
    print(error.worker_ids)
""")
    with reserved_address() as address:
        shared = os.environ | {"WORLD_SIZE": "2", "GRADPOOL_ADDRESS": address}
        with subprocess.Popen([sys.executable, script], env=shared | {"RANK": "0"}):
            printed = subprocess.check_output(
                [sys.executable, script], env=shared | {"RANK": "1"}, text=True, timeout=100
            )
    assert printed == "[0]\n"


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_a_rank_that_runs_out_without_joining_is_told_how(strategy):
    def work(group):
        opt = gp.DistributedOptimizer([f32(0)], SGD, strategy, group=group)
        if group.rank == 0:
            with pytest.raises(gp.WorkerLostError, match=r"rank 1 has closed .* join\(\)"), opt:
                opt.step([f32(1)])

    run_threads(2, work)

"""Every test's body runs in one driver process, which has a Ray cluster in a sandbox."""

import functools
import os
import pathlib
import signal
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import psutil
import pytest

import gradpool as gp
from support import isolated_ray, ranks
from support.servers import assert_same_bits, eventually

NODE = {"num_cpus": 1, "object_store_memory": 80 << 20, "include_dashboard": False}
ONES = {"w": np.ones(100_000, np.float32)}  # split, so its two ends lie on different shards
COUNTING = gp.optim.SGD(1.0)  # a step on ONES takes 1 from each value
EXAMPLE = pathlib.Path(__file__).parents[1] / "examples" / "ray_shards.py"

pytestmark = pytest.mark.timeout(300)  # Ray starts many processes, slowly on a busy machine


def drive(_, pipe):
    isolated_ray.check()
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args=NODE)
    isolated_ray.init(address=cluster.address, log_to_driver=False)
    while True:
        test = cloudpickle.loads(pipe.recv_bytes())
        try:
            test(cluster)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


@pytest.fixture(scope="module")
def driver():
    ours, theirs = ranks.CONTEXT.Pipe()
    with (
        ours,
        isolated_ray.sandbox() as box,
        ranks.Ranks(1, drive, theirs, env=box.env, hosts=[box]) as process,
    ):
        theirs.close()
        yield ours, process


@pytest.fixture
def on_ray(driver):
    """A decorator that calls a function of the cluster, at once, in the driver."""
    pipe, process = driver

    def call(function):
        try:
            pipe.send_bytes(cloudpickle.dumps(function))
            failure = pipe.recv()
        except (EOFError, OSError):
            raise RuntimeError("the driver has ended") from process.outcome(0)
        except BaseException:  # a timeout; its late answer must not pass for the next test's
            process.signal(0)
            raise
        assert failure is None, failure

    return call


def serve(*args, **kwargs):
    import gradpool.ray

    return gradpool.ray.serve(*args, **kwargs)


def connect(shards, worker_id=None):
    return gp.ParameterServerClient(
        shards.addresses, worker_id, token=shards.token, timeout=90, connect_timeout=90
    )


def process_at(address):
    port = int(address.rpartition(":")[2])
    [pid] = {c.pid for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr[1] == port}
    return psutil.Process(pid)


def test_shards_on_one_node_save_on_close_and_resume_as_one_server_would(on_ray, tmp_path):
    @on_ray
    def _(cluster):
        gradients = {"w": np.random.default_rng(0).standard_normal(100_000, np.float32)}
        single = gp.ParameterServerClient(gp.ParameterServer(optimizer=gp.optim.Adam(0.1)), 0)
        single.initialize_parameters(ONES)
        for settings in ({"optimizer": gp.optim.Adam(0.1)}, {}):
            with serve(2, checkpoint_dir=tmp_path / "new", **settings) as shards:
                assert shards.token is None
                assert all(address.startswith("127.0.0.1:") for address in shards.addresses)
                actors = [process_at(address) for address in shards.addresses]
                with connect(shards, 0) as client:
                    assert client.initialize_parameters(ONES) == bool(settings)
                    for _ in range(3):
                        assert_same_bits(client.push_pull(gradients), single.push_pull(gradients))
            shards.close()
            assert not psutil.wait_procs(actors, 60)[1]

        with pytest.raises(ValueError, match="is shard 0 of 2, not 0 of 1"):
            serve(1, checkpoint_dir=tmp_path / "new")


def test_shards_keep_their_work_under_a_url(on_ray, tmp_path):
    @on_ray
    def _(cluster):
        for step in 1, 2:
            shards = serve(2, checkpoint_dir=tmp_path.as_uri(), optimizer=COUNTING)
            with shards, connect(shards, 0) as client:
                client.initialize_parameters({"w": np.zeros_like(ONES["w"])})
                assert (client.push_pull(ONES)["w"] == -step).all()
        assert (tmp_path / "shard-1" / "journal").is_dir()


def test_mistakes_raise_in_the_caller(on_ray, tmp_path):
    (tmp_path / "shard-0.safetensors").write_bytes(b"damaged")

    @on_ray
    def _(cluster):
        for arguments, error, message in [
            ({"shards": 0}, ValueError, "shards must be"),
            ({"num_workers": 2}, TypeError, "num_workers"),
            ({"num_nodes": -1}, ValueError, "num_nodes must be"),
            ({"shards": 2, "clip_grad_norm": 1.0}, ValueError, "cannot have clip_grad_norm"),
            ({"checkpoint_every": 5}, ValueError, "needs checkpoint_dir"),
            ({"journal": True}, ValueError, "needs checkpoint_dir"),
            ({"deny_workers": [0]}, ValueError, "needs a token"),
            ({"tls": "no"}, TypeError, "tls must be"),
            ({"token": 5}, TypeError, "token must be"),
            ({"checkpoint_dir": tmp_path}, gp.CheckpointError, "cannot load"),
        ]:
            with pytest.raises(error, match=message):
                serve(**arguments)

    assert (tmp_path / "shard-0.safetensors").read_bytes() == b"damaged"


def test_a_shard_killed_before_its_first_periodic_save_returns_as_initialised(on_ray, tmp_path):
    @on_ray
    def _(cluster):
        shards = serve(checkpoint_dir=tmp_path, journal=False, token="secret", optimizer=COUNTING)
        with shards, connect(shards, 0) as client:
            before = list(shards.addresses)
            client.initialize_parameters(ONES)
            client.push_pull(ONES)
            process_at(before[0]).kill()
            assert shards.locate() == before
            with pytest.raises(gp.ServerRestartedError):
                client.pull_parameters()
            assert_same_bits(client.pull_parameters(), ONES)
            with pytest.raises(gp.AuthenticationError):
                gp.ParameterServerClient(before)


def count_steps(shards, steps, pause, worker_id):
    """Steps until `steps` are acknowledged, and returns how many restarts it met."""
    done = restarts = 0
    with connect(shards, worker_id) as client:
        client.initialize_parameters({"w": np.zeros_like(ONES["w"])})
        while done < steps:
            try:
                client.push_pull(ONES)
                done += 1
                pause(worker_id, done)
            except gp.ServerRestartedError:
                restarts += 1
                client.pull_parameters()
        client.leave()
    return restarts


@pytest.mark.parametrize("quorum", [2, 1], ids=["synchronous", "asynchronous"])
def test_without_a_journal_a_killed_shard_loses_only_its_unsaved_steps(on_ray, tmp_path, quorum):
    @on_ray
    def _(cluster):
        steps, every, at_death = 200, 10, {}
        settings = {"num_nodes": 2, "expected_updates_per_round": quorum, "optimizer": COUNTING}
        settings |= {"checkpoint_every": every, "journal": False}
        with serve(2, checkpoint_dir=tmp_path, **settings) as shards:
            victim = process_at(shards.addresses[1])

            def kill_once(worker_id, done):  # while the other worker is anywhere in its step
                if done == 25 and at_death.setdefault("killer", worker_id) == worker_id:
                    victim.send_signal(signal.SIGSTOP)
                    eventually(lambda: victim.status() == psutil.STATUS_STOPPED)
                    saved = gp.ParameterServer.load(tmp_path / "shard-1.safetensors")
                    with gp.ParameterServerClient(shards.addresses[0]) as survivor:
                        version = survivor.get_server_stats().current_version
                    at_death.update(saved=saved.current_round(), version=version)
                    victim.kill()

            with ThreadPoolExecutor(2) as pool:
                work = functools.partial(count_steps, shards, steps, kill_once)
                assert list(pool.map(work, range(2))) == [1, 1]
            with connect(shards) as client:
                kept, restarted = -client.pull_parameters()["w"][[0, -1]]

        acknowledged, in_flight = 2 * steps // quorum, 2
        assert at_death["saved"] >= 10 and at_death["saved"] % every == 0
        assert acknowledged <= kept <= acknowledged + in_flight
        unsaved = at_death["version"] - at_death["saved"]
        assert abs(acknowledged - unsaved - restarted) <= in_flight


def test_by_default_killing_a_shard_costs_nothing(on_ray, tmp_path):
    @on_ray
    def _(cluster):
        steps, settings = 30, {"num_nodes": 2, "optimizer": COUNTING}
        with serve(2, checkpoint_dir=tmp_path, **settings) as shards:
            victim = process_at(shards.addresses[1])

            def kill_once(worker_id, done):
                if (worker_id, done) == (0, 15):
                    victim.kill()

            with ThreadPoolExecutor(2) as pool:
                work = functools.partial(count_steps, shards, steps, kill_once)
                assert list(pool.map(work, range(2))) == [0, 0]
            with connect(shards) as client:
                assert (client.pull_parameters()["w"] == -steps).all()
            assert process_at(shards.addresses[1]) != victim


def test_a_shard_has_the_threads_of_a_server_started_by_hand(on_ray):
    program = "import gradpool; print(gradpool._native.num_threads())"
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    by_hand = int(subprocess.check_output([sys.executable, "-c", program], env=env, timeout=60))

    @on_ray
    def _(cluster):
        import ray

        with serve() as shards:
            threads = shards._actors[0].__ray_call__.remote(lambda _: gp._native.num_threads())
            assert ray.get(threads) == by_hand


def test_every_shard_denies_a_worker(on_ray):
    @on_ray
    def _(cluster):
        with serve(2, token="secret", deny_workers=[3]) as shards:
            for address in shards.addresses:
                with pytest.raises(gp.AuthenticationError, match="deny worker 3"):
                    gp.ParameterServerClient(address, token=gp.derive_token("secret", worker_id=3))


def test_a_token_encrypts_unless_tls_is_turned_off(on_ray):
    @on_ray
    def _(cluster):
        for tls in (None, False):
            with serve(token="secret", tls=tls) as shards:
                client = functools.partial(
                    gp.ParameterServerClient, shards.addresses, token="secret"
                )
                client(tls=tls is None).close()
                with pytest.raises(gp.AuthenticationError, match=r"TLS|encrypt"):
                    client(tls=tls is not None)


def test_the_example_trains(on_ray):
    @on_ray
    def _(cluster):
        env = os.environ | {"RAY_ADDRESS": cluster.address}
        run = subprocess.run(
            [sys.executable, EXAMPLE], env=env, capture_output=True, text=True, timeout=280
        )
        assert run.returncode == 0, run.stderr
        assert "version 200" in run.stdout
        assert float(run.stdout.split("largest error")[1].split()[0]) < 1e-4


def test_several_nodes_get_a_token_and_equal_shares_and_a_dead_nodes_shards_move(on_ray, tmp_path):
    @on_ray
    def _(cluster):
        added = cluster.add_node(**NODE)
        with serve(4, checkpoint_dir=tmp_path, checkpoint_every=1, optimizer=COUNTING) as shards:
            with pytest.raises(gp.AuthenticationError):
                gp.ParameterServerClient(shards.addresses)
            assert shards.token not in repr(shards)
            with connect(shards, 0) as client:
                client.initialize_parameters(ONES)
                stepped = client.push_pull(ONES)

            actors = [process_at(address) for address in shards.addresses]
            cluster.remove_node(added)
            eventually(lambda: len(psutil.wait_procs(actors, 0.1)[0]) >= 2, 60)
            shards.locate()
            stayed = [process_at(address) in actors for address in shards.addresses]
            assert stayed in ([True, False] * 2, [False, True] * 2)
            with connect(shards) as client:
                assert_same_bits(client.pull_parameters(), stepped)

"""A checkpoint under a URL's prefix, and a standby. test_bucket_s3.py has a real store."""

import contextlib
import pathlib
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import gradpool as gp
from gradpool._client.channels import failover
from gradpool._server.parameter_server import coordinator_of
from gradpool._server.storage.bucket import follower, keeper, layout, log, saves, store
from gradpool._transport import listener
from support.processes import Script, gradpool
from support.servers import assert_same_bits, eventually, f32

COUNTING = gp.optim.SGD(1.0)  # a gradient of -1 adds 1
ZERO = [f32(0)]
FIXTURE = pathlib.Path(__file__).with_name("bucket1")


class Job(contextlib.ExitStack):
    """Servers on one prefix. Each has a store of its own, whose requests a test can hold up."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.url = folder, folder.as_uri()
        self.endpoints = []
        self.threads = self.enter_context(ThreadPoolExecutor(16))

    def serve(self, model=ZERO, *, server=None, options=None, **settings):
        if server is None:
            server = gp.ParameterServer(**{"optimizer": COUNTING} | settings)
            if model is not None:
                server.initialize(model)
        options = {"standby": True, "takeover_after": 0.4} | (options or {})
        endpoint = gp.serve(server, checkpoint=self.url, **options)
        endpoint.server, endpoint.reachable = server, threading.Event()
        endpoint.reachable.set()
        objects = endpoint.objects = coordinator_of(server).storage._store
        retried = objects._retried
        objects._retried = lambda *request: endpoint.reachable.wait() and retried(*request)
        self.callback(self._close, endpoint)
        self.endpoints.append(endpoint)
        return endpoint

    def client(self, worker_id=None, **options):
        address = "|".join(each.address for each in self.endpoints)
        client = gp.ParameterServerClient(address, worker_id, timeout=60, **options)
        self.callback(client.close)
        return client

    def names(self, folder):
        return sorted(path.name for path in (self.folder / folder).iterdir())

    @staticmethod
    def _close(endpoint):
        endpoint.reachable.set()
        with contextlib.suppress(gp.CheckpointError):
            endpoint.close()


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "_STANDBY_SECONDS", 0.1)
    monkeypatch.setattr("os.fsync", lambda fd: None)
    with Job(tmp_path / "job") as job:
        yield job


def is_serving(endpoint):
    return coordinator_of(endpoint.server).serving.is_set()


def unused_address():
    with gp.serve(gp.ParameterServer()) as gone:
        return gone.address


def largest(contributions):
    return {name: np.max([c.tensors[name] for c in contributions], 0) for name in "ab"}


ADAM = gp.optim.Adam(0.1)
KINDS = {
    "asynchronous": {"staleness": gp.Staleness(None, 0.7)},
    "synchronous": {"num_nodes": 3},
    "summed": {"num_nodes": 3, "deterministic": False},
    "elastic median": {
        "expected_updates_per_round": "all",
        "strategy": gp.AveragingStrategy.median(),
    },
    "repeats": {"expected_updates_per_round": 4, "repeats": True},
    "custom": {"num_nodes": 3, "strategy": gp.AveragingStrategy.custom(largest)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_takeovers_in_the_middle_of_rounds_change_no_bit(job, kind):
    """One server stops cleanly and the next falls silent, beside a server that never stops."""
    random, settings = np.random.default_rng(0), KINDS[kind] | {"optimizer": ADAM}
    model = {"a": np.zeros((9, 40), "f"), "b": f32(0)}
    steady = gp.ParameterServer(**settings)
    steady.initialize(model)
    first, second = (job.serve(model, **settings) for _ in range(2))
    third_port = gp.serve(gp.ParameterServer())
    third_port.close()
    job.endpoints.append(third_port)
    options = {"compression": "int8", "pull_compression": "int4"}
    ours = [job.client(node, **options) for node in range(3)]
    theirs = [job.enter_context(gp.ParameterServerClient(steady, n, **options)) for n in range(3)]
    for step in range(12):
        gradients = {name: random.normal(size=model[name].shape).astype("f") for name in model}
        for clients in ours, theirs:
            clients[step % 3].push_gradients(gradients, weight=1 + step, base_version=0)
        pulled = (each[0].pull_parameters(min_version=0) for each in (ours, theirs))
        assert_same_bits(*pulled)
        if step == 1:
            first.server.save(job.url)
        elif step == 4:
            first.close()
            eventually(lambda: is_serving(second))
            third = job.serve(None, options={"address": third_port.address}, **settings)
        elif step == 6:
            second.reachable.clear()
    assert_same_bits(third.server.snapshot(), steady.snapshot())
    assert third.server.stats().total_pushes == 12


def test_lossless_changes_stay_exact_across_takeovers(job):
    model = [np.arange(5000, dtype="f")]
    first, second = (job.serve(model, optimizer=None) for _ in range(2))
    job.serve(model, optimizer=None, options={"takeover_after": 60})
    writer, reader = job.client(0, compression="lossless"), job.client(pull_compression="lossless")
    for step in range(9):
        model[0][step::700] += 0.1
        writer.submit_update(model)
        assert_same_bits(reader.pull_parameters(), {"0": model[0]})
        if step == 2:
            first.reachable.clear()
        elif step == 5:
            second.close()
    assert reader.get_server_stats().total_pushes == 9


def test_a_replaced_server_acknowledges_and_shows_nothing_though_all_its_objects_are_gone(job):
    old, new = job.serve(), job.serve()
    only_old = gp.ParameterServerClient(old.address, 5, connect_timeout=1)
    both = job.client(0)
    both.push_gradients([f32(-1)])
    only_old.pull_parameters()
    old.reachable.clear()
    for _ in range(3):
        both.push_gradients([f32(-1)])
        new.server.save(job.url)
    assert (job.folder / "journal" / job.names("journal")[0]).stat().st_size == 0  # the fence

    looks = [only_old.pull_parameters, old.server.snapshot, old.server.current_round]
    calls = [*map(job.threads.submit, looks), job.threads.submit(old.server.submit_update, 7, ZERO)]
    eventually(lambda: 7 in coordinator_of(old.server).state.members.by_id)
    old.reachable.set()
    assert old.wait(60)
    for call in calls:
        assert isinstance(call.exception(), gp.CheckpointError | gp.ServerUnavailableError)
    with pytest.raises(gp.CheckpointError, match=r"another server has taken .* over"):
        old.close()
    assert both.pull_parameters()["0"] == gp.ParameterServer.load(job.url).snapshot()["0"] == 4


def test_a_pull_alone_is_not_answered_by_a_server_that_was_replaced(job):
    old, new = job.serve(), job.serve()
    old.reachable.clear()
    eventually(lambda: is_serving(new))
    new.server.submit_update(0, [f32(5)])
    look = job.threads.submit(old.server.snapshot)
    with pytest.raises(TimeoutError):
        look.result(0.2)
    old.reachable.set()
    assert isinstance(look.exception(), gp.CheckpointError)


def test_a_standby_that_was_long_away_cannot_take_a_number_that_deleting_has_freed(job):
    first, late = job.serve(), job.serve(options={"takeover_after": 60})
    first.server.submit_update(0, [f32(1)])
    claim, away, back = log.ObjectLog.claim, threading.Event(), threading.Event()

    def slow_claim(self):
        if self._store is late.objects and not away.is_set():
            away.set()
            back.wait(60)
        return claim(self)

    with mock.patch.object(log.ObjectLog, "claim", slow_claim):
        first.close()
        assert away.wait(60)
        holder = job.serve()
        before = set(job.names("journal"))
        holder.server.submit_update(0, [f32(2)])
        for _ in range(2):
            holder.server.save(job.url)
        assert not before & set(job.names("journal"))
        back.set()
        eventually(lambda: late.server.stats().current_version == 2)
    assert not is_serving(late)
    holder.close()
    eventually(lambda: is_serving(late))
    assert late.server.snapshot()["0"] == 2


def test_of_two_standbys_one_takes_over_and_the_other_follows_it(job):
    first, *standbys = (job.serve() for _ in range(3))
    client = job.client(0)
    client.push_gradients([f32(-1)])
    eventually(lambda: first.server.stats().storage.standby in [s.address for s in standbys])
    first.reachable.clear()
    assert client.push_pull([f32(-1)])["0"] == 2
    follower, holder = sorted(standbys, key=is_serving)
    eventually(lambda: follower.server.stats().current_version == 2)
    assert (
        follower.server.stats().storage.standing_by
        and not holder.server.stats().storage.standing_by
    )
    holder.close()
    assert client.push_pull([f32(-1)])["0"] == 3


def test_a_standby_that_fell_behind_the_deleting_loads_a_checkpoint(job):
    first, standby = job.serve(), job.serve()
    standby.reachable.clear()
    before = set(job.names("journal"))
    for value in range(3):
        first.server.submit_update(0, [f32(value)])
        first.server.save(job.url)
    assert not before & set(job.names("journal"))
    standby.reachable.set()
    eventually(lambda: standby.server.stats().current_version == 3)
    assert not is_serving(standby)


def test_a_standby_that_lags_asks_for_several_objects_at_once(job):
    holder, objects = job.serve(), store.ObjectStore(job.url)
    reader, stop = follower.JournalReader(objects), threading.Event()
    reader.load()
    for value in range(20):
        holder.server.submit_update(0, [f32(value)])
    eventually(lambda: layout.read_heartbeat(objects).next > 20)
    get, together = objects.get, threading.Barrier(2, timeout=60)
    pair = [layout.batch_name(reader.number + step) for step in range(2)]

    def paired(name):
        if name in pair:
            together.wait()
        return get(name)

    objects.get = paired
    job.callback(stop.set)
    job.threads.submit(reader.await_turn, 60, stop, lambda: None)
    eventually(lambda: reader.capture().version == 20)


def test_a_standby_makes_clients_wait_and_refuses_its_own_process(job, caplog):
    first, standby = job.serve(), job.serve()
    first.server.submit_update(0, [f32(3)])
    for call in standby.server.snapshot, lambda: standby.server.submit_update(0, ZERO):
        with pytest.raises(gp.CheckpointError, match="is a standby"):
            call()
    observer = job.enter_context(gp.ParameterServerClient(standby.address))
    eventually(lambda: observer.get_server_stats().current_version == 1)
    pulled = job.threads.submit(observer.pull_parameters)
    worker = job.threads.submit(gp.ParameterServerClient, standby.address, 1)
    eventually(lambda: caplog.text.count("it is a standby") == 2)
    first.close()
    assert pulled.result()["0"] == 3
    assert job.enter_context(worker.result()).push_pull([f32(-1)])["0"] == 4


def test_a_standbys_own_settings_apply_from_the_open_round_on(job):
    first = job.serve(num_nodes=2, deterministic=False)
    second = job.serve(num_nodes=2, optimizer=gp.optim.SGD(10.0))
    clients = [job.client(node) for node in range(2)]
    for client in *clients, clients[0]:
        client.push_gradients([f32(-1)])
    first.reachable.clear()
    assert clients[1].push_pull([f32(-1)])["0"] == 11
    assert gp.ParameterServer.load(job.url).snapshot()["0"] == second.server.snapshot()["0"]


def test_a_second_server_is_refused_while_the_first_lives_and_resumes_once_it_is_silent(job):
    alone = {"standby": False}
    first = job.serve(options=alone, num_nodes=2)
    client = job.client(0)
    client.push_gradients([f32(-2)])
    with pytest.raises(gp.CheckpointError, match="serving would overwrite"):
        job.serve(options=alone)
    loaded = gp.ParameterServer.load(job.url)
    for call in lambda: job.serve(server=loaded, options=alone), lambda: loaded.save(job.url):
        with pytest.raises(gp.CheckpointError, match="in use"):
            call()
    first.reachable.clear()
    second = job.serve(server=gp.ParameterServer.load(job.url), options=alone)
    with gp.ParameterServerClient(second.address, 1) as other:
        assert other.push_pull([f32(-4)])["0"] == 3
    assert coordinator_of(second.server).run == coordinator_of(first.server).run
    second.close()
    with pytest.raises(gp.CheckpointError, match="has written it since"):
        job.serve(server=loaded, options=alone)
    job.serve(server=second.server, options=alone)


def test_a_standby_does_not_give_up_another_model_or_its_own_steps(job):
    job.serve()
    with pytest.raises(gp.CheckpointError, match=r"not the one that .* began from"):
        job.serve([f32(1)])
    stepped = gp.ParameterServer()
    stepped.initialize(ZERO)
    stepped.submit_update(0, ZERO)
    with pytest.raises(gp.CheckpointError, match="own steps"):
        job.serve(server=stepped)


def test_pushes_that_overlap_share_a_put_and_none_is_shown_before_it(job):
    only = job.serve()
    clients = [job.client(node) for node in range(8)]
    for client in clients:
        client.pull_parameters()
    before = coordinator_of(only.server).runner.log.batches
    only.reachable.clear()
    calls = [job.threads.submit(client.push_gradients, [f32(-1)]) for client in clients]
    eventually(lambda: coordinator_of(only.server).state.rounds.version == 8)
    assert not any(call.done() for call in calls)
    only.reachable.set()
    assert sorted(call.result() for call in calls) == list(range(1, 9))
    assert coordinator_of(only.server).runner.log.batches - before <= 3  # one may be a head's


def test_an_outage_of_the_store_times_no_round_out(job, monkeypatch):
    monkeypatch.setattr(log, "_STALL_SECONDS", 0)
    only = job.serve(num_nodes=2, min_updates_per_round=1, round_timeout=1)
    clients = [job.client(node) for node in range(2)]
    clients[0].pull_parameters()
    only.reachable.clear()
    first = job.threads.submit(clients[0].push_gradients, [f32(-2)])
    assert not only.wait(1.6)
    only.reachable.set()
    first.result()
    assert clients[1].push_pull([f32(-4)])["0"] == 3


@pytest.mark.slow
def test_clients_that_connect_during_an_outage_of_the_store_wait_it_out(job, monkeypatch):
    monkeypatch.setattr(log, "_STALL_SECONDS", 0)
    only = job.serve()
    only.reachable.clear()
    calls = [
        job.threads.submit(gp.ParameterServerClient, address, node, connect_timeout=2)
        for node, address in enumerate([only.address, f"{unused_address()}|{only.address}"])
    ]
    with pytest.raises(gp.ServerUnavailableError, match="waiting for its store"):
        gp.ParameterServerClient(only.address, connect_timeout=2, timeout=3)
    only.reachable.set()
    for step, call in enumerate(calls, 1):
        assert job.enter_context(call.result()).push_pull([f32(-1)])["0"] == step


@pytest.mark.slow
def test_clients_wait_for_a_standby_that_an_outage_of_the_store_holds_up(job, monkeypatch):
    monkeypatch.setattr(store, "_OUTAGE_SECONDS", 0.05)
    first, standby = job.serve(), job.serve(options={"takeover_after": 60})
    folder = standby.objects._store
    with mock.patch.object(folder, "get", wraps=folder.get, side_effect=OSError("503")) as get:
        eventually(standby.objects.is_stalled)
        first.close()
        connecting = job.threads.submit(job.client, 0, connect_timeout=2)
        assert not standby.wait(3) and not connecting.done()
        get.side_effect = None
    assert connecting.result().push_pull([f32(-1)])["0"] == 1


def test_a_checkpoint_in_a_summed_round_reads_its_pushes_back_without_the_lock(job):
    only = job.serve(num_nodes=2, deterministic=False)
    runner = coordinator_of(only.server).runner
    job.client(0).push_gradients([f32(-2)])
    only.reachable.clear()
    saving = job.threads.submit(only.server.save, job.url)
    eventually(lambda: runner.log._queue)
    job.threads.submit(runner.read, lambda: None).result(60)
    only.reachable.set()
    saving.result()
    only.server.save(job.url)  # which deletes the push's first entry
    with gp.ParameterServerClient(gp.ParameterServer.load(job.url), 1) as other:
        assert other.push_pull([f32(-4)])["0"] == 3


def test_a_slow_upload_of_a_checkpoint_times_no_round_out(job, monkeypatch):
    monkeypatch.setattr(log, "_STALL_SECONDS", 0)
    monkeypatch.setattr(saves, "_LEAST_BYTES", 1)
    monkeypatch.setattr(saves, "_CHECKPOINT_SIZES", 1)  # so one push fills the room for an upload
    only = job.serve(num_nodes=2, min_updates_per_round=1, round_timeout=1)
    clients, uploads = [job.client(node) for node in range(2)], threading.Event()
    job.callback(uploads.set)
    send = saves.CheckpointUpload.send
    monkeypatch.setattr(saves.CheckpointUpload, "send", lambda *a: uploads.wait() and send(*a))
    for client in *clients, clients[0]:  # the first round begins a checkpoint
        client.push_gradients([f32(-2)])
    held_up = job.threads.submit(clients[1].push_pull, [f32(-4)])
    assert not only.wait(1.6) and not held_up.done()
    uploads.set()
    assert held_up.result()["0"] == 2 + 3


def test_a_store_that_refuses_only_writes_costs_no_server(job, monkeypatch):
    monkeypatch.setattr(store, "_OUTAGE_SECONDS", 0.05)
    monkeypatch.setattr(store, "_LONGEST_PAUSE", 0.05)
    first, standby = job.serve(), job.serve(options={"takeover_after": 1})
    with mock.patch.object(store._Folder, "_draft", side_effect=OSError("503")):
        assert not first.wait(1.6)
    assert not first.wait(0.3) and not is_serving(standby)
    first.server.submit_update(0, [f32(1)])


def test_a_server_that_is_behind_saves_nothing_over_the_job(job, tmp_path):
    first, second = job.serve(), job.serve()
    never = job.serve(options={"takeover_after": 60})
    with pytest.raises(gp.CheckpointError, match="is a standby"):
        never.server.save(tmp_path / "model.safetensors")
    never.close()
    first.close()
    eventually(lambda: is_serving(second))
    second.server.submit_update(0, [f32(5)])
    second.close()
    with pytest.raises(gp.NotInitializedError):
        never.server.save(job.url)
    with pytest.raises(gp.CheckpointError, match="another server has written"):
        first.server.save(job.url)
    second.server.save(job.url)
    assert gp.ParameterServer.load(job.url).snapshot()["0"] == 5


def test_a_server_that_learns_while_closing_that_it_was_replaced_shows_and_saves_nothing(job):
    old, new = job.serve(), job.serve()
    old.reachable.clear()
    eventually(lambda: is_serving(new))
    new.server.submit_update(0, [f32(5)])
    new.close()
    coordinator_of(old.server).storage._threads.clear()  # or closing would wait for its notes
    closing = job.threads.submit(old.close)
    eventually(lambda: coordinator_of(old.server).runner.log._releasing)
    old.reachable.set()
    assert isinstance(closing.exception(), gp.CheckpointError)
    for call in old.server.snapshot, lambda: old.server.save(job.url):
        with pytest.raises(gp.CheckpointError, match="another server has taken"):
            call()


def test_a_push_that_races_with_closing_is_not_acknowledged_by_a_replaced_server(job):
    old, new = job.serve(), job.serve()
    old.reachable.clear()
    eventually(lambda: is_serving(new))
    coordinator_of(old.server).storage._threads.clear()
    held, durable, closing = coordinator_of(old.server).runner.log, old.server._durable, []

    def close_first(result):
        closing.append(job.threads.submit(old.close))
        eventually(lambda: held._releasing)
        threading.Timer(0.1, old.reachable.set).start()
        return durable(result)

    with mock.patch.object(old.server, "_durable", close_first), pytest.raises(gp.CheckpointError):
        old.server.submit_update(0, [f32(5)])
    assert isinstance(closing[0].exception(), gp.CheckpointError)


def test_a_folders_listing_never_lacks_both_an_object_and_its_successor(tmp_path):
    objects, listdir = store.ObjectStore(tmp_path.as_uri()), store.os.listdir
    objects.put("a/1", b"x")

    def outdated(path):
        if (names := listdir(path)) == ["1"]:
            (path / "1").rename(path / "2")
        return names

    with mock.patch("os.listdir", outdated):
        assert objects.sizes("a") == {"a/2": 1}
    with pytest.raises(gp.CheckpointError, match="cannot list"):
        objects.sizes("a/2")


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_push_that_fails_never_reaches_the_store(job, error):
    server = job.serve().server
    commit = "gradpool._server.machine.model.ServedModel.commit"
    with mock.patch(commit, side_effect=error), pytest.raises(error):
        server.submit_update(0, [f32(5)])
    server.submit_update(0, [f32(7)])
    assert gp.ParameterServer.load(job.url).stats().total_pushes == 1


@pytest.mark.parametrize("size", [1, 70_000])
def test_the_prefix_stays_within_a_few_checkpoints(job, size, monkeypatch):
    monkeypatch.setattr(layout, "_INLINE_BYTES", 100_000)  # so that the larger goes apart
    monkeypatch.setattr(saves, "_LEAST_BATCHES", 10)
    monkeypatch.setattr(saves, "_LEAST_BYTES", 1 << 20)
    model = [np.zeros(size, "f")]
    server = job.serve(model).server
    for step in range(1, 101):
        server.submit_update(0, [model[0] + step])
        assert len(job.names("checkpoints")) <= 3
        assert size == 1 or len(job.names("large")) <= 20
    assert (gp.ParameterServer.load(job.url).snapshot()["0"] == 100).all()
    job.endpoints[0].close()
    assert len(job.names("checkpoints")) == 1 and len(job.names("journal")) <= 2


def test_a_checkpoint_that_a_killed_server_was_sending_is_cleared_away(job, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    source = """
        from gradpool._server.storage.bucket.store import ObjectStore
        ObjectStore.put = lambda *_: os._exit(0)
        gp.serve(gp.ParameterServer(), checkpoint=sys.argv[1])
    """
    with Script(source, job.url, env={"TMPDIR": str(temporary)}) as killed:
        killed.succeeds()
    assert list(temporary.iterdir())
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    job.serve().close()
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("taken_over", [False, True])
def test_an_overflow_leaves_the_last_good_checkpoint(job, caplog, taken_over):
    settings = {"check_finite": False, "optimizer": None, "options": {"takeover_after": 60}}
    first, second = (job.serve(**settings) for _ in range(2))
    for value in 1, 2:  # so the checkpoint that the standby began from is gone
        first.server.submit_update(0, [f32(value)])
        first.server.save(job.url)
    (first if taken_over else second).close()
    holder = second if taken_over else first
    eventually(lambda: is_serving(holder))
    holder.server.submit_update(0, [f32(np.inf)])
    holder.close()
    [good] = (job.folder / "good").iterdir()
    assert gp.ParameterServer.load(url := good.as_uri()).snapshot()["0"] == 2 and url in caplog.text


def test_save_and_load_take_a_url_and_damage_is_refused_with_its_remedy(job):
    server = gp.ParameterServer()
    server.initialize(ZERO)
    with pytest.raises(gp.CheckpointError, match="no server has saved there"):
        gp.ParameterServer.load(job.url)
    for value in 1, 2:
        server.submit_update(0, [f32(value)])
        server.save(job.url)
    assert len(job.names("checkpoints")) == len(job.names("journal")) == 1
    served = job.serve(server=gp.ParameterServer.load(job.url), options={"standby": False})
    for value in 3, 4:
        served.server.submit_update(0, [f32(value)])
    copy = shutil.copytree(job.folder / "journal", job.folder.with_name("copy") / "journal").parent
    shutil.copytree(job.folder / "checkpoints", copy / "checkpoints")
    assert gp.ParameterServer.load(copy.as_uri()).snapshot()["0"] == 4

    victim = sorted((copy / "journal").iterdir())[-2]
    victim.write_bytes(victim.read_bytes()[1:])
    for reason in "truncated or altered", "is missing":
        with pytest.raises(gp.CheckpointError, match=f"{victim.name}.*{reason}.*journal=False"):
            gp.ParameterServer.load(copy.as_uri())
        victim.unlink(missing_ok=True)
    with mock.patch.object(keeper, "TAKEOVER_SECONDS", 0.1):
        gp.ParameterServer.load(copy.as_uri(), journal=False).save(copy.as_uri())
    assert gp.ParameterServer.load(copy.as_uri()).snapshot()["0"] == 2


def test_each_shard_has_its_standby_and_export_joins_their_prefixes(tmp_path):
    with Job(tmp_path / "0") as one, Job(tmp_path / "1") as other:
        pairs = [[job.serve(None) for _ in range(2)] for job in (one, other)]
        addresses = ["|".join(each.address for each in pair) for pair in pairs]
        with gp.ParameterServerClient(addresses, 0) as client:
            client.initialize_parameters([f32(0, 0, 0, 0)])
            for step, pair in enumerate(pairs, 1):
                pair[0].close()
                assert (client.push_pull([-f32(1, 1, 1, 1)])["0"] == step).all()
        done = gradpool("export", f"{one.url},{other.url}", tmp_path / "model.safetensors")
    assert "wrote 1 tensors of version 2" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"checkpoint": "file:///x", "journal": False}, "always has its journal"),
        ({"checkpoint": "model", "standby": True}, "needs checkpoint= to be a URL"),
        ({"standby": True}, "needs checkpoint= to be a URL"),
        ({"checkpoint": "file:///x", "takeover_after": 0}, "takeover_after"),
        ({"checkpoint": "ftp://host/x"}, "neither a path nor"),
        ({"checkpoint": "file://relative"}, "absolute path"),
    ],
)
def test_options_that_cannot_work_are_refused(options, reason):
    with pytest.raises(ValueError, match=reason):
        gp.serve(gp.ParameterServer(), **options)


def test_a_client_names_what_each_address_is(job):
    first, standby = job.serve(), job.serve(options={"takeover_after": 60})
    gone = unused_address()
    with pytest.raises(gp.ServerUnavailableError, match=f"{standby.address}: it is a standby"):
        gp.ParameterServerClient(f"{gone}|{standby.address}", connect_timeout=1)
    with pytest.raises(ValueError, match=r"standby is joined by \|"):
        gp.ParameterServerClient([first.address, standby.address])
    with pytest.raises(ValueError, match="malformed address"):
        gp.ParameterServerClient(f"{first.address}|")
    gp.ParameterServerClient(f"{gone}|{standby.address} | {first.address}").close()
    eventually(lambda: all(each.name != "gradpool-failover" for each in threading.enumerate()))


@pytest.mark.parametrize("token", [None, "a secret of some length"])
def test_a_slow_server_is_found_and_questions_that_were_given_up_log_no_warning(
    token, monkeypatch, caplog
):
    monkeypatch.setattr(failover, "_SILENT_SECONDS", 0.2)
    admit = listener.admit
    monkeypatch.setattr(listener, "admit", lambda *each: time.sleep(0.4) or admit(*each))
    with gp.serve(gp.ParameterServer(), token=token) as slow:
        both = f"{unused_address()}|{slow.address}"
        gp.ParameterServerClient(both, token=token, transport="tcp").close()
    assert not caplog.records


def test_addresses_that_serve_two_jobs_are_refused_at_once_or_when_the_second_appears(
    job, tmp_path
):
    with gp.serve(gp.ParameterServer()) as later:
        pass
    job.serve()
    job.endpoints.append(later)
    early = job.client(0, connect_timeout=3)
    early.push_gradients([f32(-1)])
    with Job(tmp_path / "mistyped") as other:
        other.serve(options={"address": later.address})
        with pytest.raises(ValueError, match="both serve, and not the same job"):
            job.client(1)
        with pytest.raises(ValueError, match="both serve, and not the same job"):
            eventually(lambda: early.pull_parameters()["0"] != 1)


def test_a_put_that_succeeded_but_lost_its_reply_is_recognised(tmp_path):
    objects, create = store.ObjectStore(tmp_path.as_uri()), store._Folder.create
    replies = iter([OSError("no reply")])

    def lossy(*arguments):
        created = create(*arguments)
        for error in replies:
            raise error
        return created

    with mock.patch.object(store._Folder, "create", lossy):
        assert [objects.create("a/1", data) for data in (b"ours", b"theirs")] == ["found", "taken"]


# A prefix of format 1, which every release must open. Never regenerate it.


def test_a_format_1_prefix_keeps_its_rounds_and_its_open_round(tmp_path):
    """Under SGD(1, momentum=0.5), two workers closed a round on 2 and 4, from w = 8.

    A standby then took over, behind a fence. They closed one on 1 and 1, and worker 0 pushed 6,
    as a payload that lies apart.
    """
    server = gp.ParameterServer.load(FIXTURE.as_uri())
    assert (server.snapshot()["w"], server.stats().waiting_for) == (8 - 3 - 2.5, [1])
    with gp.ParameterServerClient(server, 1) as client:
        assert client.push_pull({"w": f32(2)})["w"] == 2.5 - (0.5 * 2.5 + 4)
    with mock.patch.object(layout, "FORMAT", 0), pytest.raises(gp.CheckpointError, match="upgrade"):
        gp.ParameterServer.load(FIXTURE.as_uri())

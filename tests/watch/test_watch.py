"""`gradpool watch`, without a browser."""

import contextlib
import signal
import urllib.error

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradpool as gp
from support.processes import ServerProcess, gradpool
from support.ranks import reserved_address
from support.servers import eventually, f32
from support.watching import Watch, fetch

MODEL = {"w": f32(0, 0), "b": f32(0, 0)}
ROOT = "the root token of the watch tests"


def test_it_opens_late_as_an_observer_and_only_to_whoever_has_the_key(tmp_path):
    server = gp.ParameterServer(num_nodes=1)
    server.initialize(MODEL)
    with (
        gp.serve(server, token=ROOT, checkpoint=tmp_path / "job.safetensors") as endpoint,
        gp.ParameterServerClient(endpoint.address, 0, token=ROOT) as client,
    ):
        client.submit_update(MODEL, report={"loss": 3})
        with Watch(endpoint.address, env={"GRADPOOL_TOKEN": gp.derive_token(ROOT)}) as watch:
            watch.sees("0", 3)
            storage = watch.samples()[-1]["storage"]
            assert (storage["journal"], storage["saved_version"]) == (True, 0)
            assert storage["seconds_since_save"] > 0 and storage["standby"] is None

            sent, count = server.stats().bytes_sent, len(watch.samples())
            eventually(lambda: len(watch.samples()) > count + 1)
            assert server.stats().bytes_sent == sent  # watching is not the job's traffic

            origin, key, _ = watch.url.rsplit("/", 2)
            assert len(key) >= 32 and b"<title>gradpool" in fetch(f"{origin}/{key}")
            for path, status in {
                "": 403,
                "samples": 403,
                f"{key[:-1]}/samples": 403,
                "%C3%A9%FF/": 403,
                f"{key}/..%2Fweb.py": 404,
                f"{key}/samples?since=then": 400,
                f"{key}/samples?since=1&since=2": 400,
            }.items():
                with pytest.raises(urllib.error.HTTPError) as raised:
                    fetch(f"{origin}/{path}")
                with raised.value as response:
                    assert response.status == status and key.encode() not in response.read()
            assert (watch.stop(signal.SIGINT), watch.log) == (0, "")


def test_it_follows_shards_through_a_restart_and_writes_each_point_once(tmp_path):
    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(ServerProcess("--workers", 1, "--checkpoint", tmp_path / name))
            for name in ("a.safetensors", "b.safetensors")
        )
        client = stack.enter_context(gp.ParameterServerClient([first.address, second.address], 0))
        client.initialize_parameters(MODEL)
        client.submit_update(MODEL, report={"loss": 2})
        flags = "--tensorboard", tmp_path / "events", "--timeout", 1
        watch = stack.enter_context(Watch(f"{first.address},{second.address}", *flags))
        watch.sees("0", 2)

        first.kill()
        assert first.address in eventually(lambda: watch.servers()[0]["problem"])
        first.restart()
        client.submit_update(MODEL, report={"loss": 1})
        watch.sees("0", 1)
        assert (watch.reported("0"), watch.servers()[0]["problem"]) == ([2, 1], None)
        for shard in range(2):
            eventually(lambda: watch.samples(shard)[-1]["version"] == 2)  # noqa: B023
            assert sum(each["rounds"] for each in watch.samples(shard)) == 2
        assert (watch.stop(), watch.log) == (0, "")

    events = EventAccumulator(str(tmp_path / "events")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("loss/0")] == [(1, 2), (2, 1)]
    shares = [events.Scalars(f"{kind}_share/0")[0] for kind in ("compute", "transfer", "wait")]
    assert sum(each.value for each in shares) == pytest.approx(1)
    assert events.Scalars("workers/present")[-1].value == 1
    for tag in "job/rounds_per_second", "shard 1/bytes_in_per_second":
        assert max(each.value for each in events.Scalars(tag)) > 0


@pytest.mark.slow
def test_it_shows_the_standby_and_carries_on_through_a_takeover(tmp_path):
    flags = "--workers", 1, "--checkpoint", tmp_path.as_uri(), "--standby", "--takeover-after", 2
    with contextlib.ExitStack() as stack:
        holder, standby = (stack.enter_context(ServerProcess(*flags)) for _ in range(2))
        address = f"{standby.address}|{holder.address}"
        client = stack.enter_context(gp.ParameterServerClient(address, 0))
        client.initialize_parameters(MODEL)
        client.submit_update(MODEL, report={"loss": 2})
        watch = stack.enter_context(Watch(address))
        watch.sees("0", 2)
        eventually(lambda: watch.samples()[-1]["storage"]["standby"] == standby.address)

        holder.kill()
        client.submit_update(MODEL, report={"loss": 1})
        watch.sees("0", 1)
        assert (watch.reported("0"), watch.samples()[-1]["storage"]["standby"]) == ([2, 1], None)
        assert sum(each["rounds"] for each in watch.samples()) == 2


def test_a_mistake_is_one_line():
    with reserved_address() as nobody, gp.serve(gp.ParameterServer()) as endpoint:
        for flags, text in [
            ([nobody, "--timeout", 0.2], nobody),
            ([endpoint.address, "--bind", endpoint.address], "in use"),
        ]:
            done = gradpool("watch", *flags)
            (line,) = done.stderr.splitlines()
            assert (done.returncode, done.stdout) == (1, "") and text in line

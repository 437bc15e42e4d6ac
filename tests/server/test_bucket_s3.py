"""`gradpool serve` on an S3 server. Each test runs in a namespace of its own; see support/s3.py."""

import json
import os
import random
import tempfile

import pytest
import safetensors.numpy

import gradpool as gp
from gradpool._server.storage.bucket import store
from support import bucket_chaos, s3
from support.processes import ServerProcess, gradpool
from support.servers import eventually, f32

pytestmark = pytest.mark.slow

URL = f"s3://{s3.BUCKET}/runs/one"


def mistakes():
    with s3.server() as port, s3.Relay(port) as relay:
        for url, fault, reason in [
            ("s3://absent/job", None, "the bucket does not exist"),
            (URL, 403, "refuses these credentials"),
            (URL, "ignore condition", "ignores conditional writes"),
        ]:
            relay.fault = lambda *_, fault=fault: fault
            done = gradpool("serve", "--checkpoint", url, env=relay.env)
            assert (done.returncode, done.stdout) == (1, "") and reason in done.stderr
            assert len(done.stderr.splitlines()) == 1


def the_same_command_twice():
    def status(where):
        return json.loads(gradpool("status", "--json", "--timeout", 30, where).stdout)

    flags = ["--checkpoint", URL, "--takeover-after", 2, "--optimizer", "sgd", "--lr", 1]
    with (
        s3.server() as port,
        s3.Relay(port) as relay,
        ServerProcess(*flags, "--standby", env=relay.env) as first,
        ServerProcess(*flags, "--standby") as second,
        gp.ParameterServerClient(both := f"{second.address}|{first.address}", 0) as client,
    ):
        client.initialize_parameters({"w": f32(0)})
        faults = iter([503, "lose reply", "hang up", 0.1] * 3)
        relay.fault = lambda method, path: next(faults, None) if "/journal/" in path else None
        for step in range(1, 6):
            assert client.push_pull({"w": f32(-1)})["w"] == step
        assert next(faults, None) is None
        eventually(lambda: status(second.address)["current_version"] == 5)
        assert status(second.address)["storage"]["standing_by"]
        eventually(lambda: status(both)["storage"]["standby"] == second.address)
        assert (
            "this one is its standby" in gradpool("status", "--timeout", 30, second.address).stdout
        )
        refused = gradpool("serve", *flags)
        assert refused.returncode == 1 and "in use by another server" in refused.stderr

        first.kill()
        assert client.push_pull({"w": f32(-1)})["w"] == 6
        assert second.stop() == 0 and status(URL)["current_version"] == 6
        with tempfile.NamedTemporaryFile() as file:
            assert gradpool("export", URL, file.name).returncode == 0
            assert safetensors.numpy.load_file(file.name)["w"] == 6
        with ServerProcess("--init", URL, "--checkpoint", f"{URL}-next") as next_job:
            assert status(next_job.address)["num_parameters"] == 1


def whole_or_in_parts():
    store._PART_BYTES, store._PARTS_AT_ONCE = 5 << 20, 2  # S3's smallest part
    with s3.server() as port, s3.Relay(port) as relay:
        os.environ.update(relay.env)
        objects = store.ObjectStore(URL)
        for size, methods in (10 << 20, "PUT"), ((10 << 20) + 1, "POST PUT PUT PUT POST"):
            relay.requests.clear()
            objects.put("object", data := random.Random(size).randbytes(size))
            assert [method for method, _ in relay.requests] == methods.split()
            assert bytes(objects.get("object")) == data


def every_fault():
    generator, faults = random.Random(1), list(bucket_chaos.WEIGHTS)
    generator.shuffle(faults)
    with s3.server() as port:
        happened, pushes, takeovers = bucket_chaos.run("asynchronous", faults, generator, port)
    assert happened.total() >= len(faults) - 2 and takeovers >= 4
    assert pushes["acknowledged"] and pushes.keys() <= {"acknowledged", "refused", "unknown"}


def test_a_missing_bucket_wrong_credentials_and_no_conditional_writes_are_named_at_start():
    s3.isolated(mistakes)


def test_a_standby_takes_over_from_a_killed_server_and_the_other_commands_read_the_url():
    s3.isolated(the_same_command_twice)


def test_an_object_goes_in_parts_only_if_they_would_not_all_be_in_flight_at_once():
    s3.isolated(whole_or_in_parts)


@pytest.mark.timeout(300)
def test_every_push_is_accounted_for_under_every_kind_of_fault():
    s3.isolated(every_fault, timeout=280)

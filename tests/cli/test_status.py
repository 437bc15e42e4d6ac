import dataclasses
import json
import signal

import numpy as np
import pytest
import trustme
from click.testing import CliRunner

import gradpool as gp
from gradpool._cli import main
from gradpool._cli.monitor import status_table
from support.processes import Process, ServerProcess
from support.ranks import reserved_address
from support.servers import Rig, eventually, f32


@pytest.fixture
def rig():
    with Rig("tcp") as rig:
        yield rig


def status(*arguments):
    return CliRunner().invoke(main, ["status", *map(str, arguments)], catch_exceptions=False)


def rows(result):
    assert result.exit_code == 0, result.stderr
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def failure(result):
    assert result.exit_code != 0 and result.stdout == ""
    [line] = result.stderr.splitlines()
    return line


def test_json_has_the_stats_fields_and_looking_is_not_joining(rig):
    rig.start([f32(0, 0)], num_nodes=3, optimizer=gp.optim.SGD())
    rig.client(1).push_gradients([f32(3, 4)])
    [line] = rows(status(rig.target(), "--json"))
    stats = json.loads(line)
    assert list(stats) == [field.name for field in dataclasses.fields(gp.ParameterServerStats)]
    assert (stats["waiting_for"], stats["active_workers"], stats["total_pulls"]) == ([0, 2], 1, 0)
    assert stats["workers"][0]["worker_id"] == 1


def test_the_table_shows_the_round_and_each_worker(rig):
    server = rig.start([f32(0, 0)], num_nodes=3, optimizer=gp.optim.SGD())
    rig.client(0)
    worker = rig.client(1)
    worker.push_gradients([f32(3, 4)])
    server.force_aggregation()
    worker.push_gradients([f32(3, 4)], base_version=0)
    table = rows(status(rig.target()))
    assert {
        "open round 1 pending, waiting for 0, 2",
        "contributions 2 accepted, 0 refused",
        "gradient norm 5",
        "0 connected 0 - - awaited",
    } <= set(table)
    assert any(row.startswith("1 connected 2 ") and row.endswith(" s ago 1") for row in table)


def test_a_long_table_keeps_the_worker_that_the_round_waits_for(rig):
    server = rig.start([f32(0)], num_nodes=100)
    for node in range(99):
        server.submit_update(node, [f32(1)])
    rig.client(99)
    table = rows(status(rig.target()))
    assert "99 connected 0 - - awaited" in table
    assert "and 68 more; --json lists them" in table


def test_a_diloco_workers_state_and_loss_are_whole_in_80_columns(rig, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    server = rig.start([f32(0)], num_nodes=2)
    rig.client(0)
    stats, report = server.stats(), {"loss": 0.06543, "accuracy": 0.9375}
    worker = dataclasses.replace(stats.workers[0], steps=1300, host="ip-10-0-12-34", report=report)
    worker.timings.update(compute=7.0, transfer=1.0, wait=2.0)
    status_table.show("server", [dataclasses.replace(stats, workers=[worker])], live=False)
    table = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "0 connected 0 - - awaited" in table
    assert "0 70% 10% 20% 1,300 ip-10-0-12-34 loss=0.06543 accuracy=0.9375" in table


def test_an_empty_server_has_a_status(rig):
    rig.start()
    assert "tensors none: not initialised" in rows(status(rig.target()))


def test_shards_are_shown_together_or_alone(rig):
    shards = [rig.start(), rig.start()]
    rig.client(shards=shards).initialize_parameters([np.zeros(1 << 18, np.float32)])
    first, second = map(rig.target, shards)
    both, alone = (
        json.loads(status(each, "--json").stdout) for each in (f"{first}, {second}", second)
    )
    assert both["memory_usage_mb"] == pytest.approx(2 * alone["memory_usage_mb"], rel=0.1)
    assert "original order" in failure(status(f"{second},{first}"))


def test_a_dead_or_frozen_server_is_one_line():
    with reserved_address() as address:
        assert address in failure(status(address, "--timeout", 0.2))
    with ServerProcess() as server:
        server.process.send_signal(signal.SIGSTOP)
        assert server.address in failure(status(server.address, "--timeout", 0.2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Missing argument 'ADDRESS'"),
        (["\x1b[2J"], r"malformed address '\x1b[2J'"),
        (["127.0.0.1:1", "--interval", "0"], "--interval must be"),
        (["127.0.0.1:1", "--timeout", "nan"], "--timeout must be"),
        (["127.0.0.1:1", "--tls-ca", __file__], "cannot read certificates"),
        (["127.0.0.1:1", "--tls-key", __file__], "needs --tls-cert"),
    ],
)
def test_a_mistake_is_one_line(arguments, message):
    assert message in failure(status(*arguments))


def test_watch_goes_on_through_a_restart_and_ends_on_ctrl_c():
    with (
        ServerProcess() as server,
        Process("status", server.address, "--watch", "--json", "--interval", 0.05) as watch,
    ):
        assert json.loads(watch.read_line())["num_parameters"] == 0
        server.kill()
        eventually(lambda: server.address in watch.log)
        server.restart()
        with gp.ParameterServerClient(server.address) as client:
            client.initialize_parameters([f32(0)])
        eventually(lambda: json.loads(watch.read_line())["num_parameters"] == 1)
        assert watch.stop(signal.SIGINT) == 0
        assert "Traceback" not in watch.log


def test_a_token_and_mutual_tls_admit_only_who_has_both(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca")
    own = authority.issue_cert("127.0.0.1")
    own.cert_chain_pems[0].write_to_path("cert")
    own.private_key_pem.write_to_path("key")
    authority.issue_cert("client.test").private_key_and_cert_chain_pem.write_to_path("client")
    (tmp_path / "token").write_text("secret\n")
    flags = "--token-file token --tls-cert cert --tls-key key --tls-client-ca ca"
    with ServerProcess(*flags.split()) as server:

        def ask(flags):
            return status(server.address, "--timeout", 30, *flags.split())

        assert rows(ask("--token-file token --tls-ca ca --tls-cert client"))
        assert "token" in failure(ask("--tls-ca ca --tls-cert client"))
        monkeypatch.setenv("GRADPOOL_TOKEN", "secret")
        assert rows(ask("--tls-ca ca --tls-cert client"))
        for lacking in ("", "--tls-ca ca", "--tls --tls-cert client"):
            assert "TLS" in failure(ask(lacking))


def test_the_table_shows_the_settings_and_why_a_worker_is_refused(rig):
    rig.start({"\x1b[2J": f32(0)}, optimizer=gp.optim.SGD(0.25), staleness=gp.Staleness(3))
    worker = rig.client(7)
    worker.pull_parameters()
    with pytest.raises(gp.NonFiniteError):
        worker.push_gradients([f32(np.nan)])
    result = status(rig.target())
    text = " ".join(rows(result))
    assert "7 connected 0 (1 refused)" in text and "worker 7 was last refused: gradient" in text
    assert "SGD(lr=0.25" in text and "staleness.limit=3" in text
    assert "\x1b" not in result.stdout


def test_a_checkpoint_shows_what_its_journal_holds_too(tmp_path):
    path, server = tmp_path / "model", gp.ParameterServer()
    server.initialize([f32(0)])
    with gp.serve(server, checkpoint=path, journal=True):
        server.submit_update(0, [f32(1)])
        assert "contributions 1 accepted, 0 refused" in rows(status(path))


def test_a_checkpoint_shows_what_a_server_that_loads_it_would(tmp_path):
    path = tmp_path / "model.safetensors"
    server = gp.ParameterServer(gp.AveragingStrategy.median(), 2, optimizer=gp.optim.Adam())
    server.initialize([f32(0, 0)])
    for node in 1, 0, 1:
        server.submit_update(node, [f32(3, 4)])
    server.save(path)
    [line] = rows(status(path, "--json"))
    loaded = json.loads(json.dumps(dataclasses.asdict(gp.ParameterServer.load(path).stats())))
    assert json.loads(line) == loaded | {"memory_usage_mb": 0, "waiting_for": []}
    assert "contributions 2 accepted, 0 refused" in rows(status(path))
    assert "nor a file" in failure(status(tmp_path / "missing"))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert "checksum does not match" in failure(status(path))

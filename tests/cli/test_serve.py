import json
import os
import pathlib
import pickle
import resource
import shutil
import signal
import socket
import zipfile

import ml_dtypes
import numpy as np
import psutil
import pytest
import safetensors.numpy
from click.testing import CliRunner

import gradpool as gp
from gradpool._cli import main
from gradpool._client.client import core_of
from support.processes import Process, Script, ServerProcess, gradpool
from support.ranks import run_ranks
from support.servers import assert_same_bits, eventually, f32

MODEL = {"w": f32(1, 2, 3), "b": f32(4)}


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_stepped(path="saved", **settings):
    server = gp.ParameterServer(**settings)
    server.initialize(MODEL)
    server.submit_update(0, {name: 2 * value for name, value in MODEL.items()}, base_version=0)
    server.force_aggregation()
    server.save(path)
    return server


def served(flags):
    """The settings and the model of a server started with these flags."""
    with ServerProcess(*flags.split()) as server, gp.ParameterServerClient(server.address) as c:
        return vars(core_of(c).settings), c.pull_parameters() if "--init" in flags else None


def settings_of(**settings):
    return vars(gp.ParameterServer(**settings)._coordinator.settings)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_and_a_restart_resumes_bit_for_bit_ahead_of_init(number):
    np.savez("init.npz", **MODEL)
    local = gp.ParameterServerClient(gp.ParameterServer(optimizer=gp.optim.Adam(0.1)), 0)
    local.initialize_parameters(MODEL)
    flags = "--init init.npz --checkpoint saved --optimizer aDaM --lr 0.1"
    with ServerProcess(
        *flags.split(), preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as server:
        with gp.ParameterServerClient(server.address, 0) as client:
            assert_same_bits(client.push_pull(MODEL), local.push_pull(MODEL))
            assert server.stop(number) == 0
        assert server.read_line() == ""
        os.remove("init.npz")
        server.restart()
        with gp.ParameterServerClient(server.address, 0) as client:
            assert_same_bits(client.push_pull(MODEL), local.push_pull(MODEL))
            assert client.get_local_version() == 2
        assert "resumed from 'saved' at version 1" in server.log
        assert server.log.count('"optimizer": "Adam(lr=0.1, ') == 2


def test_a_kill_costs_only_the_versions_since_the_last_periodic_save():
    flags = "--checkpoint saved --no-journal --checkpoint-every 3 --optimizer sgd --lr 1"
    with ServerProcess(*flags.split()) as server:
        with gp.ParameterServerClient(server.address, 0) as client:
            client.initialize_parameters([f32(0)])
            assert not os.path.exists("saved")
            for _ in range(7):
                client.push_pull([f32(-1)])
        server.restart()
        with gp.ParameterServerClient(server.address) as client:
            assert client.pull_parameters()["0"] == client.get_local_version() == 6


def test_with_a_journal_a_kill_costs_nothing_and_a_client_notices_none():
    np.savez("init.npz", w=f32(0))
    flags = "--checkpoint saved --optimizer sgd --lr 1"
    with ServerProcess(*flags.split()) as server, gp.ParameterServerClient(server.address, 0) as c:
        server.restart("--init", "init.npz")  # since it has no model yet
        assert [c.push_pull([f32(-1)])["w"] for _ in range(3)] == [1, 2, 3]
        server.restart("--init", "init.npz", "--lr", 10)
        assert c.push_pull([f32(-1)])["w"] == 13
        assert "resumed from 'saved' at version 3" in server.log


def test_without_a_checkpoint_a_model_that_has_stepped_is_saved_for_its_user_alone(tmp_path):
    env, state = {"XDG_STATE_HOME": "", "HOME": str(tmp_path)}, tmp_path / ".local/state/gradpool"

    def run(*flags, updates):
        with ServerProcess("--workers", 2, *flags, env=env, umask=0o022) as server:
            for count in range(updates):
                with gp.ParameterServerClient(server.address, count % 2) as client:
                    assert client.initialize_parameters([f32(0)]) == (count == 0)
                    client.submit_update([f32(5)])
            assert server.stop() == 0
            return server.log

    run("--no-checkpoint", updates=2)
    assert not state.exists()
    log = run(updates=3)
    [saved] = state.glob("*.safetensors")
    assert repr(str(saved)) in log
    run(updates=1)  # which neither resumes nor steps
    modes = {path.name: path.stat().st_mode & 0o777 for path in [state, *state.iterdir()]}
    assert modes == {"gradpool": 0o700, saved.name: 0o600, f"{saved.name}.journal.1": 0o600}
    resumed = gp.ParameterServer.load(saved)
    assert (resumed.snapshot()["0"], resumed.pending_updates_count()) == (5, 1)


def test_a_state_folder_that_cannot_be_made_is_refused_with_the_ways_out(tmp_path):
    (tmp_path / "file").touch()
    result = gradpool("serve", env={"XDG_STATE_HOME": str(tmp_path / "file")})
    assert result.returncode == 1 and "--checkpoint FILE, or --no-checkpoint" in result.stderr


def test_the_init_that_a_checkpoint_began_from_resumes_it_in_any_order_and_format():
    save_stepped()
    safetensors.numpy.save_file(MODEL | {"extra": f32(0)}, "same.safetensors")
    for init in "same.safetensors --skip extra", "saved":
        assert served(f"--checkpoint saved --init {init}")[1]["b"] == 8


def test_a_journal_that_cannot_be_synced_ends_the_server_for_its_supervisor_to_restart():
    source = """
        from unittest import mock
        import click
        from gradpool._cli import main
        def break_the_disk(line):
            os.fsync = mock.Mock(side_effect=OSError(5, "Input/output error"))
            print(line)
        click.echo = break_the_disk
        main(["serve", "--checkpoint", "saved", "--journal"])
    """
    with Script(source) as server:
        with pytest.raises(gp.ServerUnavailableError):
            gp.ParameterServerClient(server.read_line().split()[-1], 0, connect_timeout=1)
        assert server.process.wait(60) == 1
        assert server.log.splitlines()[-1].startswith("Error: cannot sync the journal")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_start_up_exits_cleanly(number):
    os.mkfifo("slow")
    with Process("serve", "--token-file", "slow") as server:
        with open("slow", "wb"):  # returns once the server is reading
            assert server.stop(number) == 0
        assert server.log == server.read_line() == ""


def test_a_last_save_that_fails_is_a_failure():
    os.mkdir("gone")
    with ServerProcess("--checkpoint", "gone/saved", "--no-journal") as server:
        with gp.ParameterServerClient(server.address) as client:
            client.initialize_parameters(MODEL)
        shutil.rmtree("gone")
        assert server.stop() == 1
        assert server.log.splitlines()[-1].startswith("Error: cannot write checkpoint")


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", {}),
        (
            "--workers 5 --quorum 4 --min-updates 2 --round-timeout 7.5 --lost-after 0 "
            "--strategy arithmetic --clip-grad-norm 2 --staleness-limit 0 --staleness-factor 0.5 "
            "--no-deterministic --no-check-finite "
            "--optimizer ADAMW --lr 0.5 --betas 0.1 0.2 --eps 0.3 --weight-decay 0",
            {
                "num_nodes": 5,
                "expected_updates_per_round": 4,
                "min_updates_per_round": 2,
                "round_timeout": 7.5,
                "lost_after": 0,
                "strategy": gp.AveragingStrategy.arithmetic(),
                "clip_grad_norm": 2,
                "staleness": gp.Staleness(0, 0.5),
                "deterministic": False,
                "check_finite": False,
                "optimizer": gp.optim.AdamW(0.5, betas=(0.1, 0.2), eps=0.3, weight_decay=0),
            },
        ),
        (
            "--quorum all --strategy ema:0.75",
            {"expected_updates_per_round": "all", "strategy": gp.AveragingStrategy.ema(0.75)},
        ),
        (
            "--optimizer rmsprop --alpha 0.5 --centered --momentum 0.25",
            {"optimizer": gp.optim.RMSprop(alpha=0.5, centered=True, momentum=0.25)},
        ),
    ],
)
def test_flags_become_settings(flags, settings):
    assert served(flags)[0] == settings_of(**settings)


@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ("", {}),
        ("--lr 0.5", {"optimizer": gp.optim.SGD(0.5, momentum=0.9, nesterov=True)}),
        ("--optimizer sgd --no-nesterov", {"optimizer": gp.optim.SGD(0.1, momentum=0.9)}),
        (
            "--staleness-limit none --workers 8 --deterministic --optimizer none",
            {
                "staleness": gp.Staleness(None, 0.5),
                "num_nodes": 8,
                "deterministic": True,
                "optimizer": None,
            },
        ),
    ],
)
def test_each_flag_overrides_only_its_own_saved_setting(flags, changed):
    saved = {
        "num_nodes": 3,
        "optimizer": gp.optim.SGD(0.1, momentum=0.9, nesterov=True),
        "staleness": gp.Staleness(4, 0.5),
        "deterministic": False,
    }
    save_stepped(**saved)
    assert served(f"--checkpoint saved {flags}")[0] == settings_of(**saved | changed)


def test_a_hyperparameter_applies_to_every_saved_group():
    save_stepped(optimizer={"w": gp.optim.Adam(eps=0.5), "b": gp.optim.SGD(momentum=0.5)})
    assert served("--checkpoint saved --lr 2")[0]["optimizer"] == {
        "w": gp.optim.Adam(2, eps=0.5),
        "b": gp.optim.SGD(2, momentum=0.5),
    }


def test_init_keeps_a_safetensors_files_dtypes_and_the_order_of_its_data():
    model = {
        "z": np.arange(3),
        "y": f32(1.5).reshape(()),
        "x": f32(1, 2).astype(ml_dtypes.bfloat16),
    }
    safetensors.numpy.save_file(model, "init.safetensors")  # the widest dtype first
    assert_same_bits(served("--init init.safetensors")[1], model)


def test_init_keeps_an_npz_files_order_and_buffers_are_not_stepped():
    model = {"z": f32(1), "bn.running_mean": f32(2), "mask[0]": f32(3)}
    np.savez_compressed("init.npz", **model)
    flags = "--init init.npz --buffer *.running_* --buffer mask[0] --optimizer sgd --lr 1"
    with ServerProcess(*flags.split()) as server, gp.ParameterServerClient(server.address, 0) as c:
        stepped = c.push_pull([f32(10)] * 3)
    assert_same_bits(stepped, {"z": f32(-9), "bn.running_mean": f32(10), "mask[0]": f32(10)})


def test_init_takes_only_the_parameters_of_a_checkpoint():
    server = save_stepped(optimizer=gp.optim.Adam())
    settings, model = served("--init saved --optimizer sgd")
    assert settings["optimizer"] == gp.optim.SGD()
    assert_same_bits(model, server.snapshot())


def test_a_second_server_on_the_checkpoint_is_refused_and_the_first_saves():
    with ServerProcess("--checkpoint", "saved", "--optimizer", "sgd") as server:
        second = gradpool("serve", "--checkpoint", "saved")
        assert second.returncode == 1 and "in use by another server" in second.stderr
        with gp.ParameterServerClient(server.address, 0) as client:
            client.initialize_parameters(MODEL)
            client.push_gradients(MODEL)
        assert server.stop() == 0
    assert gp.ParameterServer.load("saved").current_round() == 1


def test_the_round_log_gets_a_line_for_each_round_after_what_a_kill_left():
    pathlib.Path("rounds").write_text('{"time": 17')
    flags = "--round-log rounds --optimizer sgd --staleness-limit 1"
    with ServerProcess(*flags.split()) as server:
        with gp.ParameterServerClient(server.address, 3) as client:
            client.initialize_parameters(MODEL)
            for weight in 1, 2:
                client.push_gradients(MODEL, weight=weight, base_version=0)
            eventually(lambda: pathlib.Path("rounds").read_text().count("\n") == 3)
            with pytest.raises(gp.StaleUpdateError):
                client.push_gradients(MODEL, weight=5, base_version=0)
        assert server.stop() == 0
    torn, *lines = pathlib.Path("rounds").read_text().splitlines()
    assert torn == '{"time": 17'
    assert [
        (line["version"], each["node_id"], each["weight"], each["staleness"], bool(each["refused"]))
        for line in map(json.loads, lines)
        for each in line["contributions"]
    ] == [(1, 3, 1, 0, False), (2, 3, 2, 1, False), (None, 3, 5, 2, True)]


def test_a_round_log_on_a_full_disk_is_reported_once_and_training_goes_on():
    with ServerProcess("--round-log", "/dev/full", "--optimizer", "sgd") as server:
        with gp.ParameterServerClient(server.address, 0) as client:
            client.initialize_parameters(MODEL)
            assert [client.push_gradients(MODEL) for _ in range(3)] == [1, 2, 3]
        assert server.stop() == 0
        assert server.log.count("No space left") == 1


def test_the_descriptor_limit_is_raised():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with ServerProcess(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))
    ) as server:
        assert psutil.Process(server.pid).rlimit(resource.RLIMIT_NOFILE) == (hard, hard)


def test_the_log_tells_of_members_refusals_and_checkpoints_but_not_of_steps():
    flags = "--workers 2 --quorum 1 --lost-after 0 --optimizer sgd --checkpoint saved"
    token = "open sesame"
    env = {"GRADPOOL_TOKEN": token}
    with ServerProcess(*flags.split(), "--log-level", "debug", env=env) as server:
        with gp.ParameterServerClient(server.address, 0, token=token) as client:
            client.initialize_parameters({"\x1b[2J": f32(0)})
            eventually(lambda: server.log.count("DEBUG saved version 0") == 2)  # with the model
            quiet = server.log
            for _ in range(50):
                client.push_pull([f32(1)])
                client.snapshot()
                client.get_server_stats()
            assert server.log == quiet
            with pytest.raises(gp.NonFiniteError):
                client.push_pull([f32(np.nan)])
            client.leave()
        with pytest.raises(gp.AuthenticationError):
            gp.ParameterServerClient(server.address, token="guess")
        with pytest.raises(KeyError), gp.ParameterServerClient(server.address, 1, token=token):
            raise KeyError
        eventually(lambda: "WARNING lost worker 1" in server.log)
        server.stop()
        log = server.log
    for event in (
        "INFO worker 0 connected",
        "INFO refused a contribution from worker 0",
        "INFO worker 0 left",
        "WARNING refused 127.0.0.1:",
        "INFO saved version 50",
    ):
        assert event in log
    assert token not in log and "\x1b" not in log


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def write_bad_files():
    save_stepped(optimizer=gp.optim.Adam())
    pathlib.Path("cut").write_bytes(pathlib.Path("saved").read_bytes()[:-1])
    pathlib.Path("empty").touch()
    pathlib.Path("derived").write_text(gp.derive_token("root", worker_id=3))
    pathlib.Path("pickle.npz").write_bytes(pickle.dumps(Trap()))
    np.savez("objects.npz", w=np.array([Trap()]))
    np.savez("good.npz", **MODEL)
    np.savez("nearly.npz", **MODEL | {"b": f32(5)})
    np.savez("nothing.npz")
    np.savez("text.npz", w=np.array(["a"]))
    np.savez("half.npz", w=f32(1).astype(ml_dtypes.bfloat16))
    with zipfile.ZipFile("torch.npz", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(Trap()))
    shards = [gp.ParameterServer(), gp.ParameterServer()]
    with gp.ParameterServerClient(shards) as client:
        client.initialize_parameters(MODEL)
    shards[0].save("shard")


MISTAKES = {
    "--bogus": "No such option",
    "--bind nowhere": "malformed address 'nowhere'",
    "--bind {taken}": "cannot listen on {taken}: Address already in use",
    "--bind 0.0.0.0:0": "($GRADPOOL_TOKEN or --token-file), or pass --insecure",
    "--metrics {taken}": "cannot serve metrics on {taken}",
    "--workers 0": "--workers must be from 1",
    "--workers 2 --quorum 3": "--quorum is 3, more than --workers (2)",
    "--quorum most": "'most' is not",
    "--round-timeout -1": "--round-timeout must be",
    "--strategy momentum": "momentum:BETA",
    "--strategy ema:2": "ema's decay must be",
    "--strategy ema:0.5 --optimizer sgd": "give --optimizer with",
    "--optimizer lion": "'lion' is not one of",
    "--lr 0.1": "--lr needs an --optimizer",
    "--optimizer sgd --lr nan": "lr must be finite",
    "--optimizer adam --momentum 0.9": "Adam has no --momentum",
    "--checkpoint-every 5": "needs --checkpoint",
    "--journal": "--journal needs --checkpoint",
    "--journal --checkpoint saved --bind {taken}": "Address already in use",
    "--checkpoint saved --no-checkpoint": "contradicts",
    "--checkpoint saved --init good.npz --skip b": "is not the model that checkpoint 'saved' began",
    "--checkpoint saved --init nearly.npz": "is not the model that checkpoint 'saved' began",
    "--round-log saved.journal.7 --checkpoint ./saved": "a file of its own",
    "--checkpoint .": "is a directory",
    "--checkpoint absent/saved": "cannot write checkpoint",
    "--checkpoint cut --init good.npz": "checksum does not match",
    "--checkpoint empty": "cannot load checkpoint",
    "--checkpoint saved --optimizer sgd": "first step with Adam",
    "--checkpoint saved --optimizer none --strategy ema:0.5": "first step with Adam",
    "--init absent.safetensors": "No such file",
    "--init .": "Is a directory",
    "--init empty": "cannot read 'empty'",
    "--init cut": "cannot read 'cut'",
    "--init shard": "one shard",
    "--init pickle.npz": "not a zip file",
    "--init objects.npz": "Object arrays cannot be loaded",
    "--init torch.npz": "'data.pkl' is not an array",
    "--init nothing.npz": "at least one tensor",
    "--init text.npz": "tensor 'w'",
    "--init half.npz": "bfloat16",
    "--init good.npz --buffer x*": "matches no tensor",
    "--buffer w": "needs --init",
    "--skip w": "--skip needs --init",
    "--round-log absent/rounds": "cannot write the round log",
    "--round-log saved --checkpoint ./saved": "a file of its own",
    "--strategy median --workers 3 --no-deterministic": "needs --deterministic",
    "--token-file derived --checkpoint new": "this is worker 3's token",
    "--token-file empty": "is empty",
    "--token-file absent": "does not exist",
    "--tls-cert empty": "cannot read a certificate",
    "--tls-client-ca empty": "need --tls-cert",
}


@pytest.mark.parametrize("flags", MISTAKES)
def test_a_mistake_is_one_line_and_changes_no_file(flags, tmp_path):
    write_bad_files()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def invoke(_, arguments):  # in a process of its own, since the command handles signals
        os.chdir(tmp_path)
        result = CliRunner().invoke(main, ["serve", *arguments], catch_exceptions=False)
        return result.exit_code, result.stdout, result.stderr

    with socket.create_server(("127.0.0.1", 0)) as sock:
        taken = f"127.0.0.1:{sock.getsockname()[1]}"
        [(status, stdout, stderr)] = run_ranks(1, invoke, flags.format(taken=taken).split())
    [line] = stderr.splitlines()
    assert MISTAKES[flags].format(taken=taken) in line
    assert status in (1, 2) and stdout == ""
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

"""What a checkpoint keeps, and when a served one is written."""

import os
import pathlib
import threading

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import gradpool as gp
from support.disk import features_of
from support.servers import assert_same_bits, f32

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
FIXTURES = pathlib.Path(__file__).with_name("format1")


def random_model(seed):
    generator = np.random.default_rng(seed)
    model = {np.dtype(t).name: generator.normal(size=(3, 23)).astype(t) for t in FLOATS}
    return model | {
        "scalar": np.float32(generator.normal()),
        "empty": np.zeros((0, 4), np.float32),
        "running": generator.normal(size=5).astype(np.float32),
        "count": np.array([seed]),
    }


def started(model=None, **settings):
    server = gp.ParameterServer(**settings)
    server.initialize(model or {"w": f32(0)})
    return server


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": gp.optim.SGD(0.1, momentum=0.9, dampening=0.3)},
        {"optimizer": gp.optim.Adam(0.01), "clip_grad_norm": 0.5},
        {"optimizer": gp.optim.AdamW(0.01), "staleness": gp.Staleness(None, 0.7)},
        {"optimizer": gp.optim.Adagrad(0.1), "deterministic": False},
        {"optimizer": gp.optim.RMSprop(momentum=0.5, centered=True)},
        {"strategy": gp.AveragingStrategy.momentum(0.9)},
        {"strategy": gp.AveragingStrategy.ema(0.9)},
        {"strategy": gp.AveragingStrategy.weighted()},
        {"strategy": gp.AveragingStrategy.median(), "staleness": gp.Staleness(exponent=0.5)},
        {"strategy": gp.AveragingStrategy.trimmed_mean(0.2)},
        {"optimizer": gp.optim.Yogi()},
    ],
    ids=lambda settings: str(next(iter(settings.values()))).split("(")[0],
)
def test_resuming_at_every_round_gives_the_bits_of_never_stopping(settings, tmp_path):
    def advance(server, step):
        for node in range(2):
            values = random_model(2 * step + node + 1)
            with gp.ParameterServerClient(server, node) as client:
                if "strategy" in settings or step == 3:
                    client.submit_update(values, base_version=step // 2)
                else:
                    del values[list(values)[step % 4]]  # so that step counts differ
                    client.push_gradients(values, base_version=step // 2)

    steady, resumed = (gp.ParameterServer(num_nodes=2, **settings) for _ in range(2))
    for server in steady, resumed:
        server.initialize(random_model(0), buffers=["running"])
        server.set_node_weight(1, 0.3)
    for step in range(6):
        resumed.save(tmp_path / "model")
        resumed = gp.ParameterServer.load(tmp_path / "model")
        advance(steady, step)
        advance(resumed, step)
        assert_same_bits(resumed.snapshot(), steady.snapshot())
    assert (resumed.current_round(), resumed.get_update_count(1)) == (6, 6)
    assert resumed.stats().total_pushes == 12


def test_only_closed_rounds_are_saved_and_given_settings_override(tmp_path):
    server = started(num_nodes=2)
    for node, value in (0, 2), (1, 4), (0, 100):
        server.submit_update(node, {"w": f32(value)})
    server.save(tmp_path / "model")
    resumed = gp.ParameterServer.load(tmp_path / "model", num_nodes=3)
    assert (resumed.snapshot()["w"], resumed.get_update_count(0)) == (3, 1)
    assert resumed.stats().waiting_for == [0, 1, 2]
    with pytest.raises(TypeError, match="num_workers"):
        gp.ParameterServer.load(tmp_path / "model", num_workers=3)


def test_every_counter_resumes(tmp_path):
    server = started(optimizer=gp.optim.SGD(1.0))
    with gp.ParameterServerClient(server, 4) as client:
        for _ in range(3):
            client.push_pull([f32(2)], base_version=0)
        with pytest.raises(gp.NonFiniteError):
            client.push_pull([f32(np.nan)])
    server.save(tmp_path / "model")
    before, after = server.stats(), gp.ParameterServer.load(tmp_path / "model").stats()
    assert (after.total_pushes, after.total_pulls, after.rejected_updates) == (3, 3, 1)
    assert (after.staleness_histogram, after.last_gradient_norm) == ({0: 1, 1: 1, 2: 1}, 2)
    assert (after.bytes_received, after.bytes_sent) == (before.bytes_received, before.bytes_sent)
    assert [(w.worker_id, w.updates, w.refused) for w in after.workers] == [(4, 3, 1)]


def test_ids_that_only_ever_connected_are_not_saved(tmp_path):
    server = started()
    for node in range(20):
        gp.ParameterServerClient(server, node).close()
    server.submit_update(7, [f32(1)])
    server.save(tmp_path / "model")
    workers = gp.ParameterServer.load(tmp_path / "model").stats().workers
    assert [worker.worker_id for worker in workers] == [7]


def first_one(contributions):
    return contributions[0].tensors


@pytest.mark.parametrize(
    ("settings", "feature"),
    [
        ({"strategy": gp.AveragingStrategy.ema(0.5), "staleness": gp.Staleness(3, 0.5)}, None),
        ({"strategy": gp.AveragingStrategy.median()}, "median"),
        ({"strategy": gp.AveragingStrategy.trimmed_mean(0.25)}, "trimmed_mean"),
        ({"strategy": gp.AveragingStrategy.custom(first_one)}, "custom"),
        ({"staleness": gp.Staleness(exponent=0.5)}, "staleness_exponent"),
        ({"repeats": True}, "repeats"),
        ({"optimizer": {"w": gp.optim.Yogi()}}, "Yogi"),
    ],
)
def test_a_file_names_the_features_that_it_needs(settings, feature, tmp_path):
    server = started(num_nodes=2, **settings)
    server.save(tmp_path / "model")
    assert features_of(tmp_path / "model") == {"origin", feature} - {None}
    rule = settings if feature == "custom" else {}
    resumed = gp.ParameterServer.load(tmp_path / "model", **rule)
    assert resumed.stats().settings == server.stats().settings


def test_the_state_of_an_optimizer_that_a_push_brought_is_a_feature_too(tmp_path):
    server = started()
    with gp.ParameterServerClient(server, 0) as client:
        client.push_gradients([f32(1)], optimizer=gp.optim.Yogi())
    server.save(tmp_path / "model")
    assert features_of(tmp_path / "model") == {"origin", "Yogi"}


def test_a_custom_rule_must_be_given_again(tmp_path):
    started(strategy=gp.AveragingStrategy.custom(first_one), num_nodes=2).save(tmp_path / "model")
    with pytest.raises(gp.CheckpointError, match=r"custom rule.*strategy="):
        gp.ParameterServer.load(tmp_path / "model")


def test_names_too_long_for_a_header_are_saved_and_opened(tmp_path):
    model = {f"{n:4096}": f32(n) for n in range(4200)} | random_model(0)  # 17 MB, written 6 times
    server = started(model, optimizer=gp.optim.RMSprop(momentum=0.5, centered=True))
    server.submit_update(0, model | random_model(1))
    server.save(tmp_path / "model")
    assert features_of(tmp_path / "model") == {"job", "origin", "packed"}
    resumed = gp.ParameterServer.load(tmp_path / "model")
    for each in server, resumed:
        each.submit_update(0, model)
    assert_same_bits(resumed.snapshot(), server.snapshot())


def test_plain_safetensors_opens_it(tmp_path):
    model = random_model(0) | {"transposed": np.arange(6.0).reshape(2, 3).T}
    server = started(model, optimizer=gp.optim.Adam())
    server.submit_update(0, model)
    server.save(tmp_path / "model")
    plain = safetensors.numpy.load_file(tmp_path / "model")
    assert_same_bits({name: plain[name] for name in model}, server.snapshot())


def test_any_name_survives_in_its_place(tmp_path):
    names = [
        *("z", "", "__metadata__", "__gradpool__/exp_avg/z", "___gradpool__/__metadata__"),
        *('"gradpool.sha256":"' + "0" * 64 + '"', "gradpool.format", "a\n\0\\", "層/é🙂", "a"),
    ]
    model = {name: f32(index) for index, name in enumerate(names)}
    server = started(model, optimizer=dict.fromkeys(names, gp.optim.Adam()))
    server.submit_update(0, dict.fromkeys(names, f32(20)))
    server.save(tmp_path / "model")
    resumed = gp.ParameterServer.load(tmp_path / "model")
    for each in server, resumed:
        each.submit_update(0, model)
    assert_same_bits(resumed.snapshot(), server.snapshot())


def test_a_served_checkpoint_is_saved_every_so_many_versions_and_on_close(tmp_path):
    path, server, saved = tmp_path / "model", started(), []
    with (
        gp.serve(server, checkpoint=path, checkpoint_every=2, journal=False) as endpoint,
        gp.ParameterServerClient(endpoint.address, 0) as client,
    ):
        for value in range(1, 6):
            client.submit_update([f32(value)])
            saved.append(gp.ParameterServer.load(path).snapshot()["w"][0] if path.exists() else 0)
    assert saved == [0, 2, 2, 4, 4]
    assert gp.ParameterServer.load(path).current_round() == 5
    assert os.listdir(tmp_path) == ["model"]


def test_serve_overwrites_only_a_file_that_this_server_loaded_or_wrote(tmp_path):
    path, writer = tmp_path / "model", started({"w": f32(7)})
    writer.save(path)
    (tmp_path / "link").symlink_to(path)
    for spelling in path, tmp_path / "link":
        with pytest.raises(gp.CheckpointError, match="overwrite"):
            gp.serve(started(), checkpoint=spelling)
    for owner in writer, gp.ParameterServer.load(tmp_path / "link"):
        gp.serve(owner, checkpoint=path, journal=False).close()
    assert gp.ParameterServer.load(path).snapshot()["w"] == 7


def test_serve_says_at_once_that_it_could_never_save(tmp_path):
    with pytest.raises(gp.CheckpointError, match="cannot write"):
        gp.serve(started(), checkpoint=tmp_path / "missing" / "model")


def test_pushes_and_pulls_go_on_during_a_save(rig, tmp_path, monkeypatch):
    optimizer = gp.optim.SGD(1.0, momentum=0.5)
    server = rig.start({"w": np.zeros(50_000, np.float32)}, optimizer=optimizer)
    client, ones = rig.client(0), [np.ones(50_000, np.float32)]
    client.push_gradients(ones)
    writing, go_on, save_file = threading.Event(), threading.Event(), safetensors.numpy.save_file

    def slow_disk(*args):
        writing.set()
        assert go_on.wait(60)
        save_file(*args)

    monkeypatch.setattr(safetensors.numpy, "save_file", slow_disk)
    saving = rig.background(server.save, tmp_path / "model")
    assert writing.wait(60)
    assert [client.push_pull(ones)["w"][0] for _ in range(3)] == [-2.5, -4.25, -6.125]
    go_on.set()
    saving.result()
    with gp.ParameterServerClient(gp.ParameterServer.load(tmp_path / "model"), 0) as resumed:
        assert (resumed.push_pull(ones)["w"] == -2.5).all()


# Files of format 1, which every release must open. Never regenerate them.

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


def test_a_format_1_file_keeps_its_values_settings_and_state():
    """Each parameter began as [4, 8] and took one step on the gradient [2, 2], from worker 1."""
    with pytest.warns(UserWarning, match="round_timeout has no effect"):
        server = gp.ParameterServer.load(FIXTURES / "whole.safetensors")
    expected = {
        "sgd": np.array([3, 7], np.float32),  # SGD(0.5, momentum=0.5)
        "adam": np.array([3, 7], np.float64),  # Adam(1, betas=(0.5, 0), eps=0)
        "adamw": np.array([1, 3], np.float16),  # the same as AdamW, with weight_decay=0.5
        "adagrad": np.array([3, 7], ml_dtypes.bfloat16),  # Adagrad(1, eps=0)
        "rmsprop": np.array([2, 6], np.float32),  # RMSprop(1, alpha=0.75, eps=0, momentum=0.5)
        "__metadata__": np.array([[np.inf]], np.float32),  # a buffer
        "bool": np.array(True),
        **{name: np.array([np.iinfo(name).max], name) for name in INTEGERS},
    }
    assert_same_bits(server.snapshot(), expected)
    assert (server.current_round(), server.get_update_count(1)) == (1, 1)
    assert server.stats().waiting_for == [0, 1]

    with gp.ParameterServerClient(server, 1) as client:
        with pytest.raises(gp.StaleUpdateError):
            client.push_gradients({"sgd": f32(1, 1)}, base_version=0)
        gradients = dict.fromkeys(list(expected)[:5], f32(1, 1))
        after = client.push_pull(gradients, base_version=1)
    steps = {
        "sgd": 0.5 * (0.5 * 2 + 1),
        "adam": (0.5 * 1 + 0.5 * 1) / (1 - 0.5**2),
        "adamw": (0.5 * 1 + 0.5 * 1) / (1 - 0.5**2) + np.array([0.5, 1.5]),
        "adagrad": 1 / np.sqrt(2**2 + 1),
        "rmsprop": 0.5 * 2 + 1 / np.sqrt(0.75 * 1 + 0.25),
    }
    for name, step in steps.items():
        exact = expected[name].astype(np.float64) - step
        tolerance = float(ml_dtypes.finfo(after[name].dtype).eps) * 2
        np.testing.assert_allclose(after[name].astype(np.float64), exact, rtol=tolerance)


def test_a_format_1_pair_of_shards_still_fits_together():
    """The model began as 0 to 7, and took one step of SGD(1, momentum=0.5) on ones."""
    shards = [gp.ParameterServer.load(FIXTURES / f"shard{k}.safetensors") for k in range(2)]
    assert [list(shard.snapshot()) for shard in shards] == [["weight"], ["weight", "bias"]]
    with gp.ParameterServerClient(shards, 0) as client:
        after = client.push_pull({"weight": np.zeros((2, 3)), "bias": np.zeros(2)})
    expected = {"weight": f32([-1.5, -0.5, 0.5], [1.5, 2.5, 3.5]), "bias": f32(4.5, 5.5)}
    assert_same_bits(after, expected)
    with pytest.raises(ValueError, match="shard 1 of 2"):
        gp.ParameterServerClient(shards[::-1])


# Files of format 2. Never regenerate them either.


@pytest.mark.parametrize("name", ["rules", "packed"])
def test_a_format_2_file_keeps_its_rules_state_and_counters(name):
    """Yogi(1, betas=(0.5, 0.75), eps=0) took "w" from [4, 8] to [3, 7], on the gradient [2, 2]."""
    server = gp.ParameterServer.load(FIXTURES.with_name("format2") / f"{name}.safetensors")
    assert_same_bits(server.snapshot(), {"w": f32(3, 7), "count": np.array([5], np.int8)})
    stats = server.stats()
    assert (stats.current_version, stats.total_pushes, stats.rejected_updates) == (1, 4, 1)
    with gp.ParameterServerClient(server, 0) as client:
        for value in -100, 2, 6, 100:  # trimmed to a mean of 4, and halved for being late
            client.push_gradients({"w": f32(value, value)}, base_version=0)
    step = (0.5 * 1 + 0.5 * 2) / np.sqrt(1 + 0.25 * 2**2)
    np.testing.assert_allclose(server.snapshot()["w"], f32(3, 7) - step, rtol=1e-6)

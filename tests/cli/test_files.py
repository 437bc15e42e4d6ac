"""Models on their way in through `--init`, and out through `gradpool export`."""

import json
import os
import pathlib
import pickle
import stat

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from click.testing import CliRunner

import gradpool as gp
from gradpool._cli import main
from gradpool._cli.serve import initial
from support.processes import ServerProcess
from support.servers import assert_same_bits

MODEL = {
    "a": np.arange(6, dtype="f").reshape(2, 3),
    "b": np.array([1.5, -2], ml_dtypes.bfloat16),
    "c": np.array(7),
}
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "a" * 64 + "\nsize 9\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, *names):
    pathlib.Path(path).parent.mkdir(exist_ok=True)
    safetensors.numpy.save_file({name: MODEL[name] for name in names}, path)


def index(folder, encoding="utf-8", **weight_map):
    pathlib.Path(folder).mkdir(exist_ok=True)
    text = json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map})
    pathlib.Path(folder, "model.safetensors.index.json").write_text(text, encoding)


def initialized(*paths, skip=()):
    initial.initialize(server := gp.ParameterServer(), paths, (), skip)
    return dict(sorted(server.snapshot().items()))


def export(*arguments):
    return CliRunner().invoke(main, ["export", *arguments], catch_exceptions=False)


def exported(*arguments):
    result = export(*arguments, "out.safetensors")
    assert (result.exit_code, result.stderr) == (0, "")
    return dict(sorted(safetensors.numpy.load_file("out.safetensors").items()))


def test_init_takes_folders_indexes_and_several_files():
    save("whole/model.safetensors", *MODEL)
    save("cut/1.safetensors", "a", "c")
    save("cut/2.safetensors", "b")
    index("cut", "utf-8-sig", a="1.safetensors", b="2.safetensors", c="1.safetensors")
    np.savez("rest.npz", a=MODEL["a"], c=MODEL["c"])
    for paths in ["whole"], ["cut/"], ["cut/model.safetensors.index.json"]:
        assert_same_bits(initialized(*paths), MODEL)
    assert list(initialized("cut", skip=["[ac]"])) == ["b"]
    with ServerProcess("--init", "cut/2.safetensors", "--init", "rest.npz") as server:
        assert_same_bits(exported(server.address), MODEL)


def test_what_init_cannot_read_is_named_with_what_to_do():
    save("good", "a")
    torch.save({"w": torch.ones(1)}, "new.pt")
    torch.save({"w": torch.ones(1)}, "old.pt", _use_new_zipfile_serialization=False)
    np.save("bare.npy", MODEL["a"])
    odd = {"w": torch.ones(1), "odd": torch.ones(2).to(torch.float8_e4m3fn)}
    safetensors.torch.save_file(odd, "small")
    safetensors.torch.save_file({"z": torch.ones(1, dtype=torch.complex64)}, "complex")
    for folder in ("lfs", "bin", "peft"):
        os.mkdir(folder)
    pathlib.Path("lfs/model.safetensors").write_text(LFS)
    pathlib.Path("bin/pytorch_model.bin").write_bytes(pickle.dumps(1))
    pathlib.Path("config.json").write_text("{}")
    save("peft/adapter_model.safetensors", "a")
    index("missing", a="1.safetensors")
    index("escaping", a="../good")
    index("lacking", a="1", b="1")
    save("lacking/1", "a")
    index("pointers", a="1")
    pathlib.Path("pointers/1").write_text(LFS)

    for paths, words in {
        "new.pt": r"'new\.pt'.* a pickle from torch\.save.*safetensors\.torch\.save_file",
        "old.pt": r"'old\.pt'.* a pickle.*safetensors\.torch\.save_file",
        "bare.npy": r"numpy\.savez",
        "small": "'odd' has the unsupported dtype F8_E4M3; convert it",
        "complex": "'z' has the unsupported dtype C64",
        "lfs": "'lfs/model.safetensors'.* Git LFS pointer.*git lfs pull",
        "pointers": "'pointers/1' as a shard.* Git LFS pointer",
        "bin": r"neither model\.safetensors.*'pytorch_model\.bin'.* pickle",
        "peft": r"such as 'adapter_model\.safetensors'",
        "config.json": "as an index of safetensors shards: .*weight_map",
        "missing": r"'missing/1\.safetensors' as a shard .*No such file",
        "escaping": "outside its own folder",
        "lacking": "lists 'b' in the shard '1', which lacks it",
        "good lacking/1": "tensor 'a' is in both 'good' and 'lacking/1'",
    }.items():
        with pytest.raises(ValueError, match=words):
            initialized(*paths.split())
    assert list(initialized("small", skip=["odd"])) == ["w"]
    with pytest.raises(ValueError, match="--skip 'x' matches no tensor"):
        initialized("good", skip=["x"])


def stepped(servers):
    """The model after a step of Adam."""
    with gp.ParameterServerClient(servers, 0) as client:
        client.initialize_parameters(MODEL)
        return client.push_pull({"a": MODEL["a"], "b": MODEL["b"]})


def adam(count):
    return [gp.ParameterServer(optimizer=gp.optim.Adam(0.5)) for _ in range(count)]


def test_export_writes_only_the_model_from_checkpoints_and_servers_sharded_or_not():
    [whole], shards = adam(1), adam(3)
    expected = stepped(whole)
    stepped(shards)
    whole.save("one, whole")
    for number, shard in enumerate(shards):
        shard.save(f"shard{number}")
    assert_same_bits(exported("one, whole"), expected)
    assert_same_bits(exported("shard2, shard0,shard1"), expected)
    pathlib.Path("token").write_text("secret\n")
    first, second, third = (gp.serve(shard, token="secret") for shard in shards)
    with first, second, third:
        addresses = ",".join(each.address for each in (first, second, third))
        assert_same_bits(exported(addresses, "--token-file", "token"), expected)
        assert "--token-file" in export(addresses, "x").stderr
        assert "shard 0 of 3" in export(first.address, "x", "--token-file", "token").stderr
    with safetensors.safe_open("out.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}
    assert stat.S_IMODE(os.stat("out.safetensors").st_mode) == stat.S_IMODE(
        os.stat("token").st_mode
    )


def test_export_reads_a_running_servers_journal_and_a_custom_rules_checkpoint():
    with gp.serve(adam(1)[0], checkpoint="journalled", journal=True) as endpoint:
        assert "no model yet" in export("journalled", "x").stderr
        expected = stepped(endpoint.address)
        assert_same_bits(exported("journalled"), expected)
    server = gp.ParameterServer(gp.AveragingStrategy.custom(lambda each: each[0].tensors))
    server.initialize(MODEL)
    server.save("custom")
    assert_same_bits(exported("custom"), MODEL)


def test_a_mistaken_export_is_one_line_and_changes_no_file(tmp_path):
    for name, servers in {"whole": adam(1), "s": adam(2), "other": adam(2)}.items():
        stepped(servers)
        for number, server in enumerate(servers):
            server.save(f"{name}{number}")
    save("plain", "a")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with gp.serve(gp.ParameterServer()) as empty:
        for arguments, words in {
            "absent plain": "No such file",
            ". new": "give its file:// URL",
            "plain new": "plain",
            "s0 plain": "'s0' holds shard 0 of 2",
            "s1,s1 plain": "every shard's checkpoint once",
            "s0,other1 plain": "different models",
            "s0,whole0 plain": "'whole0' holds a whole model",
            f"s0,{empty.address} plain": "mixes checkpoints and addresses",
            f"{empty.address} plain": "no model",
            "whole0 whole0": "is a checkpoint",
            "whole0 absent/new": "cannot write 'absent/new': No such file",
            "whole0 .": "is a directory",
        }.items():
            result = export(*arguments.split())
            [line] = result.stderr.splitlines()
            assert result.exit_code in (1, 2) and words in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_export_refuses_shards_that_were_saved_at_different_versions():
    stepped(shards := adam(2))
    shards[0].save("early")
    stepped(shards)
    shards[1].save("late")
    result = export("early,late", "out")
    assert result.exit_code == 1 and "'early' at 1, 'late' at 2" in result.stderr
    assert list(exported("early,late", "--force")) == list(MODEL)


def test_export_loses_a_files_other_tensors_only_by_force():
    server = gp.ParameterServer()
    server.initialize({"a": MODEL["a"] + 1})
    server.save("run")
    save("out.safetensors", "a", "b")
    assert "holds 'b', which the export lacks" in export("run", "out.safetensors").stderr
    assert_same_bits(exported("run", "--keep"), {"a": MODEL["a"] + 1, "b": MODEL["b"]})
    assert list(exported("run", "--force")) == ["a"]
    torch.save({"b": torch.ones(1)}, "model.pt")
    assert "another format" in export("run", "model.pt").stderr
    assert list(torch.load("model.pt")) == ["b"]

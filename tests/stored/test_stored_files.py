"""The files that each release wrote open whole. support/stored.py says how to add a release."""

import json
import pathlib
import pickle
import shutil

import pytest
import torch

import gradpool as gp
from support import stored
from support.samples import bits
from support.stored import ROUNDS, SAVED_AT

HERE = pathlib.Path(__file__).parent
DIGESTS = {
    (path.parent.name, kind): digest
    for path in sorted(HERE.glob("*/digests.json"))
    for kind, digest in json.loads(path.read_text()).items()
}


def files(pattern):
    paths = sorted(HERE.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.name}")


@pytest.mark.parametrize(("release", "kind"), DIGESTS)
def test_a_server_goes_on_to_the_bits_that_its_release_reached(tmp_path, release, kind):
    shutil.copytree(HERE / release, tmp_path, dirs_exist_ok=True)
    paths = sorted(tmp_path.glob(f"{kind}.?.safetensors"))
    for path in paths:  # and once more through a file that today's code writes
        gp.ParameterServer.load(path).save(path.with_suffix(".again"))
    for chosen in paths, [path.with_suffix(".again") for path in paths]:
        servers = [gp.ParameterServer.load(path) for path in chosen]
        assert stored.train(servers, kind, range(SAVED_AT, ROUNDS)) == DIGESTS[release, kind]


@files("numpy-*.pickle")
def test_the_numpy_wrapper_resumes(path):
    strategy = path.stem.removeprefix("numpy-")
    resumed = stored.run_numpy(strategy, range(SAVED_AT, ROUNDS), pickle.loads(path.read_bytes()))
    assert bits(resumed) == bits(stored.run_numpy(strategy, range(ROUNDS)))


@files("torch-*.pt")
def test_the_torch_wrapper_resumes(path):
    strategy = path.stem.removeprefix("torch-")
    resumed, _ = stored.run_torch(strategy, range(SAVED_AT, ROUNDS), torch.load(path))
    torch.testing.assert_close(resumed, stored.run_torch(strategy, range(ROUNDS))[0])


@files("diloco.pt")
def test_diloco_resumes(path):
    resumed, _ = stored.run_diloco(range(SAVED_AT, ROUNDS), torch.load(path))
    torch.testing.assert_close(resumed, stored.run_diloco(range(ROUNDS))[0])

"""A checkpoint's file that was copied to a bucket."""

import pathlib

import pytest

import gradpool as gp
from gradpool._server.storage.bucket.store import ObjectStore
from support import s3
from support.servers import f32


def on_s3(path):
    with s3.server():
        bucket, url = ObjectStore(f"s3://{s3.BUCKET}"), f"s3://{s3.BUCKET}/run.safetensors"
        bucket.put("run.safetensors", b"text")
        with pytest.raises(gp.CheckpointError, match=f"cannot load checkpoint '{url}'"):
            gp.ParameterServer.load(url)
        server = gp.ParameterServer()
        server.initialize([f32(3)])
        server.save(path)
        bucket.put("run.safetensors", pathlib.Path(path))
        assert gp.ParameterServer.load(url).snapshot()["0"] == 3


@pytest.mark.slow
def test_it_loads_by_its_url(tmp_path):
    s3.isolated(on_s3, tmp_path / "file")

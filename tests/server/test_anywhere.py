"""One file, at a path or at a URL."""

import pathlib

import pytest

import gradpool as gp
from gradpool._server.storage import anywhere
from support import s3
from support.servers import f32


def round_trip(location):
    def content():
        with anywhere.reading(location) as path:
            return path and pathlib.Path(path).read_text()

    assert content() is None
    for text in "first", "second":
        with anywhere.replacing(location) as path:
            pathlib.Path(path).write_text(text)
        assert content() == text
    with pytest.raises(KeyError), anywhere.replacing(location) as path:
        pathlib.Path(path).write_text("unfinished")
        raise KeyError
    assert content() == "second"


def on_s3():
    with s3.server():
        round_trip(url := f"s3://{s3.BUCKET}/run.safetensors")
        with pytest.raises(gp.CheckpointError, match=f"cannot load checkpoint '{url}'"):
            gp.ParameterServer.load(url)
        server = gp.ParameterServer()
        server.initialize([f32(3)])
        with anywhere.replacing(url) as path:
            server.save(path)
        assert gp.ParameterServer.load(url).snapshot()["0"] == 3


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    round_trip(tmp_path / "plain")
    round_trip((tmp_path / "a b").as_uri())


@pytest.mark.slow
def test_and_so_is_an_object():
    s3.isolated(on_s3)


@pytest.mark.parametrize("url", ["ftp://host/file", "file://relative", "s3://bucket", "s3:///x"])
def test_a_url_that_names_no_file_is_refused(url):
    with pytest.raises(ValueError, match=url), anywhere.reading(url):
        pass

"""A token from a file and from $GRADPOOL_TOKEN, as editors and shells leave them."""

import os
import time

import pytest
from click.testing import CliRunner

import gradpool as gp
from gradpool._cli import main
from gradpool._cli.access import read_token
from gradpool._transport.tokens import claims_of

TOKEN = "sécret\nsecond line"
WINDOWS = "sécret\r\nsecond line\r\n"


@pytest.mark.parametrize("text", [TOKEN, f" {TOKEN}\n\n", WINDOWS, f"\ufeff{WINDOWS}"])
@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_file_and_the_variable_give_the_same_token(text, transport, tmp_path, monkeypatch):
    def connect(endpoint, token):
        gp.ParameterServerClient(endpoint.address, token=token, transport=transport).close()

    (path := tmp_path / "token").write_bytes(text.encode())
    monkeypatch.setitem(os.environb, b"GRADPOOL_TOKEN", text.encode())
    with gp.serve(gp.ParameterServer(), token=read_token(path)) as endpoint:
        connect(endpoint, None)
        connect(endpoint, TOKEN)
    with gp.serve(gp.ParameterServer()) as endpoint:
        connect(endpoint, read_token(path))
        with pytest.raises(gp.AuthenticationError):
            connect(endpoint, TOKEN[:-1])


def test_a_derived_token_may_be_passed_as_its_files_whole_text():
    worker = gp.derive_token("root", worker_id=3)
    with gp.serve(gp.ParameterServer(), token="root") as endpoint:
        for token in f"{worker}\n", f"\ufeff {worker}\r\n":
            gp.ParameterServerClient(endpoint.address, token=token).close()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_in_another_encoding_is_refused_by_name(encoding, tmp_path):
    (path := tmp_path / "my-token").write_text("sécret" if encoding == "cp1252" else "x", encoding)
    with pytest.raises(ValueError, match="my-token' is not UTF-8"):
        read_token(str(path))


def test_a_blank_variable_does_not_turn_the_token_off(monkeypatch):
    monkeypatch.setenv("GRADPOOL_TOKEN", " ")
    with gp.serve(gp.ParameterServer()) as endpoint, pytest.raises(gp.AuthenticationError):
        gp.ParameterServerClient(endpoint.address, token="")


def test_the_command_prints_a_new_token_that_a_file_can_hold(tmp_path):
    first, second = (CliRunner().invoke(main, ["token"]).output for _ in range(2))
    assert first != second and len(bytes.fromhex(first)) == 32
    (path := tmp_path / "token").write_text(first)
    assert read_token(str(path)) + "\n" == first


def test_the_command_derives_what_the_function_does(tmp_path, monkeypatch):
    def derived(*flags):
        return CliRunner().invoke(main, ["token", *flags]).output.strip()

    monkeypatch.setenv("GRADPOOL_TOKEN", "root\n")
    assert derived("--observer") == gp.derive_token("root")
    expected = gp.derive_token("root", worker_id=0, max_weight=500)
    assert derived("--worker", "0", "--max-weight", "500") == expected
    (path := tmp_path / "token").write_text("another\n")
    assert derived("--observer", "--token-file", str(path)) == gp.derive_token("another")
    for text, seconds in {"90s": 90, "1.5m": 90, "12h": 43_200, "30d": 2_592_000}.items():
        before = time.time()
        end = claims_of(derived("--worker", "3", "--expires", text).encode()).expires / 1000
        assert before - 0.001 <= end - seconds <= time.time() + 0.001


@pytest.mark.parametrize(
    ("root", "flags", "words"),
    [
        ("", "--worker 3", "give the server's token"),
        ("root", "--expires 30d", "--worker ID or --observer"),
        ("root", "--worker 0 --observer", "contradicts"),
        ("root", "--observer --max-weight 1", "--max-weight needs --worker"),
        ("root", "--worker 3 --max-weight 0", "--max-weight must be finite and above 0"),
        ("root", "--worker 3 --expires 30", "such as 90s"),
        (gp.derive_token("root", worker_id=3), "--worker 4", "itself derived"),
    ],
)
def test_a_mistake_prints_no_token(root, flags, words):
    result = CliRunner().invoke(main, ["token", *flags.split()], env={"GRADPOOL_TOKEN": root})
    assert result.exit_code and not result.stdout and words in result.stderr


def test_status_needs_no_tls_exactly_if_the_server_has_it(monkeypatch):
    def status(endpoint, *flags):
        return CliRunner().invoke(main, ["status", endpoint.address, "--json", *flags])

    monkeypatch.setenv("GRADPOOL_TOKEN", "secret")
    with gp.serve(gp.ParameterServer(), tls=False) as endpoint:
        assert status(endpoint, "--no-tls").exit_code == 0
        assert "set --no-tls (or GRADPOOL_TLS=0) on both sides" in status(endpoint).output
        assert "cannot be used with" in status(endpoint, "--no-tls", "--tls").output
    with gp.serve(gp.ParameterServer()) as endpoint:
        assert status(endpoint).exit_code == 0
        assert "on both sides or on neither" in status(endpoint, "--no-tls").output

"""The help, and the remedies for what people type before they have read it."""

import pytest
from click.testing import CliRunner

from gradpool._cli import main
from support.processes import ServerProcess

BIND = "--bind HOST:PORT, as in --bind 127.0.0.1:5000"
RANKS = "with -n, before the script, as in `gradpool run -n 2 train.py"
ADDRESS = "the address that `gradpool serve` printed"
PORT = "that port is 127.0.0.1:5000"
REMEDIES = {
    "serve --port 5000": BIND,
    "serve -p 5000": BIND,
    "serve --host 0.0.0.0": BIND,
    "serve 127.0.0.1:5000": BIND,
    "serve --bind 5000": PORT,
    "serve --bind http://localhost:5000": "leave out the http://",
    "serve gpt2.safetensors": "with --init",
    "serve --token=secret": "$GRADPOOL_TOKEN or --token-file",
    "serve --learning-rate 0.1": "use --lr",
    "serve --wrokers 2": "--workers",
    "run python train.py": "leave out 'python', as in `gradpool run -n 2 train.py",
    "run -n 2 /usr/bin/python3 train.py": "leave out '/usr/bin/python3'",
    "run train.py": RANKS,
    "run train.py -n 2": RANKS,
    "run -np 2 train.py": RANKS,
    "run --nproc-per-node 2 train.py": RANKS,
    "train.py": "`gradpool run -n 2 train.py`",
    "status": ADDRESS,
    "status --port 5000": ADDRESS,
    "status 5000": PORT,
    "export 5000 model.safetensors": PORT,
    "export job.safetensors": "name the file to write",
}


@pytest.mark.parametrize("typed", REMEDIES)
def test_a_first_mistake_gets_its_remedy_in_one_line(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    result = CliRunner().invoke(main, typed.split(), catch_exceptions=False)
    [line] = result.stderr.splitlines()
    assert result.exit_code in (1, 2) and REMEDIES[typed] in line
    assert "secret" not in line


def test_the_help_of_serve_has_an_example_and_every_flag_under_a_heading():
    text = CliRunner().invoke(main, ["serve", "--help"]).output
    example, sections = text.split("\nAddress:\n")
    assert "gradpool serve --bind 127.0.0.1:5000" in example
    assert all(option.opts[0] in sections for option in main.commands["serve"].params)
    assert (
        sections.index("\nAccess:\n") < sections.index("--tls-cert") < sections.index("Watching:")
    )


def test_a_server_on_a_free_port_says_how_to_keep_it_and_how_workers_reach_it():
    with ServerProcess("--no-checkpoint") as server:
        assert f"--bind {server.address} would keep" in server.log
        assert f"connect to '{server.address}', and others need --bind 0.0.0.0:" in server.log
        before = server.log
        server.restart()
        assert "free port" not in server.log.removeprefix(before)

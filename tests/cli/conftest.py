import json

import pytest

from mc2emu.cli.commands._app import run_command


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in this process and in an empty folder: (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    return lambda line, *words: (
        run_command([*line.split(), *map(str, words)]),
        *capsys.readouterr(),
    )


@pytest.fixture
def report(cli):
    """Run an operator on threads, check that all went well, and return its JSON."""

    def run(line, *words):
        status, out, err = cli(f"run {line}", *words, "--transport", "threads", "--json")
        assert (status, err) == (0, "")
        return json.loads(out, parse_constant=pytest.fail)

    return run

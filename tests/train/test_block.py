"""The script that runs a tensor-parallel attention block."""

import runpy
import sys

import pytest

from mc2emu import train

from support import ROOT, mpiexec, run

SCRIPT = ROOT / "scripts" / "attention_block.py"


def verdicts(out):
    return {line.split()[0]: line.split()[-1] for line in out.splitlines()}


GOOD = dict.fromkeys(["y", "dx", "dw_qkv", "dw_out", "dgamma"], "ok")


@pytest.fixture
def on_threads(monkeypatch, capsys):
    def main(ranks):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, "--ranks", str(ranks)])
        return runpy.run_path(str(SCRIPT))["main"](), verdicts(capsys.readouterr().out)

    return main


@pytest.mark.parametrize("ranks", [1, 8])
def test_it_matches_the_unsharded_block(on_threads, ranks):
    assert on_threads(ranks) == (0, GOOD)


@pytest.mark.launches
def test_it_runs_under_mpi():
    done = run(*mpiexec(2), sys.executable, SCRIPT, "--mpi")
    assert (done.returncode, verdicts(done.stdout)) == (0, GOOD), done.stderr


def test_it_notices_a_window_in_the_gradient(on_threads, monkeypatch):
    grad = train.laser_attention_grad
    monkeypatch.setattr(
        train, "laser_attention_grad", lambda *x, **o: grad(*x, **o, pre_tokens=256)
    )
    assert on_threads(2) == (1, GOOD | dict.fromkeys(["dx", "dw_qkv", "dgamma"], "WRONG"))

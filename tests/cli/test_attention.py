"""mc2emu attention"""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import mc2emu
from mc2emu.cli.commands import _attention
from mc2emu.cli.figures._fold import draw_fold
from mc2emu.train import attention_schedule

EXAMPLE = "attention --seq 4096 --heads 8 --causal --cores 24"


def test_it_prints_the_worked_example(cli):
    status, out, _ = cli(EXAMPLE)
    lines = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert (status, lines["cells"], lines["wasted"]) == (0, "4,352", "128 cells, 2.9%")
    assert lines["loops"] == "12, of up to 384 cells"
    assert lines["tail"] == "128 cells: 16 on cores 0-7, 0 on cores 8-23"
    assert lines["load"] == "192 on cores 0-7, 176 on cores 8-23"


def test_json(cli):
    assert json.loads(cli(f"{EXAMPLE} --json")[1]) == {
        **{"scheduler": "backward", "seq": 4096, "kv_seq": 4096, "heads": 8, "kv_heads": 8},
        **{"batch": 1, "causal": True, "window": None, "cores": 24, "fold_shape": [16, 34]},
        **{"slot_blocks": 16, "cells_per_loop": 384, "cells": 4352, "wasted": 128, "loops": 12},
        **{"tail": 128, "load": [192] * 8 + [176] * 16, "tail_load": [16] * 8 + [0] * 16},
        "mc2emu_version": mc2emu.__version__,
    }


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--scheduler row-group --seq 8192 --window 256 --heads 1", "9 on cores 0-5, 7.5 on cores"),
        ("--scheduler online --seq 256 --kv-seq 512 --batch 2 --cores 17", "0 on core 16\n"),
        ("--seq 512 --cores 1", "tail       none"),
    ],
)
def test_other_schedules(cli, flags, text):
    status, out, _ = cli(f"attention {flags} --plot fold.png")
    assert (status, text in out) == (0, True), out
    assert Path("fold.png").read_bytes().startswith(b"\x89PNG")


def test_the_plot_colours_every_cell_of_one_head_by_its_core():
    draw_fold(figure := Figure(), attention_schedule(seq=768, heads=2, causal=True), "")
    matrix, fold = (
        [tuple(path.get_extents().bounds) for path in axes.collections[0].get_paths()]
        for axes in figure.axes[:2]
    )
    assert matrix == [(0, 2, 4, 2), (0, 0, 2, 2), (0, 4, 2, 2), (2, 4, 4, 2)]
    assert fold == [(0, 0, 4, 2), (4, 0, 2, 2), (0, 2, 2, 2), (2, 2, 4, 2)]
    assert figure.axes[1].collections[0].get_array().tolist() == [0, 0, 0, 1]


def test_a_faulty_schedule_is_not_reported_as_checked(cli, monkeypatch):
    good = attention_schedule(seq=1024)
    monkeypatch.setattr(
        _attention, "attention_schedule", lambda *_, **__: replace(good, tasks=good.tasks[1:])
    )
    with pytest.raises(ValueError, match="is done 0 times"):
        cli("attention")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seq 1000", "seq must be a positive multiple of 256"),
        ("--scheduler online --window 256", "row_group does"),
        ("--seq 1048576", "one call is limited to"),
        ("--seq 262144 --window 256 --plot fold.png", "--plot draws up to 131072 tokens"),
        ("--plot fold.gif", "--plot must end in"),
    ],
)
def test_bad_usage(cli, flags, message):
    status, out, err = cli(f"attention {flags}")
    assert (status, out, err.count("\n"), message in err) == (2, "", 1, True), err

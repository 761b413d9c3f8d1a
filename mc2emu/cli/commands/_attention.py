"""mc2emu attention"""

import itertools
import statistics
from dataclasses import fields
from typing import Any

from mc2emu.cli._output import print_fields, print_json
from mc2emu.cli.commands._options import JSON, panels
from mc2emu.cli.figures._fold import draw_fold
from mc2emu.cli.figures._style import drawing, target
from mc2emu.study._input_errors import as_input_error
from mc2emu.train import AttentionSchedule, attention_schedule, check_schedule
from mc2emu.train._schedule import BLOCK
from mc2emu.train._schedulers import SCHEDULERS

_scores, _cores = panels("The scores", "The schedule")
_LONGEST_PLOT = 1024 * BLOCK


def attention(
    seq: int = _scores(4096, "Query length, a multiple of 256.", min=0),
    kv_seq: int | None = _scores(None, "Key length; by default --seq.", min=0),
    heads: int = _scores(8, "Number of query heads.", min=0),
    batch: int = _scores(1, "Batch size.", min=0),
    causal: bool = _scores(False, "Apply a causal mask.", "--causal"),
    window: int | None = _scores(None, "Also mask keys further back than this.", min=0),
    scheduler: str = _cores("backward", f"{', '.join(SCHEDULERS)}."),
    cores: int = _cores(24, "Number of cube cores.", min=0),
    plot: str | None = _cores(None, "Draw the first head: .png, .svg or .pdf."),
    as_json: bool = JSON,
) -> None:
    """Schedule the blocks of attention's score matrices on an NPU's cube cores, and check it."""
    with as_input_error():
        path = target(plot)
        if path and (longest := max(seq, kv_seq or 0)) > _LONGEST_PLOT:
            raise ValueError(f"--plot draws up to {_LONGEST_PLOT} tokens, got {longest}")
        sizes: dict[str, Any] = {"seq": seq, "kv_seq": kv_seq, "heads": heads, "batch": batch}
        name = scheduler.lower().replace("-", "_")
        schedule = attention_schedule(name, **sizes, causal=causal, window=window, cores=cores)
    check_schedule(schedule)
    lines = _lines(schedule)
    if path:
        with as_input_error(), drawing(path) as figure:
            draw_fold(figure, schedule, f"{lines['scores']}\n{lines['scheduler']}; the first head")
    if as_json:
        print_json(_fields(schedule))
    else:
        print_fields(lines)


def _lines(s: AttentionSchedule) -> dict[str, str]:
    kind = f"window of {s.window}" if s.window else "causal" if s.causal else "dense"
    (height, width), load = s.fold_shape, s.load()
    return {
        "scores": f"{kind}, {s.seq} x {s.kv_seq}, batch {s.batch}, heads {s.heads}",
        "scheduler": f"{s.scheduler}, cube cores {s.cores}",
        "fold": f"{s.seq // BLOCK} x {s.kv_seq // BLOCK} blocks of a head, as {height} x {width}",
        "cells": f"{s.cells:,}",
        "wasted": f"{s.wasted:,} cells, {s.wasted / s.cells:.1%}",
        "loops": f"{s.loops:,}, of up to {s.cells_per_loop:,} cells",
        "tail": f"{s.tail:,} cells: {_by_core(s.load(s.loops - 1))}" if s.tail else "none",
        "load": _by_core(load),
        "balance": f"the mean load is {statistics.mean(load) / max(load):.1%} of the largest",
        "check": f"each of the {s.cells - s.wasted:,} needed blocks is done exactly once",
    }


def _by_core(load: list[float]) -> str:
    parts = []
    for cells, alike in itertools.groupby(range(len(load)), load.__getitem__):
        first, *others = alike
        cores = f"cores {first}-{others[-1]}" if others else f"core {first}"
        parts.append(f"{cells:,.10g} on {cores}")
    return ", ".join(parts)


def _fields(s: AttentionSchedule) -> dict[str, Any]:
    names = [key.name for key in fields(s) if key.name != "tasks"]
    figures = {name: getattr(s, name) for name in (*names, "cells", "wasted", "loops", "tail")}
    return figures | {"load": s.load(), "tail_load": s.load(s.loops - 1)}

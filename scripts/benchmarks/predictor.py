"""Planning and predicting. Every call is a first one, as a renamed algorithm is in no cache."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import mc2emu
from benchmarks.harness import Row, race
from mc2emu.algorithms import BUILTIN, Algorithm

LAYER: dict[str, Any] = {"m": 8192, "k": 3584, "n": 8192, "ranks": 8, "dtype": "bfloat16"}
NAMES = map(str, itertools.count())


def rows(other_mpis: Sequence[str]) -> Iterator[Row]:
    ms = race({"search": partial(plan, None), "one": partial(plan, 1024)})
    work = "Planning a 70B layer's `matmul_all_reduce`, 8 ranks"
    yield Row(work, ms["search"], "Predicting one cut", ms["one"])
    for name in "fullmesh", "doublering":
        ms = race({"predict": partial(predict, name), "check": partial(check, name)}, rounds=1)
        work = f"Predicting a {name} all-reduce, 256 ranks"
        yield Row(work, ms["predict"], "Checking its schedules", ms["check"])


def fresh(name: str) -> Algorithm:
    return dataclasses.replace(BUILTIN[name], name=next(NAMES))


def plan(tile_m: int | None) -> object:
    planned = mc2emu.plan("matmul_all_reduce", **LAYER, algorithm=fresh("fullmesh"), tile_m=tile_m)
    return mc2emu.predict_fused(planned)


def predict(name: str) -> object:
    return mc2emu.predict_collective(
        "all_reduce", shape=(8192, 8192), format="mxfp8", ranks=256, algorithm=fresh(name)
    )


def check(name: str) -> object:
    return fresh(name).check("all_reduce", 256)

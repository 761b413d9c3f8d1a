"""Planning and predicting. Every call is a first one, as a renamed algorithm is in no cache."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import mc2emu
from benchmarks.harness import Row, race
from mc2emu._operators import FUSED
from mc2emu.algorithms import BUILTIN, Algorithm
from mc2emu.calls._call import bind
from mc2emu.formats._dtypes import BFLOAT16
from mc2emu.formats._tensor import Spec
from mc2emu.machines._target import target_of

LAYER: dict[str, Any] = {"m": 8192, "k": 3584, "n": 8192, "ranks": 8, "dtype": "bfloat16"}
BINDS = 1000
NAMES = map(str, itertools.count())


def rows(other_mpis: Sequence[str]) -> Iterator[Row]:
    ms = race({"search": partial(plan, None), "one": partial(plan, 1024)})
    work = "Planning a 70B layer's `matmul_all_reduce`, 8 ranks"
    yield Row(work, ms["search"], "Predicting one cut", ms["one"])
    for name in "fullmesh", "doublering":
        ms = race({"predict": partial(predict, name), "check": partial(check, name)}, rounds=1)
        work = f"Predicting a {name} all-reduce, 256 ranks"
        yield Row(work, ms["predict"], "Checking its schedules", ms["check"])
    ms = race({"again": partial(binding, False), "anew": partial(binding, True)}, rounds=3)
    work = f"Binding {BINDS:,} repeated `matmul_all_reduce` calls on atlas-a2"
    yield Row(work, ms["again"], "Binding each anew", ms["anew"], 0.1)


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


def binding(anew: bool) -> None:
    target, b = target_of("atlas-a2"), Spec((1024, 1024), BFLOAT16)
    for step in range(BINDS):
        a = Spec((1024 + step * anew, 1024), BFLOAT16)
        bind(FUSED["matmul_all_reduce"], 8, {"a": a, "b": b}, target)

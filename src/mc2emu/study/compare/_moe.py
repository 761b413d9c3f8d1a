"""Algorithms against formats, for MoE dispatch and combine."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from mc2emu._arguments import whole_number
from mc2emu._limits import rank_count
from mc2emu._operators import ROUTED, work_of
from mc2emu.algorithms._builtin import BUILTIN
from mc2emu.algorithms._contracts import ALL_TO_ALL
from mc2emu.formats._dtypes import Array
from mc2emu.formats._layout import ceil_div
from mc2emu.machines._chips import chip_of
from mc2emu.machines._device import sampled_call
from mc2emu.machines._files import parse_machine
from mc2emu.machines._moe_rules import window_mib
from mc2emu.moe._combine import CombineWork
from mc2emu.moe._dispatch import DispatchWork
from mc2emu.moe._tokens import HIERARCHY, TokenCall
from mc2emu.moe._wire import ROW_FORMATS, row_format_name
from mc2emu.moe._workload import RoutedLoad, workload
from mc2emu.study._measures import Errors, measure
from mc2emu.study._routed import exact, main_result, read_expert_ids, stated
from mc2emu.study.compare._grid import several
from mc2emu.study.compare._rows import Row, ranked, verdict_fields
from mc2emu.study.compare._user_data import read_user_data
from mc2emu.timing._predict import predict

_HALVES = [name for name, row in ROUTED.items() if row.work in (DispatchWork, CombineWork)]
# What can be compared, and the operators that it stands for.
MOE = {"moe": _HALVES} | {name: [name] for name in _HALVES}
MOE_ARGUMENTS = "tokens", "hidden", "experts", "top_k", "skew", "expert_ids"
_IDLE = "m", "k", "n", "shape", "a", "b", "tile_m", "partial_format", "gather_format"
_FORMATS = "int8", "fp8_e4m3", "mxfp8_e4m3", "mxfp4_e2m1"


class MoeComparison:
    """The work of `compare` for them. The machine is taken to have a large enough HCCL_BUFFSIZE."""

    def __init__(self, op: str, **given: Any) -> None:
        for name in _IDLE:
            if given[name] is not None:
                raise ValueError(f"{name} does not apply to {op}")
        self._given, self._seed = given, whole_number(given["seed"], "seed", 0)
        self._error_rows = whole_number(given["error_rows"], "error_rows", 1)
        self._machine = replace(parse_machine(given["machine"]), window_mib=1 << 30)
        self._device = self._machine if chip_of(self._machine) else None
        self._data = read_user_data(ROUTED[MOE[op][0]], given)
        self._loads = [
            self._workload(*sizes)
            for sizes in itertools.product(
                several(given, "ranks", [None], lambda x: x and rank_count(x)),
                several(given, "tokens", [None], lambda x: x),
            )
        ]
        self._points = [
            (name, load, self._options(name, self._loads[load]))
            for load in range(len(self._loads))
            for name in MOE[op]
        ]
        self.steps = sum(len(options) for _, _, options in self._points)
        self._errors = cache(self._measured)

    def rows(self, tick: Callable[[], None] = lambda: None) -> list[Row]:
        """Measure and predict, with a tick after each step."""
        rows = []
        for op, load, choices in self._points:
            rivals = []
            for options in choices:
                rivals.append(self._row(op, load, options))
                tick()
            rows += ranked(rivals)
        return rows

    def _workload(self, ranks: int | None, tokens: int | None) -> RoutedLoad:
        given = {name: self._given[name] for name in MOE_ARGUMENTS}
        given["tokens"] = tokens
        if given["expert_ids"] is not None:
            given["expert_ids"] = read_expert_ids(given["expert_ids"], ranks)
        if width := self._data.lengths.get("n"):
            if given["hidden"] not in (None, width):
                raise ValueError(
                    f"the data has hidden = {width}, so it cannot be {given['hidden']}"
                )
            given["hidden"] = width
        return workload(ranks, dtype=self._data.kind, seed=self._seed, **given)

    def _options(self, op: str, load: RoutedLoad) -> list[dict[str, Any]]:
        server = min(self._machine.ranks_per_server, load.ranks)
        offered = [name for name, algorithm in BUILTIN.items() if ALL_TO_ALL.name in algorithm.ops]
        offered += [HIERARCHY] if load.ranks > server and load.ranks % server == 0 else []
        routes = [
            {"server_ranks": server} if str(name).lower() == HIERARCHY else {"algorithm": name}
            for name in several(self._given, "algorithms", offered, lambda x: x)
        ]
        # Each half has an int8 format of its own, and is not offered the other's.
        own = work_of(op).npu_int8
        others = {work_of(name).npu_int8 for name in _HALVES} - {own}
        usual = [str(load.dtype), own, *_FORMATS]
        formats = several(self._given, "formats", usual, _format)
        formats = list(dict.fromkeys(own if str(x) in others else x for x in formats))
        rule = {"scale_rule": self._given["scale_rule"]}
        return [route | rule | {"comm_format": x} for route in routes for x in formats]

    def _row(self, op: str, number: int, options: Mapping[str, Any]) -> Row:
        load = self._loads[number]
        call = sampled_call(self._device, op, load, options)
        assert isinstance(call, TokenCall)
        prediction, chip = predict(call, self._machine), chip_of(self._machine)
        errors = self._errors(op, number, options["comm_format"], options.get("server_ranks"))
        return {
            "op": op,
            "machine": self._machine.name,
            "ranks": load.ranks,
            **{name: getattr(call, name) for name in ("tokens", "hidden", "experts", "top_k")},
            "algorithm": prediction.algorithm,
            "format": call.format,
            "predicted_time_us": prediction.time_us,
            "bound": prediction.bound,
            "wire_bytes": prediction.wire_bytes,
            **errors._asdict(),
            **verdict_fields(prediction),
            "engine": prediction.engine,
            "hccl_buffsize_mib": chip and window_mib(call, chip),
        }

    def _measured(self, op: str, number: int, format: Any, server_ranks: int | None) -> Errors:
        """Take each rank's first tokens, so that about `error_rows` rows travel."""
        load, rng = self._loads[number], np.random.default_rng(self._seed)
        tokens = ceil_div(self._error_rows, load.ranks * load.ids[0].shape[1])
        load = load._replace(ids=[ids[:tokens] for ids in load.ids])
        own = [np.asarray(x).reshape(-1, load.hidden) for x in self._data.tensors.get("input", ())]
        pool = np.concatenate(own) if own else None

        def make(shape: tuple[int, ...]) -> Array:
            if pool is None:
                return rng.standard_normal(shape, np.float32).astype(load.dtype)
            return rng.choice(pool, math.prod(shape[:-1])).astype(load.dtype)

        arguments = [work_of(op).sample(load, rank, make) for rank in range(load.ranks)]
        options = {"comm_format": format, "server_ranks": server_ranks}
        results = stated(
            op, arguments, options | {"scale_rule": self._given["scale_rule"]}, self._device
        )
        return measure(list(map(main_result, results)), exact(op, arguments))


def _format(spec: Any) -> Any:
    name = row_format_name(spec)
    return name if name in ROW_FORMATS else spec

"""Schemes side by side, for MoE dispatch and combine."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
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
from mc2emu.study._routed import exact, main_result, read_expert_ids, reference_results
from mc2emu.study.compare._rows import (
    Row,
    mean_bits,
    note_fields,
    parse_error_rows,
    ranked,
    runs_on_device,
)
from mc2emu.study.compare._schemes import (
    Scheme,
    chosen_baseline,
    named_schemes,
    several,
    wants_combinations,
)
from mc2emu.study.compare._user_data import read_user_data
from mc2emu.timing._predict import predict

_HALVES = [name for name, row in ROUTED.items() if row.work in (DispatchWork, CombineWork)]
# What can be compared, and the operators that it stands for.
MOE = {"moe": _HALVES} | {name: [name] for name in _HALVES}
MOE_ARGUMENTS = "tokens", "hidden", "experts", "top_k", "skew", "expert_ids"
_INAPPLICABLE = "m", "k", "n", "shape", "a", "b", "tile_m", "partial_format", "gather_format"
_FORMATS = "int8", "fp8_e4m3", "mxfp8_e4m3", "mxfp4_e2m1"


class MoeComparison:
    """The work of `compare` for dispatch and combine. It assumes a large enough HCCL_BUFFSIZE."""

    def __init__(self, op: str, **given: Any) -> None:
        for name in _INAPPLICABLE:
            if given[name] is not None:
                raise ValueError(f"{name} does not apply to {op}")
        self._given, self._seed = given, whole_number(given["seed"], "seed", 0)
        self._error_rows = parse_error_rows(given["error_rows"])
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
        self._named = named_schemes(given, set())
        self._baseline = chosen_baseline(given, self._named, set(), self._machine.name)
        self._points = [
            (name, load, self._schemes(name, self._loads[load]))
            for load in range(len(self._loads))
            for name in MOE[op]
        ]
        self.steps = sum(len(schemes) for _, _, schemes in self._points)
        self._errors = cache(self._measured)

    def rows(self, tick: Callable[[], None] = lambda: None) -> list[Row]:
        """Measure and predict, calling `tick` after each scheme of each problem."""
        rows = []
        for op, load, schemes in self._points:
            problem_rows = []
            for scheme in schemes:
                problem_rows.append(self._row(op, load, scheme))
                tick()
            baseline = self._baseline_row(op, load)
            if (self._named or self._baseline) and not any(
                _same_call(x, baseline) for x in problem_rows
            ):
                problem_rows.append(baseline)
            for row in problem_rows:
                row["is_baseline"] = _same_call(row, baseline)
            rows += ranked(problem_rows, baseline)
        return rows

    def _baseline_row(self, op: str, number: int) -> Row:
        """Return the user's baseline, or else unquantized rows by the fastest accepted route."""
        if self._baseline:
            return self._row(op, number, self._baseline)
        usual, *others = self._routes(self._loads[number])
        routes = [usual, HIERARCHY] if HIERARCHY in others else [usual]
        rows = [self._row(op, number, Scheme(self._machine.name, {"algorithm": x})) for x in routes]
        return min(rows, key=lambda row: (bool(row["refusals"]), row["predicted_time_us"]))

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

    def _routes(self, load: RoutedLoad) -> list[str]:
        server = self._machine.ranks_per_server
        offered = [name for name, algorithm in BUILTIN.items() if ALL_TO_ALL.name in algorithm.ops]
        return [*offered, HIERARCHY] if load.ranks > server and not load.ranks % server else offered

    def _schemes(self, op: str, load: RoutedLoad) -> list[Scheme]:
        if not wants_combinations(self._given):
            return self._named
        routes = several(self._given, "algorithms", self._routes(load), lambda x: x)
        usual = [str(load.dtype), work_of(op).npu_int8, *_FORMATS]
        formats = several(self._given, "formats", usual, partial(_format, op))
        pairs = itertools.product(routes, formats)
        return [*self._named, *(Scheme(None, {"algorithm": a, "format": f}) for a, f in pairs)]

    def _options(self, op: str, load: RoutedLoad, scheme: Scheme) -> dict[str, Any]:
        """Turn a scheme into the operator's options."""
        route = {"algorithm": scheme.options.get("algorithm")}
        if str(route["algorithm"]).lower() == HIERARCHY:
            route = {"server_ranks": min(self._machine.ranks_per_server, load.ranks)}
        return route | {
            "scale_rule": scheme.options.get("scale_rule", self._given["scale_rule"]),
            "comm_format": _format(op, scheme.options.get("format", str(load.dtype))),
        }

    def _row(self, op: str, number: int, scheme: Scheme) -> Row:
        load = self._loads[number]
        with scheme.named_in_errors():
            options = self._options(op, load, scheme)
            call = sampled_call(self._device, op, load, options)
        assert isinstance(call, TokenCall)
        prediction, chip = predict(call, self._machine), chip_of(self._machine)
        names = "comm_format", "scale_rule", "server_ranks"
        errors = self._errors(op, number, *map(options.get, names))
        bits = 8 * call.row_bytes / call.hidden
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
            **note_fields(prediction),
            "engine": prediction.engine,
            "hccl_buffsize_mib": chip and window_mib(call, chip),
            "scheme": scheme.name,
            "scale_rule": options["scale_rule"],
            "bits_per_element": mean_bits(call, prediction, bits),
            "payload_bits_per_element": bits,
            "runs_on_device": runs_on_device(prediction, self._machine),
        }

    def _measured(
        self, op: str, number: int, format: Any, scale_rule: str, server_ranks: int | None
    ) -> Errors:
        """Measure the error on each rank's first tokens, so that about `error_rows` rows travel."""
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
        options = {"comm_format": format, "server_ranks": server_ranks, "scale_rule": scale_rule}
        results = reference_results(op, arguments, options, self._device)
        return measure(list(map(main_result, results)), exact(op, arguments))


def _format(op: str, spec: Any) -> Any:
    """Return `op`'s format. Either of token_int8 and combine_int8 gives the one that it has."""
    name = row_format_name(spec)
    if name in {work_of(half).npu_int8 for half in _HALVES}:
        return work_of(op).npu_int8
    return name if name in ROW_FORMATS else spec


def _same_call(row: Row, other: Row) -> bool:
    keys = "algorithm", "format", "predicted_time_us", "wire_bytes", "sqnr_db"
    return all(row[key] == other[key] for key in keys)

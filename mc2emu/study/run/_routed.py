"""An experiment with an expert-parallel operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mc2emu._operators import work_of
from mc2emu.files._rankfiles import Shape, check_holds, path_of
from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import Format, parse_encoding
from mc2emu.formats._tensor import Tensor
from mc2emu.machines._device import routed_on
from mc2emu.moe._call import Routed, RoutedWork
from mc2emu.moe._routing import expert_layer
from mc2emu.moe._wire import ROW_FORMATS
from mc2emu.moe._workload import RoutedLoad, workload
from mc2emu.study._inputs import Source, as_operand
from mc2emu.study._measures import count_mismatches, measure
from mc2emu.study._routed import exact, main_result, read_expert_ids, reference_results
from mc2emu.study.run._experiment import Experiment, Outcome
from mc2emu.study.run._report import Report, RoutingReport

# The reference takes tokens one by one, so the default layer is small.
_TOKENS, _HIDDEN, _LOCAL_EXPERTS, _N = 32, 1024, 8, 64


class _RankLoad(NamedTuple):
    """A workload, and one rank's index in it."""

    load: RoutedLoad
    rank: int


@dataclass(frozen=True)
class Router(Source):
    """Every rank's expert ids, from a file or random. `flags` are the arguments of `workload`."""

    op: str
    flags: Mapping[str, Any]
    x_shape: Shape = ()  # of the user's x, which gives the sizes that the flags leave out

    def after(self, inputs: Mapping[str, Any]) -> Router:
        return replace(self, x_shape=inputs["x"].shape) if "x" in inputs else self

    def read(self, rank: int, size: int) -> dict[int, _RankLoad]:
        if rank:
            return {}
        given: dict[str, Any] = {"hidden": _HIDDEN, "experts": _LOCAL_EXPERTS * size, "n": _N}
        if len(shape := self.x_shape) == 2:
            given |= {name: shape[axis] for name, axis in work_of(self.op).x_axes.items()}
        if self._file:
            given.pop("tokens", None)
        given |= self.flags
        if self._file is None:
            given.setdefault("tokens", _TOKENS)
            given.setdefault("top_k", min(8, given["experts"]))
        else:
            given["expert_ids"] = read_expert_ids(self._file, size)
        load = workload(size, **given)
        return {other: _RankLoad(load, other) for other in range(size)}

    def ranks(self) -> int:
        return len(read_expert_ids(self._file, None)) if self._file else super().ranks()

    def files(self, ranks: int) -> set[Path]:
        return {path_of(self._file, rank) for rank in range(ranks)} if self._file else set()

    def __str__(self) -> str:
        return self._file or f"a router of skew {self.flags.get('skew', 0):g}"

    @cached_property
    def _file(self) -> str | None:
        return self.flags.get("expert_ids")


@dataclass(frozen=True)
class RoutedExperiment(Experiment[Routed]):
    """Its sources are a `router` and perhaps `x`. Other tensors are generated from `seed`."""

    seed: int

    def bind(self, inputs: Mapping[str, Any], ranks: int) -> tuple[Routed, RoutedWork]:
        load, rank = inputs["router"]
        if rank == 0:
            rows = sum(ids.size for ids in load.ids)
            self._require_room({"rows": (rows // ranks, load.hidden)}, ranks)
        given = self._arguments(inputs) | dict(self.options)
        work = routed_on(self.device, self.op, rank, ranks, given)
        work.call.turn.trace()
        if self.output is not None:
            format = work.call.codec or work.call.format
            grouped = format not in ROW_FORMATS and isinstance(parse_encoding(format, ""), Format)
            check_holds(self.output, grouped and work.keeps_format, uneven=True)
        return work.call, work

    def elements(self, shapes: Mapping[str, Shape], ranks: int) -> int:
        return 2 * ranks * sum(int(np.prod(shape)) for shape in shapes.values())

    def assess(self, call: Routed, operands: RoutedWork, outcomes: Sequence[Outcome]) -> Report:
        arguments = [self._arguments(outcome.inputs) for outcome in outcomes]
        results = [outcome.result for outcome in outcomes]
        wanted = reference_results(self.op, arguments, self.options, self.device)
        mismatches = sum(
            count_mismatches(*pair)
            for got, own in zip(results, wanted, strict=True)
            for pair in (zip(got, own, strict=True) if isinstance(got, tuple) else [(got, own)])
            if pair[0] is not None or pair[1] is not None
        )
        load: RoutedLoad = outcomes[0].inputs["router"].load
        local = expert_layer(load.ranks, {"experts": load.experts}).local
        rows = np.bincount(np.concatenate(load.ids, axis=None) // local, minlength=load.ranks)
        return self._report(
            call,
            outcomes,
            routing=RoutingReport(load.experts, load.ids[0].shape[1], rows.tolist()),
            matches_reference=mismatches == 0,
            mismatches=mismatches,
            error=measure(list(map(main_result, results)), exact(self.op, arguments)),
        )

    def _arguments(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        load, rank = inputs["router"]
        rng = np.random.default_rng([self.seed, rank])

        def normal(shape: Shape) -> Array:
            return rng.standard_normal(shape, np.float32).astype(load.dtype)

        own = {"x": as_operand(inputs["x"])} if "x" in inputs else {}
        return work_of(self.op).sample(load, rank, normal) | own

    def _shape(self, inputs: Mapping[str, Any]) -> Shape:
        return tuple(self._arguments(inputs)["x"].shape)

    def _stored(self, result: Any) -> Tensor:
        stored: Tensor = main_result(result, decoded=False)
        return stored

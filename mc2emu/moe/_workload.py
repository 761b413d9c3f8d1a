"""Workloads of the expert-parallel operators: a layer's sizes and its router's choices."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, cast

import numpy as np

from mc2emu._arguments import whole_number
from mc2emu._limits import check_size, rank_count
from mc2emu.algorithms._builtin import AUTO, BUILTIN
from mc2emu.calls._call import Arguments, Call, Device, Operator, bind
from mc2emu.calls._workload import Sizes, Workload, as_operand
from mc2emu.formats._dtypes import FLOAT32, Array, DType, plain_dtype
from mc2emu.formats._format import COMBINE_INT8, ROW_FORMATS
from mc2emu.formats._layout import ceil_div
from mc2emu.machines._machine import Machine
from mc2emu.machines._target import Target
from mc2emu.moe._kernels import HIERARCHY
from mc2emu.moe._router import random_ids
from mc2emu.moe._routing import checked_ids, expert_layer
from mc2emu.moe._wire import row_format_name

Maker = Callable[[tuple[int, ...]], Array]  # makes a tensor of a given shape
_DECODE_STEP = {"tokens": 128, "hidden": 7168, "experts": 256, "top_k": 8}
_ROUTER = {"skew": 0.0, "expert_ids": None, "dtype": "bfloat16"}
_FORMATS = "int8", "fp8_e4m3", "mxfp8_e4m3", "mxfp4_e2m1"
_TOKEN_INT8 = "token_int8"


@dataclass(frozen=True, eq=False)
class RoutedWorkload(Workload):
    """The ids are random unless they are given. By default it is a large model's decode step."""

    usual: ClassVar[Arguments] = _DECODE_STEP | _ROUTER
    # The reference takes tokens one by one. No count of experts means 8 on each rank.
    small: ClassVar[Arguments] = {**usual, "tokens": 32, "hidden": 1024, "experts": None}
    x_axes: ClassVar[dict[str, int]] = {"hidden": 1}  # the axis of x for each size

    dtype: DType
    ids: Sequence[Array]  # each rank's (tokens, top_k)
    skew: float

    @classmethod
    def _of(cls, operator: Operator, ranks: int | None, sizes: Sizes, data: Arguments) -> Self:
        asked, usual = sizes.maps
        tables, skew = sizes["expert_ids"], sizes["skew"]
        if tables is not None and asked.keys() & {"tokens", "top_k", "skew"}:
            raise ValueError("expert_ids decide tokens, top_k and skew, so leave those out")
        ranks = (ranks or 8) if tables is None else ranks or rank_count(len(tables))
        usual["experts"] = usual["experts"] or 8 * ranks
        if "x" in data and len(shape := data["x"].shape) == 2:
            usual.update({name: shape[axis] for name, axis in cls.x_axes.items()})
        counts = (name for name in usual if name not in _ROUTER)
        shown = {name: whole_number(sizes[name], name, 1) for name in counts}
        if tables is None:
            top_k = asked.get("top_k", min(shown["top_k"], shown["experts"]))
            shape, seed = (ranks, shown["tokens"], top_k), sizes.get("seed", 0)
            ids = random_ids(shape, shown["experts"], skew, seed)
        else:
            ids = [
                checked_ids(x, shown["experts"], None, f"rank {r}'s ") for r, x in enumerate(tables)
            ]
            if len(widths := {x.shape[1] for x in ids}) > 1:
                raise ValueError(f"all ranks' expert_ids must have one top_k, got {sorted(widths)}")
            if ranks != len(ids):
                raise ValueError(f"expert_ids are for {len(ids)} ranks, not {ranks}")
        shown |= {"tokens": max(map(len, ids)), "top_k": ids[0].shape[1]}
        check_size(sum(x.size for x in ids), max(shown["hidden"], shown.get("n", 0)))
        dtype = plain_dtype(sizes["dtype"], "dtype")
        return cls(operator, ranks, dtype, shown, ids, skew)

    @abstractmethod
    def made(self, rank: int, make: Maker) -> dict[str, Any]:
        """Return a rank's arguments, with tensors from `make`."""

    def specs(self, rank: int = 0) -> dict[str, Any]:
        """The ranks' work reads the ids, so these are arrays. The others take no memory."""
        return self.made(rank, lambda shape: np.broadcast_to(np.zeros((), self.dtype), shape))

    def arguments(
        self, rank: int, seed: int, data: Arguments, options: Arguments
    ) -> dict[str, Any]:
        own = {name: as_operand(x) for name, x in data.items()}
        normal = np.random.default_rng([seed, rank]).standard_normal
        return {**self.made(rank, lambda x: normal(x, np.float32).astype(self.dtype)), **own}

    def call(self, options: Arguments, target: Target) -> Call:
        works, calls, options = [], [], self._routed(options, target.machine)
        for rank in range(self.ranks):
            arguments = {**self.specs(rank), **options}
            calls.append(bind(self.operator, self.ranks, arguments, target))
            works.append(calls[-1].start(arguments, Device.idle(rank)))
        return works[0].settle(calls[0], [work.table for work in works])

    def _routed(self, options: Arguments, machine: Machine) -> Arguments:
        """The algorithm "hierarchy" stands for `server_ranks`, with the machine's servers."""
        if str(options.get("algorithm")).lower() != HIERARCHY or not self._has_hierarchy():
            return options
        width = min(machine.ranks_per_server, self.ranks)
        return {**options, "algorithm": None, "server_ranks": width}

    def summary(self, call: Call) -> dict[str, Any]:
        rows = np.bincount(self._targets(), minlength=self.ranks).tolist()
        sizes = {name: self.sizes[name] for name in ("experts", "top_k")}
        return call.summary() | {"routing": sizes | {"rows_by_rank": rows}}

    def origins(self, seed: int, supplied: Set[str]) -> list[str]:
        return [f"a router of skew {self.skew:g}"] * ("expert_ids" not in supplied)

    def algorithms(self, machine: Machine) -> list[Any]:
        offered = [name for name, each in BUILTIN.items() if each.all_to_all]
        return [*offered, *self.machine_algorithms(machine)[1:]]

    def machine_algorithms(self, machine: Machine) -> list[Any]:
        servers, rest = divmod(self.ranks, machine.ranks_per_server)
        return [AUTO, HIERARCHY] if servers > 1 and not rest and self._has_hierarchy() else [AUTO]

    def formats(self) -> list[Any]:
        return list(dict.fromkeys([None, self.npu_int8, *_FORMATS]))

    def comm_format(self, spec: Any) -> Any:
        """Either of token_int8 and combine_int8 gives the one that the operator has."""
        name = None if spec is None else row_format_name(spec)
        if name in (_TOKEN_INT8, COMBINE_INT8) and self._has_hierarchy():
            return self.npu_int8
        return name if name in ROW_FORMATS else super().comm_format(spec)

    @classmethod
    def row_size(cls, operator: Operator) -> str:
        return "hidden"

    def sample(self, rows: int, seed: int, tensors: Arguments) -> list[Arguments]:
        """Take each rank's first tokens. Their values are drawn from the user's rows, if any."""
        tokens, rng = ceil_div(rows, self.ranks * self.sizes["top_k"]), np.random.default_rng(seed)
        own = [np.reshape(x, (-1, self.sizes["hidden"])) for x in tensors.get("input", ())]
        pool = np.concatenate(own) if own else None

        def make(shape: tuple[int, ...]) -> Array:
            if pool is None or shape[1:] != pool.shape[1:]:
                return rng.standard_normal(shape, np.float32).astype(self.dtype)
            return rng.choice(pool, shape[0]).astype(self.dtype)

        first = replace(self, ids=[ids[:tokens] for ids in self.ids])
        return [first.made(rank, make) for rank in range(self.ranks)]

    def _has_hierarchy(self) -> bool:
        return "server_ranks" in self.operator.options

    def _local(self) -> int:
        return expert_layer(self.ranks, self.sizes).local

    def _targets(self) -> Array:
        """Return the rank that each token's each slot goes to."""
        return cast(Array, np.concatenate(self.ids, axis=None) // self._local())


class DispatchWorkload(RoutedWorkload):
    """Each rank's tokens."""

    npu_int8 = _TOKEN_INT8
    x_axes: ClassVar[dict[str, int]] = {"tokens": 0, "hidden": 1}

    def made(self, rank: int, make: Maker) -> dict[str, Any]:
        x = make((len(ids := self.ids[rank]), self.sizes["hidden"]))
        return {"x": x, "expert_ids": ids, "experts": self.sizes["experts"]}


class CombineWorkload(RoutedWorkload):
    """The rows that each rank's experts have computed, and any tensors of a norm."""

    npu_int8 = COMBINE_INT8

    def made(self, rank: int, make: Maker) -> dict[str, Any]:
        ids, hidden, norm = self.ids[rank], self.sizes["hidden"], {}
        if "epsilon" in self.operator.options:
            norm = {"residual": make((len(ids), hidden)), "gamma": make((hidden,))}
        x = make((int(np.count_nonzero(self._targets() == rank)), hidden))
        # The slots are sorted by the router's score, so the weights decrease.
        weights = 1 / np.arange(1.0, ids.shape[1] + 1)
        weights = np.tile(weights / weights.sum(), (len(ids), 1)).astype(FLOAT32)
        tensors = {"x": x, "expert_ids": ids, "weights": weights}
        return tensors | norm | {"experts": self.sizes["experts"]}


class GroupedWorkload(RoutedWorkload):
    """Rows that go to their experts' matmuls. `n` is the width on the experts' side."""

    usual: ClassVar[Arguments] = {**RoutedWorkload.usual, "n": 256}
    small: ClassVar[Arguments] = {**RoutedWorkload.small, "n": 64}
    to_experts: ClassVar[bool] = True

    def made(self, rank: int, make: Maker) -> dict[str, Any]:
        local, sides = self._local(), (self.sizes["hidden"], self.sizes["n"])
        counts = np.array([np.bincount(x.ravel(), minlength=local * self.ranks) for x in self.ids])
        own = counts[rank] if self.to_experts else counts[:, rank * local : (rank + 1) * local]
        k, n = sides if self.to_experts else sides[::-1]
        return {"x": make((int(own.sum()), k)), "weights": make((local, k, n)), "send_counts": own}

    def sample(self, rows: int, seed: int, tensors: Arguments) -> list[Arguments]:
        """One expert on each rank has the same error as many, and far fewer weights."""
        ids, sizes = [x // self._local() for x in self.ids], {**self.sizes, "experts": self.ranks}
        return RoutedWorkload.sample(replace(self, ids=ids, sizes=sizes), rows, seed, tensors)


class ReturnWorkload(GroupedWorkload):
    """Rows whose products go back to their tokens."""

    to_experts = False
    x_axes: ClassVar[dict[str, int]] = {"n": 1}

"""MoE dispatch and combine, one token and slot at a time.

A tensor option is a list with one for each rank, or one array for all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mc2emu.formats._dtypes import Array, DType, as_array
from mc2emu.formats._tensor import QuantizedTensor, Tensor, as_tensor
from mc2emu.machines._chips import A3, A950, chip_of
from mc2emu.reference._chips import named_machine
from mc2emu.reference._quantize import from_parts, parts_of
from mc2emu.reference._token_formats import decoded_rows, encoded_rows

_TENSORS = {"mask", "weights", "smooth_scales", "scales", "original", "shared_output"}
_TENSORS |= {"row_weights", "residual", "gamma"}
_OTHERS = {"algorithm", "comm_format", "scale_rule", "machine", "server_ranks", "epsilon"}
_OTHERS |= {"shared_experts", "shared_ranks", "spread_shared", "zero_experts", "copy_experts"}


class _TokenRoute(NamedTuple):
    """One token's route to one expert. Routes sort in the order of dispatch's output rows."""

    target: int
    local: int
    source: int
    token: int
    slot: int
    expert: int  # counting the shared ones first


def moe_dispatch(
    x: Sequence[Tensor], expert_ids: Sequence[ArrayLike], experts: int, **options: Any
) -> list[tuple[Any, ...]]:
    """Compute what Communicator.moe_dispatch returns on each rank, as plain tuples."""
    layer, xs, results = _Layer(expert_ids, experts, options), list(map(as_tensor, x)), []
    for rank in range(layer.size):
        routes = [route for route in layer.routes if route.target == rank]
        counts = np.zeros((1 if rank < layer.shared_ranks else layer.local, layer.size), np.int64)
        for route in routes:
            counts[route.local, route.source] += 1
        sources = np.array([route[2:5] for route in routes], np.int32).reshape(-1, 3)
        weights = None
        if "weights" in layer.options:
            weights = np.array([layer.weight(route, np.nan) for route in routes], np.float32)
        rows = _dispatched(layer, xs, routes)
        results.append((*rows, counts, sources, weights, layer.ordinals(rank)))
    return results


def moe_combine(
    x: Sequence[Array],
    expert_ids: Sequence[ArrayLike],
    weights: Sequence[ArrayLike] | None,
    experts: int,
    **options: Any,
) -> list[Array]:
    """Compute what Communicator.moe_combine returns on each rank, for rows in dispatch's order."""
    layer = _Layer(expert_ids, experts, {**options, "weights": weights})
    rows = list(map(as_array, x))
    with np.errstate(all="ignore"):
        return [total.astype(rows[0].dtype) for total in _combined(layer, rows)]


@np.errstate(all="ignore")
def moe_combine_add_rms_norm(
    x: Sequence[Array],
    expert_ids: Sequence[ArrayLike],
    weights: Sequence[ArrayLike] | None,
    experts: int,
    residual: Sequence[Array] | Array,
    gamma: Sequence[Array] | Array,
    **options: Any,
) -> list[tuple[Array, Array, Array]]:
    """Compute what Communicator.moe_combine_add_rms_norm returns on each rank."""
    arguments = {**options, "weights": weights, "residual": residual, "gamma": gamma}
    layer, rows, results = _Layer(expert_ids, experts, arguments), list(map(as_array, x)), []
    dtype = rows[0].dtype
    for rank, total in enumerate(_combined(layer, rows)):
        wide = total.dtype.type
        z = total + layer.own("residual", rank).reshape(total.shape).astype(wide)
        mean = np.sum(z * z * (wide(1) / wide(z.shape[1])), axis=1, keepdims=True)
        factor = 1 / np.sqrt(mean + wide(layer.options.get("epsilon", 1e-6)))
        norm = (z * factor).astype(dtype).astype(wide) * layer.own("gamma", rank).astype(wide)
        results.append((z.astype(dtype), norm.astype(dtype), factor))
    return results


class _Layer:
    def __init__(self, ids: Sequence[ArrayLike], experts: int, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - _TENSORS - _OTHERS:
            raise TypeError(f"the reference has no option {min(unknown)!r}")
        self.options = options = {name: x for name, x in options.items() if x is not None}
        self.ids, self.experts, self.size = list(map(as_array, ids)), experts, len(ids)
        self.chip = chip_of(named_machine(options.get("machine")))
        self.shared_ranks = options.get("shared_ranks", 0)
        self.shared = options.get("shared_experts", 1) if self.shared_ranks else 0
        self.local, self.top_k = experts // (self.size - self.shared_ranks), self.ids[0].shape[1]
        self.routes = sorted(route for rank in range(self.size) for route in self._routes(rank))

    def own(self, name: str, rank: int) -> Any:
        value = self.options.get(name)
        own = value[rank] if isinstance(value, list | tuple) else value
        return None if own is None else as_array(own)

    def slots(self, rank: int, token: int) -> list[int]:
        mask = self.own("mask", rank)
        marks = np.broadcast_to(True if mask is None else mask[token], self.top_k)
        return [slot for slot in range(self.top_k) if marks[slot]]

    def weight(self, route: _TokenRoute, otherwise: float) -> np.float32:
        weights = self.own("weights", route.source)
        has_weight = weights is not None and route.slot < self.top_k
        return np.float32(weights[route.token, route.slot] if has_weight else otherwise)

    def ordinals(self, rank: int) -> Array:
        ordinals, seen = np.zeros(self.ids[rank].shape, np.int32), dict[int, int]()
        for route in self._routes(rank):
            if route.slot < self.top_k:
                seen[route.expert] = seen.get(route.expert, -1) + 1
                ordinals[route.token, route.slot] = seen[route.expert]
        return ordinals

    def _routes(self, rank: int) -> Iterator[_TokenRoute]:
        ids, shared_ranks = self.ids[rank].tolist(), self.shared_ranks
        for token, chosen in enumerate(ids):
            for slot in (slots := self.slots(rank, token)):
                if (expert := chosen[slot]) < self.experts:
                    target, local = divmod(expert, self.local)
                    yield _TokenRoute(
                        shared_ranks + target, local, rank, token, slot, self.shared + expert
                    )
            for expert in range(self.shared if slots else 0):
                copies = shared_ranks // self.shared
                target = expert * copies + rank % copies
                if self.options.get("spread_shared") and rank >= shared_ranks:
                    end = (token + 1 + rank * len(ids) // shared_ranks) * shared_ranks
                    target = math.ceil(end / len(ids)) - 1 - rank
                yield _TokenRoute(target, 0, rank, token, self.top_k + expert, expert)


@np.errstate(all="ignore")
def _dispatched(
    layer: _Layer, xs: list[Tensor], routes: list[_TokenRoute]
) -> tuple[Tensor, Array | None]:
    def picked(arrays: Sequence[Any]) -> Array:
        rows = [arrays[route.source][route.token][None] for route in routes]
        return np.concatenate([arrays[0][:0], *rows])

    if isinstance(first := xs[0], QuantizedTensor):
        planes = zip(*(parts_of(x) for x in xs if isinstance(x, QuantizedTensor)), strict=True)
        return from_parts(map(picked, planes), first, len(routes)), None
    if "scales" in layer.options:
        return picked(xs), picked([layer.own("scales", rank) for rank in range(layer.size)])
    if (spec := layer.options.get("comm_format")) is None:
        return picked(xs), None
    rows = picked(xs).astype(np.float32)
    for row, route in zip(rows, routes, strict=True) if "smooth_scales" in layer.options else ():
        row *= layer.own("smooth_scales", route.source)[route.expert].astype(np.float32)
    return encoded_rows(rows, spec, layer.options.get("scale_rule"), layer.chip is A950)


def _combined(layer: _Layer, xs: list[Array]) -> list[Array]:
    """Return each rank's sums, not yet rounded. Rows of float64 give sums of float64."""
    dtype, relayed = xs[0].dtype, bool(layer.options.get("server_ranks"))
    wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)
    spec, rule = layer.options.get("comm_format"), layer.options.get("scale_rule")
    returned: dict[tuple[int, int], dict[int, tuple[_TokenRoute, np.float32, Array]]] = {}
    for rank, x in enumerate(xs):
        routes = [route for route in layer.routes if route.target == rank]
        rows, weights = x[: len(routes)].astype(wide), layer.own("row_weights", rank)
        rows = rows if relayed else decoded_rows(rows, spec, rule, dtype)
        for number, route in enumerate(routes):
            weight = layer.weight(route, 1) if weights is None else np.float32(weights[number])
            returned.setdefault(route[2:4], {})[route.slot] = route, weight, rows[number]

    totals = [np.zeros((len(ids), xs[0].shape[1]), wide) for ids in layer.ids]
    first_copy = layer.experts + layer.options.get("zero_experts", 0)
    for rank, sums in enumerate(totals):
        for token, total in enumerate(sums):
            own, slots = returned.get((rank, token), {}), layer.slots(rank, token)
            if relayed:
                total[:] = _by_servers(layer, list(own.values()), total, dtype)
            for slot in () if relayed else range(layer.top_k + layer.shared):
                if slot in own:
                    total += own[slot][2] * own[slot][1]
                elif slot in slots and layer.ids[rank][token, slot] >= first_copy:
                    weight = layer.weight(_TokenRoute(0, 0, rank, token, slot, 0), 1)
                    total += layer.own("original", rank)[token].astype(wide) * weight
            if slots and "shared_output" in layer.options:
                total += layer.own("shared_output", rank).reshape(sums.shape)[token].astype(wide)
    return totals


def _by_servers(
    layer: _Layer, terms: list[tuple[_TokenRoute, np.float32, Array]], total: Array, dtype: DType
) -> Array:
    size, spec = layer.options["server_ranks"], layer.options.get("comm_format")
    terms.sort(key=lambda term: term[0].slot if layer.chip is A3 else term[0].expert)
    in_halves = str(spec).lower() == "combine_int8" and dtype == np.float16
    for server in sorted({route.target // size for route, _, _ in terms}):
        (weight, row), *later = (term[1:] for term in terms if term[0].target // size == server)
        part = row * weight
        for weight, row in later:
            part = _add_rounding_once(row.astype(np.float64) * weight, part, part.dtype)
        [got] = decoded_rows(part[None], spec, layer.options.get("scale_rule"), dtype, relayed=True)
        total = (
            _add_rounding_once(got, total, dtype).astype(total.dtype) if in_halves else total + got
        )
    return total


def _add_rounding_once(product: Array, addend: Array, dtype: DType) -> Array:
    """Round an exact product plus an addend once."""
    wide = product.astype(np.float64) + addend
    near: Array = wide.astype(dtype)
    # Rounding twice differs only where float64 has landed halfway between two values.
    other = np.nextafter(near, np.copysign(np.inf, wide - near).astype(dtype))
    for i in np.flatnonzero(np.isfinite(wide) & (wide - near == other - wide)):
        if rest := math.fsum([product[i], addend[i], -wide[i]]):
            near[i] = max(near[i], other[i]) if rest > 0 else min(near[i], other[i])
    return near

"""Any operator's reference behind one interface, from each rank's arguments by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mc2emu.formats._dtypes import PLAIN_DTYPES, Array
from mc2emu.formats._format import Format, parse_encoding
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.reference import _collectives, _grouped, _moe
from mc2emu.reference._all_to_all import all_to_all, split_rows
from mc2emu.reference._fused import FUSED_REFERENCES
from mc2emu.reference._fused_base import FusedReference
from mc2emu.reference._quantize import dequantize, quantize

_Arguments = Mapping[str, Any]


def reference_for(
    op: str, arguments: Sequence[_Arguments], options: _Arguments
) -> FusedReference | _RoutedReference | _CollectiveReference:
    """Return an object with each rank's `results()`, and its `exact()` main result in float64.

    `options` are the same on all ranks, and may have the machine.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if op in _COLLECTIVES or op in _QUANT_ALGORITHMS:
        return _CollectiveReference(op, arguments, options)
    joined = {
        name: [own[name] for own in arguments] if hasattr(first, "shape") else first
        for name, first in arguments[0].items()
    }
    if op in FUSED_REFERENCES:
        return FUSED_REFERENCES[op](joined.pop("a"), joined.pop("b"), joined | options)
    return _RoutedReference(getattr(_moe, op, None) or getattr(_grouped, op), joined, options)


class _RoutedReference:
    def __init__(
        self, function: Callable[..., Any], tensors: _Arguments, options: _Arguments
    ) -> None:
        self._function, self._tensors, self._options = function, tensors, options

    def adopt(self, observed: Sequence[object]) -> None:
        """All its bits are defined."""

    def results(self) -> list[Any]:
        return list(self._function(**self._tensors, **self._options))

    def exact(self) -> list[Array]:
        wide = {
            name: list(map(_widened, x)) if isinstance(x, list) else x
            for name, x in self._tensors.items()
        }
        return [x[0] if isinstance(x, tuple) else x for x in self._function(**wide)]


class _CollectiveReference:
    """It quantizes the inputs itself. A rooted collective has rank 0 as its root."""

    def __init__(self, op: str, arguments: Sequence[_Arguments], options: _Arguments) -> None:
        self._op, self._arguments = op.removeprefix("quant_"), arguments
        self._options = dict(options)
        self._format = self._options.pop("comm_format", None)
        self._rule = self._options.pop("scale_rule", None)
        if op != self._op:
            self._options["algorithm"] = _QUANT_ALGORITHMS[op]
            self._format = "mxfp8" if self._format is None else self._format
        if self._op in _SUMS:
            self._options["seed"] = arguments[0].get("seed")

    def adopt(self, observed: Sequence[object]) -> None:
        """All its bits are defined."""

    def payloads(self) -> list[Tensor]:
        """Return what each rank contributes."""
        return [self._payload(own["x"], own.get("seed")) for own in self._arguments]

    def results(self) -> list[Any]:
        self._results = _COLLECTIVES[self._op](self.payloads(), **self._options)
        return self._results

    @np.errstate(all="ignore")
    def exact(self) -> list[Array]:
        """A sum is divided among the ranks as `results()` has divided it."""
        inputs = (own["x"] for own in self._arguments)
        wide = [
            np.asarray(dequantize(x) if isinstance(x, QuantizedTensor) else x, float)
            for x in inputs
        ]
        if self._op not in _SUMS:
            return _COLLECTIVES[self._op](wide, **self._options)
        total, results = sum(wide, np.zeros(wide[0].shape)), self._results
        if all(x.size == total.size for x in results):
            return [total] * len(results)
        blocks = np.split(total.ravel(), np.cumsum([x.size for x in results])[:-1])
        return [block.reshape(x.shape) for block, x in zip(blocks, results, strict=True)]

    @np.errstate(all="ignore")
    def _payload(self, x: Tensor, seed: int | None) -> Tensor:
        if isinstance(x, QuantizedTensor):
            return replace(x, scale_rule=self._rule or x.scale_rule)
        format = x.dtype if self._format is None else parse_encoding(self._format, "format")
        if isinstance(format, Format):
            return quantize(x, format, self._rule or "floor", seed=seed)
        return x.astype(format, copy=False)


def _on_root(x: Tensor, size: int) -> list[Tensor]:
    """Return the ranks' results if only rank 0 has one: the others' have no rows."""
    rows = x if x.shape else np.asarray(x).reshape(1)
    return [x, *split_rows(rows, [rows.shape[0]] + [0] * (size - 1), size)[1:]]


def _widened(x: Any) -> Any:
    return x.astype(np.float64) if isinstance(x, np.ndarray) and x.dtype in PLAIN_DTYPES else x


_QUANT_ALGORITHMS = {"quant_all_reduce": "oneshot", "quant_reduce_scatter": "fullmesh"}
_SUMS = "all_reduce", "reduce_scatter", "reduce"
_COLLECTIVES: dict[str, Callable[..., list[Any]]] = {
    "all_reduce": _collectives.all_reduce,
    "reduce_scatter": _collectives.reduce_scatter,
    "all_gather": _collectives.all_gather,
    "all_to_all": all_to_all,
    "broadcast": lambda xs, **_: [xs[0]] * len(xs),
    "send": lambda xs, **_: [xs[0]] * len(xs),
    "scatter": lambda xs, **_: split_rows(xs[0], None, len(xs)),
    "gather": lambda xs, **_: _on_root(_collectives.joined(xs), len(xs)),
    "reduce": lambda xs, **options: _on_root(
        _collectives.reduction("reduce", xs, **options).all_reduce()[0], len(xs)
    ),
}

"""Simulates the bugs of expert-parallel kernels, by running the operator again on other inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import cast

import numpy as np

from mc2emu.calls._call import Arguments
from mc2emu.formats._dtypes import FLOAT32, Array, contiguous
from mc2emu.formats._tensor import QuantizedTensor
from mc2emu.moe._tokens import TokenCall
from mc2emu.study.goldens._contributions import NO_SCALES, NZ, OTHER_HALF, TYPES, reorderings
from mc2emu.study.goldens._golden import Golden
from mc2emu.study.goldens._regions import as_floats
from mc2emu.study.goldens._result_faults import LATE
from mc2emu.study.goldens._sample import Fault, Runs

_SUSPECTS = 2
_Change = Callable[[int, Array], Array]  # takes a rank and one of its tensors


class RoutedFaults:
    """Each fault costs one run of the operator, which serves the samples of all ranks."""

    def __init__(self, golden: Golden, samples: Mapping[int, Runs]) -> None:
        self._golden, self._samples = golden, samples
        self._values: dict[str, dict[int, Array]] = {}

    def stages(self, runs: Runs) -> Iterator[list[Fault]]:
        """Yield one fault at a time, so that the first that explains a dump is the last to run."""
        for kind, what, changes in self._bugs(runs):
            if what not in self._values:
                self._values[what] = self._sampled(changes)
            # A quantized row changes by a few percent if its values change at all.
            noise = 0.04 * (self._golden.call.payload_bits < 16)
            yield [Fault(kind, what, self._values[what][runs.rank], noise=noise)]

    def _bugs(self, runs: Runs) -> Iterator[tuple[str, str, dict[str, _Change]]]:
        own = self._golden.arguments[runs.rank]
        has_matmul = "weights" in self._golden.call.operands
        sums = not has_matmul and runs.found.origins.sources is None
        if (name := "weights" if sums else "smooth_scales") in own and own[name] is not None:
            yield NO_SCALES, f"{name} are not applied", {name: lambda _, x: np.ones_like(x)}
        for rank in self._suspects(runs) if sums else ():
            yield LATE, f"the rows from rank {rank} are missing", {"x": partial(_without, rank)}
        if isinstance(own["x"], QuantizedTensor):
            return
        if (other := OTHER_HALF.get(dtype := contiguous(own["x"]).dtype)) is not None:
            for names in [["x", "weights"], ["x"], ["weights"]] if has_matmul else [["x"]]:
                what = f"the {dtype} of {' and '.join(names)} is read as {other}"
                yield TYPES, what, dict.fromkeys(names, _as_other_type)
        for what, order in reorderings(16, own["weights"].shape[1]) if has_matmul else ():
            yield NZ, f"each expert's weight {what}", {"weights": partial(_reordered, order)}

    def _suspects(self, runs: Runs) -> list[int]:
        """Return the ranks that have an expert of the most wrong tokens."""
        layer = cast(TokenCall, self._golden.call).layer
        ids = contiguous(self._golden.arguments[runs.rank]["expert_ids"])[np.unique(runs.rows)]
        ranks = layer.shared_ranks + ids // layer.local
        tokens = [(ranks == rank).any(axis=1).sum() for rank in range(layer.ranks)]
        return sorted(range(layer.ranks), key=lambda rank: -tokens[rank])[:_SUSPECTS]

    def _sampled(self, changes: Mapping[str, _Change]) -> dict[int, Array]:
        call, arguments, _ = self._golden
        changed: list[Arguments] = [
            {**own, **{name: f(rank, contiguous(own[name])) for name, f in changes.items()}}
            for rank, own in enumerate(arguments)
        ]
        again = Golden.of(call.request.operator, changed, call.request.target)
        firsts = (next(iter(again.arrays(again.results[rank]).values())) for rank in self._samples)
        return {
            x.rank: as_floats(y.take(x.own))
            for x, y in zip(self._samples.values(), firsts, strict=True)
        }


def _without(absent: int, rank: int, x: Array) -> Array:
    return np.zeros_like(x) if rank == absent else x


def _as_other_type(rank: int, x: Array) -> Array:
    return x.view(OTHER_HALF[x.dtype]).astype(FLOAT32).astype(x.dtype)


def _reordered(order: Callable[..., Array], rank: int, x: Array) -> Array:
    at = order(*np.indices(x.shape[1:], sparse=True), *x.shape[1:])
    return np.where(at < 0, np.zeros((), x.dtype), x.reshape(len(x), -1)[:, at])

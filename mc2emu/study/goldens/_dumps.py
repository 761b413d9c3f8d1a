"""Compare a device's dumps with the goldens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.collectives._ownership import Ownership
from mc2emu.formats._dtypes import FLOAT32, Array, contiguous
from mc2emu.formats._tensor import Tensor
from mc2emu.runtime._errors import name_ranks
from mc2emu.study._measures import mismatched
from mc2emu.study.goldens._causes import Cause, causes_of
from mc2emu.study.goldens._contributions import Contributions

# The vendor's device test fails if even one element's error is above this.
_THRESHOLD = 0.001


class FirstMismatch(NamedTuple):
    """The first element that differs. `row` is its row in the rank's result, viewed as 2-D."""

    rank: int
    row: int
    column: int
    group: int | None
    input_row: int
    got: float
    expected: float
    got_bits: str
    expected_bits: str
    terms: list[float]


@dataclass(frozen=True)
class DumpComparison:
    """The outcome of a comparison. Its fields are the keys of `expect` in `mc2emu run --json`."""

    elements: int
    mismatches: int = 0
    ranks: list[int] = field(default_factory=list)
    max_ulps: int = 0
    nan_mismatches: int = 0
    beyond_tolerance: int = 0
    first: FirstMismatch | None = None
    causes: list[Cause] = field(default_factory=list)

    def lines(self) -> dict[str, str]:
        """Return the lines of the report, keyed by their labels."""
        if (first := self.first) is None:
            return {"dump": f"bit-equal in all {self.elements:,} elements"}
        sizes = []
        if self.mismatches > self.nan_mismatches:
            sizes.append(f"by up to {self.max_ulps:,} ulp")
        if self.nan_mismatches:
            sizes.append(f"{self.nan_mismatches:,} NaN on one side")
        group = "" if first.group is None else f", group {first.group}"
        lines = {
            "dump": f"MISMATCH in {self.mismatches:,} of {self.elements:,} elements, on "
            f"{name_ranks(self.ranks)}: {', '.join(sizes)}",
            "first": f"rank {first.rank}, row {first.row}{group}, column {first.column}: got "
            f"{first.got:.9g} ({first.got_bits}), not {first.expected:.9g} ({first.expected_bits})",
            "terms": f"of ranks 0, 1, ... in input row {first.input_row}: "
            + ", ".join(f"{term:.9g}" for term in first.terms),
            "tolerance": "the vendor's check "
            + (
                f"FAILS in {self.beyond_tolerance:,} elements"
                if self.beyond_tolerance
                else "passes"
            ),
        }
        for number, (kind, what, ranks, share) in enumerate(self.causes, 1):
            part = f"{share:.0%} of " if share < 1 else ""
            lines[f"cause {number}"] = f"{kind}: {what}; it explains {part}{name_ranks(ranks)}"
        return lines if self.causes else lines | {"cause": "none of the usual faults explains it"}


def compare_dumps(
    call: Collective,
    payloads: Sequence[Tensor],
    goldens: Sequence[Array],
    dumps: Mapping[int, Array],
) -> DumpComparison:
    """Compare some ranks' dumps with their goldens. A dump may be flat, or bits as integers."""
    dumps = {rank: _viewed_as(goldens[rank], dump, rank) for rank, dump in sorted(dumps.items())}
    elements = sum(dump.size for dump in dumps.values())
    found = {rank: np.flatnonzero(mismatched(dump, goldens[rank])) for rank, dump in dumps.items()}
    if not (wrong := {rank: at for rank, at in found.items() if at.size}):
        return DumpComparison(elements)

    terms = Contributions(payloads)
    got, expected = (
        np.concatenate([side[rank].take(at) for rank, at in wrong.items()])
        for side in (dumps, goldens)
    )
    nan = np.isnan(got.astype(FLOAT32)) | np.isnan(expected.astype(FLOAT32))
    rank = min(wrong)
    return DumpComparison(
        elements,
        mismatches=got.size,
        ranks=list(wrong),
        max_ulps=int(np.abs(_ordinals(got) - _ordinals(expected))[~nan].max(initial=0)),
        nan_mismatches=int(nan.sum()),
        beyond_tolerance=_beyond_tolerance(got, expected),
        first=_first(call, terms, rank, int(wrong[rank][0]), got[:1], expected[:1]),
        causes=causes_of(call, terms, goldens, dumps, wrong),
    )


def _viewed_as(golden: Array, dump: Array, rank: int) -> Array:
    dump = contiguous(dump)
    bits = dump.dtype.kind in "ui" and dump.itemsize == golden.itemsize
    if dump.dtype != golden.dtype and not bits:
        raise TypeError(f"rank {rank}'s dump is {dump.dtype}, but its result is {golden.dtype}")
    if dump.size != golden.size or (dump.ndim > 1 and dump.shape[-1:] != golden.shape[-1:]):
        raise ValueError(
            f"rank {rank}'s dump has shape {dump.shape}, but its result has {golden.shape}"
        )
    return dump.view(golden.dtype).reshape(golden.shape)


def _first(
    call: Collective, terms: Contributions, rank: int, at: int, got: Array, wanted: Array
) -> FirstMismatch:
    place = at + Ownership(call).block(call.holdings(rank)[1].start).start
    input_row, column = divmod(place, terms.width)
    return FirstMismatch(
        rank,
        at // terms.width,
        column,
        column // terms.group if terms.format else None,
        input_row,
        float(got[0]),
        float(wanted[0]),
        f"0x{got.tobytes()[::-1].hex()}",
        f"0x{wanted.tobytes()[::-1].hex()}",
        terms.values(np.array([place]))[:, 0].tolist(),
    )


def _ordinals(x: Array) -> Array:
    """Map floats to integers so that adjacent floats differ by 1."""
    bits = x.view(f"i{x.itemsize}").astype(np.int64)
    magnitude = bits & (2 ** (8 * x.itemsize - 1) - 1)
    ordinals: Array = np.where(bits < 0, -magnitude, magnitude)
    return ordinals


@np.errstate(all="ignore")
def _beyond_tolerance(got: Array, expected: Array) -> int:
    got, expected = got.astype(FLOAT32), expected.astype(FLOAT32)
    gap = np.abs(got - expected)
    size = np.maximum(np.maximum(np.abs(got), np.abs(expected)), 2.0**-14 / _THRESHOLD)
    error = np.where(gap < _THRESHOLD, gap, gap / (size + 1e-9))
    return int(np.count_nonzero(~(error <= _THRESHOLD)))

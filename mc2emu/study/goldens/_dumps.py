"""Compares a device's dumps with the goldens."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from mc2emu.formats._dtypes import Array, contiguous
from mc2emu.study._measures import mismatched
from mc2emu.study.goldens._arrival import ArrivalSearch, adds_on_arrival, has_few_orders
from mc2emu.study.goldens._causes import causes_of
from mc2emu.study.goldens._golden import Golden
from mc2emu.study.goldens._regions import Differences, Origins, Region, as_floats, is_near
from mc2emu.study.goldens._sum_faults import ORDER
from mc2emu.study.goldens._terms import SumTerms
from mc2emu.study.goldens._verdict import DumpComparison, FirstMismatch, Picture

DECODED = "values"  # names a dump that has a result's elements times their scales
_PICTURES = 16


@np.errstate(all="ignore")
def compare_dumps(
    golden: Golden, dumps: Mapping[int, Mapping[str, Array]], draws: bool = False
) -> DumpComparison:
    """Compare some arrays of some ranks. A dump may be flat, or hold the bits as integers."""
    goldens = [golden.arrays(result) for result in golden.results]
    if any(DECODED in own for own in dumps.values()):
        goldens = [{DECODED: np.asarray(golden.call.main_result(x))} for x in golden.results]
    for rank, own in dumps.items():
        if stray := own.keys() - goldens[rank].keys():
            known = ", ".join(goldens[rank])
            raise ValueError(f"rank {rank}'s dump has {min(stray)}, but its results are {known}")
    names = [name for name in goldens[0] if any(name in own for own in dumps.values())]
    verdict = DumpComparison(results=names, unchecked=[x for x in goldens[0] if x not in names])
    verdict.beyond_tolerance = 0 if golden.sums_its_input else None
    if not names:
        raise ValueError("the dumps hold no array, so there is nothing to compare")
    terms = SumTerms.of(golden)
    search = ArrivalSearch(golden, terms) if terms and adds_on_arrival(golden.call) else None
    for name in names:
        wanted = {rank: _matrix(golden, rank, name, own[name]) for rank, own in enumerate(goldens)}
        got = {
            rank: _matrix(golden, rank, name, viewed_as(goldens[rank][name], own[name], rank))
            for rank, own in sorted(dumps.items())
            if name in own
        }
        verdict.elements += sum(x.size for x in got.values())
        if search and name == golden.names[0]:
            wanted |= _tolerated(verdict, got, wanted, search.expected(got, wanted))
        elif search:  # the norm of a sum that the dump does not show
            near = {
                r: np.where(_is_near(x, wanted[r]), x, wanted[r]) for r, x in got.items() if x.size
            }
            wanted |= _tolerated(verdict, got, wanted, near)
        _compare(verdict, golden, name, got, wanted, draws)
    if search:
        verdict.arrival = "exact" if has_few_orders(golden.call) else "bounded"
        verdict.arrival = "stopped" if search.gave_up else verdict.arrival
    elif terms and _may_be_an_order(verdict) and not (target := golden.call.request.target).named:
        races = adds_on_arrival(golden.call.on(target._replace(named=True)))
        verdict.arrival = "unnamed" if races else None
    verdict.ranks = sorted(set(verdict.ranks))
    return verdict


def _compare(
    verdict: DumpComparison,
    golden: Golden,
    name: str,
    got: Mapping[int, Array],
    wanted: Mapping[int, Array],
    draws: bool,
) -> None:
    """Add the differences in one of the results to a verdict."""
    found: dict[int, Differences] = {}
    regions: dict[object, Region] = {}
    for rank, dump in got.items():
        wrong = mismatched(dump, wanted[rank])
        if golden.fused and name.startswith("gathered") and (rows := golden.fused.unwritten(rank)):
            rows = rows if golden.row_count(rank, name) else slice(0)
            wrong[rows], verdict.unwritten = False, verdict.unwritten + wrong[rows].size
        if not wrong.any():
            continue
        own = Differences(
            dump, wanted[rank], wrong, _origins(golden, rank, name), golden.sums_its_input
        )
        found[rank], places = own, own.regions(name, rank)
        for region in places:
            alike = regions.get(key := (str(region), region.rows), region._replace(ranks=[]))
            regions[key] = alike._replace(
                ranks=[*alike.ranks, rank], share=min(alike.share, region.share)
            )
        verdict.mismatches += own.count
        verdict.nan_mismatches += own.nans
        verdict.max_ulps = max(verdict.max_ulps, own.max_ulps)
        verdict.beyond_rounding += int(np.count_nonzero(own.marked)) * own.has_large
        verdict.small_elsewhere += own.outside(places)
        if verdict.beyond_tolerance is not None:
            verdict.beyond_tolerance += own.beyond_tolerance
        if draws and len(verdict.pictures) < _PICTURES:
            verdict.pictures.append(Picture(name, rank, dump.shape, own.picture, own.origins))
    if found:
        verdict.ranks += found
        verdict.regions += regions.values()
        verdict.first = verdict.first or _first(golden, min(found), found[min(found)])
        verdict.causes += causes_of(golden, name, found, wanted)


def _tolerated(
    verdict: DumpComparison,
    got: Mapping[int, Array],
    wanted: Mapping[int, Array],
    legal: dict[int, Array],
) -> dict[int, Array]:
    """Count the elements that differ from the goldens, and are `legal` all the same."""
    for rank, own in legal.items():
        other = mismatched(got[rank], wanted[rank]) & ~mismatched(got[rank], own)
        verdict.reordered += int(np.count_nonzero(other))
    return legal


def _may_be_an_order(verdict: DumpComparison) -> bool:
    kinds = {cause.kind for cause in verdict.causes}
    return kinds == {ORDER} or bool(verdict.mismatches and not (kinds or verdict.beyond_rounding))


def _is_near(dump: Array, golden: Array) -> Array:
    return is_near(np.abs(as_floats(dump) - as_floats(golden)), as_floats(golden), golden.dtype)


def _matrix(golden: Golden, rank: int, name: str, x: Array) -> Array:
    """View an array as the rows of the result. What is no real number is taken as bytes."""
    rows = golden.row_count(rank, name)
    rows = math.prod(x.shape[:-1]) if rows is None else rows
    x = x.reshape(rows, x.size // max(rows, 1))
    return x if np.can_cast(x.dtype, np.float64, "same_kind") else x.view(np.uint8)


def _origins(golden: Golden, rank: int, name: str) -> Origins:
    if golden.row_count(rank, name) is None:
        return Origins()
    cut = golden.fused and golden.fused.cut
    return Origins(*golden.row_origins(rank), cut.tiles if cut and cut.tails else None)


def viewed_as(golden: Array, dump: Array, rank: int) -> Array:
    """Give a dump its golden's dtype and shape, or raise if it cannot have them."""
    dump = contiguous(dump)
    bits = dump.dtype.kind in "ui" and dump.itemsize == golden.itemsize
    bits |= dump.itemsize == 1 and golden.dtype == np.uint8  # such as e8m0 codes
    if dump.dtype != golden.dtype and not bits:
        raise TypeError(f"rank {rank}'s dump is {dump.dtype}, but its result is {golden.dtype}")
    widths = golden.shape[-1:], (math.prod(golden.shape[1:]),)
    if dump.size != golden.size or (dump.ndim > 1 and dump.shape[-1:] not in widths):
        raise ValueError(
            f"rank {rank}'s dump has shape {dump.shape}, {dump.nbytes:,} bytes, but its result has "
            f"{golden.shape}, {golden.nbytes:,} bytes"
        )
    return dump.view(golden.dtype).reshape(golden.shape)


def _first(golden: Golden, rank: int, found: Differences) -> FirstMismatch:
    row = int(found.rows[0])
    column = int(found.marked[row].argmax())
    got, wanted = (x[row, column : column + 1] for x in (found.dump, found.golden))
    bits = (f"0x{x.tobytes()[::-1].hex()}" for x in (got, wanted))
    first = FirstMismatch(
        rank, row, column, None, None, float(got[0]), float(wanted[0]), next(bits), next(bits), []
    )
    if not golden.sums_its_input:
        return first
    terms, at = SumTerms(golden).at(rank, np.array([row * found.dump.shape[1] + column]))
    input_row, place = divmod(int(at[0]), terms.first.width)
    group = place // terms.first.group if terms.first.scaled else None
    return first._replace(group=group, input_row=input_row, terms=terms.values(at)[:, 0].tolist())

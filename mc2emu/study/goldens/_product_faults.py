"""Simulates the common bugs of kernels that multiply, in float32 and on a sample of the result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from mc2emu.calls._matmul import MatmulCall
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array, contiguous
from mc2emu.fused._call import Factors
from mc2emu.npu._fixpipe import column_scales
from mc2emu.study.goldens._contributions import NO_SCALES, TYPES, Misreadable
from mc2emu.study.goldens._golden import Golden
from mc2emu.study.goldens._result_faults import LATE, TAIL, UNCLEARED
from mc2emu.study.goldens._sample import Fault, Runs
from mc2emu.study.goldens._sum_faults import FEW_RANKS, MISSING
from mc2emu.study.goldens._terms import SumTerms

_SCALES = "dequant_scale", "pertoken_scale", "antiquant_scale"
_ADDED = "antiquant_offset", "bias", "late_bias", "x3"
_K_STEPS = 16, 32, 64, 128, 256
_MOST_TURNS = 16  # that an accumulator is followed back through


class _Bug(NamedTuple):
    a: tuple[str, str] | None = None  # a key of a's `misreads`
    b: tuple[str, str] | None = None
    without: tuple[str, ...] = ()  # the options that are left out
    k: int | None = None  # how much of K is multiplied


class Operands:
    """All ranks' operands, as the Cube reads them."""

    def __init__(self, golden: Golden) -> None:
        self.golden, self.call = golden, cast(MatmulCall, golden.call)

    @cached_property
    def a(self) -> list[Misreadable]:
        """An `a` that is converted for its journey is read in that format."""
        fused, each = self.golden.fused, [own["a"] for own in self.golden.arguments]
        if fused and fused.converts and fused.sends_a:
            each = [convert(contiguous(x), fused.turn.payload, fused.turn.scale_rule) for x in each]
        return list(map(Misreadable, each))

    @cached_property
    def b(self) -> list[Misreadable]:
        """Each rank's weights."""
        return [Misreadable(own["b"]) for own in self.golden.arguments]

    def option(self, rank: int, name: str) -> Array | None:
        """Return a rank's scales or biases as floats."""
        if (x := self.golden.arguments[rank].get(name)) is None:
            return None
        return column_scales(x, self.call.matmul.n) if name == _SCALES[0] else contiguous(x)


class ProductFaults:
    """The faults of a matmul, in a sample of its result."""

    def __init__(self, operands: Operands, runs: Runs) -> None:
        self._operands, self._runs, self._read = operands, runs, dict[Any, Array]()
        self._columns, self._block = np.unique(runs.own % runs.width, axis=0, return_inverse=True)
        self._right = self._terms(_Bug(), runs.rows)
        residual = SumTerms(operands.golden).residual(runs.rank, runs.own)
        self._residual = 0 if residual is None else residual
        self._noise = runs.noise_of(self._total(self._right))

    def in_timing(self) -> Iterator[Fault]:
        """Yield the faults in which a rank's term is that of another time."""
        runs, right = self._runs, self._right
        absent = self._terms(_Bug(k=0), runs.rows)
        # The terms that had the same place one turn before, two turns before, and so on.
        earlier, rows = list[dict[int, Array]](), runs.found.origins.previous(runs.rows)
        while (rows >= 0).any() and len(earlier) < _MOST_TURNS:
            terms = self._terms(_Bug(), np.where(rows < 0, runs.rows, rows))
            earlier.append({s: x * (rows >= 0)[:, None] for s, x in terms.items()})
            rows = np.where(rows < 0, -1, runs.found.origins.previous(np.maximum(rows, 0)))
        for s in right if self._operands.call.ranks > 1 and len(right) <= FEW_RANKS else ():
            # Zeros in place of its rows of a still get a bias; in place of its product they do not.
            for term in [absent[s], 0 * right[s]][: len(right)]:
                yield self._fault(LATE, f"the rows from rank {s} are missing", right | {s: term})
            what = f"rank {s} is added twice"
            yield self._fault(MISSING, what, right | {s: 2 * right[s]})
            if earlier:
                what = f"the rows from rank {s} are stale, from the previous turn"
                yield self._fault(LATE, what, right | {s: earlier[0][s]})
                what = f"rank {s}'s product starts from the previous turn's"
                for left in earlier[:1], earlier:
                    term = right[s] + sum(each[s] for each in left)
                    yield self._fault(UNCLEARED, what, right | {s: term})

    def in_reading(self) -> Iterator[Fault]:
        """Yield the faults in reading the operands: on every rank, and on each one alone."""
        for kind, what, bug in self._bugs():
            terms = self._terms(bug, self._runs.rows)
            yield self._fault(kind, what, terms)
            for s in terms if 1 < len(terms) <= FEW_RANKS else ():
                yield self._fault(kind, f"{what}, in rank {s}'s term", self._right | {s: terms[s]})

    def _bugs(self) -> Iterator[tuple[str, str, _Bug]]:
        operands, arguments = self._operands, self._operands.golden.arguments
        of_a, of_b = operands.a[0].misreads(), operands.b[0].misreads()
        for key in (key for key in of_a if key in of_b and key[0] in (TYPES, NO_SCALES)):
            yield key[0], f"each of a and b {key[1]}", _Bug(key, key)
        yield from ((key[0], f"a {key[1]}", _Bug(a=key)) for key in of_a)
        yield from ((key[0], f"b {key[1]}", _Bug(b=key)) for key in of_b)
        passed = {name for own in arguments for name, x in own.items() if x is not None}
        if len(scales := tuple(name for name in _SCALES if name in passed)) > 1:
            yield NO_SCALES, f"{' and '.join(scales)} are not applied", _Bug(without=scales)
        for name in (name for name in _SCALES + _ADDED if name in passed):
            kind = NO_SCALES if name in _SCALES else "a term left out"
            yield kind, f"{name} is not applied", _Bug(without=(name,))
        k = operands.call.matmul.k
        for kept in sorted({(k - 1) // step * step for step in _K_STEPS} - {0}):
            yield (
                TAIL,
                f"the last {k - kept} of the {k} products along K are left out",
                _Bug(k=kept),
            )

    def _fault(self, kind: str, what: str, terms: dict[int, Array]) -> Fault:
        return Fault(kind, what, self._total(terms), noise=self._noise)

    def _total(self, terms: dict[int, Array]) -> Array:
        """Each term is cast, so that it overflows where the device's would."""
        dtype = self._runs.dtype
        total = sum(x.astype(dtype).astype(FLOAT32) for x in terms.values()) + self._residual
        return np.asarray(total).astype(dtype)

    def _terms(self, bug: _Bug, rows: Array) -> dict[int, Array]:
        """Return the term of each rank whose `a` has a part in some rows."""
        fused = self._operands.golden.fused
        each = fused.factors(self._runs.rank, rows) if fused else [Factors(0, rows, 0)]
        return {factors.source: self._term(bug, factors) for factors in each}

    def _term(self, bug: _Bug, factors: Factors) -> Array:
        operands, (source, rows, owner, first_k, first_n) = self._operands, factors
        (m, k, n, *_), width = operands.call.matmul, operands.a[source].width
        term = np.zeros(self._runs.own.shape, FLOAT32)
        depth = width if bug.k is None else min(max(bug.k - first_k, 0), width)
        present, columns = rows >= 0, first_n + self._runs.own % self._runs.width
        unique, place = np.unique(rows[present], return_inverse=True)
        a = self._values(
            "a", source, bug.a, unique.tobytes(), lambda: unique[:, None] * width + np.arange(width)
        )
        for block in np.unique(self._block[present]):
            b = self._weights(
                bug, owner, first_k + np.arange(width)[:, None], first_n + self._columns[block]
            )
            own = self._block.ravel() == block
            term[own & present] = a[place[own[present]], :depth] @ b[:depth]

        def option(name: str, at: Array, rank: int = owner) -> Array | float:
            x = None if name in bug.without else operands.option(rank, name)
            if x is None or (first_k and name in _ADDED):
                return float(name in _SCALES)
            return x.take(at, mode="wrap").astype(FLOAT32)

        tokens = rows[:, None] % m
        term = (term + option("bias", columns)) * option("dequant_scale", columns)
        term = term * option("pertoken_scale", tokens, source if width == k else owner)
        term = term + option("late_bias", columns) + option("x3", tokens * n + columns)
        return np.where(present[:, None], term, 0)

    def _weights(self, bug: _Bug, owner: int, ks: Array, columns: Array) -> Array:
        operands, (_, k, n, *_) = self._operands, (spec := self._operands.call.matmul)
        key = ks[0, 0], columns.tobytes()
        b = self._values(
            "b",
            owner,
            bug.b,
            key,
            lambda: columns * k + ks if spec.transposed else ks * n + columns,
        )
        group = operands.golden.arguments[owner].get("antiquant_group_size") or k
        for name, step in ("antiquant_offset", np.add), ("antiquant_scale", np.multiply):
            if name not in bug.without and (by := operands.option(owner, name)) is not None:
                b = step(b, by.take(ks // group * n + columns, mode="wrap").astype(FLOAT32))
        return b

    def _values(
        self, name: str, rank: int, way: tuple[str, str] | None, key: Any, at: Callable[[], Array]
    ) -> Array:
        """Read part of an operand. Its right values serve most faults, so those are kept."""
        x: Misreadable = getattr(self._operands, name)[rank]
        if way:
            return x.misreads()[way](at())
        if (key := (name, rank, key)) not in self._read:
            self._read[key] = x.values(at())
        return self._read[key]

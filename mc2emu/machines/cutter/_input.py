"""The inputs of the vendor's tiling code, and the calls for which its rules are known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import cast

from mc2emu.formats._dtypes import FLOAT32, DType
from mc2emu.formats._format import Encoding, Format, distinct_name
from mc2emu.machines._chips import A2, A3, A950, Chip, chip_of
from mc2emu.machines._machine import Machine, accepted
from mc2emu.machines._scope import CallFacts

_OPERAND_BYTES = {"float16": 2, "bfloat16": 2, "int8": 1, "float8_e4m3fn": 1, "float8_e5m2": 1}
_FP8_FORMATS = "fp8_e4m3", "fp8_e5m2"


class Phase(Enum):
    """The collective of a fused operator."""

    REDUCE = "all_reduce"
    SCATTER = "reduce_scatter"
    GATHER = "all_gather"


@dataclass(frozen=True, kw_only=True)
class HostInput:
    """One rank's (m, k) @ (k, n) on a machine, with the options that the host reads."""

    machine: Machine
    op: str
    phase: Phase
    ranks: int
    m: int
    k: int
    n: int
    a: Encoding
    b: Encoding
    out: DType
    comm_format: Encoding | None
    static_int8: bool
    deterministic: bool
    comm_mode: str | None

    @property
    def chip(self) -> Chip:
        """The machine's chip, which is known unless the call is uncovered."""
        return cast(Chip, chip_of(self.machine))

    @property
    def element(self) -> int:
        """The bytes in an element of the operands, or 0 if the rules do not cover its kind."""
        return _operand_bytes(self.a)

    @property
    def rows(self) -> int:
        """The rows to cut."""
        return self.m // self.ranks if self.phase is Phase.SCATTER else self.m

    @property
    def slices(self) -> int:
        """How many ranks' rows a turn multiplies."""
        return {Phase.REDUCE: 1, Phase.SCATTER: self.ranks}.get(self.phase, self.ranks - 1)

    @property
    def row_bytes(self) -> int:
        """What each row of a turn adds to the collective's tensor."""
        if self.phase is Phase.GATHER:
            return self.element * self.k * self.ranks
        return 2 * self.n * self.slices

    @property
    def ccu(self) -> bool:
        """Whether the Ascend 950's CCU moves the data, in place of the AI CPU."""
        return self.comm_mode == "ccu"

    @property
    def int8_on_910b4(self) -> bool:
        """Whether these are 8-bit operands on the Atlas A2 chip that has half the L2 cache."""
        return self.chip is A2 and self.machine.l2_mib <= 96 and self.element == 1

    def uncovered(self) -> Iterator[str]:
        """Name each property of the call for which the vendor's cut is not known."""
        chip, name, reduces = chip_of(self.machine), self.machine.name, self.phase is Phase.REDUCE
        if chip is None:
            yield f"{name}, whose soc {self.machine.soc!r} names no known chip"
            return
        if not self.element or self.element != _operand_bytes(self.b):
            yield f"{distinct_name(self.a)} @ {distinct_name(self.b)} operands"
        elif self.element == 1 and not reduces and chip is not A950:
            yield f"8-bit operands in {self.op} on {name}"
        if self.out == FLOAT32:
            yield "a float32 result"
        if not self.k * self.n:
            yield "k or n of 0"
        if self.comm_mode == "aiv" or self.comm_mode not in (None, *chip.comm_modes):
            yield f"comm_mode {self.comm_mode!r} on {name}"
        if self.static_int8 and chip is not A2:
            yield f"the comm_quant scales on {name}"
        if self.comm_format is not None:
            if not (reduces and chip is A950 and str(self.comm_format) in _FP8_FORMATS):
                yield f"comm_format {self.comm_format} in {self.op} on {name}"
            elif self.ccu:
                yield "an fp8 comm_format with comm_mode 'ccu'"
        if self.deterministic and self.phase is Phase.SCATTER and chip is A950:
            yield f"deterministic=True in {self.op} on {name}"
        yield from self._refused()

    def _refused(self) -> Iterator[str]:
        if scope := accepted(self.machine, self.op):
            sizes = {"ranks": self.ranks, "m": self.m, "k": self.k, "n": self.n}
            for name, value, inside in scope.misses(CallFacts(self.op, sizes)):
                yield f"{name} {value}, as {self.machine.name} takes {inside}"
        elif self.machine.accepts is not None or (self.chip is A3 and self.phase is Phase.REDUCE):
            yield f"{self.op}, which {self.machine.name} does not have"
        if not scope and not self.slices:
            yield "a gather on one rank"


def _operand_bytes(kind: Encoding) -> int:
    """Return an element's bytes, or 0 if the rules do not cover the type.

    HiFloat8 has no dtype, so the format hif8 represents it. Other formats are per-block or MX.
    """
    if isinstance(kind, Format):
        return int(kind.name == "hif8")
    return _OPERAND_BYTES.get(kind.name, 0)

"""What a device would run in place of a sum that its operators refuse."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from mc2emu.collectives._collective import Collective
from mc2emu.formats._format import Format
from mc2emu.machines._chips import chip_of
from mc2emu.machines._device import collective_on
from mc2emu.machines._machine import Machine
from mc2emu.machines._rules import refusals
from mc2emu.timing._predict import collective_of, predict

_WIDTHS = range(1024, 8193, 128)  # the row lengths that the vendor's quantized sums take


class Alternative(NamedTuple):
    """A call of the same tensor that the device accepts, with its prediction."""

    algorithm: str
    format: str
    shape: tuple[int, ...]
    time_us: float
    wire_bytes: int


def alternative_to(call: Collective, machine: Machine) -> Alternative | None:
    """Find the nearest call that a machine accepts: in the same format, or else unquantized."""
    for other in _candidates(call, machine):
        if not refusals(other, machine):
            got, name = predict(other, machine), other.algorithm.name
            return Alternative(name, str(other.payload), other.shape, got.time_us, got.wire_bytes)
    return None


def _candidates(call: Collective, machine: Machine) -> Iterator[Collective]:
    if isinstance(payload := call.payload, Format) and chip_of(machine):
        shapes, size, group = [call.shape], math.prod(call.shape), payload.group
        # An all-reduce does not depend on where rows end, if they end between groups.
        if call.contract.regathers and call.shape[-1] % group == 0:
            shapes += [(size // h, h) for h in _WIDTHS if size % h == h % group == 0]
        for shape in shapes:
            yield collective_on(machine, call.op, call.ranks, shape, payload, call.scale_rule, {})
    yield collective_of(call.op, call.shape, call.out, call.ranks, machine, algorithm="auto")

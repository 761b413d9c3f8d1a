"""A call that was timed on hardware."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mc2emu._operators import AnyCall
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import DType
from mc2emu.formats._format import Format
from mc2emu.fused._call import Fused
from mc2emu.machines._auto import engine_of
from mc2emu.machines._backing import prediction_facts
from mc2emu.machines._machine import CONSTANTS, Machine, constant_name
from mc2emu.machines._scope import CallFacts
from mc2emu.moe._call import Routed
from mc2emu.timing._cube_time import Product, multiply
from mc2emu.timing._predict import timer
from mc2emu.timing._routes import NETWORK, PACKAGE, routed
from mc2emu.timing._search import best_cut
from mc2emu.timing._traffic import ALIGNMENT, Traffic, load_of, traffic_of

Timer = Callable[[Machine], float]


class BareMatmul(NamedTuple):
    """A matmul on one NPU."""

    m: int
    product: Product


@dataclass
class Measurement:
    """A call and its measured time. Unless `tiled`, a fused call is assumed to use the best cut."""

    op: str
    call: BareMatmul | AnyCall
    time_us: float
    source: DType | None = None
    tiled: bool = False
    places: tuple[int, ...] | None = None
    host_clock: str | None = None  # if timed on the host, the file whose overhead is included
    # Keeps the traffic alive, as a table may have more kinds of collective than the cache holds.
    _traffic: Traffic | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(call := self.call, BareMatmul):
            self._traffic = traffic_of(call.turn.shapeless)

    @property
    def shape(self) -> object:
        """The key for cross-validation. A fused operator shares it with its matmul alone."""
        call = self.call
        if isinstance(call, Collective):
            return call.op, call.whole_shape
        if isinstance(call, Routed):
            return call.op, call.turn.ranks, call.tokens, call.format
        if isinstance(call, BareMatmul):
            return call.m, call.product.k, call.product.n
        return call.problem.multiplied_rows, call.problem.k, call.problem.n

    def timer(self, machine: Machine) -> Timer:
        """Return its predicted time as a function of the constants, when tiled for `machine`."""
        call, machine = self.call, self._placed(machine)
        if isinstance(call, BareMatmul):
            m, product = call
            return lambda other: other.launch_us + multiply(product, [m], other).us
        if isinstance(call, Fused) and not self.tiled:
            call = replace(call, cut=best_cut(call, machine))
        time_on = timer(call, machine, self.source)
        return lambda other: time_on(self._placed(other))

    def facts(self, machine: Machine) -> CallFacts | None:
        """Describe the call, to record which predictions this measurement calibrates."""
        call = self.call
        return (
            None
            if isinstance(call, BareMatmul)
            else prediction_facts(call, self._placed(machine), self.source)
        )

    def constants(self, machine: Machine) -> list[str]:
        """Name the constants that such a measurement may adjust."""
        call, machine = self.call, self._placed(machine)
        kinds, engine = {"matmul"}, None
        if not isinstance(call, BareMatmul):
            turn, engine = call.turn, engine_of(call, machine)
            levels = routed(load_of(turn), machine)[1].level
            overlaps = isinstance(call, Fused) or (isinstance(call, Routed) and call.overlaps)
            tests = {
                "matmul": overlaps,
                "fused": overlaps,
                "routed": isinstance(call, Routed) and not overlaps,
                "collective": isinstance(call, Collective),
                "unaligned": isinstance(call, Collective) and load_of(call).alignment < ALIGNMENT,
                "quantized": isinstance(turn.payload, Format),
                "package": PACKAGE in levels,
                "network": NETWORK in levels,
            }
            kinds = {kind for kind, holds in tests.items() if holds}
        names = {key: constant_name(machine, engine, key.name) for key in CONSTANTS}
        # An engine's own constants are always included, as only its measurements can adjust them.
        return [
            n for key, n in names.items() if key.metadata["fitted_by"] in kinds or n != key.name
        ]

    def _placed(self, machine: Machine) -> Machine:
        return machine._with({"places": self.places}) if self.places else machine

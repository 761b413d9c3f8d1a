"""A call that was timed on hardware."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from mc2emu.calls._call import Call
from mc2emu.calls._costs import Multiply
from mc2emu.formats._format import Format
from mc2emu.machines._machine import CONSTANTS, Machine, constant_name
from mc2emu.timing._routes import NETWORK, PACKAGE, assign_links
from mc2emu.timing._search import with_best_cut
from mc2emu.timing._timetable import Timetable
from mc2emu.timing._traffic import ALIGNMENT, Traffic, load_of, traffic_of


@dataclass
class Measurement:
    """A call and its measured time. If it is `planned`, it is assumed to use the best cut."""

    call: Call
    time_us: float
    planned: bool = False
    host_clock: str | None = None  # if timed on the host, the file whose overhead is included
    others: tuple[Call, ...] = ()  # kernels that ran before or after it, within that time
    # Keeps the traffic alive, as a table may have more kinds of collective than the cache holds.
    _traffic: Traffic = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._traffic, self.graph = traffic_of(self.call.turn.shapeless), self.call.graph()
        self._other_graphs = [call.graph() for call in self.others]
        self._costs = [cost for job in self.graph.jobs for cost in job.costs]

    @property
    def op(self) -> str:
        """The operator's name."""
        return self.call.request.operator.name

    @property
    def shape(self) -> object:
        """The key for cross-validation. A fused operator shares it with its matmul alone."""
        if matmuls := [cost for cost in self._costs if isinstance(cost, Multiply)]:
            return sum(sum(map(sum, x.heights)) for x in matmuls), *matmuls[0].product[:2]
        if not self.graph.collectives:
            return tuple(self._costs)
        return self.op, self.graph.collectives[0].whole_shape

    def timer(self, machine: Machine) -> Callable[[Machine], float]:
        """Return its predicted time as a function of the constants, when tiled for `machine`."""
        graph = (
            with_best_cut(self.call, self._placed(machine)).graph() if self.planned else self.graph
        )
        graphs = graph, *self._other_graphs
        return lambda other: sum(Timetable(x, self._placed(other)).time() for x in graphs)

    def constants(self, machine: Machine) -> list[str]:
        """Name the constants that such a measurement may adjust."""
        costs = *self.graph.launch, *self._costs
        turn, kinds = self.call.turn, {cost.fitted_by for cost in costs} - {""}
        levels = assign_links(load_of(turn), self._placed(machine))[1].level
        tests = {
            "unaligned": "collective" in kinds and load_of(turn).alignment < ALIGNMENT,
            "quantized": isinstance(turn.payload, Format),
            "package": PACKAGE in levels,
            "network": NETWORK in levels,
        }
        kinds |= {kind for kind, holds in tests.items() if holds}
        names = {key: constant_name(machine, self.call.engine, key.name) for key in CONSTANTS}
        # An engine's own constants are always included, as only its measurements can adjust them.
        return [
            n for key, n in names.items() if key.metadata["fitted_by"] in kinds or n != key.name
        ]

    def _placed(self, machine: Machine) -> Machine:
        places = self.call.machine.places
        return machine._with({"places": places}) if places else machine

"""A plan beside the vendor's cut, as text and as JSON."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mc2emu.fused._call import VENDOR, Fused
from mc2emu.timing._plan import Plan, call_of
from mc2emu.timing._predict import predict_fused


class PlanPair(NamedTuple):
    """Our plan and the vendor's. `theirs` is the reason if the vendor's cut is not known."""

    ours: Plan
    theirs: Plan | str
    searched: bool  # true if the planner chose our cut, false if the user gave it

    def fields(self) -> dict[str, Any] | None:
        """Return the JSON object."""
        if isinstance(self.theirs, str):
            return None
        call, (ours, theirs) = call_of(self.theirs), self._times(self.theirs)
        return {
            "turns": call.cut._asdict(),
            "algorithm": call.turn.algorithm.name,
            "time_us": theirs,
            "gain": theirs / ours if ours else 1.0,
        }

    def lines(self, planned: Plan) -> dict[str, str]:
        """Return labelled lines on whichever plan is not `planned`, and on the gain."""
        if isinstance(self.theirs, str):
            return {"vendor's cut": self.theirs}
        ours, theirs = self._times(self.theirs)
        other, us = (self.ours, ours) if planned is self.theirs else (self.theirs, theirs)
        call, name = call_of(other), "our cut" if other is self.ours else "vendor's cut"
        whose = "our" if self.searched else "your"
        return {
            name: f"{turns_of(call)}, {call.turn.algorithm.name}, predicted {us:,.1f} us",
            "predicted gain": f"{whose} cut is {theirs / ours if ours else 1:.2f} times as fast as "
            "the vendor's",
        }

    def _times(self, theirs: Plan) -> tuple[float, float]:
        return predict_fused(self.ours).time_us, predict_fused(theirs).time_us


def pair_with_vendor(make: Callable[..., Plan], planned: Plan, given: dict[str, Any]) -> PlanPair:
    """Pair `planned`, made from the flags `given`, with the vendor's plan or with ours."""
    searched = given["tile_m"] is None and given["msg"] is None
    if given["tile_m"] == VENDOR:
        return PlanPair(make(tile_m=None), planned, True)
    try:
        return PlanPair(planned, make(tile_m=VENDOR, msg=None), searched)
    except ValueError as error:
        return PlanPair(planned, str(error).removeprefix("the vendor's cut is "), searched)


def turns_of(call: Fused) -> str:
    """Describe a call's cut."""
    return f"{call.cut} on each ring" if call.problem.two_way else str(call.cut)

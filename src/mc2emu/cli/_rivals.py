"""A plan beside the vendor's cut, as text and as JSON."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mc2emu.fused._call import VENDOR, Fused
from mc2emu.timing._plan import Plan, call_of
from mc2emu.timing._predict import predict_fused


class Rivals(NamedTuple):
    """Our plan and the vendor's, or why that is not known."""

    ours: Plan
    theirs: Plan | str
    searched: bool  # whether ours is the planner's, or the user's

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
        """Return the lines on the plan that was not asked for, by their labels."""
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


def rivals_of(make: Callable[..., Plan], planned: Plan, given: dict[str, Any]) -> Rivals:
    """Make the plan that is still missing, given the flags of the one that was asked for."""
    searched = given["tile_m"] is None and given["msg"] is None
    if given["tile_m"] == VENDOR:
        return Rivals(make(tile_m=None), planned, True)
    try:
        return Rivals(planned, make(tile_m=VENDOR, msg=None), searched)
    except ValueError as error:
        return Rivals(planned, str(error).removeprefix("the vendor's cut is "), searched)


def turns_of(call: Fused) -> str:
    """Describe a call's cut."""
    return f"{call.cut} on each ring" if call.problem.two_way else str(call.cut)

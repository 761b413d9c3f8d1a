"""What goes with a prediction: why the NPU would refuse the call, and what no measurement backs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from mc2emu.cli._output import visible
from mc2emu.machines._machine import Machine
from mc2emu.timing._prediction import Prediction

_KINDS = {"refusals": ("R", "refused"), "uncalibrated": ("U", "uncalibrated")}


class Footnotes:
    """Numbers the reasons of a table's rows."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[str, int]] = {key: {} for key in _KINDS}

    def marks(self, row: Mapping[str, Sequence[str]]) -> str:
        """Return a row's marks, such as "R1 U2"."""
        marks = []
        for key, numbers in self._numbers.items():
            for reason in map(_in_general, row[key]):
                marks.append(f"{_KINDS[key][0]}{numbers.setdefault(reason, len(numbers) + 1)}")
        return " ".join(marks)

    def lines(self) -> Iterator[str]:
        """Explain the marks so far."""
        for key, (letter, meaning) in _KINDS.items():
            for reason, number in self._numbers[key].items():
                yield visible(f"{letter}{number} {meaning}: {reason}")


def verdict_lines(prediction: Prediction, machine: Machine) -> dict[str, str]:
    """Return the same for one prediction, as labelled lines."""
    taken = "accepts the call" if machine.accepts is not None else "not described"
    refusals, gaps = "; ".join(prediction.refusals), "; ".join(prediction.uncalibrated)
    return {
        "real operator": f"REFUSES the call: {refusals}" if refusals else taken,
        "calibration": f"uncalibrated: {gaps}" if gaps else "within what was measured",
    }


def _in_general(reason: str) -> str:
    """Drop the row's own value, so that rows share a note."""
    rule, found, _ = reason.rpartition(", not ")
    return f"{rule} only" if found else reason

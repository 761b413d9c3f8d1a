"""Notes on a prediction: why the NPU would refuse the call, and whether it is calibrated."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mc2emu._version import __version__
from mc2emu.machines._machine import Machine
from mc2emu.machines._scope import Refusal
from mc2emu.timing._prediction import Prediction

_KINDS = {"refusals": ("R", "refused"), "uncalibrated": ("U", "uncalibrated")}


class Footnotes:
    """Collects the notes of a table's rows as numbered footnotes."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[str, int]] = {key: {} for key in _KINDS}
        self._errors = False

    def marks(self, row: Mapping[str, Any]) -> str:
        """Return a row's marks, such as "R1 U2", or "~5%" for its typical error."""
        marks = []
        for key, numbers in self._numbers.items():
            for reason in dict.fromkeys(map(_rule_of, row[key])):
                marks.append(f"{_KINDS[key][0]}{numbers.setdefault(reason, len(numbers) + 1)}")
        if (error := row["typical_error"]) is not None:
            self._errors = True
            marks.append(f"~{error:.0%}")
        return " ".join(marks)

    def lines(self) -> Iterator[str]:
        """Yield a footnote for each mark that has been used, and the version."""
        for key, (letter, meaning) in _KINDS.items():
            for reason, number in self._numbers[key].items():
                yield f"{letter}{number} {meaning}: {reason}"
        if self._errors:
            yield "~ The median error of the model on the measurements that back the prediction."
        yield f"Version: mc2emu {__version__}"


def note_lines(prediction: Prediction, machine: Machine) -> dict[str, str]:
    """Return a single prediction's calibration, refusals and version, as labelled lines."""
    taken = "accepts the call" if machine.accepts is not None else "not described"
    refusals, gaps = "; ".join(prediction.refusals), "; ".join(prediction.uncalibrated)
    within = "within what was measured"
    if prediction.typical_error is not None:
        within += f"; typical error {prediction.typical_error:.0%}"
        within += f", 9 in 10 within {prediction.p90_error:.0%}"
    return {
        "calibration": f"uncalibrated: {gaps}" if gaps else within,
        "real operator": f"would refuse this call; mc2emu runs it anyway: {refusals}"
        if refusals
        else taken,
        "version": f"mc2emu {__version__}",
    }


def by_engine(prediction: Prediction) -> str:
    """Return a suffix that names the engine, if there is one."""
    return f"; engine {prediction.engine}" if prediction.engine else ""


def by_level(prediction: Prediction) -> str:
    """Return a suffix with the wire bytes of each level, unless all stay within a server."""
    used = {level: size for level, size in prediction.bytes_by_level.items() if size}
    parts = ", ".join(f"{level} {size:,}" for level, size in used.items())
    return f": {parts}" if used.keys() - {"server"} else ""


def _rule_of(reason: Refusal) -> str:
    """Leave out the row's own value, so that rows share a note."""
    return reason if reason.value is None else f"{reason.subject} {reason.rule} only"

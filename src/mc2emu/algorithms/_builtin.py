"""The algorithms that have a name."""

from collections.abc import Mapping
from types import MappingProxyType

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._doublering import DOUBLERING
from mc2emu.algorithms._fullmesh import FULLMESH
from mc2emu.algorithms._oneshot import ONESHOT
from mc2emu.algorithms._switchwing import SWITCHWING

AUTO = "auto"
BUILTIN: Mapping[str, Algorithm] = MappingProxyType(
    {algorithm.name: algorithm for algorithm in (FULLMESH, DOUBLERING, SWITCHWING, ONESHOT)}
)


def is_auto(spec: object) -> bool:
    """Tell whether `spec` leaves the choice to a machine."""
    return isinstance(spec, str) and spec.lower() == AUTO


def parse_algorithm(spec: str | Algorithm | None) -> Algorithm:
    """Return the algorithm that `spec` names or is, or else the default."""
    if spec is None:
        return FULLMESH
    if isinstance(spec, Algorithm):
        return spec
    if not isinstance(spec, str):
        raise TypeError(f"algorithm must be a name or an Algorithm, got {spec!r}")
    if is_auto(spec):
        raise ValueError(
            "algorithm 'auto' is for predictions; to run, name the one that the prediction gives"
        )
    if spec.lower() not in BUILTIN:
        raise ValueError(f"algorithm must be one of {', '.join(BUILTIN)}, got {spec!r}")
    return BUILTIN[spec.lower()]

"""The built-in algorithms, and the parsing of their names."""

from collections.abc import Mapping
from functools import cache
from types import MappingProxyType
from typing import Any

from mc2emu._arguments import parse_int, whole_number
from mc2emu._limits import RANKS
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._doublering import DOUBLERING
from mc2emu.algorithms._fullmesh import FULLMESH
from mc2emu.algorithms._halvingdoubling import HALVINGDOUBLING
from mc2emu.algorithms._hierarchical import TwoLevels
from mc2emu.algorithms._oneshot import ONESHOT
from mc2emu.algorithms._switchwing import SWITCHWING

AUTO = "auto"
OF_MC2 = FULLMESH, DOUBLERING, SWITCHWING, ONESHOT
_FLAT = {each.name: each for each in (*OF_MC2, HALVINGDOUBLING)}
_HIERARCHICAL = "hierarchical"
_DEFAULTS = {"ranks_per_server": 8, "within": FULLMESH.name, "between": FULLMESH.name}


def hierarchical(
    ranks_per_server: int = 8,
    within: str | Algorithm = "fullmesh",
    between: str | Algorithm = "fullmesh",
) -> Algorithm:
    """Return the algorithm that sums within servers at level 0, and between them at level 1.

    Its name includes the parameters, and is accepted wherever an algorithm's name is:

    >>> hierarchical(4, between="halvingdoubling").name
    'hierarchical:ranks_per_server=4:between=halvingdoubling'
    """
    width = whole_number(ranks_per_server, "ranks_per_server", 1, RANKS)
    # A server's partial sum must be computed on the rank that sends it to other servers, which
    # halving-doubling does not ensure.
    inner = _level(within, "within", FULLMESH, DOUBLERING, SWITCHWING)
    outer = _level(between, "between", FULLMESH, DOUBLERING, SWITCHWING, HALVINGDOUBLING)
    return _hierarchical(TwoLevels(width, inner, outer))


def _level(spec: str | Algorithm, argument: str, *named: Algorithm) -> Algorithm:
    choices = {each.name: each for each in named}
    algorithm = choices.get(spec.lower()) if isinstance(spec, str) else spec
    if not (isinstance(algorithm, Algorithm) and algorithm.reduce_scatter and algorithm.all_gather):
        raise ValueError(
            f"{argument} must be one of {', '.join(choices)}, or an Algorithm with a "
            f"reduce_scatter and an all_gather, got {getattr(spec, 'name', spec)!r}"
        )
    return algorithm


@cache  # so that the same parameters give an equal Algorithm
def _hierarchical(levels: TwoLevels) -> Algorithm:
    values = levels.ranks_per_server, levels.within.name, levels.between.name
    given = zip(_DEFAULTS.items(), values, strict=True)
    return Algorithm(
        ":".join([_HIERARCHICAL, *(f"{key}={x}" for (key, default), x in given if x != default)]),
        reduce_scatter=levels.reduce_scatter,
        all_gather=levels.all_gather,
        all_reduce=levels.all_reduce,
        lanes=levels.lanes,
    )


BUILTIN: Mapping[str, Algorithm] = MappingProxyType({**_FLAT, _HIERARCHICAL: hierarchical()})


def levels_of(algorithm: Algorithm) -> TwoLevels | None:
    """Return the levels of an algorithm that `hierarchical` made."""
    levels = getattr(algorithm.all_reduce, "__self__", None)
    return levels if isinstance(levels, TwoLevels) else None


def is_auto(spec: object) -> bool:
    """Tell whether `spec` leaves the choice to a machine."""
    return isinstance(spec, str) and spec.lower() == AUTO


def parse_algorithm(spec: str | Algorithm | None) -> Algorithm:
    """Convert a name or an Algorithm to an Algorithm. None gives the default, fullmesh."""
    if spec is None:
        return FULLMESH
    if isinstance(spec, Algorithm):
        return spec
    if not isinstance(spec, str):
        raise TypeError(f"algorithm must be a name or an Algorithm, got {spec!r}")
    if is_auto(spec):
        raise ValueError("algorithm 'auto' is a machine's choice, so it needs a machine")
    name, *parameters = spec.lower().split(":")
    if name == _HIERARCHICAL:
        return hierarchical(**dict(map(_parameter, parameters)))
    if name not in BUILTIN or parameters:
        raise ValueError(f"algorithm must be one of {', '.join(BUILTIN)}, got {spec!r}")
    return BUILTIN[name]


def is_builtin(name: str) -> bool:
    """Tell whether `parse_algorithm` knows a name."""
    try:
        parse_algorithm(name)
    except (TypeError, ValueError):
        return False
    return True


def _parameter(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or key not in _DEFAULTS or "," in value:
        raise ValueError(
            f"{_HIERARCHICAL} takes {', '.join(_DEFAULTS)}, each after a colon, as in "
            f"{_HIERARCHICAL}:ranks_per_server=4:between=doublering; got {text!r}"
        )
    return key, parse_int(value)

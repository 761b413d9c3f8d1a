"""The built-in algorithms, and the parsing of their names."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from inspect import signature
from types import MappingProxyType
from typing import Any, TypeAlias

from mc2emu._arguments import one_of, parse_int, whole_number
from mc2emu._limits import RANKS
from mc2emu.algorithms._algorithm import Algorithm, Slicing
from mc2emu.algorithms._doubling import DOUBLING
from mc2emu.algorithms._fullmesh import FULLMESH
from mc2emu.algorithms._halvingdoubling import HALVINGDOUBLING
from mc2emu.algorithms._hierarchical import TwoLevels
from mc2emu.algorithms._msccl import is_msccl, read_msccl
from mc2emu.algorithms._nhr import NHR, NHR_ONESHOT
from mc2emu.algorithms._oneshot import ONESHOT
from mc2emu.algorithms._pipeline import Pipeline
from mc2emu.algorithms._ring import DOUBLERING, RING
from mc2emu.algorithms._switchwing import SWITCHWING

AlgorithmLike: TypeAlias = str | os.PathLike[str] | Algorithm

AUTO = "auto"
OF_MC2 = FULLMESH, DOUBLERING, SWITCHWING, ONESHOT
_USUAL_SERVER = 8
# These compute each sum on its owner, so another level can go on from it.
_LOWER = FULLMESH, DOUBLERING, SWITCHWING, RING, NHR
_TOP = *_LOWER, HALVINGDOUBLING, DOUBLING, NHR_ONESHOT


def is_auto(spec: object) -> bool:
    """Tell whether `spec` leaves the choice to a machine."""
    return isinstance(spec, str) and spec.lower() == AUTO


def hierarchical(
    ranks_per_server: int | str = _USUAL_SERVER,
    within: str | Algorithm = "fullmesh",
    between: str | Algorithm = "fullmesh",
    first: str = "within",
    servers_per_supernode: int | None = None,
    across: str | Algorithm | None = None,
) -> Algorithm:
    """Return the algorithm that sums within servers at level 0, and between them at level 1.

    `ranks_per_server="auto"` takes the servers of a named machine. `first="between"` reverses the
    order of the levels. With `servers_per_supernode`, `across` runs between supernodes, at level 2.
    Its name includes the parameters, and is accepted wherever an algorithm's name is:

    >>> hierarchical(4, between="halvingdoubling").name
    'hierarchical:ranks_per_server=4:between=halvingdoubling'
    """
    first, servers = one_of(first, "first", ("within", "between")), servers_per_supernode
    if (servers is None) != (across is None):
        raise ValueError(
            "servers_per_supernode and across make a third level; give both or neither"
        )
    inner, upper = ((), _LOWER) if first == "between" else ((DOUBLING,), _TOP)
    return _hierarchical(
        _server_ranks(ranks_per_server),
        _level(within, "within", *_LOWER, HALVINGDOUBLING, *inner),
        _level(between, "between", *(upper if across is None else _LOWER)),
        first,
        None if servers is None else whole_number(servers, "servers_per_supernode", 1, RANKS),
        None if across is None else _level(across, "across", *upper),
    )


def pipeline(ranks_per_server: int | str = AUTO) -> Algorithm:
    """Return HCCL's pipeline."""
    return _pipeline(_server_ranks(ranks_per_server))


def _server_ranks(value: object) -> int | None:
    return None if is_auto(value) else whole_number(value, "ranks_per_server", 1, RANKS)


def _level(spec: str | Algorithm, argument: str, *named: Algorithm) -> Algorithm:
    choices = {each.name: each for each in named}
    algorithm = choices.get(spec.lower()) if isinstance(spec, str) else spec
    phased = isinstance(algorithm, Algorithm) and algorithm.reduce_scatter and algorithm.all_gather
    if algorithm is None or not (phased or algorithm in named):
        raise ValueError(
            f"{argument} must be one of {', '.join(choices)}, or an Algorithm with a "
            f"reduce_scatter and an all_gather, got {getattr(spec, 'name', spec)!r}"
        )
    return algorithm


@cache  # so that the same parameters give an equal Algorithm
def _hierarchical(width: int | None, *rest: Any) -> Algorithm:
    within, between, first, servers, across = rest
    if across:
        between = _hierarchical(servers, between, across, "within", None, None)
    levels = TwoLevels(width or _USUAL_SERVER, within, between, first == "between")
    algorithm = levels.algorithm(_name(hierarchical, width or AUTO, *rest))
    return algorithm if width else replace(algorithm, for_servers=lambda x: hierarchical(x, *rest))


@cache
def _pipeline(width: int | None) -> Algorithm:
    schedules = Pipeline(width or _USUAL_SERVER)
    return Algorithm(
        _name(pipeline, width or AUTO),
        reduce_scatter=schedules.reduce_scatter,
        all_gather=schedules.all_gather,
        all_reduce=schedules.all_reduce,
        slices=Slicing("floor"),
        for_servers=None if width else pipeline,
    )


def _name(family: Callable[..., Algorithm], *values: object) -> str:
    """Name an algorithm after the function that makes it, and the arguments that are not usual."""
    names = (getattr(value, "name", value) for value in values)
    pairs = zip(signature(family).parameters.values(), names, strict=True)
    return ":".join([family.__name__, *(f"{p.name}={x}" for p, x in pairs if x != p.default)])


_FAMILIES: dict[str, Callable[..., Algorithm]] = {x.__name__: x for x in (hierarchical, pipeline)}
_ALL = *OF_MC2, HALVINGDOUBLING, hierarchical(), RING, NHR, DOUBLING, pipeline(), NHR_ONESHOT
BUILTIN: Mapping[str, Algorithm] = MappingProxyType({each.name: each for each in _ALL})


def levels_of(algorithm: Algorithm) -> TwoLevels | None:
    """Return the levels of an algorithm that `hierarchical` made."""
    levels = getattr(algorithm.all_reduce, "__self__", None)
    return levels if isinstance(levels, TwoLevels) else None


def adds_on_a_mesh(algorithm: Algorithm) -> bool:
    """Tell whether a server's ranks all send their terms to the one that adds them."""
    owner = getattr(algorithm.all_reduce, "__self__", None)
    within = owner.within if isinstance(owner, TwoLevels) else algorithm
    return within.reorderable or isinstance(owner, Pipeline)


def parse_algorithm(spec: AlgorithmLike | None) -> Algorithm:
    """Convert a name or an MSCCL file's path to an Algorithm. None gives the default, fullmesh."""
    if spec is None:
        return FULLMESH
    if isinstance(spec, Algorithm):
        return spec
    if is_msccl(spec):
        return read_msccl(spec)
    if not isinstance(spec, str):
        raise TypeError(f"algorithm must be a name or an Algorithm, or an .xml file; got {spec!r}")
    if is_auto(spec):
        raise ValueError("algorithm 'auto' is a machine's choice, so it needs a machine")
    name, *parameters = spec.lower().split(":")
    if name in _FAMILIES:
        return _FAMILIES[name](**dict(_parameter(name, text) for text in parameters))
    if name not in BUILTIN or parameters:
        raise ValueError(
            f"algorithm must be one of {', '.join(BUILTIN)}, or an .xml file; got {spec!r}"
        )
    return BUILTIN[name]


def is_builtin(name: str) -> bool:
    """Tell whether `parse_algorithm` knows a name, or can read the file that it names."""
    try:
        parse_algorithm(name)
    except (TypeError, ValueError, OSError):
        return False
    return True


def _parameter(family: str, text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    keys = signature(_FAMILIES[family]).parameters
    if not equals or key not in keys or "," in value:
        raise ValueError(
            f"{family} takes {', '.join(keys)}, each after a colon, as in "
            f"{family}:ranks_per_server=4; got {text!r}"
        )
    return key, parse_int(value)

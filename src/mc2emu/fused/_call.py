"""One call of a fused operator, after defaults and aliases. It holds no tensor's data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mc2emu._arguments import check_bool, whole_number
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._builtin import BUILTIN, parse_algorithm
from mc2emu.collectives._collective import Collective, gathering, reduction
from mc2emu.formats._dtypes import BFLOAT16, FLOAT32, PLAIN_DTYPES, DType, plain_dtype
from mc2emu.formats._format import Encoding, Format, distinct_name, parse_encoding, parse_scale_rule
from mc2emu.fused._options import COLLECTIVE_OF
from mc2emu.tiling._structs import Mc2Msg
from mc2emu.tiling._turns import (
    COMMUNICATION_ONLY,
    CUBE_ONLY,
    Cut,
    Problem,
    even_cut,
    read_msg,
    write_msg,
)


@dataclass(frozen=True)
class Fused:
    """All that decides what a fused operator multiplies and moves. `fused` builds it."""

    op: str
    problem: Problem
    a: Encoding
    b: Encoding
    out: DType
    msg: Mc2Msg
    cut: Cut  # as read from msg
    turn: Collective  # what each turn does, but for its shape
    converts: bool  # whether comm_format was given
    static_int8: bool  # whether comm_quant_scale_1 and _2 were
    per_token: bool  # whether pertoken_scale was
    keeps_gathered: bool
    transposed: bool  # whether b is (n, k)

    @property
    def operands(self) -> str:
        """The kinds of a and b, as text."""
        return f"{distinct_name(self.a)} @ {distinct_name(self.b)}"

    @property
    def debug_mode(self) -> int:
        """The message's debug mode if it is one that acts, else 0."""
        return self.msg.debug_mode if self.msg.debug_mode in (CUBE_ONLY, COMMUNICATION_ONLY) else 0


def fused(
    op: str,
    ranks: int,
    shape: tuple[int, int, int],
    a: Encoding,
    b: Encoding,
    options: Mapping[str, Any],
    cut: Cut | None = None,
) -> Fused:
    """Check the values of an operator's options, but for its tensors, for (m, k, n) = `shape`.

    `cut` takes the place of the default one.
    """
    given = {name: value for name, value in options.items() if value is not None}
    collective, (m, k, n) = COLLECTIVE_OF[op], shape
    if collective == "reduce_scatter" and m % ranks:
        raise ValueError(f"{op} deals rows equally, but {ranks} ranks do not divide a's {m} rows")
    msg, tile_m = given.get("msg"), given.get("tile_m")
    if msg is not None and not isinstance(msg, Mc2Msg):
        raise TypeError(f"msg must be an Mc2Msg, such as plan(...).msg, got {type(msg).__name__}")
    if msg is not None and tile_m is not None:
        raise ValueError("msg decides the turns, so it cannot go with tile_m")
    algorithm = _algorithm(given.get("algorithm"), msg)
    natural = BFLOAT16 if isinstance(a, Format) or a not in PLAIN_DTYPES else a
    out = plain_dtype(given.get("out_dtype", natural), "out_dtype")

    problem = Problem(
        collective, ranks, m, k, n, a if collective == "all_gather" else out, algorithm.lanes
    )
    static_int8 = _is_static_int8(given, algorithm)
    keeps_gathered = check_bool(given.get("return_gathered", False), "return_gathered")
    if msg is None:
        # The vendor's all-reduce leaves the choice to the server.
        chosen = "algorithm" in given or collective != "all_reduce"
        comm_alg = (algorithm.comm_alg or 0) if chosen else 0
        tile_m = None if tile_m is None else whole_number(tile_m, "tile_m", 1)
        msg = write_msg(
            problem, cut or even_cut(problem, tile_m), comm_alg, keeps_gathered, static_int8
        )
    turn = _turn(problem, algorithm, out, given)
    if static_int8:
        # The sums are whole numbers, so they are exact under any algorithm.
        turn = replace(turn, op="reduce_scatter", payload=np.dtype(np.int8))
        turn = replace(turn, partial=FLOAT32, gather=FLOAT32, out=FLOAT32)
    return Fused(
        op,
        problem,
        a,
        b,
        out,
        msg,
        read_msg(problem, msg),
        turn,
        converts="comm_format" in given,
        static_int8=static_int8,
        per_token="pertoken_scale" in given,
        keeps_gathered=keeps_gathered,
        transposed=bool(given.get("transpose_b", isinstance(b, Format))),
    )


def _algorithm(spec: str | Algorithm | None, msg: Mc2Msg | None) -> Algorithm:
    if msg is None or msg.comm_alg == 0:
        return parse_algorithm(spec)
    if spec is not None:
        algorithm = parse_algorithm(spec)
        if algorithm.comm_alg != msg.comm_alg:
            raise ValueError(
                f"msg.comm_alg is {msg.comm_alg}, expected {algorithm.comm_alg or 0} for "
                f"algorithm {algorithm.name}"
            )
        return algorithm
    coded = {other.comm_alg: other for other in BUILTIN.values() if other.comm_alg}
    if msg.comm_alg not in coded:
        raise ValueError(f"msg.comm_alg is {msg.comm_alg}, expected 0 to {max(coded)}")
    return coded[msg.comm_alg]


def _is_static_int8(given: Mapping[str, Any], algorithm: Algorithm) -> bool:
    scales = given.keys() & {"comm_quant_scale_1", "comm_quant_scale_2"}
    if len(scales) == 1:
        raise ValueError("comm_quant_scale_1 and comm_quant_scale_2 must be given together")
    if scales and (formats := given.keys() & {"comm_format", "partial_format", "gather_format"}):
        raise ValueError(f"the comm_quant scales send int8, so they cannot go with {min(formats)}")
    if scales and not (algorithm.reduce_scatter and algorithm.all_gather):
        raise ValueError(
            f"the comm_quant scales need both phases of an all-reduce; {algorithm.name} lacks them"
        )
    return bool(scales)


def _turn(
    problem: Problem, algorithm: Algorithm, out: DType, given: Mapping[str, Any]
) -> Collective:
    payload, rule = problem.elements, parse_scale_rule(given.get("scale_rule", "floor"))
    gather_format = given.get("gather_format")
    if "comm_format" in given:
        if isinstance(payload, Format) or payload not in PLAIN_DTYPES:
            raise ValueError(f"comm_format does not apply: a already travels as {payload}")
        payload = parse_encoding(given["comm_format"], "comm_format")
        if gather_format is None and problem.collective == "all_reduce" and algorithm.gathers:
            gather_format = payload
    rule = rule if isinstance(payload, Format) else "floor"
    shape = 0, problem.width
    if problem.collective == "all_gather":
        turn = gathering(problem.ranks, shape, payload, rule, algorithm=algorithm)
    else:
        turn = reduction(
            problem.collective,
            problem.ranks,
            shape,
            payload,
            rule,
            algorithm=algorithm,
            out_dtype=out,
            partial_format=given.get("partial_format"),
            gather_format=gather_format,
            deterministic=given.get("deterministic", False),
        )
    return replace(turn, lanes_by_rows=problem.two_way)

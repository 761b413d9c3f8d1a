"""One call of a fused operator, after defaults and aliases. It holds no tensor's data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from mc2emu._arguments import check_bool, whole_number
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._builtin import BUILTIN, parse_algorithm
from mc2emu.algorithms._contracts import Contract
from mc2emu.collectives._byte_cuts import DEFAULT_WINDOW
from mc2emu.collectives._collective import Collective, collective
from mc2emu.formats._dtypes import BFLOAT16, PLAIN_DTYPES, Array, DType, plain_dtype
from mc2emu.formats._format import Encoding, Format, distinct_name, parse_encoding, parse_scale_rule
from mc2emu.formats._tensor import Tensor
from mc2emu.fused._jobs import Job, Rows
from mc2emu.fused._work import Device, Operands, Work
from mc2emu.tiling._structs import Mc2Msg
from mc2emu.tiling._turns import (
    COMMUNICATION_ONLY,
    CUBE_ONLY,
    Cut,
    Problem,
    even_cut,
    read_msg,
    turn_rows,
    write_msg,
)

MKN = tuple[int, int, int]
Kinds = tuple[Encoding, Encoding]  # of a and b

VENDOR = "vendor"  # the tile_m that asks for the vendor's own cut
COMM_MODES = "ai_cpu", "aiv", "ccu"
_IDLE_ENGINE = {CUBE_ONLY: "comm", COMMUNICATION_ONLY: "cube"}


@dataclass(frozen=True, kw_only=True)
class Fused(ABC):
    """The shapes and options of a fused call. Each family of operators is a subclass."""

    sends_a: ClassVar[bool] = False  # True: a is sent before the matmul; False: its product after
    results: ClassVar[int] = 1  # how many arrays of the product's width it returns

    op: str
    problem: Problem
    a: Encoding
    b: Encoding
    out: DType
    cut: Cut
    turn: Collective  # each turn's collective; the jobs fill in its shape
    comm_alg: int  # Mc2Msg.comm_alg; 0 leaves the choice to the communication server
    debug_mode: int = 0  # Mc2Msg.debug_mode if that is 1 or 4, else 0
    converts: bool  # whether comm_format was given
    static_int8: bool  # whether comm_quant_scale_1 and _2 were given
    per_token: bool  # whether pertoken_scale was given
    keeps_gathered: bool
    transposed: bool  # whether b is (n, k)
    comm_mode: str | None
    vector_cores: int | None = None  # the machine's count, which selects the RMS norm kernel

    @classmethod
    def bind(
        cls,
        op: str,
        contract: Contract,
        ranks: int,
        shape: MKN,
        kinds: Kinds,
        options: Mapping[str, Any],
    ) -> Self:
        """Check all options except tensors, and return the call for (m, k, n) = `shape`."""
        given = {name: value for name, value in options.items() if value is not None}
        (m, k, n), (a, b) = shape, kinds
        if contract.scatters and m % ranks:
            raise ValueError(
                f"{op} splits rows equally, but {ranks} ranks do not divide a's {m} rows"
            )
        msg, tile_m = given.get("msg"), given.get("tile_m")
        if msg is not None and not isinstance(msg, Mc2Msg):
            raise TypeError(
                f"msg must be an Mc2Msg, such as plan(...).msg, got {type(msg).__name__}"
            )
        if msg is not None and tile_m is not None:
            raise ValueError("msg and tile_m both set the turns; pass only one of them")
        if isinstance(tile_m, str):
            raise TypeError(
                f"tile_m must be a whole number, or {VENDOR!r} where a machine is given; "
                f"got {tile_m!r}"
            )
        tile_m = None if tile_m is None else whole_number(tile_m, "tile_m", 1)
        comm_mode = parse_comm_mode(given.get("comm_mode"))
        algorithm = _choose_algorithm(given.get("algorithm"), msg)
        default_out = BFLOAT16 if isinstance(a, Format) or a not in PLAIN_DTYPES else a
        out = plain_dtype(given.get("out_dtype", default_out), "out_dtype")
        elements = a if cls.sends_a else out
        problem = Problem(contract, cls.sends_a, ranks, m, k, n, elements, algorithm.lanes)
        # The vendor's all-reduce leaves the choice to the server.
        names_algorithm = "algorithm" in given or not contract.regathers
        call = cls(
            op=op,
            problem=problem,
            a=a,
            b=b,
            out=out,
            turn=cls._turn(problem, given | {"algorithm": algorithm, "out_dtype": out}),
            cut=even_cut(problem, tile_m),
            comm_alg=msg.comm_alg if msg else (algorithm.comm_alg or 0) if names_algorithm else 0,
            converts="comm_format" in given,
            static_int8="comm_quant_scale_1" in given,
            per_token="pertoken_scale" in given,
            keeps_gathered=check_bool(given.get("return_gathered", False), "return_gathered"),
            transposed=bool(given.get("transpose_b", isinstance(b, Format))),
            comm_mode=comm_mode,
        )
        return call.following(msg) if msg else call

    @classmethod
    def as_multiplied(cls, a: Tensor, ranks: int) -> Tensor:
        """Reshape the caller's a to the (m, k) that the matmul uses."""
        return a

    @classmethod
    def as_given(cls, a: Tensor, ranks: int) -> Tensor:
        """Reshape the matmul's a to the shape that the caller passes; this undoes as_multiplied."""
        return a

    def following(self, msg: Mc2Msg) -> Self:
        """Return this call with a message's turns and debug mode."""
        mode = msg.debug_mode if msg.debug_mode in _IDLE_ENGINE else 0
        return replace(self.with_cut(*read_msg(self.problem, msg)), debug_mode=mode)

    def with_cut(self, cut: Cut, whole_rings: bool) -> Self:
        """Return this call with another cut.

        On a double ring, the cut covers all rows if `whole_rings`, and otherwise one ring's rows.
        """
        problem = replace(self.problem, whole_rings=whole_rings and self.problem.on_two_rings)
        turn = replace(self.turn, lanes_by_rows=problem.two_way)
        if problem.whole_rings and turn.byte_cut is None:
            turn = turn.cut_by("ring", DEFAULT_WINDOW)
        return replace(self, problem=problem, turn=turn, cut=cut)

    @property
    def operands(self) -> str:
        """The dtypes or formats of a and b, as text."""
        return f"{distinct_name(self.a)} @ {distinct_name(self.b)}"

    def describe(self) -> dict[str, Any]:
        """Return the options of the call's collective as text, as Collective.describe does."""
        return self.turn.describe() | {"out_dtype": str(self.out)}

    def msg(self) -> Mc2Msg:
        """Return the Mc2Msg that describes this call's cut."""
        return write_msg(self.problem, self.cut, {"comm_alg": self.comm_alg, **self._msg_fields()})

    def jobs(self, rank: int = 0) -> list[Job]:
        """List a rank's jobs in dependency order."""
        jobs = self._jobs(turn_rows(self.problem, self.cut), rank)
        jobs = [job for job in jobs if job.engine != _IDLE_ENGINE.get(self.debug_mode)]
        # This also drops the dependencies on turns before the first.
        keys = {job.key for job in jobs}
        return [job._replace(after=tuple(k for k in job.after if k in keys)) for job in jobs]

    def sample_tensors(
        self, rng: np.random.Generator, leading: tuple[int, ...]
    ) -> dict[str, Array]:
        """Generate random values for the tensors that the operator needs besides a and b."""
        return {}

    @abstractmethod
    def footprint(self) -> int:
        """Count the bytes of a rank's results, and of the float32 product beside them."""

    @abstractmethod
    def start(self, operands: Operands, device: Device) -> Work:
        """Check a rank's remaining tensors, and allocate its results."""

    @abstractmethod
    def _jobs(self, turns: list[Rows], rank: int) -> list[Job]: ...

    @abstractmethod
    def _msg_fields(self) -> dict[str, int]:
        """Return the Mc2Msg fields that the vendor's host code sets for this operator only."""

    @classmethod
    def _turn(cls, problem: Problem, given: dict[str, Any]) -> Collective:
        payload, rule = problem.elements, parse_scale_rule(given.get("scale_rule"))
        if "comm_format" in given:
            if isinstance(payload, Format) or payload not in PLAIN_DTYPES:
                raise ValueError(f"comm_format does not apply: a already travels as {payload}")
            payload = parse_encoding(given["comm_format"], "comm_format")
            if problem.contract.regathers and given["algorithm"].gathers:
                given = {"gather_format": payload} | given
        rule = rule if isinstance(payload, Format) else "floor"
        turn = collective(problem.contract, problem.ranks, (0, problem.width), payload, rule, given)
        return replace(turn, lanes_by_rows=problem.two_way)


def parse_comm_mode(mode: str | None) -> str | None:
    """Check the name of a communication engine. None means the default."""
    if mode not in (None, *COMM_MODES):
        raise ValueError(f"comm_mode must be one of {', '.join(COMM_MODES)}, got {mode!r}")
    return mode


def _choose_algorithm(spec: str | Algorithm | None, msg: Mc2Msg | None) -> Algorithm:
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
    by_code = {other.comm_alg: other for other in BUILTIN.values() if other.comm_alg}
    if msg.comm_alg not in by_code:
        raise ValueError(f"msg.comm_alg is {msg.comm_alg}, expected 0 to {max(by_code)}")
    return by_code[msg.comm_alg]

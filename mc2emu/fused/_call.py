"""One call of a fused operator, after defaults and aliases. It holds no tensor's data."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from mc2emu._arguments import check_bool, one_of, whole_number
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._builtin import BUILTIN, parse_algorithm
from mc2emu.calls import _hccl
from mc2emu.calls._call import Arguments, Call, Request, Rule, bind
from mc2emu.calls._collective import CollectiveCall
from mc2emu.calls._costs import (
    HANDSHAKE,
    LAUNCH,
    InKernel,
    Issue,
    Multiply,
    Product,
    Relayout,
    mixed_launch,
    product_of,
)
from mc2emu.calls._jobs import COMM, CUBE, Job, JobGraph, Key, Rows, heights_of
from mc2emu.calls._matmul import MatmulCall
from mc2emu.calls._workload import VENDOR, is_vendor
from mc2emu.collectives._byte_cuts import DEFAULT_WINDOW
from mc2emu.collectives._collective import Collective, collective
from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, Array
from mc2emu.formats._format import Encoding, Format, parse_encoding, parse_scale_rule
from mc2emu.formats._layout import byte_count, element_size, whole
from mc2emu.formats._tensor import Spec, Tensor
from mc2emu.fused import _vendor
from mc2emu.machines._chips import A3, Chip, chip_of
from mc2emu.machines._scope import PLAIN, Refusal, Scope
from mc2emu.machines._target import Target
from mc2emu.machines.cutter._cut import UnknownCutError
from mc2emu.npu._matmul import matmul_spec
from mc2emu.tiling._structs import Mc2Msg
from mc2emu.tiling._turns import (
    COMMUNICATION_ONLY,
    CUBE_ONLY,
    Cut,
    MessageError,
    Problem,
    differences,
    even_cut,
    read_msg,
    turn_rows,
    write_msg,
)

COMM_MODES = "ai_cpu", "aiv", "ccu"
_IDLE_ENGINE = {CUBE_ONLY: COMM, COMMUNICATION_ONLY: CUBE}
# All ranks or none must pass each of these. In contrast, bias and x3 are optional on each rank.
_SCALES = "dequant_scale", "pertoken_scale", "antiquant_offset"


class Factors(NamedTuple):
    """A term of some rows of a result: rows of one rank's a, times a part of one rank's b."""

    source: int  # whose a
    rows: Array  # for each row of the result, that of a; negative if it has no such term
    owner: int  # whose b
    first_k: int = 0
    first_n: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Fused(MatmulCall):
    """A matmul and a collective, in turns. Each family of operators is a subclass."""

    result_names: ClassVar[tuple[str, ...]] = "y", "gathered"

    problem: Problem
    cut: Cut
    comm_alg: int  # Mc2Msg.comm_alg; 0 leaves the choice to the communication server
    debug_mode: int = 0  # Mc2Msg.debug_mode if that is 1 or 4, else 0
    followed: Mc2Msg | None = None  # the message that gave the cut, if one did
    converts: bool  # whether comm_format was given
    static_int8: bool  # whether comm_quant_scale_1 and _2 were given
    keeps_gathered: bool
    comm_mode: str | None

    @classmethod
    def bind(cls, request: Request) -> Self:
        """By default the cut is even; on a named machine, the vendor's where that is known."""
        arguments, target = request.arguments, request.target
        msg, tile_m = arguments.get("msg"), arguments.get("tile_m")
        if msg is not None and not isinstance(msg, Mc2Msg):
            raise TypeError(
                f"msg must be an Mc2Msg, such as plan(...).msg, got {type(msg).__name__}"
            )
        if msg is not None and tile_m is not None:
            raise ValueError("msg and tile_m both set the turns; pass only one of them")
        if isinstance(tile_m, str) and not (target.named and is_vendor(tile_m)):
            raise TypeError(
                f"tile_m must be a whole number, or {VENDOR!r} where a machine is given; "
                f"got {tile_m!r}"
            )
        height = None if tile_m is None or is_vendor(tile_m) else whole_number(tile_m, "tile_m", 1)
        spec = _hccl.given_algorithm(request)
        call = cls._under(request, _agreeing(spec, msg, target))
        if target.named:
            if spec is None and not (msg and msg.comm_alg):
                call = cls._under(request, _vendor.algorithm_of(call))
            whole_rings = _hccl.is_chips(call.turn.algorithm, target.chip)
            call = replace(call, turn=_vendor.summed(call)).with_cut(call.cut, whole_rings)
            if is_vendor(tile_m):
                return call.with_cut(_vendor.cut_of(call), whole_rings=True)
            if tile_m is None and msg is None and (whole_rings or not call.problem.on_two_rings):
                with suppress(UnknownCutError):
                    return call.with_cut(_vendor.cut_of(call), whole_rings=True)
        return call.following(msg) if msg else replace(call, cut=even_cut(call.problem, height))

    @classmethod
    def _under(cls, request: Request, algorithm: Algorithm | None) -> Self:
        """Return the call of one turn under an algorithm, or by default under fullmesh."""
        operator, ranks, arguments, _ = request
        contract, chosen = operator.contract, parse_algorithm(algorithm)
        matmul = matmul_spec(cls.as_multiplied(arguments["a"], ranks), arguments["b"], arguments)
        m, k, n, _, a, *_ = matmul
        if contract.scatters and m % ranks:
            raise ValueError(
                f"{operator.name} splits rows equally, but {ranks} ranks do not divide a's {m} rows"
            )
        out = matmul.out(arguments)
        problem = Problem(
            contract, cls.sends_a, ranks, m, k, n, a if cls.sends_a else out, chosen.lanes
        )
        # The vendor's all-reduce leaves the choice to the server.
        comm_alg = (chosen.comm_alg or 0) if algorithm or not contract.regathers else 0
        return cls(
            request=request,
            turn=cls._turn(problem, {**arguments, "algorithm": chosen, "out_dtype": out}),
            matmul=matmul,
            out=out,
            problem=problem,
            cut=Cut(1, problem.rows),
            comm_alg=arguments["msg"].comm_alg if "msg" in arguments else comm_alg,
            converts="comm_format" in arguments,
            static_int8="comm_quant_scale_1" in arguments,
            keeps_gathered=check_bool(arguments.get("return_gathered", False), "return_gathered"),
            comm_mode=parse_comm_mode(arguments.get("comm_mode")),
        )

    @classmethod
    def as_multiplied(cls, a: Spec, ranks: int) -> Spec:
        """Describe the caller's a as the matmul uses it."""
        return a

    def following(self, msg: Mc2Msg) -> Self:
        """Return this call with a message's turns and debug mode."""
        mode = msg.debug_mode if msg.debug_mode in _IDLE_ENGINE else 0
        return replace(self.with_cut(*read_msg(self.problem, msg)), debug_mode=mode, followed=msg)

    def with_cut(self, cut: Cut, whole_rings: bool) -> Self:
        """Return this call with another cut.

        On a double ring, the cut covers all rows if `whole_rings`, and otherwise one ring's rows.
        """
        problem = replace(self.problem, whole_rings=whole_rings and self.problem.on_two_rings)
        turn = replace(self.turn, lanes_by_rows=problem.two_way)
        if problem.whole_rings and turn.byte_cut is None:
            turn = turn.cut_by("ring", DEFAULT_WINDOW)
        return replace(self, problem=problem, turn=turn, cut=cut, followed=None)

    def on(self, target: Target) -> Call:
        operator, ranks, arguments, _ = self.request
        if is_vendor(arguments.get("tile_m")):  # which another machine may not have
            arguments = {**arguments, "tile_m": None}
        return bind(operator, ranks, arguments, target)

    def msg(self) -> Mc2Msg:
        """Return the Mc2Msg that describes this call's cut."""
        return write_msg(self.problem, self.cut, {"comm_alg": self.comm_alg, **self._msg_fields()})

    def msg_differences(self) -> dict[str, tuple[Any, Any]]:
        """Give the followed message's value and the vendor's host's, wherever they differ."""
        if self.followed is None:
            return {}
        found: dict[str, tuple[Any, Any]] = {}
        with suppress(UnknownCutError):
            if (theirs := _vendor.cut_of(self)) != self.cut:
                found["cut"] = str(self.cut), str(theirs)
        return found | differences(self.problem, self.followed, self.msg())

    def row_origins(self, rank: int, result: Any) -> tuple[Array | None, Array | None]:
        """Return the turn of each row of a rank's result, and the rank that it comes from."""
        height, turns = self.problem.slice_rows, np.zeros(self.problem.slice_rows, np.intp)
        for turn, ranges in enumerate(turn_rows(self.problem, self.cut)):
            for rows in ranges:
                turns[rows.start : rows.stop] = turn
        blocks = math.prod(self.outputs(rank)[0].shape[:-1]) // max(height, 1)
        return np.tile(turns, blocks), np.arange(blocks).repeat(height) if blocks > 1 else None

    def unwritten(self, rank: int) -> slice | None:
        """Return the rows of the gathered result that the device leaves as they were."""
        return None

    @abstractmethod
    def factors(self, rank: int, rows: Array) -> list[Factors]:
        """List the terms of some rows of a rank's first result."""

    def main_result(self, result: Any) -> Tensor:
        return super().main_result(result[0] if self.keeps_gathered else result)

    def agreed(self) -> dict[str, Any]:
        matmul, arguments = self.matmul, self.request.arguments
        a = arguments["a"]
        return {
            **self.turn.agreed(),
            "collective": self.op,
            "format": None,  # compared as out_dtype and comm_format instead
            "shape": f"{(*matmul.leading, matmul.k)} @ {(matmul.k, matmul.n)}",
            "operands": matmul,
            "out_dtype": self.out,
            "comm_format": self.turn.payload if self.converts else None,
            "turns": f"{self.cut} in whole rings" if self.problem.whole_rings else self.cut,
            "comm_mode": self.comm_mode,
            "debug_mode": self.debug_mode,
            "scale_rule of a": a.scale_rule if isinstance(a.encoding, Format) else None,
            "antiquant_group_size": arguments.get("antiquant_group_size") or 0,
            "return_gathered": self.keeps_gathered,
            "accumulate": matmul.accumulation.name,
            **{name: "given" if name in arguments else None for name in _SCALES},
        }

    def choices(self) -> dict[str, Any]:
        if not is_vendor(self.request.arguments.get("tile_m")):
            return super().choices()
        return super().choices() | {"tile_m": None, "msg": self.msg()}

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        summary["matmul"] |= {"turns": self.cut, "debug_mode": self.debug_mode}
        followed = "msg" in self.request.arguments
        return summary | ({"msg_differences": self.msg_differences()} if followed else {})

    def jobs(self, cut: Cut, rank: int = 0) -> list[Job]:
        """List a rank's jobs under any cut, without those of an engine that is switched off."""
        jobs = self._jobs(turn_rows(self.problem, cut), rank)
        if not (idle := {x.key for x in jobs if x.engine == _IDLE_ENGINE.get(self.debug_mode)}):
            return jobs
        kept = (job for job in jobs if job.key not in idle)
        return [job._replace(after=tuple(k for k in job.after if k not in idle)) for job in kept]

    def unfused(self) -> tuple[JobGraph, Call]:
        """Return one multiply of all rows, and the collective that the machine would run."""
        whole_jobs, jobs = self.jobs(Cut(1, self.problem.rows)), list[Job]()
        cube = [job for job in whole_jobs if job.engine == CUBE]
        rows = (range(sum(sum(heights_of(job.rows)) for job in cube)),)
        last: Call = self
        for job in (job for job in whole_jobs if job not in cube[:-1]):
            if job.collective:
                last = self._standalone(job.collective, job.kind)
                jobs += last.graph().jobs
            else:
                costs = job.costs
                if job in cube:
                    mixed = mixed_launch(self._product, self.out.name)
                    costs = *mixed, *self._multiply(None, rows).costs
                jobs.append(job._replace(costs=(LAUNCH, *costs), after=()))
        return JobGraph(jobs), last

    def _standalone(self, turn: Collective, kind: str) -> Call:
        free = _hccl.given_algorithm(self.request) is None and not self.static_int8
        if self.request.target.named and "partial_format" not in self.request.arguments:
            turn = turn if self.static_int8 else replace(turn, partial=turn.payload)
        local = turn.payload if kind == "scales" else self._local
        return CollectiveCall(request=self.request, turn=turn, local=local).as_chosen(free)

    def _graph(self, rank: int) -> JobGraph:
        """Issuing tasks costs as much as for the unfused collective."""
        whole_jobs = [job for job in self.jobs(Cut(1, self.problem.rows)) if job.collective]
        issue = [Issue(job.collective, job.costs) for job in whole_jobs[-1:] if job.collective]
        copies = not self.problem.contract.regathers and self.debug_mode != COMMUNICATION_ONLY
        relayout = (Relayout(self._product),) * copies
        return JobGraph(self.jobs(self.cut, rank), True, (LAUNCH, *issue), relayout, self.engine)

    @property
    def _local(self) -> Encoding:
        """The encoding of what travels, on the Cube's side of any conversion."""
        if self.sends_a:
            return self.matmul.a
        return FLOAT32 if self.converts and self.turn.payload != self.out else self.out

    @cached_property
    def _product(self) -> Product:
        _, k, n, _, a, b, transposed, _ = self.matmul
        return product_of(k, n, a, b, self.out if self.sends_a else self._local, transposed)

    def _multiply(self, turn: int | None, rows: Rows, after: tuple[Key, ...] = ()) -> Job:
        cost = Multiply(self._product, (heights_of(rows),))
        return Job(CUBE, "multiply", turn, (cost,), rows, after)

    def _transfer(
        self, kind: str, turn: int | None, rows: Rows, after: tuple[Key, ...], moved: Collective
    ) -> Job:
        cost = InKernel(moved, moved.payload if kind == "scales" else self._local, by_rows=True)
        return Job(COMM, kind, turn, (HANDSHAKE, cost), rows, after, moved)

    def _facts(self) -> dict[str, str | int]:
        problem, payload = self.problem, self.turn.payload
        format = PLAIN if payload == problem.elements else _hccl.wire_name(payload)
        return {
            **_hccl.turn_facts(self.turn),
            **super()._facts(),
            "format": "static_int8" if self.static_int8 else format,
            "comm_mode": self.comm_mode or "default",
            "bytes": byte_count(payload, whole((problem.multiplied_rows, problem.width))),
        }

    def _limits(self, scope: Scope) -> list[Refusal]:
        """A machine does not refuse the algorithm that it has chosen."""
        msg = self.request.arguments.get("msg")
        named = _hccl.given_algorithm(self.request) or (msg and msg.comm_alg)
        return [x for x in super()._limits(scope) if named or x.argument != "algorithm"]

    def _rules(self) -> Iterator[Rule]:
        yield from _vendor.rules_of(self, chip := chip_of(self.machine))
        if chip:
            # Atlas A2's server takes any comm_alg as fullmesh.
            undecided = self.followed and not (self.comm_alg or self.problem.contract.regathers)
            if undecided and chip is A3 and self.problem.contract.block_axes == 1:
                yield "msg", "needs a comm_alg from 1 in its Mc2Msg"
            mode, in_aiv = self.comm_mode, self.runs_in_aiv(chip)
            if mode and (mode not in chip.comm_modes or (mode == "aiv") != in_aiv):
                yield "comm_mode", f"has no comm_mode {mode!r}" + " here, only 'aiv'" * in_aiv
            if in_aiv:
                yield from _vendor.aiv_rules(self)
            if empty := [name for name in self._nonempty(chip) if not getattr(self.problem, name)]:
                yield "a", f"may not be empty in {empty[0]}"

    def runs_in_aiv(self, chip: Chip) -> bool:
        """Tell whether a chip's vector cores would move the data. 8-bit operands imply that."""
        offered = "aiv" in chip.comm_modes and not self.problem.contract.regathers
        return offered and (self.comm_mode == "aiv" or element_size(self.matmul.a) < 2)

    def _nonempty(self, chip: Chip) -> str:
        """Name those of m, k and n that may not be 0."""
        if not self.problem.contract.regathers:
            return "mkn" * self.runs_in_aiv(chip)
        if element_size(self.matmul.a) < 2:
            return "mkn"
        return "" if chip.reduces_empty and self.matmul.b == self.matmul.a else "mn"

    @abstractmethod
    def _jobs(self, turns: list[Rows], rank: int) -> list[Job]: ...

    @abstractmethod
    def _msg_fields(self) -> dict[str, int]:
        """Return the Mc2Msg fields that the vendor's host code sets for this operator only."""

    @classmethod
    def _turn(cls, problem: Problem, options: Arguments) -> Collective:
        payload, rule = problem.elements, parse_scale_rule(options.get("scale_rule"))
        if "comm_format" in options:
            if isinstance(payload, Format) or payload not in PLAIN_DTYPES:
                raise ValueError(f"comm_format does not apply: a already travels as {payload}")
            payload = parse_encoding(options["comm_format"], "comm_format")
            if problem.contract.regathers and options["algorithm"].gathers:
                options = {"gather_format": payload, **options}
        rule = rule if isinstance(payload, Format) else "floor"
        turn = collective(
            problem.contract, problem.ranks, (0, problem.width), payload, rule, options
        )
        return replace(turn, lanes_by_rows=problem.two_way)


def parse_comm_mode(mode: str | None) -> str | None:
    """Check the name of a communication engine. None means the default."""
    return None if mode is None else one_of(mode, "comm_mode", COMM_MODES)


def _agreeing(spec: str | Algorithm | None, msg: Mc2Msg | None, target: Target) -> Algorithm | None:
    """Return the algorithm that an option or a message names, if either does."""
    algorithm = None if spec is None else parse_algorithm(spec)
    if msg is None or msg.comm_alg == 0:
        return algorithm
    if algorithm:
        # Atlas A3's host writes the code of fullmesh, but runs the double ring.
        is_a3s = msg.comm_alg == 1 and _hccl.is_chips(algorithm, target.chip)
        if algorithm.comm_alg != msg.comm_alg and not is_a3s:
            raise MessageError(
                f"msg.comm_alg is {msg.comm_alg}, expected {algorithm.comm_alg or 0} for "
                f"algorithm {algorithm.name}"
            )
        return algorithm
    by_code = {other.comm_alg: other for other in BUILTIN.values() if other.comm_alg}
    if msg.comm_alg not in by_code:
        raise MessageError(f"msg.comm_alg is {msg.comm_alg}, expected 0 to {max(by_code)}")
    return by_code[msg.comm_alg]

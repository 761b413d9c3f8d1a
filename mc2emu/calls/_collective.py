"""A collective as an operator of its own: one job."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from mc2emu._arguments import check_bool, whole_number
from mc2emu.algorithms._builtin import levels_of, parse_algorithm
from mc2emu.algorithms._contracts import ALL_REDUCE, REDUCE_SCATTER, with_root
from mc2emu.calls import _hccl
from mc2emu.calls._call import Arguments, Call, Device, Request, Rule, Work, bind
from mc2emu.calls._costs import Standalone
from mc2emu.calls._jobs import COMM, Job, JobGraph
from mc2emu.collectives._collective import ChipSum, Collective, block_lengths, collective
from mc2emu.collectives._ownership import ownership_of
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import contiguous
from mc2emu.formats._feedback import check_feedback
from mc2emu.formats._format import Encoding, Format, distinct_name, parse_encoding, parse_scale_rule
from mc2emu.formats._layout import byte_count, byte_ranges, round_up, whole
from mc2emu.formats._noise import parse_seed
from mc2emu.formats._out import checked_out
from mc2emu.formats._tensor import QuantizedTensor, Spec, Tensor, seed_of
from mc2emu.machines._scope import PLAIN, CallFacts, Refusal, Scope
from mc2emu.machines._target import places_of, ranks_in_a_server

# The algorithms of the vendor's quantized sums, and the format that they send by default.
QUANT_ALGORITHMS = {ALL_REDUCE: "oneshot", REDUCE_SCATTER: "fullmesh"}
QUANT_FORMAT = Format("fp8_e4m3", "e8m0", 32)
_QUANT_WIDTHS = range(1024, 8193, 128)  # the row lengths that they take


@dataclass(frozen=True, kw_only=True, eq=False)
class CollectiveCall(Call):
    """With a `comm_format`, the call converts `x` to it. `lengths` has all ranks' blocks."""

    operands = ("x",)
    data = frozenset({"out", "seed", "feedback", "send_counts", "return_counts"})

    local: Encoding  # what a rank holds, so that the time includes quantizing from it
    has_fixed_algorithm: bool = True  # if False, the machine has chosen it by the call's size

    @classmethod
    def bind(cls, request: Request) -> Self:
        operator, ranks, arguments, _ = request
        contract, (shape, held, rule) = operator.contract, arguments["x"]
        if contract.root is not None:
            root = whole_number(arguments.get("root", 0), "root", 0, ranks - 1)
            contract = with_root(contract, root)
        is_vendors, algorithm = operator.machine is not None, _hccl.given_algorithm(request)
        usual = QUANT_FORMAT if is_vendors and not isinstance(held, Format) else None
        spec = arguments.get("comm_format", usual)
        payload = held if spec is None else parse_encoding(spec, "format")
        if isinstance(held, Format) and payload != held:
            raise ValueError(f"the input is already {held}, so its format cannot be {payload}")
        if is_vendors and not isinstance(payload, Format):
            raise ValueError(f"{operator.name} takes a quantized format, not {payload}")
        options = {
            **arguments,
            "algorithm": QUANT_ALGORITHMS[contract] if is_vendors else algorithm,
        }
        rule = parse_scale_rule(arguments.get("scale_rule", rule))
        turn = collective(contract, ranks, shape, payload, rule, options)
        if isinstance(turn.sent, Format) and not shape:
            raise ValueError(f"shape is (), but {turn.sent} needs an axis to form groups along")
        local = held if isinstance(payload, Format) and not is_vendors else payload
        return cls(request=request, turn=turn, local=local).as_chosen(options["algorithm"] is None)

    def as_chosen(self, free: bool) -> Self:
        """Apply a named machine's order and rounding, and if `free` also its algorithm."""
        target, turn = self.request.target, self.turn
        if not (target.named and turn.contract.has_algorithms):
            return self
        rule, chip = _hccl.ruling(self), target.chip
        if rule:
            algorithm = parse_algorithm(rule.algorithm)
        else:
            algorithm = _hccl.chip_algorithm(turn, chip)
            is_vendors = chip and chip.has_mx and self._vendor_op() != self.op
            if is_vendors and not _hccl.needs_gather(self):
                algorithm = parse_algorithm(QUANT_ALGORITHMS[turn.contract])
            algorithm = _hccl.across_servers(turn, algorithm, self.machine)
        turn = replace(turn, algorithm=algorithm if free else turn.algorithm, chip_sum=ChipSum())
        if rule and (rule.slices or rule.order) and turn.algorithm == algorithm:
            turn = _hccl.as_ruled(turn, rule, self.machine)
        else:
            in_float32 = chip is not None and self.ranks <= chip.ccu_ranks
            turn = _hccl.with_chip_sum(turn, self.request, in_float32)
        return replace(self, turn=turn, has_fixed_algorithm=not free)

    @property
    def op(self) -> str:
        return self.turn.op

    @property
    def uneven(self) -> bool:
        return self.turn.contract.moves_rows

    def with_lengths(self, lengths: tuple[int, ...]) -> Self:
        """Return the call in which all ranks' blocks have these numbers of rows."""
        if lengths == self.turn.lengths:
            return self
        operator, ranks, arguments, target = self.request
        return cast(Self, bind(operator, ranks, {**arguments, "lengths": lengths}, target))

    def start(self, arguments: Arguments, device: Device) -> Work:
        return _CollectiveWork(self, arguments, device)

    def outputs(self, rank: int) -> tuple[Spec, ...]:
        turn = self.turn
        return (Spec(ownership_of(turn).result_shape(rank), turn.out, turn.scale_rule),)

    def footprint(self) -> int:
        return self.turn.result_bytes

    def agreed(self) -> dict[str, Any]:
        turn = self.turn
        shape = "shape after axis 0" if self.uneven else "shape"
        # A plain int8 array can be gathered too, so distinguish it from the format "int8".
        format = str(turn.payload) if turn.contract.reduces else distinct_name(turn.payload)
        agreed = {shape: turn.shape, **turn.agreed(), "format": format}
        if self.uneven and not self.has_fixed_algorithm:  # it depends on all ranks' sizes
            agreed |= {"algorithm": "the machine's", "schedule": None}
        return agreed

    def alternatives(self) -> Iterator[Call]:
        """Try the vendor's sum in the same format, and then the sum unquantized."""
        turn, target = self.turn, self.request.target._replace(named=True)
        operator, tries = replace(self.request.operator, machine=None), list[Arguments]()
        if isinstance(payload := turn.payload, Format):
            shapes, size, group = [turn.shape], math.prod(turn.shape), payload.group
            # An all-reduce does not depend on where rows end, if they end between groups.
            if turn.contract.regathers and turn.shape[-1] % group == 0:
                shapes += [(size // h, h) for h in _QUANT_WIDTHS if size % h == h % group == 0]
            tensors = (Spec(shape, self.local, turn.scale_rule) for shape in shapes)
            tries = [{"x": x, "comm_format": payload} for x in tensors]
        for arguments in [*tries, {"x": Spec(turn.shape, turn.out)}] * turn.contract.reduces:
            yield bind(operator, self.ranks, arguments, target)

    def measured_facts(self) -> CallFacts:
        op, facts = super().measured_facts()
        if isinstance(self.turn.payload, Format):
            quantized = self.local == self.turn.payload
            facts = {**facts, "input": "quantized" if quantized else "unquantized"}
        if self.turn.wire is not None:
            op = f"{op} with a wire_format"
        # A collective that does not add only moves bytes.
        ignored = () if self.turn.contract.reduces else ("dtype",)
        return CallFacts(op, {name: x for name, x in facts.items() if name not in ignored})

    def _graph(self, rank: int) -> JobGraph:
        """HCCL launches nothing for a group of one rank, unless it must quantize."""
        idle = self.ranks == 1 and not isinstance(self.turn.payload, Format)
        costs = () if idle else (Standalone(self.turn, self.local, self.engine),)
        return JobGraph([Job(COMM, self.op, None, costs, collective=self.turn)])

    def _vendor_op(self) -> str:
        quantized = isinstance(self.turn.payload, Format) and self.turn.contract in QUANT_ALGORITHMS
        return f"quant_{self.op}" if quantized else self.op

    def _facts(self) -> dict[str, str | int]:
        turn, payload = self.turn, self.turn.sent
        facts = _hccl.turn_facts(turn) | {"bytes": byte_count(payload, whole(turn.size_shape))}
        if not isinstance(payload, Format):
            return facts | {"dtype": str(payload), "format": PLAIN}
        facts["format"] = _hccl.wire_name(payload)
        return facts | ({"h": turn.shape[-1]} if turn.contract.reduces else {})

    def _limits(self, scope: Scope) -> list[Refusal]:
        """An algorithm that a rule names is accepted. Any other needs HCCL's two levels."""
        (op, facts), algorithm = self.facts, self.turn.algorithm
        if algorithm.name in (rule.algorithm for rule in self.auto_rules):
            return [x for x in super()._limits(scope) if x.argument != "algorithm"]
        levels = levels_of(algorithm)
        if levels and levels.ranks_per_server == ranks_in_a_server(self.machine, self.ranks):
            return scope.refusals(CallFacts(op, {**facts, "algorithm": levels.within.name}))
        flat = _hccl.across_servers(self.turn, algorithm, self.machine) != algorithm
        lacking = Refusal(op, "algorithm", "has two levels across servers", algorithm.name)
        limits, rule = super()._limits(scope), _hccl.ruling(self)
        if rule and [x.argument for x in limits] == ["algorithm"]:
            return [Refusal(op, "algorithm", f"runs {rule.algorithm} here", algorithm.name)]
        return limits or [lacking] * flat

    def _rules(self) -> Iterator[Rule]:
        turn, window = self.turn, self.machine.window_mib
        if not turn.contract.reduces:
            return
        if turn.wire is not None:
            yield "wire_format", "has no wire_format"
            return
        if not _hccl.has_native_partials(turn, self.machine):
            yield "partial_format", "has no partial_format"
        counts = Counter(
            x // self.machine.ranks_per_server for x in places_of(self.machine, self.ranks)
        )
        if turn.deterministic == "strict" and self.ranks > 2 and len(set(counts.values())) > 1:
            yield "deterministic", "needs as many ranks in each server for a strict sum"
        if turn.gather != turn.out:
            yield "gather_format", "has no gather_format"
        if not isinstance(turn.payload, Format):
            if turn.out != turn.payload:
                yield "out_dtype", "cannot give an out_dtype other than its input's dtype"
            return
        rows = (span := whole(turn.shape)).stop // max(turn.shape[-1], 1)
        if len(turn.shape) not in (2, 3) or not rows or rows % self.ranks:
            yield "x", f"takes 2 or 3 axes, with a multiple of {self.ranks} rows"
        # Calls alternate between two halves of the window, each with 1 MiB of flags.
        size = sum(round_up(stop, 512) for _, stop in byte_ranges(turn.payload, span))
        if size > (room := window / 2 - 1) * 2**20:
            yield "x", f"takes at most {room:g} MiB with a window of {window:g} (HCCL_BUFFSIZE)"
        if turn.deterministic:
            yield "deterministic", "has no deterministic order"


class _CollectiveWork(Work):
    """Its table is its seed, whether it has `out` and shared tensors, and its blocks' lengths."""

    def __init__(self, call: CollectiveCall, arguments: Arguments, device: Device) -> None:
        self._call, self._device, turn, x = call, device, call.turn, arguments["x"]
        self._out, self._feedback = arguments.get("out"), arguments.get("feedback")
        seed = parse_seed(arguments.get("seed"), seed_of(x))
        lengths: tuple[int, ...] = ()
        counts = arguments.get("return_counts")
        self._counts = counts is not None and check_bool(counts, "return_counts")
        self._x = x = payload_of(turn, arguments)
        if self._feedback is not None:
            check_feedback(self._feedback, "sums", _use_of(turn, device.rank))
        if not call.uneven:
            self.prepare()
        elif blocks := len(turn.holdings(device.rank)[0]):
            lengths = block_lengths(x.shape[0], blocks, arguments.get("send_counts"))
        self.table = seed, self._out is not None, device.is_shared(x, self._out), lengths

    def settle(self, call: Call, tables: Sequence[Any]) -> Call:
        seeds, outs, shared, lengths = zip(*tables, strict=True)
        self._seed, self.checks_late, self._any_shared = seeds[0], any(outs), any(shared)
        if call.uneven:  # any block may pass through any rank, so each needs all lengths
            self._call = call = self._call.with_lengths(sum(lengths, ()))
        return call

    def prepare(self) -> None:
        self._target = None
        if self._out is not None:
            self._target = checked_out(self._out, *self._call.outputs(self._device.rank)[0])

    def do(self, job: Job) -> None:
        self._result = self._device.communicate(
            job.collective, self._x, self._target, self._seed, self._feedback, self._any_shared
        )

    def result(self) -> Any:
        result, turn = self._result if self._out is None else self._out, self._call.turn
        if not self._counts:
            return result
        return result, [turn.lengths[block] for block in turn.holdings(self._device.rank)[1]]


def payload_of(turn: Collective, arguments: Arguments) -> Tensor:
    """Return what a rank contributes: its `x`, converted to the collective's payload."""
    if isinstance(x := arguments["x"], QuantizedTensor):
        return x if x.scale_rule == turn.scale_rule else replace(x, scale_rule=turn.scale_rule)
    return convert(contiguous(x), turn.payload, turn.scale_rule, arguments.get("seed") or 0)


def _use_of(turn: Collective, rank: int) -> str:
    formats = ", ".join(map(str, dict.fromkeys(turn.made_formats)))
    place = f"rank {rank} of {turn.ranks}"
    return f"a {turn.algorithm.name} {turn.op} of {turn.shape} through {formats} on {place}"

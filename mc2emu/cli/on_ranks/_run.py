"""What `mc2emu run` does with its flags."""

from __future__ import annotations

from collections.abc import Set
from functools import partial
from typing import Any

from mc2emu._operators import OPERATORS, SUMS
from mc2emu._plugins import Reader
from mc2emu.algorithms._builtin import is_builtin
from mc2emu.calls._call import Arguments, Operator
from mc2emu.calls._collective import QUANT_FORMAT
from mc2emu.cli._flags import check_applicable, flag_name, parse_op, parse_options, parse_shape
from mc2emu.cli._output import print_fields, print_json
from mc2emu.cli._report import as_fields, as_lines
from mc2emu.cli.launch._placement import PLACEMENT, Flags, run_on_ranks
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import plain_dtype
from mc2emu.formats._format import Format, is_stochastic, parse_encoding, parse_scale_rule
from mc2emu.formats._levels import parse_levels
from mc2emu.study._experiment import Experiment, Report
from mc2emu.study._inputs import ExpertIds, Files, Gpt2Sample, MessageFile, Source
from mc2emu.study.goldens._case_folder import CaseFolder, open_case
from mc2emu.study.goldens._patterns import PATTERNS
from mc2emu.study.goldens._run import Goldens

_GENERATING = {"shape", "dtype", "seed", "pattern"}
_FILES = {"input": "x", "a": "a", "b": "b"}  # the flag for each operand's file
_GOLDENS = "save_case", "expect", "expect_rank", "case"
_COMMON = {"op", "dtype", "seed", "machine", "as_json", "output", "trace"} | PLACEMENT


def main(flags: Flags) -> int:
    """Run the experiment, and return the exit status."""

    def conclude(reports: list[Report]) -> int:
        [report] = reports
        if flags["as_json"]:
            print_json(as_fields(report, flags["transport"]))
        else:
            print_fields(as_lines(report, flags["transport"]))
        dumps = report["expect"]
        return int(not report["matches_reference"] or bool(dumps and dumps.mismatches))

    return run_on_ranks(partial(_experiment, flags), conclude, flags, __name__)


def _experiment(all_flags: Flags, read: Reader) -> Experiment:
    flags = {name: value for name, value in all_flags.items() if value is not None}
    operator = OPERATORS[parse_op(flags["op"], OPERATORS)]
    _check_flags(operator, flags.keys())
    options = parse_options(flags, operator.options, read)
    machine, case = flags.get("machine"), None
    sizes = {name: flags[name] for name in operator.workload.small if name in flags}
    if "shape" in sizes:
        sizes["shape"] = parse_shape(sizes["shape"])
    if "case" in flags:
        case = _case(operator, flags, read)
        options, machine = {**case.options, **options}, machine or case.machine
    sources = {"x": case} if case else _sources(operator, flags, sizes, options.get("comm_format"))
    if "skew" not in operator.workload.small:  # a router takes the seed, and has its own formats
        _check_formats(operator, flags, options)
    return Experiment(
        operator=operator,
        sources=sources,
        sizes=sizes,
        options=options,
        seed=flags.get("seed", 0),
        machine=machine,
        output=flags.get("output"),
        trace=flags.get("trace"),
        goldens=Goldens(
            flags.get("save_case"), flags.get("expect"), flags.get("expect_rank"), case
        ),
    )


def _check_flags(operator: Operator, flags: Set[str]) -> None:
    sizes, operands = operator.workload.small.keys(), operator.family.operands
    known = _COMMON | sizes | operator.options
    known |= {flag for flag, name in _FILES.items() if name in operands}
    if "shape" in sizes or "comm_format" in operator.options:
        known |= {"format", "scale_rule"}
    if "shape" in sizes:
        known |= {"pattern", *(_GOLDENS if operator.name in SUMS else ())}
    if "a" not in operands:  # only a matmul's check allows for the order of BLAS
        known -= {"accumulate"}
    check_applicable(flags, known, operator.name)
    if "pattern" in flags and flags & _FILES.keys():
        raise ValueError("--pattern is for generated data, so it cannot go with input files")
    if "case" in flags and (stray := flags & {"input", "format", *_GENERATING}):
        raise ValueError(f"--case gives the data, so it cannot go with {flag_name(min(stray))}")
    if "expect_rank" in flags and "expect" not in flags:
        raise ValueError("--expect-rank needs --expect")


def _check_formats(operator: Operator, flags: Flags, options: Arguments) -> None:
    """Refuse a --seed or a --scale-rule that would change nothing."""
    names = options.keys() & {"comm_format", "wire_format", "partial_format", "gather_format"}
    formats = {
        name: parse_levels(options[name], flag_name(name.removeprefix("comm_"))) for name in names
    }
    stochastic = any(is_stochastic(x) for levels in formats.values() for x in levels)
    if "seed" in flags and flags.keys() & _FILES.keys() and not stochastic:
        raise ValueError(
            "--seed is for generated data and stochastic rounding; with input files it needs a "
            "format such as int4_sr"
        )
    may_have_scales = operator.machine or flags.keys() & {"input", "case"}
    [format, *_] = formats.get("wire_format" if "wire_format" in formats else "comm_format", [None])
    quantizes = isinstance(format, Format) or (format is None and may_have_scales)
    if parse_scale_rule(flags.get("scale_rule")) != "floor" and not quantizes:
        raise ValueError("--scale-rule is for a quantized payload; give a quantized --format")


def _case(operator: Operator, flags: Flags, read: Reader) -> CaseFolder:
    if (case := open_case(flags["case"], read)).op != operator.name:
        raise ValueError(f"{case} is a case of {case.op}, not of {operator.name}")
    own = case.options.get("algorithm", "fullmesh")
    if not is_builtin(own) and "algorithm" not in flags:
        raise ValueError(f"{case} needs --algorithm file.py:name for {own!r}")
    if stray := case.options.keys() - OPERATORS[operator.contract.name].options:
        raise ValueError(f"{case} has the option {min(stray)}, which {case.op} does not take")
    return case


def _sources(operator: Operator, flags: Flags, sizes: Arguments, format: Any) -> dict[str, Source]:
    """Return the sources of whatever is not generated from the sizes."""
    shapes, lengths = {"x": sizes.get("shape")}, [flags[x] for x in "mkn" if x in flags]
    if files := flags.keys() & {"a", "b"}:
        if len(files) < 2 or 0 < len(lengths) < 3:
            raise ValueError("give both --a and --b, and with them all of --m, --k and --n or none")
        shapes = {"a": tuple(lengths[:2]), "b": tuple(lengths[1:])}
    codecs = (format,) if isinstance(format, Codec) else ()
    sources: dict[str, Source] = {
        name: Files(flags[flag], shapes[name] or None, flags.get("dtype"), codecs)
        for flag, name in _FILES.items()
        if flag in flags
    }
    for name, kind in ("expert_ids", ExpertIds), ("msg", MessageFile):
        sources |= {name: kind(flags[name])} if name in flags else {}
    if pattern := PATTERNS.get(flags.get("pattern", "normal")):
        shape, name = map({**operator.workload.small, **sizes}.__getitem__, ("shape", "dtype"))
        dtype = plain_dtype(name, "--dtype of generated data")
        usual = QUANT_FORMAT if operator.machine else dtype
        payload = usual if format is None else parse_encoding(format, "--format")
        return {"x": pattern(shape, dtype, flags.get("seed", 0), payload)}
    # The sample's rows are too short for the vendor's operators.
    takes_sample = "shape" in operator.workload.small and not operator.machine
    uses_sample = takes_sample and not sources and not flags.keys() & _GENERATING
    return {"x": Gpt2Sample()} if uses_sample else sources

"""What `mc2emu run` does with its flags."""

from __future__ import annotations

from collections.abc import Set
from functools import partial
from typing import Any

from mc2emu._operators import OPERATORS
from mc2emu._plugins import Reader
from mc2emu.algorithms._builtin import is_builtin
from mc2emu.calls._call import Arguments, Operator
from mc2emu.calls._collective import QUANT_FORMAT
from mc2emu.cli._flags import check_applicable, flag_name, parse_op, parse_options, parse_shape
from mc2emu.cli._output import print_fields, print_json
from mc2emu.cli._report import as_fields, as_lines
from mc2emu.cli.figures._dump import draw_dump
from mc2emu.cli.figures._style import drawing, target
from mc2emu.cli.launch._placement import PLACEMENT, Flags, run_on_ranks
from mc2emu.files._rankfiles import path_of
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import plain_dtype
from mc2emu.formats._format import Format, is_stochastic, parse_encoding, parse_scale_rule
from mc2emu.formats._levels import parse_levels
from mc2emu.study._experiment import Experiment, Report
from mc2emu.study._input_errors import as_input_error
from mc2emu.study._inputs import ExpertIds, Files, Gpt2Sample, MessageFile, Source
from mc2emu.study.goldens._case_folder import FORMAT_OPTIONS, CaseFolder, open_case
from mc2emu.study.goldens._patterns import PATTERNS
from mc2emu.study.goldens._run import Goldens

_GENERATING = {"shape", "dtype", "seed", "pattern"}
_FILES = {"input": "x", "a": "a", "b": "b"}  # the flag for each operand's file
_GOLDENS = "save_case", "expect", "expect_rank", "expect_result", "plot"
_COMMON = {
    "op",
    "dtype",
    "seed",
    "machine",
    "as_json",
    "output",
    "trace",
    "case",
    *_GOLDENS,
    *PLACEMENT,
}


def main(flags: Flags) -> int:
    """Run the experiment, and return the exit status."""

    def conclude(reports: list[Report]) -> int:
        [report] = reports
        if flags["as_json"]:
            print_json(as_fields(report, flags["transport"]))
        else:
            print_fields(as_lines(report, flags["transport"]))
        dumps = report["expect"]
        if flags.get("plot") and dumps:
            with as_input_error(), drawing(path_of(flags["plot"], 0)) as figure:
                draw_dump(figure, report["op"], dumps)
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
        case = _case(operator, flags, options, read)
        # A flag that gives the turns replaces the case's message.
        stored = {n: x for n, x in case.options.items() if n != "msg" or "tile_m" not in flags}
        if flags.keys() & {"machine", "deterministic"} and case.has_machines_algorithm():
            del stored["algorithm"]  # so the machine chooses again
        options = {n: x for n, x in stored.items() if n in operator.options} | options
        sizes = {n: x for n, x in stored.items() if n not in {*operator.options, "algorithm"}}
        machine, sources = machine or case.machine, dict[str, Source](case=case)
        sources |= {"msg": MessageFile(flags["msg"])} if "msg" in flags else {}
    else:
        sources = _sources(operator, flags, sizes, options.get("comm_format"))
    target(flags.get("plot"))  # it fails now if the figure cannot be drawn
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
        goldens=Goldens(**{name: flags.get(name) for name in _GOLDENS}, case=case),
    )


def _check_flags(operator: Operator, flags: Set[str]) -> None:
    sizes, operands = operator.workload.small.keys(), operator.family.operands
    known = _COMMON | sizes | operator.options
    known |= {flag for flag, name in _FILES.items() if name in operands}
    if "shape" in sizes or "comm_format" in operator.options:
        known |= {"format", "scale_rule"}
    if "shape" in sizes:
        known |= {"pattern"}
    if "a" not in operands:  # only a matmul's check allows for the order of BLAS
        known -= {"accumulate"}
    check_applicable(flags, known, operator.name)
    if "pattern" in flags and flags & _FILES.keys():
        raise ValueError("--pattern is for generated data, so it cannot go with input files")
    if "case" in flags and (stray := flags & {*_FILES, *_GENERATING, *sizes}):
        raise ValueError(f"--case gives the data, so it cannot go with {flag_name(min(stray))}")
    if "expect" not in flags and (stray := flags & {"expect_rank", "expect_result"}):
        raise ValueError(f"{flag_name(min(stray))} needs --expect")
    if "plot" in flags and not flags & {"expect", "case"}:
        raise ValueError("--plot draws where a dump is wrong, so it needs --expect or --case")


def _check_formats(operator: Operator, flags: Flags, options: Arguments) -> None:
    """Refuse a --seed or a --scale-rule that would change nothing."""
    names = options.keys() & FORMAT_OPTIONS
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
    [format, *_] = formats.get("comm_format", [None])
    quantizes = isinstance(format, Format) or (format is None and may_have_scales)
    quantizes = quantizes and "wire_format" not in formats  # which has the rule "floor"
    if parse_scale_rule(flags.get("scale_rule")) != "floor" and not quantizes:
        raise ValueError("--scale-rule is for a quantized payload; give a quantized --format")


def _case(operator: Operator, flags: Flags, options: Arguments, read: Reader) -> CaseFolder:
    """Open a case. The flags must supply any code that it needs."""
    named = (options.get(name) for name in FORMAT_OPTIONS)
    levels = (x for each in named for x in (each if isinstance(each, list) else [each]))
    case = open_case(flags["case"], read, [x for x in levels if isinstance(x, Codec)])
    if case.operator is not operator:
        raise ValueError(f"{case} is a case of {case.operator.name}, not of {operator.name}")
    is_payloads = "format" in flags and "comm_format" not in operator.options
    if is_payloads and options["comm_format"] is not case.specs[0]["x"].encoding:
        raise ValueError("--case gives the data, so it cannot go with --format")
    own = case.options.get("algorithm", "fullmesh")
    if not is_builtin(own) and "algorithm" not in flags:
        raise ValueError(f"{case} needs --algorithm file.py:name for {own!r}")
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

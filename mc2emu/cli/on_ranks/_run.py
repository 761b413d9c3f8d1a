"""What `mc2emu run` does with its flags."""

from __future__ import annotations

from collections.abc import Mapping, Set
from functools import partial
from typing import Any

from mc2emu._operators import FUSED, OPERATORS, ROUTED, SUMS, work_of
from mc2emu._plugins import Reader, load_algorithm, load_format
from mc2emu.algorithms._builtin import is_builtin
from mc2emu.cli._flags import parse_counts, parse_formats, parse_op, parse_shape, parse_tile_m
from mc2emu.cli._output import print_fields, print_json
from mc2emu.cli._report import as_fields, as_lines
from mc2emu.cli.launch._placement import PLACEMENT, Flags, run_on_ranks
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import plain_dtype
from mc2emu.formats._format import Encoding, Format, is_stochastic, parse_encoding, parse_scale_rule
from mc2emu.formats._levels import parse_levels
from mc2emu.npu._operands import operand_kind
from mc2emu.study._input_errors import check_scale_rule
from mc2emu.study._inputs import Files, Generated, Gpt2Sample, MessageFile, RoundingSeeds, Source
from mc2emu.study.goldens._case_folder import open_case
from mc2emu.study.goldens._patterns import PATTERNS
from mc2emu.study.run._collective import USUAL_FORMAT, CollectiveExperiment
from mc2emu.study.run._experiment import Experiment
from mc2emu.study.run._fused import FusedExperiment
from mc2emu.study.run._report import Report
from mc2emu.study.run._routed import RoutedExperiment, Router
from mc2emu.study.run._sum import SumExperiment

# The flags that are an operator's own keyword options.
_OPTIONS = {name: row.options - {"msg"} for name, row in OPERATORS.items()}
_GENERATING = {"shape", "dtype", "seed", "pattern"}
_INPUT_FILES = {"input", "a", "b"}
_ROUTER = {"tokens", "hidden", "experts", "top_k", "n", "skew", "expert_ids"}
_GOLDENS = {"save_case", "case", "expect", "expect_rank"}
_COMMON = {"op", "format", "scale_rule", "dtype", "seed", "machine", "as_device"} | PLACEMENT
_OUTPUTS = {"as_json", "output", "trace"}


def main(flags: Flags) -> int:
    """Run the experiment, and return the exit status."""

    def conclude(reports: list[Report]) -> int:
        [report] = reports
        if flags["as_json"]:
            print_json(as_fields(report, flags["transport"]))
        else:
            print_fields(as_lines(report, flags["transport"]))
        return int(not report.matches_reference or bool(report.expect and report.expect.mismatches))

    return run_on_ranks(partial(_experiment, flags), conclude, flags, __name__)


def _experiment(flags: Flags, read: Reader) -> Experiment[Any]:
    name = parse_op(flags["op"], _OPTIONS)
    vendor_algorithm = OPERATORS[name].vendor_algorithm
    given = {flag: value for flag, value in flags.items() if value is not None}
    _check_flags(name, given.keys())
    options = {flag: given[flag] for flag in given.keys() & _OPTIONS[name]}
    if "algorithm" in options:
        options["algorithm"] = load_algorithm(options["algorithm"], read)
    if "partial_format" in options:
        options["partial_format"] = parse_formats(options["partial_format"], read)
    if "gather_format" in options:
        options["gather_format"] = load_format(options["gather_format"], read)
    if "format" in given:
        given["format"] = load_format(given["format"], read)
    if "send_counts" in options:
        options["send_counts"] = parse_counts(options["send_counts"], "send_counts", least=0)
    if "tile_m" in options:
        options["tile_m"] = parse_tile_m(options["tile_m"])
    machine = given.get("machine", "ascend-950" if vendor_algorithm else "atlas-a2")
    names = flags["output"], flags["trace"], machine, "as_device" in given
    rule = parse_scale_rule(given["scale_rule"]) if "scale_rule" in given else None
    if name in ROUTED:
        tokens = {"x": Files(given["input"], None, given.get("dtype"))} if "input" in given else {}
        own = {flag: given[flag] for flag in given.keys() & {*_ROUTER, "dtype", "seed"}}
        router = Router(name, own)
        options["comm_format"] = given.get("format")
        return RoutedExperiment(
            name, tokens | {"router": router}, options, *names, given.get("seed", 0)
        )
    format = parse_encoding(given["format"], "--format") if "format" in given else None
    stochastic = _rounds_stochastically(format, options)
    if "seed" in given and given.keys() & _INPUT_FILES and not stochastic:
        raise ValueError(
            "--seed is for generated data and stochastic rounding; with input files it needs a "
            "format such as int4_sr"
        )
    if name in FUSED:
        check_scale_rule(rule, format)
        options["comm_format"] = format
        return FusedExperiment(name, _operands(given), options, *names, given.get("seed", 0))
    seeds = {"seed": RoundingSeeds(given.get("seed", 0))} if stochastic else {}
    if name not in SUMS:
        sources = {"x": _tensors(name, given, format), **seeds}
        return CollectiveExperiment(name, sources, options, *names, format, rule)

    goldens = {flag: flags[flag] for flag in ("save_case", "expect", "expect_rank")}
    stored: Mapping[str, Any] = {}
    if "case" in given:
        source: Source = (case := open_case(given["case"], read))
        if case.op != name:
            raise ValueError(f"{case} is a case of {case.op}, not of {name}")
        stored = case.options
        if not is_builtin(own := stored.get("algorithm", "fullmesh")) and "algorithm" not in given:
            raise ValueError(f"{case} needs --algorithm file.py:name for {own!r}")
    else:
        source = _tensors(name, given, format)
    if stray := stored.keys() - OPERATORS[OPERATORS[name].contract.name].options:
        raise ValueError(f"{source} has the option {min(stray)}, which {name} does not take")
    options = {"algorithm": vendor_algorithm, **stored, **options}
    return SumExperiment(name, {"x": source, **seeds}, options, *names, format, rule, **goldens)


def _rounds_stochastically(format: Encoding | None, options: Mapping[str, Any]) -> bool:
    """Tell whether the payload, the partial sums or the finished sums round stochastically."""
    names = [name for name in ("partial_format", "gather_format") if name in options]
    of_sums = (level for name in names for level in parse_levels(options[name], name))
    return any(map(is_stochastic, [format, *of_sums]))


def _check_flags(op: str, given: Set[str]) -> None:
    def first_flag(flags: Set[str]) -> str:
        return f"--{min(flags).replace('_', '-')}"

    data = {"a", "b", "m", "k", "n", "msg"} if op in FUSED else {"input", *_GENERATING}
    data = {"input", *_ROUTER} if op in ROUTED else data
    known = _COMMON | _OUTPUTS | data | _OPTIONS[op] | (_GOLDENS if op in SUMS else set())
    if op in ROUTED:  # a grouped matmul is checked bit for bit, which needs the Cube's order
        known -= {"accumulate" if work_of(op).multiplies else "n"}
    if stray := given - known:
        raise ValueError(f"{first_flag(stray)} does not apply to {op}")
    if "pattern" in given and given & _INPUT_FILES:
        raise ValueError("--pattern is for generated data, so it cannot go with input files")
    if "case" in given and (stray := given & {"input", "format", *_GENERATING}):
        raise ValueError(f"--case gives the data, so it cannot go with {first_flag(stray)}")
    if "expect_rank" in given and "expect" not in given:
        raise ValueError("--expect-rank needs --expect")


def _tensors(op: str, given: Mapping[str, Any], format: Encoding | None) -> Source:
    vendor_algorithm = OPERATORS[op].vendor_algorithm
    shape = parse_shape(given["shape"]) if "shape" in given else None
    if "input" in given:
        codecs = (format,) if isinstance(format, Codec) else ()
        return Files(given["input"], shape, given.get("dtype"), codecs)
    # The sample's rows are too short for the vendor's operators.
    if not given.keys() & _GENERATING and not vendor_algorithm:
        return Gpt2Sample()
    dtype = plain_dtype(given.get("dtype", "float32"), "--dtype of generated data")
    generated = shape or (128, 1024), dtype, given.get("seed", 0)
    if pattern := PATTERNS.get(given.get("pattern", "normal")):
        usual = USUAL_FORMAT if vendor_algorithm else dtype
        return pattern(*generated, payload=usual if format is None else format)
    return Generated(*generated)


def _operands(given: Mapping[str, Any]) -> dict[str, Source]:
    m, k, n = given.get("m", 1024), given.get("k", 256), given.get("n", 512)
    sources: dict[str, Source]
    if files := given.keys() & {"a", "b"}:
        lengths = given.keys() & {"m", "k", "n"}
        if len(files) < 2 or 0 < len(lengths) < 3:
            raise ValueError("give both --a and --b, and with them all of --m, --k and --n or none")
        shapes = {"a": (m, k), "b": (k, n)} if lengths else {}
        sources = {x: Files(given[x], shapes.get(x), given.get("dtype")) for x in "ab"}
    else:
        kind, seed = operand_kind(given.get("dtype", "bfloat16"), "--dtype"), given.get("seed", 0)
        b_shape = (n, k) if isinstance(kind, Format) else (k, n)
        sources = {
            "a": Generated((m, k), kind, seed),
            "b": Generated(b_shape, kind, seed, stream=1),
        }
    return sources | ({"msg": MessageFile(given["msg"])} if "msg" in given else {})

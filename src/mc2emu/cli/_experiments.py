"""What `mc2emu run` does with its flags."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from mc2emu.algorithms._algorithm import OPS
from mc2emu.cli._flags import Reader, load_algorithm, parse_op, parse_shape
from mc2emu.cli._output import print_fields, print_json
from mc2emu.cli._ranks import PLACEMENT, Flags, run_on_ranks
from mc2emu.cli._report import as_fields, as_lines
from mc2emu.collectives._options import OPERATORS
from mc2emu.formats._dtypes import plain_dtype
from mc2emu.formats._format import Format, parse_encoding, parse_scale_rule
from mc2emu.npu._operands import operand_kind
from mc2emu.study._blame import check_scale_rule
from mc2emu.study._collective_experiment import CollectiveExperiment
from mc2emu.study._experiment import Experiment, Outcome
from mc2emu.study._fused_experiment import FusedExperiment
from mc2emu.study._inputs import Files, Generated, MessageFile, Sample, Source

# The flags that are an operator's own keyword options.
_OPTIONS = {op: names - {"msg", "algorithm"} for op, names in OPERATORS.items()}
_COMMON = {
    "op",
    "as_json",
    "algorithm",
    "format",
    "scale_rule",
    "dtype",
    "seed",
    "output",
    "trace",
    "machine",
}


def main(flags: Flags) -> int:
    """Run the experiment, and return the exit status."""

    def conclude(experiment: Experiment, outcomes: list[Outcome]) -> int:
        report = experiment.judge(outcomes)
        if flags["as_json"]:
            print_json(as_fields(report, flags["transport"]))
        else:
            print_fields(as_lines(report, flags["transport"]))
        return 0 if report.matches_reference else 1

    return run_on_ranks(partial(_experiment, flags), conclude, flags, __name__)


def _experiment(flags: Flags, read: Reader) -> Experiment:
    name = parse_op(flags["op"], OPERATORS)
    given = {flag: value for flag, value in flags.items() if value is not None}
    data = {"input", "shape"} if name in OPS else {"a", "b", "m", "k", "n", "msg"}
    if stray := given.keys() - _COMMON - PLACEMENT - data - _OPTIONS[name]:
        raise ValueError(f"--{min(stray).replace('_', '-')} does not apply to {name}")
    if "seed" in given and given.keys() & {"input", "a", "b"}:
        raise ValueError("--seed is for generated data, so it cannot go with input files")

    options = {flag: given[flag] for flag in given.keys() & _OPTIONS[name]}
    options["algorithm"] = (
        load_algorithm(given["algorithm"], read) if "algorithm" in given else None
    )
    format = parse_encoding(given["format"], "--format") if "format" in given else None
    names = flags["output"], flags["trace"], flags["machine"]
    rule = parse_scale_rule(given["scale_rule"]) if "scale_rule" in given else None
    if name not in OPS:
        check_scale_rule(rule, format)
        options["comm_format"] = format
        return FusedExperiment(name, _operands(given), options, *names, given.get("seed", 0))
    options["algorithm"] = options["algorithm"] or "fullmesh"
    return CollectiveExperiment(name, {"x": _tensors(given)}, options, *names, format, rule)


def _tensors(given: Mapping[str, Any]) -> Source:
    shape = parse_shape(given["shape"]) if "shape" in given else None
    if "input" in given:
        return Files(given["input"], shape, given.get("dtype"))
    if not given.keys() & {"shape", "dtype", "seed"}:
        return Sample()
    dtype = plain_dtype(given.get("dtype", "float32"), "--dtype of generated data")
    return Generated(shape or (128, 1024), dtype, given.get("seed", 0))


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

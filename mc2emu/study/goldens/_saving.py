"""Writes a test case for a kernel, in place of an earlier one but of no other file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mc2emu._limits import read_small
from mc2emu._version import STAMP
from mc2emu.algorithms._msccl import is_msccl
from mc2emu.calls._call import Call, bind
from mc2emu.calls._collective import payload_of
from mc2emu.files._atomic import Writer, check_writable
from mc2emu.files._notes import format_to_json
from mc2emu.files._rankfiles import path_of
from mc2emu.files._tensors import encode
from mc2emu.formats._dtypes import PLAIN_DTYPES, Array
from mc2emu.formats._format import ELEMENTS, Format, is_stochastic
from mc2emu.formats._tensor import Spec, spec_of
from mc2emu.machines._files import BUILTIN_MACHINES, as_toml, parse_machine
from mc2emu.study.goldens._case_folder import (
    GOLDEN,
    MANIFEST,
    MESSAGE,
    SCHEDULE,
    VERSION,
    case_files,
    file_of,
    is_same_call,
    stem_of,
)
from mc2emu.study.goldens._golden import Golden, is_collective
from mc2emu.study.goldens._planes import device_arrays, device_layout


def earlier_files(folder: str) -> set[Path]:
    """List the files of the case that saving in `folder` would replace, or raise if it cannot."""
    if "{rank}" in folder:
        raise ValueError(f"one folder holds all ranks' files, so {folder} cannot have {{rank}}")
    path = path_of(folder, 0)
    check_writable(path / MANIFEST if path.exists() else path)
    files = case_files(folder) if (path / MANIFEST).exists() else ()
    return {file for file in files if file.exists()}


def case_writers(folder: str, golden: Golden, asked: Call) -> dict[Path, Writer]:
    """Return the function that writes each file of a case. `asked` is rank 0's call as bound."""
    call, root = golden.call, path_of(folder, 0)
    inputs = [{n: x for n, x in own.items() if hasattr(x, "shape")} for own in golden.arguments]
    if is_collective(operator := call.request.operator):
        inputs = [{"x": payload_of(call.turn, own)} for own in golden.arguments]
    specs = {name: [spec_of(own[name]) for own in inputs] for name in inputs[0]}
    arrays: dict[str, list[Array]] = {}
    for own, result in zip(inputs, golden.results, strict=True):
        for stem, array in _files_of_a_rank(own, golden.arrays(result)):
            arrays.setdefault(stem, []).append(array)
    writers: dict[Path, Writer] = {
        (path := path_of(file_of(folder, stem), rank)): partial(encode, path, array)
        for stem, each in arrays.items()
        for rank, array in enumerate(each)
    }

    first = operator.family.operands[0]
    manifest = {
        "version": VERSION,
        **STAMP,
        "op": operator.name,
        "ranks": call.ranks,
        **_entry(specs[first]),
    }
    manifest["inputs"] = {name: _entry(each) for name, each in specs.items() if name != first}
    options = _options(golden, asked, {name: each[0] for name, each in specs.items()})
    if msg := options.pop("msg", None):
        manifest["msg"], writers[root / MESSAGE] = vars(msg), lambda f: f.write(msg.to_bytes())
    if is_msccl(source := call.turn.algorithm.name):
        xml, options["algorithm"] = read_small(Path(source).expanduser()), SCHEDULE
        writers[root / SCHEDULE] = lambda file: file.write(xml)
    manifest |= {"options": options, "machine": _machine(call), "tensors": _listed(arrays, specs)}
    kept = {key: value for key, value in manifest.items() if value not in ({}, None)}
    text = json.dumps(kept, indent=2, default=_as_json) + "\n"
    writers[root / MANIFEST] = lambda file: file.write(text.encode())
    if taken := {path for path in writers if path.exists()} - earlier_files(folder):
        raise ValueError(
            f"saving the case would overwrite {min(taken)}, which is not part of a case"
        )
    return writers


def golden_stems(names: Sequence[str]) -> dict[str, str]:
    """Name the files of each of a result's arrays."""
    return {name: f"{GOLDEN}_{name}" if index else GOLDEN for index, name in enumerate(names)}


def _files_of_a_rank(
    inputs: dict[str, Any], results: dict[str, Array]
) -> Iterator[tuple[str, Array]]:
    for name, x in inputs.items():
        yield from ((stem_of(name, suffix), array) for suffix, array in device_arrays(x).items())
    yield from ((stem, results[name]) for name, stem in golden_stems(list(results)).items())


def _options(golden: Golden, asked: Call, specs: dict[str, Spec]) -> dict[str, Any]:
    """Return the arguments that are no tensors. Defaults are spelled out, as they may change."""
    (operator, ranks, _, target), turn = asked.request, asked.turn
    options = {n: x for n, x in golden.arguments[0].items() if n not in specs and x is not None}
    dropped = ["tile_m"]
    if is_collective(operator):
        stochastic = any(map(is_stochastic, (*turn.partials, turn.gather)))
        dropped += ["comm_format", "scale_rule", *["seed"] * (not stochastic)]
    options = {name: options[name] for name in sorted(options.keys() - dropped)}
    if fused := golden.fused:
        options["msg"] = fused.followed or fused.msg()
    chosen = {"algorithm": turn.algorithm.name, "out_dtype": asked.describe()["out_dtype"]}
    spelled = {name: x for name, x in chosen.items() if name in operator.options} | options
    with suppress(ValueError):
        again = bind(operator, ranks, {**specs, **spelled}, target)
        if is_same_call(again, asked) and again.refusals == asked.refusals:
            return spelled
    return options


def _entry(specs: Sequence[Spec]) -> dict[str, Any]:
    _, encoding, rule = specs[0]
    entry = {"shape": _shapes([spec.shape for spec in specs])}
    if isinstance(encoding, Format):
        return entry | {"format": encoding, "scale_rule": rule}
    return entry | {"format" if encoding in PLAIN_DTYPES else "dtype": encoding.name}


def _listed(arrays: dict[str, list[Array]], specs: dict[str, list[Spec]]) -> dict[str, Any]:
    """Describe each file for the user's test harness."""
    listed: dict[str, dict[str, Any]] = {
        stem: {
            "file": file_of("", stem),
            "dtype": each[0].dtype.name,
            "shape": _shapes([x.shape for x in each]),
        }
        for stem, each in arrays.items()
    }
    for name, (spec, *_) in specs.items():
        format, layout = spec.encoding, device_layout(spec)
        if isinstance(format, Format) and format.element in ELEMENTS:
            holds = {"": ELEMENTS[format.element].dtype_name, "_scales": format.scale}
        else:
            holds = {"": str(format)} if layout[""].dtype != format else {}
        for suffix, kind in holds.items():
            listed[stem_of(name, suffix)] |= {"dtype": layout[suffix].dtype.name, "holds": kind}
    return listed


def _shapes(shapes: Sequence[tuple[int, ...]]) -> Any:
    return shapes[0] if len(set(shapes)) == 1 else shapes


def _machine(call: Call) -> Any:
    if (machine := call.request.target.named_machine) is None:
        return None
    if machine.name in BUILTIN_MACHINES and machine == parse_machine(machine.name):
        return machine.name
    # The case holds only the MSCCL file that the call ran.
    held = {call.turn.algorithm.name: SCHEDULE}
    rules = (
        x._replace(algorithm=held.get(str(x.algorithm))) if is_msccl(x.algorithm) else x
        for x in machine.auto
    )
    return {"name": machine.name, "toml": as_toml(replace(machine, auto=tuple(rules)), "", {})}


def _as_json(value: Any) -> Any:
    """A user's algorithm or codec is stored as its name, and never as its file."""
    if isinstance(value, Format):
        return format_to_json(value)
    return value.item() if isinstance(value, np.generic) else value.name

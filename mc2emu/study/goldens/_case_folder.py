"""A test case for a kernel: each rank's payload, scales and golden in the device's layout."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mc2emu._arguments import one_of, parse_deterministic, parse_int, whole_number
from mc2emu._limits import rank_count, read_small
from mc2emu._operators import SUMS
from mc2emu.algorithms._builtin import is_builtin
from mc2emu.calls._call import Call, bind
from mc2emu.collectives._collective import Collective
from mc2emu.files._atomic import Writer, check_writable
from mc2emu.files._rankfiles import Shape, path_of
from mc2emu.files._tensors import encode, load
from mc2emu.formats._dtypes import Array, plain_dtype
from mc2emu.formats._format import (
    ELEMENTS,
    FORMAT_NAMES,
    Encoding,
    Format,
    is_stochastic,
    parse_encoding,
    parse_scale_rule,
)
from mc2emu.formats._layout import ceil_div, data_width, paired_scales
from mc2emu.formats._levels import parse_levels
from mc2emu.formats._tensor import QuantizedTensor, Spec, Tensor
from mc2emu.machines._files import BUILTIN_MACHINES, as_toml, machine_from, parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.machines._target import target_of
from mc2emu.study._inputs import Source

# Stored cases must open in every later release: a new key must be optional, and any other change
# needs a new version, and a reader for each old one.
_VERSION = 1
_MANIFEST = "manifest.json"
_NEEDED = "version", "op", "ranks", "shape", "format"
_OPTIONAL = "scale_rule", "options", "tensors", "machine"
_OPTIONS: dict[str, Callable[[Any, str], object]] = {
    "algorithm": lambda name, _: str(name),
    "out_dtype": plain_dtype,
    "wire_format": parse_encoding,
    "partial_format": parse_levels,
    "gather_format": parse_encoding,
    "deterministic": parse_deterministic,
}


def file_of(folder: str, tensor: str) -> str:
    """Return the path of the "x", "scales" or "golden" files, with a {rank} placeholder."""
    return str(Path(folder, f"{tensor}_rank{{rank}}.bin"))


@dataclass(frozen=True)
class CaseFolder(Source):
    """A case's input files, and the fields of its manifest."""

    folder: str
    op: str
    size: int
    shape: Shape
    payload: Encoding
    scale_rule: str
    options: Mapping[str, Any]
    machine: Machine | None  # whose bits its goldens have

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        if size != self.size:
            raise ValueError(f"{self} is a case for {self.size} ranks, but the job has {size}")
        x, *scales = (
            load(path_of(file_of(self.folder, name), rank), shape=shape, dtype=dtype)
            for name, (dtype, shape) in _stored_as(self.payload, self.shape).items()
        )
        if isinstance(self.payload, Format):
            x = QuantizedTensor(x, scales[0], self.payload, self.shape, self.scale_rule)
        return {rank: x}

    def goldens(self, call: Call) -> str | None:
        """Return the path of the case's goldens, or None if they are not this call's."""
        options = dict(self.options)
        if options.get("algorithm") == call.turn.algorithm.name:
            options["algorithm"] = call.turn.algorithm  # it may be a user's
        elif not is_builtin(options.get("algorithm", "fullmesh")):
            return None
        x = Spec(self.shape, self.payload, self.scale_rule)
        saved = bind(SUMS[self.op], self.size, {**options, "x": x}, target_of(self.machine))
        if saved.turn != call.turn:
            return None
        has_goldens = any(path.name.startswith("golden") for path in _tensor_files(self.folder))
        return file_of(self.folder, "golden") if has_goldens else None

    def ranks(self) -> int:
        return self.size

    def files(self, ranks: int) -> set[Path]:
        return set(case_files(self.folder, ranks))

    def __str__(self) -> str:
        return self.folder


def open_case(folder: str, read: Callable[[Path], bytes] = read_small) -> CaseFolder:
    """Read a case's manifest."""
    path = path_of(folder, 0) / _MANIFEST
    raw = read(path)
    try:
        manifest = _checked_object(json.loads(raw), "it", _NEEDED, _OPTIONAL)
        options = _checked_object(manifest.get("options", {}), "options", (), tuple(_OPTIONS))
        if not isinstance(shape := manifest["shape"], list) or not shape:
            raise TypeError(f"shape must be a list of lengths, got {shape!r}")
        return CaseFolder(
            folder,
            str(manifest["op"]),
            rank_count(parse_int(manifest["ranks"])),
            tuple(whole_number(parse_int(length), "a length of shape", 0) for length in shape),
            parse_encoding(manifest["format"], "format"),
            parse_scale_rule(manifest.get("scale_rule", "floor")),
            {name: _OPTIONS[name](value, name) for name, value in options.items()},
            _stored_machine(manifest.get("machine")),
        )
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is not the manifest of a case: {error}") from None


def case_files(folder: str, ranks: int) -> list[Path]:
    """List the files that saving a case may write, and those of an earlier case in the folder."""
    names = (file_of(folder, tensor) for tensor in ("x", "scales", "golden"))
    files = (path_of(name, rank) for name in names for rank in range(ranks))
    earlier = _tensor_files(folder) if path_of(folder, 0).is_dir() else []
    return [path_of(folder, 0) / _MANIFEST, *dict.fromkeys([*files, *earlier])]


def check_formats(call: Collective) -> None:
    """Raise unless a device's kernel could read a call's formats."""
    for x in call.formats:
        if isinstance(x, Format) and not (
            x.element in FORMAT_NAMES and x.scale in ("float32", "e8m0") and not is_stochastic(x)
        ):
            raise ValueError(
                "goldens are for the NPU's elements and scales, rounded to nearest, not "
                f"{x}; use run --output or mc2emu.reference for its results"
            )


def check_saveable(folder: str, ranks: int) -> None:
    """Raise unless a case can be saved in `folder`. It may overwrite only another case."""
    if "{rank}" in folder:
        raise ValueError(f"one folder holds all ranks' files, so {folder} cannot have {{rank}}")
    manifest, *files = case_files(folder, ranks)
    if not manifest.parent.exists():
        check_writable(manifest.parent)
        return
    for path in manifest, *files:
        check_writable(path)
    if manifest.exists():
        open_case(folder)
    elif taken := min(_tensor_files(folder), default=None):
        raise ValueError(f"saving the case would overwrite {taken}, which is not part of a case")


def case_writers(
    folder: str, bound: Call, payloads: Sequence[Tensor], goldens: Sequence[Array]
) -> Iterator[tuple[Path, Writer]]:
    """Create the folder, and yield each file's path with the function that writes it."""
    path_of(folder, 0).mkdir(exist_ok=True)
    call, (operator, _, _, (machine, named)) = bound.turn, bound.request
    for rank, (x, golden) in enumerate(zip(payloads, goldens, strict=True)):
        for name, array in {**_planes(x), "golden": golden}.items():
            path = path_of(file_of(folder, name), rank)
            yield path, partial(encode, path, array)

    text_of = call.describe()
    usual = {"partial_format": text_of["format"], "gather_format": text_of["out_dtype"]}
    usual = {} if text_of["wire_format"] else usual
    options = {n: text_of[n] for n in _OPTIONS if text_of[n] not in (None, False, usual.get(n))}
    tensors = {
        name: {"file": file_of("", name), "dtype": dtype, "shape": shape}
        for name, (dtype, shape) in _stored_as(call.payload, call.shape).items()
    }
    if isinstance(call.payload, Format):
        tensors["x"]["holds"] = ELEMENTS[call.payload.element].dtype_name
        tensors["scales"]["holds"] = call.payload.scale
    shape = goldens[0].shape
    tensors["golden"] = {"file": file_of("", "golden"), "dtype": str(call.out), "shape": shape}
    values = _VERSION, operator.name, call.ranks, call.shape, str(call.payload), call.scale_rule
    manifest = dict(zip(_NEEDED + _OPTIONAL, (*values, options, tensors), strict=False))
    if named and machine.name in BUILTIN_MACHINES and machine == parse_machine(machine.name):
        manifest["machine"] = machine.name
    elif named:
        manifest["machine"] = {"name": machine.name, "toml": as_toml(machine, "", {})}
    text = json.dumps(manifest, indent=2) + "\n"
    yield path_of(folder, 0) / _MANIFEST, lambda file: file.write(text.encode())


def remove_leftovers(folder: str) -> None:
    """Remove those files of an earlier case that the one just saved has not replaced."""
    case = open_case(folder)
    tensors = *_stored_as(case.payload, case.shape), "golden"
    kept = {path_of(file_of(folder, name), r) for name in tensors for r in range(case.size)}
    for path in set(_tensor_files(folder)) - kept:
        path.unlink()


def _stored_machine(entry: Any) -> Machine | None:
    """Read a built-in machine's name, or another's name and TOML. A case names no other file."""
    if isinstance(entry, dict):
        own = _checked_object(entry, "machine", ("name", "toml"), ())
        return machine_from(str(own["toml"]), str(own["name"]))
    return None if entry is None else parse_machine(one_of(entry, "machine", [*BUILTIN_MACHINES]))


def _tensor_files(folder: str) -> list[Path]:
    paths = path_of(folder, 0).iterdir()
    return [path for path in paths if re.fullmatch(r"(x|scales|golden)_rank\d+\.bin", path.name)]


def _planes(x: Tensor) -> dict[str, Array]:
    if isinstance(x, np.ndarray):
        return {"x": x}
    return {
        "x": x.data,
        "scales": paired_scales(x.scales) if x.format.scale == "e8m0" else x.scales,
    }


def _stored_as(payload: Encoding, shape: Shape) -> dict[str, tuple[str, Shape]]:
    """Give the dtype and shape of each of a rank's input files."""
    if not isinstance(payload, Format):
        return {"x": (payload.name, shape)}
    *rows, width = shape
    groups = ceil_div(width, payload.group)
    paired = "uint8", (*rows, ceil_div(groups, 2), 2)
    return {
        "x": ("uint8", (*rows, data_width(payload, width))),
        "scales": paired if payload.scale == "e8m0" else ("float32", (*rows, groups)),
    }


def _checked_object(
    table: object, name: str, needed: Sequence[str], optional: Sequence[str]
) -> Any:
    if not isinstance(table, dict):
        raise TypeError(f"{name} must be a JSON object")
    if "version" in needed and (version := table.get("version", _VERSION)) != _VERSION:
        is_newer = isinstance(version, int) and version > _VERSION
        later = "; a later mc2emu may read it" if is_newer else ""
        raise ValueError(f"it has version {version!r}, not {_VERSION}{later}")
    if missing := [key for key in needed if key not in table]:
        raise ValueError(f"{name} lacks {missing[0]!r}")
    if unknown := table.keys() - {*needed, *optional}:
        raise ValueError(f"{min(unknown)!r} is none of {', '.join([*needed, *optional])}")
    return table

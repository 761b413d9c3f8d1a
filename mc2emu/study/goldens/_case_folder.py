"""Reads a test case for a kernel: a manifest, and each rank's tensors in the device's layout."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from mc2emu._arguments import one_of, parse_deterministic, parse_int, whole_number
from mc2emu._limits import rank_count, read_small
from mc2emu._operators import OPERATORS
from mc2emu._version import STAMP, __version__
from mc2emu.algorithms._msccl import is_msccl
from mc2emu.calls._call import Arguments, Call, Operator, bind
from mc2emu.calls._workload import Sizes, Workload
from mc2emu.files._notes import MissingCodecError, find_codec
from mc2emu.files._rankfiles import Shape, path_of
from mc2emu.files._tensors import load
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import parse_dtype
from mc2emu.formats._format import Encoding, Format, parse_encoding, parse_scale_rule
from mc2emu.formats._tensor import Spec, Tensor
from mc2emu.machines._files import BUILTIN_MACHINES, machine_from, parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.machines._target import target_of
from mc2emu.study._inputs import Source
from mc2emu.study.goldens._golden import parameters
from mc2emu.study.goldens._planes import SUFFIXES, from_device
from mc2emu.tiling._structs import Mc2Msg

# Stored cases must open in every later release: a new key must be optional, and any other change
# needs a new version, and a reader for each old one.
VERSION = 1
MANIFEST, MESSAGE, SCHEDULE = "manifest.json", "msg.bin", "algorithm.xml"
GOLDEN = "golden"
FORMAT_OPTIONS = "comm_format", "wire_format", "partial_format", "gather_format"
_NEEDED = "version", "op", "ranks", "shape"
_OF_A_TENSOR = "format", "dtype", "scale_rule"
_OPTIONAL = *_OF_A_TENSOR, "inputs", "options", "msg", "tensors", "machine", *STAMP


def file_of(folder: str, stem: str) -> str:
    """Return the path of an array's files, with a {rank} placeholder."""
    return str(Path(folder, f"{stem}_rank{{rank}}.bin"))


def stem_of(tensor: str, suffix: str) -> str:
    """Name the files of one of an input's arrays. Those of `x` have no prefix."""
    return suffix[1:] if tensor == "x" and suffix else tensor + suffix


@dataclass(frozen=True)
class CaseFolder(Source):
    """A case's input files, and the fields of its manifest."""

    folder: str
    operator: Operator
    specs: Sequence[Mapping[str, Spec]]  # each rank's tensors
    options: Arguments  # all other arguments, any msg among them
    machine: Machine | None  # whose bits its goldens have
    saved_by: str | None  # the version of mc2emu, if the manifest gives it

    def read(self, rank: int, size: int) -> dict[int, dict[str, Tensor]]:
        if size != self.ranks():
            raise ValueError(f"{self} is a case for {self.ranks()} ranks, but the job has {size}")
        return {rank: {name: self._tensor(name, rank) for name in self.specs[rank]}}

    def describes(self, call: Call, arguments: Arguments) -> bool:
        """Tell whether rank 0's call, not yet settled, is the one that made the goldens."""
        options = dict(self.options)
        if options.get("algorithm") == call.turn.algorithm.name:
            options["algorithm"] = call.turn.algorithm  # it may be a user's
        target = target_of(self.machine or self.operator.machine)
        try:
            saved = bind(self.operator, self.ranks(), {**self.specs[0], **options}, target)
        except ValueError:  # it names another algorithm of the user's
            return False
        seeds = (own.get("seed") or 0 for own in (options, arguments))
        return is_same_call(saved, call) and len(set(seeds)) == 1

    def has_machines_algorithm(self) -> bool:
        """Tell whether the algorithm that it names is the one that its machine would choose."""
        options = dict(self.options)
        if not self.machine or (named := options.pop("algorithm", None)) is None:
            return False
        free = bind(
            self.operator, self.ranks(), {**self.specs[0], **options}, target_of(self.machine)
        )
        return bool(named == free.turn.algorithm.name)

    def ranks(self) -> int:
        return len(self.specs)

    def files(self, ranks: int) -> set[Path]:
        return case_files(self.folder)

    def __str__(self) -> str:
        is_ours = self.saved_by in (None, __version__)
        return self.folder if is_ours else f"{self.folder} (saved by mc2emu {self.saved_by})"

    def _tensor(self, name: str, rank: int) -> Tensor:
        def read(suffix: str, plane: Any) -> Any:
            path = path_of(file_of(self.folder, stem_of(name, suffix)), rank)
            return load(path, shape=plane.shape, dtype=plane.dtype)

        return from_device(self.specs[rank][name], read)


@dataclass(frozen=True, eq=False)
class CaseWorkload(Workload):
    """It generates nothing. `sizes` has rank 0's Specs, and the arguments that are no options."""

    small: ClassVar[Arguments] = {}

    @classmethod
    def _of(cls, operator: Operator, ranks: int | None, sizes: Sizes, data: Arguments) -> Self:
        return cls(
            operator, ranks or 1, data[operator.family.operands[0]].encoding, {**sizes, **data}
        )

    def specs(self) -> dict[str, Any]:
        return dict(self.sizes)

    def arguments(
        self, rank: int, seed: int, data: Arguments, options: Arguments
    ) -> dict[str, Any]:
        return {**self.sizes, **data}

    def origins(self, seed: int, supplied: Set[str]) -> list[str]:
        return []


def is_same_call(first: Call, second: Call) -> bool:
    """Tell whether two calls give the same bits for the same tensors."""
    facts = ((x.turn, x.agreed(), x.request.target.chip) for x in (first, second))
    return next(facts) == next(facts)


def open_case(
    folder: str, read: Callable[[Path], bytes] = read_small, codecs: Sequence[Codec] = ()
) -> CaseFolder:
    """Read a case's manifest. It names a user's format, which must be among `codecs`."""
    with _manifest(folder, read) as manifest:
        operator = OPERATORS[one_of(manifest["op"], "op", OPERATORS)]
        ranks, (_, needed, known) = rank_count(parse_int(manifest["ranks"])), parameters(operator)
        inputs = _checked_object(manifest.get("inputs", {}), "inputs", (), sorted(known))
        entries = {operator.family.operands[0]: manifest} | {
            name: _checked_object(entry, f"inputs.{name}", ("shape",), _OF_A_TENSOR)
            for name, entry in inputs.items()
        }
        specs = {name: _specs(entry, ranks, codecs) for name, entry in entries.items()}
        # The vendor's sums have one algorithm, which a manifest names all the same.
        scalars = sorted({*known, "algorithm"} - {*specs, *operator.family.tensors, "msg"})
        written = _checked_object(manifest.get("options", {}), "options", (), scalars)
        options = {name: _option(name, x, codecs) for name, x in written.items() if x is not None}
        schedule = path_of(folder, 0) / SCHEDULE  # a case names no file outside its folder
        if is_msccl(options.get("algorithm")):
            options["algorithm"] = str(schedule)
        if lacking := [name for name in needed if name not in {**specs, **options}]:
            raise ValueError(f"{operator.name} needs {lacking[0]!r}, under inputs or options")
        if manifest.get("msg") is not None:
            operator.check_options(["msg"])
            options["msg"] = Mc2Msg.from_json(manifest["msg"])
        by_rank = [{name: own[rank] for name, own in specs.items()} for rank in range(ranks)]
        machine = _machine(manifest.get("machine"), schedule)
        saved_by = manifest.get("mc2emu_version")
        return CaseFolder(folder, operator, by_rank, options, machine, saved_by and str(saved_by))


def case_files(folder: str) -> set[Path]:
    """List the files that belong to the case in a folder, whether or not they exist."""
    path = path_of(folder, 0)
    with _manifest(folder, read_small) as manifest:
        operator = OPERATORS[one_of(manifest["op"], "op", OPERATORS)]
        ranks, inputs = rank_count(parse_int(manifest["ranks"])), manifest.get("inputs", {})
        names = {operator.family.operands[0], *inputs} & parameters(operator)[2]
        stems = {stem_of(name, suffix) for name in names for suffix in SUFFIXES} | {GOLDEN}
        listed = _checked_object(manifest.get("tensors", {}), "tensors", (), None)
    goldens = {stem for stem in listed if stem.startswith(GOLDEN) and stem.isidentifier()}
    stems = stems & listed.keys() | goldens if listed else stems
    files = {path_of(file_of(folder, stem), rank) for stem in stems for rank in range(ranks)}
    if is_msccl(_checked_object(manifest.get("options", {}), "options", (), None).get("algorithm")):
        files.add(path / SCHEDULE)
    return files | {path / MANIFEST} | ({path / MESSAGE} if manifest.get("msg") else set())


@contextmanager
def _manifest(folder: str, read: Callable[[Path], bytes]) -> Iterator[Any]:
    """Yield a manifest's JSON object. An error within the block is blamed on the file."""
    raw = read(path := path_of(folder, 0) / MANIFEST)
    try:
        yield _checked_object(json.loads(raw), "it", _NEEDED, _OPTIONAL)
    except MissingCodecError as error:
        raise ValueError(f"{path} {error}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is not the manifest of a case: {error}") from None


def _specs(entry: Mapping[str, Any], ranks: int, codecs: Sequence[Codec]) -> list[Spec]:
    """Describe a tensor on each rank. Its `shape` is one for all, or a list with each rank's."""
    shapes = entry["shape"]
    if not (isinstance(shapes, list) and shapes and isinstance(shapes[0], list)):
        shapes = [shapes] * ranks
    if len(shapes) != ranks:
        raise ValueError(f"shape lists {len(shapes)} shapes for {ranks} ranks")
    encoding, rule = _encoding(entry, codecs), parse_scale_rule(entry.get("scale_rule", "floor"))
    return [Spec(_shape(shape, encoding), encoding, rule) for shape in shapes]


def _shape(shape: object, encoding: Encoding) -> Shape:
    if not isinstance(shape, list) or (isinstance(encoding, Format) and not shape):
        raise TypeError(f"shape must be a list of lengths, got {shape!r}")
    return tuple(whole_number(parse_int(length), "a length of shape", 0) for length in shape)


def _encoding(entry: Mapping[str, Any], codecs: Sequence[Codec]) -> Encoding:
    """As a `format`, int8 has scales. As a `dtype`, it has none."""
    if ("format" in entry) == ("dtype" in entry):
        raise ValueError("a tensor needs either a 'format' or a 'dtype'")
    if isinstance(format := entry.get("format"), dict):
        return find_codec(
            _checked_object(format, "format", ("codec", "group", "nbytes"), ()), codecs
        )
    if "format" in entry:
        return parse_encoding(entry["format"], "format")
    if (dtype := parse_dtype(entry["dtype"])) is None or dtype.hasobject or not dtype.itemsize:
        raise ValueError(f"dtype must be a type such as int8 or bfloat16, got {entry['dtype']!r}")
    return dtype


def _option(name: str, value: Any, codecs: Sequence[Codec]) -> Any:
    """Binding the call checks the values. A name here never stands for a file."""
    if name in FORMAT_OPTIONS and isinstance(value, list):
        return [_option(name, level, codecs) for level in value]
    if name in FORMAT_OPTIONS and isinstance(value, dict):
        return _encoding({"format": value}, codecs)
    if name == "algorithm":
        return str(value)
    return parse_deterministic(value, name) if name == "deterministic" else parse_int(value)


def _machine(entry: Any, schedule: Path) -> Machine | None:
    """Read a built-in machine's name, or another's name and TOML. A case names no other file."""
    if isinstance(entry, dict):
        own = _checked_object(entry, "machine", ("name", "toml"), ())
        return machine_from(str(own["toml"]), str(own["name"]), lambda _: schedule)
    return None if entry is None else parse_machine(one_of(entry, "machine", [*BUILTIN_MACHINES]))


def _checked_object(
    table: object, name: str, needed: Sequence[str], optional: Sequence[str] | None
) -> Any:
    if not isinstance(table, dict):
        raise TypeError(f"{name} must be a JSON object")
    if "version" in needed and (version := table.get("version", VERSION)) != VERSION:
        is_newer = isinstance(version, int) and version > VERSION
        later = "; a later mc2emu may read it" if is_newer else ""
        raise ValueError(f"it has version {version!r}, not {VERSION}{later}")
    if missing := [key for key in needed if key not in table]:
        raise ValueError(f"{name} lacks {missing[0]!r}")
    if optional is not None and (unknown := table.keys() - {*needed, *optional}):
        raise ValueError(f"{min(unknown)!r} is none of {', '.join([*needed, *optional])}")
    return table

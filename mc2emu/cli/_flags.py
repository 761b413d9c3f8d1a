"""Parses and checks the values of flags."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Set
from pathlib import Path
from typing import Any

from mc2emu._arguments import parse_int
from mc2emu._limits import read_small
from mc2emu._plugins import Reader, load_algorithm, load_format
from mc2emu.calls._workload import VENDOR
from mc2emu.files import _atomic
from mc2emu.files._rankfiles import count_files, path_of
from mc2emu.machines._files import machine_files


def parse_op(text: str, known: Collection[str]) -> str:
    """Read an operator's name, in either case and with dashes, underscores or neither."""
    names = {name.replace("_", ""): name for name in known}
    if (letters := re.sub("[-_]", "", text.lower())) not in names:
        raise ValueError(f"OP must be one of {', '.join(known)}, got {text!r}")
    return names[letters]


def writable(name: str | None, flag: str, *suffixes: str) -> Path | None:
    """Return the path of an output file, having checked it before any work is done."""
    if name is None:
        return None
    path = path_of(name, 0)
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"{flag} must end in {' or '.join(suffixes)}, got {name!r}")
    _atomic.check_writable(path)
    return path


def check_no_overwrite(
    outputs: Iterable[Path | None], machine: str | None, *inputs: str | None
) -> None:
    """Raise if an output file is an input too, or another output."""
    files = {path_of(name, r) for name in inputs if name for r in range(count_files(name))}
    _atomic.check_no_overwrite(filter(None, outputs), [*machine_files(machine), *files])


def split_lists(texts: Iterable[str] | None) -> list[str]:
    """Split the values of a repeatable flag at commas, except within file.py:name:k=v,k=v."""
    items = (item for text in texts or () for item in re.split(r",(?![^,:]*=)", text))
    return [item.strip() for item in items if item.strip()]


def parse_formats(text: str | None, read: Reader = read_small) -> Any:
    """Read a format's name or file.py:name. Several, such as one for each level, give a list."""
    formats = [load_format(item, read) for item in split_lists([text or ""])]
    return formats if len(formats) > 1 else formats[0] if formats else text


def parse_options(flags: Mapping[str, Any], offered: Set[str], read: Reader) -> dict[str, Any]:
    """Read the flags that were given and are an operator's options. --format is its comm_format."""
    options = {name: flags[name] for name in flags.keys() & {*offered, "scale_rule"} - {"msg"}}
    if "format" in flags:
        options["comm_format"] = flags["format"]
    # All ranks of a job must read the files in the same order.
    for name in sorted(name for name in options if name.endswith("_format")):
        options[name] = parse_formats(options[name], read)
    if "algorithm" in options:
        options["algorithm"] = load_algorithm(options["algorithm"], read)
    if "send_counts" in options:
        options["send_counts"] = parse_counts(options["send_counts"], "send_counts", least=0)
    return options | ({"tile_m": parse_tile_m(options["tile_m"])} if "tile_m" in options else {})


def check_applicable(flags: Set[str], applicable: Set[str], op: str) -> None:
    """Raise if a flag was given that an operator has no use for."""
    if stray := flags - applicable:
        raise ValueError(f"{flag_name(min(stray))} does not apply to {op}")


def flag_name(name: str) -> str:
    """Write a parameter's name as its flag."""
    return f"--{name.replace('_', '-')}"


def parse_counts(text: str | None, name: str, least: int = 1) -> list[int] | None:
    """Read a list of whole numbers, such as 1,32,8192."""
    if text is None:
        return None
    if not (counts := _numbers(re.split(r"\s*,\s*|\s+", text.strip(" ,")))) or min(counts) < least:
        raise ValueError(
            f"{flag_name(name)} must be numbers from {least} such as 1,32,8192, got {text!r}"
        )
    return counts


def parse_tile_m(text: str | None) -> int | str | None:
    """Read --tile-m: the number of rows in a turn, or "vendor"."""
    if text is None or text.strip().lower() == VENDOR:
        return text and VENDOR
    if not isinstance(rows := parse_int(text), int) or rows < 1:
        raise ValueError(f"--tile-m must be a number of rows from 1, or {VENDOR}; got {text!r}")
    return rows


def parse_shape(text: str) -> tuple[int, ...]:
    """Read 48,768 or 48x768 or (48, 768)."""
    if not (lengths := _numbers(re.split(r"\s*[,xX]\s*|\s+", text.strip(" ()[],")))):
        raise ValueError(f"--shape must be lengths such as 48,768, got {text!r}")
    return tuple(lengths)


def _numbers(items: list[str]) -> list[int]:
    """Parse whole numbers, or return [] if any is invalid, such as the 096 of a typed 4,096."""
    found = [re.fullmatch(r"(0|[1-9]\d*)(?:\.0)?", item) for item in items]
    return [int(match[1]) for match in found if match] if all(found) else []

"""The values of flags that need parsing."""

from __future__ import annotations

import ast
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, TypeAlias

from mc2emu._arguments import as_typed
from mc2emu.algorithms import Algorithm
from mc2emu.files import _atomic
from mc2emu.files._rankfiles import count_files, path_of
from mc2emu.fused._call import VENDOR
from mc2emu.machines._files import machine_file
from mc2emu.study._blame import USER_MODULE

# Gives the bytes of a file that a flag names, wherever they are.
Reader: TypeAlias = Callable[[Path], bytes]
_modules_beside: list[str] = []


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


def check_apart(outputs: Iterable[Path | None], machine: str, *inputs: str | None) -> None:
    """Raise if an output file is an input too, or another output."""
    files = {path_of(name, r) for name in inputs if name for r in range(count_files(name))}
    _atomic.check_apart(filter(None, outputs), [machine_file(machine), *files])


def split_lists(given: Iterable[str] | None) -> list[str]:
    """Read a flag that may be repeated, or hold commas. Those of file.py:name:k=v,k=v stay."""
    items = (item for text in given or () for item in re.split(r",(?![^,:]*=)", text))
    return [item.strip() for item in items if item.strip()]


def parse_counts(text: str | None, name: str, least: int = 1) -> list[int] | None:
    """Read 1,32,8192."""
    if text is None:
        return None
    if not (counts := _numbers(re.split(r"\s*,\s*|\s+", text.strip(" ,")))) or min(counts) < least:
        flag = name.replace("_", "-")
        raise ValueError(f"--{flag} must be numbers from {least} such as 1,32,8192, got {text!r}")
    return counts


def parse_tile_m(text: str | None) -> int | str | None:
    """Read a turn's rows, or the word that asks for the vendor's cut."""
    if text is None or text.strip().lower() == VENDOR:
        return text and VENDOR
    if not isinstance(rows := as_typed(text), int) or rows < 1:
        raise ValueError(f"--tile-m must be a number of rows from 1, or {VENDOR}; got {text!r}")
    return rows


def parse_shape(text: str) -> tuple[int, ...]:
    """Read 48,768 or 48x768 or (48, 768)."""
    if not (lengths := _numbers(re.split(r"\s*[,xX]\s*|\s+", text.strip(" ()[],")))):
        raise ValueError(f"--shape must be lengths such as 48,768, got {text!r}")
    return tuple(lengths)


def _numbers(items: list[str]) -> list[int]:
    """Read them all, or none. A leading zero is a sign of 4,096 being meant as one number."""
    found = [re.fullmatch(r"(0|[1-9]\d*)(?:\.0)?", item) for item in items]
    return [int(match[1]) for match in found if match] if all(found) else []


def load_algorithm(spec: str, read: Reader) -> str | Algorithm:
    """Leave a built-in name as it is, and load file.py:name or file.py:name:key=value,..."""
    match = re.fullmatch(r"(.+\.py)(?::([^:]*)(?::(.*))?)?", spec)
    if not match:
        return spec
    file, name, parameters = match.groups()
    names = _execute(file, read)
    found = names.get(name or "")
    if callable(found):
        found = found(**dict(map(_parameter, parameters.split(",") if parameters else ())))
    elif found and parameters:
        raise TypeError(f"{name} in {file} is not a function, so it takes no parameters")
    if not isinstance(found, Algorithm):
        known = [key for key, value in names.items() if isinstance(value, Algorithm)]
        raise ValueError(
            f"--algorithm {spec} must name an Algorithm or a function that returns one"
            + (f", such as {file}:{known[0]}" if known else ", as in file.py:name")
        )
    return found


def _execute(file: str, read: Reader) -> dict[str, Any]:
    """Run a file as Python runs a script, whose imports are first looked for beside it."""
    path = path_of(file, 0)
    code = compile(read(path), file, "exec", dont_inherit=True)
    module = sys.modules[USER_MODULE] = types.ModuleType(USER_MODULE)
    module.__file__, folder = file, path.resolve().parent
    _atomic.protect([path])
    # Another algorithm's folder may have had a module of the same name.
    while _modules_beside:
        sys.modules.pop(_modules_beside.pop(), None)
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        exec(code, vars(module))
    finally:
        sys.path.remove(str(folder))
        sys.path.append(str(folder))  # for its later imports, without hiding a module from us
    for name in sys.modules.keys() - before:
        source = Path(getattr(sys.modules[name], "__file__", None) or "/")
        if source.is_relative_to(folder / name.partition(".")[0]) or source.parent == folder:
            _modules_beside.append(name)
            _atomic.protect([source])
    return vars(module)


def _parameter(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"a parameter is written key=value, got {text!r}")
    try:
        return key.strip(), ast.literal_eval(value.strip())
    except (ValueError, SyntaxError):
        return key.strip(), value.strip()

"""Loads a user's algorithm or format from a Python file."""

from __future__ import annotations

import ast
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from mc2emu._limits import read_small
from mc2emu.algorithms import Algorithm
from mc2emu.algorithms._msccl import is_msccl, read_msccl
from mc2emu.files import _atomic
from mc2emu.files._rankfiles import path_of
from mc2emu.formats._format import Format

# The name under which a user's file.py runs.
USER_MODULE = "mc2emu_user_module"
# Reads a file that a flag names. In an MPI job, rank 0 reads it for all ranks.
Reader: TypeAlias = Callable[[Path], bytes]
_T = TypeVar("_T")
_modules_beside: list[str] = []


def load_algorithm(spec: str, read: Reader = read_small) -> str | Algorithm:
    """Load file.py:name[:key=value,...] or file.xml, or return a built-in name as it is."""
    if is_msccl(spec):
        _atomic.protect([path_of(spec, 0)])
        return read_msccl(spec, read)
    return _load(spec, read, Algorithm, "--algorithm {} must name an Algorithm")


def load_format(spec: str, read: Reader = read_small) -> str | Format:
    """Load a format from file.py:name[:key=value,...], or return a built-in name as it is."""
    return _load(spec, read, Format, "the format {} must name a Codec, a Format")


def _load(spec: str, read: Reader, kind: type[_T], message: str) -> str | _T:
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
    if not isinstance(found, kind):
        known = [key for key, value in names.items() if isinstance(value, kind)]
        raise ValueError(
            f"{message.format(spec)} or a function that returns one"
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
    # The folder of an earlier file may have had a module of the same name.
    while _modules_beside:
        sys.modules.pop(_modules_beside.pop(), None)
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        exec(code, vars(module))
    finally:
        sys.path.remove(str(folder))
        sys.path.append(str(folder))  # for its later imports; last, so that it shadows nothing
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

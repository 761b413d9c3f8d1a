"""The values of flags that need parsing."""

from __future__ import annotations

import ast
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from mc2emu.algorithms import Algorithm
from mc2emu.study._blame import USER_MODULE
from mc2emu.study._rankfiles import path_of

# Gives the bytes of a file that a flag names, wherever they are.
Reader: TypeAlias = Callable[[Path], bytes]


def parse_shape(text: str) -> tuple[int, ...]:
    """Read 48,768 or 48x768 or (48, 768)."""
    lengths = re.split(r"\s*[,xX]\s*|\s+", text.strip(" ()[],"))
    if not all(length.isdecimal() for length in lengths):
        raise ValueError(f"--shape must be lengths such as 48,768, got {text!r}")
    return tuple(map(int, lengths))


def load_algorithm(spec: str, read: Reader) -> str | Algorithm:
    """Leave a built-in name as it is, and load file.py:name or file.py:name:key=value,..."""
    match = re.fullmatch(r"(.+\.py)(?::([^:]*)(?::(.*))?)?", spec)
    if not match:
        return spec
    file, name, parameters = match.groups()
    code = compile(read(path_of(file, 0)), file, "exec", dont_inherit=True)
    module = sys.modules[USER_MODULE] = types.ModuleType(USER_MODULE)
    module.__file__, names = file, vars(module)
    exec(code, names)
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


def _parameter(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"a parameter is written key=value, got {text!r}")
    try:
        return key.strip(), ast.literal_eval(value.strip())
    except (ValueError, SyntaxError):
        return key.strip(), value.strip()

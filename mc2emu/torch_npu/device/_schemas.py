"""Declares our functions under torch.ops.npu, from their own signatures."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

_TYPES = {"Tensor": "Tensor", "DTypeCode": "int", "Sequence[int]": "int[]"}
_TYPES |= {"Sequence[Tensor]": "Tensor[]", "list[Tensor]": "Tensor[]"}
_TYPES |= {name: name for name in ("int", "float", "bool", "str")}

# A torch Library's operators are unregistered when it is collected, so keep a reference.
_libraries: list[Any] = []


def install(functions: Mapping[str, Callable[..., Any]]) -> None:
    """Make an operator of each function."""
    _libraries.append(library := torch.library.Library("npu", "FRAGMENT"))
    for name, function in functions.items():
        library.define(name + _schema(inspect.signature(function)))
        for key in "CompositeExplicitAutograd", "Autograd":  # the function records its own gradient
            library.impl(name, function, key)


def _schema(signature: inspect.Signature) -> str:
    arguments = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        default = "" if parameter.default is parameter.empty else f"={_text(parameter.default)}"
        arguments.append(f"{_type(parameter.annotation)} {name}{default}")
    results = re.sub(r"^tuple\[(.*)\]$", r"\1", signature.return_annotation).split(", ")
    return f"({', '.join(arguments)}) -> ({', '.join(map(_type, results))})"


def _type(annotation: str) -> str:
    own = annotation.removesuffix(" | None")
    return _TYPES[own] if own == annotation else f"{_TYPES[own]}?"


def _text(default: object) -> str:
    return f'"{default}"' if isinstance(default, str) else str(default)

"""Declares the registered functions under torch.ops.npu, from their own signatures."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import torch

from mc2emu.torch_npu._registration import FUNCTIONS, Function

_TYPES = {"Tensor": "Tensor", "DTypeCode": "int", "Sequence[int]": "int[]", "None": ""}
_TYPES |= {"Sequence[Tensor]": "Tensor[]", "list[Tensor]": "Tensor[]"}
_TYPES |= {name: name for name in ("int", "float", "bool", "str")}

# A torch Library's operators are unregistered when it is collected, so keep a reference.
_libraries: list[Any] = []


def install() -> None:
    """Make an operator of each function. torch's tracers see it as one node."""
    _libraries.append(library := torch.library.Library("npu", "FRAGMENT"))
    for name, function in FUNCTIONS.items():
        library.define(name + _schema(function))
        function.operator = operator = getattr(torch.ops.npu, name).default
        library.impl(name, partial(function.run, True), "CompositeExplicitAutograd")
        library.impl(name, partial(function.with_gradient, partial(_plainly, operator)), "Autograd")
        torch.library.register_fake(operator, function.empty_results, lib=library)


def _plainly(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*args, **kwargs)


def _schema(function: Function) -> str:
    arguments, written = [], {name: f"Tensor({name}_!)" for name in function.writes}
    for name, parameter in function.signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        default = "" if parameter.default is parameter.empty else f"={_text(parameter.default)}"
        arguments.append(f"{written.get(name) or _type(parameter.annotation)} {name}{default}")
    results = re.sub(r"^tuple\[(.*)\]$", r"\1", function.signature.return_annotation).split(", ")
    types = list(map(_type, results))
    if written and types == ["Tensor"]:  # it returns what it has written to
        types = [written[function.writes[0]]]
    return f"({', '.join(arguments)}) -> ({', '.join(types)})"


def _type(annotation: str) -> str:
    own = annotation.removesuffix(" | None")
    return _TYPES[own] if own == annotation else f"{_TYPES[own]}?"


def _text(default: object) -> str:
    return f'"{default}"' if isinstance(default, str) else str(default)

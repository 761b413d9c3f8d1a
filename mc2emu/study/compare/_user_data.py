"""The data that a user brings to a comparison."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mc2emu.calls._call import Operator
from mc2emu.calls._workload import as_operand
from mc2emu.files._rankfiles import path_of
from mc2emu.formats._dtypes import BFLOAT16, kernel_input, plain_dtype
from mc2emu.formats._format import Encoding, distinct_name
from mc2emu.formats._layout import as_shape
from mc2emu.formats._tensor import QuantizedTensor, Tensor, as_tensor
from mc2emu.npu._operands import operand_kind
from mc2emu.study._inputs import read_ranks


class UserData(NamedTuple):
    """Each rank's tensors by argument (input, a or b), and the type and sizes that they imply."""

    tensors: dict[str, Sequence[Tensor]]
    kind: Encoding  # of a collective's input, or of the operands
    lengths: dict[str, int]  # the sizes that the data determines
    shape: tuple[int, ...] | None = None  # if the operator takes one

    @property
    def ranks(self) -> int | None:
        """The number of ranks that the data is for."""
        return min(map(len, self.tensors.values()), default=None)


def read_user_data(operator: Operator, arguments: Mapping[str, Any]) -> UserData:
    """Read whichever of `input`, `a` and `b` are given."""
    roles = [role for role in ("input", "a", "b") if arguments[role] is not None]
    if roles not in ([], ["input"], ["a", "b"]):
        raise ValueError(f"give input, or both a and b, or none of them; got {' and '.join(roles)}")
    spec, sizes = arguments["dtype"], operator.workload.usual
    multiplies, row = "k" in sizes, operator.workload.row_size(operator)
    kind = None
    if spec is not None:
        kind = operand_kind(spec, "dtype") if multiplies else plain_dtype(spec, "dtype")
    if not roles:
        return UserData({}, BFLOAT16 if kind is None else kind, {})

    tensors = {role: _tensors(role, arguments) for role in roles}
    first = tensors[roles[0]][0]
    own = first.format if isinstance(first, QuantizedTensor) else first.dtype
    lengths = {"m": math.prod(first.shape[:-1])} if "m" in sizes else {}
    if roles == ["input"]:
        # A product's type says nothing of its operands'.
        natural = BFLOAT16 if multiplies and row == "n" else own
        shape = first.shape if "shape" in sizes else None
        return UserData(
            tensors, natural if kind is None else kind, lengths | {row: first.shape[-1]}, shape
        )
    b, k = tensors["b"][0], first.shape[-1]
    rows_first = b.shape[::-1] if isinstance(b, QuantizedTensor) else b.shape
    if len(b.shape) != 2 or rows_first[0] != k:
        raise ValueError(
            f"a is {first.shape}, so b must be ({k}, n), or (n, {k}) if quantized; got {b.shape}"
        )
    if (b.format if isinstance(b, QuantizedTensor) else b.dtype) != own:
        raise ValueError(f"a is {distinct_name(own)}, and compare needs b to be the same")
    return UserData(tensors, operand_kind(own, "a"), lengths | {"k": k, "n": rows_first[1]})


def _tensors(role: str, arguments: Mapping[str, Any]) -> Sequence[Tensor]:
    source = arguments[role]
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        raw = path_of(name, 0).suffix.lower() == ".bin"
        shape = as_shape(arguments["shape"]) if raw and arguments["shape"] is not None else None
        source = read_ranks(name, shape, arguments["dtype"])
    tensors = [_usable(role, x) for x in source]
    shapes = list(dict.fromkeys(x.shape for x in tensors))
    if len(shapes) != 1 or not shapes[0] or not math.prod(shapes[0]):
        raise ValueError(f"{role} must have one shape on all ranks, with elements; got {shapes}")
    return tensors


def _usable(role: str, x: Tensor) -> Tensor:
    if role == "input" and isinstance(x, QuantizedTensor):
        raise ValueError(f"input is {x.format} already; to compare formats, give plain values")
    return kernel_input(x, role) if role == "input" else as_operand(as_tensor(x))

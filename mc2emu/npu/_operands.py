"""Checks of the Cube's operands, and of the bias and scale vectors that go with them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from numpy.typing import ArrayLike

from mc2emu._arguments import check_bool
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import (
    FLOAT32,
    PLAIN_DTYPES,
    Array,
    DType,
    contiguous,
    kernel_input,
    parse_dtype,
)
from mc2emu.formats._format import NPU_DTYPE_NAMES, Encoding, EncodingLike, Format, parse_encoding
from mc2emu.formats._layout import element_size
from mc2emu.formats._tensor import QuantizedTensor, Tensor

_DTYPES = (*(dtype.name for dtype in PLAIN_DTYPES), *NPU_DTYPE_NAMES)
# 131072 products of -128 and -128 would overflow int32.
_LONGEST_INTEGER_K = 131071


def operand_kind(spec: EncodingLike, argument: str) -> Encoding:
    """Return the dtype or format that an operand has. Here "int8" is the dtype."""
    dtype = None if isinstance(spec, Format) else parse_dtype(spec)
    if dtype is None:
        return parse_encoding(spec, argument)
    if dtype.name not in _DTYPES:
        raise TypeError(f"{argument} must be quantized or one of {', '.join(_DTYPES)}, got {dtype}")
    return dtype


def is_integer(kind: Encoding) -> bool:
    """Tell whether an operand holds plain integers, with no scales."""
    return not isinstance(kind, Format) and kind.name in ("int8", "int4")


def check_operand_kinds(a: Encoding, b: Encoding, k: int, options: Mapping[str, Any]) -> None:
    """Raise unless the Cube can multiply operands of these dtypes or formats."""
    antiquant = [options.get(f"antiquant_{name}") is not None for name in ("scale", "offset")]
    float_weights = antiquant[0] and element_size(b) < 2 <= element_size(a)
    weight_only = float_weights or (is_integer(b) and not is_integer(a))
    if (any(antiquant) or options.get("antiquant_group_size")) and not weight_only:
        raise ValueError(
            "the antiquant options are for a float a with int8, int4 or low-bit float weights, "
            f"got {a} and {b}"
        )
    if is_integer(a) and not is_integer(b):
        raise TypeError(f"a is {a}, so b must be int8 or int4 too, got {b}")
    if is_integer(a) and k > _LONGEST_INTEGER_K:
        raise ValueError(f"K is {k}, but int32 sums of {a} allow at most {_LONGEST_INTEGER_K}")
    if weight_only and (isinstance(a, Format) or a not in PLAIN_DTYPES):
        raise TypeError(f"{b} weights need a float32, float16, bfloat16 or int8 a, got {a}")


def is_transposed(b: Encoding, options: Mapping[str, Any]) -> bool:
    """Tell whether b is given as (n, k)."""
    flag = options.get("transpose_b")
    if flag is None:
        return isinstance(b, Format)
    if not check_bool(flag, "transpose_b") and isinstance(b, Format):
        raise ValueError(
            "a quantized b is grouped along K and so is (n, k); transpose_b cannot be False"
        )
    return bool(flag)


class Accumulation(NamedTuple):
    """How products are added up: "int32", "cube", or by BLAS in "float32" or "float64"."""

    name: str
    block: int  # the products that the Cube adds between two roundings

    @property
    def has_undefined_bits(self) -> bool:
        """Whether the sums are BLAS's in float32, whose order depends on the host."""
        return self.name == "float32"


def accumulation_of(a: Encoding, b: Encoding, options: Mapping[str, Any]) -> Accumulation:
    """Return how operands of these dtypes or formats are multiplied."""
    name = spec = "cube" if options.get("accumulate") is None else options["accumulate"]
    if not (isinstance(spec, str) and spec == "cube"):
        name = getattr(parse_dtype(spec), "name", None)
        if name not in ("float32", "float64"):
            raise ValueError(f"accumulate must be cube, float32 or float64, got {spec!r}")
    wide = any(not isinstance(kind, Format) and kind.name == "float32" for kind in (a, b))
    return Accumulation("int32" if is_integer(a) else name, 4 if wide else 16)


def is_plain(x: Tensor, dtypes: Sequence[DType]) -> TypeGuard[Array]:
    """Tell whether an operand has one of these dtypes, and can be read where it is."""
    return not isinstance(x, QuantizedTensor) and x.dtype in dtypes and x.flags.aligned


def values_of(x: Tensor) -> Array:
    """Decode an operand to float32. A transposed array stays transposed, which is faster."""
    if isinstance(x, QuantizedTensor):
        return x.dequantize()
    if x.ndim == 2 and x.strides[0] == x.itemsize != x.strides[1]:
        return values_of(x.T).T
    return convert(kernel_input(x, "an operand"), FLOAT32)


def floats(x: ArrayLike, argument: str, *shapes: tuple[int, ...]) -> Array:
    """Return real numbers as float32, reshaped as `shaped` does."""
    return convert(kernel_input(shaped(x, argument, *shapes), argument), FLOAT32)


def check_leading(axes: tuple[int, ...], argument: str, leading: tuple[int, ...]) -> None:
    """Raise if rows are laid out as (s, b) where those of a are (b, s)."""
    found, wanted = ([length for length in shape if length != 1] for shape in (axes, leading))
    if len(found) > 1 and len(leading) > 1 and found != wanted:
        raise ValueError(f"{argument} has the leading axes {axes}, but a has {leading}")


def shaped(x: ArrayLike, argument: str, *shapes: tuple[int, ...]) -> Array:
    """Reshape `x` to the first of `shapes` with the same size and row length, or raise."""
    array = contiguous(x)
    for shape in shapes:
        if array.size == math.prod(shape) and shape[-1] in (1, *array.shape[-1:]):
            return array.reshape(shape)
    wanted = " or ".join(map(str, dict.fromkeys(shapes)))
    raise ValueError(f"{argument} must have shape {wanted}, got {array.shape}")

"""Format, the description of a quantized format, and the parsing of format names."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import NamedTuple, TypeAlias, TypeGuard

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from mc2emu._arguments import number_above, one_of, whole_number
from mc2emu.formats._dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    PLAIN_DTYPES,
    UINT8,
    DType,
    parse_dtype,
)


class Element(NamedTuple):
    """An element type."""

    bits: int
    limit: float  # the default magnitude that a group's largest value is scaled to
    largest: float
    storage: DType  # the dtype of QuantizedTensor.data
    dtype_name: str  # the dtype of an unpacked array, with one element per byte
    offset: str | None = None  # what a group has beside its scale: "zero point" or "minimum"


class Scale(NamedTuple):
    """A scale type."""

    storage: DType
    pattern: str  # the format's name, with {} for the element's name
    group: int  # the default group size


_NPU_ELEMENTS = {
    "int8": Element(8, 127, 127, np.dtype(np.int8), "int8"),
    "fp8_e4m3": Element(8, 448, 448, np.dtype(ml_dtypes.float8_e4m3fn), "float8_e4m3fn"),
    "fp8_e5m2": Element(8, 57344, 57344, np.dtype(ml_dtypes.float8_e5m2), "float8_e5m2"),
    # HiFloat8 keeps three mantissa bits only below 16.
    "hif8": Element(8, 15, 32768, UINT8, "hifloat8"),
    "fp4_e2m1": Element(4, 6, 6, UINT8, "float4_e2m1fn"),
    "fp4_e1m2": Element(4, 1.75, 1.75, UINT8, "float4_e1m2"),
    "int4": Element(4, 7, 7, UINT8, "int4"),
}
ELEMENTS = _NPU_ELEMENTS | {
    name: Element(bits, largest, largest, UINT8, name, offset)
    for bits in range(2, 9)
    for name, largest, offset in [
        (f"int{bits}", 2 ** (bits - 1) - 1, None),
        (f"uint{bits}", 2**bits - 1, "zero point"),
        (f"uint{bits}min", 2**bits - 1, "minimum"),
    ]
    if name not in _NPU_ELEMENTS
}
SCALES = {
    "float32": Scale(FLOAT32, "{}", 128),
    "e8m0": Scale(np.dtype(ml_dtypes.float8_e8m0fnu), "mx{}", 32),
    "float16": Scale(FLOAT16, "{}_fp16", 128),
    "bfloat16": Scale(BFLOAT16, "{}_bf16", 128),
    "e4m3": Scale(np.dtype(ml_dtypes.float8_e4m3fn), "{}_e4m3", 128),
}
NPU_DTYPE_NAMES = tuple(element.dtype_name for element in _NPU_ELEMENTS.values())
FORMAT_NAMES = tuple(prefix + name for prefix in ("", "mx") for name in _NPU_ELEMENTS)
GROUPS = tuple(2**power for power in range(3, 11))
_SCALE_RULES = ("floor", "ceil")
_ROUNDINGS = ("nearest", "stochastic")

_ELEMENT_NAMES = {
    **{name: name for name in ELEMENTS},
    **{name.partition("_")[2]: name for name in ELEMENTS if "_" in name},
    **{element.dtype_name: name for name, element in ELEMENTS.items()},
    "fp8": "fp8_e4m3",
    "e4m3fn": "fp8_e4m3",
    "fp4": "fp4_e2m1",
}
_SCALE_NAMES = {
    **{name: name for name in SCALES},
    **{scale.storage.name: name for name, scale in SCALES.items()},
    **{"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8_e4m3": "e4m3"},
}
_NVFP4 = "fp4_e2m1", "e4m3"


class _Stem(NamedTuple):
    """The part of a format's name before its suffixes."""

    element: str
    scale: str
    group: int


# Later entries win: fp8_e4m3 is the element with float32 scales, not fp8 with e4m3 scales.
_STEMS = {
    pattern.format(spelling): _Stem(element, scale, SCALES[scale].group)
    for pattern, scale in [
        *((f"{{}}_{name}", scale) for name, scale in _SCALE_NAMES.items() if scale != "e8m0"),
        *((about.pattern, scale) for scale, about in reversed(SCALES.items())),
    ]
    for spelling, element in _ELEMENT_NAMES.items()
} | {"nvfp4": _Stem(*_NVFP4, 16)}
_NUMBER = r"(\d+(?:\.\d+)?(?:e[+-]?\d+)?)"
_NAME = re.compile(rf"(\w+?)(?:_g(\d+))?(?:_max{_NUMBER})?(?:_ts{_NUMBER})?(_sr)?")


@dataclass(frozen=True, init=False, repr=False)
class Format:
    """Elements of one type, with one scale for each group of them along the last axis.

    Attributes:
        element: int2 to int8, fp8_e4m3, fp8_e5m2, hif8, fp4_e2m1 or fp4_e1m2. The asymmetric
            ones are uint2 to uint8, whose groups also have a whole zero point, and uint2min to
            uint8min, whose groups have their minimum instead.
        scale: float32, float16, bfloat16, e4m3 or e8m0.
        group: A power of two from 8 to 1024.
        limit: The magnitude that a group's largest value is scaled to. By default the element
            type's largest value, but 15 for HiFloat8.
        tensor_scale: A constant that multiplies every e4m3 scale. By default it is None: each
            tensor has its own, from its largest magnitude, as in NVFP4. It is 1 for other scales.
        rounding: How elements round: "nearest" or "stochastic".

    >>> Format("int4", "float32", 64).name
    'int4_g64'
    >>> Format("hif8", "e8m0", 32, limit=224).name
    'mxhif8_max224'
    >>> Format("uint4", "float16", 32, rounding="stochastic").name
    'uint4_fp16_g32_sr'
    """

    element: str
    scale: str
    group: int
    limit: float
    tensor_scale: float | None
    rounding: str

    def __init__(
        self,
        element: DTypeLike,
        scale: DTypeLike,
        group: int,
        limit: float | None = None,
        *,
        tensor_scale: float | None = None,
        rounding: str = _ROUNDINGS[0],
    ) -> None:
        element = _canonical(element, _ELEMENT_NAMES, "element")
        scale, kind = _canonical(scale, _SCALE_NAMES, "scale"), ELEMENTS[element]
        if whole_number(group, "group", GROUPS[0]) not in GROUPS:
            raise ValueError(f"group must be a power of two from 8 to 1024, got {group!r}")
        if limit is None:
            limit = kind.limit
        elif not 1 <= number_above(limit, "limit", 0) <= kind.largest:
            raise ValueError(f"limit must be from 1 to {kind.largest} for {element}, got {limit!r}")
        if kind.offset and scale == "e8m0":
            raise ValueError(f"the scale of {element} cannot be e8m0, which holds no {kind.offset}")
        if tensor_scale is not None:
            tensor_scale = float(
                np.float32(number_above(tensor_scale, "tensor_scale", 1e-30, 1e30))
            )
        if scale != "e4m3":
            if tensor_scale not in (None, 1):
                raise ValueError(f"tensor_scale is for e4m3 scales, not {scale}")
            tensor_scale = 1.0
        limit, rounding = float(np.float32(limit)), one_of(rounding, "rounding", _ROUNDINGS)
        self._fill(element, scale, int(group), limit, tensor_scale, rounding)

    @property
    def name(self) -> str:
        """The canonical name, which is accepted wherever a format is."""
        name = SCALES[self.scale].pattern.format(self.element)
        name = "nvfp4" if (self.element, self.scale) == _NVFP4 else name
        if self.group != _STEMS[name].group:
            name += f"_g{self.group}"
        if self.limit != ELEMENTS[self.element].limit:
            name += f"_max{_format_number(self.limit)}"
        if self.scale == "e4m3" and self.tensor_scale is not None:
            name += f"_ts{_format_number(self.tensor_scale)}"
        return f"{name}_sr" if is_stochastic(self) else name

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        shown = ["element", "scale", "group", "limit"]
        if self.scale == "e4m3" and self.tensor_scale is not None:
            shown.append("tensor_scale")
        if is_stochastic(self):
            shown.append("rounding")
        return f"Format({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def _fill(self, *values: object) -> None:
        for each, value in zip(fields(self), values, strict=True):
            object.__setattr__(self, each.name, value)


# How a tensor is stored: in a quantized format, or as a plain dtype.
Encoding: TypeAlias = Format | DType
EncodingLike: TypeAlias = Format | DTypeLike


def parse_encoding(spec: EncodingLike, argument: str) -> Encoding:
    """Return the format or plain dtype that `spec` names, or raise an error about `argument`."""
    if isinstance(spec, Format):
        return spec
    dtype = parse_dtype(spec)
    if dtype is not None and dtype in PLAIN_DTYPES:
        return dtype
    if not isinstance(spec, str) and dtype is None:
        raise TypeError(f"{argument} must be a name, a Format or a dtype, got {spec!r}")
    try:
        return _parse_name(str(spec if dtype is None else dtype).lower())
    except ValueError as error:
        raise ValueError(f"{argument} {spec!r} is not a format: {error}") from None


def distinct_name(encoding: Encoding) -> str:
    """Name an encoding unambiguously: the format int8 becomes int8_g128, unlike the dtype."""
    if isinstance(encoding, Format) and parse_dtype(str(encoding)) is not None:
        return f"{encoding}_g{encoding.group}"
    return str(encoding)


def parse_format(spec: str | Format, rounding: str | None = None) -> Format:
    """Return the quantized format that `spec` names, with another rounding if one is given."""
    encoding = parse_encoding(spec, "format")
    if not isinstance(encoding, Format):
        raise ValueError(f"format {spec!r} is plain; use one of {', '.join(FORMAT_NAMES)}")
    if rounding is None or one_of(rounding, "rounding", _ROUNDINGS) == encoding.rounding:
        return encoding
    if encoding.element not in ELEMENTS:
        raise ValueError(f"rounding does not apply to {encoding}, whose encode function decides it")
    return replace(encoding, rounding=rounding)


def is_stochastic(encoding: object) -> bool:
    """Tell whether an encoding rounds at random."""
    return isinstance(encoding, Format) and encoding.rounding == "stochastic"


def has_tensor_scale(encoding: object) -> TypeGuard[Format]:
    """Tell whether each tensor in this encoding has a tensor scale of its own."""
    return isinstance(encoding, Format) and encoding.tensor_scale is None


def element_dtype_name(encoding: Encoding) -> str:
    """Return the dtype name of an encoding's elements; uint8 for a codec."""
    if not isinstance(encoding, Format):
        return encoding.name
    return ELEMENTS.get(encoding.element, ELEMENTS["uint8"]).dtype_name


def parse_scale_rule(rule: str | None) -> str:
    """Return the scale rule that `rule` names."""
    return _SCALE_RULES[0] if rule is None else one_of(rule, "scale_rule", _SCALE_RULES)


@lru_cache(maxsize=256)
def _parse_name(name: str) -> Format:
    match = _NAME.fullmatch(name)
    if not match or match[1] not in _STEMS:
        raise ValueError(
            f"use one of {', '.join(FORMAT_NAMES)}, nvfp4, or a name such as uint6_fp16_g32"
        )
    stem, group, limit, tensor_scale, stochastic = match.groups()
    element, scale, default_group = _STEMS[stem]
    return Format(
        element,
        scale,
        int(group or default_group),
        float(limit) if limit else None,
        tensor_scale=float(tensor_scale) if tensor_scale else None,
        rounding="stochastic" if stochastic else "nearest",
    )


def _format_number(number: float) -> str:
    return np.format_float_positional(np.float32(number), trim="-")


def _canonical(spec: DTypeLike, names: dict[str, str], argument: str) -> str:
    name = spec.lower() if isinstance(spec, str) else str(parse_dtype(spec))
    if name not in names:
        choices = ", ".join(dict.fromkeys(names.values()))
        raise ValueError(f"{argument} must be one of {choices}, got {spec!r}")
    return names[name]


# MoE's formats that no Format describes: one scale for a row, and one for 8 elements.
TOKEN_FORMATS = {f"token_{element}": element for element in ("int8", "fp8_e4m3", "fp8_e5m2")}
COMBINE_INT8 = "combine_int8"
ROW_FORMATS = (*TOKEN_FORMATS, COMBINE_INT8)

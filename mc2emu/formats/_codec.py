"""Codec: a user-defined format, given as an encode and a decode function."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

from mc2emu._arguments import number_above, whole_number
from mc2emu.formats._dtypes import FLOAT32, Array, Bytes, as_array, contiguous, describe
from mc2emu.formats._format import Format, parse_encoding

_MAX_GROUP = 1 << 20  # elements; a group may take 8 times as many bytes
_MOE_FORMAT_NAMES = "combine_int8", "token_int8", "token_fp8_e4m3", "token_fp8_e5m2"


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Codec(Format):
    """A user-defined format, accepted wherever a `Format` is.

    Attributes:
        name: Its name in reports and files.
        group: How many elements along the last axis are encoded together. A row's last group is
            padded with zeros.
        nbytes: The size of an encoded group in bytes, including any scales.
        encode: Maps float32 (groups, group) to uint8 (groups, nbytes). It may be called with any
            number of groups, from any thread, and must encode each group independently.
        decode: Maps uint8 (groups, nbytes) back to float32 (groups, group).
        cost: The NPU's vector instructions per element, to encode and to decode. If it is None,
            predictions assume the built-in formats' (4, 2), and report that assumption.

    >>> half = Codec("half", group=1, nbytes=2, encode=lambda x: x.astype("f2").view("u1"),
    ...              decode=lambda data: data.view("f2"))
    >>> from mc2emu import quantize
    >>> quantize([0.1, 3.0], half).dequantize()
    array([0.09997559, 3.        ], dtype=float32)
    """

    _name: str
    nbytes: int
    encode: Callable[[Array], Any]
    decode: Callable[[Array], Any]
    cost: tuple[float, ...] | None

    def __init__(
        self,
        name: str,
        group: int,
        nbytes: int,
        encode: Callable[[Array], Any],
        decode: Callable[[Array], Any],
        *,
        cost: Sequence[float] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"a codec's name must be a non-empty string, got {name!r}")
        for argument, function in ("encode", encode), ("decode", decode):
            if not callable(function):
                raise TypeError(f"{argument} must be a function of an array, got {function!r}")
        if cost is not None:
            if np.shape(cost) != (2,):
                raise ValueError(f"cost must be two numbers, to encode and to decode; got {cost!r}")
            cost = tuple(number_above(x, "each entry of cost", 0, 1e9) for x in cost)
        group = whole_number(group, "group", 1, _MAX_GROUP)
        nbytes = whole_number(nbytes, "nbytes", 1, 8 * _MAX_GROUP)
        self._fill("", "", group, math.inf, 1.0, "nearest", name, nbytes, encode, decode, cost)

    @property
    def name(self) -> str:
        """The name passed to the constructor."""
        return self._name

    def __str__(self) -> str:
        """The name, prefixed with "codec" if a built-in format or a dtype has the same one."""
        with suppress(ValueError):
            if self.name.lower() in _MOE_FORMAT_NAMES or parse_encoding(self.name, "") is not None:
                return f"codec {self.name}"
        return self.name

    def __repr__(self) -> str:
        return f"<Codec {self.name}, {self.group} elements in {self.nbytes} bytes>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Codec) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((self.name, self.group, self.nbytes))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _identity(self) -> tuple[object, ...]:
        return self.name, self.group, self.nbytes, self.encode, self.decode, self.cost


def encode_groups(codec: Codec, groups: Array) -> Bytes:
    """Call a codec's encode function, and check its result."""
    data = _call_checked(codec, "encode", groups, codec.nbytes)
    if data.dtype != np.uint8:
        raise ValueError(f"codec {codec.name}: encode must return uint8, got {data.dtype}")
    return contiguous(data)


def decode_groups(codec: Codec, data: Bytes) -> Array:
    """Call a codec's decode function, check its result, and convert it to float32."""
    groups = _call_checked(codec, "decode", data, codec.group)
    if not np.can_cast(groups.dtype, FLOAT32, "same_kind"):
        raise ValueError(f"codec {codec.name}: decode must return float32, got {groups.dtype}")
    with np.errstate(over="ignore"):
        return groups.astype(FLOAT32, order="C", copy=False)


def fingerprints(*encodings: object) -> str | None:
    """Return the fingerprints of the codecs among `encodings`, or None if there are none."""
    codecs = (x for x in encodings if isinstance(x, Codec))
    return ", ".join(dict.fromkeys(map(_fingerprint, codecs))) or None


@lru_cache(maxsize=64)
def _fingerprint(codec: Codec) -> str:
    """Identify a codec across processes, by its name, its sizes and its output on a fixed input.

    The output is left out if the codec encodes at random.
    """
    rng, rows = np.random.Generator(np.random.PCG64(0)), max(2048 // codec.group, 4)
    # Short mantissas keep most arithmetic exact, so that different CPUs agree.
    sums = rng.bit_generator.random_raw((2, rows, codec.group)) % 512
    exponents = np.arange(rows)[:, None] % 4 * 3 - 12
    probe = np.ldexp(sums.sum(axis=0).astype(FLOAT32) - 511, exponents)
    data, digest = encode_groups(codec, probe), hashlib.blake2b(digest_size=4)
    values = decode_groups(codec, data)
    if np.array_equal(data, encode_groups(codec, probe)):
        digest.update(data.tobytes() + values.tobytes())
    return f"{codec.name} ({codec.group} in {codec.nbytes} bytes, #{digest.hexdigest()})"


def _call_checked(codec: Codec, role: str, groups: Array, width: int) -> Array:
    wanted = len(groups), width
    if not len(groups):
        return np.empty(wanted, np.uint8)
    try:
        result = getattr(codec, role)(groups.copy())
    except Exception as error:
        raise ValueError(f"codec {codec.name}: {role} raised {error!r}") from error
    if (shape := getattr(result, "shape", None)) is None or tuple(shape) != wanted:
        raise ValueError(
            f"codec {codec.name}: {role} must return an array of shape {wanted} for one of shape "
            f"{groups.shape}, got {describe(result) if shape is None else tuple(shape)}"
        )
    return as_array(result)

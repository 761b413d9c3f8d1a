"""Fixpipe, one element at a time. It assumes a valid call, and checks nothing."""

from __future__ import annotations

import itertools
import math
import struct
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mc2emu.formats._dtypes import BFLOAT16, DType

_LARGEST = {"float16": 65504, "bfloat16": 2**128 - 2**120, "float32": 2**128 - 2**104}


@np.errstate(all="ignore")
def fixpipe(
    src: ArrayLike,
    params: Any,
    *,
    layout: str = "ROW_MAJOR",
    to: str = "GM",
    deq_tensor: ArrayLike | None = None,
    vector_relu: ArrayLike | None = None,
    clip_max: float | None = None,
    saturate: bool = True,
    out: Any = None,
) -> Any:
    """Return the destination, or with `to="UB"` the two vector cores' destinations."""
    p, l0c, layout, to_ub = params, np.ravel(src), layout.upper(), to.upper() == "UB"
    v220 = not hasattr(p, "dual_dst_ctl")
    words = [p.deq_scalar] if deq_tensor is None else np.ravel(deq_tensor).tolist()
    dtype = _result_dtype(p.quant_pre, l0c.dtype, words)
    matrices = p.dn_num if layout == "COLUMN_MAJOR" else p.nd_num
    slopes = [None] * p.n_size if vector_relu is None else np.ravel(vector_relu).tolist()

    written: list[dict[int, Any]] = [{}, {}]
    for h, m, n in itertools.product(range(matrices), range(p.m_size), range(p.n_size)):
        x, word = l0c[_source(p, layout, v220, h, m, n)], words[0 if deq_tensor is None else n]
        if p.quant_pre == "NoQuant":
            y = 0 if x < 0 and _relu(p) == "NORMAL_RELU" else x
        else:
            t = _product(x, p, v220, word, slopes[n])
            y = _byte(t, word) if dtype.itemsize == 1 else _float(t, dtype, saturate)
            if clip_max is not None and float(y) > float(limit := np.float32(clip_max)):
                y = limit if dtype.itemsize > 1 else int(limit)
        core, row, column, columns = _share(p, m, n) if to_ub else (0, m, n, p.n_size)
        written[core][_target(p, layout, v220, dtype, h, row, column, columns)] = y

    buffers = []
    for target, cells in zip((out or (None, None)) if to_ub else [out], written, strict=False):
        buffer = np.zeros(max(cells, default=-1) + 1, dtype) if target is None else target
        for offset, y in cells.items():
            buffer.flat[offset] = np.array(y).astype(buffer.dtype)
        buffers.append(buffer)
    return tuple(buffers) if to_ub else buffers[0]


def _result_dtype(mode: str, source: DType, words: list[int]) -> DType:
    if mode == "NoQuant":
        return source.newbyteorder("=")
    if "8" in mode:
        return np.dtype(np.int8 if all(_bits(word, 46, 46) for word in words) else np.uint8)
    if "BF16" in mode:
        return BFLOAT16
    return np.dtype(np.float16 if "F16" in mode else np.float32)


def _relu(p: Any) -> str:
    mode: str = getattr(p, "pre_relu_mode", "NO_RELU")
    return "NORMAL_RELU" if mode == "NO_RELU" and p.relu_en else mode


def _product(x: Any, p: Any, v220: bool, word: int, slope: float | None) -> float:
    cast = p.quant_pre in ("F322F16", "F322BF16")
    if v220 and isinstance(x, np.int32) and _bits(word, 36, 36):
        x = min(max(int(x) // 2 ** (_bits(word, 32, 35) + 1), -32768), 32767)
    multiplier = 1.0 if cast else _scale(word)
    if x < 0 and _relu(p) == "NORMAL_RELU":
        return 0.0
    if x < 0 and _relu(p) == "SCALAR_RELU":
        multiplier = _scale(p.relu_scalar)
    if x < 0 and slope is not None:
        multiplier = _scale(int(np.float32(slope).view(np.uint32)))
    return float(np.float32(x) * np.float32(multiplier))


def _byte(t: float, word: int) -> int:
    offset = _bits(word, 37, 45)
    y = 0 if math.isnan(t) else round(min(max(t, -256), 255))
    y += offset - 512 if offset > 255 else offset
    return min(max(y, -128), 127) if _bits(word, 46, 46) else min(max(y, 0), 255)


def _float(t: float, dtype: DType, saturate: bool) -> float:
    y = float(np.float32(t).astype(dtype))
    if saturate and not math.isfinite(y):
        return 0.0 if math.isnan(y) else math.copysign(_LARGEST[dtype.name], y)
    return y


def _scale(word: int) -> float:
    return float(struct.unpack("f", struct.pack("I", _bits(word, 13, 31) * 2**13))[0])


def _bits(word: int, lowest: int, highest: int) -> int:
    return int(word % 2 ** (highest + 1) // 2**lowest)


def _source(p: Any, layout: str, v220: bool, h: int, m: int, n: int) -> int:
    if layout == "COLUMN_MAJOR":
        row = h * p.src_nz_matrix_stride + m * p.src_nz_c0_stride
    else:
        row = h * p.src_nd_stride * (16 if v220 else 1) + m
    return int((row + n // 16 * p.src_stride) * 16 + n % 16)


def _share(p: Any, m: int, n: int) -> tuple[int, int, int, int]:
    """Return the vector core that gets an element, its row and column there, and the columns."""
    if p.dual_dst_ctl == 1:
        core, row = divmod(m, p.m_size // 2)
        return core, row, n, p.n_size
    if p.dual_dst_ctl == 2:
        core, column = divmod(n, p.n_size // 2)
        return core, m, column, p.n_size // 2
    return p.sub_block_id, m, n, p.n_size


def _target(
    p: Any, layout: str, v220: bool, dtype: DType, h: int, m: int, n: int, columns: int
) -> int:
    if layout == "ROW_MAJOR":
        return int(h * p.dst_nd_stride + m * p.dst_stride + n)
    if layout == "COLUMN_MAJOR":
        return int(h * p.dst_dn_matrix_stride + n * p.dst_stride + m)
    stride = p.dst_stride * 32 // dtype.itemsize if v220 else p.dst_stride
    if p.is_channel_split:
        return int(n // 8 * stride + m * 8 + n % 8)
    if dtype.itemsize > 1:
        return int(n // 16 * stride + m * 16 + n % 16)
    merged = n < columns // 32 * 32
    return int(n // 32 * stride + m * (32 if merged else 16) + n % 32)

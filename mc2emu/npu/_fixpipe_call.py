"""The Fixpipe instruction: reads an accumulator, converts it, and writes it in a layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mc2emu._arguments import check_bool, number_above, whole_number
from mc2emu._memory import require_memory
from mc2emu.formats._dtypes import Array, contiguous, describe
from mc2emu.npu._fixpipe import largest, scaled, shift_to_int16, to_bytes, to_floats
from mc2emu.npu._fixpipe_layout import C0, destination_offsets, source_offsets
from mc2emu.npu._fixpipe_move import Move
from mc2emu.npu._fixpipe_params import FixpipeParamsArch3510, FixpipeParamsV220
from mc2emu.npu._operands import floats, shaped
from mc2emu.npu._scale_word import ScaleFields, multipliers, scale_word, unpack


class _Write(NamedTuple):
    buffer: Array
    offsets: Array
    values: Array


@np.errstate(all="ignore")
def fixpipe(
    src: ArrayLike,
    params: FixpipeParamsV220 | FixpipeParamsArch3510,
    *,
    layout: str = "ROW_MAJOR",
    to: str = "GM",
    deq_tensor: ArrayLike | None = None,
    vector_relu: ArrayLike | None = None,
    clip_max: float | None = None,
    saturate: bool = True,
    out: Array | Sequence[Array | None] | None = None,
) -> Any:
    """Move a float32 or int32 accumulator out of L0C, where it lies in NZ order.

    Returns `out`, whose unwritten elements keep their values, or else a new flat array, just long
    enough and with zeros there. [NPU] marks what Ascend's source or manuals say.

    Args:
        src: L0C's content: flat, or any shape (..., 16).
        params: Its type chooses architecture 2201 or 3510.
        layout: Or "NZ" or "COLUMN_MAJOR": the `format` of the vendor's FixpipeConfig.
        to: Or "L1", or "UB" for isToUB. With "UB", `out` and the result are pairs, one array for
            each vector core.
        deq_tensor: `n_size` scale words, for the modes that begin with V.
        vector_relu: `n_size` floats for VECTOR_RELU; the header's field is their address.
        clip_max: The bound of CLIP_RELU, in the result's units; an integer for 8-bit results.
        saturate: A float result stops at the largest finite value, and NaN gives 0. False lets
            infinity and NaN through, as CTRL[48] = 1 does [NPU], and as the fused operators do.
        out: An array of any shape, indexed in C order. A new 8-bit result is int8 if every word is
            signed, else uint8. An `out` of either type gets the same bytes.

    Layouts [NPU]. Column n of row m in matrix h is read at the element offset
    16 * (h * G + (n // 16) * src_stride + m * r) + n % 16. r is 1, or src_nz_c0_stride by columns.

        layout        G                            written at
        ROW_MAJOR     src_nd_stride (V220: x 16)   h * dst_nd_stride + m * dst_stride + n
        COLUMN_MAJOR  src_nz_matrix_stride         h * dst_dn_matrix_stride + n * dst_stride + m
        NZ            one matrix only              (n // c) * dst_stride + m * c + n % c

    An NZ strip is c = 16 columns wide: 8 with is_channel_split, and 32 for 8-bit results. There, 16
    leftover columns form a narrow strip [NPU], whose rows we store 16 elements apart. With
    dual_dst_ctl, we write each half from offset 0 of its own buffer, with the strides as given.

    Where the sources are silent, these are our choices. An int32 beyond 2^24 rounds when it becomes
    float32, and the product rounds to float32 before the cast; the vendor promises only about 1e-3
    for QF322F32_PRE. NORMAL_RELU gives +0.0 for all below zero, -inf included; NaN and -0.0 are not
    below zero. For an 8-bit result, NaN gives the offset. The shift saturates for DEQF16 as for
    REQ8. relu_scalar and vector_relu replace the scale, and keep 19 bits.

    A call that breaks a rule raises ValueError, or TypeError for a dtype, and writes nothing [NPU]:

    - Each field fits its C type, dst_stride is above 0, and the dtypes are the mode's. Reads stay
      within L0C: 128 KiB on a V220, 256 KiB on a 3510. No scale is infinite, NaN or subnormal.
    - A V220 has no COLUMN_MAJOR and no UB. To L1 it takes only NZ, and not NoQuant. Its ROW_MAJOR
      takes up to 8192 rows, and between matrices a src_nd_stride from 1 to 512.
    - NZ needs an n_size that is a multiple of 16, or of 8 with is_channel_split.
    - To L1 or UB, a row (by columns: a column) is a multiple of 32 bytes.
    - COLUMN_MAJOR takes up to 32767 rows, and a src_nz_c0_stride above 0, or 1 with a unit_flag.
    - is_channel_split needs float32 to float32, NZ, GM and no unit_flag.
    - dual_dst_ctl needs UB, NoQuant, no ReLU and no COLUMN_MAJOR. For 1, m_size is even; for 2,
      n_size is a multiple of 32.
    - SCALAR_RELU, VECTOR_RELU and CLIP_RELU exclude NoQuant. CLIP_RELU needs NORMAL_RELU, and a
      finite clip_max above 0.

    We also refuse mistakes that the NPU would accept: writes that overlap, a `src` or `out` that is
    too short, a deq_scalar of 0 in a mode that reads it, an nd_num or dn_num that the layout
    ignores, and a tensor or clip_max that no mode reads. Other unused fields are ignored. The
    alignment of addresses and the capacities of L1 and UB are not checked. The vendor's manuals
    disagree on whether a row-major n_size must be a multiple of 16; we allow any.

    >>> from mc2emu import to_nz
    >>> params = FixpipeParamsV220(
    ...     n_size=3, m_size=1, dst_stride=3, quant_pre="REQ8", deq_scalar=scale_word(0.5, 1)
    ... )
    >>> fixpipe(to_nz(np.int32([[3, 5, -1000]])), params)
    array([   3,    3, -128], dtype=int8)
    """
    l0c = contiguous(src)
    move = Move(params, l0c.dtype, layout, to)
    if l0c.ndim != 1 and l0c.shape[-1:] != (C0,):
        raise ValueError(
            f"src must be flat or (..., 16), in the NZ order that to_nz gives, got {l0c.shape}"
        )
    words, negative_scale = _multipliers(move, deq_tensor, vector_relu)
    clip_max, saturate = _clip_max(move, clip_max), check_bool(saturate, "saturate")

    values = l0c.ravel()[source_offsets(move, l0c.size)]
    if move.params.quant_pre != "NoQuant":
        if move.v220 and move.source == np.int32:
            values = shift_to_int16(values, words.shift)
        values = scaled(values, words.scale, negative_scale)
        if move.dtype.itemsize == 1:
            values = to_bytes(values, words, clip_max)
        else:
            values = to_floats(values, move.dtype, saturate, clip_max)
    elif move.relu == "NORMAL_RELU":
        values[values < 0] = 0

    # Every destination is checked before the first is written.
    writes = [_prepare_write(move, *share) for share in _destinations(move, values, out)]
    for write in writes:
        write.buffer.flat[write.offsets] = write.values
    return tuple(write.buffer for write in writes) if move.to == "UB" else writes[0].buffer


def _multipliers(
    move: Move, deq_tensor: ArrayLike | None, vector_relu: ArrayLike | None
) -> tuple[ScaleFields, Array | None]:
    """Return the scale words' fields, and the scale for negative values (None: plain ReLU)."""
    p = move.params
    _check_given(deq_tensor, "deq_tensor", move.mode.words == "deq_tensor", p.quant_pre)
    _check_given(vector_relu, "vector_relu", move.relu == "VECTOR_RELU", move.relu)
    if deq_tensor is not None:
        packed = shaped(deq_tensor, "deq_tensor", (p.n_size,))
        if packed.dtype.name not in ("uint64", "int64"):
            raise TypeError(f"deq_tensor must hold 64-bit scale words, got {describe(packed)}")
    elif move.mode.words and not p.deq_scalar:
        raise ValueError(f"{p.quant_pre} needs a scale word in deq_scalar, got 0")
    else:
        packed = np.array([p.deq_scalar if move.mode.words else scale_word(1)], np.uint64)
    words = unpack(packed.astype(np.uint64), move.mode.words or "a cast")

    if vector_relu is not None:
        bits = floats(vector_relu, "vector_relu", (p.n_size,)).view(np.uint32)
        return words, multipliers(bits, "vector_relu")
    if move.relu == "SCALAR_RELU":
        return words, unpack(np.array([p.relu_scalar], np.uint64), "relu_scalar").scale
    return words, None if move.relu == "NORMAL_RELU" else words.scale


def _clip_max(move: Move, clip_max: object) -> float | None:
    if move.v220 and clip_max is not None:
        raise ValueError("clip_max needs FixpipeParamsArch3510")
    _check_given(clip_max, "clip_max", move.clips, move.params.pre_clip_relu_mode)
    if clip_max is None:
        return None
    if move.dtype.itemsize == 1:
        return whole_number(clip_max, "clip_max", 1, 255)
    return number_above(clip_max, "clip_max", 0, largest(move.dtype))


def _check_given(value: object, argument: str, needed: bool, mode: str) -> None:
    if needed == (value is None):
        raise ValueError(f"{mode} {'needs' if needed else 'takes no'} {argument}")


def _destinations(move: Move, values: Array, out: object) -> list[tuple[str, object, Array]]:
    """Return each destination's argument name, the caller's buffer if any, and its values."""
    if move.to != "UB":
        return [("out", out, values)]
    out = (None, None) if out is None else out
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError(f"to='UB' needs out to be a pair, one per vector core, got {describe(out)}")
    if move.params.dual_dst_ctl:
        if out[0] is not None and out[0] is out[1]:
            raise ValueError("writes must not overlap, but out has the same array for both cores")
        shares = np.split(values, 2, axis=1 if move.params.dual_dst_ctl == 1 else 2)
    else:
        shares = [values if core == move.params.sub_block_id else values[:0] for core in (0, 1)]
    return [(f"out[{core}]", out[core], shares[core]) for core in (0, 1)]


def _prepare_write(move: Move, argument: str, buffer: object, values: Array) -> _Write:
    """Check or allocate a destination, and return the write without performing it."""
    offsets = destination_offsets(move, values.shape)
    reach = int(offsets.max(initial=-1)) + 1
    if buffer is None:
        require_memory(reach * values.itemsize, f"a destination of {reach:,} elements")
        return _Write(np.zeros(reach, values.dtype), offsets, values)
    if not isinstance(buffer, np.ndarray) or buffer.dtype.name not in move.results:
        raise TypeError(
            f"{move.params.quant_pre} of {move.source} needs {argument} to be an array of "
            f"{' or '.join(move.results)}, got {describe(buffer)}"
        )
    if not buffer.flags.writeable:
        raise ValueError(f"{argument} must be writable, got a read-only array")
    if buffer.size < reach:
        raise ValueError(f"params write {reach} elements, but {argument} has {buffer.size}")
    return _Write(buffer, offsets, values.astype(buffer.dtype, copy=False))

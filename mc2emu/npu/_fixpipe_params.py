"""Fixpipe's modes, and the parameter structures of the two architectures."""

from __future__ import annotations

import struct
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

from mc2emu._arguments import one_of, whole_number
from mc2emu.tiling._field_set import U8, U16, U32, U64, FieldSet, c_field


class QuantMode(NamedTuple):
    """A mode's source and result dtypes, and the argument that holds its scale words."""

    sources: tuple[str, ...]
    results: tuple[str, ...]
    words: Literal["deq_scalar", "deq_tensor"] | None = None
    on_v220: bool = True


_I32, _F32, _F16, _BF16 = ("int32",), ("float32",), ("float16",), ("bfloat16",)
_B8 = ("int8", "uint8")

QUANT_MODES = {
    "NoQuant": QuantMode(_F32 + _I32, ()),  # the result has the source's dtype
    "F322F16": QuantMode(_F32, _F16),
    "F322BF16": QuantMode(_F32, _BF16),
    "DEQF16": QuantMode(_I32, _F16, "deq_scalar"),
    "VDEQF16": QuantMode(_I32, _F16, "deq_tensor"),
    "QF322B8_PRE": QuantMode(_F32, _B8, "deq_scalar"),
    "VQF322B8_PRE": QuantMode(_F32, _B8, "deq_tensor"),
    "REQ8": QuantMode(_I32, _B8, "deq_scalar"),
    "VREQ8": QuantMode(_I32, _B8, "deq_tensor"),
    "QS322BF16_PRE": QuantMode(_I32, _BF16, "deq_scalar", on_v220=False),
    "VQS322BF16_PRE": QuantMode(_I32, _BF16, "deq_tensor", on_v220=False),
    "QF322F16_PRE": QuantMode(_F32, _F16, "deq_scalar", on_v220=False),
    "VQF322F16_PRE": QuantMode(_F32, _F16, "deq_tensor", on_v220=False),
    "QF322BF16_PRE": QuantMode(_F32, _BF16, "deq_scalar", on_v220=False),
    "VQF322BF16_PRE": QuantMode(_F32, _BF16, "deq_tensor", on_v220=False),
    "QF322F32_PRE": QuantMode(_F32, _F32, "deq_scalar", on_v220=False),
    "VQF322F32_PRE": QuantMode(_F32, _F32, "deq_tensor", on_v220=False),
}
_RELU_MODES = ("NO_RELU", "NORMAL_RELU", "SCALAR_RELU", "VECTOR_RELU")
_CLIP_MODES = ("NOCLIP_RELU", "CLIP_RELU")
_ENUM = "I"


@dataclass(frozen=True, kw_only=True)
class _Params(FieldSet):
    """The fields that both architectures have. Each must fit its C type and any `most`."""

    n_size: int = c_field(U16, most=4095)
    m_size: int = c_field(U16)
    src_stride: int = c_field(U16)
    dst_stride: int = c_field(U32)
    quant_pre: str = c_field(_ENUM, "NoQuant", names=QUANT_MODES)
    deq_scalar: int = c_field(U64)
    nd_num: int = c_field(U16, 1)
    src_nd_stride: int = c_field(U16)
    dst_nd_stride: int = c_field(U16)
    relu_en: int = c_field(U8, most=1)
    unit_flag: int = c_field(U8, most=3)
    is_channel_split: int = c_field(U8, most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        for spec in fields(self):
            value, notes = getattr(self, spec.name), spec.metadata
            if "names" in notes:
                object.__setattr__(self, spec.name, one_of(value, self._name(spec), notes["names"]))
            else:
                most = notes.get("most", 256 ** struct.calcsize(notes["code"]) - 1)
                whole_number(value, self._name(spec), 0, most)


@dataclass(frozen=True, kw_only=True)
class FixpipeParamsV220(_Params):
    """One Fixpipe of architecture 2201, with the header's fields in snake case.

    Modes are given by name, in either case, as the header's ordinals are not the hardware's codes.
    `src_nd_stride` counts fractals of 16 x 16 elements, and an NZ `dst_stride` 32-byte blocks.

    Attributes:
        n_size, m_size: Columns, up to 4095, and rows. A size or count of 0 writes nothing.
        src_stride, dst_stride: See the layouts of `fixpipe`.
        nd_num, src_nd_stride, dst_nd_stride: The matrices of a row-major move, and their strides.
        quant_pre, deq_scalar: The mode, and its scale word.
        relu_en: 1 selects NORMAL_RELU.
        is_channel_split: NZ strips of 8 columns.
        unit_flag: 0, 2 or 3. It overlaps the move with the multiply, and changes no result.
    """


@dataclass(frozen=True, kw_only=True)
class FixpipeParamsArch3510(_Params):
    """One Fixpipe of architecture 3510, with the fields of its Nz2NdParams and Nz2DnParams.

    Source strides count rows of 16 elements, and destination strides elements. It has the fields of
    FixpipeParamsV220, and these:

    Attributes:
        dn_num, src_nz_matrix_stride, dst_dn_matrix_stride: The matrices of a column-major move, and
            their strides.
        src_nz_c0_stride: The step between the rows that such a move takes; 1 transposes.
        pre_relu_mode: The multiplier below zero, in place of the scale: the scale itself (NO_RELU,
            unless `relu_en`), 0 (NORMAL_RELU), the scale in the word `relu_scalar` (SCALAR_RELU),
            or the column's `vector_relu` (VECTOR_RELU). The vendor's C++ library reads only
            `relu_en`; the other modes and the clip are only in its C API [NPU].
        pre_clip_relu_mode: With CLIP_RELU, a result above `clip_max` becomes that.
        dual_dst_ctl: 0 writes to the vector core `sub_block_id`. 1 gives each core half the rows,
            and 2 half the columns.
    """

    dst_nd_stride: int = c_field(U32)
    dn_num: int = c_field(U16, 1)
    src_nz_matrix_stride: int = c_field(U16)
    dst_dn_matrix_stride: int = c_field(U32)
    src_nz_c0_stride: int = c_field(U16)
    pre_relu_mode: str = c_field(_ENUM, "NO_RELU", names=_RELU_MODES)
    pre_clip_relu_mode: str = c_field(_ENUM, "NOCLIP_RELU", names=_CLIP_MODES)
    relu_scalar: int = c_field(U64)
    dual_dst_ctl: int = c_field(U8, most=2)
    sub_block_id: int = c_field(U8, most=1)

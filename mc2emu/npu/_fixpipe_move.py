"""Validates a Fixpipe call, in a form that is common to both architectures."""

from __future__ import annotations

from dataclasses import asdict

import numpy as np

from mc2emu._arguments import one_of
from mc2emu.formats._dtypes import DType
from mc2emu.npu._fixpipe_params import (
    QUANT_MODES,
    FixpipeParamsArch3510,
    FixpipeParamsV220,
)


class Move:
    """A validated move of an accumulator out of L0C.

    A V220's `params` are converted to FixpipeParamsArch3510, but keep the V220's units.
    """

    def __init__(self, params: object, source: DType, layout: object, to: object) -> None:
        self.v220 = isinstance(params, FixpipeParamsV220)
        if isinstance(params, FixpipeParamsV220):
            params = FixpipeParamsArch3510(**asdict(params))
        if not isinstance(params, FixpipeParamsArch3510):
            raise TypeError(
                "params must be a FixpipeParamsV220 or a FixpipeParamsArch3510, "
                f"got {type(params).__name__}"
            )
        self.params = p = params
        self.layout = one_of(layout, "layout", ("NZ", "ROW_MAJOR", "COLUMN_MAJOR"))
        self.to = one_of(to, "to", ("GM", "L1", "UB"))
        self.mode = QUANT_MODES[p.quant_pre]
        if source.name not in self.mode.sources:
            wanted = " or ".join(self.mode.sources)
            raise TypeError(f"quant_pre {p.quant_pre} takes a src of {wanted}, got {source}")
        self.source = source
        self.results = self.mode.results or (source.name,)
        self.dtype = np.dtype(self.results[0])
        plain_relu = p.relu_en and p.pre_relu_mode == "NO_RELU"
        self.relu = "NORMAL_RELU" if plain_relu else p.pre_relu_mode
        self.clips = p.pre_clip_relu_mode == "CLIP_RELU"

        if self.v220:
            self._check_v220()
        self._check_relu()
        if p.is_channel_split:
            self._check_channel_split()
        if p.dual_dst_ctl:
            self._check_dual_destination()
        self._check_layout()

    def _check_v220(self) -> None:
        p = self.params
        if not self.mode.on_v220:
            raise ValueError(f"quant_pre {p.quant_pre} needs FixpipeParamsArch3510")
        if self.layout == "COLUMN_MAJOR":
            raise ValueError("layout COLUMN_MAJOR needs FixpipeParamsArch3510")
        if self.to == "UB":
            raise ValueError("to='UB' needs FixpipeParamsArch3510")
        if self.to == "L1":
            _require(self.layout == "NZ", "a V220 to L1", "layout NZ", self.layout)
            self._require_conversion("a V220 to L1")
        if self.layout == "ROW_MAJOR":
            _require(p.m_size <= 8192, "a V220's ROW_MAJOR", "an m_size up to 8192", p.m_size)
            fits = p.nd_num <= 1 or 1 <= p.src_nd_stride <= 512
            _require(fits, "a V220's nd_num", "a src_nd_stride from 1 to 512", p.src_nd_stride)

    def _check_relu(self) -> None:
        if self.relu in ("SCALAR_RELU", "VECTOR_RELU"):
            self._require_conversion(self.relu)
        if self.clips:
            _require(self.relu == "NORMAL_RELU", "CLIP_RELU", "NORMAL_RELU or relu_en", self.relu)
            self._require_conversion("CLIP_RELU")

    def _check_channel_split(self) -> None:
        p, subject = self.params, "is_channel_split"
        dtypes = f"{self.source} to {self.dtype}"
        _require(self.source == self.dtype == np.float32, subject, "float32 to float32", dtypes)
        _require(self.layout == "NZ", subject, "layout NZ", self.layout)
        _require(self.to == "GM", subject, "to='GM'", self.to)
        _require(p.unit_flag == 0, subject, "unit_flag 0", p.unit_flag)

    def _check_dual_destination(self) -> None:
        p = self.params
        subject = f"dual_dst_ctl {p.dual_dst_ctl}"
        _require(self.to == "UB", subject, "to='UB'", self.to)
        _require(self.layout != "COLUMN_MAJOR", subject, "layout NZ or ROW_MAJOR", self.layout)
        _require(p.quant_pre == "NoQuant", subject, "quant_pre NoQuant", p.quant_pre)
        _require(self.relu == "NO_RELU", subject, "NO_RELU", self.relu)
        if p.dual_dst_ctl == 1:
            self._require_multiple(subject, "m_size", 2)
        else:
            self._require_multiple(subject, "n_size", 32)

    def _check_layout(self) -> None:
        p, subject = self.params, f"layout {self.layout}"
        _require(p.dst_stride > 0, "Fixpipe", "a dst_stride above 0", p.dst_stride)
        _require(p.unit_flag != 1, "Fixpipe", "unit_flag 0, 2 or 3", p.unit_flag)
        _require(self.layout == "ROW_MAJOR" or p.nd_num <= 1, subject, "nd_num 1", p.nd_num)
        _require(self.layout == "COLUMN_MAJOR" or p.dn_num <= 1, subject, "dn_num 1", p.dn_num)
        if self.layout == "NZ":
            self._require_multiple(subject, "n_size", 8 if p.is_channel_split else 16)
        elif self.to != "GM":
            # The buffers on the chip are written in blocks of 32 bytes.
            run = "n_size" if self.layout == "ROW_MAJOR" else "m_size"
            subject_in_bytes = f"{subject} of {self.dtype} to {self.to}"
            self._require_multiple(subject_in_bytes, run, 32 // self.dtype.itemsize)
        if self.layout == "COLUMN_MAJOR":
            step = p.src_nz_c0_stride
            _require(p.m_size <= 32767, subject, "an m_size up to 32767", p.m_size)
            _require(step > 0, subject, "a src_nz_c0_stride above 0 (1 takes every row)", step)
            _require(step == 1 or not p.unit_flag, "unit_flag", "src_nz_c0_stride 1", step)

    def _require_conversion(self, subject: str) -> None:
        mode = self.params.quant_pre
        _require(mode != "NoQuant", subject, "a quant_pre that converts", mode)

    def _require_multiple(self, subject: str, field: str, unit: int) -> None:
        size = getattr(self.params, field)
        _require(size % unit == 0, subject, f"an {field} that is a multiple of {unit}", size)


def _require(condition: bool, subject: str, rule: str, value: object) -> None:
    if not condition:
        raise ValueError(f"{subject} needs {rule}, got {value}")

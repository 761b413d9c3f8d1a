"""The vendor's quantizers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from mc2emu._arguments import either_of, whole_number
from mc2emu.formats._dtypes import FLOAT32, Array, kernel_input
from mc2emu.formats._format import ELEMENTS, Format
from mc2emu.formats._layout import pack_nibbles, paired_scales, unpack_nibbles
from mc2emu.machines._chips import chip_of
from mc2emu.machines._machine import Machine
from mc2emu.npu._block_quant import quantize_blocks
from mc2emu.npu._token_quant import per_row
from mc2emu.torch_npu import _shapes
from mc2emu.torch_npu._kinds import FP4, FP8, HALVES, DTypeCode, kind_of
from mc2emu.torch_npu._registration import registered
from mc2emu.torch_npu._rules import (
    NotEmulatedError,
    either,
    not_emulated,
    require_feature,
    require_machine,
    rule,
)
from mc2emu.torch_npu._tensors import Tensor, arg, as_torch

_LARGEST_BLOCK = 1024


@registered(_shapes.dynamic_mx_quant)
def npu_dynamic_mx_quant(
    input: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: DTypeCode = 296,
    block_size: int = 32,
    scale_alg: int | None = 0,
    dst_type_max: float | None = 0.0,
    max_low_bound: float | None = 0.0,
) -> tuple[Tensor, Tensor]:
    """Quantize blocks along `axis` to MX, by default e2m1, and return (y, mxscale).

    4-bit elements are returned as uint8, two to a byte along the last axis. The scales are uint8
    too, and grouped in pairs: `axis` indexes the pairs, and a last axis of length 2 is added.
    `scale_alg` 0 is the scale rule "floor", and 1 is "ceil".
    """
    scale_alg, max_low_bound = scale_alg or 0, max_low_bound or 0.0
    if scale_alg in (2, 3) or dst_type_max:
        raise NotEmulatedError("scale_alg 2 and 3, and dst_type_max, are not emulated")
    x, kind = arg(input, "input"), kind_of(dst_type, "dst_type")
    axis = normalize_axis_index(axis, len(x.shape))
    either(kind, "dst_type", *FP8, *FP4)
    either(scale_alg, "scale_alg", 0, 1)
    _check_width(block_size, "block_size")
    if not 0 <= max_low_bound < math.inf or (max_low_bound and scale_alg == 0):
        raise ValueError(
            "max_low_bound must be 0, or with scale_alg 1 a finite positive number; "
            f"got {max_low_bound} with scale_alg {scale_alg}"
        )
    if kind in FP4:
        either(round_mode, "round_mode", "rint", "round", "floor")
        rule(scale_alg == 0, f"scale_alg 1 is for 8-bit floats, not {kind}")
        rule(x.shape[-1] % 2 == 0, f"{kind} needs an even last axis, got {x.shape}")
    else:
        either(round_mode, f"round_mode for {kind}", "rint")
    if (x.kind, block_size) != ("float32", 32):
        x.expect_kind(*HALVES, why=f"for blocks of {block_size}")
    rule(len(x.shape) <= 7, f"input may have up to 7 axes, got {x.shape}")
    require_feature("has_mx", "MX quantizer")

    data, scales = quantize_blocks(
        kernel_input(np.moveaxis(x.array, axis, -1)[..., None, :], "input"),
        Format(kind, "e8m0", 32),
        (1, block_size),
        scale_rule="ceil" if scale_alg else "floor",
        round_mode=round_mode,
        least_amax=max_low_bound,
    )
    pairs = np.moveaxis(paired_scales(scales[..., 0, :]), -2, axis)
    return as_torch(_move_last_axis(data[..., 0, :], kind, axis, x.shape[axis])), as_torch(pairs)


@registered(_shapes.dynamic_block_quant)
def npu_dynamic_block_quant(
    x: Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: DTypeCode = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float | None = 0.0,
) -> tuple[Tensor, Tensor]:
    """Quantize blocks of the last two axes, by default to int8, and return (y, float32 scales).

    A scale is the block's largest magnitude divided by the type's largest value, or for HiFloat8 by
    `dst_type_max`. HiFloat8 is returned as uint8. Despite its name, `min_scale` caps a scale at 1 /
    min_scale.
    """
    values, kind = arg(x, "x"), kind_of(dst_type, "dst_type")
    either(kind, "dst_type", "int8", "hifloat8", *FP8)
    if kind == "hifloat8":
        either(round_mode, "round_mode for hifloat8", "round")
        either(dst_type_max or 0, "dst_type_max", 0, 15, 56, 224, 32768)
    else:
        either(round_mode, f"round_mode for {kind}", "rint")
        rule(not dst_type_max, f"dst_type_max is for hifloat8, not {kind}")
    _check_width(col_block_size, "col_block_size")
    block = whole_number(row_block_size, "row_block_size", 1, _LARGEST_BLOCK), col_block_size
    if not 0 <= min_scale < math.inf:
        raise ValueError(f"min_scale must be 0 or more, got {min_scale}")
    if len(values.shape) < 2:
        raise ValueError(f"x must have 2 or 3 axes, got {values.shape}")
    rule(
        len(values.shape) <= 3 and values.array.size,
        f"x must have 2 or 3 axes, and not be empty; got {values.shape}",
    )
    values.expect_kind(*HALVES, "float32")
    chip = chip_of(require_machine(partial(_block_rules, values.kind, kind, block)))

    element = Format(kind, "float32", 32).element
    data, scales = quantize_blocks(
        kernel_input(values.array, "x"),
        Format(element, "float32", 32, dst_type_max or ELEMENTS[element].largest),
        block,
        largest_scale=1 / min_scale if min_scale else math.inf,
        by_reciprocals=chip is not None and chip.block_multiplies,
    )
    return as_torch(data), as_torch(scales)


@registered(_shapes.dynamic_quant)
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: DTypeCode | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float | None = 0.0,
) -> tuple[Tensor, Tensor]:
    """Quantize each row to int8, and return (y, float32 scales). No other form is emulated."""
    not_emulated(smooth_scales=smooth_scales, group_index=group_index)
    kind = "int8" if dst_type is None else kind_of(dst_type, "dst_type")
    if (kind, quant_mode) != ("int8", "pertoken") or dst_type_max:
        raise NotEmulatedError("only dst_type int8 with quant_mode 'pertoken' is emulated")
    x = arg(input, "input")
    x.expect_kind(*HALVES)
    rule(len(x.shape) > 1, f"input must have at least 2 axes, got {x.shape}")
    data, scales = per_row(kernel_input(x.array, "input").astype(FLOAT32))
    return as_torch(data), as_torch(scales)


def _check_width(value: int, argument: str) -> None:
    if whole_number(value, argument, 32, _LARGEST_BLOCK) % 32:
        raise ValueError(f"{argument} must be a multiple of 32, got {value}")


def _move_last_axis(data: Array, kind: str, axis: int, length: int) -> Array:
    """Move the last axis to `axis`. 4-bit elements are repacked along the new last axis."""
    if kind not in FP4:
        return np.moveaxis(data, -1, axis)
    return pack_nibbles(np.moveaxis(unpack_nibbles(data)[..., :length], -1, axis))


def _block_rules(source: str, kind: str, block: tuple[int, int], machine: Machine) -> Iterator[str]:
    """Check quantizing blocks of shape `block` from the dtype `source` to the dtype `kind`."""
    if chip := chip_of(machine):
        if source not in chip.block_inputs:
            yield f"x must be {either_of(chip.block_inputs)}, got {source}"
        if kind not in chip.block_outputs:
            yield f"dst_type must be {either_of(chip.block_outputs)}, got {kind}"
        if block[0] not in chip.block_heights or block[1] not in chip.block_widths:
            heights, widths = either_of(chip.block_heights), either_of(chip.block_widths)
            yield f"row_block_size must be {heights} and col_block_size {widths}, got {block}"

"""The quantizer."""

from __future__ import annotations

from numpy.typing import ArrayLike

from mc2emu.formats import _kernel
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import kernel_input
from mc2emu.formats._format import Format, parse_format, parse_scale_rule
from mc2emu.formats._layout import whole
from mc2emu.formats._out import apart_from, checked_out
from mc2emu.formats._tensor import QuantizedTensor, stored


def quantize(
    x: ArrayLike,
    format: str | Format,
    scale_rule: str = "floor",
    *,
    out: QuantizedTensor | None = None,
) -> QuantizedTensor:
    """Quantize `x`, made float32 first, in groups along its last axis.

    `scale_rule` chooses an MX scale: "floor" is OCP's rule, under which a group's largest values
    may saturate, and "ceil" the smallest scale under which none does. A group that holds NaN or
    infinity decodes to NaN throughout, and one that is too small for any scale to zeros. `out` is
    filled and returned, in place of a new tensor.

    >>> quantize([957.0, 1.0], "mxfp8_e4m3").dequantize()
    array([896.,   1.], dtype=float32)
    >>> quantize([957.0, 1.0], "mxfp8_e4m3", scale_rule="ceil").dequantize()
    array([960.,   1.], dtype=float32)
    """
    array = kernel_input(x, "x")
    if array.ndim == 0:
        raise ValueError("x must have at least one axis to form groups along, got a scalar")
    format, scale_rule = parse_format(format), parse_scale_rule(scale_rule)
    if out is None:
        return convert(array, format, scale_rule)
    checked_out(out, array.shape, format, scale_rule)
    _kernel.add(
        [stored(apart_from(out, array))], stored(out), whole(out.shape), scale_rule=scale_rule
    )
    return out

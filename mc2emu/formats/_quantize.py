"""The quantizer."""

from __future__ import annotations

from typing import cast

from numpy.typing import ArrayLike

from mc2emu.formats._convert import convert_into
from mc2emu.formats._dtypes import kernel_input
from mc2emu.formats._feedback import ErrorFeedback, check_feedback
from mc2emu.formats._format import Format, parse_format, parse_scale_rule
from mc2emu.formats._noise import parse_seed
from mc2emu.formats._out import apart_from, checked_out
from mc2emu.formats._tensor import QuantizedTensor, empty


def quantize(
    x: ArrayLike,
    format: str | Format,
    scale_rule: str = "floor",
    *,
    rounding: str | None = None,
    seed: int | None = None,
    feedback: ErrorFeedback | None = None,
    out: QuantizedTensor | None = None,
) -> QuantizedTensor:
    """Quantize `x`, made float32 first, in groups along its last axis.

    A group that holds NaN or infinity decodes to all NaN. A group that is too small for any scale
    decodes to zeros.

    Args:
        scale_rule: "floor" uses OCP's rule for an MX scale and rounds other scales to nearest, so
            a group's largest values may saturate. "ceil" rounds the scale up, so none saturates.
        rounding: "nearest" or "stochastic". It overrides the format's rounding.
        seed: The seed of stochastic rounding, by default 0. Vary it by rank and by step.
        feedback: Adds the previous call's quantization error to `x`, and stores this call's.
        out: A tensor to fill and return, instead of a new one.

    >>> quantize([957.0, 1.0], "mxfp8_e4m3").dequantize()
    array([896.,   1.], dtype=float32)
    >>> quantize([957.0, 1.0], "mxfp8_e4m3", scale_rule="ceil").dequantize()
    array([960.,   1.], dtype=float32)
    """
    array = kernel_input(x, "x")
    if array.ndim == 0:
        raise ValueError("x must have at least one axis to form groups along, got a scalar")
    format, scale_rule = parse_format(format, rounding), parse_scale_rule(scale_rule)
    seed = parse_seed(seed)
    if out is None:
        out = cast(QuantizedTensor, empty(array.shape, format, scale_rule))
    else:
        array = apart_from(checked_out(out, array.shape, format, scale_rule), array)
    if feedback is not None:
        check_feedback(feedback, "payload", f"a tensor of shape {array.shape}")
    convert_into(out, array, seed, feedback)
    return out

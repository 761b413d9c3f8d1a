"""What each kernel of the vector cores does beyond moving its tensors.

A name is torch's, or the vendor's without "npu_". The instruction counts are estimates, rounded
from the times of the kernels that were measured, and by analogy for the others.
"""

from __future__ import annotations

from typing import NamedTuple


class VectorWork(NamedTuple):
    """A kernel's work for each element of its largest operand."""

    instructions: float
    takes_rows: bool = False  # whether it divides rows among the cores, and not a flat range
    scales_rows: bool = False  # whether it finds a quantization scale for each row


def _each(names: str, work: VectorWork) -> dict[str, VectorWork]:
    return dict.fromkeys(names.split(), work)


_PLAIN = VectorWork(2)
# Measurements of any of these stand for all.
ELEMENTWISE = {
    **_each("add sub rsub mul div neg abs maximum minimum clamp relu where masked_fill", _PLAIN),
    **_each("eq ne lt le gt ge logical_not logical_and logical_or addcmul addcdiv lerp", _PLAIN),
    **_each("copy _to_copy clone cat stack zero fill", _PLAIN),
    **_each("exp log sqrt rsqrt reciprocal pow sigmoid", VectorWork(6)),
    **_each("gelu silu tanh erf", VectorWork(12)),
    **_each("sin cos", VectorWork(48)),
}
_KERNELS = ELEMENTWISE | {
    **_each("swiglu", VectorWork(4, True)),
    **_each("rms_norm _fused_rms_norm", VectorWork(8, True)),
    **_each("quantize rotary_mul interleave_rope mrope apply_rotary_pos_emb", VectorWork(12, True)),
    **_each("_softmax _safe_softmax _log_softmax scaled_masked_softmax", VectorWork(16, True)),
    **_each("native_layer_norm", VectorWork(16, True)),
    **_each("moe_token_permute moe_init_routing moe_init_routing_v2", VectorWork(4, True)),
    **_each("moe_re_routing moe_finalize_routing", VectorWork(4, True)),
    **_each("qk_mean_squares", VectorWork(4, True)),
    **_each("qk_norm_rope", VectorWork(20, True)),
    **_each("moe_gating_top_k", VectorWork(64, True, True)),
    **_each("add_rms_norm", VectorWork(32, True)),
    **_each("dynamic_quant dynamic_mx_quant dynamic_block_quant", VectorWork(8, True, True)),
    **_each("dequant_swiglu_quant", VectorWork(20, True, True)),
    **_each("add_rms_norm_dynamic_quant", VectorWork(44, True, True)),
    **_each("rms_norm_backward native_layer_norm_backward", VectorWork(64, True)),
}


def is_listed(name: str) -> bool:
    """Tell whether a kernel's work, or that of its forward pass, is known."""
    return name.removesuffix("_backward") in _KERNELS


def vector_kernel(name: str) -> VectorWork:
    """Look up a kernel. A backward does twice its forward's work; any other is a plain pass."""
    forward = name.removesuffix("_data").removesuffix("_backward")
    if name not in _KERNELS and (work := _KERNELS.get(forward)):
        return work._replace(instructions=2 * work.instructions)
    return _KERNELS.get(name, _PLAIN)

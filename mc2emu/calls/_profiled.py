"""The names that the vendor's profiler has for its files, kernels, dtypes and collectives."""

from __future__ import annotations

import re
from collections.abc import Sequence

from mc2emu.calls._kernels import Shaped

KERNEL_TABLE, CALL_TABLE = "kernel_details.csv", "communication.json"
TYPE, DURATION = "Type", "Duration(us)"
TENSORS = [
    f"{side} {x}" for side in ("Input", "Output") for x in ("Shapes", "Data Types", "Formats")
]
TIMES, LINKS = "Communication Time Info", "Communication Bandwidth Info"

MATMUL, QUANT_MATMUL, TRAINING_ATTENTION = "MatMulV3", "QuantBatchMatmulV3", "FlashAttentionScore"
COLLECTIVE_TYPES = {
    "allReduce": "all_reduce",
    "reduceScatter": "reduce_scatter",
    "allGather": "all_gather",
    "alltoall": "all_to_all",
}
_DTYPES = {"FLOAT": "float32", "DT_BF16": "bfloat16", "DOUBLE": "float64"}
# Any other type is our name for the kernel in CamelCase.
_KERNELS = {
    "ApplyAdamWV2": "_fused_adamw",
    "ArgMaxWithValue": "max",
    "BroadcastTo": "copy",
    "Cast": "_to_copy",
    "ConcatD": "cat",
    "Equal": "eq",
    "Greater": "gt",
    "GreaterEqual": "ge",
    "Less": "lt",
    "LpNormV2": "linalg_vector_norm",
    "Muls": "mul",
    "NonZero": "nonzero",
    "NotEqual": "ne",
    "OnesLike": "fill",
    "Pows": "pow",
    "Range": "arange",
    "RealDiv": "div",
    "ReduceSum": "sum",
    "RotaryPositionEmbedding": "rotary_mul",
    "SoftmaxV2": "_softmax",
    "SwiGlu": "swiglu",
    "TensorMove": "copy",
    "TransData": "format_cast",
    "ZerosLike": "zero",
}
_TYPES = {kernel: kind for kind, kernel in _KERNELS.items() if kind != "Muls"}


def kernel_of_type(kind: str) -> str:
    """Return our name for a vector kernel."""
    forward = kind.removesuffix("Grad")
    name = _KERNELS.get(forward) or re.sub("(?<=.)(?=[A-Z])", "_", forward).lower()
    return name + "_backward" * (forward != kind)


def type_of_kernel(kernel: str) -> str:
    """Undo kernel_of_type."""
    forward = kernel.removesuffix("_backward")
    return (_TYPES.get(forward) or forward.title().replace("_", "")) + "Grad" * (forward != kernel)


def dtype_named(name: str) -> str:
    """Return torch's name for one of the profiler's dtypes."""
    return _DTYPES.get(name, name.removeprefix("DT_").lower())


def cells_of(tensors: Sequence[Shaped]) -> tuple[str, str, str]:
    """Return the cells that describe some tensors."""
    named = {dtype: name for name, dtype in _DTYPES.items()}
    shapes = ";".join(",".join(map(str, shape)) for shape, _ in tensors)
    dtypes = ";".join(named.get(dtype, dtype.upper()) for _, dtype in tensors)
    return f'"{shapes}"', dtypes, ";".join(["ND"] * len(tensors))

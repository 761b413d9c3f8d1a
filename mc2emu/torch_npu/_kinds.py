"""The names of element types, and the codes and torch dtypes that stand for them."""

from typing import TypeAlias

import torch

from mc2emu.torch_npu import _codes

DTypeCode: TypeAlias = int | torch.dtype

HALVES = "float16", "bfloat16"
FP8 = "float8_e4m3fn", "float8_e5m2"
FP4 = "float4_e2m1fn", "float4_e1m2"
E8M0 = "float8_e8m0fnu"
WORDS = "int64", "uint64"
_KINDS = {
    # torch's own numbers, which is how torch.ops.npu passes a dtype on
    0: "uint8",
    1: "int8",
    3: "int32",
    5: "float16",
    6: "float32",
    15: "bfloat16",
    23: "float8_e5m2",
    24: "float8_e4m3fn",
    44: E8M0,
    45: "float4_e2m1fn",
    **{code: name for name, code in vars(_codes).items() if not name.startswith("_")},
    _codes.float4_e2m1fn_x2: "float4_e2m1fn",
    _codes.float4_e1m2fn_x2: "float4_e1m2",
}
# These stay uint8: NumPy has no type for them, or none that packs two to a byte.
AS_BYTES = "int4", "hifloat8", *FP4


def kind_of(code: DTypeCode, argument: str) -> str:
    """Name the element type that a code or a torch dtype stands for."""
    if isinstance(code, torch.dtype):
        return str(code).removeprefix("torch.").removesuffix("_x2")
    if not isinstance(code, int) or code not in _KINDS:
        raise ValueError(
            f"{argument} must be a torch dtype or one of the codes such as torch_npu.hifloat8 "
            f"({_codes.hifloat8}); got {code!r}"
        )
    return _KINDS[code]

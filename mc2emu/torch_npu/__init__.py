"""The vendor's MC2 functions and quantizers, on CPU torch tensors. It needs the extra `torch`.

`hcom` is the name of a Communicator. A call that the device would refuse raises an error that is
both a ValueError and, as on the device, a RuntimeError; see `set_machine`. If an argument is not
emulated, the error is also a NotImplementedError.
"""

from mc2emu._extras import require_extra as _require_extra

_require_extra("torch", "torch", "mc2emu.torch_npu")

# Under `mc2emu exec`, importing torch loads the stand-in, which imports the modules below. So
# import torch first, before any of them is partly imported.
import torch as _torch  # noqa: F401

from mc2emu.torch_npu._all_reduce import npu_mm_all_reduce_add_rms_norm, npu_mm_all_reduce_base
from mc2emu.torch_npu._all_to_all import (
    npu_all_to_all_matmul,
    npu_alltoallv_gmm,
    npu_gmm_alltoallv,
    npu_matmul_all_to_all,
)
from mc2emu.torch_npu._codes import (
    bfloat16,
    bool,
    complex32,
    complex64,
    complex128,
    float4_e1m2fn_x2,
    float4_e2m1fn_x2,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    hifloat8,
    int4,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from mc2emu.torch_npu._experts import (
    _npu_distribute_barrier,
    npu_grouped_matmul,
    npu_moe_init_routing,
)
from mc2emu.torch_npu._gather_scatter import npu_all_gather_base_mm, npu_mm_reduce_scatter_base
from mc2emu.torch_npu._left_out import left_out as __getattr__  # noqa: F401
from mc2emu.torch_npu._local import (
    npu_dtype_cast,
    npu_format_cast,
    npu_quant_matmul,
    npu_trans_quant_param,
)
from mc2emu.torch_npu._moe_combine import (
    npu_moe_distribute_combine,
    npu_moe_distribute_combine_add_rms_norm,
    npu_moe_distribute_combine_v2,
)
from mc2emu.torch_npu._moe_dispatch import (
    npu_moe_distribute_dispatch,
    npu_moe_distribute_dispatch_v2,
)
from mc2emu.torch_npu._quant_mm import npu_all_gather_quant_mm, npu_quant_mm_reduce_scatter
from mc2emu.torch_npu._quant_sums import npu_quant_all_reduce, npu_quant_reduce_scatter
from mc2emu.torch_npu._quantizers import (
    npu_dynamic_block_quant,
    npu_dynamic_mx_quant,
    npu_dynamic_quant,
)
from mc2emu.torch_npu._rules import set_machine
from mc2emu.torch_npu._swiglu import npu_swiglu

__all__ = [
    "_npu_distribute_barrier",
    "bfloat16",
    "bool",
    "complex32",
    "complex64",
    "complex128",
    "float4_e1m2fn_x2",
    "float4_e2m1fn_x2",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "float64",
    "hifloat8",
    "int4",
    "int8",
    "int16",
    "int32",
    "int64",
    "npu_all_gather_base_mm",
    "npu_all_gather_quant_mm",
    "npu_all_to_all_matmul",
    "npu_alltoallv_gmm",
    "npu_dtype_cast",
    "npu_dynamic_block_quant",
    "npu_dynamic_mx_quant",
    "npu_dynamic_quant",
    "npu_format_cast",
    "npu_gmm_alltoallv",
    "npu_grouped_matmul",
    "npu_matmul_all_to_all",
    "npu_mm_all_reduce_add_rms_norm",
    "npu_mm_all_reduce_base",
    "npu_mm_reduce_scatter_base",
    "npu_moe_distribute_combine",
    "npu_moe_distribute_combine_add_rms_norm",
    "npu_moe_distribute_combine_v2",
    "npu_moe_distribute_dispatch",
    "npu_moe_distribute_dispatch_v2",
    "npu_moe_init_routing",
    "npu_quant_all_reduce",
    "npu_quant_matmul",
    "npu_quant_mm_reduce_scatter",
    "npu_quant_reduce_scatter",
    "npu_swiglu",
    "npu_trans_quant_param",
    "set_machine",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

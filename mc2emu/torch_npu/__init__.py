"""The vendor's MC2 and single-device functions, on CPU torch tensors. It needs the extra `torch`.

`hcom` is the name of a Communicator. A call that the device would refuse raises an error that is
both a ValueError and, as on the device, a RuntimeError; see `set_machine`. If an argument is not
emulated, the error is also a NotImplementedError.
"""

from mc2emu._extras import require_extra as _require_extra

_require_extra("torch", "torch", "mc2emu.torch_npu")

# Under `mc2emu exec`, importing torch loads the stand-in, which imports the modules below. So
# import torch first, before any of them is partly imported.
import torch as _torch  # noqa: F401

from ._all_reduce import (
    npu_mm_all_reduce_add_rms_norm as npu_mm_all_reduce_add_rms_norm,
    npu_mm_all_reduce_base as npu_mm_all_reduce_base,
)
from ._all_to_all import (
    npu_all_to_all_matmul as npu_all_to_all_matmul,
    npu_alltoallv_gmm as npu_alltoallv_gmm,
    npu_gmm_alltoallv as npu_gmm_alltoallv,
    npu_matmul_all_to_all as npu_matmul_all_to_all,
)
from ._codes import *  # noqa: F403
from ._experts import (
    _npu_distribute_barrier as _npu_distribute_barrier,
    npu_grouped_matmul as npu_grouped_matmul,
    npu_moe_init_routing as npu_moe_init_routing,
)
from ._gather_scatter import (
    npu_all_gather_base_mm as npu_all_gather_base_mm,
    npu_mm_reduce_scatter_base as npu_mm_reduce_scatter_base,
)
from ._left_out import left_out as __getattr__  # noqa: F401
from ._local import (
    npu_dtype_cast as npu_dtype_cast,
    npu_format_cast as npu_format_cast,
    npu_quant_matmul as npu_quant_matmul,
    npu_trans_quant_param as npu_trans_quant_param,
)
from ._moe_combine import (
    npu_moe_distribute_combine as npu_moe_distribute_combine,
    npu_moe_distribute_combine_add_rms_norm as npu_moe_distribute_combine_add_rms_norm,
    npu_moe_distribute_combine_v2 as npu_moe_distribute_combine_v2,
)
from ._moe_dispatch import (
    npu_moe_distribute_dispatch as npu_moe_distribute_dispatch,
    npu_moe_distribute_dispatch_v2 as npu_moe_distribute_dispatch_v2,
)
from ._quant_mm import (
    npu_all_gather_quant_mm as npu_all_gather_quant_mm,
    npu_quant_mm_reduce_scatter as npu_quant_mm_reduce_scatter,
)
from ._quant_sums import (
    npu_quant_all_reduce as npu_quant_all_reduce,
    npu_quant_reduce_scatter as npu_quant_reduce_scatter,
)
from ._quantizers import (
    npu_dynamic_block_quant as npu_dynamic_block_quant,
    npu_dynamic_mx_quant as npu_dynamic_mx_quant,
    npu_dynamic_quant as npu_dynamic_quant,
)
from ._rules import set_machine as set_machine
from ._swiglu import npu_swiglu as npu_swiglu, npu_swiglu_backward as npu_swiglu_backward
from .formulas._attention import (
    npu_fused_infer_attention_score as npu_fused_infer_attention_score,
    npu_fusion_attention as npu_fusion_attention,
)
from .formulas._caches import (
    npu_scatter_nd_update as npu_scatter_nd_update,
    npu_scatter_nd_update_ as npu_scatter_nd_update_,
    npu_scatter_pa_kv_cache as npu_scatter_pa_kv_cache,
)
from .formulas._gating import (
    npu_dequant_swiglu_quant as npu_dequant_swiglu_quant,
    npu_moe_gating_top_k as npu_moe_gating_top_k,
)
from .formulas._matmuls import (
    _npu_matmul_add_fp32 as _npu_matmul_add_fp32,
    npu_transpose_batchmatmul as npu_transpose_batchmatmul,
)
from .formulas._norms import (
    npu_add_rms_norm as npu_add_rms_norm,
    npu_rms_norm as npu_rms_norm,
    npu_rms_norm_backward as npu_rms_norm_backward,
    npu_scaled_masked_softmax as npu_scaled_masked_softmax,
)
from .formulas._permutes import (
    npu_moe_finalize_routing as npu_moe_finalize_routing,
    npu_moe_init_routing_v2 as npu_moe_init_routing_v2,
    npu_moe_re_routing as npu_moe_re_routing,
    npu_moe_token_permute as npu_moe_token_permute,
    npu_moe_token_unpermute as npu_moe_token_unpermute,
)
from .formulas._rotary import (
    npu_interleave_rope as npu_interleave_rope,
    npu_mrope as npu_mrope,
    npu_rotary_mul as npu_rotary_mul,
)

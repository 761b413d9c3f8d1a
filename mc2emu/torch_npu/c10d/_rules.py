"""What ProcessGroupHCCL refuses of a call's tensors and reduction. `relaxed` lifts these rules."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch

from mc2emu.torch_npu._rules import require_feature, rule
from mc2emu.torch_npu._tensors import FRACTAL_NZ, Tensor, npu_format

_FLOATS = {torch.float16, torch.bfloat16, torch.float32}
_INTEGERS = {torch.int8, torch.int16, torch.int32, torch.int64}
_WIDE = {torch.float64, torch.uint64}  # reduced from the 950 on
_CAST = {torch.bool, torch.uint8}  # reduced as int32, except by a reduce-scatter
_ONLY_MOVED = {torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.float8_e5m2}
_MOVED = _FLOATS | _INTEGERS | _WIDE | _CAST | _ONLY_MOVED


def _contiguous(x: Tensor) -> bool:
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return x.is_contiguous() or any(x.is_contiguous(memory_format=each) for each in formats)


def _dense(x: Tensor) -> bool:
    return x.is_contiguous() or bool(torch.ops.aten.is_non_overlapping_and_dense(x))


_Layout = tuple[Callable[[Tensor], bool], str]
_CONTIGUOUS: _Layout = _contiguous, "contiguous"
_DENSE: _Layout = _dense, "non-overlapping and dense"
# The layouts of a call's inputs and outputs, where torch_npu does not ask for contiguous ones.
_LAYOUTS = {
    "all_gather": (_CONTIGUOUS, _DENSE),
    "gather": (_CONTIGUOUS, _DENSE),
    "scatter": (None, _CONTIGUOUS),
    "reduce_scatter": (_DENSE, _CONTIGUOUS),
    "all_reduce_coalesced": (_DENSE, _DENSE),
    "reduce_scatter_tensor_coalesced": (_DENSE, _DENSE),
}


def check_tensors(
    call: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], served: Collection[str]
) -> torch.device:
    """Check a call's tensors, on a group that serves these types of device. Return their device."""
    if not (tensors := [*inputs, *outputs]):
        raise ValueError("the list of tensors is empty")
    device = tensors[0].device
    for x in tensors:
        if x.layout != torch.strided:
            raise ValueError(f"tensors must be dense, got {x.layout}")
        if x.device != device:
            rule(False, f"tensors must be on the same device, got {device} and {x.device}")
            device = x.device if device.type == "cpu" else device
    if device.type not in served:
        rule(
            False,
            f"No backend type associated with device type {device.type}: this group takes "
            f"tensors on {' or '.join(served)}",
        )
    if device.type == "npu":
        layouts = _LAYOUTS.get(call, (_CONTIGUOUS, _CONTIGUOUS))
        for own, layout in zip((inputs, outputs), layouts, strict=True):
            for x in own:
                _check_on_npu(x, layout)
    return device


def _check_on_npu(x: Tensor, layout: _Layout | None) -> None:
    if layout and not layout[0](x):
        rule(False, f"Tensors must be {layout[1]}, got strides {x.stride()} for {tuple(x.shape)}")
    if x.dtype not in _MOVED:
        rule(False, f"Unsupported data type for HCCL: {x.dtype}; view it as torch.uint8")
    if x.storage_offset() and npu_format(x) == FRACTAL_NZ:
        # Programs match torch_npu's words.
        rule(False, "For a tensor of internal format, it's storage_offset must be 0")


def check_reduction(reduction: str, dtype: torch.dtype, scatters: bool) -> None:
    """Check a reduction of NPU tensors."""
    if reduction in ("BAND", "BOR", "BXOR"):
        rule(
            False, f"Cannot use ReduceOp.{reduction} with HCCL; it has SUM, AVG, PRODUCT, MIN, MAX"
        )
    if dtype in _FLOATS:
        return
    taken = dtype in _INTEGERS | _WIDE or (dtype in _CAST and not scatters)
    rule(taken, f"Unsupported data type for a reduction by HCCL: {dtype}; cast it to float32")
    rule(reduction != "PREMUL_SUM" or dtype.is_floating_point, f"PREMUL_SUM cannot take {dtype}")
    if dtype in _WIDE:
        require_feature("reduces_wide", f"reduction of {dtype} (Unsupported data type)")
    if reduction == "AVG" and not dtype.is_floating_point:
        require_feature("reduces_wide", f"AVG of {dtype}; use SUM and divide")

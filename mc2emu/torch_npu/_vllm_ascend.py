"""The kernels that vllm-ascend would compile for itself, as far as a plain MoE model needs them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

import torch

from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.formulas._common import segment_of
from mc2emu.torch_npu.formulas._gating import npu_moe_gating_top_k


def install() -> None:
    """Supply them, before vllm-ascend's modules are imported."""
    import_module("vllm.triton_utils").triton.jit = _TritonKernel.of

    @torch.library.custom_op("_C_ascend::moe_gating_top_k", mutates_args=())  # type: ignore[untyped-decorator]
    def moe_gating_top_k(
        x: Tensor,
        k: int,
        k_group: int,
        group_count: int,
        group_select_mode: int,
        renorm: int,
        norm_type: int,
        out_flag: bool,
        routed_scaling_factor: float,
        eps: float,
        bias_opt: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        arguments = dict(locals())
        return npu_moe_gating_top_k(bias=arguments.pop("bias_opt"), **arguments)


def _compute_slot_mapping_kernel(
    grid: tuple[int],
    tokens: int,
    most_tokens: int,
    starts: Tensor,
    positions: Tensor,
    blocks: Tensor,
    stride: int,
    block_size: int,
    slots: Tensor,
    **constants: int,
) -> None:
    """Write each token's slot in the paged cache, and pad the rest."""
    if constants["TOTAL_CP_WORLD_SIZE"] > 1:
        raise NotImplementedError("vllm-ascend's context parallelism is not emulated by mc2emu")
    requests, own = segment_of(starts[: grid[0]].diff(), tokens), positions[:tokens]
    slots[:tokens] = blocks[requests, own // block_size] * block_size + own % block_size
    slots[tokens:most_tokens] = constants["PAD_ID"]


class _TritonKernel:
    """A function under `triton.jit`, which is launched as kernel[grid](arguments)."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__name__, self.fn = function.__name__, function

    @staticmethod
    def of(function: Any = None, **options: Any) -> Any:
        """Take the place of `triton.jit`, with or without options."""
        return _TritonKernel if function is None else _TritonKernel(function)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        is_ours = self.__name__ == _compute_slot_mapping_kernel.__name__
        return partial(_compute_slot_mapping_kernel, grid) if is_ours else self()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"the Triton kernel {self.__name__} is not emulated by mc2emu")

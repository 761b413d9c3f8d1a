"""The limits of each chip's MoE dispatch and combine kernels, as its host code checks them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from mc2emu._arguments import either_of
from mc2emu.calls._call import Rule
from mc2emu.formats._format import COMBINE_INT8, TOKEN_FORMATS
from mc2emu.formats._layout import ceil_div, round_up
from mc2emu.machines._chips import A2, A3, A950, Chip
from mc2emu.machines._scope import Allowed, CallFacts, Range, Scope
from mc2emu.moe._wire import BLOCK_FORMATS, MX_FORMATS

if TYPE_CHECKING:
    from mc2emu.moe._tokens import TokenCall

HIERARCHY, FULLMESH_V2 = "hierarchy", "fullmesh_v2"
WINDOW = "HCCL_BUFFSIZE"  # the argument of a refusal for lack of room
_MIB = 1 << 20


class MoeKernel(NamedTuple):
    """The limits of one chip's kernel for a comm_alg. The defaults are Atlas A3's full mesh."""

    names: tuple[str, ...]  # the values of comm_alg that select it
    ranks: Range = Range(2, 768)
    experts: int = 1024
    hidden: Range = Range(1024, 8192)
    tokens: int = 512
    top_k: int = 16
    shared_experts: int = 4
    server_ranks: int = 0
    mask_axes: int = 2
    special_experts: bool = True
    dispatch_formats: tuple[str, ...] = ("token_int8",)
    combine_formats: tuple[str, ...] = (COMBINE_INT8,)
    forwards: tuple[str, ...] = ()  # types of already quantized tokens that dispatch passes on
    drops_weights: bool = False  # whether combine takes an empty expert_scales
    by_ordinals: bool = False  # whether version 2's assist_info holds ordinals, not sources


_A2 = MoeKernel(
    ("", "fullmesh"),
    ranks=Range(2, 384),
    hidden=Range(32, 10240, 32),
    tokens=256,
    shared_experts=0,
    combine_formats=(),
    forwards=("int32",),
    by_ordinals=True,
)
_A3 = MoeKernel(("", "fullmesh_v1"))
_A950 = _A3._replace(
    ranks=Range(2, 1024),
    drops_weights=True,
    dispatch_formats=(*TOKEN_FORMATS, *BLOCK_FORMATS, *MX_FORMATS),
    combine_formats=(COMBINE_INT8, "mxfp8_e4m3", "mxfp8_e5m2"),
    forwards=("float8_e4m3fn", "float8_e5m2", "uint8", "hif8", *BLOCK_FORMATS, *MX_FORMATS),
)
_HIERARCHICAL = MoeKernel((HIERARCHY,), experts=512, shared_experts=0, special_experts=False)
MOE_KERNELS = {
    A2: (_A2, _HIERARCHICAL._replace(ranks=Range(8, 64, 8), hidden=_A2.hidden, server_ranks=8)),
    A3: (
        _A3,
        _A3._replace(names=(FULLMESH_V2,), tokens=256, top_k=12),
        _HIERARCHICAL._replace(
            ranks=Range(16, 256, 16),
            hidden=Range(1024, 7168, 32),
            tokens=256,
            server_ranks=16,
            mask_axes=1,
        ),
    ),
    A950: (_A950, _A950._replace(names=(FULLMESH_V2,), tokens=256, top_k=12)),
}


def kernel_named(chip: Chip, comm_alg: str) -> MoeKernel:
    """Return the kernel that a comm_alg asks for."""
    for kernel in MOE_KERNELS[chip]:
        if comm_alg in kernel.names:
            return kernel
    names = [repr(name) for kernel in MOE_KERNELS[chip] for name in kernel.names]
    raise ValueError(f"comm_alg must be {either_of(names)}, got {comm_alg!r}")


def kernel_run(chip: Chip, comm_alg: str, ranks: int) -> MoeKernel:
    """Return the kernel that runs. On Atlas A2 it also depends on the ranks and environment."""
    kernel = kernel_named(chip, comm_alg)
    if chip is not A2:
        return kernel
    links = (os.environ.get(f"HCCL_INTRA_{link}_ENABLE") for link in ("PCIE", "ROCE"))
    hierarchical = comm_alg == HIERARCHY or (not comm_alg and tuple(links) == ("1", "0"))
    return kernel_named(chip, HIERARCHY if hierarchical and ranks > 8 else "")


def moe_rules(call: TokenCall, chip: Chip) -> Iterator[Rule]:
    """Yield the reasons why a chip would refuse a dispatch or a combine."""
    layer, tokens = call.layer, call.most_tokens
    try:
        kernel = kernel_named(chip, HIERARCHY if layer.server_ranks else call.comm_mode or "")
    except ValueError as error:
        yield "comm_alg", f"has no such kernel: {error}"
        return
    forwards = () if call.returns else kernel.forwards
    facts: dict[str, tuple[str | int, Allowed]] = {
        "ranks": (layer.ranks, kernel.ranks),
        "experts": (layer.experts, Range(1, kernel.experts)),
        "hidden": (call.hidden, kernel.hidden),
        "tokens": (tokens if call.tokens else 0, Range(1, kernel.tokens)),
        "top_k": (call.top_k, Range(1, min(kernel.top_k, layer.ids))),
        "shared experts": (layer.shared_experts, Range(0, kernel.shared_experts)),
        "server_ranks": (layer.server_ranks, (kernel.server_ranks,)),
        "dtype": (call.dtype, ("float16", "bfloat16", *forwards)),
    }
    if call.wire.converts:
        formats = kernel.combine_formats if call.returns else kernel.dispatch_formats
        facts["format"] = call.wire.name, ("plain", *formats)
    limits = tuple((name, allowed) for name, (_, allowed) in facts.items())
    own = CallFacts(call.op, {name: value for name, (value, _) in facts.items()})
    for name, value, inside in Scope(call.op, limits).misses(own):
        yield name, f"takes {name} {inside}", value
    if call.mask_axes > kernel.mask_axes:
        yield "mask", "takes only a 1-D mask of tokens, not a (tokens, top_k) mask"
    if layer.ids > layer.experts and not kernel.special_experts:
        yield "zero_experts", "has no zero or copy experts"
    if "shared_output" in call.extras and (layer.shared_ranks or not kernel.shared_experts):
        where = "on a full mesh with no shared ranks, and not on Atlas A2"
        yield "shared_output", f"takes shared_output only {where}"
    if chip is A2:
        if layer.ranks > 8 and layer.ranks % 8:
            yield "ranks", "takes up to 8 ranks or a multiple of 8", layer.ranks
        if layer.server_ranks and layer.ranks <= 8:
            yield "server_ranks", "runs the full mesh on up to 8 ranks, never the hierarchy"
    else:
        if (counts := layer.local * layer.ranks) > 2048:
            yield "experts", "takes at most 2,048 for ranks times local experts", counts
        if (call.global_bs or 0) % layer.ranks:
            rule = f"takes a global_bs that is a multiple of {layer.ranks}"
            yield "global_bs", rule, call.global_bs
        if call.mask_axes and tokens > call.tokens:
            yield "mask", "takes no mask if global_bs is above the tokens times the ranks"
        if layer.server_ranks and tokens > call.tokens:
            yield "x", "takes the hierarchy only with the same number of tokens on all ranks"
    if (needed := window_mib(call, chip)) > call.machine.window_mib:
        yield WINDOW, f"needs {WINDOW}={needed} (MiB) or more", f"{call.machine.window_mib:g}"


def window_mib(call: TokenCall, chip: Chip) -> int:
    """Return the least HCCL_BUFFSIZE with which a chip takes a call."""
    return ceil_div(_window_bytes(call, chip, call.most_tokens), _MIB)


def _window_bytes(call: TokenCall, chip: Chip, tokens: int) -> int:
    """Return the window's size. Each half must hold the worst case, even if rows are quantized."""
    layer, row = call.layer, 2 * call.hidden
    if layer.server_ranks:  # the hierarchy: only a lower bound is known, and only on Atlas A3
        return 0 if chip is A2 else 405 * _MIB
    if chip is A2:
        return 2 * (tokens * layer.ranks * min(layer.local, call.top_k) * row + 2 * _MIB)
    slot = 512 * ceil_div(round_up(row, 32) + 44, 480 if call.comm_mode == FULLMESH_V2 else 512)
    returned = (call.top_k + layer.shared_experts) * round_up(row, 512)
    flags = 1024 * layer.ranks if chip is A950 else 0
    return 2 * tokens * (layer.local * layer.ranks * slot + returned) + flags

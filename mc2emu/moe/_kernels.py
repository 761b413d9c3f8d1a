"""The limits of each chip's MoE dispatch and combine kernels, as its host code checks them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from mc2emu._arguments import either_of
from mc2emu.calls._call import Rule
from mc2emu.formats._format import COMBINE_INT8, TOKEN_FORMATS
from mc2emu.formats._layout import ceil_div, round_up
from mc2emu.machines._chips import A2, A3, A950, Chip
from mc2emu.machines._scope import WINDOW, Allowed, CallFacts, Range, Scope
from mc2emu.moe._wire import BLOCK_FORMATS, MX_FORMATS

if TYPE_CHECKING:
    from mc2emu.moe._tokens import TokenCall

HIERARCHY, FULLMESH_V2 = "hierarchy", "fullmesh_v2"
_MIB = 1 << 20


# The bytes of the window that a call needs. They are for the worst case of 16-bit rows.


def _mesh_window(call: TokenCall) -> int:
    layer, row = call.layer, 2 * call.hidden
    slot = 512 * ceil_div(round_up(row, 32) + 44, 480 if call.comm_mode == FULLMESH_V2 else 512)
    returned = (call.top_k + layer.shared_experts) * round_up(row, 512)
    return 2 * call.most_tokens * (layer.local * layer.ranks * slot + returned)


def _a2_window(call: TokenCall) -> int:
    rows = call.most_tokens * call.ranks * min(call.layer.local, call.top_k)
    return 2 * (rows * 2 * call.hidden + 2 * _MIB)


def _hierarchy_window(call: TokenCall) -> int:
    row = 2 * call.hidden + 3 * (call.top_k + 7) // 8 * 32 + 64
    return call.experts * call.most_tokens * row + 404 * _MIB


def _version_1_window(call: TokenCall) -> int:
    return 2 * call.ranks * call.most_tokens * call.layer.local * 2 * call.hidden


def _ccu_window(call: TokenCall) -> int:
    block = call.most_tokens * call.layer.local * round_up(2 * call.hidden, 512)
    counts = 0 if call.returns else 512
    return 2 * call.ranks * (block + counts) + 1024 * call.machine.cube_cores


class MoeKernel(NamedTuple):
    """The limits of one chip's kernel for a comm_alg. The defaults are Atlas A3's full mesh."""

    names: tuple[str, ...]  # the values of comm_alg that select it
    version: int = 2
    combines: bool = True  # whether combine takes those names too
    ranks: Allowed = Range(2, 768)
    experts: int = 1024
    local_experts: int = 1024  # in dispatch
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
    drops_weights: bool = True  # whether combine takes an empty expert_scales
    by_ordinals: bool = False  # whether its assist_info holds ordinals, not sources
    window: Callable[[TokenCall], int] = _mesh_window
    buffers: int = 1  # the window's size, in units of HCCL_BUFFSIZE
    # The vendor's arguments that it refuses, and those that it takes but does not act on.
    refuses: tuple[str, ...] = ()
    ignores: tuple[str, ...] = ()


_A2 = MoeKernel(
    ("", "0", "fullmesh"),
    ranks=Range(1, 384),
    hidden=Range(32, 10240, 32),
    tokens=256,
    shared_experts=0,
    combine_formats=(),
    forwards=("int32",),
    drops_weights=False,
    by_ordinals=True,
    window=_a2_window,
    refuses=("elastic_info", "const_expert_num"),
)
_A2_HIERARCHY = _A2._replace(
    names=(HIERARCHY,),
    ranks=Range(8, 64, 8),
    experts=512,
    tokens=512,
    server_ranks=8,
    combine_formats=(COMBINE_INT8,),
    forwards=(),
    window=lambda _: 0,
)
_A2_FIRST = _A2._replace(
    version=1,
    ranks=Range(8, 256, 8),
    experts=512,
    local_experts=24,
    hidden=Range(32, 7168, 32),
    forwards=(),
)
_A3 = MoeKernel(("", "fullmesh_v1"))
_A3_HIERARCHY = MoeKernel(
    (HIERARCHY,),
    ranks=Range(16, 256, 16),
    experts=512,
    hidden=Range(32, 7168, 32),
    tokens=256,
    shared_experts=0,
    server_ranks=16,
    mask_axes=1,
    special_experts=False,
    window=_hierarchy_window,
    refuses=("elastic_info", "performance_info"),
)
_A3_FIRST = MoeKernel(
    ("",),
    version=1,
    ranks=(8, 16, 32, 64, 128, 144, 256, 288),
    experts=512,
    hidden=Range(7168, 7168),
    top_k=8,
    mask_axes=0,
    drops_weights=False,
    by_ordinals=True,
    window=_version_1_window,
)
_A950 = MoeKernel(
    ("",),
    ranks=Range(2, 1024),
    dispatch_formats=(*TOKEN_FORMATS, *BLOCK_FORMATS, *MX_FORMATS),
    combine_formats=(COMBINE_INT8, "mxfp8_e4m3", "mxfp8_e5m2"),
    forwards=("float8_e4m3fn", "float8_e5m2", "uint8", "hif8", *BLOCK_FORMATS, *MX_FORMATS),
    window=lambda call: _mesh_window(call) + 1024 * call.ranks + _MIB,
    buffers=2,
)
_CCU = _A950._replace(
    names=("ccu",),
    mask_axes=1,
    dispatch_formats=tuple(name for name in _A950.dispatch_formats if "fp4" not in name),
    drops_weights=False,
    by_ordinals=True,
    window=_ccu_window,
    refuses=("performance_info",),
    ignores=("zero_expert_num", "copy_expert_num", "comm_quant_mode"),
)
_KERNELS = {
    A2: (
        _A2,
        _A2_HIERARCHY,
        _A2_FIRST,
        _A2_HIERARCHY._replace(
            version=1, ranks=_A2_FIRST.ranks, hidden=_A2_FIRST.hidden, tokens=256
        ),
    ),
    A3: (_A3, _A3._replace(names=(FULLMESH_V2,), tokens=256, top_k=12), _A3_HIERARCHY, _A3_FIRST),
    A950: (
        _A950,
        _A950._replace(names=("fullmesh_v1",), combines=False),
        _A950._replace(names=(FULLMESH_V2,), combines=False, top_k=12),
        _CCU,
        _A3_FIRST._replace(
            ranks=(2, 4, *_A3_FIRST.ranks),
            window=lambda call: _version_1_window(call) + _MIB,
            buffers=2,
        ),
    ),
}


def kernel_named(chip: Chip, comm_alg: str, version: int, combines: bool) -> MoeKernel:
    """Return the kernel of dispatch or combine that a comm_alg asks for."""
    kernels = [x for x in _KERNELS[chip] if x.version == version and (x.combines or not combines)]
    for kernel in kernels:
        if comm_alg in kernel.names:
            return kernel
    names = [repr(name) for kernel in kernels for name in kernel.names]
    raise ValueError(f"comm_alg must be {either_of(names)}, got {comm_alg!r}")


def kernel_run(chip: Chip, comm_alg: str, version: int, combines: bool, ranks: int) -> MoeKernel:
    """Return the kernel that runs. The chips before the 950 do not always read comm_alg."""
    links = [os.environ.get(f"HCCL_INTRA_{link}_ENABLE") for link in ("PCIE", "ROCE")]
    if chip is A2 and version == 2 and ranks <= 8:
        comm_alg = ""
    elif chip is A2 and comm_alg in ("", "0") and links == ["1", "0"]:
        comm_alg = HIERARCHY
    elif chip is A3 and combines and comm_alg != HIERARCHY:
        comm_alg = ""
    return kernel_named(chip, comm_alg, version, combines)


def _kernel_of(call: TokenCall, chip: Chip) -> MoeKernel:
    name = HIERARCHY if call.layer.server_ranks else call.comm_mode or ""
    return kernel_named(chip, name, call.request.arguments.get("version", 2), call.returns)


def moe_rules(call: TokenCall, chip: Chip) -> Iterator[Rule]:
    """Yield the reasons why a chip would refuse a dispatch or a combine."""
    layer, tokens = call.layer, call.most_tokens
    try:
        kernel = _kernel_of(call, chip)
    except ValueError as error:
        yield "comm_alg", f"has no such kernel: {error}"
        return
    forwards = () if call.returns else kernel.forwards
    top_k = kernel.top_k if kernel is _CCU and call.returns else min(kernel.top_k, layer.ids)
    facts: dict[str, tuple[str | int, Allowed]] = {
        "ranks": (layer.ranks, kernel.ranks),
        "experts": (layer.experts, Range(1, kernel.experts)),
        "hidden": (call.hidden, kernel.hidden),
        "tokens": (tokens if call.tokens else 0, Range(1, kernel.tokens)),
        "top_k": (call.top_k, Range(1, top_k)),
        "shared experts": (layer.shared_experts, Range(0, kernel.shared_experts)),
        "server_ranks": (layer.server_ranks, (kernel.server_ranks,)),
        "dtype": (call.dtype, ("float16", "bfloat16", *forwards)),
    }
    if not call.returns:
        facts["local experts"] = layer.local, Range(1, kernel.local_experts)
    if call.dtype == "int32":
        facts["hidden"] = call.hidden, kernel.hidden._replace(max=kernel.hidden.max // 2)
    if call.wire.converts:
        formats = kernel.combine_formats if call.returns else kernel.dispatch_formats
        facts["format"] = call.wire.name, ("plain", *formats)
    limits = tuple((name, allowed) for name, (_, allowed) in facts.items())
    own = CallFacts(call.op, {name: value for name, (value, _) in facts.items()})
    for name, value, inside in Scope(call.op, limits).misses(own):
        yield name, f"takes {name} {inside}", value
    if call.mask_axes > kernel.mask_axes:
        what = "only a 1-D mask of tokens, not a (tokens, top_k)" if kernel.mask_axes else "no"
        yield "mask", f"takes {what} mask"
    if layer.ids > layer.experts and not kernel.special_experts:
        yield "zero_experts", "has no zero or copy experts"
    if "shared_output" in call.extras and (layer.shared_ranks or not kernel.shared_experts):
        where = "on a full mesh with no shared ranks, and not on Atlas A2"
        yield "shared_output", f"takes shared_output only {where}"
    if kernel.version == 1 and layer.ranks % (layer.shared_ranks or 1):
        yield "shared_ranks", f"takes shared_ranks that divide {layer.ranks}", layer.shared_ranks
    if chip is A2:
        if layer.ranks > 8 and layer.ranks % 8:
            yield "ranks", "takes up to 8 ranks or a multiple of 8", layer.ranks
        if layer.server_ranks and layer.ranks <= 8 and kernel.version == 2:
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
    if (needed := window_mib(call, chip) or 0) > call.machine.window_mib:
        yield WINDOW, f"needs {WINDOW}={needed} (MiB) or more", f"{call.machine.window_mib:g}"


def window_mib(call: TokenCall, chip: Chip) -> int | None:
    """Return the least HCCL_BUFFSIZE with which a chip takes a call, if it has the kernel."""
    try:
        kernel = _kernel_of(call, chip)
    except ValueError:
        return None
    return ceil_div(kernel.window(call), kernel.buffers * _MIB)

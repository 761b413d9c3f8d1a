"""What the vendor's fused functions have in common."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from mc2emu._operators import FUSED, bind_fused
from mc2emu.formats._rows import as_rows
from mc2emu.formats._tensor import Tensor
from mc2emu.machines._machine import Machine
from mc2emu.machines._rules import refusals
from mc2emu.npu._operands import is_transposed, kind_of_operand
from mc2emu.runtime._communicator import Communicator
from mc2emu.torch_npu._rules import either, require_machine, rule, series
from mc2emu.torch_npu._tensors import Given


def check_operands(x1: Given, x2: Given, comm_turn: int, axes: tuple[int, ...]) -> None:
    """Apply the rules that hold whatever the element types are."""
    either(comm_turn, "comm_turn", 0)
    if len(x1.shape) not in (2, 3) or len(x2.shape) != 2:
        raise ValueError(f"x1 must have 2 or 3 axes and x2 2, got {x1.shape} and {x2.shape}")
    rule(len(x1.shape) in axes, f"x1 must be (m, k), got {x1.shape}")
    rule(not x1.transposed, "x1 may not be transposed; only x2 may")
    rule(not x1.is_nz, "x1 must have the ND format, not NZ")


def weights(x1: Given, x2: Given) -> dict[str, Any]:
    """Return b and transpose_b for operands with one element in each entry."""
    if x1.shape[-1] != x2.shape[0]:
        raise ValueError(f"x1 is {x1.shape}, so x2 must be ({x1.shape[-1]}, n); got {x2.shape}")
    return {"b": x2.array.T if x2.transposed else x2.array, "transpose_b": x2.transposed}


def run(
    op: str,
    comm: Communicator,
    comm_mode: str | None,
    arguments: Mapping[str, Any],
    **tensors: Tensor,
) -> Any:
    """Call the Communicator with its own `arguments`, if a chosen machine would take them."""
    either(comm_mode, "comm_mode", None, "ai_cpu", "aiv", "ccu")
    # The device gives the same bits in every run, which float32 BLAS would not on every host.
    options: dict[str, Any] = {"accumulate": "float64", **arguments}
    fixed = os.environ.get("HCCL_DETERMINISTIC", "").lower() in ("true", "strict")
    if fixed and FUSED[op].contract.reduces:
        options["deterministic"] = True
    a, b = options.pop("a"), options.pop("b")
    kinds = kind_of_operand(a, "x1"), kind_of_operand(b, "x2")
    (m, k), n = as_rows(a).shape, b.shape[not is_transposed(kinds[1], options)]
    call = bind_fused(op, comm.size, (m, k, n), kinds, options)

    def objections(machine: Machine) -> Iterator[str]:
        yield from refusals(call, machine)
        if (series(machine), comm_mode) in (("910", "ccu"), ("950", "aiv")):
            yield f"there is no comm_mode {comm_mode!r}"
        if series(machine) == "910" and call.problem.contract.regathers and not m * k * n:
            yield "x1 and x2 may not be empty"

    require_machine(objections)
    return getattr(comm, op)(a, b, **tensors, **options)

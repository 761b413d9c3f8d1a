"""What the vendor's fused functions have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from mc2emu._operators import FUSED
from mc2emu.fused._call import COMM_MODES
from mc2emu.machines._chips import Chip, chip_of
from mc2emu.machines._machine import Machine
from mc2emu.machines._setting import fixed_order
from mc2emu.torch_npu._rules import Group, either, rule
from mc2emu.torch_npu._tensors import TensorArg


def check_operands(x1: TensorArg, x2: TensorArg, comm_turn: int, axes: tuple[int, ...]) -> None:
    """Apply the rules that hold whatever the element types are."""
    either(comm_turn, "comm_turn", 0)
    if len(x1.shape) not in (2, 3) or len(x2.shape) != 2:
        raise ValueError(f"x1 must be 2-D or 3-D and x2 2-D, got {x1.shape} and {x2.shape}")
    rule(len(x1.shape) in axes, f"x1 must be (m, k), got {x1.shape}")
    rule(not x1.transposed, "x1 may not be transposed; only x2 may")
    x1.expect_nd()


def weights(x1: TensorArg, x2: TensorArg) -> dict[str, Any]:
    """Return the arguments b and transpose_b, for operands that are not packed."""
    if x1.shape[-1] != x2.shape[0]:
        raise ValueError(f"x1 is {x1.shape}, so x2 must be ({x1.shape[-1]}, n); got {x2.shape}")
    return {"b": x2.array.T if x2.transposed else x2.array, "transpose_b": x2.transposed}


def run(
    op: str,
    group: Group,
    comm_mode: str | None,
    arguments: Mapping[str, Any],
    x2: TensorArg,
    *,
    own_rules: Callable[[Chip], Iterable[str]] = lambda _: (),
    usual_mode: str | None = None,
) -> Any:
    """Run an operator as the first machine that accepts the call would.

    `arguments` are the Communicator's. `usual_mode` is the default comm_mode on chips that have
    that mode.
    """
    either(comm_mode, "comm_mode", None, *COMM_MODES)

    def arguments_on(machine: Machine | None) -> dict[str, Any]:
        usual = usual_mode if (chip := chip_of(machine)) and usual_mode in chip.comm_modes else None
        fixed = FUSED[op].contract.reduces and fixed_order(machine)
        order = {"deterministic": fixed} if fixed else {}
        return {**arguments, **order, "comm_mode": comm_mode or usual}

    def objections(machine: Machine) -> Iterator[str]:
        if not (chip := chip_of(machine)):
            return
        yield from own_rules(chip)
        if x2.sliced and (op not in chip.sliced_x2 or arguments_on(machine)["comm_mode"] == "aiv"):
            yield "x2 must be contiguous or the transpose of that, not a slice; call contiguous()"
        if x2.kind == "int4" and chip.int4_in_int8_along_n:
            if x2.held_in != "int8":
                yield f"int4 weights must be held in int8, not {x2.held_in}"
            if x2.transposed:
                yield "int4 weights must be packed along n, so x2 may not be transposed"

    return group.run(op, arguments_on, objections)

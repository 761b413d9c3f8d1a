"""A machine: the constants of the timing model, and what its vendor's operators accept."""

from __future__ import annotations

from dataclasses import Field, dataclass, field, fields
from typing import Any

from mc2emu._arguments import number_above, whole_number
from mc2emu.machines._scope import Scope

TOPOLOGIES = ("mesh", "switch")
# Far beyond any hardware, and far enough within a float's range that no time overflows.
_LEAST, _MOST = 1e-9, 1e12
# A larger fraction than this is taken for a percentage.
_FRACTION = 10


class FirstFit(float):
    """A constant as the first release's calibrate wrote it, which knew no upper limits."""


def _constant(
    default: float, fitted_by: str | None = None, zero: bool = False, most: float = _MOST
) -> Any:
    """Declare a constant, the measurements that depend on it, whether 0 will do, and its limit."""
    return field(default=default, metadata={"fitted_by": fitted_by, "zero": zero, "most": most})


@dataclass(frozen=True, kw_only=True)
class Machine:
    """One NPU die, and its links to the others. The manual's page on timing explains each field.

    Rates are in one direction, and GB are 10^9 bytes. The defaults are round figures for Atlas A2.
    """

    name: str
    cube_cores: int
    l2_mib: float
    soc: str = ""  # the name by which torch_npu knows the chip

    clock_ghz: float = _constant(1.8)
    memory_gb_per_s: float = _constant(1300, "matmul")
    cube_efficiency: float = _constant(0.9, "matmul", most=1)
    launch_us: float = _constant(10, "matmul", zero=True)
    block_us: float = _constant(0.5, "matmul", zero=True)
    unaligned_penalty: float = _constant(0.4, "matmul", zero=True, most=_FRACTION)
    l2_penalty: float = _constant(0.3, "matmul", zero=True, most=_FRACTION)

    vector_gops: float = _constant(4608, "quantized")
    task_us: float = _constant(1, zero=True)

    topology: str = "mesh"
    link_gb_per_s: float = _constant(19, "collective")
    reduce_gb_per_s: float = _constant(1600, "collective")
    collective_launch_us: float = _constant(10, "collective", zero=True)
    step_us: float = _constant(1.5, "collective", zero=True)
    message_us: float = _constant(0.6, zero=True)
    window_mib: float = _constant(200)

    ranks_per_server: int = 8
    network_gb_per_s: float = _constant(20, "network")
    network_step_us: float = _constant(8.5, "network", zero=True)

    turn_us: float = _constant(3, "fused", zero=True)
    fused_link_share: float = _constant(1, "fused", most=_FRACTION)
    row_overhead_bytes: float = _constant(64, "fused", zero=True)
    stride_penalty: float = _constant(0.1, "fused", zero=True, most=_FRACTION)
    contention: float = _constant(0.05, "fused", zero=True, most=1)

    # None if nothing is known of the machine's operators.
    accepts: tuple[Scope, ...] | None = None
    measured: tuple[Scope, ...] = ()

    def __post_init__(self) -> None:
        for key in "name", "soc":
            if not isinstance(text := getattr(self, key), str):
                raise TypeError(f"{key} must be a string, got {text!r}")
        whole_number(self.cube_cores, "cube_cores", 1, 2**30)
        whole_number(self.ranks_per_server, "ranks_per_server", 1, 2**30)
        number_above(self.l2_mib, "l2_mib", 0, most=2**30)
        if str(self.topology).lower() not in TOPOLOGIES:
            raise ValueError(f"topology must be 'mesh' or 'switch', got {self.topology!r}")
        object.__setattr__(self, "topology", self.topology.lower())
        for constant in CONSTANTS:
            name, value = constant.name, getattr(self, constant.name)
            zero, most = constant.metadata["zero"], constant.metadata["most"]
            if value != 0 or not zero:
                number_above(value, name, 0 if zero else _LEAST, _MOST)
            if value > most and not isinstance(value, FirstFit):
                raise ValueError(
                    f"{name} is a fraction of at most {most}, got {value!r}; "
                    f"for {value:g}%, write {value / 100:g}"
                )


CONSTANTS: tuple[Field[Any], ...] = tuple(key for key in fields(Machine) if key.metadata)

"""Brings a machine file's table to the present version. A file that names none has version 1."""

from __future__ import annotations

from typing import Any

from mc2emu._arguments import whole_number
from mc2emu.machines._machine import AIV, CONSTANTS, Unbounded
from mc2emu.machines._scope import ROOTED_OPS

VERSION = 2
# The first `calibrate` wrote exactly these keys beside its tables, and limited no ratio.
_FIRST_FIT = """cube_cores l2_mib soc clock_ghz memory_gb_per_s cube_efficiency launch_us block_us
unaligned_penalty l2_penalty vector_gops task_us topology link_gb_per_s reduce_gb_per_s
collective_launch_us step_us message_us window_mib ranks_per_server network_gb_per_s network_step_us
turn_us fused_link_share row_overhead_bytes stride_penalty contention"""


def migrated(table: dict[str, Any]) -> dict[str, Any]:
    """Return the table in the present version's layout, without the key `version`."""
    version = whole_number(table.pop("version", 1), "version", 1)
    if version > VERSION:
        raise ValueError(f"its layout has version {version}; a later mc2emu may read it")
    if version == VERSION:
        return table
    if isinstance(measured := table.get("measured"), dict):  # an operator could have one table
        table["measured"] = {op: x if isinstance(x, list) else [x] for op, x in measured.items()}
    if isinstance(accepts := table.get("accepts"), dict) and "all_gather" in accepts:
        table["accepts"] = {op: {"format": ["plain"]} for op in ROOTED_OPS} | accepts
    # Atlas A3 was timed in AIV mode. A file that tunes the engines of that mode still is.
    engines = table.get("engines") if str(table.get("base")).lower() == "atlas-a3" else None
    if isinstance(engines, dict) and engines.keys() & {"aiv", "aiv_all_to_all"}:
        table.setdefault("mode", AIV)
    if table.keys() - {"name", "accepts", "measured"} == set(_FIRST_FIT.split()):
        fitted = (key.name for key in CONSTANTS if isinstance(table.get(key.name), float))
        table |= {name: Unbounded(table[name]) for name in fitted}
    return table

"""The columns of a row that times attention, a grouped matmul or a vector kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

_SEQUENCE, _HEADS = ("batch", "q_len", "kv_len"), ("heads", "kv_heads", "head_dim")
_TRAFFIC = "read", "written", "elements", "width"
KERNEL_NUMBERS = (*_SEQUENCE, *_HEADS, "value_dim", "groups", *_TRAFFIC)
_FLAGS = "causal", "backward", "shares_cache"

Cells = Mapping[str, str]
Reader = Callable[[str], Any]  # reads a column's cell, as a count or as a flag


def _attention(cells: Cells, count: Reader, flag: Reader) -> dict[str, Any]:
    return {
        "sequences": (tuple(map(count, _SEQUENCE)),),
        "value_dim": count("value_dim" if "value_dim" in cells else "head_dim"),
        **{name: count(name) for name in _HEADS},
        **{name: bool(flag(name)) for name in _FLAGS},
    }


def _grouped(cells: Cells, count: Reader, flag: Reader) -> dict[str, Any]:
    """The m rows are divided evenly among the groups."""
    rows, taller = divmod(count("m"), groups := count("groups"))
    return {
        "groups": ((taller, rows + 1), (groups - taller, rows)),
        "transpose_b": bool(flag("trans_b")),
        **{name: count(name) for name in "kn"},
        **{name: cells.get(name, cells["dtype"]) for name in ("b_dtype", "out_dtype")},
    }


def _vector(cells: Cells, count: Reader, flag: Reader) -> dict[str, Any]:
    return {"kernel": cells.get("kernel", "copy"), **{name: count(name) for name in _TRAFFIC}}


# For each kernel, what reads its sizes other than the dtype.
KERNEL_SIZES = {"attention": _attention, "grouped_matmul": _grouped, "vector": _vector}

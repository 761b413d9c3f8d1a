"""Reads the published tables of single-device kernels for refit.py. Each has its own layout."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from mc2emu.calls._kernels import vector_sizes
from mc2emu.calls._profiled import dtype_named, kernel_of_type

Cells = dict[str, str]
Kernel = tuple[str, dict[str, Any]]  # the arguments of kernel_time
Tensor = tuple[Sequence[int], str]  # a shape and a dtype
BF16 = "bfloat16"


class Timed(NamedTuple):
    """A row: its machine, and the kernels whose times add up to its time, the main one first."""

    machine: str
    kernels: list[Kernel]
    time_us: float


def vector(kernel: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Kernel:
    """Describe a kernel of the vector cores by its tensors."""
    return "vector", vector_sizes(kernel, inputs, outputs)


def row_kernel(kernel: str, inputs: Sequence[Tensor]) -> Kernel:
    """Describe a vector kernel whose results follow from its first operand."""
    (*rows, width), dtype = inputs[0]
    half, scales = (*rows, width // 2), (rows, "float32")
    outputs: dict[str, list[Tensor]] = {
        "swiglu": [(half, dtype)],
        "dequant_swiglu_quant": [(half, "int8"), scales],
        "dynamic_quant": [(inputs[0][0], "int8"), scales],
        "quantize": [(inputs[0][0], "int8")],
        "add_rms_norm": [inputs[0], inputs[0], scales],
        "add_rms_norm_dynamic_quant": [(inputs[0][0], "int8"), inputs[0], scales],
        "apply_rotary_pos_emb": list(inputs[:2]),
    }
    return vector(kernel, inputs, outputs.get(kernel, inputs[:1]))


def matmul(rows: int | list[int], k: int, n: int, a: str, b: str, transposed: bool) -> Kernel:
    """Describe a matmul, or a grouped one if there is a list of rows. int8 gives bfloat16."""
    out = BF16 if a == "int8" else a
    sizes = {"k": k, "n": n, "dtype": a, "b_dtype": b, "out_dtype": out, "transpose_b": transposed}
    if isinstance(rows, int):
        return "matmul", {"m": rows, **sizes}
    return "grouped_matmul", {"groups": tuple((x, m) for m, x in Counter(rows).items()), **sizes}


def attention(q: Sequence[int], k: Sequence[int], dtype: str, causal: bool, **more: Any) -> Kernel:
    """Describe attention by the shapes (batch, length, heads, head_dim) of its query and key."""
    sizes = {"sequences": ((q[0], q[1], k[1]),), "heads": q[2], "kv_heads": k[2], "dtype": dtype}
    usual = {"head_dim": q[3], "value_dim": q[3], "backward": False, "shares_cache": False}
    return "attention", {**sizes, "causal": causal, **usual, **more}


def _attention_row(row: Cells) -> list[Kernel]:
    names = "batch", "q_len", "kv_len", "heads", "kv_heads", "head_dim"
    batch, q_len, kv_len, heads, kv_heads, width = (int(row[name]) for name in names)
    latent = {"value_dim": 512, "shares_cache": True} if row["kind"] == "mla" else {}
    q, k = (batch, q_len, heads, width), (batch, kv_len, kv_heads, width)
    return [attention(q, k, row["dtype"], row["causal"] == "1", **latent)]


def _matmul_row(row: Cells) -> list[Kernel]:
    m, k, n = (int(row[name]) for name in "mkn")
    return [matmul(m, k, n, row["dtype"], row["dtype"], row["trans_b"] == "1")]


def _quantized_matmul_row(row: Cells) -> list[Kernel]:
    x = (int(row["m"]), int(row["k"])), BF16
    return [*_matmul_row(row), row_kernel("dynamic_quant", [x])]


def _expert_row(row: Cells) -> list[Kernel]:
    """The router is taken as uniform, with the expected numbers of rows and of busy experts."""
    names = "tokens", "hidden", "intermediate", "experts", "local_experts", "topk"
    tokens, hidden, inner, experts, local, top_k = (int(row[name]) for name in names)
    rows, dtype = max(round(tokens * top_k * local / experts), 1), row["dtype"]
    busy = max(round(local * (1 - (1 - top_k / experts) ** tokens)), 1)
    groups = [(rows + expert) // busy for expert in range(busy)]
    activation = "dequant_swiglu_quant" if dtype == "int8" else "swiglu"
    return [
        matmul(groups, hidden, 2 * inner, dtype, dtype, False),
        row_kernel(activation, [((rows, 2 * inner), BF16)]),
        matmul(groups, inner, hidden, dtype, dtype, False),
        vector("moe_token_unpermute", [((rows, hidden), BF16)], [((tokens, hidden), BF16)]),
    ]


def _model_vector_row(row: Cells) -> list[Kernel]:
    kernel = {"static_quant": "quantize", "rope": "rotary_mul"}.get(row["op"], row["op"])
    x = (int(row["rows"]), int(row["columns"])), row["dtype"]
    return [row_kernel(kernel, [x, x] if kernel.startswith("add") else [x])]


def _operator_row(row: Cells) -> list[Kernel]:
    op, attrs = row["op"], json.loads(row["attrs"] or "{}")
    tensors = [
        x for x in zip(json.loads(row["shapes"]), row["dtypes"].split(), strict=True) if x[0]
    ]
    shapes, dtype = [shape for shape, _ in tensors], tensors[0][1]
    # These rows also time copies that the benchmark adds around the operator.
    others = row["kernels_on_910b2"]
    if "Transpose" in others or (row["chip"] == "910b2" and "+" in others):
        return []
    if op in ("gqa", "mha"):
        return [attention(shapes[0], shapes[1], dtype, attrs["is_causal"])]
    if op == "mla":
        axes = (0, 2, 1) if attrs["inputLayout"] == "BNSD" else (0, 1, 2)
        q, k = ([x[i] for i in axes] + [x[3] + shapes[1][3]] for x in (shapes[0], shapes[2]))
        latent = {"value_dim": shapes[4][3], "shares_cache": True}
        return [attention(q, k, dtype, attrs["is_causal"], **latent)]
    if "matmul" not in op:
        return [row_kernel({"softmax": "_softmax", "swi_glu": "swiglu"}.get(op, op), tensors)]
    (*batch, m, k), transposed = shapes[0], attrs.get("transpose_weight", False)
    n, ends = shapes[1][-2 if transposed else -1], attrs.get("group_list", ())
    groups = [m] * batch[0] if batch else [b - a for a, b in pairwise([0, *ends])]
    product = matmul(groups or m, k, n, dtype, tensors[1][1], transposed)
    product[1]["out_dtype"] = attrs.get("output_dtype", product[1]["out_dtype"])
    fused = [row_kernel("dequant_swiglu_quant", [((m, n), "int32")])] if "swiglu" in op else []
    return [product, *fused]


# The profile does not tell how much these move. Its matmuls are in matmul_in_models.
_UNSIZED = "MatMul", "Gather", "Index", "Embedding", "MemSet", "Slice"


def _profiled_row(row: Cells) -> list[Kernel]:
    if (kind := row["type"]).startswith(_UNSIZED):
        return []
    shapes, results = (
        [[int(x) for x in shape.split(",") if x.isdigit()] for shape in row[name].split(";")]
        for name in ("input_shapes", "output_shapes")
    )
    dtypes = [dtype_named(x) for x in row["input_dtypes"].split(";")]
    inputs, dtype = list(zip(shapes, dtypes, strict=True)), dtypes[0]
    if kind.startswith("FlashAttention"):
        q, k = ((batch, length, width // 128, 128) for length, batch, width in shapes[:2])
        return [attention(q, k, dtype, True, backward=kind.endswith("Grad"))]
    if kind == "Cast":  # the profile has no dtypes of results
        dtype = BF16 if dtype == "float32" else "float32"
    outputs: list[Tensor] = [(shape, dtype) for shape in results]
    if kind == "ApplyAdamWV2":
        outputs = list(inputs[:3])
    return [vector(kernel_of_type(kind), [] if kind.endswith("Like") else inputs, outputs)]


# Each table's reader, and its machine if the rows name none.
TABLES: dict[str, tuple[Callable[[Cells], list[Kernel]], str]] = {
    "a3_attention_prefill": (_attention_row, "atlas-a3"),
    "a3_attention_decode": (_attention_row, "atlas-a3"),
    "910b_mla_decode": (_attention_row, "ascend-910b2"),
    "matmul_in_models": (_matmul_row, ""),
    "a3_matmul_int8": (_quantized_matmul_row, ""),
    "a3_moe_ffn": (_expert_row, "atlas-a3"),
    "a3_vector_in_models": (_model_vector_row, "atlas-a3"),
    "operators": (_operator_row, ""),
    "910b4_training_kernels": (_profiled_row, "ascend-910b4"),
}
_CHIPS = {"910b2": "ascend-910b2", "950pr": "ascend-950"}


def read_kernels(path: Path) -> Iterator[Timed]:
    """Yield the rows of a table that can be predicted."""
    read, machine = TABLES[path.stem]
    for row in csv.DictReader(path.read_text().splitlines()):
        if kernels := read(row):
            name = machine or row.get("machine") or _CHIPS[row["chip"]]
            yield Timed(name, kernels, float(row["time_us"]))

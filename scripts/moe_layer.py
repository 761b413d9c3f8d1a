"""Run one expert-parallel MoE layer in each payload format, against the unsharded layer.

    python scripts/moe_layer.py --ranks 4

The layer is dispatch, grouped matmul, swiglu, grouped matmul and combine, with random weights.
"""

import argparse
from typing import NamedTuple

import numpy as np

import mc2emu

# What travels to the experts, and what travels back.
PAYLOADS = [
    ("float32", "float32"),
    ("bfloat16", "bfloat16"),
    ("token_int8", "bfloat16"),
    ("token_int8", "combine_int8"),
    ("token_fp8_e4m3", "bfloat16"),
    ("token_fp8_e5m2", "bfloat16"),
    *((name, name) for name in ("int8", "hif8", "fp8_e4m3", "fp8_e5m2", "int4_g32")),
    *((name, name) for name in ("mxfp8_e4m3", "mxfp8_e5m2", "mxfp4_e2m1", "mxfp4_e1m2")),
]


class Layer(NamedTuple):
    """All ranks' tokens with the router's choices, and all experts' weights."""

    x: np.ndarray  # (ranks, tokens, hidden)
    ids: np.ndarray  # (ranks, tokens, top_k)
    gates: np.ndarray  # likewise
    up: np.ndarray  # (experts, hidden, 2 * width)
    down: np.ndarray  # (experts, width, hidden)


def random_layer(sizes: argparse.Namespace) -> Layer:
    """Make up a layer whose activations are all of about the same size."""
    rng, hidden, width = np.random.default_rng(0), sizes.hidden, sizes.width
    x = rng.standard_normal((sizes.ranks, sizes.tokens, hidden), np.float32)
    scores = np.exp(rng.standard_normal((*x.shape[:2], sizes.experts), np.float32))
    ids = (-scores).argsort()[..., : sizes.top_k]
    gates = np.take_along_axis(scores, ids, -1)
    up = rng.standard_normal((sizes.experts, hidden, 2 * width), np.float32) / hidden**0.5
    down = rng.standard_normal((sizes.experts, width, hidden), np.float32) / width**0.5
    return Layer(x, ids, gates / gates.sum(-1, keepdims=True), up, down)


def expert(layer: Layer, number: int, rows: np.ndarray) -> np.ndarray:
    """Apply a matmul, swiglu and a matmul."""
    a, b = np.split(rows @ layer.up[number], 2, axis=1)
    return np.asarray((a / (1 + np.exp(-a)) * b) @ layer.down[number])


def unsharded(layer: Layer) -> np.ndarray:
    """Work out the layer in float64, with no ranks."""
    y = np.zeros(layer.x.shape)
    for number in range(len(layer.up)):
        rank, token, slot = np.nonzero(layer.ids == number)
        rows = expert(layer, number, layer.x[rank, token].astype(np.float64))
        y[rank, token] += layer.gates[rank, token, slot, None] * rows
    return y


def sharded(comm: mc2emu.Communicator, layer: Layer, there: str, back: str) -> np.ndarray:
    """Be one rank. The experts work in float32, so all further error is the payloads'."""
    x, ids, gates = (own[comm.rank] for own in layer[:3])
    got = comm.moe_dispatch(x, ids, len(layer.up), comm_format=there)
    groups = np.split(got.dequantize(), got.counts.sum(axis=1).cumsum()[:-1])
    first = comm.rank * len(groups)
    rows = np.concatenate([expert(layer, first + i, group) for i, group in enumerate(groups)])
    return comm.moe_combine(rows, ids, gates, len(layer.up), comm_format=back)


def main() -> None:
    """Print a row for each pair of formats."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"ranks": 4, "tokens": 64, "hidden": 1024, "width": 256, "experts": 16, "top-k": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default %(default)s")
    parser.add_argument("--machine", default="atlas-a3", help="to predict for; default %(default)s")
    arguments = parser.parse_args()
    if min(x for x in vars(arguments).values() if isinstance(x, int)) < 1:
        parser.error("every size must be at least 1")
    layer = random_layer(arguments)

    def rank_main(comm: mc2emu.Communicator) -> list[tuple[np.ndarray, mc2emu.Prediction | None]]:
        results = []
        for there, back in PAYLOADS:
            with mc2emu.record(comm) as recording:
                y = sharded(comm, layer, there, back)
            results.append((y, None if comm.rank else recording.predict(arguments.machine)))
        return results

    try:
        by_rank, wanted = mc2emu.spawn(rank_main, arguments.ranks), unsharded(layer)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print("| Dispatch | Combine | SQNR, dB | Wire bytes | Predicted, us |\n|---|---|--:|--:|--:|")
    for (there, back), *results in zip(PAYLOADS, *by_rank, strict=True):
        noise = np.stack([y for y, _ in results]) - wanted
        sqnr, cost = 10 * np.log10(np.sum(wanted**2) / np.sum(noise**2)), results[0][1]
        print(f"| {there} | {back} | {sqnr:.1f} | {cost.wire_bytes:,} | {cost.time_us:.1f} |")


if __name__ == "__main__":
    main()

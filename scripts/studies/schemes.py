"""Set the published schemes side by side, on the built-in sample and with a text on GPT-2 too.

    python scripts/studies/schemes.py docs/figures/published_schemes.png [--text my.txt]

docs/schemes.md gives each scheme's source, and says where ours departs from it.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mc2emu
from mc2emu.cli._columns import table
from mc2emu.cli._comparison_table import as_text
from mc2emu.cli.figures._comparison import draw_tradeoff
from mc2emu.cli.figures._style import drawing, target
from mc2emu.machines._files import parse_machine
from mc2emu.npu._operands import values_of
from mc2emu.study._inputs import Gpt2Sample

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("formats", "gpt2")]

import cost
from hadamard import hadamard4, hadamard8
from model import Gpt2
from quickreduce import q4, q6, q8

MACHINE, RANKS, MODEL_RANKS = "atlas-a2", 8, 4
ROWS = 32768  # at which time is predicted: 48 MiB of bfloat16
SAMPLE = [np.asarray(Gpt2Sample().read(rank, RANKS)[rank]) for rank in range(RANKS)]


def two_levels(ranks: int) -> str:
    """Name the algorithm that takes the ranks as two servers."""
    return f"hierarchical:ranks_per_server={ranks // 2}"


def schemes(ranks: int, baseline: str = "fullmesh") -> dict[str, dict[str, Any]]:
    """Return each scheme as an all-reduce, after plain bfloat16 with the algorithm `baseline`."""

    def scheme(algorithm: str, format: Any, gather: Any = None, **more: Any) -> dict[str, Any]:
        return {"algorithm": algorithm, "format": format, "gather_format": gather or format, **more}

    return {
        "bfloat16": {"algorithm": baseline, "format": "bfloat16"},
        "EQuARX": {"algorithm": "doublering", "wire_format": "int8_g64"},
        "Flash INT8": scheme("fullmesh", "uint8_fp16"),
        "Flash INT6": scheme("fullmesh", "uint4_fp16", "uint8_fp16"),
        "Flash INT4": scheme("fullmesh", "uint4_fp16"),
        "QuickReduce Q8": scheme("fullmesh", q8, partial_format="float16"),
        "QuickReduce Q6": scheme("fullmesh", q6, partial_format="float16"),
        "QuickReduce Q4": scheme("fullmesh", q4, partial_format="float16"),
        "NVFP4": scheme("fullmesh", "nvfp4"),
        # These two are published as reduce-scatters, so their sums are gathered as they are.
        "ZeRO++ qgZ": scheme(two_levels(ranks), "int4_g1024", "bfloat16"),
        "SDP4Bit": scheme(
            two_levels(ranks), hadamard8, "bfloat16", partial_format=(hadamard8, hadamard4)
        ),
    }


def on_the_sample() -> list[dict[str, Any]]:
    """Compare all-reduces within a server, and then reduce-scatters over two servers."""
    compare = partial(mc2emu.compare, input=SAMPLE, m=ROWS, baseline="bfloat16")
    scatters = {
        name: {key: value for key, value in options.items() if key != "gather_format"}
        for name, options in schemes(RANKS, baseline=two_levels(RANKS)).items()
        if name != "Flash INT6"  # it differs from INT4 only in its gather
    }
    split = replace(
        parse_machine(MACHINE), name=f"{MACHINE} as 2 servers", ranks_per_server=RANKS // 2
    )
    return [
        *compare("all_reduce", schemes=schemes(RANKS), machine=MACHINE),
        *compare("reduce_scatter", schemes=scatters, machine=split),
    ]


class OnTheWire(cost.Setting):
    """A matmul and then an all-reduce, as a fused operator has no wire_format."""

    def row_parallel(self, comm: mc2emu.Communicator, x: Any, w: Any, bias: Any) -> Any:
        product = values_of(x.astype("bfloat16")) @ values_of(w.astype("bfloat16"))
        product += 0 if bias is None else bias
        total = comm.all_reduce(
            product, algorithm=self.algorithm, wire_format=self.format, out_dtype="bfloat16"
        )
        return values_of(total)


def setting(options: dict[str, Any]) -> cost.Setting:
    """Return a scheme as the model's row-parallel layers run it."""
    kind = OnTheWire if "wire_format" in options else cost.Setting
    algorithm, format = options.pop("algorithm"), options.pop("wire_format", None)
    format = format or options.pop("format")
    return kind(algorithm, format, MODEL_RANKS, MACHINE, tuple(options.items()))


def on_the_model(model: Gpt2, windows: Sequence[np.ndarray]) -> str:
    """Return the table of what each scheme costs the model, as its tensor-parallel all-reduce."""
    named = schemes(MODEL_RANKS)
    settings = list(map(setting, named.values()))
    shown = "perplexity", "kl_divergence", "top1_agreement", "wire_bytes"
    lines = [
        [name, *(cost.COLUMNS[key].format(row[key]) for key in shown)]
        for name, row in zip(["unsharded", *named], cost.run(model, windows, settings), strict=True)
    ]
    return table(["scheme", *(f">{key}" for key in shown)], lines, [], 100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("figure", help="a .png, .svg or .pdf file to write")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to run the model on")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name, or a folder")
    parser.add_argument("--tokens", type=int, default=3072, help="how many of the text's to read")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error(f"--tokens must be at least 2, got {arguments.tokens}")
    try:
        target(arguments.figure, "figure")
        text = arguments.text
        loaded = text and cost.read(arguments.model, text, arguments.tokens, MODEL_RANKS)
    except cost.BAD_INPUT as error:
        cost.refuse(parser, error)

    rows = on_the_sample()
    print(as_text(rows), flush=True)
    with drawing(Path(arguments.figure)) as figure:
        draw_tradeoff(figure, rows)
    if loaded:
        model, windows = loaded
        print(f"{arguments.model}: {sum(map(len, windows)):,} tokens on {MODEL_RANKS} ranks")
        print(on_the_model(model, windows), end="")


if __name__ == "__main__":
    main()

"""Small models on the emulated "npu" device, beside the same on plain CPU torch."""

import copy
import json
import sys
from collections import ChainMap
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import MC2EMU, Figures, Row, execute, race

# Width, dtype, tokens and the target.
MODELS = [(128, "float32", 8, 1.3), (512, "bfloat16", 128, None)]


def rows(other_mpis: Sequence[str]) -> Iterator[Row]:
    if not find_spec("transformers"):
        return
    path = f"PYTHONPATH={Path(__file__).parent.parent}"
    ms = json.loads(execute(["env", path, *MC2EMU, "exec", "--", sys.executable, "-m", __name__]))
    for width, dtype, tokens, target in MODELS:
        work = f"A {dtype} Llama of 4 layers and width {width} on `npu`, forward on {tokens} tokens"
        yield Row(work, ms[f"npu {width}"], "The same on `cpu`", ms[f"cpu {width}"], target)


def forward_passes(width: int, dtype: str, tokens: int) -> Figures:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": 1000}
    config = LlamaConfig(num_hidden_layers=4, num_attention_heads=4, **sizes)
    model, ids = LlamaForCausalLM(config).eval().to(getattr(torch, dtype)), torch.arange(tokens)
    works = {
        f"{device} {width}": partial(copy.deepcopy(model).to(device), ids[None].to(device))
        for device in ("cpu", "npu")
    }
    torch.set_num_threads(1)
    with torch.no_grad():
        return race(works, rounds=2400 // tokens)


if __name__ == "__main__":
    print(json.dumps(dict(ChainMap(*(forward_passes(*model[:3]) for model in MODELS)))))

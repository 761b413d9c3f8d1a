"""The emulated "npu" device beside plain CPU torch, and its process group beside Gloo."""

import copy
import json
import os
import sys
from collections import ChainMap
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import MC2EMU, Figures, Row, Usage, execute, race, usage

# Width, dtype, tokens and the target.
MODELS = [(128, "float32", 8, 1.3), (512, "bfloat16", 128, None)]
# Bytes, calls in a round and the target.
SUMS = {"4 KiB": (4 << 10, 200, 1), "1 MiB": (1 << 20, 20, 0.5), "64 MiB": (64 << 20, 1, 0.5)}
FEW_VIEWS, MANY_VIEWS = 200, 20_000


def rows(other_mpis: Sequence[str]) -> Iterator[Row]:
    if not find_spec("transformers"):
        return
    launcher = "env", f"PYTHONPATH={Path(__file__).parent.parent}", *MC2EMU, "exec", "--"
    ms = json.loads(execute([*launcher, sys.executable, "-m", __name__]))
    for width, dtype, tokens, target in MODELS:
        work = f"A {dtype} Llama of 4 layers and width {width} on `npu`, forward on {tokens} tokens"
        yield Row(work, ms[f"npu {width}"], "On `cpu`", ms[f"cpu {width}"], target, in_manual=True)
    work = f"{MANY_VIEWS:,} adds on two streams, each to another row of one tensor"
    yield Row(work, ms[str(MANY_VIEWS)], f"As many, to {FEW_VIEWS} rows", ms[str(FEW_VIEWS)], 1.5)
    torchrun = "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    ms = json.loads(execute([*launcher, *torchrun, "-m", __name__]))
    for size, (_, calls, target) in SUMS.items():
        ours, theirs = (ms[f"{backend} {size}"] / calls for backend in ("hccl", "gloo"))
        work = f"`dist.all_reduce` of {size} on `npu`, 2 ranks"
        yield Row(work, ours, "Gloo", theirs, target, in_manual=calls == 1)
    yield from dry_runs()
    yield from steps()


def dry_runs() -> Iterator[Row]:
    example = Path(__file__).parents[1] / "examples" / "llama.py"

    def used(ranks: int, *arguments: object) -> Usage:
        command = *MC2EMU, "exec", "--dry-run", "--ranks", ranks, "--", sys.executable, *arguments
        return usage(list(map(str, command)))

    imports = used(1, "-c", f"import runpy; runpy.run_path({str(example)!r})").seconds
    for model, mode, ranks in ("Llama 70B, TP", "generate", 8), ("Llama 8B, FSDP2", "train", 64):
        work, (seconds, mib) = f"A dry run of {model} on {ranks} ranks", used(ranks, example, mode)
        yield Row(f"{work}: CPU time", seconds, "Its imports", imports, 3, "s", in_manual=True)
        yield Row(f"{work}: memory", mib, "The allowance", 1024, 1, "MiB")
    more = used(10 * ranks, example, mode).seconds
    yield Row(f"The same on {10 * ranks} ranks: CPU time", more, f"{ranks} ranks", seconds, 2, "s")


def steps() -> Iterator[Row]:
    torch = usage([sys.executable, "-c", "import torch"]).seconds
    config = Path(__file__).parents[1] / "examples" / "deepseek_v3.json"
    layouts = "--machine atlas-a3 --weights w8a8 --tp 1,2,4,8 --ep 16,32,64,128,256"
    for phase, sizes in ("decode", "--batch 32 --context 4096"), ("prefill", "--tokens 4096"):
        seconds, mib = usage([*MC2EMU, "step", str(config), *layouts.split(), *sizes.split()])
        work = f"`step` for 20 layouts of DeepSeek-V3.1's {phase}"
        yield Row(f"{work}: CPU time", seconds, "`import torch`", torch, 5, "s", phase == "decode")
        yield Row(f"{work}: memory", mib, "The allowance", 1024, 1, "MiB")


def sums() -> Figures:
    import torch
    import torch.distributed as dist

    def repeat(x: torch.Tensor, group: object, calls: int) -> None:
        for _ in range(calls):
            dist.all_reduce(x, group=group)

    dist.init_process_group("hccl")
    groups = {"npu": ("hccl", None), "cpu": ("gloo", dist.new_group(backend="gloo"))}
    figures: Figures = {}
    for size, (count, calls, _) in SUMS.items():
        # Zeros, as it sums in place again and again.
        works = {
            f"{name} {size}": partial(repeat, torch.zeros(count // 4, device=device), group, calls)
            for device, (name, group) in groups.items()
        }
        figures |= race(works, rounds=21)
    dist.destroy_process_group()
    return figures


def views() -> Figures:
    import torch

    def add(rows: Sequence[torch.Tensor]) -> None:
        for first, stream in enumerate(streams):
            with stream:
                for row in rows[first::2]:
                    row.add_(1)
        torch.npu.synchronize()

    streams, works = [torch.npu.Stream(), torch.npu.Stream()], {}
    for count in FEW_VIEWS, MANY_VIEWS:
        works[str(count)] = partial(
            add, torch.zeros(count, 8).npu().unbind() * (MANY_VIEWS // count)
        )
    return race(works)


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
    if "RANK" not in os.environ:
        print(json.dumps(dict(ChainMap(views(), *(forward_passes(*x[:3]) for x in MODELS)))))
    elif (figures := sums()) and os.environ["RANK"] == "0":
        print(json.dumps(figures))

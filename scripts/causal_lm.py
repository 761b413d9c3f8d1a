"""Measure what each format costs a causal language model that has a tensor-parallel plan.

    python scripts/causal_lm.py TEXT --model HuggingFaceTB/SmolLM2-135M-Instruct --ranks 3

Each row of the table is one job of `mc2emu exec -- torchrun`, whose ranks run plain PyTorch code.
The model stays float32, so only its sums change. It needs torch, transformers and accelerate.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers

FORMATS = "float32,bfloat16,int8,hif8,fp8_e4m3,mxfp8_e4m3,int4_g32,mxfp4_e2m1"
SUMS = "all_reduce", "reduce_scatter"
COLUMNS = {
    "algorithm": "{:>11}",
    "format": "{:>10}",
    "perplexity": "{:10.4f}",
    "kl_divergence": "{:13.2e}",
    "top1_agreement": "{:14.1%}",
    "wire_bytes": "{:14,}",
    "predicted_us": "{:12,.0f}",
}


def load(name: str, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def log_probabilities(model: Any, tokens: Any) -> Any:
    """Return the log-probabilities for each token but the first, given the tokens before it."""
    with torch.no_grad():
        return model(tokens[None].to(model.device)).logits[0, :-1].cpu().log_softmax(-1)


def scores(tokens: Any, baseline: Any, got: Any) -> Any:
    """Return each token's loss, KL divergence and agreement."""
    loss, agrees = -got.gather(1, tokens[1:, None])[:, 0], got.argmax(1) == baseline.argmax(1)
    # Normalized again in float64, as rounding would hide a small divergence.
    rows = zip(*((row.double().log_softmax(0) for row in x) for x in (baseline, got)), strict=True)
    return torch.stack([loss, torch.stack([p.exp() @ (p - q) for p, q in rows]), agrees])


def run_rank(name: str, folder: Path) -> None:
    """Run one rank of a job. Rank 0 saves the scores."""
    torch.distributed.init_process_group()
    model = load(name, distributed_config=transformers.DistributedConfig(tp_plan="auto"))
    results = []
    for path in sorted(folder.glob("window-*")):
        tokens, baseline = torch.load(path, mmap=True)
        got = log_probabilities(model, tokens)
        if torch.distributed.get_rank() == 0:
            results.append(scores(tokens, baseline, got))
    if results:
        torch.save(results, folder / "scores")
    torch.distributed.destroy_process_group()


def unsharded(arguments: argparse.Namespace, folder: Path) -> list[Any]:
    """Save each window's tokens and the unsharded model's log-probabilities. Return its scores."""
    text, model = arguments.text.read_text("utf-8-sig"), load(arguments.model)
    if not model.tp_plan:
        raise ValueError(f"{arguments.model} has no tensor-parallel plan")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer.encode(text, verbose=False)[: arguments.tokens])
    if len(tokens) < 2:
        raise ValueError(f"{arguments.text} has fewer than 2 tokens")
    results = []
    for number, window in enumerate(tokens.split(arguments.window)):
        if len(window) > 1:
            baseline = log_probabilities(model, window)
            torch.save((window, baseline), folder / f"window-{number:06}")
            results.append(scores(window, baseline, baseline))
    return results


def row(algorithm: str, format: str, results: list[Any], sums: list[Any]) -> dict[str, Any]:
    loss, divergence, agreement = torch.cat(results, 1).mean(1).tolist()
    costs = (sum(kind[key] for kind in sums) for key in ("wire_bytes", "predicted_us"))
    figures = algorithm, format, math.exp(loss), divergence, agreement, *costs
    return dict(zip(COLUMNS, figures, strict=True))


def rows(arguments: argparse.Namespace, folder: Path) -> Iterator[dict[str, Any]]:
    lists = (x.replace(",", " ").split() for x in (arguments.algorithms, arguments.formats))
    jobs, report = {}, folder / "report.json"
    for algorithm, format in product(*lists):
        mc2emu, count = (sys.executable, "-m", "mc2emu"), str(arguments.ranks)
        flags = "--machine", arguments.machine, "--algorithm", algorithm, "--format", format
        jobs[algorithm, format] = [*mc2emu, "exec", "--npus", count, *flags]
        plan = [*mc2emu, "plan", "all_reduce", "--ranks", count, *flags]
        subprocess.run(plan, check=True, stdout=subprocess.DEVNULL)  # fail early on a bad flag
    yield row("unsharded", "float32", unsharded(arguments, folder), [])

    torchrun = "torchrun", "--standalone", "--local-addr", "127.0.0.1"
    ranks = "--nproc-per-node", str(arguments.ranks), __file__, arguments.model, str(folder)
    for (algorithm, format), command in jobs.items():
        job = [*command, "--report", str(report), "--", *torchrun, *ranks]
        subprocess.run(
            job, check=True, stdout=sys.stderr, env={"OMP_NUM_THREADS": "1"} | os.environ
        )
        sums = [kind for kind in json.loads(report.read_bytes())["calls"] if kind["op"] in SUMS]
        yield row(algorithm, format, torch.load(folder / "scores"), sums)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    for flag, default, text in [
        ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a name on Hugging Face, or a folder"),
        ("--ranks", 3, "tensor-parallel ranks, which must divide the model's heads"),
        ("--algorithms", "fullmesh,doublering", "a comma-separated list"),
        ("--formats", FORMATS, "a comma-separated list"),
        ("--machine", "atlas-a2", "it sets the order of sums and the predicted time"),
        ("--tokens", 2048, "how many tokens of the text to read"),
        ("--window", 1024, "how many tokens the model sees at once"),
    ]:
        parser.add_argument(flag, type=type(default), default=default, help=f"{text} ({default})")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    arguments = parser.parse_args()
    if min(arguments.ranks, arguments.tokens, arguments.window) < 2:
        parser.error("--ranks, --tokens and --window must be at least 2")
    try:
        with tempfile.TemporaryDirectory() as folder:
            if arguments.json:
                print(json.dumps(list(rows(arguments, Path(folder))), indent=2))
                return
            for number, own in enumerate(rows(arguments, Path(folder))):
                cells = [form.format(own[key]) for key, form in COLUMNS.items()]
                if not number:
                    print(*map(str.rjust, COLUMNS, map(len, cells)))
                print(*cells, flush=True)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except subprocess.CalledProcessError as error:  # the command has printed its error
        sys.exit(error.returncode)
    print(
        f"Bytes and time are those of the sums, and the time is predicted for {arguments.machine}"
    )


if __name__ == "__main__":
    if torch.distributed.is_torchelastic_launched():
        run_rank(sys.argv[1], Path(sys.argv[2]))
    else:
        main()

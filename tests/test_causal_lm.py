"""The script for any causal model, on a tiny random Llama."""

import json
import sys

import pytest

from support import ROOT, python

pytestmark = pytest.mark.torch

SCRIPT = ROOT / "scripts" / "causal_lm.py"
LETTERS, TEXT, WIDTH, LAYERS = "abcdefgh", "abacadaeafagahbb" * 2, 64, 2


def test_the_table(tmp_path, monkeypatch):
    # Saving would import DeepSpeed, which takes our folder of tests for the vendor's torch_npu.
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    sizes = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(vocab_size=8, num_attention_heads=4, **sizes)
    (model := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    letters = {"type": "BPE", "vocab": {c: i for i, c in enumerate(LETTERS)}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(
        json.dumps({"version": "1.0", "added_tokens": [], "model": letters})
    )
    (tmp_path / "text").write_text(TEXT, "utf-8-sig")
    flags = "--model", tmp_path, "--ranks", 2, "--window", 16, "--algorithms", "fullmesh"

    done = python(
        SCRIPT, tmp_path / "text", *flags, "--formats", "float32,mxfp4", "--json", timeout=400
    )
    assert done.returncode == 0, done.stderr
    whole, exact, narrow = json.loads(done.stdout)
    tokens = torch.tensor([*map(LETTERS.index, TEXT)]).view(2, 16)
    perplexity = model(tokens, labels=tokens).loss.exp().item()
    assert [whole["perplexity"], exact["perplexity"]] == pytest.approx([perplexity] * 2, rel=1e-5)
    assert exact["kl_divergence"] < 1e-10 < narrow["kl_divergence"]
    # Each block has two sums, and the embedding one.
    assert exact["wire_bytes"] == (2 * LAYERS + 1) * 2 * len(TEXT) * WIDTH * 4
    assert narrow["wire_bytes"] == exact["wire_bytes"] * 17 / 128

"""`mc2emu step`, and its agreement with a dry run of the whole decoder."""

import json
from pathlib import Path

import pytest

from mc2emu.step._layout import Layout
from mc2emu.step._model import model_of
from mc2emu.step._steps import step_task, time_steps

from support import MC2EMU, run

pytestmark = pytest.mark.torch

HIDDEN, WIDTH, LAYERS, VOCABULARY = 4096, 12288, 36, 151936
DENSE = {"model_type": "qwen3", "vocab_size": VOCABULARY, "hidden_size": HIDDEN}
DENSE |= {"intermediate_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 32}
DENSE |= {"num_key_value_heads": 8}
LATENT = DENSE | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 7,
    "moe_intermediate_size": 1024,
}
LATENT |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LATENT |= {"n_routed_experts": 64, "num_experts_per_tok": 8}

WHOLE = """
import json, torch, torch.distributed as dist
from mc2emu.step._decoder import Decoder
from mc2emu.step._layout import Layout
from mc2emu.step._model import model_of
dist.init_process_group("hccl")
model = model_of(json.load(open("config.json")))
layout = Layout(4, 2, 8, 96, 1, 3000, "w8a8", experts_by="dispatch")
decoder = Decoder(model, layout, lambda _, shape: torch.empty(shape, device="meta"))
step = decoder.prepared(torch.zeros(96, 1, dtype=torch.int64), 3000)
layers = [decoder.layer(index) for index in range(7)]
with torch.profiler.record_function("step"):
    decoder(*step).argmax(-1)
"""


def rows(cli, config, flags):
    Path("config.json").write_text(json.dumps(config))
    status, out, err = cli(f"step config.json --json {flags}")
    assert status == 0, err
    return json.loads(out), err


def test_a_row_is_the_dry_run_of_the_whole_decoder(cli):
    flags = "--machine atlas-a3 --tp 4 --ep 8 --batch 96,4000 --context 3000 --weights w8a8"
    (row, large), _ = rows(cli, LATENT, flags)
    flags = "--dry-run", "--ranks", 8, "--drift", "--skew", 0.5, "--machine", "atlas-a3-aiv"
    outputs = "--range", "step", "--report", "r.json"
    done = run(MC2EMU, "exec", *flags, *outputs, "--", "python", "-c", WHOLE, timeout=200)
    assert done.returncode == 0, done.stderr
    whole = json.loads(Path("r.json").read_text())
    assert row["time_us"] == pytest.approx(whole["device_us"], rel=1e-4)
    for key in "compute_us", "exposed_comm_us":
        assert row[key] == pytest.approx(whole[key], rel=1e-4)
    assert row["parts_us"]["waits"] > 0
    buffers = 2 * 2 * 200 * 2**20  # of the tensor-parallel group, and of dispatch and combine
    assert row["memory_bytes"] - buffers == pytest.approx(whole["peak_memory_bytes"], abs=2**21)
    # 24 tokens of a rank, in slots of 8,704 bytes for each of 64 experts, and 8 rows that return.
    assert row["hccl_buffsize_mib"] == -(-2 * 24 * (64 * 8704 + 8 * 8192) // 2**20)
    assert (row["experts_by"], row["fits"], row["refusals"]) == ("dispatch", True, [])
    assert (large["experts_by"], large["fits"]) == ("all-to-all", False)


def test_a_table_has_its_options_gains_and_refusals(cli):
    flags = "--machine atlas-a2 --tp 1,3,4 --tokens 2048 --fuse --format int8 --plot steps.svg"
    table, err = rows(cli, DENSE, flags)
    reasons = [line.removeprefix("mc2emu: left out: ") for line in err.splitlines()]
    assert reasons[0] == "--tp must divide the 32 attention heads, got 3"
    assert sorted(x.split(",")[0] for x in reasons[1:]) == ["--format", "--fuse"]  # on one rank
    assert [x["time_us"] for x in table] == sorted(x["time_us"] for x in table)
    found = {(x["tp"], x["fused"], x["format"]): x for x in table}
    assert len(found) == len(table) == 5

    alone, plain = found[1, False, None], found[4, False, None]
    layer = HIDDEN * (2 * 4096 + 2 * 1024 + 3 * WIDTH) + 2048 * 2 * 1024
    held = 2 * (LAYERS * layer + 2 * VOCABULARY * HIDDEN)
    assert held < alone["memory_bytes"] < 1.03 * held
    assert (alone["exposed_comm_us"], alone["gain"]) == (0, 1)
    assert alone["tokens_per_s_per_die"] == pytest.approx(2048e6 / alone["time_us"])

    fused, quantized = found[4, True, None], found[4, False, "int8"]
    for row in fused, quantized:
        assert row["exposed_comm_us"] < plain["exposed_comm_us"]
        assert row["gain"] == pytest.approx(plain["time_us"] / row["time_us"])
    assert plain["refusals"] == fused["refusals"] == []
    assert quantized["refusals"] == ["atlas-a2 has no quant_all_reduce"]
    assert 30 < quantized["median_row_sqnr_db"] < 50
    assert "tp 4, fused int8" in Path("steps.svg").read_text()


def test_experts_are_timed_by_all_ranks_tokens_and_not_by_other_replicas(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "8,9")
    model, routed, shared = model_of(LATENT), Layout(4, 4, 16, 2, 16, 1), Layout(4, 1, 4, 6)
    layouts = [routed, routed._replace(tokens=17), shared, shared._replace(dp=8)]
    machines = ["atlas-a3"] * 2 + ["atlas-a2"] * 2
    tasks = [*map(step_task, [model] * 4, layouts, machines)]
    decode, prefill, one, many, drafted = time_steps([*tasks, tasks[2]._replace(drafts=2)])
    assert (decode["experts_by"], prefill["experts_by"]) == ("dispatch", "all-to-all")
    assert prefill["parts_us"]["experts"] == pytest.approx(decode["parts_us"]["experts"], rel=0.05)
    assert many["time_us"] == one["time_us"]
    # Four layers have experts.
    assert drafted["parts_us"]["experts"] == pytest.approx(one["parts_us"]["experts"] * 6 / 4)

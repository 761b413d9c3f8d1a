"""The device's clock, memory statistics and profiler. It runs under `mc2emu exec`."""

import json
from functools import partial

import pytest
import torch
import torch_npu
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from mc2emu.machines._files import parse_machine
from mc2emu.timing._kernels import kernel_time

A2 = parse_machine("atlas-a2")
HALVES = {"dtype": "float16", "b_dtype": "float16", "out_dtype": "float16"}
ATTENTION = {"dtype": "float16", "backward": False, "shares_cache": False}


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, device="npu")


def elapsed_us(work):
    start, stop = (torch.npu.Event(enable_timing=True) for _ in range(2))
    torch.npu.synchronize()
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return 1000 * start.elapsed_time(stop)


def us(op, machine=A2, **sizes):
    return pytest.approx(kernel_time(op, machine, **sizes).us, abs=1e-3)


def vector(kernel, read, written, elements, width):
    sizes = {"read": read, "written": written, "elements": elements, "width": width}
    return us("vector", kernel=kernel, dtype="float16", **sizes)


def test_a_matmul_is_one_kernel_in_every_form():
    a, b, bias, out = ones(512, 256), ones(384, 256), ones(384), ones(512, 384)
    wanted = us("matmul", m=512, k=256, n=384, transpose_b=True, **HALVES)
    assert elapsed_us(lambda: functional.linear(a.view(2, 256, 256), b, bias)) == wanted
    assert elapsed_us(lambda: torch.mm(a, b.t(), out=out)) == wanted
    assert elapsed_us(lambda: out.addmm_(a, b.t())) == wanted
    batches = us("grouped_matmul", groups=((4, 128),), k=256, n=96, transpose_b=False, **HALVES)
    assert elapsed_us(lambda: a.view(4, 128, 256) @ b.view(4, 256, 96)) == batches


def test_a_pass_counts_the_bytes_that_it_touches():
    x, row, ids = ones(1024, 512), ones(512), torch.arange(8, device="npu")
    size, rows, few = x.nbytes, x[:8].clone(), 8 * 1024
    assert elapsed_us(lambda: x + row.expand_as(x)) == vector(
        "add", size + 1024, size, 1 << 19, 512
    )
    assert elapsed_us(x.zero_) == vector("zero", 0, size, 1 << 19, 512)
    assert elapsed_us(lambda: x[ids]) == vector("index", few + 64, few, 4096, 512)
    written = vector("index_copy", few + 64, few + 64, 4096, 512)
    assert elapsed_us(lambda: x.index_copy_(0, ids, rows)) == written
    assert elapsed_us(lambda: (x.t()[3:].unsqueeze(0), torch.empty_like(x), x[:0] + 1)) == 0
    both = vector("neg", 2 * size, 2 * size, 1 << 19, 512)
    assert elapsed_us(partial(torch._foreach_neg_, [x, x.clone()])) == both


@pytest.mark.parametrize(("value_dim", "dropout"), [(64, 0), (32, 0), (64, 0.5)])
def test_attention_is_one_kernel_forward_and_backward(value_dim, dropout):
    """The CPU has a fused kernel only for the first of these."""
    torch.manual_seed(0)
    shapes = (2, 4, 96, 64), (2, 2, 96, 64), (2, 2, 96, value_dim)
    xs, ys = [torch.randn(x).half().npu().requires_grad_() for x in shapes], []

    def forward():
        torch.manual_seed(1)
        options = {"dropout_p": dropout, "is_causal": True, "enable_gqa": True}
        ys.append(functional.scaled_dot_product_attention(*xs, **options))

    sizes = {"sequences": ((2, 96, 96),), "heads": 4, "kv_heads": 2, "head_dim": 64, "causal": True}
    sizes |= ATTENTION | {"value_dim": value_dim}
    assert elapsed_us(forward) == us("attention", **sizes)
    gradient, got = torch.randn_like(ys[0]), []
    state = torch.npu.get_rng_state()
    backward = elapsed_us(lambda: got.extend(torch.autograd.grad(ys[0], xs, gradient)))
    assert backward == us("attention", **sizes | {"backward": True})
    assert torch.equal(state, torch.npu.get_rng_state())
    with sdpa_kernel(SDPBackend.MATH):
        forward()
    wanted = [ys[1], *torch.autograd.grad(ys[1], xs, gradient)]
    torch.testing.assert_close([ys[0], *got], wanted, atol=2e-2, rtol=1e-2)


def test_attention_that_the_cpu_does_not_fuse_has_a_second_derivative():
    def second(device):
        torch.manual_seed(0)
        x = torch.randn(2, 5, 8).to(device).requires_grad_()
        y = functional.scaled_dot_product_attention(x, x, x)
        [first] = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0].cpu()

    torch.testing.assert_close(second("npu"), second("cpu"), atol=1e-4, rtol=1e-4)


def test_operators_that_hold_matmuls_take_their_time():
    x, weight = ones(4, 16, 10, 10), ones(32, 16, 3, 3)
    patches = us("matmul", m=4 * 8 * 8, k=16 * 9, n=32, transpose_b=True, **HALVES)
    assert elapsed_us(lambda: functional.conv2d(x, weight)) == patches
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).npu().eval()
    tokens, least = torch.ones(2, 8, 64).npu(), elapsed_us(lambda: weight[0, 0] @ weight[0, 0])
    with torch.no_grad():
        assert elapsed_us(lambda: layer(tokens)) > 6 * least


def test_the_vendors_functions_are_one_kernel_each():
    x, gamma = ones(256, 512).requires_grad_(), ones(512)
    size, ys = x.nbytes, []
    norm = vector("rms_norm", size + 1024, size + 1024, 1 << 17, 512)
    assert elapsed_us(lambda: ys.extend(torch_npu.npu_rms_norm(x, gamma))) == norm
    backward = vector("rms_norm_backward", 2 * size + 1024, size, 1 << 17, 512)
    assert elapsed_us(lambda: torch.autograd.grad(ys[0], x, x.detach())) == backward

    query, cache, blocks = ones(3, 8, 64), ones(4, 128, 128), ones(2, 2, dtype=torch.int32)
    paged = {"block_table": blocks, "block_size": 128, "actual_seq_lengths_kv": [200, 7]}
    paged |= {"input_layout": "TND", "actual_seq_lengths": [1, 3]}
    paged |= {"num_heads": 8, "num_key_value_heads": 2}
    call = partial(torch_npu.npu_fused_infer_attention_score, query, cache, cache.clone(), **paged)
    sizes = {"sequences": ((1, 1, 200), (1, 2, 7)), "heads": 8, "kv_heads": 2, "causal": False}
    assert elapsed_us(call) == us("attention", head_dim=64, value_dim=64, **sizes, **ATTENTION)


def test_a_grouped_matmul_is_timed_by_its_groups():
    x, weights = ones(64, 256), ones(4, 256, 512)
    ends = torch.tensor([16, 16, 32, 60], device="npu")
    groups = (1, 0), (1, 28), (2, 16)
    wanted = us("grouped_matmul", groups=groups, k=256, n=512, transpose_b=False, **HALVES)
    options = {"group_list": ends, "split_item": 2, "group_type": 0}
    assert elapsed_us(lambda: torch_npu.npu_grouped_matmul([x], [weights], **options)) == wanted
    assert elapsed_us(partial(torch._grouped_mm, x, weights, ends.int())) == wanted


def test_streams_overlap_until_one_waits():
    x, side = ones(512, 512), torch.npu.Stream()
    one = elapsed_us(lambda: x @ x)

    def twice(waits):
        x @ x
        assert torch.npu.current_stream().query()
        if waits:
            side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x @ x
        torch.npu.current_stream().wait_stream(side)

    assert elapsed_us(partial(twice, False)) == pytest.approx(one)
    assert elapsed_us(partial(twice, True)) == pytest.approx(2 * one)


def test_another_machine_has_other_prices(monkeypatch):
    x = ones(512, 512)
    before = elapsed_us(lambda: x @ x)
    monkeypatch.setenv("MC2EMU_MACHINE", "any")
    try:
        torch_npu.set_machine("ascend-950")
        sizes = {"m": 512, "k": 512, "n": 512, "transpose_b": False, **HALVES}
        assert (
            before
            != elapsed_us(lambda: x @ x)
            == us("matmul", parse_machine("ascend-950"), **sizes)
        )
    finally:
        torch_npu.set_machine("any")


def test_memory_statistics_count_tensors_and_no_workspace():
    with torch.npu.device(3):
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        x, small = ones(1, 2, 512, 64), ones(3)
        y = torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD")
        held = x.nbytes + 512 + sum(each.nbytes for each in y[:3])
        assert torch.npu.memory_allocated() - before == held
        assert torch.npu.mem_get_info() == ((64 << 30) - before - held, 64 << 30)
        x.untyped_storage().resize_(0)
        del y, small
        assert torch.npu.memory_allocated() == before
    assert torch.npu.max_memory_allocated(3) - before == held
    assert torch.accelerator.max_memory_allocated(3) - before == held


def test_the_profiler_writes_the_active_steps(tmp_path):
    profiler, x = torch_npu.profiler, ones(64, 64)
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=0, warmup=1, active=2, repeat=1, skip_first=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path)),
        experimental_config=profiler._ExperimentalConfig(
            profiler_level=profiler.ProfilerLevel.Level1
        ),
        record_shapes=True,
    ) as running:
        for work in x.abs, x.cos, x.exp, partial(x.mm, x), x.sin:
            work()
            running.step()
    [path] = tmp_path.glob("*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json")
    trace = json.loads(path.read_text())
    assert trace["otherData"]["clock"] == "predicted for atlas-a2"
    first, second = (event for event in trace["traceEvents"] if event["ph"] == "X")
    assert (first["name"], second["name"], second["ts"]) == ("aten::exp", "aten::mm", first["dur"])
    assert second["dur"] == us("matmul", m=64, k=64, n=64, transpose_b=False, **HALVES)

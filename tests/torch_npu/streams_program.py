"""The order of one process's streams, and the device's own rules. It runs under `mc2emu exec`."""

import inspect
import itertools
import os
import random
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch_npu


def races(*names):
    return pytest.raises(RuntimeError, match="(?s)data race.*" + ".*".join(names))


def line():
    return f"{__file__}:{inspect.stack()[1].lineno}"


@pytest.fixture
def side():
    torch.npu.synchronize()
    return torch.npu.Stream()


def test_a_race_names_both_operators_with_their_streams_and_lines(side):
    x, first = torch.ones(4).npu().exp(), line()
    call, second = lambda: x.sin(), line()
    with torch.npu.stream(side), pytest.raises(RuntimeError) as caught:
        call()
    assert str(caught.value).splitlines()[1:3] == [
        f"  aten::exp writes it on the default stream of npu:0, at {first}",
        f"  aten::sin reads it on stream {side.stream_id} of npu:0, at {second}",
    ]


def recorded(stream):
    (event := torch.npu.Event()).record(stream)
    return event


EDGES = {
    "wait_stream": lambda side, x: torch.npu.current_stream().wait_stream(side),
    "wait_event": lambda side, x: torch.npu.current_stream().wait_event(recorded(side)),
    "Event.wait": lambda side, x: recorded(side).wait(),
    "Event.synchronize": lambda side, x: recorded(side).synchronize(),
    "Event.query": lambda side, x: recorded(side).query(),
    "Stream.synchronize": lambda side, x: side.synchronize(),
    "Stream.query": lambda side, x: side.query(),
    "synchronize": lambda side, x: torch.npu.synchronize(),
    "accelerator.synchronize": lambda side, x: torch.accelerator.synchronize(),
}
ON_THE_SIDE = {
    "item": (True, lambda x: x[0].item()),
    "cpu": (True, lambda x: x.cpu()),
    "a copy from the host": (True, lambda x: torch.ones(1).npu()),
    "nonzero": (True, lambda x: x.nonzero()),
    "a mask": (True, lambda x: x[x > 0]),
    "indices": (False, lambda x: x[x.long() * 0]),
    "non_blocking": (False, lambda x: x.to("cpu", non_blocking=True)),
    "a vendor's function": (False, lambda x: torch_npu.npu_dynamic_quant(x.half()[None])),
}


@pytest.mark.parametrize("edge", EDGES)
def test_each_wait_orders_a_side_stream(side, edge):
    with torch.npu.stream(side):
        x = torch.ones(4, device="npu")
    with races("fill_ writes", "add reads"):
        x + 1
    EDGES[edge](side, x)
    assert (x + 1).tolist() == [2] * 4


@pytest.mark.parametrize("what", ON_THE_SIDE)
def test_the_host_waits_only_where_it_needs_a_value(side, what):
    blocks, use = ON_THE_SIDE[what]
    with torch.npu.stream(side):
        use(x := torch.ones(4, device="npu"))
    if blocks:
        assert x.sum().item() == 4
    else:
        with races("fill_ writes"):
            x.sum()


def test_an_event_covers_only_what_came_before_it(side):
    with torch.npu.stream(side):
        early, event, late = (
            torch.ones(1, device="npu"),
            recorded(side),
            torch.ones(1, device="npu"),
        )
    event.wait()
    early.neg()
    with races("aten::item reads"):
        late.item()


def test_a_write_races_with_a_read_and_two_reads_do_not(side):
    x = torch.ones(4, 4).npu()
    with torch.npu.stream(side):
        x @ x
    x.sum()
    for write in x.zero_, lambda: torch.add(x, 1, out=x), lambda: torch._foreach_neg_([x]):
        with races("aten::mm reads", "writes"):
            write()


def test_views_race_exactly_if_they_share_a_byte(side):
    rng, seen = random.Random(0), set()

    def view(x):
        x = x.view(4, 6, 8).permute(rng.sample(range(3), 3))
        cuts = (sorted(rng.sample(range(n + 1), 2)) for n in x.shape)
        return x[tuple(slice(*cut, rng.choice([1, 1, 2, 3])) for cut in cuts)]

    for _ in range(1500):
        x = torch.arange(192).npu()
        a, b = view(x), view(x)
        seen.add(shared := bool(set(a.flatten().tolist()) & set(b.flatten().tolist())))
        with torch.npu.stream(side):
            a.zero_()
        if shared:
            with races():
                b.neg_()
        else:
            b.neg_()
    assert seen == {False, True}


def test_one_row_among_many_is_found(side):
    rows = torch.zeros(3000, 4).npu().unbind()
    for stream, own in (side, rows[::2]), (torch.npu.default_stream(), rows[1::2]):
        with torch.npu.stream(stream):
            for row in own:
                row.add_(1)
    with races("add_ writes"):
        rows[1234].sum()


EVERY = torch.ones(5, 5, dtype=torch.bool)
WRITES = {
    "a slice": lambda x, at, first: x[:, :, first].fill_(1),
    "index_put_": lambda x, at, first: x.__setitem__(at, 1),
    "two indices": lambda x, at, first: x.__setitem__((at[:, None] - 5, slice(None), at), 1),
    "a mask beside them": lambda x, at, first: x.__setitem__((EVERY, at[:1]), 1),
    "index_fill_": lambda x, at, first: x.index_fill_(-2, at, 1),
    "index_copy_": lambda x, at, first: x.index_copy_(2, at, x.new_ones(5, 5, len(at))),
    "index_add_": lambda x, at, first: x.index_add_(0, at.int(), x.new_ones(len(at), 5, 5)),
    "scatter_": lambda x, at, first: x.scatter_(1, at[:, None].expand(5, -1, 5), 1),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_by_indices_race_exactly_if_they_share_a_byte(side, name):
    rng, seen = random.Random(0), set()
    for other in [*WRITES.values()] * 20:
        x, calls, marks = torch.zeros(7, 5, 5).npu(), [], torch.zeros(2, 5, 5, 5)
        for write, marked in zip([WRITES[name], other], marks, strict=True):
            at = rng.sample(range(5), rng.randint(1, 2))
            write(marked.mT, torch.tensor(at), at[0])
            calls.append(partial(write, x[2:].mT, torch.tensor(at).npu(), at[0]))
        seen.add(shared := bool(marks.all(0).any()))
        with torch.npu.stream(side):
            calls[0]()
        with races() if shared else nullcontext():
            calls[1]()
    assert seen == {False, True}


@pytest.mark.parametrize(
    "read",
    [
        lambda x, at: x[at],
        lambda x, at: torch.nn.functional.embedding(at, x),
        lambda x, at: x.gather(0, at[:, None].expand(-1, 4)),
    ],
)
def test_a_read_by_indices_has_the_rows_that_they_named_then(side, read):
    x, at = torch.zeros(6, 4).npu(), torch.tensor([4, 1]).npu()
    with torch.npu.stream(side):
        for _ in range(2):
            read(x, at), at.add_(1)
    x[0].fill_(1), x[3].fill_(1), x.sum()
    for row in 1, 2, 4, 5:
        with races("reads", "fill_ writes"):
            x[row].fill_(1)


def test_two_streams_fill_their_own_slots_of_one_cache(side):
    caches, rows = torch.zeros(2, 3, 2, 1, 4).npu(), torch.ones(2, 1, 4).npu()
    odd, even = torch.tensor([[1, 5], [0, 4]]).npu()
    store = partial(torch_npu.npu_scatter_pa_kv_cache, rows, rows, *caches, cache_mode="Norm")
    with torch.npu.stream(side):
        store(odd)
    store(even)
    with races("npu_scatter_pa_kv_cache writes"):
        store(odd)
    torch.npu.synchronize()
    assert caches[1, ..., 0].flatten().tolist() == [1, 1, 0, 0, 1, 1]


def test_an_expanded_index_counts_once_and_too_many_race_only_with_the_whole(side):
    x, rows = torch.zeros(256, 4096).npu(), torch.arange(128).npu()[:, None].expand(-1, 4096)
    with torch.npu.stream(side):
        x.scatter_(0, rows, 1), x[rows[:1, 0]]
    with races("scatter_ writes"):
        x[5].sum()
    torch.npu.synchronize()
    with torch.npu.stream(side):
        x.scatter_(0, rows.contiguous(), 1)
    assert x[200].sum().item() == 0
    with races("scatter_ writes"):
        x.sum()


def test_a_users_operator_with_an_index_accesses_everything(side):
    library = torch.library.Library("users", "DEF")
    library.define("scale_(Tensor(a!) x, int n, Tensor index) -> ()")
    library.impl("scale_", lambda x, n, index: (x.mul_(n), None)[1], "CPU")
    x, at = torch.ones(4).npu(), torch.tensor([0]).npu()
    with torch.npu.stream(side):
        torch.ops.users.scale_(x, 0, at)
    with races("scale_ writes"):
        x[2].neg()


def test_indices_that_are_wrong_get_torchs_error(side):
    x, at = torch.zeros(4, 4).npu(), torch.arange(3).npu()
    with torch.npu.stream(side):
        for wrong in (at, at[:2]), at + 9:
            with pytest.raises(IndexError):
                x[wrong]
    assert x[0].fill_(1).tolist() == [1] * 4
    with pytest.raises(IndexError):
        x.index_select(2, at)


ALIASES = {
    "DLPack": lambda x: torch.from_dlpack(x[2:4]),
    "twice": lambda x: torch.from_dlpack(torch.from_dlpack(x[1:])[1:3]),
    "a part of its storage": lambda x: x.new_empty(0).set_(x.untyped_storage()[8:16]),
}


@pytest.mark.parametrize("kind", ALIASES)
def test_another_storage_on_the_same_memory(side, kind):
    x, held = torch.zeros(6).npu(), torch.npu.memory_allocated()
    middle = ALIASES[kind](x)
    with torch.npu.stream(side):
        x[:2].fill_(1), x[4:].fill_(3)
    middle.fill_(2)
    assert torch.npu.memory_allocated() == held
    with races("fill_ writes it on stream"):
        x[1].neg_()
    with torch.npu.stream(side), races("fill_ writes it on the default"):
        x[3].neg_()
    torch.npu.synchronize()
    with pytest.raises(RuntimeError, match="not resizable"):
        middle.resize_(16)


def test_the_vendors_functions_are_named(side):
    x = torch.ones(2, 8, dtype=torch.float16).npu()
    for function in torch_npu.npu_dynamic_quant, torch.ops.npu.npu_dynamic_quant:
        with torch.npu.stream(side):
            codes, _ = function(x)
        with races("torch_npu.npu_dynamic_quant writes"):
            codes.sum()
        with races("torch_npu.npu_dynamic_quant reads"):
            x.zero_()
    with torch.npu.stream(side):
        x.zero_()
    with races("zero_ writes", "torch_npu.npu_swiglu reads"):
        torch_npu.npu_swiglu(x)


def test_backward_runs_on_the_streams_of_forward_and_waits_between_them(side):
    w, streams = torch.ones(3).npu().requires_grad_(), []
    hidden = w * 2
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        y = (hidden * hidden).sum()
    y.grad_fn.register_hook(lambda *_: streams.append(torch.npu.current_stream()))
    torch.npu.current_stream().wait_stream(side)
    y.backward()
    assert streams == [side]
    assert w.grad.tolist() == [8] * 3


def test_a_race_in_backward_has_the_line_that_started_it(side):
    w, x = torch.ones(3).npu().requires_grad_(), torch.ones(3).npu()
    y, gradient = w * x, torch.ones(3).npu()
    with torch.npu.stream(side):
        x.data.zero_()
    call, started = lambda: y.backward(gradient), line()
    with pytest.raises(RuntimeError) as caught:
        call()
    assert f"default stream of npu:0, in the backward pass of {started}\n" in str(caught.value)


def test_a_copy_between_two_npus_orders_both():
    x = torch.ones(3, device="npu:1")
    for _ in range(2):
        y = x.to("npu:0").add_(1)
        x.copy_(y).add_(1)
    assert x.tolist() == [5] * 3


def test_memory_that_is_given_up_has_no_history(side):
    with torch.npu.stream(side):
        x = torch.ones(4, device="npu")
    for size in 0, 16:
        x.untyped_storage().resize_(size)
    assert x.zero_().tolist() == [0] * 4


def test_writes_that_no_schema_declares(side):
    x, mean, variance = torch.ones(3, 2).npu(), torch.zeros(2).npu(), torch.ones(2).npu()
    with torch.npu.stream(side):
        mean.sum(), x.sum()
    torch.nn.functional.batch_norm(x, mean, variance), x.resize_(2, 3).resize_(3, 2)
    with races("sum reads", "batch_norm writes"):
        torch.nn.functional.batch_norm(x, mean, variance, training=True)
    with races("sum reads", "resize_ writes"):
        x.resize_(99)


def test_streams_come_from_a_pool():
    assert len({torch.npu.Stream().stream_id for _ in range(99)} - {0}) == 32


def test_a_generator_of_the_wrong_device(monkeypatch):
    for device, other in itertools.permutations(["cpu", "npu"]):
        with pytest.raises(RuntimeError, match=r"Expected .*(generator|same device)"):
            torch.empty(2, device=device).normal_(generator=torch.Generator(other))
    monkeypatch.setenv("MC2EMU_MACHINE", "relaxed")
    assert torch.empty(2, device="npu").normal_(generator=torch.Generator()).is_npu


@pytest.mark.parametrize(
    ("visible", "count"),
    [("2,3", 2), ("0,1,3,9", 3), ("1,0", 0), ("", 0), ("0,0", 0), ("0,1,,2", 2), ("1,2x,3", 2)],
)
def test_visible_devices(visible, count, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert torch.npu.device_count() == count
    assert torch.npu.is_available() == bool(count)
    with pytest.raises(RuntimeError, match="ASCEND_RT_VISIBLE_DEVICES"):
        torch.npu.set_device(count)


FORKS = """
import os, torch

def child():
    if not os.fork():
        torch.manual_seed(0), torch.ones(2).sum()
        try:
            print(torch.ones(1, device="npu").item(), flush=True)
        except RuntimeError as error:
            print(str(error)[:45], flush=True)
        os._exit(0)
    os.wait()

torch.npu.device_count(), torch.manual_seed(0), torch.ones(1, requires_grad=True).sum()
child()
x = torch.ones(1).npu()
child()
os.environ["MC2EMU_MACHINE"] = "relaxed"
child()
os.environ["MC2EMU_MACHINE"] = "any"
try:
    x.to("npu:2")
except RuntimeError as error:
    print(str(error)[:17])
"""


def test_a_forked_child_of_a_process_that_used_an_npu_and_an_npu_that_is_not_visible():
    settings = os.environ | {"ASCEND_RT_VISIBLE_DEVICES": "2,3"}
    command = sys.executable, "-W", "ignore", "-c", FORKS
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=120)
    refused = "Cannot re-initialize NPU in forked subprocess"
    assert done.stdout.splitlines() == ["1.0", refused, "1.0", "there is no NPU 2"], done.stderr

"""Operator tests as one writes them for an Ascend server. Nothing here knows of mc2emu."""

import copy
import io
import sys
import tempfile

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.utils.checkpoint
import torch_npu
from torch_npu.testing.common_distributed import skipIfUnsupportMultiNPU
from torch_npu.testing.common_utils import SupportedDevices, create_common_tensor
from torch_npu.testing.testcase import TestCase, run_tests

RANKS = 8


def name_of(group, rank, **options):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(rank, **options)


def one_rank(rank, meeting, halves, bytes_, results):
    torch_npu.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{meeting}", world_size=RANKS, rank=rank)
    assert rank or name_of(dist.group.WORLD, rank, init_comm=False) == ""
    hcom, got = name_of(dist.group.WORLD, rank), {}
    assert name_of(dist.group.WORLD, rank, init_comm=False) == hcom
    a, b = (x.npu() for x in halves)
    got["sum"] = torch_npu.npu_mm_all_reduce_base(a, b, hcom, reduce_op="sum", comm_turn=0)
    for mode in "aiv", "ai_cpu":
        got[f"scatter {mode}"] = torch_npu.npu_mm_reduce_scatter_base(
            a, b, hcom, RANKS, comm_mode=mode
        )
        got[f"gather {mode}"], _ = torch_npu.npu_all_gather_base_mm(
            a, b, hcom, RANKS, comm_mode=mode
        )
    x1, x2, x1_scale, x2_scale = (x.to(f"npu:{rank}") for x in bytes_)
    x2 = torch_npu.npu_format_cast(x2, torch_npu.Format.FRACTAL_NZ)
    options = {"x1_scale": x1_scale, "x2_scale": x2_scale, "output_dtype": torch.float16}
    got["int8"], _ = torch_npu.npu_all_gather_base_mm(
        x1, x2, hcom, RANKS, comm_mode="aiv", **options
    )
    pairs = [dist.new_group([first, first + 1]) for first in range(0, RANKS, 2)]
    got["pair"] = torch_npu.npu_mm_all_reduce_base(a, b, name_of(pairs[rank // 2], rank))
    results.put((rank, {name: x.cpu() for name, x in got.items()}))
    dist.barrier(device_ids=[rank])


def leave_a_result(results):
    results.put((torch.arange(10**6).npu().cpu()[-2:] - 999_997, torch.zeros(10**6)))


class Operators(TestCase):
    @skipIfUnsupportMultiNPU(RANKS)
    @SupportedDevices(["Ascend910B"])
    def test_on_a_whole_server(self):
        shapes = [16, 512], [512, 256]
        halves = [
            [create_common_tensor([np.float16, -1, s], -1, 1)[0] for s in shapes]
            for _ in range(RANKS)
        ]
        bytes_ = [
            [
                *(torch.randint(-9, 9, s, dtype=torch.int8) for s in shapes),
                torch.randn(16, 1),
                torch.randn(1, 256),
            ]
            for _ in range(RANKS)
        ]
        context = mp.get_context("spawn")
        results = context.Queue()
        with tempfile.TemporaryDirectory() as folder:
            arguments = [
                (r, f"{folder}/meeting", halves[r], bytes_[r], results) for r in range(RANKS)
            ]
            processes = [context.Process(target=one_rank, args=own) for own in arguments]
            for process in processes:
                process.start()
            got = dict(results.get(timeout=120) for _ in processes)
            for process in processes:
                process.join()
                self.assertEqual(process.exitcode, 0)

        products = torch.stack([a.float() @ b.float() for a, b in halves])
        rows = torch.cat([a for a, _ in halves]).npu()
        x1, x1_scale = (torch.cat([own[i] for own in bytes_]).npu() for i in (0, 2))
        for rank, own in got.items():
            self.assertRtolEqual(own["sum"], products.sum(0).half(), prec16=0.05)
            self.assertRtolEqual(own["pair"], products[rank & ~1 :][:2].sum(0).half(), prec16=0.05)
            for mode in "aiv", "ai_cpu":
                share = products.sum(0).half().chunk(RANKS)[rank]
                self.assertRtolEqual(own[f"scatter {mode}"], share, prec16=0.05)
                self.assertEqual(own[f"gather {mode}"], torch.matmul(rows, halves[rank][1].npu()))
            _, x2, _, x2_scale = (x.npu() for x in bytes_[rank])
            alone = torch_npu.npu_quant_matmul(
                x1, x2, x2_scale[0], pertoken_scale=x1_scale[:, 0], output_dtype=torch.float16
            )
            self.assertEqual(own["int8"], alone)


class Device(TestCase):
    def test_a_list_of_results_is_on_the_device(self):
        x, ends = torch.ones(2, 16, 16, dtype=torch.int8).npu(), torch.tensor([4, 16]).npu()
        options = {"split_item": 2, "group_type": 0, "output_dtype": torch.int32}
        for functions in torch_npu, torch.ops.npu:
            [y] = functions.npu_grouped_matmul([x[0]], [x], group_list=ends, **options)
            self.assertTrue(y.is_npu)
            self.assertEqual(y.cpu(), torch.full((16, 16), 16, dtype=torch.int32))

    def test_tensors_move(self):
        self.assertTrue(torch.npu.is_available())
        self.assertEqual(torch_npu.npu.get_device_name(0)[:10], "Ascend910B")
        x = torch.ones(2)
        for moved in (
            x.npu(),
            x.to("npu"),
            x.to(device=torch.device("npu", 1)),
            torch.ones(2, device=0),
        ):
            self.assertEqual([moved.is_npu, (moved + 1).is_npu, moved.cpu().is_npu], [1, 1, 0])
            self.assertTrue(copy.deepcopy(moved).is_npu)
            moved.zero_()
        self.assertEqual([x.is_npu, x.sum()], [False, 2])

    def test_a_result_outlives_its_process(self):
        context = mp.get_context("spawn")
        child = context.Process(target=leave_a_result, args=(results := context.Queue(),))
        child.start()
        child.join()
        self.assertEqual(results.get(timeout=9)[0].tolist(), [1, 2])

    def test_a_model_trains(self):
        model = torch.nn.Linear(4, 2).half().npu()
        x = torch.ones(3, 4, dtype=torch.float16, device="npu", requires_grad=True)
        model(x).sum().backward()
        self.assertEqual(model.weight.grad, torch.full((2, 4), 3))
        self.assertEqual(x.grad.shape, (3, 4))
        torch.optim.AdamW(model.parameters()).step()

    def test_ordinary_code(self):
        a, b = torch.randn(64, 2048).half().npu(), torch.randn(2048, 64).half().npu()
        self.assertEqual(f"{a.isfinite().float().mean():.2f}", "1.00")
        self.assertEqual(torch.nn.functional.linear(a.to(b.device), b.t(), bias=None), a @ b)
        self.assertEqual(torch.mm(a, b, out=a.new_empty(0)), a @ b)
        torch.save(a, file := io.BytesIO())
        self.assertEqual(torch.load(io.BytesIO(file.getvalue()), map_location="npu"), a)
        x = torch.ones(2, requires_grad=True)
        torch.utils.checkpoint.checkpoint(torch.exp, x, use_reentrant=False).sum().backward()
        self.assertEqual(
            torch_npu.npu_dtype_cast(x.grad.npu(), 24).float(), torch.tensor([2.75, 2.75])
        )
        self.assertRaises(RuntimeError, torch.npu.set_device, 8)

    def test_the_default_backend_and_the_end_of_a_group(self):
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        dist.all_reduce(x := torch.ones(2, 2).half().npu())
        hcom = name_of(dist.group.WORLD, 0)
        self.assertEqual(torch_npu.npu_mm_all_reduce_base(x, x, hcom), 2 * x)
        dist.destroy_process_group()
        self.assertRaises(RuntimeError, torch_npu.npu_mm_all_reduce_base, x, x, hcom)

    def test_comparisons_can_fail(self):
        x, off = torch.ones(1000), torch.ones(1000)
        off[:10] = 2
        self.assertRtolEqual([x, 1.0], [off, 1.0], 0.01)
        one_nan = torch.cat([x[1:], x[:1] * torch.nan])
        self.assertRtolEqual(one_nan, one_nan)
        self.assertRaises(AssertionError, self.assertEqual, 2**62, 2**62 + 1)
        for other in off, x[1:], x.half(), one_nan, x * torch.inf:
            self.assertRaises(AssertionError, self.assertRtolEqual, x, other, 0.009)
        for pair in (x, x + 1e-4), (x, x[None]), ([1, 2], [1]), ({1: x}, {1: off}), ("a", "b"):
            self.assertRaises(AssertionError, self.assertEqual, *pair)

    @SupportedDevices(["Ascend950"])
    def test_a_newer_chip(self):
        y, _ = torch_npu.npu_dynamic_mx_quant(
            torch.ones(1, 32).npu(), dst_type=torch_npu.float8_e5m2
        )
        self.assertEqual([y.is_npu, y.dtype], [True, torch.float8_e5m2])


def under_torchrun():
    dist.init_process_group(backend="hccl")
    x = torch.ones(512, 512, dtype=torch.bfloat16).npu()
    total = torch_npu.npu_mm_all_reduce_base(x, x, name_of(dist.group.WORLD, dist.get_rank()))
    sys.stdout.write(f"{total.unique().tolist()}\n")


if __name__ == "__main__":
    under_torchrun() if dist.is_torchelastic_launched() else run_tests()

"""Run the decoder on the ranks of a job, for each case in a folder, and save its logits."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from mc2emu.step._decoder import Decoder
from mc2emu.step._layout import Layout, check_layout
from mc2emu.step._model import model_of


def logits(config, weights, ids, lengths, layout):
    def checkpoint(name, shape):
        assert weights[name].shape == shape, name
        return weights[name]

    layout = Layout(**layout, batch=ids.shape[1], tokens=ids.shape[2])
    check_layout(layout, model := model_of(config))
    decoder, context, results = Decoder(model, layout, checkpoint), 0, []
    for part in ids[rank // layout.tp].split(lengths, 1):
        results.append(decoder(*decoder.prepared(part, context)).unflatten(0, (len(part), -1)))
        context += part.shape[1]
    return torch.cat(results, 1).cpu()


dist.init_process_group("hccl")
torch.npu.set_device(rank := dist.get_rank())
folder = Path(sys.argv[1])
cases = torch.load(folder / "cases.pt")
torch.save({name: logits(**case) for name, case in cases.items()}, folder / f"logits{rank}.pt")
dist.destroy_process_group()

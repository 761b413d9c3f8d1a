"""The program that times steps. It is a dry run of each in turn, in one process.

Layers of one kind launch the same kernels, so one of each kind runs, and counts for all.
"""

from __future__ import annotations

import gc
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch_npu

from mc2emu.job._ledger import ProcessLog, profiled, read_ledger
from mc2emu.machines._setting import MODE, usual_machine
from mc2emu.step._decoder import Decoder
from mc2emu.step._row import StepTask, row_of
from mc2emu.torch_npu import _clock, _dry


def dry_run(task: StepTask) -> dict[str, Any]:
    """Make this process rank 0 of a step's job, and return the step's row."""
    job = task.job._replace(dry_ranks=task.layout.ranks, expert_ranks=task.layout.ep)
    os.environ.update(job.variables() | {MODE: task.mode})
    _clock.job.cache_clear()
    _dry.restart_routers()
    torch_npu.set_machine(task.machine)
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=job.dry_ranks)
    try:
        return row_of(task, *_parts(task), usual_machine())
    finally:
        dist.destroy_process_group()


def _parts(task: StepTask) -> tuple[list[tuple[int, ProcessLog]], int]:
    """Return how often each part runs and what it logs, and the most bytes that tensors hold."""
    layout, sparse, start = task.layout, task.model.sparse, torch.npu.memory_allocated()
    decoder = Decoder(task.model, layout, _without_values)
    ids = torch.zeros(layout.batch, layout.tokens, dtype=torch.int64)
    ids, requests = decoder.prepared(ids, layout.context)
    layers, other_bytes = [], 0
    for kind, count in Counter(sparse).items():
        before, layer = torch.npu.memory_allocated(), decoder.layer(sparse.index(kind))
        # A model drafts with one more layer like its last, and with its head.
        drafts = task.drafts * (kind == sparse[-1])
        other_bytes += (count - 1 + bool(drafts)) * (torch.npu.memory_allocated() - before)
        layers.append((count + drafts, layer))
    torch.npu.reset_peak_memory_stats()
    stream, log = _logged(partial(decoder.ends.embedded, ids))
    parts = [(1, log)]
    for count, layer in layers:
        stream, log = _logged(partial(layer, stream, requests))
        parts.append((count, log))
    _, log = _logged(lambda: decoder.ends.logits(stream, layout).argmax(-1))
    return [*parts, (1 + task.drafts, log)], torch.npu.max_memory_allocated() - start + other_bytes


def _without_values(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def _logged(part: Callable[[], Any]) -> tuple[Any, ProcessLog]:
    with profiled() as folder:
        _clock.reset()
        result = part()
        torch.npu.synchronize()
        _clock.flush()
        [log] = read_ledger(folder)
    return result, log


def main(path: Path) -> None:
    """Replace a file of tasks with their rows, or with why each could not run."""
    gc.disable()  # so that no step's memory is freed during another
    outcomes: list[dict[str, Any] | str] = []
    for task in pickle.loads(path.read_bytes()):
        try:
            outcomes.append(dry_run(task))
        except (ValueError, MemoryError) as error:
            outcomes.append(str(error) or "the host has too little memory")
        if len(outcomes) == 1:  # which has imported the rest of torch
            gc.freeze()
        gc.collect()
    path.write_bytes(pickle.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

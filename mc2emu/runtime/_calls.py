"""Runs a bound call on one rank: the agreement with the other ranks, and then the work."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mc2emu._arguments import whole_number
from mc2emu._cores import shared_among
from mc2emu._memory import LARGE
from mc2emu.collectives._collective import Collective
from mc2emu.formats._feedback import ErrorFeedback, check_feedback
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._layout import byte_count, whole
from mc2emu.formats._noise import parse_seed
from mc2emu.formats._out import checked_out
from mc2emu.formats._tensor import Tensor, empty, seed_of
from mc2emu.fused._call import Fused
from mc2emu.fused._work import Device, Operands
from mc2emu.moe._call import Routed, RoutedWork
from mc2emu.runtime._agreement import Signature, agree, fields_of, refusing_together, signature_of
from mc2emu.runtime._control import share_pickle, share_record
from mc2emu.runtime._executor import Executor
from mc2emu.runtime._lender import Lender
from mc2emu.runtime._links import Links
from mc2emu.runtime._overlap import run_jobs

# All ranks or none must pass each of these. In contrast, bias and x3 are optional on each rank.
_SCALES = "dequant_scale", "pertoken_scale", "antiquant_offset"


def run_empty(executor: Executor, shape: Any, encoding: Encoding, scale_rule: str) -> Tensor:
    """Allocate a tensor in shared memory. This is collective, as it may open that memory."""
    lengths = shape if isinstance(shape, Iterable) else [shape]
    shape = tuple(whole_number(length, "each length of shape", 0) for length in lengths)
    if not shape and isinstance(encoding, Format):
        raise ValueError(f"shape must have an axis for {encoding}, got ()")
    executor.neighbours.require_room(byte_count(encoding, whole(shape)))
    agree(executor.links, Signature({"collective": "empty"}))
    executor.sharing.open()
    return empty(shape, encoding, scale_rule, executor.sharing.new_array)


def run_collective(
    executor: Executor,
    call: Collective,
    x: Tensor,
    out: Any = None,
    seed: int | None = None,
    feedback: ErrorFeedback | None = None,
) -> tuple[Collective, Tensor]:
    """Run a collective. Return the call with all ranks' lengths, and this rank's result."""
    links, signature = executor.links, signature_of(call)
    seed = parse_seed(seed, seed_of(x))
    if feedback is not None:
        check_feedback(feedback, "sums", _describe_use(call, links.rank))
    if call.contract.reduces:
        target = _prepare(executor, call, out)
        seeds, any_shared = agree(links, signature, seed, executor.sharing.holds(x, target))
        seed = seeds[0]
    else:
        executor.routine(call.shapeless)
        flag = out is not None or executor.sharing.holds(x)
        call, any_flag = _share_lengths(links, call, signature, flag)
        # The result's shape is known only now. If checking `out` or the free memory could fail on
        # one rank alone, the ranks agree a second time.
        again = any_flag or call.result_bytes * links.size >= LARGE
        with refusing_together(links) if again else nullcontext():
            target = _prepare(executor, call, out)
            any_shared = again and agree(links, signature, 0, executor.sharing.holds(x, target))[1]
    links.note(call)
    with links.phase(), links.timed("comm", call.op):
        result = executor.run(call, x, target, seed, feedback, any_shared)
    _confirm_codec_success(links, signature)
    return call, result if out is None else out


def _describe_use(call: Collective, rank: int) -> str:
    formats = ", ".join(map(str, dict.fromkeys([*call.partials, call.gather])))
    place = f"rank {rank} of {call.ranks}"
    return f"a {call.algorithm.name} {call.op} of {call.shape} through {formats} on {place}"


def _confirm_codec_success(links: Links, signature: Signature) -> None:
    """After a call with a Codec, agree again, so that a failure on one rank raises on all."""
    if signature.fields["codec"] != "None":
        agree(links, signature)


def _prepare(executor: Executor, call: Collective, out: Any) -> Tensor | None:
    """Make every check that can fail before data moves, and return `out` as a tensor."""
    if out is None:
        executor.neighbours.require_room(call.result_bytes)
    shape = executor.prepare(call).result_shape
    return None if out is None else checked_out(out, shape, call.out, call.scale_rule)


def _share_lengths(
    links: Links, call: Collective, signature: Signature, flag: bool
) -> tuple[Collective, bool]:
    """Agree, and learn every block's length, since any block may pass through any rank."""
    own = call.lengths[: call.blocks // call.ranks]
    lengths, any_flag = agree(links, signature, own[0], flag)
    if len(own) > 1:
        records = share_record(links, np.array(own, np.int64).tobytes())
        lengths = tuple(np.frombuffer(b"".join(records), np.int64).tolist())
    return call if lengths == call.lengths else replace(call, lengths=lengths), any_flag


def run_fused(executor: Executor, call: Fused, operands: Operands) -> tuple[Fused, Any]:
    """Run a fused operator. Return the call and this rank's result."""
    links, (matmul, options) = executor.links, operands
    links.require_threads()
    executor.neighbours.require_room(call.footprint())
    seed = parse_seed(options.get("seed"))
    observe = links.timeline.multiplied if links.timeline else lambda *_: None
    work = call.start(operands, Device(links.rank, executor.run, observe, seed))
    jobs = call.jobs(links.rank)
    for turn in (turns := {job.call for job in jobs if job.call}):
        executor.prepare(turn)
    fields = {
        **fields_of(call.turn),
        "collective": call.op,
        "format": None,  # compared as out_dtype and comm_format instead
        "shape": f"{(*matmul.leading, call.problem.k)} @ {matmul.shape[1:]}",
        "operands": call.operands,
        "out_dtype": call.out,
        "comm_format": call.turn.payload if call.converts else None,
        "turns": f"{call.cut} in whole rings" if call.problem.whole_rings else call.cut,
        "comm_mode": call.comm_mode,
        "debug_mode": call.debug_mode,
        "scale_rule of a": getattr(matmul.a, "scale_rule", None),
        "antiquant_group_size": options.get("antiquant_group_size") or 0,
        "return_gathered": call.keeps_gathered,
        "seed": seed,
        "accumulate": matmul.cube.accumulation.name,
        **{name: None if options.get(name) is None else "given" for name in _SCALES},
    }
    agree(links, signature := Signature(fields | work.shared))
    links.note(call)
    executor.open_for(turns)
    with links.phase(), shared_among(executor.neighbours.on_cores):
        run_jobs(jobs, work.do, links)
        result = work.result()
    _confirm_codec_success(links, signature)
    return call, result


def run_routed(executor: Executor, work: RoutedWork) -> tuple[Routed, Any]:
    """Run an expert-parallel operator. Return the routed call and this rank's result.

    The ranks first exchange their routing tables in control messages.
    """
    links, turn = executor.links, work.call.turn
    if work.call.overlaps:
        links.require_threads()
    executor.routine(turn.shapeless)
    signature = Signature({**fields_of(turn), "collective": work.call.op, **work.call.agreed()})
    table = pickle.dumps(work.table)
    sizes, _ = agree(links, signature, len(table))
    call = work.route(share_pickle(links, table, sizes))
    if (size := sum(job.call.result_bytes for job in call.jobs if job.call)) * links.size >= LARGE:
        with refusing_together(links):
            executor.neighbours.require_room(2 * size)
            agree(links, signature)
    links.note(call)
    lender = Lender(executor)
    do = partial(work.do, carrier=lender)
    with links.phase(), lender.operator():
        if call.overlaps:
            executor.open_for(job.call for job in call.jobs if job.call)
            with shared_among(executor.neighbours.on_cores):
                run_jobs(call.jobs, do, links)
        else:
            for job in call.jobs:
                with links.timed(job.engine, job.kind, job.turn):
                    do(job)
        result = work.result()
    _confirm_codec_success(links, signature)
    return call, result

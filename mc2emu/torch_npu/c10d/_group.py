"""The process group's collectives, each as a few primitives on a Communicator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from mc2emu.formats._dtypes import Array
from mc2emu.torch_npu._rules import RefusedError, rule
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.c10d._base import Arrays, GroupBase, Tasks, Tensors
from mc2emu.torch_npu.c10d._calls import Reducer
from mc2emu.torch_npu.c10d._work import Handle

Sizes = Sequence[int] | Array | None


class ProcessGroup(GroupBase):
    """The backend "mc2emu"."""

    # Like torch's own, these also take a tensor for a list of one, and a root or op for options.
    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Handle:
        opts, [x] = opts if op is None else op, _one(tensors)
        if not (x.is_sparse and x.is_cpu):
            return self._in_place("all_reduce", "all_reduce", [x], opts)
        summed = self.allreduce(dense := x.to_dense(), opts)  # as Gloo takes such a tensor

        def task() -> None:
            summed.wait()
            with torch.no_grad():
                x.copy_(dense.to_sparse(x.sparse_dim()))

        with self._queue.lock:
            return self._queue.run(Handle("all_reduce", [x]), task, in_background=True)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Handle:
        return self._in_place("all_reduce_coalesced", "all_reduce", tensors, opts)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, timeout: Any = None) -> Handle:
        reduction = op if isinstance(opts, int) else opts
        return self._in_place("reduce", "reduce", _one(tensors), reduction, _root(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Handle:
        return self._evenly_summed("reduce_scatter_tensor", [output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Handle:
        return self._evenly_summed("reduce_scatter_tensor_coalesced", outputs, inputs, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, op: Any = None) -> Handle:
        [output], opts = _one(outputs), opts if op is None else op
        return self._summed_parts("reduce_scatter", output, _inner(inputs), opts, list)

    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None) -> Handle:
        def tasks(own: Arrays, _: Arrays) -> Tasks:
            return [partial(self._calls.broadcast, x, _root(opts)) for x in own]

        tensors = _one(tensors)
        return self._collective("broadcast", opts, tensors, tensors, tasks)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Handle:
        return self.allgather_coalesced([[x] for x in _inner(outputs)], _one(inputs), opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Handle:
        def tasks(own: Arrays, targets: Arrays) -> Tasks:
            self._check_list(outputs, "the output list")
            count = len(own)
            return [self._move("all_gather", [x], targets[i::count]) for i, x in enumerate(own)]

        return self._collective("all_gather", opts, inputs, [x for o in outputs for x in o], tasks)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Handle:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Handle:
        def tasks(own: Arrays, targets: Arrays) -> Tasks:
            for x, out in zip(own, targets, strict=True):
                if out.size != self.size() * x.size:
                    rule(False, self._wrong_multiple("output", out, "input", x))
                yield self._move("all_gather", [x], [out])

        return self._collective("all_gather_into_tensor", opts, inputs, outputs, tasks)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Handle:
        def tasks(own: Arrays, targets: Arrays) -> Tasks:
            if is_root:
                self._check_list(targets, "gather_list")
            yield self._move("gather", own, targets, root=_root(opts))

        is_root = _root(opts) == self.rank()
        return self._collective(
            "gather", opts, _one(inputs), _inner(outputs) if is_root else [], tasks
        )

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Handle:
        def tasks(parts: Arrays, own: Arrays) -> Tasks:
            parts = parts if is_root else [np.empty(0, own[0].dtype)] * self.size()
            self._check_list(parts, "scatter_list")
            yield self._move("scatter", parts, own, root=_root(opts))

        is_root = _root(opts) == self.rank()
        return self._collective(
            "scatter", opts, _inner(inputs) if is_root else [], _one(outputs), tasks
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Handle:
        def tasks(parts: Arrays, targets: Arrays) -> Tasks:
            self._check_list(parts, "input_tensor_list")
            self._check_list(targets, "output_tensor_list")
            _check_dtypes([*parts, *targets])
            yield partial(self._calls.all_to_all, parts, targets)

        return self._collective("all_to_all", opts, inputs, outputs, tasks)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, out_sizes: Sizes, in_sizes: Sizes, opts: Any = None
    ) -> Handle:
        def tasks(own: Arrays, out: Arrays) -> Tasks:
            parts, targets = self._split(own[0], in_sizes), self._split(out[0], out_sizes)
            _check_dtypes([*parts, *targets])
            yield partial(self._calls.all_to_all, parts, targets)

        return self._collective("all_to_all_single", opts, [input], [output], tasks)

    # The names of older releases of torch, which frameworks still call.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _in_place(
        self, name: str, op: str, tensors: Tensors, opts: Any, root: int | None = None
    ) -> Handle:
        def tasks(own: Arrays, _: Arrays) -> Tasks:
            for x, tensor in zip(own, tensors, strict=True):
                reduction = Reducer.checked(opts, tensor, scatters=False)
                yield partial(self._calls.reduce, op, x, x, reduction, root)

        return self._collective(name, opts, tensors, tensors, tasks)

    def _evenly_summed(self, name: str, outputs: Tensors, inputs: Tensors, opts: Any) -> Handle:
        def tasks(own: Arrays, shares: Arrays) -> Tasks:
            for x, out, tensor in zip(own, shares, outputs, strict=True):
                if x.size != self.size() * out.size:
                    raise ValueError(self._wrong_multiple("input", x, "output", out))
                _check_dtypes([x, out])
                reduction = Reducer.checked(opts, tensor, scatters=True)
                yield partial(self._calls.reduce_scatter, x, out, reduction)

        return self._collective(name, opts, inputs, outputs, tasks)

    def _summed_parts(
        self, name: str, output: Tensor, inputs: Tensors, opts: Any, cut: Callable[[Arrays], Arrays]
    ) -> Handle:
        """Reduce-scatter the parts that `cut` makes of the inputs, which may differ in size."""

        def tasks(own: Arrays, out: Arrays) -> Tasks:
            parts = cut(own)
            if output.is_cpu or len({x.shape for x in parts}) != 1:
                self._check_list(parts, "input_list")
                if (size := parts[self.rank()].size) != out[0].size:
                    raise ValueError(f"the output must have {size} elements, got {out[0].size}")
            _check_dtypes([*parts, *out])
            reduction = Reducer.checked(opts, output, scatters=True)
            yield partial(self._calls.reduce_scatter_parts, parts, out[0], reduction)

        return self._collective(name, opts, inputs, [output], tasks)

    def _move(self, op: str, parts: Arrays, targets: Arrays, **options: int) -> Callable[[], None]:
        _check_dtypes([*parts, *targets])
        return partial(self._calls.move, op, parts, targets, **options)

    def _split(self, x: Array, sizes: Sizes) -> Arrays:
        if not x.ndim:
            raise ValueError("a tensor must have an axis to split, got a scalar")
        if sizes is None or not len(sizes):
            if len(x) % self.size():
                raise ValueError(
                    f"without split sizes, {self.size()} ranks must divide {len(x)} rows"
                )
            sizes = [len(x) // self.size()] * self.size()
        self._check_list(rows := list(map(int, sizes)), "the split sizes")
        if min(rows) < 0 or sum(rows) != len(x):
            raise ValueError(  # Programs match torch's words.
                f"Split sizes doesn't match total dim 0 size: {rows} for {len(x)} rows"
            )
        return [x[end - count : end] for count, end in zip(rows, accumulate(rows), strict=True)]

    def _check_list(self, items: Sequence[object], name: str) -> None:
        if len(items) != self.size():
            raise ValueError(
                f"{name} must have an entry for each of {self.size()} ranks, got {len(items)}"
            )

    def _wrong_multiple(self, name: str, x: Array, other_name: str, other: Array) -> str:
        return (
            f"the {name} must have {self.size()} times the {other_name}'s {other.size} elements, "
            f"got {x.size}"
        )


def _one(tensors: Tensor | Tensors) -> Tensors:
    if isinstance(tensors, torch.Tensor):
        return [tensors]
    if len(tensors) != 1:
        raise RefusedError(f"a call takes a list of one tensor, got {len(tensors)}")
    return tensors


def _inner(lists: Sequence[Any]) -> Tensors:
    return lists[0] if lists and not isinstance(lists[0], torch.Tensor) else lists


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)


def _check_dtypes(arrays: Arrays) -> None:
    for x in arrays:
        if x.dtype != arrays[0].dtype:
            rule(False, f"its tensors must have the same type, got {arrays[0].dtype} and {x.dtype}")

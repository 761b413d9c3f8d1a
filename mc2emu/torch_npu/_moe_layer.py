"""What the vendor's MoE dispatch and combine have in common."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from mc2emu._arguments import whole_number
from mc2emu.formats._dtypes import Array
from mc2emu.job._settings import COMBINES
from mc2emu.machines._chips import A2, A950, Chip, chip_of
from mc2emu.machines._files import parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.moe._kernels import HIERARCHY, MoeKernel, kernel_named, kernel_run
from mc2emu.moe._routing import expert_layer
from mc2emu.torch_npu._registration import Args
from mc2emu.torch_npu._rules import (
    Group,
    NotEmulatedError,
    Unemulated,
    require_machine,
    rule,
)
from mc2emu.torch_npu._shapes import dispatch_rows
from mc2emu.torch_npu._tensors import arg, optional_args

# The Communicator's name for each of the vendor's arguments that it names differently.
OUR_NAMES = {
    "moe_expert_num": "experts",
    "shared_expert_num": "shared_experts",
    "shared_expert_rank_num": "shared_ranks",
    "zero_expert_num": "zero_experts",
    "copy_expert_num": "copy_experts",
    "x_active_mask": "mask",
    "scales": "smooth_scales",
    "expert_scales": "weights",
    "expand_scales": "row_weights",
    "ori_x": "original",
    "shared_expert_x": "shared_output",
    "residual_x": "residual",
    "norm_eps": "epsilon",
}
# An error names an argument as its first word, in backquotes, or by a name with an underscore.
_ARGUMENT = re.compile(r"^\w+|`\w+`|\w+_\w+")


@contextmanager
def vendor_names(**more: str) -> Iterator[None]:
    """Make errors name the vendor's arguments. `more` adds entries to OUR_NAMES."""
    names = {ours: theirs for theirs, ours in (OUR_NAMES | more).items()}
    try:
        yield
    except (ValueError, TypeError) as error:
        message = _ARGUMENT.sub(lambda word: names.get(word[0].strip("`"), word[0]), str(error))
        error.args = (message,)
        raise


class MoeOutcome(NamedTuple):
    """A call's result, and the chip and kernel that ran it. Relaxed rules may select no chip."""

    result: Any
    chip: Chip | None
    kernel: MoeKernel


class MoeLayer:
    """The arguments that dispatch and combine share, taken from the function's `locals()`."""

    def __init__(self, group: Group, version: int, arguments: Mapping[str, Any]) -> None:
        self.group, self.version, self._comm_alg = group, version, arguments.get("comm_alg", "")
        self._arguments, self._combines = arguments, "expand_x" in arguments
        whole_number(arguments["tp_world_size"], "tp_world_size", 0, 1)
        constants = whole_number(arguments.get("const_expert_num", 0), "const_expert_num", 0)
        # What is not emulated is reported only if the device would take the call.
        self.unemulated = ["constant experts (const_expert_num)"] * bool(constants)
        tensors = optional_args(**{k: x for k, x in arguments.items() if torch.is_tensor(x)})
        self._in_nz = [name for name, tensor in tensors.items() if tensor.is_nz]
        if elastic := tensors.get("elastic_info"):
            elastic.expect_kind("int32")
            elastic.expect_shape((4 + 2 * group.size,))
            self.unemulated.append("elastic_info")
        if waits := tensors.get("performance_info"):
            waits.expect_kind("int64")
            waits.expect_shape((group.size,))
        self.rank = whole_number(arguments["ep_rank_id"], "ep_rank_id", 0, group.size - 1)
        if group.found and self.rank != group.found.rank:
            raise ValueError(f"ep_rank_id is {self.rank}, but this is rank {group.found.rank}")

        ids = arg(arguments["expert_ids"], "expert_ids")
        ids.expect_kind("int32")
        if len(ids.shape) != 2:
            raise ValueError(f"expert_ids must be (tokens, top_k), got {ids.shape}")
        self.ids, (self.tokens, self.top_k) = ids.array, ids.shape
        least = self.tokens * group.size
        self.global_bs = whole_number(arguments["global_bs"], "global_bs", 0) or least
        if self.global_bs < least:
            raise ValueError(
                f"global_bs must be 0, or at least {least} for {self.tokens} tokens on "
                f"{group.size} ranks; got {self.global_bs}"
            )
        self.mask = _mask(arguments["x_active_mask"])
        shared, holders = arguments["shared_expert_num"], arguments["shared_expert_rank_num"]
        self._options = {
            "expert_ids": self.ids,
            "experts": arguments["moe_expert_num"],
            "mask": self.mask,
            "shared_experts": 0 if (shared, holders) == (1, 0) else shared,
            "shared_ranks": holders,
            "spread_shared": version == 1 and bool(holders),
            "zero_experts": arguments.get("zero_expert_num", 0),
            "copy_experts": arguments.get("copy_expert_num", 0),
        }
        self.experts = expert_layer(group.size, self._options)
        self._options["zero_experts"] += constants  # for the limit on top_k

    @property
    def capacity(self) -> int:
        """The rows of this rank's expand_x."""
        return dispatch_rows(Args(**self._arguments), self.version == 1)

    def run(
        self,
        op: str,
        options: Callable[[MoeKernel], Mapping[str, Any]],
        own_rules: Callable[[Chip, MoeKernel], Iterable[str]],
        hidden: int = 0,
    ) -> MoeOutcome:
        """Run an operator as the first machine that accepts the call would.

        `hidden` is the number of elements in a token, if they are packed two to a byte.
        """

        def arguments_on(machine: Machine | None) -> dict[str, Any]:
            kernel = self._kernel(chip_of(machine))
            mode = None if "" in kernel.names or kernel.server_ranks else kernel.names[0]
            vendors = {"global_bs": self.global_bs, "comm_mode": mode, "hidden": hidden or None}
            vendors |= {"server_ranks": kernel.server_ranks, "version": self.version}
            return {**self._options, **options(kernel), **vendors}

        def objections(machine: Machine) -> Iterator[str]:
            try:
                kernel = self._kernel(chip := chip_of(machine))
            except ValueError as error:
                yield str(error)
                return
            if kernel.server_ranks and self.group.size % kernel.server_ranks:
                yield f"the hierarchy needs whole servers of {kernel.server_ranks} ranks"
            elif own := [*self._rules(chip, kernel), *own_rules(chip, kernel)] if chip else []:
                yield from own
            else:
                refusals = self.group.bind(op, arguments_on(machine), machine).refusals
                ignored = [
                    f"{name}, which the kernel ignores" for name in self._among(kernel.ignores)
                ]
                yield from refusals or _gaps(*self.unemulated, *ignored)

        machine = require_machine(objections, self.group.machine)
        if self.unemulated:
            raise NotEmulatedError(*_gaps(self.unemulated[0]))
        chip, arguments = chip_of(machine), arguments_on(machine)
        # If no machine accepts it, use the Ascend 950's kernels, as it has every quantizer.
        call = self.group.bind(op, arguments, machine or parse_machine(A950.machine))
        result = self.group.perform(call, arguments, COMBINES if self._combines else None)
        return MoeOutcome(result, chip, self._kernel(chip))

    def _kernel(self, chip: Chip | None) -> MoeKernel:
        ranks = self.group.size
        if chip:
            return kernel_run(chip, self._comm_alg, self.version, self._combines, ranks)
        server = 0 if self._comm_alg != HIERARCHY else ranks if ranks % 8 else 8
        return kernel_named(A950, "", self.version, self._combines)._replace(server_ranks=server)

    def _among(self, names: Iterable[str]) -> list[str]:
        """List those of these arguments that are neither None nor 0."""
        values = {name: self._arguments.get(name) for name in names}
        return [name for name, x in values.items() if torch.is_tensor(x) or x]

    def _rules(self, chip: Chip, kernel: MoeKernel) -> Iterator[str]:
        """Yield a chip's objections to the arguments that the Communicator does not have."""
        for name in self._among(kernel.refuses):
            yield f"comm_alg {kernel.names[0]!r} takes no {name}"
        if chip is A2:  # its host code reads none of the following
            return
        for name in self._among(["expert_shard_type", *["tp_rank_id"] * self._combines]):
            yield f"{name} must be 0, got {self._arguments[name]}"
        if self.version == 1 and (shared := self._arguments["shared_expert_num"]) != 1:
            yield f"shared_expert_num must be 1 in version 1, got {shared}"
        for name in self._in_nz:
            yield f"{name} must have the ND format, not NZ"


def _gaps(*features: str) -> list[Unemulated]:
    return [Unemulated(f"mc2emu does not emulate {feature}") for feature in features]


def _mask(tensor: Any) -> Array | None:
    if tensor is None:
        return None
    mask = arg(tensor, "x_active_mask").array
    if mask.ndim != 1 or mask.dtype != bool:
        return mask
    # The device counts the trues, and takes that many tokens from the start.
    leading: Array = np.arange(len(mask)) < mask.sum()
    rule((mask == leading).all(), "a 1-D x_active_mask must have all its trues first")
    return leading

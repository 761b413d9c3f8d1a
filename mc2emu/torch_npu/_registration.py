"""One registration gives a function of the vendor's its kernel, shape rule, gradient and cost."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from mc2emu.torch_npu import _clock, _dry
from mc2emu.torch_npu._costs import Kernel, Operand, kernel_of
from mc2emu.torch_npu._rules import calling
from mc2emu.torch_npu._tensors import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")
Args = SimpleNamespace  # a call's arguments by name, with the defaults
# Takes the function, its arguments, its results that are no tensors, and the gradient of its first
# result. Returns gradients by the arguments' names.
Backward = Callable[["Function", Args, Sequence[Any], Tensor], Mapping[str, Tensor | None]]

FUNCTIONS: dict[str, Function] = {}


def registered(
    results: Callable[[Args], Any] | None = None,
    *,
    backward: Backward | None = None,
    writes: Sequence[str] = (),
    cost: Callable[[Args, Any], Kernel] | None = None,
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Register a kernel, and return the function that programs call.

    `results` makes empty results. Without it the kernel must be a formula in torch's operators,
    which works on meta tensors too. `writes` names the arguments that it changes. `cost` takes the
    arguments and the results; without it a call is timed by its communication, or as one pass.
    """

    def register(kernel: Callable[_P, _R]) -> Callable[_P, _R]:
        FUNCTIONS[kernel.__name__] = own = Function(kernel, results, backward, tuple(writes), cost)
        return own.entry(needs_npu=False)

    return register


def by_autograd(
    function: Function, args: Args, constants: Sequence[Any], gradient: Tensor
) -> Mapping[str, Tensor | None]:
    """The backward pass of a formula: compute it again, and let torch differentiate that."""
    wanted = _requiring_grad(args)
    again = torch.is_grad_enabled()  # the gradients will be differentiated too
    wanted = {n: x.view_as(x) if again else x.detach().requires_grad_() for n, x in wanted.items()}
    with torch.enable_grad():
        results = function.kernel(**vars(args) | wanted)
    first = results[0] if isinstance(results, tuple) else results
    options = {"allow_unused": True, "create_graph": again}
    gradients = torch.autograd.grad(first, list(wanted.values()), gradient, **options)
    return dict(zip(wanted, gradients, strict=True))


@dataclass
class Function:
    """A registered function. Under `exec` it is also an `operator` of torch."""

    kernel: Callable[..., Any]
    results: Callable[[Args], Any] | None
    backward: Backward | None
    writes: tuple[str, ...] = ()
    cost: Callable[[Args, Any], Kernel] | None = None
    is_torchs: bool = False  # and not the vendor's; then it has a second derivative
    operator: Any = None

    def __post_init__(self) -> None:
        self.name, self.signature = self.kernel.__name__, inspect.signature(self.kernel)
        self.title = ("aten::" if self.is_torchs else "torch_npu.") + self.name
        communicates = not _GROUPS.isdisjoint(self.signature.parameters)
        self._skips_if_large = bool(self.results or self.cost) and not communicates

    def entry(self, needs_npu: bool) -> Callable[..., Any]:
        """Return a function that takes CPU tensors, or one that refuses them as the device does."""
        parameters = self.signature.parameters.items()
        lists = {name for name, own in parameters if own.annotation.startswith("Sequence[int]")}

        def eager(*args: Any, **kwargs: Any) -> Any:
            # torch's operators take a tensor for a list of numbers, on any device.
            for name in lists & kwargs.keys():
                kwargs[name] = x.tolist() if isinstance(x := kwargs[name], torch.Tensor) else x
            tensors = _tensors_in(args, kwargs)
            if self.operator and any(type(x).__torch_dispatch__ is not _PLAIN for x in tensors):
                return self.operator(*args, **kwargs)
            return self.with_gradient(functools.partial(self.run, needs_npu), *args, **kwargs)

        @functools.wraps(self.kernel)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return (self.operator or torch.compiler.disable(eager))(*args, **kwargs)
            return eager(*args, **kwargs)

        return call

    def run(self, needs_npu: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Run the kernel, with no gradient. Its results are on its operands' device."""
        tensors = _tensors_in(args, kwargs)
        device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        if device.type == "meta":
            return self.empty_results(*args, **kwargs)
        if needs_npu:
            require_one_npu(self.name, tensors)
        with _clock.fused(self.title, device) as launch, torch.no_grad():
            with calling(self.name):
                results = self._computed(device, tensors, args, kwargs)
            if self.results and device.type != "cpu":
                results = tree_map_only(torch.Tensor, lambda x: x.to(device), results)
                results = _dry.forgotten(results) if _clock.job().dry_ranks else results
            launch.charge(lambda: self.timed_as(self.named(args, kwargs), results))
            return results

    def _computed(
        self, device: torch.device, tensors: Sequence[Tensor], args: Any, kwargs: Any
    ) -> Any:
        """A dry run skips a large call. It follows a light formula, whose operators skip singly."""
        skip = functools.partial(_dry.skipped, self.empty_results, self.name, device, args, kwargs)
        if self._skips_if_large and _dry.is_large(tensors):
            return _dry.forgotten(tensors[0]) if self.name.endswith("_") else skip()
        try:
            return self.kernel(*args, **kwargs)
        except _dry.SkippedError as skipped:
            results = skip()
            for index, values in skipped.values.items():
                results[index].copy_(torch.from_numpy(values))
            return results

    def timed_as(self, args: Args, results: Any, suffix: str = "") -> Kernel | None:
        """Return the kernel that a call is timed as, or with a `suffix` its backward pass."""
        if self.cost:
            return self.cost(args, results).backward() if suffix else self.cost(args, results)
        reads = [x for name, x in vars(args).items() if name not in self.writes]
        updates = [getattr(args, name) for name in self.writes]
        roles = reads, updates, [] if updates else tree_flatten(results)[0]
        read, updated, written = ([*map(Operand.of, _tensors_in(x, {}))] for x in roles)
        return kernel_of(self.name + suffix, read, updated, written)

    def empty_results(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return what a call would, without its values."""
        with calling(self.name), torch._C._DisableAutocast(), torch.no_grad():
            if self.results is None:
                return self.kernel(*args, **kwargs)
            return self.results(self.named(args, kwargs))

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Args:
        """Name a call's arguments."""
        (bound := self.signature.bind(*args, **kwargs)).apply_defaults()
        return Args(**bound.arguments)

    def with_gradient(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a call through `run`, and record it for the backward pass if that may need it."""
        is_needed = torch.is_grad_enabled() and not self.writes
        if not (is_needed and any(x.requires_grad for x in _tensors_in(args, kwargs))):
            return run(*args, **kwargs)
        named = vars(self.named(args, kwargs))
        compute = functools.partial(run, *args, **kwargs)
        in_lists = _tensors_in([x for x in named.values() if not isinstance(x, torch.Tensor)], {})
        structure, *results = _Recorded.apply(self, compute, *named.values(), *in_lists)
        return tree_unflatten(results, structure)


_GROUPS = {"hcom", "group", "group_ep"}  # the vendor's names for that argument
_PLAIN = torch.Tensor.__torch_dispatch__


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, compute: Callable[[], Any], *values: Any) -> Any:
        results, structure = tree_flatten(compute())
        # Detaching makes no result a view, which the program could not change in place.
        results = tree_map_only(torch.Tensor, torch.Tensor.detach, results)
        ctx.function = function
        ctx.set_materialize_grads(False)
        if function.backward:
            ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in values))
            ctx.others = [None if isinstance(x, torch.Tensor) else x for x in values]
            ctx.constants = [x for x in results if not isinstance(x, torch.Tensor)]
            ctx.mark_non_differentiable(*(x for x in results[1:] if isinstance(x, torch.Tensor)))
        return structure, *results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        own = _Recorded.gradients
        return (own if ctx.function.is_torchs else once_differentiable(own))(ctx, *gradients)

    @staticmethod
    def gradients(ctx: Any, _: None, gradient: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
        if all(x is None for x in (gradient, *unused)):
            return (None,) * len(ctx.needs_input_grad)
        if (function := ctx.function).backward is None:
            raise RuntimeError(
                f"{function.name} has no gradient, here as on the NPU; call it within a "
                "torch.autograd.Function of your own, or detach its operands"
            )
        values = [y if x is None else x for x, y in zip(ctx.saved_tensors, ctx.others, strict=True)]
        args = Args(**dict(zip(function.signature.parameters, values, strict=True)))
        with _clock.fused(f"{function.title}_backward", gradient.device) as launch:
            compute = functools.partial(function.backward, function, args, ctx.constants, gradient)
            if type(gradient) is Tensor:
                gradients, args.gradient = _as_from_one_kernel(compute, args), gradient
                launch.charge(lambda: function.timed_as(args, gradients, "_backward"))
            else:  # it is being traced
                gradients = compute()
        return None, None, *map(gradients.get, function.signature.parameters)


def _as_from_one_kernel(
    compute: Callable[[], Mapping[str, Tensor | None]], args: Args
) -> Mapping[str, Tensor | None]:
    """Return gradients that are new tensors, laid out as their arguments. A dry run skips them."""
    made = {name: torch.empty_like(x) for name, x in _requiring_grad(args).items()}
    if _dry.is_large(_tensors_in((), vars(args))):
        _dry.forgotten(made)
        return made
    return {name: made[name].copy_(x) for name, x in compute().items() if x is not None}


def _requiring_grad(args: Args) -> dict[str, Tensor]:
    return {name: x for name, x in vars(args).items() if getattr(x, "requires_grad", False)}


def _tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    lists = (x if isinstance(x, list | tuple) else (x,) for x in (*args, *kwargs.values()))
    return [x for each in lists for x in each if isinstance(x, torch.Tensor)]


def require_one_npu(function: str, tensors: Sequence[Tensor]) -> None:
    """Raise as the device does, unless all tensors but the CPU's scalars are on one NPU."""
    devices = list(dict.fromkeys(x.device for x in tensors if x.dim() or not x.is_cpu))
    if len(devices) > 1 or any(device.type == "cpu" for device in devices):
        raise RuntimeError(
            f"{function}: Expected all tensors to be on the same device, an NPU, but found "
            + " and ".join(map(str, devices))
        )

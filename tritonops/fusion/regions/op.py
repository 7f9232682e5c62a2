"""A region as an op: its kernels forward and backward, and PyTorch's way where it has none."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...capture.graph import AtenGraph, Region
from ...compat.dispatcher import excluding_key, pytree
from ...compiler.ir.tensors import TensorSpec
from ...compiler.passes.tracing import RESULT, gradients
from ...dispatch.foreach import Foreach
from ...dispatch.op import Op
from ...dispatch.sized import Kernels, Results, SizedOp
from ...runtime.plan import Plan, Values
from ...runtime.torch_state import PAUSED, is_paused
from ...strides import span
from ..native import native
from .planning import RegionPlanner, overwriting

# Gives a tensor the autograd history of one of the region's inputs or results, by position.
Connect = Callable[[int, Tensor], Tensor]


class RegionOp(Op):
    """Called as an op, it takes the region's values and any `out=` tensors, and has no gradient."""

    def __init__(self, region: Region, name: str) -> None:
        # C++ holds the planner. If that referred to this op, neither would ever be freed.
        self.region, self.plans = region, RegionPlanner(region, name)
        super().__init__(name, self.plans.plan, self._by_pytorch, None, region.value_count)
        self.foreach = Foreach(self)

    def options(self, values: Values) -> tuple[str, ...]:
        return self.plans.options(values)

    @functools.cached_property
    def forward_kernels(self) -> Kernels:
        """Takes the values and each stored result's spec. Gives the results, then what it keeps."""
        return self._kernels(self.plans.plan_forward, self.region.summary)

    @functools.cached_property
    def backward_kernels(self) -> Kernels:
        """Takes the values, the results' gradients, the results, and what forward kept."""
        return self._kernels(self.plans.plan_backward, f"backward of {self.region.summary}")

    def _kernels(self, planner: Callable[..., Plan], summary: str) -> Kernels:
        region = self.region
        return native().Kernels(SizedOp(self.name, planner, summary, lambda: region.digest))

    def _by_pytorch(self, values: Values, options: Values) -> Tensor | tuple[Tensor, ...]:
        results = self.region.run(values)
        return tuple(results) if len(results) > 1 else results[0]

    def gradients_by_kernels(
        self, given: Values, wanted: Sequence[int], dead: Sequence[int]
    ) -> Results | None:
        """The gradients of the `dead` inputs take their memory, where that is safe."""
        flags = [overwriting(n) for n in dead if n in wanted]
        found = self.backward_kernels(given, (*wanted, *flags)) if flags else None
        if found is None and RESULT not in wanted:
            found = self.backward_kernels(given, wanted)
        return found

    def gradients(self, given: Values, wanted: Sequence[int], dead: Sequence[int]) -> Results:
        """By kernels, or else by PyTorch. They have no history."""
        found = self.gradients_by_kernels(given, wanted, dead)
        if found is not None:
            return found
        return self.gradients_by_pytorch(
            given, wanted, lambda n, x: x.detach().requires_grad_(n in wanted)
        )

    def gradients_by_pytorch(
        self,
        given: Values,
        wanted: Sequence[int],
        connect: Connect,
        call_inputs: Mapping[int, Sequence[Tensor]] | None = None,
    ) -> Results:
        """What `backward_kernels` gives, and differentiable if gradients are on.

        A tensor that was not saved is `given` as its spec. If a checkpoint gave back none of them,
        `call_inputs` has the inputs of each call that saves.
        """
        region = _with_inputs(self.region, call_inputs) if call_inputs else self.region
        is_differentiated = torch.is_grad_enabled()
        input_count, result_count = len(region.kinds), len(region.results)
        grads = given[region.value_count :][:result_count]
        saved_results = given[region.value_count + result_count :]
        recomputed = native().RecomputedValues()

        def connected(position: int, x: Tensor) -> Tensor:
            # A view, so that gradients stop there, and the tensor's own hooks do not run twice.
            return connect(position, x).view_as(x) if position in wanted else connect(position, x)

        def substitute(n: int, result: Tensor) -> Tensor:
            if saved_results[n] is not None:  # then it came from zeros, in place of unsaved inputs
                result.data.copy_(saved_results[n].data)
            if input_count + n in wanted:
                return connected(input_count + n, result.detach())
            recomputed.add(result, connect(input_count + n, result.detach()))
            return result

        # Only our kernel gives forward's random numbers again, so a pause must not turn it off.
        with torch.enable_grad(), excluding_key(PAUSED, is_paused() and not region.is_random):
            inputs = [connected(n, _or_zeros(x)) for n, x in enumerate(given[:input_count])]
            substitutes = {n: functools.partial(substitute, n) for n in range(result_count)}
            results = region.run((*inputs, *given[input_count : region.value_count]), substitutes)
        tensors = [*inputs, *results]
        found = gradients(results, grads, [tensors[n] for n in wanted], is_differentiated)
        recomputed.redirect(found)
        return tuple(found)


class _WithValue(torch.autograd.Function):
    """Has the history of one tensor, and the value of another."""

    @staticmethod
    def forward(ctx: object, history: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


def _with_inputs(region: Region, call_inputs: Mapping[int, Sequence[Tensor]]) -> Region:
    """The region, with some calls given these input values in place of those that reach them.

    The other calls save nothing, so their gradients do not depend on their inputs' values. The
    region's gradients are therefore right even when it is run on zeros.
    """

    def on_true_inputs(n: int, /, *args: object, **kwargs: object) -> object:
        values = iter(call_inputs[n])
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda x: _WithValue.apply(x, next(values)), (args, kwargs)
        )
        return region.graph.calls[n].operation.function(*args, **kwargs)

    calls = list(region.graph.calls)
    for n in call_inputs:
        operation = replace(calls[n].operation, function=functools.partial(on_true_inputs, n))
        calls[n] = replace(calls[n], operation=operation)
    return replace(region, graph=AtenGraph(calls))


def _or_zeros(value: Tensor | TensorSpec) -> Tensor:
    if isinstance(value, Tensor):
        return value
    memory = torch.zeros(span(value.shape, value.strides), dtype=value.dtype, device=value.device)
    return memory.as_strided(value.shape, value.strides)

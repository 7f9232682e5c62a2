"""A tape as an op: its kernels forward and backward, and PyTorch's way where it has none."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ...compat.dispatcher import excluding_key, pytree
from ...compiler.ir.tensors import TensorSpec
from ...compiler.passes.tape import Cut, Tape
from ...compiler.passes.tracing import gradients
from ...dispatch.foreach import Foreach
from ...dispatch.op import Op
from ...dispatch.sized import Kernels, Results, SizedOp
from ...runtime.native.module import extension
from ...runtime.plan import Plan, Values
from ...runtime.torch_state import PAUSED, is_paused
from ...strides import span
from .planning import TapePlanner

Connect = Callable[[int, Tensor], Tensor]  # gives a tensor the history of an input or a result


class TapeOp(Op):
    """Called as an op, it takes its values and then any `out=` tensors, and has no gradient.

    For gradients, results are numbered on from the input tensors.
    """

    def __init__(self, tape: Tape, name: str) -> None:
        # C++ holds the planner, and so it must not refer to this, or neither would ever be freed.
        self.tape, self.plans = tape, TapePlanner(tape, name)
        super().__init__(name, self.plans.plan, self._play, None, tape.count)
        self.foreach = Foreach(self)

    def options(self, values: Values) -> tuple[str, ...]:
        return self.plans.options(values)

    @functools.cached_property
    def forward_kernels(self) -> Kernels:
        """It takes the values and a spec for each result to store. Then comes what it keeps."""
        return self._kernels(self.plans.plan_forward)

    @functools.cached_property
    def backward_kernels(self) -> Kernels:
        """It takes the values, the gradients, the results that it may read, and what was kept."""
        return self._kernels(self.plans.plan_backward)

    def _kernels(self, planner: Callable[..., Plan]) -> Kernels:
        assert extension.module
        return extension.module.Kernels(SizedOp(self.name, planner))  # type: ignore[no-any-return]

    def _play(self, values: Values, options: Values) -> Tensor | tuple[Tensor, ...]:
        results, _ = self.tape.play(values)
        return tuple(results) if len(results) > 1 else results[0]

    def pull_back(
        self,
        given: Values,
        wanted: Sequence[int],
        connect: Connect,
        call_inputs: Mapping[int, Sequence[Tensor]] | None = None,
    ) -> Results:
        """What `backward_kernels` gives, by PyTorch, and differentiably if gradients are on.

        If nothing that was saved is `given`, `call_inputs` has the inputs of each call that saves.
        """
        tape = _with_inputs(self.tape, call_inputs) if call_inputs else self.tape
        is_differentiated = torch.is_grad_enabled()
        count, grads = len(tape.kinds), given[tape.count :][: len(tape.results)]
        saved = given[tape.count + len(grads) :][: len(grads)]

        assert extension.module
        recomputed = extension.module.RecomputedValues()

        def joined(n: int, x: Tensor) -> Tensor:
            # A view, so that gradients stop there, and the tensor's own hooks do not run twice.
            return connect(n, x).view_as(x) if n in wanted else connect(n, x)

        def stand_in(n: int, x: Tensor) -> Tensor:
            if saved[n] is not None:  # then it was recomputed from inputs that were not saved
                x.data.copy_(saved[n].data)
            if count + n in wanted:
                return joined(count + n, x.detach())
            recomputed.add(x, connect(count + n, x.detach()))
            return x

        # Only our kernel draws forward's mask again.
        with torch.enable_grad(), excluding_key(PAUSED, is_paused() and not tape.is_random):
            inputs = [joined(n, _or_zeros(x)) for n, x in enumerate(given[:count])]
            cuts = [
                Cut(place, functools.partial(stand_in, n)) for n, place in enumerate(tape.results)
            ]
            results, _ = tape.play((*inputs, *given[count : tape.count]), cuts)
        every = [*inputs, *results]
        found = gradients(results, grads, [every[n] for n in wanted], is_differentiated)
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


def _with_inputs(tape: Tape, call_inputs: Mapping[int, Sequence[Tensor]]) -> Tape:
    """The tape, with some calls given these input values in place of those that reach them.

    The other calls save nothing, so their gradients do not depend on their inputs' values. The
    tape's gradients are therefore right even when it is played on zeros.
    """

    def on_true_inputs(place: int, /, *args: object, **kwargs: object) -> object:
        values = iter(call_inputs[place])
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda x: _WithValue.apply(x, next(values)), (args, kwargs)
        )
        return tape.entries[place].function(*args, **kwargs)

    entries = list(tape.entries)
    for place in call_inputs:
        entries[place] = entries[place]._replace(function=functools.partial(on_true_inputs, place))
    return dataclasses.replace(tape, entries=tuple(entries))


def _or_zeros(value: Tensor | TensorSpec) -> Tensor:
    if isinstance(value, Tensor):
        return value
    memory = torch.zeros(span(value.shape, value.strides), dtype=value.dtype, device=value.device)
    return memory.as_strided(value.shape, value.strides)

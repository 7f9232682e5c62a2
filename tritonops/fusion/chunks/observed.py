"""A sweep's gradients go by its chunks, or by its logits if anyone looks at theirs."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ...compat.autograd import gradient_hooks, retains_graph
from ...compiler.passes.tracing import gradients
from ...runtime.native.module import extension
from ...runtime.plan import Values
from ..output_nodes import OutputNode, RegionBackward
from ..regions.op import Connect
from .reductions import Bound

ByOperand = Mapping[int, Tensor]


def through_logits(
    results: ByOperand, inputs: ByOperand, held: ByOperand, calls: Sequence[Bound]
) -> list[Tensor]:
    """The results again, with nodes that point at the `held` logits too."""
    assert extension.module
    given = [*inputs.values(), *held.values(), *results.values()]
    tracked = [n for n, x in enumerate(given) if x.requires_grad]
    shared, first = len(inputs) + len(held), len(given)
    nodes = []
    for n in (n for n in tracked if n >= shared):
        below = [m for m in tracked if m < shared or m == n]
        nodes.append(OutputNode([first + n - shared], below, [], below))
    pull_back = _PullBack(list(inputs), held, list(results), calls)
    backward = RegionBackward(nodes, (), range(len(inputs)), (), None, pull_back)
    return extension.module.attach_backward(backward, given, [x.detach() for x in results.values()])  # type: ignore[no-any-return]


class _PullBack:
    def __init__(
        self, inputs: Sequence[int], held: ByOperand, results: Sequence[int], calls: Sequence[Bound]
    ) -> None:
        self.inputs, self.results, self.calls = inputs, results, calls
        self.held = held  # saving them would let a hook ask for their memory
        self.operands = [*inputs, *held]

    def __call__(self, given: Values, wanted: Sequence[int], connect: Connect) -> Values:
        held, count, is_differentiated = self.held, len(self.operands), torch.is_grad_enabled()
        grads = given[count + len(self.results) :][: len(self.results)]
        self.held = held if retains_graph() else {}
        if not held or not (is_differentiated or any(map(_is_observed, held.values()))):
            return tuple(grads[n - count] if n >= count else None for n in wanted)
        assert extension.module
        recomputed = extension.module.RecomputedValues()
        with torch.enable_grad():
            whole = {x: connect(n, given[n]) for n, x in enumerate(self.inputs)} | dict(held)
            values = {operand: x.view_as(x) for operand, x in whole.items()}  # gradients stop there
            ends = {n: values[self.operands[n]] for n in wanted if n < count}
            results = [self._value(x, values) for x in self.results]
        for n, result in enumerate(results, count + len(results)):
            recomputed.add(result, connect(n, result.detach()))
        found = gradients(results, grads, list(ends.values()), is_differentiated)
        recomputed.redirect(found)
        return tuple(map(dict(zip(ends, found, strict=True)).get, wanted))

    def _value(self, operand: int, values: dict[int, Tensor]) -> Tensor:
        if operand not in values:
            bound = next(x for x in self.calls if operand in x.call.results)
            made = bound(*(self._value(x, values) for x in bound.call.inputs))
            values.update(zip(bound.call.results, made, strict=True))
        return values[operand]


def _is_observed(logits: Tensor) -> bool:
    assert extension.module
    hooks = gradient_hooks(logits)
    is_hooked = not all(map(_only_tells_the_time, hooks or ()))
    return is_hooked or extension.module.is_observed(logits, hooks is not None)


def _only_tells_the_time(hook: Callable[..., object]) -> bool:
    """FSDP hooks every output, to learn when backward begins. It reads no gradient."""
    module = getattr(getattr(hook, "func", hook), "__module__", "")
    return str(module).startswith("torch.distributed.fsdp")

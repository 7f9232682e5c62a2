"""Our kernels in place of ATen's, below autograd, so that derivatives stay PyTorch's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .cache import Refusal
from .call import NeedsDispatcher
from .plan import Plan, Values

# Takes an overload's arguments, and gives its plan and the values to call that with.
Finder = Callable[..., tuple[Plan | Refusal, Values]]

# ATen op's name → the finder for one of its overloads, or None if no kernel covers it.
covered: dict[str, Callable[[torch._ops.OpOverload], Finder | None]] = {}


@functools.cache
def finder_of(overload: torch._ops.OpOverload) -> Finder | None:
    namespace, _, name = overload._schema.name.partition("::")
    return covered[name](overload) if namespace == "aten" and name in covered else None


class _Substitute(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import Dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if find := finder_of(func):
            plan, values = find(*args, **kwargs)
            if not isinstance(plan, Refusal):
                return plan(values)
        return func(*args, **kwargs)


def run_definition(
    refusal: Refusal, definition: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Answer a refused call through PyTorch, still on our kernels if only autograd was missing."""
    if refusal.kind is not NeedsDispatcher:
        return definition(*args, **kwargs)
    with _Substitute():
        return definition(*args, **kwargs)

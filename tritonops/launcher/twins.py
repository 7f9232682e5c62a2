"""Our kernels in place of ATen's, below autograd, so that derivatives stay PyTorch's own."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .cache import Refusal
from .call import NeedsDispatcher
from .plan import Plan, Values

# Takes an overload's arguments, and gives its plan and the values to call that with.
Finder = Callable[..., tuple[Plan | Refusal, Values]]


class Cover(NamedTuple):
    op: str  # the public name of the op that stands in
    finder_of: Callable[[torch._ops.OpOverload], Finder | None]  # None if no kernel covers it


covered: dict[str, Cover] = {}  # by ATen's name


def cover(name: str, op: str, finder_of: Callable[[torch._ops.OpOverload], Finder | None]) -> None:
    covered[name] = Cover(op, finder_of)


@functools.cache
def finder_of(overload: torch._ops.OpOverload) -> Finder | None:
    namespace, _, name = overload._schema.name.partition("::")
    return covered[name].finder_of(overload) if namespace == "aten" and name in covered else None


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
        # Forward mode makes zeros that have no memory, and PyTorch crashes on them below a mode.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ZeroTensor, False):
            return func(*args, **kwargs)


def run_definition(
    refusal: Refusal, definition: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Answer a refused call through PyTorch, still on our kernels if only autograd was missing."""
    if refusal.kind is not NeedsDispatcher:
        return definition(*args, **kwargs)
    with _Substitute():
        return definition(*args, **kwargs)

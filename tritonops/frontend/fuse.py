"""`fuse`: a plain PyTorch function as one kernel forward and one backward."""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, overload

from ..dispatch.foreach import by_output, members_of
from ..dispatch.outs import as_out_lists
from ..fusion.function import CapturedCall, FinishedCall, FusedFunction
from ..fusion.regions.op import RegionOp
from ..report import Report
from ..runtime.plan import Values
from ..runtime.torch_state import requires_grad
from .explain import explain, explain_parts


@overload
def fuse(function: Callable[..., Any], *, strict: bool = False) -> "FusedOp": ...
@overload
def fuse(*, strict: bool) -> Callable[[Callable[..., Any]], "FusedOp"]: ...
def fuse(
    function: Callable[..., Any] | None = None, *, strict: bool | None = None
) -> Callable[..., Any]:
    """Run a memory-bound function or module as fused kernels, and its backward too.

    It may take and read anything, and returns tensors. Backward is left its inputs and a few
    numbers a row. 16-bit intermediates stay in float32 unless it casts them itself.

    PyTorch runs any op that we have no kernel for, between the fused ones. If it is `strict`, such
    an op is an error. As a decorator, that is `@fuse(strict=True)`.
    """
    if function is None and strict is not None:
        return functools.partial(fuse, strict=strict)
    if not callable(function):
        raise TypeError(f"fuse: needs a function, got {function!r}")
    return FusedOp(function, bool(strict))


class FusedOp(FusedFunction):
    """What `fuse` returns. Call it with the function's arguments, and `out=` if wanted."""

    def __init__(self, function: Callable[..., Any], is_strict: bool = False) -> None:
        super().__init__(function, is_strict=is_strict)
        # Any other op that a class holds is called as it is, with no object.
        names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
        self._is_method = names[:1] == ["self"]
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return _Method(self, instance) if self._is_method and instance is not None else self

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """The kernels that this call would launch, forward and backward: bytes, IR and source."""
        before, call = self.tally(), self.capture(args, kwargs)
        if isinstance(call, FinishedCall):
            return explain_parts(self.name, before, self.tally())
        return explain(self.name, call)

    def foreach(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """The op on each member of lists, in one launch for all that are laid out alike."""
        columns = *args, *kwargs.values()
        is_several = bool(out) and isinstance(out[0], (list, tuple))
        outs = () if out is None else as_out_lists(self.name, out, len(out) if is_several else 1)
        members, count = members_of(self.name, (*columns, *outs)), len(columns)
        results: list[Any] = [None] * len(members)
        groups = defaultdict[tuple[RegionOp, Values], dict[int, CapturedCall]](dict)
        for n, member in enumerate(members):
            own, named = member[: len(args)], dict(zip(kwargs, member[len(args) :], strict=False))
            if requires_grad(member):
                results[n] = self(*own, **named, out=member[count:] or None)
            elif isinstance(call := self.capture(own, named), FinishedCall):
                results[n] = self.finish(call, member[count:])
            else:
                op = call.captured.op
                groups[op, op.options(call.values)][n] = call
        for (op, _), calls in groups.items():
            rows = [call.values + members[n][count:] for n, call in calls.items()]
            made = op.foreach(tuple(zip(*rows, strict=True)), op.options(rows[0]))
            for (n, call), result in zip(calls.items(), made, strict=True):
                results[n] = call.arranged(result)
        is_several = bool(results) and isinstance(results[0], (list, tuple))
        return by_output(results, len(results[0])) if is_several else results

    def __repr__(self) -> str:
        return f"<tritonops.fuse {self.name}>"

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        named: object = functools.reduce(
            lambda holder, part: getattr(holder, part, None),
            name.split("."),
            sys.modules.get(self.__module__),
        )
        maker = functools.partial(fuse, strict=True) if self.is_strict else fuse
        return name if named is self else (maker, (self.function,))


class _Method:
    """A fused method of one object."""

    def __init__(self, op: FusedOp, instance: object) -> None:
        self.__func__, self.__self__ = op, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        return self.__func__.explain(self.__self__, *args, **kwargs)

    def foreach(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.foreach(self.__self__, *args, **kwargs)

"""`fuse`: a plain PyTorch function as one kernel forward and one backward."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..compat.dispatcher import pytree
from ..dispatch.builtin import call
from ..dispatch.foreach import by_output, members_of
from ..dispatch.op import FastPath
from ..dispatch.outs import Out, as_out_lists, as_outs, copy_out, require_no_gradient
from ..report import Report
from ..runtime import router
from ..runtime.plan import Values
from .capture.finder import Repeat, TapeFinder
from .capture.pure import MISSING
from .explain import explain


def fuse(function: Callable[..., Any]) -> "FusedOp":
    """Run a memory-bound function or module as fused kernels, and its backward too.

    It may take and read anything, and returns tensors. Backward is left its inputs and a few
    numbers a row. 16-bit intermediates stay in float32 unless it casts them itself.
    """
    if not callable(function):
        raise TypeError(f"fuse: needs a function, got {function!r}")
    return FusedOp(function)


class FusedOp:
    """What `fuse` returns. Call it with the function's arguments, and `out=` if wanted."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._fuses = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._finder = TapeFinder(function, self._name)
        self._fast_path: FastPath | None = None  # for a pure function
        # Any other op that a class holds is called as it is, with no object.
        names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
        self._is_method = names[:1] == ["self"]
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return _Method(self, instance) if self._is_method and instance is not None else self

    def __call__(self, /, *args: Any, out: Out = None, **kwargs: Any) -> Any:
        outs = () if out is None else as_outs(self._name, out)
        values, keywords = ((*args, *kwargs.values()), tuple(kwargs)) if kwargs else (args, ())
        if is_dynamo_compiling():
            return self._eagerly(values, keywords, outs)
        given, form = values + outs, (keywords, len(outs))
        if (
            self._fast_path
            and (results := self._fast_path(None, given, form)) is not NotImplemented
        ):
            return results
        if (recorded := self._finder.find(values, keywords)) is None:
            return self._eagerly(values, keywords, outs)
        op, inputs, structure, repeat, _ = recorded
        # The function may turn gradients on for itself.
        with torch.set_grad_enabled(op.is_differentiable or torch.is_grad_enabled()):
            results = op(inputs + outs, op.options(inputs))
        if op.tape.repeated and not outs:
            results = [results] if isinstance(results, torch.Tensor) else list(results)
            for n, earlier in op.tape.repeated.items():
                results[n] = (*inputs[: op.tape.given], *results)[earlier]
        elif repeat and (native := router.native()):
            self._fast_path = self._fast_path or native.fast_path(True)
            route = functools.partial(self._route, repeat, inputs + outs, len(values))
            native.teach(self._fast_path, given, form, route)
        return self._arranged(results, structure)

    def _route(self, repeat: Repeat, inputs: Values, count: int) -> router.Route | None:
        """The tape's route, for the function's own `count` arguments and then `out=`."""
        op, tensors, numbers, structure, bindings = repeat
        arranged = self._arranged(tuple(range(len(op.tape.results))), structure)
        is_flat_tuple = type(arranged) is tuple and arranged == tuple(range(max(len(arranged), 2)))
        if not (arranged == 0 or is_flat_tuple) or op.is_differentiable > torch.is_grad_enabled():
            return None
        outs = range(count, count + len(inputs) - len(tensors) - len(numbers))
        own = {
            "op": op,
            "options": op.options(inputs),
            "sources": [*tensors, *zip(numbers), *outs],
            "bindings": [(h, name, None if v is MISSING else (v,)) for h, name, v in bindings],
        }
        return (route := op.route(inputs, op.options(inputs))) and route | own

    def _arranged(self, results: Any, structure: pytree.TreeSpec | None) -> Any:
        leaves = [results] if isinstance(results, torch.Tensor) else results
        return leaves[0] if structure is None else structure.unflatten(leaves)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """The kernels that this call would launch, forward and backward: bytes, IR and source."""
        return explain(self._name, self._finder.find((*args, *kwargs.values()), tuple(kwargs)))

    def foreach(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """The op on each member of lists, in one launch for all that are laid out alike."""
        columns, keywords = (*args, *kwargs.values()), tuple(kwargs)
        is_several = bool(out) and isinstance(out[0], (list, tuple))
        outs = () if out is None else as_out_lists(self._name, out, len(out) if is_several else 1)
        members, count = members_of(self._name, (*columns, *outs)), len(columns)
        results: list[Any] = [None] * len(members)
        groups: dict[tuple[Any, ...], dict[int, Values]] = {}
        for n, member in enumerate(members):
            recorded = (
                None if is_dynamo_compiling() else self._finder.find(member[:count], keywords)
            )
            if recorded is None:
                results[n] = self._eagerly(member[:count], keywords, member[count:])
            else:
                shared = recorded.op, recorded.op.options(recorded.values), recorded.structure
                groups.setdefault(shared, {})[n] = recorded.values + member[count:]
        for (op, _, structure), group in groups.items():
            options = op.options(next(iter(group.values())))
            made = op.foreach(tuple(zip(*group.values(), strict=True)), options)
            for n, result in zip(group, made, strict=True):
                results[n] = self._arranged(result, structure)
        is_several = bool(results) and isinstance(results[0], (list, tuple))
        return by_output(results, len(results[0])) if is_several else results

    def __repr__(self) -> str:
        return f"<tritonops.fuse {self._name}>"

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        named: object = functools.reduce(
            lambda holder, part: getattr(holder, part, None),
            name.split("."),
            sys.modules.get(self.__module__),
        )
        return name if named is self else (fuse, (self._fuses,))

    def _eagerly(self, values: Values, keywords: Values, outs: Values) -> Any:
        require_no_gradient(self._name, values, outs)
        results = call(self._fuses, values, keywords)
        if not outs:
            return results
        leaves, structure = pytree.tree_flatten(results)
        return pytree.tree_unflatten(copy_out(self._name, tuple(leaves), outs), structure)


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

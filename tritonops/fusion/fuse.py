"""`fuse`: a plain PyTorch function as one kernel forward and one backward."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

from ..dispatch.builtin import call
from ..dispatch.foreach import by_output, members_of
from ..dispatch.op import no_door
from ..dispatch.outs import Out, as_out_lists, as_outs, copy_out, require_no_gradient
from ..runtime import router
from ..runtime.plan import Values
from .capture.sealed import MISSING
from .finder import TapeCall, TapeFinder
from .tape_op import cut


def fuse(function: Callable[..., Any]) -> "FusedOp":
    """Run a function of pointwise ops and casts as one kernel, and its backward as another.

    It may take and read anything, and returns tensors. Only its inputs are saved for backward.
    16-bit intermediates stay in float32 unless it casts them itself.
    """
    if not callable(function):
        raise TypeError(f"fuse: needs a function, got {function!r}")
    return FusedOp(function)


class FusedOp:
    """What `fuse` returns. Call it with the function's arguments, and `out=` if wanted."""

    def __init__(
        self, function: Callable[..., Any], pieces: Sequence[int] = (), joined: int = 1
    ) -> None:
        self._recipe = function, pieces, joined
        self._name = getattr(function, "__name__", type(function).__name__)
        self._finder = TapeFinder(function, self._name, pieces, joined)
        self._door: Any = no_door  # the native router's, for a sealed function
        functools.update_wrapper(self, function, updated=())

    @property
    def _fuses(self) -> Callable[..., Any]:
        return self._recipe[0]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, /, *args: Any, out: Out = None, **kwargs: Any) -> Any:
        outs = () if out is None else as_outs(self._name, out)
        values, keywords = ((*args, *kwargs.values()), (*kwargs,)) if kwargs else (args, ())
        if is_dynamo_compiling():
            return self._eagerly(values, keywords, outs)
        if (
            results := self._door(None, values + outs, (keywords, len(outs)))
        ) is not NotImplemented:
            return results
        if (found := self._finder.find(values, keywords)) is None:
            return self._eagerly(values, keywords, outs)
        op, inputs, structure, sources = found
        # The function may turn gradients on for itself.
        with torch.set_grad_enabled(op.is_differentiable or torch.is_grad_enabled()):
            results = op(inputs + outs, op.options(inputs))
        if sources is not None and (native := router.native()):
            self._door = native.door(True) if self._door is no_door else self._door
            route = functools.partial(self._route, found, len(values), outs)
            native.teach(self._door, values + outs, (keywords, len(outs)), route)
        return self._arranged(results, structure)

    def _route(self, found: TapeCall, count: int, outs: Values) -> router.Route | None:
        op, inputs, structure, sources = found
        results = (*range(len(op.tape.results)),)
        is_as_planned = self._arranged(results, structure) in (0, *[results] * (len(results) > 1))
        is_plain = type(self._arranged(results, structure)) in (int, tuple)
        if not is_as_planned or not is_plain or op.is_differentiable > torch.is_grad_enabled():
            return None
        bindings = [
            (holder, name, None if value is MISSING else (value,))
            for holder, name, value in self._finder.bindings or ()
        ]
        own = {"op": op, "options": op.options(inputs), "bindings": bindings}
        own["sources"] = [*(sources or ()), *range(count, count + len(outs))]
        return (route := op.route(inputs + outs, op.options(inputs))) and route | own

    def _arranged(self, results: Any, structure: pytree.TreeSpec | None) -> Any:
        leaves = [results] if isinstance(results, torch.Tensor) else results
        is_single = structure is None or self._recipe[2] > 1
        return leaves[0] if is_single else structure.unflatten(leaves)  # type: ignore[union-attr]

    def foreach(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """The op on each member of lists, in one launch for all that are laid out alike."""
        columns, keywords = (*args, *kwargs.values()), (*kwargs,)
        is_several = bool(out) and isinstance(out[0], (list, tuple))
        outs = () if out is None else as_out_lists(self._name, out, len(out) if is_several else 1)
        members, count = members_of(self._name, (*columns, *outs)), len(columns)
        results: list[Any] = [None] * len(members)
        groups: dict[tuple[Any, ...], dict[int, Values]] = {}
        for n, member in enumerate(members):
            found = None if is_dynamo_compiling() else self._finder.find(member[:count], keywords)
            if found is None:
                results[n] = self._eagerly(member[:count], keywords, member[count:])
            else:
                shared = found.op, found.op.options(found.values), found.structure
                groups.setdefault(shared, {})[n] = found.values + member[count:]
        for (op, _, structure), group in groups.items():
            options = op.options(next(iter(group.values())))
            made = op.foreach((*zip(*group.values(), strict=True),), options)
            for n, result in zip(group, made, strict=True):
                results[n] = self._arranged(result, structure)
        is_several = bool(results) and isinstance(results[0], (list, tuple))
        return by_output(results, len(results[0])) if is_several else results

    def __repr__(self) -> str:
        return f"<tritonops.fuse {self._name}>"

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        found: Any = functools.reduce(
            lambda holder, part: getattr(holder, part, None),
            name.split("."),
            sys.modules.get(self.__module__),
        )
        return name if found is self else (FusedOp, self._recipe)

    def _eagerly(self, values: Values, keywords: Values, outs: Values) -> Any:
        function, pieces, joined = self._recipe
        require_no_gradient(self._name, values, outs)
        results = call(function, cut(values, pieces), keywords)
        results = torch.cat(results, -1) if joined > 1 else results
        if not outs:
            return results
        leaves, structure = pytree.tree_flatten(results)
        return pytree.tree_unflatten(copy_out(self._name, (*leaves,), outs), structure)


class _Method:
    """A fused method of one object."""

    def __init__(self, op: FusedOp, instance: Any) -> None:
        self.__func__, self.__self__ = op, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def foreach(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.foreach(self.__self__, *args, **kwargs)

"""`fuse`: a plain PyTorch function as one kernel forward and one backward."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..launcher.cache import Refusal
from ..launcher.call import NeedsDispatcher
from ..launcher.context import in_forward_mode
from ..launcher.foreach import Foreach, by_output
from ..launcher.operands import NUMBER_DTYPES, as_number
from ..launcher.outs import Out, as_out_lists, as_outs, copy_out, require_no_gradient
from ..launcher.plan import Values
from .function import FusedFunction
from .gradients import differentiably


def fuse(function: Callable[..., Any]) -> "FusedOp":
    """Run a function of pointwise ops and casts as one kernel, and its backward as another.

    It takes tensors, numbers, strings, dtypes and None, and returns tensors. Only its inputs are
    saved for backward. 16-bit intermediates stay in float32 unless it casts them itself.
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
        is_plain = inspect.isfunction(function)
        self._keywords = inspect.getfullargspec(function).kwonlyargs if is_plain else []
        self._fused = FusedFunction(
            _by_position(function, self._keywords), self._name, pieces, joined
        )
        self._lists = Foreach(self._fused.forward)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: Any, out: Out = None, **kwargs: Any) -> Any:
        outs = () if out is None else as_outs(self._name, out)
        if torch.compiler.is_compiling():
            return self._eagerly(args, kwargs, outs)
        values = self._bind(args, kwargs) if kwargs or self._keywords else args
        fused = self._fused
        options = fused.options(values)
        plan = fused.forward.find(values + outs, options)
        if not isinstance(plan, Refusal):
            return plan(values + outs)
        if plan.kind is NeedsDispatcher and not outs and not in_forward_mode():
            plan = fused.forward.find(values, options, False)
            if not isinstance(plan, Refusal):
                return differentiably(fused, plan, options, values)
        if any(map(_is_foreign_number, values)):
            plain = {name: _plain(value) for name, value in kwargs.items()}
            return self(*map(_plain, args), out=out, **plain)
        return self._eagerly(args, kwargs, outs)

    def foreach(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """The op on each member of lists, in one launch for all that are laid out alike."""
        values = self._bind(args, kwargs) if kwargs or self._keywords else args
        is_several = bool(out) and isinstance(out[0], (list, tuple))
        outs = () if out is None else as_out_lists(self._name, out, len(out) if is_several else 1)
        count = len(values) - len(self._keywords)

        def single(member: Values) -> Any:
            keywords = {name: member[count + n] for n, name in enumerate(self._keywords)}
            return self(*member[:count], out=member[len(values) :] or None, **keywords)

        options = () if torch.compiler.is_compiling() else self._fused.options(values)
        results = self._lists((*values, *outs), options, single, outs)
        is_several = bool(results) and isinstance(results[0], (list, tuple))
        return by_output(results, len(results[0])) if is_several else results

    def __repr__(self) -> str:
        return f"<tritonops.fuse {self._name}>"

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return FusedOp, self._recipe

    def _bind(self, args: Values, kwargs: dict[str, Any]) -> Values:
        bound = inspect.signature(self._recipe[0]).bind(*args, **kwargs)
        bound.apply_defaults()
        if unknown := bound.kwargs.keys() - self._keywords:
            raise TypeError(f"{self._name}: a fused function cannot take **kwargs, got {unknown}")
        return *bound.args, *bound.kwargs.values()

    def _eagerly(self, args: Values, kwargs: dict[str, Any], outs: Values) -> Any:
        function, pieces, _ = self._recipe
        require_no_gradient(self._name, (*args, *kwargs.values()), outs)
        results = self._fused.eagerly(*args) if pieces else function(*args, **kwargs)
        if not outs:
            return results
        leaves, structure = pytree.tree_flatten(results)
        return pytree.tree_unflatten(copy_out(self._name, leaves, outs), structure)


def _by_position(function: Callable[..., Any], keywords: Sequence[str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*values: Any) -> Any:
        count = len(values) - len(keywords)
        return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    return call if keywords else function


def _is_foreign_number(value: Any) -> bool:
    return type(value) not in NUMBER_DTYPES and as_number(value) is not None


def _plain(value: Any) -> Any:
    return as_number(value) if _is_foreign_number(value) else value

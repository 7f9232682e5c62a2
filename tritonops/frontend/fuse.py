"""`fuse`: a plain PyTorch function as one kernel forward and one backward."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..compat.dispatcher import pytree
from ..compiler.ir.tensors import TensorSpec
from ..dispatch.foreach import by_output, members_of
from ..dispatch.outs import Out, as_out_lists, as_outs, copy_out, require_no_gradient
from ..fusion.policies.base import Captured
from ..fusion.policies.function import FunctionPolicy
from ..fusion.regions.op import TapeOp
from ..fusion.sites import Caller, Site, new_policy, new_site
from ..report import Report
from ..runtime.plan import Values
from ..runtime.torch_state import requires_grad
from .explain import explain


def fuse(function: Callable[..., Any]) -> "FusedOp":
    """Run a memory-bound function or module as fused kernels, and its backward too.

    It may take and read anything, and returns tensors. Backward is left its inputs and a few
    numbers a row. 16-bit intermediates stay in float32 unless it casts them itself.
    """
    if not callable(function):
        raise TypeError(f"fuse: needs a function, got {function!r}")
    return FusedOp(function)


class TapeCall(NamedTuple):
    """A call that has been recorded and not run. Its tensor arguments are its first values."""

    captured: Captured
    values: Values
    structure: pytree.TreeSpec | None  # of the function's result, unless that is one tensor
    results: Sequence[TensorSpec]
    keeps: bool  # the function has kept a tensor that it computed

    @property
    def op(self) -> TapeOp:
        return self.captured.op


class Made(NamedTuple):
    """The result of a call that was more than one region, and so has been run."""

    result: Any


class FusedOp:
    """What `fuse` returns. Call it with the function's arguments, and `out=` if wanted."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._fuses = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._site: Site | None = None
        self._call: Caller | None = None
        # Any other op that a class holds is called as it is, with no object.
        names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
        self._is_method = names[:1] == ["self"]
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return _Method(self, instance) if self._is_method and instance is not None else self

    def __call__(self, /, *args: Any, out: Out = None, **kwargs: Any) -> Any:
        if out is not None:
            return self._into(as_outs(self._name, out), args, kwargs)
        if is_dynamo_compiling() or not (self._call or self._start()):
            return self._fuses(*args, **kwargs)
        return self._call(self._fuses, args, kwargs)  # type: ignore[misc]

    def _start(self) -> Site | None:
        if self._site is None and (policy := new_policy(FunctionPolicy(self._name), True)):
            self._site = new_site(policy)
            self._call = self._site.function_caller()
        return self._site

    def _capture(
        self, args: Values, kwargs: Mapping[str, Any] = {}, in_any_state: bool = False
    ) -> TapeCall | Made:
        """With `in_any_state`, it is recorded under any dispatch mode or saved-tensor hook."""
        if is_dynamo_compiling() or not (place := self._start()):
            return Made(self._fuses(*args, **kwargs))
        found = place.capture(self._fuses, args, dict(kwargs), self._flattened, in_any_state)
        return Made(*found) if len(found) == 1 else TapeCall(*found)

    def _flattened(self, result: object) -> tuple[list[Tensor], pytree.TreeSpec | None]:
        if isinstance(result, Tensor):
            return [result], None
        leaves, structure = pytree.tree_flatten(result)
        if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise TypeError(f"{self._name} must return tensors to be fused, got {type(result)}")
        return leaves, structure

    def _into(self, outs: Values, args: Values, kwargs: Mapping[str, Any]) -> Any:
        require_no_gradient(self._name, (*args, *kwargs.values()), outs)
        return self._finish(self._capture(args, kwargs), outs)

    def _finish(self, call: TapeCall | Made, outs: Values) -> Any:
        if isinstance(call, TapeCall):
            results = call.op(call.values + outs, call.op.options(call.values))
            return _arranged(results, call.structure)
        if not outs:
            return call.result
        leaves, structure = pytree.tree_flatten(call.result)
        return pytree.tree_unflatten(copy_out(self._name, tuple(leaves), outs), structure)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """The kernels that this call would launch, forward and backward: bytes, IR and source."""
        call = self._capture(args, kwargs)
        return explain(self._name, *(call[:2] if isinstance(call, TapeCall) else (None, ())))

    def foreach(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """The op on each member of lists, in one launch for all that are laid out alike."""
        columns = *args, *kwargs.values()
        is_several = bool(out) and isinstance(out[0], (list, tuple))
        outs = () if out is None else as_out_lists(self._name, out, len(out) if is_several else 1)
        members, count = members_of(self._name, (*columns, *outs)), len(columns)
        results: list[Any] = [None] * len(members)
        groups: dict[tuple[Any, ...], dict[int, Values]] = {}
        for n, member in enumerate(members):
            own, named = member[: len(args)], dict(zip(kwargs, member[len(args) :], strict=False))
            if requires_grad(member):
                results[n] = self(*own, **named, out=member[count:] or None)
            elif isinstance(call := self._capture(own, named), Made):
                results[n] = self._finish(call, member[count:])
            else:
                shared = call.op, call.op.options(call.values), call.structure
                groups.setdefault(shared, {})[n] = call.values + member[count:]
        for (op, _, structure), group in groups.items():
            options = op.options(next(iter(group.values())))
            made = op.foreach(tuple(zip(*group.values(), strict=True)), options)
            for n, result in zip(group, made, strict=True):
                results[n] = _arranged(result, structure)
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


def _arranged(results: Any, structure: pytree.TreeSpec | None) -> Any:
    leaves = [results] if isinstance(results, Tensor) else results
    return leaves[0] if structure is None else structure.unflatten(leaves)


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

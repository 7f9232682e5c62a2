"""`fuse`: a plain PyTorch function as one kernel forward and one backward."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..launcher.cache import Refusal
from ..launcher.foreach import by_output, length_of, member_of
from ..launcher.outs import Out, as_out_lists, as_outs, copy_out, require_no_gradient
from ..launcher.plan import Values
from .compiled import cut
from .function import Found, FusedFunction
from .gradients import Recomputed
from .tape import call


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
        self._fused = FusedFunction(function, self._name, pieces, joined)
        functools.update_wrapper(self, function, updated=())

    @property
    def _fuses(self) -> Callable[..., Any]:
        return self._recipe[0]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, /, *args: Any, out: Out = None, **kwargs: Any) -> Any:
        outs = () if out is None else as_outs(self._name, out)
        values, keywords = (*args, *kwargs.values()), (*kwargs,)
        found = None if torch.compiler.is_compiling() else self._fused.find(values, keywords)
        return self._run(found, values, keywords, outs)

    def _run(self, found: Found | None, values: Values, keywords: Values, outs: Values) -> Any:
        if found is None:
            return self._eagerly(values, keywords, outs)
        compiled, inputs, structure = found
        plan = compiled.forward.find(inputs + outs, compiled.options(inputs), bool(outs))
        results: Any
        if isinstance(plan, Refusal):
            require_no_gradient(self._name, inputs, outs)
            results = compiled.play(inputs)
            results = copy_out(self._name, results, outs) if outs else results
        elif compiled.is_differentiable and not outs:
            count = sum(isinstance(value, torch.Tensor) for value in inputs)
            with torch.enable_grad():  # which the function may have done for itself
                results = Recomputed.apply((compiled, plan, inputs[count:]), *inputs[:count])
        else:
            results = plan(inputs + outs)
        return self._arranged(results, structure)

    def _arranged(self, results: Any, structure: pytree.TreeSpec | None) -> Any:
        leaves = [results] if isinstance(results, torch.Tensor) else results
        return (
            leaves[0] if structure is None or self._recipe[2] > 1 else structure.unflatten(leaves)
        )

    def foreach(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """The op on each member of lists, in one launch for all that are laid out alike."""
        columns, keywords = (*args, *kwargs.values()), (*kwargs,)
        is_several = bool(out) and isinstance(out[0], (list, tuple))
        outs = () if out is None else as_out_lists(self._name, out, len(out) if is_several else 1)
        members = [member_of(columns, n) for n in range(length_of(self._name, (*columns, *outs)))]
        is_traced = torch.compiler.is_compiling()
        found = [None if is_traced else self._fused.find(member, keywords) for member in members]
        groups: dict[tuple[Any, Any] | None, list[int]] = {}
        for n, each in enumerate(found):
            groups.setdefault(each and (each.compiled, each.structure), []).append(n)
        results: list[Any] = [None] * len(members)
        for shared, group in groups.items():
            own_outs = tuple([column[n] for n in group] for column in outs)
            if shared is None:
                made = [self._eagerly(members[n], keywords, member_of(outs, n)) for n in group]
            else:
                made = self._each(*shared, [found[n].values for n in group], own_outs)  # type: ignore[union-attr]
            for n, result in zip(group, made, strict=True):
                results[n] = result
        is_several = bool(results) and isinstance(results[0], (list, tuple))
        return by_output(results, len(results[0])) if is_several else results

    def _each(self, compiled: Any, structure: Any, inputs: list[Values], outs: Values) -> list[Any]:
        count = len(inputs[0])

        def single(member: Values) -> Any:
            found = Found(compiled, member[:count], structure)
            return pytree.tree_leaves(self._run(found, (), (), member[count:]))

        # Members that agree in what counts by value share a plan.
        batches: dict[Values, list[int]] = {}
        for n, values in enumerate(inputs):
            batches.setdefault(compiled.options(values), []).append(n)
        results: list[Any] = [None] * len(inputs)
        for options, batch in batches.items():
            written = tuple([column[n] for n in batch] for column in outs)
            columns = (*zip(*(inputs[n] for n in batch), strict=True), *written)
            for n, made in zip(
                batch, compiled.lists(columns, options, single, written), strict=True
            ):
                results[n] = self._arranged(made, structure)
        return results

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
        return pytree.tree_unflatten(copy_out(self._name, leaves, outs), structure)


class _Method:
    """A fused method of one object."""

    def __init__(self, op: FusedOp, instance: Any) -> None:
        self.__func__, self.__self__ = op, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def foreach(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.foreach(self.__self__, *args, **kwargs)

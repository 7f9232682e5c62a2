"""A Python function whose calls are recorded as one region. `fuse` builds on this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..compat.dispatcher import pytree
from ..compiler.ir.tensors import TensorSpec
from ..dispatch.outs import Out, as_outs, copy_out, require_no_gradient
from ..report import Tally
from ..runtime.plan import Values
from .native import Caller, Site
from .policies.function import CapturedRegion, FunctionPolicy
from .regions.cache import LiteralRule
from .sites import new_policy, new_site


class CapturedCall(NamedTuple):
    """A call that has been recorded and not run. Its tensor arguments are its first values."""

    captured: CapturedRegion
    values: Values
    structure: pytree.TreeSpec | None  # of the function's result, unless that is one tensor
    results: Sequence[TensorSpec]
    has_kept_result: bool  # the function has kept a tensor that it computed, as in an attribute

    def arranged(self, results: Tensor | Sequence[Tensor]) -> Any:
        """The results of its op, as the function would return them."""
        leaves = [results] if isinstance(results, Tensor) else results
        return leaves[0] if self.structure is None else self.structure.unflatten(leaves)


class FinishedCall(NamedTuple):
    """A call that was not one region, and so has been run."""

    result: Any


class FusedFunction:
    """A call that no kernel holds is left to PyTorch, or raises if the function `is_strict`."""

    def __init__(
        self,
        function: Callable[..., Any],
        is_literal: LiteralRule | None = None,
        is_strict: bool = False,
    ) -> None:
        self.function, self._is_literal, self.is_strict = function, is_literal, is_strict
        self.name = getattr(function, "__name__", type(function).__name__)
        self._site: Site | None = None
        self._caller: Caller | None = None

    def __call__(self, /, *args: Any, out: Out = None, **kwargs: Any) -> Any:
        if out is not None:
            outs = as_outs(self.name, out)
            require_no_gradient(self.name, (*args, *kwargs.values()), outs)
            return self.finish(self.capture(args, kwargs), outs)
        if is_dynamo_compiling() or not (self._caller or self._start()):
            return self.function(*args, **kwargs)
        return self._caller(self.function, args, kwargs)  # type: ignore[misc]

    def capture(
        self, args: Values, kwargs: Mapping[str, Any] = {}, in_any_state: bool = False
    ) -> CapturedCall | FinishedCall:
        """Record a call, for a caller that runs it into `out=`, over lists or by chunks.

        With `in_any_state`, it is recorded under any dispatch mode or saved-tensor hook.
        """
        if is_dynamo_compiling() or not (site := self._start()):
            return FinishedCall(self.function(*args, **kwargs))
        found = site.capture(self.function, args, dict(kwargs), self._flattened, in_any_state)
        return FinishedCall(*found) if len(found) == 1 else CapturedCall(*found)

    def finish(self, call: CapturedCall | FinishedCall, outs: Values) -> Any:
        """Its result, written to `outs` if there are any."""
        if isinstance(call, CapturedCall):
            op = call.captured.op
            return call.arranged(op(call.values + outs, op.options(call.values)))
        if not outs:
            return call.result
        leaves, structure = pytree.tree_flatten(call.result)
        return pytree.tree_unflatten(copy_out(self.name, tuple(leaves), outs), structure)

    def tally(self) -> Tally:
        """Of all its calls so far that ran as they were recorded, as opposed to being captured."""
        return Tally(counters=[("forward", self._site.counts)] if self._site else []).up_to_date()

    def _start(self) -> Site | None:
        if self._site is None:
            choices = FunctionPolicy(self.name, self._is_literal, self.is_strict)
            policy = new_policy(choices, is_function=True)
            if policy is not None:
                self._site = new_site(policy)
                self._caller = self._site.function_caller()
        return self._site

    def _flattened(self, result: object) -> tuple[list[Tensor], pytree.TreeSpec | None]:
        if isinstance(result, Tensor):
            return [result], None
        leaves, structure = pytree.tree_flatten(result)
        if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise TypeError(f"{self.name} must return tensors to be fused, got {type(result)}")
        return leaves, structure

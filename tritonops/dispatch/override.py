"""One ATen overload taken over on a dispatch key below autograd, autocast and vmap."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..compat.dispatcher import (
    DispatchKey,
    DispatchKeySet,
    OpOverload,
    excluding_key,
    no_torch_function,
    parse_key,
    remove_kernels,
    schema_of,
)
from ..refusals import NeedsTracing, Refusal, Unsupported
from ..runtime.native import fast_path
from ..runtime.native.plans import NativePlan, NativeRefusal, native_plan_of
from ..runtime.overlap import OverlapError
from ..runtime.plan import Values, flattened
from ..runtime.replay import Replay
from ..runtime.torch_state import SUBSTITUTE, SUBSTITUTE_NAME, is_asking
from . import counts

if TYPE_CHECKING:
    from .op import Op


class Bound(NamedTuple):
    """An ATen call as one of ours. Its values are some of the call's arguments, in order."""

    op: "Op"
    values: Values
    options: Values = ()
    finish: Callable[[Any], Any] | None = None  # from the op's result to the overload's


Binder = Callable[..., Bound]  # takes all of an overload's arguments, or raises `Unsupported`

_CPU = DispatchKeySet(DispatchKey.CPU)
_pending = threading.local()
# Another thread may still be inside a kernel that is being removed, so the latest few stay alive.
_kept_alive: dict[tuple[OpOverload, str], list[object]] = {}


class Override:
    """A Python kernel and, if there is one, the fast path in front of it, until `remove`."""

    def __init__(self, overload: OpOverload, binder: Binder, key: str) -> None:
        self.overload, self.binder, self.key = overload, binder, key
        self.name = schema_of(overload).name.removeprefix("aten::")
        self.is_switch, self.parsed_key = key != SUBSTITUTE_NAME, parse_key(key)
        self.atens = torch.library.get_kernel(overload, key) if self.is_switch else None
        arguments = schema_of(overload).arguments
        self.defaults = [a.default_value for a in arguments if not a.kwarg_only]
        self.keywords = {a.name: a.default_value for a in arguments if a.kwarg_only}
        self.tensors = [
            n for n, a in enumerate(arguments[: len(self.defaults)]) if str(a.type) == "Tensor"
        ]
        self.has_results = bool(schema_of(overload).returns)
        self.library, self.front = torch.library.Library("aten", "IMPL"), None
        # After a graph break, Dynamo would trace the switch's kernel.
        kernel = torch.compiler.disable(self._run) if self.is_switch else self._run
        with warnings.catch_warnings(action="ignore"):  # torch 2.11 warns of any override
            self.library.impl(overload, kernel, key, with_keyset=True, allow_override=True)
        kept = _kept_alive.setdefault((overload, key), [])
        kept[:] = [*kept[-7:], torch.library.get_kernel(overload, self.parsed_key)]

    def could_be_native(self) -> bool:
        return self.front is None and fast_path.native_module() is not None

    def make_native(self) -> None:
        kinds = (str(argument.type) for argument in schema_of(self.overload).arguments)
        is_exact = ["Tensor" not in kind and "number" not in kind for kind in kinds]
        names = schema_of(self.overload).name, schema_of(self.overload).overload_name
        native = fast_path.native_module()
        self.front = native.register_override(*names, self.parsed_key, self.atens, is_exact)

    def remove(self) -> None:
        if self.front:
            self.front.destroy()
        remove_kernels(self.library)

    def _run(self, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if is_asking():
            return self._fall_back(keys, args, kwargs)
        # PyTorch leaves out what equals its default, and a plan must hold for other values too.
        every, named = (*args, *self.defaults[len(args) :]), self.keywords | kwargs
        bound, is_cacheable = None, True
        try:
            bound = self.binder(*every, **named)
            verdict = bound.op.find(bound.values, bound.options, False)
            if isinstance(verdict, Replay):
                is_cacheable = verdict.has_run and not bound.finish
        except Unsupported as error:
            verdict = Refusal(type(error), str(error))
        except Exception as error:  # PyTorch may well take the call, or has its own error for it
            verdict, is_cacheable = _refusal_of(error), False
        if bound and isinstance(verdict, Replay):
            try:
                result = verdict(bound.values)
                result = bound.finish(result) if bound.finish else result
            except OverlapError as error:
                verdict, is_cacheable = _refusal_of(error), False
        outcome = self.name, verdict.reason if isinstance(verdict, Refusal) else None
        if self.is_switch:
            counts.count(outcome)
        if isinstance(verdict, Refusal):
            result = self._fall_back(keys, args, kwargs)
        if self.front and is_cacheable and getattr(verdict, "kind", None) is not NeedsTracing:
            arguments = *every, *named.values()
            make_plan = functools.partial(self._native_plan, verdict, outcome, bound, arguments)
            fast_path.native_module().cache_override_plan(make_plan)
        return result if self.has_results else None

    def _native_plan(
        self,
        verdict: Replay | Refusal,
        outcome: counts.Outcome,
        bound: Bound | None,
        arguments: Values,
    ) -> NativePlan | NativeRefusal | None:
        counter = counts.counter_address(outcome) if self.is_switch else 0
        if isinstance(verdict, Refusal):
            return NativeRefusal(counter=counter)
        assert bound
        given = enumerate(every := flattened(arguments))
        sources = [next(n for n, x in given if x is value) for value in flattened(bound.values)]
        if (plan := native_plan_of(verdict.plan)) is None:
            return None
        return plan._replace(counter=counter, sources=sources if len(sources) < len(every) else ())

    def _fall_back(self, keys: DispatchKeySet, args: Values, kwargs: dict[str, Any]) -> Any:
        if self.key == "CUDA" and self.name == "copy_" and _is_transfer(*args[:2]):
            # A transfer may wait for the device, and `call_boxed` would hold the GIL meanwhile.
            # One kernel serves every backend, so it is also to be had under the CPU's key.
            return self.overload.redispatch(_CPU, *args, **kwargs)

        def call() -> Any:
            if self.atens:
                return self.atens.call_boxed(keys, *args, **kwargs)
            with excluding_key(SUBSTITUTE, True):
                return self.overload.redispatch(keys.remove(SUBSTITUTE), *args, **kwargs)

        has_number = not all(isinstance(args[n], torch.Tensor) for n in self.tensors)
        return _with_numbers_as_tensors(call) if has_number else call()


def _is_transfer(target: torch.Tensor, source: object) -> bool:
    return isinstance(source, torch.Tensor) and source.device != target.device


def _refusal_of(error: Exception) -> Refusal:
    is_overlap = isinstance(error, OverlapError)
    return Refusal(Unsupported, "overlapping operands" if is_overlap else type(error).__name__)


@functools.cache
def _carrier() -> tuple[torch.library.Library, OpOverload]:
    library = torch.library.Library("prims", "FRAGMENT")
    library.define("tritonops_call() -> ()")
    library.impl("tritonops_call", lambda: _pending.call(), "CompositeImplicitAutograd")
    return library, torch.ops.prims.tritonops_call.default


def _with_numbers_as_tensors(call: Callable[[], Any]) -> Any:
    """`x + 1` reaches an override with the Python number, which the original kernel then refuses.

    A 0-dim tensor would promote differently. PyTorch wraps numbers as it first did for as long as
    an op of the `prims` namespace runs, so `call` runs inside one.
    """
    results = []
    _pending.call = lambda: results.append(call())
    try:
        with no_torch_function():
            _carrier()[1]()
    finally:
        _pending.call = None
    return results.pop()

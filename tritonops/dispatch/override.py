"""One ATen overload taken over on a dispatch key below autograd, autocast and vmap."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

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
from .planned import PlannedOp


class Bound(NamedTuple):
    """An ATen call as one of ours. Its values are some of the call's arguments, in order."""

    op: PlannedOp
    values: Values
    options: Values = ()
    finish: Callable[[Any], Any] | None = None  # from the op's result to the overload's


Binder = Callable[..., Bound]  # takes all of an overload's arguments, or raises `Unsupported`

_CPU = DispatchKeySet(DispatchKey.CPU)
_pending = threading.local()
# Another thread may still be inside a kernel that is being removed, so the latest few stay alive.
_kept_alive: dict[tuple[OpOverload, str], list[object]] = {}
_KERNELS_KEPT = 8


class Override:
    """A Python kernel and, if there is one, the fast path in front of it, until `remove`."""

    def __init__(self, overload: OpOverload, binder: Binder, key: str) -> None:
        schema = schema_of(overload)
        self.overload = overload
        self.binder = binder
        self.key = key
        self.parsed_key = parse_key(key)
        self.name = schema.name.removeprefix("aten::")
        self.has_results = bool(schema.returns)
        # The switch replaces ATen's kernel for a device. The substitutes have a key of their own.
        self.is_switch = key != SUBSTITUTE_NAME
        self.aten_kernel = torch.library.get_kernel(overload, key) if self.is_switch else None
        positional = [argument for argument in schema.arguments if not argument.kwarg_only]
        self.defaults = [argument.default_value for argument in positional]
        self.keywords = {a.name: a.default_value for a in schema.arguments if a.kwarg_only}
        self.tensor_positions = [n for n, a in enumerate(positional) if str(a.type) == "Tensor"]
        self.native_kernel = None
        self.library = torch.library.Library("aten", "IMPL")
        # After a graph break, Dynamo would trace the switch's kernel.
        kernel = torch.compiler.disable(self._run) if self.is_switch else self._run
        with warnings.catch_warnings(action="ignore"):  # torch 2.11 warns of any override
            self.library.impl(overload, kernel, key, with_keyset=True, allow_override=True)
        kept = _kept_alive.setdefault((overload, key), [])
        kept.append(torch.library.get_kernel(overload, self.parsed_key))
        del kept[:-_KERNELS_KEPT]

    def could_be_native(self) -> bool:
        return self.native_kernel is None and fast_path.native_module() is not None

    def make_native(self) -> None:
        """Put the fast path in front of the Python kernel."""
        schema = schema_of(self.overload)
        types = (str(argument.type) for argument in schema.arguments)
        # An argument that is neither a tensor nor a scalar is guarded by its value.
        is_exact = ["Tensor" not in type_ and "number" not in type_ for type_ in types]
        with warnings.catch_warnings(action="ignore"):  # as for the Python kernel
            self.native_kernel = fast_path.native_module().register_override(
                schema.name, schema.overload_name, self.parsed_key, self.aten_kernel, is_exact
            )

    def remove(self) -> None:
        if self.native_kernel:
            self.native_kernel.destroy()
        remove_kernels(self.library)

    def _run(self, keys: DispatchKeySet, /, *args: object, **kwargs: object) -> object:
        if is_asking():
            return self._fall_back(keys, args, kwargs)
        # PyTorch leaves out what equals its default, and a plan must hold for other values too.
        positional = (*args, *self.defaults[len(args) :])
        named = self.keywords | kwargs
        bound, found, is_cacheable = self._find(positional, named)
        if bound and isinstance(found, Replay):
            try:
                result = found(bound.values)
                result = bound.finish(result) if bound.finish else result
            except OverlapError as error:  # which depends on addresses, and no guard has those
                found = _refusal_of(error)
                is_cacheable = False
        count_key = self.name, found.reason if isinstance(found, Refusal) else None
        if self.is_switch:
            counts.count(count_key)
        if isinstance(found, Refusal):
            result = self._fall_back(keys, args, kwargs)
        if self.native_kernel and is_cacheable:
            arguments = *positional, *named.values()
            make_plan = functools.partial(self._native_plan, found, count_key, bound, arguments)
            fast_path.native_module().cache_override_plan(make_plan)
        return result if self.has_results else None

    def _find(
        self, positional: Values, named: dict[str, object]
    ) -> tuple[Bound | None, Replay | Refusal, bool]:
        """The call as one of ours, its plan, and whether the fast path may now repeat that."""
        try:
            bound = self.binder(*positional, **named)
            found = bound.op.find(bound.values, bound.options, False)
        except Unsupported as error:
            return None, Refusal(type(error), str(error)), type(error) is not NeedsTracing
        except Exception as error:  # PyTorch may well take the call, or has its own error for it
            return None, _refusal_of(error), False
        if isinstance(found, Refusal):
            return bound, found, found.kind is not NeedsTracing
        return bound, found, found.has_run and not bound.finish

    def _native_plan(
        self,
        found: Replay | Refusal,
        count_key: counts.CountKey,
        bound: Bound | None,
        arguments: Values,
    ) -> NativePlan | NativeRefusal | None:
        counter = counts.counter_address(count_key) if self.is_switch else 0
        if isinstance(found, Refusal):
            return NativeRefusal(counter=counter)
        assert bound
        plan = native_plan_of(found.plan)
        if plan is None:
            return None
        sources = _sources(flattened(bound.values), flattened(arguments))
        return plan._replace(counter=counter, sources=sources)

    def _fall_back(self, keys: DispatchKeySet, args: Values, kwargs: dict[str, object]) -> object:
        if self.key == "CUDA" and self.name == "copy_" and _is_transfer(*args[:2]):
            # A transfer may wait for the device, and `call_boxed` would hold the GIL meanwhile.
            # One kernel serves every backend, so it is also to be had under the CPU's key.
            return self.overload.redispatch(_CPU, *args, **kwargs)

        def call() -> object:
            if self.aten_kernel:
                return self.aten_kernel.call_boxed(keys, *args, **kwargs)
            with excluding_key(SUBSTITUTE, True):
                return self.overload.redispatch(keys.remove(SUBSTITUTE), *args, **kwargs)

        has_number = not all(isinstance(args[n], torch.Tensor) for n in self.tensor_positions)
        return _with_numbers_as_tensors(call) if has_number else call()


def _sources(values: Values, arguments: Values) -> list[int]:
    """The position of each value among the arguments, or nothing if the two are the same."""
    if len(values) >= len(arguments):
        return []
    remaining = enumerate(arguments)  # each search goes on where the last one ended
    return [next(n for n, argument in remaining if argument is value) for value in values]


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


def _with_numbers_as_tensors(call: Callable[[], object]) -> object:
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

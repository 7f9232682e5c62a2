"""One ATen overload taken over, on a device's dispatch key: below autograd, autocast and vmap."""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from ..launcher.cache import Refusal
from ..launcher.context import is_asking
from ..launcher.plan import OverlapError
from ..launcher.twins import Finder
from .report import Report

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_pending = threading.local()
# Another thread may still be inside a kernel that is being removed, so the latest few stay alive.
_kept_alive: dict[tuple[OpOverload, str], list[object]] = {}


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
        with torch._C.DisableTorchFunction():
            _carrier()[1]()
    finally:
        _pending.call = None
    return results.pop()


def take_over(
    overload: OpOverload, find: Finder, key: str, reports: Sequence[Report]
) -> torch.library.Library:
    """Route an overload to `find` until the returned library is destroyed."""
    name, original = (
        overload._schema.name.removeprefix("aten::"),
        torch.library.get_kernel(overload, key),
    )
    arguments = enumerate(overload._schema.arguments)
    tensors = [n for n, a in arguments if isinstance(a.type, torch.TensorType) and not a.kwarg_only]

    def fall_back(keys: Any, args: Any, kwargs: Any) -> Any:
        if name == "copy_" and key != "CPU" and _is_transfer(*args[:2]):
            # A transfer may wait for the device, and `call_boxed` would hold the GIL meanwhile.
            # One kernel serves every backend, so it is also to be had under a key that we leave.
            return overload.redispatch(_CPU, *args, **kwargs)
        if all(isinstance(args[n], torch.Tensor) for n in tensors):
            return original.call_boxed(keys, *args, **kwargs)
        return _with_numbers_as_tensors(lambda: original.call_boxed(keys, *args, **kwargs))

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_asking():
            return fall_back(keys, args, kwargs)
        try:
            plan, values = find(*args, **kwargs)
            reason = plan.reason if isinstance(plan, Refusal) else None
        except Exception as error:  # PyTorch may well take the call, or has its own error for it
            reason = _reason_of(error)
        if reason is None:
            try:
                result = plan(values)  # type: ignore[operator]
            except OverlapError:
                reason = "overlapping operands"
        for report in reports:
            report._count(name, reason)
        return result if reason is None else fall_back(keys, args, kwargs)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch 2.11 warns of any override
        library.impl(
            overload, torch.compiler.disable(kernel), key, with_keyset=True, allow_override=True
        )
    _kept_alive.setdefault((overload, key), []).append(torch.library.get_kernel(overload, key))
    del _kept_alive[overload, key][:-8]
    return library


def _is_transfer(target: torch.Tensor, source: object) -> bool:
    return isinstance(source, torch.Tensor) and source.device != target.device


def _reason_of(error: Exception) -> str:
    return "overlapping operands" if isinstance(error, OverlapError) else type(error).__name__

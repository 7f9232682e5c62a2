"""ATen's softmaxes and layer norm on fused kernels, for the switch."""

import functools
from typing import Any

import torch

from ..compat.dispatcher import OpOverload, schema_of
from ..dispatch.aten import Cover, covered
from ..dispatch.override import Binder, Bound
from ..frontend.capture.finder import TapeFinder
from ..refusals import REFUSED, Unsupported

aten = torch.ops.aten


@functools.cache
def _binder_of(overload: OpOverload) -> Binder | None:
    def masked(*args: Any) -> Any:
        return tuple(x for x, is_wanted in zip(overload(*args), args[-1], strict=True) if is_wanted)

    has_mask = overload is aten.native_layer_norm_backward.default
    finder = TapeFinder(masked if has_mask else overload, overload.name())

    def bind(*args: Any) -> Bound:
        with torch.no_grad():
            call = finder.find(args, ())
        if call is None:
            raise Unsupported(REFUSED)

        def finish(results: Any) -> Any:
            if not has_mask:
                return results
            each = iter([results] if isinstance(results, torch.Tensor) else results)
            return tuple(next(each) if is_wanted else None for is_wanted in args[-1])

        # With a `finish`, the native router leaves it here, where sizes become the tape's numbers.
        return Bound(call.op, call.values, call.op.options(call.values), finish)

    return None if schema_of(overload).overload_name else bind


for _op, _names in {
    "softmax": ["_softmax", "_softmax_backward_data"],
    "log_softmax": ["_log_softmax", "_log_softmax_backward_data"],
    "layer_norm": ["native_layer_norm", "native_layer_norm_backward"],
}.items():
    covered.update(dict.fromkeys(_names, Cover(_op, _binder_of)))

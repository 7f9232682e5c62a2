"""ATen's softmaxes and layer norm on fused kernels, for the switch."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..capture.analysis import Failure, analysis_of, lowered_alone
from ..capture.call import ConcreteCall
from ..capture.metadata import OutputMetadata, ReturnKind
from ..capture.operation import CallState
from ..compat.dispatcher import OpOverload, schema_of
from ..compiler.ir.tensors import TensorSpec
from ..dispatch.aten import Cover, covered
from ..dispatch.cache import Bounded
from ..dispatch.override import Binder, Bound
from ..fusion.regions.op import RegionOp
from ..refusals import REFUSED, Unsupported, require
from ..runtime.torch_state import eager_state, is_paused


class _KnownCall(NamedTuple):
    op: RegionOp
    scalars: tuple[float, ...]
    metadata: OutputMetadata

    def returned(self, results: Tensor | Sequence[Tensor]) -> object:
        """With None for each gradient that was not asked for."""
        each = iter([results] if isinstance(results, Tensor) else results)
        every = [next(each) if x.kind is ReturnKind.TENSOR else None for x in self.metadata.returns]
        return tuple(every) if len(every) > 1 else every[0]


@functools.cache
def _binder_of(overload: OpOverload) -> Binder | None:
    calls = Bounded[_KnownCall]()

    def bind(*args: object) -> Bound:
        require(not is_paused(), "paused")
        require(eager_state() is not None, "tracing or transform")
        state = CallState(False, None, torch.get_default_dtype())
        given = list(map(_described, args))
        key = state, *(tuple(x) if isinstance(x, list) else x for x in given)
        known = calls.get(key) or calls.keep(
            key, _analysed(ConcreteCall.of(overload, given, state))
        )
        values = (*(x for x in args if isinstance(x, Tensor)), *known.scalars)
        # A `finish` keeps the call off the fast path, which could not turn sizes into scalars.
        return Bound(known.op, values, known.op.options(values), known.returned)

    return None if schema_of(overload).overload_name else bind


def _described(argument: object) -> object:
    """A lone integer is a dimension, and so a constant."""
    if isinstance(argument, Tensor):
        return TensorSpec.of(argument).detached()
    return (argument,) if type(argument) is int else argument


def _analysed(call: ConcreteCall) -> _KnownCall:
    metadata = analysis_of(call).metadata
    if isinstance(metadata, Failure):
        raise Unsupported(REFUSED)
    lowered_alone(metadata, call)  # which raises if no kernel holds it
    return _KnownCall(_op_of(metadata), call.scalars, metadata)


@functools.lru_cache(maxsize=256)
def _op_of(metadata: OutputMetadata) -> RegionOp:
    return RegionOp(metadata.as_region([None] * metadata.scalar_count), metadata.operation.name)


for _op, _names in {
    "softmax": ["_softmax", "_softmax_backward_data"],
    "log_softmax": ["_log_softmax", "_log_softmax_backward_data"],
    "layer_norm": ["native_layer_norm", "native_layer_norm_backward"],
}.items():
    covered.update(dict.fromkeys(_names, Cover(_op, _binder_of)))

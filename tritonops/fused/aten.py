"""ATen's softmaxes and layer norm on fused kernels, for the switch."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..capture.metadata import Call, OutputMetadata, ReturnKind, graph_of, metadata_of
from ..compat.dispatcher import OpOverload, schema_of
from ..compiler.ir.tensors import TensorSpec
from ..compiler.passes.tape import Entry, Kind, State, Tape
from ..dispatch.aten import Cover, covered
from ..dispatch.cache import Bounded
from ..dispatch.override import Binder, Bound
from ..fusion.regions.op import TapeOp
from ..refusals import require
from ..runtime.torch_state import eager_state, is_paused


@functools.cache
def _binder_of(overload: OpOverload) -> Binder | None:
    outcomes = Bounded[OutputMetadata]()

    def bind(*args: Any) -> Bound:
        require(not is_paused(), "paused")
        require(eager_state() is not None, "tracing or transform")
        state = State(False, None, torch.get_default_dtype())
        call = Call.of(overload, list(map(_described, args)), state)
        if (metadata := outcomes.get(call)) is None:
            metadata, _ = metadata_of(call)
            graph_of(metadata, call)
            outcomes.keep(call, metadata)
        op = _op_of(metadata.entry, metadata.kinds, len(metadata.results))
        values = (*(x for x in args if isinstance(x, Tensor)), *call.scalars)

        def finish(results: Any) -> Any:
            each = iter([results] if isinstance(results, Tensor) else results)
            every = tuple(
                next(each) if x.kind is ReturnKind.TENSOR else None for x in metadata.returns
            )
            return every if len(every) > 1 else every[0]

        # With a `finish`, the fast path leaves it here, where sizes become the tape's scalars.
        return Bound(op, values, op.options(values), finish)

    return None if schema_of(overload).overload_name else bind


def _described(argument: object) -> object:
    """A lone integer is a dimension, and so a constant."""
    if isinstance(argument, Tensor):
        return TensorSpec.of(argument).detached()
    return (argument,) if type(argument) is int else argument


@functools.lru_cache(maxsize=256)
def _op_of(entry: Entry, kinds: tuple[Kind, ...], count: int) -> TapeOp:
    results = tuple(range(len(kinds), len(kinds) + count))
    return TapeOp(Tape((entry,), kinds, results, (False,) * count), entry.name)


for _op, _names in {
    "softmax": ["_softmax", "_softmax_backward_data"],
    "log_softmax": ["_log_softmax", "_log_softmax_backward_data"],
    "layer_norm": ["native_layer_norm", "native_layer_norm_backward"],
}.items():
    covered.update(dict.fromkeys(_names, Cover(_op, _binder_of)))

"""ATen's softmaxes and layer norm on fused kernels, for the switch."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..compat.dispatcher import OpOverload, schema_of
from ..dispatch.aten import Cover, covered
from ..dispatch.cache import Bounded
from ..dispatch.override import Binder, Bound
from ..ir.tensors import TensorSpec
from ..passes.tape import Entry, Kind, State, Tape
from ..recorder.outcomes import Call, Outcome, graph_of, outcome_of
from ..recorder.tape_op import TapeOp
from ..refusals import require
from ..runtime.torch_state import eager_state, is_paused


@functools.cache
def _binder_of(overload: OpOverload) -> Binder | None:
    outcomes = Bounded[Outcome]()

    def bind(*args: Any) -> Bound:
        require(not is_paused(), "paused")
        require(eager_state() is not None, "tracing or transform")
        state = State(False, None, torch.get_default_dtype())
        call = Call.of(overload, list(map(_described, args)), state)
        if (outcome := outcomes.get(call)) is None:
            outcome, _ = outcome_of(call)
            graph_of(outcome, call)
            outcomes.keep(call, outcome)
        op = _op_of(outcome.entry, outcome.kinds, len(outcome.results))
        values = (*(x for x in args if isinstance(x, Tensor)), *call.scalars)

        def finish(results: Any) -> Any:
            each = iter([results] if isinstance(results, Tensor) else results)
            every = tuple(next(each) if length == -1 else None for length in outcome.returns)
            return every if len(every) > 1 else every[0]

        # With a `finish`, the native router leaves it here, where sizes become the tape's scalars.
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

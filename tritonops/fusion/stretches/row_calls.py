"""Whether a call goes row by row, so that it may be part of a wide stretch.

A tensor's *rows* run along its last dimension, and all its other dimensions count them.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from ...capture.graph import AtenCall
from ...capture.recorded import RecordedCall, RecordedGraph
from ...compat.dispatcher import schema_of
from ...compiler.ir.tensors import TensorSpec
from ...compiler.passes.randomness import MOST_IN_A_BLOCK
from ..chunks.rows import RESHAPES, dims_of

_ROW_NORMS = {"layer_norm", "native_layer_norm", "rms_norm"}
_DROPOUTS = {"dropout", "native_dropout"}
_COLUMN_VIEWS = {"slice", "narrow", "chunk", "split", "split_with_sizes", "tensor_split"}


class CallRole(enum.Enum):
    """What a call does with the rows."""

    MATMUL = enum.auto()  # it multiplies them by a weight
    RESHAPE = enum.auto()  # it gives the same rows in the same order
    ROW = enum.auto()  # it gives a row for each row


class MatmulOperands(NamedTuple):
    input: int
    weight: int
    bias: int | None

    @classmethod
    def of(cls, matmul: AtenCall) -> "MatmulOperands":
        inputs = matmul.inputs
        if matmul.operation.name == "addmm":
            return cls(inputs[1], inputs[2], inputs[0])
        return cls(inputs[0], inputs[1], inputs[2] if len(inputs) > 2 else None)


def has_rows(spec: TensorSpec, count: int) -> bool:
    return len(spec.shape) >= 2 and spec.numel == count * spec.shape[-1]


def role_of(graph: RecordedGraph, call: RecordedCall, row_count: int) -> CallRole | None:
    """None unless each result has that many rows, and each row comes from one row of each input."""
    metadata, name = call.metadata, call.operation.name
    if metadata.writes or metadata.updates:
        return None
    if not all(has_rows(graph.guarded[x], row_count) for x in call.results):
        return None
    if metadata.is_matmul:
        return CallRole.MATMUL if _is_by_weight(graph, call) else None
    if (name in RESHAPES or name == "slice") and _is_reshape(graph, call):
        return CallRole.RESHAPE
    return CallRole.ROW if _stays_in_its_row(graph, call) else None


def _is_by_weight(graph: RecordedGraph, matmul: RecordedCall) -> bool:
    if "conv" in matmul.operation.name or schema_of(matmul.operation.op).overload_name:
        return False
    for n in matmul.scalars:  # the factors of `addmm`
        graph.pin_scalar(n)
    (x, weight, bias), result = MatmulOperands.of(matmul), graph.guarded[matmul.results[0]]
    has_usual_bias = bias is None or graph.guarded[bias].shape == result.shape[-1:]
    return x != weight and has_usual_bias and all(graph.scalars[n] == 1 for n in matmul.scalars)


def _is_reshape(graph: RecordedGraph, call: RecordedCall) -> bool:
    before, after = graph.guarded[call.inputs[0]], graph.guarded[call.results[0]]
    is_alike = (after.dtype, after.requires_grad) == (before.dtype, before.requires_grad)
    has_same_rows = after.numel == before.numel and after.shape[-1:] == before.shape[-1:]
    return len(call.inputs) == 1 and is_alike and has_same_rows


def _stays_in_its_row(graph: RecordedGraph, call: RecordedCall) -> bool:
    metadata, name = call.metadata, call.operation.name
    shape = graph.guarded[call.results[0]].shape
    input_shapes = [graph.guarded[x].shape for x in call.inputs]
    if not any(each[:-1] == shape[:-1] for each in input_shapes):
        return False
    if metadata.is_random:
        return name in _DROPOUTS and shape[-1] % MOST_IN_A_BLOCK == 0
    if name in _ROW_NORMS:
        return sum(argument == "normalized_shape" for argument, _ in call.operation.leaves()) == 1
    if metadata.is_pointwise and not metadata.is_view:
        # `type_as` reads a tensor that need not broadcast, and a batch norm counts dimensions.
        return all(_broadcasts(each, shape) for each in input_shapes) and "norm" not in name
    if metadata.is_view and name not in _COLUMN_VIEWS:
        return False
    is_along_rows = [dim % len(shape) for dim in dims_of(call)] == [len(shape) - 1]
    return is_along_rows and all(each[:-1] == shape[:-1] for each in input_shapes)


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size == target or size == 1 for size, target in pairs)

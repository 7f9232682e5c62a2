"""Which of a model's matmuls and convolutions are deferred."""

from dataclasses import replace

from ...capture.analysis import Failure, analysis_of
from ...capture.call_info import Action, CallInfo, Needs, TracedCall, at_any_size
from ...compiler.ir.tensors import TensorSpec
from ...report import label_of
from ..stretches import sizes
from .base import can_be_read

CHECKPOINTED_HEAD = "its logits were stored, since it is under a checkpoint"

MATMULS = "linear", "matmul", "mm", "addmm"
CONVOLUTIONS = {f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3)}


def decide_matmul(traced: TracedCall) -> CallInfo:
    """A matmul by a weight is deferred if it may run by chunks, or if backward can gain by it."""
    call, state = traced.call, traced.call.operation.state
    x, weight = traced.specs[-2:] if call.name == "addmm" else traced.specs[:2]
    is_convolution = call.name in CONVOLUTIONS
    is_by_weight = is_convolution or (len(weight.shape) == 2 and len(x.shape) >= 2)
    if not (is_by_weight and x.dtype.is_floating_point and all(map(can_be_read, call.specs))):
        return at_any_size(Action.RUN)
    if any(0 in spec.shape for spec in call.specs):
        return traced.guarded(Action.RUN)
    is_head = call.name == "linear" and _is_head(traced)
    is_tracked = state.is_grad_enabled and any(spec.requires_grad for spec in call.specs)
    has_many_rows = not is_convolution and x.numel >= 2 * sizes.LEAST_ROWS * x.shape[-1]
    if not (is_head or is_tracked or has_many_rows):
        return traced.guarded(Action.RUN)
    layouts, metadata = analysis_of(call)
    if isinstance(metadata, Failure):
        return traced.exactly(Action.RUN)
    if is_head:
        info = traced.deferred(replace(metadata, is_head=True), layouts)
        return info._replace(label_if_recomputed=label_of(call.name, CHECKPOINTED_HEAD))
    if len({spec.dtype for spec in call.specs}) > 1 and not state.autocast:
        return at_any_size(Action.RUN)  # which PyTorch refuses, though not for fakes
    metadata = replace(metadata, is_matmul=True)
    if has_many_rows:
        columns = weight.shape[0 if call.name == "linear" else 1]
        if _widens(x, columns, metadata.results[0].dtype.itemsize):
            return traced.deferred(replace(metadata, widens=True), layouts)
    return traced.deferred(metadata, layouts, Needs.LAZY_INPUT if is_tracked else Needs.LAZY_WIDE)


def _widens(x: TensorSpec, columns: int, itemsize: int) -> bool:
    width = x.shape[-1]
    return width < columns and sizes.is_worth_chunking(x.numel // width, columns * itemsize)


def _is_head(traced: TracedCall) -> bool:
    """Logits are worth not storing if they are wider than their input, and more than one row."""
    x, weight, *bias = traced.specs
    classes, width = weight.shape
    has_usual_bias = all(each.shape == (classes,) for each in bias)
    is_vocabulary = classes in traced.vocabularies
    return is_vocabulary and has_usual_bias and 1 < width < classes and x.numel > width

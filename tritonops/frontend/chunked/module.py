"""Whether a call of a module in `chunk` runs by chunks, or whole."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from ...capture.operation import tensors_of
from ...capture.safety.checkpoints import as_in_forward
from ...capture.safety.thread_state import refusal_label
from ...compat.dispatcher import excluding_key
from ...compat.modules import hooks_of
from ...compat.tensors import materialise
from ...fusion.native import native
from ...fusion.stretches import sizes
from ...report import Tally
from ...runtime.plan import Values
from ...runtime.torch_state import RECORDER
from ..peak.measure import is_for_measuring
from .autograd import call_by_chunks
from .call import BoundForward, ModuleCall
from .check import require_row_by_row

BY_CHUNKS = "forward, by chunks of rows"
UNREPORTED = ""  # as a reason to stay whole
# At its peak an MLP holds three wide tensors for two weights, or five to six for three.
WIDE_TENSORS_A_WEIGHT = 1.5


class ChunkedModule:
    def __init__(self, name: str, tally: Tally) -> None:
        self.name, self.tally = name, tally
        self._checked = set[Hashable]()

    def __call__(
        self, module: nn.Module, forward: BoundForward, args: Values, kwargs: dict[str, Any]
    ) -> object:
        arguments = tensors_of((args, kwargs))
        if not arguments or not _has_many_rows(arguments[0]):
            return forward(args, kwargs)
        reason = _reason_to_stay_whole(module, arguments)
        runs_by_chunks = as_in_forward(reason is None)  # a recomputation repeats forward's choice
        if not runs_by_chunks:
            if reason:
                self.tally.left[self.name, BY_CHUNKS, reason] += 1
            return forward(args, kwargs)

        self.tally.fused[self.name, BY_CHUNKS] += 1
        for x in arguments:
            materialise(x)  # so that a recomputation has then saved all that comes before
        # Each call of `forward` is recorded in a scope of its own, and the loop is not.
        with excluding_key(RECORDER, True):
            call = ModuleCall(self.name, module, forward, args, kwargs)
            inputs = call.inputs(arguments)
            # A batch norm mixes rows only in training, and a batch of one hides mixing of samples.
            case = module.training, tuple(size > 1 for size in call.leading), tuple(call.by_row)
            if case not in self._checked:
                require_row_by_row(module, call, inputs)
                self._checked.add(case)
            return call_by_chunks(call, inputs)


def _has_many_rows(x: Tensor) -> bool:
    return x.numel() > 0 and math.prod(x.shape[:-1]) >= 2 * sizes.LEAST_ROWS


def _reason_to_stay_whole(module: nn.Module, arguments: Sequence[Tensor]) -> str | None:
    if refusal_label(has_unknown_keys=False, sees_barriers=True):
        return UNREPORTED  # the module's scope reports why it runs plain
    hooks = (hook for inner in module.modules() if inner is not module for hook in hooks_of(inner))
    if not all(map(is_for_measuring, hooks)):
        return "a hook inside it is to see whole tensors"
    if native().is_capturing(arguments[0]):
        return "a CUDA graph is being captured, which could not repeat its random numbers"
    # This must not depend on the grad mode, which differs between a reentrant checkpoint's runs.
    if not _saves_memory(module, arguments[0]):
        return "its gradients' float32 sums would take more memory than chunks save"
    return None


def _saves_memory(module: nn.Module, x: Tensor) -> bool:
    weights = list(module.parameters())
    sum_bytes = sum(4 * weight.numel() for weight in weights if weight.requires_grad)
    columns = sum(weight.numel() for weight in (*weights, *module.buffers())) / x.shape[-1]
    other_rows = math.prod(x.shape[:-1]) - sizes.LEAST_ROWS
    return WIDE_TENSORS_A_WEIGHT * columns * other_rows * x.itemsize >= sum_bytes

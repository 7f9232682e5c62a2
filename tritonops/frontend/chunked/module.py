"""Whether a call of a module in `chunk` runs by chunks, or whole."""

import math
from collections.abc import Sequence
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
from .call import Forward, ModuleCall
from .check import require_row_by_row

BY_CHUNKS = "forward, by chunks of rows"
UNREPORTED = ""


class ChunkedModule:
    def __init__(self, name: str, tally: Tally) -> None:
        self.name, self.tally = name, tally
        self._checked_modes = set[bool]()  # of `training`, in which a batch norm mixes rows

    def __call__(
        self, module: nn.Module, forward: Forward, args: Values, kwargs: dict[str, Any]
    ) -> object:
        arguments = tensors_of((args, kwargs))
        if not arguments or math.prod(arguments[0].shape[:-1]) < 2 * sizes.LEAST_ROWS:
            return forward(args, kwargs)
        reason = _reason_to_stay_whole(module, arguments)
        if not as_in_forward(reason is None):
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
            if module.training not in self._checked_modes:
                require_row_by_row(module, call, inputs)
                self._checked_modes.add(module.training)
            return call_by_chunks(call, inputs)


def _reason_to_stay_whole(module: nn.Module, arguments: Sequence[Tensor]) -> str | None:
    if refusal_label(has_unknown_keys=False, sees_barriers=True):
        return UNREPORTED  # the module's scope reports why it runs plain
    hooks = (hook for inner in module.modules() if inner is not module for hook in hooks_of(inner))
    if not all(map(is_for_measuring, hooks)):
        return "a hook inside it is to see whole tensors"
    if native().is_capturing(arguments[0]):
        return "a CUDA graph is being captured, which could not repeat its random numbers"
    return None

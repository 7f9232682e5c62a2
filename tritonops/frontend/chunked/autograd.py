"""A module's call by chunks, as one differentiable op. Backward calls the module again."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from ...capture.operation import CallState
from ...compat.autograd import hide_saved_tensor_hooks
from ...compat.checkpoint import saving_hooks
from ...compat.tensors import version_of
from ...fusion.stretches import sizes
from ...fusion.stretches.pieces import GradientSum, piece_of
from ...runtime.torch_state import requires_grad
from .call import ModuleCall, NotRowByRow


def call_by_chunks(call: ModuleCall, inputs: Sequence[Tensor]) -> Tensor:
    if not requires_grad(inputs):
        return _joined_results(call, inputs)
    result: Tensor = _ByChunks.apply(call, _SaveInputs.apply(*inputs), *inputs)
    return result


def _joined_results(call: ModuleCall, inputs: Sequence[Tensor]) -> Tensor:
    result = None
    inputs = [x.detach() for x in inputs]
    with call.reading(inputs):
        for rows in sizes.row_ranges(call.leading, sizes.LEAST_ROWS):
            part = call(call.pieces(inputs, rows))
            if part.requires_grad:
                reason = "it reads a tensor that needs a gradient, and is neither its own nor given"
                raise NotRowByRow(call.name, reason)
            if result is None:
                result = part.new_empty((*call.leading, part.shape[-1]))
            piece_of(result, rows).copy_(part)
    assert result is not None
    return result


class _SaveInputs(torch.autograd.Function):
    """Its result is empty, and its node holds the inputs.

    A Function saves only after its forward has run. A checkpoint's recomputation stops at the last
    tensor that is saved, so with this one before it, it need not call the module at all.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _ByChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: ModuleCall, saver: Tensor, *inputs: Tensor) -> Tensor:
        ctx.call, ctx.saver, ctx.state = call, saver.grad_fn, _ForwardState(call, inputs[0])
        with torch.enable_grad():  # to see if anything else needs a gradient
            return _joined_results(call, inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, is_differentiated = ctx.saver.saved_tensors, torch.is_grad_enabled()
        with ctx.state.restored():
            found = _gradients(ctx.call, ctx.state, inputs, grads[0], is_differentiated)
        return None, None, *found


class _ForwardState:
    """What the module's results depend on, besides its attributes."""

    def __init__(self, call: ModuleCall, x: Tensor) -> None:
        self.call, self.device_type = call, x.device.type
        self.call_state = CallState.current()._replace(is_grad_enabled=True)
        self.cpu_random_state = torch.get_rng_state()
        self.devices, self.random_states = get_device_states(x)
        # Under a saved-tensor hook, eager checks no version either.
        self.versions = None if saving_hooks() else list(map(version_of, call.fixed_tensors))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        if self.versions and self.versions != list(map(version_of, self.call.fixed_tensors)):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of {self.call.name!r}, which runs by chunks"
            )
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(self.devices, device_type=self.device_type))
            torch.set_rng_state(self.cpu_random_state)
            set_device_states(self.devices, self.random_states, device_type=self.device_type)
            # What a chunk saves is used at once, so it is not to be offloaded.
            stack.callback(hide_saved_tensor_hooks, hide_saved_tensor_hooks(True))
            yield


def _gradients(
    call: ModuleCall,
    state: _ForwardState,
    saved: Sequence[Tensor],
    grad: Tensor,
    is_differentiated: bool,
) -> list[Tensor | None]:
    """The module reads aliases, so that the inputs' own hooks see only the whole gradients."""
    if is_differentiated:
        inputs = [x.view_as(x) for x in saved]
    else:
        inputs = [x.detach().requires_grad_(x.requires_grad) for x in saved]
    sums = {
        n: GradientSum(x, call.leading if n in call.by_row else None)
        for n, x in enumerate(inputs)
        if x.requires_grad
    }

    def add_chunk(rows: sizes.RowRange) -> None:
        with state.call_state.restored():
            pieces = call.pieces(inputs, rows)
            part = call(pieces)
        if not part.requires_grad:
            return
        wanted = [pieces[n] for n in sums]
        found = torch.autograd.grad(
            part, wanted, piece_of(grad, rows), create_graph=is_differentiated, allow_unused=True
        )
        for total, piece in zip(sums.values(), found, strict=True):
            if piece is not None:
                total.add(rows, piece)

    with call.as_at_the_call(), call.reading(inputs):
        for rows in sizes.row_ranges(call.leading, sizes.LEAST_ROWS):
            add_chunk(rows)
    return [sums[n].finish() if n in sums else None for n in range(len(inputs))]

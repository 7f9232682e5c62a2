"""The table of decompositions: PyTorch's own where they serve, and ours."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from ....compat.dispatcher import OpOverload, schema_of
from ....compat.tracers import get_decompositions
from .. import randomness

aten = torch.ops.aten
_PYTORCHS = """log_sigmoid_forward glu glu_backward logsumexp linalg_vector_norm norm nansum aminmax
count_nonzero trace stack _safe_softmax _log_softmax _softmax_backward_data
_log_softmax_backward_data native_layer_norm_backward native_group_norm_backward _fused_rms_norm
_fused_rms_norm_backward mse_loss mse_loss_backward huber_loss huber_loss_backward smooth_l1_loss
smooth_l1_loss_backward binary_cross_entropy_backward soft_margin_loss
soft_margin_loss_backward binary_cross_entropy_with_logits nll_loss_forward nll_loss2d_forward
eye diagonal_copy _prelu_kernel _prelu_kernel_backward pixel_shuffle pixel_unshuffle
channel_shuffle _euclidean_dist"""
_ALSO_IN_PLACE = [aten.tril.default, aten.triu.default]
_ALSO_IN_PLACE += [aten.scatter.src, aten.scatter.value, aten.scatter_add.default]

Table = dict[OpOverload, Callable[..., object]]
_Function = TypeVar("_Function", bound=Callable[..., object])
_own: Table = {}
RESTATED: Table = {}


@functools.cache
def decompositions() -> Table:
    theirs = get_decompositions([getattr(aten, name) for name in _PYTORCHS.split()])
    functional: Table = {
        op: function
        for op, function in theirs.items()
        if isinstance(op, OpOverload) and not schema_of(op).is_mutable
    }
    table = functional | _own | randomness.DECOMPOSITIONS
    for overload in _ALSO_IN_PLACE:
        name, variant = overload.__name__.split(".")
        table[getattr(getattr(aten, f"{name}_"), variant)] = randomness.in_place(table[overload])
    return table


def decomposes(*overloads: OpOverload, **fixed: object) -> Callable[[_Function], _Function]:
    """The function is also given the `fixed` arguments."""

    def register(function: _Function) -> _Function:
        _own.update(dict.fromkeys(overloads, functools.partial(function, **fixed)))
        return function

    return register


def restates(*overloads: OpOverload) -> Callable[[_Function], _Function]:
    """For an op that PyTorch takes apart above autograd, in a way that no kernel could follow.

    The recorder traces the function in its place, and so autograd finds its derivative.
    """

    def register(function: _Function) -> _Function:
        RESTATED.update(dict.fromkeys(overloads, function))
        return function

    return register

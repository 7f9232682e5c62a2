"""Ready-made fused ops, in plain PyTorch. Each is differentiable."""

from . import aten as _aten  # noqa: F401 - for the switch
from .gates import bias_gelu, geglu, lstm_cell, rope, swiglu
from .linear import linear_loss
from .losses import cross_entropy, linear_cross_entropy, linear_logprobs
from .norms import add_rms_norm, group_norm, layer_norm, log_softmax, rms_norm, softmax

__all__ = ["bias_gelu", "geglu", "lstm_cell", "rope", "swiglu"]
__all__ += ["add_rms_norm", "group_norm", "layer_norm", "log_softmax", "rms_norm", "softmax"]
__all__ += ["cross_entropy", "linear_cross_entropy", "linear_logprobs", "linear_loss"]

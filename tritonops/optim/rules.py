"""PyTorch's optimisers, each as its rule for one element."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .base import Group, Optimizer


class Adam(Optimizer, torch.optim.Adam):
    """As `torch.optim.Adam`, with the further arguments of `Optimizer`."""

    def state_names(self, group: Group) -> list[str]:
        return ["step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        lr, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
        grad = -grad if group["maximize"] else grad
        if group["decoupled_weight_decay"]:
            param = param * (1 - lr * decay)
        elif decay:
            grad = grad + decay * param
        state["exp_avg"] = state["exp_avg"] + (grad - state["exp_avg"]) * (1 - beta1)
        square = state["exp_avg_sq"] = state["exp_avg_sq"] * beta2 + (1 - beta2) * grad * grad
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
        size, unbias = lr / _filled(beta1, state["step"]), _filled(beta2, state["step"]).rsqrt()
        return param - size * state["exp_avg"] / (square.sqrt() * unbias + group["eps"])  # type: ignore[no-any-return]


class AdamW(Adam, torch.optim.AdamW):
    """As `torch.optim.AdamW`, with the further arguments of `Optimizer`."""


class SGD(Optimizer, torch.optim.SGD):
    """As `torch.optim.SGD`, with the further arguments of `Optimizer`."""

    def state_names(self, group: Group) -> list[str]:
        names = ["momentum_buffer", "step"] if group["dampening"] else ["momentum_buffer"]
        return names if group["momentum"] else []

    def _fill_state(
        self, param: Tensor, state: dict[str, Tensor], names: Sequence[str], group: Group
    ) -> None:
        starts_afresh = "momentum_buffer" in names and state.get("momentum_buffer") is None
        super()._fill_state(param, state, names, group)
        if starts_afresh and "step" in state:
            state["step"].zero_()  # so that the buffer's first gradient is not dampened

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        momentum, dampening = group["momentum"], group["dampening"]
        grad = -grad if group["maximize"] else grad
        # With no decay, a parameter that is infinite must not turn into NaN.
        decay = group["weight_decay"] * param
        grad = grad + torch.where(param.new_ones(()) * group["weight_decay"] == 0, 0, decay)
        if momentum:
            # The first gradient is not dampened.
            fresh = (
                torch.where(state["step"] > 1, grad * (1 - dampening), grad) if dampening else grad
            )
            buffer = state["momentum_buffer"] = state["momentum_buffer"] * momentum + fresh
            grad = grad + momentum * buffer if group["nesterov"] else buffer
        return param - group["lr"] * grad  # type: ignore[no-any-return]


def _filled(beta: Tensor | float, step: Tensor) -> Tensor:
    """`1 - beta ** step`, without the digits that float32 would lose to that difference."""
    log = beta.log() if isinstance(beta, Tensor) else math.log(beta) if beta else -math.inf
    return -torch.expm1(step * log)

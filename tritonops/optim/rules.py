"""The optimisers, each as its rule for one parameter."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import shards
from .base import Group, Optimizer


class Adam(Optimizer, torch.optim.Adam):
    """As `torch.optim.Adam`, with the further arguments of `Optimizer`."""

    def state_names(self, group: Group) -> list[str]:
        return ["step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        lr, decay = group["lr"], group["weight_decay"]
        grad = -grad if group["maximize"] else grad
        if group["decoupled_weight_decay"]:
            param = param * (1 - lr * decay)
        elif decay:
            grad = grad + decay * param
        return param - _by_moments(grad, lr, state, group)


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


class RMSprop(Optimizer, torch.optim.RMSprop):
    """As `torch.optim.RMSprop`, with the further arguments of `Optimizer`."""

    def state_names(self, group: Group) -> list[str]:
        more = ["momentum_buffer"] * (group["momentum"] > 0) + ["grad_avg"] * group["centered"]
        return ["step", "square_avg", *more]

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        alpha, grad = group["alpha"], -grad if group["maximize"] else grad
        grad = grad + group["weight_decay"] * param if group["weight_decay"] else grad
        square = state["square_avg"] = state["square_avg"] * alpha + (1 - alpha) * grad * grad
        if group["centered"]:
            mean = state["grad_avg"] = state["grad_avg"] + (grad - state["grad_avg"]) * (1 - alpha)
            square = square - mean * mean
        step = grad / (square.sqrt() + group["eps"])
        if group["momentum"] > 0:
            step = state["momentum_buffer"] = state["momentum_buffer"] * group["momentum"] + step
        return param - group["lr"] * step  # type: ignore[no-any-return]


class LAMB(AdamW):
    """AdamW, whose step for each parameter has `lr` times that one's norm (You et al., 2020).

    A group with no weight decay, as for biases, takes Adam's own step.
    """

    def _check(self, group: Group) -> None:
        super()._check(group)
        if any(map(shards.is_part, group["params"])):
            raise ValueError("LAMB: needs each parameter's norm, and got a shard of a parameter")

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        step = _by_moments(-grad if group["maximize"] else grad, 1, state, group)
        if group["weight_decay"]:
            step = step + group["weight_decay"] * param
            own, its = param.square().sum().sqrt(), step.square().sum().sqrt()
            step = step * torch.where((own > 0) & (its > 0), own / its, 1)
        return param - group["lr"] * step  # type: ignore[no-any-return]


def _by_moments(grad: Tensor, lr: float, state: dict[str, Tensor], group: Group) -> Tensor:
    """Adam's step."""
    beta1, beta2 = group["betas"]
    state["exp_avg"] = state["exp_avg"] + (grad - state["exp_avg"]) * (1 - beta1)
    square = state["exp_avg_sq"] = state["exp_avg_sq"] * beta2 + (1 - beta2) * grad * grad
    if group["amsgrad"]:
        square = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
    size, unbias = lr / _filled(beta1, state["step"]), _filled(beta2, state["step"]).rsqrt()
    return size * state["exp_avg"] / (square.sqrt() * unbias + group["eps"])  # type: ignore[no-any-return]


def _filled(beta: Tensor | float, step: Tensor) -> Tensor:
    """`1 - beta ** step`, without the digits that float32 would lose to that difference."""
    log = beta.log() if isinstance(beta, Tensor) else math.log(beta) if beta else -math.inf
    return -torch.expm1(step * log)

"""What every optimiser shares: its state, clipping, rounding, and the one launch of its rule."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fusion.fuse import fuse
from ..fusion.lists import foreach_alike
from ..planning.builder import PLAIN_TENSORS
from . import shards
from .clipping import norm_of, scale_of
from .rounding import key_of, stochastically

Group = dict[str, Any]
ROUNDINGS = "nearest", "stochastic", "kahan"
_ONE = torch.tensor(1.0, dtype=torch.float32, device="cpu")


class _Members(NamedTuple):
    """Parameters of one group for which the rule does the same."""

    group: Group
    names: Sequence[str]  # of the state, where "step" and "key" are not written by the rule
    rows: list[list[Tensor]]  # for each, itself, its gradient and its state


class Optimizer(torch.optim.Optimizer):
    """A subclass gives `state_names` and `update`. Other arguments are its PyTorch base's.

    `max_grad_norm` scales the gradients as `clip_grad_norm_` would, without writing them.
    `rounding` is that of bfloat16 parameters and their state, and `seed` fixes its random bits.
    """

    grad_norm: Tensor | None = None  # before clipping, in the last step that clipped

    def __init__(
        self,
        params: Any,
        *args: Any,
        max_grad_norm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        self._own = {"max_grad_norm": max_grad_norm, "rounding": rounding, "seed": seed}
        super().__init__(params, *args, **kwargs)
        self._step_supports_amp_scaling = False  # which `fused=True` promises

    def state_names(self, group: Group) -> Sequence[str]:
        """What each parameter keeps: tensors like it that begin as zeros, and maybe its "step"."""
        return ()

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        """The new parameter, by elementwise PyTorch code. It replaces what changes in `state`.

        It is given float32 for narrower types, and runs once for many parameters.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def add_param_group(self, param_group: Group) -> None:
        self.defaults = vars(self).pop("_own", {}) | self.defaults
        super().add_param_group(param_group)
        try:
            self._check(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A state from PyTorch's optimiser lacks our settings, which then stay as they are."""
        for old, new in zip(getattr(self, "param_groups", ()), state["param_groups"], strict=False):
            for name in ("max_grad_norm", "rounding", "seed"):
                new.setdefault(name, old[name])
        super().__setstate__(state)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            params, grads = self._checked_gradients()
            clips = grads and any(group["max_grad_norm"] is not None for group in self.param_groups)
            self.grad_norm = norm_of(params, grads) if clips else None
            self._run(self._members())
        return loss

    def _check(self, group: Group) -> None:
        name, rounding, most = type(self).__name__, group["rounding"], group["max_grad_norm"]
        if rounding not in ROUNDINGS:
            raise ValueError(f"{name}: rounding must be one of {ROUNDINGS}, got {rounding!r}")
        if most is not None and not (isinstance(most, int | float) and 0 < most <= math.inf):
            raise ValueError(f"{name}: max_grad_norm must be positive or None, got {most!r}")
        if type(group["seed"]) is not int:
            raise ValueError(f"{name}: seed must be an integer, got {group['seed']!r}")
        if group.get("differentiable"):
            raise ValueError(f"{name}: differentiable=True needs PyTorch's own optimiser")
        if rounding != "nearest" and any(p.dtype == torch.float16 for p in group["params"]):
            raise ValueError(f"{name}: rounding={rounding!r} is for bfloat16, and got float16")

    def _checked_gradients(self) -> tuple[list[Tensor], list[Any]]:
        name, params = type(self).__name__, []
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        for group in self.param_groups:
            self._check(group)
            counts = "step" in self.state_names(group) or group["rounding"] != "nearest"
            if is_captured and counts and not group.get("capturable"):
                raise RuntimeError(f"{name}: a CUDA graph needs capturable=True, to count steps")
            params += [param for param in group["params"] if param.grad is not None]
        grads = [param.grad for param in params]
        for grad in grads:
            if grad.layout != torch.strided:
                raise RuntimeError(f"{name}: takes no sparse gradient, got {grad.layout}")
        return params, grads

    def _members(self) -> list[_Members]:
        found, place = dict[Any, _Members](), 0
        for group in self.param_groups:
            plain, rounding = [*self.state_names(group)], group["rounding"]
            extra = ["step"] * ("step" not in plain) + ["compensation"] * (rounding == "kahan")
            for param in group["params"]:
                place += 1
                if (grad := param.grad) is None:
                    continue
                draws = rounding != "nearest" and param.dtype == torch.bfloat16
                names = plain + extra if draws else plain
                row = [param, grad, *self._state_of(param, names, group)]
                if type(param) not in PLAIN_TENSORS or param.is_complex():
                    row[1] = shards.placed_like(grad, param)
                    row = [*map(shards.local, row)]
                if draws:
                    row.append(key_of(group["seed"], place))
                key = id(group), param.device, not row[0].ndim, *[x.dtype for x in row]
                if key not in found:
                    found[key] = _Members(group, names + ["key"] * draws, [])
                found[key].rows.append(row)
        return [*found.values()]

    def _state_of(self, param: Tensor, names: Sequence[str], group: Group) -> list[Tensor]:
        state = self.state[param] if names else {}
        found = [*map(state.get, names)]
        if not any([x is None for x in found]):  # noqa: C419 - a list is the quicker
            return found  # type: ignore[return-value]
        has_begun = any(x is not None for x in found)
        for name in (name for name in names if state.get(name) is None):
            if name == "step":
                device = param.device if group.get("capturable") or group.get("fused") else "cpu"
                state[name] = torch.full((), has_begun, dtype=torch.float32, device=device)
            else:
                state[name] = torch.zeros_like(param)
        return [state[name] for name in names]

    def _run(self, all_members: Sequence[_Members]) -> None:
        calls = []
        for group, names, rows in all_members:
            columns = [*map(list, zip(*rows, strict=True))]
            state = dict(zip(names, columns[2:], strict=True))
            if steps := state.get("step"):
                _advance(steps)
            written = [column for name, column in state.items() if name not in ("step", "key")]
            norm = None if group["max_grad_norm"] is None else self.grad_norm
            norm = None if norm is None else norm.to(rows[0][0].device)
            calls.append(((self, group, names, norm, *columns), (columns[0], *written)))
        foreach_alike(_stepped, calls)


def _advance(steps: list[Tensor]) -> None:
    if steps[0].is_cpu:
        torch._foreach_add_(steps, _ONE, alpha=1.0)  # a number would be wrapped for each
    else:
        torch._foreach_add_(steps, 1)


@fuse
def _stepped(
    optimiser: Optimizer, group: Group, names: Sequence[str], norm: Tensor | None, *tensors: Tensor
) -> list[Tensor]:
    """The new parameter and state, of which the stores round what is not rounded yet."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    state = dict(zip(names, tensors[2:], strict=True))
    key = state.pop("key") + state["step"].long() if "key" in state else None
    param, grad, state = (
        tensors[0].to(wide),
        tensors[1].to(wide),
        {n: x.to(wide) for n, x in state.items()},
    )
    if norm is not None:
        grad = grad * scale_of(norm, group["max_grad_norm"])
    if is_compensated := "compensation" in state:
        param = param + state["compensation"]
    settings = {name: _as_scalar(value) for name, value in group.items() if name != "params"}
    param = optimiser.update(param, grad, state, settings)
    if is_compensated:
        exact, param = param, param.bfloat16().float()
        state["compensation"] = torch.where(param.isfinite(), exact - param, 0)
    results = [param, *(state[name] for name in names if name not in ("step", "key"))]
    if key is not None:
        results[is_compensated:] = stochastically(results[is_compensated:], key)
    return results


def _as_scalar(setting: Any) -> Any:
    if type(setting) is tuple:
        return (*map(_as_scalar, setting),)
    return setting.squeeze() if isinstance(setting, Tensor) and setting.ndim else setting

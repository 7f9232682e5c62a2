"""What every optimiser shares: its state, clipping, rounding, and the one launch of its rule."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..compat.tensors import foreach_add_
from ..compat.tracers import without_dynamo
from ..compiler.schedule.builder import PLAIN_TENSORS
from ..frontend.fuse import fuse
from ..frontend.lists import foreach_alike
from ..ops.publish import foreaches
from ..runtime.native.module import uninterrupted
from . import shards
from .clipping import norm_of, scale_of
from .rounding import key_of, stochastically

Group = dict[str, Any]
ROUNDINGS = "nearest", "stochastic", "kahan"
_ONE = torch.tensor(1.0, dtype=torch.float32, device="cpu")


class _Batch(NamedTuple):
    group: Group
    params: list[Tensor]
    grads: list[Tensor]
    places: list[int]  # of its parameters in the optimiser


class Optimizer(torch.optim.Optimizer):
    """A subclass gives `state_names` and `update`. Other arguments are its PyTorch base's.

    `max_grad_norm` scales the gradients as `clip_grad_norm_` would, without writing them.
    `rounding` is that of bfloat16 parameters and their state, and `seed` fixes its random bits.
    """

    grad_norm: Tensor | None = None  # before clipping, in the last step that clipped

    def __init__(
        self,
        params: ParamsT,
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
        """The new parameter, by plain PyTorch code. It replaces what changes in `state`.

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

    @without_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        uninterrupted(self._step)
        return loss

    @torch.no_grad()
    def _step(self) -> None:
        self._check_groups()
        batches, self.grad_norm = list(self._alike()), None
        if batches and any(group["max_grad_norm"] is not None for group in self.param_groups):
            params = [param for batch in batches for param in batch.params]
            shards.require_whole(type(self).__name__, params)
            self.grad_norm = norm_of(params, [grad for batch in batches for grad in batch.grads])
        foreach_alike(_stepped, [self._call(*batch) for batch in batches])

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

    def _check_groups(self) -> None:
        name = type(self).__name__
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        for group in self.param_groups:
            self._check(group)
            counts = "step" in self.state_names(group) or group["rounding"] != "nearest"
            if is_captured and counts and not group.get("capturable"):
                raise RuntimeError(f"{name}: a CUDA graph needs capturable=True, to count steps")

    def _alike(self) -> Iterator[_Batch]:
        """Parameters with gradients that one launch can take."""
        # Another's rule may ask for a shape, which the recorder does not see.
        by_shape, first = type(self).update.__module__ != f"{__package__}.rules", 1
        for group in self.param_groups:
            batches: dict[object, _Batch] = {}
            for place, param in enumerate(group["params"], first):
                if (grad := param.grad) is None:
                    continue
                if grad.layout is not torch.strided:
                    name = type(self).__name__
                    raise RuntimeError(f"{name}: takes no sparse gradient, got {grad.layout}")
                shape = param.shape
                like = shape if by_shape else (not shape, 0 in shape)
                kind = type(param), param.dtype, grad.dtype, param.device, like
                _, params, grads, places = batches.get(kind) or batches.setdefault(
                    kind, _Batch(group, [], [], [])
                )
                params.append(param)
                grads.append(grad)
                places.append(place)
            yield from batches.values()
            first += len(group["params"])

    def _call(
        self, group: Group, params: list[Tensor], grads: list[Tensor], places: list[int]
    ) -> Any:
        """The arguments of `_stepped`, and the lists that it writes."""
        names, rounding = list(self.state_names(group)), group["rounding"]
        is_random = rounding != "nearest" and params[0].dtype == torch.bfloat16
        if is_random:
            names += ["step"] * ("step" not in names) + ["compensation"] * (rounding == "kahan")
        state = self._state_of(params, names, group)
        columns: Any = [params, grads, *state.values()]
        if type(params[0]) not in PLAIN_TENSORS or params[0].is_complex():
            columns[1] = map(shards.placed_like, grads, params)
            columns = [list(map(shards.local, column)) for column in columns]
        written = [
            column for name, column in zip(names, columns[2:], strict=True) if name != "step"
        ]
        if "step" in state:
            _advance(state["step"])
        if is_random:
            names, columns = [*names, "key"], [*columns, [key_of(group["seed"], n) for n in places]]
        norm = None if group["max_grad_norm"] is None else self.grad_norm
        norm = None if norm is None else norm.to(params[0].device)
        settings = {name: _as_scalar(value) for name, value in group.items() if name != "params"}
        return (self, settings, names, norm, *columns), (columns[0], *written)

    def _state_of(
        self, params: list[Tensor], names: Sequence[str], group: Group
    ) -> dict[str, list[Tensor]]:
        states = list(map(self.state.__getitem__, params)) if names else []
        columns: dict[str, Any] = {name: [state.get(name) for state in states] for name in names}
        # PyTorch's own optimisers write None for a buffer that has not begun.
        if all(type(None) not in map(type, column) for column in columns.values()):
            return columns
        for param, state in zip(params, states, strict=True):
            if any(state.get(name) is None for name in names):
                self._fill_state(param, state, names, group)
        return {name: [state[name] for state in states] for name in names}

    def _fill_state(
        self, param: Tensor, state: dict[str, Tensor], names: Sequence[str], group: Group
    ) -> None:
        has_begun = any(state.get(name) is not None for name in names)
        for name in [name for name in names if state.get(name) is None]:
            if name == "step":
                device = param.device if group.get("capturable") or group.get("fused") else "cpu"
                state[name] = torch.full((), has_begun, dtype=torch.float32, device=device)
            else:
                state[name] = torch.zeros_like(param)


def _advance(steps: list[Tensor]) -> None:
    if steps[0].is_cpu:
        foreach_add_(steps, _ONE, alpha=1.0)  # a number would be wrapped for each
    else:
        foreaches["add_"]((steps, 1), ())


@fuse
def _stepped(
    optimiser: Optimizer, group: Group, names: Sequence[str], norm: Tensor | None, *tensors: Tensor
) -> list[Tensor]:
    """The new parameter and state, of which the stores round what is not rounded yet."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    state = dict(zip(names, tensors[2:], strict=True))
    key = state.pop("key") + state["step"].long() if "key" in state else None
    param, grad = tensors[0].to(wide), tensors[1].to(wide)
    state = {name: x.to(wide) for name, x in state.items()}
    if norm is not None:
        grad = grad * scale_of(norm, group["max_grad_norm"])
    if is_compensated := "compensation" in state:
        param = param + state["compensation"]
    param = optimiser.update(param, grad, state, group)
    if is_compensated:
        exact, param = param, param.bfloat16().float()
        state["compensation"] = torch.where(param.isfinite(), exact - param, 0)
    results = [param, *(state[name] for name in names if name not in ("step", "key"))]
    if key is not None:
        results[is_compensated:] = stochastically(results[is_compensated:], key)
    return results


def _as_scalar(setting: object) -> object:
    if type(setting) is tuple:
        return tuple(map(_as_scalar, setting))
    return setting.squeeze() if isinstance(setting, Tensor) and setting.ndim else setting

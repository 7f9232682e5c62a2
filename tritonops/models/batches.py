"""The calls that are deferred in one state of a thread, while a module runs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..compat.dispatcher import no_torch_function
from ..ir.tensors import TensorSpec
from ..passes.tape import name_of
from ..report import Tally
from ..runtime.draws import KEYS
from ..runtime.plan import Values
from ..runtime.torch_state import autocast_dtype, eager_state, in_forward_mode
from ..schedule.builder import PLAIN_TENSORS
from . import logits
from .deferred import Call, Deferred, real, results_of
from .groups import Group
from .outcomes import NotData, Outcome, Signature, encode, outcome_of
from .surroundings import Surroundings

GROUP_LIMIT = 64  # calls, so that a long recurrence repeats its kernels


class Batch:
    def __init__(self, tally: Tally) -> None:
        self.tally, self.surroundings = tally, Surroundings()
        self.may_defer = eager_state() is not None and not in_forward_mode()
        self.groups: dict[Group, None] = {}

    def note(self, func: Any, args: Values, kwargs: dict[str, Any], module: str) -> Any:
        """The call's deferred result, or `NotImplemented` if it must be made now."""
        tensors, numbers = list[Any](), list[float]()
        try:
            arguments = tuple(encode(x, tensors, numbers) for x in (*args, *kwargs.values()))
        except NotData:
            return NotImplemented
        is_matmul = func is functional.linear
        with no_torch_function():
            if (specs := self._specs(tensors, is_matmul)) is None:
                return NotImplemented
            grad = self.surroundings.is_grad_enabled
            signature = Signature(func, arguments, tuple(kwargs), grad, autocast_dtype())
            outcome = outcome_of(signature, numbers, specs, is_matmul)
        if isinstance(outcome, str):
            if outcome:
                self.tally.left[module, name_of(func).strip("_"), outcome] += 1
            return NotImplemented
        if outcome.same is not None:
            return tensors[outcome.same]
        if func is functional.cross_entropy and type(tensors[0]) is Deferred:
            loss = self._loss(args, kwargs, tensors)
            if loss is not None:
                self.tally.fused[module, "cross_entropy"] += 1
                return loss.to(outcome.results[0].dtype)
        with no_torch_function():
            results = self._defer(outcome, tensors, module)
        return results[0] if outcome.structure is None else outcome.structure.unflatten(results)

    def close(self) -> None:
        for group in [group for group in self.groups if not group.outlives_batch]:
            group.run()
        # Whatever runs later belongs to no checkpoint, and is kept alive by its results alone.
        self.groups, self.surroundings.hooks, self.surroundings.state = _Closed(), None, ()

    def _specs(self, tensors: list[Any], is_matmul: bool) -> Any:
        """None unless the tensors are plain, and some are floats or deferred."""
        specs, is_worthwhile = [], False
        for n, x in enumerate(tensors):
            if type(x) is Deferred and (is_matmul or not x.group or x.group.batch is not self):
                x = tensors[n] = real(x)
            if type(x) is Deferred and x.group:
                specs.append(x.source[0].outcome.results[x.source[1]])
                is_worthwhile = True
            elif type(x) in PLAIN_TENSORS and x.layout == torch.strided and not x.is_nested:
                specs.append(spec := TensorSpec.of(x))
                is_worthwhile = is_worthwhile or (spec.dtype.is_floating_point and bool(spec.shape))
            else:
                return None
        return tuple(specs) if is_worthwhile else None

    @staticmethod
    def _loss(args: Values, kwargs: dict[str, Any], tensors: Sequence[Any]) -> Tensor | None:
        if Deferred in [type(real(x)) for x in tensors[1:]] or type(tensors[0]) is not Deferred:
            return None
        return logits.loss_of(*args, **kwargs)

    def _defer(self, outcome: Outcome, tensors: list[Any], module: str) -> Sequence[Deferred]:
        shape = outcome.results[0].shape
        size, group = math.prod(shape), None
        for x in tensors:
            # What is about to be broadcast is stored, or it would be computed many times over.
            if type(x) is Deferred and x.group and shape:
                is_small = shape[-1] < x.group.size <= size // 2 and not outcome.is_view
                if is_small or len(x.group.calls) >= GROUP_LIMIT:
                    x.group.run()
        if outcome.draws:
            tensors.append(torch.randint(*KEYS, (), device=outcome.results[0].device))
        inputs = []
        for x in tensors:
            if type(x) is not Deferred or not x.group:
                inputs.append(x.value if type(x) is Deferred else x)
                continue
            inputs.append(x.source)
            group = group or x.group
            if x.group is not group:
                group.absorb(x.group)
        group = group or Group(self)
        self.groups[group] = None
        group.calls.append(call := Call(outcome, inputs, module))
        group.size = max(group.size, size, outcome.inputs[0].numel)
        return results_of(call, tensors, group)


class _Closed(dict[Group, None]):
    def __setitem__(self, group: Group, _: None) -> None:
        """Keeps nothing."""

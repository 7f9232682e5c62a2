"""A call that is deferred, and the tensor that stands for its result until it is made."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..compat.autograd import is_forward_grad_enabled, retains_graph
from ..compat.dispatcher import no_subclass_function, no_torch_function, pytree
from ..compat.tensors import holder_count, make_wrapper_subclass, swap_contents, version_of
from ..dispatch.stages import Edge
from ..passes.tracing import gradients
from .outcomes import Outcome
from .roles import Role, role
from .surroundings import unprofiled

Source = tuple["Call", int]  # one of a call's results
SECOND_BACKWARD = "Trying to backward through the graph a second time: use retain_graph=True"


class Call:
    __slots__ = "inputs", "is_made", "module", "outcome", "place", "results", "versions"

    def __init__(self, outcome: Outcome, inputs: list[Tensor | Source], module: str) -> None:
        self.outcome, self.inputs, self.module = outcome, inputs, module
        self.results: list[weakref.ref[Deferred]] = []
        self.place = 0  # in its group, once that runs
        self.versions: list[int] = []
        self.is_made = False

    @property
    def tensors(self) -> list[Any]:
        return [x for x in self.inputs if type(x) is not tuple]

    def require_unchanged(self) -> None:
        if self.versions and self.versions != [version_of(x) for x in self.tensors]:
            raise RuntimeError(
                f"fuse_model: a result of {self.module or 'the model'} was not stored, and what it "
                "is computed from has since been changed in place. Read it sooner, or name that "
                "module in exclude="
            )

    def values(self, known: dict["Call", list[Tensor]]) -> list[Tensor]:
        """Its inputs, by PyTorch."""
        self.require_unchanged()
        for x in self.inputs:
            if type(x) is tuple and x[0] not in known:
                known[x[0]] = x[0].outcome.play(x[0].values(known))
        return [known[x[0]][x[1]] if type(x) is tuple else x for x in self.inputs]  # type: ignore[misc]


class Deferred(Tensor):
    """It has its result's sizes, and turns into that result when anything needs its data.

    One that C++ holds just then cannot turn, and passes every call on to its `value` instead.
    """

    group: Any  # the calls that will be made with its own, or None once they are
    source: Source
    value: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Outside a model's forward, where only its logits are still deferred."""
        if args and type(first := args[0]) is Deferred and first.group:
            if func is Tensor.float:  # as mixed-precision trainers do to every output
                found = first.group.batch.note(func, args, kwargs or {}, first.source[0].module)
                return real(first).float() if found is NotImplemented else found
            if func is Tensor.register_hook and _only_tells_the_time(args[1]):
                hooks = vars(first).setdefault("hooks", OrderedDict())
                hooks[(handle := RemovableHandle(hooks)).id] = args[1]
                return handle
        if role(func) is not Role.QUESTION:
            args, kwargs = pytree.tree_map_only(Deferred, real, (args, kwargs))
        with no_subclass_function():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For C++ callers, such as TorchScript. `_Noted` gives the gradient."""

        def data(tensor: Deferred) -> Tensor:
            if tensor.group:
                tensor.group.run(may_turn=False)
            return tensor.value.detach()

        args, kwargs = pytree.tree_map_only(Deferred, data, (args, kwargs or {}))
        return func(*args, **kwargs)

    def become(self, result: Tensor, may_turn: bool) -> None:
        if self.group.outlives_batch and result.requires_grad:
            with unprofiled():  # the loss already points at this tensor's node
                result = Edge(self).holding(result)
        for hook in vars(self).pop("hooks", {}).values():
            result.register_hook(hook)
        self.source[0].is_made = True
        del self.group, self.source
        if may_turn and holder_count(self) == 1:
            with contextlib.suppress(RuntimeError):  # if C++ refers to either weakly
                swap_contents(self, result)
                self.__class__ = Tensor  # type: ignore[assignment]
                return
        self.group, self.value = None, result


def _only_tells_the_time(hook: Callable[..., object]) -> bool:
    """FSDP hooks every output, to learn when backward begins. It reads no gradient."""
    return str(getattr(hook, "func", hook).__module__).startswith("torch.distributed.fsdp")


def real(tensor: Any) -> Any:
    """The value itself, unless it is deferred."""
    if type(tensor) is Deferred and tensor.group:
        # An `autograd.Function` holds its inputs, and does not count among their users.
        tensor.group.run(is_forward_grad_enabled() or not tensor.group.surroundings.is_grad_enabled)
    if type(tensor) is not Deferred:
        return tensor
    with no_torch_function():
        return tensor if version_of(tensor) else tensor.value  # if written, it has its own history


def results_of(call: Call, tensors: Sequence[Tensor], group: Any) -> Sequence[Deferred]:
    if (
        any(spec.requires_grad for spec in call.outcome.results)
        and call.outcome.entry.is_grad_enabled
    ):
        call.versions = [version_of(x) for x in call.tensors if not x.is_inference()]
        with unprofiled():
            results = _noted(call, *tensors)
    else:
        results = _stand_ins(call.outcome)
    for n, result in enumerate(results):
        result.group, result.source = group, (call, n)
        call.results.append(weakref.ref(result))
    return results  # type: ignore[no-any-return]


def _stand_ins(outcome: Outcome) -> list[Any]:
    make = make_wrapper_subclass
    return [
        make(Deferred, shape, strides, dtype=dtype, device=device)
        for dtype, device, shape, strides, _ in outcome.results
    ]


def release(ctx: Any) -> Call | None:
    """A node's call, which it lets go of when autograd frees what other nodes saved."""
    call: Call | None = ctx.call
    if not retains_graph():
        ctx.call = None
    return call


class _Noted(torch.autograd.Function):
    """A deferred tensor's history, which goes when it turns. Logits keep theirs."""

    @staticmethod
    def forward(ctx: Any, call: Call, *_: Tensor) -> Any:
        ctx.call, results = call, _stand_ins(call.outcome)
        ctx.set_materialize_grads(False)
        if len(results) > 1:
            pairs = zip(results, call.outcome.results, strict=True)
            ctx.mark_non_differentiable(
                *[result for result, spec in pairs if not spec.requires_grad]
            )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        needs, is_differentiated = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        if all(grad is None for grad in grads):
            release(ctx)
            return (None,) * (1 + len(needs))
        call = release(ctx)
        if call is None:
            raise RuntimeError(SECOND_BACKWARD)
        with torch.enable_grad():
            inputs = [x.view_as(x) for x in call.values({})]
            results = call.outcome.play(inputs)
        wanted = [x for x, is_needed in zip(inputs, needs, strict=True) if is_needed]
        found = iter(gradients(results, grads, wanted, is_differentiated))
        return None, *[next(found) if is_needed else None for is_needed in needs]


_noted = _Noted.apply

"""Users' functions as PyTorch's tracers see them: `torch.ops.tritonops.elementwise`.

One custom op serves them all. It takes the function's key, and `kinds`, a letter for each argument
that says which list holds it.
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...compat.tracers import is_exporting, with_constant_result
from ...compiler.ir.formats import SCALAR_DTYPES
from ...compiler.ir.tensors import Constant, Input, Scalar, View
from ...compiler.schedule.builder import PLAIN_TENSORS, common_device
from ...refusals import OffDevice, Refusal
from ...runtime.plan import Values
from ...runtime.scalars import as_scalar
from .planner import UserFunction, Wanted

_versions: dict[str, UserFunction] = {}  # by key. An op has one for each state of its globals
_latest: dict[str, Callable[[], UserFunction]] = {}  # by name
_serials = itertools.count()
_ANONYMOUS = "<anonymous>"


def anonymous_name(user: UserFunction) -> str:
    return f"{_ANONYMOUS}{user.name}.{next(_serials)}"


def enrol(user: UserFunction, name: str, latest: Callable[[], UserFunction]) -> None:
    """`latest` gives the op's version for the present values of the globals that it reads."""
    # torch.compile's disk cache sees only the graph, so the graph has to change with the function.
    digests = [each.translation.digest for each in (user, user.backward) if each]
    recipe = repr((user.function.results, user.promotion, user.out_dtypes, digests))
    user.key = f"{name}@{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    _versions[user.key] = user
    _latest[name] = latest
    if user.backward:
        user.backward.key = user.key


@with_constant_result  # so it runs while Dynamo traces, and is not traced
def bring_up_to_date(name: str) -> str:
    return _latest[name]().key


def forward_of(key: str) -> UserFunction:
    """A program that was exported from another version of the function gets today's."""
    if key in _versions:
        return _versions[key]
    name = key.rpartition("@")[0]
    if name not in _latest:
        raise RuntimeError(
            f"no elementwise op is named {name!r}: import the module that defines it"
        )
    return _latest[name]()


def function_of(key: str, wanted: Sequence[int]) -> UserFunction:
    forward = forward_of(key)
    return forward.backward if wanted and forward.backward else forward


def fingerprint_of(key: str) -> tuple[object, ...]:
    """All of a user's op that a trace or a kernel can depend on."""
    user = forward_of(key)
    backward = user.backward and (user.backward.function, sorted(user.backward.differentiable))
    return user.name, user.function, user.promotion, user.out_dtypes, backward


def traced(user: UserFunction, args: Values, wanted: Wanted = ()) -> Values:
    if is_exporting() and user.key.startswith(_ANONYMOUS):
        raise RuntimeError(f"{user.name}: to export this op, give it a name: elementwise(name=...)")
    kinds, tensors, floats, ints = "", [], [], []
    for n, value in enumerate(args):
        if isinstance(value, torch.Tensor):
            kinds += "t"
            tensors.append(value)
        elif isinstance(value, (float, torch.SymFloat)):
            kinds += "f"
            floats.append(value)
        elif isinstance(value, (int, torch.SymInt)):
            kinds += "b" if isinstance(value, bool) else "i"
            ints.append(value + 0)
        elif (number := as_scalar(value)) is not None and not isinstance(number, complex):
            return traced(user, (*args[:n], number, *args[n + 1 :]), wanted)
        else:
            got = type(value).__name__
            raise TypeError(
                f"{user.name}: {user.labels[n]} must be a tensor or a real number, got {got}"
            )
    return tuple(
        torch.ops.tritonops.elementwise(user.key, list(wanted), kinds, tensors, floats, ints)
    )


def arguments(
    kinds: str, tensors: Sequence[Any], floats: Sequence[Any], ints: Sequence[Any]
) -> Values:
    integers = iter(ints)
    lists = {"t": iter(tensors), "f": iter(floats), "i": integers, "b": map(bool, integers)}
    return tuple(next(lists[kind]) for kind in kinds)


def refuse(user: UserFunction, args: Values, refusal: Refusal) -> RuntimeError:
    device = common_device(user.name, args)
    if refusal.kind is OffDevice:
        return RuntimeError(
            f"{user.name}: Triton cannot launch on {device.type} tensors. Move them to a GPU, "
            "or call tritonops.simulator.install() to run the kernel on the CPU"
        )
    return RuntimeError(f"{user.name}: not supported: {refusal.reason}")


@torch.library.custom_op("tritonops::elementwise", mutates_args=())
def elementwise(
    key: str,
    wanted: list[int],
    kinds: str,
    tensors: list[torch.Tensor],
    floats: list[float],
    ints: list[int],
) -> list[torch.Tensor]:
    plain = [t if type(t) in PLAIN_TENSORS else t.as_subclass(torch.Tensor) for t in tensors]
    user, args = function_of(key, wanted), arguments(kinds, plain, floats, ints)
    found = user.op.find(args, user.options(args, tuple(wanted)), False)
    if isinstance(found, Refusal):
        raise refuse(user, args, found)
    results = found(args)
    return list(results) if isinstance(results, tuple) else [results]


def guards(user: UserFunction, args: Sequence[Any]) -> list[Input]:
    """What promotion and layout depend on, for arguments that may be symbolic."""

    def guard(arg: Any) -> Input:
        if isinstance(arg, torch.Tensor):
            return View(-1, arg.dtype, tuple(arg.shape), arg.stride())
        return Scalar(-1, SCALAR_DTYPES.get(type(as_scalar(arg)), torch.int64))  # or a SymInt

    return [Constant(arg) if n in user.constants else guard(arg) for n, arg in enumerate(args)]


@elementwise.register_fake
def _(key: str, wanted: list[int], *lists: Any) -> list[torch.Tensor]:
    user, args = function_of(key, wanted), arguments(*lists)
    device = common_device(user.name, args)
    return [
        torch.empty_strided(view.shape, view.strides, dtype=dtype, device=device)
        for view, dtype, _ in user.results(guards(user, args), tuple(wanted))
    ]

"""Random ops, in terms of one that is a pure function of a key and each element's position.

So backward, another layout and a recomputation all get the same numbers, and no mask is stored.
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat.dispatcher import OpOverload
from ...dispatch.op import Op
from ...runtime.plan import Plan, Values
from ...strides import contiguous_strides
from ..codegen.scalars import random_half_word, random_word
from ..ir.operations import Arithmetic
from ..ir.scalar_function import ScalarFunction
from ..ir.tensors import LinearIndex
from ..schedule.builder import PlanBuilder
from ..schedule.pointwise import Output, pointwise_calls
from .checks import required

aten = torch.ops.aten
KEYS = 2**52, 2**53  # the range in which C++ makes them too
RANDOM_BITS = {32: ScalarFunction(random_word), 16: ScalarFunction(random_half_word)}  # by count
_PHILOX_BITS = 128  # in a block
MOST_IN_A_BLOCK = _PHILOX_BITS // min(RANDOM_BITS)  # elements


class _Sequence(NamedTuple):
    key: Tensor
    serials: Iterator[int]
    first_row: Tensor | None = None


_source = contextvars.ContextVar[_Sequence | None]("source", default=None)


def _plan(builder: PlanBuilder, width: int, *shape: int) -> Plan:
    out = builder.allocate(torch.int32, shape, contiguous_strides(shape))
    inputs = (
        builder.operand(0, "key"),
        builder.operand(1, "serial"),
        builder.operand(2, "first_block"),
        LinearIndex(0, out.strides),
    )
    calls = pointwise_calls(
        builder, RANDOM_BITS[width], inputs, [Output(out, out.dtype)], Arithmetic(torch.int64)
    )
    return builder.plan(calls, out)


def _off_device(values: Values, options: tuple[int, ...]) -> Tensor:
    width, *shape = options
    generator = torch.Generator(values[0].device).manual_seed(int(values[0]) + values[1])
    bounds = (-(2**31), 2**31) if width == 32 else (0, 2**width)
    return values[0].new_empty(shape, dtype=torch.int32).random_(*bounds, generator=generator)


_OP = Op("random_bits", _plan, _off_device)


@torch.library.custom_op("tritonops::random_bits", mutates_args=())
def random_bits(
    key: Tensor, serial: int, size: Sequence[int], width: int, first_block: Tensor | None
) -> Tensor:
    """`width` bits an element, from the start of the key's sequence or from a later block of it."""
    values = key, serial, 0 if first_block is None else first_block
    return _OP.untracked(values, (width, *size))


@random_bits.register_fake
def _(
    key: Tensor, serial: int, size: Sequence[int], width: int, first_block: Tensor | None
) -> Tensor:
    return key.new_empty(size, dtype=torch.int32)


@contextlib.contextmanager
def keyed_by(key: Tensor, first_row: Tensor | None = None) -> Iterator[None]:
    """In a block, the ops below share one key. Elsewhere each takes a new one.

    With `first_row`, their tensors are the rows of larger ones from that row on. The length of a
    row must then be a multiple of `MOST_IN_A_BLOCK`.
    """
    token = _source.set(_Sequence(key, itertools.count(), first_row))
    try:
        yield
    finally:
        _source.reset(token)


def _bits(like: Tensor, count: int) -> Tensor:
    """Integers below 2 ** count."""
    if count > 31:
        return _bits(like, count - 31).long() << 31 | _bits(like, 31)
    source = _source.get() or _Sequence(torch.randint(*KEYS, (), device=like.device), iter([0]))
    width, first_block = min(width for width in RANDOM_BITS if width >= count), None
    if source.first_row is not None:
        first_block = source.first_row * (like.shape[-1] // (_PHILOX_BITS // width))
    bits = random_bits(source.key, next(source.serials), like.shape, width, first_block)
    return bits if count == width else bits & (2**count - 1)


def _uniform(like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """With no more bits than the dtype holds, so that none rounds up to 1."""
    count = 1 - int(math.log2(torch.finfo(dtype).eps))
    return _bits(like, count).to(torch.promote_types(dtype, torch.float32)) * 2.0**-count


def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: object = None) -> Tensor:
    if generator is not None or not x.is_floating_point():
        return NotImplemented
    return aten.copy(x, _uniform(x, x.dtype) * (high - low) + low)


def _above_zero(like: Tensor) -> Tensor:
    """Uniform in (0, 1], for a logarithm."""
    return 1 - _uniform(like, torch.promote_types(like.dtype, torch.float32))


def normal(x: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: object = None) -> Tensor:
    """By Box and Muller's method."""
    if generator is not None or not x.is_floating_point() or std < 0:
        return NotImplemented
    radius, turn = (-2 * _above_zero(x).log()).sqrt(), 2 * math.pi * (_above_zero(x) - 0.5)
    return aten.copy(x, radius * turn.cos() * std + mean)


def bernoulli(x: Tensor, p: Tensor | float | None = None, *, generator: object = None) -> Tensor:
    chance = x if p is None else p
    if generator is not None or not (isinstance(chance, Tensor) or 0 <= chance <= 1):
        return NotImplemented
    if isinstance(chance, Tensor):
        chance = required(chance, (chance >= 0) & (chance <= 1), "p must be between 0 and 1")
    return aten.copy(x, _uniform(x) < chance)


def in_place(decomposition: Callable[..., object], *defaults: object) -> Callable[..., object]:
    def write(x: Tensor, *args: object, **kwargs: object) -> object:
        result = decomposition(x, *(args or defaults), **kwargs)
        return x.copy_(result) if isinstance(result, Tensor) else NotImplemented

    return write


def _kept(x: Tensor, rate: Tensor) -> Tensor:
    """For a 16-bit tensor the rate is rounded to 16 bits too, which halves the calls of Philox."""
    if x.itemsize > 2:
        return _uniform(x) >= rate
    return _bits(x, 16) >= (rate * 2**16).round().int()


def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _kept(x, torch.scalar_tensor(p, dtype=torch.float32, device=x.device))
    return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept


DECOMPOSITIONS: dict[OpOverload, Callable[..., object]] = {
    aten.uniform.default: uniform,
    aten.uniform_.default: in_place(uniform),
    aten.rand_like.default: lambda x, **options: uniform(torch.empty_like(x, **options)),
    aten.rand.default: lambda size, **options: uniform(torch.empty(size, **options)),
    aten.normal_functional.default: normal,
    aten.normal_.default: in_place(normal),
    aten.randn_like.default: lambda x, **options: normal(torch.empty_like(x, **options)),
    aten.randn.default: lambda size, **options: normal(torch.empty(size, **options)),
    **dict.fromkeys([aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor], bernoulli),
    **dict.fromkeys([aten.bernoulli_.float, aten.bernoulli_.Tensor], in_place(bernoulli, 0.5)),
    aten.native_dropout.default: native_dropout,
}


def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """The kernel works the scale out, so that one serves every rate, with the same mask."""
    wide = torch.promote_types(x.dtype, torch.float32)
    rate = torch.scalar_tensor(p, dtype=wide, device=x.device)
    scale = torch.where(rate < 1, (1 - rate).reciprocal(), 0)
    factors = torch.where(_kept(x, rate.float()), scale, 0)
    return (x * factors).to(x.dtype)

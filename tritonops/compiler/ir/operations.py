"""A scalar function as a kernel applies it: with the casts of its inputs and of its result."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import triton.language as tl

from ...refusals import Unsupported
from ...sizes import pinned
from .formats import FORMATS, Format
from .promotion import ROUNDED, is_narrow
from .scalar_function import ScalarFunction
from .tensors import Constant, Input, Scalar, View


class Arithmetic(NamedTuple):
    """How inputs reach the function."""

    dtype: torch.dtype
    # What is first rounded to a narrow `dtype`. Most ops spare what comes from the host.
    rounds: Literal["nothing", "tensors", "everything"] = "tensors"
    counts_bools: bool = False  # as integers, since one bit wraps where True + True is True
    promotes: bool = True  # tensors to `dtype`. Otherwise only Python's floats take it

    @classmethod
    def of(cls, common: torch.dtype, promotion: str, counts_bools: bool) -> "Arithmetic":
        rounds_scalars = promotion in ("bool", ROUNDED)
        return cls(
            common, "everything" if rounds_scalars else "tensors", counts_bools, promotion != "none"
        )

    def of_operand(self, operand: View | Scalar) -> "Arithmetic":
        is_float = isinstance(operand, Scalar) and not operand.is_tensor
        if self.promotes or (is_float and operand.dtype.is_floating_point):
            return self
        return Arithmetic(operand.dtype, counts_bools=self.counts_bools)

    @property
    def format(self) -> Format:
        if self.dtype not in FORMATS:
            raise Unsupported(f"{self.dtype} result")
        is_counted = self.counts_bools and self.dtype == torch.bool
        return replace(FORMATS[torch.bool], compute=tl.int32) if is_counted else FORMATS[self.dtype]

    def rounding(self, operand: View | Scalar) -> Format | None:
        if operand.dtype in (self.dtype, torch.bool) and isinstance(operand, View):
            return None
        is_tensor = isinstance(operand, View)
        is_rounded = self.rounds == "everything" or (self.rounds == "tensors" and is_tensor)
        is_coarse = self.dtype == torch.bool or (is_narrow(self.dtype) and is_rounded)
        return FORMATS[self.dtype] if is_coarse else None


class Cast(NamedTuple):
    """What becomes of an operand on its way into a function."""

    dtype: torch.dtype
    format: Format
    rounded_to: Format | None = None

    @classmethod
    def to(cls, dtype: torch.dtype) -> "Cast":
        return cls(dtype, FORMATS[dtype])


@dataclass(frozen=True, eq=False)
class ScalarOperation:
    """Equal ones are the same object, which makes them quick to compare."""

    function: ScalarFunction
    parameters: tuple[Cast | Constant, ...]
    dtype: torch.dtype
    result: int  # which of the function's
    is_rounded: bool  # to `dtype`. Otherwise a narrow float stays in float32

    @property
    def name(self) -> str:
        return str(self.function.python.__name__)

    @property
    def casts(self) -> list[Cast]:
        return [parameter for parameter in self.parameters if isinstance(parameter, Cast)]


_operations: dict[Hashable, ScalarOperation] = {}


def operation(
    function: ScalarFunction,
    parameters: Sequence[Cast | Constant],
    dtype: torch.dtype,
    result: int = 0,
    is_rounded: bool = False,
) -> ScalarOperation:
    # It is kept for later plans, so no constant may belong to this one's sizes.
    parameters = [pinned(x) if isinstance(x, Constant) else x for x in parameters]
    # By their text, since 1 is not True and a list has no hash.
    known = tuple(repr(x.value) if isinstance(x, Constant) else x for x in parameters)
    new = ScalarOperation(function, tuple(parameters), dtype, result, is_rounded)
    return _operations.setdefault((function, known, dtype, result, is_rounded), new)


def cast_of(operand: Input, arithmetic: Arithmetic) -> Cast | Constant:
    if isinstance(operand, Constant):
        return operand
    own = arithmetic.of_operand(operand)
    return Cast(own.dtype, own.format, own.rounding(operand))

"""All that decides a kernel's machine code."""

import re
from dataclasses import dataclass

from ..ir.body import Body
from ..ir.tensors import Parameter
from .source import Arguments, Function, Source

NAMED_OPS = 4  # in a kernel's name, which profilers show


class Code:
    """A kernel's text, yet to be written. Each subclass is frozen, and holds what is compiled in.

    The first line of a subclass's docstring becomes the kernel's.
    """

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def ops(self) -> list[str]:
        """The names of what it computes."""
        return [self.name]

    @property
    def contracts(self) -> bool:
        """Whether `a * b + c` may become one multiply-add, which rounds once."""
        return True

    @property
    def asserts(self) -> bool:
        return False

    def write(self, arguments: Arguments) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Variant:
    """It is launched as `kernel(*operands, *geometry)`."""

    code: Code
    operands: tuple[Parameter, ...]
    geometry: tuple[str, ...]  # the integers' types
    warps: int
    registers: int | None = None  # that a thread may have at most, on NVIDIA

    @property
    def argument_types(self) -> tuple[str | tuple[str, ...], ...]:
        return *(operand.type for operand in self.operands), *self.geometry

    def function(self) -> Function:
        source = Source()
        source.name(self.code.name)  # or a callee of the same name would hide behind the kernel
        arguments = Arguments(source, self.operands, int(self.geometry[0][1:]))
        self.code.write(arguments)
        doc = str(type(self.code).__doc__).splitlines()[0]
        return source.function(self.code.name, arguments.names(len(self.geometry)), doc)


def kernel_name(kind: str, body: Body) -> str:
    ops = list(dict.fromkeys(body.ops))[:NAMED_OPS] or ["copy"]
    return re.sub(r"[^a-zA-Z0-9]+", "_", "_".join([kind, *ops]))

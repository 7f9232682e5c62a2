"""The steps that every kind of kernel writes alike: constants, scalars and scalar functions."""

from collections.abc import Sequence

from ..ir.formats import FORMATS, SCALAR_DTYPES
from ..ir.kernel import Immediate
from ..ir.operations import ScalarOperation
from ..ir.tensors import Argument, Constant
from .casts import cast, scalar_parameter
from .inlining import Parts, applied
from .source import Arguments, Source
from .values import Value


def named(source: Source, value: Parts, name: str) -> Parts:
    suffixes = ("",) if len(value) == 1 else ("_real", "_imag")
    return tuple(x.named(source, name + suffix) for x, suffix in zip(value, suffixes, strict=True))


def immediate(step: Immediate) -> Parts:
    return (Value.full(step.value, FORMATS[SCALAR_DTYPES[type(step.value)]].compute),)


def scalar(arguments: Arguments, argument: Argument) -> Parts:
    name = arguments.operand(argument.operand, "scalar")
    return scalar_parameter(name, arguments.type_of(argument.operand))


def inputs_of(
    source: Source, operation: ScalarOperation, operands: Sequence[Parts]
) -> list[object]:
    """What its function is given: each operand after its cast, and the constants."""
    inputs, remaining = list[object](), iter(operands)
    for parameter in operation.parameters:
        if isinstance(parameter, Constant):
            inputs.append(parameter.value)
        else:
            value = cast(source, next(remaining), parameter.rounded_to, parameter.format)
            inputs.append(value if len(value) == 2 else value[0])
    return inputs


def computed(source: Source, operation: ScalarOperation, operands: Sequence[Parts]) -> Parts:
    format = FORMATS[operation.dtype]
    results = applied(source, operation.function, inputs_of(source, operation, operands))
    rounded_to = format if operation.is_rounded else None
    value = cast(source, results[operation.result], rounded_to, format)
    return named(source, value, "cast" if operation.name == "identity" else operation.name)

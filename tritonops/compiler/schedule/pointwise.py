"""Launches of pointwise kernels."""

import ast
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...runtime.device import sizes_of
from ...runtime.scalars import as_scalar
from ...runtime.torch_state import unobserved
from ...strides import broadcast_shapes, result_strides
from ..codegen.pointwise import Pointwise
from ..codegen.scalars import IDENTITY
from ..ir.body import Body, BodyInstruction, Fetch, Put
from ..ir.formats import FORMATS, Format
from ..ir.kernel import Compute
from ..ir.operations import Arithmetic, Cast, cast_of, operation
from ..ir.scalar_function import ScalarFunction
from ..ir.tensors import Argument, Constant, Input, LinearIndex, Scalar, View
from ..ir.tiles import Grid, Stream, Tiling
from .builder import KernelCall, PlanBuilder
from .rewrites.idle import idle_condition
from .tiles import tiling as rules
from .tiles.awkward import lay_out_awkward
from .tiles.tiling import arrange, lay_out

Limit = tuple[Stream, int]  # elements are left out where a coordinate reaches a bound


class Output(NamedTuple):
    view: View
    dtype: torch.dtype  # of the result, which is rounded to this before it is cast to the view's
    result: int = 0  # which of a function's, or of a kernel's steps


def result_layout(
    name: str, operands: Sequence[View | Scalar]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    try:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError as error:
        raise RuntimeError(f"{name}: {error}") from None
    return shape, result_strides(*((operand.shape, operand.strides) for operand in operands))


def require_fits(name: str, value: object, dtype: torch.dtype) -> None:
    """Refuse a number that `dtype` cannot hold, as PyTorch does for a fill."""
    if (number := as_scalar(value)) is not None:
        with unobserved():
            try:
                torch.full((), number, dtype=dtype, device="cpu")
            except RuntimeError as error:
                raise RuntimeError(f"{name}: {number}: {error}") from None


def pointwise_calls(
    builder: PlanBuilder,
    function: ScalarFunction,
    inputs: Sequence[Input | LinearIndex],
    outputs: Sequence[Output],
    arithmetic: Arithmetic,
    limit: Limit | None = None,
) -> list[KernelCall]:
    """Of one op."""
    parameters = [
        Cast.to(torch.int64) if isinstance(x, LinearIndex) else cast_of(x, arithmetic)
        for x in inputs
    ]
    operands = [x for x in inputs if not isinstance(x, Constant)]
    calls = [
        Compute(operation(function, parameters, dtype, result), tuple(range(len(operands))))
        for _, dtype, result in outputs
    ]
    stored = [output._replace(result=n) for n, output in enumerate(outputs, len(operands))]
    return tiled_calls(builder, [*operands, *calls], stored, limit, is_one_op=True)


def tiled_calls(
    builder: PlanBuilder,
    steps: Sequence[View | Scalar | LinearIndex | BodyInstruction],
    outputs: Sequence[Output],
    limit: Limit | None = None,
    is_one_op: bool = False,
) -> list[KernelCall]:
    """The launch, if any element exists. Each input among the steps becomes a `Fetch`."""
    written = [output.view for output in outputs]
    shape = written[0].shape
    if not math.prod(shape):
        return []
    read = {n: x.expand(shape) for n, x in enumerate(steps) if isinstance(x, View)}
    for n, view in enumerate(written):
        for other in written[:n]:
            builder.keep_apart(view, other)
        for other in read.values():
            builder.keep_apart(view, other, may_coincide=True)

    walked = {n: view.stream() for n, view in read.items() if _moves(view)}
    walked |= {n: x.stream() for n, x in enumerate(steps) if isinstance(x, LinearIndex)}
    streams = [*(view.stream() for view in written), *walked.values()]
    functions = [x.operation.function for x in steps if isinstance(x, Compute)]
    tiling, grid = _tiled(builder, shape, streams, limit, functions)

    walks = {n: walk for walk, n in enumerate(walked, len(written))}
    operands = [view.operand(tiling.walks[n]) for n, view in enumerate(written)]
    views, body = dict(enumerate(written)), list[BodyInstruction]()
    for n, step in enumerate(steps):
        if isinstance(step, LinearIndex):
            step = Fetch(Argument(-1, None, walks[n]))
        elif isinstance(step, Scalar):
            format = _format_wanted(steps, n) if is_one_op else FORMATS[step.dtype]
            operands.append(builder.scalar(step, format))
            step = Fetch(Argument(len(operands) - 1))
        elif isinstance(step, View):
            views[len(operands)] = read[n]
            operands.append(step.operand(tiling.walks[walks[n]] if n in walks else None))
            step = Fetch(Argument.of(step, len(operands) - 1, walks.get(n)))
        body.append(step)
    puts = tuple(
        Put(Argument.of(view, n, n, None if dtype == view.dtype else FORMATS[dtype]), result)
        for n, (view, dtype, result) in enumerate(outputs)
    )
    inputs = {*range(len(builder.values)), *(view.value_index for view in read.values())}
    may_be_read = len(written) > 1 and any(view.value_index in inputs for view in written)
    idle_if = None
    if not is_one_op and math.prod(shape) > 1 and all(x.dtype == x.view.dtype for x in outputs):
        idle_if = idle_condition(steps, {output.view: output.result for output in outputs})
    code = Pointwise(Body(tuple(body), puts, may_be_read), tiling, is_one_op, idle_if)
    return [KernelCall(code, grid, operands, views, len(written))]


def _format_wanted(steps: Sequence[object], n: int) -> Format:
    """In which the one op that is the last step takes its n-th operand."""
    call = steps[-1]
    assert isinstance(call, Compute)
    return call.operation.casts[n].format


def _tiled(
    builder: PlanBuilder,
    shape: tuple[int, ...],
    streams: Sequence[Stream],
    limit: Limit | None,
    functions: Sequence[ScalarFunction],
) -> tuple[Tiling, Grid]:
    warp = sizes_of(builder.device).warp
    # A list's program has a table to read, and more kinds of tile would be more launches.
    is_alone = not builder.is_list
    most_elements = _most_elements(functions, len(streams)) if is_alone else None
    if limit:
        return lay_out(arrange(shape, [*streams, limit[0]], limit[1]), warp, 1, most_elements)
    space, has_places = arrange(shape, streams), any(stream.is_position for stream in streams)
    awkward = is_alone and not has_places and lay_out_awkward(space, warp)
    return awkward or lay_out(space, warp, None, most_elements)


def _most_elements(functions: Sequence[ScalarFunction], stream_count: int) -> int | None:
    """The most elements for one thread. A loop's state takes many registers for each."""
    heavy = [function for function in functions if function.weight > 1]
    if any(ast.While in function.operators for function in heavy):
        return 1
    is_heavy = heavy or stream_count > rules.RULES.light_operands
    return rules.RULES.heavy_elements if is_heavy else None


def _moves(view: View) -> bool:
    """Whether a view needs a walk. A lone element walks too, and so shares the dense kernel."""
    steps = zip(view.shape, view.strides, strict=True)
    is_lone = math.prod(view.shape) == 1
    return is_lone or view.start > 0 or any(size > 1 and stride for size, stride in steps)


def warn_if_lossy(name: str, source: torch.dtype, target: torch.dtype) -> None:
    if source.is_complex and not target.is_complex and target != torch.bool:
        message = f"{name}: casting complex values to real discards the imaginary part"
        warnings.warn(message, stacklevel=2)


def copy_calls(
    builder: PlanBuilder,
    target: View,
    source: View | Scalar,
    limit: Limit | None = None,
) -> list[KernelCall]:
    """Assign `source`, which broadcasts to `target`, with a cast."""
    warn_if_lossy(builder.name, source.dtype, target.dtype)
    if isinstance(source, View) and source.is_stored_like(target):
        source, target = source.as_bits(), target.as_bits()  # keeps NaN payloads, and shares code
    arithmetic = Arithmetic(source.dtype if isinstance(source, View) else target.dtype)
    return pointwise_calls(
        builder, IDENTITY, [source], [Output(target, target.dtype)], arithmetic, limit
    )

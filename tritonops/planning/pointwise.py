"""Plan launches of the generic kernel."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import triton.language as tl

from ..kernels.pointwise import pointwise
from ..kernels.scalars import identity
from ..layout import tiling as rules
from ..layout.awkward import lay_out_awkward
from ..layout.tiling import Stream, arrange, lay_out
from ..runtime.device import warp_size
from ..runtime.numbers import as_number
from ..runtime.torch_state import unobserved
from ..strides import broadcast_shapes, result_strides
from .builder import PlanBuilder, Work
from .formats import FORMATS, Format, format_of
from .operands import Constant, Number, Place, Spec, View
from .promotion import ROUNDED, is_narrow
from .refusals import Unsupported
from .scalar_function import ScalarFunction

Input = View | Number | Constant


@dataclass(frozen=True)
class Job:
    """What is compiled in about one use of a scalar function."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    is_complex: bool
    results: int  # how many values the function returns
    kept: tuple[int, ...]  # which of them each output takes
    needs_barrier: bool
    fingerprint: str


class Output(NamedTuple):
    view: View
    dtype: torch.dtype  # of the result, which is rounded to this before it is cast to the view's
    result: int = 0


class Arithmetic(NamedTuple):
    """How inputs reach the function."""

    dtype: torch.dtype
    # What is first rounded to a narrow `dtype`. Most ops spare what comes from the host.
    rounds: Literal["nothing", "tensors", "everything"] = "tensors"
    counts_bools: bool = False  # as integers, since one bit wraps where True + True is True
    promotes: bool = True  # tensors to `dtype`. Otherwise only Python's floats take it

    @classmethod
    def of(cls, common: torch.dtype, promotion: str, counts_bools: bool) -> "Arithmetic":
        rounds_numbers = promotion in ("bool", ROUNDED)
        rounds: Any = "everything" if rounds_numbers else "tensors"
        return cls(common, rounds, counts_bools, promotion != "none")

    def of_operand(self, operand: View | Number) -> "Arithmetic":
        is_float = isinstance(operand, Number) and not operand.is_tensor
        if self.promotes or (is_float and operand.dtype.is_floating_point):
            return self
        return Arithmetic(operand.dtype, counts_bools=self.counts_bools)

    @property
    def format(self) -> Format:
        if self.dtype not in FORMATS:
            raise Unsupported(f"{self.dtype} result")
        is_counted = self.counts_bools and self.dtype == torch.bool
        return (
            replace(FORMATS[torch.bool], compute=tl.int32) if is_counted else format_of(self.dtype)
        )

    def rounding(self, operand: View | Number) -> Format | None:
        if operand.dtype in (self.dtype, torch.bool) and isinstance(operand, View):
            return None
        is_tensor = isinstance(operand, View)
        is_rounded = self.rounds == "everything" or (self.rounds == "tensors" and is_tensor)
        is_coarse = self.dtype == torch.bool or (is_narrow(self.dtype) and is_rounded)
        return format_of(self.dtype) if is_coarse else None


def result_layout(
    name: str, operands: Sequence[View | Number]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    try:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError as error:
        raise RuntimeError(f"{name}: {error}") from None
    return shape, result_strides(*((operand.shape, operand.strides) for operand in operands))


def require_fits(name: str, value: object, dtype: torch.dtype) -> None:
    """Refuse a number that `dtype` cannot hold, as PyTorch does for a fill."""
    if (number := as_number(value)) is not None:
        with unobserved():
            try:
                torch.full((), number, dtype=dtype, device="cpu")
            except RuntimeError as error:
                raise RuntimeError(f"{name}: {number}: {error}") from None


def pointwise_work(
    builder: PlanBuilder,
    function: ScalarFunction,
    inputs: Sequence[Input | Place],
    outputs: Sequence[Output],
    arithmetic: Arithmetic | None,
    limit: tuple[Stream, int] | None = None,
) -> list[Work]:
    """The launch, if any element exists. `limit` leaves out those where a coordinate reaches it.

    With no `arithmetic`, each input keeps its own type.
    """
    written = [output.view for output in outputs]
    shape = written[0].shape
    if not math.prod(shape):
        return []
    read = {n: x.expand(shape) for n, x in enumerate(inputs) if isinstance(x, View)}
    for n, view in enumerate(written):
        for other in written[:n]:
            builder.keep_apart(view, other)
        for other in read.values():
            builder.keep_apart(view, other, may_coincide=True)

    walked = [n for n, view in read.items() if _moves(view)]
    places = {n: x for n, x in enumerate(inputs) if isinstance(x, Place)}
    streams = [x.stream() for x in (*written, *(read[n] for n in walked), *places.values())]  # type: ignore[attr-defined]
    walked += places
    space = arrange(shape, [*streams, limit[0]], limit[1]) if limit else arrange(shape, streams)
    warp, is_alone = warp_size(builder.device), not builder.is_list
    # A list's program has a table to read, and more kinds of tile would be more launches.
    awkward = is_alone and not limit and not places and lay_out_awkward(space, warp)
    is_heavy = is_alone and (function.weight > 1 or len(streams) > rules.RULES.light_operands)
    tiling, grid = awkward or lay_out(space, warp, 1 if limit else None, is_heavy)

    operands = [view.operand(tiling.walks[n]) for n, view in enumerate(written)]
    specs: list[Spec] = []
    views = dict(enumerate(written))
    for n, operand in enumerate(inputs):
        if isinstance(operand, Constant):
            continue
        if isinstance(operand, Place):
            specs.append(
                Spec(-1, None, len(written) + walked.index(n), arrives_as=FORMATS[torch.int64])
            )
            continue
        own = arithmetic.of_operand(operand) if arithmetic else Arithmetic(operand.dtype)
        if isinstance(operand, Number):
            specs.append(Spec(len(operands)))
            operands.append(builder.scalar(operand, own.format))
        else:
            walk = len(written) + walked.index(n) if n in walked else None
            views[len(operands)] = read[n]
            specs.append(Spec.of(operand, len(operands), walk))
            operands.append(operand.operand(None if walk is None else tiling.walks[walk]))
        specs[-1] = replace(specs[-1], rounded_to=own.rounding(operand), arrives_as=own.format)
    constants = {n: x.value for n, x in enumerate(inputs) if isinstance(x, Constant)}
    job = Job(
        tuple(specs),
        tuple(
            Spec.of(view, n, n, None if dtype == view.dtype else format_of(dtype))
            for n, (view, dtype, _) in enumerate(outputs)
        ),
        arithmetic is not None and arithmetic.dtype.is_complex,
        function.results,
        tuple(output.result for output in outputs),
        # An output may be stored by one thread while another has yet to load that element.
        len(written) > 1 and any(view.value_index < len(builder.values) for view in written),
        function.fingerprint + repr(constants),
    )
    compiled_in = function.given(constants), job, tiling
    return [Work(pointwise, compiled_in, grid, operands, views, len(written), function.contracts)]


def _moves(view: View) -> bool:
    """Whether a view needs a walk. A lone element walks too, and so shares the dense kernel."""
    steps = zip(view.shape, view.strides, strict=True)
    is_lone = math.prod(view.shape) == 1
    return is_lone or view.start > 0 or any(size > 1 and stride for size, stride in steps)


IDENTITY = ScalarFunction(identity)


def warn_if_lossy(name: str, source: torch.dtype, target: torch.dtype) -> None:
    if source.is_complex and not target.is_complex and target != torch.bool:
        message = f"{name}: casting complex values to real discards the imaginary part"
        warnings.warn(message, stacklevel=2)


def copy_work(
    builder: PlanBuilder,
    target: View,
    source: View | Number,
    limit: tuple[Stream, int] | None = None,
) -> list[Work]:
    """Assign `source`, which broadcasts to `target`, with a cast."""
    warn_if_lossy(builder.name, source.dtype, target.dtype)
    if isinstance(source, View) and source.is_stored_like(target):
        source, target = source.as_bits(), target.as_bits()  # keeps NaN payloads, and shares code
    arithmetic = Arithmetic(source.dtype if isinstance(source, View) else target.dtype)
    return pointwise_work(
        builder, IDENTITY, [source], [Output(target, target.dtype)], arithmetic, limit
    )

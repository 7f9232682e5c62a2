"""The IR for each op that does not decompose. A rule takes the call's site, then its arguments."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, fx

from ....compat.dispatcher import OpOverload, schema_of
from ....ops.elementwise import custom_op
from ....ops.publish import op_of
from ....refusals import require
from ...codegen.conversions import reinterpret
from ...codegen.scalars import IDENTITY
from ...ir import graph as g
from ...ir import views
from ...ir.formats import FORMATS
from ...ir.operations import Arithmetic
from ...ir.promotion import is_narrow
from ...ir.scalar_function import ScalarFunction
from ...ir.tensors import Constant, Input, View
from ..checks import OUT_OF_RANGE
from ..decompositions.indexing import ASSIGNED
from ..randomness import RANDOM_BITS
from .builder import GraphBuilder, NotFusable, Operand

aten = torch.ops.aten
RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
# What each fills with. Derivatives make constants by empty and fill.
_FILLS = {"zero": 0, "zeros": 0, "empty": 0, "ones": 1}
_FILLED_WITH_LAST = {"full", "fill", "scalar_tensor"}
_EXPLICIT_CASTS = {"to", "_to_copy", "type_as"}
_HAVE_ATOMICS = torch.int32, torch.int64, torch.float32, torch.float64
_REINTERPRET = ScalarFunction(reinterpret)

Lowered = Operand | list[View]
Dims = int | Sequence[int] | None
SizeArgument = int | fx.Node
_Rule = TypeVar("_Rule", bound=Callable[..., Lowered])
_rules: dict[object, Callable[..., Lowered]] = {}


@dataclass
class LoweringContext:
    graph: GraphBuilder
    node: fx.Node
    function_name: str
    read: Callable[[object], Operand]
    size_argument: Callable[[fx.Node], g.Load]

    @property
    def examples(self) -> Sequence[Tensor]:
        """Of its results."""
        value = self.node.meta["val"]
        return [value] if isinstance(value, Tensor) else list(value)

    @property
    def example(self) -> Tensor:
        return self.examples[-1]

    def add(self, node: g.Node) -> View:
        return self.graph.add_tensor(node, self.example)

    def tensor(self, argument: fx.Node) -> View:
        view = self.read(argument)
        assert isinstance(view, View)
        return view

    def size(self, size: SizeArgument) -> g.Size:
        return self.size_argument(size) if isinstance(size, fx.Node) else size

    def sizes(self, sizes: Sequence[SizeArgument]) -> tuple[g.Size, ...]:
        return tuple(map(self.size, sizes))

    def message(self, text: str = OUT_OF_RANGE) -> str:
        """It goes into assembly, so all but plain characters are left out of names."""
        op = (
            self.node.meta.get("function")
            or self.node.meta.get("original_aten")
            or self.node.target
        )
        names = self.function_name, str(op).removeprefix("aten.").partition(".")[0]
        words = [re.sub(r"[^a-zA-Z0-9_]", "", name).strip("_") for name in names]
        return ": ".join([*filter(None, words), re.sub(r"[^a-zA-Z0-9_ #]", "", text)])


def _lowers(*overloads: object, **fixed: object) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _rules.update(dict.fromkeys(overloads, functools.partial(rule, **fixed)))
        return rule

    return register


def lowered(site: LoweringContext) -> Lowered:
    node, target = site.node, site.node.target
    if node.op == "get_attr":
        return _constant(site)
    if target in _rules:
        return _rules[target](site, *node.args, **node.kwargs)
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        raise NotFusable(str(target))
    name = schema_of(target).name.removeprefix("aten::")
    kind = name.removeprefix("new_").removesuffix("_like").removesuffix("_")
    if kind in _FILLS or kind in _FILLED_WITH_LAST:
        return _fill(site, name, kind, *node.args, **node.kwargs)  # type: ignore[arg-type]
    return _pointwise(site, target)


# Pointwise ops


def _pointwise(site: LoweringContext, overload: OpOverload) -> Lowered:
    op = op_of(overload)
    if op is None or "out" in op.signature.parameters:
        raise NotFusable(str(overload))
    formula, given = op.formula, op.signature.bind(*site.node.args, **site.node.kwargs).arguments
    named: dict[str, Input] = {}
    for name in formula.parameters:
        value = given[name] if name in given else op.default(name)
        named[name] = formula.constant(name, value) or site.read(value)
        if isinstance(named[name], Constant) and isinstance(value, fx.Node) and name[0] != "_":
            raise NotFusable(f"{overload} with a variable {name}")
    common, promotion = formula.common_dtype(named)
    if site.examples[0].is_floating_point() and not op.in_place:
        common = site.examples[0].dtype
    has_steps = Constant("floor") in named.values() or Constant("trunc") in named.values()
    must_fall_alike = promotion == "bool" or formula.jumps or has_steps
    for name, x in named.items():
        x = site.graph.rounded(x) if must_fall_alike and isinstance(x, View) else x
        named[name] = site.graph.by_value(x)
    inputs, arithmetic = formula.inputs(named, common), Arithmetic.of(common, promotion, True)
    results = _applied(site, formula.function, inputs, arithmetic, range(len(site.examples)))
    return results[0] if isinstance(site.node.meta["val"], Tensor) else results


@_lowers(torch.ops.tritonops.elementwise.default)
def _users_function(
    site: LoweringContext, key: str, wanted: list[int], kinds: str, *lists: Sequence[object]
) -> list[View]:
    user, values = custom_op.function_of(key, wanted), custom_op.arguments(kinds, *lists)
    if any(isinstance(values[n], fx.Node) for n in user.constants):
        raise NotFusable(f"{user.name} with a variable constexpr")
    inputs = [Constant(x) if n in user.constants else site.read(x) for n, x in enumerate(values)]
    by_value, kept = list(map(site.graph.by_value, inputs)), wanted or range(len(site.examples))
    return _applied(site, user.function, by_value, user.arithmetic(inputs), kept)


def _applied(
    site: LoweringContext,
    function: ScalarFunction,
    inputs: Sequence[Input],
    arithmetic: Arithmetic,
    results: Sequence[int],
) -> list[View]:
    return [
        site.graph.add_tensor(
            g.Apply(function, tuple(inputs), arithmetic, example.dtype, n), example
        )
        for n, example in zip(results, site.examples, strict=True)
    ]


@_lowers(torch.ops.tritonops.random_bits.default)
def _random_bits(
    site: LoweringContext,
    key: fx.Node,
    serial: int,
    shape: Sequence[SizeArgument],
    width: int,
    first_block: fx.Node | None,
) -> View:
    first = site.read(0 if first_block is None else first_block)
    inputs = site.read(key), site.read(serial), first, site.graph.position(site.sizes(shape))
    return site.add(g.Apply(RANDOM_BITS[width], inputs, Arithmetic(torch.int64), torch.int32))


# Copies and fills


@_lowers(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
def _copy(
    site: LoweringContext,
    x: fx.Node | None = None,
    memory_format: torch.memory_format | None = None,
    **_: object,
) -> View:
    if x is None:
        raise NotFusable("torch.tensor on several numbers")
    source, before = site.tensor(x), x.meta.get("val", site.example)
    if before.device != site.example.device and before.ndim:
        raise NotFusable(f"{site.node.target} to another device")
    if source.dtype != site.example.dtype and not site.node.meta.get("is_backward"):
        source = site.graph.rounded(source)
    # A decomposition's result, like any op's, stays in float32 until it is stored.
    is_implicit = site.node.meta.get("function") not in _EXPLICIT_CASTS
    stays_wide = is_implicit and source.dtype == torch.float32 and site.example.itemsize == 2
    stays_wide &= site.example.is_floating_point()
    return site.graph.cast(source, site.example, None, memory_format, rounds=not stays_wide)


@_lowers(aten.copy.default, aten.copy_.default)
def _copy_into(site: LoweringContext, target: fx.Node, source: object, *_: bool) -> View:
    return site.graph.cast(site.read(source), site.example, like=site.tensor(target))


def _fill(
    site: LoweringContext,
    name: str,
    kind: str,
    *args: fx.Node,
    memory_format: torch.memory_format | None = None,
    **_: object,
) -> View:
    value = site.read(_FILLS[kind] if kind in _FILLS else args[-1])
    if name.endswith("_like") or kind in ("zero", "fill"):
        return site.graph.cast(value, site.example, site.tensor(args[0]), memory_format)
    if not site.example.ndim:
        return site.graph.cast(value, site.example)
    shape = args[1] if name.startswith("new_") else args[0]
    assert isinstance(shape, Sequence)
    return site.graph.cast(value, site.example, site.graph.position(site.sizes(shape)))


def _constant(site: LoweringContext) -> View:
    tensor = operator.attrgetter(str(site.node.target))(site.node.graph.owning_module)
    if not isinstance(tensor, Tensor) or tensor.ndim:
        raise NotFusable("a constant tensor with dimensions")
    return site.graph.cast(site.read(tensor.item()), tensor)


@_lowers(aten.arange.default)
def _arange(site: LoweringContext, end: SizeArgument | float, **_: object) -> View:
    if isinstance(end, float):
        raise NotFusable("arange of a float")
    return site.graph.cast(site.graph.position([site.size(end)]), site.example)


# Views and indices


def _view(site: LoweringContext, x: fx.Node, *arguments: object, rule: views.Rule) -> View:
    def setting(value: object) -> object:
        if isinstance(value, list | tuple):
            return tuple(map(setting, value))
        return site.size(value) if isinstance(value, fx.Node) else value

    return site.add(g.Viewed(site.tensor(x), rule, tuple(map(setting, arguments))))


for _overload, _rule in views.RULES.items():
    _lowers(_overload, rule=_rule)(_view)


@_lowers(*RESHAPES)
def _reshape(site: LoweringContext, x: fx.Node, shape: Sequence[SizeArgument]) -> View:
    return site.add(g.Reshaped(site.tensor(x), site.sizes(shape)))


@_lowers(aten.view.dtype)
def _view_as_dtype(site: LoweringContext, x: fx.Node, dtype: torch.dtype) -> View:
    source = site.tensor(x)
    if source.dtype.itemsize != dtype.itemsize or dtype not in FORMATS:
        raise NotFusable(f"{site.node.target} to another width")
    inputs = source, Constant(FORMATS[source.dtype]), Constant(FORMATS[dtype])
    return site.add(g.Apply(_REINTERPRET, inputs, Arithmetic(source.dtype, "nothing"), dtype))


@_lowers(aten.roll.default)
def _roll(
    site: LoweringContext, x: fx.Node, shifts: Sequence[SizeArgument], dims: Sequence[int]
) -> View:
    dims = tuple(dim % site.example.ndim for dim in dims)
    return site.add(g.Rolled(site.tensor(x), site.sizes(shifts), dims))


@_lowers(aten.cat.default)
def _cat(site: LoweringContext, tensors: Sequence[fx.Node], dim: int = 0) -> View:
    graph, example = site.graph, site.example
    # An empty vector fits any shape.
    parts = [site.tensor(x) for x in tensors if x.meta["val"].ndim == example.ndim]
    parts = [
        x if x.dtype == example.dtype else graph.cast(graph.rounded(x), example) for x in parts
    ]
    return site.add(g.Joined(tuple(parts), dim % example.ndim))


@_lowers(torch.ops.tritonops.checked_index.default)
def _checked(
    site: LoweringContext, index: fx.Node, length: SizeArgument, text: str = OUT_OF_RANGE
) -> View:
    return site.add(g.Checked(site.tensor(index), site.size(length), site.message(text)))


@_lowers(aten.gather.default)
def _gather(site: LoweringContext, x: fx.Node, dim: int, index: fx.Node, **_: object) -> View:
    dim %= site.example.ndim
    return site.add(g.Gathered(site.tensor(x), dim, site.tensor(index), site.message()))


@_lowers(aten.scatter_add.default, aten.scatter_add_.default, adds=True)
@_lowers(ASSIGNED, adds=False)
def _scatter(
    site: LoweringContext, x: fx.Node, dim: int, index: fx.Node, source: fx.Node, *, adds: bool
) -> View:
    base, places, terms = map(site.tensor, (x, index, source))
    has_atomics = base.dtype in _HAVE_ATOMICS or is_narrow(base.dtype)  # which sums in float32
    if adds and not has_atomics:
        raise NotFusable(f"{site.node.target} of {base.dtype}")
    require(len(base.shape) == len(places.shape) == len(terms.shape))
    result = site.add(g.Scattered(base, dim % len(base.shape), places, terms, site.message(), adds))
    site.graph.costly.append(result.value_index)
    return result


# Reductions, scans and matmuls


@_lowers(aten.sum.default, aten.sum.dim_IntList, op="sum")
@_lowers(aten.prod.default, aten.prod.dim_int, op="prod")
@_lowers(aten.amax.default, op="max")
@_lowers(aten.amin.default, op="min")
def _reduce(
    site: LoweringContext,
    x: fx.Node,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    op: str,
    **_: object,
) -> View:
    op = {"sum": "max", "prod": "min"}.get(op, op) if site.example.dtype == torch.bool else op
    return _reduced(site, _in_result_dtype(site, x), op, dims, keepdim, site.examples)[0]


@_lowers(aten.var_mean.correction)
def _moments(site: LoweringContext, x: fx.Node, dims: Dims = None, **_: object) -> list[View]:
    """With no correction, and `keepdim`."""
    source, examples = site.tensor(x), [site.example] * 3
    require(source.dtype.is_floating_point)
    mean, variance, _count = _reduced(site, source, "moments", dims, True, examples)
    return [variance, mean]


@_lowers(aten.max.dim, op="argmax")
@_lowers(aten.min.dim, op="argmin")
def _extreme(
    site: LoweringContext, x: fx.Node, dim: int, keepdim: bool = False, *, op: str
) -> list[View]:
    return _reduced(site, site.graph.rounded(site.tensor(x)), op, dim, keepdim, site.examples)


@_lowers(aten.argmax.default, op="argmax")
@_lowers(aten.argmin.default, op="argmin")
def _place_of_extreme(
    site: LoweringContext, x: fx.Node, dim: int | None = None, keepdim: bool = False, *, op: str
) -> View:
    source = site.graph.rounded(site.tensor(x))
    require(source.dtype != torch.bool)  # which PyTorch refuses, but not for fake tensors
    examples = [x.meta["val"].new_empty(site.example.shape), site.example]
    return _reduced(site, source, op, dim, keepdim, examples)[1]


def _reduced(
    site: LoweringContext,
    source: View,
    op: str,
    named: Dims,
    keepdim: bool,
    examples: Sequence[Tensor],
) -> list[View]:
    """Each of its accumulators."""
    graph, rank = site.graph, len(source.shape)
    named = [named] if isinstance(named, int) else named or range(rank)
    dims = tuple(sorted(dim % rank for dim in named)) if rank else ()
    results = []
    for n, example in enumerate(examples):
        graph.costly.append(graph.add(g.Reduced(source, op, dims, n), example).value_index)
        results.append(replace(source, value_index=graph.costly[-1], dtype=example.dtype))
    if keepdim:
        return results
    pairs = zip(results, examples, strict=True)
    return [graph.add_tensor(g.Viewed(x, views.squeeze, (dims,)), example) for x, example in pairs]


def _in_result_dtype(site: LoweringContext, x: fx.Node) -> View:
    source, dtype = site.tensor(x), site.example.dtype
    if source.dtype == dtype:
        return source
    cast = site.add(g.Apply(IDENTITY, (source,), Arithmetic(dtype), dtype))
    return replace(source, value_index=cast.value_index, dtype=dtype)


@_lowers(aten.cumsum.default, op="sum")
@_lowers(aten.cumprod.default, op="prod")
@_lowers(aten.logcumsumexp.default, aten._logcumsumexp.default, op="logaddexp")
def _scan(site: LoweringContext, x: fx.Node, dim: int, *, op: str, **_: object) -> View:
    source = _in_result_dtype(site, x)
    require(op != "logaddexp" or source.dtype.is_floating_point)
    if source.dtype == torch.bool:
        raise NotFusable(f"{site.node.target} into bools")
    if not source.shape:
        return site.graph.cast(source, site.example)
    return site.add(g.Scanned(source, dim % len(source.shape), op))


@_lowers(aten.mm.default, op="mm")
@_lowers(aten.bmm.default, op="bmm")
@_lowers(aten.addmm.default, op="addmm")
def _matmul(site: LoweringContext, *tensors: fx.Node, op: str, **factors: object) -> View:
    if factors:
        raise NotFusable(f"{site.node.target} with {' and '.join(factors)}")
    return _opaque(site, g.Opaque(op, tuple(map(site.tensor, tensors))), site.example)


def _opaque(site: LoweringContext, node: g.Opaque, example: Tensor) -> View:
    require(len({source.dtype for source in node.sources}) == 1)
    result = site.graph.add_tensor(node, example)
    site.graph.costly.append(result.value_index)
    return result


def _convolved(
    site: LoweringContext,
    op: str,
    tensors: Sequence[fx.Node | None],
    settings: Sequence[object],
    example: Tensor,
    like: fx.Node | None = None,
) -> View:
    def along_each(sizes: list[int]) -> tuple[int, ...]:
        if not all(type(size) is int for size in sizes):
            raise NotFusable(f"{site.node.target} with a variable window")
        return tuple(sizes * (example.ndim - 2) if len(sizes) == 1 else sizes)

    window = g.Window(*(along_each(x) if isinstance(x, list) else x for x in settings))  # type: ignore[arg-type]
    sources, is_last = tuple(site.tensor(x) for x in tensors if x), not example.is_contiguous()
    return _opaque(
        site, g.Opaque(op, sources, window, site.tensor(like) if like else None, is_last), example
    )


@_lowers(aten.convolution.default)
def _convolution(
    site: LoweringContext, x: fx.Node, weight: fx.Node, bias: fx.Node | None, *settings: object
) -> View:
    return _convolved(site, "convolution", [x, weight, bias], settings, site.example)


@_lowers(aten.convolution_backward.default)
def _convolution_backward(
    site: LoweringContext,
    grad: fx.Node,
    x: fx.Node,
    weight: fx.Node,
    _: object,
    *rest: Sequence[bool],
) -> list[View]:
    """In two steps, so that a kernel between them can write the input again."""
    (*settings, needs), examples = rest, site.node.meta["val"]
    steps = enumerate([("convolution_input", weight, x), ("convolution_weight", x, weight)])
    return [
        _convolved(site, op, [grad, other], settings, examples[n], like)
        if needs[n]
        else site.tensor(like)
        for n, (op, other, like) in steps
    ]

"""A graph at one call's sizes: each node's layout, and the buffers between its kernels."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ...sizes import Size
from ...strides import (
    channels_last_strides,
    contiguous_strides,
    dense_strides,
    dimension_order,
    is_contiguous,
)
from ..codegen.scalars import IDENTITY
from ..ir import graph as g
from ..ir import views
from ..ir.kernel import Share
from ..ir.promotion import is_narrow
from ..ir.tensors import Scalar, View
from ..ir.tiles import GpuSizes
from .pointwise import result_layout

# Of one kernel, in additions. Compilers take more than linear time, so a longer graph is cut up.
WEIGHT_LIMIT = 200
DEPTH_LIMIT = 40  # of arithmetic on positions, which does not count toward `WEIGHT_LIMIT`
UNROLLED_LENGTH = 4  # of a reduction that may be computed as a pointwise op on its elements
MOST_PICKED_READS = 12  # for one element, through gathers of gathers
MANY_PICKS = 4  # of each element, which pay for its store in float32

GraphArgument = View | Scalar | int | None  # an int is a size, and None is never read


class Buffer(NamedTuple):
    """Memory for a node's value or, given a `share`, for a reduction's partial results."""

    node: int
    view: View
    share: Share | None = None


class SizedGraph:
    def __init__(
        self, name: str, graph: g.Graph, arguments: Sequence[GraphArgument], gpu: GpuSizes
    ) -> None:
        self.gpu = gpu
        self.name, self.graph, self.nodes, self.arguments = name, graph, graph.nodes, arguments
        self.values: list[View | Scalar] = []  # only those in `stored` have memory
        self.stored: dict[int, View] = {}
        self.mappings: dict[int, views.Mapping] = {}
        self.buffers: dict[int, Buffer] = {}  # by their memories
        self._buffered: dict[tuple[int, View, Share | None], View] = {}
        self.runs: dict[int, int] = {}
        self.computed_once: set[int] = set()  # and then read by all that need them. See `ties`
        for n, node in enumerate(graph.nodes):
            self.values.append(value := self._layout(n, node))
            if isinstance(node, g.Load) and isinstance(value, View):
                self.stored[n] = value

    def size(self, size: g.Size) -> int:
        given = self.arguments[size.argument] if isinstance(size, g.Load) else size
        assert isinstance(given, int | Size)
        return given

    def sizes(self, sizes: Sequence[g.Size]) -> tuple[int, ...]:
        return tuple(map(self.size, sizes))

    def _setting(self, value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(self._setting, value))
        return self.size(value) if isinstance(value, g.Load) else value

    def _layout(self, n: int, node: g.Node) -> View | Scalar:
        match node:
            case g.Load():
                given = self.arguments[node.argument]
                return given if isinstance(given, View | Scalar) else Scalar(-1, torch.int64)
            case g.Literal():
                return Scalar(-1, torch.int64)
            case g.Position():
                return _contiguous(torch.int64, self.sizes(node.shape))
            case g.Apply():
                return self._pointwise_layout(node)
        first, *others = (self.values[source] for source in g.sources_of(node))
        dtype, sizes = g.dtype_of(node), list(first.shape)
        assert dtype
        match node:
            case g.Viewed():
                self.mappings[n] = node.rule(first.shape, *map(self._setting, node.arguments))
                shape = tuple(dim.size for dim in self.mappings[n].dims)
                return View(-1, dtype, shape, tuple(map(abs, self._strides(n, first))))
            case g.Reshaped():
                sizes = list(self.sizes(node.shape))
                if -1 in sizes:
                    sizes[sizes.index(-1)] = math.prod(first.shape) // max(-math.prod(sizes), 1)
                return _contiguous(dtype, sizes)
            case g.Gathered():
                return _contiguous(dtype, others[0].shape)
            case g.Opaque(window=g.Window() as window):
                like = node.like and self.values[node.like.value_index]
                shape = like.shape if like else window.result_shape(first.shape, others[0].shape)
                strides_of = channels_last_strides if node.is_channels_last else contiguous_strides
                return View(-1, dtype, shape, strides_of(shape))
            case g.Opaque():
                a, b = [first, *others][-2:]
                return _contiguous(dtype, (*a.shape[:-1], b.shape[-1]))
            case g.Checked():
                return View(-1, dtype, first.shape, first.strides)
            case g.Joined():
                sizes[node.dim] += sum(other.shape[node.dim] for other in others)
            case g.Reduced():
                sizes = [1 if dim in node.dims else size for dim, size in enumerate(sizes)]
        order = dimension_order(first.shape, first.strides)
        return View(-1, dtype, tuple(sizes), dense_strides(sizes, order))

    def _pointwise_layout(self, node: g.Apply) -> View:
        operands = [self.values[x.value_index] for x in (*node.like, *node.operands)]
        shape, strides = result_layout(self.name, [x for x in operands if x.shape] or operands)
        if node.memory_format == torch.contiguous_format:
            strides = contiguous_strides(shape)
        elif node.memory_format != torch.preserve_format:
            strides = channels_last_strides(shape)
        return View(-1, node.dtype, shape, strides)

    def _strides(self, n: int, source: View | Scalar) -> tuple[int, ...]:
        """Of the view that node n is."""
        steps = (dim.steps.items() for dim in self.mappings[n].dims)
        return tuple(sum(source.strides[dim] * by for dim, by in each) for each in steps)

    def buffer(self, n: int, by_rows: bool = False, share: Share | None = None) -> View:
        """Narrow floats are kept in float32, as they are within a kernel."""
        node, value = self.nodes[n], self.values[n]
        if isinstance(node, g.Opaque):
            return self.rounded_buffer(n)
        shape, order = value.shape, dimension_order(value.shape, value.strides)
        by_rows &= n not in self.computed_once and not isinstance(node, g.Scattered)
        strides = contiguous_strides(shape) if by_rows else dense_strides(shape, order)
        if share:
            assert isinstance(node, g.Reduced)
            shape, strides = self._partial_layout(node, shape, order, share)
        only_assigns = isinstance(node, g.Scattered) and not node.adds
        dtype = torch.float32 if is_narrow(value.dtype) and not only_assigns else value.dtype
        return self._buffer(n, View(-1, dtype, shape, strides), share)

    def _partial_layout(
        self, node: g.Reduced, shape: tuple[int, ...], order: Sequence[int], share: Share
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Its first dimension counts the shares. Each program's results follow the last one's."""
        groups = self.group_dims(node) if share.group else []
        shares = share.count_in(self.reduced_length(node))
        own = [1 if dim in groups else size for dim, size in enumerate(shape)]
        strides, step = list(dense_strides(own, order)), shares * math.prod(own)
        for dim in reversed(groups):
            strides[dim], step = step, step * shape[dim]
        return (shares, *shape), (math.prod(own), *strides)

    def group_dims(self, node: g.Reduced) -> list[int]:
        """Those that stay, and come before the reduced ones, in order and in memory."""
        source = self.values[node.source.value_index]
        moving = [dim for dim, size in enumerate(source.shape) if size > 1 and source.strides[dim]]
        if not (reduced := [source.strides[dim] for dim in moving if dim in node.dims]):
            return []
        return [x for x in moving if x < min(node.dims) and source.strides[x] > max(reduced)]

    def rounded_buffer(self, n: int) -> View:
        """In the node's own dtype, as PyTorch takes and gives it. An image keeps its format."""
        value = self.values[n]
        layout = _contiguous(value.dtype, value.shape)
        if n in self._images:
            order = dimension_order(value.shape, value.strides)
            layout = replace(layout, strides=dense_strides(value.shape, order))
        return self._buffer(n, layout, None)

    @functools.cached_property
    def _images(self) -> set[int]:
        """What convolutions take and give."""
        nodes = enumerate(self.nodes)
        own = (n for n, node in nodes if isinstance(node, g.Opaque) and node.window)
        return {m for n in own for m in (n, *g.sources_of(self.nodes[n]))}

    def _buffer(self, n: int, layout: View, share: Share | None) -> View:
        if (key := (n, layout, share)) not in self._buffered:
            view = self._buffered[key] = replace(layout, value_index=-2 - len(self.buffers))
            self.buffers[view.value_index] = Buffer(n, view, share)
        return self._buffered[key]

    def buffer_like(self, memory: int, dtype: torch.dtype) -> View:
        """A new one with another's layout and node, for a kernel that is already planned."""
        node, view, _ = self.buffers[memory]
        view = replace(view, value_index=-2 - len(self.buffers), dtype=dtype)
        self.buffers[view.value_index] = Buffer(node, view)
        return view

    def before_copies(self, n: int) -> int:
        """The node whose elements this one has, with no cast and no broadcast on the way."""
        node, value = self.nodes[n], self.values[n]
        if not isinstance(node, g.Apply) or node.function != IDENTITY or not node.operands:
            return n
        source = node.operands[0].value_index
        is_copy = (self.values[source].dtype, self.values[source].shape) == (
            value.dtype,
            value.shape,
        )
        return self.before_copies(source) if is_copy else n

    def in_memory(self, n: int) -> View:
        """As a view that PyTorch can be given, with no copy if it is a view of a stored tensor."""
        node, shape = self.nodes[n], self.values[n].shape
        if n in self.stored:
            return self.stored[n]
        if isinstance(node, g.Viewed) and node.rule is not views.flip:
            source = self.in_memory(node.source.value_index)
            start = sum(source.strides[dim] * at for dim, at in self.mappings[n].starts.items())
            strides = self._strides(n, source)
            return replace(source, shape=shape, strides=strides, start=source.start + start)
        if isinstance(node, g.Reshaped):
            source = self.in_memory(node.source.value_index)
            if source.shape == shape:
                return source
            if is_contiguous(source.shape, source.strides):
                return replace(source, shape=shape, strides=contiguous_strides(shape))
        return self.rounded_buffer(n)

    @functools.cached_property
    def reduced_dims(self) -> list[set[int]]:
        """For each node, its dimensions that are reduced or scanned after pointwise ops."""
        dims = [set[int]() for _ in self.nodes]
        for n, node in reversed(list(enumerate(self.nodes))):
            for source in g.sources_of(node):
                if isinstance(node, g.Reduced | g.Scanned):
                    dims[source].update(node.dims if isinstance(node, g.Reduced) else [node.dim])
                elif isinstance(node, g.Joined) or (
                    isinstance(node, g.Apply) and self.values[source].shape == self.values[n].shape
                ):
                    dims[source] |= dims[n]
        return dims

    def reduced_length(self, node: g.Reduced) -> int:
        shape = self.values[node.source.value_index].shape
        return math.prod(shape[dim] for dim in node.dims)

    @functools.cached_property
    def unrolled(self) -> set[int]:
        """The short reductions that feed a long one, whose kernel they can then share.

        A kernel reduces along one set of axes. One that is fed by a long reduction is not unrolled,
        since that would repeat the long one for each element.
        """
        nodes = {n: x for n, x in enumerate(self.nodes) if isinstance(x, g.Reduced)}
        kept = {n for n, x in enumerate(self.nodes) if isinstance(x, g.Kept)}
        if len(nodes) < 2:
            return set()
        long = {n for n, x in nodes.items() if self.reduced_length(x) > UNROLLED_LENGTH}
        feeding = (nodes.keys() - long) & set(self.graph.needed(long, kept))
        return {n for n in feeding if long.isdisjoint(self.graph.needed([n], kept))}

    def is_gathered_from_a_buffer(self, n: int) -> bool:
        """Picks that land anywhere would each fetch all that their source is computed from."""
        source, index = g.sources_of(self.nodes[n])
        if source in self._costly_to_gather:
            return True
        count = math.prod(self.values[source].shape)
        tables = [x for x in self._tensors_read_by(source) if math.prod(x.shape) >= count]
        if len(tables) < 2 or not self._tensors_read_by(index):
            return False
        return math.prod(self.values[n].shape) >= MANY_PICKS * count

    @functools.cached_property
    def _costly_to_gather(self) -> set[int]:
        """A window over the results of another would multiply the two windows' reads."""
        gather_counts = Counter(
            x.source.value_index for x in self.nodes if isinstance(x, g.Gathered)
        )
        costly = set[int]()
        # For each node, the chains of gathers that lead to memory. Each is one load an element.
        paths = list[set[tuple[int, ...]]]()
        for n, node in enumerate(self.nodes if len(gather_counts) > 1 else ()):
            if n in self.stored or isinstance(node, g.Kept):
                paths.append({()})
            elif isinstance(node, g.Gathered):
                own = paths[source := node.source.value_index]
                if len(own) > 1 and gather_counts[source] * len(own) > MOST_PICKED_READS:
                    costly.add(source)
                paths.append({(n,)} if source in costly else {(n, *path) for path in own})
            else:
                paths.append({path for source in g.sources_of(node) for path in paths[source]})
        return costly

    def _tensors_read_by(self, n: int) -> list[View | Scalar]:
        kept = (m for m, node in enumerate(self.nodes) if isinstance(node, g.Kept))
        ends = {*self.stored, *kept}
        return [self.values[m] for m in self.graph.needed([n], ends) if m in ends]

    def cut_into_runs(self, results: Sequence[int]) -> None:
        """A kernel computes the nodes of one run, and reads what it needs of earlier ones."""
        run, weight = 0, 0
        depths = dict[int, int]()  # of the nodes that are made of positions and scalars alone
        for n in self.graph.needed(results, self.stored):
            node = self.nodes[n]
            if n in self.stored:
                continue
            own = node.function.weight if isinstance(node, g.Apply) else 1
            # Windows are mostly arithmetic on positions, which costs less to repeat than to store.
            # A source that is not among them depends on a tensor, which counts as too deep.
            before = (depths.get(source, DEPTH_LIMIT + 1) for source in g.sources_of(node))
            depth = own + max(before, default=0)
            if depth <= DEPTH_LIMIT:
                depths[n] = depth
                continue
            if weight and weight + own > WEIGHT_LIMIT:
                run, weight = run + 1, 0
            weight += own
            self.runs[n] = run


def _contiguous(dtype: torch.dtype, shape: Sequence[int]) -> View:
    return View(-1, dtype, tuple(shape), contiguous_strides(shape))

"""What must hold of every graph and kernel. The tests check it of each one that is scheduled."""

import math
from collections.abc import Mapping

import torch

from ...strides import has_self_overlap, span
from . import graph as g
from . import kernel as k
from .index import Index
from .tensors import Scalar, View


class Malformed(Exception):
    """A fault of the compiler's own."""


def _require(condition: object, where: str, rule: str) -> None:
    if not condition:
        raise Malformed(f"{where}: {rule}")


def verify_graph(graph: g.Graph) -> None:
    dtypes: dict[int, torch.dtype] = {}

    def verify_use(operand: View | Scalar, user: int) -> None:
        n = operand.value_index
        _require(0 <= n < user, f"%{user}", f"%{n} must come first")
        # An argument's dtype is what its first user says.
        known = dtypes.setdefault(n, operand.dtype)
        _require(known == operand.dtype, f"%{user}", f"%{n} is {known}, not {operand.dtype}")

    for n, node in enumerate(graph.nodes):
        for operand in g.operands_of(node):
            verify_use(operand, n)
        if (dtype := g.dtype_of(node)) is not None:
            dtypes[n] = dtype
        match node:
            case g.Apply():
                count = len(node.function.signature.parameters)
                _require(len(node.inputs) == count, f"%{n}", f"its function takes {count} inputs")
                _require(node.result < node.function.results, f"%{n}", "no such result")
            case g.Reduced():
                rank = len(node.source.shape)
                _require(set(node.dims) <= set(range(rank)), f"%{n}", "no such dimension")
                siblings = graph.nodes[n - node.result :][: len(node.dtypes)]
                expected = [
                    g.Reduced(node.source, node.op, node.dims, m) for m in range(len(node.dtypes))
                ]
                _require(list(siblings) == expected, f"%{n}", "accumulators must be neighbours")
            case g.Joined() | g.Opaque():
                _require(len({x.dtype for x in node.sources}) == 1, f"%{n}", "dtypes must agree")
            case g.Gathered() | g.Scattered():
                _require(not node.index.dtype.is_floating_point, f"%{n}", "an index is an integer")
    for result in filter(None, graph.results):
        verify_use(result.value, len(graph.nodes))
    for n in graph.costly:
        _require(isinstance(graph.nodes[n], g.Reduced | g.Kept), f"%{n}", "it is not costly")


def verify_kernel(kernel: k.Kernel, memories: Mapping[int, View]) -> None:
    def verify_index(index: Index, where: str, memory: int | None) -> None:
        _require(len(index.strides) == len(kernel.sizes), where, "it needs a stride for each axis")
        if memory is not None and not index.terms:
            view, (low, high) = memories[memory], index.bounds(kernel.sizes)
            end = view.start + span(view.shape, view.strides)
            _require(view.start <= low and high < end, where, f"{low} to {high} is out of bounds")

    _require(math.prod(kernel.sizes) and kernel.stores, "a kernel", "it must store something")
    for x, n in kernel.instructions.items():
        _require(all(0 <= m < n for m in k.operands_of(x)), f"%{n}", "operands must come first")
        if isinstance(x, k.Read | k.Count):
            is_whole = isinstance(x, k.Read) and x.mask is None
            verify_index(
                x.offset, f"%{n}", x.memory if isinstance(x, k.Read) and is_whole else None
            )
        elif isinstance(x, k.Compute):
            _require(len(x.operands) == len(x.operation.casts), f"%{n}", "wrong count of operands")
        elif isinstance(x, k.Fold):
            _require(kernel.cols is not None, f"%{n}", "a reduction needs a row")
            _require(len(x.operands) == g.ACCUMULATORS[x.op], f"%{n}", "wrong count of operands")
        elif isinstance(x, k.Scan):
            is_plain = len(kernel.cols or ()) == 1 and not kernel.share
            _require(is_plain, f"%{n}", "a scan needs whole rows of one axis")
    for n, store in enumerate(kernel.stores):
        where = f"store {n}"
        _require(0 <= store.value < len(kernel.instructions), where, "no such value")
        _require(not store.partial or kernel.share, where, "a partial result needs a share")
        verify_index(store.offset, where, store.memory)
        if not store.scatters:
            _require(not store.offset.terms, where, "only a scatter's store may have an index")
            pairs = zip(kernel.sizes, store.offset.strides, strict=True)
            moving = [(size, abs(stride)) for size, stride in pairs if stride]
            sizes, strides = [size for size, _ in moving], [stride for _, stride in moving]
            _require(not has_self_overlap(sizes, strides), where, "it writes an element twice")

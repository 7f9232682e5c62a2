"""Whether what a plan writes shares memory with anything else that it touches."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..compiler.ir.tensors import Access, ByteLayout
from ..strides import TensorMeta, overlaps
from .plan import Plan

EXACT_TESTS = 8  # for each access. Many interleaved views would take a quadratic number


class OverlapError(RuntimeError):
    """A write would depend on the order in which threads happen to run."""


def overlap_error(name: str) -> OverlapError:
    return OverlapError(
        f"{name}: unsupported operation: the tensor that is written partly overlaps another "
        "operand, so some elements refer to a single memory location. Clone one of them first"
    )


@functools.lru_cache(maxsize=1024)
def share_memory(a: ByteLayout, b: ByteLayout, distance: int) -> bool:
    """Where b's tensor lies `distance` bytes after a's."""
    first = TensorMeta(torch.uint8, a.shape, a.strides, a.offset + max(-distance, 0))
    second = TensorMeta(torch.uint8, b.shape, b.strides, b.offset + max(distance, 0))
    return overlaps(first, second)


def walk_of(access: Access) -> tuple[tuple[int, int], ...]:
    """Equal for two that begin at one address and then have the same bytes for each element."""
    steps = zip(access.elements.shape, access.elements.strides, strict=True)
    return tuple((size, stride * (size > 1)) for size, stride in steps)


class _Extent(NamedTuple):
    begin: int
    end: int
    address: int
    access: Access


_Pair = tuple[_Extent, _Extent]


def need_turns(plan: Plan, addresses: Sequence[int]) -> bool:
    """Whether a list's members must run one after another. Refuses what cannot run at all."""
    pairs = zip(addresses, plan.accesses, strict=True)
    extents = [_Extent(at + a.begin, at + a.end, at, a) for at, a in pairs]
    members = itertools.groupby(extents, lambda extent: extent.access.member)
    for own in (list(own) for _, own in members):
        partial = (pair for pair in _crossings(own, False) if not _coincide(*pair))
        if any(_share(*pair) for pair in itertools.chain(partial, _crossings(own, True))):
            raise overlap_error(plan.name)
    reads = _between_members(extents, False)
    if not plan.is_loop and any(_share(*pair) for pair in reads):
        raise overlap_error(plan.name)
    crossed = enumerate(itertools.chain(_between_members(extents, True), reads))
    return any(n > EXACT_TESTS * len(extents) or _share(*pair) for n, pair in crossed)


def _crossings(extents: Iterable[_Extent], of_writes: bool) -> Iterator[_Pair]:
    """Pairs whose address ranges meet: two writes, or else a read and a write."""
    earlier: dict[bool, list[_Extent]] = {False: [], True: []}
    for extent in sorted(extents, key=lambda extent: extent.begin):
        is_written = extent.access.is_written
        if is_written or not of_writes:
            kind = of_writes or not is_written
            earlier[kind] = [other for other in earlier[kind] if other.end > extent.begin]
            yield from ((other, extent) for other in earlier[kind])
            earlier[is_written].append(extent)


def _between_members(extents: Sequence[_Extent], of_writes: bool) -> Iterator[_Pair]:
    return ((a, b) for a, b in _crossings(extents, of_writes) if a.access.member != b.access.member)


def _share(a: _Extent, b: _Extent) -> bool:
    return share_memory(a.access.elements, b.access.elements, b.address - a.address)


def _coincide(a: _Extent, b: _Extent) -> bool:
    return a.begin == b.begin and walk_of(a.access) == walk_of(b.access)

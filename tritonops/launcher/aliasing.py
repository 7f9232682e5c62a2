"""Whether the members of a list share memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .call import pick
from .operands import View
from .plan import overlap_error, share_memory

EXACT_TESTS = 8  # for each access. Many interleaved views would take a quadratic number


class Access(NamedTuple):
    member: int
    position: int  # among the call's values
    shift: int  # in bytes
    is_written: bool
    view: View


class Extent(NamedTuple):
    begin: int
    end: int
    access: Access


Pair = tuple[Extent, Extent]


def _crossings(extents: Iterable[Extent], of_writes: bool) -> Iterator[Pair]:
    """Pairs whose address ranges meet: two writes, or else a read and a write."""
    earlier: dict[bool, list[Extent]] = {False: [], True: []}
    for extent in sorted(extents, key=lambda extent: extent.begin):
        is_written = extent.access.is_written
        if is_written or not of_writes:
            kind = of_writes or not is_written
            earlier[kind] = [other for other in earlier[kind] if other.end > extent.begin]
            yield from ((other, extent) for other in earlier[kind])
            earlier[is_written].append(extent)


def _share(a: Extent, b: Extent) -> bool:
    return share_memory(a.access.view, b.access.view, b.begin - a.begin)


def _coincide(a: Extent, b: Extent) -> bool:
    return a.begin == b.begin and a.access.view.walks_like(b.access.view)


class Accesses:
    """A plan's accesses to the caller's tensors. Remembers its answer for the last addresses."""

    def __init__(self, name: str, accesses: Sequence[Access], is_loop: bool) -> None:
        self.name, self.is_loop = name, is_loop
        self.accesses = accesses if any(access.is_written for access in accesses) else []
        self.addresses = pick([access.position for access in self.accesses] or [0])
        self.last: tuple[Any, bool] = (None, False)

    def need_turns(self, cells: Any) -> bool:
        """Whether members must run one after another. Refuses what cannot run at all."""
        if not self.accesses:
            return False
        addresses, (known, answer) = self.addresses(cells), self.last
        if addresses != known:
            pairs = zip(addresses, self.accesses, strict=True)
            extents = [Extent(at + a.shift, at + a.shift + a.view.end, a) for at, a in pairs]
            self._refuse_overlaps(extents)
            answer = self._interfere(extents)
            self.last = addresses, answer
        return answer

    def _refuse_overlaps(self, extents: Sequence[Extent]) -> None:
        members = itertools.groupby(extents, lambda extent: extent.access.member)
        for own in ([*own] for _, own in members):
            partial = (pair for pair in _crossings(own, False) if not _coincide(*pair))
            if any(_share(*pair) for pair in itertools.chain(partial, _crossings(own, True))):
                raise overlap_error(self.name)
        if not self.is_loop and any(_share(*pair) for pair in _between_members(extents, False)):
            raise overlap_error(self.name)

    def _interfere(self, extents: Sequence[Extent]) -> bool:
        reads = _between_members(extents, False) if self.is_loop else ()
        pairs = enumerate(itertools.chain(_between_members(extents, True), reads))
        return any(n > EXACT_TESTS * len(extents) or _share(*pair) for n, pair in pairs)


def _between_members(extents: Sequence[Extent], of_writes: bool) -> Iterator[Pair]:
    return ((a, b) for a, b in _crossings(extents, of_writes) if a.access.member != b.access.member)

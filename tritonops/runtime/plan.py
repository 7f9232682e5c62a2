"""A plan: all that is left to do on each call, as data that Python and C++ both replay.

Everything in it is named by its index among the call's *values*: its arguments, then its extras.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..compiler.ir.kernel import Matmul
from ..compiler.ir.printer import kernel_text
from ..compiler.ir.tensors import Access, TensorSpec
from .loading import LoadedKernel

Values = tuple[Any, ...]
Result = int | None | tuple["Result", ...] | list["Result"]  # indices, arranged as it is returned


class Fixed(NamedTuple):
    number: complex


class ScalarOf(NamedTuple):
    """The Python number in another value, such as a 0-dim CPU tensor, or its two parts."""

    value: int
    as_parts: bool = False


Extra = TensorSpec | Fixed | ScalarOf  # a spec is of a tensor to allocate


class Hazard(NamedTuple):
    """Two accesses that must not overlap."""

    written: Access
    other: Access
    may_coincide: bool  # at one address, each element is read by the program that writes it


class Member(NamedTuple):
    """What one tensor, or one member of a list, gives a kernel."""

    operands: tuple[int, ...]
    programs: int
    geometry: tuple[int, ...]
    shifts: tuple[int, ...] = ()  # bytes to add to the addresses of its first operands
    turn: int = 0  # where members must run one after another


class SingleLaunch(NamedTuple):
    kernel: LoadedKernel
    member: Member


class ListLaunch(NamedTuple):
    """Its kernel reads the members from a table. See `tables`."""

    kernel: LoadedKernel
    members: tuple[Member, ...]
    types: tuple[str, ...]  # of a member's operands
    tiles: int  # for each program


class Lifetime(NamedTuple):
    """The launches between which a value's memory is needed, by their numbers."""

    value: int
    first_launch: int
    last_launch: int


@dataclass(frozen=True)
class Plan:
    name: str
    count: int  # of the call's own values
    extras: tuple[Extra, ...]
    written: tuple[int, ...]  # the caller's tensors whose versions advance
    launches: tuple[SingleLaunch | ListLaunch | Matmul, ...]
    result: Result
    hazards: tuple[Hazard, ...] = ()
    accesses: tuple[Access, ...] = ()  # of a list's members, if any writes
    is_loop: bool = False  # then a member may read what another writes, in its turn

    @property
    def operands(self) -> set[int]:
        """The values that its launches touch."""
        return {n for launch in self.launches for n in _operands_of(launch)}

    @property
    def lifetimes(self) -> list[Lifetime]:
        """For a plan that returns a flat tuple. What it returns lives on past the last launch."""
        first, last = dict[int, int](), dict[int, int]()
        for number, launch in enumerate(self.launches):
            for value in _operands_of(launch):
                first.setdefault(value, number)
                last[value] = number
        assert isinstance(self.result, tuple)
        end = len(self.launches)
        # If a kernel fails to launch, Python starts again, and needs the call's own values.
        kernels = [n for n, launch in enumerate(self.launches) if not isinstance(launch, Matmul)]
        last |= {n: max([last[n], *kernels]) for n in last if n < self.count}
        return [Lifetime(n, first[n], end if n in self.result else last[n]) for n in first]

    def __str__(self) -> str:
        lines = [f"v{n} = {extra}" for n, extra in enumerate(self.extras, self.count)]
        lines += [f"check v{a.value} against v{b.value}" for a, b, _ in self.hazards]
        lines += [f"check {len(self.accesses)} accesses against one another"] * bool(self.accesses)
        for launch in self.launches:
            if isinstance(launch, Matmul):
                lines.append(kernel_text(launch))
                continue
            for member in [launch.member] if isinstance(launch, SingleLaunch) else launch.members:
                operands = ", ".join(f"v{n}" for n in member.operands)
                lines.append(f"{launch.kernel}[{member.programs}]({operands}; {member.geometry})")
        lines += [f"advance the version of v{n}" for n in self.written]
        return "\n  ".join(
            [f"{self.name} of {self.count} values:", *lines, f"return {self.result}"]
        )


def _operands_of(launch: SingleLaunch | ListLaunch | Matmul) -> list[int]:
    if isinstance(launch, Matmul):
        return [view.value_index for view in (*launch.operands, launch.out)]
    members = [launch.member] if isinstance(launch, SingleLaunch) else launch.members
    return [n for member in members for n in member.operands]


def renumbered(item: Any, indices: Values | list[int]) -> Any:
    """A result or an extra, for a call in which value n is at `indices[n]`."""
    if type(item) in (tuple, list):
        return type(item)(renumbered(each, indices) for each in item)
    if isinstance(item, ScalarOf):
        return item._replace(value=indices[item.value])
    return indices[item] if type(item) is int else item


def flattened(values: Values) -> Values:
    """With each list's members in its place."""
    return tuple(
        x for value in values for x in (value if isinstance(value, (list, tuple)) else [value])
    )

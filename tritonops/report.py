"""What ran on our kernels, what did not, and why."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch.optim import Optimizer

from .progress import Compilation, Stopwatch

# By label the calls and the bytes that PyTorch moved for them, and then the bytes saved.
Counts = Callable[[], tuple[list[tuple[int, int]], int]]
_labels = {("", ""): 0}
_REASONS_SHOWN = 8
_MODULES_SHOWN = 4  # for each kind of memory


def label_of(op: str, reason: str = "") -> int:
    """The number by which C++ counts an op's calls: fused ones, or those left for a reason."""
    return _labels.setdefault((op, reason), len(_labels))


@dataclass
class Tally:
    """A *place* is where an op was called: a module, a graph or a kernel. It may be empty."""

    fused: Counter[tuple[str, str]] = field(default_factory=Counter)  # by place and op
    left: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # and by reason
    bytes_saved: int = 0
    notes: list[str] = field(default_factory=list)
    counters: list[tuple[str, "Counts"]] = field(default_factory=list)  # that C++ keeps, by place
    bytes_left: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    kinds: dict[str, str] = field(default_factory=dict)  # the class of each place that is a module

    def up_to_date(self) -> "Tally":
        """With what its counters hold now."""
        total = Tally(self.fused.copy(), self.left.copy(), self.bytes_saved, self.notes)
        total.kinds = self.kinds
        for place, counter in self.counters:
            counts, bytes_saved = counter()
            total.bytes_saved += bytes_saved
            for (op, reason), (count, moved) in zip(list(_labels), counts, strict=False):
                if count and reason:
                    total.left[place, op, reason] += count
                    total.bytes_left[place, op, reason] += moved
                elif count:
                    total.fused[place, op] += count
        return total

    def __reduce__(self) -> tuple[Callable[[], "Tally"], tuple[()]]:
        return new_tally, ()  # a copy of a model counts afresh


def new_tally() -> Tally:
    return Tally()


@dataclass(frozen=True)
class Peak:
    """The moment at which most memory was allocated, or at which an allocation failed."""

    device: torch.device
    bytes_before: int  # when the block began
    phase: str
    module: str  # that was running
    alive: Counter[tuple[str, str]]  # bytes, by module and kind, with like layers as one
    is_out_of_memory: bool
    advice: tuple[str, ...]

    @property
    def bytes(self) -> int:
        return self.alive.total()

    @property
    def by_kind(self) -> Counter[str]:
        sizes = Counter[str]()
        for (_, kind), size in self.alive.items():
            sizes[kind] += size
        return sizes

    def __str__(self) -> str:
        title = "out of memory at" if self.is_out_of_memory else "peak:"
        when = ", in ".join(filter(None, [self.phase, self.module]))
        lines = [f"{title} {self.bytes:,} bytes on {self.device}, during {when}"]
        for kind, total in self.by_kind.most_common():
            lines.append(f"  {kind}: {total:,} bytes ({total / self.bytes:.0%})")
            sizes = [
                (name, size) for (name, x), size in self.alive.most_common() if x == kind and name
            ]
            lines += [f"    {name}: {size:,}" for name, size in sizes[:_MODULES_SHOWN]]
            if rest := sizes[_MODULES_SHOWN:]:
                lines.append(f"    {len(rest)} more: {sum(size for _, size in rest):,}")
        if self.advice:
            lines += ["to lower it:", *(f"  {line}" for line in self.advice)]
        return "\n".join(lines)


class Meter(Protocol):
    peak: Peak | None

    def measuring(
        self, report: "Report", optimizer: Optimizer | None, device: torch.device | str | None
    ) -> AbstractContextManager[None]: ...


class Report:
    """What ran on our kernels, what was left to PyTorch, and why. Print it, or read its counts."""

    def __init__(
        self,
        tally: Callable[[], Tally],
        undo: Callable[[], None] | None = None,
        meter: Meter | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self._tally, self._undo, self._meter = tally, undo, meter
        self._stopwatch = stopwatch

    @property
    def fused(self) -> Counter[tuple[str, str]]:
        """Calls that ran on our kernels, by place and op. In a model, a place is a module."""
        return self._tally().fused.copy()

    @property
    def left(self) -> Counter[tuple[str, str, str]]:
        """Calls that were left to PyTorch, by place, op and reason."""
        return self._tally().left.copy()

    @property
    def kernel_calls(self) -> Counter[str]:
        """`fused`, by op alone."""
        calls = Counter[str]()
        for (_, op), count in self.fused.items():
            calls[op] += count
        return calls

    @property
    def fallbacks(self) -> Counter[tuple[str, str]]:
        """`left`, by op and reason alone."""
        calls = Counter[tuple[str, str]]()
        for (_, op, reason), count in self.left.items():
            calls[op, reason] += count
        return calls

    @property
    def bytes_saved(self) -> int:
        """Reads and writes that were spared. For a model, those of its forward passes so far."""
        return self._tally().bytes_saved

    @property
    def bytes_left(self) -> Counter[tuple[str, str, str]]:
        """The size of the tensors of each of `left`, in a model's or a block's forward passes."""
        return self._tally().bytes_left.copy()

    @property
    def compilation(self) -> Compilation | None:
        """What the process has traced, planned and compiled since `fuse_model` was called."""
        return self._stopwatch.read() if self._stopwatch else None

    @property
    def peak(self) -> Peak | None:
        """What the last `measuring_peak` block found."""
        return self._meter.peak if self._meter else None

    def measuring_peak(
        self, *, optimizer: Optimizer | None = None, device: torch.device | str | None = None
    ) -> AbstractContextManager[None]:
        """Find what holds the peak of memory in a block, such as one training step.

        An `optimizer` need be given only if the block may end before its step. The `device` is by
        default the one that has most of the model's weights.
        """
        if self._meter is None:
            raise TypeError("measuring_peak: only the report of fuse_model has a model to measure")
        return self._meter.measuring(self, optimizer, device)

    def undo(self) -> None:
        """Make a fused model plain again."""
        if self._undo is None:
            raise TypeError("undo: only the report of fuse_model has a model to make plain")
        self._undo()

    def __str__(self) -> str:
        tally = self._tally()
        fused = {(*key, ""): count for key, count in tally.fused.items()}
        lines = _section("fused", fused, tally) + _section("left to PyTorch", tally.left, tally)
        lines = lines or ["Nothing has run yet."]
        lines += [f"bytes saved: {tally.bytes_saved:,}"] if tally.bytes_saved else []
        lines += tally.notes
        lines += _compilation_lines(self.compilation)
        lines += [str(self.peak)] if self.peak else []
        return "\n".join(lines)


def _compilation_lines(work: Compilation | None) -> list[str]:
    if work is None or not (work.traces or work.plans or work.plans_from_disk):
        return []
    lines, reasons = [f"compilation: {work}"], list(dict.fromkeys(work.planned_again))
    if reasons:
        lines.append("planned again, most recently:")
        lines += [f"  {reason}" for reason in reasons[-_REASONS_SHOWN:]]
    return lines


def all_layers(module: str) -> str:
    """With `*` for a layer's number."""
    return re.sub(r"(?<=\.)\d+(?![^.])", "*", module)


def line_name(module: str, kind: str | None) -> str:
    """Like layers share it. A Sequential's children need not be alike, so it has their class."""
    is_numbered = module.rpartition(".")[2].isdigit()
    return f"{all_layers(module)} ({kind})" if is_numbered and kind else all_layers(module)


def _section(title: str, calls: Mapping[tuple[str, str, str], int], tally: Tally) -> list[str]:
    """A line for each place and reason, with like layers as one. The costliest come first."""
    ops, costs = dict[tuple[str, str], Counter[str]](), Counter[tuple[str, str]]()
    for (place, op, reason), count in calls.items():
        name = line_name(place, tally.kinds.get(place))
        ops.setdefault((name, reason), Counter())[op] += count
        costs[name, reason] += tally.bytes_left[place, op, reason]
    lines = []
    for name, reason in sorted(ops, key=costs.__getitem__, reverse=True):
        counts, cost = ops[name, reason].items(), costs[name, reason]
        listed = ", ".join(op if count == 1 else f"{op} x {count}" for op, count in counts)
        line = ": ".join(filter(None, [name, listed, reason]))
        lines.append(f"  {line} ({cost:,} bytes)" if cost else f"  {line}")
    return [f"{title}:", *lines] if lines else []

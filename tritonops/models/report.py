"""What became of a fused model's calls."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field


@dataclass
class Ledger:
    fused: Counter[tuple[str, str]] = field(default_factory=Counter)
    left: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    bytes_saved: int = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Ledger, ()  # a copy of a model counts afresh


class ModelReport:
    """What `fuse_model` returns. It fills in as the model runs: print it after a step."""

    def __init__(self, ledger: Ledger, untouched: dict[str, str], undo: Callable[[], None]) -> None:
        self._ledger, self._untouched, self._undo = ledger, untouched, undo

    @property
    def fused(self) -> Counter[tuple[str, str]]:
        """Calls that ran on our kernels, by module and op."""
        return self._ledger.fused.copy()

    @property
    def left(self) -> Counter[tuple[str, str, str]]:
        """Calls that were left to PyTorch, by module, op and reason."""
        return self._ledger.left.copy()

    @property
    def bytes_saved(self) -> int:
        """Reads and writes that forward passes were spared. Backward's come on top."""
        return self._ledger.bytes_saved

    def undo(self) -> None:
        """Make the model plain again."""
        self._undo()

    def __str__(self) -> str:
        left = [(module, reason, op) for module, op, reason in self.left]
        untouched = [(module, reason, "") for module, reason in self._untouched.items()]
        lines = _section("fused", [(module, "", op) for module, op in self.fused])
        lines += _section("left to PyTorch", left) + _section("called as they are", untouched)
        if not self.fused and not left:
            lines.append("Nothing has run yet. What fuses is found as the model runs.")
        return "\n".join([*lines, f"bytes saved in forward passes so far: {self.bytes_saved:,}"])


def _section(title: str, rows: Iterable[tuple[str, str, str]]) -> list[str]:
    """A line for each module and reason, with like layers as one."""
    ops: dict[tuple[str, str], dict[str, None]] = {}
    for module, reason, op in rows:
        name = re.sub(r"(?<![^.])\d+(?![^.])", "*", module) or "(the model)"
        ops.setdefault((name, reason), {})[op] = None
    lines = [
        f"  {': '.join(filter(None, [name, ', '.join(own), reason]))}"
        for (name, reason), own in ops.items()
    ]
    return [f"{title}:", *lines] if lines else []

"""What became of the calls that the switch saw."""

import threading
from collections import Counter


class Report:
    """`kernel_calls[op]` ran on our kernels. `fallbacks[op, reason]` were left to PyTorch."""

    def __init__(self) -> None:
        self.kernel_calls: Counter[str] = Counter()
        self.fallbacks: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()

    def _count(self, op: str, reason: str | None) -> None:
        with self._lock:
            if reason is None:
                self.kernel_calls[op] += 1
            else:
                self.fallbacks[op, reason] += 1

    def __str__(self) -> str:
        lines = [f"{'op':28}{'tritonops':>10}{'PyTorch':>10}  why"]
        with self._lock:
            for op in sorted({*self.kernel_calls, *(op for op, _ in self.fallbacks)}):
                left = {why: n for (name, why), n in self.fallbacks.most_common() if name == op}
                reasons = ", ".join(f"{why} ({count})" for why, count in left.items())
                lines.append(f"{op:28}{self.kernel_calls[op]:10}{sum(left.values()):10}  {reasons}")
            lines.append(f"{'total':28}{self.kernel_calls.total():10}{self.fallbacks.total():10}")
        return "\n".join(line.rstrip() for line in lines)

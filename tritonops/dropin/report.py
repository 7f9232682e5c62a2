"""What became of the calls that the switch saw."""

from collections import Counter

from ..dispatch import counts


class Report:
    """`kernel_calls[op]` ran on our kernels. `fallbacks[op, reason]` were left to PyTorch."""

    def __init__(self) -> None:
        self._before = counts.totals()
        self._after: Counter[counts.Outcome] | None = None

    def _close(self) -> None:
        self._after = counts.totals()

    def _seen(self) -> Counter[counts.Outcome]:
        return (counts.totals() if self._after is None else self._after) - self._before

    @property
    def kernel_calls(self) -> Counter[str]:
        return Counter({op: n for (op, reason), n in self._seen().items() if reason is None})

    @property
    def fallbacks(self) -> Counter[tuple[str, str]]:
        return Counter({(op, why): n for (op, why), n in self._seen().items() if why is not None})

    def __str__(self) -> str:
        calls, fallbacks = self.kernel_calls, self.fallbacks
        lines = [f"{'op':28}{'tritonops':>10}{'PyTorch':>10}  why"]
        for op in sorted({*calls, *(op for op, _ in fallbacks)}):
            left = {why: n for (name, why), n in fallbacks.most_common() if name == op}
            reasons = ", ".join(f"{why} ({count})" for why, count in left.items())
            lines.append(f"{op:28}{calls[op]:10}{sum(left.values()):10}  {reasons}")
        lines.append(f"{'total':28}{calls.total():10}{fallbacks.total():10}")
        return "\n".join(line.rstrip() for line in lines)

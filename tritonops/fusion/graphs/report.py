"""What the compile backend fused in a block, and what PyTorch ran there, and why."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_open: list["BackendReport"] = []
_thread = threading.local()


class BackendReport:
    """Print it. `eager` has the bytes that each op moved outside every compiled graph."""

    def __init__(self) -> None:
        self.graphs: dict[int, Any] = {}
        self.eager: Counter[str] = Counter()
        self.graph_breaks: list[str] = []

    def __str__(self) -> str:
        lines = []
        for n, fused in enumerate(self.graphs.values()):
            lines += [f"graph {n}", *fused.lines()]
        lines += ["no graph of the tritonops backend ran"] * (not self.graphs)
        lines += [f"outside any graph, in eager: {self.eager.total():,} bytes"] * bool(self.eager)
        lines += [f"  {op}: {count:,}" for op, count in self.eager.most_common(12)]
        lines += [f"graph break: {reason}" for reason in self.graph_breaks]
        return "\n".join(lines)


class _Outside(TorchDispatchMode):
    def __init__(self, report: BackendReport) -> None:
        super().__init__()
        self.report = report

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not getattr(_thread, "is_inside", False) and not func.is_view:
            tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
            self.report.eager[func.overloadpacket.__name__] += sum(
                x.numel() * x.itemsize for x in tensors
            )
        return result


@contextlib.contextmanager
def backend_report() -> Iterator[BackendReport]:
    """Watch the `torch.compile` backend in a block. The graph breaks are those of the process."""
    from torch._dynamo.utils import counters

    _open.append(report := BackendReport())
    try:
        with _Outside(report):
            yield report
    finally:
        _open.remove(report)
        report.graph_breaks = [
            *{text.strip().partition("\n")[0]: 0 for text in counters["graph_break"]}
        ]


def run_reported(fused: Any, forward: Any, args: list[Any]) -> Any:
    if not _open:
        return forward(args)
    for report in _open:
        report.graphs[id(fused)] = fused
    _thread.is_inside = True
    try:
        return forward(args)
    finally:
        _thread.is_inside = False

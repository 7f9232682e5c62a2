"""What the compile backend fused in a block, and what PyTorch ran there, and why."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator

import torch

from ..capture.safety.thread_state import fuse_under
from ..compat.dispatcher import OpOverload, TorchDispatchMode, pytree
from ..compat.tracers import graph_break_reasons
from ..report import Report, Tally

_open: list["_Watch"] = []
_thread = threading.local()


@fuse_under
class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graphs: dict[int, Tally] = {}
        self.eager_calls, self.eager_bytes = Counter[str](), Counter[str]()  # outside every graph
        self.graph_breaks: list[str] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        if not getattr(_thread, "is_inside", False) and not func.is_view:
            tensors = [x for x in pytree.tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
            self.eager_calls[op := func.overloadpacket.__name__] += 1
            self.eager_bytes[op] += sum(x.numel() * x.itemsize for x in tensors)
        return result

    def tally(self) -> Tally:
        tally = Tally(notes=[f"graph break: {reason}" for reason in self.graph_breaks])
        for n, own in enumerate(self.graphs.values()):
            tally.fused.update(
                {(f"graph {n}, {at}", op): count for (at, op), count in own.fused.items()}
            )
            tally.left.update(
                {(f"graph {n}", op, why): count for (_, op, why), count in own.left.items()}
            )
            tally.bytes_saved += own.bytes_saved
        for op, moved in self.eager_bytes.most_common():
            tally.left["outside any graph", op, f"{moved:,} bytes"] = self.eager_calls[op]
        tally.notes += [] if self.graphs else ["no graph of the tritonops backend ran"]
        return tally


@contextlib.contextmanager
def backend_report() -> Iterator[Report]:
    """Watch the `torch.compile` backend in a block. The graph breaks are those of the process."""
    _open.append(watch := _Watch())
    try:
        with watch:
            yield Report(watch.tally)
    finally:
        _open.remove(watch)
        reasons = (text.strip().partition("\n")[0] for text in graph_break_reasons())
        watch.graph_breaks = list(dict.fromkeys(reasons))


def run_reported(
    tally: Tally, forward: Callable[[list[object]], object], args: list[object]
) -> object:
    if not _open:
        return forward(args)
    for watch in _open:
        watch.graphs[id(tally)] = tally
    _thread.is_inside = True
    try:
        return forward(args)
    finally:
        _thread.is_inside = False

"""What the compile backend fused in a block, and what PyTorch ran there, and why."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

import torch

from ..capture.safety.thread_state import fuse_under
from ..compat.autograd import backward_pass
from ..compat.dispatcher import OpOverload, TorchDispatchMode, pytree
from ..compat.tracers import graph_break_reasons
from ..report import Report, Tally
from .graphs import FusedGraph

_open: list["_Watch"] = []
_thread = threading.local()


@fuse_under
class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.before: dict[FusedGraph, Tally] = {}  # each graph's counts when it first ran here
        self.eager_calls, self.eager_bytes = Counter[str](), Counter[str]()  # outside every graph
        self.final: Tally | None = None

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
        is_outside = not getattr(_thread, "is_inside", False) and backward_pass() < 0
        if is_outside and not func.is_view:
            tensors = [x for x in pytree.tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
            name = func.overloadpacket.__name__
            self.eager_calls[name] += 1
            self.eager_bytes[name] += sum(x.numel() * x.itemsize for x in tensors)
        return result

    def tally(self) -> Tally:
        if self.final:
            return self.final
        tally = Tally(notes=[] if self.before else ["no graph of the tritonops backend ran"])
        for n, (graph, before) in enumerate(self.before.items()):
            now, place = graph.tally.up_to_date(), f"graph {n}"
            for (_, op), count in (now.fused - before.fused).items():
                tally.fused[place, op] = count
            for key, count in (now.left - before.left).items():
                _, op, reason = key
                tally.left[place, op, reason] = count
                tally.bytes_left[place, op, reason] = now.bytes_left[key] - before.bytes_left[key]
            tally.bytes_saved += now.bytes_saved - before.bytes_saved
        for op, moved in self.eager_bytes.most_common():
            tally.left["outside any graph", op, f"{moved:,} bytes"] = self.eager_calls[op]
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
        watch.final = watch.tally()
        reasons = (text.strip().partition("\n")[0] for text in graph_break_reasons())
        watch.final.notes[:0] = [f"graph break: {reason}" for reason in dict.fromkeys(reasons)]


def run_reported(graph: FusedGraph, *args: object) -> object:
    if not _open:
        return graph.run(graph.module, *args)
    for watch in _open:
        if graph not in watch.before:
            watch.before[graph] = graph.tally.up_to_date()
    _thread.is_inside = True
    try:
        return graph.run(graph.module, *args)
    finally:
        _thread.is_inside = False

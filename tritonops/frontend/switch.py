"""Which ops are taken over, and for how long. It holds for all threads: backward has its own."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .. import registry
from ..compat.dispatcher import OpOverload
from ..dispatch import counts
from ..dispatch.aten import binders, covered
from ..dispatch.override import Override
from ..report import Report, Tally
from ..runtime.device import device_type
from ..runtime.native import fast_path
from ..runtime.torch_state import IS_DISABLED

# These meet broadcast, transposed or mixed operands, or skip work. The others mostly tie.
DEFAULT = frozenset(
    [
        "add",
        "sub",
        "mul",
        "div",
        "addcmul",
        "addcdiv",
        "where",
        "masked_fill",
        "threshold_backward",
        "copy",
        "cat",
        "tril",
        "triu",
        "diag_embed",
        "diagonal_scatter",
        "eye",
    ]
)
# PyTorch writes these in terms of others. An override of `_to_copy` would break `x + 1`.
REACHED_THROUGH = {
    "clone": ["copy"],
    "contiguous": ["copy"],
    "to": ["copy"],
    "stack": ["cat"],
    "diag": ["diag_embed", "diagonal_copy"],
    "fill_diagonal": ["fill"],
    "square": ["pow"],
    "float_power": ["pow"],
    "selu": ["elu"],
    "relu6": ["hardtanh"],
    "isfinite": ["eq", "ne", "abs", "mul"],
    "positive": [],
}


@dataclass(eq=False)
class _Scope:
    ops: frozenset[str]
    is_block: bool = False


_lock = threading.RLock()
_scopes: list[_Scope] = []  # the last decides what is taken over
_overrides: dict[tuple[OpOverload, str], Override] = {}


def enable(*, include: Iterable[str] | None = None, exclude: Iterable[str] = ()) -> None:
    """Run PyTorch's own calls on our kernels, forward and backward, until `disable()`.

    `include` is a list of op names or "all", and by default the ops that can beat PyTorch. A name
    stands for all forms of its op. Where Triton has no device, this does nothing.
    """
    scope = _Scope(_selection(include, exclude))
    with _lock:
        _switch_to([*(other for other in _scopes if other.is_block), scope])


def disable() -> None:
    """Give every op back to PyTorch."""
    with _lock:
        _switch_to([])


@contextlib.contextmanager
def enabled(
    *, include: Iterable[str] | None = None, exclude: Iterable[str] = ()
) -> Iterator[Report]:
    """`enable` inside a block. Gives a report of the calls that it sees: print it."""
    scope, before = _Scope(_selection(include, exclude), is_block=True), counts.totals()
    after = None

    def tally() -> Tally:
        seen = Tally()
        for (op, reason), count in sorted(
            ((counts.totals() if after is None else after) - before).items(), key=str
        ):
            if reason is None:
                seen.fused["", op] = count
            else:
                seen.left["", op, reason] = count
        return seen

    try:
        with _lock:
            _switch_to([*_scopes, scope])
        yield Report(tally)
    finally:
        with _lock:
            _switch_to([other for other in _scopes if other is not scope])
            after = counts.totals()


def _ops_named(label: str, names: Iterable[str]) -> set[str]:
    if isinstance(names, str):
        raise TypeError(f"{label} must be a list of op names, got {names!r}")
    ops: set[str] = set()
    for name in names:
        if name in ("foreach", "softmax", "log_softmax", "layer_norm"):  # which no op is named
            ops.add(name)
            continue
        registry.get(name)
        op = covered[name].op if name in covered else name.rstrip("_")
        if op not in REACHED_THROUGH and name not in covered:
            raise ValueError(f"{label}: PyTorch has no op that {name!r} stands in for")
        ops.update(REACHED_THROUGH.get(op, [op]))
    return ops


def _selection(include: Iterable[str] | None, exclude: Iterable[str]) -> frozenset[str]:
    if include == "all":
        ops = {cover.op for cover in covered.values()} - REACHED_THROUGH.keys()
    else:
        ops = set(DEFAULT) if include is None else _ops_named("include", include)
    return frozenset(ops - _ops_named("exclude", exclude))


def _switch_to(scopes: list[_Scope]) -> None:
    _scopes[:] = scopes
    device = device_type() if scopes and not IS_DISABLED else None
    wanted = {(o, device.upper()): b for o, b in binders(scopes[-1].ops).items()} if device else {}
    for entry in _overrides.keys() - wanted.keys():
        _overrides.pop(entry).remove()
    for overload, key in wanted.keys() - _overrides.keys():
        override = _overrides[overload, key] = Override(overload, wanted[overload, key], key)
        if fast_path.native_module(waits=True):
            override.make_native()

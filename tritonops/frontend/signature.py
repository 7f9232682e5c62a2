"""An exported program's names, and the checks of what is given for them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..compat.dispatcher import pytree


def output_names(program: Any) -> list[str]:
    """The keys of a dict or named tuple that the model returns, or else the graph's own names."""
    structure, names = program.call_spec.out_spec, list[str]()
    paths, _ = pytree.tree_flatten_with_path(structure.unflatten(range(structure.num_leaves)))
    for (path, _), own in zip(paths, program.graph_signature.user_outputs, strict=True):
        keys = [getattr(key, "key", getattr(key, "name", getattr(key, "idx", ""))) for key in path]
        name = ".".join(map(str, keys)) if str in map(type, keys) else own
        is_usable = isinstance(name, str) and name not in names
        names.append(name if is_usable else f"output_{len(names)}")
    return names


def require_known(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            shown = ", ".join(known[:8]) + ", ..." * (len(known) > 8)
            raise KeyError(f"Engine: unknown {kind} {name!r}. The program has: {shown}")


class Checker:
    """Checks one call's values against those that the program was exported with."""

    def __init__(self, ranges: Mapping[Any, Any]) -> None:
        self.ranges, self.sizes, self.derived = ranges, dict[Any, int](), list[Any]()

    def check(self, label: str, value: Any, example: Any) -> None:
        if isinstance(example, torch.SymInt) and type(value) is int:
            self._size(label, value, example)
        elif not isinstance(example, Tensor):
            if isinstance(value, Tensor) or value != example:
                raise ValueError(f"Engine: {label} was exported as {example!r}, got {value!r}")
        elif not isinstance(value, Tensor):
            raise TypeError(f"Engine: {label} must be a tensor, got {type(value).__name__}")
        elif (value.dtype, value.device, value.ndim) != (
            example.dtype,
            example.device,
            example.ndim,
        ):
            given, needed = (f"{t.dtype} {list(t.shape)} on {t.device}" for t in (value, example))
            raise ValueError(f"Engine: {label} is {given}, but must be {needed}")
        else:
            for dim, (size, expected) in enumerate(zip(value.shape, example.shape, strict=True)):
                if type(expected) is not int or size != expected:
                    self._size(f"dimension {dim} of {label}", size, expected)

    def _size(self, label: str, size: int, expected: Any) -> None:
        if isinstance(expected, torch.SymInt):
            symbol = expected.node.expr
            bounds = self.ranges.get(symbol)
            # Export takes a free size to be at least 2, and holds for 0 and 1 all the same.
            if bounds and (size > bounds.upper or size < bounds.lower > 2):
                raise ValueError(f"Engine: {label} is {size}, but must be in {bounds}")
            if not symbol.is_Symbol:
                self.derived.append((label, size, symbol))
            expected = self.sizes.setdefault(symbol, size)
        if size != expected:
            raise ValueError(f"Engine: {label} is {size}, but must be {expected}")

    def finish(self) -> None:
        for label, size, formula in self.derived:
            known = {symbol: n for symbol, n in self.sizes.items() if symbol.is_Symbol}
            if (expected := formula.subs(known)).is_number:
                self._size(label, size, int(expected))

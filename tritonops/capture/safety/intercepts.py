"""Tells the recorder of the calls that get past its C++ hooks.

They are wrapped on import, since a tensor may be exported long before anything is fused.
"""

import functools
import weakref
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor, UntypedStorage

from ...compat import entry_points
from ...compat.dispatcher import no_torch_function
from ...compat.tensors import has_storage, materialise
from ...runtime.native.module import extension

_exported_early = weakref.WeakSet[UntypedStorage]()  # before the C++ module was loaded


def install() -> None:
    notifications: list[tuple[list[entry_points.Entry], Callable[..., None]]] = [
        (entry_points.TENSOR_EXPORTS, _export_tensor),
        (entry_points.STORAGE_EXPORTS, _export_storage),
        (entry_points.STORAGE_RELEASES, _release_storage),
        (entry_points.REFERENCE_COUNTS, _let_go_of),
        (entry_points.CAPTURE_BEGINNINGS, _native("before_graph_capture")),
        (entry_points.REPLAYS, _native("before_graph_replay")),
        (entry_points.BARRIERS, _native("before_barrier")),
    ]
    for entries, notify in notifications:
        for owner, name in entries:
            original = getattr(owner, name, None)
            if isinstance(original, property):
                setattr(owner, name, property(_preceded(original.__get__, notify)))
            elif original is not None:
                setattr(owner, name, _preceded(original, notify))


def hand_over_exports(module: ModuleType) -> None:
    for storage in _exported_early:
        module.export_storage(storage)
    _exported_early.clear()


def _preceded(
    function: Callable[..., object], notify: Callable[..., None]
) -> Callable[..., object]:
    """`notify` is given the function's first argument, before the function is."""

    @functools.wraps(function)
    def intercepted(*args: object, **kwargs: object) -> object:
        if not torch.compiler.is_compiling():
            notify(next(iter([*args, *kwargs.values()]), None))
        return function(*args, **kwargs)

    return intercepted


def _native(name: str) -> Callable[[object], None]:
    def notify(_: object) -> None:
        if extension.module:
            getattr(extension.module, name)()

    return notify


def _storage_of(value: object) -> UntypedStorage | None:
    """Asking for it computes a lazy tensor, and the deferred calls that read one."""
    with no_torch_function():
        return value.untyped_storage() if isinstance(value, Tensor) and has_storage(value) else None


def _export_tensor(tensor: object) -> None:
    if (storage := _storage_of(tensor)) is not None:
        _export_storage(storage)


def _export_storage(storage: UntypedStorage) -> None:
    if extension.module:
        extension.module.export_storage(storage)
    else:
        _exported_early.add(storage)


def _release_storage(storage: UntypedStorage) -> None:
    if extension.module:
        extension.module.release_storage(storage)


def _let_go_of(tensor: Tensor) -> None:
    if extension.module:
        materialise(tensor)  # which runs the deferred calls that refer to it
